package engine

import (
	"cmp"
	"context"
	"fmt"

	"github.com/weft/weft/internal/flowcontrol"
	"github.com/weft/weft/internal/goroutine"
	"github.com/weft/weft/internal/ordered"
	"github.com/weft/weft/internal/wire"
)

// MaxHeader is the longest header of an active message or reply.
const MaxHeader = 256

const maxWireHeader = MaxHeader + wire.RemoteRangeSize

// NewAMWord returns the header word of an active message from the calling goroutine to the handler with an id.
func NewAMWord(id uint16) uint64 { return wire.AMWord(id, uint32(goroutine.Current())) }

// Envelope is the address of an active message or reply.
type Envelope struct {
	ID uint16
	// Destination is set if the payload is written to a segment.
	Destination *SegmentDestination
}

// SegmentDestination is where Size bytes of payload go. If the message has no payload, the sender has written them already.
type SegmentDestination struct {
	Location
	Size int
}

// encode returns the channel and flags of a message, and its header in wire format, built in scratch.
func (v Envelope) encode(channel wire.Channel, header, scratch []byte) (uint64, []byte) {
	if v.Destination == nil {
		return wire.Meta(wire.None, channel, 0), header
	}
	at := wire.RemoteRange{Key: v.Destination.Key, Offset: v.Destination.Offset, Size: uint64(v.Destination.Size)}
	return wire.Meta(wire.None, channel, 0) | wire.IntoSegment, append(at.Append(scratch), header...)
}

// SendAM sends an active message, and returns once the payload may be reused.
func (m *Member) SendAM(ctx context.Context, v Envelope, header []byte, payload [][]byte) error {
	if m.trySendDirectAM(wire.AMChannel, v, NewAMWord(v.ID), header, payload).Started() {
		return nil
	}
	e := m.e
	e.mu.lock()
	err := e.waitForSend(ctx, m.sendAM(v, header, payload, true))
	e.unlockAndHandOff()
	return err
}

// StartAM is the non-blocking form of SendAM.
func (m *Member) StartAM(v Envelope, header []byte, payload [][]byte) Request {
	if r := m.trySendDirectAM(wire.AMChannel, v, NewAMWord(v.ID), header, payload); r.Started() {
		return r
	}
	e := m.e
	e.mu.lock()
	r := e.requests.newRequest(m.sendAM(v, header, payload, false))
	e.advanceBacklog(m.conn, wire.AMChannel, totalSize(payload))
	e.unlockAndHandOff()
	return r
}

func (m *Member) sendAM(v Envelope, header []byte, payload [][]byte, blocks bool) *op {
	e := m.e
	if m.team.err != nil || len(header) > MaxHeader || m.closed || m.amRejected {
		err := cmp.Or(CheckHeader(header), m.team.err)
		if err == nil {
			err = m.reportRejection()
		}
		if err != nil {
			return e.newFailedOp(err)
		}
	}
	m.issue(amIssued)
	m.allowDirect(wire.AMChannel)
	if v.Destination != nil {
		m.lastSegmentAM = m.issued[amIssued]
		m.team.markRMAPending()
	}
	size := totalSize(payload)
	meta, header := v.encode(wire.AMChannel, header, e.handlers.headerScratch[:0])
	o := e.newMessage(m, meta, NewAMWord(v.ID), header, size)
	o.parts, o.mayBeOvertaken = append(o.parts, payload...), blocks && o.inline
	if size > EagerLimit {
		e.addSourceRange(o, o.nextPart())
	}
	e.startSend(o)
	return o
}

// checkSizes returns an error if header is too long, or size, which is that of a payload that must be copied.
func checkSizes(header []byte, size int) error {
	if size > EagerLimit {
		return fmt.Errorf("%w: a payload of %d bytes is over the limit of %d for a call that never waits", ErrInvalid, size, EagerLimit)
	}
	return CheckHeader(header)
}

// CheckHeader returns an error if header is too long for an active message or reply.
func CheckHeader(header []byte) error {
	if len(header) > MaxHeader {
		return fmt.Errorf("%w: a header of %d bytes is over the limit of %d", ErrInvalid, len(header), MaxHeader)
	}
	return nil
}

func totalSize(parts [][]byte) (size int) {
	for _, part := range parts {
		size += len(part)
	}
	return size
}

// trySendDirectAM is trySendDirect for an active message or reply. One into a segment must be counted, and is never direct.
func (m *Member) trySendDirectAM(channel wire.Channel, v Envelope, word uint64, header []byte, payload [][]byte) Request {
	size := totalSize(payload)
	if size > wire.MaxInline || len(header) > MaxHeader || v.Destination != nil {
		return Request{}
	}
	size += len(header)
	h := wire.Header{Meta: wire.Meta(wire.Short, channel, uint16(len(header))), Route: m.route, Word: word}
	return m.trySendDirect(h, header, payload, flowcontrol.FrameCost+size, size)
}

// TrySendAM is SendAM, but reports false where that would wait for credit, buffer space or a connection.
func (m *Member) TrySendAM(id uint16, header []byte, payload [][]byte) (bool, error) {
	e, c, word := m.e, m.conn, NewAMWord(id)
	if m.trySendDirectAM(wire.AMChannel, Envelope{}, word, header, payload).Started() {
		return true, nil
	}
	size := totalSize(payload)
	e.mu.lock()
	taken, err := false, cmp.Or(checkSizes(header, size), m.team.err, m.Err())
	if err == nil {
		err = m.reportRejection()
	}
	if err == nil {
		taken = m.trySendCopy(word, header, payload, size)
		if !taken {
			// A caller that only retries must still see credit come back.
			e.connect(c)
			e.poll(c)
		}
	}
	if taken {
		e.unlockAndHandOff()
	} else {
		e.unlockAfterPoll()
	}
	return taken, err
}

// trySendCopy sends a copy of an active message, unless it lacks credit or its channel has a backlog.
func (m *Member) trySendCopy(word uint64, header []byte, payload [][]byte, size int) bool {
	e, vc := m.e, &m.conn.channels[wire.AMChannel]
	if !vc.credit.Has(flowcontrol.FrameCost + len(header) + size) {
		if m.conn.link != nil {
			e.requestCredit(m.conn, wire.AMChannel)
		}
		return false
	}
	if !vc.queue.Empty() || size > wire.MaxInline && !vc.streamingSends.Empty() {
		return false
	}
	m.issue(amIssued)
	m.allowDirect(wire.AMChannel)
	o := e.newMessage(m, wire.Meta(wire.None, wire.AMChannel, 0), word, header, size)
	e.copyPayload(o, payload)
	e.startSend(o)
	return true
}

// Reply replies to the active message of a running call. It never waits: a reply that cannot leave is copied, up to
// maxReplyBacklog.
func (e *Engine) Reply(call HandlerCall, v Envelope, header []byte, payload [][]byte) error {
	var m *Member
	size := totalSize(payload)
	err := checkSizes(header, size)
	if err == nil {
		m = e.handlers.current.claimReply(call)
	}
	if m != nil && m.trySendDirectAM(wire.ReplyChannel, v, uint64(v.ID), header, payload).Started() {
		return nil
	}
	e.mu.lock()
	defer e.mu.unlock()
	switch {
	case m != nil:
		return m.sendReply(v, header, payload, size)
	case !e.handlers.isRunning(call):
		return ErrMessageExpired
	case err != nil:
		return err
	}
	return fmt.Errorf("%w: only the handler of an active message may reply, and only once", ErrInvalid)
}

func (m *Member) sendReply(v Envelope, header []byte, payload [][]byte, size int) error {
	e := m.e
	if m.conn.err != nil {
		return m.wrapPeerError(m.conn.err)
	}
	if v.Destination != nil {
		m.issue(repliesIssued)
		m.team.markRMAPending()
	}
	m.allowDirect(wire.ReplyChannel)
	meta, header := v.encode(wire.ReplyChannel, header, e.handlers.headerScratch[:0])
	o := e.newMessage(m, meta, uint64(v.ID), header, size)
	e.copyPayload(o, payload)
	m.conn.replyBacklog += flowcontrol.FrameCost + size
	e.startSend(o)
	return nil
}

// GetReplyTarget returns the job rank that Reply would send to, or -1 if it would fail.
func (e *Engine) GetReplyTarget(call HandlerCall) int {
	e.mu.lock()
	defer e.mu.unlock()
	if current := &e.handlers.current; ordered.LoadAcquire(&current.replyCall) == uint64(call) {
		return current.from.Load().conn.rank
	}
	return -1
}
