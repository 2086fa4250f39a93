// Package grpctest runs gRPC over weftnet. It is a module of its own, so that weft does not depend on gRPC.
package grpctest

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	service "google.golang.org/grpc/interop/grpc_testing"

	"github.com/weft/weft"
	"github.com/weft/weft/weftnet"
)

type echo struct {
	service.UnimplementedTestServiceServer
}

func (echo) UnaryCall(_ context.Context, request *service.SimpleRequest) (*service.SimpleResponse, error) {
	return &service.SimpleResponse{Payload: request.GetPayload()}, nil
}

func (echo) FullDuplexCall(stream service.TestService_FullDuplexCallServer) error {
	for {
		request, err := stream.Recv()
		if err == nil {
			err = stream.Send(&service.StreamingOutputCallResponse{Payload: request.GetPayload()})
		}
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
	}
}

func requireNoError(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func connect(t *testing.T, transport string) service.TestServiceClient {
	openEndpoint := func() *weft.Endpoint {
		e, err := weft.Open(weft.WithSecret([]byte("the secret of this test")), weft.WithTransport(transport))
		requireNoError(t, err)
		t.Cleanup(func() { requireNoError(t, e.Close(context.Background())) })
		return e
	}
	listener, err := weftnet.Listen(openEndpoint(), "127.0.0.1:0")
	requireNoError(t, err)
	server, served := grpc.NewServer(), make(chan error, 1)
	service.RegisterTestServiceServer(server, echo{})
	go func() { served <- server.Serve(listener) }()

	e := openEndpoint()
	client, err := grpc.NewClient("passthrough:///"+listener.Addr().String(),
		// weft has authenticated the connection, and encrypts it.
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(ctx context.Context, addr string) (net.Conn, error) { return weftnet.Dial(ctx, e, addr) }))
	requireNoError(t, err)
	t.Cleanup(func() {
		requireNoError(t, client.Close())
		server.GracefulStop()
		requireNoError(t, <-served)
	})
	return service.NewTestServiceClient(client)
}

func TestCallsAndStreams(t *testing.T) {
	for _, transport := range []string{"auto", "tls"} {
		t.Run(transport, func(t *testing.T) {
			client := connect(t, transport)
			stream, err := client.FullDuplexCall(t.Context())
			requireNoError(t, err)
			for shift := range 20 {
				payload := &service.Payload{Body: bytes.Repeat([]byte{byte(shift), 1, 2}, 1<<shift)}
				requireNoError(t, stream.Send(&service.StreamingOutputCallRequest{Payload: payload}))
				called, err := client.UnaryCall(t.Context(), &service.SimpleRequest{Payload: payload})
				requireNoError(t, err)
				streamed, err := stream.Recv()
				requireNoError(t, err)
				if !bytes.Equal(called.GetPayload().GetBody(), payload.Body) || !bytes.Equal(streamed.GetPayload().GetBody(), payload.Body) {
					t.Fatalf("an echo of %d bytes differs", len(payload.Body))
				}
			}
			requireNoError(t, stream.CloseSend())
			if _, err := stream.Recv(); !errors.Is(err, io.EOF) {
				t.Errorf("the stream ended with %v", err)
			}
		})
	}
}
