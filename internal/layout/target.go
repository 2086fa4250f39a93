package layout

import "math"

// Check reports whether description, which may be any bytes, is well formed and
// lies wholly in memory of memoryLen bytes, and how many bytes it covers. It
// takes time linear in the description. Runs may repeat, so covered can be far
// more than memoryLen: the caller must bound it before allocating that much.
func Check(description []byte, memoryLen int) (covered int, ok bool) {
	r := reader{rest: description}
	for len(r.rest) > 0 {
		if !r.readRecord(math.MaxInt-covered) || !r.isWithin(memoryLen) {
			return 0, false
		}
		covered += r.size
	}
	return covered, true
}

// Scatter writes data to the ranges of memory that description lists. [Check]
// must have accepted it and found it to cover len(data) bytes. If it has changed
// since, or changes now, bytes may be misplaced or dropped, but none outside
// memory is touched and nothing panics.
func Scatter(memory, description, data []byte) { moveByDescription(unpack, data, memory, description) }

// Gather fills dst from the ranges of memory that description lists, under the
// conditions of [Scatter]. What a changed description leaves unfilled is zeroed.
func Gather(dst, memory, description []byte) {
	clear(moveByDescription(pack, dst, memory, description))
}

// moveByDescription moves bytes up to the first bad record, and returns the rest of packed.
func moveByDescription(dir direction, packed, memory, description []byte) []byte {
	r := reader{rest: description}
	for len(r.rest) > 0 && r.readRecord(len(packed)) && r.move(dir, packed, memory) {
		packed = packed[r.size:]
	}
	return packed
}

// isWithin reports whether the current record lies in memory of length bytes.
func (r *reader) isWithin(length int) bool {
	if r.width == 0 {
		return r.grid.isWithin(length)
	}
	var b indexBatch
	limit := blockLimit(length, r.unit, r.run)
	for len(r.indexes) > 0 {
		for _, index := range r.decodeIndexes(&b) {
			if uint(index) >= limit {
				return false
			}
		}
	}
	return true
}

// move moves the current record's bytes, and reports whether they all lay in memory.
func (r *reader) move(dir direction, packed, memory []byte) bool {
	if r.width == 0 {
		return moveGrid(dir, packed, memory, &r.grid)
	}
	var b indexBatch
	for len(r.indexes) > 0 {
		indexes := r.decodeIndexes(&b)
		if !moveBlocks(dir, packed, memory, indexes, r.unit, r.run) {
			return false
		}
		packed = packed[len(indexes)*r.run:]
	}
	return true
}
