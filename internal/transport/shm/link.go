// Package shm links two processes of one host by a ring buffer in each direction.
// The rings are in a sealed memfd. A Unix socket passes that file, serves as
// the doorbell, and reports the peer's exit.
//
// Each ring has one writer, so a stopped peer blocks no other, and no peer can read another's frames.
// The rings of a rank divide a budget (budget.go), and its idle links cost nothing to poll (interface.go).
package shm

import (
	"errors"

	"golang.org/x/sys/unix"

	"github.com/weft/weft/internal/socketpair"
	"github.com/weft/weft/internal/transport"
)

const (
	// With half of maxChunkSize, `weft bench --cells pingpong --sizes 1048576` takes 20% longer between cores with separate L3 caches.
	maxChunkSize  = 32 << 10
	initialWindow = 256 << 10
)

type ringLink struct {
	writer
	reader
	notifier
	// doorbellIn receives the peer's doorbell.
	doorbellIn int
	// links is nil for a link that has no Interface.
	links        *linkSet
	registration registration
	release      func() error
}

// newLink returns a link over the rings in and out, each of which starts with initialSize bytes.
func newLink(in, out []byte, initialSize int, buffers *bufferPool) *ringLink {
	l := new(ringLink)
	l.writer = writer{ring: newRing(out, initialSize, &l.notifier), allocatedSize: initialSize, buffers: buffers}
	l.setSize(initialSize)
	l.reader = reader{ring: newRing(in, initialSize, &l.notifier), peerWriter: &l.writer, buffers: buffers}
	l.reader.onWrap(initialSize)
	l.notifier = notifier{readyIndex: l.writer.readyIndex}
	return l
}

// NewLoopback returns a link that receives its own frames. It works on every platform.
func NewLoopback() (transport.Link, error) {
	doorbell, err := socketpair.New(unix.SOCK_STREAM)
	if err != nil {
		return nil, err
	}
	memory := make([]byte, mediumRingSize)
	l := newLink(memory, memory, len(memory), new(bufferPool))
	l.doorbellIn, l.doorbell = doorbell[0], doorbell[1]
	l.release = func() error { return unix.Close(doorbell[1]) }
	return l, nil
}

func (l *ringLink) Capabilities() transport.Capabilities {
	capabilities := transport.Capabilities{
		Transport: "shm", Descriptor: l.doorbellIn,
		AlwaysWatched: true, CheapPoll: true, SameHost: true, MayBeOvertaken: true,
		MaxChunkSize: getChunkSize(l.writer.initialSize), InitialWindow: initialWindow, Copier: &l.copier, Reserver: &l.writer,
	}
	if l.links != nil {
		capabilities.Interface = l.links
	}
	return capabilities
}

func (l *ringLink) SetOwner(owner transport.Owner) error {
	l.owner = owner
	if l.links == nil {
		return nil
	}
	return l.links.add(l)
}

func (l *ringLink) Fill([]byte) int { return 0 }
func (l *ringLink) Err() error      { return l.err }

func (l *ringLink) Close() error {
	if l.registration.set != nil {
		l.links.remove(l)
	}
	l.writer.lease.release()
	l.reader.lease.release()
	return errors.Join(unix.Close(l.doorbellIn), l.release())
}
