package weft

import (
	"context"
	"reflect"
	"sync/atomic"

	"github.com/weft/weft/internal/arith"
	"github.com/weft/weft/internal/engine"
	"github.com/weft/weft/internal/memory"
	"github.com/weft/weft/internal/observe"
	"github.com/weft/weft/internal/ordered"
	"github.com/weft/weft/internal/raw"
)

// Update atomically combines the element at index with operand. It waits only for local completion,
// and consecutive calls are sent in batches; [Team.Flush] waits until they have taken effect.
//
// Atomics on the same element and type are atomic with each other, from any rank on any transport,
// but not with puts, gets or non-atomic loads and stores. One rank's blocking atomics on an
// element take effect in the order of its calls. The element is aligned to its size, or to 8 bytes
// if it is larger. [AtomicLimit] says which operators each class of call takes.
func Update[T Number](ctx context.Context, r Remote[T], index int, op Op, operand T) error {
	p, f := r.region.orInvalid(), getFunction[T](op)
	if m := p.getAtomicMapping(f, arith.Updating, index, sizeOf[T]()); m != nil {
		_, err := p.applyMappedAtomic(m, f, index, arith.Bits(operand), 0)
		return wrapError("Update", err)
	}
	return wrapError("Update", p.applyAtomic(ctx, f, arith.Updating, index, raw.Bytes([]T{operand}), nil, nil))
}

// Fetch is [Update], but has taken effect when it returns, and returns the element's old value.
func Fetch[T Number](ctx context.Context, r Remote[T], index int, op Op, operand T) (old T, err error) {
	p := r.region.orInvalid()
	// Fetch-and-add is common, and costs little more than the function calls of the general path, so it is inlined here.
	if op == Sum && isInteger64[T]() && p.aligned {
		if m := p.getMapping(index, 1); m != nil {
			if !p.accesses.Load().TryCount(observe.MappedAtomic, 8) {
				p.member.CountAccess(observe.MappedAtomic, 8)
			}
			ordered.AnnotateRelease()
			sum := atomic.AddUint64((*uint64)(pointerTo(m.Bytes[p.offset+index*8:])), arith.Bits(operand))
			old = arith.FromBits[T](sum - arith.Bits(operand))
			ordered.AnnotateAcquire()
			if m.Control.IsOpenWithoutSleeper() {
				return old, keepAlive(m)
			}
			return old, wrapError("Fetch", p.checkMapping(m, true))
		}
	}
	f := getFunction[T](op)
	if m := p.getAtomicMapping(f, arith.Fetching, index, sizeOf[T]()); m != nil {
		bits, err := p.applyMappedAtomic(m, f, index, arith.Bits(operand), 0)
		return arith.FromBits[T](bits), wrapError("Fetch", err)
	}
	var result [1]T
	err = p.applyAtomic(ctx, f, arith.Fetching, index, raw.Bytes([]T{operand}), nil, raw.Bytes(result[:]))
	return result[0], wrapError("Fetch", err)
}

// Compare is [Fetch] for the comparing operators: op decides from compare, on
// the left, and the element, on the right, whether value replaces it.
func Compare[T Number](ctx context.Context, r Remote[T], index int, op Op, compare, value T) (old T, err error) {
	p, f := r.region.orInvalid(), getFunction[T](op)
	if m := p.getAtomicMapping(f, arith.Comparing, index, sizeOf[T]()); m != nil {
		bits, err := p.applyMappedAtomic(m, f, index, arith.Bits(value), arith.Bits(compare))
		return arith.FromBits[T](bits), wrapError("Compare", err)
	}
	var result [1]T
	err = p.applyAtomic(ctx, f, arith.Comparing, index, raw.Bytes([]T{value}), raw.Bytes([]T{compare}), raw.Bytes(result[:]))
	return result[0], wrapError("Compare", err)
}

// CompareSwap is [Compare] with [SwapIfEqual]. Floats compare by value, as with ==.
func CompareSwap[T Number](ctx context.Context, r Remote[T], index int, expected, value T) (old T, err error) {
	return Compare(ctx, r, index, SwapIfEqual, expected, value)
}

func isInteger64[T Number]() bool { return sizeOf[T]() == 8 && kindOf[T]() <= reflect.Uint64 }

// getAtomicMapping returns the region's mapping if one CPU atomic on it is all that a call needs, or nil.
func (p *region) getAtomicMapping(f arith.Function, class arith.Class, index, elementSize int) *memory.Mapping {
	if elementSize > 8 || !p.aligned || !f.In(class) {
		return nil
	}
	return p.getMapping(index, 1)
}

func (p *region) applyMappedAtomic(m *memory.Mapping, f arith.Function, index int, operand, compare uint64) (uint64, error) {
	if kind := getAtomicKind(f); !p.accesses.Load().TryCount(kind, p.elementSize) {
		p.member.CountAccess(kind, p.elementSize)
	}
	ordered.AnnotateRelease()
	old := arith.AtomicOne(f, pointerTo(m.Bytes[p.offset+index*p.elementSize:]), operand, compare)
	ordered.AnnotateAcquire()
	if m.Control.IsOpenWithoutSleeper() {
		return old, keepAlive(m)
	}
	return old, p.checkMapping(m, f.Op() != arith.Read)
}

func getAtomicKind(f arith.Function) observe.AccessKind {
	if f.Op() == arith.Read {
		return observe.MappedAtomicRead
	}
	return observe.MappedAtomic
}

// applyAtomic applies f to one element, and keeps no reference to its arguments.
func (p *region) applyAtomic(ctx context.Context, f arith.Function, class arith.Class, index int, operand, compare, old []byte) error {
	m, err := p.prepareAtomics(ctx, f, class, index, 1)
	switch {
	case err != nil:
		return err
	case m != nil:
		var words [3]uint64
		copy(raw.Bytes(words[:1]), operand)
		copy(raw.Bytes(words[1:2]), compare)
		words[2], err = p.applyMappedAtomic(m, f, index, words[0], words[1])
		copy(old, raw.Bytes(words[2:]))
		return err
	case class == arith.Updating:
		err = p.member.Update(ctx, p.getLocation(index), f, operand)
		if err == nil && p.mayBeReordered(f) {
			err = p.owner.team.core.Flush(ctx, p.member, engine.ScopeFence)
		}
		return err
	}
	return p.member.Fetch(ctx, p.getLocation(index), f, operand, compare, old)
}

// mayBeReordered reports whether a later atomic could bypass one that is sent as a message, because the
// segment may yet be mapped. A blocking atomic then waits for remote completion, to keep the order of calls.
func (p *region) mayBeReordered(f arith.Function) bool {
	return !p.unmappable.Load() && !f.Type().Wide()
}

// prepareAtomics is prepareAccess, but returns no mapping for a type too wide for the CPU.
func (p *region) prepareAtomics(ctx context.Context, f arith.Function, class arith.Class, index, count int) (*memory.Mapping, error) {
	if !f.In(class) {
		return nil, newUnsupportedError(f)
	}
	requiredFlags := engine.GetAtomicAccessFlags(f.Op(), class != arith.Updating)
	if err := p.checkAccess(requiredFlags, index, count); err != nil {
		return nil, err
	}
	if !p.aligned {
		return nil, newInvalidError("the elements at offset %d of rank %d are not aligned for atomics on %v", p.offset,
			p.owner.rank, f.Type())
	}
	if f.Type().Wide() {
		return nil, nil
	}
	return p.prepareAccess(ctx, requiredFlags, index, count)
}

// UpdateAll is [Update] for the elements from index on, one for each operand.
// Each element is atomic by itself. It waits only until operands may be reused.
func UpdateAll[T Number](ctx context.Context, r Remote[T], index int, op Op, operands []T) error {
	return waitForRequest(ctx, "UpdateAll", vectorAtomic[T]{arith.Updating, op, operands, nil, nil}.start(ctx, r, index, true))
}

// StartUpdateAll starts an [UpdateAll], whose request completes only when it has taken effect. As with all started
// atomics, a single value is a slice of one, and the slices must not be accessed until the request has completed.
func StartUpdateAll[T Number](r Remote[T], index int, op Op, operands []T) Request {
	return Request{vectorAtomic[T]{arith.Updating, op, operands, nil, nil}.start(noWaitContext, r, index, false)}
}

// FetchAll is [Fetch] for the elements from index on. It puts their old values in
// old, which is as long as operands and may be operands. With [Read], operands may be nil.
func FetchAll[T Number](ctx context.Context, r Remote[T], index int, op Op, operands, old []T) error {
	return waitForRequest(ctx, "FetchAll", vectorAtomic[T]{arith.Fetching, op, operands, nil, old}.start(ctx, r, index, false))
}

// StartFetchAll starts a [FetchAll].
func StartFetchAll[T Number](r Remote[T], index int, op Op, operands, old []T) Request {
	return Request{vectorAtomic[T]{arith.Fetching, op, operands, nil, old}.start(noWaitContext, r, index, false)}
}

// CompareAll is [Compare] for the elements from index on. The three slices are
// equally long, and old may be either of the others.
func CompareAll[T Number](ctx context.Context, r Remote[T], index int, op Op, compare, values, old []T) error {
	return waitForRequest(ctx, "CompareAll", vectorAtomic[T]{arith.Comparing, op, values, compare, old}.start(ctx, r, index, false))
}

// StartCompareAll starts a [CompareAll].
func StartCompareAll[T Number](r Remote[T], index int, op Op, compare, values, old []T) Request {
	return Request{vectorAtomic[T]{arith.Comparing, op, values, compare, old}.start(noWaitContext, r, index, false)}
}

// vectorAtomic holds the arguments of an atomic operation on consecutive elements.
type vectorAtomic[T Number] struct {
	class                  arith.Class
	op                     Op
	operands, compare, old []T
}

func (a vectorAtomic[T]) start(ctx context.Context, r Remote[T], index int, noAck bool) engine.Request {
	if a.op == Read && a.operands == nil {
		a.operands = a.old
	}
	p, f, count := r.region.orInvalid(), getFunction[T](a.op), len(a.operands)
	switch {
	case a.class != arith.Updating && len(a.old) != count:
		return engine.Failed(newInvalidError("operands has %d elements, but old has %d", count, len(a.old)))
	case a.class == arith.Comparing && len(a.compare) != count:
		return engine.Failed(newInvalidError("values has %d elements, but compare has %d", count, len(a.compare)))
	}
	m, err := p.prepareAtomics(ctx, f, a.class, index, count)
	operands, compare, old := raw.Bytes(a.operands), raw.Bytes(a.compare), raw.Bytes(a.old)
	switch {
	case err != nil:
		return engine.Failed(err)
	case count == 0:
		return engine.Succeeded()
	case m == nil:
		return p.member.StartAtomics(p.getLocation(index), f, operands, compare, old, noAck && !p.mayBeReordered(f))
	}
	ordered.AnnotateRelease()
	arith.Atomic(f, p.getBytes(m, index, len(operands)), operands, compare, old)
	ordered.AnnotateAcquire()
	return p.finishRequest(m, getAtomicKind(f), len(operands))
}
