package weftgrpc

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/weft/weft"
	"github.com/weft/weft/rpc"
)

// closeTimeout is how long Close waits for a server to acknowledge the end of the connection.
const closeTimeout = time.Second

// A ClientConn makes calls to one server. Pass it to the constructor of a generated stub. Any number of goroutines may use it at once.
type ClientConn struct {
	client *rpc.Client
	// front applies the default call options and the interceptors, which need a *grpc.ClientConn as their
	// argument. It never connects: its innermost interceptors make each call on client.
	front       *grpc.ClientConn
	address     string
	codec       codec
	credentials []credentialSource
	methods     methodCache
	closed      context.Context
	markClosed  context.CancelFunc
}

var _ grpc.ClientConnInterface = (*ClientConn)(nil)

// A DialOption configures a [ClientConn].
type DialOption func(*dialConfig)

type dialConfig struct {
	frontOptions []grpc.DialOption
	credentials  []credentialSource
}

func withFrontOption(option grpc.DialOption) DialOption {
	return func(c *dialConfig) { c.frontOptions = append(c.frontOptions, option) }
}

// WithChainUnaryInterceptor adds interceptors for unary calls. The first is the outermost.
// Their argument cc has the address as its Target, and its calls go through the [ClientConn]. Its state is always Idle.
func WithChainUnaryInterceptor(interceptors ...grpc.UnaryClientInterceptor) DialOption {
	return withFrontOption(grpc.WithChainUnaryInterceptor(interceptors...))
}

// WithChainStreamInterceptor is [WithChainUnaryInterceptor] for streaming calls.
func WithChainStreamInterceptor(interceptors ...grpc.StreamClientInterceptor) DialOption {
	return withFrontOption(grpc.WithChainStreamInterceptor(interceptors...))
}

// WithDefaultCallOptions adds options that precede those of every call.
func WithDefaultCallOptions(options ...grpc.CallOption) DialOption {
	return withFrontOption(grpc.WithDefaultCallOptions(options...))
}

// WithPerRPCCredentials adds the metadata of creds to every call. If they require transport security, a call
// fails with Unauthenticated, and sends nothing, unless its connection is in TLS or in shared memory.
func WithPerRPCCredentials(creds credentials.PerRPCCredentials) DialOption {
	return func(c *dialConfig) {
		c.credentials = append(c.credentials, credentialSource{creds, codes.Unauthenticated})
	}
}

// NewClient returns a connection to the server at a TCP address, such as "host:7000". It dials at the first
// call, and again after a failure, as [rpc.NewClient] does. The caller must close it.
func NewClient(e *weft.Endpoint, address string, opts ...DialOption) (*ClientConn, error) {
	// A target of gRPC would otherwise fail only at the first call, as Unavailable.
	if _, _, err := net.SplitHostPort(address); err != nil || strings.Contains(address, "/") {
		return nil, fmt.Errorf("weftgrpc: the address is %q, expected host:port with no scheme", address)
	}
	var config dialConfig
	for _, apply := range opts {
		apply(&config)
	}
	client, err := rpc.NewClient(e, address)
	if err != nil {
		return nil, err
	}
	c := &ClientConn{client: client, address: address, codec: findDefaultCodec(), credentials: config.credentials}
	c.front, err = grpc.NewClient(address, append(config.frontOptions,
		grpc.WithChainUnaryInterceptor(c.invoke), grpc.WithChainStreamInterceptor(c.newStream),
		grpc.WithContextDialer(rejectDial), grpc.WithTransportCredentials(insecure.NewCredentials()))...)
	if err != nil {
		return nil, fmt.Errorf("weftgrpc: %w", err)
	}
	c.closed, c.markClosed = context.WithCancel(context.Background())
	return c, nil
}

// rejectDial keeps an interceptor's call of Connect from opening a connection that weft has not secured.
func rejectDial(context.Context, string) (net.Conn, error) {
	return nil, errors.New("weftgrpc: the grpc.ClientConn of an interceptor has no connection of its own")
}

// Invoke makes a unary call, as [grpc.ClientConn.Invoke] does.
func (c *ClientConn) Invoke(ctx context.Context, method string, request, response any, opts ...grpc.CallOption) error {
	return c.front.Invoke(ctx, method, request, response, opts...)
}

// NewStream begins a streaming call, as [grpc.ClientConn.NewStream] does.
func (c *ClientConn) NewStream(
	ctx context.Context, desc *grpc.StreamDesc, method string, opts ...grpc.CallOption,
) (grpc.ClientStream, error) {
	return c.front.NewStream(ctx, desc, method, opts...)
}

// Close fails the calls in progress and all later ones with Canceled. It does not close the endpoint. A second Close returns an error.
func (c *ClientConn) Close() error {
	c.markClosed()
	ctx, cancel := context.WithTimeout(context.Background(), closeTimeout)
	defer cancel()
	_ = c.client.Close(ctx) // the client is closed even after a timeout
	return c.front.Close()
}
