package observe

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"
)

// waitGraph is the wait-for graph of a job's ranks.
type waitGraph struct {
	ranks []Rank
	// progress has each rank's latest collective on each of its teams.
	progress []map[TeamName]uint64
}

func newWaitGraph(ranks []Rank) *waitGraph {
	g := &waitGraph{ranks, make([]map[TeamName]uint64, len(ranks))}
	for rank, r := range ranks {
		if r.Status != nil {
			g.progress[rank] = map[TeamName]uint64{}
			for _, p := range r.Status.Teams {
				g.progress[rank][p.Team] = p.Number
			}
		}
	}
	return g
}

// listAwaitedRanks returns the ranks that could complete wait.
func (g *waitGraph) listAwaitedRanks(rank int, wait Wait) (awaited []int) {
	if wait.ForClose {
		for other, r := range g.ranks {
			// Close does not wait for a rank that has failed, and the wait does not list it.
			if r.Status == nil && slices.Contains(wait.Peers, other) || r.Status != nil && !r.Status.Closing {
				awaited = append(awaited, other)
			}
		}
		return awaited
	}
	for _, peer := range wait.Peers {
		switch c := wait.Collective; {
		case peer < 0 || peer >= len(g.ranks):
		case c != nil && g.progress[peer][c.Team] >= c.Number:
		case wait.Any && peer == rank && len(wait.Peers) > 1:
		default:
			awaited = append(awaited, peer)
		}
	}
	return awaited
}

// hasSpecificWait reports whether a rank waits for specific ranks, rather than only for a wildcard.
func (g *waitGraph) hasSpecificWait(rank int) bool {
	isSpecific := func(w Wait) bool { return !w.Any && len(g.listAwaitedRanks(rank, w)) > 0 }
	return slices.ContainsFunc(g.ranks[rank].Status.Waits, isSpecific)
}

// buildEdges returns, for each rank, the ranks that it waits for. A rank that is running a handler has no edges: the
// handler is what blocks it.
func (g *waitGraph) buildEdges() [][]int {
	edges := make([][]int, len(g.ranks))
	for rank, r := range g.ranks {
		if r.Status == nil || r.Status.InHandler {
			continue
		}
		// A wildcard wait, as in a server's goroutine, is less informative than a wait for a specific rank.
		specific := g.hasSpecificWait(rank)
		for _, wait := range r.Status.Waits {
			if !wait.Any || !specific {
				edges[rank] = append(edges[rank], g.listAwaitedRanks(rank, wait)...)
			}
		}
		slices.Sort(edges[rank])
		edges[rank] = slices.Compact(edges[rank])
	}
	return edges
}

// findCauses describes the ranks outside weft that others wait for, and then the cycles.
func (g *waitGraph) findCauses() (causes []string) {
	edges := g.buildEdges()
	waiters := make([][]int, len(edges))
	for rank, awaited := range edges {
		for _, peer := range awaited {
			waiters[peer] = append(waiters[peer], rank)
		}
	}
	var sinks []int
	var activities []string
	missing, waiting := map[string][]int{}, map[string][]int{}
	for rank, r := range g.ranks {
		if len(edges[rank]) > 0 {
			continue
		}
		sinks = append(sinks, rank)
		isWaiting := r.Status != nil && !r.Status.InHandler && len(r.Status.Waits) > 0
		if !isWaiting && len(waiters[rank]) > 0 {
			activity := g.describeActivity(rank)
			if missing[activity] == nil {
				activities = append(activities, activity)
			}
			missing[activity] = append(missing[activity], rank)
			waiting[activity] = append(waiting[activity], waiters[rank]...)
		}
	}
	for _, activity := range activities {
		subject := "it"
		if len(missing[activity]) > 1 {
			subject = "each"
		}
		causes = append(causes, fmt.Sprintf("missing: %s, needed by %s; %s %s",
			FormatRanks(missing[activity]), FormatRanks(waiting[activity]), subject, activity))
	}
	causes = append(causes, g.findCycles(edges, waiters, sinks)...)
	causes = append(causes, g.findUncoveredRanks()...)
	if len(causes) == 0 {
		return []string{"no rank is missing, and there is no cycle: the job may just be slow"}
	}
	return causes[:min(len(causes), maxCauses)]
}

// findUncoveredRanks describes the ranks that a wait lists, but that have joined at the job's address and so give no status.
func (g *waitGraph) findUncoveredRanks() []string {
	var uncovered, waiters []int
	for rank, r := range g.ranks {
		if r.Status == nil {
			continue
		}
		for _, wait := range r.Status.Waits {
			for _, peer := range wait.Peers {
				if peer >= len(g.ranks) {
					uncovered, waiters = append(uncovered, peer), append(waiters, rank)
				}
			}
		}
	}
	if uncovered == nil {
		return nil
	}
	return []string{fmt.Sprintf("not covered: %s, which weft run did not start, and %s may need", FormatRanks(uncovered), FormatRanks(waiters))}
}

// findCycles describes the cycles among the ranks that would still be blocked if every rank in sinks made progress.
func (g *waitGraph) findCycles(edges, waiters [][]int, sinks []int) (found []string) {
	// pendingCount counts the ranks that each rank still waits for.
	pendingCount := make([]int, len(edges))
	for rank := range edges {
		pendingCount[rank] = len(edges[rank])
		if pendingCount[rank] > 0 && !g.hasSpecificWait(rank) {
			pendingCount[rank] = 1
		}
	}
	release := func(queue []int) {
		for ; len(queue) > 0; queue = queue[1:] {
			for _, waiter := range waiters[queue[0]] {
				pendingCount[waiter]--
				if pendingCount[waiter] == 0 {
					queue = append(queue, waiter)
				}
			}
		}
	}
	release(sinks)
	isBlocked := func(rank int) bool { return pendingCount[rank] > 0 }
	for start := range edges {
		for isBlocked(start) && len(found) < maxCauses {
			// A blocked rank waits for another blocked rank, so the walk must reach a cycle.
			var path []int
			position := map[int]int{} // in path, counting from 1
			rank := start
			for ; position[rank] == 0; rank = edges[rank][slices.IndexFunc(edges[rank], isBlocked)] {
				path = append(path, rank)
				position[rank] = len(path)
			}
			cycle := path[position[rank]-1:]
			found = append(found, g.describeCycle(cycle))
			for _, rank := range cycle {
				pendingCount[rank] = 0
			}
			release(cycle)
		}
	}
	return found
}

func (g *waitGraph) describeCycle(cycle []int) string {
	const maxListed = 16
	var names []string
	for _, rank := range cycle[:min(len(cycle), maxListed)] {
		names = append(names, strconv.Itoa(rank))
	}
	if len(cycle) > maxListed {
		names = append(names, fmt.Sprintf("(%d more)", len(cycle)-maxListed))
	}
	// The ranks' statuses are not simultaneous, so a running job can show a cycle.
	diagnosis := "deadlock"
	for _, rank := range cycle {
		if longest := g.ranks[rank].Status.Waits[0].Length; longest > 0 && longest < time.Second {
			diagnosis = "a cycle that is under a second old, and may be transient"
		}
	}
	return fmt.Sprintf("%s: each of these ranks waits for the next: %s -> %d", diagnosis, strings.Join(names, " -> "), cycle[0])
}
