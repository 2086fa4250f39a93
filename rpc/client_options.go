package rpc

import (
	"context"
	"slices"

	"github.com/weft/weft"
)

// A ClientOption configures a client.
type ClientOption func(*clientConfig)

type clientConfig struct {
	maxResponseSize int
	interceptors    []ClientInterceptor
}

// WithMaxResponseSize sets the limit on a response, 128 MiB by default. A longer one fails
// its call with ResourceExhausted, and is not transferred if it has over 64 KiB.
func WithMaxResponseSize(bytes int) ClientOption {
	return func(c *clientConfig) { c.maxResponseSize = bytes }
}

// A ClientInterceptor runs around each unary call, and around the opening of each stream. It may change
// call.Options. Each time that it calls next, the call is made, so it can also retry, one attempt at a time.
// A stream ends with the context that next is given, so an interceptor that cancels that on its return cancels the stream.
type ClientInterceptor func(ctx context.Context, call *ClientCall, next func(context.Context) error) error

// A ClientCall describes a call to an interceptor.
type ClientCall struct {
	Method string
	// Request is nil for a streaming method.
	Request any
	// Options has a copy of the caller's Metadata, which is never nil.
	Options CallOptions
}

// WithClientInterceptors adds interceptors. The first is the outermost.
func WithClientInterceptors(interceptors ...ClientInterceptor) ClientOption {
	return func(c *clientConfig) { c.interceptors = append(c.interceptors, interceptors...) }
}

func loadClientConfig(opts []ClientOption) (clientConfig, error) {
	c := clientConfig{maxResponseSize: defaultMessageSize}
	for _, apply := range opts {
		apply(&c)
	}
	if c.maxResponseSize < 0 {
		return c, Errorf(InvalidArgument, "WithMaxResponseSize has the negative size %d", c.maxResponseSize)
	}
	return c, nil
}

// CallOptions is the optional parts of a call.
type CallOptions struct {
	// Metadata is sent to the handler.
	Metadata Metadata
	// Bulk has the buffers that the handler may access until the call ends.
	Bulk []Bulk
	// WaitForReady has a call with no connection wait for one until its context ends, instead of failing with Unavailable.
	WaitForReady bool
	// Header and Trailer, unless nil, receive the handler's metadata when the call ends.
	Header, Trailer *Metadata
	// MaxResponseSize, if positive, replaces the limit of [WithMaxResponseSize].
	MaxResponseSize int
	// Prepare, unless nil, is given the server before the call is sent to it, and again if the call moves to another
	// connection. It returns values that precede those of Metadata, such as credentials, or an error that fails the call.
	Prepare func(server *weft.Peer) (Metadata, error)
}

func newClientCall(method string, request any, options *CallOptions) *ClientCall {
	call := &ClientCall{method, request, *options}
	call.Options.Metadata, call.Options.Bulk = Metadata(nil).merge(options.Metadata), slices.Clone(options.Bulk)
	return call
}

// encode returns the extension of the call's open frame on conn.
func (o *CallOptions) encode(conn *clientConn, bulkKeys string) ([]byte, *Error) {
	x := extension{metadata: o.Metadata, keys: bulkKeys}
	if o.Prepare != nil {
		added, err := o.Prepare(conn.link.peer)
		if err != nil {
			return nil, convertError(err)
		}
		if len(added) > 0 {
			x.metadata = Metadata(nil).merge(added).merge(o.Metadata)
		}
	}
	if err := x.metadata.checkSize("metadata"); err != nil {
		return nil, err
	}
	return x.encode(), nil
}

func (o *CallOptions) getResponseLimit(c *Client) sizeLimit {
	if o.MaxResponseSize > 0 {
		return sizeLimit{o.MaxResponseSize, "response", "the call's options"}
	}
	return newResponseLimit(c.config.maxResponseSize)
}

func (o *CallOptions) setResults(header, trailer Metadata) {
	if o.Header != nil {
		*o.Header = header
	}
	if o.Trailer != nil {
		*o.Trailer = trailer
	}
}
