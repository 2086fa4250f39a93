package ofi

import (
	"encoding/binary"
	"fmt"

	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/ofi/internal/fabric"
)

// A provider cannot be trusted with a stale key. Some do not check it, some reuse it, and some end the connection, with its
// packets. Nor does closing a region stop an access in progress. So the engine's remote key is only a random handle. An origin
// leases the provider's key for it on first use, and checks bounds itself. The owner recalls the leases before it closes the region.

const (
	// Once a link holds maxHeldLeases, it gives back those that are not in use.
	maxHeldLeases = 1 << 12
	// maxUnsentLeaseMessages bounds the responses to a peer that reads none.
	maxUnsentLeaseMessages = 1 << 16
)

// leaseMessage is the body of a leasePacket: five little-endian words. Only a grant has base, key and size.
type leaseMessage struct{ kind, handle, base, key, size uint64 }

const leaseMessageSize = 40

// The kinds of leaseMessage. A recall also denies a request.
const (
	requestMessage = iota
	grantMessage
	recallMessage
	releaseMessage
)

func (m leaseMessage) encode() (body [leaseMessageSize]byte) {
	for i, word := range [...]uint64{m.kind, m.handle, m.base, m.key, m.size} {
		binary.LittleEndian.PutUint64(body[8*i:], word)
	}
	return body
}

func parseLeaseMessage(body []byte) (m leaseMessage, ok bool) {
	if len(body) != leaseMessageSize {
		return m, false
	}
	for i, word := range [...]*uint64{&m.kind, &m.handle, &m.base, &m.key, &m.size} {
		*word = binary.LittleEndian.Uint64(body[8*i:])
	}
	return m, m.kind <= releaseMessage
}

// leaseState is a link's leases in both directions, by handle.
type leaseState struct {
	held    map[uint64]*lease
	granted map[uint64]*segment
	// unsent waits for space in the window.
	unsent []leaseMessage
}

// lease is the origin's view of a peer's segment.
type lease struct {
	handle, base, key, size uint64
	state                   leaseStage
	// fragmentCount counts the fragments in flight.
	fragmentCount int
}

type leaseStage uint8

const (
	leaseRequested leaseStage = iota
	leaseGranted
	leaseRecalled
	leaseEnded
)

// getLease returns the lease for a handle, and requests it if necessary.
func (l *fabricLink) getLease(handle uint64) *lease {
	held := l.leases.held[handle]
	if held == nil {
		if len(l.leases.held) >= maxHeldLeases {
			l.releaseUnusedLeases()
		}
		held = &lease{handle: handle}
		l.leases.held[handle] = held
		l.sendLeaseMessage(leaseMessage{kind: requestMessage, handle: handle})
	}
	return held
}

// releaseUnusedLeases fails the operations that wait to use them, which the engine then repeats.
func (l *fabricLink) releaseUnusedLeases() {
	for _, held := range l.leases.held {
		if held.state == leaseGranted && held.fragmentCount == 0 {
			l.releaseLease(held)
		}
	}
}

// releaseDeviceLeases precedes the end of a link, so that the owners need not quarantine those segments.
func (l *fabricLink) releaseDeviceLeases() {
	for handle, held := range l.leases.held {
		if isDeviceHandle(handle) && held.fragmentCount == 0 {
			l.releaseLease(held)
		}
	}
}

func (l *fabricLink) sendLeaseMessage(m leaseMessage) {
	if len(l.leases.unsent) == maxUnsentLeaseMessages {
		l.setFailed(fmt.Errorf("%w: the peer has not read %d lease messages", transport.ErrDisconnected, maxUnsentLeaseMessages))
		return
	}
	l.leases.unsent = append(l.leases.unsent, m)
	l.sendLeaseMessages()
}

func (l *fabricLink) sendLeaseMessages() {
	for s := &l.leases; len(s.unsent) > 0 && !l.isClosed(); s.unsent = s.unsent[1:] {
		if body := s.unsent[0].encode(); !l.trySendMessage(leasePacket, body[:]) {
			return
		}
	}
}

func (l *fabricLink) onLeasePacket(body []byte) {
	m, ok := parseLeaseMessage(body)
	switch held := l.leases.held[m.handle]; {
	case !ok:
		l.setFailed(fmt.Errorf("%w: malformed lease message of %d bytes", transport.ErrDisconnected, len(body)))
	case m.kind == requestMessage:
		l.grantLease(m.handle)
	case m.kind == releaseMessage:
		l.releaseGrant(m.handle)
	case held == nil:
	case m.kind == recallMessage:
		// It stays in held until it is released. The release of a second request would cover the fragments of the first.
		held.state = leaseRecalled
		l.releaseIfRecalled(held)
	case held.state == leaseRequested:
		held.state, held.base, held.key, held.size = leaseGranted, m.base, m.key, m.size
	}
	l.postFragments()
}

func (l *fabricLink) grantLease(handle uint64) {
	s := l.provider.segments[handle]
	if s == nil || s.access&fabric.RemoteRead == 0 {
		l.sendLeaseMessage(leaseMessage{kind: recallMessage, handle: handle})
		return
	}
	s.holders[l], l.leases.granted[handle] = struct{}{}, s
	region := s.regions[l.domain]
	l.sendLeaseMessage(leaseMessage{grantMessage, handle, region.Base, region.Key, uint64(s.size)})
}

// releaseIfRecalled gives a recalled lease back once no fragment uses it. The owner ignores that for a request that it denied.
func (l *fabricLink) releaseIfRecalled(held *lease) {
	if held.state == leaseRecalled && held.fragmentCount == 0 {
		l.releaseLease(held)
	}
}

func (l *fabricLink) releaseLease(held *lease) {
	held.state = leaseEnded
	delete(l.leases.held, held.handle)
	l.sendLeaseMessage(leaseMessage{kind: releaseMessage, handle: held.handle})
}

func (l *fabricLink) releaseGrant(handle uint64) {
	if s := l.leases.granted[handle]; s != nil {
		delete(l.leases.granted, handle)
		delete(s.holders, l)
		s.closeIfReleased()
	}
}

// endGrants ends the leases of a link that has ended.
func (l *fabricLink) endGrants() {
	for handle, s := range l.leases.granted {
		if s.access&fabric.RemoteWrite != 0 && !l.isBonded {
			l.provider.retain(s, l.control.hasEnded || l.control.hasPeerClosed)
		}
		l.releaseGrant(handle)
	}
}
