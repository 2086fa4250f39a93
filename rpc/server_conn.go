package rpc

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"math"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/weft/weft"
)

// serverConn is a server's state for one client.
type serverConn struct {
	server *Server
	link   link
	// closed ends when the connection does, and every call with it.
	closed        context.Context
	markClosed    context.CancelFunc
	requestMemory *semaphore.Weighted
	// idle is closed once the connection takes no more calls, and has none.
	idle chan struct{}
	// completedCount is the latest reading of link.started. It belongs to onFrame.
	completedCount uint64

	// Server.mu guards the rest. calls is indexed by slot, and has callCount entries that are not nil.
	calls     []*ServerCall
	callCount int
	// queue holds the calls that wait for the scheduler. isReady is set while the connection is in scheduler.ready.
	queue   []*ServerCall
	isReady bool
	// workerCount is the number of goroutines that run a handler or send its response.
	workerCount      int
	isClosed, isIdle bool
}

// newConn returns nil if the server is shutting down. Otherwise the caller must start runDialed or runInJob.
func (s *Server) newConn(team *weft.Team, rank int) *serverConn {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.isDraining {
		return nil
	}
	s.conns.Add(1)
	s.connCount++
	c := &serverConn{server: s, link: newLink(team, rank, toClient), idle: make(chan struct{})}
	c.closed, c.markClosed = context.WithCancel(s.stopped)
	c.requestMemory = semaphore.NewWeighted(s.getClientMemory())
	return c
}

func (c *serverConn) runDialed(team *weft.Team) {
	if c.waitFor(c.server.draining.Done()) {
		c.link.startFrame(frame{kind: goAwayFrame})
		if c.drain() {
			c.link.startFrame(frame{kind: drainedFrame})
		}
	}
	c.close()
	_ = team.Close(c.server.stopped) // a client that has missed a response sees the connection fail
	c.unregister()
}

func (c *serverConn) runInJob() {
	isDrained := c.waitFor(c.server.draining.Done()) && c.drain()
	if isDrained {
		_ = c.link.peer.Flush(c.closed) // it fails only if the client has
	}
	isAborted := !isDrained && c.server.stopped.Err() != nil
	c.close()
	if isAborted {
		// The client sees no disconnection, and a canceled handler may never return.
		c.link.startFrame(frame{kind: abortFrame, value: uint64(Unavailable)})
	}
	c.unregister()
}

// unregister waits for the handlers of a closed connection.
func (c *serverConn) unregister() {
	<-c.idle
	c.server.mu.Lock()
	defer c.server.mu.Unlock()
	c.server.removeConn(c)
}

// waitFor reports whether event came before the end of the connection.
func (c *serverConn) waitFor(event <-chan struct{}) bool {
	select {
	case <-event:
		return true
	case <-c.link.peer.Done():
	case <-c.closed.Done():
	}
	return false
}

// drain reports whether the last call ended before the connection did.
func (c *serverConn) drain() bool {
	c.server.mu.Lock()
	c.signalIfIdle()
	c.server.mu.Unlock()
	return c.waitFor(c.idle) && c.closed.Err() == nil
}

// signalIfIdle needs Server.mu.
func (c *serverConn) signalIfIdle() {
	if (c.isClosed || c.server.isDraining) && c.callCount+c.workerCount == 0 && !c.isIdle {
		c.isIdle = true
		close(c.idle)
	}
}

// close cancels every call.
func (c *serverConn) close() {
	c.server.mu.Lock()
	defer c.server.mu.Unlock()
	c.closeLocked()
}

func (c *serverConn) closeLocked() {
	c.isClosed = true
	c.markClosed()
	for _, call := range c.calls {
		if call != nil {
			call.release(false)
		}
	}
	c.signalIfIdle()
}

// onFrame is the handler of the client's active messages.
func (c *serverConn) onFrame(header, payload []byte) {
	var f frame
	err := cmp.Or(c.checkUnsentFrames(), f.parse(header, payload))
	c.server.mu.Lock()
	if err == nil {
		err = c.handleFrame(&f)
	}
	isViolation := err != nil && !c.isClosed
	if isViolation {
		err = c.link.reportViolation(err)
		c.closeLocked()
	}
	c.server.mu.Unlock()
	if isViolation {
		go c.server.config.logger.Warn("rpc: a client is disconnected", "client", c.link.peer.Addr(),
			"rank", c.link.peer.Rank(), "cause", err)
	}
}

// maxUnsentFramesPerCall covers a stream's credit for each reference in its window, its header, and a rejection.
const maxUnsentFramesPerCall = streamWindow/(maxInlineSize/referenceCostDivisor) + 8

// checkUnsentFrames bounds the memory of the frames that are sent without waiting, for a client that ignores its limits.
func (c *serverConn) checkUnsentFrames() error {
	limit := uint64(c.server.config.CallCount) * maxUnsentFramesPerCall
	if c.link.startedCount.Load()-c.completedCount <= limit {
		return nil
	}
	succeeded, failed := c.link.started.Read()
	c.completedCount = succeeded + failed
	if unsentCount := c.link.startedCount.Load() - c.completedCount; unsentCount > limit {
		return fmt.Errorf("the client sends but does not read: %d frames wait for it, over the limit of %d", unsentCount, limit)
	}
	return nil
}

func (c *serverConn) handleFrame(f *frame) error {
	if f.kind == openFrame {
		return c.onOpen(f)
	}
	if f.kind == abortFrame {
		c.closeLocked()
		return nil
	}
	if f.kind > abortFrame {
		return fmt.Errorf("the server got a frame of kind %d", f.kind)
	}
	call := c.findCall(f.id.slotIndex())
	switch {
	case call == nil && f.kind == releaseFrame && f.flags&needsEnd != 0:
		c.link.rejectCall(f.id, errConnClosed) // the caller has gone, and only the slot is freed
	case call == nil || call.id != f.id: // it has ended
	case f.kind == releaseFrame:
		call.release(f.flags&isDeadline != 0)
	case call.stream == nil:
		return fmt.Errorf("a unary call got a frame of kind %d", f.kind)
	case f.kind == messageFrame:
		return call.stream.onMessage(f)
	case f.kind == creditFrame:
		return call.stream.onCredit(f.value)
	default:
		call.stream.closeReceive(io.EOF)
	}
	return nil
}

func (c *serverConn) findCall(slotIndex int) *ServerCall {
	if slotIndex < len(c.calls) {
		return c.calls[slotIndex]
	}
	return nil
}

func (c *serverConn) onOpen(f *frame) error {
	s, index := c.server, f.id.slotIndex()
	if index >= s.config.CallCount || c.findCall(index) != nil {
		return fmt.Errorf("a call has the slot %d, which is in use or over the limit of %d calls", index, s.config.CallCount)
	}
	method := s.methods[string(f.method)]
	if rejection := c.checkOpen(f, method); rejection != nil {
		c.link.rejectCall(f.id, rejection)
		if method != nil {
			c.link.endpoint.RecordCall(weft.ServerSide, method.name, 0, true)
		}
		return nil
	}
	call := &ServerCall{conn: c, method: method, id: f.id, encodedExtension: string(f.extension), arrival: readClock()}
	if f.value != 0 {
		call.deadline = time.Now().Add(time.Duration(min(f.value, math.MaxInt64)))
	}
	if method.isStream {
		call.stream = &stream{id: f.id, ctx: call.getContext()}
		call.stream.init(&c.link, newResponseLimit(math.MaxInt), newRequestLimit(s.config.RequestSize), &method.request)
	} else {
		call.request = f.copyMessage(method.request.isPooled())
	}
	if index >= len(c.calls) {
		c.calls = append(c.calls, make([]*ServerCall, index+1-len(c.calls))...)
	}
	c.calls[index] = call
	c.callCount++
	s.enqueue(call)
	return nil
}

var errShuttingDown = newError(Unavailable, "the server is shutting down")

func (c *serverConn) checkOpen(f *frame, method *registeredMethod) *Error {
	switch {
	case c.server.isDraining || c.isClosed:
		return errShuttingDown
	case method == nil:
		return newError(Unimplemented, "the server has no method %q", string(f.method))
	case f.signature != method.signature:
		return newError(InvalidArgument, "method %q has another definition at the server: %.1000s", method.name, method.describe())
	}
	return nil
}

// rejectCall ends a call whose handler has not run.
func (l *link) rejectCall(id callID, cause *Error) {
	x := extension{message: cause.Message}
	l.startFrame(frame{kind: endFrame, flags: notRun, id: id, value: uint64(cause.Code), extension: x.encode()})
}

// remove frees the slot of call. It needs Server.mu.
func (c *serverConn) remove(call *ServerCall) {
	c.calls[call.id.slotIndex()] = nil
	c.callCount--
	c.signalIfIdle()
}

// clockOrigin makes a reading of the monotonic clock one word, and half as costly as time.Now.
var clockOrigin = time.Now()

func readClock() time.Duration { return time.Since(clockOrigin) }
