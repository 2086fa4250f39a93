package multipath

import (
	"cmp"
	"math/bits"
	"slices"
	"time"

	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/internal/wire"
)

const (
	// A Data frame is bulk if it has minBulkSize bytes, or if more of its transfer follows.
	minBulkSize = 16 << 10
	// A stripe takes an average member about stripeDuration.
	minStripeSize, maxStripeSize = 32 << 10, maxBlockSize
	stripeDuration               = time.Millisecond
	// The window bounds the unacknowledged part of the stream. It covers two round trips and maxQueueDelay.
	minWindow, maxWindow = 2 << 20, 16 << 20
	maxQueueDelay        = 20 * time.Millisecond
	// While an endpoint's links retain more than maxRetainedBytes, each has the window reducedWindow.
	maxRetainedBytes, reducedWindow = 64 << 20, 2 * ackInterval
)

var frameScheduler scheduler = getFrameLoad

// sender is the send half.
type sender struct {
	// primary carries the frames that are not striped. It is nil while there is no member.
	primary *member
	// The peer has acknowledged the stream up to ackedOffset, and Send has accepted it up to sentOffset.
	ackedOffset, sentOffset uint64
	// log has the retained blocks, in order. stripe, if not nil, is the last, and is still being filled.
	log    []*block
	stripe *block
	// waiting has the blocks of the log that no member has been chosen for, in order.
	waiting            []*block
	window, stripeSize int
	// While unstripedTicksLeft is positive, primary carries every block, in order.
	unstripedTicksLeft int
	// isBlocked is set from a WouldBlock that no member has returned.
	isBlocked bool
	// isCongested is set if the latest bulk frame was not accepted. sentBulkBytes counts those since the last tick.
	isCongested   bool
	sentBulkBytes int
	sendWorkers   workers
}

func isBulk(h wire.Header, size int) bool {
	return h.Kind() == wire.Data && (size >= minBulkSize || h.Meta&wire.More != 0)
}

// Send implements transport.Link.
func (l *Link) Send(h wire.Header, body []byte) transport.SendResult { return l.send(h, body, false) }

// Append implements transport.Buffers.
func (l *Link) Append(h wire.Header, body []byte) transport.SendResult { return l.send(h, body, true) }

func (l *Link) send(h wire.Header, body []byte, isAppend bool) (result transport.SendResult) {
	if l.hasFeedback.Load() {
		l.pump()
	}
	switch {
	case l.err != nil:
		return transport.Sent
	case l.retains:
		result = l.sendRetained(h, body, isAppend)
	case len(l.log) > 0 && !l.drainLog():
		return transport.WouldBlock
	default:
		result = l.sendOnPrimary(h, body, isAppend)
	}
	if isBulk(h, len(body)) {
		l.countBulk(len(body), result)
	}
	return result
}

func (l *Link) countBulk(size int, result transport.SendResult) {
	l.isCongested = result == transport.WouldBlock
	if !l.isCongested {
		l.sentBulkBytes += size
		l.requestTick()
	}
}

// drainLog follows the removal of all members but the essential one. It reports whether that has taken the whole log.
func (l *Link) drainLog() bool {
	l.pump()
	l.isBlocked = !l.canSend()
	if !l.isBlocked {
		l.releaseBlocks(len(l.log))
	}
	return !l.isBlocked
}

// sendOnPrimary passes a frame to the primary member, whose queue must be empty.
func (l *Link) sendOnPrimary(h wire.Header, body []byte, isAppend bool) (result transport.SendResult) {
	m := l.primary
	switch {
	case !m.seek(l.sentOffset):
		return transport.WouldBlock
	case isAppend:
		result = m.capabilities.Buffers.Append(h, body)
	default:
		result = m.link.Send(h, body)
	}
	if result != transport.WouldBlock {
		l.sentOffset += getStreamSize(h, body)
		m.sendOffset, m.isUnflushed = l.sentOffset, result == transport.Buffered
	}
	return result
}

func (l *Link) sendRetained(h wire.Header, body []byte, isAppend bool) transport.SendResult {
	l.isBlocked = !l.canSend()
	if l.isBlocked {
		l.Flush()
		return transport.WouldBlock
	}
	l.requestTick()
	if len(l.members) > 1 && isBulk(h, len(body)) || l.stripe != nil && h.Kind() == wire.Data {
		l.appendToStripes(h, body)
		if h.Meta&wire.More == 0 && l.Flush() {
			return transport.Sent
		}
		return transport.Buffered
	}
	if l.stripe != nil {
		l.Flush()
	}
	offset, result := l.sentOffset, transport.WouldBlock
	if len(l.primary.queue) == 0 {
		result = l.sendOnPrimary(h, body, isAppend)
	}
	b := l.retainFrame(offset, h, body)
	if result != transport.WouldBlock {
		b.cursor, b.cursorOffset = len(b.frames), b.end
		return result
	}
	// To block here would let stripes keep a short frame out for as long as their transfer lasts.
	l.sentOffset = b.end
	if !b.isQueued {
		l.primary.enqueue(b)
	}
	l.hasBacklog.Store(true)
	return transport.Buffered
}

func (l *Link) canSend() bool {
	if !l.retains {
		return len(l.primary.queue)+len(l.waiting) == 0
	}
	window := l.window
	if l.shared.pool.retainedBytes.Load() > maxRetainedBytes {
		window = reducedWindow
	}
	return l.primary != nil && (len(l.log) == 0 || l.sentOffset-max(l.ackedOffset, l.log[0].start) < uint64(window))
}

// retainFrame copies a frame of the primary member to the log, and returns its block.
func (l *Link) retainFrame(offset uint64, h wire.Header, body []byte) (b *block) {
	size := len(body)
	if len(l.log) > 0 {
		b = l.log[len(l.log)-1]
	}
	continuesRun := b != nil && !b.isStripe && b.member == l.primary
	if !continuesRun || !b.canAppend(offset, size) {
		if continuesRun {
			size = max(size, min(2*len(b.frames), minStripeSize))
		}
		b = l.appendBlock(offset, size)
		b.member = l.primary
	}
	b.appendFrame(h, body)
	return b
}

func (l *Link) appendBlock(offset uint64, size int) *block {
	b := l.shared.pool.getBlock(offset, size)
	l.shared.pool.retainedBytes.Add(int64(cap(b.frames)))
	l.log = append(l.log, b)
	return b
}

// appendToStripes accepts a Data frame, and assigns the stripes that it fills.
func (l *Link) appendToStripes(h wire.Header, body []byte) {
	for len(body) > 0 {
		if l.stripe == nil {
			l.stripe = l.appendBlock(l.sentOffset, l.stripeSize)
		}
		b := l.stripe
		limit := cap(b.frames) - headerSpace
		size := min(len(body), limit-b.getSize(), b.getFreeSpace())
		b.appendFrame(h, body[:size])
		body, l.sentOffset = body[size:], b.end
		if b.getSize() < limit && b.getFreeSpace() > 0 {
			continue
		}
		l.closeStripe()
		// Parallel members wait for Flush, so that each has work.
		if !l.isParallel {
			l.pump()
		}
	}
}

func (l *Link) closeStripe() {
	if b := l.stripe; b != nil {
		l.stripe, b.isStripe = nil, true
		l.waiting = append(l.waiting, b)
	}
}

// assignWaiting queues stripes on the members while those have little to do, so that the rest go by newer rates.
func (l *Link) assignWaiting() {
	count, now := 0, l.env.readClock()
	isStriping := len(l.members) > 1 && l.unstripedTicksLeft == 0
	for _, b := range l.waiting {
		m := l.primary
		if isStriping {
			m = cmp.Or(frameScheduler.selectMember(l.members, b.getSize()), m)
		}
		if m == nil || isStriping && m.frameLoad.isFull(b.getSize(), l.getMaxDelay()) {
			break
		}
		frameScheduler.assign(l.members, &m.frameLoad, b.getSize(), now)
		m.enqueue(b)
		count++
		l.expectsStripes.Store(true) // for their acknowledgments
		// The peer may be polling only the primary member, so that must say when the stream leaves it.
		if p := l.primary; m != p && p.sendOffset == b.start && len(p.queue) == 0 {
			p.seek(b.end)
		}
	}
	l.waiting = slices.Delete(l.waiting, 0, count)
}

// getMaxDelay returns how long the work in flight may take.
func (l *Link) getMaxDelay() time.Duration { return 2*l.capabilities.RoundTripTime + maxQueueDelay }

// Flush implements transport.Link.
func (l *Link) Flush() bool {
	l.closeStripe()
	return l.pump() || l.err != nil
}

// pump handles acknowledgments, has each member transmit, and reports whether no output remains.
func (l *Link) pump() bool {
	if l.hasFeedback.Load() && l.hasFeedback.Swap(false) {
		l.applyAcks()
	}
	if len(l.waiting) > 0 {
		l.assignWaiting()
	}
	for _, m := range l.members {
		if len(m.queue) > 0 && l.isParallel {
			l.sendWorkers.add(m)
		} else if m.hasOutput() {
			m.transmit()
		}
	}
	l.sendWorkers.runAll()
	hasBacklog := slices.ContainsFunc(l.members, (*member).hasOutput)
	if hasBacklog != l.hasBacklog.Load() {
		l.hasBacklog.Store(hasBacklog)
	}
	return !hasBacklog && len(l.waiting) == 0
}

// applyAcks handles what the receive half has published. A peer that acknowledges too much harms only its own stream.
func (l *Link) applyAcks() {
	now, hasRecovered := l.env.readClock(), false
	for _, m := range l.members {
		count := min(m.peerAckedCount.Load(), m.requestedCount)
		if count <= m.ackedCount {
			continue
		}
		m.frameLoad.complete(int(count-m.ackedCount), now)
		m.ackedCount = count
		m.updateFrameLoad()
		if !m.isHealthy() {
			m.frameLoad.forgetRate()
			m.setState(healthy)
			hasRecovered = true
		}
	}
	l.ackedOffset = min(l.peerOffset.Load(), l.sentOffset)
	count := slices.IndexFunc(l.log, func(b *block) bool { return b.end > l.ackedOffset || b == l.stripe })
	if count < 0 {
		count = len(l.log)
	}
	l.releaseBlocks(count)
	if hasRecovered {
		l.reroute()
	}
	l.updateWindow()
}

// releaseBlocks frees the first count blocks of the log.
func (l *Link) releaseBlocks(count int) {
	for _, b := range l.log[:count] {
		if b.isQueued {
			b.member.dequeue(b)
		} else if len(l.waiting) > 0 && l.waiting[0] == b {
			l.waiting = slices.Delete(l.waiting, 0, 1)
		}
		l.shared.pool.retainedBytes.Add(-int64(cap(b.frames)))
		l.shared.pool.putBlock(b)
	}
	l.log = slices.Delete(l.log, 0, count)
}

func (l *Link) updateWindow() {
	rate := frameScheduler.sumRates(l.members)
	l.window = int(min(max(rate*float64(l.getMaxDelay()), minWindow), maxWindow))
	size := uint(min(max(rate*float64(stripeDuration)/float64(max(len(l.members), 1)), minStripeSize), maxStripeSize))
	l.stripeSize = 1 << (bits.Len(size) - 1)
}

// reroute follows a change of the members or their states. It moves the blocks of those that are gone, or worse than others.
func (l *Link) reroute() {
	l.primary = selectPrimary(l.members)
	hasHealthy := slices.ContainsFunc(l.members, (*member).isHealthy)
	if len(l.members) == 1 {
		l.primary.frameLoad.skipsSample = true
	}
	l.closeStripe()
	l.waiting = slices.Delete(l.waiting, 0, len(l.waiting))
	for _, b := range l.log {
		if m := b.member; slices.Contains(l.members, m) && (m.isHealthy() || !hasHealthy) {
			continue
		}
		b.unassign()
		l.waiting = append(l.waiting, b)
		l.hasBacklog.Store(true)
	}
}

// unassignLog makes the next reroute send the whole log again.
func (l *Link) unassignLog() {
	for _, b := range l.log {
		b.unassign()
	}
}

// unassign takes a block of the log from its member, if it has one, so that it is sent from its start.
func (b *block) unassign() {
	if b.isQueued {
		b.member.dequeue(b)
	}
	b.member, b.isStripe, b.cursor, b.cursorOffset = nil, true, 0, b.start
}

func countMembers(members []*member, matches func(*member) bool) (count int) {
	for _, m := range members {
		if matches(m) {
			count++
		}
	}
	return count
}
