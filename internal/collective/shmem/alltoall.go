package shmem

import (
	"github.com/weft/weft/internal/cacheline"
	"github.com/weft/weft/internal/collective/algorithm"
	"github.com/weft/weft/internal/raw"
)

// An alltoall copies each block into a staging buffer and out again, in one round for each staging buffer of data.
// Equal blocks go through a slot for each peer. Uneven ones are streamed: a rank stages its
// blocks end to end, starting with that for the next rank, and each peer copies out its own.

// ShortSize is the largest block for AllgatherShort and AlltoallShort.
const ShortSize = 4 << 10

// blockDescriptor locates the block that another rank has for this one, in its source and in its stream.
type blockDescriptor struct{ size, sourceOffset, sourceSize, streamOffset, streamSize int }

func describeBlock(b algorithm.Blocks, from, to int) blockDescriptor {
	block, skipped := b.At(to), b.At(from)
	streamOffset := block.Start - skipped.End + valueIf(to < from, b.TotalSize)
	return blockDescriptor{block.Size(), block.Start, b.TotalSize, streamOffset, b.TotalSize - skipped.Size()}
}

// getStreamStep returns the bytes of its stream that a rank stages in a round.
func (w *Workspace) getStreamStep() int { return min(StagingSize, w.chunkSize*(w.size-1)) }

// Alltoall exchanges blocks of blockSize bytes.
func (w *Workspace) Alltoall(dst, src []byte, blockSize int) {
	if IsShortAlltoall(src, blockSize) {
		w.AlltoallShort(dst, src, blockSize)
		return
	}
	b := algorithm.EqualBlocks(blockSize, w.size)
	for from := range w.size {
		w.descriptors[from] = describeBlock(b, from, w.rank)
	}
	if !w.tryAlltoallZeroCopy(dst, src, b, b.TotalSize-blockSize) {
		w.exchangeSlots(src, b, w.getStreamStep(), func(from, offset int, slot []byte) {
			w.copyOut(b.Slice(from, offset, len(slot)).Of(dst), slot)
		})
	}
	w.copyOut(b.At(w.rank).Of(dst), b.At(w.rank).Of(src))
}

// IsShortAlltoall reports whether AlltoallShort applies.
func IsShortAlltoall(src []byte, blockSize int) bool {
	return blockSize <= ShortSize && len(src) <= StagingSize
}

// AlltoallShort takes one round. On 2 ranks, the general path takes twice as long for 8 or 256 bytes.
func (w *Workspace) AlltoallShort(dst, src []byte, blockSize int) {
	size, own := len(src)-blockSize, w.rank*blockSize
	if !w.beginRound(size) {
		return
	}
	staging := w.getStaging(w.rank, size)
	if own > 0 {
		w.copyIn(staging[:own], src[:own])
	}
	if own < size {
		w.copyIn(staging[own:], src[own+blockSize:])
	}
	w.SetFlag()
	cacheline.CopyShort(dst[own:][:blockSize], src[own:][:blockSize])
	if !w.WaitForFlags(allRanks) {
		return
	}
	for rank := range w.rank {
		cacheline.CopyShort(dst[rank*blockSize:][:blockSize], w.getStaging(rank, own)[own-blockSize:])
	}
	for rank := w.rank + 1; rank < w.size; rank++ {
		cacheline.CopyShort(dst[rank*blockSize:][:blockSize], w.getStaging(rank, own+blockSize)[own:])
	}
}

// exchangeSlots sends each other rank its block of src, in slices of up to step bytes, as many in a round as fit.
// It calls consume with each incoming slice, which is valid until the next round, and its offset in the block.
//
// In a long call of oversubscribed ranks the slots rotate: the rank that has read a slot writes it next, while it has those cache lines.
// Without that, an alltoall of 64 or 256 KiB blocks among 8 ranks takes 15 to 20% longer.
func (w *Workspace) exchangeSlots(src []byte, b algorithm.Blocks, step int, consume func(from, offset int, slot []byte)) {
	const minRotatingSize = 64 << 10
	rotate := w.size > 2 && w.oversubscribed && b.MaxSize*(w.size-1) >= minRotatingSize
	if rotate && w.completedRound <= w.roundBeforeCall {
		// A rank in a mismatched call would write to its own staging buffer, for readers that do not wait for the rest.
		w.Barrier()
	}
	for offset := 0; offset == 0 || offset < b.MaxSize; offset += step {
		slotSize, ownSize := min(step, b.MaxSize-offset), b.Slice(w.rank, offset, step).Size()
		for first, maxSlots := 1, StagingSize/max(slotSize, 1); first < w.size; first += maxSlots {
			slotCount := min(w.size-first, maxSlots)
			// Rotating slots reserve a whole staging buffer, so that they fall on the same cache lines each time.
			if !w.beginRound(max(slotCount*slotSize, valueIf(rotate, StagingSize))) {
				return
			}
			for index := range slotCount {
				w.copyIn(w.getSlot(0, index, slotSize, rotate), b.Slice(w.comm.RankAt(first+index), offset, slotSize).Of(src))
			}
			w.SetFlag()
			if !w.WaitForFlags(allRanks) {
				return
			}
			for index := range slotCount {
				consume(w.comm.RankAt(-first-index), offset, w.getSlot(first+index, index, slotSize, rotate)[:ownSize])
				if rotate {
					w.rotations[w.bufferIndex][index] = (w.rotations[w.bufferIndex][index] + first + index) % w.size
				}
			}
		}
	}
}

// getSlot returns the slot with that index which is written by the rank at -distance.
func (w *Workspace) getSlot(distance, index, slotSize int, rotate bool) []byte {
	distance = (distance + valueIf(rotate, w.rotations[w.bufferIndex][index])) % w.size
	return w.getStaging(w.comm.RankAt(-distance), (index+1)*slotSize)[index*slotSize:]
}

// AlltoallV exchanges uneven blocks. In the first round, a rank's srcBlocks.Offsets precede its stream.
func (w *Workspace) AlltoallV(dst, src []byte, dstBlocks, srcBlocks algorithm.Blocks) {
	header, own, step := raw.Bytes(srcBlocks.Offsets), srcBlocks.At(w.rank), w.getStreamStep()
	window, maxStreamSize := algorithm.NewRange(0, step-len(header)), 0
	if !w.beginRound(step) {
		return
	}
	copy(w.getStaging(w.rank, len(header)), header)
	w.writeStream(src, own, window, len(header))
	w.SetFlag()
	if !w.WaitForFlags(allRanks) {
		return
	}
	for from := range w.size {
		offsets := srcBlocks.Offsets
		if from != w.rank {
			offsets = raw.Elements[int](w.getStaging(from, len(header)))
		}
		w.descriptors[from] = describeBlock(algorithm.Blocks{TotalSize: offsets[w.size], Offsets: offsets}, from, w.rank)
		maxStreamSize = max(maxStreamSize, w.descriptors[from].streamSize)
		if expected, actual := dstBlocks.At(from).Size(), w.descriptors[from].size; actual != expected {
			w.Err = w.team.ExplainLengthMismatch(w.comm.TeamRank(from), expected, actual)
			return
		}
	}
	w.readStreams(dst, dstBlocks, window, len(header))
	if !w.tryAlltoallZeroCopy(dst, src, dstBlocks, maxStreamSize-window.End) {
		for window.End < maxStreamSize && w.beginRound(min(step, maxStreamSize-window.End)) {
			window = algorithm.NewRange(window.End, min(step, maxStreamSize-window.End))
			w.writeStream(src, own, window, 0)
			w.SetFlag()
			if w.WaitForFlags(allRanks) {
				w.readStreams(dst, dstBlocks, window, 0)
			}
		}
	}
	w.copyOut(dstBlocks.At(w.rank).Of(dst), own.Of(src))
}

// tryAlltoallZeroCopy reports whether it has copied the other ranks' blocks from their sources instead of staging stagedSize bytes.
func (w *Workspace) tryAlltoallZeroCopy(dst, src []byte, dstBlocks algorithm.Blocks, stagedSize int) bool {
	getSize := func(rank int) int { return w.descriptors[rank].sourceSize }
	if !w.shouldTryZeroCopy(stagedSize, allRanks) || !w.mapSources(src, getSize) {
		return false
	}
	for distance := 1; distance < w.size; distance++ {
		from := w.comm.RankAt(distance)
		w.copyOut(dstBlocks.At(from).Of(dst), w.operands[from][w.descriptors[from].sourceOffset:][:w.descriptors[from].size])
	}
	w.releaseSources()
	return true
}

// writeStream copies a window of this rank's stream, which is src without own, to an offset in its staging buffer.
func (w *Workspace) writeStream(src []byte, own, window algorithm.Range, offset int) {
	staging, start := w.getStaging(w.rank, offset+window.Size())[offset:], 0
	for _, part := range [...][]byte{src[own.End:], src[:own.Start]} {
		if overlap := algorithm.NewRange(start, len(part)).Intersect(window); overlap.Size() > 0 {
			w.copyIn(overlap.RelativeTo(window.Start).Of(staging), overlap.RelativeTo(start).Of(part))
		}
		start += len(part)
	}
}

// readStreams copies out the parts of this rank's blocks that are in a window of the other ranks' streams.
func (w *Workspace) readStreams(dst []byte, dstBlocks algorithm.Blocks, window algorithm.Range, offset int) {
	for from, d := range w.descriptors {
		if overlap := algorithm.NewRange(d.streamOffset, d.size).Intersect(window); overlap.Size() > 0 && from != w.rank {
			staged := overlap.RelativeTo(window.Start - offset).Of(w.getStaging(from, offset+window.Size()))
			w.copyOut(overlap.RelativeTo(d.streamOffset).Of(dstBlocks.At(from).Of(dst)), staged)
		}
	}
}
