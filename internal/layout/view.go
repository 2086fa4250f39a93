package layout

import (
	"fmt"

	"github.com/weft/weft/internal/cacheline"
)

// The methods of Layout in this file take memory for which it is valid, with elements of unit bytes.

// GetSize returns the number of bytes that l selects.
func (l *Layout) GetSize(memory []byte, unit int) int {
	if l.kind == whole {
		return len(memory)
	}
	return l.count * unit
}

// GetContiguous returns the bytes that l selects, if they are one run.
func (l *Layout) GetContiguous(memory []byte, unit int) ([]byte, bool) {
	switch {
	case l.isScattered:
		return nil, false
	case l.count > 0:
		memory = memory[l.lowest*unit:]
	}
	return memory[:l.GetSize(memory, unit)], true
}

// isRow reports whether l is blocks at a constant stride, which inlineDims[0] has.
func (l *Layout) isRow() bool { return l.rank == 1 }

// Pack fills dst with the first len(dst) bytes that l selects.
func (l *Layout) Pack(dst, memory []byte, unit int) {
	if !l.isRow() || len(dst) != l.count*unit {
		l.move(pack, dst, memory, unit)
		return
	}
	run, row := l.blockLen*unit, l.inlineDims[0]
	copyRow(basePointer(dst), basePointer(memory[l.start*unit:]), run, row.Stride*unit, run, row.Count)
}

// Unpack writes src to the first len(src) bytes that l selects.
func (l *Layout) Unpack(memory, src []byte, unit int) {
	if !l.isRow() || len(src) != l.count*unit {
		l.move(unpack, src, memory, unit)
		return
	}
	run, row := l.blockLen*unit, l.inlineDims[0]
	copyRow(basePointer(memory[l.start*unit:]), basePointer(src), row.Stride*unit, run, run, row.Count)
}

// Prefetch precedes an Unpack of what another core has written. To unpack takes so many instructions for each cache line
// that the processor would otherwise overlap few of the misses. Its own prefetcher covers the rest of a long src.
func Prefetch(src []byte) {
	const minSize, maxSize = 256, 2 << 10
	if len(src) >= minSize {
		cacheline.Prefetch(src[:min(len(src), maxSize)])
	}
}

// move needs no cursor for the commonest layouts, which matters for a few elements.
func (l *Layout) move(dir direction, packed, memory []byte, unit int) {
	ok := true
	switch run, isContiguous := l.GetContiguous(memory, unit); {
	case isContiguous:
		moveRun(dir, packed, run[:len(packed):len(run)])
	case len(packed) != l.count*unit:
		l.moveWithCursor(dir, packed, memory, unit)
	case l.rank == 2:
		rows, row := l.inlineDims[0], l.inlineDims[1]
		g := grid{l.start * unit, l.blockLen * unit, row.Count, row.Stride * unit, rows.Count, rows.Stride * unit}
		ok = moveGrid(dir, packed, memory, &g)
	case l.kind == indexed:
		ok = moveBlocks(dir, packed, memory, l.getIndexes(), unit, l.blockLen*unit)
	default:
		l.moveWithCursor(dir, packed, memory, unit)
	}
	if !ok {
		panic(misuseMessage)
	}
}

//go:noinline
func (l *Layout) moveWithCursor(dir direction, packed, memory []byte, unit int) {
	var c Cursor
	c.Reset(l, len(memory)/unit, unit)
	c.move(dir, packed, memory)
}

// A View is the elements that a valid layout selects of some memory.
type View struct {
	Memory []byte
	Layout *Layout
	// Unit is the bytes in an element, and Size those in the selection.
	Unit, Size int
}

// Select makes v the view of its layout in memory, which has length elements of unit bytes. It fails as Measure does.
func (v *View) Select(memory []byte, length, unit int) error {
	count, err := v.Layout.Measure(length)
	size, ok := multiply(count, unit)
	if !ok {
		return fmt.Errorf("the layout selects %d elements, whose size in bytes overflows int", count)
	}
	v.Memory, v.Unit, v.Size = memory, unit, size
	return err
}

// Start puts c at the start of v.
func (c *Cursor) Start(v *View) { c.Reset(v.Layout, len(v.Memory)/v.Unit, v.Unit) }

// Pack fills dst with the first len(dst) bytes of v.
func (v *View) Pack(dst []byte) { v.Layout.Pack(dst, v.Memory, v.Unit) }

// Unpack writes src to the first len(src) bytes of v.
func (v *View) Unpack(src []byte) { v.Layout.Unpack(v.Memory, src, v.Unit) }

// CopyView copies src to dst, which has the same size and unit.
func CopyView(dst, src *View) {
	switch to, from, unit := dst.Layout, src.Layout, src.Unit; {
	case src.Size == 0:
	case to.isRow() && from.isRow() && to.blockLen == from.blockLen:
		copyRow(basePointer(dst.Memory[to.start*unit:]), basePointer(src.Memory[from.start*unit:]),
			to.inlineDims[0].Stride*unit, from.inlineDims[0].Stride*unit, to.blockLen*unit, to.inlineDims[0].Count)
	case !to.isScattered:
		run, _ := to.GetContiguous(dst.Memory, unit)
		src.Pack(run)
	case !from.isScattered:
		run, _ := from.GetContiguous(src.Memory, unit)
		dst.Unpack(run)
	case src.Size <= minDirectCopySize:
		var buffer [minDirectCopySize]byte
		src.Pack(buffer[:src.Size])
		dst.Unpack(buffer[:src.Size])
	default:
		copyWithCursors(dst, src)
	}
}

//go:noinline
func copyWithCursors(dst, src *View) {
	var to, from Cursor
	to.Start(dst)
	from.Start(src)
	Copy(dst.Memory, &to, src.Memory, &from)
}
