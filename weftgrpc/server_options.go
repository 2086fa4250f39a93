package weftgrpc

import (
	"context"
	"math"
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/grpc/encoding"

	"github.com/weft/weft/rpc"
)

// A ServerOption configures a [Server].
type ServerOption func(*serverConfig)

type serverConfig struct {
	unaryInterceptor         grpc.UnaryServerInterceptor
	streamInterceptor        grpc.StreamServerInterceptor
	maxRecvSize, maxSendSize int
	// codec is for the calls that name none, or for all if isCodecForced is set.
	codec         codec
	isCodecForced bool
	rpcOptions    []rpc.ServerOption
}

func loadServerConfig(opts []ServerOption) serverConfig {
	c := serverConfig{maxRecvSize: defaultMaxRecvSize, maxSendSize: math.MaxInt32, codec: findDefaultCodec()}
	for _, apply := range opts {
		apply(&c)
	}
	c.rpcOptions = append([]rpc.ServerOption{rpc.WithMaxRequestSize(c.maxRecvSize)}, c.rpcOptions...)
	return c
}

// ChainUnaryInterceptor adds interceptors for unary methods. The first is the outermost.
func ChainUnaryInterceptor(interceptors ...grpc.UnaryServerInterceptor) ServerOption {
	return func(c *serverConfig) {
		for _, inner := range interceptors {
			c.unaryInterceptor = chainUnary(c.unaryInterceptor, inner)
		}
	}
}

func chainUnary(outer, inner grpc.UnaryServerInterceptor) grpc.UnaryServerInterceptor {
	if outer == nil {
		return inner
	}
	return func(ctx context.Context, request any, info *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (any, error) {
		return outer(ctx, request, info, func(ctx context.Context, request any) (any, error) {
			return inner(ctx, request, info, handle)
		})
	}
}

// ChainStreamInterceptor adds interceptors for streaming methods. The first is the outermost.
func ChainStreamInterceptor(interceptors ...grpc.StreamServerInterceptor) ServerOption {
	return func(c *serverConfig) {
		for _, inner := range interceptors {
			c.streamInterceptor = chainStream(c.streamInterceptor, inner)
		}
	}
}

func chainStream(outer, inner grpc.StreamServerInterceptor) grpc.StreamServerInterceptor {
	if outer == nil {
		return inner
	}
	return func(service any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handle grpc.StreamHandler) error {
		return outer(service, stream, info, func(service any, stream grpc.ServerStream) error {
			return inner(service, stream, info, handle)
		})
	}
}

// MaxRecvMsgSize sets the limit on a request, 4 MiB by default. A longer one fails its call with ResourceExhausted.
func MaxRecvMsgSize(bytes int) ServerOption { return func(c *serverConfig) { c.maxRecvSize = bytes } }

// MaxSendMsgSize sets the limit on a response, [math.MaxInt32] by default. A longer one fails its call with ResourceExhausted.
func MaxSendMsgSize(bytes int) ServerOption { return func(c *serverConfig) { c.maxSendSize = bytes } }

// ForceServerCodecV2 sets the codec of every call. Without it, the server uses the registered codec that the call names.
func ForceServerCodecV2(codec encoding.CodecV2) ServerOption {
	return func(c *serverConfig) { c.codec, c.isCodecForced = codecV2{codec}, true }
}

// WithRPCOptions configures the underlying [rpc.Server]: for example, its limits on concurrent calls, and its logger.
func WithRPCOptions(opts ...rpc.ServerOption) ServerOption {
	return func(c *serverConfig) { c.rpcOptions = append(c.rpcOptions, opts...) }
}

// selectCodec returns the codec for a call with the given metadata. As in gRPC, an unknown name selects the default.
func (c *serverConfig) selectCodec(md rpc.Metadata) codec {
	subtype, hasSubtype := strings.CutPrefix(md.Get(contentTypeKey), baseContentType+"+")
	if c.isCodecForced || !hasSubtype {
		return c.codec
	}
	if named := findCodec(subtype); named != nil {
		return named
	}
	return c.codec
}
