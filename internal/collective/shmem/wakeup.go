package shmem

import "math/bits"

// Wakeups travel along a binary tree, which needs few connections. After a flat barrier each rank wakes its tree neighbors.
// The wakeup for a single rank's flag is forwarded away from that rank, by the nearest ranks that sleep on it.

const sleepingInBarrier = -1

// RequestWakeup implements engine.Sleeper.
func (w *Workspace) RequestWakeup() (unfenced bool) {
	w.wait.hasSlept = true
	if w.wait.inBarrier {
		return w.setSleepReason(sleepingInBarrier)
	}
	changed := w.setSleepReason(int32(w.wait.nextRank + 1))
	return !w.wakeups[w.wait.nextRank].hasSleepers.Swap(true) || changed
}

func (w *Workspace) setSleepReason(reason int32) (changed bool) {
	previous := w.wakeup.sleepReason.Swap(reason)
	if previous == 0 && w.wait.sleepReason != 0 {
		w.wait.wakeReason = w.wait.sleepReason
	}
	w.wait.sleepReason = reason
	return previous != reason
}

// forwardWakeups clears the sleep reason, and forwards the wakeups that this rank has received.
func (w *Workspace) forwardWakeups() {
	if w.wait.sleepReason == 0 {
		return
	}
	earlier := w.wait.wakeReason
	w.setSleepReason(0)
	if earlier > 0 && earlier != w.wait.wakeReason {
		w.wakeSubtree(w.rank, int(earlier-1))
	}
	if w.wait.wakeReason > 0 {
		w.wakeSubtree(w.rank, int(w.wait.wakeReason-1))
	}
	w.wait.wakeReason = 0
}

// wakeRank wakes rank if it sleeps for that reason, and reports whether it did.
func (w *Workspace) wakeRank(rank int, reason int32) bool {
	sleepReason := &w.wakeups[rank].sleepReason
	if sleepReason.Load() != reason || !sleepReason.CompareAndSwap(reason, 0) {
		return false
	}
	w.team.WakeMember(w.comm.TeamRank(rank))
	return true
}

// listWakeupNeighbors returns a rank's parent and children, any of which may be out of range.
func listWakeupNeighbors(rank int) [3]int { return [...]int{(rank - 1) >> 1, 2*rank + 1, 2*rank + 2} }

// findNextHop returns the tree neighbor of from that is on the path to to.
func findNextHop(from, to int) int {
	if levels := bits.Len(uint(to+1)) - bits.Len(uint(from+1)); levels > 0 && (to+1)>>levels == from+1 {
		return (to+1)>>(levels-1) - 1
	}
	return (from - 1) >> 1
}

func (w *Workspace) wakeNeighbors() {
	for _, rank := range listWakeupNeighbors(w.rank) {
		if uint(rank) < uint(w.size) {
			w.wakeRank(rank, sleepingInBarrier)
		}
	}
}

func (w *Workspace) wakeSleepers() {
	w.wakeup.hasSleepers.Store(false)
	w.wakeSubtree(w.rank, w.rank)
}

// wakeSubtree wakes the nearest ranks that sleep on the flag of origin, below node in the tree rooted at origin.
func (w *Workspace) wakeSubtree(node, origin int) {
	for _, rank := range listWakeupNeighbors(node) {
		isChild := uint(rank) < uint(w.size) && (node == origin || rank != findNextHop(node, origin))
		if isChild && !w.wakeRank(rank, int32(origin+1)) {
			w.wakeSubtree(rank, origin)
		}
	}
}

// MarkClosed tells the other ranks that this one will set no more flags, and whether its collectives had been revoked.
func (w *Workspace) MarkClosed(revoked bool) {
	w.wakeup.revoked.Store(revoked)
	w.wakeup.closed.Store(true)
	w.wakeNeighbors()
	w.wakeSleepers()
}
