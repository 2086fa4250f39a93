package engine

import (
	"context"
	"slices"

	"github.com/weft/weft/internal/arith"
	"github.com/weft/weft/internal/flowcontrol"
	"github.com/weft/weft/internal/layout"
	"github.com/weft/weft/internal/ordered"
	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/internal/wire"
)

// These are the calls of tag_send.go and tag_receive.go for the elements that a valid layout selects of a buffer. They keep no
// pointer to the layout. It is not in a View, since it would then escape to the heap with the buffer.

// TrySendShortLayout is TrySendShort with a layout. It packs into the link's own memory if it can.
func (m *Member) TrySendShortLayout(channel wire.Channel, tag uint64, src []byte, l *layout.Layout, element Element) Request {
	c, size := m.conn, l.GetSize(src, element.size())
	if size > wire.MaxInline || !m.lockForDirect(channel, flowcontrol.FrameCost+size, size) {
		return Request{}
	}
	h := wire.Header{Meta: wire.Meta(wire.Short, channel, uint16(element.getType())), Route: m.route, Word: tag}
	result := transport.Sent
	if body, _ := c.reserve(size); body != nil {
		l.Pack(body, src, element.size())
		c.caps.Reserver.Commit(h, size)
	} else {
		c.scratch = slices.Grow(c.scratch[:0], size)[:size]
		l.Pack(c.scratch, src, element.size())
		ordered.AnnotateRelease()
		result = c.link.Send(h, c.scratch)
	}
	return m.unlockAfterDirect(channel, flowcontrol.FrameCost+size, size, result)
}

// SendLayout is Send with a layout.
func (m *Member) SendLayout(ctx context.Context, channel wire.Channel, tag uint64, src []byte, l *layout.Layout, element Element) error {
	e := m.e
	e.mu.lock()
	err := e.waitForSend(ctx, m.sendLayout(channel, tag, src, l, element, true))
	e.unlockAndHandOff()
	return err
}

// StartSendLayout is TrySendShortLayout, or else the non-blocking form of SendLayout.
func (m *Member) StartSendLayout(channel wire.Channel, tag uint64, src []byte, l *layout.Layout, element Element) Request {
	if r := m.TrySendShortLayout(channel, tag, src, l, element); r.Started() {
		return r
	}
	e := m.e
	e.mu.lock()
	r := e.requests.newRequest(m.sendLayout(channel, tag, src, l, element, false))
	if channel == wire.TaggedChannel {
		e.advanceBacklog(m.conn, channel, l.GetSize(src, element.size()))
	}
	e.unlockAndHandOff()
	return r
}

func (m *Member) sendLayout(channel wire.Channel, tag uint64, src []byte, l *layout.Layout, element Element, blocks bool) *op {
	e, unit := m.e, element.size()
	if payload, ok := l.GetContiguous(src, unit); ok {
		return m.sendTagged(channel, tag, payload, element.getType(), false, blocks)
	}
	if err := m.checkSend(channel, tag); err != nil {
		return e.newFailedOp(err)
	}
	size := l.GetSize(src, unit)
	o := e.newMessage(m, wire.Meta(wire.None, channel, uint16(element.getType())), tag, nil, size)
	if o.inline {
		o.ownedBuffer = e.Buffers.Get(size)
		o.buf, o.mayBeOvertaken = o.ownedBuffer.Bytes, blocks
		l.Pack(o.buf, src, unit)
	} else {
		o.packer = e.newPacker(src, l, unit)
		o.packer.rewind()
	}
	m.allowDirect(channel)
	e.startSend(o)
	return o
}

// RecvLayout is Recv with a layout.
func (s *Source) RecvLayout(ctx context.Context, tag uint64, dst []byte, l *layout.Layout, element Element) (Result, error) {
	unit := element.size()
	if buf, ok := l.GetContiguous(dst, unit); ok {
		return s.Recv(ctx, tag, buf, len(buf)/unit, element)
	}
	e, m, size := s.Team.e, s.Member, l.Count()*unit
	e.mu.lock()
	if m == nil {
		m = s.Team.getOnlySender()
	}
	var h wire.Header
	var body []byte
	if m != nil && s.awaitsNextFrame(m) && e.enterFastPath(m.conn) {
		c, pattern := m.conn, s.getPattern(tag)
		h, body = c.link.Next()
		if h.Meta == 0 {
			h, body = e.spinForFrame(c)
		}
		if m.isShortMessage(h) && pattern.Matches(m.rank, h.Word) && element.accepts(arith.Type(h.Aux())) && len(body) == size {
			ordered.AnnotateAcquire()
			layout.Prefetch(body)
			l.Unpack(dst, body, unit)
			e.links.markReceived(c)
			c.traffic.CountReceived(size)
			e.releaseCredit(c, wire.TaggedChannel, flowcontrol.FrameCost+size)
			e.unlockAndHandOff()
			return Result{m.rank, h.Word, l.Count()}, nil
		}
	}
	o := s.newLayoutReceive(tag, dst, l, element, true).op
	if h.Meta != 0 {
		e.onFastPathFrame(m.conn, h, body)
	}
	result, err := e.waitForOp(ctx, o)
	e.unlockAndHandOff()
	return result, err
}

// StartRecvLayout is the non-blocking form of RecvLayout.
func (s *Source) StartRecvLayout(tag uint64, dst []byte, l *layout.Layout, element Element) Request {
	if buf, ok := l.GetContiguous(dst, element.size()); ok {
		return s.StartRecv(tag, buf, len(buf)/element.size(), element)
	}
	e := s.Team.e
	e.mu.lock()
	r := s.newLayoutReceive(tag, dst, l, element, false)
	e.unlockAndHandOff()
	return r
}

func (s *Source) newLayoutReceive(tag uint64, dst []byte, l *layout.Layout, element Element, awaited bool) Request {
	e := s.Team.e
	o := e.requests.allocate()
	o.packer, o.element = e.newPacker(dst, l, element.size()), element
	r := e.requests.newRequest(o)
	s.postReceive(o, tag, awaited)
	return r
}

func (el Element) getType() arith.Type { return arith.Type(el >> 56) }
