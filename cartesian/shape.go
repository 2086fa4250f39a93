package cartesian

import (
	"slices"

	"github.com/weft/weft"
)

// completeShape returns a copy of shape whose zeros are replaced so that its product is rankCount.
func completeShape(shape []int, rankCount int) ([]int, error) {
	remaining, freeCount := rankCount, 0
	for _, size := range shape {
		switch {
		case size == 0:
			freeCount++
		case size < 0 || remaining%size != 0:
			return nil, newShapeError(shape, rankCount)
		default:
			remaining /= size
		}
	}
	factors := make([]int, freeCount)
	if !findFactors(factors, remaining, remaining) {
		return nil, newShapeError(shape, rankCount)
	}
	completed := slices.Clone(shape)
	for _, factor := range factors {
		completed[slices.Index(completed, 0)] = factor
	}
	return completed, nil
}

func newShapeError(shape []int, rankCount int) error {
	return newError(weft.ErrInvalid, "a team of %d ranks cannot form a grid of shape %v", rankCount, shape)
}

// findFactors fills factors with the lexicographically least non-increasing sequence
// that has the given product and no element over limit. It reports whether there is one.
func findFactors(factors []int, product, limit int) bool {
	if len(factors) == 0 {
		return product == 1
	}
	for factor := 1; factor <= min(limit, product); factor++ {
		if product%factor == 0 && findFactors(factors[1:], product/factor, factor) {
			factors[0] = factor
			return true
		}
	}
	return false
}
