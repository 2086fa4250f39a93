package weft

import (
	"bytes"
	"context"

	"github.com/weft/weft/internal/engine"
	"github.com/weft/weft/internal/memory"
	"github.com/weft/weft/internal/observe"
	"github.com/weft/weft/internal/raw"
	"github.com/weft/weft/internal/wire"
)

// A HandlerID identifies a handler within a team.
type HandlerID uint16

// Limits of active messages, in bytes.
const (
	// MaxHeader is the maximum size of a header.
	MaxHeader = engine.MaxHeader
	// MaxReply is the maximum payload size of [Message.Reply] and of [Peer.TryPost].
	MaxReply = engine.EagerLimit
)

// Handle sets the handler for the active messages and replies with the given id. A nil handler removes it.
//
// An endpoint's handlers run one at a time, at any moment, on a goroutine that
// is in a blocking call of that endpoint or on one of weft's own. A call that
// takes no context, such as [Peer.TryPost], [Request.Test] or a Start function,
// never runs one. A handler must not block. It may make those calls and
// [Message.Reply]; a call that would have to wait, on any endpoint, fails with [ErrInvalid].
//
// An active message whose id has no handler is queued until it has one, and so are that sender's later ones
// on the team, so no barrier is needed after Handle. If it still has none after the stall timeout and blocks
// other messages or a flush, it is dropped, and the sender's next Post or Flush fails with [ErrStalled].
//
// A function literal or named function that keeps no pointer to its message costs
// no allocation. Any other handler, such as a method value, costs 88 bytes of garbage a call.
func (t *Team) Handle(id HandlerID, handler func(*Message)) {
	t.setHandler(id, nil, handler, func(call engine.HandlerCall, from int, header, payload []byte) {
		var m Message // A composite literal would be built elsewhere and copied.
		m.From, m.Header, m.Payload, m.endpoint, m.call = from, header, payload, t.endpoint, call
		if m.beginHandler() {
			handler(&m)
		}
	})
}

// HandleInto is [Team.Handle] for a handler that supplies the destination buffer of each payload.
//
// Before each non-empty payload, getBuffer is called, under the rules for handlers, with the sender, the header
// and the payload's size. The payload, which may have any size, is written to the start of the returned slice; a
// long one needs no intermediate copy. The handler then gets that memory as Payload. If the slice is too short,
// or nil, weft uses an internal buffer. If the sender cancels or fails first, the handler is not called.
func (t *Team) HandleInto(id HandlerID, getBuffer func(from int, header []byte, size int) []byte, handler func(*Message)) {
	t.setHandler(id, getBuffer, handler, func(call engine.HandlerCall, from int, header, payload []byte) {
		var m Message
		m.From, m.Header, m.Payload, m.endpoint, m.call = from, header, payload, t.endpoint, call
		if m.beginHandler() {
			handler(&m)
		}
	})
}

// setHandler registers handler. Every call of it needs a Message of its own, since a program may keep the pointer.
//
// Handle and HandleInto are inlined, so for a function literal or a named function the compiler sees whether
// the pointer escapes. If not, run has the Message on its stack. Otherwise messages come from slabs.
func (t *Team) setHandler(id HandlerID, getBuffer func(int, []byte, int) []byte, handler func(*Message), run engine.HandlerFunc) {
	if handler == nil {
		t.core.Handle(uint16(id), nil)
		return
	}
	usesStack := []byte{0}
	run(0, 0, nil, usesStack)
	if usesStack[0] == 0 {
		run = func(call engine.HandlerCall, from int, header, payload []byte) {
			m := t.endpoint.handlerMessages.allocate()
			m.From, m.Header, m.Payload, m.endpoint, m.call = from, header, payload, t.endpoint, call
			handler(m)
			m.Header, m.Payload = nil, nil
		}
	}
	t.core.Handle(uint16(id), &engine.Handler{GetBuffer: getBuffer, Run: run})
}

// beginHandler reports whether m is for the handler. If it is the probe of setHandler, its payload is set to whether it is on the stack.
func (m *Message) beginHandler() bool {
	if m.call == 0 {
		markIfOnStack(m)
	}
	return m.call != 0
}

// Await waits until done returns true. It calls done at once, and again after handlers have run. No
// handler runs during that call, so done may read what handlers write; it must return quickly, and must
// not call weft. Await fails with a [*PeerError] if done is false and a member of the team has failed.
//
// Each waiting goroutine must be woken to call done. So one that has waited for several milliseconds while
// others keep the endpoint busy calls done only about once a millisecond, or less often if hundreds are waiting.
// The same holds after the handlers of another team.
//
// It fails with [ErrStalled] if no handler runs for the stall timeout while every other member has
// closed its endpoint, or is blocked by an active message that has no handler here.
func (t *Team) Await(ctx context.Context, done func() bool) error {
	return wrapError("Await", t.core.Await(ctx, done))
}

// AwaitChannel receives from c, which a handler of the endpoint is expected to send to, or returns the error of ctx. It
// does what a select does, but where that has lately been faster, it first runs handlers itself for up to 400 µs without traffic.
// In a handler it fails with [ErrInvalid] unless c is ready, whether or not ctx has ended.
func (e *Endpoint) AwaitChannel[T any](ctx context.Context, c <-chan T) (value T, err error) {
	tryReceive := func() bool {
		select {
		case value = <-c:
			return true
		default:
			return false
		}
	}
	if tryReceive() {
		return value, nil
	}
	if err := e.engine.CheckMayWait(); err != nil {
		return value, wrapError("AwaitChannel", err)
	}
	if ctx.Err() == nil && e.engine.PollBriefly(ctx, tryReceive) {
		return value, nil
	}
	done := ctx.Done()
	if done == nil {
		return <-c, nil
	}
	select {
	case value = <-c:
		return value, nil
	case <-done:
		return value, ctx.Err()
	}
}

// Post sends an active message: the peer's handler for id runs with header and with the concatenation of the payload
// slices. It returns once the payload may be reused, which may be before the handler runs; [Team.Flush] waits for that.
//
// The header has at most [MaxHeader] bytes. The payload has at most half the peer's receive-buffer
// limit (see [WithBudget]), 128 MiB by default, unless [Team.HandleInto] supplies its buffer.
func (p *Peer) Post(ctx context.Context, id HandlerID, header []byte, payload ...[]byte) error {
	if p.source.Member == nil {
		return wrapError("Post", p.newDestinationError())
	}
	if len(header) == 0 && len(payload) == 1 &&
		p.source.Member.TrySendShort(wire.AMChannel, engine.NewAMWord(uint16(id)), payload[0], 0).Started() {
		return nil
	}
	return wrapError("Post", p.source.Member.SendAM(ctx, engine.Envelope{ID: uint16(id)}, header, payload))
}

// StartPost starts a [Peer.Post]. The header is copied. The payload must not change until the request has completed.
func (p *Peer) StartPost(id HandlerID, header []byte, payload ...[]byte) Request {
	if p.source.Member == nil {
		return newFailedRequest(p.newDestinationError())
	}
	return Request{p.source.Member.StartAM(engine.Envelope{ID: uint16(id)}, header, payload)}
}

// TryPost is [Peer.Post] for a payload of at most [MaxReply] bytes, but where that would wait, it sends
// nothing and reports false. A retry succeeds once the connection is established and the peer has caught up.
func (p *Peer) TryPost(id HandlerID, header []byte, payload ...[]byte) (bool, error) {
	if p.source.Member == nil {
		return p.isNull(), wrapError("TryPost", p.newDestinationError())
	}
	sent, err := p.source.Member.TrySendAM(uint16(id), header, payload)
	return sent, wrapError("TryPost", err)
}

// A Message is an active message that has arrived. The one that a handler is
// given, and its slices, are valid until the handler returns. After that it has no
// Header or Payload, and cannot reply. It never becomes another message.
type Message struct {
	// From is the sender's rank in the team.
	From            int
	Header, Payload []byte

	endpoint *Endpoint
	// call identifies the handler invocation, or is zero in a retained message.
	call engine.HandlerCall
	// A retained message owns these until Release.
	headerBuffer, payloadBuffer *memory.Buffer
}

// messageSlab allocates messages in batches. None is reused, since a program may keep a pointer to an expired one.
type messageSlab struct{ free []Message }

func (s *messageSlab) allocate() *Message {
	const slabLength = 93 // 8 KiB
	if len(s.free) == 0 {
		s.free = make([]Message, slabLength)
	}
	m := &s.free[0]
	s.free = s.free[1:]
	return m
}

// Reply sends an active message to the sender's handler for id, as [Peer.Post] does, but never waits. Only the handler
// of a message that is not itself a reply may call it, once, with a payload of at most [MaxReply] bytes; anything else
// is [ErrInvalid]. Replies to one rank are handled in order among themselves. [Team.Flush] does not wait for them.
func (m *Message) Reply(id HandlerID, header []byte, payload ...[]byte) error {
	if m.call == 0 {
		return wrapError("Reply", engine.ErrMessageExpired)
	}
	return wrapError("Reply", m.endpoint.engine.Reply(m.call, engine.Envelope{ID: uint16(id)}, header, payload))
}

// Retain returns a message with the same contents that is valid until its Release, and cannot
// reply. It holds no connection buffer and does not count toward the receive-buffer limit. A
// payload in an internal buffer is shared; any other is copied.
func (m *Message) Retain() *Message {
	// This is inlined, so the result is allocated only if it escapes.
	retained := new(Message)
	m.copyTo(retained)
	return retained
}

func (m *Message) copyTo(retained *Message) {
	e := m.endpoint
	retained.From, retained.endpoint = m.From, e
	if e == nil {
		// The program constructed m, for example to test a handler.
		retained.Header, retained.Payload = bytes.Clone(m.Header), bytes.Clone(m.Payload)
		return
	}
	retained.Header, retained.headerBuffer = e.copyToBuffer(m.Header)
	if m.call != 0 {
		retained.Payload, retained.payloadBuffer = m.Payload, e.engine.SharePayload(m.call)
	}
	if retained.payloadBuffer == nil {
		retained.Payload, retained.payloadBuffer = e.copyToBuffer(m.Payload)
	}
}

// copyToBuffer returns a copy of data, and the pooled buffer that holds it unless it is empty.
func (e *Endpoint) copyToBuffer(data []byte) ([]byte, *memory.Buffer) {
	if len(data) == 0 {
		return nil, nil
	}
	buffer := e.engine.Buffers.Get(len(data))
	return buffer.Bytes[:copy(buffer.Bytes, data):len(data)], buffer
}

// Release invalidates a message from Retain, so that its memory is reused. Without it the garbage
// collector frees the message. On a handler's own message it does nothing.
func (m *Message) Release() {
	if m.call != 0 || m.endpoint == nil {
		return
	}
	for _, buffer := range [...]*memory.Buffer{m.headerBuffer, m.payloadBuffer} {
		if buffer != nil {
			buffer.Release()
		}
	}
	*m = Message{From: m.From, endpoint: m.endpoint}
}

// Post is [Peer.Post] to the segment's owner, with a payload that is written to the segment at index before the handler
// runs. The handler gets that range of the segment as Payload. If the key has been revoked it does not run, and this
// call or the next [Team.Flush] fails. The payload may be written before earlier active messages have been handled.
func (r Remote[T]) Post(ctx context.Context, id HandlerID, header []byte, index int, src []T) error {
	p := r.region.orInvalid()
	destination, payload, err := p.preparePayload(ctx, header, index, len(src), raw.Bytes(src))
	if err == nil {
		err = p.member.SendAM(ctx, engine.Envelope{ID: uint16(id), Destination: &destination}, header, [][]byte{payload})
	}
	return wrapError("Post", err)
}

// StartPost starts a [Remote.Post]. src must not change until the request has completed.
func (r Remote[T]) StartPost(id HandlerID, header []byte, index int, src []T) Request {
	p := r.region.orInvalid()
	destination, payload, err := p.preparePayload(noWaitContext, header, index, len(src), raw.Bytes(src))
	if err != nil {
		return newFailedRequest(err)
	}
	return Request{p.member.StartAM(engine.Envelope{ID: uint16(id), Destination: &destination}, header, [][]byte{payload})}
}

// Reply is [Message.Reply] to m, with a payload that is written at index as with [Remote.Post]. The segment
// must be that of m's sender. [Team.Flush] and [Array.Close] wait until the reply has been handled.
func (r Remote[T]) Reply(m *Message, id HandlerID, header []byte, index int, src []T) error {
	p, payload := r.region.orInvalid(), raw.Bytes(src)
	switch {
	case p.err != nil:
		return wrapError("Reply", p.err)
	case m.call == 0:
		return wrapError("Reply", engine.ErrMessageExpired)
	case len(payload) > MaxReply:
		return wrapError("Reply", newInvalidError("the payload has %d bytes, but MaxReply is %d", len(payload), MaxReply))
	case p.owner.team.endpoint != m.endpoint || m.endpoint.engine.GetReplyTarget(m.call) != p.member.JobRank():
		return wrapError("Reply", newInvalidError("the segment is not the sender's, or the message does not accept a reply"))
	}
	destination, payload, err := p.preparePayload(noWaitContext, header, index, len(src), payload)
	if err == nil {
		err = m.endpoint.engine.Reply(m.call, engine.Envelope{ID: uint16(id), Destination: &destination}, header, [][]byte{payload})
	}
	return wrapError("Reply", err)
}

// preparePayload copies src to its destination if the segment is mapped, and returns the payload
// that must still be sent.
func (p *region) preparePayload(
	ctx context.Context, header []byte, index, count int, src []byte,
) (engine.SegmentDestination, []byte, error) {
	destination := engine.SegmentDestination{Location: p.getLocation(index), Size: len(src)}
	if err := engine.CheckHeader(header); err != nil {
		return destination, nil, err
	}
	m, err := p.prepareAccess(ctx, memory.Writable, index, count)
	if m == nil {
		return destination, src, err
	}
	p.copyToMapping(p.getBytes(m, index, len(src)), src)
	return destination, nil, p.finishAccess(m, observe.MappedPut, len(src))
}
