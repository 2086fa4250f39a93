package engine

import (
	"context"
	"slices"
	"sync/atomic"
	"time"

	"github.com/weft/weft/internal/backoff"
	"github.com/weft/weft/internal/ordered"
	"github.com/weft/weft/internal/poller"
	"github.com/weft/weft/internal/transport"
)

// The background goroutine makes progress when no caller does. It polls while peers' requests come close
// together, ticks while links are active, and otherwise sleeps in Go's network poller with no timer.

const (
	tick = time.Millisecond
	// Links stay active for activeTicks after the last call, so that a program that computes between exchanges does not pay to wake them.
	activeTicks = 50
	// maxHandOffs is how many waits in a row hand progress back to the background goroutine although it wakes no goroutine.
	maxHandOffs = 4
	// storeVisibilityDelay is far longer than a store takes to become visible to another core.
	storeVisibilityDelay = 100 * time.Microsecond
)

// Poller is the methods of a poller.Poller.
type Poller interface {
	transport.EventSet
	AddWakeupSource(fd int)
	EnableWakeup()
	Sleep(timeout time.Duration) bool
	Wake()
	Close() error
}

// Scheduler lets a simulator decide all that the operating system would. Under
// one, a waiter neither spins nor yields, so one goroutine can run at a time.
type Scheduler interface {
	Poller
	// Resume is called, without the lock, by a waiter that has been woken.
	Resume(ctx context.Context)
}

// ticker is the state of the background goroutine.
type ticker struct {
	// polled is set by each progress iteration of a caller, and cleared by each tick without the lock.
	polled uint64
	// hadPeerRequest is set when a peer has needed this engine, and so may soon need it again.
	hadPeerRequest bool
	// isServing is set from such a request until the goroutine stops polling.
	isServing bool
	// suspended is set while the goroutine sleeps for longer than a tick.
	suspended bool
	// hasTimedWork is set while ticks must run even if callers are polling. It is read without the lock.
	hasTimedWork atomic.Bool
	// idleTicks counts the consecutive ticks with no call.
	idleTicks int
	// handOffsLeft is positive while the program appears to wait on channels for what handlers do.
	handOffsLeft int
	pollWindow   backoff.PollWindow
	backoff      backoff.Policy
	// toRearm holds the doorbell links that must be armed a second time.
	toRearm []*conn
	// recheckAt is when predicate waiters must evaluate their conditions a second time, or zero.
	recheckAt time.Duration
	poller    Poller
	clock
}

func (t *ticker) markPolled()      { ordered.StoreRelease(&t.polled, 1) }
func (t *ticker) notePeerRequest() { t.hadPeerRequest = true }

// resume has the background goroutine tick again.
func (t *ticker) resume() {
	if t.suspended {
		t.suspended = false
		t.poller.Wake()
	}
}

// requireTick makes sure that the next tick runs.
func (t *ticker) requireTick() {
	t.hasTimedWork.Store(true)
	t.resume()
}

// scheduleRearm has a doorbell link armed a second time. A sender reads the need-wakeup flag with no fence after
// it publishes a frame, so both sides can miss each other for the nanoseconds that the frame spends in a store buffer.
func (t *ticker) scheduleRearm(c *conn) {
	if c.armedAt == 0 {
		t.toRearm = append(t.toRearm, c)
		t.hasTimedWork.Store(true)
	}
	c.armedAt = t.now()
}

// scheduleRecheck is scheduleRearm for a wait on a word of shared memory.
func (t *ticker) scheduleRecheck() {
	t.recheckAt = t.now() + storeVisibilityDelay
	t.requireTick()
}

// wakeProgress has the background goroutine run at once, unless a caller is making progress.
func (e *Engine) wakeProgress() {
	if !e.waiters.hasProgressOwner {
		e.ticker.poller.Wake()
	}
	e.ticker.resume()
}

func (e *Engine) runBackground() {
	t := &e.ticker
	for timeout := tick; ; {
		signaled := timeout == 0 || t.poller.Sleep(timeout)
		polled := atomic.SwapUint64(&t.polled, 0) != 0
		if !e.mu.tryLock() {
			if polled && !signaled && !t.hasTimedWork.Load() {
				t.poller.EnableWakeup()
				timeout = tick
				continue
			}
			e.mu.lock()
		}
		if e.shutdown.stopErr != nil {
			e.mu.unlock()
			return
		}
		timeout = e.runTick(signaled, polled)
		e.mu.unlock()
	}
}

// runTick does whatever callers have left undone, and returns how long to sleep.
func (e *Engine) runTick(signaled, polled bool) time.Duration {
	t := &e.ticker
	t.suspended = false
	if polled {
		t.idleTicks = 0
	}
	wasNotPolled := !polled && len(e.links.active) > 0
	hadPendingSends := e.links.hasUnsentFrames()
	now := e.now()
	if signaled || !polled {
		e.links.scan()
	}
	e.rearmLinks(now)
	e.checkStalls(now, polled)
	e.wakeSignaledWaiters()
	e.waiters.startSweep()
	t.hasTimedWork.Store(e.stalls.due != 0 || e.stalls.probeDue != 0 && !e.waiters.parked.Empty() || e.needsNextTick())

	if !e.hasProgressOwner() && (signaled || !polled) {
		interrupted := e.progressInBackground(now)
		hadPeerRequest := t.isServing
		if wasNotPolled && (hadPendingSends || hadPeerRequest || e.waiters.wakingCount > 0) {
			// This work has waited for the tick, as the last caller neither polled again nor handed off progress.
			e.waiters.wastedHandOffs = 0
		}
		if interrupted {
			e.links.scheduleBufferedFlush()
			return 0
		}
		t.isServing = false
		t.idleTicks++
		if len(e.links.buffered.conns) > 0 {
			// A goroutine is still sending, and would wake this one at once.
			t.idleTicks = 0
		}
		if !e.hasProgressOwner() && (hadPeerRequest || t.handOffsLeft > 0 || t.idleTicks > activeTicks || len(e.links.sending) > 0 ||
			!e.waiters.parked.Empty()) {
			t.idleTicks = activeTicks
			return e.armAndGetTimeout()
		}
	}
	e.flushAll(releaseLock)
	// After a signal, wake-ups stay disabled so that a busy caller's events do not keep waking this goroutine.
	if !signaled || !e.hasProgressOwner() {
		t.poller.EnableWakeup()
	}
	return tick
}

func (e *Engine) needsNextTick() bool {
	return len(e.ticker.toRearm) > 0 || e.ticker.recheckAt != 0 || e.waiters.sweep.isPending
}

// hasProgressOwner reports whether some caller is making progress, or is about to.
func (e *Engine) hasProgressOwner() bool {
	return e.waiters.hasProgressOwner || e.handlers.running || e.waiters.wakingCount > 0 || e.shutdown.stopErr != nil
}

// progressInBackground makes progress while there is work, and then polls for as long as the poll window says.
// It reports whether it stopped only to let the next tick run.
func (e *Engine) progressInBackground(start time.Duration) (interrupted bool) {
	t := &e.ticker
	var wait waitCondition
	var idle backoff.Wait
	// Under a light load, to sleep costs less than to yield. But only a yield shows whether other goroutines are computing.
	mayBeSaturated := !t.pollWindow.IsOpen(start) && t.backoff.HasRunnableGoroutines()
	for !e.hasProgressOwner() {
		callCount := e.handlers.callCount
		t.hadPeerRequest = false
		madeProgress := e.progress(&wait, nil)
		now := e.now()
		if t.hadPeerRequest {
			t.isServing = true
			t.pollWindow.OnEvent(now)
		}
		switch isPolling := t.shouldPoll(now, mayBeSaturated); {
		case callCount != e.handlers.callCount && t.backoff.HasWokenGoroutines():
			t.handOffsLeft = maxHandOffs
			if isPolling || mayBeSaturated {
				e.mu.unlock()
				t.backoff.YieldToWoken(now)
				e.mu.lock()
				t.pollWindow.Extend(e.now())
			}
			idle = backoff.Wait{}
		case madeProgress:
			idle = backoff.Wait{}
		case e.links.scheduleFlushIfPaused(now):
		case !isPolling && (!e.links.hasUnsentFrames() || e.config.Oversubscribed || idle.HasSpun()):
			return false
		case !e.links.scanArmed() && !e.passTime(&t.backoff, &idle, &wait, now):
			return false
		}
		if now-start > tick && (madeProgress || !t.backoff.IsSaturated()) {
			return true
		}
		e.mu.yieldIfContended()
	}
	return false
}

// shouldPoll reports whether to poll, not sleep, at the time now. Beside goroutines that compute, each sleep takes 10 ms, so the
// poll window would never open. Only a program that waits on channels gets more than a moment of their time, though.
func (t *ticker) shouldPoll(now time.Duration, mayBeSaturated bool) bool {
	isSaturated := t.backoff.IsSaturated()
	return t.pollWindow.IsOpen(now) || t.isServing &&
		(isSaturated && t.handOffsLeft > 0 || (isSaturated || mayBeSaturated) && t.pollWindow.IsRecent(now, backoff.MinHoldDuration))
}

// handOffToBackground ends a wait. The caller may next wait on a channel, and would otherwise be served only at the next tick.
func (e *Engine) handOffToBackground() {
	if t := &e.ticker; len(e.links.active) > 0 && !e.hasProgressOwner() {
		t.handOffsLeft--
		t.pollWindow.Extend(e.now())
		e.wakeProgress()
	}
}

// armAndGetTimeout arms the links, and returns how long to sleep.
func (e *Engine) armAndGetTimeout() time.Duration {
	switch {
	case !e.armAllLinks():
		return 0
	case e.needsNextTick():
		return tick
	case e.stalls.getNextCheck() == 0:
		e.ticker.suspended = true
		return poller.Forever
	}
	timeout := max(e.stalls.getNextCheck()-e.now(), tick)
	e.ticker.suspended = timeout > tick
	return timeout
}

// rearmLinks does what scheduleRearm and scheduleRecheck have scheduled.
func (e *Engine) rearmLinks(now time.Duration) {
	t := &e.ticker
	if e.handlers.running {
		return
	}
	if t.recheckAt != 0 && now >= t.recheckAt {
		t.recheckAt = 0
		e.waiters.signalGeneral()
	}
	t.toRearm = slices.DeleteFunc(t.toRearm, func(c *conn) bool {
		isArmed := !c.active && c.link != nil
		if isArmed && now-c.armedAt < storeVisibilityDelay {
			return false
		}
		c.armedAt = 0
		if isArmed {
			c.lockHalves()
			result := c.link.Arm()
			c.unlockHalves()
			if result == transport.NotArmed {
				e.links.activate(c)
			}
		}
		return true
	})
}
