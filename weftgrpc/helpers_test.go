package weftgrpc_test

import (
	"context"
	"errors"
	"io"
	"testing"
	"time"

	"go.uber.org/goleak"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/status"

	"github.com/weft/weft"
	"github.com/weft/weft/weftgrpc"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// newContext returns a context whose timeout turns a hang into a failure.
func newContext(tb testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(tb.Context(), 20*time.Second)
	tb.Cleanup(cancel)
	return ctx
}

func requireNoError(tb testing.TB, err error) {
	tb.Helper()
	if err != nil {
		tb.Fatal(err)
	}
}

func requireCode(tb testing.TB, err error, expected codes.Code) {
	tb.Helper()
	if s, isStatus := status.FromError(err); !isStatus || s.Code() != expected {
		tb.Fatalf("got the error %v, expected a status with the code %v", err, expected)
	}
}

var withSecret = weft.WithSecret([]byte("the secret of this test"))

// selectTransport returns the options of both ends for "shm", "tcp" or "tls".
func selectTransport(name string) []weft.Option {
	return []weft.Option{withSecret, weft.WithTransport(name), weft.WithPlaintext()}
}

func openEndpoint(tb testing.TB, opts []weft.Option) *weft.Endpoint {
	e, err := weft.Open(opts...)
	requireNoError(tb, err)
	tb.Cleanup(func() { requireNoError(tb, e.Close(context.Background())) })
	return e
}

// serveAt serves until the test ends, and returns the address with its port.
func serveAt(tb testing.TB, server *weftgrpc.Server, address string, endpointOptions []weft.Option) string {
	listener, err := openEndpoint(tb, endpointOptions).Listen(address)
	requireNoError(tb, err)
	served := make(chan error, 1)
	go func() { served <- server.Serve(listener) }()
	tb.Cleanup(func() {
		server.GracefulStop()
		requireNoError(tb, <-served)
	})
	return listener.Addr().String()
}

func dial(tb testing.TB, address string, endpointOptions []weft.Option, opts ...weftgrpc.DialOption) *weftgrpc.ClientConn {
	conn, err := weftgrpc.NewClient(openEndpoint(tb, endpointOptions), address, opts...)
	requireNoError(tb, err)
	tb.Cleanup(func() { _ = conn.Close() }) // the test may have closed it
	return conn
}

// connect returns a connection to a new server of service.
func connect(tb testing.TB, service pb.TestServiceServer, endpointOptions []weft.Option) *weftgrpc.ClientConn {
	server := weftgrpc.NewServer()
	pb.RegisterTestServiceServer(server, service)
	return dial(tb, serveAt(tb, server, "127.0.0.1:0", endpointOptions), endpointOptions)
}

type (
	unaryRequest   = pb.SimpleRequest
	unaryResponse  = pb.SimpleResponse
	streamRequest  = pb.StreamingOutputCallRequest
	streamResponse = pb.StreamingOutputCallResponse
	inputStream    = pb.TestService_StreamingInputCallServer
	outputStream   = pb.TestService_StreamingOutputCallServer
	duplexClient   = pb.TestService_FullDuplexCallClient
	duplexStream   = pb.TestService_FullDuplexCallServer
)

// testService has a function for each kind of call.
type testService struct {
	pb.UnimplementedTestServiceServer
	unary           func(context.Context, *unaryRequest) (*unaryResponse, error)
	clientStreaming func(inputStream) error
	serverStreaming func(*streamRequest, outputStream) error
	duplex          func(duplexStream) error
}

func (s *testService) UnaryCall(ctx context.Context, request *unaryRequest) (*unaryResponse, error) {
	return s.unary(ctx, request)
}

func (s *testService) StreamingInputCall(stream inputStream) error {
	return s.clientStreaming(stream)
}

func (s *testService) StreamingOutputCall(request *streamRequest, stream outputStream) error {
	return s.serverStreaming(request, stream)
}

func (s *testService) FullDuplexCall(stream duplexStream) error { return s.duplex(stream) }

func echoUnary(_ context.Context, request *unaryRequest) (*unaryResponse, error) {
	return &unaryResponse{Payload: request.GetPayload()}, nil
}

// echoDuplex returns nil at the end of the requests.
func echoDuplex(stream duplexStream) error {
	for {
		request, err := stream.Recv()
		if err == nil {
			err = stream.Send(&streamResponse{Payload: request.GetPayload()})
		}
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return err
		}
	}
}

func newEchoService() *testService { return &testService{unary: echoUnary, duplex: echoDuplex} }

// newPayload returns size bytes that depend on their index and on size.
func newPayload(size int) *pb.Payload {
	body := make([]byte, size)
	for i := range body {
		body[i] = byte(i%251 + size)
	}
	return &pb.Payload{Body: body}
}

// openDuplex returns a stream whose echo handler is running.
func openDuplex(ctx context.Context, tb testing.TB, conn grpc.ClientConnInterface, opts ...grpc.CallOption) duplexClient {
	stream, err := pb.NewTestServiceClient(conn).FullDuplexCall(ctx, opts...)
	requireNoError(tb, err)
	requireNoError(tb, stream.Send(&streamRequest{}))
	_, err = stream.Recv()
	requireNoError(tb, err)
	return stream
}
