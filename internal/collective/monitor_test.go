package collective

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"
)

func TestWaitersShareOneCheck(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var set monitorSet[int]
		errFailed, checkCount := errors.New("failed"), 0
		check := func(context.Context) error {
			checkCount++
			if checkCount == 3 {
				return errFailed
			}
			return nil
		}
		var monitors []*monitor
		for range 1000 {
			monitors = append(monitors, set.acquire(1, check))
		}
		set.release(1, monitors[0])
		<-monitors[1].ctx.Done()
		later := set.acquire(1, check)
		if later.ctx.Err() != nil {
			t.Error("a later waiter got the monitor that had ended")
		}
		for _, m := range monitors[1:] {
			if cause := context.Cause(m.ctx); !errors.Is(cause, errFailed) {
				t.Fatalf("got the cause %v, expected %v", cause, errFailed)
			}
			set.release(1, m)
		}
		set.release(1, later)
		time.Sleep(2 * failurePollInterval)
		if checkCount != 3 || len(set.byKey) != 0 {
			t.Errorf("got %d checks and %d remaining monitors, expected 3 and 0", checkCount, len(set.byKey))
		}
	})
}
