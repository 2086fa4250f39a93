package weft

import (
	"cmp"
	"context"
	"math"
	"slices"

	"github.com/weft/weft/internal/arith"
	"github.com/weft/weft/internal/collective"
	"github.com/weft/weft/internal/layout"
	"github.com/weft/weft/internal/raw"
)

// BroadcastLayout is [Broadcast] for the elements that l selects of buf. Each member has its own layout.
//
// As with the other collectives with layouts, every member makes this call: the slice form on any member is [ErrMismatch].
// So are blocks of different lengths at their two ends. Layouts that select an element of a destination twice are
// [ErrInvalid]. A call that fails for these reasons has written nothing. Elements that no layout selects are not accessed.
// A slice of layouts may change once a Start form has returned.
func BroadcastLayout[T any](ctx context.Context, t *Team, buf []T, l Layout, root int) error {
	return t.runCollective(ctx, setBroadcastViews(t, &call{Kind: collective.BroadcastLayout, Root: root}, buf, &l))
}

// StartBroadcastLayout starts a [BroadcastLayout].
func StartBroadcastLayout[T any](t *Team, buf []T, l Layout, root int) Request {
	return t.startCollective(setBroadcastViews(t, &call{Kind: collective.BroadcastLayout, Root: root}, buf, &l))
}

// GatherLayout is [GatherV] with displacements, or any other layouts: what from selects of rank i's src goes to what to[i]
// selects of the root's dst. On the other members dst is ignored, and to gives only the counts, which must be the root's.
func GatherLayout[T any](ctx context.Context, t *Team, dst []T, to []Layout, src []T, from Layout, root int) error {
	return t.runCollective(ctx, setRootedViews(t, &call{Kind: collective.GatherLayout, Root: root}, dst, to, src, &from))
}

// StartGatherLayout starts a [GatherLayout].
func StartGatherLayout[T any](t *Team, dst []T, to []Layout, src []T, from Layout, root int) Request {
	return t.startWithBlocks(setRootedViews(t, &call{Kind: collective.GatherLayout, Root: root}, dst, to, src, &from))
}

// ScatterLayout is the inverse of [GatherLayout]: what from[i] selects of the root's src goes to what to selects of rank i's dst.
func ScatterLayout[T any](ctx context.Context, t *Team, dst []T, to Layout, src []T, from []Layout, root int) error {
	return t.runCollective(ctx, setRootedViews(t, &call{Kind: collective.ScatterLayout, Root: root}, src, from, dst, &to))
}

// StartScatterLayout starts a [ScatterLayout].
func StartScatterLayout[T any](t *Team, dst []T, to Layout, src []T, from []Layout, root int) Request {
	return t.startWithBlocks(setRootedViews(t, &call{Kind: collective.ScatterLayout, Root: root}, src, from, dst, &to))
}

// AllgatherLayout is a [GatherLayout] to every member.
func AllgatherLayout[T any](ctx context.Context, t *Team, dst []T, to []Layout, src []T, from Layout) error {
	return t.runCollective(ctx, setRootedViews(t, &call{Kind: collective.AllgatherLayout}, dst, to, src, &from))
}

// StartAllgatherLayout starts an [AllgatherLayout].
func StartAllgatherLayout[T any](t *Team, dst []T, to []Layout, src []T, from Layout) Request {
	return t.startWithBlocks(setRootedViews(t, &call{Kind: collective.AllgatherLayout}, dst, to, src, &from))
}

// AlltoallLayout is [AlltoallV] with displacements, or any other layouts: what from[j] selects of
// rank i's src goes to what to[i] selects of rank j's dst. An empty block is Vector(), not the zero Layout.
func AlltoallLayout[T any](ctx context.Context, t *Team, dst []T, to []Layout, src []T, from []Layout) error {
	return t.runCollective(ctx, setAlltoallViews(t, &call{Kind: collective.AlltoallLayout}, dst, to, src, from))
}

// StartAlltoallLayout starts an [AlltoallLayout].
func StartAlltoallLayout[T any](t *Team, dst []T, to []Layout, src []T, from []Layout) Request {
	return t.startWithBlocks(setAlltoallViews(t, &call{Kind: collective.AlltoallLayout}, dst, to, src, from))
}

// AllreduceLayout is [Allreduce] of the elements that from selects of src, into those that to selects of dst. The two select
// equally many. The result has the same bits as that of Allreduce on those elements.
func AllreduceLayout[T Number](ctx context.Context, t *Team, dst []T, to Layout, src []T, from Layout, op Op) error {
	if f := getFunction[T](op); f.Reduces() {
		if called, err := t.tryAllreduceLayout(ctx, f, newElementBytes(dst), &to.l, newElementBytes(src), &from.l); called {
			return wrapError("AllreduceLayout", err)
		}
	}
	return t.runCollective(ctx, setReductionViews(t, &call{Kind: collective.AllreduceLayout}, dst, &to, src, &from, op))
}

// tryAllreduceLayout takes the fast path, if the layouts are valid without a search. It reports whether it has made the call.
func (t *Team) tryAllreduceLayout(
	ctx context.Context, f arith.Function, dst elementBytes, to *layout.Layout, src elementBytes, from *layout.Layout,
) (bool, error) {
	if !to.Fits(dst.length) || !to.IsDisjoint() || !from.Fits(src.length) {
		return false, nil
	}
	dstView := layout.View{Memory: dst.memory, Layout: to, Unit: dst.unit, Size: to.GetSize(dst.memory, dst.unit)}
	srcView := layout.View{Memory: src.memory, Layout: from, Unit: src.unit, Size: from.GetSize(src.memory, src.unit)}
	if dstView.Size != srcView.Size {
		return false, nil
	}
	return t.collectives.TryAllreduceLayout(ctx, f, srcView.Size/src.unit, &dstView, &srcView)
}

// StartAllreduceLayout starts an [AllreduceLayout].
func StartAllreduceLayout[T Number](t *Team, dst []T, to Layout, src []T, from Layout, op Op) Request {
	return t.startCollective(setReductionViews(t, &call{Kind: collective.AllreduceLayout}, dst, &to, src, &from, op))
}

// ReduceLayout is an [AllreduceLayout] whose result only the member root gets. On the others dst and to are ignored.
func ReduceLayout[T Number](ctx context.Context, t *Team, dst []T, to Layout, src []T, from Layout, op Op, root int) error {
	return t.runCollective(ctx, setReductionViews(t, &call{Kind: collective.ReduceLayout, Root: root}, dst, &to, src, &from, op))
}

// StartReduceLayout starts a [ReduceLayout].
func StartReduceLayout[T Number](t *Team, dst []T, to Layout, src []T, from Layout, op Op, root int) Request {
	return t.startCollective(setReductionViews(t, &call{Kind: collective.ReduceLayout, Root: root}, dst, &to, src, &from, op))
}

// setReductionViews gives c a source view, and a destination view if the caller gets the result.
func setReductionViews[T Number](t *Team, c *call, dst []T, to *Layout, src []T, from *Layout, op Op) *call {
	v := t.collectives.NewViews()
	setReduction[T](c, nil, nil, op).Views = v
	v.Src = append(v.Src, layout.View{Layout: v.KeepLayout(&from.l)})
	c.ValidationErr = cmp.Or(c.ValidationErr, t.checkRank("root", c.Root), selectView(&v.Src[0], "from", src))
	c.Count = v.Src[0].Size / c.ElementSize
	if c.ValidationErr != nil || c.Kind.Rooted() && c.Root != t.Rank() {
		return c
	}
	v.Dst = append(v.Dst, layout.View{Layout: v.KeepLayout(&to.l)})
	switch err := selectView(&v.Dst[0], "to", dst); {
	case err != nil:
		c.ValidationErr = err
	case v.Dst[0].Size != v.Src[0].Size:
		c.ValidationErr = newInvalidError("to selects %d elements and from selects %d", v.Dst[0].Size/c.ElementSize, c.Count)
	default:
		c.ValidationErr = t.checkDisjoint(v.Dst...)
	}
	return c
}

// startWithBlocks starts a call that takes a slice of layouts, which the caller may then change.
func (t *Team) startWithBlocks(c *call) Request {
	if c.ValidationErr == nil {
		c.Views.CopyLayouts()
	}
	return t.startCollective(c)
}

// beginViews gives c its element type and empty views, and reports whether it is valid so far.
func beginViews[T any](t *Team, c *call) bool {
	setBuffers[T](t, c, nil, nil).Views = t.collectives.NewViews()
	if c.ValidationErr == nil {
		c.ValidationErr = t.checkRank("root", c.Root)
	}
	return c.ValidationErr == nil
}

func setBroadcastViews[T any](t *Team, c *call, buf []T, l *Layout) *call {
	if !beginViews[T](t, c) {
		return c
	}
	v := c.Views
	view := layout.View{Layout: v.KeepLayout(&l.l)}
	err := selectView(&view, "buf", buf)
	v.Dst, v.Src, c.Count = append(v.Dst, view), append(v.Src, view), view.Size/c.ElementSize
	if err == nil && c.Root != t.Rank() {
		err = t.checkDisjoint(view)
	}
	c.ValidationErr = err
	return c
}

// setRootedViews sets the views of a gather, scatter or allgather. long has a block for each rank, and short the caller's.
func setRootedViews[T any](t *Team, c *call, long []T, blocks []Layout, short []T, own *Layout) *call {
	if !beginViews[T](t, c) {
		return c
	}
	v := c.Views
	longViews, shortViews, blocksName, ownName := &v.Dst, &v.Src, "to", "from"
	if c.Kind == collective.ScatterLayout {
		longViews, shortViews, blocksName, ownName = shortViews, longViews, ownName, blocksName
	}
	isLongIgnored := c.Kind.Rooted() && c.Root != t.Rank()
	ownView := layout.View{Layout: v.KeepLayout(&own.l)}
	ownErr := selectView(&ownView, ownName, short)
	*shortViews = append(*shortViews, ownView)
	c.ValidationErr = cmp.Or(ownErr, t.selectBlocks(longViews, blocksName, newElementBytes(long), blocks, isLongIgnored))
	if c.ValidationErr != nil {
		return c
	}
	for rank := range *longViews {
		size := (*longViews)[rank].Size
		c.Count += size / c.ElementSize
		c.Shape = c.Shape.With(uint64(size))
	}
	if size := (*longViews)[t.Rank()].Size; size != ownView.Size {
		c.ValidationErr = newInvalidError("%s selects %d elements, but %s[%d] selects %d",
			ownName, ownView.Size/c.ElementSize, blocksName, t.Rank(), size/c.ElementSize)
	} else if !isLongIgnored || c.Kind == collective.ScatterLayout {
		c.ValidationErr = t.checkDisjoint(v.Dst...)
	}
	return c
}

func setAlltoallViews[T any](t *Team, c *call, dst []T, to []Layout, src []T, from []Layout) *call {
	if !beginViews[T](t, c) {
		return c
	}
	v, rank := c.Views, t.Rank()
	dstErr := t.selectBlocks(&v.Dst, "to", newElementBytes(dst), to, false)
	switch err := cmp.Or(dstErr, t.selectBlocks(&v.Src, "from", newElementBytes(src), from, false)); {
	case err != nil:
		c.ValidationErr = err
	case v.Dst[rank].Size != v.Src[rank].Size:
		c.ValidationErr = newInvalidError("to[%d] selects %d elements and from[%[1]d] selects %[3]d, but both are the caller's own block",
			rank, v.Dst[rank].Size/c.ElementSize, v.Src[rank].Size/c.ElementSize)
	default:
		c.ValidationErr = t.checkDisjoint(v.Dst...)
	}
	return c
}

// elementBytes is a slice without its type. Generic code that is compiled in a user's package inlines fewer calls.
type elementBytes struct {
	memory       []byte
	length, unit int
}

func newElementBytes[T any](slice []T) elementBytes {
	return elementBytes{raw.Bytes(slice), len(slice), sizeOf[T]()}
}

// selectBlocks sets views, which is empty, to what each rank's layout selects of buf. If that is ignored, they have only sizes.
func (t *Team) selectBlocks(views *[]layout.View, name string, buf elementBytes, layouts []Layout, isIgnored bool) error {
	if len(layouts) != t.Size() {
		return newInvalidError("%s has %d layouts for a team of %d", name, len(layouts), t.Size())
	}
	*views = slices.Grow(*views, len(layouts))[:len(layouts)]
	memory, total := buf.memory, 0
	if isIgnored {
		memory = nil
	}
	for rank := range layouts {
		view, length := &(*views)[rank], buf.length
		view.Layout = &layouts[rank].l
		if isIgnored && !view.Layout.IsWhole() {
			length = math.MaxInt
		}
		if !isIgnored && view.Layout.Fits(length) {
			view.Memory, view.Unit, view.Size = memory, buf.unit, view.Layout.GetSize(memory, buf.unit)
		} else if err := view.Select(memory, length, buf.unit); err != nil {
			return newInvalidError("%s[%d]: %v", name, rank, err)
		}
		if view.Size > math.MaxInt/2-total {
			return newInvalidError("the layouts of %s select so many elements that their size in bytes overflows int", name)
		}
		total += view.Size
	}
	return nil
}
