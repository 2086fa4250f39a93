package rdma

import (
	"errors"
	"sync/atomic"

	"github.com/weft/weft/rdma/internal/verbs"
)

const (
	poolSlots = 192
	// linksPerPool is how many links a shared pool serves in its lifetime. So all peers at once can each send a burst of 16 packets
	// with no RNR NAK, and the slots cannot run out although the NIC may keep one for each queue pair that is reset in mid-packet.
	linksPerPool = poolSlots / 16
	// privateSlots is the size of a pool that has one link. A link uses one on a device without SRQs, and after an outage.
	privateSlots = 32
)

// The kinds of pool. A slot's ID is its pool's kind times slotIDsPerKind, plus its index.
const (
	sharedPool = iota
	privatePool
	poolKindCount

	slotIDsPerKind = 256
)

// receivePool is receive buffers, and the shared receive queue (SRQ) for them. A slot belongs
// to the NIC, or else to the link whose completion reported it.
type receivePool struct {
	// srq is nil in a private pool, whose slots are posted to its link's queue pair.
	srq    *verbs.SRQ
	buffer *verbs.Buffer
	slots  []slot
	// totalLinks counts every link it has served. refs counts the open ones, plus one while it is its device's pool.
	totalLinks int
	refs       atomic.Int32
}

type slot struct {
	request verbs.RecvWR
	sge     verbs.SGE
}

// newReceivePool returns a shared pool if the device has SRQs, and otherwise a private one.
func newReceivePool(d *device) (*receivePool, error) {
	srq, err := d.NewSRQ(poolSlots)
	if err != nil && !errors.Is(err, errors.ErrUnsupported) {
		return nil, err
	}
	return newPoolOnSRQ(d, srq)
}

// newPoolOnSRQ returns a pool that owns srq, or a private one if that is nil.
func newPoolOnSRQ(d *device, srq *verbs.SRQ) (*receivePool, error) {
	p := &receivePool{srq: srq}
	p.refs.Store(1)
	err := p.allocateSlots(d)
	if err == nil && srq != nil {
		err = srq.Post(p.chainSlots(func(int) bool { return true }))
	}
	if err != nil {
		return nil, errors.Join(err, p.release())
	}
	return p, nil
}

func (p *receivePool) getKind() int {
	if p.srq == nil {
		return privatePool
	}
	return sharedPool
}

// allocateSlots can use relaxed ordering, because a receive completion never passes its data.
func (p *receivePool) allocateSlots(d *device) (err error) {
	count := [...]int{sharedPool: poolSlots, privatePool: privateSlots}[p.getKind()]
	if p.buffer, err = d.NewBuffer(count*packetSize, verbs.LocalWrite|verbs.RelaxedOrdering); err != nil {
		return err
	}
	p.slots = make([]slot, count)
	for i := range p.slots {
		s := &p.slots[i]
		s.sge = verbs.SGE{Address: verbs.AddressOf(p.slotBytes(i)), Length: packetSize, Key: p.buffer.Local}
		s.request = verbs.RecvWR{ID: receiveID | uint64(p.getKind()*slotIDsPerKind+i), SGE: &s.sge, SGECount: 1}
	}
	return nil
}

// chainSlots links the requests of the slots for which isIncluded is true, and returns the first, or nil.
func (p *receivePool) chainSlots(isIncluded func(slot int) bool) (first *verbs.RecvWR) {
	for i := range p.slots {
		if request := &p.slots[i].request; isIncluded(i) {
			request.Next, first = first, request
		}
	}
	return first
}

func (p *receivePool) slotBytes(slot int) []byte {
	return p.buffer.Bytes[slot*packetSize:][:packetSize]
}

func (p *receivePool) isFull() bool {
	return p.totalLinks == linksPerPool || p.srq == nil && p.totalLinks == 1
}

func (p *receivePool) release() (err error) {
	if p.refs.Add(-1) > 0 {
		return nil
	}
	if p.srq != nil {
		err = p.srq.Close()
	}
	if p.buffer != nil {
		err = errors.Join(err, p.buffer.Close())
	}
	return err
}

// acquirePool returns the receive pool for a new link, which must release it.
func (t *provider) acquirePool(d *device) (p *receivePool, err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if d.pool == nil {
		if d.pool, err = newReceivePool(d); err != nil {
			return nil, err
		}
	}
	p = d.pool
	p.totalLinks++
	if p.isFull() {
		d.pool = nil // the link takes over the device's reference
	} else {
		p.refs.Add(1)
	}
	return p, nil
}
