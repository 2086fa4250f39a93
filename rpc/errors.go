package rpc

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strconv"

	"github.com/weft/weft"
)

// A Code is the class of a failure. The numbers are those of gRPC.
type Code uint32

// The codes. A handler may return any of them. The comments say when this package does.
const (
	OK               Code = iota
	Canceled              // the call's context was canceled, or its stream or client was closed
	Unknown               // the handler returned an error with no code
	InvalidArgument       // the request or the method's definition is invalid, or differs from the server's
	DeadlineExceeded      // the call's deadline has passed
	NotFound
	AlreadyExists
	PermissionDenied
	ResourceExhausted  // a message or its metadata is over a limit
	FailedPrecondition // the call would wait in a handler of weft.Team.Handle
	Aborted
	OutOfRange
	Unimplemented // the server does not have the method
	Internal      // the handler panicked, a response is invalid, or the peer violated the protocol
	Unavailable   // there is no connection, or the server is shutting down
	DataLoss
	Unauthenticated
)

var codeNames = [...]string{
	"OK", "Canceled", "Unknown", "InvalidArgument", "DeadlineExceeded", "NotFound", "AlreadyExists", "PermissionDenied",
	"ResourceExhausted", "FailedPrecondition", "Aborted", "OutOfRange", "Unimplemented", "Internal", "Unavailable",
	"DataLoss", "Unauthenticated",
}

// String returns the name of the code's constant.
func (c Code) String() string {
	if c < Code(len(codeNames)) {
		return codeNames[c]
	}
	return "Code(" + strconv.FormatUint(uint64(c), 10) + ")"
}

// Error is the failure of a call. A handler's Code, Message and Details reach the caller
// unchanged, if together they have at most [MaxErrorSize] bytes. It is returned as *Error.
type Error struct {
	Code    Code
	Message string
	// Details is data for the caller, which this package does not interpret.
	Details []byte
	// NotRun is set if the handler has certainly not run, so that the call is safe to repeat. A handler cannot set it.
	NotRun bool

	cause error
}

// MaxErrorSize is the limit on an error's message and details, in bytes. Beyond it, the details are dropped and the
// message is truncated, and says so.
const MaxErrorSize = 256 << 10

// Errorf returns an [*Error] whose message is formatted as by [fmt.Errorf]. Only the text of a wrapped error reaches the peer.
func Errorf(code Code, format string, args ...any) error { return newError(code, format, args...) }

func newError(code Code, format string, args ...any) *Error {
	cause := fmt.Errorf(format, args...)
	return &Error{Code: code, Message: cause.Error(), cause: cause}
}

// Error returns the code's name and the message.
func (e *Error) Error() string { return "rpc: " + e.Code.String() + ": " + e.Message }

// Unwrap returns the local cause, such as a [*weft.PeerError], or nil. It returns
// nil for a cause that is or wraps [io.EOF], so that no failure is taken for the normal end of a stream.
func (e *Error) Unwrap() error {
	if errors.Is(e.cause, io.EOF) {
		return nil
	}
	return e.cause
}

// Is makes [errors.Is] match the codes Canceled and DeadlineExceeded with the errors of package context.
func (e *Error) Is(target error) bool {
	return e.Code == Canceled && target == context.Canceled || e.Code == DeadlineExceeded && target == context.DeadlineExceeded
}

// GetCode returns the code of the [*Error] that err is or wraps. The errors of package context
// have the codes with their names, nil has OK, and any other error has Unknown.
func GetCode(err error) Code {
	if err == nil {
		return OK
	}
	return convertError(err).Code
}

// convertError returns a new Error for a non-nil error of the program.
func convertError(err error) *Error {
	converted := &Error{Code: Unknown, Message: err.Error(), cause: err}
	coded, hasCode := errors.AsType[*Error](err)
	switch {
	case hasCode && coded.Code != OK:
		converted.Code, converted.Details = coded.Code, coded.Details
		if err == error(coded) { //nolint:errorlint // an error that wraps it keeps its own text
			converted.Message = coded.Message
		}
	case errors.Is(err, context.DeadlineExceeded):
		converted.Code = DeadlineExceeded
	case errors.Is(err, context.Canceled):
		converted.Code = Canceled
	}
	return converted
}

// convertTransportError returns the Error for a failure of a weft call on e that was given ctx.
func convertTransportError(ctx context.Context, e *weft.Endpoint, err error) *Error {
	switch {
	case ctx.Err() != nil:
		return convertError(ctx.Err())
	case errors.Is(err, weft.ErrInvalid) && checkMayWait(e) != nil:
		return convertWaitError(err)
	}
	return newError(Unavailable, "%w", err)
}

// convertWaitError returns the Error for a failure of AwaitChannel.
func convertWaitError(err error) *Error {
	if errors.Is(err, weft.ErrInvalid) {
		return newError(FailedPrecondition, "%w", err)
	}
	return convertError(err)
}

var endedContext = func() context.Context {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	return ctx
}()

// checkMayWait fails in an active-message handler, where no frame can arrive to end a wait.
func checkMayWait(e *weft.Endpoint) *Error {
	if _, err := e.AwaitChannel[struct{}](endedContext, nil); errors.Is(err, weft.ErrInvalid) {
		return convertWaitError(err)
	}
	return nil
}

// markNotRun returns a copy of e with NotRun set.
func (e *Error) markNotRun() *Error {
	marked := *e
	marked.NotRun = true
	return &marked
}

// asError keeps a nil *Error from becoming a non-nil error.
func (e *Error) asError() error {
	if e == nil {
		return nil
	}
	return e
}

func newSizeError(what string, size, limit int, option string) *Error {
	return newError(ResourceExhausted, "the %s has %d bytes, over the limit of %d (see %s)", what, size, limit, option)
}
