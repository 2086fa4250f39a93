package shmem

import (
	"github.com/weft/weft/internal/cacheline"
	"github.com/weft/weft/internal/collective/algorithm"
	"github.com/weft/weft/internal/memory"
)

// Broadcast, scatter and gather copy each byte into a staging buffer once, and out once for each reader.
// They take one round if the data fits, and otherwise a pipeline of one round for each chunk.

// Broadcast copies the root's buf to every rank.
func (w *Workspace) Broadcast(buf []byte, root int) {
	if len(buf) > StagingSize {
		w.broadcastLong(buf, root)
	} else if w.beginRound(len(buf)) {
		staging := w.getStaging(root, len(buf))
		if w.rank == root {
			w.copyIn(staging, buf)
		}
		w.SetFlag()
		if w.rank != root && w.waitForRank(root) {
			algorithm.Copy(buf, staging)
		}
	}
}

func (w *Workspace) broadcastLong(buf []byte, root int) {
	if w.mapSources(buf, func(rank int) int { return valueIf(rank == root, len(buf)) }) {
		algorithm.CopyIfDistinct(buf, w.operands[root])
		w.releaseSources()
		return
	}
	// A round costs each oversubscribed rank a context switch, so it carries as many chunks as stay in a cache.
	// Without that, a broadcast of 1 MiB among 8 ranks on 2 CPUs takes 50% longer.
	const maxChunksPerRound = 8
	chunkCount := max(1, valueIf(w.oversubscribed && w.size > 2, min(w.size, maxChunksPerRound)))
	roundCount := (len(buf)-1)/(chunkCount*w.chunkSize) + 1
	w.pipelineFromRoot(buf, buf, root, chunkCount, roundCount, func(index, round int) (in, out algorithm.Range) {
		in = algorithm.NewRange((round*chunkCount+index)*w.chunkSize, w.chunkSize).Intersect(algorithm.NewRange(0, len(buf)))
		return in, in
	})
}

// Scatter scatters every block but the root's own.
func (w *Workspace) Scatter(dst, src []byte, b algorithm.Blocks, root int) {
	block := b.At(w.rank)
	switch size := b.TotalSize - b.At(root).Size(); {
	case size <= StagingSize:
		if !w.beginRound(size) {
			return
		}
		if w.rank == root {
			w.writeStream(src, block, algorithm.NewRange(0, size), 0)
		}
		w.SetFlag()
		if w.rank != root && w.waitForRank(root) {
			w.copyOut(dst, w.getStaging(root, size)[describeBlock(b, root, w.rank).streamOffset:][:block.Size()])
		}
	case w.mapSources(src, func(rank int) int { return valueIf(rank == root, b.TotalSize) }):
		if w.rank != root {
			w.copyOut(dst, block.Of(w.operands[root]))
		}
		w.releaseSources()
	default:
		w.pipelineFromRoot(dst, src, root, w.size-1, (b.MaxSize-1)/w.chunkSize+1, func(index, round int) (in, out algorithm.Range) {
			rank := (root + 1 + index) % w.size
			in = b.Slice(rank, round*w.chunkSize, w.chunkSize)
			if rank == w.rank {
				out = in.RelativeTo(block.Start)
			}
			return in, out
		})
	}
}

// pipelineFromRoot has the root write chunkCount chunks of src in each round, to its own staging buffer and those of the
// next ranks. It must follow a barrier, since a rank in a mismatched call would write to its staging buffer too.
func (w *Workspace) pipelineFromRoot(dst, src []byte, root, chunkCount, roundCount int,
	getChunk func(index, round int) (in, out algorithm.Range)) {
	for round := 0; round < roundCount && w.beginRound(w.chunkSize); round++ {
		for index := 0; index < chunkCount && w.rank == root; index++ {
			in, _ := getChunk(index, round)
			w.copyIn(w.getStaging((root+index)%w.size, in.Size()), in.Of(src))
		}
		w.SetFlag()
		// A tree barrier that was left to the next round would keep the root from writing while the leaders read.
		if w.tree != nil && !w.WaitForFlags(allRanks) {
			return
		}
		if w.rank != root && w.waitForRank(root) {
			for index := range chunkCount {
				_, out := getChunk(index, round)
				w.copyOut(out.Of(dst), w.getStaging((root+index)%w.size, out.Size()))
			}
		}
	}
}

// Gather gathers every block but the root's own. If root is allRanks, it is an allgather of all blocks.
func (w *Workspace) Gather(dst, src []byte, b algorithm.Blocks, root int) {
	getSize := func(rank int) int { return valueIf(rank != root, b.At(rank).Size()) }
	if !w.shouldTryZeroCopy(b.MaxSize, root) || !w.mapSources(src, getSize) {
		w.gatherStaged(dst, src, b, root)
		return
	}
	if root == allRanks || root == w.rank {
		algorithm.CopyIfDistinct(b.At(w.rank).Of(dst), src)
		for distance := 1; distance < w.size; distance++ {
			w.copyOut(b.At(w.comm.RankAt(distance)).Of(dst), w.operands[w.comm.RankAt(distance)])
		}
	}
	w.releaseSources()
}

func (w *Workspace) gatherStaged(dst, src []byte, b algorithm.Blocks, root int) {
	for offset := 0; (offset == 0 || offset < b.MaxSize) && w.beginRound(min(w.chunkSize, b.MaxSize-offset)); offset += w.chunkSize {
		own := b.Slice(w.rank, offset, w.chunkSize)
		chunk := own.RelativeTo(b.Start(w.rank)).Of(src)
		if root != w.rank {
			w.copyIn(w.getStaging(w.rank, len(chunk)), chunk)
		}
		w.SetFlag()
		if root == allRanks && !memory.Overlap(own.Of(dst), chunk) {
			w.copyOut(own.Of(dst), chunk)
		}
		if w.WaitForFlags(root) {
			for distance := 1; distance < w.size; distance++ {
				remote := b.Slice(w.comm.RankAt(distance), offset, w.chunkSize)
				w.copyOut(remote.Of(dst), w.getStaging(w.comm.RankAt(distance), remote.Size()))
			}
		}
	}
}

// AllgatherShort is for equal blocks of up to ShortSize bytes. On 2 ranks, Gather takes 50% longer for 8 or 256 bytes.
func (w *Workspace) AllgatherShort(dst, src []byte) {
	size := len(src)
	if !w.beginRound(size) {
		return
	}
	w.copyIn(w.getStaging(w.rank, size), src)
	w.SetFlag()
	cacheline.CopyShort(dst[w.rank*size:][:size], src)
	if w.WaitForFlags(allRanks) {
		for rank := range w.size {
			if rank != w.rank {
				cacheline.CopyShort(dst[rank*size:][:size], w.getStaging(rank, size))
			}
		}
	}
}
