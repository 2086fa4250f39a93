// Package bench times weft through its public API.
//
// A benchmark is one communication pattern. bench/c has those that have an equivalent
// on MPI or UCP: a change to either implementation needs the same change to the other.
package bench

import (
	"fmt"
	"slices"
	"strings"
)

const (
	wordBytes   = 8
	mediumBytes = 1 << 20
	maxBytes    = 16 << 20
)

// DefaultSizes returns the message sizes of the grid, in bytes.
func DefaultSizes() []int { return []int{8, 1 << 10, 64 << 10, mediumBytes, maxBytes} }

// A Case is a benchmark with its parameters: one row of results.
type Case struct {
	Benchmark  string `json:"cell"`
	Ranks      int    `json:"ranks"`
	Bytes      int    `json:"bytes"`
	Goroutines int    `json:"goroutines,omitempty"`
}

// String names the case for an error message.
func (c Case) String() string {
	if c.Goroutines > 0 {
		return fmt.Sprintf("%s (%d ranks, %d bytes, %d goroutines)", c.Benchmark, c.Ranks, c.Bytes, c.Goroutines)
	}
	return fmt.Sprintf("%s (%d ranks, %d bytes)", c.Benchmark, c.Ranks, c.Bytes)
}

// A benchmark has fixedCases, and a case for each size up to maxSize.
type benchmark struct {
	name       string
	prepare    func(*runner, Case) (workload, error)
	maxSize    int
	fixedCases []Case

	defaultSizes    []int // replaces DefaultSizes
	goroutineCounts []int // repeats each size
	isService       bool  // see Case.IsService
}

// IsService reports whether c is an echo between a client and a server. Such a case
// has its own buffers, and its ranks are not bound to CPUs by default.
func (c Case) IsService() bool {
	return slices.ContainsFunc(scalingBenchmarks(), func(b benchmark) bool { return b.name == c.Benchmark && b.isService })
}

func gridBenchmarks() []benchmark {
	return []benchmark{
		{name: "pingpong", prepare: preparePingpong, maxSize: maxBytes},
		{name: "stream", prepare: prepareStream, maxSize: mediumBytes},
		{name: "barrier", prepare: prepareBarrier, fixedCases: []Case{{}}},
		{name: "allreduce", prepare: prepareAllreduce, maxSize: maxBytes},
		{name: "broadcast", prepare: prepareBroadcast, maxSize: mediumBytes},
		{name: "allgather", prepare: prepareAllgather, maxSize: mediumBytes},
		{name: "alltoall", prepare: prepareAlltoall, maxSize: mediumBytes},
		{name: "put", prepare: preparePut, maxSize: mediumBytes},
		{name: "get", prepare: prepareGet, maxSize: mediumBytes},
		{name: "fetch-add", prepare: prepareFetchAdd, fixedCases: []Case{{Bytes: wordBytes}}},
		{name: "am-pingpong", prepare: prepareAMPingpong, maxSize: maxBytes},
		{name: "am-flood", prepare: prepareAMFlood, maxSize: mediumBytes},
		{name: "made-pingpong", prepare: prepareRegisteredPingpong, maxSize: maxBytes},
		{name: "made-allreduce", prepare: prepareRegisteredAllreduce, maxSize: maxBytes},
		{name: "updates", prepare: prepareUpdates, fixedCases: []Case{{Bytes: wordBytes}}},
		{name: "strided-put", prepare: prepareStridedPut, maxSize: mediumBytes},
		{name: "spread-put", prepare: prepareSpreadPut, maxSize: mediumBytes},
		{name: "packed-put", prepare: preparePackedPut, maxSize: mediumBytes},
		{name: "goroutines", prepare: prepareGoroutines, fixedCases: []Case{
			{Bytes: wordBytes, Goroutines: 1},
			{Bytes: wordBytes, Goroutines: 10},
			{Bytes: wordBytes, Goroutines: 100},
			{Bytes: wordBytes, Goroutines: 1000},
		}},
		{name: Startup, fixedCases: []Case{{Ranks: 16}, {Ranks: 64}}},
	}
}

func allBenchmarks() []benchmark {
	return slices.Concat(gridBenchmarks(), callBenchmarks(), scalingBenchmarks(), layoutBenchmarks(), haloBenchmarks())
}

// GridNames returns the names of the benchmarks that run by default, in their order.
func GridNames() []string { return listNames(gridBenchmarks()) }

func listNames(benchmarks []benchmark) (names []string) {
	for _, c := range benchmarks {
		names = append(names, c.name)
	}
	return names
}

// Plan returns the cases of the named benchmarks at the given sizes, in the grid's order.
// Empty names means [GridNames], and empty sizes means the default sizes. A benchmark omits
// the sizes above its maximum; it is an error if that leaves a named one with no case.
// Ranks is set only in the cases of [Startup].
func Plan(names []string, sizes []int) ([]Case, error) {
	var defaults []string
	if len(names) == 0 {
		defaults = GridNames()
	}
	if slices.Contains(names, Calls) {
		defaults = CallNames()
	}
	if slices.Contains(names, Scaling) {
		defaults = append(defaults, ScalingNames()...)
	}
	return selectCases(append(allBenchmarks(), benchmark{name: Calls}, benchmark{name: Scaling}), names, defaults, sizes, maxBytes)
}

// WithGoroutines returns the cases with each of counts in place of their own goroutine counts.
// It changes nothing if counts is empty, and never changes a case that has no goroutine count.
func WithGoroutines(cases []Case, counts []int) ([]Case, error) {
	if len(counts) == 0 {
		return cases, nil
	}
	if count := slices.Min(counts); count < 1 {
		return nil, fmt.Errorf("invalid goroutine count %d: expected at least 1", count)
	}
	var all []Case
	for _, c := range cases {
		for _, count := range counts {
			if c.Goroutines > 0 {
				c.Goroutines = count
			}
			if !slices.Contains(all, c) {
				all = append(all, c)
			}
		}
	}
	return all, nil
}

// selectCases returns the cases of the benchmarks in names or defaults. Each one in names,
// except Calls and Scaling, must have at least one case.
func selectCases(benchmarks []benchmark, names, defaults []string, sizes []int, maxSize int) (all []Case, err error) {
	for _, name := range names {
		if known := listNames(benchmarks); !slices.Contains(known, name) {
			return nil, fmt.Errorf("unknown benchmark case %q: the cases are %s", name, strings.Join(known, ", "))
		}
	}
	for _, size := range sizes {
		if size < wordBytes || size > maxSize || size%wordBytes != 0 {
			return nil, fmt.Errorf("invalid size %d: expected a multiple of %d bytes from %[2]d to %d", size, wordBytes, maxSize)
		}
	}
	for _, c := range benchmarks {
		named := slices.Contains(names, c.name) && c.name != Calls && c.name != Scaling
		if !named && !slices.Contains(defaults, c.name) {
			continue
		}
		cases := c.listCases(sizes)
		if named && len(cases) == 0 {
			return nil, fmt.Errorf("benchmark case %s takes sizes of at most %d bytes", c.name, c.maxSize)
		}
		all = append(all, cases...)
	}
	return all, nil
}

func (c benchmark) listCases(sizes []int) []Case {
	if len(sizes) == 0 {
		sizes = c.defaultSizes
	}
	if len(sizes) == 0 {
		sizes = DefaultSizes()
	}
	counts := c.goroutineCounts
	if len(counts) == 0 {
		counts = []int{0}
	}
	cases := slices.Clone(c.fixedCases)
	for _, size := range sizes {
		for _, count := range counts {
			if size <= c.maxSize {
				cases = append(cases, Case{Bytes: size, Goroutines: count})
			}
		}
	}
	for i := range cases {
		cases[i].Benchmark = c.name
	}
	return cases
}
