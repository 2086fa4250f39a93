package shmem

import (
	"cmp"
	"fmt"

	"github.com/weft/weft/internal/cacheline"
	"github.com/weft/weft/internal/engine"
	"github.com/weft/weft/internal/ordered"
)

// In the flat barrier each rank sets its own flag and polls all the others, in one round.
// A waiter polls maxSpinCount times, or yields maxYieldCount times if oversubscribed, and then sleeps in the engine.
const maxSpinCount, maxYieldCount = 1024, 32

// waitState describes a wait for the flags of the ranks in [nextRank, endRank).
type waitState struct {
	row flagRow
	// If stage is not zero, the flags must also reach that stage of the tree barrier.
	expectedFlag, stage uint64
	nextRank, endRank   int
	inBarrier, hasSlept bool
	// sleepReason is the value that this rank has stored in its wakeupState, and wakeReason one that a waker has cleared.
	sleepReason, wakeReason int32
	err                     error
	// peerRevoked is set if err names a rank that closed only because the collectives had been revoked.
	peerRevoked bool
}

// Barrier returns when every rank has called it.
func (w *Workspace) Barrier() {
	if w.beginRound(0) {
		w.SetFlag()
		w.WaitForFlags(allRanks)
	}
}

// IsSynchronized reports whether all rounds are complete. Only then may a caller run a round with AdvanceRound.
func (w *Workspace) IsSynchronized() bool { return w.completedRound == w.round }

// SetFlag publishes what this rank has written in this round.
func (w *Workspace) SetFlag() { w.publish(&w.row.at(w.rank).value, w.expectedFlag) }

// publish stores to a word of this rank's flag.
func (w *Workspace) publish(word *uint64, value uint64) {
	ordered.AnnotateRelease()
	ordered.StoreRelease(word, value)
	if w.wakeup.hasSleepers.Load() {
		w.wakeSleepers()
	}
}

// WaitForFlags waits until every rank has set its flag for this round, if root is this rank
// or allRanks. It reports whether this rank must read the staging buffers; on failure it sets w.Err.
func (w *Workspace) WaitForFlags(root int) bool {
	switch {
	case root != allRanks:
		return root == w.rank && w.waitAsRoot()
	case w.tree != nil:
		w.runTreeBarrier(w.round)
		return w.Err == nil
	case w.completedRound+1 == w.round && w.spinOnFlags(w.row, w.expectedFlag, 0, w.size):
		w.completedRound++
	default:
		w.waitThroughRound(w.round, true)
	}
	for _, neighbor := range w.wakeupNeighbors {
		if neighbor.sleepReason.Load() == sleepingInBarrier {
			w.wakeNeighbors()
		}
	}
	return w.Err == nil
}

// waitAsRoot waits for the flags of ranks that do not wait themselves.
func (w *Workspace) waitAsRoot() bool {
	if w.tree == nil {
		w.waitThroughRound(w.round, false)
	} else if w.waitForRanks(0, w.size, max(w.completedRound, w.gatheredRound)+1, w.round) {
		w.gatheredRound = w.round
	}
	return w.Err == nil
}

func (w *Workspace) waitThroughRound(last uint64, inBarrier bool) {
	for w.completedRound < last && w.waitForRound(w.completedRound+1, 0, w.size, inBarrier) {
		w.completedRound++
	}
}

// waitForRank waits for one rank's flag. Its earlier flags show that it has used the same offsets as this rank.
func (w *Workspace) waitForRank(rank int) bool {
	if !w.waitForRanks(rank, rank+1, w.completedRound+1, w.round) {
		return false
	}
	if w.size == 2 {
		w.completedRound = w.round
	}
	return true
}

// waitForRanks is waitForRound for each round from firstRound to lastRound.
func (w *Workspace) waitForRanks(first, end int, firstRound, lastRound uint64) bool {
	for round := firstRound; round <= lastRound; round++ {
		if !w.waitForRound(round, first, end, false) {
			return false
		}
	}
	return true
}

// waitForRound waits until the ranks in [first, end) have set the same flag for round as this rank.
func (w *Workspace) waitForRound(round uint64, first, end int, inBarrier bool) bool {
	row, expected := w.row, w.expectedFlag
	if round != w.round {
		row = w.getRow(round)
		expected = row.at(w.rank).value
	}
	if !w.spinOnFlags(row, expected, first, end) {
		w.waitSlowly(waitState{row: row, expectedFlag: expected, nextRank: first, endRank: end, inBarrier: inBarrier})
	}
	return w.Err == nil
}

func (w *Workspace) waitSlowly(wait waitState) {
	w.wait = wait
	w.Err = w.yieldOrSleep()
	ordered.AnnotateAcquire()
}

func (w *Workspace) spinUntilAtLeast(word *uint64, value uint64) bool {
	for spinsLeft := w.spinCount; ordered.LoadAcquire(word) < value; spinsLeft-- {
		if spinsLeft == 0 {
			return false
		}
		cacheline.Pause()
	}
	return true
}

func (w *Workspace) spinOnFlags(row flagRow, expected uint64, rank, end int) bool {
	for spinsLeft := w.spinCount; rank < end; {
		if rank == w.rank || ordered.LoadAcquire(&row.at(rank).value) == expected {
			rank++
		} else if spinsLeft > 0 {
			spinsLeft--
			cacheline.Pause()
		} else {
			return false
		}
	}
	ordered.AnnotateAcquire()
	return true
}

// isDone reports whether all the flags are as expected, or nextRank has set another value.
func (s *waitState) isDone() bool {
	for ; s.nextRank < s.endRank; s.nextRank++ {
		if value := ordered.LoadAcquire(&s.row.at(s.nextRank).value); value != s.expectedFlag {
			return (value^s.expectedFlag)&phaseBit == 0
		}
		if !s.hasReachedStage(s.nextRank) {
			return false
		}
	}
	return true
}

func (s *waitState) hasReachedStage(rank int) bool {
	return s.stage == 0 || ordered.LoadAcquire(&s.row.at(rank).stage) >= s.stage
}

func (w *Workspace) yieldOrSleep() (err error) {
	s := &w.wait
	// An oversubscribed rank yields here, since the engine's memory is cold after each context switch.
	// Without that, a barrier on 2 CPUs takes 20% longer with 8 ranks, and 45% with 32.
	for range maxYieldCount {
		if w.spinCount != 0 || s.isDone() || !w.team.Yield() {
			break
		}
	}
	for err == nil && !s.isDone() {
		err = w.sleepInEngine()
	}
	if s.peerRevoked {
		w.team.WaitForRevocation()
		err = cmp.Or(w.Ctx.Err(), err)
	}
	if err == nil && s.nextRank < s.endRank {
		actual := ordered.LoadAcquire(&s.row.at(s.nextRank).value)
		err = w.team.ExplainTagMismatch(s.expectedFlag&^phaseBit, w.comm.TeamRank(s.nextRank), actual&^phaseBit)
	}
	return err
}

// sleepInEngine also returns when there is a wakeup to forward.
func (w *Workspace) sleepInEngine() error {
	defer w.forwardWakeups() // WaitUntil panics if the call is revoked.
	err := w.team.WaitUntil(w, w.pollFunc)
	return cmp.Or(err, w.wait.err)
}

func (w *Workspace) pollWait() bool {
	s := &w.wait
	if s.isDone() {
		return true
	}
	s.err = w.team.CollectiveErr()
	if s.err == nil && s.hasSlept {
		s.err = w.checkFailedRanks()
	}
	return s.err != nil || s.wakeReason > 0
}

// checkFailedRanks returns an error for a rank that has not set its flag and never will.
func (w *Workspace) checkFailedRanks() error {
	s := &w.wait
	for rank := s.nextRank; rank < s.endRank; rank++ {
		teamRank := w.comm.TeamRank(rank)
		err := w.team.MemberErr(teamRank)
		if w.wakeups[rank].closed.Load() {
			err = &engine.PeerError{Rank: teamRank, Err: fmt.Errorf("the peer has %w without making this call", engine.ErrClosed)}
		}
		if err != nil && ((ordered.LoadAcquire(&s.row.at(rank).value)^s.expectedFlag)&phaseBit != 0 || !s.hasReachedStage(rank)) {
			s.peerRevoked = w.wakeups[rank].revoked.Load()
			if s.peerRevoked {
				err = &engine.PeerError{Rank: teamRank, Err: fmt.Errorf("%w: its collectives are revoked", engine.ErrAborted)}
			}
			return err
		}
	}
	return nil
}

// FindMismatch checks, without waiting, the flags of the rounds that this rank did not wait for.
func (w *Workspace) FindMismatch() (expected uint64, teamRank int, actual uint64, found bool) {
	for round := w.completedRound + 1; round <= w.round; round++ {
		row := w.getRow(round)
		for rank := range w.size {
			expected, actual = row.at(w.rank).value, ordered.LoadAcquire(&row.at(rank).value)
			if actual != expected && (actual^expected)&phaseBit == 0 {
				return expected &^ phaseBit, w.comm.TeamRank(rank), actual &^ phaseBit, true
			}
		}
	}
	return 0, 0, 0, false
}
