package multipath

import (
	"cmp"
	"slices"

	"github.com/weft/weft/internal/wire"
)

// An in-order frame needs no buffer. So a receiver whose reorder buffer is full discards the frames that are out of order, and
// says so in StreamAck. The sender then sends its whole log again on one member, and does not stripe for unstripedTicks.
const (
	// These bound the capacity of the reorder buffers of a link and of an endpoint. The first allows for partly filled blocks.
	maxLinkReorderBytes, maxEndpointReorderBytes = 2 * maxWindow, 4 * maxWindow
	unstripedTicks                               = 20
)

// hasReordered reports whether the reorder buffer starts with the next frame, or with one to drop.
func (l *Link) hasReordered() bool {
	return len(l.reordered) > 0 && l.reordered[0].cursorOffset <= l.deliveredOffset
}

// takeReordered returns the next frame, if the reorder buffer has it. A block is freed by the call after its last frame.
func (l *Link) takeReordered() (wire.Header, []byte) {
	for l.hasReordered() {
		b := l.reordered[0]
		if b.isConsumed() {
			l.releaseReordered()
			continue
		}
		h, body := b.peekFrame()
		duplicateSize := l.deliveredOffset - b.cursorOffset
		b.skipFrame(h, body)
		if duplicateSize > 0 {
			h, body, _ = trimDuplicate(h, body, duplicateSize)
		}
		if h.Kind() != wire.None {
			l.deliver(h, getStreamSize(h, body))
			return h, body
		}
	}
	return wire.Header{}, nil
}

func (l *Link) releaseReordered() {
	b := l.reordered[0]
	if b.member.tail == b {
		b.member.tail = nil
	}
	l.reordered = slices.Delete(l.reordered, 0, 1)
	l.addReorderBytes(-cap(b.frames))
	l.shared.pool.putBlock(b)
}

// addReorderBytes counts a change of the reorder buffer's capacity, and reports whether that is then within its bounds.
func (l *Link) addReorderBytes(change int) bool {
	linkTotal, endpointTotal := l.reorderBytes.Add(int64(change)), l.shared.reorderBytes.Add(int64(change))
	return linkTotal <= maxLinkReorderBytes && endpointTotal <= maxEndpointReorderBytes
}

// drainMembers moves frames from the members that have a head to the reorder buffer.
func (l *Link) drainMembers(isParallel bool) {
	for _, m := range l.members {
		if m.hasHead && isParallel {
			l.receiveWorkers.add(m)
		} else if m.hasHead {
			l.drainMember(m)
		}
	}
	l.receiveWorkers.runAll()
	for _, m := range l.members {
		for _, b := range m.drained {
			index, _ := slices.BinarySearchFunc(l.reordered, b.start+1, compareStart)
			l.reordered = slices.Insert(l.reordered, index, b)
		}
		m.drained = slices.Delete(m.drained, 0, len(m.drained))
	}
	for _, m := range l.members {
		if m.lacksSpace && !l.hasFrame() {
			l.discardFrames(m)
		}
		m.lacksSpace = false
	}
}

func compareStart(b *block, offset uint64) int { return cmp.Compare(b.start, offset) }

// drainMember copies up to a stripe from m, as fetchHead may for several members in parallel.
func (l *Link) drainMember(m *member) {
	for total := 0; total < maxStripeSize && l.fetchHead(m, true); {
		h, body := m.header, m.body
		if h.Kind() != wire.Data || len(body) > 0 {
			if !l.reserveTail(m, len(body)) {
				m.lacksSpace = true
				return
			}
			m.tail.appendFrame(h, body)
			l.advanceMember(m, getStreamSize(h, body))
		}
		m.hasHead = false
		filled := 0
		if h.Kind() == wire.Data && m.capabilities.Buffers != nil && m.hasRequest && l.reserveTail(m, 1) {
			filled = m.tail.appendFilled(h, m.link.Fill)
			l.advanceMember(m, uint64(filled))
		}
		total += wire.HeaderSize + len(body) + filled
	}
}

// discardFrames drops up to a stripe of the frames of m that are out of order.
func (l *Link) discardFrames(m *member) {
	for total := 0; total < maxStripeSize && l.fetchHead(m, true) && m.receiveOffset > l.deliveredOffset; {
		total += wire.HeaderSize + len(m.body)
		m.hasHead = false
		l.advanceMember(m, getStreamSize(m.header, m.body))
	}
	m.hasDiscarded.Store(true)
	l.scheduleAck(m)
}

// reserveTail makes m.tail a block that continues at the offset of m, with space for a body of size bytes.
// It reports false if the reorder buffer is full.
func (l *Link) reserveTail(m *member, size int) bool {
	if m.tail.canAppend(m.receiveOffset, size) {
		return true
	}
	if m.hasRequest {
		size = max(size, int(min(m.requestEnd-m.receiveOffset, maxBlockSize)))
	} else if m.tail != nil && m.tail.end == m.receiveOffset {
		size = max(size, 2*len(m.tail.frames))
	}
	if capacity := getBlockCapacity(size); !l.addReorderBytes(capacity) {
		l.addReorderBytes(-capacity)
		return false
	}
	m.tail = l.shared.pool.getBlock(m.receiveOffset, size)
	m.tail.member = m
	m.drained = append(m.drained, m.tail)
	return true
}
