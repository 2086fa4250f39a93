package weftgrpc_test

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/reflection"
	reflectionpb "google.golang.org/grpc/reflection/grpc_reflection_v1"
	"google.golang.org/protobuf/proto"

	"github.com/weft/weft/rpc"
	"github.com/weft/weft/weftgrpc"
)

func TestHealthAndReflection(t *testing.T) {
	compareWithGRPC(t, func(r *trial) {
		healthServer := health.NewServer()
		r.start(setup{service: &testService{}, register: func(s reflection.GRPCServer) {
			healthpb.RegisterHealthServer(s, healthServer)
			reflection.Register(s)
		}})
		services := r.server.GetServiceInfo()
		for _, service := range services {
			slices.SortFunc(service.Methods, func(a, b grpc.MethodInfo) int { return cmp.Compare(a.Name, b.Name) })
		}
		r.atServer.record(services)

		watch, err := healthpb.NewHealthClient(r.conn).Watch(r.ctx, &healthpb.HealthCheckRequest{})
		requireNoError(r, err)
		r.atClient.record(watch.Recv())
		healthServer.Shutdown()
		r.atClient.record(watch.Recv())

		queries, err := reflectionpb.NewServerReflectionClient(r.conn).ServerReflectionInfo(r.ctx)
		requireNoError(r, err)
		query := &reflectionpb.ServerReflectionRequest{MessageRequest: &reflectionpb.ServerReflectionRequest_ListServices{}}
		requireNoError(r, queries.Send(query))
		r.atClient.record(queries.Recv())
	})
}

func TestGracefulStop(t *testing.T) {
	compareWithGRPC(t, func(r *trial) {
		r.start(setup{service: newEchoService()})
		stream, stopped := openDuplex(r.ctx, r, r.conn), make(chan struct{})
		go func() {
			r.server.GracefulStop()
			close(stopped)
		}()
		var err error
		for err == nil {
			_, err = r.client.UnaryCall(r.ctx, nil)
		}
		r.atClient.record(err, stream.Send(&streamRequest{Payload: newPayload(1 << 20)}))
		select {
		case <-stopped:
			r.Error("GracefulStop has returned with a stream in progress")
		default:
		}
		requireNoError(r, stream.CloseSend())
		recordResponses(r, stream)
		<-stopped
	})
}

func TestStopAndClose(t *testing.T) {
	for name, end := range map[string]func(*trial){
		"Stop":  func(r *trial) { r.server.Stop() },
		"Close": func(r *trial) { r.atClient.record(r.conn.Close(), r.conn.Close()) },
	} {
		t.Run(name, func(t *testing.T) {
			compareWithGRPC(t, func(r *trial) {
				started, unaryErr := make(chan struct{}), make(chan error)
				handle := func(ctx context.Context, _ *unaryRequest) (*unaryResponse, error) {
					close(started)
					<-ctx.Done()
					r.atServer.record(ctx.Err())
					return nil, ctx.Err()
				}
				r.start(setup{service: &testService{unary: handle, duplex: echoDuplex}})
				stream := openDuplex(r.ctx, r, r.conn)
				go func() { unaryErr <- r.conn.Invoke(r.ctx, pb.TestService_UnaryCall_FullMethodName, nil, &pb.Empty{}) }()
				<-started
				end(r)
				r.atClient.record(<-unaryErr)
				recordResponses(r, stream)
				r.atClient.record(r.client.UnaryCall(r.ctx, nil))
			})
		})
	}
}

func TestCloseFinishesIdleStream(t *testing.T) {
	conn, finished := connect(t, newEchoService(), selectTransport("shm")), make(chan error, 1)
	stream := openDuplex(newContext(t), t, conn, grpc.OnFinish(func(err error) { finished <- err }))
	requireNoError(t, conn.Close())
	<-stream.Context().Done()
	requireCode(t, <-finished, codes.Canceled)
}

func TestWaitForReadyAfterRestart(t *testing.T) {
	ctx, options := newContext(t), selectTransport("tcp")
	first, second := weftgrpc.NewServer(), weftgrpc.NewServer()
	pb.RegisterTestServiceServer(first, newEchoService())
	pb.RegisterTestServiceServer(second, newEchoService())
	address := serveAt(t, first, "127.0.0.1:0", options)
	client := pb.NewTestServiceClient(dial(t, address, options))
	_, err := client.UnaryCall(ctx, nil)
	requireNoError(t, err)
	first.GracefulStop()

	waited := make(chan error)
	go func() {
		_, err := client.UnaryCall(ctx, nil, grpc.WaitForReady(true))
		waited <- err
	}()
	_, err = client.UnaryCall(ctx, nil)
	requireCode(t, err, codes.Unavailable)
	serveAt(t, second, address, options)
	requireNoError(t, <-waited)

	listener, err := openEndpoint(t, options).Listen("127.0.0.1:0")
	requireNoError(t, err)
	if err := first.Serve(listener); !errors.Is(err, grpc.ErrServerStopped) {
		t.Errorf("Serve on a stopped server returned %v", err)
	}
}

func TestPanicFailsOnlyItsCall(t *testing.T) {
	server := weftgrpc.NewServer(weftgrpc.WithRPCOptions(rpc.WithLogger(slog.New(slog.DiscardHandler))))
	pb.RegisterTestServiceServer(server, &testService{duplex: echoDuplex}) // unary is nil
	conn := dial(t, serveAt(t, server, "127.0.0.1:0", selectTransport("shm")), selectTransport("shm"))
	_, err := pb.NewTestServiceClient(conn).UnaryCall(newContext(t), nil)
	requireCode(t, err, codes.Internal)
	openDuplex(newContext(t), t, conn)
}

func TestRegisterServicePanics(t *testing.T) {
	server := weftgrpc.NewServer()
	pb.RegisterTestServiceServer(server, &testService{})
	for expected, desc := range map[string]*grpc.ServiceDesc{
		"already registered": &pb.TestService_ServiceDesc, "does not implement": &healthpb.Health_ServiceDesc,
	} {
		func() {
			defer func() {
				if message, _ := recover().(string); !strings.Contains(message, expected) {
					t.Errorf("the panic is %q, expected %q in it", message, expected)
				}
			}()
			server.RegisterService(desc, &testService{})
		}()
	}
}

// Each message differs from those of the other callers, so a buffer that is reused too early shows.
func TestConcurrentCallers(t *testing.T) {
	for _, transport := range []string{"shm", "tcp"} {
		ctx, conn := newContext(t), connect(t, newEchoService(), selectTransport(transport))
		var callers sync.WaitGroup
		for caller := range 16 {
			stream := openDuplex(ctx, t, conn)
			callers.Go(func() {
				for _, size := range []int{10, 3000, 70000, 10, 3000, 70000} {
					payload := newPayload(size + caller)
					sendErr := stream.Send(&streamRequest{Payload: payload})
					called, callErr := pb.NewTestServiceClient(conn).UnaryCall(ctx, &unaryRequest{Payload: payload})
					streamed, recvErr := stream.Recv()
					if !proto.Equal(called.GetPayload(), payload) || !proto.Equal(streamed.GetPayload(), payload) {
						t.Errorf("an echo of %d bytes differs: %v", size+caller, errors.Join(sendErr, callErr, recvErr))
					}
				}
			})
		}
		callers.Wait()
	}
}
