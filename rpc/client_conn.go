package rpc

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weft/weft"
)

// clientConn is a client's state for one connection. Each call has a slot until the server has ended it, even
// if its caller has gone. So the server's limit on calls holds, and a late response is never taken for another's.
type clientConn struct {
	client *Client
	link   link
	// ready is closed once limits and tokens are set. tokens has an element for each slot in use.
	ready  chan struct{}
	limits limits
	tokens chan struct{}
	// retired is closed, and isRetired set, once the connection takes no new call. failed is closed once it has no call either.
	retired, failed chan struct{}
	isRetired       atomic.Bool

	mu               sync.Mutex
	slots, freeSlots []*slot
	retirementCause  *Error
	hasFailed        bool
}

// A slot is the state of one call. The connection's mutex guards it, but a caller that has been signaled may read its outcome.
type slot struct {
	id callID
	// isPooled is that of the response's format.
	isPooled bool
	// isOpen is set until the call's end arrives. isAbandoned is set once the caller has released it.
	isOpen, isAbandoned bool
	// isUnconfirmed is set if the call's context has interrupted the sending of its open frame.
	isUnconfirmed bool
	// stream is nil for a unary call, for which ended is signaled.
	stream *clientStream
	ended  chan struct{}
	outcome
}

// outcome is the content of an end frame.
type outcome struct {
	response        inbound
	header, trailer Metadata
	failure         *Error
	needsRelease    bool
}

func newClientConn(client *Client, team *weft.Team, rank int) *clientConn {
	return &clientConn{
		client: client, link: newLink(team, rank, toServer),
		ready: make(chan struct{}), retired: make(chan struct{}), failed: make(chan struct{}),
	}
}

func (c *clientConn) setLimits(l limits) {
	c.limits, c.tokens = l, make(chan struct{}, l.CallCount)
	close(c.ready)
}

// watch returns once the connection has failed.
func (c *clientConn) watch() {
	select {
	case <-c.link.peer.Done():
		c.fail(newError(Unavailable, "the connection has ended: %w", c.link.peer.Err()))
	case <-c.client.closed.Done():
		c.fail(errClientClosed)
	case <-c.failed:
	}
}

// retire needs c.mu.
func (c *clientConn) retire(cause *Error) {
	if c.retirementCause == nil {
		c.retirementCause = cause
		c.isRetired.Store(true)
		close(c.retired)
	}
}

func (c *clientConn) getRetirementCause() *Error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.retirementCause
}

// fail ends every call with cause.
func (c *clientConn) fail(cause *Error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.failLocked(cause)
}

func (c *clientConn) failLocked(cause *Error) {
	if c.hasFailed {
		return
	}
	c.hasFailed = true
	c.retire(cause)
	for _, s := range c.slots {
		if s.isOpen {
			// In a job, the server sees no disconnection.
			c.link.startFrame(frame{kind: releaseFrame, id: s.id})
			c.end(s, outcome{failure: new(*cause)})
		}
	}
	close(c.failed)
}

// open takes a slot, and sends f as its open frame. It fails only if it has no slot, in which case the call has not run.
// A frame whose sending fails may have arrived, so that call ends like any other: with its connection, or with ctx.
func (c *clientConn) open(ctx context.Context, d *definition, f *frame, stream *clientStream) (*slot, *Error) {
	s, err := c.takeSlot(ctx, d, stream)
	if err != nil {
		return nil, err
	}
	f.kind, f.id, f.signature = openFrame, s.id, d.signature
	if deadline, hasDeadline := ctx.Deadline(); hasDeadline {
		f.value = uint64(max(time.Until(deadline), 1))
	}
	err = c.link.sendFrame(ctx, f, d.name)
	if err == nil {
		return s, nil
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if ctx.Err() == nil {
		c.failLocked(err)
	} else if s.id == f.id {
		s.isUnconfirmed = true
	}
	return s, nil
}

func (c *clientConn) takeSlot(ctx context.Context, d *definition, stream *clientStream) (*slot, *Error) {
	select {
	case c.tokens <- struct{}{}:
	default:
		if err := checkMayWait(c.link.endpoint); err != nil {
			return nil, err
		}
		select {
		case c.tokens <- struct{}{}:
		case <-c.retired:
		case <-ctx.Done():
			return nil, convertError(ctx.Err())
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.retirementCause != nil {
		return nil, c.retirementCause
	}
	var s *slot
	if last := len(c.freeSlots) - 1; last >= 0 {
		s, c.freeSlots = c.freeSlots[last], c.freeSlots[:last]
	} else {
		s = &slot{id: callID(len(c.slots)), ended: make(chan struct{}, 1)}
		c.slots = append(c.slots, s)
	}
	s.id += nextGeneration
	s.isOpen, s.isAbandoned, s.isUnconfirmed, s.isPooled, s.stream = true, false, false, d.response.isPooled(), stream
	if stream != nil {
		stream.id = s.id
	}
	return s, nil
}

// freeSlot needs c.mu.
func (c *clientConn) freeSlot(s *slot) {
	s.stream, s.outcome = nil, outcome{}
	c.freeSlots = append(c.freeSlots, s)
	<-c.tokens
}

// release follows the caller's last use of s, unless stream has already lost s. cause is set if the caller gives up on the call.
func (c *clientConn) release(s *slot, stream *clientStream, cause *Error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if s.stream == stream {
		c.releaseLocked(s, cause)
	}
}

func (c *clientConn) releaseLocked(s *slot, cause *Error) {
	if s.isOpen || s.needsRelease {
		f := frame{kind: releaseFrame, id: s.id}
		if cause != nil && cause.Code == DeadlineExceeded {
			f.flags = isDeadline
		}
		if s.isUnconfirmed {
			f.flags |= needsEnd
		}
		c.link.startFrame(f)
	}
	s.isAbandoned = true
	if !s.isOpen {
		c.freeSlot(s)
	}
}

// end delivers the outcome of an open call. It needs c.mu.
func (c *clientConn) end(s *slot, result outcome) {
	s.isOpen, s.outcome = false, result
	switch {
	case s.isAbandoned:
		result.response.buffer.Release()
		c.freeSlot(s)
	case s.stream != nil:
		s.stream.onEnd(&s.outcome)
		if !result.needsRelease {
			c.freeSlot(s)
		}
	default:
		s.ended <- struct{}{}
	}
}

// onFrame is the handler of the server's active messages.
func (c *clientConn) onFrame(header, payload []byte) {
	var f frame
	err := f.parse(header, payload)
	c.mu.Lock()
	defer c.mu.Unlock()
	if err == nil && !c.hasFailed {
		err = c.handleFrame(&f)
	}
	if err != nil && !c.hasFailed {
		c.failLocked(c.link.reportViolation(err))
	}
}

func (c *clientConn) handleFrame(f *frame) error {
	switch f.kind {
	case endFrame, headerFrame, messageFrame, creditFrame:
		if index := f.id.slotIndex(); index < len(c.slots) && c.slots[index].id == f.id && c.slots[index].isOpen {
			return c.handleCallFrame(c.slots[index], f)
		}
	case helloFrame:
		l, err := f.getLimits()
		if err != nil || c.tokens != nil {
			return errors.Join(err, errors.New("the client got an unexpected hello"))
		}
		c.setLimits(l)
	case goAwayFrame:
		c.retire(errShuttingDown)
	case drainedFrame:
		// The server has ended every call that it began.
		c.failLocked(errShuttingDown.markNotRun())
	case abortFrame:
		c.failLocked(newAbortError(f))
	default:
		return fmt.Errorf("the client got a frame of kind %d", f.kind)
	}
	return nil
}

func (c *clientConn) handleCallFrame(s *slot, f *frame) error {
	var x extension
	if err := x.parse(string(f.extension)); err != nil {
		return err
	}
	switch {
	case f.kind == endFrame:
		c.end(s, c.parseOutcome(s, f, &x))
	case s.stream == nil:
		return fmt.Errorf("a unary call got a frame of kind %d", f.kind)
	case f.kind == creditFrame:
		return s.stream.onCredit(f.value)
	default:
		s.stream.setHeader(x.metadata)
		if f.kind == messageFrame {
			return s.stream.onMessage(f)
		}
	}
	return nil
}

// parseOutcome needs c.mu.
func (c *clientConn) parseOutcome(s *slot, f *frame, x *extension) outcome {
	result := outcome{header: x.metadata, trailer: x.trailer, needsRelease: f.flags&needsRelease != 0}
	if code := Code(f.value); code != OK {
		result.failure = &Error{Code: code, Message: x.message, NotRun: f.flags&notRun != 0}
		if x.details != "" {
			result.failure.Details = []byte(x.details)
		}
		if result.failure.NotRun && code == Unavailable && x.message == errShuttingDown.Message {
			// The rejection can overtake the goaway frame.
			c.retire(errShuttingDown)
		}
	} else if s.stream == nil {
		result.response = f.copyMessage(s.isPooled)
	}
	return result
}
