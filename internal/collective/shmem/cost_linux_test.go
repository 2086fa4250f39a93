package shmem

import (
	"fmt"
	"os"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/weft/weft/internal/collective/algorithm"
	"github.com/weft/weft/internal/engine"
	"github.com/weft/weft/internal/memory"
	"github.com/weft/weft/internal/raw"
	"github.com/weft/weft/internal/topology"
	"github.com/weft/weft/internal/topology/topologytest"
)

// Each rank has its own mapping of the region, in which only its own pages are writable, and at
// first only those of its neighbors in the tree are readable. Any other access faults and fails the test.

// pollingTeam never sleeps, since a sleeping rank writes to the wakeupState of another.
type pollingTeam struct {
	fakeTeam
	t *testing.T
}

func (p pollingTeam) WaitUntil(_ engine.Sleeper, condition func() bool) error {
	for !condition() {
		if p.t.Failed() {
			return engine.ErrAborted
		}
		runtime.Gosched()
	}
	return nil
}

// cost is what one rank does, or the sum or maximum over the ranks.
type cost struct {
	// flagsRead are those of a barrier, of which crossL3Flags and crossNodeFlags are written in another L3 cache or NUMA node.
	flagsRead, crossL3Flags, crossNodeFlags int
	// wordCombinations counts the operator's calls in an allreduce of one word.
	wordCombinations int
	// These are for an allreduce of 1 MiB.
	barriers, crossL3OperandBytes int
}

// countingRank is a rank whose accesses are restricted and counted.
type countingRank struct {
	*Workspace
	t       *testing.T
	view    []byte
	domains []topology.Domain
	cost
}

func (r *countingRank) allowAccess(rank, protection int) {
	for _, own := range r.ListOwnRanges(rank) {
		if err := unix.Mprotect(own.Of(r.view), protection); err != nil {
			r.t.Error(err)
		}
	}
}

func (r *countingRank) restrictAccess(protection int) {
	if err := unix.Mprotect(r.view, protection); err != nil {
		r.t.Error(err)
	}
	r.allowAccess(r.rank, unix.PROT_READ|unix.PROT_WRITE)
}

func (r *countingRank) sharesL3(rank int) bool {
	return rank == r.rank || r.domains[rank].L3 == r.domains[r.rank].L3 && r.domains[rank].L3 != topology.Unknown
}

func (r *countingRank) countBarrier() {
	r.restrictAccess(unix.PROT_NONE)
	upward := r.tree.roots
	if parent := r.tree.parents[r.rank]; parent != noRank {
		upward = []int{parent}
	}
	for _, rank := range slices.Concat(r.tree.children[r.rank], upward) {
		if rank != r.rank {
			r.allowAccess(rank, unix.PROT_READ)
			r.flagsRead++
			r.crossL3Flags += valueIf(!r.sharesL3(rank), 1)
			r.crossNodeFlags += valueIf(r.domains[rank].Node != r.domains[r.rank].Node, 1)
		}
	}
	r.Barrier()
}

// countAllreduce uses an operator that only counts, since other tests check the results.
func (r *countingRank) countAllreduce(src, dst []byte) {
	r.restrictAccess(unix.PROT_READ)
	r.Operator = algorithm.Operator{ElementSize: 8, UserFunction: func(_, _, _ []byte) { r.wordCombinations++ }}
	r.Reduce(dst[:8], src[:8], allRanks)
	r.UserFunction = func(result, left, right []byte) {
		result[0] = 0 // This faults unless result is writable.
		for _, operand := range [...][]byte{left, right} {
			owner := (raw.Address(operand) - raw.Address(r.staging)) / (2 * StagingSize)
			r.crossL3OperandBytes += valueIf(owner < uintptr(r.size) && !r.sharesL3(int(owner)), len(operand))
		}
	}
	before := r.round
	r.ReducePartitioned(dst, src, allRanks)
	r.barriers = int(r.round - before)
}

// runOtherCollectives shows that they too write only to the rank's own pages.
func (r *countingRank) runOtherCollectives(src, dst []byte) {
	const blockSize = 8 << 10
	b := algorithm.EqualBlocks(blockSize, r.size)
	r.Operator = hashOperator
	r.Broadcast(dst[:2*StagingSize], 1)
	r.Gather(dst, src[:blockSize], b, allRanks)
	r.Alltoall(dst[:b.TotalSize], src[:b.TotalSize], blockSize)
	r.ReduceScatter(dst[:blockSize], src[:b.TotalSize], b)
}

func measureCosts(t *testing.T, domains []topology.Domain) []countingRank {
	t.Helper()
	// No result is checked, so all ranks use the same vectors, in memory that the race detector ignores.
	const vectorSize = 1 << 20
	vectors, err := unix.Mmap(-1, 0, 2*vectorSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	if err != nil {
		t.Fatal(err)
	}
	defer unix.Munmap(vectors) //nolint:errcheck // The mapping is valid.
	src, dst := vectors[:vectorSize], vectors[vectorSize:]
	layout, ranks := NewLayout(len(domains), false), make([]countingRank, len(domains))
	file, err := memory.NewSparseFile(layout.RegionSize())
	if err != nil {
		t.Fatal(err)
	}
	defer file.Close() //nolint:errcheck // Nothing is written through it.
	var running sync.WaitGroup
	for rank := range ranks {
		running.Go(func() {
			view, err := memory.Map(file, layout.RegionSize())
			if err != nil {
				t.Error(err)
				return
			}
			defer memory.Unmap(view) //nolint:errcheck // The view is valid.
			debug.SetPanicOnFault(true)
			defer func() {
				if fault := recover(); fault != nil {
					t.Errorf("rank %d: %v", rank, fault)
				}
			}()
			comm := algorithm.Comm{State: &algorithm.State{Ctx: t.Context(), Tag: 1}, Rank: rank, Size: len(domains)}
			r, workspace := &ranks[rank], New(comm, pollingTeam{t: t}, layout, view, domains, false)
			*r = countingRank{Workspace: workspace, t: t, view: view, domains: domains}
			r.countBarrier()
			r.countAllreduce(src, dst)
			if len(domains) == 16 {
				r.runOtherCollectives(src, dst)
			}
			if r.Err != nil {
				t.Errorf("rank %d: %v", rank, r.Err)
			}
		})
	}
	running.Wait()
	return ranks
}

// formatCosts returns a row of the table in docs/collectives.md.
func formatCosts(t *testing.T, domains []topology.Domain) string {
	t.Helper()
	var total cost
	for _, r := range measureCosts(t, domains) {
		total = cost{
			max(total.flagsRead, r.flagsRead), total.crossL3Flags + r.crossL3Flags, total.crossNodeFlags + r.crossNodeFlags,
			max(total.wordCombinations, r.wordCombinations), r.barriers, total.crossL3OperandBytes + r.crossL3OperandBytes,
		}
	}
	regionSize := NewLayout(len(domains), false).RegionSize()
	if total.flagsRead > 24 || regionSize != len(domains)*(256<<10+os.Getpagesize()) {
		t.Errorf("a rank reads %d flags, and the region has %d bytes", total.flagsRead, regionSize)
	}
	return fmt.Sprintf("| %d | %d | %d | %d | %d | %d | %.0f |", len(domains), total.flagsRead, total.crossL3Flags,
		total.crossNodeFlags, total.wordCombinations, total.barriers, float64(total.crossL3OperandBytes)/(1<<20))
}

func TestDocumentedCostsOnServers(t *testing.T) {
	document, err := os.ReadFile("../../../docs/collectives.md")
	if err != nil {
		t.Fatal(err)
	}
	for _, server := range topologytest.Servers {
		sysfs := server.GenerateSysfs()
		cpus := topology.ReadCPUs(sysfs, server.ListCPUs())
		for _, rankCount := range []int{16, 64, 128} {
			if rankCount > len(cpus) {
				break
			}
			t.Run(fmt.Sprintf("%s, %d ranks", server.Name, rankCount), func(t *testing.T) {
				var domains []topology.Domain
				for _, share := range topology.DivideCPUs(cpus, rankCount) {
					domains = append(domains, topology.FindDomain(sysfs, share))
				}
				if row := "| " + server.Name + " " + formatCosts(t, domains); !strings.Contains(string(document), row) {
					t.Errorf("docs/collectives.md lacks the row\n%s", row)
				}
			})
		}
	}
}
