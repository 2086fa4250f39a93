package shmem

import (
	"bytes"
	"errors"
	"math/bits"
	"runtime"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/weft/weft/internal/arith"
	"github.com/weft/weft/internal/collective/algorithm"
	"github.com/weft/weft/internal/engine"
	"github.com/weft/weft/internal/memory"
	"github.com/weft/weft/internal/raw"
	"github.com/weft/weft/internal/topology"
)

var errTagMismatch = errors.New("tag mismatch")

// fakeTeam has ranks that are goroutines. It never yields, so every wait takes the sleep and wakeup path.
type fakeTeam struct {
	Team
	rank    int
	wakeups []chan struct{}
}

func (fakeTeam) Yield() bool                                  { return false }
func (fakeTeam) CollectiveErr() error                         { return nil }
func (fakeTeam) MemberErr(int) error                          { return nil }
func (fakeTeam) ExportBuffer([]byte) (key, offset uint64)     { return 0, 0 }
func (fakeTeam) ExplainTagMismatch(uint64, int, uint64) error { return errTagMismatch }

func (f fakeTeam) WakeMember(rank int) {
	select {
	case f.wakeups[rank] <- struct{}{}:
	default:
	}
}

// WaitUntil has a timer, since an unfenced Sleep may miss its wakeup.
func (f fakeTeam) WaitUntil(sleeper engine.Sleeper, condition func() bool) error {
	for !condition() {
		if unfenced := sleeper.RequestWakeup(); unfenced {
			runtime.Gosched()
			continue
		}
		if !condition() {
			select {
			case <-f.wakeups[f.rank]:
			case <-time.After(time.Millisecond):
			}
		}
	}
	return nil
}

// runWorkspace has a rank in each of the domains.
func runWorkspace(t *testing.T, domains []topology.Domain, oversubscribed bool, runRank func(w *Workspace)) {
	t.Helper()
	layout := NewLayout(len(domains), oversubscribed)
	region, buffers := raw.Bytes(make([]uint64, layout.RegionSize()/8)), new(memory.Pool)
	wakeups := make([]chan struct{}, len(domains))
	for rank := range wakeups {
		wakeups[rank] = make(chan struct{}, 1)
	}
	var ranks sync.WaitGroup
	for rank := range domains {
		state := &algorithm.State{Ctx: t.Context(), Tag: 1, Buffers: buffers, Function: arith.Sum.On(arith.Uint8), ElementSize: 1}
		comm := algorithm.Comm{State: state, Rank: rank, Size: len(domains)}
		ranks.Go(func() { runRank(New(comm, fakeTeam{rank: rank, wakeups: wakeups}, layout, region, domains, false)) })
	}
	ranks.Wait()
}

func makeUnboundRanks(size int) []topology.Domain { return make([]topology.Domain, size) }

func makeBytes(size int, getByte func(index int) int) []byte {
	buf := make([]byte, size)
	for i := range buf {
		buf[i] = byte(getByte(i))
	}
	return buf
}

func TestCollectivesFromInlineToManyRounds(t *testing.T) {
	for _, c := range []struct {
		size           int
		oversubscribed bool
	}{{2, false}, {3, true}, {3, false}, {5, true}, {maxFanIn + 1, false}} {
		size := c.size
		runWorkspace(t, makeUnboundRanks(size), c.oversubscribed, func(w *Workspace) {
			for _, blockSize := range []int{0, 8, maxInlineSize, ShortSize + 1, StagingSize + 3} {
				b, root := algorithm.EqualBlocks(blockSize, size), blockSize%size
				getInput := func(rank, index int) int { return rank*7 + index%251 }
				getSum := func(index int) int { return 7*size*(size-1)/2 + size*(index%251) }
				src := makeBytes(b.TotalSize, func(i int) int { return getInput(w.rank, i) })
				check := func(name string, dstSize int, run func(dst []byte), getExpected func(index int) int) {
					dst := make([]byte, dstSize)
					w.Tag++
					w.BeginCall(dstSize, false)
					run(dst)
					if w.Err != nil || !bytes.Equal(dst, makeBytes(dstSize, getExpected)) {
						t.Errorf("%s of %d bytes on rank %d of %d: wrong result, or the error %v", name, blockSize, w.rank, size, w.Err)
					}
				}
				check("Broadcast", blockSize, func(dst []byte) {
					copy(dst, src)
					w.Broadcast(dst, root)
				}, func(i int) int { return getInput(root, i) })
				check("Gather", b.TotalSize, func(dst []byte) { w.Gather(dst, src[:blockSize], b, allRanks) },
					func(i int) int { return getInput(i/blockSize, i%blockSize) })
				check("Scatter", valueIf(w.rank != root, blockSize), func(dst []byte) { w.Scatter(dst, src, b, root) },
					func(i int) int { return getInput(root, w.rank*blockSize+i) })
				check("Alltoall", b.TotalSize, func(dst []byte) { w.Alltoall(dst, src, blockSize) },
					func(i int) int { return getInput(i/blockSize, w.rank*blockSize+i%blockSize) })
				check("ReduceScatter", blockSize, func(dst []byte) { w.ReduceScatter(dst, src, b) },
					func(i int) int { return getSum(w.rank*blockSize + i) })
				check("ReducePartitioned", b.TotalSize, func(dst []byte) { w.ReducePartitioned(dst, src, allRanks) }, getSum)
			}
		})
	}
}

func TestBarrierDetectsTagMismatch(t *testing.T) {
	runWorkspace(t, makeUnboundRanks(3), true, func(w *Workspace) {
		w.Tag += uint64(w.rank)
		w.Barrier()
		if !errors.Is(w.Err, errTagMismatch) {
			t.Errorf("rank %d got the error %v, expected %v", w.rank, w.Err, errTagMismatch)
		}
	})
}

func TestBarrierFailsIfARankHasClosed(t *testing.T) {
	runWorkspace(t, makeUnboundRanks(2), true, func(w *Workspace) {
		if w.rank == 1 {
			w.MarkClosed(false)
			return
		}
		w.Barrier()
		if peer, ok := errors.AsType[*engine.PeerError](w.Err); !ok || peer.Rank != 1 || !errors.Is(w.Err, engine.ErrClosed) {
			t.Errorf("got the error %v, expected ErrClosed from rank 1", w.Err)
		}
	})
}

func TestWakeupTreeConnectsEveryPair(t *testing.T) {
	const size = 40
	for pair := range size * size {
		for node, to, hops := pair/size, pair%size, 0; node != to; hops++ {
			next, neighbors := findNextHop(node, to), listWakeupNeighbors(node)
			if !slices.Contains(neighbors[:], next) || next < 0 || hops > 2*bits.Len(size-1) {
				t.Fatalf("hop %d from %d to %d goes from %d to %d", hops, pair/size, to, node, next)
			}
			node = next
		}
	}
}
