package weftgrpc

import (
	"context"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"
)

// handlerContext is the context of a handler. It makes gRPC's values only when they are requested, which most handlers never do.
type handlerContext serverCall

// gRPC's context keys are private. Each of these contexts has a value for one of them, and so recognizes it.
var (
	metadataProbe = metadata.NewIncomingContext(context.Background(), metadata.MD{})
	peerProbe     = peer.NewContext(context.Background(), &peer.Peer{})
	streamProbe   = grpc.NewContextWithServerTransportStream(context.Background(), &transportStream{})
)

func (c *handlerContext) Deadline() (time.Time, bool) { return c.ctx.Deadline() }
func (c *handlerContext) Done() <-chan struct{}       { return c.ctx.Done() }
func (c *handlerContext) Err() error                  { return c.ctx.Err() }

func (c *handlerContext) Value(key any) any {
	switch {
	case metadataProbe.Value(key) != nil:
		return metadata.NewIncomingContext(c.ctx, metadata.MD(c.call.Metadata())).Value(key)
	case peerProbe.Value(key) != nil:
		return peer.NewContext(c.ctx, describePeer(c.call.Peer())).Value(key)
	case streamProbe.Value(key) != nil:
		return grpc.NewContextWithServerTransportStream(c.ctx, (*transportStream)(c)).Value(key)
	}
	return c.ctx.Value(key)
}

// transportStream is the grpc.ServerTransportStream behind grpc.SetHeader and the like.
type transportStream serverCall

type headerState struct {
	mu sync.Mutex
	// hasContentType is set once the header is not empty. isClosed is set once the handler can no longer add to it.
	hasContentType, isClosed bool
}

var errHeaderSent = status.Error(codes.Internal, "weftgrpc: the header has already been sent")

func (s *transportStream) Method() string { return s.handler.fullName }

func (s *transportStream) SetHeader(md metadata.MD) error {
	if len(md) == 0 {
		return nil
	}
	s.header.mu.Lock()
	defer s.header.mu.Unlock()
	return (*serverCall)(s).addHeader(md)
}

func (s *transportStream) SendHeader(md metadata.MD) error {
	if err := getContextStatus(s.ctx); err != nil {
		return err
	}
	s.header.mu.Lock()
	defer s.header.mu.Unlock()
	if err := (*serverCall)(s).addHeader(md); err != nil {
		return err
	}
	s.header.isClosed = true
	if s.stream != nil {
		s.stream.SendHeader()
	}
	return nil
}

// SetTrailer fails the call if the trailer is too long, since few handlers check its error.
func (s *transportStream) SetTrailer(md metadata.MD) error {
	return (*serverCall)(s).failOnError(convertToStatus(s.call.AddTrailer(removeUnsentKeys(md.Copy()))))
}

// addHeader needs c.header.mu. It too fails the call if the header is too long.
func (c *serverCall) addHeader(md metadata.MD) error {
	if c.header.isClosed {
		return errHeaderSent
	}
	added := removeUnsentKeys(md.Copy())
	if !c.header.hasContentType {
		added[contentTypeKey] = []string{baseContentType}
		c.header.hasContentType = true
	}
	return c.failOnError(convertToStatus(c.call.AddHeader(added)))
}

// closeHeader precedes each response.
func (c *serverCall) closeHeader() {
	c.header.mu.Lock()
	defer c.header.mu.Unlock()
	if c.stream != nil && !c.header.hasContentType {
		_ = c.addHeader(nil) // it fails only if the call has ended
	}
	c.header.isClosed = true
}
