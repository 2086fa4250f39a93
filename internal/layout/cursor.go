package layout

import (
	"fmt"
	"math"
)

// A Cursor is a byte position in a layout. The zero Cursor is at its end. Its methods panic if asked for more bytes than
// remain, or if their memory is shorter than the length given to Reset.
type Cursor struct {
	kind                    kind // never whole, which is strided with no axes
	remaining, length, unit int
	// The current run is run bytes at offset, of which done have been consumed.
	offset, run, done int

	// The current run is the first of spans or of indexes.
	spans   []Span
	indexes []int
	// axes[:rank] are the dimensions of a strided layout, fastest first.
	rank int
	axes [MaxDims]axis
}

type axis struct{ count, stride, position int }

const misuseMessage = "weft: a layout's slice changed while in use, or its memory is too short"

// Reset puts c at the start of l, in memory of length elements of unit bytes.
// l.Measure(length) must have succeeded. c keeps l's slice, but not l. A layout
// that repeats elements to more than math.MaxInt bytes ends there.
func (c *Cursor) Reset(l *Layout, length, unit int) {
	c.kind, c.spans, c.indexes = l.kind, nil, nil
	c.length, c.unit = length, unit
	c.rank = 0
	if l.kind == whole {
		c.kind = strided
		c.remaining = length * unit
		c.offset, c.run, c.done = 0, c.remaining, 0
		return
	}
	var ok bool
	c.remaining, ok = multiply(l.count, unit)
	if !ok {
		c.remaining = math.MaxInt
	}
	switch {
	case c.remaining == 0:
	case l.kind == strided:
		c.offset, c.run, c.done = l.start*unit, l.blockLen*unit, 0
		for dims, i := l.getDims(), int(l.rank)-1; i >= 0; i-- {
			c.axes[c.rank] = axis{count: dims[i].Count, stride: dims[i].Stride * unit}
			c.rank++
		}
	case l.kind == vector:
		c.spans = l.getSpans()
		c.advanceList(0)
	default:
		c.indexes, c.run = l.getIndexes(), l.blockLen*unit
		c.advanceList(0)
	}
}

// Limit makes the layout end size bytes after the cursor. That many must remain.
func (c *Cursor) Limit(size int) { c.remaining = size }

// Left returns the number of bytes after the cursor.
func (c *Cursor) Left() int { return c.remaining }

// PeekRun returns the contiguous bytes that come next, as an offset in memory and a size. Bytes must remain.
func (c *Cursor) PeekRun() (offset, size int) {
	offset, size = c.offset+c.done, min(c.run-c.done, c.remaining)
	if offset < 0 || size <= 0 || offset > c.length*c.unit-size {
		panic(misuseMessage)
	}
	return offset, size
}

// SkipRun advances by size bytes, which are at most those of PeekRun.
func (c *Cursor) SkipRun(size int) { c.skip(size) }

// peek sets g to the largest grid of at most limit bytes that comes next. limit is from 1 to c.remaining.
func (c *Cursor) peek(g *grid, limit int) {
	g.setRun(c.offset+c.done, c.run-c.done)
	if c.done == 0 && c.rank > 0 {
		inner, outer := &c.axes[0], &c.axes[1]
		g.count, g.stride = inner.count-inner.position, inner.stride
		if inner.position == 0 && c.rank > 1 {
			g.rows, g.pitch = outer.count-outer.position, outer.stride
		}
	}
	g.clip(limit)
}

// skip advances by size bytes. In a vector they must all be of the current run.
func (c *Cursor) skip(size int) {
	c.remaining -= size
	c.done += size
	if c.done < c.run || c.remaining == 0 {
		return
	}
	runs, done := 1, 0
	if c.done > c.run {
		runs, done = c.done/c.run, c.done%c.run
	}
	if c.kind == strided {
		c.advanceAxes(runs)
	} else {
		c.advanceList(runs)
	}
	c.done = done
}

// advanceAxes advances the axes by a number of runs, carrying from each axis to the next.
func (c *Cursor) advanceAxes(runs int) {
	for i := 0; runs > 0 && i < c.rank; i++ {
		a := &c.axes[i]
		position := a.position + runs
		runs = 0
		if position >= a.count {
			runs, position = position/a.count, position%a.count
		}
		c.offset += (position - a.position) * a.stride
		a.position = position
	}
}

// advanceList skips n spans or blocks, and any empty spans after them. Bytes must remain.
func (c *Cursor) advanceList(n int) {
	c.done = 0
	if c.kind == indexed {
		c.indexes = c.indexes[n:]
		c.offset = c.indexes[0] * c.unit
		return
	}
	for c.spans[n].Len == 0 {
		n++
	}
	c.spans = c.spans[n:]
	c.offset, c.run = c.spans[0].Index*c.unit, c.spans[0].Len*c.unit
	if c.run <= 0 {
		panic(misuseMessage)
	}
}

// Pack fills dst with the next len(dst) bytes of memory.
func (c *Cursor) Pack(dst, memory []byte) { c.move(pack, dst, memory) }

// Unpack writes src to the next len(src) bytes of memory.
func (c *Cursor) Unpack(memory, src []byte) { c.move(unpack, src, memory) }

func (c *Cursor) move(dir direction, packed, memory []byte) {
	if len(packed) > c.remaining {
		panic(fmt.Sprintf("weft: cannot move %d bytes, the layout has %d remaining", len(packed), c.remaining))
	}
	memory = memory[:len(memory):len(memory)]
	for len(packed) > 0 {
		var size int
		var ok bool
		switch wholeRun := c.done == 0 && c.run <= len(packed); {
		case wholeRun && c.kind == vector:
			packed = c.moveSpans(dir, packed, memory)
			continue
		case wholeRun && c.kind == indexed:
			blocks := len(packed) / c.run
			size, ok = blocks*c.run, moveBlocks(dir, packed, memory, c.indexes[:blocks], c.unit, c.run)
		default:
			var g grid
			c.peek(&g, len(packed))
			size = g.size()
			ok = moveGrid(dir, packed, memory, &g)
		}
		if !ok {
			panic(misuseMessage)
		}
		c.skip(size)
		packed = packed[size:]
	}
}

// moveSpans moves as many whole spans as packed holds, and returns the rest of it.
func (c *Cursor) moveSpans(dir direction, packed, memory []byte) []byte {
	spans, size := 0, 0
	for _, s := range c.spans {
		run := s.Len * c.unit
		if run > len(packed)-size {
			break
		}
		if run != 0 {
			size += moveRun(dir, packed[size:], memory[s.Index*c.unit:][:run])
		}
		spans++
	}
	if size == 0 {
		panic(misuseMessage)
	}
	c.remaining -= size
	if c.remaining > 0 {
		c.advanceList(spans)
	}
	return packed[size:]
}

func moveRun(dir direction, packed, run []byte) int {
	if dir == pack {
		return copy(packed, run)
	}
	return copy(run, packed)
}

// minDirectCopySize is the number of bytes from which a direct copy outweighs the cost of matching two grids.
const minDirectCopySize = 256

// Copy copies the remaining bytes of src to dst, which must have as many remaining. It does not allocate.
func Copy(dstMemory []byte, dst *Cursor, srcMemory []byte, src *Cursor) {
	if dst.remaining != src.remaining {
		panic(fmt.Sprintf("weft: copy of %d bytes to a layout of %d bytes", src.remaining, dst.remaining))
	}
	var to, from grid
	for src.remaining > 0 {
		dst.peek(&to, dst.remaining)
		src.peek(&from, src.remaining)
		dstRun, srcRun := to.run, from.run
		threshold := min(minDirectCopySize, src.remaining)
		matchShapes(&to, &from)
		switch size := to.size(); {
		case size >= threshold:
			if !copyGrid(dstMemory, &to, srcMemory, &from) {
				panic(misuseMessage)
			}
			dst.skip(size)
			src.skip(size)
		case dstRun >= threshold:
			src.Pack(dstMemory[to.offset:to.offset+dstRun:len(dstMemory)], srcMemory)
			dst.skip(dstRun)
		case srcRun >= threshold:
			dst.Unpack(dstMemory, srcMemory[from.offset:from.offset+srcRun:len(srcMemory)])
			src.skip(srcRun)
		default:
			copyStaged(dstMemory, dst, srcMemory, src)
		}
	}
}

// copyStaged copies some bytes through a stack buffer. Where the two layouts have only short runs in common, packing and
// unpacking is faster than matching each run.
//
//go:noinline
func copyStaged(dstMemory []byte, dst *Cursor, srcMemory []byte, src *Cursor) {
	var buffer [4096]byte
	size := min(len(buffer), src.remaining)
	src.Pack(buffer[:size], srcMemory)
	dst.Unpack(dstMemory, buffer[:size])
}
