package shm

import (
	"golang.org/x/sys/unix"

	"github.com/weft/weft/internal/memory"
	"github.com/weft/weft/internal/ordered"
	"github.com/weft/weft/internal/wire"
)

// A ring with much traffic expands to mediumRingSize and then to its capacity: the reader grants each size, and the
// writer allocates the pages. Either end takes the memory of an idle ring back when another ring needs it.

// wrapsToExpand wraps take about as long as allocating the next size can.
const wrapsToExpand = 32

func (r *ring) getNextSize(size int) int {
	if medium := roundToPages(mediumRingSize); size < medium {
		return min(medium, len(r.mapping))
	}
	return len(r.mapping)
}

// onWrap is called with the size that the writer gives the ring.
func (r *reader) onWrap(size int) {
	r.releaseBatchSize = min(size, mediumRingSize) / 8
	if r.lease.quota == nil {
		return
	}
	r.lease.countTraffic(r.head)
	r.wrapCount++
	if r.wrapCount%wrapsToExpand != 0 {
		return
	}
	nextSize := r.getNextSize(max(size, r.initialSize))
	if r.lease.resize(nextSize - r.initialSize) {
		ordered.StoreRelease(r.granted, uint64(nextSize))
	}
}

// revokeGrant is the reclaim function of a reader's lease. The pages stay in the writer's quota until it frees them.
func (r *reader) revokeGrant() bool {
	ordered.StoreRelease(r.granted, 0)
	_ = unix.Madvise(r.mapping[r.initialSize:], unix.MADV_DONTNEED) // It only removes them from this process's resident set.
	return true
}

func (w *writer) getSize() int { return controlSize + len(w.data) }

func (w *writer) setSize(size int) {
	w.data = w.data[:size-controlSize]
	w.maxBodySize = getMaxBodySize(len(w.data))
}

func (w *writer) isGranted(size int) bool {
	return size == w.initialSize || uint64(size) <= ordered.LoadAcquire(w.granted)
}

// publishWrap sends the reader from the tail to the start of the ring, whose first word must be valid.
func (w *writer) publishWrap() {
	ordered.StoreRelease(wordAt(w.mapping, controlSize+w.tail), wire.Header{Meta: uint64(wire.Wrap)}.WithSize(w.getSize()).Meta)
	w.base += uint64(cap(w.data))
	w.prefetch.restart(0)
}

// onWrap is called before publishWrap, when the ring is full up to its end.
func (w *writer) onWrap() {
	if w.lease.quota == nil {
		return
	}
	w.lease.countTraffic(w.tail)
	if w.freeUnusedPages() {
		w.lease.release()
	}
	w.isRevoked = !w.isGranted(w.getSize())
	w.wrapCount++
	size := w.getNextSize(w.getSize())
	if w.wrapCount < wrapsToExpand || size <= w.allocatedSize || !w.isGranted(size) {
		return
	}
	w.wrapCount = 0
	if !w.lease.resize(size - w.initialSize) {
		return
	}
	if memory.Populate(w.mapping[:size]) != nil {
		_ = memory.Discard(w.mapping[w.allocatedSize:size]) // It may have allocated some.
		w.lease.resize(w.allocatedSize - w.initialSize)
		return
	}
	w.allocatedSize = size
	w.setSize(size)
}

// shrink returns the ring to its initial size, unless the reader still needs the first slot.
func (w *writer) shrink() {
	if !w.hasSpace(w.base + uint64(cap(w.data)) + slotSize) {
		return
	}
	clear(w.data[:slotSize])
	w.setSize(w.initialSize)
	w.publishWrap()
	w.setTail(0)
	w.zeroedEnd, w.slowPathAt, w.wrapCount, w.isRevoked = slotSize, 0, 0, false
	w.wakeReader()
}

// freeUnusedPages frees the pages of a ring that has shrunk, once the reader has left them. It reports whether it did.
func (w *writer) freeUnusedPages() bool {
	if w.allocatedSize == w.getSize() || !w.hasSpace(w.base+uint64(cap(w.data))) ||
		memory.Discard(w.mapping[w.initialSize:w.allocatedSize]) != nil {
		return false
	}
	w.allocatedSize = w.initialSize
	return true
}

// reclaimPages is the reclaim function of a writer's lease. Its first call shrinks the ring, and a later one frees the pages.
func (w *writer) reclaimPages() bool {
	if w.owner == nil || !w.owner.TryLockSend() {
		return false
	}
	defer w.owner.UnlockSend()
	if w.getSize() > w.initialSize {
		w.shrink()
	}
	return w.freeUnusedPages()
}
