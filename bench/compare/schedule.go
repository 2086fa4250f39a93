package main

import "slices"

// A runSeries is the runs of one library in one task.
type runSeries struct {
	task    task
	library library
	*entry
}

// A comparisonGroup is the series that are compared with each other, and so need runs in the
// same placement: those of a row and its baseline, or of all the sizes of a plotted benchmark.
type comparisonGroup []runSeries

// attemptsPerRun bounds the attempts for a group whose placement keeps changing.
const attemptsPerRun = 4

// newComparisonGroups creates a series for each task and each library that supports it.
func newComparisonGroups(tasks []task, libraries map[string][]library) []comparisonGroup {
	var groups []comparisonGroup
	indexes := map[task]int{}
	for _, t := range tasks {
		key := t.getBaseline()
		if t.isPlotted() {
			key.Bytes = 0
		}
		index, ok := indexes[key]
		if !ok {
			index, indexes[key] = len(groups), len(groups)
			groups = append(groups, nil)
		}
		for _, lib := range libraries[t.Transport] {
			if lib.supports(t) {
				groups[index] = append(groups[index], runSeries{t, lib, &entry{Name: lib.name()}})
			}
		}
	}
	return groups
}

// withoutFailed omits the libraries that have failed, which get no more runs.
func (c comparisonGroup) withoutFailed() comparisonGroup {
	return slices.DeleteFunc(slices.Clone(c), func(s runSeries) bool { return s.Failure != "" })
}

// withFewestRuns returns the first series with the fewest runs in a placement.
func (c comparisonGroup) withFewestRuns(p placement) runSeries {
	return slices.MinFunc(c, func(a, b runSeries) int { return len(a.times(p)) - len(b.times(p)) })
}

// completedRounds counts the rounds that the whole group has run in one placement, or has abandoned.
func (c comparisonGroup) completedRounds() int {
	attempts := 0
	for _, s := range c {
		attempts += len(s.Samples)
	}
	rounds := attempts / (attemptsPerRun * len(c))
	for _, p := range comparedPlacements {
		rounds = max(rounds, len(c.withFewestRuns(p).times(p)))
	}
	return rounds
}

// missingRuns returns the number of runs that the group needs to reach rounds in placement p.
func (c comparisonGroup) missingRuns(p placement, rounds int) (runs int) {
	for _, s := range c {
		runs += max(0, rounds-len(s.times(p)))
	}
	return runs
}

// A scheduledRun is the next run to perform.
type scheduledRun struct {
	runSeries
	round int
	// suboptimal is set if the other placement would need fewer runs.
	suboptimal bool
}

// chooseNextRun selects a run for the current placement, and reports false once all groups have
// had their repeats. No group gets more than one round ahead of another, so rows that cannot be
// compared yet come first. Among the groups that are behind, the lowest phase runs first, and
// in it those that started in another placement are deferred as long as possible.
func chooseNextRun(groups []comparisonGroup, current placement, repeats int) (next scheduledRun, ok bool) {
	best := []int{repeats}
	for _, c := range groups {
		c = c.withoutFailed()
		if len(c) == 0 {
			continue
		}
		rounds := c.completedRounds()
		cheapest := slices.MinFunc(comparedPlacements, func(a, b placement) int {
			return c.missingRuns(a, rounds+1) - c.missingRuns(b, rounds+1)
		})
		p := current
		if c[0].task.ignoresPlacement() {
			p = anyPlacement
		} else if current == unstable {
			p = cheapest
		}
		cost := []int{rounds, c[0].task.getPhase(), c.missingRuns(p, rounds+1) - c.missingRuns(cheapest, rounds+1)}
		if slices.Compare(cost, best) < 0 {
			best = cost
			next, ok = scheduledRun{c.withFewestRuns(p), rounds + 1, cost[2] > 0}, true
		}
	}
	return next, ok
}

// collectRows returns the result of each task.
func collectRows(groups []comparisonGroup) (rows []row) {
	series := slices.Concat(groups...)
	var entries []entry
	for i, s := range series {
		entries = append(entries, *s.entry)
		if i+1 == len(series) || series[i+1].task != s.task {
			rows = append(rows, newRows(s.task, entries)...)
			entries = nil
		}
	}
	return rows
}
