package ofi

import (
	"fmt"

	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/internal/wire"
)

// receiver puts packets in order, and turns them into frames.
type receiver struct {
	// window has the packets from consumed to arrived, and those that have overtaken others.
	window            [windowSize]*buffer
	consumed, arrived uint32
	// reported is the count of consumed packets in the latest numbered packet to the peer.
	reported uint32
	// current is the packet that is being read, or nil. It counts as consumed.
	current *buffer
	// unread is its remainder. It belongs to the receive half.
	unread []byte
	// owesAck is set if the sender has requested an acknowledgment of current.
	owesAck bool
	// queuedAck is the acknowledgment in the link's backlog, or nil. A peer that accepts no packet can cause only this one.
	queuedAck *buffer
	// hasProgressRequest is set until Next has reported it, by a progressPacket or a fragment of this end's RMA.
	hasProgressRequest bool
}

// onPacket handles a packet, and reports whether the link has kept it.
func (l *fabricLink) onPacket(h packetHeader, b *buffer) bool {
	l.acknowledge(h.acknowledged)
	r := &l.receiver
	entry := &r.window[h.sequence%windowSize]
	if h.kind&ackRequested != 0 && int32(h.sequence-r.consumed) < 0 {
		l.sendAck() // the first has been lost
	}
	if h.kind == ackPacket || h.sequence-r.consumed >= windowSize || *entry != nil || l.err != nil {
		return false
	}
	*entry = l.domain.holdPacket(b)
	if h.sequence != r.arrived {
		return true
	}
	for r.arrived-r.consumed < windowSize && r.window[r.arrived%windowSize] != nil {
		// These must be served even while the engine reads nothing, as when a handler runs.
		switch packet := r.window[r.arrived%windowSize].bytes; packetKind(packet[0]) &^ ackRequested {
		case leasePacket:
			l.onLeasePacket(packet[packetHeaderSize:])
		case readerPacket:
			l.onReaderPacket(packet[packetHeaderSize:])
		}
		r.arrived++
	}
	l.control.hasArrival = true
	if !l.control.isPolling {
		l.startPolling()
	}
	if l.control.hasPeerClosed {
		l.checkFinalPacket()
	}
	l.provider.events.notify(l)
	return true
}

// hasEvent reports whether Next has something to do, other than receiver.unread.
func (l *fabricLink) hasEvent() bool {
	r := &l.receiver
	return r.consumed != r.arrived || !l.rma.finished.Empty() || r.hasProgressRequest || l.err != nil
}

// Next implements transport.Link.
func (l *fabricLink) Next() (wire.Header, []byte) {
	r := &l.receiver
	if len(r.unread) == 0 {
		l.provider.mu.Lock()
		event := l.loadPacket()
		r.hasProgressRequest = r.hasProgressRequest && event != progressEvent
		l.provider.mu.Unlock()
		if len(r.unread) == 0 {
			return wire.Header{Meta: event}, nil
		}
	}
	h, body, rest, ok := wire.ParseFrame(r.unread)
	r.unread = rest
	if !ok {
		l.provider.mu.Lock()
		defer l.provider.mu.Unlock()
		l.setFailed(fmt.Errorf("%w: malformed frame %#x", transport.ErrDisconnected, h.Meta))
		l.dropPackets()
		return wire.Header{Meta: uint64(wire.LinkFailed)}, nil
	}
	return h, body
}

// Receive implements transport.Link.
func (l *fabricLink) Receive() bool {
	r := &l.receiver
	if len(r.unread) > 0 {
		return true
	}
	l.provider.mu.Lock()
	defer l.provider.mu.Unlock()
	return l.loadPacket() != 0 || len(r.unread) > 0
}

// progressEvent is the Meta by which Next reports a progressPacket.
const progressEvent = uint64(wire.RMACompletion) | uint64(wire.NeedsProgress)<<16

// loadPacket makes the next packet with frames receiver.unread, unless it returns the Meta of another event for Next to report.
func (l *fabricLink) loadPacket() (event uint64) {
	r := &l.receiver
	l.finishPacket()
	if !l.hasEvent() {
		l.sender.burstLength = 0
		l.domain.poll()
	}
	for {
		switch {
		case !l.rma.finished.Empty():
			return uint64(wire.RMACompletion)
		case r.hasProgressRequest:
			return progressEvent
		case r.consumed != r.arrived:
		case l.err != nil:
			return uint64(wire.LinkFailed)
		default:
			return 0
		}
		if r.unread = l.consumePacket(); len(r.unread) > 0 {
			return 0
		}
		l.finishPacket()
	}
}

// consumePacket makes the next packet receiver.current, and returns its frames.
func (l *fabricLink) consumePacket() []byte {
	r := &l.receiver
	entry := &r.window[r.consumed%windowSize]
	r.current, *entry = *entry, nil
	r.consumed++
	kind := packetKind(r.current.bytes[0])
	r.owesAck = kind&ackRequested != 0
	switch kind &^ ackRequested {
	case framePacket:
		return r.current.bytes[packetHeaderSize:]
	case progressPacket:
		r.hasProgressRequest = true
	}
	return nil
}

// finishPacket releases receiver.current.
func (l *fabricLink) finishPacket() {
	r := &l.receiver
	if r.current == nil {
		return
	}
	l.domain.releasePacket(r.current)
	r.current = nil
	if r.owesAck && r.reported != r.consumed {
		l.sendAck()
	}
}

func (l *fabricLink) sendAck() {
	if l.err != nil {
		return
	}
	if c := &l.control; !c.isPolling {
		// No acknowledgment is sent again, but if this one is lost, the idleFrame that follows has the same count.
		c.hasArrival = true
		l.startPolling()
	}
	r := &l.receiver
	h := packetHeader{kind: ackPacket, token: l.peerToken, acknowledged: r.consumed}
	if r.queuedAck != nil {
		h.put(r.queuedAck.bytes)
		return
	}
	b, err := l.domain.small.get(forPacket)
	if err != nil {
		l.failLocally(err, 0)
		return
	}
	b.bytes = b.bytes[:packetHeaderSize]
	h.put(b.bytes)
	l.post(b)
	if b.isQueued {
		r.queuedAck = b
	}
}

// dropPackets releases all that a link that has ended holds.
func (l *fabricLink) dropPackets() {
	r := &l.receiver
	l.finishPacket()
	for i, b := range r.window {
		if b != nil {
			l.domain.releasePacket(b)
			r.window[i] = nil
		}
	}
	r.consumed = r.arrived
}

// Fill implements transport.Link.
func (*fabricLink) Fill([]byte) int { return 0 }
