package shm

import (
	"fmt"

	"github.com/weft/weft/internal/cacheline"
	"github.com/weft/weft/internal/ordered"
	"github.com/weft/weft/internal/wire"
)

type reader struct {
	ring
	head int
	// Space is released in batches, when head reaches releaseAt, because every
	// store to consumed invalidates the writer's copy of that cache line.
	releaseAt, releaseBatchSize int
	base                        uint64
	prefetch                    prefetcher
	// slowPathAt is the offset from which Next must take the slow path.
	slowPathAt int
	// wasEmpty is set after a poll that found no frame. peerWriter writes to the same peer.
	wasEmpty   bool
	peerWriter *writer
	// err is reported once the ring is empty.
	err error
	armState
	lease     lease
	wrapCount int
	// assembly holds the fragments of a frame. isAssembled is set once that frame has been returned.
	assembly    []byte
	isAssembled bool
	buffers     *bufferPool
}

// Next implements transport.Link.
func (r *reader) Next() (wire.Header, []byte) {
	head := r.head
	if head >= r.slowPathAt || r.err != nil {
		return r.nextSlow()
	}
	meta := ordered.LoadAcquire(wordAt(r.data, head))
	if meta == 0 {
		r.wasEmpty = true
		r.peerWriter.onIdle()
		return wire.Header{}, nil
	}
	h := readHeader(r.data, head, meta)
	if h.Size() > slotSize-wire.HeaderSize || !isEngineKind(h.Kind()) {
		return r.nextSlow()
	}
	if r.wasEmpty {
		r.onFirstFrame(h)
	}
	// Fast path for a frame of one slot. slowPathAt leaves space for the slot after it.
	r.head = head + slotSize
	return h, slotBody(r.data, head, h.Size())
}

// Receive implements transport.Link.
func (r *reader) Receive() bool {
	if r.hasFrame() {
		return true
	}
	if r.head >= r.releaseAt {
		r.releaseSpace()
	}
	r.wasEmpty = true
	r.peerWriter.onIdle()
	return false
}

func (r *reader) hasFrame() bool {
	return ordered.LoadAcquire(wordAt(r.data, r.head)) != 0 || r.err != nil
}

func (r *reader) nextSlow() (wire.Header, []byte) {
	r.freeDeliveredFrame()
	for {
		if r.head >= r.releaseAt {
			r.releaseSpace()
		}
		meta := ordered.LoadAcquire(wordAt(r.data, r.head))
		if meta == 0 {
			r.wasEmpty = true
			if r.err != nil {
				meta = uint64(wire.LinkFailed)
			}
			r.peerWriter.onIdle()
			return wire.Header{Meta: meta}, nil
		}
		if r.wasEmpty {
			r.onFirstFrame(wire.Header{Meta: meta})
		}
		h := readHeader(r.data, r.head, meta)
		if h.Kind() == wire.Wrap && r.head > 0 {
			r.wrap(h.Size())
			continue
		}
		bodyOffset, next := frameOffsets(r.head, h.Size())
		if next+slotSize > len(r.data) || !isEngineKind(h.Kind()) && (h.Kind() != wire.Fragment || h.Size() == 0) {
			return r.fail(fmt.Errorf("corrupt frame %#x in shared memory", meta))
		}
		if r.head >= r.prefetch.trigger && h.Size() <= maxShortBodySize {
			size := r.prefetch.advance(next, len(r.data))
			cacheline.Prefetch(r.data[r.prefetch.end-size : r.prefetch.end])
		}
		r.head, r.slowPathAt = next, 0
		body := r.data[bodyOffset : bodyOffset+h.Size() : bodyOffset+h.Size()]
		switch {
		case h.Kind() == wire.Fragment || r.assembly != nil:
			h, body = r.assemble(h, body)
			if h.Kind() == wire.None {
				continue
			}
		case r.fencedFrames > 0:
			r.countFencedFrame()
		default:
			r.slowPathAt = min(r.releaseAt, r.prefetch.trigger, len(r.data)-slotSize)
		}
		return h, body
	}
}

func (r *reader) wrap(size int) {
	r.onWrap(size)
	r.head, r.releaseAt, r.slowPathAt = 0, 0, 0
	r.base += uint64(cap(r.data))
	r.prefetch.restart(0)
}

func (r *reader) fail(err error) (wire.Header, []byte) {
	r.err = err
	return wire.Header{Meta: uint64(wire.LinkFailed)}, nil
}

func (r *reader) onFirstFrame(h wire.Header) {
	// The first frame after an idle period often gets a reply, whose cache line the peer is polling.
	if h.Size() <= maxShortBodySize {
		r.peerWriter.prepareReply(h.Size())
	}
	r.prefetch.restart(r.head)
	r.wasEmpty = false
	r.slowPathAt = min(r.slowPathAt, r.prefetch.trigger)
}

func (r *reader) releaseSpace() {
	ordered.StoreRelease(r.consumed, r.base+uint64(r.head))
	r.releaseAt = r.head + r.releaseBatchSize
	if r.head == 0 {
		r.releaseAt = slotSize // An idle ring can shrink only once its first slot is free.
	}
	r.wakeWriter()
}
