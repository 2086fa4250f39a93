package shm

import (
	"github.com/weft/weft/internal/ordered"
	"github.com/weft/weft/internal/wire"
)

// Reserve implements transport.Reserver. It declines a body that Send would fragment, or copy with non-temporal stores.
func (w *writer) Reserve(size int) (body []byte, isFull bool) {
	if size <= maxShortBodySize {
		return w.reserveShort(size), false
	}
	if size > w.maxBodySize || w.isRevoked || w.partial.body != nil || !w.copier.SkipCopy(size) {
		return nil, false
	}
	body, _ = w.prepareFrame(size)
	return body, body == nil
}

// Commit implements transport.Reserver.
func (w *writer) Commit(h wire.Header, size int) {
	if size > maxShortBodySize {
		w.publishFrame(h, size)
		return
	}
	_, next := frameOffsets(w.tail, size)
	ordered.AnnotateRelease()
	publishHeader(w.data, w.tail, h.WithSize(size))
	w.setTail(next)
	if ordered.LoadAcquire(w.readerWakeup) != polled || next > w.slowPathAt {
		w.afterShortFrame()
	}
}

// reserveShort returns nil unless the frame lies in zeroed memory. Send writes a frame of one slot faster.
func (w *writer) reserveShort(size int) []byte {
	bodyOffset, next := frameOffsets(w.tail, size)
	if size <= slotSize-wire.HeaderSize || next >= w.zeroedEnd || w.partial.body != nil {
		return nil
	}
	return w.data[bodyOffset : bodyOffset+size]
}
