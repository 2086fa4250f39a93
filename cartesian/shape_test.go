package cartesian

import (
	"errors"
	"slices"
	"testing"

	"github.com/weft/weft"
)

func TestCompleteShape(t *testing.T) {
	for _, c := range []struct {
		rankCount       int
		shape, expected []int
	}{
		{1, nil, []int{}},
		{7, []int{0, 0}, []int{7, 1}},
		{8, []int{0, 0, 0}, []int{2, 2, 2}},
		{72, []int{0, 0}, []int{9, 8}}, // assigning the largest prime first gives 12 by 6
		{360, []int{0, 0, 0}, []int{9, 8, 5}},
		{24, []int{0, 4, 0}, []int{3, 4, 2}},
		{1 << 20, make([]int, 8), []int{8, 8, 8, 8, 4, 4, 4, 4}},
		{6, []int{2, 3}, []int{2, 3}},
		{6, []int{2, 2}, nil},
		{6, []int{3}, nil},
		{6, []int{-2, -3}, nil},
		{2, nil, nil},
	} {
		actual, err := completeShape(c.shape, c.rankCount)
		if !slices.Equal(actual, c.expected) || errors.Is(err, weft.ErrInvalid) != (c.expected == nil) {
			t.Errorf("%d ranks, shape %v: got %v and error %v, expected %v", c.rankCount, c.shape, actual, err, c.expected)
		}
	}
}
