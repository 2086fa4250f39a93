package rpc

import (
	"context"
	"log/slog"
)

// The defaults of the options.
const (
	defaultMessageSize    = 128 << 20
	defaultCallCount      = 16384
	defaultCallsPerClient = 1024
	defaultRequestMemory  = 1 << 30
)

const maxCallsPerClient = 1 << 20

// A ServerOption configures a server. If its argument is invalid, [Server.Serve] and [Join] fail.
type ServerOption func(*serverConfig)

type serverConfig struct {
	limits
	maxRunningCount, requestMemory int
	interceptors                   []ServerInterceptor
	logger                         *slog.Logger
}

// WithMaxCalls limits the handlers that run at once to total, 16,384 by default. Further calls wait, and clients take turns.
// Each client can have perClient calls running or waiting, 1,024 by default; its further calls wait at the client.
// A stream counts as a call until it ends, so keep perClient well below total if handlers can wait for their clients.
func WithMaxCalls(total, perClient int) ServerOption {
	return func(c *serverConfig) { c.maxRunningCount, c.CallCount = total, perClient }
}

// WithMaxRequestSize sets the limit on a request, 128 MiB by default. A longer one fails with ResourceExhausted before it is sent.
func WithMaxRequestSize(bytes int) ServerOption {
	return func(c *serverConfig) { c.RequestSize = bytes }
}

// WithRequestMemory limits the total size of the unary requests of over 64 KiB whose handlers are running, to 1 GiB by default.
// Further ones wait in their callers' memory. One client can use a quarter of it, or more for a single request.
func WithRequestMemory(bytes int) ServerOption {
	return func(c *serverConfig) { c.requestMemory = bytes }
}

// WithLogger sets the logger for the panics of handlers and for protocol violations. The default is [slog.Default].
func WithLogger(logger *slog.Logger) ServerOption {
	return func(c *serverConfig) { c.logger = logger }
}

// A ServerInterceptor runs around each handler. It calls next, or returns an error to reject
// the call. [GetCall] describes the call. request is nil for a streaming method.
type ServerInterceptor func(ctx context.Context, request any, next func(context.Context) error) error

// WithServerInterceptors adds interceptors. The first is the outermost.
func WithServerInterceptors(interceptors ...ServerInterceptor) ServerOption {
	return func(c *serverConfig) { c.interceptors = append(c.interceptors, interceptors...) }
}

func loadServerConfig(opts []ServerOption) (serverConfig, error) {
	c := serverConfig{
		limits:          limits{defaultCallsPerClient, defaultMessageSize},
		maxRunningCount: defaultCallCount, requestMemory: defaultRequestMemory,
	}
	for _, apply := range opts {
		apply(&c)
	}
	if c.logger == nil {
		c.logger = slog.Default()
	}
	switch {
	case c.maxRunningCount < 1 || c.CallCount < 1 || c.CallCount > maxCallsPerClient:
		return c, Errorf(InvalidArgument, "WithMaxCalls has total %d and perClient %d; both must be positive, and perClient at most %d",
			c.maxRunningCount, c.CallCount, maxCallsPerClient)
	case c.RequestSize < 0:
		return c, Errorf(InvalidArgument, "WithMaxRequestSize has the negative size %d", c.RequestSize)
	case c.requestMemory < 1:
		return c, Errorf(InvalidArgument, "WithRequestMemory has the size %d, which is not positive", c.requestMemory)
	}
	return c, nil
}

// intercept runs handle inside interceptors, each of which is given argument.
func intercept[A any, I ~func(context.Context, A, func(context.Context) error) error](
	ctx context.Context, interceptors []I, argument A, handle func(context.Context) error,
) error {
	wasHandled := false
	var run func(ctx context.Context, remaining []I) error
	run = func(ctx context.Context, remaining []I) error {
		if len(remaining) > 0 {
			return remaining[0](ctx, argument, func(ctx context.Context) error { return run(ctx, remaining[1:]) })
		}
		err := handle(ctx)
		wasHandled = err == nil
		return err
	}
	err := run(ctx, interceptors)
	if err == nil && !wasHandled {
		return newError(Internal, "an interceptor returned nil, but next had not succeeded, so there is no response")
	}
	return err
}
