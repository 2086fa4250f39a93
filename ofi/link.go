package ofi

import (
	"fmt"
	"slices"
	"time"

	"github.com/weft/weft/internal/list"
	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/internal/wire"
	"github.com/weft/weft/ofi/internal/fabric"
)

const (
	initialWindow = 1 << 20
	// lingerTimeout bounds how long a closed link waits for the peer to read its last packets.
	lingerTimeout = 2 * time.Second
)

// fabricLink is a transport.Link and a transport.RMA. Its provider's lock guards all but receiver.unread.
type fabricLink struct {
	provider *provider
	domain   *domain
	// token is in the packets that this end receives, and peerToken in those that it sends.
	token, peerToken uint64
	peer             fabric.Address
	// packetSize is the longest packet that both ends can handle.
	packetSize int
	// isBonded is set if the link is one of several paths to the peer.
	isBonded bool

	sender   sender
	receiver receiver
	control  controlState
	rma      rmaQueue
	leases   leaseState
	direct   directState
	// backlog holds the operations that the provider has not accepted yet.
	backlog list.List[buffer]

	// err is why the link has ended. Frames that arrived earlier are still delivered.
	err   error
	owner transport.Owner
	// isReady is set while eventSet.ready has the link.
	isArmed, isReady bool
	// progressCount is how many packets and fragments had finished at the latest tick.
	progressCount uint32
	// lingerDeadline is set by Close.
	lingerDeadline time.Time

	backloggedNode, readyNode, awakeNode list.Node[fabricLink]
}

func (l *fabricLink) Capabilities() transport.Capabilities {
	// A chunk takes a small part of the window, however short the packets are.
	const maxPacketsPerChunk = 8
	return transport.Capabilities{
		Transport: transportName, Interface: &l.provider.events, Descriptor: l.control.descriptor,
		NIC: slices.Index(l.provider.domains, l.domain), CheapPoll: true, MayBeOvertaken: true,
		MaxChunkSize: min(maxChunkSize, maxPacketsPerChunk*wire.MaxInline*(l.packetSize/smallPacketSize)), InitialWindow: initialWindow,
	}
}

func (l *fabricLink) SetOwner(owner transport.Owner) error {
	l.provider.mu.Lock()
	defer l.provider.mu.Unlock()
	l.owner = owner
	return nil
}

func (l *fabricLink) Err() error {
	l.provider.mu.Lock()
	defer l.provider.mu.Unlock()
	return l.err
}

// setFailed ends the link.
func (l *fabricLink) setFailed(err error) {
	if l.err == nil {
		l.err = err
		l.provider.events.signal(l)
	}
}

// failLocally ends the link because of something other than the peer's exit.
func (l *fabricLink) failLocally(cause error, silence time.Duration) {
	l.setFailed(transport.PathError{Cause: fmt.Errorf("%w: %s: %w", transport.ErrDisconnected, l.domain, cause), Silence: silence})
}

// post gives an operation to the provider, or else to the backlog.
func (l *fabricLink) post(b *buffer) {
	l.wakePeer()
	b.link = l
	if l.backlog.Empty() {
		if l.tryPost(b) {
			return
		}
		l.domain.backlogged.PushBack(&l.backloggedNode)
	}
	b.isQueued = true
	l.backlog.PushBack(&b.node)
}

// tryPost reports false if the provider needs progress first.
func (l *fabricLink) tryPost(b *buffer) bool {
	var status fabric.Status
	endpoint := l.domain.endpoint
	isInjected := b.role == forPacket && len(b.bytes) <= endpoint.InjectSize
	switch {
	case isInjected:
		status = endpoint.Inject(b.bytes, l.peer)
	case b.role == forPacket:
		status = endpoint.Send(&b.request, b.bytes, b.region, l.peer)
	case b.op.role == forPut:
		status = endpoint.Write(&b.request, l.peer)
	default:
		status = endpoint.Read(&b.request, l.peer)
	}
	if status == fabric.TryAgain {
		return false
	}
	if b.isQueued {
		l.dequeue(b)
	}
	b.isPosted = true
	if isInjected || status != fabric.OK {
		l.onCompletion(b, status)
	}
	return true
}

func (l *fabricLink) dequeue(b *buffer) {
	b.isQueued = false
	l.backlog.Remove(&b.node)
	if b == l.receiver.queuedAck {
		l.receiver.queuedAck = nil
	}
	if l.backlog.Empty() {
		l.domain.backlogged.Remove(&l.backloggedNode)
		l.provider.events.notify(l)
	}
}

func (l *fabricLink) postBacklog() {
	for !l.backlog.Empty() {
		if !l.tryPost(l.backlog.Front().Item) {
			return
		}
	}
}

// onCompletion handles the end of a send, a write or a read, even after the link has been freed.
func (l *fabricLink) onCompletion(b *buffer, status fabric.Status) {
	b.isPosted = false
	if b.role != forPacket {
		l.completeFragment(b, status)
		return
	}
	if status != fabric.OK {
		l.sender.lastFailure = status
		l.requestReport()
	}
	b.releaseIfUnused()
}

func (l *fabricLink) Arm() transport.ArmResult {
	l.provider.mu.Lock()
	defer l.provider.mu.Unlock()
	if len(l.receiver.unread) > 0 {
		return transport.NotArmed
	}
	l.finishPacket()
	l.flushPacket()
	if l.sender.isBlocked && l.hasSpace() {
		l.sender.isBlocked = false
		return transport.NotArmed
	}
	if l.hasEvent() {
		return transport.NotArmed
	}
	l.provider.events.unmarkReady(l)
	l.isArmed = true
	return transport.ArmedForRead
}

func (l *fabricLink) Disarm(bool) {
	l.provider.mu.Lock()
	defer l.provider.mu.Unlock()
	l.isArmed, l.provider.events.isAsleep = false, false
}

// RingDoorbell does nothing, since it would cost as much as a frame.
func (*fabricLink) RingDoorbell() {}

// Close cancels RMA. Unless the peer has gone, the progress loop frees the link once the peer has read its last packets.
func (l *fabricLink) Close() error {
	l.provider.mu.Lock()
	defer l.provider.mu.Unlock()
	if l.isClosed() {
		return nil
	}
	l.owner = nil
	l.abandonRMA()
	if l.err == nil {
		l.releaseDeviceLeases()
	}
	l.flushPacket()
	l.lingerDeadline = time.Now().Add(lingerTimeout)
	if l.err != nil || l.control.hasPeerClosed {
		return l.free()
	}
	l.sendDisconnect()
	return nil
}

func (l *fabricLink) isClosed() bool { return !l.lingerDeadline.IsZero() }

// free releases a link, which may be partly built. The buffers that the provider has are released as they complete.
func (l *fabricLink) free() error {
	p, d := l.provider, l.domain
	defer p.users.End()
	l.setFailed(transport.ErrDisconnected)
	for b := range l.backlog.All {
		l.dequeue(b)
		l.onCompletion(b, fabric.OK) // no operation waits for it
	}
	l.acknowledge(l.sender.sent)
	l.dropPackets()
	l.endGrants()
	delete(p.links, l.token)
	d.lastLink = nil
	d.linkCount--
	l.isArmed = false
	p.events.unmarkReady(l)
	p.progress.remove(l)
	return l.closeControl()
}
