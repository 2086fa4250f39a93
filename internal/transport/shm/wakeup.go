package shm

import (
	"errors"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/weft/weft/internal/ordered"
	"github.com/weft/weft/internal/transport"
)

// The values of a ring's reader wakeup word say what the writer does after it publishes a frame. It loads the word
// with no fence, since a fence waits for the cache line that the reader is polling. So a reader that leaves
// the state polled may be missed, and has to check again later. Only a busy link enters that state.
//
// The writer wakeup word is asleep while the writer waits for space, and otherwise polled.
const (
	polled uint64 = iota // Nothing.
	fenced               // Load the word again after a fence.
	armed                // Also swap it for fenced, and mark the link in the reader's ready set.
	asleep               // Also ring the doorbell.
)

// framesUntilPolled fences cost less than the wakeup for a second arming.
const framesUntilPolled = 64

// notifier reports events to the peer's endpoint. It is safe for concurrent use.
type notifier struct {
	doorbell int
	// readySet is nil if the peer has no Interface. readyIndex holds the link's index in it.
	readySet   *readySet
	readyIndex *uint64
}

func (n *notifier) notify(state uint64) {
	if state >= armed && n.readySet != nil {
		n.readySet.mark(ordered.LoadAcquire(n.readyIndex))
	}
	if state >= asleep {
		n.RingDoorbell()
	}
}

// RingDoorbell implements transport.Link.
func (n *notifier) RingDoorbell() {
	// A full socket has a wakeup pending already, and Disarm detects a closed one.
	_ = unix.Sendto(n.doorbell, []byte{0}, unix.MSG_NOSIGNAL, nil)
}

// wakeReader follows the publication of a frame.
func (w *writer) wakeReader() {
	if ordered.LoadAcquire(w.readerWakeup) != polled {
		w.fenceAndWakeReader()
	}
}

func (w *writer) fenceAndWakeReader() {
	// Adding 0 is a fence and a load. A swap could undo the reader's change to polled.
	if atomic.AddUint64(w.readerWakeup, 0) >= armed {
		w.peer.notify(atomic.SwapUint64(w.readerWakeup, fenced))
	}
}

// wakeWriter follows the release of space.
func (r *reader) wakeWriter() {
	if ordered.LoadAcquire(r.writerWakeup) != polled {
		r.peer.notify(atomic.SwapUint64(r.writerWakeup, polled))
	}
}

// armState is a link's record of the wakeups that it has requested.
type armState struct {
	// armedHead is the word in which the next frame will appear. It is nil unless the link is armed.
	armedHead *uint64
	// awaitsSpace is set while the writer wakeup word is in use.
	awaitsSpace bool
	// fencedFrames counts down the frames until the state becomes polled. It is 0 in that state.
	fencedFrames int
	// isFenced is set while the writer is known to have seen a state other than polled.
	isFenced bool
}

// countFencedFrame is called for each frame while fencedFrames is positive.
func (r *reader) countFencedFrame() {
	r.fencedFrames--
	if r.fencedFrames == 0 && r.armedHead == nil {
		r.isFenced = false
		ordered.StoreRelease(r.readerWakeup, polled)
	}
}

// Arm implements transport.Link.
func (l *ringLink) Arm() transport.ArmResult {
	r := &l.reader
	if r.armedHead != nil {
		r.isFenced = true // This is the second arming.
	} else if r.hasFrame() {
		return transport.NotArmed
	} else {
		l.armReader()
	}
	switch {
	case r.err != nil || l.hasEvent() || !l.armWriter():
		return transport.NotArmed
	case r.isFenced && !r.awaitsSpace:
		return transport.ArmedForRead
	}
	return transport.ArmedUnfenced
}

func (l *ringLink) armReader() {
	r := &l.reader
	r.releaseSpace()
	r.freeDeliveredFrame()
	r.armedHead = wordAt(r.data, r.head)
	if l.registration.set == nil {
		atomic.StoreUint64(r.readerWakeup, asleep)
	} else {
		atomic.StoreUint64(r.readerWakeup, armed)
		l.registration.set.addRecent(l)
	}
}

// armWriter requests a wakeup for when a blocked frame may fit, and reports false if it may fit already.
func (l *ringLink) armWriter() bool {
	w := &l.writer
	if !w.blocked {
		return true
	}
	l.awaitsSpace = true
	atomic.StoreUint64(w.writerWakeup, asleep)
	w.blocked = ordered.LoadAcquire(w.consumed) == w.blockedAt
	return w.blocked
}

// hasEvent reports whether the link is armed, and has a reason to be disarmed.
func (l *ringLink) hasEvent() bool {
	return l.armedHead != nil && (ordered.LoadAcquire(l.reader.readerWakeup) < armed || ordered.LoadAcquire(l.armedHead) != 0 ||
		l.awaitsSpace && ordered.LoadAcquire(l.writer.writerWakeup) == polled)
}

// Disarm implements transport.Link.
func (l *ringLink) Disarm(signaled bool) {
	r, set := &l.reader, l.registration.set
	if r.armedHead != nil {
		wasNotified := atomic.SwapUint64(r.readerWakeup, fenced) == fenced
		r.isFenced = r.isFenced || wasNotified
		r.armedHead, r.fencedFrames, r.slowPathAt = nil, framesUntilPolled, 0
	}
	if r.awaitsSpace {
		r.awaitsSpace = false
		ordered.StoreRelease(l.writer.writerWakeup, polled)
	}
	if set != nil {
		set.endSleep()
	}
	if signaled && (set == nil || l.registration.isReadable) {
		l.registration.isReadable = false
		l.drainDoorbell()
	}
}

func (l *ringLink) drainDoorbell() {
	var wakeups [64]byte
	n, err := unix.Read(l.doorbellIn, wakeups[:])
	if n <= 0 && !errors.Is(err, unix.EAGAIN) && !errors.Is(err, unix.EINTR) {
		l.err = transport.ErrDisconnected
	}
}
