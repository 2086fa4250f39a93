package exchange

import (
	"slices"
	"strings"
	"testing"

	"github.com/weft/weft/internal/layout"
)

// newHaloParts returns the measured parts of a halo exchange of bytes, and then extra.
func newHaloParts(t testing.TB, cells []byte, shape []int, width int, extra ...Part) (parts []part) {
	t.Helper()
	for dim := range shape {
		for _, direction := range []int{-1, 1} {
			ghost, edge := layout.Faces(shape, width, dim, direction)
			parts = append(parts, part{Memory: cells, Layout: ghost, ElementSize: 1},
				part{Memory: cells, Layout: edge, ElementSize: 1, IsSend: true})
		}
	}
	for _, p := range extra {
		parts = append(parts, part{Part: p})
	}
	if err := measureParts(parts); err != nil {
		t.Fatal(err)
	}
	return parts
}

func TestOverlapCheckSortsNoRunOfAHalo(t *testing.T) {
	cells := make([]byte, 1<<18)
	for _, shape := range [][]int{{40, 50, 60}, {18, 19, 20, 21}} {
		for width := 1; width <= 2; width++ {
			if suspects := listSuspects(newHaloParts(t, cells, shape, width)); len(suspects) != 0 {
				t.Errorf("shape %v, width %d: the parts %v are suspects", shape, width, suspects)
			}
		}
	}
}

func TestOverlapCheckOfPartsWithManyRuns(t *testing.T) {
	const side = 40
	cells, shape := make([]byte, side*side*side), []int{side, side, side}
	newColumn := func(start, stride int) layout.Layout {
		return layout.Strided(start, []layout.Dim{{Count: side - 4, Stride: stride}})
	}
	interior := 2*side*side + 2*side + 2
	for _, c := range []struct {
		part     Part
		expected string
	}{
		{Part{Memory: cells, Layout: newColumn(interior, side)}, ""},
		{Part{Memory: cells, Layout: newColumn(interior-1, side), IsSend: true}, ""},
		{Part{Memory: cells, Layout: newColumn(interior-1, side)}, "parts[12] overlaps parts[9]"},
		{Part{Memory: cells[1:], Layout: newColumn(interior-3, side), IsSend: true}, "parts[10] overlaps parts[12]"},
		{Part{Memory: cells, Layout: newColumn(interior+1, side+1)}, "parts[12] overlaps parts[11]"},
		{Part{Memory: cells, Layout: newColumn(interior, 0)}, "parts[12] overlaps itself"},
		{Part{Memory: cells, Layout: layout.Indexed(1, slices.Repeat([]int{interior}, side))}, "parts[12] overlaps itself"},
	} {
		c.part.ElementSize = 1
		err := checkOverlap(newHaloParts(t, cells, shape, 1, c.part))
		if (err == nil) != (c.expected == "") || err != nil && !strings.Contains(err.Error(), c.expected) {
			t.Errorf("got error %v, expected %q", err, c.expected)
		}
	}
}
