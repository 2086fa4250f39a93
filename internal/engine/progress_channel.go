package engine

import (
	"context"
	"sync/atomic"

	"github.com/weft/weft/internal/backoff"
)

// A goroutine that waits on a channel for a handler is normally woken by the background goroutine. If it is alone, and
// its message comes soon, it is twice as fast for it to poll by itself. So it tries that, less often after each failure.

// channelPoller is the state of PollBriefly.
type channelPoller struct {
	backoff.Retry
	isPolling atomic.Bool
	// hasOtherWaiter is set if another goroutine has begun to wait during the poll.
	hasOtherWaiter atomic.Bool
}

// PollBriefly may make progress until isDone, which reads a channel, returns true. It reports whether that has. It stops
// when a handler has run for some other goroutine, or nothing has moved for backoff.MaxPollWindow. It never parks.
func (e *Engine) PollBriefly(ctx context.Context, isDone func() bool) bool {
	p := &e.channelPoller
	if p.isPolling.Load() {
		p.hasOtherWaiter.Store(true)
		return false
	}
	if !p.IsDue() || p.isPolling.Swap(true) {
		return false
	}
	e.mu.lock()
	wait := waitCondition{pollAllLinks: true}
	// While the background goroutine is still in use, it is itself among the runnable ones.
	isTakingOver := e.ticker.handOffsLeft > 0
	if !e.hasProgressOwner() && e.config.Scheduler == nil && (isTakingOver || !e.backoff.HasWokenGoroutines()) {
		e.waiters.hasProgressOwner = true
		e.pollUntilHandlerRuns(ctx, &wait, isDone)
		e.waiters.hasProgressOwner = false
	}
	p.isPolling.Store(false)
	if p.hasOtherWaiter.Swap(false) || !wait.satisfied {
		p.Record(false)
		e.ticker.handOffsLeft = max(e.ticker.handOffsLeft, 1)
	} else if !isTakingOver {
		p.Record(true)
	}
	if e.ticker.handOffsLeft > 0 {
		e.handOffToBackground()
	}
	e.unlockAndHandOff()
	return wait.satisfied
}

func (e *Engine) pollUntilHandlerRuns(ctx context.Context, wait *waitCondition, isDone func() bool) {
	var idle backoff.Wait
	e.links.scheduleBufferedFlush()
	for callCount := e.handlers.callCount; !e.isSatisfied(wait, isDone) && callCount == e.handlers.callCount; {
		if e.waiters.wakingCount > 0 || e.shutdown.stopErr != nil || ctx.Err() != nil {
			break
		}
		e.ticker.markPolled()
		if e.progress(wait, isDone) {
			idle = backoff.Wait{}
			e.mu.yieldIfContended()
		} else if idle.HasSpun() && idle.HasLasted(backoff.MaxPollWindow, e.now()) || !e.backOff(&idle, wait) {
			break
		}
	}
	if wait.since != 0 {
		e.endWait(wait)
	}
}
