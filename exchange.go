package weft

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/weft/weft/internal/collective"
	"github.com/weft/weft/internal/exchange"
	"github.com/weft/weft/internal/raw"
)

// A Part is one send or receive of an [Exchange]. Making one is local, and an invalid one is an error of [NewExchange].
type Part struct {
	peer *Peer
	part exchange.Part
	err  error
}

// SendPart is a send, in every step of an [Exchange], of the elements of src that layout selects.
func SendPart[T any](to *Peer, src []T, layout Layout) Part { return newPart(to, src, layout, true) }

// RecvPart is a receive, in every step of an [Exchange], into the elements of dst that layout selects.
func RecvPart[T any](from *Peer, dst []T, layout Layout) Part {
	return newPart(from, dst, layout, false)
}

func newPart[T any](peer *Peer, slice []T, layout Layout, isSend bool) Part {
	if err := checkElement[T](); err != nil {
		return Part{err: err}
	}
	return Part{peer: peer, part: exchange.Part{
		IsSend: isSend, Memory: raw.Bytes(slice), Layout: layout.l, ElementSize: sizeOf[T](), Type: getMessageType[T](),
	}}
}

// An Exchange is a persistent set of sends and receives between neighbors, such as a halo exchange. It is described
// once, and then runs in steps: [Exchange.Start], then [Exchange.Wait]. A step matches nothing and allocates nothing.
// It is not ordered with messages, collectives or other exchanges, so any number of exchanges may be in progress.
//
// A step that fails ends the exchange, and every later Wait returns the same error. A rank that then
// needs more from this one gets a [*PeerError] with the rank at which the failure began.
type Exchange struct {
	team *Team
	core *exchange.Exchange
}

// NewExchange is a collective that makes an exchange of each member's parts, which may be none. A member's n-th send to a
// peer pairs with that peer's n-th receive from it. A peer may be the caller, or the null peer, whose parts do nothing.
// The exchange keeps the parts' slices and layouts until it is closed. It still sends a slice's current values after [Free] or [Array.Close].
//
// A layout that is out of range, or a receive that overlaps itself or any other part, is [ErrInvalid]. It is [ErrMismatch]
// if a send has no receive or a receive no send, or if the two differ in length or in type, as [Recv] compares types.
// If the call fails on one member, it fails on all with the cause, and nothing is written.
func NewExchange(ctx context.Context, t *Team, parts ...Part) (*Exchange, error) {
	core, address, localErr := t.newLocalExchange(parts)
	addresses := make([]exchange.Address, t.Size())
	err := runSetupAllgather(ctx, t, collective.NewExchange, addresses, address)
	if err == nil {
		if !slices.Contains(addresses, exchange.Address{}) {
			localErr = core.Connect(ctx, addresses)
		}
		err = t.shareSetupError(ctx, localErr)
	}
	if err := cmp.Or(localErr, err); err != nil {
		if core != nil {
			_ = core.Close() // the call fails in any case
		}
		return nil, wrapError("NewExchange", err)
	}
	core.Enable()
	x := &Exchange{t, core}
	t.exchanges.add(x)
	return x, nil
}

func (t *Team) newLocalExchange(parts []Part) (*exchange.Exchange, exchange.Address, error) {
	converted := make([]exchange.Part, len(parts))
	for i, p := range parts {
		if err := t.checkPart(p); err != nil {
			return nil, exchange.Address{}, fmt.Errorf("parts[%d]: %w", i, err)
		}
		converted[i] = p.part
		converted[i].Peer = p.peer.rank
	}
	e := t.endpoint
	newSegment := func(size int) (exchange.Segment, error) {
		s, key, err := e.newOwnedSegment(size, false)
		if err != nil {
			return exchange.Segment{}, err
		}
		return exchange.Segment{Segment: s.memory, Key: key.key, Release: func() error { return s.closeWith(s.memory.Detach) }}, nil
	}
	return exchange.New(t.core, exchange.Resources{Segments: &e.segments, Mappings: e.mappings, NewSegment: newSegment}, converted)
}

func (t *Team) checkPart(p Part) error {
	switch {
	case p.err != nil:
		return p.err
	case p.peer == nil:
		return newInvalidError("the Part is zero, or was made for a nil Peer")
	case p.peer.team != t:
		return newInvalidError("the peer belongs to another team")
	case p.peer.source.Member != nil || p.peer.isNull():
		return nil
	}
	return cmp.Or(p.peer.err, newInvalidError("the peer cannot be Any"))
}

// setupError is another member's error in NewExchange.
type setupError struct {
	rank       int
	text       string
	isMismatch bool
}

func (e *setupError) Error() string { return fmt.Sprintf("on rank %d: %s", e.rank, e.text) }

// Is reports ErrMismatch for an invalid argument too, as the other collectives do.
func (e *setupError) Is(target error) bool { return e.isMismatch && target == ErrMismatch }

// shareSetupError is a collective that returns the error of the first member that has one.
func (t *Team) shareSetupError(ctx context.Context, local error) error {
	type outcome struct{ hasFailed, isMismatch bool }
	outcomes := make([]outcome, t.Size())
	own := outcome{local != nil, errors.Is(local, ErrMismatch) || errors.Is(local, ErrInvalid)}
	if err := runSetupAllgather(ctx, t, collective.NewExchange, outcomes, own); err != nil {
		return err
	}
	rank := slices.IndexFunc(outcomes, func(o outcome) bool { return o.hasFailed })
	if rank < 0 {
		return nil
	}
	const maxTextSize = 512
	text := make([]byte, maxTextSize)
	if rank == t.Rank() {
		copy(text, local.Error())
	}
	broadcast := &call{Kind: collective.Broadcast, Root: rank, Dst: text, ElementSize: 1, Count: len(text)}
	if err := t.collectives.Run(ctx, broadcast); err != nil {
		return err
	}
	return &setupError{rank, string(bytes.TrimRight(text, "\x00")), outcomes[rank].isMismatch}
}

// Start starts a step: it sends every part that [Exchange.Ready] has not, and never blocks on a peer. Until the step's
// Wait returns, the elements that are sent must not change, and those that are received must not be accessed. The
// rest of their slices may be. A second Start before that Wait is [ErrInvalid], which Wait returns.
func (x *Exchange) Start() { x.core.Start() }

// Ready sends one part of the next step ahead of its Start, so that the goroutine that has computed a part also packs and sends
// it, while others still compute. index is that of a [SendPart] among the parts given to [NewExchange]. The part's
// elements must not change from then until Wait returns. Calls for different parts run in parallel.
//
// Ready is optional, and goes between one step's Wait and the next one's Start. A call at another time,
// with another index, or twice for a part in one step is [ErrInvalid], which Wait returns.
func (x *Exchange) Ready(index int) { x.core.Ready(index) }

// Wait completes the step that Start has started: every receive has its data, and every send's elements may change. It needs each
// neighbor to have started the step, but not to wait for it. If it fails, the receives may have been partly written.
// If ctx ends first, the exchange is canceled, and the neighbors get [ErrAborted].
func (x *Exchange) Wait(ctx context.Context) error {
	err := x.core.Wait(ctx)
	if err != nil {
		x.team.exchanges.remove(x)
	}
	return wrapError("Wait", err)
}

// Close frees the exchange. It is local: it waits for no other rank, and the neighbors can still complete the steps
// that this rank has completed. Any other Wait, here or there, fails with [ErrClosed]. A second Close does nothing.
// Closing the team or the endpoint closes the exchange too.
func (x *Exchange) Close() error {
	x.team.exchanges.remove(x)
	return wrapError("Close", x.core.Close())
}

func (t *Team) closeExchanges() (err error) {
	for _, x := range t.exchanges.list() {
		t.exchanges.remove(x)
		err = errors.Join(err, x.core.Close())
	}
	return err
}
