package weft

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/weft/weft/internal/cacheline"
	"github.com/weft/weft/internal/engine"
	"github.com/weft/weft/internal/memory"
	"github.com/weft/weft/internal/observe"
	"github.com/weft/weft/internal/ordered"
	"github.com/weft/weft/internal/raw"
	"github.com/weft/weft/internal/wire"
)

// A Remote is a rank's segment, or its partition of an [Array], as elements of type T. It is a small
// value. An invalid index, a missing access flag or a misaligned element fails at the origin with
// [ErrInvalid], and the target's memory is unchanged. So does every operation on the zero Remote.
//
// An operation that has returned, or whose request has completed, has taken effect, unless it waits
// only for local completion: until its buffers may be reused. Puts and gets are not atomic. Operations
// that have yet to take effect are not ordered with each other except by [Team.Fence] or [Team.Flush].
type Remote[T any] struct{ region *region }

// RemoteAt returns the segment that owner has bound with key, from offset bytes on. It is local.
// If an argument is invalid, every operation on the result fails.
func RemoteAt[T any](owner *Peer, key Key, offset int) Remote[T] {
	if owner == nil {
		return Remote[T]{}
	}
	p := new(region)
	p.init(owner, key, offset, max(sizeOf[T](), 1))
	if !isValidElement[T]() {
		p.err = checkElement[T]()
		p.length = 0
	}
	return Remote[T]{p}
}

// longCopySize is the size from which REP MOVSB is no slower than copy, even when no other core has the cache lines.
const longCopySize = 16 << 10

// copyMapped copies to or from a mapping.
func copyMapped(dst, src []byte) {
	if len(src) < longCopySize {
		copy(dst, src)
	} else {
		cacheline.Copy(dst, src)
	}
}

// copyToMapping is copyMapped to the region, whose owner may have the destination in its cache.
func (p *region) copyToMapping(dst, src []byte) {
	if len(src) < longCopySize || memory.Overlap(dst, src) || p.copierBusy.Swap(true) {
		copyMapped(dst, src)
		return
	}
	p.copier.Copy(dst, src)
	p.copierBusy.Store(false)
}

// Len returns the number of elements.
func (r Remote[T]) Len() int { return r.region.orInvalid().length }

// Put copies src to the elements from index on. When it returns the data is at the target, and is
// visible to any rank that observes this rank's next message, atomic or barrier.
func (r Remote[T]) Put(ctx context.Context, index int, src []T) error {
	p := r.region.orInvalid()
	m := p.getMapping(index, len(src))
	if m == nil || len(src)*sizeOf[T]() >= longCopySize {
		return waitForRequest(ctx, "Put", p.startPut(ctx, index, len(src), raw.Bytes(src), false))
	}
	cacheline.CopyShort(p.getBytes(m, index, len(src)*sizeOf[T]()), raw.Bytes(src))
	ordered.Fence()
	if m.Control.IsOpenWithoutSleeper() && p.accesses.Load().TryCount(observe.MappedPut, len(src)*sizeOf[T]()) {
		return keepAlive(m)
	}
	return wrapError("Put", p.finishAccess(m, observe.MappedPut, len(src)*sizeOf[T]()))
}

// StartPut starts a [Remote.Put]. The request completes when the data is at the target. src must not change until then.
func (r Remote[T]) StartPut(index int, src []T) Request {
	return Request{r.region.orInvalid().startPut(noWaitContext, index, len(src), raw.Bytes(src), false)}
}

// PutImplicit is [Remote.Put], but waits only for local completion: until src may be reused.
// [Team.Flush] waits for remote completion, and reports a rejection by the target.
func (r Remote[T]) PutImplicit(ctx context.Context, index int, src []T) error {
	return waitForRequest(ctx, "PutImplicit", r.region.orInvalid().startPut(ctx, index, len(src), raw.Bytes(src), true))
}

// StartPutImplicit starts a [Remote.PutImplicit]. The request completes when src may be reused.
func (r Remote[T]) StartPutImplicit(index int, src []T) Request {
	return Request{r.region.orInvalid().startPut(noWaitContext, index, len(src), raw.Bytes(src), true)}
}

func (p *region) startPut(ctx context.Context, index, count int, src []byte, noAck bool) engine.Request {
	m, err := p.prepareAccess(ctx, memory.Writable, index, count)
	switch {
	case err != nil:
		return engine.Failed(err)
	case m == nil:
		return p.member.StartPut(p.getLocation(index), src, noAck, nil)
	}
	p.copyToMapping(p.getBytes(m, index, len(src)), src)
	return p.finishRequest(m, observe.MappedPut, len(src))
}

// Get fills dst from the elements from index on. If it fails, dst may have been partly written.
func (r Remote[T]) Get(ctx context.Context, dst []T, index int) error {
	p := r.region.orInvalid()
	m := p.getMapping(index, len(dst))
	if m == nil || len(dst)*sizeOf[T]() >= longCopySize {
		return waitForRequest(ctx, "Get", p.startGet(ctx, raw.Bytes(dst), index, len(dst)))
	}
	cacheline.CopyShort(raw.Bytes(dst), p.getBytes(m, index, len(dst)*sizeOf[T]()))
	ordered.Fence()
	if m.Control.IsOpen() && p.accesses.Load().TryCount(observe.MappedGet, len(dst)*sizeOf[T]()) {
		return keepAlive(m)
	}
	return wrapError("Get", p.finishAccess(m, observe.MappedGet, len(dst)*sizeOf[T]()))
}

// StartGet starts a [Remote.Get]. dst must not be accessed until the request has completed.
func (r Remote[T]) StartGet(dst []T, index int) Request {
	return Request{r.region.orInvalid().startGet(noWaitContext, raw.Bytes(dst), index, len(dst))}
}

// GetImplicit starts a [Remote.Get] that the next [Team.Flush] completes. dst must not be accessed
// until then. It waits only if very many are outstanding.
func (r Remote[T]) GetImplicit(ctx context.Context, dst []T, index int) error {
	p := r.region.orInvalid()
	m, err := p.prepareAccess(ctx, memory.Readable, index, len(dst))
	if m != nil {
		return r.Get(ctx, dst, index)
	}
	if err == nil {
		err = p.member.GetImplicit(ctx, raw.Bytes(dst), p.getLocation(index))
	}
	return wrapError("GetImplicit", err)
}

func (p *region) startGet(ctx context.Context, dst []byte, index, count int) engine.Request {
	m, err := p.prepareAccess(ctx, memory.Readable, index, count)
	switch {
	case err != nil:
		return engine.Failed(err)
	case m == nil:
		return p.member.StartGet(dst, p.getLocation(index))
	}
	copyMapped(dst, p.getBytes(m, index, len(dst)))
	return p.finishRequest(m, observe.MappedGet, len(dst))
}

// PutValue is [Remote.Put] for one value. For an atomic one, use [Update] with [Write].
func (r Remote[T]) PutValue(ctx context.Context, index int, value T) error {
	if sizeOf[T]() > wire.MaxInline {
		return r.Put(ctx, index, []T{value})
	}
	p, src := r.region.orInvalid(), raw.Bytes([]T{value})
	m, err := p.prepareAccess(ctx, memory.Writable, index, 1)
	if m != nil {
		copy(p.getBytes(m, index, len(src)), src)
		err = p.finishAccess(m, observe.MappedPut, len(src))
	} else if err == nil {
		err = p.member.Store(ctx, p.getLocation(index), src)
	}
	return wrapError("PutValue", err)
}

// GetValue is [Remote.Get] for one value. For an atomic one, use [Fetch] with [Read].
func (r Remote[T]) GetValue(ctx context.Context, index int) (T, error) {
	if sizeOf[T]() > wire.MaxInline {
		large := make([]T, 1)
		err := r.Get(ctx, large, index)
		return large[0], err
	}
	var value [1]T
	p, dst := r.region.orInvalid(), raw.Bytes(value[:])
	m, err := p.prepareAccess(ctx, memory.Readable, index, 1)
	if m != nil {
		copy(dst, p.getBytes(m, index, len(dst)))
		err = p.finishAccess(m, observe.MappedGet, len(dst))
	} else if err == nil {
		err = p.member.Load(ctx, dst, p.getLocation(index))
	}
	return value[0], wrapError("GetValue", err)
}

// Slice returns the elements as an ordinary slice, if the owner is the caller or shares memory with it, and the segment
// can be mapped (see [Rights]). If not, or if they are not aligned for T, the error wraps [errors.ErrUnsupported].
// Writing to the slice does not end a [Watch]. Another rank's memory does not count as Go heap.
//
// The slice is always safe to use. For the caller's own memory it is [Array.Local] or
// [Segment.Bytes]. For another rank's, it reads as zero once the array, the segment or the
// caller's endpoint is closed, and writes to it are then visible to no other rank.
func (r Remote[T]) Slice(ctx context.Context) ([]T, error) {
	view, err := r.region.orInvalid().getView(ctx, alignOf[T]())
	if err != nil {
		return nil, wrapError("Slice", err)
	}
	return raw.Elements[T](view), nil
}

func (p *region) getView(ctx context.Context, alignment int) ([]byte, error) {
	m, err := p.prepareAccess(ctx, 0, 0, 0)
	if err != nil {
		return nil, err
	}
	view := m
	var viewErr error
	if !p.isLocal() && !p.unmappable.Load() {
		view, viewErr = p.owner.team.endpoint.mappings.View(ctx, p.member.JobRank(), p.key.ID)
	}
	if m := cmp.Or(view, m); m != nil {
		err = p.checkMapping(m, false)
	}
	switch {
	case err != nil:
		return nil, err
	case view == nil && ctx.Err() != nil:
		return nil, ctx.Err()
	case viewErr != nil:
		return nil, fmt.Errorf("cannot map the segment of rank %d: %w: %w", p.owner.rank, viewErr, errors.ErrUnsupported)
	case !p.matchesKey(view):
		return nil, fmt.Errorf("the segment of rank %d is not mapped in this process: %w", p.owner.rank, errors.ErrUnsupported)
	case p.offset%alignment != 0:
		return nil, fmt.Errorf("offset %d is not aligned to %d bytes: %w", p.offset, alignment, errors.ErrUnsupported)
	}
	return view.Bytes[p.offset:], nil
}
