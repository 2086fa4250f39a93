package main

import (
	"context"
	"fmt"
	"io"
	"math"
	"strings"
	"testing"

	"github.com/weft/weft"
	"github.com/weft/weft/wefttest"
)

func TestSolutionMatchesASerialRun(t *testing.T) {
	// Blocks that are whole, uneven, even, and one cell thick.
	for _, c := range []struct{ ranks, size int }{{1, 9}, {6, 11}, {8, 10}, {5, 5}} {
		t.Run(fmt.Sprintf("size %d on %d ranks", c.size, c.ranks), func(t *testing.T) {
			var out strings.Builder
			wefttest.Run(t, c.ranks, func(ctx context.Context, world *weft.Team) error { return run(ctx, world, c.size, &out) })
			if !strings.Contains(out.String(), "matches a serial run") {
				t.Errorf("the output is\n%s", out.String())
			}
		})
	}
}

func TestSerialSolutionSatisfiesTheEquation(t *testing.T) {
	const size = 7
	b := newBlock(size, []int{0, 0, 0}, []int{size, size, size})
	if _, err := b.solve(func() error { return nil }, func([]float64) error { return nil }); err != nil {
		t.Fatal(err)
	}
	b.direction = b.solution
	b.applyLaplacian()
	b.solution = b.product
	for i, actual := range b.embedSolution() {
		if expected := getSource(size, i); math.Abs(actual-expected) > 1e-8 {
			t.Fatalf("the negative Laplacian at %d is %g, expected %g", i, actual, expected)
		}
	}
}

func TestWrongSolutionIsDetected(t *testing.T) {
	if err := compareWithSerial(make([]float64, 4*4*4), 4); err == nil || !strings.Contains(err.Error(), "in a serial run") {
		t.Errorf("a solution of zeros: %v", err)
	}
}

func TestInvalidSizeIsRejected(t *testing.T) {
	wefttest.Run(t, 3, func(ctx context.Context, world *weft.Team) error {
		for size, expected := range []string{"must be from 1", "needs at least 3"} {
			if err := run(ctx, world, size, io.Discard); err == nil || !strings.Contains(err.Error(), expected) {
				return fmt.Errorf("size %d: got %w, expected %q", size, err, expected)
			}
		}
		return nil
	})
}
