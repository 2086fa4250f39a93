package layout

import "unsafe"

// A word is a run that one load and one store move, at any alignment.
type word interface {
	[1]byte | [2]byte | [4]byte | [8]byte | [16]byte
}

func basePointer(b []byte) unsafe.Pointer { return unsafe.Pointer(unsafe.SliceData(b)) }

const (
	// A transpose is tiled, so that each cache line is fully used before it is evicted.
	tileCount, tileRows = 32, 64
	// Rows of fewer than shortRow runs are copied by column, columnRows rows at a time.
	shortRow, columnRows = 8, 128
)

// copyGrid copies between grids of the same run, count and rows, and may change
// them. It does nothing and returns false unless both lie inside their memory.
func copyGrid(dst []byte, to *grid, src []byte, from *grid) bool {
	if !to.isWithin(len(dst)) || !from.isWithin(len(src)) {
		return false
	}
	count, rows := to.count, to.rows
	switch hasShortRows := count < shortRow && rows > shortRow && to.run <= 16; {
	case !hasShortRows && !to.isTransposed() && !from.isTransposed():
	case !to.isDisjoint(): // The last value must be written last.
	case hasShortRows:
		to.swapAxes()
		from.swapAxes()
		count, rows = columnRows, to.rows
	default:
		// Scattered loads cost less than scattered stores.
		if abs(to.stride) > abs(to.pitch) {
			to.swapAxes()
			from.swapAxes()
		}
		count, rows = tileCount, tileRows
	}
	for row := 0; row < to.rows; row += rows {
		for i := 0; i < to.count; i += count {
			d := unsafe.Add(basePointer(dst), to.offset+row*to.pitch+i*to.stride)
			s := unsafe.Add(basePointer(src), from.offset+row*from.pitch+i*from.stride)
			copyTile(d, s, to, from, min(count, to.count-i), min(rows, to.rows-row))
		}
	}
	return true
}

func copyTile(dst, src unsafe.Pointer, to, from *grid, count, rows int) {
	for row := range rows {
		copyRow(unsafe.Add(dst, row*to.pitch), unsafe.Add(src, row*from.pitch), to.stride, from.stride, to.run, count)
	}
}

// copyRow copies count runs, which the caller has checked to lie in their memory.
func copyRow(dst, src unsafe.Pointer, dstStride, srcStride, run, count int) {
	switch run {
	case 1:
		copyWords[[1]byte](dst, src, dstStride, srcStride, count)
	case 2:
		copyWords[[2]byte](dst, src, dstStride, srcStride, count)
	case 4:
		copyWords[[4]byte](dst, src, dstStride, srcStride, count)
	case 8:
		copyWords[[8]byte](dst, src, dstStride, srcStride, count)
	case 16:
		copyWords[[16]byte](dst, src, dstStride, srcStride, count)
	default:
		if run > 16 && run <= 64 {
			copyShortRuns(dst, src, dstStride, srcStride, run, count)
			return
		}
		for i := range count {
			copy(unsafe.Slice((*byte)(unsafe.Add(dst, i*dstStride)), run), unsafe.Slice((*byte)(unsafe.Add(src, i*srcStride)), run))
		}
	}
}

// copyShortRuns copies each run of 17 to 64 bytes as four words that may overlap, which is faster than a call of memmove.
func copyShortRuns(dst, src unsafe.Pointer, dstStride, srcStride, run, count int) {
	type vector = [16]byte
	second, third, last := min(16, run-16), max(run-32, 0), run-16
	for i := range count {
		d, s := unsafe.Add(dst, i*dstStride), unsafe.Add(src, i*srcStride)
		*(*vector)(d) = *(*vector)(s)
		*(*vector)(unsafe.Add(d, second)) = *(*vector)(unsafe.Add(s, second))
		*(*vector)(unsafe.Add(d, third)) = *(*vector)(unsafe.Add(s, third))
		*(*vector)(unsafe.Add(d, last)) = *(*vector)(unsafe.Add(s, last))
	}
}

// copyWords never advances past the last word, since a pointer must stay inside its object. If inlined, the enclosing
// loops would make it spill registers.
//
//go:noinline
func copyWords[W word](dst, src unsafe.Pointer, dstStride, srcStride, count int) {
	for ; count >= 4; count -= 4 {
		*(*W)(dst) = *(*W)(src)
		*(*W)(unsafe.Add(dst, dstStride)) = *(*W)(unsafe.Add(src, srcStride))
		*(*W)(unsafe.Add(dst, 2*dstStride)) = *(*W)(unsafe.Add(src, 2*srcStride))
		*(*W)(unsafe.Add(dst, 3*dstStride)) = *(*W)(unsafe.Add(src, 3*srcStride))
		if count == 4 {
			return
		}
		dst, src = unsafe.Add(dst, 4*dstStride), unsafe.Add(src, 4*srcStride)
	}
	for i := range count {
		*(*W)(unsafe.Add(dst, i*dstStride)) = *(*W)(unsafe.Add(src, i*srcStride))
	}
}
