package main

import (
	"context"
	"fmt"
	"image/png"
	"io"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/weft/weft"
	"github.com/weft/weft/wefttest"
)

func TestHeat(t *testing.T) {
	// Strips that are whole, even, uneven, one row each, and fewer than the ranks.
	for _, c := range []struct{ ranks, size int }{{1, 40}, {4, 40}, {3, 41}, {5, 5}, {7, 5}} {
		t.Run(fmt.Sprintf("%d rows on %d ranks", c.size, c.ranks), func(t *testing.T) {
			s := settings{size: c.size, steps: 50, output: filepath.Join(t.TempDir(), "heat.png")}
			var out strings.Builder
			wefttest.Run(t, c.ranks, func(ctx context.Context, world *weft.Team) error { return run(ctx, world, s, &out) })
			if got := out.String(); strings.Count(got, "hottest point") != 10 || !strings.Contains(got, "matches a serial run") {
				t.Errorf("the output is\n%s", got)
			}

			encoded, err := os.ReadFile(s.output)
			if err != nil {
				t.Fatal(err)
			}
			img, err := png.DecodeConfig(strings.NewReader(string(encoded)))
			if err != nil || img.Width != c.size || img.Height != c.size {
				t.Errorf("the image is %d x %d, error %v", img.Width, img.Height, err)
			}
		})
	}
}

func TestHeatSpreadsToFourNeighbors(t *testing.T) {
	s := newStrip(3, 0, 3)
	clear(s.heating)
	s.row(1)[1] = 10
	s.compute(0, 3)
	s.commit()
	expected := []float64{0, 2, 0, 2, 2, 2, 0, 2, 0}
	if !slices.EqualFunc(s.cells(), expected, func(a, b float64) bool { return math.Abs(a-b) < 1e-12 }) {
		t.Errorf("after one step the plate is %v, expected %v", s.cells(), expected)
	}
}

func TestWrongPlateIsDetected(t *testing.T) {
	err := compareWithSerial(make([]float64, 40*40), settings{size: 40, steps: 50})
	if err == nil || !strings.Contains(err.Error(), "in a serial run") {
		t.Errorf("a plate that never warmed: %v", err)
	}
}

func TestInvalidSettingsAreRejected(t *testing.T) {
	for expected, s := range map[string]settings{
		"-size is 0":   {size: 0, steps: 1},
		"-steps is -1": {size: 1, steps: -1},
	} {
		if err := run(t.Context(), nil, s, io.Discard); err == nil || !strings.Contains(err.Error(), expected) {
			t.Errorf("got %v, expected %q", err, expected)
		}
	}
}
