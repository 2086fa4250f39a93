package main

import "slices"

// A placement says whether the two CPUs share an L3 cache during a run. Virtual CPUs
// migrate within seconds, which alone changes a time threefold, so only runs in the
// same placement are compared.
type placement string

const (
	sharedL3     placement = "shared L3"
	crossL3      placement = "cross L3"
	unstable     placement = "unstable" // it changed during the run, or the CPUs were busy: never compared
	anyPlacement placement = "any"      // see task.ignoresPlacement
)

var comparedPlacements = []placement{sharedL3, crossL3, anyPlacement}

// A cache-line transfer takes 25 to 75 ns with a shared L3, and about 220 ns across L3 caches. Longer means busy CPUs.
const (
	maxSharedL3Nanoseconds = 130
	maxCrossL3Nanoseconds  = 300
)

// classifyPlacement classifies a run by the cache-line probes before and after it.
func classifyPlacement(before, after float64) placement {
	switch low, high := min(before, after), max(before, after); {
	case high < maxSharedL3Nanoseconds:
		return sharedL3
	case low >= maxSharedL3Nanoseconds && high < maxCrossL3Nanoseconds:
		return crossL3
	}
	return unstable
}

// A sample is one run.
type sample struct {
	timing
	Placement placement `json:"placement"`
	Probes    []float64 `json:"line_probe_ns,omitempty"`
	Packets   uint64    `json:"loopback_packets,omitempty"`
}

// An entry is all the runs of one library in one task.
type entry struct {
	Name    string   `json:"name"`
	Samples []sample `json:"runs"`
	Failure string   `json:"failure,omitempty"`
}

// times returns the times of the runs in a placement, fastest first.
func (e entry) times(p placement) []float64 {
	var times []float64
	for _, s := range e.Samples {
		if s.Placement == p {
			times = append(times, s.Nanoseconds)
		}
	}
	slices.Sort(times)
	return times
}

// bestPlacement returns the placement in which the most libraries have a run, and
// breaks ties by the run count. It does not depend on the measured times.
func bestPlacement(entries []entry) placement {
	support := func(p placement) []int {
		var libraries, runs int
		for _, e := range entries {
			if n := len(e.times(p)); n > 0 && e.Failure == "" {
				libraries++
				runs += n
			}
		}
		return []int{libraries, runs}
	}
	return slices.MaxFunc(comparedPlacements, func(a, b placement) int {
		return slices.Compare(support(a), support(b))
	})
}
