//go:build !race

package simulator

import (
	"slices"

	"github.com/weft/weft/internal/engine"
)

// smallBufferLimit gives an assembly pool that holds only one active message above the eager limit.
const smallBufferLimit = 200 << 10

// runPreemption stalls a sender, up to three times, while its long active message holds the receiver's assembly
// pool. Another rank's long message must preempt it. The preempted transfer resumes during the later phases,
// which may cancel it or kill either rank, and which check for loss, duplication, reordering and leaked memory.
func (w *world) runPreemption() {
	receiver, sender := pick(w, w.ranks...), pick(w, w.ranks...)
	if receiver.bufferLimit != smallBufferLimit || sender == receiver {
		return
	}
	startLongAM := func(from *rank) *activeMessage {
		return from.startAM(receiver, plainID, engine.EagerLimit+1+w.rng.IntN(smallBufferLimit/2-engine.EagerLimit))
	}
	slow := startLongAM(sender)
	sender.startAM(receiver, plainID, 8) // This one must not overtake slow.
	otherRanks := slices.DeleteFunc(slices.Clone(w.ranks), func(r *rank) bool { return r == sender })
	for range 1 + w.rng.IntN(3) {
		started := w.runUntil(func() bool { return slow.handled || receiver.engine.Counters().Held >= slow.size })
		w.check(started, "hang: rank %d allocates no memory for active message %d", receiver.index, slow.id)
		w.runRandomSteps()

		w.setStalled(sender, receiver, true)
		previousCount := receiver.suspendCount
		waiting := startLongAM(pick(w, otherRanks...))
		handled := w.runUntil(func() bool { return waiting.handled })
		w.check(handled, "hang: the stalled rank %d blocks active message %d", sender.index, waiting.id)
		w.check(slow.handled || receiver.suspendCount > previousCount,
			"rank %d handled active message %d without suspending %d, although its pool holds only one", receiver.index, waiting.id, slow.id)
		w.setStalled(sender, receiver, false)
	}
}

func (w *world) setStalled(from, to *rank, stalled bool) {
	w.logEvent("the pipe from rank %d to rank %d is stalled: %t", from.index, to.index, stalled)
	for _, p := range w.pipes {
		if p.writer.rank == from && p.reader.rank == to {
			p.stalled = stalled
		}
	}
}
