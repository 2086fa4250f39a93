package rdma

import (
	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/internal/wire"
	"github.com/weft/weft/rdma/internal/verbs"
)

const (
	// A packet is one RDMA send, and holds frames back to back.
	packetSize   = 16 << 10
	maxChunkSize = 64 << 10
	sendDepth    = 64
	// After coalesceThreshold consecutive packets, short frames are coalesced up to coalesceSize bytes.
	coalesceThreshold = 8
	coalesceSize      = 4 << 10
)

// sender turns frames into packets.
type sender struct {
	buffer *verbs.Buffer
	ring   ring
	// packet is being filled. It is at the ring's head.
	packet []byte
	// The packets from acknowledged to posted are in flight. They stay in the ring, in case they must be posted again.
	posted, acknowledged uint64
	inFlight             [sendDepth]sentPacket
	// Only some sends are signaled. The latest was packet number lastSignaled, which ended at lastSignaledEnd in the ring.
	lastSignaled, lastSignaledEnd uint64
	// checkedCount is the value of posted at the latest call of IsPathUp.
	checkedCount uint64
	// burstLength counts the packets since the last call of Next or Flush.
	burstLength int
	// blockedSize is one more than the body size for which Send last returned WouldBlock, or 0.
	blockedSize int

	work verbs.SendWR
}

type sentPacket struct {
	sge verbs.SGE
	// end is the ring's tail after it.
	end uint64
}

func (s *sender) allocate(d *device) (err error) {
	if s.buffer, err = d.NewBuffer(ringSize+packetSize, verbs.RelaxedOrdering); err != nil {
		return err
	}
	s.ring.bytes = s.buffer.Bytes
	s.packet = s.ring.freeSpace()[:0]
	s.work.Opcode = verbs.Send
	return nil
}

// hasSpace reports whether a body of size bytes fits, however it is split into packets.
func (s *sender) hasSpace(size int) bool {
	packets := size/(packetSize-wire.HeaderSize) + 2
	return s.ring.fits(packets*packetSize) && s.posted+uint64(packets)-s.acknowledged < sendDepth
}

// Send implements transport.Link.
func (l *verbsLink) Send(h wire.Header, body []byte) transport.SendResult {
	l.mu.Lock()
	defer l.mu.Unlock()
	s := &l.sender
	if !s.hasSpace(len(body)) {
		l.poll()
		if l.err == nil && !s.hasSpace(len(body)) {
			s.blockedSize = len(body) + 1
			return transport.WouldBlock
		}
	}
	if l.err != nil {
		return transport.Sent
	}
	for len(s.packet)+wire.HeaderSize+len(body) > packetSize {
		if part := packetSize - len(s.packet) - wire.HeaderSize; part > 0 && h.Kind() == wire.Data {
			s.appendFrame(h, body[:part])
			body = body[part:]
		}
		l.postPacket(false)
	}
	s.appendFrame(h, body)
	if h.Meta&wire.More != 0 || s.burstLength >= coalesceThreshold && len(s.packet) < coalesceSize {
		return transport.Buffered
	}
	l.postPacket(false)
	return transport.Sent
}

func (s *sender) appendFrame(h wire.Header, body []byte) {
	s.packet = append(h.WithSize(len(body)).Append(s.packet), body...)
}

// Flush implements transport.Link.
func (l *verbsLink) Flush() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.flushPacket()
	return true
}

func (l *verbsLink) flushPacket() {
	if len(l.sender.packet) > 0 {
		l.postPacket(false)
	}
	l.sender.burstLength = 0
}

// postPacket signals often enough that a link with no space always has a completion pending.
func (l *verbsLink) postPacket(forceSignal bool) {
	s := &l.sender
	sent := &s.inFlight[s.posted%sendDepth]
	sent.sge = verbs.SGE{Address: verbs.AddressOf(s.packet), Length: uint32(len(s.packet)), Key: s.buffer.Local}
	sent.end = s.ring.allocate(len(s.packet))
	s.packet = s.ring.freeSpace()[:0]
	s.posted++
	s.burstLength++
	l.postWorkRequest(s.posted, forceSignal || s.posted-s.lastSignaled >= sendDepth/4 || sent.end-s.lastSignaledEnd >= ringSize/4)
}

// postWorkRequest gives a packet in flight to the NIC, unless that must wait for resumeFrames. Packets are numbered from 1.
func (l *verbsLink) postWorkRequest(number uint64, isSignaled bool) {
	s, qp := &l.sender, l.qps[frameQP]
	if l.outage.isInterrupted {
		return
	}
	sent := &s.inFlight[(number-1)%sendDepth]
	s.work.ID, s.work.Flags = packetID|number, 0
	s.work.SGE, s.work.SGECount = &sent.sge, int32(min(sent.sge.Length, 1))
	if int(sent.sge.Length) <= qp.MaxInline {
		s.work.Flags = verbs.Inline
	}
	if isSignaled {
		s.work.Flags |= verbs.Signaled
		s.lastSignaled, s.lastSignaledEnd = number, sent.end
	}
	if l.port.device.isSoftRoCE {
		l.watchdog.hasPosted = true
		l.startWatchdog()
	}
	if err := l.cq.PostSend(qp, &s.work); err != nil {
		l.failPath(err)
	}
}

// IsPathUp implements transport.PathMonitor. It reports on the packets before its previous call, which has requested their completion.
func (l *verbsLink) IsPathUp() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	s := &l.sender
	l.poll()
	isUp := l.err == nil && l.outage.cause == nil && s.acknowledged >= s.checkedCount
	if l.err == nil && s.lastSignaled < s.posted && s.hasSpace(0) {
		l.postPacket(true)
	}
	s.checkedCount = s.posted
	return isUp
}

func (s *sender) acknowledge(count uint64) {
	s.acknowledged, s.ring.tail = count, s.inFlight[(count-1)%sendDepth].end
}
