package exchange

import (
	"os"
	"time"

	"github.com/weft/weft/internal/topology"
)

// A single copy is faster only between cores that share an L3 cache. Between others it takes up to twice as long as two,
// since the sender's next writes to its slice must take each line back from the receiver's cache.
//
// Ranks that are bound to different caches never use it. But unbound ranks and virtual CPUs migrate, so a sender periodically
// times whole steps in both modes, with the computation between them. If that hides the difference, the choice matters little.

// findCache identifies the L3 cache to which the rank is bound, or returns topology.Unknown.
func findCache() int {
	mask, _ := topology.GetAffinity() // Without a mask, the domain is unknown.
	return topology.FindDomain(os.DirFS("/"), mask).L3
}

// mayShareCache reports whether two results of findCache may be the same cache.
func mayShareCache(a, b int) bool { return a == b || a == topology.Unknown || b == topology.Unknown }

// A trial is trialLength steps in one mode, of which the first two only adapt the caches. In each cycle, a trial with offers
// follows firstTrialStep steps, and then one without. Neighbors count the same steps, so their trials coincide.
const cycleLength, firstTrialStep, trialLength = 256, 8, 6

// copySelector chooses between one copy and two. Its zero value chooses one.
type copySelector struct {
	// usesTwoCopies is the choice for the next step.
	usesTwoCopies bool
	// stepEnds has the times at which the steps of the two trials ended.
	stepEnds [2 * trialLength]time.Time
}

// recordStepEnd follows each step. It calls getTime only during a trial.
func (s *copySelector) recordStepEnd(step uint64, getTime func() time.Time) {
	index := int(step%cycleLength) - firstTrialStep - 1
	if index < -1 || index >= len(s.stepEnds) {
		return
	}
	if index >= 0 {
		s.stepEnds[index] = getTime()
	}
	s.usesTwoCopies = index+1 >= trialLength
	if index == len(s.stepEnds)-1 {
		s.usesTwoCopies = measureTrial(s.stepEnds[trialLength:]) < measureTrial(s.stepEnds[:trialLength])
	}
}

// measureTrial returns the shorter time of a trial's last two pairs of steps, so that one interruption does not count.
func measureTrial(stepEnds []time.Time) time.Duration {
	return min(stepEnds[3].Sub(stepEnds[1]), stepEnds[5].Sub(stepEnds[3]))
}
