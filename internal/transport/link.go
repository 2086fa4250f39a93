// Package transport defines the interfaces between the engine and the transports.
// A link carries frames to one peer, in order, and does not interpret them.
// Package transporttest has the conformance suite that every link passes.
package transport

import (
	"errors"
	"time"

	"github.com/weft/weft/internal/cacheline"
	"github.com/weft/weft/internal/wire"
)

// ErrDisconnected is the Err of a link whose other end was closed, or whose process ended.
var ErrDisconnected = errors.New("connection lost")

// PathError is the Err of a link whose path has failed, for example because a port is down or packets are not
// acknowledged. Unlike other errors it does not say that the peer has ended, so another path may still work.
type PathError struct {
	// Cause wraps ErrDisconnected.
	Cause error
	// Silence is how long the peer is known not to have responded on the path.
	Silence time.Duration
}

func (e PathError) Error() string { return e.Cause.Error() }
func (e PathError) Unwrap() error { return e.Cause }

// PathMonitor is implemented by a Link that can tell a failed path from a peer whose process is busy or stopped.
type PathMonitor interface {
	// IsPathUp reports whether the peer's host is known to acknowledge what has been transmitted. It needs both halves.
	IsPathUp() bool
}

// Link is one end of a connection. No method blocks, and none retains a slice that it is given.
//
// A link has a send half (Send and Flush) and a receive half (Next, Receive, Fill and Err). One call of each half may
// run concurrently with one of the other. SetOwner, Arm and Close need both halves to themselves, as does Disarm without Buffers.
// Disarm is not concurrent with Next or Take. To keep sending, a link may need an Owner and calls of its receive half.
// Capabilities and RingDoorbell may be called at any time before Close.
type Link interface {
	Capabilities() Capabilities
	// SetOwner is called at most once, before the link is armed.
	SetOwner(Owner) error

	// Send accepts a whole frame or none of it. The body is at most wire.MaxBody bytes, or
	// Capabilities.MaxChunkSize for Data. A failed link discards frames; Next reports the failure.
	Send(h wire.Header, body []byte) SendResult
	// Flush transmits buffered frames, and reports whether none remains buffered.
	Flush() bool

	// Next returns the next frame, whose body is valid until the next call of Next, Receive, Fill, Arm
	// or Close. The kind is None if there is no frame, and LinkFailed once the connection has
	// ended and every frame has been read. A Data frame may arrive as several, some of them empty.
	Next() (wire.Header, []byte)
	// Receive does the costly part of receiving, such as a system call or decryption, into the link's own buffer.
	// It loses no frame that Next has not returned yet. It reports whether Next has work, which is nearly always a frame.
	Receive() bool
	// Fill reads more of the Data frame that Next has just returned a part of directly
	// into dst, and returns the byte count. It may always return 0, and need not be called.
	Fill(dst []byte) int
	// Err returns the cause of LinkFailed.
	Err() error

	// Arm ends the polling of the link. Unless it returns NotArmed, the link's Interface has an event
	// when a frame arrives, or when space becomes free after WouldBlock or for buffered frames.
	Arm() ArmResult
	// Disarm resumes polling. signaled says whether the Interface reported an event, which it may for a link that is not armed.
	Disarm(signaled bool)
	// RingDoorbell makes the descriptor of the peer's Interface readable, armed or not. It may do nothing.
	RingDoorbell()

	// Close frees the link. Transmitted frames still arrive, if this end has read all that was sent to it.
	Close() error
}

// Buffers is the user-space buffers of a link whose Send and Next make system calls. The engine uses
// them while it holds the endpoint's lock, and calls Flush and Receive once it has released that.
type Buffers interface {
	// Append is Send, but leaves a short frame to Flush. It belongs to the send half.
	Append(h wire.Header, body []byte) SendResult
	// Take is Next, but returns only what Receive has read. It belongs to the receive half.
	Take() (wire.Header, []byte)
}

// Reserver lets the sender build a frame's body in the link's own memory. It belongs to the send half.
type Reserver interface {
	// Reserve returns memory for a body of size bytes, under the limits of Send. If it returns nil, either
	// isFull is set and Send would block, or the caller must use Send. Otherwise Commit must follow.
	Reserve(size int) (body []byte, isFull bool)
	// Commit sends the body that the latest call of the send half has reserved, with the same size.
	Commit(h wire.Header, size int)
}

// Owner is the user of a link. It grants the send half to a transport that has optional work for it, such as
// preparing buffers while the receive half is idle. Every other user of the send half holds the same lock.
type Owner interface {
	TryLockSend() bool
	UnlockSend()
}

// SendResult is the result of Send.
type SendResult uint8

// The results of Send.
const (
	Sent       SendResult = iota
	Buffered              // accepted, but transmission may need Flush
	WouldBlock            // not accepted
)

// ArmResult is the result of Arm.
type ArmResult uint8

// The results of Arm.
const (
	NotArmed ArmResult = iota // work is pending
	ArmedForRead
	ArmedForReadWrite
	// ArmedUnfenced may miss what the peer does at the same instant, so the caller arms the link a second time shortly after.
	ArmedUnfenced
)

// Capabilities are the constant properties of a link.
type Capabilities struct {
	// Transport is the name that counters and logs give the link.
	Transport string
	// Interface reports the link's events. If it is nil, a DescriptorSet watches Descriptor for them.
	// Otherwise Descriptor only identifies the link among those of its endpoint.
	Interface  Interface
	Descriptor int
	// MemberInterfaces also report the link's events. Only a link that bonds others has any.
	MemberInterfaces []Interface
	// NIC is the index of the link's local NIC in Provider.NICs.
	NIC int
	// AlwaysWatched means that Descriptor has events only for a wakeup or a peer failure, so it is watched even while not armed.
	AlwaysWatched bool
	// CheapPoll means that frames are delivered to memory, so that a poll needs no system call.
	CheapPoll bool
	// SameHost means that the link itself is shared memory, so that the peer's segments and devices are within reach.
	SameHost bool
	// MayBeOvertaken means that a NIC's RMA, or a mapping of the peer's segments, may overtake the link's frames.
	MayBeOvertaken bool
	// MaxChunkSize is the longest Data body.
	MaxChunkSize int
	// InitialWindow is the credit, in bytes, that each virtual channel starts with. Both ends agree on it.
	InitialWindow int
	// RoundTripTime is the latency of the idle path, or 0 if that is negligible.
	RoundTripTime time.Duration
	// Buffers is set if Send and Next make system calls.
	Buffers Buffers
	// Reserver is set if bodies can be built in place.
	Reserver Reserver
	// Copier is set if the link writes to memory that a peer's core reads. It belongs to the send half.
	Copier *cacheline.AdaptiveCopier
}
