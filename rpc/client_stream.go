package rpc

import (
	"context"
	"errors"
	"io"
	"sync"
	"time"

	"github.com/weft/weft"
)

// A ClientStream is the caller's end of a streaming call. The call ends at the client, and frees
// what it holds, when Recv returns an error or io.EOF, when Close is called, or when its context ends.
type ClientStream[Req, Resp any] struct{ core *clientStream }

// clientStream is a ClientStream without its types.
type clientStream struct {
	stream
	conn       *clientConn
	definition *definition
	options    CallOptions
	start      time.Duration
	cancel     context.CancelFunc
	slot       *slot
	bulk       boundBulk
	finishOnce sync.Once
	// hasHeader is closed once header is set, or never will be.
	hasHeader  chan struct{}
	headerOnce sync.Once
	header     Metadata
	// stream.mu guards trailer.
	trailer Metadata
}

// OpenStream begins a streaming call, which lasts no longer than ctx. It does not wait for the server, so
// an error there, such as an unknown method, is reported by Recv. The caller should defer [ClientStream.Close].
func (c *Client) OpenStream[Req, Resp any](
	ctx context.Context, m StreamMethod[Req, Resp], options CallOptions,
) (*ClientStream[Req, Resp], error) {
	d := m.definition.orInvalid()
	if d.err != nil {
		return nil, d.err.markNotRun()
	}
	var core *clientStream
	call := newClientCall(d.name, nil, &options)
	err := c.runInterceptors(ctx, call, func(ctx context.Context) error {
		core.closeIfOpened()
		var failure *Error
		core, failure = c.openStream(ctx, d, &call.Options)
		return failure.asError()
	})
	if err != nil {
		core.closeIfOpened()
		return nil, err
	}
	return &ClientStream[Req, Resp]{core}, nil
}

func (c *Client) openStream(ctx context.Context, d *definition, options *CallOptions) (s *clientStream, failure *Error) {
	start := readClock()
	keys, bulk, failure := bindBulk(c.endpoint, options.Bulk)
	if failure == nil {
		failure = c.runAttempts(ctx, options, func(conn *clientConn) *Error {
			extension, failure := options.encode(conn, keys)
			if failure != nil {
				return failure.markNotRun()
			}
			s = &clientStream{conn: conn, definition: d, options: *options, start: start, bulk: bulk, hasHeader: make(chan struct{})}
			s.init(&conn.link, newRequestLimit(conn.limits.RequestSize), options.getResponseLimit(c), &d.response)
			s.slot, failure = conn.open(ctx, d, &frame{extension: extension}, s)
			if failure != nil {
				return failure.markNotRun()
			}
			return nil
		})
	}
	if failure != nil {
		bulk.revoke()
		c.endpoint.RecordCall(weft.ClientSide, d.name, readClock()-start, true)
		return nil, failure.markNotRun()
	}
	s.ctx, s.cancel = context.WithCancel(ctx)
	context.AfterFunc(s.ctx, s.finishIfCanceled)
	return s, nil
}

// Send sends a request, and returns when it may be reused. It waits while the handler is far
// behind. If the call has ended, it returns [io.EOF], and Recv has the call's result.
func (s *ClientStream[Req, Resp]) Send(request Req) error {
	s.core.finishIfCanceled()
	return sendMessage(&s.core.stream, &s.core.definition.request, request, InvalidArgument)
}

var errSendClosed = newError(InvalidArgument, "Send was called after CloseSend")

// CloseSend makes the handler's Recv return io.EOF after the requests that have been sent. It waits for a Send in progress.
func (s *ClientStream[Req, Resp]) CloseSend() {
	core := s.core
	core.sendMu.Lock()
	defer core.sendMu.Unlock()
	core.finishIfCanceled()
	if errors.Is(core.closeSend(errSendClosed), errSendClosed) {
		core.link.startFrame(frame{kind: closeSendFrame, id: core.id})
	}
}

// Recv returns the next response. After the last, it returns [io.EOF] if the handler has
// returned nil, and otherwise the call's error.
func (s *ClientStream[Req, Resp]) Recv() (Resp, error) {
	s.core.finishIfCanceled()
	response, err := receiveMessage[Resp](&s.core.stream, &s.core.definition.response, Internal)
	if err != nil {
		s.core.finish(err)
	}
	return response, err
}

// Header waits for the handler's header, and returns it. It returns nil if the call has ended without one,
// or where it would wait in a handler of [weft.Team.Handle].
func (s *ClientStream[Req, Resp]) Header() Metadata {
	if _, err := s.core.link.endpoint.AwaitChannel(context.Background(), s.core.hasHeader); err != nil {
		return nil
	}
	return s.core.header
}

// Trailer returns the handler's trailer, once Recv has returned an error or io.EOF.
func (s *ClientStream[Req, Resp]) Trailer() Metadata { return s.core.getTrailer() }

var errStreamClosed = newError(Canceled, "the caller has closed the call")

// Close cancels the call, unless it has ended. Once it returns, nothing accesses the call's bulk buffers.
func (s *ClientStream[Req, Resp]) Close() { s.core.closeIfOpened() }

func (s *clientStream) closeIfOpened() {
	if s != nil {
		s.finish(new(*errStreamClosed))
	}
}

func (s *clientStream) setHeader(header Metadata) {
	s.headerOnce.Do(func() {
		s.header = header
		close(s.hasHeader)
	})
}

func (s *clientStream) getTrailer() Metadata {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.trailer
}

// onEnd handles the server's end of the call. The responses that have arrived can still be received.
func (s *clientStream) onEnd(result *outcome) {
	s.mu.Lock()
	s.trailer = result.trailer
	s.mu.Unlock()
	s.abortSend(io.EOF)
	if result.failure != nil {
		s.closeReceive(result.failure)
	} else {
		s.closeReceive(io.EOF)
	}
	s.setHeader(result.header)
}

// finishIfCanceled also precedes each operation, since a context calls it only later, in another goroutine.
func (s *clientStream) finishIfCanceled() {
	if err := s.ctx.Err(); err != nil {
		s.finish(convertError(err))
	}
}

// finish ends the call at the client, with io.EOF or an *Error. Every call of it returns after the first has.
func (s *clientStream) finish(result error) {
	s.finishOnce.Do(func() {
		failure, _ := errors.AsType[*Error](result)
		s.conn.release(s.slot, s, failure)
		s.abortSend(io.EOF)
		_ = s.failReceive(result)
		s.setHeader(nil)
		s.cancel()
		s.bulk.revoke()
		s.options.setResults(s.header, s.getTrailer())
		s.link.endpoint.RecordCall(weft.ClientSide, s.definition.name, readClock()-s.start, failure != nil)
	})
}
