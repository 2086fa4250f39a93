package weftgrpc_test

import (
	"context"
	"errors"
	"strings"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/weft/weft/rpc"
)

func TestRequestMetadata(t *testing.T) {
	compareWithGRPC(t, func(r *trial) {
		recordContext := func(ctx context.Context) {
			_, hasOutgoing := metadata.FromOutgoingContext(ctx)
			r.atServer.record(metadata.FromIncomingContext(ctx))
			r.atServer.record(grpc.Method(ctx))
			r.atServer.record(metadata.ValueFromIncomingContext(ctx, "Text"), hasOutgoing)
		}
		r.start(setup{service: &testService{
			unary: func(ctx context.Context, _ *unaryRequest) (*unaryResponse, error) {
				recordContext(ctx)
				return nil, nil
			},
			duplex: func(stream duplexStream) error {
				recordContext(stream.Context())
				return nil
			},
		}})
		valid := metadata.NewOutgoingContext(r.ctx, metadata.MD{
			"text": {"b", "a", ""}, "data-bin": {"\x00\xff\n"}, "no-values": nil,
			"content-type": {"application/grpc+json1"}, "grpc-timeout": {"1n"}, ":path": {"/other"},
		})
		for _, ctx := range []context.Context{
			r.ctx, metadata.AppendToOutgoingContext(valid, "TEXT", "c"), metadata.AppendToOutgoingContext(r.ctx, "", "no key"),
			metadata.AppendToOutgoingContext(r.ctx, "a space", "x"), metadata.AppendToOutgoingContext(r.ctx, "text", "é"),
		} {
			r.atClient.record(r.client.UnaryCall(ctx, &unaryRequest{Payload: newPayload(1)}))
			stream, err := r.client.FullDuplexCall(ctx)
			r.atClient.record(err)
			if err == nil {
				recordResponses(r, stream)
			}
		}
	})
}

// A responseScript sets a handler's header and trailer. stream is nil in a unary handler.
type responseScript func(ctx context.Context, stream grpc.ServerStream, observed *transcript)

var responseScripts = map[string]responseScript{
	"none": func(context.Context, grpc.ServerStream, *transcript) {},
	"set": func(ctx context.Context, _ grpc.ServerStream, observed *transcript) {
		md := metadata.Pairs("key", "1", "data-bin", "\x00\xff", "grpc-status", "5")
		observed.record(grpc.SetHeader(ctx, md), grpc.SetHeader(ctx, metadata.Pairs("key", "2")), md)
		observed.record(grpc.SetTrailer(ctx, md), grpc.SetTrailer(ctx, metadata.Pairs("key", "3")), md)
	},
	"trailer only": func(ctx context.Context, _ grpc.ServerStream, observed *transcript) {
		observed.record(grpc.SetTrailer(ctx, metadata.Pairs("key", "1")))
	},
	"send": func(ctx context.Context, _ grpc.ServerStream, observed *transcript) {
		md := metadata.Pairs("key", "1")
		observed.record(grpc.SetHeader(ctx, md), grpc.SendHeader(ctx, md), grpc.SetHeader(ctx, md), grpc.SendHeader(ctx, md))
	},
	"send empty": func(ctx context.Context, _ grpc.ServerStream, observed *transcript) {
		observed.record(grpc.SendHeader(ctx, nil), grpc.SetHeader(ctx, nil))
	},
	"stream methods": func(_ context.Context, stream grpc.ServerStream, observed *transcript) {
		if stream != nil {
			md, invalid := metadata.Pairs("key", "1"), metadata.MD{"Upper": {"1"}}
			observed.record(stream.SetHeader(invalid), stream.SendHeader(invalid), stream.SetHeader(md))
			observed.record(stream.SendMsg(&streamResponse{}), stream.SetHeader(md), stream.SendHeader(md), stream.SetHeader(nil))
			stream.SetTrailer(md)
		}
	},
}

func TestHeaderAndTrailer(t *testing.T) {
	for name, script := range responseScripts {
		t.Run(name, func(t *testing.T) { compareWithGRPC(t, func(r *trial) { observeHeaderAndTrailer(r, script) }) })
	}
}

// observeHeaderAndTrailer makes calls that succeed, and calls that fail.
func observeHeaderAndTrailer(r *trial, script responseScript) {
	failure := status.Error(codes.Aborted, "requested")
	r.start(setup{service: &testService{
		unary: func(ctx context.Context, request *unaryRequest) (*unaryResponse, error) {
			script(ctx, nil, &r.atServer)
			if request.GetPayload() == nil {
				return nil, failure
			}
			return nil, nil
		},
		serverStreaming: func(request *streamRequest, stream outputStream) error {
			script(stream.Context(), stream, &r.atServer)
			if request.GetPayload() == nil {
				return failure
			}
			return stream.Send(&streamResponse{})
		},
	}})
	for _, payload := range []*pb.Payload{nil, newPayload(1)} {
		header, trailer := metadata.Pairs("stale", "1"), metadata.Pairs("stale", "1")
		_, err := r.client.UnaryCall(r.ctx, &unaryRequest{Payload: payload}, grpc.Header(&header), grpc.Trailer(&trailer))
		r.atClient.record(err, header, header.Get("content-type"), trailer)

		header, trailer = nil, nil
		stream, err := r.client.StreamingOutputCall(r.ctx, &streamRequest{Payload: payload}, grpc.Header(&header), grpc.Trailer(&trailer))
		requireNoError(r, err)
		early, err := stream.Header()
		r.atClient.record(early, early == nil, err)
		recordResponses(r, stream)
		r.atClient.record(header, header.Get("content-type"), trailer, stream.Trailer())
	}
}

func TestSendHeaderArrivesBeforeResponses(t *testing.T) {
	compareWithGRPC(t, func(r *trial) {
		r.start(setup{service: &testService{duplex: func(stream duplexStream) error {
			return errors.Join(stream.SendHeader(metadata.Pairs("key", "1")), echoDuplex(stream))
		}}})
		stream, err := r.client.FullDuplexCall(r.ctx)
		requireNoError(r, err)
		r.atClient.record(stream.Header())
		requireNoError(r, stream.CloseSend())
		recordResponses(r, stream)
	})
}

func TestLongMetadataFailsCall(t *testing.T) {
	long := metadata.Pairs("key", strings.Repeat("x", rpc.MaxMetadataSize))
	for _, set := range []func(context.Context, metadata.MD) error{grpc.SetHeader, grpc.SendHeader, grpc.SetTrailer} {
		service := &testService{unary: func(ctx context.Context, _ *unaryRequest) (*unaryResponse, error) {
			_ = set(ctx, long) // as most handlers do
			return nil, nil
		}}
		client := pb.NewTestServiceClient(connect(t, service, selectTransport("shm")))
		_, err := client.UnaryCall(newContext(t), nil)
		requireCode(t, err, codes.ResourceExhausted)
	}
	client := pb.NewTestServiceClient(connect(t, newEchoService(), selectTransport("shm")))
	_, err := client.UnaryCall(metadata.NewOutgoingContext(newContext(t), long), nil)
	requireCode(t, err, codes.ResourceExhausted)
}
