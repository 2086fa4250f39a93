package shm

import (
	"fmt"
	"sync"

	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/internal/wire"
)

// A frame that is too long for a small ring travels in fragments. Those of Data are Data frames. For another
// kind, wire.Fragment frames carry the start of the body, and a frame with the real header carries its end.

type frameBuffer = [wire.MaxBody]byte

// bufferPool lends a link a buffer while it has a partial frame, so that an idle link holds none.
type bufferPool struct{ pool sync.Pool }

func (p *bufferPool) get() []byte {
	buffer, ok := p.pool.Get().(*frameBuffer)
	if !ok {
		buffer = new(frameBuffer)
	}
	return buffer[:0]
}

func (p *bufferPool) put(buffer []byte) { p.pool.Put((*frameBuffer)(buffer[:wire.MaxBody])) }

// partialFrame is an accepted frame of which body[written:] is not in the ring yet.
type partialFrame struct {
	header  wire.Header
	body    []byte
	written int
}

// getMaxBodySize returns the longest body that is sure to fit once the reader has read everything in dataSize bytes.
func getMaxBodySize(dataSize int) int { return (dataSize/3 - 2*lineSize) &^ (lineSize - 1) }

// getChunkSize returns a length that either fits in a ring of ringSize bytes or in a frameBuffer.
func getChunkSize(ringSize int) int {
	return min(max(getMaxBodySize(ringSize-controlSize), wire.MaxInline), maxChunkSize)
}

// sendInFragments is Send for a long frame, or for one that follows a partial frame.
func (w *writer) sendInFragments(h wire.Header, body []byte) transport.SendResult {
	if !w.Flush() {
		return transport.WouldBlock
	}
	written, done := w.writeFragments(h, body)
	switch {
	case done:
		return transport.Sent
	case written == 0:
		return transport.WouldBlock
	}
	w.partial = partialFrame{header: h, body: append(w.buffers.get(), body[written:]...)}
	return transport.Buffered
}

// writeFragments writes as much of body as fits.
func (w *writer) writeFragments(h wire.Header, body []byte) (written int, done bool) {
	for {
		fragmentHeader, fragment := h, body[written:]
		if len(fragment) > w.maxBodySize {
			fragment = fragment[:w.maxBodySize]
			if h.Kind() != wire.Data {
				fragmentHeader = wire.Header{Meta: uint64(wire.Fragment)}
			}
		}
		if !w.writeFrame(fragmentHeader, fragment) {
			return written, false
		}
		written += len(fragment)
		if written == len(body) {
			return written, true
		}
	}
}

// Flush implements transport.Link.
func (w *writer) Flush() bool {
	p := &w.partial
	if p.body == nil {
		return true
	}
	written, done := w.writeFragments(p.header, p.body[p.written:])
	p.written += written
	if done {
		w.buffers.put(p.body)
		p.body = nil
	}
	return done
}

// assemble adds a fragment to r.assembly. It returns the whole frame after its last fragment, and otherwise kind None.
func (r *reader) assemble(h wire.Header, fragment []byte) (wire.Header, []byte) {
	if size := len(r.assembly) + len(fragment); size > wire.MaxBody {
		return r.fail(fmt.Errorf("a fragmented frame of %d bytes in shared memory is over the limit of %d", size, wire.MaxBody))
	}
	if r.assembly == nil {
		r.assembly = r.buffers.get()
	}
	r.assembly = append(r.assembly, fragment...)
	if h.Kind() == wire.Fragment {
		return wire.Header{}, nil
	}
	r.isAssembled = true
	return h.WithSize(len(r.assembly)), r.assembly[:len(r.assembly):len(r.assembly)]
}

// freeDeliveredFrame frees the buffer of a frame that assemble has returned.
func (r *reader) freeDeliveredFrame() {
	if r.isAssembled {
		r.buffers.put(r.assembly)
		r.assembly, r.isAssembled = nil, false
	}
}
