package weft

import (
	"cmp"
	"context"
	"math"

	"github.com/weft/weft/internal/engine"
	"github.com/weft/weft/internal/layout"
	"github.com/weft/weft/internal/memory"
	"github.com/weft/weft/internal/raw"
)

// A Layout selects a sequence of elements of a slice or segment. The zero
// Layout selects all of them, in order. Indexes, lengths and strides count
// elements, not bytes.
//
// A transfer copies the n-th element that its source's layout selects to the
// n-th that its destination's selects. The two may have any shapes, but must
// select equally many. A source may select an element more than once. For a destination that is
// [ErrInvalid], except in [Remote.PutLayout] and [Remote.GetLayout]. There the element gets the last of its values
// on every transport, or any one of them if either side is in device memory.
//
// A Layout keeps the slice it was made from, which must not change while the
// Layout is in use. It can serve any number of calls, from any goroutines, and
// its slice is checked only once. A malformed Layout, or one that selects an
// element out of range, is an error of the call that uses it.
type Layout struct {
	_ [0]func() // Layouts are not comparable.
	l layout.Layout
}

// A Span is Len consecutive elements, the first of them at Index.
type Span struct{ Index, Len int }

// Vector selects the elements of each span in turn. A span of length zero
// selects nothing, whatever its index. A negative length is malformed.
func Vector(spans ...Span) Layout { return Layout{l: layout.Vector(spans)} }

// Indexed selects blockLen consecutive elements at each index in turn. If
// blockLen is zero it selects nothing. A negative blockLen is malformed.
func Indexed(blockLen int, indexes ...int) Layout {
	return Layout{l: layout.Indexed(blockLen, indexes)}
}

// A Dim is one dimension of a [Strided] layout: Count positions, each Stride
// elements after the one before. Stride may be negative or zero.
type Dim struct{ Count, Stride int }

// Strided selects the elements at start + i0*dims[0].Stride + i1*dims[1].Stride + ...,
// where each i runs from 0 up to its dimension's Count, the last one fastest.
// Of a matrix stored as r rows of c elements:
//
//	Strided(j, Dim{r, c})                   // column j
//	Strided(i*c+j, Dim{h, c}, Dim{w, 1})    // the h by w block at row i, column j
//	Strided(0, Dim{c, 1}, Dim{r, c})        // the transpose
//	Strided((r-1)*c, Dim{r, -c}, Dim{c, 1}) // the rows from last to first
//
// With a Count of zero it selects nothing, and with no dimensions the element
// at start. A negative Count, or more than 32 dimensions, is malformed.
func Strided(start int, dims ...Dim) Layout { return Layout{l: layout.Strided(start, dims)} }

// Subarray selects a block of an array with the given shape, stored with its last dimension fastest: in each
// dimension d, the count[d] indexes from start[d] on. It is malformed unless the block lies inside the array.
func Subarray(shape, start, count []int) Layout {
	return Layout{l: layout.Subarray(shape, start, count)}
}

// Faces returns the two layouts of one shift of a halo exchange. The array has the given shape, which includes
// width ghost layers at both ends of every dimension. direction is 1 for a shift toward higher indexes of
// dimension dim, and -1 for one toward lower indexes. edge selects the last width interior layers in that direction,
// which the caller sends. ghost selects the ghost layers at the opposite end, which receive a neighbor's edge.
//
// In the other dimensions both select only the interior, so corners are not exchanged.
// They are malformed if the interior has fewer than width layers in dim.
func Faces(shape []int, width, dim, direction int) (ghost, edge Layout) {
	ghost.l, edge.l = layout.Faces(shape, width, dim, direction)
	return ghost, edge
}

// PutLayout is [Remote.Put] for noncontiguous elements: those that from selects of src go, in order, to those that to
// selects of the target. The two select equally many, and may have any shapes. Elements are packed, not sent one by one.
func (r Remote[T]) PutLayout(ctx context.Context, to Layout, src []T, from Layout) error {
	return waitForRequest(ctx, "PutLayout", r.region.orInvalid().startStrided(ctx, &to.l, raw.Bytes(src), &from.l, false, nil))
}

// StartPutLayout starts a [Remote.PutLayout]. src and the slices that the layouts were made from
// must not change until the request has completed.
func (r Remote[T]) StartPutLayout(to Layout, src []T, from Layout) Request {
	return Request{r.region.orInvalid().startStrided(noWaitContext, &to.l, raw.Bytes(src), &from.l, false, nil)}
}

// GetLayout is [Remote.Get] for noncontiguous elements: those that from selects of the target go,
// in order, to those that to selects of dst.
func (r Remote[T]) GetLayout(ctx context.Context, dst []T, to, from Layout) error {
	return waitForRequest(ctx, "GetLayout", r.region.orInvalid().startStrided(ctx, &from.l, raw.Bytes(dst), &to.l, true, nil))
}

// StartGetLayout starts a [Remote.GetLayout]. dst and the slices that the layouts were made from
// must not be accessed until the request has completed.
func (r Remote[T]) StartGetLayout(dst []T, to, from Layout) Request {
	return Request{r.region.orInvalid().startStrided(noWaitContext, &from.l, raw.Bytes(dst), &to.l, true, nil)}
}

// startStrided starts a put or get with layouts. A put with a signal is sent as messages.
func (p *region) startStrided(
	ctx context.Context, remoteLayout *layout.Layout, local []byte, localLayout *layout.Layout, isGet bool, signal *engine.Signal,
) engine.Request {
	requiredFlags := memory.Writable
	if isGet {
		requiredFlags = memory.Readable
	}
	m, err := p.prepareAccess(ctx, requiredFlags, 0, 0)
	if err != nil {
		return engine.Failed(err)
	}
	localLen := len(local) / p.elementSize
	count, err := p.measureLayouts(remoteLayout, localLayout, localLen)
	switch {
	case err != nil:
		return engine.Failed(err)
	case count == 0 && signal != nil:
		return p.member.StartPut(p.getLocation(0), nil, true, signal)
	case count == 0:
		return engine.Succeeded()
	case m == nil || signal != nil:
		remoteShape := engine.StridedShape{Layout: *remoteLayout, Length: p.length}
		localShape := engine.StridedShape{Layout: *localLayout, Length: localLen}
		return p.member.StartStrided(p.getLocation(0), remoteShape, local, localShape, p.elementSize, isGet, signal)
	}
	var remoteCursor, localCursor layout.Cursor
	remoteCursor.Reset(remoteLayout, p.length, p.elementSize)
	localCursor.Reset(localLayout, localLen, p.elementSize)
	remote := p.getBytes(m, 0, p.length*p.elementSize)
	if isGet {
		layout.Copy(local, &localCursor, remote, &remoteCursor)
	} else {
		layout.Copy(remote, &remoteCursor, local, &localCursor)
	}
	return p.finishRequest(m, getCopyKind(!isGet), count*p.elementSize)
}

// measureLayouts returns the number of elements that the layouts of a put or get both select.
func (p *region) measureLayouts(remoteLayout, localLayout *layout.Layout, localLen int) (int, error) {
	remoteCount, remoteErr := remoteLayout.Measure(p.length)
	localCount, localErr := localLayout.Measure(localLen)
	switch {
	case remoteErr != nil || localErr != nil:
		return 0, newInvalidError("%v", cmp.Or(remoteErr, localErr))
	case remoteCount != localCount:
		return 0, newInvalidError("the layouts select %d elements locally and %d on rank %d", localCount, remoteCount, p.owner.rank)
	case remoteCount > math.MaxInt/p.elementSize:
		return 0, newInvalidError("the layouts select %d elements, whose size in bytes overflows int", remoteCount)
	}
	return remoteCount, nil
}
