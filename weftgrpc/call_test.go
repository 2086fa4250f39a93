package weftgrpc_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/reflection"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/wrapperspb"
)

// messageSizes has sizes on both sides of the longest message that package rpc sends inline.
var messageSizes = []int{0, 1, 1000, 65520, 65530, 65540, 1 << 20}

func TestUnaryCall(t *testing.T) {
	compareWithGRPC(t, func(r *trial) {
		r.start(setup{service: newEchoService()})
		for _, size := range messageSizes {
			r.atClient.record(r.client.UnaryCall(r.ctx, &unaryRequest{Payload: newPayload(size)}))
		}
		r.atClient.record(r.client.UnaryCall(r.ctx, nil))
	})
}

func TestClientStreaming(t *testing.T) {
	compareWithGRPC(t, func(r *trial) {
		r.start(setup{service: &testService{clientStreaming: func(stream inputStream) error {
			for {
				request, err := stream.Recv()
				r.atServer.record(request, err)
				if err != nil {
					r.atServer.record(stream.Recv())
					return stream.SendAndClose(&pb.StreamingInputCallResponse{AggregatedPayloadSize: 7})
				}
			}
		}}})
		stream, err := r.client.StreamingInputCall(r.ctx)
		requireNoError(r, err)
		for _, size := range messageSizes {
			r.atClient.record(stream.Send(&pb.StreamingInputCallRequest{Payload: newPayload(size)}))
		}
		response, err := stream.CloseAndRecv()
		r.atClient.record(response.GetAggregatedPayloadSize(), err, stream.Context().Err())
		r.atClient.record(stream.CloseAndRecv())
	})
}

func TestServerStreaming(t *testing.T) {
	for _, result := range []error{nil, status.Error(codes.Aborted, "after the responses"), io.EOF} {
		compareWithGRPC(t, func(r *trial) {
			r.start(setup{service: &testService{serverStreaming: func(request *streamRequest, stream outputStream) error {
				r.atServer.record(request)
				for _, size := range messageSizes {
					r.atServer.record(stream.Send(&streamResponse{Payload: newPayload(size)}))
				}
				return result
			}}})
			stream, err := r.client.StreamingOutputCall(r.ctx, &streamRequest{Payload: newPayload(5)})
			requireNoError(r, err)
			recordResponses(r, stream)
			r.atClient.record(stream.SendMsg(&streamRequest{}), stream.CloseSend())
		})
	}
}

func TestDuplexStreaming(t *testing.T) {
	compareWithGRPC(t, func(r *trial) {
		r.start(setup{service: newEchoService()})
		stream := openDuplex(r.ctx, r, r.conn)
		sent := make(chan error)
		go func() {
			var err error
			for _, size := range messageSizes {
				err = errors.Join(err, stream.Send(&streamRequest{Payload: newPayload(size)}))
			}
			sent <- errors.Join(err, stream.CloseSend(), stream.CloseSend())
		}()
		recordResponses(r, stream)
		r.atClient.record(<-sent)
	})
}

func TestSendAfterEnd(t *testing.T) {
	compareWithGRPC(t, func(r *trial) {
		r.start(setup{service: &testService{duplex: func(duplexStream) error { return status.Error(codes.NotFound, "at once") }}})
		stream, err := r.client.FullDuplexCall(r.ctx)
		requireNoError(r, err)
		for err == nil {
			err = stream.Send(&streamRequest{Payload: newPayload(1000)})
		}
		r.atClient.record(err)
		recordResponses(r, stream)
		r.atClient.record(stream.Send(&streamRequest{}), stream.CloseSend(), stream.Send(&streamRequest{}))
	})
}

func TestHandlerErrors(t *testing.T) {
	detailed, err := status.New(codes.FailedPrecondition, "with details").WithDetails(wrapperspb.String("first"), wrapperspb.Int32(2))
	requireNoError(t, err)
	results := []error{
		detailed.Err(), fmt.Errorf("wrapped: %w", detailed.Err()), status.Error(99, "an unknown code"), status.Error(codes.NotFound, ""),
		status.Error(codes.Unavailable, "not UTF-8: \xff\xfe, 100%\n"), errors.New("no status"), io.EOF,
		context.Canceled, fmt.Errorf("wrapped: %w", context.DeadlineExceeded),
	}
	compareWithGRPC(t, func(r *trial) {
		r.start(setup{service: &testService{
			unary: func(_ context.Context, request *unaryRequest) (*unaryResponse, error) {
				return &unaryResponse{Payload: newPayload(1)}, results[request.GetResponseSize()]
			},
			serverStreaming: func(request *streamRequest, _ outputStream) error {
				return results[len(request.GetPayload().GetBody())]
			},
		}})
		for i := range results {
			_, err := r.client.UnaryCall(r.ctx, &unaryRequest{ResponseSize: int32(i)})
			r.atClient.recordStatus(err)
			stream, err := r.client.StreamingOutputCall(r.ctx, &streamRequest{Payload: newPayload(i)})
			requireNoError(r, err)
			_, err = stream.Recv()
			r.atClient.recordStatus(err)
		}
	})
}

func TestUnknownMethod(t *testing.T) {
	compareWithGRPC(t, func(r *trial) {
		r.start(setup{service: &testService{}})
		for _, name := range []string{"/grpc.testing.TestService/Absent", "/absent.Service/Method", "malformed"} {
			r.atClient.record(r.conn.Invoke(r.ctx, name, &pb.Empty{}, &pb.Empty{}))
			stream, err := r.conn.NewStream(r.ctx, &grpc.StreamDesc{ServerStreams: true}, name)
			requireNoError(r, err)
			r.atClient.record(stream.SendMsg(&pb.Empty{}), stream.RecvMsg(&pb.Empty{}))
		}
	})
}

// The server has a duplex handler under the names of methods of other kinds.
func TestResponseCardinality(t *testing.T) {
	sendResponses := func(_ any, stream grpc.ServerStream) error {
		var request unaryRequest
		err := stream.RecvMsg(&request)
		for range request.GetResponseSize() {
			err = errors.Join(err, stream.SendMsg(&pb.Empty{}))
		}
		if err == nil && request.GetFillUsername() {
			return status.Error(codes.DataLoss, "after the responses")
		}
		return err
	}
	desc := grpc.ServiceDesc{ServiceName: pb.TestService_ServiceDesc.ServiceName}
	for _, name := range []string{"UnaryCall", "StreamingInputCall"} {
		method := grpc.StreamDesc{StreamName: name, Handler: sendResponses, ClientStreams: true, ServerStreams: true}
		desc.Streams = append(desc.Streams, method)
	}
	compareWithGRPC(t, func(r *trial) {
		r.start(setup{register: func(s reflection.GRPCServer) { s.RegisterService(&desc, nil) }})
		for i := range int32(6) {
			request := &unaryRequest{ResponseSize: i / 2, FillUsername: i%2 == 1}
			_, err := r.client.UnaryCall(r.ctx, request)
			r.atClient.recordStatus(err)
			stream, err := r.client.StreamingInputCall(r.ctx)
			requireNoError(r, err)
			requireNoError(r, stream.SendMsg(request))
			_, err = stream.CloseAndRecv()
			r.atClient.recordStatus(err)
		}
	})
}

// The client opens duplex streams on methods of other kinds.
func TestRequestCardinality(t *testing.T) {
	compareWithGRPC(t, func(r *trial) {
		service := newEchoService()
		service.serverStreaming = func(_ *streamRequest, stream outputStream) error {
			return stream.Send(&streamResponse{})
		}
		r.start(setup{service: service})
		for _, name := range []string{pb.TestService_UnaryCall_FullMethodName, pb.TestService_StreamingOutputCall_FullMethodName} {
			for requestCount := range 3 {
				stream, err := r.conn.NewStream(r.ctx, &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}, name)
				requireNoError(r, err)
				for range requestCount {
					requireNoError(r, stream.SendMsg(&pb.Empty{}))
				}
				requireNoError(r, stream.CloseSend())
				r.atClient.recordStatus(stream.RecvMsg(&pb.Empty{}))
				r.atClient.record(stream.RecvMsg(&pb.Empty{}))
			}
		}
	})
}

func TestCancellation(t *testing.T) {
	compareWithGRPC(t, func(r *trial) {
		ctx, cancel := context.WithCancel(r.ctx)
		returned := make(chan struct{}, 2)
		r.start(setup{service: &testService{
			unary: func(ctx context.Context, _ *unaryRequest) (*unaryResponse, error) {
				child, cancelChild := context.WithCancel(ctx)
				defer cancelChild()
				<-returned
				r.atServer.record(ctx.Err())
				cancel()
				<-child.Done()
				r.atServer.record(ctx.Err(), context.Cause(child))
				returned <- struct{}{}
				return nil, ctx.Err()
			},
			duplex: func(stream duplexStream) error {
				err := echoDuplex(stream)
				r.atServer.record(err, stream.Context().Err(), stream.Send(&streamResponse{}) != nil)
				returned <- struct{}{}
				return nil
			},
		}})
		streamContext, cancelStream := context.WithCancel(r.ctx)
		finished := make(chan error, 1)
		stream := openDuplex(streamContext, r, r.conn, grpc.OnFinish(func(err error) { finished <- err }))
		cancelStream()
		r.atClient.recordStatus(<-finished)
		r.atClient.record(stream.Send(&streamRequest{}), stream.CloseSend())
		recordResponses(r, stream)

		for range 2 { // the second call has a context that has ended
			_, err := r.client.UnaryCall(ctx, &unaryRequest{})
			r.atClient.recordStatus(err)
		}
		<-returned
		_, err := r.client.FullDuplexCall(ctx)
		r.atClient.recordStatus(err)
	})
}

func TestDeadline(t *testing.T) {
	compareWithGRPC(t, func(r *trial) {
		handle := func(ctx context.Context, request *unaryRequest) (*unaryResponse, error) {
			if request.GetFillUsername() {
				<-ctx.Done()
				return nil, ctx.Err()
			}
			deadline, hasDeadline := ctx.Deadline()
			r.atServer.record(hasDeadline, hasDeadline && time.Until(deadline).Round(time.Hour) == 5*time.Hour)
			return nil, nil
		}
		r.start(setup{service: &testService{unary: handle, duplex: echoDuplex}})
		r.atClient.record(r.client.UnaryCall(r.Context(), &unaryRequest{}))
		ctx, cancel := context.WithTimeout(r.Context(), 5*time.Hour)
		defer cancel()
		r.atClient.record(r.client.UnaryCall(ctx, &unaryRequest{}))

		ctx, cancel = context.WithTimeout(r.ctx, 10*time.Millisecond)
		defer cancel()
		stream, err := r.client.FullDuplexCall(ctx)
		r.atClient.record(r.client.UnaryCall(ctx, &unaryRequest{FillUsername: true}))
		if err == nil {
			_, err = stream.Recv()
		}
		r.atClient.record(err)
	})
}
