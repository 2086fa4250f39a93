package engine

import (
	"time"

	"github.com/weft/weft/internal/arith"
	"github.com/weft/weft/internal/flowcontrol"
	"github.com/weft/weft/internal/ordered"
	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/internal/wire"
)

// A direct send gives a short frame to the link with only the connection's send half locked, so senders to different peers
// share no lock. The engine allows it for a member and a channel after an ordinary send has passed its checks, and
// withdraws that whenever a check could fail or a flush must count the next send.

// allowDirect follows a send on a channel that has been checked and counted.
func (m *Member) allowDirect(channel wire.Channel) {
	if m.e.trace == nil && m.team.err == nil && !m.closed && !m.amRejected {
		ordered.StoreRelease(&m.directChannels, m.directChannels|1<<channel)
	}
}

// forbidDirect takes effect before the next frame that the engine sends to m.
func (m *Member) forbidDirect(channel wire.Channel) {
	ordered.StoreRelease(&m.directChannels, m.directChannels&^(1<<channel))
}

// forbidAllDirect takes effect at once.
func (m *Member) forbidAllDirect() {
	if m.directChannels != 0 {
		ordered.StoreRelease(&m.directChannels, 0)
		m.conn.waitForSenders()
	}
}

// maySendDirect reports whether a frame may leave now. The caller holds the send half.
func (m *Member) maySendDirect(channel wire.Channel, cost int) bool {
	vc := &m.conn.channels[channel]
	return ordered.LoadAcquire(&m.directChannels)>>(channel&63)&1 != 0 && vc.credit.Has(cost) &&
		ordered.LoadAcquire(&vc.orderedCount)|ordered.LoadAcquire(&m.conn.isEngineWaiting) == 0
}

// TrySendShort makes a direct send of a short message, or of a short active message with no header. If that is not
// possible it does nothing, and returns the zero Request. It needs no lock. This is the whole path of most
// messages, so it repeats trySendDirect for speed: in one function, with no register spills around its one call.
func (m *Member) TrySendShort(channel wire.Channel, word uint64, payload []byte, elementType arith.Type) Request {
	c, cost := m.conn, flowcontrol.FrameCost+len(payload)
	if len(payload) > wire.MaxInline {
		return Request{}
	}
	c.sendMu.lock()
	if !m.maySendDirect(channel, cost) {
		c.sendMu.unlock()
		return Request{}
	}
	c.channels[channel].credit.Spend(cost)
	c.directTraffic.CountSent(len(payload))
	if channel == wire.AMChannel {
		c.markAwaitsResponse()
	}
	ordered.AnnotateRelease()
	result := c.link.Send(wire.Header{Meta: wire.Meta(wire.Short, channel, uint16(elementType)), Route: m.route, Word: word}, payload)
	if result != transport.Sent {
		return m.finishDirect(channel, cost, cost-flowcontrol.FrameCost, result)
	}
	c.sendMu.unlock()
	return Succeeded()
}

// trySendDirect is TrySendShort for any frame. Its body is header and payload, of which size bytes count as traffic.
func (m *Member) trySendDirect(h wire.Header, header []byte, payload [][]byte, cost, size int) Request {
	c := m.conn
	if !m.lockForDirect(h.Channel(), cost, size) {
		return Request{}
	}
	// The header is always copied here, so that it never escapes to the heap.
	var body []byte
	if len(header) == 0 && len(payload) == 1 {
		body = payload[0]
	} else {
		c.scratch = gather(append(c.scratch[:0], header...), payload)
		body = c.scratch
	}
	ordered.AnnotateRelease()
	return m.unlockAfterDirect(h.Channel(), cost, size, c.link.Send(h, body))
}

// lockForDirect takes the send half and cost of credit for a direct send of size bytes, unless it reports that none is possible.
func (m *Member) lockForDirect(channel wire.Channel, cost, size int) bool {
	c := m.conn
	c.sendMu.lock()
	if !m.maySendDirect(channel, cost) {
		c.sendMu.unlock()
		return false
	}
	c.channels[channel].credit.Spend(cost)
	c.directTraffic.CountSent(size)
	if channel == wire.AMChannel {
		c.markAwaitsResponse()
	}
	return true
}

// unlockAfterDirect follows lockForDirect, with the link's result.
func (m *Member) unlockAfterDirect(channel wire.Channel, cost, size int, result transport.SendResult) Request {
	if result != transport.Sent {
		return m.finishDirect(channel, cost, size, result)
	}
	m.conn.sendMu.unlock()
	return Succeeded()
}

// finishDirect follows a frame that the link has buffered or refused. It releases the send half.
func (m *Member) finishDirect(channel wire.Channel, cost, size int, result transport.SendResult) Request {
	e, c := m.e, m.conn
	if result == transport.WouldBlock {
		c.channels[channel].credit.Refund(cost)
		c.directTraffic.UncountSent(size)
		c.sendMu.unlock()
		return Request{}
	}
	ordered.StoreRelease(&c.bufferedCount, c.bufferedCount+1)
	wasScheduled := c.isFlushScheduled
	c.isFlushScheduled = true
	c.sendMu.unlock()
	if !wasScheduled {
		e.mu.lock()
		e.links.markBuffered(c)
		e.unlockAndHandOff()
	}
	return e.requests.newRequest(&e.requests.bufferedSend)
}

// A link coalesces a burst of direct sends. To flush it from a goroutine that polls beside the sender would undo that, so
// it is flushed when a caller begins to wait, after handlers have run, at a tick, or once the sends have paused.

// sendPause is longer than the gap between the sends of a burst, and shorter than a write.
const sendPause = 3 * time.Microsecond

// bufferedLinks holds the connections whose links have buffered direct sends.
type bufferedLinks struct {
	conns []*conn
	// lastCount is the sum of their bufferedCount at the time checkedAt.
	lastCount uint64
	checkedAt time.Duration
}

func (s *linkSet) markBuffered(c *conn) {
	if !c.isBuffered {
		c.isBuffered = true
		s.buffered.conns = append(s.buffered.conns, c)
		s.ticker.requireTick()
	}
	s.activate(c)
}

// scheduleBufferedFlush has the next flush of the send queues include the buffered direct sends.
func (s *linkSet) scheduleBufferedFlush() {
	if len(s.buffered.conns) > 0 {
		s.moveBufferedToSending()
	}
}

func (s *linkSet) moveBufferedToSending() {
	for _, c := range s.buffered.conns {
		c.isBuffered = false
		s.markUnflushed(c)
	}
	clear(s.buffered.conns)
	s.buffered.conns = s.buffered.conns[:0]
}

// scheduleFlushIfPaused is scheduleBufferedFlush if there has been no direct send for sendPause, and reports whether it was.
func (s *linkSet) scheduleFlushIfPaused(now time.Duration) bool {
	b := &s.buffered
	if len(b.conns) == 0 || now-b.checkedAt < sendPause {
		return false
	}
	count, isSending := uint64(0), false
	for _, c := range b.conns {
		count += ordered.LoadAcquire(&c.bufferedCount)
		isSending = isSending || c.sendMu.isHeld()
	}
	isPaused := count == b.lastCount && !isSending
	b.lastCount, b.checkedAt = count, now
	if isPaused {
		s.moveBufferedToSending()
	}
	return isPaused
}
