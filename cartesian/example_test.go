package cartesian_test

import (
	"context"
	"fmt"
	"slices"

	"github.com/weft/weft"
	"github.com/weft/weft/cartesian"
)

// This is a halo exchange on a cylinder: the second dimension wraps around, and the first has null peers at its ends.
func ExampleGrid_Shift() {
	weft.Main(func(ctx context.Context, world *weft.Team) error {
		grid, err := cartesian.New(ctx, world, []int{0, 0}, []bool{false, true})
		if err != nil {
			return err
		}
		_, count := grid.Block(world.Rank(), []int{2, 3})
		shape := []int{count[0] + 2, count[1] + 2}
		field := make([]int, shape[0]*shape[1])
		for i := range count[0] * count[1] {
			field[(1+i/count[1])*shape[1]+1+i%count[1]] = i + 1
		}

		var requests []weft.Request
		for dim := range shape {
			for _, direction := range []int{-1, 1} {
				from, to := grid.Shift(dim, direction)
				ghost, edge := weft.Faces(shape, 1, dim, direction)
				requests = append(requests, weft.StartRecvLayout(from, 0, field, ghost), weft.StartSendLayout(to, 0, field, edge))
			}
		}
		err = weft.WaitAll(ctx, requests...)
		for row := range slices.Chunk(field, shape[1]) {
			fmt.Println(row)
		}
		return err
	})
	// Output:
	// [0 0 0 0 0]
	// [3 1 2 3 1]
	// [6 4 5 6 4]
	// [0 0 0 0 0]
}
