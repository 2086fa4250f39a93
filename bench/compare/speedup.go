package main

import (
	"cmp"
	"math"
	"slices"
)

// A summary is a library's median time in one placement.
type summary struct {
	Name        string  `json:"name"`
	Nanoseconds float64 `json:"ns_per_op"`
	Runs        int     `json:"runs"`
}

func (e entry) summarize(p placement) summary {
	times := e.times(p)
	if len(times) == 0 {
		return summary{Name: e.Name}
	}
	// Of two middle runs the faster counts, since a disturbance only ever adds time.
	return summary{Name: e.Name, Nanoseconds: times[(len(times)-1)/2], Runs: len(times)}
}

// A row is the result of a task.
type row struct {
	task
	Placement placement `json:"placement"`
	Weft      summary   `json:"weft,omitzero"`
	Peers     []summary `json:"peers"`             // fastest first
	Absent    []string  `json:"absent,omitempty"`  // have no run in the placement
	Failed    []string  `json:"failed,omitempty"`  // Entries gives the causes
	Speedup   float64   `json:"speedup,omitempty"` // the fastest peer's time over weft's
	Entries   []entry   `json:"contenders"`
}

// newRow compares the entries in their best placement. There is no speedup if
// a peer is absent from it, since that peer may be the fastest.
func newRow(t task, entries []entry) row {
	r := row{task: t, Placement: bestPlacement(entries), Entries: entries}
	for _, e := range entries {
		s := e.summarize(r.Placement)
		if e.Failure != "" {
			r.Failed = append(r.Failed, e.Name)
		} else if s.Runs == 0 {
			r.Absent = append(r.Absent, e.Name)
		}
		if s.Runs == 0 {
			continue
		}
		if e.Name != weftName {
			r.Peers = append(r.Peers, s)
		} else if e.Failure == "" {
			r.Weft = s
		}
	}
	slices.SortStableFunc(r.Peers, func(a, b summary) int { return cmp.Compare(a.Nanoseconds, b.Nanoseconds) })
	if r.Weft.Runs > 0 && len(r.Peers) > 0 && len(r.Absent) == 0 {
		r.Speedup = r.Peers[0].Nanoseconds / r.Weft.Nanoseconds
	}
	return r
}

func (r row) fastest() summary {
	if len(r.Peers) == 0 {
		return summary{Name: "-"}
	}
	return r.Peers[0]
}

// getBaselineRatio returns weft's time in r over its time in r's baseline, in the same placement, or 0 if one is missing.
func (r row) getBaselineRatio(rows []row) float64 {
	baseline := r.getBaseline()
	index := slices.IndexFunc(rows, func(other row) bool { return other.task == baseline })
	if index < 0 || baseline == r.task {
		return 0
	}
	for _, e := range rows[index].Entries {
		if s := e.summarize(r.Placement); e.Name == weftName && s.Runs > 0 {
			return r.Weft.Nanoseconds / s.Nanoseconds
		}
	}
	return 0
}

// A mean summarizes a set of cases on one transport.
type mean struct {
	Transport string  `json:"transport"`
	Set       string  `json:"set"`     // see task.getMeanSet
	Speedup   float64 `json:"speedup"` // geometric mean of the compared cases
	Cases     int     `json:"cells"`
	Compared  int     `json:"compared"`
	Slower    int     `json:"slower"` // cases with a speedup under 1
	// median is the median speedup, which a few outliers do not affect.
	median float64
}

// computeMeans returns the mean of each set that has a compared case, in the order of the rows.
func computeMeans(rows []row) (means []mean) {
	var sets []mean
	speedups := map[mean][]float64{}
	for _, r := range rows {
		set := mean{Transport: r.Transport, Set: r.getMeanSet()}
		if set.Set != "" && speedups[set] == nil {
			sets = append(sets, set)
		}
		speedups[set] = append(speedups[set], r.Speedup)
	}
	for _, set := range sets {
		if m := set.withSpeedups(speedups[set]); m.Compared > 0 {
			means = append(means, m)
		}
	}
	return means
}

// withSpeedups returns m with the statistics of speedups, in which 0 means that a case was not compared.
func (m mean) withSpeedups(speedups []float64) mean {
	m.Cases = len(speedups)
	speedups = slices.DeleteFunc(speedups, func(speedup float64) bool { return speedup == 0 })
	m.Compared = len(speedups)
	if m.Compared == 0 {
		return m
	}
	logSum := 0.0
	for _, speedup := range speedups {
		logSum += math.Log(speedup)
		if speedup < 1 {
			m.Slower++
		}
	}
	slices.Sort(speedups)
	m.Speedup, m.median = math.Exp(logSum/float64(m.Compared)), speedups[(m.Compared-1)/2]
	return m
}
