package rpc

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weft/weft"
)

// A ServerCall is a call that a server is handling.
type ServerCall struct {
	conn   *serverConn
	method *registeredMethod
	id     callID
	// arrival is a reading of readClock. deadline is zero if there is none.
	arrival  time.Duration
	deadline time.Time
	// stream is nil for a unary call.
	stream *stream

	// These belong to the call's goroutine once that has started.
	request          inbound
	encodedExtension string
	metadata         Metadata
	bulkKeys         string
	hasRun           bool

	isCanceled atomic.Bool

	// Server.mu guards these.
	state      callState
	isReleased bool
	response   export

	// mu guards the rest.
	mu                          sync.Mutex
	isHeaderSent, isTrailerSent bool
	header, trailer             Metadata
	// cancelable is made when the context's channel is first needed.
	cancelable context.Context
	cancel     context.CancelFunc
}

type callKey struct{}

// GetCall returns the call of a handler's or server interceptor's context, or of a
// context derived from one. Otherwise it returns nil.
func GetCall(ctx context.Context) *ServerCall {
	call, _ := ctx.Value(callKey{}).(*ServerCall)
	return call
}

// Method returns the method's name.
func (c *ServerCall) Method() string { return c.method.name }

// Metadata returns what the caller has sent, or nil. It is not passed on to the calls that the handler makes.
func (c *ServerCall) Metadata() Metadata { return c.metadata }

// Peer returns the caller. A dialed client has an address, and under [weft.WithTLS] may have certificates; see
// [weft.Peer.Addr] and [weft.Peer.TLS]. In a job, the caller has its rank in the team that was given to [Join].
func (c *ServerCall) Peer() *weft.Peer { return c.conn.link.peer }

// Cancel ends the handler's context, and so fails its stream's Send and Recv. The caller still gets what the handler returns.
func (c *ServerCall) Cancel() { c.cancelContext() }

// AddHeader adds to the metadata that the caller gets before the first response. It fails, and
// adds nothing, if the header has been sent or would be over [MaxMetadataSize].
func (c *ServerCall) AddHeader(metadata Metadata) error {
	return c.addMetadata("header", &c.header, &c.isHeaderSent, metadata)
}

// AddTrailer is [ServerCall.AddHeader] for the metadata that the caller gets when the call ends, even with an error.
func (c *ServerCall) AddTrailer(metadata Metadata) error {
	return c.addMetadata("trailer", &c.trailer, &c.isTrailerSent, metadata)
}

func (c *ServerCall) addMetadata(what string, target *Metadata, isSent *bool, added Metadata) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if *isSent {
		return newError(Internal, "the %s of method %q has already been sent", what, c.method.name)
	}
	merged := Metadata(nil).merge(*target).merge(added)
	if err := merged.checkSize(what); err != nil {
		return err
	}
	*target = merged
	return nil
}

// callContext is the context of a handler. Most handlers never ask for its
// channel, so they cost no timer and no allocation beyond the ServerCall.
type callContext ServerCall

func (c *ServerCall) getContext() context.Context { return (*callContext)(c) }

func (c *ServerCall) isPastDeadline() bool {
	return !c.deadline.IsZero() && time.Until(c.deadline) <= 0
}

func (c *ServerCall) cancelContext() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.isCanceled.Store(true)
	if c.cancel != nil {
		c.cancel()
	}
}

func (c *callContext) getCancelable() context.Context {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.cancelable != nil {
		return c.cancelable
	}
	if deadline, hasDeadline := c.Deadline(); hasDeadline {
		c.cancelable, c.cancel = context.WithDeadline(context.Background(), deadline)
	} else {
		c.cancelable, c.cancel = context.WithCancel(context.Background())
	}
	if c.isCanceled.Load() {
		c.cancel()
	}
	return c.cancelable
}

func (c *callContext) Deadline() (time.Time, bool) { return c.deadline, !c.deadline.IsZero() }

func (c *callContext) Done() <-chan struct{} { return c.getCancelable().Done() }

func (c *callContext) Err() error {
	if !c.isCanceled.Load() && !(*ServerCall)(c).isPastDeadline() {
		return nil
	}
	return c.getCancelable().Err()
}

func (c *callContext) Value(key any) any {
	if key == (callKey{}) {
		return (*ServerCall)(c)
	}
	// Package context finds the cancelable context through Value, after it has called Done. A child then needs no goroutine.
	c.mu.Lock()
	cancelable := c.cancelable
	c.mu.Unlock()
	if cancelable == nil {
		return nil
	}
	return cancelable.Value(key)
}
