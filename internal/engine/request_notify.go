package engine

import (
	"context"
	"runtime"
)

// A program that has called Notify waits on a channel, outside the engine. So one goroutine waits in its stead, for as long as
// any op has a Notifier. It resumes on the P that the program is about to leave, and so needs no thread to wake.
// It lasts until the engine stops: a new one must grow its stack, which makes a round trip on shared memory twice as slow.

// Notifier is told that a request has ended. It is called with the lock held, and must not block.
type Notifier interface{ Notify(r Request) }

// notifierState is the engine's state for Notify.
type notifierState struct {
	// opCount counts the ops that have a Notifier, and changes the times that opCount has changed.
	opCount int
	changes Counter
	// expectedConn may be set while opCount is 1.
	expectedConn *conn
	// resume is nil until there is a goroutine. isWaiting is set from a send to it until opCount is zero.
	resume    chan struct{}
	isWaiting bool
}

// Notify has n told once r has ended, which may be at once. It replaces an earlier Notifier, and n may be nil.
func (r Request) Notify(n Notifier) {
	if !r.setNotifier(n) && n != nil {
		n.Notify(r)
	}
}

// setNotifier reports false if r has ended.
func (r Request) setNotifier(n Notifier) bool {
	o := r.op
	if o == nil || o.e == nil {
		return false
	}
	e := o.e
	e.mu.lock()
	defer e.unlockAndHandOff()
	if o == &e.requests.bufferedSend {
		_, _ = r.checkOwnership() // It completes the send.
		return false
	}
	if !r.isInState(active) {
		return false
	}
	if o.notifier != nil {
		e.takeNotifier(o)
	}
	if n != nil {
		e.addNotifier(o, n)
	}
	return true
}

func (e *Engine) addNotifier(o *op, n Notifier) {
	s := &e.notifiers
	o.notifier = n
	o.flags |= hasNotifier
	e.countNotifiers(1)
	if s.opCount == 1 {
		s.expectedConn = o.getConn()
	}
	if s.isWaiting || e.shutdown.stopErr != nil {
		return
	}
	if s.resume == nil {
		s.resume = make(chan struct{}, 1)
		e.shutdown.goroutines.Go(func() {
			for range s.resume {
				e.waitForNotifiedOps()
			}
		})
	}
	s.isWaiting = true
	s.resume <- struct{}{}
}

// stop ends the goroutine.
func (s *notifierState) stop() {
	if s.resume != nil {
		close(s.resume)
	}
}

func (e *Engine) takeNotifier(o *op) Notifier {
	n := o.notifier
	o.notifier = nil
	o.flags &^= hasNotifier
	e.countNotifiers(-1)
	return n
}

func (e *Engine) countNotifiers(change int) {
	s := &e.notifiers
	s.opCount, s.expectedConn = s.opCount+change, nil
	s.changes.succeeded++
	e.waiters.signal(&s.changes.waiters)
}

func (e *Engine) waitForNotifiedOps() {
	s := &e.notifiers
	e.mu.lock()
	for s.opCount > 0 && e.shutdown.stopErr == nil {
		seen, wait := s.changes.succeeded, waitCondition{counter: &s.changes, expectedConn: s.expectedConn}
		// It fails only once the engine has stopped.
		_ = e.wait(context.Background(), &wait, func() bool { return s.changes.succeeded != seen })
		if s.opCount > 0 {
			// The goroutine that has been notified is waiting for this P.
			e.unlockAndHandOff()
			runtime.Gosched()
			e.mu.lock()
		}
	}
	s.isWaiting = false
	e.unlockAndHandOff()
}
