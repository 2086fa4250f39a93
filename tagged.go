package weft

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/weft/weft/internal/arith"
	"github.com/weft/weft/internal/engine"
	"github.com/weft/weft/internal/memory"
	"github.com/weft/weft/internal/raw"
	"github.com/weft/weft/internal/wire"
)

// A Tag labels a message, so that a receive can select it.
type Tag uint64

// AnyTag in a receive or probe matches every tag. A message cannot have it.
const AnyTag = ^Tag(0)

// Status describes a message that was received or probed.
type Status struct {
	// From is the sender's rank in the team.
	From int
	Tag  Tag
	// Len is the message's length in elements.
	Len int
}

func newStatus(r engine.Result) Status { return Status{r.From, Tag(r.Tag), r.Len} }

// getMessageType returns the type that a message of T carries, which is zero if it matches any other.
func getMessageType[T any]() arith.Type {
	if t := getArithType[T](); t != arith.Uint8 {
		return t
	}
	return 0
}

func newReceiveElement[T any]() engine.Element {
	return engine.NewElement(sizeOf[T](), getMessageType[T]())
}

// Send sends src, and returns once src may be reused. A message of up to 64 KiB is sent eagerly,
// unless many are unreceived at the target. A longer one uses the rendezvous protocol: it waits
// for its receive, or until the target is itself waiting and can buffer it within its
// receive-buffer limit. On a network with a long round trip, longer messages may be eager too.
// The peer may be the caller. [Team.Any] and [AnyTag] are [ErrInvalid] here.
func Send[T any](ctx context.Context, to *Peer, tag Tag, src []T) error {
	if !isValidElement[T]() || !to.isValidDestination(tag) {
		return wrapError("Send", newSendArgumentError[T](to, tag))
	}
	if to.source.Member.TrySendShort(wire.TaggedChannel, uint64(tag), raw.Bytes(src), getMessageType[T]()).Started() {
		return nil
	}
	return wrapError("Send", to.source.Member.Send(ctx, wire.TaggedChannel, uint64(tag), raw.Bytes(src), getMessageType[T](),
		false))
}

// SendSync is [Send], but does not return before a receive has matched the message.
func SendSync[T any](ctx context.Context, to *Peer, tag Tag, src []T) error {
	if !isValidElement[T]() || !to.isValidDestination(tag) {
		return wrapError("SendSync", newSendArgumentError[T](to, tag))
	}
	err := to.source.Member.Send(ctx, wire.TaggedChannel, uint64(tag), raw.Bytes(src), getMessageType[T](), true)
	return wrapError("SendSync", err)
}

// StartSend starts a [Send]. src must not change until the request has completed.
func StartSend[T any](to *Peer, tag Tag, src []T) Request {
	if !isValidElement[T]() || !to.isValidDestination(tag) {
		return newFailedRequest(newSendArgumentError[T](to, tag))
	}
	if r := to.source.Member.TrySendShort(wire.TaggedChannel, uint64(tag), raw.Bytes(src), getMessageType[T]()); r.Started() {
		return Request{r}
	}
	return Request{to.source.Member.StartSend(wire.TaggedChannel, uint64(tag), raw.Bytes(src), getMessageType[T](), false)}
}

// StartSendSync starts a [SendSync]. src must not change until the request has completed.
func StartSendSync[T any](to *Peer, tag Tag, src []T) Request {
	if !isValidElement[T]() || !to.isValidDestination(tag) {
		return newFailedRequest(newSendArgumentError[T](to, tag))
	}
	return Request{to.source.Member.StartSend(wire.TaggedChannel, uint64(tag), raw.Bytes(src), getMessageType[T](), true)}
}

func (p *Peer) isValidDestination(tag Tag) bool { return p.source.Member != nil && tag != AnyTag }

func newSendArgumentError[T any](to *Peer, tag Tag) error {
	if tag == AnyTag {
		return cmp.Or(checkElement[T](), newInvalidError("a message cannot have the tag AnyTag"))
	}
	return cmp.Or(checkElement[T](), to.newDestinationError())
}

func checkReceiveArguments[T any](from *Peer) error { return cmp.Or(checkElement[T](), from.err) }

// Recv receives into dst the earliest message that has the source and the tag.
// Receives that could match the same message get it in the order of their calls.
//
// If dst is too short, the error is a [*TruncatedError], and the message remains queued. It also remains,
// with [ErrMismatch], if its elements and T are numbers of a different kind or width; bytes on either side
// match anything. If ctx ends while the message is arriving, it remains too. If its sender cancels it
// meanwhile, the error wraps [ErrAborted]. In those last two cases dst may have been partly written.
func Recv[T any](ctx context.Context, from *Peer, tag Tag, dst []T) (Status, error) {
	if !isValidElement[T]() || from.err != nil {
		return skipReceive("Recv", checkReceiveArguments[T](from))
	}
	result, err := from.source.Recv(ctx, uint64(tag), raw.Bytes(dst), len(dst), newReceiveElement[T]())
	return newStatus(result), wrapError("Recv", err)
}

// RecvAppend is [Recv] for a message of unknown length, which it appends to dst.
// It returns the extended slice, or on an error one with the elements of dst.
func RecvAppend[T any](ctx context.Context, from *Peer, tag Tag, dst []T) ([]T, Status, error) {
	for {
		status, err := Recv(ctx, from, tag, dst[len(dst):cap(dst)])
		if err == nil {
			return dst[:len(dst)+status.Len], status, nil
		}
		truncated, ok := errors.AsType[*TruncatedError](err)
		if !ok {
			return dst, status, err
		}
		dst = slices.Grow(dst, truncated.Len)
	}
}

// StartRecv starts a [Recv]. dst must not be accessed until the request has completed.
func StartRecv[T any](from *Peer, tag Tag, dst []T) Request {
	if !isValidElement[T]() || from.err != nil {
		return from.newSkippedReceive(checkReceiveArguments[T](from))
	}
	return Request{from.source.StartRecv(uint64(tag), raw.Bytes(dst), len(dst), newReceiveElement[T]())}
}

// SendRecv sends src and receives into dst at the same time, so ranks that all call it cannot block each
// other. The two must not overlap. If one of the two operations fails, the other may still have taken effect.
func SendRecv[T any](ctx context.Context, to *Peer, sendTag Tag, src []T, from *Peer, recvTag Tag, dst []T) (Status, error) {
	switch {
	case !isValidElement[T]() || sendTag == AnyTag || to.source.Member == nil && !to.isNull():
		return Status{}, wrapError("SendRecv", newSendArgumentError[T](to, sendTag))
	case from.err != nil && !from.isNull():
		return Status{}, wrapError("SendRecv", from.err)
	case memory.Overlap(raw.Bytes(src), raw.Bytes(dst)):
		return Status{}, wrapError("SendRecv", newInvalidError("src and dst overlap"))
	}
	receive := StartRecv(from, recvTag, dst).request
	_, sendErr := StartSend(to, sendTag, src).request.Wait(ctx)
	if sendErr != nil {
		receive.Cancel()
	}
	result, err := receive.Wait(ctx)
	return newStatus(result), wrapError("SendRecv", cmp.Or(sendErr, err))
}

// Probe waits for a message that a [Recv] of T would match, and describes it
// without receiving it. Another goroutine may receive it first.
func Probe[T any](ctx context.Context, from *Peer, tag Tag) (Status, error) {
	if err := checkReceiveArguments[T](from); err != nil {
		return skipReceive("Probe", err)
	}
	result, err := from.source.Probe(ctx, uint64(tag), newReceiveElement[T]())
	return newStatus(result), wrapError("Probe", err)
}

// TryProbe is [Probe], but reports false where that would wait.
func TryProbe[T any](from *Peer, tag Tag) (Status, bool, error) {
	if err := checkReceiveArguments[T](from); err != nil {
		status, err := skipReceive("TryProbe", err)
		return status, err == nil, err
	}
	result, found, err := from.source.TryProbe(uint64(tag), newReceiveElement[T]())
	return newStatus(result), found, wrapError("TryProbe", err)
}
