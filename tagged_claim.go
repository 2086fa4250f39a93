package weft

import (
	"context"

	"github.com/weft/weft/internal/engine"
	"github.com/weft/weft/internal/raw"
)

// A Claimed is a message from [Claim], which no receive or probe matches any more. It is a small value, and may be given to
// another goroutine. Receive or discard it once: until then it counts toward the receive-buffer limit, and a [SendSync] or
// a rendezvous may wait for it. After that, its methods fail with [ErrInvalid].
type Claimed[T any] struct {
	Status
	claim engine.Claim
	// nullPeer is set in place of claim if the source was the null peer.
	nullPeer *Peer
}

// Claim is a matched probe: it is [Probe], but also reserves the message, so that no other goroutine can receive it.
// Claims and receives that could match the same message get it in the order of their calls.
func Claim[T any](ctx context.Context, from *Peer, tag Tag) (Claimed[T], error) {
	if err := checkReceiveArguments[T](from); err != nil {
		return skipClaim[T]("Claim", from, err)
	}
	claim, result, err := from.source.Claim(ctx, uint64(tag), newReceiveElement[T]())
	return Claimed[T]{Status: newStatus(result), claim: claim}, wrapError("Claim", err)
}

// TryClaim is [Claim], but reports false where that would wait.
func TryClaim[T any](from *Peer, tag Tag) (Claimed[T], bool, error) {
	if err := checkReceiveArguments[T](from); err != nil {
		claimed, err := skipClaim[T]("TryClaim", from, err)
		return claimed, err == nil, err
	}
	claim, result, found, err := from.source.TryClaim(uint64(tag), newReceiveElement[T]())
	return Claimed[T]{Status: newStatus(result), claim: claim}, found, wrapError("TryClaim", err)
}

// skipClaim is skipReceive for a claim.
func skipClaim[T any](call string, from *Peer, cause error) (Claimed[T], error) {
	status, err := skipReceive(call, cause)
	if err != nil {
		return Claimed[T]{}, err
	}
	return Claimed[T]{Status: status, nullPeer: from}, nil
}

// Recv receives the message into the first Len elements of dst. It fails as [Recv] does, and where that
// would leave the message queued, it remains claimed.
func (c Claimed[T]) Recv(ctx context.Context, dst []T) error {
	return waitForRequest(ctx, "Recv", c.StartRecv(dst).request)
}

// StartRecv starts a [Claimed.Recv]. dst must not be accessed until the request has completed.
func (c Claimed[T]) StartRecv(dst []T) Request {
	if c.nullPeer != nil {
		return c.nullPeer.newSkippedReceive(engine.ErrNullPeer)
	}
	return Request{c.claim.StartRecv(raw.Bytes(dst), newReceiveElement[T]())}
}

// Discard drops the message, without transferring what has yet to arrive. Its send succeeds.
func (c Claimed[T]) Discard() error {
	if c.nullPeer != nil {
		return nil
	}
	return wrapError("Discard", c.claim.Discard())
}
