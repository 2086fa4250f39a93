package layout

// A description is a sequence of records, each of which opens with a tag byte:
//
//	+------+-------+-----+
//	| 0    | delta | run |                                   one run
//	+------+-------+-----+-------+--------+
//	| 1    | delta | run | count | stride |                  a row of runs
//	+------+-------+-----+-------+--------+------+-------+
//	| 2    | delta | run | count | stride | rows | pitch |   several rows
//	+------+-------+-----+-------+--------+------+-------+
//	| 2+w  | unit  | run | count | index ... index |         a run at each index*unit
//	+------+-------+-----+-------+-----------------+
//
// An index is w bytes, little-endian, with w from 1 to 8. The other fields are
// signed varints. All but count, rows and index are in bytes. delta is the first
// run's offset less that of the last record with a delta, or less 0 if there is
// none. unit, run, count and rows are positive.

import (
	"encoding/binary"
	"math"
	"math/bits"
	"slices"
)

const (
	tagRun = iota
	tagRow
	tagRows

	maxWidth  = 8
	maxHeader = 1 + 6*binary.MaxVarintLen64
)

// Describe appends to b a self-contained description of the next covered bytes, and advances past them. The bytes
// appended plus covered are at most limit. If limit exceeds maxHeader, covered is 0 only at the end of the layout.
func (c *Cursor) Describe(b []byte, limit int) (extended []byte, covered int) {
	start := len(b)
	previous := 0
	width := max(1, (bits.Len(uint(c.length-1))+7)/8)
	for c.remaining > 0 {
		free := limit - (len(b) - start) - covered - maxHeader
		if free <= 0 || covered > 0 && free < c.unit {
			break
		}
		var size int
		if c.kind == indexed && c.done == 0 && c.run <= free-width {
			blocks := min(len(c.indexes), free/(c.run+width))
			b = c.appendBlocks(b, c.indexes[:blocks], width)
			size = blocks * c.run
		} else {
			var g grid
			c.peek(&g, min(free, c.remaining))
			if g.run == free && free > c.unit {
				g.run -= (c.done + free) % c.unit // a split element would cost both descriptions a record
			}
			b = appendGrid(b, &g, previous)
			size = g.size()
			previous = g.offset
		}
		c.skip(size)
		covered += size
	}
	return b, covered
}

func appendHeader(b []byte, tag int, fields ...int) []byte {
	b = append(b, byte(tag))
	for _, field := range fields {
		b = binary.AppendVarint(b, int64(field))
	}
	return b
}

func appendGrid(b []byte, g *grid, previous int) []byte {
	tag := tagRun
	if g.rows > 1 {
		tag = tagRows
	} else if g.count > 1 {
		tag = tagRow
	}
	fields := [...]int{g.offset - previous, g.run, g.count, g.stride, g.rows, g.pitch}
	return appendHeader(b, tag, fields[:2+2*tag]...)
}

func (c *Cursor) appendBlocks(b []byte, indexes []int, width int) []byte {
	b = appendHeader(b, tagRows+width, c.unit, c.run, len(indexes))
	position, end := len(b), len(b)+len(indexes)*width
	b = slices.Grow(b, end-position)[:end]
	for _, index := range indexes {
		if uint(index) >= uint(c.length) {
			panic(misuseMessage)
		}
		if position+maxWidth <= end {
			binary.LittleEndian.PutUint64(b[position:], uint64(index))
		} else {
			for i := range width {
				b[position+i] = byte(index >> (8 * i))
			}
		}
		position += width
	}
	return b
}

// A reader parses the records of a description. It loads each byte once, so a validated value cannot change.
type reader struct {
	rest []byte
	// size is the number of bytes that the current record covers.
	size int
	// grid is the last record that had a delta.
	grid grid
	// If the current record has indexes, width is not 0 and those not yet taken are in indexes.
	indexes          []byte
	width, unit, run int
}

// readRecord reads a record, and reports whether it is well formed and covers at most limit bytes.
func (r *reader) readRecord(limit int) bool {
	tag, rest := int(r.rest[0]), r.rest[1:]
	fields, n := [...]int{0, 0, 1, 0, 1, 0}, 3
	if tag <= tagRows {
		n = 2 + 2*tag
	}
	for i := range n {
		field, length := binary.Varint(rest)
		if length <= 0 {
			return false
		}
		fields[i], rest = int(field), rest[length:]
	}
	run, count, rows := fields[1], fields[2], fields[4]
	runs, runsOK := multiply(count, rows)
	size, sizeOK := multiply(run, runs)
	if !runsOK || !sizeOK || size == 0 || size > limit {
		return false
	}
	r.rest, r.size = rest, size
	r.width = max(tag-tagRows, 0)
	if r.width == 0 {
		g := &r.grid
		g.offset, g.run, g.count, g.stride, g.rows, g.pitch = g.offset+fields[0], run, count, fields[3], rows, fields[5]
		return true
	}
	if r.width > maxWidth || fields[0] <= 0 || count > len(rest)/r.width {
		return false
	}
	r.unit, r.run = fields[0], run
	r.indexes, r.rest = rest[:count*r.width], rest[count*r.width:]
	return true
}

// A batch holds indexes in the form that the copying loops take.
type indexBatch [128]int

// decodeIndexes decodes the current record's next indexes into b.
func (r *reader) decodeIndexes(b *indexBatch) []int {
	encoded, width := r.indexes, r.width
	indexes := b[:min(len(b), len(encoded)/width)]
	mask, position := uint64(math.MaxUint64)>>(64-8*width), 0
	for i := range indexes {
		if position+maxWidth <= len(encoded) {
			indexes[i] = int(binary.LittleEndian.Uint64(encoded[position:position+maxWidth]) & mask)
		} else {
			var last [maxWidth]byte
			copy(last[:], encoded[position:position+width])
			indexes[i] = int(binary.LittleEndian.Uint64(last[:]))
		}
		position += width
	}
	r.indexes = encoded[position:]
	return indexes
}
