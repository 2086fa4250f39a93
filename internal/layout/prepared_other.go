//go:build !amd64 || race

package layout

import "unsafe"

func copyPairsOf8(dstA, dstB, srcA, srcB unsafe.Pointer, to, from *grid, rows int) {
	copyWordPairs[[8]byte](dstA, dstB, srcA, srcB, to, from, rows)
}

func copyMediumRuns(dst, src unsafe.Pointer, dstStride, srcStride, run, count int) {
	copyRow(dst, src, dstStride, srcStride, run, count)
}
