package tcp

import (
	"time"

	"golang.org/x/sys/unix"

	"github.com/weft/weft/internal/raw"
	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/internal/wire"
)

const (
	// maxCoalesceSize is how many bytes are buffered for one write.
	maxCoalesceSize = 64 << 10
	// maxTransferCoalesceSize replaces it while more frames of one transfer follow. With the frame
	// that exceeds it, a write still fits in two packets of 64 KiB; slightly more would need a third.
	maxTransferCoalesceSize = 119 << 10
	// A body of minDirectWriteSize bytes or more is written from the caller's memory, unless it is coalesced with later ones.
	minDirectWriteSize = 16 << 10
)

// sender turns frames into writes.
type sender struct {
	fd  int
	tls *tlsWriter
	// out[written:] has been accepted but not written.
	out     []byte
	written int
	// socketFull is set while the socket buffer has no space, and blocked once Send has returned WouldBlock.
	socketFull, blocked bool
	coalescer           coalescer
}

// clockOrigin is the zero of the coalescers' times.
var clockOrigin = time.Now()

func readClock() time.Duration { return time.Since(clockOrigin) }

func newSender(fd int, tracker *burstTracker) sender {
	return sender{fd: fd, coalescer: newCoalescer(tracker)}
}

func (s *sender) unsentBytes() int { return len(s.out) - s.written }

func (s *sender) hasPendingWrite() bool { return len(s.out) > 0 || s.socketFull }

// Send implements transport.Link.
func (s *sender) Send(h wire.Header, body []byte) transport.SendResult {
	if s.socketFull && s.unsentBytes()+len(body) >= maxCoalesceSize {
		s.write(nil)
		if s.socketFull {
			s.blocked = true
			return transport.WouldBlock
		}
	}
	h = h.WithSize(len(body))
	if len(body) >= maxCoalesceSize {
		s.write(s.appendFrame(h, body))
	} else if now, isDue := s.countFrame(h, len(body)); isDue {
		s.writeBurst(now, s.appendFrame(h, body))
	} else {
		s.out = append(h.Append(s.out), body...)
	}
	if s.hasPendingWrite() {
		return transport.Buffered
	}
	return transport.Sent
}

// Append implements transport.Buffers.
func (s *sender) Append(h wire.Header, body []byte) transport.SendResult {
	if s.unsentBytes()+len(body) >= maxCoalesceSize {
		return s.Send(h, body)
	}
	s.out = append(h.WithSize(len(body)).Append(s.out), body...)
	return transport.Buffered
}

// countFrame updates the coalescer for a frame with a body of size bytes. If a write is due, it also returns the time.
func (s *sender) countFrame(h wire.Header, size int) (now time.Duration, isDue bool) {
	switch {
	case s.socketFull:
	case h.Meta&wire.More != 0:
		if len(s.out)+size >= maxTransferCoalesceSize {
			return readClock(), true
		}
	case len(s.out)+size >= maxCoalesceSize:
		return readClock(), true
	case !s.coalescer.appendUntimed():
		now = readClock()
		return now, s.coalescer.appendTimed(now)
	}
	return 0, false
}

// appendFrame buffers a frame that is about to be written. It returns the body in place of copying it, if that is long.
func (s *sender) appendFrame(h wire.Header, body []byte) (directBody []byte) {
	if len(body) < minDirectWriteSize {
		s.out = append(h.Append(s.out), body...)
		return nil
	}
	// The kernel's copy is slow unless source and destination are aligned alike, and a write usually starts on a cache line.
	// Without this padding, `weft bench --cells stream --sizes 1048576` takes a third longer.
	padding := (int(raw.Address(body)) - s.unsentBytes() - wire.HeaderSize) & maxPadding
	s.out = appendPaddedHeader(s.out, h, padding)
	return body
}

// Flush implements transport.Link.
func (s *sender) Flush() bool {
	if s.socketFull {
		s.write(nil)
	} else if len(s.out) > 0 {
		s.writeBurst(readClock(), nil)
	}
	return !s.hasPendingWrite()
}

// writeBurst is write for frames that could have been coalesced.
func (s *sender) writeBurst(start time.Duration, body []byte) {
	s.coalescer.beforeWrite(start)
	s.write(body)
	s.coalescer.tracker.recordWrite(start, readClock())
}

// write writes the buffered bytes and then body, and buffers whatever the kernel does not accept.
func (s *sender) write(body []byte) {
	buffered := s.unsentBytes()
	var n int
	var errno unix.Errno
	if s.tls == nil {
		n, errno = writeVector(s.fd, s.out[s.written:], body)
	} else {
		n, errno = s.tls.encrypt(s.out[s.written:], body)
	}
	if errno != 0 && !wouldBlock(errno) {
		// The receiver reports the failure, after the frames that did arrive.
		_ = unix.Shutdown(s.fd, unix.SHUT_WR)
		n = buffered + len(body)
	}
	if n < buffered {
		s.written += n
		s.out = append(s.out, body...)
	} else {
		s.out, s.written = append(s.out[:0], body[n-buffered:]...), 0
	}
	if s.written > s.unsentBytes() {
		s.out, s.written = s.out[:copy(s.out, s.out[s.written:])], 0
	}
	s.socketFull = len(s.out) > 0 || wouldBlock(errno)
	s.coalescer.setBuffering(false)
}

// shrinkBuffer frees a buffer that grew while the socket was full. The buffer must be empty.
func (s *sender) shrinkBuffer() {
	if cap(s.out) > 2*maxCoalesceSize {
		s.out = nil
	}
}
