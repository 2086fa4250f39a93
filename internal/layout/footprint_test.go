package layout

import (
	"testing"

	"pgregory.net/rapid"
)

func TestFootprintsAgainstEnumeration(t *testing.T) {
	const length, pairCount = 256, 30
	memory, provenCount := make([]byte, 3*length+8), 0
	// drawFootprint also returns the offsets in memory that the layout selects.
	drawFootprint := func(t *rapid.T) (Footprint, map[int]bool) {
		l := rapid.Custom(drawSmallLayout).Filter(func(l Layout) bool { return l.count > 0 }).Draw(t, "layout")
		unit, shift := rapid.IntRange(2, 3).Draw(t, "unit"), rapid.IntRange(0, 8).Draw(t, "shift")
		offsets, runCount := map[int]bool{}, 0
		var c Cursor
		for c.Reset(&l, length, unit); c.Left() > 0; runCount++ {
			offset, size := c.PeekRun()
			for i := range size {
				offsets[shift+offset+i] = true
			}
			c.SkipRun(size)
		}
		if l.CountRuns() != runCount {
			t.Fatalf("CountRuns is %d, expected %d", l.CountRuns(), runCount)
		}
		return l.GetFootprint(memory[shift:][:length*unit], unit), offsets
	}
	rapid.Check(t, func(t *rapid.T) {
		for range pairCount {
			a, offsetsOfA := drawFootprint(t)
			b, offsetsOfB := drawFootprint(t)
			if !a.IsDisjointFrom(&b) {
				continue
			}
			provenCount++
			for offset := range offsetsOfA {
				if offsetsOfB[offset] {
					t.Fatalf("%+v and %+v are reported as disjoint, but share offset %d", a, b, offset)
				}
			}
		}
	})
	if provenCount == 0 {
		t.Fatal("no pair was reported as disjoint")
	}
}

func TestFootprintsOfSubarraysAreComparedExactly(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		shape := rapid.SliceOfN(rapid.IntRange(1, 5), 1, 4).Draw(t, "shape")
		memory := make([]byte, 5*5*5*5*8)
		drawBlock := func() (f Footprint, start, count []int) {
			for d, size := range shape {
				start = append(start, rapid.IntRange(0, size-1).Draw(t, "start"))
				count = append(count, rapid.IntRange(1, size-start[d]).Draw(t, "count"))
			}
			l := Subarray(shape, start, count)
			return l.GetFootprint(memory, 8), start, count
		}
		for range 20 {
			a, startA, countA := drawBlock()
			b, startB, countB := drawBlock()
			expected := false
			for d := range shape {
				expected = expected || startA[d]+countA[d] <= startB[d] || startB[d]+countB[d] <= startA[d]
			}
			if a.IsDisjointFrom(&b) != expected {
				t.Fatalf("IsDisjointFrom is %v for %v from %v and %v from %v", !expected, countA, startA, countB, startB)
			}
		}
	})
}
