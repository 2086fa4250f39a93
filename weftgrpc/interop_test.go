package weftgrpc_test

import (
	"context"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/interop"
	pb "google.golang.org/grpc/interop/grpc_testing"

	"github.com/weft/weft/weftgrpc"
)

// interopService adds the server id, which pick_first_unary needs and gRPC's interop server does not set.
type interopService struct{ pb.TestServiceServer }

func (s interopService) UnaryCall(ctx context.Context, request *unaryRequest) (*unaryResponse, error) {
	response, err := s.TestServiceServer.UnaryCall(ctx, request)
	if err == nil && request.GetFillServerId() {
		response.ServerId = "the only server"
	}
	return response, err
}

// dialInterceptorConn returns the *grpc.ClientConn that interceptors get, for the cases that accept no other type.
func dialInterceptorConn(t *testing.T, address, transport string) (cc *grpc.ClientConn, closeConn func()) {
	capture := func(
		ctx context.Context, method string, request, response any, given *grpc.ClientConn,
		invoke grpc.UnaryInvoker, opts ...grpc.CallOption,
	) error {
		if method == "/capture" {
			cc = given
			return nil
		}
		return invoke(ctx, method, request, response, given, opts...)
	}
	conn := dial(t, address, selectTransport(transport), weftgrpc.WithChainUnaryInterceptor(capture))
	requireNoError(t, conn.Invoke(t.Context(), "/capture", nil, nil))
	return cc, func() { _ = conn.Close() } // only a second Close fails
}

// A case that fails ends the process, with its message.
func TestInterop(t *testing.T) {
	cases := map[string]func(context.Context, pb.TestServiceClient, ...grpc.CallOption){
		"empty_unary":                 interop.DoEmptyUnaryCall,
		"large_unary":                 interop.DoLargeUnaryCall,
		"client_streaming":            interop.DoClientStreaming,
		"server_streaming":            interop.DoServerStreaming,
		"ping_pong":                   interop.DoPingPong,
		"empty_stream":                interop.DoEmptyStream,
		"timeout_on_sleeping_server":  interop.DoTimeoutOnSleepingServer,
		"cancel_after_begin":          interop.DoCancelAfterBegin,
		"cancel_after_first_response": interop.DoCancelAfterFirstResponse,
		"status_code_and_message":     interop.DoStatusCodeAndMessage,
		"special_status_message":      interop.DoSpecialStatusMessage,
		"custom_metadata":             interop.DoCustomMetadata,
	}
	for _, transport := range []string{"shm", "tcp", "tls"} {
		t.Run(transport, func(t *testing.T) {
			ctx, server := newContext(t), weftgrpc.NewServer()
			pb.RegisterTestServiceServer(server, interopService{interop.NewTestServer()})
			address := serveAt(t, server, "127.0.0.1:0", selectTransport(transport))
			conn := dial(t, address, selectTransport(transport))
			client := pb.NewTestServiceClient(conn)
			for name, runCase := range cases {
				t.Run(name, func(*testing.T) { runCase(ctx, client) })
			}
			t.Run("pick_first_unary", func(*testing.T) { interop.DoPickFirstUnary(ctx, client) })
			t.Run("unimplemented_service", func(*testing.T) {
				interop.DoUnimplementedService(ctx, pb.NewUnimplementedServiceClient(conn))
			})

			cc, _ := dialInterceptorConn(t, address, transport)
			t.Run("unimplemented_method", func(*testing.T) { interop.DoUnimplementedMethod(ctx, cc) })
			soak := interop.SoakTestConfig{
				RequestSize: 271828, ResponseSize: 314159, NumWorkers: 2, Iterations: 10, ServerAddr: address,
				PerIterationMaxAcceptableLatency: time.Minute, OverallTimeout: time.Minute,
			}
			t.Run("rpc_soak", func(*testing.T) {
				soak.ChannelForTest = func() (*grpc.ClientConn, func()) { return cc, func() {} }
				interop.DoSoakTest(ctx, soak)
			})
			t.Run("channel_soak", func(t *testing.T) {
				soak.ChannelForTest = func() (*grpc.ClientConn, func()) { return dialInterceptorConn(t, address, transport) }
				interop.DoSoakTest(ctx, soak)
			})
		})
	}
}
