package tcp

import (
	"fmt"

	"github.com/weft/weft/internal/wire"
)

const (
	maxReadSize = 64 << 10
	// After a long frame, reads are short, so that most of the next one can go
	// directly to its destination. They lengthen again when short frames fill them.
	shortReadSize = 4 << 10
)

// receiver turns reads into frames.
type receiver struct {
	fd  int
	tls *tlsReader
	// in[start:end] has been read but not returned.
	in         []byte
	start, end int
	readSize   int
	// data is the Data frame that is being returned in parts, with remaining bytes to come.
	data      wire.Header
	remaining int
	// A long Data frame is offered to Fill before it is read into the buffer. emptyPartDue is set until Next has
	// made that offer, by returning an empty part, and fillOffered until Fill or a read has taken some bytes.
	emptyPartDue, fillOffered bool
	err                       error
}

func newReceiver(fd int) receiver {
	return receiver{fd: fd, in: make([]byte, shortReadSize), readSize: shortReadSize}
}

// Next implements transport.Link.
func (r *receiver) Next() (wire.Header, []byte) {
	h, body := r.Take()
	if h.Kind() == wire.None && r.Receive() {
		return r.Take()
	}
	return h, body
}

// Receive reads from the socket unless a frame is buffered, and reports whether Next has a frame.
func (r *receiver) Receive() bool {
	for !r.hasFrame() {
		if r.remaining >= shortReadSize && !r.fillOffered {
			r.emptyPartDue, r.fillOffered = true, true
			break
		}
		r.fillOffered = false
		if !r.readMore() {
			return r.err != nil
		}
	}
	return true
}

// Take implements transport.Buffers.
func (r *receiver) Take() (wire.Header, []byte) {
	in := r.in[r.start:r.end]
	if r.remaining == 0 && len(in) >= wire.HeaderSize {
		h, bodyStart := parsePaddedHeader(in)
		switch end := bodyStart + h.Size(); {
		case isMalformed(h):
			r.err = fmt.Errorf("malformed frame %#x", h.Meta)
			r.start = r.end
		case end <= len(in):
			r.start += end
			return h, in[bodyStart:end:end]
		case h.Kind() == wire.Data && bodyStart <= len(in):
			r.data, r.remaining, r.emptyPartDue = h, h.Size(), true
			r.start += bodyStart
			in = in[bodyStart:]
		}
	}
	if n := min(len(in), r.remaining); n > 0 || r.emptyPartDue {
		r.start += n
		r.remaining -= n
		r.emptyPartDue = false
		return r.data.WithSize(n), in[:n:n]
	}
	if r.err != nil {
		return wire.Header{Meta: uint64(wire.LinkFailed)}, nil
	}
	return wire.Header{}, nil
}

func isMalformed(h wire.Header) bool {
	return h.Kind() == wire.None || h.Kind() >= wire.Wrap || h.Kind() != wire.Data && h.Size() > wire.MaxBody
}

// hasFrame reports whether Next has something to return without reading.
func (r *receiver) hasFrame() bool {
	in := r.in[r.start:r.end]
	if r.err != nil || r.remaining > 0 {
		return r.err != nil || len(in) > 0 || r.emptyPartDue
	}
	if len(in) < wire.HeaderSize {
		return false
	}
	h, bodyStart := parsePaddedHeader(in)
	return isMalformed(h) || h.Kind() == wire.Data && bodyStart <= len(in) || bodyStart+h.Size() <= len(in)
}

// readMore reports whether anything arrived.
func (r *receiver) readMore() bool {
	if unread := r.in[r.start:r.end]; r.end == len(r.in) && len(r.in) < maxReadSize {
		// The buffer grows only when it fills, which on most links of a large job it never does.
		r.in = make([]byte, 2*len(r.in))
		r.start, r.end = 0, copy(r.in, unread)
	} else if r.start > 0 {
		r.start, r.end = 0, copy(r.in, unread)
	}
	space := r.in[r.end:min(r.end+r.readSize, len(r.in))]
	n := r.readInto(space, nil)
	r.end += n
	if n == len(space) {
		r.readSize = maxReadSize
	}
	return n > 0
}

// Fill implements transport.Link. It also reads the start of what follows the frame, which saves a call.
func (r *receiver) Fill(dst []byte) int {
	if r.remaining == 0 || r.start < r.end || len(dst) == 0 || r.err != nil {
		return 0
	}
	var after []byte
	if len(dst) >= r.remaining {
		dst, after = dst[:r.remaining], r.in[:256]
	}
	n := r.readInto(dst, after)
	r.start, r.end = 0, max(n-len(dst), 0)
	n -= r.end
	r.remaining -= n
	r.readSize = shortReadSize
	r.emptyPartDue, r.fillOffered = false, n == 0
	return n
}

func (r *receiver) readInto(first, second []byte) (n int) {
	if r.tls != nil {
		n, r.err = r.tls.decrypt(first)
		return n
	}
	n, errno := readVector(r.fd, first, second)
	if n == 0 && !wouldBlock(errno) {
		r.err = newDisconnectError(errno)
	}
	return n
}
