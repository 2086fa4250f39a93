package layout

import (
	"unsafe"

	"github.com/weft/weft/internal/cacheline"
)

// A PreparedCopy is a [Copy] that is analyzed once, and then run many times.
type PreparedCopy struct {
	dstMemory, srcMemory []byte
	// If isGrid is set, the whole copy is one from the grid from to the grid to, which lie in their memory.
	isGrid   bool
	to, from grid
	// Otherwise it starts at these, which are nil if it is empty.
	dst, src *Cursor
}

// PrepareCopy prepares the Copy with the same arguments. It keeps the cursors, which must not be used afterwards.
func PrepareCopy(dstMemory []byte, dst *Cursor, srcMemory []byte, src *Cursor) PreparedCopy {
	c := PreparedCopy{dstMemory: dstMemory, srcMemory: srcMemory}
	if src.remaining == 0 {
		return c
	}
	dst.peek(&c.to, dst.remaining)
	src.peek(&c.from, src.remaining)
	matchShapes(&c.to, &c.from)
	c.isGrid = c.to.size() == src.remaining && c.to.isWithin(len(dstMemory)) && c.from.isWithin(len(srcMemory))
	if !c.isGrid {
		c.dst, c.src = dst, src
	}
	return c
}

// minLongCopySize is the length from which cacheline.Copy is no slower than copy, whichever core has the lines.
const minLongCopySize = 16 << 10

// isMediumRun reports whether a run is too long to be copied as words, and short enough for the cost of a call to matter.
func isMediumRun(run int) bool { return run > 64 && run <= 4<<10 }

// Run makes the copy.
func (c *PreparedCopy) Run() {
	switch to := &c.to; {
	case c.isGrid && isMediumRun(to.run):
		for row := range to.rows {
			dst, src := c.getRow(row)
			copyMediumRuns(dst, src, to.stride, c.from.stride, to.run, to.count)
		}
	case c.isGrid && to.run >= minLongCopySize && to.run == to.size():
		cacheline.Copy(c.dstMemory[to.offset:][:to.run], c.srcMemory[c.from.offset:][:to.run])
	case c.isGrid:
		to, from := c.to, c.from
		copyGrid(c.dstMemory, &to, c.srcMemory, &from)
	case c.src != nil:
		dst, src := *c.dst, *c.src
		Copy(c.dstMemory, &dst, c.srcMemory, &src)
	}
}

// IsScattered reports whether the copy consists of equal rows of runs that are no longer than a cache line.
func (c *PreparedCopy) IsScattered() bool {
	return c.isGrid && c.to.run <= 64 && c.to.count >= shortRow && !c.to.isTransposed() && !c.from.isTransposed()
}

// CountRows returns the number of rows of a copy for which IsScattered is true. They are in the order of the layouts.
func (c *PreparedCopy) CountRows() int { return c.to.rows }

// RunRows copies the rows from first to end, of a copy for which IsScattered is true.
func (c *PreparedCopy) RunRows(first, end int) {
	c.checkRows(first, end)
	for row := first; row < end; row++ {
		dst, src := c.getRow(row)
		copyRow(dst, src, c.to.stride, c.from.stride, c.to.run, c.to.count)
	}
}

// CanFuse reports whether two copies move single words, in the same pattern. Opposite faces of an array do, and
// share their cache lines and pages. To copy them in one pass then takes about 0.6 times as long as two passes.
func (c *PreparedCopy) CanFuse(other *PreparedCopy) bool {
	to, from := other.to, other.from
	to.offset, from.offset = c.to.offset, c.from.offset
	isWord := to.run == 4 || to.run == 8 || to.run == 16
	return c.IsScattered() && other.isGrid && to == c.to && from == c.from && isWord
}

// RunFusedRows is RunRows for two copies for which CanFuse is true.
func (c *PreparedCopy) RunFusedRows(other *PreparedCopy, first, end int) {
	c.checkRows(first, end)
	if first == end {
		return
	}
	dstA, srcA := c.getRow(first)
	dstB, srcB := other.getRow(first)
	switch c.to.run {
	case 4:
		copyWordPairs[[4]byte](dstA, dstB, srcA, srcB, &c.to, &c.from, end-first)
	case 8:
		copyPairsOf8(dstA, dstB, srcA, srcB, &c.to, &c.from, end-first)
	default:
		copyWordPairs[[16]byte](dstA, dstB, srcA, srcB, &c.to, &c.from, end-first)
	}
}

func (c *PreparedCopy) checkRows(first, end int) {
	if !c.isGrid || first < 0 || first > end || end > c.to.rows {
		panic(misuseMessage)
	}
}

func (c *PreparedCopy) getRow(row int) (dst, src unsafe.Pointer) {
	return unsafe.Add(basePointer(c.dstMemory), c.to.offset+row*c.to.pitch),
		unsafe.Add(basePointer(c.srcMemory), c.from.offset+row*c.from.pitch)
}

// copyWordPairs copies rows rows of two copies at once, which have the shapes of to and from.
//
//go:noinline
func copyWordPairs[W word](dstA, dstB, srcA, srcB unsafe.Pointer, to, from *grid, rows int) {
	dstStride, srcStride := to.stride, from.stride
	for row := range rows {
		for dst, src, count := row*to.pitch, row*from.pitch, to.count; count > 0; dst, src, count = dst+dstStride, src+srcStride, count-1 {
			a, b := *(*W)(unsafe.Add(srcA, src)), *(*W)(unsafe.Add(srcB, src))
			*(*W)(unsafe.Add(dstA, dst)), *(*W)(unsafe.Add(dstB, dst)) = a, b
		}
	}
}
