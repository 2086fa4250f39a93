package exchange

import (
	"testing"
	"time"
)

func TestCopySelectorFollowsTheFasterMode(t *testing.T) {
	var selector copySelector
	var now time.Time
	step := uint64(0)
	for _, isTwoCopiesFaster := range []bool{false, true, true, false} {
		slowCount := 0
		for i := range cycleLength {
			step++
			duration := 10 * time.Microsecond
			if selector.usesTwoCopies != isTwoCopiesFaster {
				duration *= 2
				if i >= firstTrialStep {
					slowCount++
				}
			} else if i%trialLength == 0 {
				duration = time.Second // an interruption in the faster mode's trial
			}
			now = now.Add(duration)
			selector.recordStepEnd(step, func() time.Time { return now })
		}
		if slowCount != trialLength {
			t.Errorf("up to step %d, %d steps used the slower mode, expected %d", step, slowCount, trialLength)
		}
	}
}
