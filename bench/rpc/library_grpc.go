package main

import (
	"context"
	"runtime"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	pb "google.golang.org/grpc/interop/grpc_testing"

	"github.com/weft/weft/bench/internal/sockets"
	"github.com/weft/weft/internal/bench"
)

// A fixed window that no message fills also turns off the pings that estimate the bandwidth-delay product.
const (
	grpcWindowSize = maxMessageSize
	grpcBufferSize = 256 << 10
)

func newGRPCCredentials(config sockets.Config) (credentials.TransportCredentials, error) {
	tlsConfig, err := config.NewTLSConfig()
	if tlsConfig == nil {
		return insecure.NewCredentials(), err
	}
	return credentials.NewTLS(tlsConfig), nil
}

func serveGRPC(config sockets.Config, handle handlerFunc) (string, error) {
	creds, err := newGRPCCredentials(config)
	if err != nil {
		return "", err
	}
	listener, err := config.ListenPlaintext()
	if err != nil {
		return "", err
	}
	server := grpc.NewServer(grpc.Creds(creds), grpc.MaxRecvMsgSize(maxMessageSize),
		grpc.StaticStreamWindowSize(grpcWindowSize), grpc.StaticConnWindowSize(grpcWindowSize),
		grpc.ReadBufferSize(grpcBufferSize), grpc.WriteBufferSize(grpcBufferSize),
		grpc.NumStreamWorkers(uint32(runtime.GOMAXPROCS(0))))
	pb.RegisterBenchmarkServiceServer(server, grpcService{handle: handle})
	startServing(server.Serve, listener)
	return listener.Addr().String(), nil
}

func dialGRPC(ctx context.Context, config sockets.Config, address string) (client, error) {
	creds, err := newGRPCCredentials(config)
	if err != nil {
		return client{}, err
	}
	scheme := "passthrough:///"
	if config.Transport == sockets.SHM {
		scheme = "unix:"
	}
	conn, err := grpc.NewClient(scheme+address, grpc.WithTransportCredentials(creds), grpc.WithNoProxy(),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(maxMessageSize)),
		grpc.WithStaticStreamWindowSize(grpcWindowSize), grpc.WithStaticConnWindowSize(grpcWindowSize),
		grpc.WithReadBufferSize(grpcBufferSize), grpc.WithWriteBufferSize(grpcBufferSize),
		grpc.WithDisableRetry(), grpc.WithIdleTimeout(0))
	return newStubClient(ctx, conn), err
}

// grpcService implements the service of gRPC's own benchmarks.
type grpcService struct {
	pb.UnimplementedBenchmarkServiceServer
	handle handlerFunc
}

func (s grpcService) UnaryCall(_ context.Context, request *pb.SimpleRequest) (*pb.SimpleResponse, error) {
	return &pb.SimpleResponse{Payload: request.GetPayload()}, s.handle(request.GetPayload().GetBody())
}

func (s grpcService) StreamingCall(call pb.BenchmarkService_StreamingCallServer) error {
	return serveStream(call.Context(), call.Recv, call.Send, s.UnaryCall)
}

// newStubClient returns a client that calls through the generated stubs.
func newStubClient(ctx context.Context, conn grpc.ClientConnInterface) client {
	stub := pb.NewBenchmarkServiceClient(conn)
	newCaller := func() (bench.EchoFunc, error) {
		message := &pb.SimpleRequest{Payload: &pb.Payload{}}
		return func(request []byte) ([]byte, error) {
			message.Payload.Body = request
			return getResponseBody(stub.UnaryCall(ctx, message))
		}, nil
	}
	openStream := func() (stream, error) {
		call, err := stub.StreamingCall(ctx)
		message := &pb.SimpleRequest{Payload: &pb.Payload{}}
		send := func(request []byte) error {
			message.Payload.Body = request
			return call.Send(message)
		}
		return stream{send, func() ([]byte, error) { return getResponseBody(call.Recv()) }}, err
	}
	return client{newCaller, openStream}
}

func getResponseBody(response *pb.SimpleResponse, err error) ([]byte, error) {
	return response.GetPayload().GetBody(), err
}
