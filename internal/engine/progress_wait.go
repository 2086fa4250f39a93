package engine

import (
	"cmp"
	"context"
	"time"

	"github.com/weft/weft/internal/backoff"
	"github.com/weft/weft/internal/match"
	"github.com/weft/weft/internal/wire"
)

// Waiting follows the leader/followers pattern. One waiting goroutine, the progress owner, runs the
// progress loop, and the others park. A caller that returns hands progress off to one that is parked.

// waitCondition is what a caller waits for: an op, or else a predicate. The
// predicate is passed as a separate argument, which keeps its closure on the stack.
type waitCondition struct {
	op        *op
	satisfied bool
	// expectedConn is the connection that will end the wait, if known.
	expectedConn *conn
	// waiter is set if the caller has made its own, which ops will wake.
	waiter *waiter
	// sleeper is called before the caller parks.
	sleeper Sleeper
	// pollAllLinks is set if a frame on any link may end the wait, although there is a sleeper.
	pollAllLinks bool

	// reason and team say where the caller is queued when it parks, and describe the wait in a stall report.
	reason waitReason
	team   *Team
	// A probe has a channel and a pattern, and Counter.Wait a counter.
	channel wire.Channel
	pattern match.Pattern
	counter *Counter
	// reportedTo is the latest dump that has the wait.
	reportedTo *waitDump
	// since is when the waiter first read the clock, or zero.
	since time.Duration
	// eventsSeen counts the times that it has parked after an event, of which lastEvent is the latest.
	eventsSeen, lastEvent int
}

// Sleeper is a condition on shared memory, which changes with no frame to announce it.
type Sleeper interface {
	// RequestWakeup asks the next rank that makes the condition true to call SendWakeup. It
	// reports whether one that does so at this instant may miss the request.
	RequestWakeup() (unfenced bool)
}

// isCollectiveStep reports whether the wait is for one message of a collective or an exchange, from a known peer.
func (w *waitCondition) isCollectiveStep() bool {
	return w.op != nil && w.expectedConn != nil && w.op.channel == wire.CollectiveChannel || w.reason == forExchange
}

func (e *Engine) isSatisfied(wait *waitCondition, cond func() bool) bool {
	if wait.op != nil {
		return wait.op.stage == finished
	}
	if !wait.satisfied && cond != nil && !e.handlers.running {
		wait.satisfied = cond()
	}
	return wait.satisfied
}

// WaitUntil makes progress until cond, which is called with the lock held, returns true.
// A parked caller calls cond again after SendWakeup, Notify or a failure.
func (e *Engine) WaitUntil(ctx context.Context, sleeper Sleeper, cond func() bool) error {
	return e.lockAndWait(ctx, &waitCondition{sleeper: sleeper}, cond)
}

// WaitUntil is Engine.WaitUntil for a wait that is part of the team's current collective.
func (t *Team) WaitUntil(ctx context.Context, sleeper Sleeper, cond func() bool) error {
	return t.e.lockAndWait(ctx, &waitCondition{sleeper: sleeper, reason: forCollective, team: t}, cond)
}

func (e *Engine) lockAndWait(ctx context.Context, wait *waitCondition, cond func() bool) error {
	e.mu.lock()
	err := e.wait(ctx, wait, cond)
	e.unlockAndHandOff()
	return err
}

// Notify has this rank's callers of WaitUntil evaluate their conditions again.
func (e *Engine) Notify() {
	e.mu.lock()
	e.waiters.signalGeneral()
	e.unlockAndHandOff()
}

// SendWakeup is Notify at the member. Unless key is 0, it also wakes the watchers of that segment on other endpoints.
func (m *Member) SendWakeup(key uint64) {
	m.e.RunLocked(func() { m.e.sendControlWord(m.conn, wire.Wakeup, 0, key) })
}

// wait returns nil once the wait is satisfied, and otherwise why it gave up.
// It releases the lock meanwhile. The caller must end with unlockAndHandOff.
func (e *Engine) wait(ctx context.Context, wait *waitCondition, cond func() bool) (err error) {
	waiters := &e.waiters
	waiters.handoffTarget = nil
	for !e.isSatisfied(wait, cond) && err == nil {
		if e.trace != nil {
			e.diagnostics.waitClock.begin(wait, e.now())
		}
		if wait.expectedConn != nil {
			e.links.activate(wait.expectedConn)
		}
		e.links.scheduleBufferedFlush()
		isArmed := false
		if waiters.wakingCount == 0 && !waiters.hasProgressOwner {
			waiters.hasProgressOwner, waiters.hasUnsentFrames = true, false
			e.progressUntil(ctx, wait, cond)
			waiters.hasProgressOwner = false
			if e.isSatisfied(wait, cond) {
				break
			}
			isArmed = waiters.wakingCount == 0
		} else if waiters.wakingCount > 0 {
			// The last of the woken goroutines becomes the owner, so that what they all send leaves together.
			waiters.hasUnsentFrames = true
		}
		if !isArmed && e.progressTransfer(ctx, wait) && waiters.wakingCount == 0 && !waiters.hasProgressOwner {
			continue
		}
		if err = e.park(ctx, wait, cond); err != nil && e.isSatisfied(wait, cond) {
			err = nil
		}
	}
	if wait.since != 0 {
		e.endWait(wait)
	}
	if e.ticker.handOffsLeft > 0 {
		e.handOffToBackground()
	}
	return err
}

// progressUntil runs the progress loop until the wait is satisfied or it is better to park.
func (e *Engine) progressUntil(ctx context.Context, wait *waitCondition, cond func() bool) {
	// Other traffic can keep the owner from ever parking, which is where a wait in a handler is detected.
	const iterationsPerHandlerCheck = 1024
	var idle backoff.Wait
	for iteration := 1; iteration%iterationsPerHandlerCheck != 0 || !e.isCalledByHandler(); iteration++ {
		e.ticker.markPolled()
		madeProgress := e.progress(wait, cond)
		if e.isSatisfied(wait, cond) || e.waiters.wakingCount > 0 || e.shutdown.stopErr != nil || ctx.Err() != nil {
			return
		}
		if madeProgress {
			idle = backoff.Wait{}
			e.mu.yieldIfContended()
		} else if e.waiters.workerCount > 0 && idle.HasSpun() || !e.backOff(&idle, wait) && e.armAllLinks() {
			return
		}
	}
}

// backOff follows an iteration in which nothing moved. It returns false when it is time to sleep.
func (e *Engine) backOff(idle *backoff.Wait, wait *waitCondition) bool {
	e.mu.pause()
	if e.backoff.CountIdlePoll(idle) {
		return true
	}
	// A frame is expected on an armed link only by a caller that does not know its peer, or by one that has parked.
	expectsAnyLink := wait.expectedConn == nil && (wait.sleeper == nil || wait.pollAllLinks) || !e.waiters.parked.Empty()
	if (expectsAnyLink || idle.IsScanDue()) && e.links.scanArmed() {
		return true
	}
	now := e.now()
	e.diagnostics.waitClock.begin(wait, now)
	return e.links.scheduleFlushIfPaused(now) || e.passTime(&e.backoff, idle, wait, now)
}

// passTime spins or yields, or reports false if it is time to sleep.
func (e *Engine) passTime(policy *backoff.Policy, idle *backoff.Wait, wait *waitCondition, now time.Duration) bool {
	switch action := policy.Next(idle, now); {
	case action == backoff.EndSpin:
		e.onSpinTimeout(wait, now)
	case action == backoff.Yield && policy.IsSaturated() && e.yieldToBusyHalf():
	case action == backoff.Yield:
		e.mu.unlock()
		policy.Yield(idle, now)
		e.mu.lock()
	case action == backoff.Sleep:
		return false
	}
	return true
}

// onSpinTimeout does what is worth its cost only once a wait has proved long.
func (e *Engine) onSpinTimeout(wait *waitCondition, now time.Duration) {
	if o := wait.op; o != nil && o.outbound && o.stage != streaming && o.stage != offloaded {
		// The peer may be blocked in a send to this rank.
		e.bufferUnexpectedRendezvous(now)
	}
	e.waiters.startSweep()
	e.growExhaustedWindows(wait.expectedConn)
	if !e.config.Oversubscribed && e.waiters.hasProgressOwner {
		e.links.wakeAwaitedPeers()
	}
}

// park blocks the caller until it is woken or ctx ends. It returns an error if the caller must not wait.
func (e *Engine) park(ctx context.Context, wait *waitCondition, cond func() bool) error {
	if err := cmp.Or(ctx.Err(), e.shutdown.stopErr); err != nil {
		return err
	}
	if e.isCalledByHandler() {
		return errInHandler
	}
	if wait.sleeper != nil {
		e.subscribeToWrites()
		if wait.sleeper.RequestWakeup() {
			e.ticker.scheduleRecheck()
		}
	}
	// The lock may have been released since the last check.
	if e.isSatisfied(wait, cond) {
		return nil
	}
	if wait.since == 0 {
		e.diagnostics.waitClock.begin(wait, e.now())
	}
	if e.diagnostics.dump != nil && wait.reportedTo != e.diagnostics.dump {
		e.describeWait(wait)
	}
	w := wait.waiter
	if w == nil {
		w = e.waiters.allocate()
		defer e.waiters.release(w)
	}
	w.op = wait.op
	if wait.op != nil {
		wait.op.waiter = w
		defer func() { wait.op.waiter = nil }()
	}
	// The caller has just evaluated its predicate, so these signals are not for it.
	e.wakeSignaledWaiters()
	e.waiters.enqueue(w, wait, e.handlers.running)
	e.watchBlockedSend(wait.op)

	e.mu.unlock()
	woken := true
	select {
	case <-w.wakeup:
	case <-ctx.Done():
		woken = false
	}
	if e.config.Scheduler != nil {
		e.config.Scheduler.Resume(ctx)
	}
	e.mu.lock()
	if !woken {
		e.waiters.wake(w)
		<-w.wakeup
	}
	e.waiters.wakingCount--
	e.waiters.continueSweep()
	return nil
}

// wakeSignaledWaiters follows an event, unless a handler is running.
func (e *Engine) wakeSignaledWaiters() {
	if e.waiters.hasSignals && !e.handlers.running {
		e.waiters.publishSignals()
	}
}

// unlockAndHandOff unlocks, having made sure that parked waiters are not left with active links and no progress owner.
func (e *Engine) unlockAndHandOff() {
	if !e.waiters.parked.Empty() || e.waiters.handoffTarget != nil {
		e.handOffProgress()
	}
	e.mu.unlock()
}

func (e *Engine) handOffProgress() {
	if e.waiters.hasUnsentFrames && e.waiters.wakingCount == 0 {
		e.waiters.hasUnsentFrames = false
		e.flushAll(releaseLock)
	}
	e.wakeSignaledWaiters()
	if e.links.hasBlockedSenders {
		// They must not wait for a tick, however many hand-offs have been wasted.
		e.links.hasBlockedSenders, e.waiters.wastedHandOffs = false, 0
	}
	e.waiters.handOff(len(e.links.active) > 0 || e.inbound.hasDeferredWork)
}
