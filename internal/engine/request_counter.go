package engine

import (
	"context"
	"fmt"

	"github.com/weft/weft/internal/goroutine"
)

// Counter counts the operations that have been handed to it as they end.
type Counter struct {
	e *Engine
	// waiter stands in for a goroutine on each op that is counted.
	waiter waiter
	// waiters holds the goroutines that are parked in Wait.
	waiters           waitList
	succeeded, failed uint64
	failures          failureLog
	// isImplicit is set on the counter of a team's operations that only Flush waits for.
	isImplicit bool
}

// NewCounter returns a counter at zero. It needs no lock.
func (e *Engine) NewCounter() *Counter {
	c := &Counter{e: e}
	c.waiter.counter = c
	return c
}

func (c *Counter) countResult(err error, issuer goroutine.ID, target *Member) {
	c.e.waiters.signal(&c.waiters)
	switch {
	case err == nil:
		c.succeeded++
	case c.isImplicit:
		target.logFailure(failure{err: err, issuer: issuer, isRMA: true, isGet: true})
	default:
		c.failed++
		c.failures.add(failure{err: err, issuer: issuer})
	}
}

// Track consumes r, and counts its outcome when it has one.
func (c *Counter) Track(r Request) {
	e := c.e
	e.mu.lock()
	defer e.unlockAndHandOff()
	issuer := goroutine.Current()
	switch {
	case r.op == nil || r.ticket%generation == noTicket:
		c.countResult(nil, issuer, nil)
	case r.isInState(done):
		_, err := r.op.consume()
		c.countResult(err, issuer, nil)
	case r.op.e != nil && r.op.e != e:
		c.countResult(fmt.Errorf("%w: the request and the counter belong to different endpoints", ErrInvalid), issuer, nil)
	case !r.isInState(active) || r.op.hasWaiter():
		c.countResult(errAlreadyWaited, issuer, nil)
	default:
		r.op.waiter, r.op.issuer = &c.waiter, issuer
	}
}

// Read makes some progress, and returns the counts.
func (c *Counter) Read() (succeeded, failed uint64) {
	c.e.mu.lock()
	c.e.poll(nil)
	succeeded, failed = c.succeeded, c.failed
	c.e.unlockAfterPoll()
	return succeeded, failed
}

// Adjust adds n to the count of successes, after zeroing both counts if reset is set.
func (c *Counter) Adjust(n uint64, reset bool) {
	c.e.mu.lock()
	defer c.e.unlockAndHandOff()
	if reset {
		c.succeeded, c.failed, c.failures.entries = 0, 0, nil
	}
	c.succeeded += n
	c.e.waiters.signal(&c.waiters)
}

// Wait waits until the count of successes is at least n, or there is a failure to report.
func (c *Counter) Wait(ctx context.Context, n uint64) error {
	e := c.e
	e.mu.lock()
	start := c.failures.beginWait()
	err := e.wait(ctx, &waitCondition{counter: c}, func() bool { return c.succeeded >= n || c.failures.has(start) })
	if err == nil {
		err = c.failures.report(start, nil)
	}
	c.failures.endWait()
	e.unlockAndHandOff()
	return err
}
