package multipath

import (
	"slices"
	"sync/atomic"

	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/internal/wire"
)

type memberState int32

const (
	// A member is joining until its first acknowledgment, and stalled from a silence until its next.
	joining memberState = iota
	stalled
	healthy
)

// member is one link of a bond.
type member struct {
	link         transport.Link
	capabilities transport.Capabilities
	id           uint64
	path         int
	state        atomic.Int32
	// isEssential means that the bond cannot outlive it, and isWatched that the environment has its descriptor.
	isEssential, isWatched bool

	// The receive half publishes these for the send half. needsAck asks it to report arrivedCount and hasDiscarded to the peer.
	peerAckedCount, arrivedCount atomic.Uint64
	needsAck, hasDiscarded       atomic.Bool
	// ackOffset is the receiver's field of that name.
	ackOffset *atomic.Uint64

	memberSender
	memberReceiver
	memberHealth
	memberRMA
}

// memberSender belongs to the send half.
type memberSender struct {
	// sendOffset is the offset that the peer assumes for the member's next frame.
	sendOffset uint64
	// queue has the blocks that the link has not taken in full. isAnnounced is set once the first one's StreamOffset has left.
	queue       []*block
	isAnnounced bool
	// control has the PathClose frames to send.
	control                 []wire.Header
	needsProbe, isUnflushed bool
	// Each request for an acknowledgment adds 1 and the size of its stripe to requestedCount. The peer has echoed ackedCount.
	requestedCount, ackedCount uint64
	// frameLoad counts the stripes from their assignment to their acknowledgment.
	frameLoad   load
	queuedBytes int
}

func newMember(link transport.Link, id uint64, path int) *member {
	m := &member{link: link, capabilities: link.Capabilities(), id: id, path: path}
	m.rma, _ = link.(transport.RMA)
	return m
}

func (m *member) getState() memberState      { return memberState(m.state.Load()) }
func (m *member) setState(state memberState) { m.state.Store(int32(state)) }
func (m *member) isHealthy() bool            { return m.getState() == healthy }

// selectPrimary returns the member for short frames: the oldest on the best path, among the healthy ones if there are any.
func selectPrimary(members []*member) (best *member) {
	for _, m := range members {
		if best == nil || m.isHealthy() && (!best.isHealthy() || m.path < best.path) {
			best = m
		}
	}
	return best
}

func (m *member) hasOutput() bool {
	return m.isUnflushed || m.needsProbe || len(m.queue)+len(m.control) > 0 || m.needsAck.Load()
}

func (m *member) send(h wire.Header, body []byte) bool {
	result := m.link.Send(h, body)
	m.isUnflushed = m.isUnflushed || result == transport.Buffered
	return result != transport.WouldBlock
}

// seek makes offset that of the member's next frame, and reports false if the link would block.
func (m *member) seek(offset uint64) bool {
	if m.sendOffset != offset && !m.send(wire.Header{Meta: uint64(wire.StreamOffset) | wire.More, Word: offset}, nil) {
		return false
	}
	m.sendOffset = offset
	return true
}

// requestAck is seek, and has the peer acknowledge the next size bytes of the stream once they have arrived.
func (m *member) requestAck(offset uint64, size int) bool {
	count := m.requestedCount + 1 + uint64(size)
	if !m.send(wire.Header{Meta: uint64(wire.StreamOffset) | wire.More, Route: count, Word: offset}, nil) {
		return false
	}
	m.sendOffset, m.requestedCount = offset, count
	return true
}

// transmit gives the link as much output as it takes. It touches no other member, so several may run in parallel.
func (m *member) transmit() {
	if m.needsAck.Swap(false) {
		m.sendAck()
	}
	for len(m.control) > 0 && m.send(m.control[0], nil) {
		m.control = slices.Delete(m.control, 0, 1)
	}
	// Inside a stripe, a probe would replace the stripe's request.
	if m.needsProbe && !m.isAnnounced {
		m.needsProbe = !m.requestAck(m.sendOffset, 0)
	}
	for len(m.queue) > 0 && m.transmitBlock(m.queue[0]) {
		m.dequeue(m.queue[0])
	}
	if m.isUnflushed {
		m.isUnflushed = !m.link.Flush()
	}
}

func (m *member) sendAck() {
	var aux uint16
	if m.hasDiscarded.Swap(false) {
		aux = wire.Discarded
	}
	if m.send(wire.Header{Meta: wire.Meta(wire.StreamAck, 0, aux) | wire.More, Route: m.arrivedCount.Load(), Word: m.ackOffset.Load()}, nil) {
		return
	}
	if aux == wire.Discarded {
		m.hasDiscarded.Store(true)
	}
	m.needsAck.Store(true)
}

// transmitBlock reports whether the link has taken the rest of b.
func (m *member) transmitBlock(b *block) bool {
	if b.isStripe && !m.isAnnounced {
		if !m.requestAck(b.start, b.getSize()) {
			return false
		}
		m.isAnnounced, m.needsProbe = true, false
		m.queuedBytes -= b.getSize()
	}
	for !b.isConsumed() {
		h, body := b.peekFrame()
		if !m.seek(b.cursorOffset) || !m.send(h, body) {
			return false
		}
		b.skipFrame(h, body)
		m.sendOffset = b.cursorOffset
	}
	return true
}

func (m *member) enqueue(b *block) {
	b.member, b.isQueued = m, true
	m.queue = append(m.queue, b)
	if b.isStripe {
		m.queuedBytes += b.getSize()
	}
}

// dequeue removes b, which may be partly sent. The next request for an acknowledgment then replaces that of b.
func (m *member) dequeue(b *block) {
	index := slices.Index(m.queue, b)
	if index == 0 && m.isAnnounced {
		m.isAnnounced = false
	} else if b.isStripe {
		m.queuedBytes -= b.getSize()
	}
	m.queue = slices.Delete(m.queue, index, index+1)
	b.isQueued = false
	m.updateFrameLoad()
}

func (m *member) updateFrameLoad() {
	m.frameLoad.pendingBytes = m.queuedBytes + int(m.requestedCount-m.ackedCount)
}
