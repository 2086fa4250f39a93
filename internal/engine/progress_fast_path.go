package engine

import (
	"context"

	"github.com/weft/weft/internal/arith"
	"github.com/weft/weft/internal/cacheline"
	"github.com/weft/weft/internal/flowcontrol"
	"github.com/weft/weft/internal/ordered"
	"github.com/weft/weft/internal/wire"
)

// When the engine has nothing else to do, a blocking call first polls its link by itself. If the frame is there or comes
// soon, the call needs no op and no progress iteration: 1.2 times faster for pingpong and am-pingpong of 8 bytes.

const (
	// fastPathPolls is how often the link is polled.
	fastPathPolls = 32
	// One call in fastPathInterval takes the ordinary path, so that the other links do not starve.
	fastPathInterval = 16
)

// enterFastPath reports whether the caller may read a frame from c by itself, and counts that as a progress iteration.
func (e *Engine) enterFastPath(c *conn) bool {
	if !c.active || !c.caps.CheapPoll || e.waiters.hasProgressOwner || e.handlers.running || e.inbound.hasDeferredWork ||
		e.links.hasUnsentFrames() || c.isReceiving || e.trace != nil || (e.links.iteration+1)%fastPathInterval == 0 {
		return false
	}
	e.ticker.markPolled()
	e.links.iteration++
	return true
}

// spinForFrame follows a poll of c that found nothing, and polls a few times more.
func (e *Engine) spinForFrame(c *conn) (h wire.Header, body []byte) {
	for polls := 0; h.Meta == 0 && polls < fastPathPolls && e.backoff.MaySpin() && !e.mu.isContended(); polls++ {
		cacheline.Pause()
		h, body = c.link.Next()
	}
	return h, body
}

// onFastPathFrame handles a frame outside a progress iteration.
func (e *Engine) onFastPathFrame(c *conn, h wire.Header, body []byte) {
	ordered.AnnotateAcquire()
	e.links.markReceived(c)
	if h.Kind() == wire.Short && h.Channel() > wire.CollectiveChannel {
		c.traffic.CountReceived(len(body))
		e.onShortAM(c, h, body)
	} else {
		e.countReceived(c, h, body)
		e.dispatchFrame(c, h, body)
	}
	if e.links.needsFlush {
		e.flushSendQueues(keepLock)
	}
}

// getOnlySender returns the member from which a wildcard receive may expect its message, or nil.
func (t *Team) getOnlySender() *Member {
	if active := t.e.links.active; len(active) == 1 && active[0].member != nil && active[0].member.team == t && t.failedMember == nil {
		return active[0].member
	}
	return nil
}

// awaitsNextFrame reports whether a receive from m would be the only one, and has no message to match but the link's next.
func (s *Source) awaitsNextFrame(m *Member) bool {
	q := &s.Team.queues[wire.TaggedChannel]
	return s.Channel == wire.TaggedChannel && m.conn.open && !m.closed && s.Team.err == nil && q.messages.Empty() && q.receives.Empty()
}

// isShortMessage reports whether h, a frame of its connection, is a short tagged message from m.
func (m *Member) isShortMessage(h wire.Header) bool {
	return h.Kind() == wire.Short && h.Channel() == wire.TaggedChannel && h.Route == m.conn.route && m.conn.member == m
}

// Recv receives a message into dst, which has count elements.
func (s *Source) Recv(ctx context.Context, tag uint64, dst []byte, count int, element Element) (Result, error) {
	t, m := s.Team, s.Member
	e := t.e
	e.mu.lock()
	if m == nil {
		m = t.getOnlySender()
	}
	var h wire.Header
	var body []byte
	if m != nil && s.awaitsNextFrame(m) && e.enterFastPath(m.conn) {
		c, pattern := m.conn, s.getPattern(tag)
		h, body = c.link.Next()
		if h.Meta == 0 {
			h, body = e.spinForFrame(c)
		}
		if m.isShortMessage(h) && pattern.Matches(m.rank, h.Word) && element.accepts(arith.Type(h.Aux())) &&
			(len(body) == len(dst) || len(body) < len(dst) && len(body)%element.size() == 0) {
			ordered.AnnotateAcquire()
			if len(body) < len(dst) {
				count = len(body) / element.size()
			}
			cacheline.CopyShort(dst, body)
			e.links.markReceived(c)
			c.traffic.CountReceived(len(body))
			e.releaseCredit(c, wire.TaggedChannel, flowcontrol.FrameCost+len(body))
			e.unlockAndHandOff()
			return Result{m.rank, h.Word, count}, nil
		}
	}
	o := s.newReceive(tag, dst, count, element, true).op
	if h.Meta != 0 {
		e.onFastPathFrame(m.conn, h, body)
	}
	result, err := e.waitForOp(ctx, o)
	e.unlockAndHandOff()
	return result, err
}

// tryAwait reports whether done is true at once, or after one frame on the only active link.
func (e *Engine) tryAwait(done func() bool) bool {
	inCallback := true
	defer e.stopIfUnwinding(&inCallback)
	satisfied := done()
	inCallback = false
	if satisfied || len(e.links.active) != 1 || e.links.active[0].inBurst || !e.enterFastPath(e.links.active[0]) {
		return satisfied
	}
	c := e.links.active[0]
	h, body := c.link.Next()
	if h.Meta == 0 {
		h, body = e.spinForFrame(c)
	}
	if h.Meta == 0 {
		return false
	}
	e.onFastPathFrame(c, h, body)
	inCallback = true
	satisfied = done()
	inCallback = false
	return satisfied
}
