package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
)

// Await waits until done returns true. It calls done at first and after
// handlers have run, with the lock held and no handler running.
func (t *Team) Await(ctx context.Context, done func() bool) error {
	e := t.e
	e.mu.lock()
	var err error
	if e.handlers.running || !e.tryAwait(done) {
		err = t.waitForPredicate(ctx, nil, done)
	}
	e.unlockAndHandOff()
	return err
}

// Watch is Await for a done that reads shared memory, and so is called in every progress iteration.
func (t *Team) Watch(ctx context.Context, sleeper Sleeper, done func() bool) error {
	t.e.mu.lock()
	err := t.waitForPredicate(ctx, sleeper, done)
	t.e.unlockAndHandOff()
	return err
}

func (t *Team) waitForPredicate(ctx context.Context, sleeper Sleeper, done func() bool) (err error) {
	e := t.e
	inCallback := false
	defer e.stopIfUnwinding(&inCallback)
	seen, satisfied := e.handlers.callCount-1, false
	isOver := func() bool {
		if seen != e.handlers.callCount || sleeper != nil {
			seen, inCallback = e.handlers.callCount, true
			satisfied = done()
			inCallback = false
			if satisfied {
				return true
			}
		}
		if err = t.err; err == nil && t.failedMember != nil {
			err = t.failedMember.wrapPeerError(t.failedMember.conn.err)
		}
		return err != nil
	}
	template := waitCondition{sleeper: sleeper, pollAllLinks: true, reason: forHandlers, team: t}
	if sleeper != nil {
		template.reason = forSignal
	}
	var waitErr error
	for waitErr == nil && !satisfied && err == nil {
		wait := template
		waitErr = e.wait(ctx, &wait, func() bool {
			idle := seen == e.handlers.callCount
			return isOver() || idle && t.areSendersIdle(sleeper == nil)
		})
		if waitErr == nil && !satisfied && err == nil {
			waitErr = t.waitForStallTimeout(ctx, template, isOver)
		}
	}
	return cmp.Or(waitErr, err)
}

// areSendersIdle reports whether every other member has closed or, if amOnly is set, is blocked by a missing handler. It
// connects to the first member that is not, to learn when that closes.
func (t *Team) areSendersIdle(amOnly bool) bool {
	for step := t.firstOpenPeerOffset; step < len(t.members); step++ {
		rank := t.rank + step
		if rank >= len(t.members) {
			rank -= len(t.members)
		}
		if m := &t.members[rank]; !m.hasClosed() && (!amOnly || m.getUnhandled(0) == nil) {
			t.e.connect(m.conn)
			return false
		}
	}
	return len(t.members) > 1 || amOnly && t.members[0].getUnhandled(0) != nil
}

// getUnhandled returns the member's active message (queueIndex 0) or reply (1) that waits for a handler, or nil.
func (m *Member) getUnhandled(queueIndex int) *inboundTransfer {
	if queue := m.amQueues[queueIndex]; queue != nil && queue.unhandledSince != 0 {
		return queue.entries.Front().Item
	}
	return nil
}

// waitForStallTimeout fails a wait that only this rank could still end, by sending an active message or registering a handler,
// if it does neither within the stall timeout.
func (t *Team) waitForStallTimeout(ctx context.Context, wait waitCondition, isOver func() bool) error {
	e, handled := t.e, t.e.handlers.callCount
	limited, cancel := context.WithTimeout(ctx, e.config.StallTimeout)
	defer cancel()
	if err := e.wait(limited, &wait, isOver); !errors.Is(err, context.DeadlineExceeded) || ctx.Err() != nil {
		return err
	}
	isStuck := func() bool {
		return e.handlers.callCount == handled && !e.handlers.running && t.areSendersIdle(wait.sleeper == nil)
	}
	if !isStuck() {
		return nil
	}
	// A member that is merely slow to reply is waited for. A flush would drop this rank's own unhandled messages.
	own := &t.members[t.rank]
	if own.getUnhandled(0) == nil && own.getUnhandled(1) == nil {
		own = nil
	}
	if err := t.flushUnflushed(ctx, ScopeAll, own); err != nil {
		return err
	}
	if !isStuck() || isOver() {
		return nil
	}
	for i := range t.members {
		for queueIndex, queue := range t.members[i].amQueues {
			if queue != nil && !queue.entries.Empty() && t.members[i].getUnhandled(queueIndex) == nil {
				return nil
			}
		}
	}
	return cmp.Or(t.findUnhandled(), fmt.Errorf("%w: %w", ErrStalled, errAllClosed))
}

// findUnhandled returns an error that names an active message or reply that waits for a handler, or nil.
func (t *Team) findUnhandled() error {
	for i := range t.members {
		m := &t.members[i]
		for queueIndex := range m.amQueues {
			if transfer := m.getUnhandled(queueIndex); transfer != nil {
				return m.wrapPeerError(fmt.Errorf("%w: there is no handler for the id %d that it has sent, and nothing else can come",
					ErrStalled, uint16(transfer.first.Word)))
			}
		}
	}
	return nil
}
