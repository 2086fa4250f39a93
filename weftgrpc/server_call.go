package weftgrpc

import (
	"context"
	"io"
	"sync/atomic"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/weft/weft/rpc"
)

// A handler serves both forms of a method.
type handler struct {
	grpc.MethodInfo
	fullName string
	config   *serverConfig
	handle   func(*serverCall) error
}

// serverCall is a grpc.ServerStream, for every kind of method.
type serverCall struct {
	handler *handler
	call    *rpc.ServerCall
	// ctx is the context of call.
	ctx   context.Context
	codec codec
	// stream is nil if the client has called Invoke. Then request is its message until that is received, and response is the answer.
	stream            *rpc.ServerStream[*rpc.Buffer, *rpc.Buffer]
	request, response *rpc.Buffer
	// hasRequest belongs to RecvMsg.
	hasRequest bool
	header     headerState
	// failure is the first error of SendMsg or RecvMsg. As in gRPC, it is the call's status, whatever the handler returns.
	failure atomic.Pointer[error]
}

func (h *handler) serveUnary(ctx context.Context, request *rpc.Buffer) (*rpc.Buffer, error) {
	c := &serverCall{handler: h, ctx: ctx, request: request}
	if err := c.run(); err != nil {
		return nil, err
	}
	if c.response == nil {
		return nil, convertToRPCError(errNoResponse)
	}
	return c.response, nil
}

func (h *handler) serveStream(ctx context.Context, stream *rpc.ServerStream[*rpc.Buffer, *rpc.Buffer]) error {
	c := &serverCall{handler: h, ctx: ctx, stream: stream}
	return c.run()
}

func (c *serverCall) run() error {
	c.call = rpc.GetCall(c.ctx)
	c.codec = c.handler.config.selectCodec(c.call.Metadata())
	err := c.handler.handle(c)
	if failure := c.failure.Load(); failure != nil {
		err = *failure
	}
	return convertToRPCError(err)
}

func (c *serverCall) runUnaryHandler(service any, handle grpc.MethodHandler) error {
	response, err := handle(service, c.Context(), c.RecvMsg, c.handler.config.unaryInterceptor)
	if err != nil {
		return err
	}
	return c.SendMsg(response)
}

func (c *serverCall) runStreamHandler(service any, handle grpc.StreamHandler) error {
	h := c.handler
	if h.config.streamInterceptor == nil {
		return handle(service, c)
	}
	info := &grpc.StreamServerInfo{FullMethod: h.fullName, IsClientStream: h.IsClientStream, IsServerStream: h.IsServerStream}
	return h.config.streamInterceptor(service, c, info, handle)
}

// failOnError makes err the call's status, and ends the handler's context, unless it is nil or io.EOF. It returns err.
func (c *serverCall) failOnError(err error) error {
	if isFailure(err) {
		c.failure.CompareAndSwap(nil, new(err))
		c.call.Cancel()
	}
	return err
}

func (c *serverCall) Context() context.Context { return (*handlerContext)(c) }

func (c *serverCall) SendMsg(message any) error {
	buffer, err := encodeMessage(c.codec, message, c.handler.config.maxSendSize)
	if err == nil {
		err = c.send(buffer)
	}
	return c.failOnError(err)
}

func (c *serverCall) send(buffer *rpc.Buffer) error {
	if err := getContextStatus(c.ctx); err != nil {
		buffer.Release()
		return err
	}
	c.closeHeader()
	switch {
	case c.stream != nil:
		return convertToStatus(c.stream.Send(buffer))
	case c.response != nil:
		return errSecondResponse
	}
	c.response = buffer
	return nil
}

func (c *serverCall) RecvMsg(message any) error { return c.failOnError(c.receiveMessage(message)) }

func (c *serverCall) receiveMessage(message any) error {
	buffer, err := c.receive()
	if err != nil {
		if !isFailure(err) && !c.handler.IsClientStream && !c.hasRequest {
			return errNoRequest
		}
		return err
	}
	c.hasRequest = true
	if err := decodeMessage(c.codec, buffer, message, c.handler.config.maxRecvSize); err != nil {
		return err
	}
	if c.handler.IsClientStream || c.stream == nil {
		return nil
	}
	buffer, err = c.receive()
	if err == nil {
		buffer.Release()
		return errMultipleRequests
	}
	if isFailure(err) {
		return err
	}
	return nil
}

func (c *serverCall) receive() (*rpc.Buffer, error) {
	if err := getContextStatus(c.ctx); err != nil {
		return nil, err
	}
	if c.stream != nil {
		buffer, err := c.stream.Recv()
		return buffer, convertToStatus(err)
	}
	request := c.request
	if request == nil {
		return nil, io.EOF
	}
	c.request = nil
	return request, nil
}

func (c *serverCall) SetHeader(md metadata.MD) error {
	if err := validateMetadata(md); err != nil {
		return err
	}
	return (*transportStream)(c).SetHeader(md)
}

func (c *serverCall) SendHeader(md metadata.MD) error {
	if err := validateMetadata(md); err != nil {
		return err
	}
	return (*transportStream)(c).SendHeader(md)
}

func (c *serverCall) SetTrailer(md metadata.MD) {
	_ = (*transportStream)(c).SetTrailer(md) // an error fails the call
}
