package weft

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/weft/weft/internal/collective"
	"github.com/weft/weft/internal/engine"
	"github.com/weft/weft/internal/raw"
)

// An Array is distributed memory that the members of a team access with one-sided operations: one
// segment for each member, allocated and published together.
type Array[T any] struct {
	*array
	local []T
}

type array struct {
	team    *Team
	segment *Segment
	regions []region
	closed  atomic.Bool
}

var errArrayClosed = fmt.Errorf("the array is %w", ErrClosed)

// NewArray is a collective that gives each member a partition of n zeroed elements. n may differ
// between members. If one of them cannot allocate its memory, all fail.
func NewArray[T any](ctx context.Context, t *Team, n int) (*Array[T], error) {
	if err := checkCount[T](n); err != nil {
		return nil, t.rejectCollective("NewArray", err)
	}
	a, err := t.newArray(ctx, n, sizeOf[T]())
	if err != nil {
		return nil, wrapError("NewArray", err)
	}
	return &Array[T]{a, raw.Elements[T](a.segment.Bytes())}, nil
}

func (t *Team) newArray(ctx context.Context, n, elementSize int) (*array, error) {
	type entry struct {
		key         Key
		elementSize int
	}
	segment, key, err := t.endpoint.newOwnedSegment(n*elementSize, false)
	all := make([]entry, t.Size())
	err = cmp.Or(err, runSetupAllgather(ctx, t, collective.NewArray, all, entry{key, elementSize}))
	a := &array{team: t, segment: segment, regions: make([]region, len(all))}
	for rank := 0; rank < len(all) && err == nil; rank++ {
		if other := all[rank]; other.key == (Key{}) {
			err = fmt.Errorf("rank %d could not allocate its partition of the array", rank)
		} else if other.elementSize != elementSize {
			err = fmt.Errorf("%w: elements have %d bytes on rank %d and %d on rank %d",
				ErrMismatch, elementSize, t.Rank(), other.elementSize, rank)
		}
		a.regions[rank].init(t.Peer(rank), all[rank].key, 0, elementSize)
		a.regions[rank].array = a
	}
	if err != nil {
		if segment != nil {
			_ = segment.close() // the call fails in any case
		}
		return nil, err
	}
	t.arrays.add(a)
	return a, nil
}

// Local returns the caller's own partition. Order its use with the other members' accesses by a
// message, an atomic or a barrier. Once the array, its team or its endpoint is closed, the slice
// keeps its values, and no other rank can change them.
func (a *Array[T]) Local() []T { return a.local }

// At returns the partition of the member with the given rank, which may be the caller. If there is
// no such rank, every operation on the result fails with [ErrInvalid].
func (a *Array[T]) At(rank int) Remote[T] {
	if uint(rank) < uint(len(a.regions)) {
		return Remote[T]{&a.regions[rank]}
	}
	return RemoteAt[T](a.team.Peer(rank), Key{}, 0)
}

// Close is a collective that closes the array, even if it returns an error. It first waits for every member's
// accesses, and for the handlers of [Remote.Post] and [Remote.Reply]. It does not wait for that of a [Peer.Post]:
// if that will reply into the array, call [Team.Flush] first. Later operations fail with [ErrClosed]. The caller's
// partition is garbage collected once the Array, its Remotes and its slices are unreachable.
func (a *Array[T]) Close(ctx context.Context) error {
	if a.closed.Load() {
		return wrapError("Close", errArrayClosed)
	}
	// Handlers that run during the first round may reply. Those of the second cannot.
	var err error
	for range 2 {
		if err == nil {
			err = a.team.core.Flush(ctx, nil, engine.ScopeRMA)
		}
		err = cmp.Or(err, a.team.collectives.Barrier(ctx))
	}
	return wrapError("Close", cmp.Or(err, closeArrays(a.array)))
}

// closeArrays drops all mappings before it closes any segment, since an owner copies a partition that a peer still maps.
func closeArrays(arrays ...*array) (err error) {
	for _, a := range arrays {
		a.team.arrays.remove(a)
		a.closed.Store(true)
		for rank := range a.regions {
			p := &a.regions[rank]
			p.mapping.Store(nil)
			err = errors.Join(err, a.team.endpoint.mappings.Drop(p.member.JobRank(), p.key.ID))
		}
	}
	for _, a := range arrays {
		err = errors.Join(err, a.segment.closeAndKeep())
	}
	return err
}
