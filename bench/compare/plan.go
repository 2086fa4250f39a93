package main

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/weft/weft/internal/bench"
)

// These are the second rank count of the collectives in a full run, and that of a halo exchange, whose grid is then 2 x 2 x 2.
const oversubscribedRanks, haloRanks = 6, 8

func benchmarkNames() []string {
	names := slices.DeleteFunc(bench.GridNames(), func(name string) bool { return slices.Contains(scalingBenchmarks, name) })
	for _, p := range programs {
		names = append(names, p.name)
	}
	return slices.Concat(names, scalingBenchmarks, haloBenchmarks)
}

// plan returns the tasks to run.
func plan(opts options) ([]task, error) {
	if err := opts.validate(); err != nil {
		return nil, err
	}
	cases, err := planCases(opts)
	if err != nil {
		return nil, err
	}
	var tasks []task
	for _, transport := range opts.transports {
		for _, c := range cases {
			t := task{Transport: transport, Case: c}
			for _, t.Ranks = range opts.getRankCounts(t) {
				if opts.includes(t) {
					tasks = append(tasks, t)
				}
			}
		}
	}
	if len(tasks) == 0 {
		return nil, errors.New("no case runs on the given transports: tls has only the service cases")
	}
	return tasks, nil
}

func (o options) validate() error {
	if o.repeats < 1 || o.timeout <= 0 || o.within <= 0 {
		return fmt.Errorf("--repeats, --timeout and --within must be positive, and are %d, %v and %v", o.repeats, o.timeout, o.within)
	}
	if len(o.ranks) > 0 && slices.Min(o.ranks) < cpuCount {
		return fmt.Errorf("--ranks must be at least %d, and is %d", cpuCount, slices.Min(o.ranks))
	}
	for _, transport := range o.transports {
		if !slices.Contains(allTransports, transport) {
			return fmt.Errorf("unknown transport %q: expected one of %s", transport, strings.Join(allTransports, ", "))
		}
	}
	known := benchmarkNames()
	for _, name := range o.benchmarks {
		if !slices.Contains(known, name) {
			return fmt.Errorf("unknown benchmark case %q: the cases are %s", name, strings.Join(known, ", "))
		}
	}
	return nil
}

// isFullRun reports whether neither cases nor sizes are selected.
func (o options) isFullRun() bool { return len(o.benchmarks)+len(o.sizes) == 0 }

func (o options) selects(name string) bool {
	return slices.Contains(o.benchmarks, name) || len(o.benchmarks) == 0 && !slices.Contains(extraBenchmarks, name)
}

func (o options) getRankCounts(t task) []int {
	switch {
	case len(o.ranks) > 0 && (t.isCollective() || t.hasManyPeers() || t.isHalo()):
		return o.ranks
	case t.isHalo():
		return []int{cpuCount, haloRanks}
	case t.hasManyPeers():
		return peerBenchmarks[t.Benchmark]
	case t.isCollective() && o.isFullRun():
		return []int{cpuCount, oversubscribedRanks}
	}
	return []int{max(t.Ranks, cpuCount)}
}

// includes omits the tasks that no peer has, and those for which a full run has no time.
func (o options) includes(t task) bool {
	switch {
	case t.IsFloor():
		return t.Transport == shm
	case t.Transport == tls:
		return t.IsService()
	case t.Transport == ofi && (t.isStandalone() || t.getBaseline() != t || !newLibfabricPeer(environment{}).supports(t)):
		return false
	case t.Benchmark == bench.Startup:
		return t.Transport == shm || len(o.benchmarks) > 0
	case o.isFullRun() && !t.isScaling() && slices.Contains(intermediateSizes, t.Bytes):
		return t.isPlotted() || t.Transport == shm && !t.isOversubscribed()
	}
	return true
}

func planCases(opts options) (cases []bench.Case, err error) {
	if len(opts.benchmarks) == 0 {
		cases, err = planDefaultCases(opts.sizes)
	} else if names := slices.DeleteFunc(slices.Clone(opts.benchmarks), isProgramName); len(names) > 0 {
		cases, err = bench.Plan(names, opts.sizes)
	}
	for _, p := range programs {
		cases = append(cases, bench.Case{Benchmark: p.name})
	}
	return slices.DeleteFunc(cases, func(c bench.Case) bool { return !opts.selects(c.Benchmark) }), err
}

func planDefaultCases(sizes []int) ([]bench.Case, error) {
	scalingCases, err := bench.Plan(append([]string{bench.Scaling}, threadBenchmarks...), sizes)
	if err != nil {
		return nil, err
	}
	if len(sizes) == 0 {
		sizes = slices.Sorted(slices.Values(slices.Concat(bench.DefaultSizes(), intermediateSizes)))
	}
	gridCases, err := bench.Plan(nil, sizes)
	gridCases = slices.DeleteFunc(gridCases, func(c bench.Case) bool { return task{Case: c}.isScaling() })
	return append(gridCases, scalingCases...), err
}
