package weft

import (
	"context"
	"errors"
	"fmt"

	"github.com/weft/weft/internal/arith"
	"github.com/weft/weft/internal/engine"
	"github.com/weft/weft/internal/layout"
	"github.com/weft/weft/internal/memory"
	"github.com/weft/weft/internal/observe"
	"github.com/weft/weft/internal/ordered"
	"github.com/weft/weft/internal/raw"
)

// A Signal is an [Update] of one word that follows a put. [Write] makes the word a flag, and [Sum]
// makes it a counter of the puts that have been delivered.
type Signal struct {
	// Words belongs to the rank that the put goes to, in the same team.
	Words   Remote[uint64]
	Index   int
	Op      Op
	Operand uint64
}

// PutSignal is [Remote.PutImplicit] followed by a signal: a rank that observes the signal also
// observes the data. If the put fails, the signal is not applied.
func (r Remote[T]) PutSignal(ctx context.Context, index int, src []T, signal Signal) error {
	p := r.region.orInvalid()
	wordsMapping, err := p.prepareSignal(ctx, &signal)
	if err != nil {
		return wrapError("PutSignal", err)
	}
	m, err := p.prepareAccess(ctx, memory.Writable, index, len(src))
	if err != nil {
		return wrapError("PutSignal", err)
	}
	if m == nil || wordsMapping == nil {
		update := signal.toMessage()
		return waitForRequest(ctx, "PutSignal", p.member.StartPut(p.getLocation(index), raw.Bytes(src), true, &update))
	}
	p.copyToMapping(p.getBytes(m, index, len(src)*sizeOf[T]()), raw.Bytes(src))
	err = p.finishAccess(m, observe.MappedPut, len(src)*sizeOf[T]())
	if err == nil {
		err = signal.applyMapped(wordsMapping)
	}
	return wrapError("PutSignal", err)
}

// checkSignalTarget returns an error unless a signal on words can follow a put to p.
func (p *region) checkSignalTarget(words *region) error {
	if words == invalidRegion || p.isNull() != words.isNull() || p.err == nil && words.err == nil && words.member != p.member {
		return newInvalidError("signal.Words is zero, or belongs to another rank or team")
	}
	return nil
}

// PutLayoutSignal is [Remote.PutSignal] with the layouts of [Remote.PutLayout]. to must not select an element twice.
func (r Remote[T]) PutLayoutSignal(ctx context.Context, to Layout, src []T, from Layout, signal Signal) error {
	return wrapError("PutLayoutSignal", r.region.orInvalid().putLayoutSignal(ctx, &to.l, raw.Bytes(src), &from.l, &signal))
}

func (p *region) putLayoutSignal(ctx context.Context, to *layout.Layout, src []byte, from *layout.Layout, signal *Signal) error {
	wordsMapping, err := p.prepareSignal(ctx, signal)
	if err != nil {
		return err
	}
	m, err := p.prepareAccess(ctx, memory.Writable, 0, 0)
	if err != nil {
		return err
	}
	// The put itself reports a layout that is out of range.
	if view := (layout.View{Layout: to}); !to.IsDisjoint() && view.Select(nil, p.length, p.elementSize) == nil {
		if err := p.owner.team.checkDisjoint(view); err != nil {
			return err
		}
	}
	if m == nil || wordsMapping == nil {
		update := signal.toMessage()
		_, err := p.startStrided(ctx, to, src, from, false, &update).Wait(ctx)
		return err
	}
	if _, err := p.startStrided(ctx, to, src, from, false, nil).Wait(ctx); err != nil {
		return err
	}
	return signal.applyMapped(wordsMapping)
}

// prepareSignal checks a signal that is to follow a put to p, and returns the mapping of its word, or nil.
func (p *region) prepareSignal(ctx context.Context, signal *Signal) (*memory.Mapping, error) {
	words := signal.Words.region.orInvalid()
	if err := p.checkSignalTarget(words); err != nil {
		return nil, err
	}
	return words.prepareAtomics(ctx, getFunction[uint64](signal.Op), arith.Updating, signal.Index, 1)
}

func (s *Signal) toMessage() engine.Signal {
	return engine.Signal{At: s.Words.region.getLocation(s.Index), Function: getFunction[uint64](s.Op), Operand: s.Operand}
}

func (s *Signal) applyMapped(m *memory.Mapping) error {
	_, err := s.Words.region.applyMappedAtomic(m, getFunction[uint64](s.Op), s.Index, s.Operand, 0)
	return err
}

// Word is the types that [Watch] takes.
type Word interface {
	~int32 | ~int64 | ~int | ~uint32 | ~uint64 | ~uint
}

// Watch waits until done is true of the element at index of the caller's own segment, and returns that
// value. Ranks write the word by an atomic or a [Signal]; a put wakes Watch too, but races with it. Watch
// uses no CPU while nothing is written. done must return quickly, and must not call weft. Watch fails with
// a [*PeerError] if a member of the team has failed, with [ErrInvalid] if the key is revoked or the
// segment closed, and with [ErrStalled] once all the others have been closed for the stall timeout.
func Watch[T Word](ctx context.Context, own Remote[T], index int, done func(T) bool) (value T, err error) {
	p, read := own.region.orInvalid(), getFunction[T](Read)
	if err := p.checkAccess(0, index, 1); err != nil && !p.isNull() {
		return 0, wrapError("Watch", err)
	}
	team := p.owner.team
	b := team.endpoint.segments.Find(p.key.ID)
	if p.owner.rank != team.Rank() || b == nil {
		return 0, wrapError("Watch", newInvalidError("the segment is not the caller's own, or is closed"))
	}
	if b.Segment.Device != nil {
		return 0, wrapError("Watch", fmt.Errorf("a word of a device segment: %w", errors.ErrUnsupported))
	}
	word, inBounds := b.Slice(p.getLocation(index).Offset, uint64(sizeOf[T]()))
	if !inBounds || !memory.AlignedTo(sizeOf[T](), word) {
		return 0, wrapError("Watch", newInvalidError("the word at index %d is not aligned, or is outside the segment", index))
	}
	open := true
	err = team.core.Watch(ctx, b.Segment.Control, func() bool {
		value = arith.FromBits[T](arith.AtomicOne(read, pointerTo(word), 0, 0))
		open = !b.Revoked.Load()
		return !open || done(value)
	})
	ordered.AnnotateAcquire()
	if err == nil && !open {
		err = engine.ErrBadKey
	}
	return value, wrapError("Watch", err)
}
