package rpc

import (
	"context"
	"runtime/debug"
	"strings"

	"github.com/weft/weft"
)

// callState is the progress of a call at the server.
type callState uint8

const (
	queued callState = iota
	running
	// returned means that the handler has, but the client has yet to release the call.
	returned
)

// runWorker runs call, and then those that the scheduler gives it.
func runWorker(call *ServerCall) {
	next := make(chan *ServerCall, 1)
	for ; call != nil; call = <-next {
		call.run(next)
	}
}

// run handles the call. Its goroutine then gets the next call, or nil, from next.
func (c *ServerCall) run(next chan *ServerCall) {
	var response payload
	var failure *Error
	hasReturned := false
	defer func() {
		if !hasReturned {
			failure = c.reportPanic(recover())
		}
		c.finish(response, failure, next, hasReturned)
	}()
	response, failure = c.runHandler()
	hasReturned = true
}

func (c *ServerCall) reportPanic(value any) *Error {
	if value == nil {
		value = "runtime.Goexit"
	}
	c.conn.server.config.logger.Error("rpc: a handler panicked", "method", c.method.name, "value", value,
		"stack", string(debug.Stack()))
	return newError(Internal, "the handler of method %q panicked: %v", c.method.name, value)
}

func (c *ServerCall) runHandler() (payload, *Error) {
	ctx, request := c.getContext(), c.request
	c.request = inbound{}
	var x extension
	if err := x.parse(c.encodedExtension); err != nil {
		return payload{}, newError(InvalidArgument, "%w", err)
	}
	c.metadata, c.bulkKeys = x.metadata, x.keys
	if err := ctx.Err(); err != nil {
		return payload{}, convertError(err)
	}
	if err := newRequestLimit(c.conn.server.config.RequestSize).check(request.size()); err != nil {
		return payload{}, err
	}
	p := request.payload
	if request.isReference() {
		var failure *Error
		p, failure = c.conn.fetchRequest(ctx, &request, c.method.request.isPooled())
		if failure != nil {
			return payload{}, failure
		}
		defer c.conn.freeMemory(&request)
	}
	response, err := c.method.handle(c, p)
	if err != nil {
		return payload{}, convertError(err)
	}
	return response, nil
}

var errConnClosed = newError(Unavailable, "the server has closed the connection")

// finish sends the end of the call, with response unless there is a failure.
func (c *ServerCall) finish(response payload, failure *Error, next chan *ServerCall, mayReuseWorker bool) {
	conn, s := c.conn, c.conn.server
	end := frame{kind: endFrame, id: c.id}
	if conn.closed.Err() != nil {
		// The caller did not cancel the handler, so it would misread what that has returned.
		failure = errConnClosed
	} else if failure == nil && c.isPastDeadline() {
		// The handler may have stopped early, and the caller's own timer may be late.
		failure = convertError(context.DeadlineExceeded)
	}
	var exported export
	if failure == nil {
		exported, failure = conn.link.setMessage(&end, response)
	}
	if exported.segment != nil {
		exported.buffer, response.buffer = response.buffer, nil
	}
	hasExports := exported.segment != nil
	if c.stream != nil {
		hasExports = c.closeStream()
	}
	c.setStatus(&end, failure)
	c.cancelContext()
	conn.link.endpoint.RecordCall(weft.ServerSide, c.method.name, readClock()-c.arrival, failure != nil)

	// A client that does not read must not keep another's handler from starting.
	s.mu.Lock()
	s.runningCount--
	c.state, c.response = returned, exported
	if hasExports {
		end.flags |= needsRelease
	}
	if c.isReleased || !hasExports {
		c.remove()
	}
	s.dispatch(conn)
	s.mu.Unlock()

	err := conn.link.sendFrame(conn.closed, &end, "")
	response.buffer.Release()

	s.mu.Lock()
	defer s.mu.Unlock()
	conn.workerCount--
	if mayReuseWorker {
		s.addIdleWorker(next)
	} else {
		next <- nil
	}
	if err != nil {
		conn.closeLocked()
	}
	conn.signalIfIdle()
	s.dispatch(conn)
}

// setStatus puts the result and the metadata of the call in its end frame. No metadata can be added afterwards.
func (c *ServerCall) setStatus(end *frame, failure *Error) {
	var x extension
	c.mu.Lock()
	if !c.isHeaderSent {
		x.metadata = c.header
	}
	x.trailer, c.isHeaderSent, c.isTrailerSent = c.trailer, true, true
	c.mu.Unlock()
	if failure != nil {
		end.value, x.message, x.details = uint64(failure.Code), failure.Message, string(failure.Details)
		if !c.hasRun {
			end.flags |= notRun
		}
	}
	if len(x.message)+len(x.details) > MaxErrorSize {
		const note = " [rpc: the error is over MaxErrorSize, so it is truncated and has no details]"
		x.message, x.details = strings.ToValidUTF8(x.message[:min(len(x.message), MaxErrorSize-len(note))], "")+note, ""
	}
	end.extension = x.encode()
}

// release follows the client's last use of the call. If that is because of the deadline, the context
// is left to its timer, so that its error is context.DeadlineExceeded. It needs Server.mu.
func (c *ServerCall) release(isDeadline bool) {
	c.isReleased = true
	if !isDeadline || c.deadline.IsZero() {
		c.cancelContext()
	}
	switch c.state {
	case queued:
		c.conn.server.dequeue(c)
		c.request.buffer.Release()
		c.remove()
		c.conn.link.rejectCall(c.id, errConnClosed) // a caller that has released the call ignores this
	case returned:
		c.remove()
	case running:
	}
}

// remove frees the call's slot and references. It needs Server.mu.
func (c *ServerCall) remove() {
	c.response.close()
	c.response = export{}
	if c.stream != nil {
		c.stream.abortSend(errHandlerReturned)
	}
	c.conn.remove(c)
}
