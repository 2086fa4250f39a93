package engine

import (
	"errors"
	"fmt"

	"github.com/weft/weft/internal/memory"
	"github.com/weft/weft/internal/wire"
)

// The root package exports and documents these.
var (
	ErrClosed         = memory.ErrClosed
	ErrInvalid        = memory.ErrInvalid
	ErrStalled        = errors.New("stalled")
	ErrAborted        = errors.New("canceled by the other side")
	ErrMismatch       = errors.New("ranks disagree")
	ErrNoNewcomer     = errors.New("no new process is available")
	ErrMessageExpired = fmt.Errorf("%w: the message's handler is not running", ErrInvalid)
	ErrBadKey         = fmt.Errorf("%w: the key is revoked, or its segment is closed or is another rank's", ErrInvalid)
)

// ErrNullPeer ends an operation on the null peer where an invalid peer would end it, so that the hot path needs no
// further test. It is no failure: Failed and the root package report it as success.
var ErrNullPeer = errors.New("the peer is the null peer")

var (
	errEndpointClosed = fmt.Errorf("the endpoint is %w", ErrClosed)
	errTeamClosed     = fmt.Errorf("the team is %w", ErrClosed)
	errPeerClosed     = fmt.Errorf("the peer has %w its endpoint", ErrClosed)
	errAllClosed      = fmt.Errorf("every other rank of the team has %w its endpoint or the team", ErrClosed)
	errAlreadyWaited  = fmt.Errorf("%w: the request has been waited for already", ErrInvalid)
	errInHandler      = fmt.Errorf("%w: a handler must not wait; use a Start call or Reply", ErrInvalid)
	errUnwound        = fmt.Errorf("the endpoint is %w, because a callback panicked or ended its goroutine", ErrClosed)
	errPeerClosedTeam = fmt.Errorf("the peer has %w the team", ErrClosed)
	errReportedFailed = errors.New("another rank reported its failure")
)

// PeerError says that an operation failed because of one rank of its team.
type PeerError struct {
	Rank int
	Err  error
}

func (e *PeerError) Error() string { return fmt.Sprintf("rank %d: %v", e.Rank, e.Err) }
func (e *PeerError) Unwrap() error { return e.Err }

// TruncationError says that a message does not fit the receive that matched it. Sizes are in bytes.
type TruncationError struct {
	From                        int
	Tag                         uint64
	Size, Capacity, ElementSize int
}

func (m *TruncationError) Error() string {
	return fmt.Sprintf("a message of %d bytes from rank %d does not fit %d bytes of %d-byte elements", m.Size, m.From, m.Capacity,
		m.ElementSize)
}

// statusToError returns the error for a status from a peer, or nil.
func statusToError(status wire.Status) error {
	switch status {
	case wire.OK:
		return nil
	case wire.Canceled:
		return ErrAborted
	case wire.TeamClosed:
		return errPeerClosedTeam
	case wire.TooLarge:
		return fmt.Errorf("%w: the payload is over half of the peer's receive-buffer limit (see WithBudget), and its handler supplied no buffer", ErrInvalid)
	case wire.Unhandled:
		return fmt.Errorf("the peer %w with no handler for an active message", ErrClosed)
	case wire.BadKey:
		return ErrBadKey
	case wire.Denied:
		return fmt.Errorf("%w: the key does not allow that access", ErrInvalid)
	case wire.OutOfRange:
		return fmt.Errorf("%w: the access lies outside the segment", ErrInvalid)
	case wire.HostOnly:
		return fmt.Errorf("active messages on a device segment: %w", errors.ErrUnsupported)
	case wire.MemoryFault:
		return fmt.Errorf("%w: the access caused a memory fault in the segment, which may be a truncated file or a read-only mapping",
			ErrInvalid)
	case wire.DeviceFailed:
		return errors.New("its device failed to copy the data")
	case wire.BadOperator:
		return fmt.Errorf("the operator, type or alignment: %w", errors.ErrUnsupported)
	}
	return fmt.Errorf("rejected with status %d", status)
}

// getAbortStatus returns what to tell the peer of a transfer that this rank ends with cause.
func getAbortStatus(cause error) wire.Status {
	if errors.Is(cause, errTeamClosed) || errors.Is(cause, errEndpointClosed) {
		return wire.TeamClosed
	}
	return wire.Canceled
}
