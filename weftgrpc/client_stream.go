package weftgrpc

import (
	"context"
	"io"
	"slices"
	"sync"
	"sync/atomic"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"

	"github.com/weft/weft/rpc"
)

// clientStream is a grpc.ClientStream.
type clientStream struct {
	clientCall
	desc   *grpc.StreamDesc
	opts   []grpc.CallOption
	stream *rpc.ClientStream[*rpc.Buffer, *rpc.Buffer]
	// ctx ends with the call.
	ctx    context.Context
	cancel context.CancelFunc
	// result is nil until the call has ended. Then it is io.EOF or a status error.
	result atomic.Pointer[error]
	// finishing is held until the options have their results, so that RecvMsg does not return before that.
	finishing                 sync.Mutex
	isSendClosed, hasResponse atomic.Bool
}

var (
	errSendClosed = status.Error(codes.Internal, "SendMsg called after CloseSend")
	errConnClosed = status.Error(codes.Canceled, "weftgrpc: the ClientConn is closed")
)

// newStream is the innermost stream interceptor.
func (c *ClientConn) newStream(
	ctx context.Context, desc *grpc.StreamDesc, _ *grpc.ClientConn, name string, _ grpc.Streamer, opts ...grpc.CallOption,
) (grpc.ClientStream, error) {
	s := &clientStream{desc: desc, opts: slices.Clone(opts)}
	s.results = &callResults{}
	err := s.configure(ctx, c, name, opts)
	if err == nil {
		s.stream, err = c.client.OpenStream(ctx, c.methods.getMethod(name).stream, s.options)
		err = convertToStatus(err)
	}
	if err != nil {
		callOnFinish(opts, err)
		return nil, err
	}
	s.ctx, s.cancel = context.WithCancel(peer.NewContext(ctx, describePeer(s.results.server)))
	stop := context.AfterFunc(c.closed, func() { _ = s.finish(errConnClosed) })
	context.AfterFunc(s.ctx, func() {
		stop()
		_ = s.checkEnded()
	})
	return s, nil
}

// finish ends the call with err, unless it has ended. It returns the call's result.
func (s *clientStream) finish(err error) error {
	if s.setResult(err) {
		if isFailure(err) {
			callOnFinish(s.opts, err)
		} else {
			callOnFinish(s.opts, nil)
		}
		s.cancel()
	}
	return *s.result.Load()
}

// setResult reports whether it has ended the call.
func (s *clientStream) setResult(err error) bool {
	s.finishing.Lock()
	defer s.finishing.Unlock()
	if !s.result.CompareAndSwap(nil, &err) {
		return false
	}
	s.stream.Close()
	s.results.header, s.results.trailer = s.stream.Header(), s.stream.Trailer()
	s.results.report(s.opts)
	return true
}

// checkEnded returns the call's result, or nil. It sees the end of the context at once, before the goroutine of AfterFunc does.
func (s *clientStream) checkEnded() error {
	if s.result.Load() == nil && s.ctx.Err() == nil {
		return nil
	}
	return s.finish(getContextStatus(s.ctx))
}

func (s *clientStream) Context() context.Context { return s.ctx }

func (s *clientStream) Header() (metadata.MD, error) {
	header := s.stream.Header()
	if header == nil {
		// The call has ended with no response, and the caller need not call RecvMsg.
		_, _ = s.receive()
	}
	return copyHeader(header), nil
}

func (s *clientStream) Trailer() metadata.MD { return metadata.MD(s.stream.Trailer()).Copy() }

func (s *clientStream) CloseSend() error {
	// A canceled handler must not see a normal end of the requests.
	if !s.isSendClosed.Swap(true) && s.checkEnded() == nil {
		s.stream.CloseSend()
	}
	return nil
}

func (s *clientStream) SendMsg(message any) error {
	if s.isSendClosed.Load() {
		_ = s.finish(errSendClosed)
		return errSendClosed
	}
	buffer, err := encodeMessage(s.codec, message, s.maxSendSize)
	if err != nil {
		_ = s.finish(err)
		return err
	}
	err = s.send(buffer)
	if s.desc.ClientStreams {
		return err
	}
	// A generated stub would drop the stream after an error, and with it the status.
	return s.CloseSend()
}

// send returns io.EOF if the call has ended, for RecvMsg to report why.
func (s *clientStream) send(buffer *rpc.Buffer) error {
	if s.checkEnded() != nil {
		buffer.Release()
		return io.EOF
	}
	err := s.stream.Send(buffer)
	if err == nil {
		return nil
	}
	if rpc.GetCode(err) == rpc.ResourceExhausted {
		// The message is over the server's limit, so the server would have ended the call.
		_ = s.finish(convertToStatus(err))
	}
	return io.EOF
}

func (s *clientStream) RecvMsg(message any) error {
	buffer, err := s.receive()
	if err == nil {
		err = decodeMessage(s.codec, buffer, message, s.maxRecvSize)
	}
	if err != nil {
		return s.finish(err)
	}
	if s.desc.ServerStreams {
		return nil
	}
	buffer, err = s.receive()
	if err == nil {
		buffer.Release()
		err = s.finish(errSecondResponse)
	}
	if isFailure(err) {
		return err
	}
	return nil
}

// receive returns the next response, or else finishes the call and returns its result.
func (s *clientStream) receive() (*rpc.Buffer, error) {
	if err := s.checkEnded(); err != nil {
		return nil, err
	}
	buffer, err := s.stream.Recv()
	switch {
	case err == nil:
		s.hasResponse.Store(true)
		return buffer, nil
	case !isFailure(err) && !s.desc.ServerStreams && !s.hasResponse.Load():
		return nil, s.finish(errNoResponse)
	}
	return nil, s.finish(convertToStatus(err))
}
