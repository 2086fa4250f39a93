package algorithm

import (
	"math/bits"

	"github.com/weft/weft/internal/cacheline"
)

// Range is a half-open range of byte offsets.
type Range struct{ Start, End int }

// NewRange returns the range of size bytes from start.
func NewRange(start, size int) Range { return Range{start, start + size} }

// Of returns that range of buf.
func (r Range) Of(buf []byte) []byte { return buf[r.Start:r.End] }

// Size returns the number of bytes.
func (r Range) Size() int { return r.End - r.Start }

// Intersect returns the part of r that is in other, which may be empty.
func (r Range) Intersect(other Range) Range {
	start := min(max(r.Start, other.Start), other.End)
	return Range{start, max(start, min(r.End, other.End))}
}

// RelativeTo returns r for a buffer that begins at offset.
func (r Range) RelativeTo(offset int) Range { return Range{r.Start - offset, r.End - offset} }

// Blocks divides a buffer among the ranks of a communicator, in order.
type Blocks struct {
	// Without Offsets, every block has MaxSize bytes until TotalSize is reached.
	MaxSize, TotalSize int
	Offsets            []int
}

// EqualBlocks returns count blocks of size bytes.
func EqualBlocks(size, count int) Blocks { return Blocks{size, size * count, nil} }

// DivideIntoBlocks divides totalSize bytes into at most count blocks of whole elements.
func DivideIntoBlocks(totalSize, elementSize, count int) Blocks {
	return Blocks{(totalSize/elementSize + count - 1) / count * elementSize, totalSize, nil}
}

// BlocksAt takes the start of each block, followed by the end of the last.
func BlocksAt(offsets []int) Blocks {
	b := Blocks{0, offsets[len(offsets)-1] - offsets[0], offsets}
	for i, end := range offsets[1:] {
		b.MaxSize = max(b.MaxSize, end-offsets[i])
	}
	return b
}

// Start returns the offset of a rank's block.
func (b Blocks) Start(rank int) int {
	if b.Offsets != nil {
		return b.Offsets[rank]
	}
	return min(rank*b.MaxSize, b.TotalSize)
}

// between returns the blocks of the ranks in [first, end).
func (b Blocks) between(first, end int) Range { return Range{b.Start(first), b.Start(end)} }

// At returns a rank's block.
func (b Blocks) At(rank int) Range { return b.between(rank, rank+1) }

// Slice returns up to size bytes of a rank's block, from an offset into it.
func (b Blocks) Slice(rank, offset, size int) Range {
	block := b.At(rank)
	return NewRange(block.Start+offset, size).Intersect(block)
}

// FloorPowerOfTwo returns the greatest power of two that is at most n.
func FloorPowerOfTwo(n int) int { return 1 << (bits.Len(uint(n)) - 1) }

// Copy is the built-in copy, except that it does not fetch a long dst into the cache first.
func Copy(dst, src []byte) {
	if len(src) < 4<<10 {
		cacheline.CopyShort(dst, src)
	} else {
		cacheline.Copy(dst, src)
	}
}

// CopyIfDistinct is Copy for slices that may be the same.
func CopyIfDistinct(dst, src []byte) {
	if len(src) > 0 && &dst[0] != &src[0] {
		Copy(dst, src)
	}
}
