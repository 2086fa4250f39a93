package layout

import (
	"bytes"
	"slices"
	"testing"

	"pgregory.net/rapid"
)

func TestFusedCopiesMatchSeparateOnes(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		unit := rapid.SampledFrom([]int{4, 8, 16}).Draw(t, "unit")
		rows, count := rapid.IntRange(1, 3).Draw(t, "rows"), rapid.SampledFrom([]int{8, 13, 4096, 4099}).Draw(t, "count")
		dstStride, srcStride := rapid.IntRange(1, 3).Draw(t, "dstStride"), rapid.SampledFrom([]int{-2, 2, 5}).Draw(t, "srcStride")
		if dstStride > 1 && rapid.Bool().Draw(t, "isSrcPacked") {
			srcStride = 1
		}
		length := 40 * rows * count
		srcMemory, fused := drawBytes(t, length*unit), make([]byte, length*unit)
		expected := slices.Clone(fused)
		newCursor := func(start, stride int) *Cursor {
			l, c := Strided(start, []Dim{{rows, 5*count + 1}, {count, stride}}), new(Cursor)
			c.Reset(&l, length, unit)
			return c
		}
		var copies [2]PreparedCopy
		for i := range copies {
			dstStart, srcStart := i*length/2, length/2+i
			copies[i] = PrepareCopy(fused, newCursor(dstStart, dstStride), srcMemory, newCursor(srcStart, srcStride))
			Copy(expected, newCursor(dstStart, dstStride), srcMemory, newCursor(srcStart, srcStride))
		}
		other := PrepareCopy(fused, newCursor(0, dstStride+1), srcMemory, newCursor(length/2, srcStride))
		if !copies[0].CanFuse(&copies[1]) || copies[0].CanFuse(&other) {
			t.Fatal("CanFuse is not true exactly for equal patterns")
		}
		rowCount := copies[0].CountRows()
		fusedEnd := rapid.IntRange(0, rowCount).Draw(t, "fusedEnd")
		fusedFirst := rapid.IntRange(0, fusedEnd).Draw(t, "fusedFirst")
		copies[0].RunFusedRows(&copies[1], fusedFirst, fusedEnd)
		for _, c := range copies {
			c.RunRows(0, fusedFirst)
			c.RunRows(fusedEnd, rowCount)
		}
		if !bytes.Equal(fused, expected) {
			t.Fatal("the bytes differ from those of separate copies")
		}
	})
}

func TestPreparedCopyOfMediumRunsMatchesCopy(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		run := rapid.OneOf(rapid.IntRange(63, 200), rapid.IntRange(4095, 4097)).Draw(t, "run")
		rows, count := rapid.IntRange(1, 2).Draw(t, "rows"), rapid.SampledFrom([]int{1, 2, 64, 65}).Draw(t, "count")
		pitch := count*(run+3) + 1
		srcMemory, actual := drawBytes(t, 2*rows*pitch), make([]byte, 2*rows*pitch)
		expected := slices.Clone(actual)
		newCursor := func(stride int) *Cursor {
			l, c := Strided(pitch-run, []Dim{{rows, pitch}, {count, stride}, {run, 1}}), new(Cursor)
			c.Reset(&l, len(actual), 1)
			return c
		}
		strides := rapid.SampledFrom([]int{run, run + 3, -run - 1})
		dstStride, srcStride := strides.Draw(t, "dstStride"), strides.Draw(t, "srcStride")
		prepared := PrepareCopy(actual, newCursor(dstStride), srcMemory, newCursor(srcStride))
		prepared.Run()
		Copy(expected, newCursor(dstStride), srcMemory, newCursor(srcStride))
		if !bytes.Equal(actual, expected) {
			t.Fatal("the bytes differ from those of Copy")
		}
	})
}
