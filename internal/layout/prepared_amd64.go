//go:build !race

package layout

import (
	"unsafe"

	"golang.org/x/sys/cpu"
)

// The garbage collector cannot preempt assembly, so one call copies at most this many pairs of words, or runs.
// A loop calls it through a function that is not inlined, whose prologue is a preemption point.
const maxAssemblyPairs, maxAssemblyRuns = 4096, 64

//go:noescape
func copyPairsPrefetching(dstA, dstB, srcA, srcB unsafe.Pointer, to, from *grid, count, rows int)

// copyPairsOf8 is copyWordPairs for words of 8 bytes. With prefetching, which Go lacks, more cache and TLB misses
// overlap: a halo exchange with faces of 256 KiB is 1.2 times faster.
func copyPairsOf8(dstA, dstB, srcA, srcB unsafe.Pointer, to, from *grid, rows int) {
	if rows*to.count <= maxAssemblyPairs {
		copyPairsPrefetching(dstA, dstB, srcA, srcB, to, from, to.count, rows)
		return
	}
	for row := range rows {
		for done := 0; done < to.count; done += maxAssemblyPairs {
			dst, src := row*to.pitch+done*to.stride, row*from.pitch+done*from.stride
			copyPairChunk(unsafe.Add(dstA, dst), unsafe.Add(dstB, dst), unsafe.Add(srcA, src), unsafe.Add(srcB, src),
				to, from, min(to.count-done, maxAssemblyPairs))
		}
	}
}

//go:noinline
func copyPairChunk(dstA, dstB, srcA, srcB unsafe.Pointer, to, from *grid, count int) {
	copyPairsPrefetching(dstA, dstB, srcA, srcB, to, from, count, 1)
}

// copyRunsAVX needs a run of 64 bytes or more, and a positive count.
//
//go:noescape
func copyRunsAVX(dst, src unsafe.Pointer, dstStride, srcStride, run, count int)

// copyMediumRuns is copyRow for the runs that isMediumRun accepts. With no call for each, a halo exchange with faces of
// 1 KiB is 1.3 times faster.
func copyMediumRuns(dst, src unsafe.Pointer, dstStride, srcStride, run, count int) {
	if !cpu.X86.HasAVX {
		copyRow(dst, src, dstStride, srcStride, run, count)
		return
	}
	for ; count > maxAssemblyRuns; count -= maxAssemblyRuns {
		copyRunChunk(dst, src, dstStride, srcStride, run)
		dst, src = unsafe.Add(dst, maxAssemblyRuns*dstStride), unsafe.Add(src, maxAssemblyRuns*srcStride)
	}
	copyRunsAVX(dst, src, dstStride, srcStride, run, count)
}

//go:noinline
func copyRunChunk(dst, src unsafe.Pointer, dstStride, srcStride, run int) {
	copyRunsAVX(dst, src, dstStride, srcStride, run, maxAssemblyRuns)
}
