package ofi

import (
	"errors"
	"fmt"
	"time"

	"github.com/weft/weft/internal/poller"
	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/internal/wire"
)

// The TCP connection of the handshake stays open as the link's control connection. It reports the exit of the peer, which
// no provider does. It is also a doorbell: a provider may have no descriptor, or lose a wake-up, so an end polls on a timer until
// no packet has arrived for idleTimeout. It then sends idleFrame, and the peer sends wakeFrame with whatever it sends next.
// An end that can rely on its descriptor waits for longIdleTimeout, since that costs nothing, and the two frames cost more than a packet.
//
// idleFrame has the count of packets that have arrived, so it also shows a loss. Only a peer that is running sends it.
// A link therefore fails if the fabric delivers nothing for the keep-alive timeout, and never because the peer is stopped.
const (
	// idleFrame has the counts of arrived and of consumed packets in the halves of its word.
	idleFrame = wire.CreditRequest
	// wakeFrame has 1 in its word if packets may be missing, so that the peer waits only for idleTimeout.
	wakeFrame = wire.Wakeup
	// closeFrame has the count of sent packets.
	closeFrame = wire.Disconnect

	idleTimeout, longIdleTimeout = 100 * time.Millisecond, 3 * time.Second
	// A frame answers a frame or a packet of this end, so a correct peer never has maxControlFrames waiting.
	maxControlFrames = 16 * windowSize
)

// controlState is the state of a link's control connection.
type controlState struct {
	// link is nil during the handshake.
	link       transport.Link
	descriptor int
	// isPolling is cleared when this end sends idleFrame, and isPeerPolling when it has nothing to send after the peer's.
	isPolling, isPeerPolling bool
	// isReportDue is set if the peer needs this end's next idleFrame soon, and awaitsReport if this end has asked for the peer's.
	isReportDue, awaitsReport bool
	// hasArrival is set by a packet that is in order. The progress loop turns that into lastArrival.
	hasArrival  bool
	lastArrival time.Time
	// reportedArrivals is from the latest idleFrame. It has missed packets, and not changed, for stallDuration.
	reportedArrivals         uint32
	stallDuration, keepAlive time.Duration
	// hasPeerClosed is set by closeFrame, which gives finalCount.
	hasPeerClosed bool
	finalCount    uint32
	// hasEnded is set once the connection has ended.
	hasEnded bool
}

// attachControl makes control, a TCP link, the control connection.
func (l *fabricLink) attachControl(control transport.Link) error {
	c, events := &l.control, &l.provider.events
	c.link, c.descriptor = control, control.Capabilities().Descriptor
	events.byControl[c.descriptor] = l
	if err := events.controls.Watch(c.descriptor, poller.WhileReadable); err != nil {
		return err
	}
	// TLS may hold a frame already, which causes no event.
	l.readControl()
	return nil
}

func (l *fabricLink) closeControl() error {
	c, events := &l.control, &l.provider.events
	if c.link == nil {
		return nil
	}
	events.controls.Unwatch(c.descriptor)
	delete(events.byControl, c.descriptor)
	return c.link.Close()
}

// sendControl cannot get WouldBlock: a peer that does not read the connection causes at most one frame of each kind.
func (l *fabricLink) sendControl(kind wire.Kind, word uint64) {
	if control := l.control.link; control != nil && l.err == nil {
		control.Send(wire.Header{Meta: uint64(kind), Word: word}, nil)
		control.Flush()
	}
}

func (l *fabricLink) readControl() {
	c := &l.control
	for count := 0; l.err == nil; count++ {
		if count == maxControlFrames {
			l.setFailed(fmt.Errorf("%w: the peer has sent %d control frames at once", transport.ErrDisconnected, count))
			break
		}
		switch h, _ := c.link.Next(); h.Kind() {
		case wire.None:
			return
		case idleFrame:
			l.onPeerIdle(uint32(h.Word), uint32(h.Word>>32))
		case wakeFrame:
			c.hasArrival, c.isReportDue = true, c.isReportDue || h.Word != 0
			l.startPolling()
		case closeFrame:
			c.hasPeerClosed, c.isReportDue, c.finalCount = true, true, uint32(h.Word)
			l.startPolling()
			l.checkFinalPacket()
		case wire.LinkFailed:
			c.hasEnded = true
			l.domain.drain() // for what the peer delivered before it exited
			l.setFailed(c.link.Err())
		default:
			l.setFailed(fmt.Errorf("%w: unexpected control frame %#x", transport.ErrDisconnected, h.Meta))
		}
	}
	l.provider.events.controls.Unwatch(c.descriptor)
}

func (l *fabricLink) sendDisconnect() {
	l.control.isPeerPolling = true
	l.provider.progress.add(l)
	l.sendControl(closeFrame, uint64(l.sender.sent))
}

// checkFinalPacket ends the link once the last packet of a peer that has closed has arrived.
func (l *fabricLink) checkFinalPacket() {
	if l.receiver.arrived == l.control.finalCount {
		l.setFailed(transport.ErrDisconnected)
	}
}

func (l *fabricLink) startPolling() {
	l.control.isPolling = true
	l.provider.progress.add(l)
}

// wakePeer precedes each operation.
func (l *fabricLink) wakePeer() {
	if !l.control.isPeerPolling {
		l.sendWakeFrame(0)
	}
}

// requestReport has the peer say soon which packets have arrived.
func (l *fabricLink) requestReport() {
	if !l.control.awaitsReport && l.err == nil {
		l.control.awaitsReport = true
		l.sendWakeFrame(1)
	}
}

func (l *fabricLink) sendWakeFrame(word uint64) {
	l.control.isPeerPolling = true
	l.provider.progress.add(l)
	l.sendControl(wakeFrame, word)
}

// checkIdle sends idleFrame if it is due, and returns the time until it must be called again.
func (l *fabricLink) checkIdle(now time.Time) time.Duration {
	c, timeout := &l.control, longIdleTimeout
	if c.isReportDue || !l.domain.hasReliableDescriptor() {
		timeout = idleTimeout
	}
	if c.hasArrival {
		c.hasArrival, c.lastArrival = false, now
	}
	if !c.isPolling || c.link == nil {
		return timeout
	}
	if remaining := timeout - now.Sub(c.lastArrival); remaining > 0 {
		return remaining
	}
	c.isPolling, c.isReportDue = false, false
	l.sendControl(idleFrame, uint64(l.receiver.arrived)|uint64(l.receiver.consumed)<<32)
	return timeout
}

func (l *fabricLink) onPeerIdle(arrived, consumed uint32) {
	c, s := &l.control, &l.sender
	c.isPeerPolling, c.awaitsReport = false, false
	l.acknowledge(consumed)
	isMissingPackets := arrived != s.sent
	if isMissingPackets || !l.backlog.Empty() || l.rma.usedWindow > 0 {
		l.requestReport()
	}
	if !isMissingPackets || arrived != c.reportedArrivals {
		c.reportedArrivals, c.stallDuration = arrived, 0
		return
	}
	// Frames are counted, not timed, so that time during which either process was stopped does not count.
	c.stallDuration += idleTimeout
	if c.stallDuration < c.keepAlive {
		l.retransmit(arrived)
		return
	}
	cause := fmt.Errorf("the peer is running, but has received no packet for %v", c.stallDuration)
	l.failLocally(errors.Join(cause, l.getSendFailure()), c.stallDuration)
}
