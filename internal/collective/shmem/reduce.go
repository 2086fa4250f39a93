package shmem

import (
	"math/bits"

	"github.com/weft/weft/internal/arith"
	"github.com/weft/weft/internal/collective/algorithm"
)

// A flat reduction takes one round: each of the n ranks stages its V bytes, and each reader combines all nV.
// A partitioned one is a reduce-scatter and a gather, in which a rank combines V bytes, and copies about 3V.

// tileSize is how much is combined along the whole tree at a time, so that partial results stay in the L1 cache.
const tileSize = 4 << 10

// Reduce is the flat reduction to root, which may be allRanks, or its equivalent along the tree. src must fit a staging buffer.
func (w *Workspace) Reduce(dst, src []byte, root int) {
	if root == allRanks && w.fitsTree(src) {
		if w.beginTreeRound(src) {
			w.allreduceInTree(dst)
		}
		return
	}
	if !w.beginRound(len(src)) {
		return
	}
	if root != w.rank {
		w.copyIn(w.getStaging(w.rank, len(src)), src)
	}
	w.SetFlag()
	if w.WaitForFlags(root) {
		w.combineStaged(dst, src, w.size)
	}
}

// BeginAllreduceWord contributes one element to an allreduce. It requires IsSynchronized.
func (w *Workspace) BeginAllreduceWord(src *[8]byte) {
	w.AdvanceRound()
	*(*[8]byte)(w.row.at(w.rank).inline[:]) = *src
	w.SetFlag()
}

// EndAllreduceWord completes that allreduce.
func (w *Workspace) EndAllreduceWord(f arith.Function, dst, src *[8]byte) {
	switch {
	case w.tree != nil:
		w.Operator = algorithm.Operator{Function: f, ElementSize: len(src)}
		w.allreduceInTree(dst[:])
	case !w.WaitForFlags(allRanks):
	case w.size == 2:
		arith.Reduce(f, dst[:], w.row.at(0).inline[:8], w.row.at(1).inline[:8])
	default:
		w.Operator = algorithm.Operator{Function: f, ElementSize: len(src)}
		w.combineStaged(dst[:], src[:], w.size)
	}
}

// Scan is a flat reduction of each chunk, in which this rank combines the first operandCount ranks.
func (w *Workspace) Scan(dst, src []byte, operandCount int) {
	if w.fitsTree(src) {
		if w.beginTreeRound(src) {
			w.scanInTree(dst, len(src), operandCount)
		}
		return
	}
	for chunk := range w.Split(len(src), w.chunkSize/w.ElementSize*w.ElementSize) {
		if !w.beginRound(chunk.Size()) {
			return
		}
		if w.rank < w.size-1 {
			w.copyIn(w.getStaging(w.rank, chunk.Size()), chunk.Of(src))
		}
		w.SetFlag()
		if w.WaitForFlags(allRanks) && operandCount > 0 {
			w.combineStaged(chunk.Of(dst), chunk.Of(src), operandCount)
		}
	}
}

// ReduceScatter has each rank combine its own block of every src.
func (w *Workspace) ReduceScatter(dst, src []byte, b algorithm.Blocks) {
	if w.tryMapVectors(src) {
		w.combineMappedBlock(dst, b)
		return
	}
	start, lastSender := b.Start(w.rank), w.comm.RankAt(1)
	w.exchangeSlots(src, b, w.getSlotSize(), func(from, offset int, slot []byte) {
		w.operands[from] = slot
		if from == lastSender {
			part := b.Slice(w.rank, offset, len(slot))
			w.operands[w.rank] = part.Of(src)
			w.combineOperands(part.RelativeTo(start).Of(dst), w.operands)
		}
	})
}

func (w *Workspace) tryMapVectors(src []byte) bool {
	return w.shouldTryZeroCopy(len(src)-len(src)/w.size, allRanks) && w.mapSources(src, func(int) int { return len(src) })
}

// getSlotSize returns the bytes, in whole elements, that a rank can stage for each other rank in one round.
func (w *Workspace) getSlotSize() int {
	return min(w.chunkSize, StagingSize/(w.size-1)) / w.ElementSize * w.ElementSize
}

// combineMappedBlock combines this rank's block of the mapped sources, and releases them.
func (w *Workspace) combineMappedBlock(dst []byte, b algorithm.Blocks) {
	for rank, vector := range w.operands {
		w.operands[rank] = b.At(w.rank).Of(vector)
	}
	w.combineOperands(dst, w.operands)
	w.releaseSources()
}

// ReducePartitioned is the partitioned reduction to root, which may be allRanks.
func (w *Workspace) ReducePartitioned(dst, src []byte, root int) {
	switch {
	case w.tryMapVectors(src):
		w.reduceMapped(dst, len(src), root)
	case w.size == 2:
		w.reducePair(dst, src, root)
	default:
		w.reducePipelined(dst, src, root)
	}
}

// reduceMapped is ReducePartitioned for sources of size bytes that are mapped.
func (w *Workspace) reduceMapped(dst []byte, size, root int) {
	b := algorithm.DivideIntoBlocks(size, w.ElementSize, w.size)
	var block []byte
	if root == allRanks || root == w.rank {
		block = b.At(w.rank).Of(dst)
	} else {
		scratch := w.Buffers.Get(b.MaxSize)
		defer scratch.Release()
		block = scratch.Bytes[:b.At(w.rank).Size()]
	}
	w.combineMappedBlock(block, b)
	w.Gather(dst, block, b, root)
}

// reducePair is ReducePartitioned for two ranks. Both read the result, since that is how each gets its buffer back.
func (w *Workspace) reducePair(dst, src []byte, root int) {
	step, discard := 2*w.getSlotSize(), root == 1-w.rank
	if discard {
		scratch := w.Buffers.Get(step)
		defer scratch.Release()
		dst = scratch.Bytes
		w.nonTemporal = false
	}
	for chunk := range w.Split(len(src), step) {
		w.reduceHalves(chunk.RelativeTo(valueIf(discard, chunk.Start)).Of(dst), chunk.Of(src))
	}
}

// reduceHalves has each rank combine its half in place in the buffer that it receives. The next swap returns the result.
func (w *Workspace) reduceHalves(dst, src []byte) {
	b, peer := algorithm.DivideIntoBlocks(len(src), w.ElementSize, 2), 1-w.rank
	local, remote := b.At(w.rank), b.At(peer)
	size := max(b.MaxSize, w.inlineSize+1) // Inline data is not swapped.
	if !w.beginRound(size) {
		return
	}
	w.copyIn(w.getStaging(w.rank, remote.Size()), remote.Of(src))
	w.SetFlag()
	if !w.WaitForFlags(allRanks) || !w.beginRound(size) {
		return
	}
	staging := w.getStaging(w.rank, local.Size())
	for tile := range w.Split(len(staging), max(2*tileSize/w.ElementSize, 1)*w.ElementSize) {
		w.comm.CombineWithPartner(tile.Of(staging), tile.Of(local.Of(src)), tile.Of(staging), peer)
		w.copyOut(tile.Of(local.Of(dst)), tile.Of(staging))
	}
	if w.Err != nil {
		return
	}
	w.SetFlag()
	if w.WaitForFlags(allRanks) {
		w.copyOut(remote.Of(dst), w.getStaging(peer, remote.Size()))
	}
}

// combineStaged combines into dst what the first count ranks have staged, with src in place of this rank's.
func (w *Workspace) combineStaged(dst, src []byte, count int) {
	if count == 2 && w.rank < 2 {
		w.comm.CombineWithPartner(dst, src, w.getStaging(1-w.rank, len(src)), 1-w.rank)
		return
	}
	for rank := range count {
		w.operands[rank] = w.getStaging(rank, len(src))
	}
	w.operands[w.rank] = src
	w.combineOperands(dst, w.operands[:count])
}

// combineOperands combines in the order of the binomial tree. dst may be one of the operands.
// If a node of that tree is already combined, it is the operand of its first rank, and those of its other ranks are nil.
func (w *Workspace) combineOperands(dst []byte, operands [][]byte) {
	switch {
	case isCombined(operands):
		algorithm.CopyIfDistinct(dst, operands[0])
	case len(operands) == 2:
		w.Combine(dst, operands[0], operands[1])
	default:
		step := len(dst)
		if step > tileSize {
			step = max(tileSize/w.ElementSize, 1) * w.ElementSize
		}
		if levelCount := bits.Len(uint(w.size)) + 1; len(w.partials) < levelCount*step {
			w.partials = make([]byte, levelCount*max(step, tileSize))
		}
		for tile := range w.Split(len(dst), step) {
			w.combineTile(tile.Of(dst), operands, tile, w.partials)
		}
	}
}

func isCombined(operands [][]byte) bool {
	return len(operands) == 1 || operands[algorithm.FloorPowerOfTwo(len(operands)-1)] == nil
}

// combineTile returns the combination of one tile of the operands, which is in dst unless there is only one.
func (w *Workspace) combineTile(dst []byte, operands [][]byte, tile algorithm.Range, scratch []byte) []byte {
	if isCombined(operands) {
		return tile.Of(operands[0])
	}
	middle, size := algorithm.FloorPowerOfTwo(len(operands)-1), tile.Size()
	left := w.combineTile(scratch[:size], operands[:middle], tile, scratch)
	right := w.combineTile(scratch[size:][:size], operands[middle:], tile, scratch[size:])
	w.Combine(dst, left, right)
	return dst
}
