package multipath

import (
	"fmt"
	"sync/atomic"
	"time"

	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/internal/wire"
)

const (
	// ackInterval is how much of the stream is delivered before it is acknowledged without a request.
	ackInterval = 256 << 10
	// fullPollInterval is how often members are polled that are not expected to have a frame.
	fullPollInterval = time.Millisecond
	// maxControlFrames bounds the frames that one poll of a member handles without returning any.
	maxControlFrames = 256
)

// receiver is the receive half. A frame that is next in the stream is returned straight from its member.
// Others wait in their members, and move to the reorder buffer only when there is nothing else to do.
type receiver struct {
	// The stream has been returned up to deliveredOffset.
	deliveredOffset uint64
	// current, if not nil, is the member that had the latest frame. mayFill is set if Fill may continue that frame.
	current *member
	mayFill bool
	// reordered is sorted by block.start, and has the capacity reorderBytes.
	reordered    []*block
	reorderBytes atomic.Int64
	// ackOffset is the deliveredOffset to acknowledge, and peerOffset the highest that the peer has acknowledged.
	ackOffset, peerOffset atomic.Uint64
	// isPollDue makes the next poll a full one. expectsStripes makes each one so, from a stripe until the next frame outside one.
	isPollDue, expectsStripes atomic.Bool
	lastFullPoll              time.Duration
	receivedBulkBytes         int
	receiveWorkers            workers
}

// memberReceiver belongs to the receive half.
type memberReceiver struct {
	// The head is a frame at receiveOffset that the link has returned. Its body is valid until the link is polled again.
	hasHead       bool
	header        wire.Header
	body          []byte
	receiveOffset uint64
	// The peer's latest request for an acknowledgment has requestCount. It is answered at requestEnd, if hasRequest is set.
	hasRequest               bool
	requestCount, requestEnd uint64
	// tail is the block of the reorder buffer that the member has written last. drained has those that are not in it yet.
	tail    *block
	drained []*block
	// lacksSpace is set if drainMember has left the head because the reorder buffer is full.
	lacksSpace bool
	// closeFrames has the PathClose frames that maintain has not handled.
	closeFrames []wire.Header
	// err is why the link has ended.
	err error
}

// Next implements transport.Link.
func (l *Link) Next() (wire.Header, []byte) {
	h, body := l.Take()
	if h.Kind() == wire.None && l.Receive() {
		return l.Take()
	}
	return h, body
}

// Take implements transport.Buffers.
func (l *Link) Take() (wire.Header, []byte) {
	l.mayFill = false
	if l.needsMaintenance.Load() {
		l.runWithSendHalf((*Link).maintain)
	}
	if l.rma.hasCompletionFrame() {
		return l.rma.takeCompletionFrame(), nil
	}
	if len(l.reordered) > 0 {
		if h, body := l.takeReordered(); h.Kind() != wire.None {
			return h, body
		}
	}
	for _, m := range l.members {
		if l.fetchHead(m, false) && m.receiveOffset == l.deliveredOffset {
			h, body := m.header, m.body
			l.current, l.mayFill, m.hasHead = m, true, false
			if !m.hasRequest && l.expectsStripes.Load() {
				l.expectsStripes.Store(false)
			}
			size := getStreamSize(h, body)
			l.deliver(h, size)
			l.advanceMember(m, size)
			return h, body
		}
	}
	if l.err != nil {
		return wire.Header{Meta: uint64(wire.LinkFailed)}, nil
	}
	return wire.Header{}, nil
}

// Fill implements transport.Link.
func (l *Link) Fill(dst []byte) int {
	if !l.mayFill {
		return 0
	}
	m := l.current
	size := m.link.Fill(dst)
	if size > 0 {
		l.deliver(m.header, uint64(size))
		l.advanceMember(m, uint64(size))
	}
	return size
}

// deliver counts size bytes of the stream, from a frame with the header h.
func (l *Link) deliver(h wire.Header, size uint64) {
	l.deliveredOffset += size
	if isBulk(h, int(size)) {
		l.receivedBulkBytes += int(size)
		if l.dialsForFrames() {
			l.requestTick()
		}
	}
	if l.retains && l.current != nil && l.deliveredOffset-l.ackOffset.Load() >= ackInterval {
		l.scheduleAck(l.current)
	}
}

func (l *Link) scheduleAck(m *member) {
	l.ackOffset.Store(l.deliveredOffset)
	m.needsAck.Store(true)
	l.hasFeedback.Store(true)
}

// advanceMember counts size bytes of the stream that have been taken from m.
func (l *Link) advanceMember(m *member, size uint64) {
	m.receiveOffset += size
	m.wasHeard = m.wasHeard || size > 0
	if m.hasRequest && m.receiveOffset >= m.requestEnd {
		m.hasRequest = false
		m.arrivedCount.Store(m.requestCount)
		l.scheduleAck(m)
	}
}

// fetchHead reports whether m has a head that is not a duplicate. It polls the link only if mayPoll is set.
// It writes only to m and to atomic fields, so it may run for several members in parallel.
func (l *Link) fetchHead(m *member, mayPoll bool) bool {
	for range maxControlFrames {
		if !m.hasHead {
			m.header, m.body = m.readFrame(mayPoll)
			switch kind := m.header.Kind(); {
			case kind == wire.None:
				return false
			case kind == wire.RMACompletion && l.rma != nil:
				l.rma.noteCompletion(m.header)
				return false // The member may repeat it until PollRMA.
			case kind >= wire.StreamOffset:
				l.handleControlFrame(m, m.header)
				continue
			}
			m.hasHead = true
		}
		if m.receiveOffset >= l.deliveredOffset {
			return true
		}
		var size uint64
		m.header, m.body, size = trimDuplicate(m.header, m.body, l.deliveredOffset-m.receiveOffset)
		m.hasHead = m.header.Kind() != wire.None
		l.advanceMember(m, size)
	}
	return false
}

// trimDuplicate removes up to limit bytes of the stream from the start of a frame, and returns the rest and how many those were.
func trimDuplicate(h wire.Header, body []byte, limit uint64) (wire.Header, []byte, uint64) {
	if size := getStreamSize(h, body); size <= limit || h.Kind() != wire.Data {
		return wire.Header{}, nil, size
	}
	return h.WithSize(len(body) - int(limit)), body[limit:], limit
}

func (m *member) readFrame(mayPoll bool) (h wire.Header, body []byte) {
	switch {
	case m.err != nil:
	case mayPoll:
		m.wasPolled = true
		return m.link.Next()
	case m.capabilities.Buffers != nil:
		return m.capabilities.Buffers.Take()
	}
	return h, nil
}

func (l *Link) handleControlFrame(m *member, h wire.Header) {
	switch h.Kind() {
	case wire.StreamOffset:
		m.receiveOffset, m.wasHeard = h.Word, true
		if isProbe := h.Route == m.requestCount+1; !isProbe {
			l.expectsStripes.Store(true)
		}
		m.hasRequest = h.Route > m.requestCount
		if m.hasRequest {
			m.requestCount, m.requestEnd = h.Route, h.Word+h.Route-m.requestCount-1
			l.advanceMember(m, 0)
		}
	case wire.StreamAck:
		m.wasHeard, m.hasAcked = true, true
		m.peerAckedCount.Store(h.Route)
		if h.Aux() == wire.Discarded {
			l.hasPeerDiscarded.Store(true)
		}
		for known := l.peerOffset.Load(); h.Word > known && !l.peerOffset.CompareAndSwap(known, h.Word); {
			known = l.peerOffset.Load()
		}
		l.hasFeedback.Store(true)
	case wire.PathClose:
		// The peer repeats a request until it has a response.
		if len(m.closeFrames) < maxMembers {
			m.closeFrames = append(m.closeFrames, h)
		}
		l.needsMaintenance.Store(true)
	case wire.LinkFailed:
		m.err = m.link.Err()
		l.needsMaintenance.Store(true)
	default:
		m.err = fmt.Errorf("%w: protocol violation: invalid frame of kind %d", transport.ErrDisconnected, h.Kind())
		l.needsMaintenance.Store(true)
	}
}

// Receive implements transport.Link.
func (l *Link) Receive() bool {
	l.mayFill = false
	var hasFrame bool
	// Each return that follows a system call is mispredicted, so the common case has as few calls as possible.
	if m := l.current; !l.retains && m.capabilities.Buffers != nil && !m.hasHead && len(l.reordered) == 0 && l.err == nil {
		hasFrame = m.link.Receive()
	} else {
		hasFrame = l.pollMembers()
	}
	if l.hasFeedback.Load() || l.hasBacklog.Load() {
		l.runWithSendHalf(func(l *Link) { l.pump() })
	}
	return hasFrame || l.needsMaintenance.Load()
}

// pollMembers reports whether Next has a frame.
func (l *Link) pollMembers() bool {
	isFull := l.startFullPoll()
	var headCount int
	for _, m := range l.members {
		if l.fetchHead(m, isFull || m == l.current || m.pieceCount.Load() > 0) {
			headCount++
		}
	}
	if headCount == 0 || l.hasReordered() {
		return l.hasFrame()
	}
	if isParallel := headCount > 1 && l.isParallel; isParallel || !l.hasFrame() {
		l.drainMembers(isParallel)
	}
	return l.hasFrame()
}

// startFullPoll reports whether to poll every member. To do so each time would add their polls to the latency of a short message.
func (l *Link) startFullPoll() bool {
	if len(l.members) == 1 || len(l.reordered) > 0 || l.expectsStripes.Load() {
		return true
	}
	now := l.env.readClock()
	if now-l.lastFullPoll < fullPollInterval && !l.isPollDue.Load() {
		return false
	}
	l.isPollDue.Store(false)
	l.lastFullPoll = now
	return true
}

func (l *Link) hasFrame() bool {
	for _, m := range l.members {
		if m.hasHead && m.receiveOffset <= l.deliveredOffset {
			return true
		}
	}
	return l.hasReordered() || l.err != nil || l.rma.hasCompletionFrame()
}
