package shm

import (
	"github.com/weft/weft/internal/cacheline"
	"github.com/weft/weft/internal/ordered"
	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/internal/wire"
)

const (
	// Pre-zeroing takes ownership of cache lines that the reader still caches, which a prefetch cannot do.
	// Without it, `weft bench --cells pingpong --sizes 512` takes 40% longer.
	//
	// zeroBatchSize bytes are zeroed at a time ahead of short frames, so that their cache misses overlap.
	zeroBatchSize = 1024
	// An idle writer zeroes space for frames like its latest ones, up to prezeroStep bytes in one poll.
	prezeroStep = 16 << 10
	// It continues to maxPrezeroSize over several polls, unless the frames would use non-temporal stores.
	maxPrezeroSize = 80 << 10
	// A burst also zeroes prezeroStep bytes ahead, if its bodies are too short to overlap their own cache misses.
	// Without that, `weft bench --cells stream --sizes 512` takes 13% longer between cores with separate L3 caches.
	maxPrezeroBodySize = 1 << 10
)

type writer struct {
	ring
	// The next frame starts at tail. The bytes from there to zeroedEnd are free and zero.
	tail, zeroedEnd int
	// slowPathAt is the offset from which a short frame must call afterShortFrame.
	slowPathAt int
	prefetch   prefetcher
	// burstBytes counts the bytes of long frames since the last idle poll.
	burstBytes int
	// base is the stream position of the ring's first byte.
	base uint64
	// cachedConsumed is the latest value read from consumed.
	cachedConsumed uint64
	// blocked is set when a frame did not fit while consumed was blockedAt.
	blocked   bool
	blockedAt uint64
	copier    cacheline.AdaptiveCopier
	// owner lends the writer to the receive half and to other links. It is nil until SetOwner.
	owner transport.Owner
	hints writerHints
	// maxBodySize is the longest body that is not fragmented.
	maxBodySize int
	partial     partialFrame
	buffers     *bufferPool
	// allocatedSize is the size up to which the ring has pages. wrapCount counts the wraps since the size last changed.
	allocatedSize, wrapCount int
	lease                    lease
	// isRevoked is set while the ring is larger than the reader grants.
	isRevoked bool
}

// writerHints is what the two halves of a link tell each other without a lock.
type writerHints struct {
	// The writer stores its tail, and whether it has use for idle time.
	tail, needsPrezero uint64
	// The reader stores one more than the writer's tail when a reply is likely to start there. The writer clears it.
	replyStart uint64
}

// Send implements transport.Link.
func (w *writer) Send(h wire.Header, body []byte) transport.SendResult {
	start := w.tail
	if len(body) > slotSize-wire.HeaderSize || start+slotSize >= w.zeroedEnd || w.partial.body != nil {
		return w.sendMultiSlot(h, body)
	}
	// Fast path for a frame of one slot.
	publishSlot(w.data, start, h.WithSize(len(body)), body)
	w.setTail(start + slotSize)
	if ordered.LoadAcquire(w.readerWakeup) != polled || start >= w.slowPathAt {
		w.afterShortFrame()
	}
	return transport.Sent
}

// sendMultiSlot is Send with a fast path for the other short bodies.
func (w *writer) sendMultiSlot(h wire.Header, body []byte) transport.SendResult {
	start := w.tail
	bodyOffset, next := frameOffsets(start, len(body))
	if len(body) > maxShortBodySize || next >= w.zeroedEnd || w.partial.body != nil {
		return w.sendSlow(h, body)
	}
	copy(w.data[bodyOffset:], body)
	publishHeader(w.data, start, h.WithSize(len(body)))
	w.setTail(next)
	if ordered.LoadAcquire(w.readerWakeup) != polled || next > w.slowPathAt {
		w.afterShortFrame()
	}
	return transport.Sent
}

func (w *writer) setTail(tail int) {
	w.tail = tail
	ordered.StoreRelease(&w.hints.tail, uint64(tail))
}

func (w *writer) afterShortFrame() {
	w.wakeReader()
	if w.zeroedEnd-w.tail <= 3*lineSize {
		w.zeroUpTo(w.zeroedEnd + zeroBatchSize)
	}
	if start := ordered.LoadAcquire(&w.hints.replyStart); start != 0 {
		ordered.StoreRelease(&w.hints.replyStart, 0)
		w.prefetch.restart(min(int(start-1), w.tail))
	}
	if w.tail >= w.prefetch.trigger {
		size := w.prefetch.advance(w.tail, len(w.data))
		if w.hasSpace(w.base + uint64(w.prefetch.end)) {
			cacheline.PrefetchForWrite(w.data[w.prefetch.end-size : w.prefetch.end])
		}
	}
	w.slowPathAt = min(w.zeroedEnd-3*lineSize, w.prefetch.trigger)
}

// prepareReply is called by the receive half for a body of size bytes. After a body of one word it prefetches the line of
// the next frame, which the peer is polling. After a longer one, the peer would reclaim that line before the reply.
func (w *writer) prepareReply(size int) {
	tail := ordered.LoadAcquire(&w.hints.tail)
	if size <= 8 {
		cacheline.PrefetchForWrite(w.mapping[controlSize+tail:][:1])
	}
	ordered.StoreRelease(&w.hints.replyStart, tail+1)
}

func (w *writer) sendSlow(h wire.Header, body []byte) transport.SendResult {
	if w.isRevoked {
		w.shrink()
	}
	switch {
	case len(body) > w.maxBodySize || w.partial.body != nil:
		return w.sendInFragments(h, body)
	case w.writeFrame(h, body):
		return transport.Sent
	}
	return transport.WouldBlock
}

// writeFrame writes a frame with a body of at most maxBodySize bytes, and reports whether there was space.
func (w *writer) writeFrame(h wire.Header, body []byte) bool {
	switch dst, isZeroed := w.prepareFrame(len(body)); {
	case dst == nil:
		return false
	case isZeroed:
		copy(dst, body)
	default:
		w.copier.Copy(dst, body)
	}
	w.publishFrame(h, len(body))
	return true
}

// locateFrame returns the offsets of the next frame, of its body of size bytes, and of the frame after it.
func (w *writer) locateFrame(size int) (start, bodyOffset, next int) {
	for start = w.tail; ; start = 0 {
		bodyOffset, next = frameOffsets(start, size)
		if next+slotSize <= len(w.data) || start == 0 {
			return start, bodyOffset, next
		}
	}
}

// prepareFrame returns the memory for the next frame's body, or nil if there is no space.
// isZeroed says that this core has just zeroed it.
func (w *writer) prepareFrame(size int) (body []byte, isZeroed bool) {
	start, bodyOffset, next := w.locateFrame(size)
	base, wraps := w.base, start != w.tail
	if wraps {
		base += uint64(cap(w.data))
	} else if next < w.zeroedEnd && size <= wire.MaxBody {
		return w.data[bodyOffset : bodyOffset+size], true
	}
	if !w.hasSpace(base + uint64(next+slotSize)) {
		w.blocked, w.blockedAt = true, w.cachedConsumed
		return nil, false
	}
	if end := bodyOffset + cacheline.SampleSize; wraps && end <= len(w.data) && w.hasSpace(base+uint64(end)) {
		w.copier.SampleIfDue(w.data[bodyOffset:end], nil)
	}
	clear(w.data[next : next+slotSize])
	w.zeroedEnd = next + slotSize
	return w.data[bodyOffset : bodyOffset+size], false
}

// publishFrame follows prepareFrame, once the body has been written.
func (w *writer) publishFrame(h wire.Header, size int) {
	start, _, next := w.locateFrame(size)
	ordered.AnnotateRelease() // A long body is read without the engine lock, after the engine's annotation.
	publishHeader(w.data, start, h.WithSize(size))
	if start != w.tail {
		w.onWrap()
		w.publishWrap()
	}
	w.setTail(next)
	if size <= maxShortBodySize {
		w.afterShortFrame()
		return
	}
	w.wakeReader()
	if w.burstBytes > 0 && size <= maxPrezeroBodySize && w.zeroedEnd <= next+(next-start) {
		w.zeroUpTo(next + prezeroStep)
	}
	w.slowPathAt = 0
	w.burstBytes += next - start
	ordered.StoreRelease(&w.hints.needsPrezero, ^h.Meta&wire.More)
}

// hasSpace reports whether the writer may write up to the stream position end.
func (w *writer) hasSpace(end uint64) bool {
	if int64(end-w.cachedConsumed) > int64(cap(w.data)) {
		w.cachedConsumed = ordered.LoadAcquire(w.consumed)
	}
	return int64(end-w.cachedConsumed) <= int64(cap(w.data))
}

func (w *writer) zeroUpTo(end int) {
	end = min(end, len(w.data))
	if end > w.zeroedEnd && w.hasSpace(w.base+uint64(end)) {
		clear(w.data[w.zeroedEnd:end])
		w.zeroedEnd = end
	}
}

// onIdle is called by the receive half when a poll finds no frame.
func (w *writer) onIdle() {
	if ordered.LoadAcquire(&w.hints.needsPrezero) != 0 {
		w.prezero()
	}
}

func (w *writer) prezero() {
	if w.owner == nil || !w.owner.TryLockSend() {
		return
	}
	end := w.tail + w.burstBytes + lineSize
	before := w.zeroedEnd
	if w.burstBytes <= prezeroStep || w.burstBytes <= maxPrezeroSize && !w.copier.CrossesLLC() {
		w.zeroUpTo(min(end, before+prezeroStep))
	}
	if w.zeroedEnd == before || w.zeroedEnd >= end {
		w.burstBytes = 0
		ordered.StoreRelease(&w.hints.needsPrezero, 0)
	}
	w.owner.UnlockSend()
}
