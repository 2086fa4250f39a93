package main

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/weft/weft/internal/bench"
)

var shmLibraries = newLibraries(environment{})

func shmTasks(t *testing.T, names ...string) []task {
	tasks, err := plan(options{transports: []string{shm}, benchmarks: names, repeats: 1, timeout: 1, within: 1})
	if err != nil {
		t.Fatal(err)
	}
	return tasks
}

// simulate performs at most limit runs. drift returns the CPUs' placement after each.
func simulate(groups []comparisonGroup, repeats, limit int, drift func(placement) placement) (runs int) {
	for now := sharedL3; runs < limit; runs++ {
		next, ok := chooseNextRun(groups, now, repeats)
		if !ok {
			break
		}
		run := sample{Nanoseconds: 1000, Solving: 2000, Total: 3000, Placement: now}
		now = drift(now)
		if next.task.ignoresPlacement() {
			run.Placement = anyPlacement
		} else if now != run.Placement {
			run.Placement = unstable
		}
		next.Samples = append(next.Samples, run)
	}
	return runs
}

func newRandomDrift(oneIn int) func(placement) placement {
	random := rand.New(rand.NewPCG(1, 2))
	return func(p placement) placement {
		if random.IntN(oneIn) > 0 {
			return p
		}
		return map[placement]placement{sharedL3: crossL3, crossL3: sharedL3}[p]
	}
}

func fewestRuns(r row) int {
	return slices.MinFunc(append(r.Peers, r.Weft), func(a, b summary) int { return a.Runs - b.Runs }).Runs
}

func TestEveryRowGetsItsRepeatsInOnePlacement(t *testing.T) {
	groups := newComparisonGroups(shmTasks(t, "pingpong", "allreduce", "put", "heat", bench.Startup), shmLibraries)
	least := 3 * len(slices.Concat(groups...))
	if runs := simulate(groups, 3, 10*least, newRandomDrift(10)); runs > least*3/2 {
		t.Errorf("it took %d runs, where %d could do", runs, least)
	}
	for _, r := range collectRows(groups) {
		if r.Speedup != 1 || fewestRuns(r) < 3 {
			t.Errorf("%v has speedup %v from %d runs", r.task, r.Speedup, fewestRuns(r))
		}
	}
}

func TestNoRowIsRepeatedWhileAnotherCannotBeCompared(t *testing.T) {
	groups, drift := newComparisonGroups(shmTasks(t, "allreduce", "put", "get"), shmLibraries), newRandomDrift(6)
	simulate(groups, 3, 1000, func(p placement) placement {
		rows := collectRows(groups)
		if slices.ContainsFunc(rows, func(r row) bool { return r.Speedup == 0 }) &&
			slices.ContainsFunc(rows, func(r row) bool { return r.Speedup > 0 && fewestRuns(r) > 1 }) {
			t.Fatalf("got %+v", rows)
		}
		return drift(p)
	})
}

func TestUnstablePlacementAndFailuresEndTheRuns(t *testing.T) {
	groups := newComparisonGroups(shmTasks(t, "barrier"), shmLibraries)
	groups[0][1].Failure = "crashed"
	if runs, expected := simulate(groups, 2, 1000, newRandomDrift(1)), 2*3*attemptsPerRun; runs != expected {
		t.Errorf("got %d runs, expected %d", runs, expected)
	}
	if r := collectRows(groups)[0]; r.Speedup != 0 || len(r.Entries[1].Samples) > 0 {
		t.Errorf("got %+v", r)
	}
}

// Changing the phase restarts the peers' jobs, which takes seconds.
func TestARoundEntersEachPhaseOnce(t *testing.T) {
	groups, drift := newComparisonGroups(shmTasks(t, "barrier", "fanout-post", "am-gups"), shmLibraries), newRandomDrift(5)
	var phases []int
	simulate(groups, 1, 1000, func(p placement) placement {
		if next, ok := chooseNextRun(groups, p, 1); ok {
			phases = append(phases, next.task.getPhase())
		}
		return drift(p)
	})
	if phases = slices.Compact(phases); len(phases) != 4 {
		t.Errorf("the phases were %v, expected one for each of 2, 4, 8 and 32 ranks", phases)
	}
}
