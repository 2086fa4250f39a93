package rdma

import (
	"fmt"

	"github.com/weft/weft/internal/ordered"
	"github.com/weft/weft/internal/wire"
	"github.com/weft/weft/rdma/internal/verbs"
)

// receiver turns packets into frames.
type receiver struct {
	// arrivals is a circular queue, in which the packets from head to tail are unread.
	arrivals   [256]arrival
	head, tail uint8
	// unread is the remainder of the current packet. It belongs to the receive half.
	unread []byte
	// pools has a pool of each kind, or nil. frameQP uses the private one if there is one.
	pools [poolKindCount]*receivePool
	// toRepost chains the slots of each pool that are reposted before the next poll.
	toRepost [poolKindCount]*verbs.RecvWR
	// packetCount counts the packets that have arrived.
	packetCount uint64
}

// The ring of arrivals can hold every slot of both pools.
const _ = uint8(poolSlots + privateSlots)

type arrival struct{ slotID, length uint16 }

// Next implements transport.Link.
func (l *verbsLink) Next() (wire.Header, []byte) {
	r := &l.receiver
	if len(r.unread) == 0 {
		event := l.loadPacket()
		if len(r.unread) == 0 {
			return wire.Header{Meta: uint64(event)}, nil
		}
	}
	h, body, rest, ok := wire.ParseFrame(r.unread)
	r.unread = rest
	if !ok {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.setFailed(fmt.Errorf("malformed frame %#x", h.Meta))
		l.dropPackets()
		return wire.Header{Meta: uint64(wire.LinkFailed)}, nil
	}
	return h, body
}

// Receive implements transport.Link.
func (l *verbsLink) Receive() bool {
	r := &l.receiver
	if len(r.unread) > 0 {
		return true
	}
	event := l.loadPacket()
	return event != wire.None || len(r.unread) > 0
}

// loadPacket makes the next packet receiver.unread, unless it returns another event for Next to report. It locks l.mu.
func (l *verbsLink) loadPacket() (event wire.Kind) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.sender.burstLength = 0
	for r := &l.receiver; len(r.unread) == 0; r.unread = l.dequeuePacket() {
		if r.head == r.tail && !l.hasUnreportedRMA() {
			l.repostSlots()
			l.poll()
		}
		switch {
		case l.hasUnreportedRMA():
			return wire.RMACompletion
		case r.head != r.tail:
		case l.err != nil:
			return wire.LinkFailed
		default:
			return wire.None
		}
	}
	return wire.None
}

func (l *verbsLink) enqueuePacket(slotID uint64, length uint32) {
	r := &l.receiver
	r.arrivals[r.tail] = arrival{uint16(slotID), uint16(length)}
	r.tail++
}

// discardSlot follows a receive that has failed. An SRQ needs the slot back, whereas postPrivateSlots finds it by itself.
func (l *verbsLink) discardSlot(slotID uint64) {
	if slotID/slotIDsPerKind == sharedPool {
		l.enqueuePacket(slotID, 0)
	}
}

// usePrivatePool precedes the replacement of frameQP. A queue pair that is reset in mid-packet may keep a slot with no
// completion, and nothing says which slot of an SRQ that is. So a link takes that risk with its first queue pair only.
func (l *verbsLink) usePrivatePool() (err error) {
	if r := &l.receiver; r.pools[privatePool] == nil {
		r.pools[privatePool], err = newPoolOnSRQ(l.port.device, nil)
	}
	return err
}

// postPrivateSlots gives a new frameQP the slots that hold no packet, unless it uses an SRQ.
func (l *verbsLink) postPrivateSlots() error {
	r := &l.receiver
	if r.pools[privatePool] == nil {
		return nil
	}
	var isHeld [poolKindCount * slotIDsPerKind]bool
	for i := r.head; i != r.tail; i++ {
		isHeld[r.arrivals[i].slotID] = true
	}
	for request := r.toRepost[privatePool]; request != nil; request = request.Next {
		isHeld[request.ID&^idKindMask] = true
	}
	if first := r.pools[privatePool].chainSlots(func(slot int) bool { return !isHeld[privatePool*slotIDsPerKind+slot] }); first != nil {
		return l.cq.PostReceives(l.qps[frameQP], first)
	}
	return nil
}

func (l *verbsLink) dequeuePacket() []byte {
	r := &l.receiver
	ordered.AnnotateAcquire() // the slot comes from another link, through the NIC
	a := r.arrivals[r.head]
	r.head++
	kind, slot := a.slotID/slotIDsPerKind, int(a.slotID%slotIDsPerKind)
	request := &r.pools[kind].slots[slot].request
	request.Next, r.toRepost[kind] = r.toRepost[kind], request
	return r.pools[kind].slotBytes(slot)[:a.length]
}

// repostSlots returns the buffers of the packets that have been read to the NIC.
func (l *verbsLink) repostSlots() {
	r := &l.receiver
	for kind, first := range &r.toRepost {
		if first == nil {
			continue
		}
		ordered.AnnotateRelease()
		var err error
		if kind == sharedPool {
			err = l.cq.PostShared(r.pools[kind].srq, first)
		} else {
			err = l.cq.PostReceives(l.qps[frameQP], first)
		}
		if err != nil {
			l.failPath(err)
		}
		r.toRepost[kind] = nil
	}
}

func (l *verbsLink) dropPackets() {
	for r := &l.receiver; r.head != r.tail; {
		l.dequeuePacket()
	}
	l.repostSlots()
}

// Fill implements transport.Link.
func (*verbsLink) Fill([]byte) int { return 0 }
