package shmem

import (
	"encoding/binary"
	"errors"

	"github.com/weft/weft/internal/ordered"
)

// Zero-copy: if every source is in shareable memory, the ranks map and read each other's buffers instead of staging
// them. That takes three rounds before and two after, whatever the length. No rank writes to another's buffer.

var errSourceClosed = errors.New("the array or segment that holds a rank's source was closed during the call")

// shouldTryZeroCopy reports whether a rank's size bytes are worth the extra rounds. Two ranks that swap
// staging buffers need more: the owner of a source must take each line back from the reader's cache to rewrite it.
func (w *Workspace) shouldTryZeroCopy(size, root int) bool {
	const minPairSize = 512 << 10
	return size > minPairSize || size > StagingSize && (w.size > 2 || root != allRanks)
}

// mapSources reports whether all ranks could map all sources. If so, w.operands has them until releaseSources.
func (w *Workspace) mapSources(src []byte, getSize func(rank int) int) bool {
	key, offset := w.team.ExportBuffer(src)
	if !w.allgatherWord(key) {
		return false
	}
	for rank := range w.size {
		w.keys[rank] = w.getWord(rank)
		if w.keys[rank] == 0 && getSize(rank) > 0 {
			return false
		}
	}
	if !w.allgatherWord(offset) {
		return false
	}
	clear(w.operands)
	w.operands[w.rank] = src
	mapped := true
	for rank := 0; rank < w.size && mapped; rank++ {
		if offset, size := w.getWord(rank), getSize(rank); rank != w.rank && size > 0 {
			mapping := w.team.MapSegment(w.comm.TeamRank(rank), w.keys[rank])
			mapped = mapping != nil && offset <= uint64(len(mapping.Bytes)) && size <= len(mapping.Bytes)-int(offset)
			if mapped {
				w.mappings = append(w.mappings, mapping)
				w.operands[rank] = mapping.Bytes[offset:][:size]
			}
		}
	}
	mapped = w.allgatherWord(uint64(valueIf(mapped, 1)))
	for rank := 0; rank < w.size && mapped; rank++ {
		mapped = w.getWord(rank) == 1
	}
	if !mapped {
		w.dropMappings()
	}
	return mapped
}

// allgatherWord is a barrier after which getWord returns each rank's word.
func (w *Workspace) allgatherWord(word uint64) bool {
	if !w.beginRound(8) {
		return false
	}
	binary.LittleEndian.PutUint64(w.getStaging(w.rank, 8), word)
	w.SetFlag()
	return w.WaitForFlags(allRanks)
}

func (w *Workspace) getWord(rank int) uint64 {
	return binary.LittleEndian.Uint64(w.getStaging(rank, 8))
}

// releaseSources waits until all ranks have finished reading. The second barrier
// proves that no rank aborted before that, and so reused its source while it was being read.
func (w *Workspace) releaseSources() {
	ordered.Fence()
	for _, mapping := range w.mappings {
		if !mapping.Control.IsOpen() && w.Err == nil {
			w.Err = errSourceClosed
		}
	}
	w.dropMappings()
	w.Barrier()
	w.Barrier()
}

func (w *Workspace) dropMappings() {
	clear(w.operands)
	clear(w.mappings)
	w.mappings = w.mappings[:0]
}
