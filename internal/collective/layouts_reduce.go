package collective

import (
	"context"

	"github.com/weft/weft/internal/arith"
	"github.com/weft/weft/internal/collective/algorithm"
	"github.com/weft/weft/internal/layout"
	"github.com/weft/weft/internal/memory"
)

// A reduction with layouts packs, reduces and unpacks a chunk at a time. That gives the bits of the slice form, since those do not
// depend on a vector's length. Each result depends on every rank's input, so a mismatch fails the first chunk, before any write.

// reductionChunkSize bounds the scratch memory, and keeps it in the cache.
const reductionChunkSize = 256 << 10

// TryAllreduceLayout is the fast path of AllreduceLayout, for valid views of equal size. See fast_path.go.
func (g *Group) TryAllreduceLayout(ctx context.Context, f arith.Function, count int, dst, src *layout.View) (bool, error) {
	signature := tag(AllreduceLayout).withArguments(uint64(f.Op()), uint64(f.Type()), uint64(count))
	if src.Size > len(g.shortVector) || !g.tryBeginShortCall(ctx, signature) {
		return false, nil
	}
	packed := g.shortVector[:src.Size]
	src.Pack(packed)
	g.Operator = algorithm.Operator{Function: f, ElementSize: src.Unit}
	g.all.workspace.Reduce(packed, packed, algorithm.AllRanks)
	g.counts[AllreduceLayout].Count(src.Size)
	err := g.getResult()
	if err == nil {
		dst.Unpack(packed)
	}
	return true, g.unlock(err)
}

// runReductionLayout takes one source view, and one destination view if this rank gets the result.
func (g *Group) runReductionLayout(c *Call, v *Views) {
	src := &v.Src[0]
	scratch := g.Buffers.Get(min(src.Size, reductionChunkSize))
	defer scratch.Release()
	if src.Size > reductionChunkSize {
		g.reduceInChunks(c, v, scratch.Bytes)
		return
	}
	src.Pack(scratch.Bytes)
	if g.reducePacked(c, scratch.Bytes) {
		v.Dst[0].Unpack(scratch.Bytes)
	}
}

func (g *Group) reduceInChunks(c *Call, v *Views, scratch []byte) {
	var to, from layout.Cursor
	if len(v.Dst) > 0 {
		if mayOverwrite(&v.Dst[0], &v.Src[0]) {
			defer g.detachSources(v.Src).Release()
		}
		to.Start(&v.Dst[0])
	}
	from.Start(&v.Src[0])
	for chunk := range g.Split(v.Src[0].Size, len(scratch)-len(scratch)%c.ElementSize) {
		packed := scratch[:chunk.Size()]
		from.Pack(packed, v.Src[0].Memory)
		if g.reducePacked(c, packed) {
			to.Unpack(v.Dst[0].Memory, packed)
		}
	}
}

// reducePacked reduces in place, and reports whether packed then has a result.
func (g *Group) reducePacked(c *Call, packed []byte) bool {
	staged := Call{Kind: Allreduce, Function: c.Function, ElementSize: c.ElementSize, Count: c.Elements(packed), Root: c.Root, Src: packed}
	if c.Kind == ReduceLayout {
		staged.Kind = Reduce
	}
	hasResult := len(c.Views.Dst) > 0
	if hasResult {
		staged.Dst = packed
	}
	g.runAlgorithm(&staged)
	g.Err = g.getResult()
	return hasResult && g.Err == nil
}

// mayOverwrite reports whether to write the start of dst could change a later element of src.
func mayOverwrite(dst, src *layout.View) bool {
	return memory.Overlap(dst.Memory, src.Memory) && (&dst.Memory[0] != &src.Memory[0] || !dst.Layout.Equal(src.Layout))
}
