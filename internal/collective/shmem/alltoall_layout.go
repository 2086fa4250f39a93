package shmem

import (
	"github.com/weft/weft/internal/layout"
	"github.com/weft/weft/internal/raw"
)

// An alltoall with layouts starts with a round that checks the sizes. If every rank's blocks fit in its staging buffer,
// they are packed straight into that and unpacked from it, so no other round is needed. Each field has 8 bytes:
//
//	| checksum | offset of block 0 | ... | offset of block n-1 | end | padding to 32 bytes | blocks, if they fit |
//
// Offsets are from the start of the staging buffer. A rank's own block is empty.

// getViewHeader returns the checksum and the offsets in a rank's staging buffer.
func (w *Workspace) getViewHeader(rank int) (checksum *uint64, offsets []uint64) {
	words := raw.Elements[uint64](w.getStaging(rank, 8*(w.size+2)))
	return &words[0], words[1:]
}

// PublishViews runs that round, with a view for each rank on each side. It fails unless each block for this rank
// has the size of its view in dst. It returns the sum of all ranks' checksums, and whether UnpackViews can follow.
func (w *Workspace) PublishViews(dst, src []layout.View, checksum uint64) (sum uint64, isPacked bool) {
	if !w.beginRound(StagingSize) {
		return 0, false
	}
	isPacked = w.packViews(src, checksum)
	w.SetFlag()
	if !w.WaitForFlags(allRanks) {
		return 0, false
	}
	sum = checksum
	for from := range w.size {
		if from == w.rank {
			continue
		}
		remoteChecksum, offsets := w.getViewHeader(from)
		d := &w.descriptors[from]
		d.streamOffset, d.size = int(offsets[w.rank]), int(offsets[w.rank+1]-offsets[w.rank])
		if d.size != dst[from].Size {
			w.Err = w.team.ExplainLengthMismatch(w.comm.TeamRank(from), dst[from].Size, d.size)
			return 0, false
		}
		sum, isPacked = sum+*remoteChecksum, isPacked && offsets[w.size] <= StagingSize
	}
	return sum, isPacked
}

// packViews writes this rank's staging buffer, and reports whether the blocks fit.
func (w *Workspace) packViews(src []layout.View, checksum uint64) bool {
	ownChecksum, offsets := w.getViewHeader(w.rank)
	start := (8*(w.size+2) + 31) &^ 31
	end := start
	*ownChecksum, offsets[0] = checksum, uint64(start)
	for to := range src {
		end += valueIf(to != w.rank, src[to].Size)
		offsets[to+1] = uint64(end)
	}
	if end > StagingSize {
		return false
	}
	blocks := w.getStaging(w.rank, end)[start:]
	for to := range src {
		if to != w.rank {
			src[to].Pack(blocks[:src[to].Size])
			blocks = blocks[src[to].Size:]
		}
	}
	return true
}

// UnpackViews copies the other ranks' blocks to dst.
func (w *Workspace) UnpackViews(dst []layout.View) {
	for from := range dst {
		if d := &w.descriptors[from]; from != w.rank {
			block := w.getStaging(from, d.streamOffset+d.size)[d.streamOffset:]
			layout.Prefetch(block)
			dst[from].Unpack(block)
		}
	}
}
