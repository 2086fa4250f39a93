// Package tcp links two processes by a TCP connection that the engine polls
// itself. Both ends authenticate with the secret in a TLS handshake. Frames then
// travel in TLS records, or in plaintext if both ends allow it.
package tcp

import (
	"errors"
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/internal/wire"
)

const (
	maxChunkSize = 256 << 10
	// On loopback the kernel reuses its pages when a write ends, and after a short write they are still in the
	// reader's cache. With maxChunkSize instead, `weft bench --cells pingpong --sizes 1048576` takes 44% longer.
	loopbackChunkSize = 1 << 20
	initialWindow     = 1 << 20
	// falseSharingRange covers a pair of cache lines, which CPUs prefetch together.
	falseSharingRange = 128
)

// socketLink has a send half and a receive half, which may run concurrently. Arm and Close use both.
type socketLink struct {
	sender
	_ [falseSharingRange]byte
	receiver
	monitor       *keepAliveMonitor
	chunkSize     int
	roundTripTime time.Duration
	_             [falseSharingRange]byte
}

func (l *socketLink) Capabilities() transport.Capabilities {
	capabilities := transport.Capabilities{
		Transport: "tcp", Descriptor: l.sender.fd, MaxChunkSize: l.chunkSize, InitialWindow: initialWindow,
		RoundTripTime: l.roundTripTime, Buffers: l,
	}
	if l.receiver.tls != nil {
		capabilities.Transport = "tls"
	}
	return capabilities
}

func (l *socketLink) Err() error { return l.monitor.translateError(l.err) }

// IsPathUp implements transport.PathMonitor.
func (l *socketLink) IsPathUp() bool { return isAcknowledging(l.sender.fd) }

func (l *socketLink) Arm() transport.ArmResult {
	if r := l.receiver.tls; r != nil && !r.drained && !l.hasFrame() && l.readMore() {
		// Data that is buffered inside TLS causes no event.
		return transport.NotArmed
	}
	switch {
	case l.hasFrame():
		return transport.NotArmed
	case l.hasPendingWrite():
		return transport.ArmedForReadWrite
	case l.blocked:
		l.blocked = false
		return transport.NotArmed
	}
	l.shrinkBuffer()
	return transport.ArmedForRead
}

func (l *socketLink) SetOwner(transport.Owner) error { return nil }
func (l *socketLink) Disarm(bool)                    {}
func (l *socketLink) RingDoorbell()                  {}

func (l *socketLink) Close() error {
	l.coalescer.setBuffering(false)
	l.monitor.stop()
	l.receiver.tls.stopRekeying()
	return unix.Close(l.sender.fd)
}

// On this link, the top 6 bits of a header's body size count the bytes of padding between header and body.
const paddingShift, maxPadding = 58, 63

func appendPaddedHeader(b []byte, h wire.Header, padding int) []byte {
	h.Meta |= uint64(padding) << paddingShift
	return append(h.Append(b), make([]byte, padding)...)
}

func parsePaddedHeader(b []byte) (h wire.Header, bodyStart int) {
	h = wire.ParseHeader(b)
	padding := int(h.Meta >> paddingShift)
	h.Meta &= 1<<paddingShift - 1
	return h, wire.HeaderSize + padding
}

func wouldBlock(errno unix.Errno) bool { return errno == unix.EAGAIN || errno == unix.EINTR }

func newDisconnectError(errno unix.Errno) error {
	if errno == 0 || errors.Is(errno, unix.ECONNRESET) {
		return transport.ErrDisconnected
	}
	return fmt.Errorf("%w: %w", transport.ErrDisconnected, errno)
}
