package engine

import (
	"github.com/weft/weft/internal/arith"
	"github.com/weft/weft/internal/cacheline"
	"github.com/weft/weft/internal/flowcontrol"
	"github.com/weft/weft/internal/layout"
	"github.com/weft/weft/internal/ordered"
	"github.com/weft/weft/internal/wire"
)

// The eager protocol sends a payload without asking the receiver, whose credit guarantees that it can buffer it.
// Up to wire.MaxInline bytes travel in one Short frame, which this file receives. Up to EagerLimit travel
// as an Eager frame and Data frames, which rendezvous.go receives like a transfer that needs no CTS.

// tryDeliverInOrder is onShortMessage for a message that fills the oldest receive, as most do: 1.3 times faster for a stream of
// 8 bytes. Otherwise it does nothing, and reports false.
func (e *Engine) tryDeliverInOrder(c *conn, h wire.Header, payload []byte) bool {
	m := c.member
	if h.Route != c.route || m == nil {
		return false
	}
	receives := &m.team.queues[h.Channel()&1].receives
	o := receives.Oldest()
	if o == nil || !o.entry.Matches(m.rank, h.Word) || len(o.buf) != len(payload) || o.waiter != nil || o.flags != 0 ||
		o.packer != nil || !o.element.accepts(arith.Type(h.Aux())) {
		return false
	}
	receives.RemoveOldest()
	e.requests.postedCount--
	dst := o.buf
	o.result.From, o.result.Tag, o.stage, o.buf = m.rank, h.Word, finished, nil
	cacheline.CopyShort(dst, payload)
	ordered.StoreRelease(&o.state, o.state-active+done)
	e.releaseCredit(c, h.Channel()&1, flowcontrol.FrameCost+len(payload))
	return true
}

func (e *Engine) onShortMessage(c *conn, h wire.Header, payload []byte) {
	cost := flowcontrol.FrameCost + len(payload)
	if m := e.getSender(c, h); m != nil {
		o := e.takeMatchingReceive(h.Channel(), messageInfo{m, h.Word, len(payload), arith.Type(h.Aux())})
		if o == nil || o.flags&isClaim != 0 {
			e.bufferShortMessage(m, h, payload, o)
			return
		}
		if o.packer != nil {
			layout.Prefetch(payload)
			o.packer.view.Unpack(payload)
		} else {
			copy(o.buf, payload)
		}
		e.completeOp(o)
	}
	e.releaseCredit(c, h.Channel(), cost)
}

// bufferShortMessage keeps a message that no receive has matched. claim is the claim that has, or nil.
func (e *Engine) bufferShortMessage(m *Member, h wire.Header, payload []byte, claim *op) {
	transfer := e.newInbound(m.conn, m, h, flowcontrol.FrameCost+len(payload))
	if transfer == nil {
		if claim != nil {
			e.failOp(claim, m.wrapPeerError(m.conn.err))
		}
		return
	}
	e.bufferPayload(transfer, payload)
	e.giveToReceive(transfer, claim)
}
