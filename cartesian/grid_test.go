package cartesian_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/weft/weft"
	"github.com/weft/weft/cartesian"
	"github.com/weft/weft/wefttest"
)

// listIndexes returns every index of a space in row-major order.
func listIndexes(shape []int) [][]int {
	if len(shape) == 0 {
		return [][]int{{}}
	}
	var indexes [][]int
	for first := range shape[0] {
		for _, rest := range listIndexes(shape[1:]) {
			indexes = append(indexes, append([]int{first}, rest...))
		}
	}
	return indexes
}

type gridCase struct {
	periodic     []bool
	global, dims []int
}

var gridCases = rapid.Custom(func(t *rapid.T) gridCase {
	n := rapid.IntRange(1, 4).Draw(t, "dimensions")
	return gridCase{
		periodic: rapid.SliceOfN(rapid.Bool(), n, n).Draw(t, "periodic"),
		global:   rapid.SliceOfN(rapid.IntRange(0, 7), n, n).Draw(t, "global"),
		dims:     rapid.SliceOfDistinct(rapid.IntRange(0, n-1), rapid.ID).Draw(t, "dims"),
	}
})

func TestGridAgainstEnumeration(t *testing.T) {
	for rankCount := 1; rankCount <= 9; rankCount++ {
		wefttest.Run(t, rankCount, func(ctx context.Context, world *weft.Team) error {
			for seed := range 8 {
				c := gridCases.Example(rankCount*100 + seed)
				grid, err := cartesian.New(ctx, world, make([]int, len(c.global)), c.periodic)
				if err == nil {
					err = errors.Join(checkShifts(grid, c), checkBlocks(grid, c), checkSub(ctx, grid, c))
				}
				if err != nil {
					return fmt.Errorf("%+v: %w", c, err)
				}
			}
			return nil
		})
	}
}

func checkShifts(grid *cartesian.Grid, c gridCase) error {
	shape, own := grid.Shape(), grid.Team().Rank()
	all := listIndexes(shape)
	if len(all) != grid.Team().Size() || !slices.Equal(grid.Coords(own), all[own]) {
		return fmt.Errorf("rank %d has coordinates %v in shape %v", own, grid.Coords(own), shape)
	}
	for dim, size := range shape {
		for displacement := -10; displacement <= 10; displacement++ {
			coords := slices.Clone(all[own])
			coords[dim] += displacement
			rank := grid.Rank(coords...)
			if c.periodic[dim] {
				coords[dim] = (coords[dim] + 10*size) % size
			}
			expected := slices.IndexFunc(all, func(other []int) bool { return slices.Equal(other, coords) })
			if expected < 0 {
				expected = weft.NullRank
			}
			_, to := grid.Shift(dim, displacement)
			from, _ := grid.Shift(dim, -displacement)
			if rank != expected || to.Rank() != expected || from.Rank() != expected {
				return fmt.Errorf("shift %d in %d: got %d, %d and %d, expected %d",
					displacement, dim, rank, to.Rank(), from.Rank(), expected)
			}
		}
	}
	return nil
}

func checkBlocks(grid *cartesian.Grid, c gridCase) error {
	own := grid.Team().Rank()
	start, count := grid.Block(own, c.global)
	for d, size := range grid.Shape() {
		if extra := count[d] - c.global[d]/size; extra < 0 || extra > 1 || start[d]+count[d] > c.global[d] {
			return fmt.Errorf("the block at %v of shape %v is unbalanced or out of range", start, count)
		}
	}
	for _, index := range listIndexes(c.global) {
		isInside := true
		for d := range index {
			isInside = isInside && start[d] <= index[d] && index[d] < start[d]+count[d]
		}
		if owner := grid.Owner(c.global, index); isInside != (owner == own) || owner >= grid.Team().Size() {
			return fmt.Errorf("rank %d owns %v, and rank %d has the block at %v of shape %v", owner, index, own, start, count)
		}
	}
	return nil
}

func checkSub(ctx context.Context, grid *cartesian.Grid, c gridCase) error {
	sub, err := grid.Sub(ctx, c.dims...)
	if err != nil {
		return err
	}
	for rank, subCoords := range listIndexes(sub.Shape()) {
		coords := grid.Coords(grid.Team().Rank())
		for i, d := range c.dims {
			coords[d] = subCoords[i]
		}
		if translated, _ := sub.Team().Translate(rank, grid.Team()); translated != grid.Rank(coords...) {
			return fmt.Errorf("rank %d of the subgrid is rank %d, expected the one at %v", rank, translated, coords)
		}
	}
	for i, d := range c.dims {
		if _, to := sub.Shift(i, grid.Shape()[d]); c.periodic[d] != (to.Rank() == sub.Team().Rank()) {
			return fmt.Errorf("a full shift in dimension %d of the subgrid leads to rank %d", i, to.Rank())
		}
	}
	return sub.Team().Close(ctx)
}

func TestInvalidArgumentsFailOnEveryRank(t *testing.T) {
	wefttest.Run(t, 2, func(ctx context.Context, world *weft.Team) error {
		expect := func(cause error, words string) func(*cartesian.Grid, error) {
			return func(_ *cartesian.Grid, err error) {
				if !errors.Is(err, cause) || !strings.Contains(err.Error(), words) {
					t.Errorf("got error %v, expected %v with %q", err, cause, words)
				}
			}
		}
		rank := world.Rank()
		expect(weft.ErrMismatch, "rank 0 has 1 where rank 1 has 2")(cartesian.New(ctx, world, make([]int, 1+rank), nil))
		expect(weft.ErrMismatch, "rank 0 has 1 where rank 1 has 2")(cartesian.New(ctx, world, []int{1 + rank, 0}, nil))
		expect(weft.ErrMismatch, "periodic")(cartesian.New(ctx, world, []int{0}, []bool{rank == 0}))
		expect(weft.ErrInvalid, "periodic has 2")(cartesian.New(ctx, world, []int{0}, []bool{true, true}))
		expect(weft.ErrInvalid, "shape [3 0]")(cartesian.New(ctx, world, []int{3, 0}, nil))
		grid, err := cartesian.New(ctx, world, []int{0, 0}, nil)
		if err == nil {
			expect(weft.ErrMismatch, "in dims")(grid.Sub(ctx, rank))
			expect(weft.ErrInvalid, "dimension 1")(grid.Sub(ctx, 1, 1))
			expect(weft.ErrInvalid, "dimension 2")(grid.Sub(ctx, 2))
		}
		return err
	})
}
