package layout

import (
	"slices"
	"testing"

	"pgregory.net/rapid"
)

func drawSmallLayout(t *rapid.T) Layout {
	switch rapid.IntRange(0, 2).Draw(t, "kind") {
	case 0:
		return Indexed(rapid.IntRange(0, 5).Draw(t, "length"), rapid.SliceOfN(rapid.IntRange(0, 250), 0, 4).Draw(t, "indexes"))
	case 1:
		return Vector(rapid.SliceOfN(rapid.Custom(func(t *rapid.T) Span {
			return Span{rapid.IntRange(0, 180).Draw(t, "index"), rapid.IntRange(0, 70).Draw(t, "length")}
		}), 0, 3).Draw(t, "spans"))
	}
	return Strided(rapid.IntRange(108, 147).Draw(t, "start"), rapid.SliceOfN(rapid.Custom(func(t *rapid.T) Dim {
		return Dim{rapid.IntRange(0, 4).Draw(t, "count"), rapid.IntRange(-9, 9).Draw(t, "stride")}
	}), 0, 4).Draw(t, "dims"))
}

func TestViewsAgainstEnumeration(t *testing.T) {
	var checker OverlapChecker
	memory := make([]byte, 256)
	for i := range memory {
		memory[i] = byte(i)
	}
	rapid.Check(t, func(t *rapid.T) {
		var views []View
		var expected *Overlap
		var isSelected [256]bool
		for i, l := range rapid.SliceOfN(rapid.Custom(drawSmallLayout), 1, 3).Draw(t, "layouts") {
			view := View{Layout: &l}
			if err := view.Select(memory, len(memory), 1); err != nil {
				t.Fatal(err)
			}
			indexes, _ := listSelected(l)
			packed := make([]byte, view.Size)
			view.Pack(packed)
			if run, ok := l.GetContiguous(memory, 1); ok && !slices.Equal(run, indexes) || !slices.Equal(packed, indexes) {
				t.Fatalf("layout %d is packed as %v and has the run %v, expected %v", i, packed, run, indexes)
			}
			for _, index := range indexes {
				if isSelected[index] && expected == nil {
					expected = &Overlap{i, int(index)}
				}
				isSelected[index] = true
			}
			views = append(views, view)
		}
		// The second check may come from the cache.
		for range 2 {
			if overlap, found := checker.Find(views); found != (expected != nil) || found && overlap != *expected {
				t.Fatalf("got %+v and %v, expected %+v", overlap, found, expected)
			}
		}
	})
}
