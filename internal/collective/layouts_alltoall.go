package collective

import (
	"cmp"
	"slices"

	"github.com/weft/weft/internal/layout"
	"github.com/weft/weft/internal/raw"
)

// No rank of an AlltoallLayout knows the size of every block. So each tells all others a checksum of those that it knows,
// and the checksums add up to zero if each block has the same size at both ends. They travel in the first round of
// a workspace, or else in the tags of the staged messages: a header would move a block of 8 or 64 KiB to the next protocol.

func (g *Group) runAlltoallLayout(v *Views) {
	own := g.all.Rank
	v.checksum = 0
	for rank := range g.all.Size {
		if rank != own {
			v.checksum += hashBlock(own, rank, v.Src[rank].Size) - hashBlock(rank, own, v.Dst[rank].Size)
		}
	}
	hasWorkspace := g.all.selectAlgorithm(AlltoallV, 0) == sharedFlat
	if hasWorkspace {
		w := g.all.workspace
		sum, isPacked := w.PublishViews(v.Dst, v.Src, v.checksum)
		g.Err = g.getResult()
		if g.Err == nil && sum != 0 {
			g.waitForSizeMismatch()
		}
		if g.Err != nil {
			return
		}
		if isPacked {
			w.UnpackViews(v.Dst)
			layout.CopyView(&v.Dst[own], &v.Src[own])
			return
		}
	}
	g.exchangeStaged(v, hasWorkspace)
	g.exchangeDirect(AlltoallLayout, 0, v, minDirectBlockSize)
}

// hashBlock differs for each ordered pair of ranks, so that the errors of two blocks do not cancel in the sum.
func hashBlock(from, to, size int) uint64 {
	return uint64(Digest(0).With(uint64(from)<<32 | uint64(to)).With(uint64(size)))
}

// setStagedCounts sets counts to the bytes that are staged of each of views, and returns their sum.
func setStagedCounts(counts *[]int, views []layout.View, ownRank int) (total int) {
	*counts = slices.Grow((*counts)[:0], len(views))[:len(views)]
	for rank := range views {
		(*counts)[rank] = 0
		if rank != ownRank && views[rank].Size < minDirectBlockSize {
			(*counts)[rank] = views[rank].Size
		}
		total += (*counts)[rank]
	}
	return total
}

// exchangeStaged moves the short blocks. Unless isChecked is set, it first checks the sizes of all blocks.
func (g *Group) exchangeStaged(v *Views, isChecked bool) {
	own := g.all.Rank
	dstSize, srcSize := setStagedCounts(&v.counts, v.Dst, own), setStagedCounts(&v.srcCounts, v.Src, own)
	scratch := g.Buffers.Get(dstSize + srcSize)
	defer scratch.Release()
	dst, src := scratch.Bytes[:dstSize], scratch.Bytes[dstSize:]
	moveStaged(src, v.srcCounts, v.Src, (*layout.View).Pack)
	staged := Call{Kind: AlltoallV, ElementSize: 1, Dst: dst, Src: src, Counts: v.counts, SrcCounts: v.srcCounts}
	if isChecked {
		g.runAlgorithm(&staged)
	} else {
		g.runWithChecksums(&staged, v)
	}
	g.Err = g.getResult()
	if g.Err == nil {
		moveStaged(dst, v.counts, v.Dst, (*layout.View).Unpack)
	}
}

func moveStaged(staged []byte, counts []int, views []layout.View, move func(*layout.View, []byte)) {
	for rank, count := range counts {
		if count > 0 {
			move(&views[rank], staged[:count])
			staged = staged[count:]
		}
	}
}

// runWithChecksums runs an AlltoallV on messages, which has exactly one from each other rank, and fails unless all sizes agree.
// An element's layout is hashed into the same field of the tag, so the sum checks that too.
func (g *Group) runWithChecksums(staged *Call, v *Views) {
	signature := g.Tag
	g.Tag, v.isSumming = uint64(tag(signature).addToExtent(v.checksum)), true
	v.checksum *= uint64(g.all.Size) // takeChecksum subtracts it for each other rank.
	g.runAlgorithm(staged)
	g.Tag, v.isSumming = signature, false
	if g.Err == nil && v.checksum%(1<<extentBits) != 0 {
		g.findSizeMismatch(v)
	}
}

// takeChecksum adds the difference between the checksums of remote and local to the sum, and returns remote without that.
func (v *Views) takeChecksum(local, remote tag) tag {
	if !local.matchesWithChecksum(remote) {
		return remote
	}
	v.checksum += remote.getField(extentShift, extentBits) - local.getField(extentShift, extentBits)
	return local
}

// findSizeMismatch follows a sum that is not zero. The ranks exchange what the staged messages do not show, to name the cause.
func (g *Group) findSizeMismatch(v *Views) {
	type description struct{ signature, size uint64 }
	incoming, outgoing := make([]description, g.all.Size), make([]description, g.all.Size)
	for rank := range outgoing {
		outgoing[rank] = description{g.Tag, uint64(v.Src[rank].Size)}
	}
	signature := g.Tag
	g.Tag = signature % (1 << extentShift) // This much is equal on all ranks.
	g.runAlgorithm(&Call{Kind: Alltoall, ElementSize: 8, Count: 2, Dst: raw.Bytes(incoming), Src: raw.Bytes(outgoing)})
	g.Tag = signature
	for rank := 0; rank < len(incoming) && g.Err == nil; rank++ {
		if remote := incoming[rank]; remote.signature != signature {
			g.Err = g.ExplainTagMismatch(signature, rank, remote.signature)
		} else if remote.size != uint64(v.Dst[rank].Size) {
			g.Err = g.newLengthMismatch(rank, v.Dst[rank].Size, remote.size)
		}
	}
	if g.Err == nil {
		g.waitForSizeMismatch()
	}
}

// waitForSizeMismatch fails the call with the error of the rank that receives the mismatched block, which can name it.
func (g *Group) waitForSizeMismatch() {
	g.WaitForRevocation()
	fallback := newMismatchError(g.sequencer.Sequence(), "in AlltoallLayout, a block has different sizes at its two ranks")
	g.Err = cmp.Or(g.findMismatch(), fallback)
}

// explainStagedLength is ExplainLengthMismatch for the staged messages, in which a direct block is empty.
func (g *Group) explainStagedLength(rank, actual int) error {
	if actual > 0 {
		return g.newLengthMismatch(rank, g.views.Dst[rank].Size, actual)
	}
	return g.newLengthMismatch(rank, g.views.Dst[rank].Size, "none, or far more")
}
