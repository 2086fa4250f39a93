package weft

import (
	"context"
	"errors"
	"fmt"

	"github.com/weft/weft/internal/engine"
)

// Causes of failure, for use with [errors.Is]. A call that its context ends returns that context's error.
var (
	// ErrInvalid is an invalid argument, or a call that is not allowed where it was made.
	ErrInvalid = engine.ErrInvalid
	// ErrClosed means that the endpoint, team or array has been closed, here or, inside a
	// [*PeerError], by a rank that the operation needs.
	ErrClosed = engine.ErrClosed
	// ErrAborted means that the peer canceled a transfer or a collective.
	ErrAborted = engine.ErrAborted
	// ErrStalled means that the operation was blocked, for the stall timeout set by [WithStallLimit],
	// behind unreceived or unhandled messages.
	ErrStalled = engine.ErrStalled
	// ErrMismatch means that the ranks of a team made different collective calls or concurrent
	// blocking ones, or that a message has a different element type than its receive.
	ErrMismatch = engine.ErrMismatch
	// ErrNoNewcomer means that [Team.Replace] or [Team.Grow] got too few new processes. The error says why.
	ErrNoNewcomer = engine.ErrNoNewcomer
)

// PeerError reports that an operation failed because of one rank: it failed, closed, was
// unreachable, or rejected the operation. It is returned as *PeerError.
type PeerError struct {
	// Rank is in the team of the operation.
	Rank int
	Err  error
}

// Error names the rank, the call and the cause.
func (e *PeerError) Error() string { return fmt.Sprintf("weft: rank %d: %v", e.Rank, e.Err) }

// Unwrap returns the cause.
func (e *PeerError) Unwrap() error { return e.Err }

// TruncatedError reports that a receive buffer was too short for the message that it matched. Nothing
// was received or lost: the message waits for another receive. It is returned as *TruncatedError.
type TruncatedError struct {
	From int
	Tag  Tag
	// Len is the length of the message and Room the capacity of the buffer, in elements.
	Len, Room int
}

// Error names the message and both lengths.
func (e *TruncatedError) Error() string {
	return fmt.Sprintf("weft: the message from rank %d with tag %d has %d elements, but the receive buffer has %d",
		e.From, e.Tag, e.Len, e.Room)
}

// wrapError converts an internal error to its public form, which names the call. It is small enough to inline.
func wrapError(call string, err error) error {
	if err == nil {
		return nil
	}
	return translateError(call, err)
}

func translateError(call string, err error) error {
	if err == context.Canceled || err == context.DeadlineExceeded { //nolint:errorlint // wrapped ones get the call's name
		return err
	}
	if errors.Is(err, engine.ErrNullPeer) {
		return nil
	}
	if peer, ok := errors.AsType[*engine.PeerError](err); ok {
		return &PeerError{peer.Rank, fmt.Errorf("%s: %w", call, peer.Err)}
	}
	if m, ok := errors.AsType[*engine.TruncationError](err); ok {
		if m.Size%m.ElementSize == 0 {
			return &TruncatedError{m.From, Tag(m.Tag), m.Size / m.ElementSize, m.Capacity / m.ElementSize}
		}
		err = newInvalidError("the message from rank %d with tag %d has %d bytes, which is not a whole number of %d-byte elements",
			m.From, m.Tag, m.Size, m.ElementSize)
	}
	return fmt.Errorf("weft: %s: %w", call, err)
}

func newInvalidError(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrInvalid, fmt.Sprintf(format, args...))
}
