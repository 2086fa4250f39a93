package engine

import (
	"context"
	"fmt"
	"math/rand/v2"
)

// WaitAny gets a slice that its caller may have changed anywhere since the last call, and must not read all of it each time. So
// the ops of a long slice stay in a waitSet between calls, and add their indexes to its queue as they finish. Those indexes are
// only hints: each is checked against the slice, and the caller sleeps only after this call has scanned every request.

const (
	// Every call scans the first headLength requests. If there are no more, no op stays in a waitSet.
	headLength = 16
	// scanLengthPerCall further requests are scanned by every call, so that one which the set lacks is not starved.
	scanLengthPerCall = 2
	// scanLengthPerPoll requests take about as long to scan as a poll does.
	scanLengthPerPoll = 128
	// maxSamples bounds the started requests that findRequest examines.
	maxSamples = 4
	// maxRetainedHints bounds the memory that an unused waitSet keeps.
	maxRetainedHints = 256
)

var errDifferentEndpoints = fmt.Errorf("%w: the requests belong to different endpoints", ErrInvalid)

// waitSet is the part of a waiter that WaitAny uses. It refers to no op and no slice, so one that is abandoned is garbage.
type waitSet struct {
	// opCount counts the ops that have this waiter. It stays too high if Wait or Track replaces the waiter of one.
	opCount int
	inUse   bool
	// epoch changes when a call returns.
	epoch uint32
	// hints[nextHint:] are the indexes of requests that may have ended.
	hints    []int
	nextHint int
	// lastResult and lastCount are those of the previous call. The scan continues at scanIndex.
	lastResult, lastCount, scanIndex int
}

// waitSetEntry is the part of an op that is valid while its waiter is a waitSet.
type waitSetEntry struct {
	// index is where the call with that epoch found the request.
	index, epoch uint32
}

// isAwaited reports whether the program is waiting for o, in weft or on a channel.
func (o *op) isAwaited() bool { return o.hasWaiter() || o.notifier != nil }

// hasWaiter reports whether a goroutine in weft or a Counter is waiting for o.
func (o *op) hasWaiter() bool {
	w := o.waiter
	return w != nil && (w.set.opCount == 0 || w.set.epoch == o.setEntry.epoch)
}

// requestGetter returns the request at an index of the caller's slice.
type requestGetter = func(index int) Request

func (r Request) isActive() bool { return r.op != nil && r.isInState(active) }

// WaitAny waits until one of count requests has ended, and returns its index, or -1 if all are zero. It consumes none of them.
func WaitAny(ctx context.Context, count int, at requestGetter) (int, error) {
	activeIndex := -1
	for i := range min(count, headLength) {
		switch r := at(i); {
		case r.isActive():
			activeIndex = i
		case r.Started():
			return i, nil
		}
	}
	if activeIndex < 0 {
		activeIndex = findRequest(count, at, func(int, Request) bool { return true })
		if activeIndex < 0 || !at(activeIndex).isActive() {
			return activeIndex, nil
		}
	}
	e := at(activeIndex).op.e
	e.mu.lock()
	call := waitAnyCall{e: e, count: count}
	index, err := call.run(ctx, at, activeIndex)
	e.unlockAndHandOff()
	return index, err
}

// findRequest returns the index of a started request, preferably one that isPreferred, or -1 if there is none. It samples at
// random, since a scan from any fixed index would pass over the same consumed requests in every call.
func findRequest(count int, at requestGetter, isPreferred func(int, Request) bool) int {
	// A sample costs several times as much as a step of a scan.
	const sampledFraction = 8
	found, sampleCount := -1, 0
	for range count / sampledFraction {
		i := rand.IntN(count)
		if r := at(i); r.Started() {
			found = i
			sampleCount++
			if sampleCount == maxSamples || isPreferred(i, r) {
				break
			}
		}
	}
	for i := 0; i < count && found < 0; i++ {
		if at(i).Started() {
			found = i
		}
	}
	return found
}

// waitAnyCall is a call of WaitAny that holds the lock. Its requestGetter is a separate argument, which keeps the slice on the stack.
type waitAnyCall struct {
	e     *Engine
	count int
	// waiter holds the waitSet.
	waiter *waiter
	// scannedCount counts the consecutive requests that this call has scanned.
	scannedCount int
	err          error
}

// run is given the index of any started request.
func (c *waitAnyCall) run(ctx context.Context, at requestGetter, index int) (int, error) {
	if c.count > headLength {
		isUseful := func(i int, r Request) bool { return !r.isActive() || c.isInIdleSet(i, r) }
		if !isUseful(index, at(index)) {
			index = findRequest(c.count, at, isUseful)
		}
		r := at(index)
		if !r.isActive() {
			return index, nil
		}
		if c.isInIdleSet(index, r) {
			c.waiter = r.op.waiter
		}
	}
	c.openSet(at)
	e, w := c.e, c.waiter
	index = c.takeHint(at)
	for index < 0 && c.err == nil {
		if c.scannedCount < c.count {
			// Most often a request of the set ends before the scan does.
			e.poll(nil)
			if len(w.set.hints) == 0 {
				c.scan(at, scanLengthPerPoll)
			}
			e.unlockAfterPoll()
			e.mu.lock()
		} else {
			c.err = e.wait(ctx, &waitCondition{waiter: w}, func() bool { return len(w.set.hints) > 0 })
		}
		index = c.takeHint(at)
	}
	c.closeSet(at, index)
	return index, c.err
}

// openSet adds the requests that are likely to be new to the set of an earlier call, or else makes a set of all requests.
func (c *waitAnyCall) openSet(at requestGetter) {
	if c.waiter == nil {
		c.waiter = c.e.waiters.allocate()
		c.waiter.set.inUse, c.waiter.set.scanIndex = true, 0
		c.scan(at, c.count)
		return
	}
	s := &c.waiter.set
	s.inUse = true
	if len(s.hints) > 2*c.count {
		s.clearHints()
	}
	c.addRange(at, 0, headLength)
	c.addRange(at, s.lastResult, s.lastResult+1)
	c.addRange(at, min(s.lastCount, c.count-1), c.count)
	c.scan(at, scanLengthPerCall)
}

// isInIdleSet reports whether a call that has returned found r at the same index.
func (c *waitAnyCall) isInIdleSet(index int, r Request) bool {
	if !r.isActive() || r.op.e != c.e {
		return false
	}
	w := r.op.waiter
	return w != nil && w.set.opCount > 0 && !w.set.inUse && int(r.op.setEntry.index) == index
}

func (c *waitAnyCall) closeSet(at requestGetter, result int) {
	w := c.waiter
	if c.count <= headLength {
		for i := range c.count {
			if r := at(i); r.isActive() && r.op.e == c.e && r.op.waiter == w {
				c.e.leaveWaitSet(r.op)
			}
		}
	}
	w.set.inUse, w.set.lastResult, w.set.lastCount = false, max(result, 0), c.count
	w.set.epoch++
	c.e.releaseIfUnused(w)
}

// scan adds the next length requests to the set, and wraps around at the end of the slice.
func (c *waitAnyCall) scan(at requestGetter, length int) {
	s := &c.waiter.set
	for range min(length, c.count-c.scannedCount) {
		if s.scanIndex >= c.count {
			s.scanIndex = 0
		}
		c.add(at, s.scanIndex)
		s.scanIndex++
		c.scannedCount++
	}
}

func (c *waitAnyCall) addRange(at requestGetter, start, end int) {
	for i := start; i < min(end, c.count); i++ {
		c.add(at, i)
	}
}

// add adds the request at index to the set, or to the hints if it has ended.
func (c *waitAnyCall) add(at requestGetter, index int) {
	r, s := at(index), &c.waiter.set
	switch {
	case !r.Started():
	case c.hasEnded(r):
		s.hints = append(s.hints, index)
	case r.op.e != c.e:
		c.err = errDifferentEndpoints
	default:
		if o := r.op; o.waiter != c.waiter {
			if o.waiter != nil {
				c.e.leaveWaitSet(o)
			}
			o.waiter = c.waiter
			s.opCount++
		}
		r.op.setEntry = waitSetEntry{uint32(index), s.epoch}
	}
}

// hasEnded reports whether Wait would return at once for a started request, as it does if another caller is waiting for it.
func (c *waitAnyCall) hasEnded(r Request) bool {
	return !r.isActive() || r.op.e == c.e && r.op.waiter != c.waiter && r.op.hasWaiter()
}

// takeHint returns the next index whose request has ended. It returns -1 if there is none, or if the call has failed.
func (c *waitAnyCall) takeHint(at requestGetter) int {
	s := &c.waiter.set
	if c.err != nil {
		return -1
	}
	for s.nextHint < len(s.hints) {
		i := s.hints[s.nextHint]
		s.nextHint++
		if i < c.count && at(i).Started() && c.hasEnded(at(i)) {
			return i
		}
	}
	s.clearHints()
	return -1
}

func (s *waitSet) clearHints() { s.hints, s.nextHint = s.hints[:0], 0 }

// notifyWaitSet is notifyWaiter for an op in a waitSet.
func (e *Engine) notifyWaitSet(w *waiter, o *op) {
	w.set.hints = append(w.set.hints, int(o.setEntry.index))
	e.waiters.wake(w)
	e.leaveWaitSet(o)
}

func (e *Engine) leaveWaitSet(o *op) {
	w := o.waiter
	o.waiter = nil
	w.set.opCount--
	e.releaseIfUnused(w)
}

func (e *Engine) releaseIfUnused(w *waiter) {
	if s := &w.set; s.opCount == 0 && !s.inUse {
		s.clearHints()
		if cap(s.hints) > maxRetainedHints {
			s.hints = nil
		}
		e.waiters.release(w)
	}
}
