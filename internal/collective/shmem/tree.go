package shmem

import (
	"slices"

	"github.com/weft/weft/internal/ordered"
	"github.com/weft/weft/internal/topology"
)

// The tree barrier gathers at a leader in each L3 cache, then in each NUMA node and socket, with at most maxFanIn ranks in a step.
// The leaders that remain are the roots. They wait for each other, and the release then travels down the same edges.
// Both ends of an edge compare their flags, so all ranks are known to be in the same call.

const (
	maxFanIn = 8
	noRank   = -1
)

// A rank with children stores 2*round plus one of these in the stage of its flag.
const subtreeArrived, subtreeReleased = 0, 1

// tree is a forest of the ranks, which every rank builds alike. A parent is lower than its children, and a root has noRank.
type tree struct {
	parents  []int
	children [][]int
	roots    []int
}

// buildTree takes each rank's domain. Ranks whose domains are equal, or unknown, are grouped in rank order.
func buildTree(domains []topology.Domain) *tree {
	t := &tree{parents: slices.Repeat([]int{noRank}, len(domains)), children: make([][]int, len(domains))}
	for rank := range domains {
		t.roots = append(t.roots, rank)
	}
	for _, getLevel := range []func(d topology.Domain) topology.Domain{
		func(d topology.Domain) topology.Domain { return d },
		func(d topology.Domain) topology.Domain { return topology.Domain{Socket: d.Socket, Node: d.Node} },
		func(d topology.Domain) topology.Domain { return topology.Domain{Socket: d.Socket} },
		func(topology.Domain) topology.Domain { return topology.Domain{} },
	} {
		for previousCount := 0; len(t.roots) > maxFanIn && len(t.roots) != previousCount; {
			previousCount = len(t.roots)
			t.mergeRoots(func(rank int) topology.Domain { return getLevel(domains[rank]) })
		}
	}
	return t
}

// mergeRoots divides the roots of each domain into groups of maxFanIn, and keeps the first of each group as a root.
func (t *tree) mergeRoots(getDomain func(rank int) topology.Domain) {
	var roots []int
	leaders, counts := map[topology.Domain]int{}, map[topology.Domain]int{}
	for _, rank := range t.roots {
		domain := getDomain(rank)
		if counts[domain]%maxFanIn == 0 {
			leaders[domain] = rank
			roots = append(roots, rank)
		} else {
			t.parents[rank] = leaders[domain]
			t.children[leaders[domain]] = append(t.children[leaders[domain]], rank)
		}
		counts[domain]++
	}
	t.roots = roots
}

// findCommonAncestor returns noRank if a and b are under different roots, or either is noRank.
func (t *tree) findCommonAncestor(a, b int) int {
	for a != b {
		a, b = min(a, b), t.parents[max(a, b)]
	}
	return a
}

// runTreeBarrier completes the rounds through round. Every rank must call it for the same rounds.
func (w *Workspace) runTreeBarrier(round uint64) {
	if w.waitForSubtrees(w.tree.children[w.rank], round) && w.waitForOtherSubtrees(round) {
		w.releaseSubtree(round)
	}
}

// waitForSubtrees waits until the given ranks and their descendants have set their flags through round.
func (w *Workspace) waitForSubtrees(ranks []int, round uint64) bool {
	for _, rank := range ranks {
		stage := 2*round + subtreeArrived
		if len(w.tree.children[rank]) == 0 {
			stage = 0
		}
		if rank != w.rank && !w.waitForStage(rank, round, stage) {
			return false
		}
	}
	return w.Err == nil
}

// waitForOtherSubtrees announces that this rank's subtree has arrived, and waits until all the others have.
func (w *Workspace) waitForOtherSubtrees(round uint64) bool {
	w.setStage(round, subtreeArrived)
	if parent := w.tree.parents[w.rank]; parent != noRank {
		return w.waitForStage(parent, round, 2*round+subtreeReleased)
	}
	return w.waitForSubtrees(w.tree.roots, round)
}

func (w *Workspace) releaseSubtree(round uint64) {
	w.setStage(round, subtreeReleased)
	w.completedRound = round
}

func (w *Workspace) setStage(round, stage uint64) {
	if len(w.tree.children[w.rank]) > 0 {
		w.publish(&w.getRow(round).at(w.rank).stage, 2*round+stage)
	}
}

// waitForStage waits until rank has set the same flags as this one through round, and has reached stage in that round.
func (w *Workspace) waitForStage(rank int, round, stage uint64) bool {
	if !w.waitForRanks(rank, rank+1, w.completedRound+1, round) {
		return false
	}
	row := w.getRow(round)
	if !w.spinUntilAtLeast(&row.at(rank).stage, stage) {
		w.waitSlowly(waitState{row: row, expectedFlag: row.at(w.rank).value, stage: stage, nextRank: rank, endRank: rank + 1})
	}
	ordered.AnnotateAcquire()
	return w.Err == nil
}
