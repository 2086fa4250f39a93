package weftgrpc

import (
	"cmp"
	"context"
	"math"
	"reflect"
	"slices"
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/experimental"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/weft/weft"
	"github.com/weft/weft/rpc"
)

// A clientCall is the settings of a unary or streaming call.
type clientCall struct {
	options                   rpc.CallOptions
	codec                     codec
	codecName, contentSubtype string
	maxSendSize, maxRecvSize  int
	credentials               credentials.PerRPCCredentials
	// results is nil if nothing reads them.
	results *callResults
}

// callResults is what a call reports besides its messages and its error.
type callResults struct {
	header, trailer rpc.Metadata
	// server is nil until the call has a connection.
	server *weft.Peer
}

// invoke is the innermost unary interceptor.
func (c *ClientConn) invoke(
	ctx context.Context, name string, request, response any, _ *grpc.ClientConn, _ grpc.UnaryInvoker, opts ...grpc.CallOption,
) error {
	var call clientCall
	err := call.configure(ctx, c, name, opts)
	if err == nil {
		err = call.runUnary(ctx, c, name, request, response)
	}
	call.results.report(opts)
	callOnFinish(opts, err)
	return err
}

func (call *clientCall) runUnary(ctx context.Context, c *ClientConn, name string, request, response any) error {
	sent, err := encodeMessage(call.codec, request, call.maxSendSize)
	if err != nil {
		return err
	}
	results := call.results
	if results != nil {
		call.options.Header, call.options.Trailer = &results.header, &results.trailer
	}
	received, err := c.client.CallWith(ctx, c.methods.getMethod(name).unary, sent, call.options)
	if err != nil {
		return convertToStatus(err)
	}
	if results != nil && results.header == nil {
		// The server saves the cost of sending a header with nothing else.
		results.header = rpc.Metadata{contentTypeKey: {baseContentType}}
	}
	return decodeMessage(call.codec, received, response, call.maxRecvSize)
}

func (call *clientCall) configure(ctx context.Context, c *ClientConn, name string, opts []grpc.CallOption) error {
	call.maxSendSize, call.maxRecvSize = math.MaxInt32, defaultMaxRecvSize
	for _, option := range opts {
		if err := call.applyOption(option); err != nil {
			return err
		}
	}
	call.options.MaxResponseSize = max(call.maxRecvSize, 1) // 0 would select the default of package rpc
	if err := call.selectCodec(c); err != nil {
		return err
	}
	if call.results != nil || call.credentials != nil || len(c.credentials) > 0 {
		call.setPrepare(ctx, c, name)
	}
	return call.setMetadata(ctx)
}

func (call *clientCall) applyOption(option grpc.CallOption) error {
	switch o := option.(type) {
	case grpc.StaticMethodCallOption, grpc.OnFinishCallOption, grpc.MaxRetryRPCBufferSizeCallOption:
	case grpc.HeaderCallOption, grpc.TrailerCallOption, grpc.PeerCallOption:
		if call.results == nil {
			call.results = &callResults{}
		}
	case grpc.FailFastCallOption:
		call.options.WaitForReady = !o.FailFast
	case grpc.MaxRecvMsgSizeCallOption:
		call.maxRecvSize = o.MaxRecvMsgSize
	case grpc.MaxSendMsgSizeCallOption:
		call.maxSendSize = o.MaxSendMsgSize
	case grpc.PerRPCCredsCallOption:
		call.credentials = o.Creds
	case grpc.ContentSubtypeCallOption:
		call.contentSubtype = o.ContentSubtype
	case grpc.ForceCodecCallOption:
		call.codec, call.codecName = codecV1{o.Codec}, o.Codec.Name()
	case grpc.ForceCodecV2CallOption:
		call.codec, call.codecName = codecV2{o.CodecV2}, o.CodecV2.Name()
	case grpc.CustomCodecCallOption:
		call.codec, call.codecName = codecV1{o.Codec}, ""
	case grpc.CompressorCallOption:
		// Messages are never compressed, which changes no result.
		if name := o.CompressorType; name != "" && name != encoding.Identity && encoding.GetCompressor(name) == nil {
			return status.Errorf(codes.Internal, "weftgrpc: no compressor is registered under the name %q", name)
		}
	default:
		if !isIgnorable(reflect.TypeOf(option)) {
			return status.Errorf(codes.Internal, "weftgrpc: the call option %T is not supported", option)
		}
	}
	return nil
}

// isIgnorable reports whether the call options of type t are meant only for an interceptor, or only restrict compression.
func isIgnorable(t reflect.Type) bool {
	if t == nil {
		return false
	}
	if t.Kind() == reflect.Pointer {
		t = t.Elem()
	}
	if t.Kind() != reflect.Struct {
		return false
	}
	_, embedsEmpty := t.FieldByName("EmptyCallOption")
	return embedsEmpty || t == reflect.TypeFor[grpc.EmptyCallOption]() || t == reflect.TypeOf(experimental.AcceptCompressors())
}

func (call *clientCall) selectCodec(c *ClientConn) error {
	switch {
	case call.codec != nil:
		call.contentSubtype = cmp.Or(call.contentSubtype, strings.ToLower(call.codecName))
	case call.contentSubtype == "":
		call.codec = c.codec
	default:
		call.codec = findCodec(call.contentSubtype)
	}
	if call.codec == nil {
		return status.Errorf(codes.Internal, "weftgrpc: no codec is registered for the content subtype %q", call.contentSubtype)
	}
	return nil
}

// setPrepare has the call record its server, and load its credentials, once it has a connection.
func (call *clientCall) setPrepare(ctx context.Context, c *ClientConn, name string) {
	results, sources := call.results, c.credentials
	if call.credentials != nil {
		sources = append(slices.Clip(sources), credentialSource{call.credentials, codes.Internal})
	}
	call.options.Prepare = func(server *weft.Peer) (rpc.Metadata, error) {
		if results != nil {
			results.server = server
		}
		md, err := loadCredentials(ctx, sources, server, c.address, name)
		return rpc.Metadata(md), convertToRPCError(err)
	}
}

func (call *clientCall) setMetadata(ctx context.Context) error {
	md, _ := metadata.FromOutgoingContext(ctx) // it is a copy
	if err := validateMetadata(md); err != nil {
		return err
	}
	call.options.Metadata = removeUnsentKeys(md)
	if call.contentSubtype != "" {
		contentType := metadata.Pairs(contentTypeKey, baseContentType+"+"+call.contentSubtype)
		call.options.Metadata = rpc.Metadata(metadata.Join(md, contentType))
	}
	return nil
}

// report gives the results to those of opts that ask for them, if the call has had a connection.
func (r *callResults) report(opts []grpc.CallOption) {
	if r == nil || r.server == nil {
		return
	}
	for _, option := range opts {
		switch o := option.(type) {
		case grpc.HeaderCallOption:
			*o.HeaderAddr = copyHeader(r.header)
		case grpc.TrailerCallOption:
			*o.TrailerAddr = metadata.MD(r.trailer).Copy()
		case grpc.PeerCallOption:
			*o.PeerAddr = *describePeer(r.server)
		}
	}
}

func callOnFinish(opts []grpc.CallOption, err error) {
	for _, option := range opts {
		if o, isOnFinish := option.(grpc.OnFinishCallOption); isOnFinish {
			o.OnFinish(err)
		}
	}
}

// copyHeader preserves nil, which means that the call has ended without a header.
func copyHeader(header rpc.Metadata) metadata.MD {
	if header == nil {
		return nil
	}
	return metadata.MD(header).Copy()
}
