package collective

import (
	"slices"

	"github.com/weft/weft/internal/engine"
	"github.com/weft/weft/internal/layout"
	"github.com/weft/weft/internal/memory"
	"github.com/weft/weft/internal/wire"
)

// A collective with layouts writes nothing until the ranks are known to agree. Short blocks are *staged*: they are packed
// into scratch memory, take the algorithm of the contiguous collective, and are unpacked if that succeeds. Long blocks
// are *direct*: after a round that checks the call, each is a message that the engine packs into the link and unpacks from it.

// minDirectBlockSize is the size from which two copies of a block cost more than that round.
const minDirectBlockSize = 128 << 10

// Views replaces Dst and Src in a collective with layouts. Each side has a view for each rank, or just one.
type Views struct {
	Dst, Src []layout.View
	// counts and srcCounts are those of the staged call, in bytes.
	counts, srcCounts []int
	// layouts[:layoutCount] are copies of those that were passed by value.
	layouts     [2]layout.Layout
	layoutCount int
	// copies has every view's layout in a call that outlives its Start.
	copies []layout.Layout
	// While isSumming is set, the checksum in the tag of each message that is received is added to checksum.
	isSumming bool
	checksum  uint64
}

// KeepLayout returns a copy of l that is valid until the call ends. A call can keep two.
func (v *Views) KeepLayout(l *layout.Layout) *layout.Layout {
	kept := &v.layouts[v.layoutCount]
	*kept = *l
	v.layoutCount++
	return kept
}

// CopyLayouts makes the views independent of the caller's slices of layouts.
func (v *Views) CopyLayouts() {
	v.copies = slices.Grow(v.copies, len(v.Dst)+len(v.Src))
	for _, views := range [][]layout.View{v.Dst, v.Src} {
		for i := range views {
			v.copies = append(v.copies, *views[i].Layout)
			views[i].Layout = &v.copies[len(v.copies)-1]
		}
	}
}

// NewViews returns empty Views, which the call that takes them recycles.
func (g *Group) NewViews() *Views {
	if v, ok := g.freeViews.Get().(*Views); ok {
		return v
	}
	return new(Views)
}

func (g *Group) recycleViews(v *Views) {
	clear(v.Dst)
	clear(v.Src)
	clear(v.layouts[:v.layoutCount])
	clear(v.copies)
	v.Dst, v.Src, v.copies = v.Dst[:0], v.Src[:0], v.copies[:0]
	v.layoutCount, v.isSumming, g.views = 0, false, nil
	g.freeViews.Put(v)
}

func (g *Group) runWithLayouts(c *Call) {
	v := c.Views
	g.views = v
	defer g.recycleViews(v)
	if c.Kind.Reduces() {
		g.runReductionLayout(c, v)
		return
	}
	if c.Kind != AlltoallLayout && g.selectStaged(c.Kind, v) {
		g.runStaged(c, v)
		return
	}
	if c.Kind != BroadcastLayout && memory.Overlap(v.Dst[0].Memory, v.Src[0].Memory) {
		if !g.checkPackedSize(v.Src) {
			return
		}
		defer g.detachSources(v.Src).Release()
	}
	if c.Kind == AlltoallLayout {
		g.runAlltoallLayout(v)
		return
	}
	g.runAlgorithm(&Call{Kind: Barrier})
	g.exchangeDirect(c.Kind, c.Root, v, 0)
}

// selectStaged sets v.counts, and reports whether a call whose ranks all know those is staged.
func (g *Group) selectStaged(kind Kind, v *Views) bool {
	blocks := v.Dst
	if kind == ScatterLayout {
		blocks = v.Src
	}
	v.counts = v.counts[:0]
	for i := range blocks {
		v.counts = append(v.counts, blocks[i].Size)
	}
	// Data that goes to many ranks is packed only once.
	isShared := (kind == BroadcastLayout || kind == AllgatherLayout) && g.all.Size > 2
	return isShared || slices.Max(v.counts) < minDirectBlockSize
}

// wholeLayout is never written.
var wholeLayout layout.Layout

// detachSources makes each of views refer to a packed copy, in the buffer that it returns.
func (g *Group) detachSources(views []layout.View) *memory.Buffer {
	packed := g.Buffers.Get(sumSizes(views))
	rest := packed.Bytes
	for i := range views {
		if v := &views[i]; v.Memory != nil {
			v.Pack(rest[:v.Size])
			v.Memory, v.Layout, rest = rest[:v.Size], &wholeLayout, rest[v.Size:]
		}
	}
	return packed
}

// checkPackedSize fails the call, and returns false, if views of one slice repeat elements to more than there is memory for.
func (g *Group) checkPackedSize(views []layout.View) bool {
	if size := sumSizes(views); size > len(views[0].Memory) && g.Err == nil {
		g.Err = memory.CheckSize(size)
	}
	return g.Err == nil
}

// sumSizes leaves out views with no memory, which only give the sizes of a root's blocks.
func sumSizes(views []layout.View) (total int) {
	for i := range views {
		if views[i].Memory != nil {
			total += views[i].Size
		}
	}
	return total
}

func (g *Group) runStaged(c *Call, v *Views) {
	dst, src := v.Dst, v.Src
	staged := Call{ElementSize: 1, Counts: v.counts, Root: c.Root}
	switch c.Kind {
	case BroadcastLayout:
		if g.checkPackedSize(src) {
			g.broadcastStaged(&dst[0], c.Root)
		}
		return
	case GatherLayout:
		staged.Kind = GatherV
	case ScatterLayout:
		staged.Kind = ScatterV
	default:
		staged.Kind = AllgatherV
	}
	packedSrc, packedDst := g.detachSources(src), g.Buffers.Get(sumSizes(dst))
	defer packedSrc.Release()
	defer packedDst.Release()
	staged.Dst, staged.Src = packedDst.Bytes, packedSrc.Bytes
	g.runAlgorithm(&staged)
	for i, rest := 0, staged.Dst; len(rest) > 0 && g.getResult() == nil; i++ {
		dst[i].Unpack(rest[:dst[i].Size])
		rest = rest[dst[i].Size:]
	}
}

func (g *Group) broadcastStaged(v *layout.View, root int) {
	packed := g.Buffers.Get(v.Size)
	defer packed.Release()
	if g.all.Rank == root {
		v.Pack(packed.Bytes)
	}
	g.runAlgorithm(&Call{Kind: Broadcast, ElementSize: 1, Count: v.Size, Root: root, Dst: packed.Bytes})
	if g.all.Rank != root && g.getResult() == nil {
		v.Unpack(packed.Bytes)
	}
}

// getBlock returns the caller's view of the block from one rank to another, one of which is peer, or nil if the call has none.
func getBlock(kind Kind, root int, views []layout.View, from, to, peer int) *layout.View {
	switch {
	case kind == GatherLayout && to != root, kind == ScatterLayout && from != root:
		return nil
	case kind == BroadcastLayout && (from != root || to == root):
		return nil
	}
	return &views[min(peer, len(views)-1)]
}

// exchangeDirect moves the caller's own block, and those of at least minSize bytes.
func (g *Group) exchangeDirect(kind Kind, root int, v *Views, minSize int) {
	n, rank := &g.network, g.all.Rank
	for distance := 1; distance < g.all.Size && g.Err == nil; distance++ {
		from, to := g.all.RankAt(-distance), g.all.RankAt(distance)
		if block := getBlock(kind, root, v.Dst, from, rank, from); block != nil && block.Size >= minSize {
			source := n.getSource(from)
			request := source.StartRecvLayout(0, block.Memory, block.Layout, engine.NewElement(block.Unit, 0))
			n.receives = append(n.receives, postedReceive{request, from, block.Size / block.Unit})
		}
		if block := getBlock(kind, root, v.Src, rank, to, to); block != nil && block.Size >= minSize {
			element := engine.NewElement(block.Unit, 0)
			n.sends = append(n.sends, g.team.Member(to).StartSendLayout(wire.CollectiveChannel, g.Tag, block.Memory, block.Layout, element))
		}
	}
	if block := getBlock(kind, root, v.Dst, rank, rank, rank); block != nil && g.Err == nil {
		layout.CopyView(block, getBlock(kind, root, v.Src, rank, rank, rank))
	}
	g.all.WaitAll()
}
