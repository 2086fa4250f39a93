package weftgrpc_test

import (
	"cmp"
	"context"
	"fmt"
	"hash/crc32"
	"io"
	"maps"
	"net"
	"slices"
	"strings"
	"sync"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/encoding"
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/reflection"
	"google.golang.org/grpc/status"

	"github.com/weft/weft/weftgrpc"
)

// A trial is one run of a scenario, on gRPC or on weftgrpc.
type trial struct {
	*testing.T
	ctx context.Context
	// transport is empty for gRPC.
	transport string
	// These are set by start.
	server interface {
		reflection.GRPCServer
		GracefulStop()
		Stop()
	}
	conn interface {
		grpc.ClientConnInterface
		io.Closer
	}
	client pb.TestServiceClient

	// The order of the two ends' observations is not deterministic, so each has its own.
	atClient, atServer transcript
}

// setup is the options that both libraries have.
type setup struct {
	service                  *testService
	register                 func(reflection.GRPCServer)
	maxRecvSize, maxSendSize int
	serverCodec              encoding.CodecV2
	serverUnary              []grpc.UnaryServerInterceptor
	serverStream             []grpc.StreamServerInterceptor
	clientUnary              []grpc.UnaryClientInterceptor
	clientStream             []grpc.StreamClientInterceptor
	callOptions              []grpc.CallOption
	credentials              credentials.PerRPCCredentials
}

// compareWithGRPC runs scenario on gRPC and on weftgrpc, and expects the same observations.
func compareWithGRPC(t *testing.T, scenario func(*trial)) {
	run := func(transport string) (observed string) {
		t.Run(cmp.Or(transport, "gRPC"), func(t *testing.T) {
			r := &trial{T: t, ctx: newContext(t), transport: transport}
			scenario(r)
			requireNoError(t, r.ctx.Err())
			_ = r.conn.Close() // the scenario may have closed it
			r.server.GracefulStop()
			observed = "client:\n" + r.atClient.String() + "server:\n" + r.atServer.String()
		})
		return observed
	}
	expected := run("")
	t.Logf("gRPC's observations are:\n%s", expected)
	for _, transport := range []string{"shm", "tcp"} {
		if observed := run(transport); observed != expected {
			t.Errorf("the observations on %s are:\n%s", transport, observed)
		}
	}
}

func (r *trial) start(s setup) {
	if r.transport == "" {
		r.startGRPC(s)
	} else {
		r.startWeft(s)
	}
	r.client = pb.NewTestServiceClient(r.conn)
}

func (r *trial) registerServices(s setup) {
	if s.service != nil {
		pb.RegisterTestServiceServer(r.server, s.service)
	}
	if s.register != nil {
		s.register(r.server)
	}
}

func (r *trial) startGRPC(s setup) {
	serverOptions := []grpc.ServerOption{grpc.ChainUnaryInterceptor(s.serverUnary...), grpc.ChainStreamInterceptor(s.serverStream...)}
	if s.maxRecvSize != 0 {
		serverOptions = append(serverOptions, grpc.MaxRecvMsgSize(s.maxRecvSize), grpc.MaxSendMsgSize(s.maxSendSize))
	}
	if s.serverCodec != nil {
		serverOptions = append(serverOptions, grpc.ForceServerCodecV2(s.serverCodec))
	}
	server := grpc.NewServer(serverOptions...)
	r.server = server
	r.registerServices(s)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	requireNoError(r, err)
	go func() { _ = server.Serve(listener) }() // after an error, the calls fail
	r.Cleanup(server.Stop)

	dialOptions := []grpc.DialOption{
		grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithNoProxy(), grpc.WithDefaultCallOptions(s.callOptions...),
		grpc.WithChainUnaryInterceptor(s.clientUnary...), grpc.WithChainStreamInterceptor(s.clientStream...),
	}
	if s.credentials != nil {
		dialOptions = append(dialOptions, grpc.WithPerRPCCredentials(s.credentials))
	}
	r.conn, err = grpc.NewClient(listener.Addr().String(), dialOptions...)
	requireNoError(r, err)
}

func (r *trial) startWeft(s setup) {
	serverOptions := []weftgrpc.ServerOption{
		weftgrpc.ChainUnaryInterceptor(s.serverUnary...), weftgrpc.ChainStreamInterceptor(s.serverStream...),
	}
	if s.maxRecvSize != 0 {
		serverOptions = append(serverOptions, weftgrpc.MaxRecvMsgSize(s.maxRecvSize), weftgrpc.MaxSendMsgSize(s.maxSendSize))
	}
	if s.serverCodec != nil {
		serverOptions = append(serverOptions, weftgrpc.ForceServerCodecV2(s.serverCodec))
	}
	server := weftgrpc.NewServer(serverOptions...)
	r.server = server
	r.registerServices(s)
	address := serveAt(r, server, "127.0.0.1:0", selectTransport(r.transport))

	dialOptions := []weftgrpc.DialOption{
		weftgrpc.WithDefaultCallOptions(s.callOptions...),
		weftgrpc.WithChainUnaryInterceptor(s.clientUnary...), weftgrpc.WithChainStreamInterceptor(s.clientStream...),
	}
	if s.credentials != nil {
		dialOptions = append(dialOptions, weftgrpc.WithPerRPCCredentials(s.credentials))
	}
	r.conn = dial(r, address, selectTransport(r.transport), dialOptions...)
}

// A transcript has a line for each observation.
type transcript struct {
	mu    sync.Mutex
	lines strings.Builder
}

func (t *transcript) String() string {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.lines.String()
}

// record adds a line. Of a status error it has only the code, since each library has its own messages.
func (t *transcript) record(values ...any) {
	for i, value := range values {
		values[i] = describeValue(value)
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	fmt.Fprintln(&t.lines, values...)
}

// recordStatus records the message and the details of err too.
func (t *transcript) recordStatus(err error) {
	s := status.Convert(err)
	t.record(err, fmt.Sprintf("%q", s.Message()), s.Details())
}

func describeValue(value any) any {
	switch v := value.(type) {
	case interface{ GRPCStatus() *status.Status }:
		return v.GRPCStatus().Code()
	case interface{ GetPayload() *pb.Payload }:
		body := v.GetPayload().GetBody()
		return fmt.Sprintf("%T(%d bytes, CRC %x)", v, len(body), crc32.ChecksumIEEE(body))
	case metadata.MD:
		// HTTP/2 and gRPC's protocol add these.
		protocolKeys := []string{":authority", "user-agent", "content-type", "grpc-accept-encoding", "grpc-status-details-bin"}
		v = v.Copy()
		maps.DeleteFunc(v, func(key string, _ []string) bool { return slices.Contains(protocolKeys, key) })
		return fmt.Sprintf("%q", map[string][]string(v))
	}
	return value
}

// recordResponses records what Recv returns, up to its first error and once more.
func recordResponses[T any](r *trial, stream interface{ Recv() (T, error) }) {
	for {
		response, err := stream.Recv()
		r.atClient.record(response, err)
		if err != nil {
			r.atClient.record(stream.Recv())
			return
		}
	}
}
