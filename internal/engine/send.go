package engine

import (
	"errors"

	"github.com/weft/weft/internal/flowcontrol"
	"github.com/weft/weft/internal/ordered"
	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/internal/wire"
)

// EagerLimit is the longest payload of the eager protocol, which sends without asking the receiver first.
// Only an extended window allows longer ones.
const EagerLimit = 64 << 10

// trySendControl gives a frame that needs no credit to the link, and reports whether it was taken.
func (e *Engine) trySendControl(c *conn, h wire.Header, body []byte) bool {
	if !e.lockSend(c, releaseLock) {
		return false
	}
	ordered.AnnotateRelease()
	var result transport.SendResult
	if c.isPolled && c.caps.Buffers != nil {
		result = c.caps.Buffers.Append(h, body)
	} else {
		result = c.link.Send(h, body)
	}
	c.sendMu.unlock()
	switch {
	case result == transport.Buffered && h.Meta&wire.More == 0:
		e.links.markUnflushed(c)
	case result == transport.Buffered:
		c.isUnflushed = true
		e.links.markPendingSends(c)
	}
	return result != transport.WouldBlock
}

// sendControlWord sends a frame with no body and no need of credit.
func (e *Engine) sendControlWord(c *conn, kind wire.Kind, aux uint16, word uint64) {
	e.sendControl(c, wire.Header{Meta: wire.Meta(kind, wire.ControlChannel, aux), Word: word}, nil)
}

// sendControl sends a frame now, or queues a copy and returns the op that holds it.
func (e *Engine) sendControl(c *conn, h wire.Header, body []byte) *op {
	if c.err != nil || c.sentDisconnect || e.shutdown.stopErr != nil {
		return nil
	}
	if vc := &c.channels[h.Channel()]; c.link != nil && vc.queue.Empty() && vc.streamingSends.Empty() && e.trySendControl(c, h, body) {
		return nil
	}
	o := e.newSend(c, nil, h)
	o.detached, o.protocolHeader = true, append(o.protocolHeader, body...)
	e.enqueueSend(o)
	e.countControlFrame(o)
	return o
}

// newSend returns an op for the frame h. The caller fills in its protocolHeader and payload, and submits it.
func (e *Engine) newSend(c *conn, m *Member, h wire.Header) *op {
	o := e.requests.allocate()
	o.outbound, o.conn, o.member, o.header, o.channel, o.result = true, c, m, h, h.Channel(), Result{}
	return o
}

// newMessage returns an op for a tagged message, active message or reply, and selects its protocol by size: short, eager or
// rendezvous. meta has its channel and flags.
func (e *Engine) newMessage(m *Member, meta, word uint64, header []byte, size int) *op {
	kind, cost := wire.Short, flowcontrol.FrameCost+len(header)+size
	switch {
	case meta&wire.Sync != 0 || size > EagerLimit && !e.selectLongEager(m.conn, wire.Header{Meta: meta}.Channel(), cost):
		kind, cost = wire.RTS, cost-size
	case size > wire.MaxInline:
		kind, meta = wire.Eager, meta|wire.More
	}
	o := e.newSend(m.conn, m, wire.Header{Meta: meta | wire.Meta(kind, 0, uint16(len(header))), Route: m.route, Word: word})
	o.remaining, o.cost, o.inline = size, cost, kind == wire.Short
	if !o.inline {
		o.id = e.requests.newID()
		o.protocolHeader = wire.Transfer{ID: o.id, Size: size}.Append(o.protocolHeader)
	}
	o.protocolHeader = append(o.protocolHeader, header...)
	return o
}

// copyPayload makes o a send that nobody waits for, with its own copy of the payload.
func (e *Engine) copyPayload(o *op, payload [][]byte) {
	o.detached, o.ownedBuffer = true, e.Buffers.Get(o.remaining)
	o.buf = gather(o.ownedBuffer.Bytes[:0], payload)
}

func gather(dst []byte, parts [][]byte) []byte {
	for _, part := range parts {
		dst = append(dst, part...)
	}
	return dst
}

// startSend starts a send, and may release the lock. A detached one may be recycled before it returns.
func (e *Engine) startSend(o *op) { e.submitSend(o, releaseLock) }

// submitSend is startSend with a choice of mode.
func (e *Engine) submitSend(o *op, mode lockMode) {
	c := o.conn
	switch {
	case c.err != nil:
		e.failOp(o, o.wrapPeerError(c.err))
	case c.sentDisconnect || c.closing && o.channel <= wire.CollectiveChannel:
		e.failOp(o, o.wrapPeerError(errPeerClosed))
	default:
		vc := &c.channels[o.channel]
		// A handler cannot wait for the goroutine that is sending the frames ahead.
		flushes := vc.queue.Empty() || e.handlers.running
		e.enqueueSend(o)
		if flushes && c.link != nil {
			e.flushChannel(c, vc, mode)
		}
	}
}

func (e *Engine) enqueueSend(o *op) {
	o.stage = queued
	vc := &o.conn.channels[o.channel]
	vc.queue.PushBack(&o.node)
	if !o.mayBeOvertaken {
		vc.holdOrder(o)
	}
	if o.conn.link == nil {
		e.connect(o.conn)
	} else if o.channel >= wire.ResponseChannel {
		e.links.markPendingSends(o.conn)
	}
}

// withdrawSend takes a send out of its queue, and tells the peer if it has seen a part.
func (e *Engine) withdrawSend(o *op, status wire.Status) {
	c := o.conn
	switch vc := &c.channels[o.channel]; o.stage {
	case queued:
		vc.queue.Remove(&o.node)
		if c.link != nil {
			e.links.markPendingSends(c) // the next op may need less credit
		}
		return
	case streaming:
		vc.streamingSends.Remove(&o.node)
	}
	if o.remaining > 0 || o.header.Kind() == wire.RTS {
		e.sendControlWord(c, wire.Abort, uint16(status), o.id)
	}
}

// maxQueuedControlFrames is over twice the frames that a peer's windows let it have in flight.
const maxQueuedControlFrames = 1 << 15

var errControlQueueOverflow = errors.New("protocol violation: the peer keeps sending but does not read the responses")

// countControlFrame bounds the queued control frames, which need no credit. A peer that respects its credit can cause no more of
// them than its windows and the unexpected pool hold frames. Abort frames come from this rank's own operations.
func (e *Engine) countControlFrame(o *op) {
	c := o.conn
	if o.channel != wire.ControlChannel || o.header.Kind() == wire.Abort || c.link == nil {
		return
	}
	o.isCountedControl = true
	c.queuedControlFrames++
	e.conns.queuedControlFrames++
	if _, dropped := c.link.(overflowedLink); !dropped && c.queuedControlFrames > maxQueuedControlFrames &&
		e.conns.queuedControlFrames > maxQueuedControlFrames+e.config.BufferLimit/2/flowcontrol.FrameCost {
		// A handler may be reading its message from the link, so the progress loop must close it.
		c.replaceLink(overflowedLink{closedLink{c.link}})
	}
}

type overflowedLink struct{ transport.Link }

func (overflowedLink) Err() error { return errControlQueueOverflow }
