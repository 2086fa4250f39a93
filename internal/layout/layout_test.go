package layout

import (
	"math"
	"strings"
	"testing"
)

func TestMeasure(t *testing.T) {
	const maxInt, minInt = math.MaxInt, math.MinInt
	for i, test := range []struct {
		layout Layout
		count  int
		err    string
	}{
		{Layout{}, 10, ""},
		{Vector([]Span(nil)), 0, ""},
		{Vector([]Span{{-5, 0}, {8, 2}, {99, 0}}), 2, ""},
		{Vector([]Span{{0, 1}, {8, 3}}), 0, "index 10 "},
		{Vector([]Span{{-1, 3}}), 0, "index -1 "},
		{Vector([]Span{{0, 1}, {0, -2}}), 0, "span 1 of the layout has negative length -2"},
		{Vector([]Span{{maxInt, 2}}), 0, errIndexOverflow.Error()},
		{Vector([]Span{{0, maxInt}, {0, 1}}), 0, errCountOverflow.Error()},
		{Indexed(0, []int{-1, 99}), 0, ""},
		{Indexed(2, []int{9, 0}), 0, "index 10 "},
		{Indexed(1, []int{3, -4}), 0, "index -4 "},
		{Indexed(-1, nil), 0, "negative block length -1"},
		{Indexed(2, []int{maxInt}), 0, errIndexOverflow.Error()},
		{Indexed(maxInt, []int{0, 0}), 0, errCountOverflow.Error()},
		{Strided(9, []Dim(nil)), 1, ""},
		{Strided(-1, []Dim{{maxInt, maxInt}, {maxInt, 1}, {0, 1}}), 0, ""},
		{Strided(0, []Dim{{1, minInt}, {50, 0}}), 50, ""},
		{Strided(3, []Dim{{3, -2}}), 0, "index -1 "},
		{Strided(0, []Dim{{0, 1}, {-1, 1}}), 0, "dimension 1 of the layout has negative count -1"},
		{Strided(0, make([]Dim, MaxDims+1)), 0, "33 dimensions"},
		{Strided(0, []Dim{{2, minInt}}), 0, errIndexOverflow.Error()},
		{Strided(0, []Dim{{5, 1 << 62}}), 0, errIndexOverflow.Error()},
		{Strided(0, []Dim{{2, -maxInt}, {2, -maxInt}}), 0, errIndexOverflow.Error()},
		{Strided(0, []Dim{{1 << 32, 0}, {1 << 32, 0}}), 0, errCountOverflow.Error()},
	} {
		count, err := test.layout.Measure(10)
		if count != test.count || (err == nil) != (test.err == "") || err != nil && !strings.Contains(err.Error(), test.err) {
			t.Errorf("layout %d: Measure = %d, %v; expected %d, %q", i, count, err, test.count, test.err)
		}
	}
}

func TestDescriptionsAreCompact(t *testing.T) {
	for name, test := range map[string]struct {
		layout  Layout
		maxSize int
	}{
		"strip":      {Strided(7, []Dim{{900, 3}}), 8},
		"rows":       {Strided(7, []Dim{{450, 5}, {2, 2}}), 10},
		"contiguous": {Strided(0, []Dim{{3, 300}, {1, 77}, {10, 30}, {30, 1}}), 4},
		"merged":     {Strided(0, []Dim{{3, 600}, {10, 60}, {30, 2}}), 8},
		"indexed":    {Indexed(1, make([]int, 700)), 5 + 3*700},
	} {
		var c Cursor
		c.Reset(&test.layout, 1<<24, 8)
		if b, _ := c.Describe(nil, 8192); len(b) > test.maxSize || c.Left() > 0 {
			t.Errorf("%s: %d bytes of description, expected at most %d; %d left", name, len(b), test.maxSize, c.Left())
		}
	}
}

func TestChangedSliceStaysInsideMemory(t *testing.T) {
	indexes, spans := make([]int, 8), []Span{{0, 8}}
	layouts := []Layout{Indexed(1, indexes), Vector(spans)}
	indexes[2], spans[0].Index = 8, 1
	for i := range layouts {
		func() {
			defer func() {
				if recover() == nil {
					t.Errorf("layout %d went past the end of its memory", i)
				}
			}()
			var c Cursor
			c.Reset(&layouts[i], 8, 8)
			c.Unpack(make([]byte, 64, 256), make([]byte, 64))
		}()
	}
}

func TestNothingAllocates(t *testing.T) {
	layouts := []Layout{{}, Vector([]Span{{0, 40}, {40, 24}}), Indexed(1, make([]int, 64)), Strided(0, []Dim{{8, 1}, {8, 8}})}
	memory, other, description := make([]byte, 512), make([]byte, 512), make([]byte, 0, 1024)
	allocations := testing.AllocsPerRun(10, func() {
		var dst, src Cursor
		for i := range layouts {
			for j := range layouts {
				dst.Reset(&layouts[i], 64, 8)
				src.Reset(&layouts[j], 64, 8)
				Copy(other, &dst, memory, &src)
			}
			src.Reset(&layouts[i], 64, 8)
			b, _ := src.Describe(description, 1024)
			covered, _ := Check(b, len(memory))
			Gather(other[:covered], memory, b)
		}
	})
	if allocations != 0 {
		t.Errorf("%v allocations", allocations)
	}
}
