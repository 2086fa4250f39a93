package rpc

import (
	"context"
	"errors"
	"sync/atomic"

	"github.com/weft/weft"
)

// A link sends frames to the other end of a connection, and transfers long messages.
//
// Those travel by reference: the sender exports its memory, and the receiver reads that with a get when it is ready for
// the message. So a long message delays no other call's frames, and takes no memory while its call is queued.
type link struct {
	endpoint *weft.Endpoint
	peer     *weft.Peer
	// handler is the id of the other end's handler.
	handler weft.HandlerID
	// started completes the requests of startFrame. They fail only with the connection, which has its own report.
	started      *weft.Counter
	startedCount *atomic.Uint64
}

func newLink(team *weft.Team, rank int, handler weft.HandlerID) link {
	return link{team.Endpoint(), team.Peer(rank), handler, team.Endpoint().NewCounter(), new(atomic.Uint64)}
}

// sendFrame returns once the slices of f may be reused. If it fails, the frame is delivered whole or not at all.
func (l *link) sendFrame(ctx context.Context, f *frame, method string) *Error {
	var header [weft.MaxHeader]byte
	if err := l.peer.Post(ctx, l.handler, f.appendHeader(header[:0], method), f.message, f.extension); err != nil {
		return convertTransportError(ctx, l.endpoint, err)
	}
	return nil
}

// startFrame sends f without waiting, before every frame that is sent later. The slices of f must not change afterwards.
func (l *link) startFrame(f frame) {
	var header [frameHeaderSize]byte
	l.startedCount.Add(1)
	l.started.Track(l.peer.StartPost(l.handler, f.appendHeader(header[:0], ""), f.message, f.extension))
}

// reportViolation tells the peer of its protocol violation, and returns the error with which the connection fails.
func (l *link) reportViolation(cause error) *Error {
	l.startFrame(frame{kind: abortFrame, message: []byte(cause.Error())})
	return newError(Internal, "the peer violated the protocol: %w", cause)
}

func newAbortError(f *frame) *Error {
	if f.value == uint64(Unavailable) {
		return errConnClosed
	}
	return newError(Internal, "the peer rejected a frame and ended the connection: %s", string(f.message))
}

// An export is a message that the peer may read. The zero value is none.
type export struct {
	segment *weft.Segment
	buffer  *Buffer
}

// setMessage makes p the message of f, and exports it if it is long. The export does not take over the buffer of p.
func (l *link) setMessage(f *frame, p payload) (export, *Error) {
	if len(p.bytes) <= maxInlineSize {
		f.message = p.bytes
		return export{}, nil
	}
	segment, key, err := bindSlice(l.endpoint, p.bytes, weft.Readable)
	if err != nil {
		return export{}, newError(Unavailable, "%w", err)
	}
	f.flags |= isReference
	f.message, _ = key.MarshalBinary() // never fails
	return export{segment: segment}, nil
}

func bindSlice[T any](e *weft.Endpoint, slice []T, rights weft.Rights) (*weft.Segment, weft.Key, error) {
	segment, err := weft.SegmentOf(slice)
	if err != nil {
		return nil, weft.Key{}, err
	}
	key, err := e.Bind(segment, rights)
	if err != nil {
		return nil, weft.Key{}, errors.Join(err, segment.Close())
	}
	return segment, key, nil
}

// close returns once the peer can no longer read the message.
func (x export) close() {
	if x.segment != nil {
		_ = x.segment.Close() // the key is revoked in any case, and the memory is not weft's
	}
	x.buffer.Release()
}

// inbound is a received message: a payload, or if key is set, a reference that has yet to be fetched.
type inbound struct {
	payload
	key weft.Key
}

// copyMessage returns the message of a frame that has been parsed, in memory that outlives the frame.
func (f *frame) copyMessage(isPooled bool) (message inbound) {
	if f.flags&isReference == 0 {
		message.payload = clonePayload(f.message, isPooled)
	} else {
		_ = message.key.UnmarshalBinary(f.message) // parse has checked it
	}
	return message
}

func (m *inbound) isReference() bool { return m.key.SegmentSize() != 0 }

func (m *inbound) size() int { return len(m.bytes) + m.key.SegmentSize() }

// fetch returns the bytes of a message, whose size the caller has checked.
func (l *link) fetch(ctx context.Context, message *inbound, isPooled bool) (payload, *Error) {
	if !message.isReference() {
		return message.payload, nil
	}
	p := newPayload(message.size(), isPooled)
	err := weft.RemoteAt[byte](l.peer, message.key, 0).Get(ctx, p.bytes, 0)
	if err != nil {
		p.buffer.Release()
		return payload{}, convertTransportError(ctx, l.endpoint, err)
	}
	return p, nil
}
