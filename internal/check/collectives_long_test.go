//go:build long

package check

import "testing"

func TestLongCollectives(t *testing.T) {
	for transport := range collectiveTransports {
		for _, ranks := range []int{1, 2, 3, 4, 5, 6, 7, 8, 9, 16, 33} {
			requireCollectivesPass(t, transport, ranks)
		}
	}
}
