package shmem

import (
	"slices"

	"github.com/weft/weft/internal/collective/algorithm"
	"github.com/weft/weft/internal/topology"
)

// A long reduction is a pipeline of chunks, with one barrier for each. The ranks form groups, which are nodes of the
// binomial tree within one L3 cache. A chunk has a slice for each member of a group, and a slice has a part for each group.
//
//  1. A rank stages the chunk, except for its own slice.
//  2. It combines its slice from the members of its group, and stages that in the gap.
//  3. It combines its part of that slice from all the groups, and stages that behind the chunk.
//  4. The receivers copy all parts.
//
// So only one vector for each group crosses between caches. Step 3 is omitted if there is one group. The ranks behind the
// last whole group have no slice: they stage each chunk a round later, and are operands of step 3.

// chooseGroupSize returns the largest power of two for which each whole group lies in one domain, or all ranks if there is none.
func chooseGroupSize(domains []topology.Domain) int {
	const maxGroupSize = 16
	for size := min(maxGroupSize, algorithm.FloorPowerOfTwo(len(domains)/2)); size > 1; size /= 2 {
		isLocal := true
		for group := range slices.Chunk(domains[:len(domains)/size*size], size) {
			isLocal = isLocal && !slices.ContainsFunc(group, func(d topology.Domain) bool { return d != group[0] })
		}
		if isLocal {
			return size
		}
	}
	return len(domains)
}

// pipeline is the geometry of one call.
type pipeline struct {
	groupSize, groupCount int
	// workerCount is the number of ranks in whole groups, and depth the number of rounds from a chunk's first step to its result.
	workerCount, depth int
	// All but the last chunk have chunkSize bytes.
	partSize, sliceSize, chunkSize, chunkCount int
}

func (w *Workspace) planPipeline(size int) pipeline {
	p := pipeline{groupSize: w.groupSize, groupCount: w.size / w.groupSize}
	p.workerCount, p.depth = p.groupSize*p.groupCount, min(p.groupCount, 2)
	// Parts are whole elements, and whole cache lines if possible.
	maxPartSize, unit := min(w.chunkSize, StagingSize/(p.workerCount+p.depth-1)), w.ElementSize
	if 64%unit == 0 && maxPartSize >= 64 {
		unit = 64
	}
	unitCount := divideRoundingUp(max(size, 1), unit*p.workerCount)
	p.chunkCount = divideRoundingUp(unitCount, maxPartSize/unit)
	p.partSize = divideRoundingUp(unitCount, p.chunkCount) * unit
	p.sliceSize, p.chunkSize = p.partSize*p.groupCount, p.partSize*p.workerCount
	return p
}

func divideRoundingUp(a, b int) int { return (a + b - 1) / b }

// getChunk returns a chunk of vector, which is empty if index is out of range.
func (p *pipeline) getChunk(vector []byte, index int) []byte {
	return clip(vector, algorithm.NewRange(index*p.chunkSize, p.chunkSize)).Of(vector)
}

func clip(buf []byte, r algorithm.Range) algorithm.Range {
	return r.Intersect(algorithm.NewRange(0, len(buf)))
}

// getSlice returns the range of a chunk that a rank combines in step 2. It is empty if the rank is in no group.
func (p *pipeline) getSlice(chunk []byte, rank int) algorithm.Range {
	return clip(chunk, algorithm.NewRange(rank%p.groupSize*p.sliceSize, valueIf(rank < p.workerCount, p.sliceSize)))
}

// getPart returns the range of a chunk whose result a rank of a group computes.
func (p *pipeline) getPart(chunk []byte, rank int) algorithm.Range {
	return clip(chunk, algorithm.NewRange(rank%p.groupSize*p.sliceSize+rank/p.groupSize*p.partSize, p.partSize))
}

// locateResult returns the range of its staging buffer in which a rank stages the result of its part.
func (p *pipeline) locateResult(part algorithm.Range) algorithm.Range {
	if p.groupCount == 1 {
		return part
	}
	return algorithm.NewRange(p.chunkSize, part.Size())
}

func (w *Workspace) reducePipelined(dst, src []byte, root int) {
	p := w.planPipeline(len(src))
	roundSize := max(p.chunkSize+(p.depth-1)*p.partSize, w.inlineSize+1)
	isWorker := w.rank < p.workerCount
	for index := range p.chunkCount + p.depth {
		// What was staged in the previous round stays valid until this rank sets its flag.
		previousOffset := w.offset
		if !w.beginRound(roundSize) {
			return
		}
		staging := w.getStaging(w.rank, roundSize)
		if isWorker {
			w.combineSlice(&p, staging, p.getChunk(src, index-1), previousOffset)
		}
		if isWorker && p.groupCount > 1 {
			w.combinePart(&p, staging, p.getChunk(src, index-2), previousOffset)
		}
		chunk := p.getChunk(src, index-valueIf(!isWorker, 1))
		gap := p.getSlice(chunk, w.rank)
		w.copyIn(staging[:gap.Start], chunk[:gap.Start])
		w.copyIn(staging[gap.End:len(chunk)], chunk[gap.End:])
		if w.Err != nil {
			return
		}
		w.SetFlag()
		if w.WaitForFlags(allRanks) && (root == allRanks || root == w.rank) {
			w.copyParts(&p, p.getChunk(dst, index-p.depth))
		}
	}
}

// combineSlice is step 2, for a chunk that was staged at offset.
func (w *Workspace) combineSlice(p *pipeline, staging, chunk []byte, offset int) {
	slice, first := p.getSlice(chunk, w.rank), w.rank/p.groupSize*p.groupSize
	if slice.Size() == 0 {
		return
	}
	for rank := first; rank < first+p.groupSize; rank++ {
		w.operands[rank] = slice.Of(w.getStagingAt(rank, offset))
	}
	w.operands[w.rank] = slice.Of(chunk)
	w.combineOperands(slice.Of(staging), w.operands[first:][:p.groupSize])
}

// combinePart is step 3, for a chunk whose slices were staged at offset.
func (w *Workspace) combinePart(p *pipeline, staging, chunk []byte, offset int) {
	part := p.getPart(chunk, w.rank)
	if part.Size() == 0 {
		return
	}
	clear(w.operands)
	for first := 0; first < p.workerCount; first += p.groupSize {
		w.operands[first] = part.Of(w.getStagingAt(first+w.rank%p.groupSize, offset))
	}
	for rank := p.workerCount; rank < w.size; rank++ {
		w.operands[rank] = part.Of(w.getStagingAt(rank, offset))
	}
	w.combineOperands(p.locateResult(part).Of(staging), w.operands)
}

// copyParts is step 4. Each rank starts with its own part, so that they do not all read from one cache at once.
func (w *Workspace) copyParts(p *pipeline, chunk []byte) {
	for distance := 0; distance < p.workerCount && len(chunk) > 0; distance++ {
		rank := (w.rank + distance) % p.workerCount
		if part := p.getPart(chunk, rank); part.Size() > 0 {
			w.copyOut(part.Of(chunk), p.locateResult(part).Of(w.getStagingAt(rank, w.offset)))
		}
	}
}
