package weftgrpc_test

import (
	"context"
	"strings"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/encoding/gzip"
	"google.golang.org/grpc/experimental"
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"

	"github.com/weft/weft/weftgrpc"
)

func TestUnaryInterceptors(t *testing.T) {
	compareWithGRPC(t, func(r *trial) {
		s := setup{service: newEchoService(), callOptions: []grpc.CallOption{grpc.WaitForReady(true)}}
		for _, name := range []string{"outer", "middle", "inner"} {
			s.clientUnary = append(s.clientUnary, func(
				ctx context.Context, method string, request, response any, cc *grpc.ClientConn,
				invoke grpc.UnaryInvoker, opts ...grpc.CallOption,
			) error {
				r.atClient.record(name, method, request, len(opts), strings.HasPrefix(cc.Target(), "127.0.0.1:"))
				err := invoke(ctx, method, request, response, cc, opts...)
				if name == "middle" && status.Code(err) == codes.Unauthenticated {
					err = invoke(metadata.AppendToOutgoingContext(ctx, "token", "1"), method, request, response, cc, opts...)
				}
				r.atClient.record(name, response, err)
				return err
			})
			s.serverUnary = append(s.serverUnary, func(
				ctx context.Context, request any, info *grpc.UnaryServerInfo, handle grpc.UnaryHandler,
			) (any, error) {
				md, _ := metadata.FromIncomingContext(ctx)
				r.atServer.record(name, info.FullMethod, info.Server == any(s.service), request, md)
				if name == "middle" && md["token"] == nil {
					return nil, status.Error(codes.Unauthenticated, "no token")
				}
				md.Append("path", name)
				response, err := handle(metadata.NewIncomingContext(ctx, md), request)
				r.atServer.record(name, response, err)
				return response, err
			})
		}
		r.start(s)
		r.atClient.record(r.client.UnaryCall(r.ctx, &unaryRequest{Payload: newPayload(3)}))
	})
}

type recordingServerStream struct {
	grpc.ServerStream
	name     string
	observed *transcript
}

func (s recordingServerStream) SendMsg(message any) error {
	s.observed.record(s.name, message)
	return s.ServerStream.SendMsg(message)
}

func TestStreamInterceptors(t *testing.T) {
	compareWithGRPC(t, func(r *trial) {
		s := setup{service: newEchoService()}
		for _, name := range []string{"outer", "middle", "inner"} {
			s.clientStream = append(s.clientStream, func(
				ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string,
				open grpc.Streamer, opts ...grpc.CallOption,
			) (grpc.ClientStream, error) {
				r.atClient.record(name, method, desc.StreamName, desc.ClientStreams, desc.ServerStreams)
				onFinish := grpc.OnFinish(func(err error) { r.atClient.record(name, "finished", err) })
				return open(metadata.AppendToOutgoingContext(ctx, "path", name), desc, cc, method, append(opts, onFinish)...)
			})
			s.serverStream = append(s.serverStream, func(
				service any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handle grpc.StreamHandler,
			) error {
				r.atServer.record(name, *info, service == any(s.service), metadata.ValueFromIncomingContext(stream.Context(), "path"))
				return handle(service, recordingServerStream{stream, name, &r.atServer})
			})
		}
		r.start(s)
		stream := openDuplex(r.ctx, r, r.conn)
		requireNoError(r, stream.CloseSend())
		recordResponses(r, stream)
		r.atClient.record(r.client.UnaryCall(r.ctx, nil))
		// A client cannot avoid a server's interceptors by making the other kind of call.
		r.atClient.record(r.conn.Invoke(r.ctx, pb.TestService_FullDuplexCall_FullMethodName, nil, &streamResponse{}))
	})
}

// interceptorOption is a call option as middleware libraries define them.
type interceptorOption struct{ grpc.EmptyCallOption }

func TestCallOptions(t *testing.T) {
	compareWithGRPC(t, func(r *trial) {
		r.start(setup{service: newEchoService()})
		for _, option := range []grpc.CallOption{
			grpc.UseCompressor(gzip.Name), grpc.UseCompressor("absent"), experimental.AcceptCompressors(gzip.Name),
			grpc.MaxRetryRPCBufferSize(1), grpc.EmptyCallOption{}, interceptorOption{}, &interceptorOption{}, grpc.MaxCallSendMsgSize(1),
		} {
			var server peer.Peer
			onFinish := grpc.OnFinish(func(err error) { r.atClient.record("finished", err) })
			response, err := r.client.UnaryCall(r.ctx, &unaryRequest{Payload: newPayload(9)}, onFinish, option, grpc.Peer(&server))
			r.atClient.record(response, err, err != nil || server.Addr != nil)
		}
	})
}

func TestUnsupportedCallOptionFailsCall(t *testing.T) {
	client := pb.NewTestServiceClient(connect(t, newEchoService(), selectTransport("shm")))
	type wrappedOption struct{ grpc.CallOption }
	for _, option := range []grpc.CallOption{
		grpc.CallAuthority("example.com"), wrappedOption{grpc.MaxCallSendMsgSize(1)}, &grpc.MaxSendMsgSizeCallOption{}, nil,
	} {
		_, err := client.UnaryCall(newContext(t), nil, option)
		requireCode(t, err, codes.Internal)
		_, err = client.FullDuplexCall(newContext(t), option)
		requireCode(t, err, codes.Internal)
	}
	_, err := client.UnaryCall(newContext(t), nil)
	requireNoError(t, err)
}

func TestNewClientRejectsGRPCTargets(t *testing.T) {
	e := openEndpoint(t, selectTransport("shm"))
	for _, target := range []string{"dns:///localhost:7000", "unix:///run/server", "xds:///service", "localhost", ""} {
		conn, err := weftgrpc.NewClient(e, target)
		if err == nil {
			t.Errorf("NewClient accepted the target %q", target)
			requireNoError(t, conn.Close())
		}
	}
}
