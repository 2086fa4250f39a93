package ofi

import (
	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/internal/wire"
	"github.com/weft/weft/ofi/internal/fabric"
)

const (
	// After coalesceThreshold consecutive packets, short frames are coalesced up to coalesceSize bytes.
	coalesceThreshold = 3
	coalesceSize      = 32 << 10
	// windowReserve is the most of the window that one frame can take.
	windowReserve = 16
	// ackInterval is the part of the window after which an acknowledgment is requested.
	ackInterval = windowSize / 4
)

// sender turns frames into packets.
type sender struct {
	// open is the packet that is being filled, or nil.
	open *buffer
	// The packets from acknowledged to sent are in window. Their cost, with that of open, is usedWindow.
	window             [windowSize]*buffer
	sent, acknowledged uint32
	usedWindow         int
	// unrequestedCost is that of the packets since the last with ackRequested.
	unrequestedCost int
	// burstLength counts the packets since the last poll or Flush.
	burstLength int
	// isBlocked is set when Send returns WouldBlock.
	isBlocked bool
	// lastFailure is the latest error of a send, for the message if the link fails.
	lastFailure fabric.Status
}

func (l *fabricLink) hasSpace() bool { return l.sender.usedWindow+windowReserve <= windowSize }

// getSendFailure returns the latest error of a send, or nil.
func (l *fabricLink) getSendFailure() error {
	return l.domain.endpoint.NewError("a send has failed", l.sender.lastFailure)
}

// Send implements transport.Link.
func (l *fabricLink) Send(h wire.Header, body []byte) transport.SendResult {
	l.provider.mu.Lock()
	result := l.send(h, body)
	l.provider.mu.Unlock()
	return result
}

func (l *fabricLink) send(h wire.Header, body []byte) transport.SendResult {
	s := &l.sender
	if !l.hasSpace() {
		l.flushPacket()
		l.domain.poll()
		s.isBlocked = l.err == nil && !l.hasSpace()
		if s.isBlocked {
			return transport.WouldBlock
		}
	}
	mayCoalesce := h.Meta&wire.More != 0 || s.burstLength >= coalesceThreshold
	for {
		if l.err != nil || s.open == nil && !l.openPacket(len(body), mayCoalesce) {
			return transport.Sent
		}
		space := min(cap(s.open.bytes), l.packetSize) - len(s.open.bytes) - wire.HeaderSize
		if len(body) <= space {
			break
		}
		if space > 0 && h.Kind() == wire.Data {
			s.appendFrame(h, body[:space])
			body = body[space:]
		}
		l.sendPacket(framePacket)
	}
	s.appendFrame(h, body)
	if mayCoalesce && len(s.open.bytes) < coalesceSize {
		return transport.Buffered
	}
	l.sendPacket(framePacket)
	if !l.backlog.Empty() {
		return transport.Buffered
	}
	return transport.Sent
}

// openPacket starts a packet for a frame body of size bytes, or fails the link and reports false.
func (l *fabricLink) openPacket(size int, expectsMore bool) bool {
	pool := &l.domain.small
	if expectsMore || size > wire.MaxBody {
		pool = &l.domain.large
	}
	b, err := pool.get(forPacket)
	if err != nil {
		l.failLocally(err, 0)
		return false
	}
	b.bytes = b.bytes[:packetHeaderSize]
	s := &l.sender
	s.open = b
	s.usedWindow += b.cost
	s.unrequestedCost += b.cost
	return true
}

func (s *sender) appendFrame(h wire.Header, body []byte) {
	b := s.open
	start := len(b.bytes)
	b.bytes = b.bytes[:start+wire.HeaderSize+len(body)]
	frame := b.bytes[start:]
	h.WithSize(len(body)).Put(frame)
	copy(frame[wire.HeaderSize:], body)
}

// sendPacket sends the open packet.
func (l *fabricLink) sendPacket(kind packetKind) {
	s := &l.sender
	if s.unrequestedCost >= ackInterval {
		kind |= ackRequested
		s.unrequestedCost = 0
	}
	b := s.open
	packetHeader{kind, l.peerToken, s.sent, l.receiver.consumed}.put(b.bytes)
	l.receiver.reported, b.isRetained = l.receiver.consumed, true
	s.window[s.sent%windowSize], s.open = b, nil
	s.sent++
	s.burstLength++
	l.post(b)
}

// trySendMessage sends a packet that holds no frames, and reports false if the window is full or the link has failed.
func (l *fabricLink) trySendMessage(kind packetKind, body []byte) bool {
	s := &l.sender
	if s.open != nil {
		l.sendPacket(framePacket)
	}
	if l.err != nil || !l.hasSpace() || !l.openPacket(len(body), false) {
		return false
	}
	s.open.bytes = append(s.open.bytes, body...)
	l.sendPacket(kind)
	return true
}

// Flush implements transport.Link.
func (l *fabricLink) Flush() bool {
	l.provider.mu.Lock()
	defer l.provider.mu.Unlock()
	l.flushPacket()
	if !l.backlog.Empty() {
		l.domain.poll()
	}
	return l.backlog.Empty() || l.err != nil
}

func (l *fabricLink) flushPacket() {
	if l.sender.open != nil {
		l.sendPacket(framePacket)
	}
	l.sender.burstLength = 0
}

// acknowledge frees the packets before count, unless that is stale.
func (l *fabricLink) acknowledge(count uint32) {
	s := &l.sender
	if count == s.acknowledged || count-s.acknowledged > s.sent-s.acknowledged {
		return
	}
	for ; s.acknowledged != count; s.acknowledged++ {
		entry := &s.window[s.acknowledged%windowSize]
		b := *entry
		*entry, b.isRetained = nil, false
		s.usedWindow -= b.cost
		b.releaseIfUnused()
	}
	if len(l.leases.unsent) > 0 {
		l.sendLeaseMessages()
	}
	if s.isBlocked && l.hasSpace() {
		l.provider.events.notify(l)
	}
}

// retransmit sends the packets from first on again, except for those that are still on their way.
func (l *fabricLink) retransmit(first uint32) {
	s := &l.sender
	for sequence := s.acknowledged; sequence != s.sent; sequence++ {
		if b := s.window[sequence%windowSize]; int32(sequence-first) >= 0 && !b.isPosted && !b.isQueued {
			l.post(b)
		}
	}
}
