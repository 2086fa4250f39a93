package main

import (
	"fmt"
	"slices"
	"strings"

	"github.com/weft/weft/internal/bench"
)

const (
	shm = "shm"
	tcp = "tcp"
	tls = "tls"
	// ofi is libfabric's provider tcp, under both weft and MPICH. It runs only when named.
	ofi = "ofi"

	cpuCount = 2
)

var (
	defaultTransports = []string{shm, tcp, tls}
	allTransports     = []string{shm, tcp, tls, ofi}
)

// A task is a case on a transport: one row of the report.
type task struct {
	Transport string `json:"transport"`
	bench.Case
	// The rows of a program say how it was run, and which part of it they time.
	Args string `json:"args,omitempty"`
	Part string `json:"part,omitempty"`
}

func (t task) String() string { return t.Transport + " " + t.Case.String() }

var (
	// extraBenchmarks cover features outside the grid. They run only when named, and are in no mean.
	extraBenchmarks = append([]string{"made-pingpong", "made-allreduce", "updates", "strided-put", "spread-put", "packed-put"},
		haloBenchmarks...)
	haloBenchmarks       = bench.HaloNames()
	collectiveBenchmarks = []string{"barrier", "allreduce", "broadcast", "allgather", "alltoall", "made-allreduce"}
	// threadBenchmarks have a version on threads, in mpi_threads.c.
	threadBenchmarks = []string{"goroutines", "crowd-send"}
	// scalingBenchmarks have many goroutines or peers, and are in no mean.
	scalingBenchmarks = slices.Concat(threadBenchmarks, bench.ScalingNames())

	// peerBenchmarks has the benchmarks with many peers, and their default rank counts.
	peerBenchmarks = map[string][]int{
		"single-post": {4, 8, 32}, "fanout-post": {4, 8, 32}, "single-update": {4, 8, 32}, "fanout-update": {4, 8, 32},
		"am-alltoall": {2, 8},
		"am-gups":     {4, 8}, "alltoallv-gups": {4, 8}, "am-bfs": {4, 8}, "alltoallv-bfs": {4, 8},
	}

	// baselines has, for a benchmark, the one that does the same work in a way that is simpler for a library.
	baselines = map[string]string{
		"fanout-post": "single-post", "fanout-update": "single-update", "waiters-probe": "waiters-recv",
		"am-gups": "alltoallv-gups", "am-bfs": "alltoallv-bfs",
	}

	// floors has the baselines that apply only to shared memory.
	floors = map[string]string{"halo": "halo-floor", "made-halo": "made-halo-floor"}

	// intermediateSizes lie between the grid's.
	intermediateSizes = []int{64, 256, 4 << 10, 16 << 10, 256 << 10, 4 << 20}
)

// isOversubscribed reports whether ranks outnumber CPUs.
func (t task) isOversubscribed() bool { return t.Ranks > cpuCount }

func (t task) isScaling() bool    { return slices.Contains(scalingBenchmarks, t.Benchmark) }
func (t task) isCollective() bool { return slices.Contains(collectiveBenchmarks, t.Benchmark) }
func (t task) isHalo() bool       { return slices.Contains(haloBenchmarks, t.Benchmark) }
func (t task) usesThreads() bool  { return slices.Contains(threadBenchmarks, t.Benchmark) }
func (t task) hasManyPeers() bool { return peerBenchmarks[t.Benchmark] != nil }

func (t task) isPlotted() bool {
	return slices.ContainsFunc(plots, func(p plot) bool { return p.benchmark == t.Benchmark })
}

// isStandalone reports whether each run is a job with a program of its own.
func (t task) isStandalone() bool {
	_, isProgram := t.program()
	return isProgram || t.Benchmark == bench.Startup
}

const (
	gridSet         = "The grid"
	intermediateSet = "Sizes between the grid's"
)

// getMeanSet names the set of cases whose mean includes t, or returns "" if there is none.
func (t task) getMeanSet() string {
	switch {
	case t.isStandalone() || t.isScaling() || slices.Contains(extraBenchmarks, t.Benchmark):
		return ""
	case t.isOversubscribed():
		return fmt.Sprintf("%d ranks on %d CPUs", t.Ranks, cpuCount)
	case t.Bytes == 0 || slices.Contains(bench.DefaultSizes(), t.Bytes):
		return gridSet
	}
	return intermediateSet
}

// getBaseline returns the task with which weft's time in t is compared, or t if there is none.
func (t task) getBaseline() task {
	if name, ok := baselines[t.Benchmark]; ok {
		t.Benchmark = name
	} else if name, ok := floors[t.Benchmark]; ok && t.Transport == shm {
		t.Benchmark = name
	} else if t.usesThreads() {
		t.Goroutines = 1
	}
	return t
}

// ignoresPackets reports whether the packet count cannot show the transport: a launcher
// may use TCP for start-up in any case, and the other cases send too few messages.
func (t task) ignoresPackets() bool {
	return t.Benchmark == bench.Startup || t.Benchmark == "light-client" ||
		strings.HasPrefix(t.Benchmark, "service-cpu-") || strings.HasPrefix(t.Benchmark, "busy-")
}

// ignoresPlacement reports whether runs are compared whatever their placement, because they often outlast one.
func (t task) ignoresPlacement() bool {
	const manyRanks = 32
	return t.ignoresPackets() || t.Ranks >= manyRanks || t.Transport == tcp && strings.HasSuffix(t.Benchmark, "-bfs")
}

// getPhase orders the tasks of a round, so that those that reuse the peers' jobs run together.
func (t task) getPhase() int {
	switch {
	case t.isOversubscribed() && !t.isStandalone():
		return t.Ranks*len(allTransports) + slices.Index(allTransports, t.Transport)
	case t.usesThreads():
		return 1
	}
	return 0
}
