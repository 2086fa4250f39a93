package weft

import (
	"context"

	"github.com/weft/weft/internal/collective"
	"github.com/weft/weft/internal/raw"
)

// CanReduce reports whether the reductions take op on elements of type T. They all
// take the same, on every transport and platform: [Allreduce], [Reduce],
// [ReduceScatter], [Scan], [ExclusiveScan] and their other forms. The collectives
// that only move data take any type without pointers, as does an [Operator].
func CanReduce[T Number](op Op) bool { return getFunction[T](op).Reduces() }

// Allreduce is a collective that combines the members' src, element by element,
// into every member's dst. The two have equal length.
//
// Each rank gets the same bits, in every run. They depend on the inputs, the team and which ranks
// share a host, and never on timing, transport, the length of the vector or an element's index.
func Allreduce[T Number](ctx context.Context, t *Team, dst, src []T, op Op) error {
	switch f := getFunction[T](op); {
	case len(dst) != len(src) || !f.Reduces():
	case sizeOf[T]() == 8 && len(src) == 1:
		return wrapError("Allreduce", t.collectives.AllreduceWord(ctx, f, (*[8]byte)(raw.Bytes(dst)), (*[8]byte)(raw.Bytes(src))))
	default:
		if called, err := t.collectives.TryAllreduce(ctx, f, len(src), sizeOf[T](), raw.Bytes(dst), raw.Bytes(src)); called {
			return wrapError("Allreduce", err)
		}
	}
	return t.runCollective(ctx, setReduction(&call{Kind: collective.Allreduce}, dst, src, op))
}

// StartAllreduce starts an [Allreduce].
func StartAllreduce[T Number](t *Team, dst, src []T, op Op) Request {
	return t.startCollective(setReduction(&call{Kind: collective.Allreduce}, dst, src, op))
}

// Reduce is an [Allreduce] whose result only the member root gets. On the others dst is ignored.
func Reduce[T Number](ctx context.Context, t *Team, dst, src []T, op Op, root int) error {
	return t.runCollective(ctx, setReduction(&call{Kind: collective.Reduce, Root: root}, dst, src, op))
}

// StartReduce starts a [Reduce].
func StartReduce[T Number](t *Team, dst, src []T, op Op, root int) Request {
	return t.startCollective(setReduction(&call{Kind: collective.Reduce, Root: root}, dst, src, op))
}

// ReduceScatter is an [Allreduce] whose result is split into Size equal blocks, of which rank i
// gets block i. So src is Size times as long as dst.
func ReduceScatter[T Number](ctx context.Context, t *Team, dst, src []T, op Op) error {
	return t.runCollective(ctx, setReduction(&call{Kind: collective.ReduceScatter}, dst, src, op))
}

// StartReduceScatter starts a [ReduceScatter].
func StartReduceScatter[T Number](t *Team, dst, src []T, op Op) Request {
	return t.startCollective(setReduction(&call{Kind: collective.ReduceScatter}, dst, src, op))
}

// ReduceScatterV is a [ReduceScatter] in which block i has counts[i] elements. Every member passes the same counts.
func ReduceScatterV[T Number](ctx context.Context, t *Team, dst, src []T, counts []int, op Op) error {
	return t.runCollective(ctx, setReduction(&call{Kind: collective.ReduceScatterV, Counts: counts}, dst, src, op))
}

// StartReduceScatterV starts a [ReduceScatterV].
func StartReduceScatterV[T Number](t *Team, dst, src []T, counts []int, op Op) Request {
	return t.startCollective(setReduction(&call{Kind: collective.ReduceScatterV, Counts: counts}, dst, src, op))
}

// Scan is a collective that combines, element by element, the src of ranks 0 to i
// into rank i's dst. The two have equal length.
func Scan[T Number](ctx context.Context, t *Team, dst, src []T, op Op) error {
	return t.runCollective(ctx, setReduction(&call{Kind: collective.Scan}, dst, src, op))
}

// StartScan starts a [Scan].
func StartScan[T Number](t *Team, dst, src []T, op Op) Request {
	return t.startCollective(setReduction(&call{Kind: collective.Scan}, dst, src, op))
}

// ExclusiveScan is a [Scan] that excludes the caller's own src. It does not change rank 0's dst.
func ExclusiveScan[T Number](ctx context.Context, t *Team, dst, src []T, op Op) error {
	return t.runCollective(ctx, setReduction(&call{Kind: collective.ExclusiveScan}, dst, src, op))
}

// StartExclusiveScan starts an [ExclusiveScan].
func StartExclusiveScan[T Number](t *Team, dst, src []T, op Op) Request {
	return t.startCollective(setReduction(&call{Kind: collective.ExclusiveScan}, dst, src, op))
}

// An Operator is a user-defined reduction, on any type without pointers. Its methods are the
// collectives of the same names. It is safe for concurrent use.
type Operator[T any] struct {
	name    collective.Digest
	combine func(dst, left, right []byte)
}

// NewOperator returns the operator that combine defines. combine must be associative, but need not
// be commutative: left always represents the ranks just below those of right. Members whose
// operators have different names get an [ErrMismatch].
//
// combine runs on any goroutine, and must not call weft. If it panics, the collective fails.
func NewOperator[T any](name string, combine func(left, right T) T) *Operator[T] {
	o := &Operator[T]{name: collective.Digest(0).WithText(name)}
	if combine != nil {
		o.combine = func(dst, left, right []byte) {
			results, lefts, rights := raw.Elements[T](dst), raw.Elements[T](left), raw.Elements[T](right)
			for i := range results {
				results[i] = combine(lefts[i], rights[i])
			}
		}
	}
	return o
}

func (o *Operator[T]) setReduction(t *Team, c *call, dst, src []T) *call {
	setBuffers(t, c, dst, src)
	if o == nil || o.combine == nil {
		c.ValidationErr = newInvalidError("the operator is nil or has no combine function")
	} else {
		c.Combine, c.Shape = o.combine, c.Shape.With(uint64(o.name))
	}
	return c
}

// Allreduce is [Allreduce] with this operator.
func (o *Operator[T]) Allreduce(ctx context.Context, t *Team, dst, src []T) error {
	return t.runCollective(ctx, o.setReduction(t, &call{Kind: collective.Allreduce}, dst, src))
}

// StartAllreduce starts an [Operator.Allreduce].
func (o *Operator[T]) StartAllreduce(t *Team, dst, src []T) Request {
	return t.startCollective(o.setReduction(t, &call{Kind: collective.Allreduce}, dst, src))
}

// Reduce is [Reduce] with this operator.
func (o *Operator[T]) Reduce(ctx context.Context, t *Team, dst, src []T, root int) error {
	return t.runCollective(ctx, o.setReduction(t, &call{Kind: collective.Reduce, Root: root}, dst, src))
}

// StartReduce starts an [Operator.Reduce].
func (o *Operator[T]) StartReduce(t *Team, dst, src []T, root int) Request {
	return t.startCollective(o.setReduction(t, &call{Kind: collective.Reduce, Root: root}, dst, src))
}

// ReduceScatter is [ReduceScatter] with this operator.
func (o *Operator[T]) ReduceScatter(ctx context.Context, t *Team, dst, src []T) error {
	return t.runCollective(ctx, o.setReduction(t, &call{Kind: collective.ReduceScatter}, dst, src))
}

// StartReduceScatter starts an [Operator.ReduceScatter].
func (o *Operator[T]) StartReduceScatter(t *Team, dst, src []T) Request {
	return t.startCollective(o.setReduction(t, &call{Kind: collective.ReduceScatter}, dst, src))
}

// ReduceScatterV is [ReduceScatterV] with this operator.
func (o *Operator[T]) ReduceScatterV(ctx context.Context, t *Team, dst, src []T, counts []int) error {
	return t.runCollective(ctx, o.setReduction(t, &call{Kind: collective.ReduceScatterV, Counts: counts}, dst, src))
}

// StartReduceScatterV starts an [Operator.ReduceScatterV].
func (o *Operator[T]) StartReduceScatterV(t *Team, dst, src []T, counts []int) Request {
	return t.startCollective(o.setReduction(t, &call{Kind: collective.ReduceScatterV, Counts: counts}, dst, src))
}

// Scan is [Scan] with this operator.
func (o *Operator[T]) Scan(ctx context.Context, t *Team, dst, src []T) error {
	return t.runCollective(ctx, o.setReduction(t, &call{Kind: collective.Scan}, dst, src))
}

// StartScan starts an [Operator.Scan].
func (o *Operator[T]) StartScan(t *Team, dst, src []T) Request {
	return t.startCollective(o.setReduction(t, &call{Kind: collective.Scan}, dst, src))
}

// ExclusiveScan is [ExclusiveScan] with this operator.
func (o *Operator[T]) ExclusiveScan(ctx context.Context, t *Team, dst, src []T) error {
	return t.runCollective(ctx, o.setReduction(t, &call{Kind: collective.ExclusiveScan}, dst, src))
}

// StartExclusiveScan starts an [Operator.ExclusiveScan].
func (o *Operator[T]) StartExclusiveScan(t *Team, dst, src []T) Request {
	return t.startCollective(o.setReduction(t, &call{Kind: collective.ExclusiveScan}, dst, src))
}
