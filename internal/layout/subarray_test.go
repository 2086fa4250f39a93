package layout

import (
	"math"
	"slices"
	"strings"
	"testing"
)

// listSelected returns the indexes that l selects of 256 elements.
func listSelected(l Layout) ([]byte, error) {
	memory := make([]byte, 256)
	for i := range memory {
		memory[i] = byte(i)
	}
	count, err := l.Measure(len(memory))
	if err != nil {
		return nil, err
	}
	var c Cursor
	c.Reset(&l, len(memory), 1)
	selected := make([]byte, count)
	c.Pack(selected, memory)
	return selected, nil
}

func TestSubarrayAndFaces(t *testing.T) {
	lowGhost, highEdge := Faces([]int{4, 10}, 1, 1, 1)
	highGhost, lowEdge := Faces([]int{7, 5}, 2, 0, -1)
	for i, c := range []struct {
		layout   Layout
		expected []byte
	}{
		{Subarray([]int{2, 10, 10}, []int{1, 2, 7}, []int{1, 2, 3}), []byte{127, 128, 129, 137, 138, 139}},
		{Subarray([]int{2, 10}, []int{2, 0}, []int{0, 10}), nil},
		{Subarray(nil, nil, nil), []byte{0}},
		{lowGhost, []byte{10, 20}},
		{highEdge, []byte{18, 28}},
		{highGhost, []byte{27, 32}},
		{lowEdge, []byte{12, 17}},
	} {
		if actual, err := listSelected(c.layout); err != nil || !slices.Equal(actual, c.expected) {
			t.Errorf("case %d: got %v and error %v, expected %v", i, actual, err, c.expected)
		}
	}
}

func TestMalformedSubarrayAndFaces(t *testing.T) {
	getGhost := func(ghost, _ Layout) Layout { return ghost }
	for words, l := range map[string]Layout{
		"2, 1 and 2 dimensions": Subarray([]int{4, 4}, []int{0}, []int{1, 1}),
		"2 indexes from 3":      Subarray([]int{4, 4}, []int{0, 3}, []int{1, 2}),
		"from -1":               Subarray([]int{4, 4}, []int{1, -1}, []int{1, 1}),
		"overflows":             Subarray([]int{math.MaxInt, 4}, []int{0, 0}, []int{1, 1}),
		"dimension 2 is out":    getGhost(Faces([]int{4, 4}, 1, 2, 1)),
		"direction is 0":        getGhost(Faces([]int{4, 4}, 1, 0, 0)),
		"face of width 2":       getGhost(Faces([]int{5, 6}, 2, 0, 1)),
		"2 ghost layers":        getGhost(Faces([]int{6, 3}, 2, 0, 1)),
	} {
		if _, err := listSelected(l); err == nil || !strings.Contains(err.Error(), words) {
			t.Errorf("got error %v, expected one with %q", err, words)
		}
	}
}
