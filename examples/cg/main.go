// Cg solves Poisson's equation in a cube by conjugate gradients, on a 3-D grid of ranks.
//
//	weft run -n 8 ./examples/cg [-size 64]
//
// Each rank owns a block of the cube. An iteration exchanges the blocks' faces, and sums two dot products over the ranks.
// At the end rank 0 collects the blocks and compares them with a serial run. This file has all the communication.
package main

import (
	"context"
	"flag"
	"fmt"
	"io"
	"os"

	"github.com/weft/weft"
	"github.com/weft/weft/cartesian"
)

// maxSize keeps the serial run on rank 0 within a GB.
const maxSize = 256

func main() {
	size := flag.Int("size", 64, "unknowns along each side of the cube")
	flag.Usage = func() {
		fmt.Fprintln(flag.CommandLine.Output(), "Example: weft run -n 8 ./examples/cg -size 96")
		flag.PrintDefaults()
	}
	flag.Parse()

	weft.Main(func(ctx context.Context, world *weft.Team) error {
		if flag.NArg() > 0 {
			return fmt.Errorf("unexpected argument %q", flag.Arg(0))
		}
		return run(ctx, world, *size, os.Stdout)
	})
}

func run(ctx context.Context, world *weft.Team, size int, out io.Writer) error {
	if size < 1 || size > maxSize {
		return fmt.Errorf("-size is %d, but must be from 1 to %d", size, maxSize)
	}
	grid, err := cartesian.New(ctx, world, []int{0, 0, 0}, nil)
	if err != nil {
		return err
	}
	if size < grid.Shape()[0] {
		return fmt.Errorf("-size is %d, but a grid of %v ranks needs at least %d", size, grid.Shape(), grid.Shape()[0])
	}
	cube := []int{size, size, size}
	start, count := grid.Block(world.Rank(), cube)
	local := newBlock(size, start, count)

	// Outside the cube the neighbor is the null peer, so those ghost cells keep the boundary value, 0.
	var parts []weft.Part
	for dim := range cube {
		for _, direction := range []int{-1, 1} {
			from, to := grid.Shift(dim, direction)
			ghost, edge := weft.Faces(local.shape, 1, dim, direction)
			parts = append(parts, weft.RecvPart(from, local.direction, ghost), weft.SendPart(to, local.direction, edge))
		}
	}
	halo, err := weft.NewExchange(ctx, world, parts...)
	if err != nil {
		return err
	}
	updateGhosts := func() error {
		halo.Start()
		return halo.Wait(ctx)
	}
	sum := func(values []float64) error { return weft.Allreduce(ctx, world, values, values, weft.Sum) }
	iterations, err := local.solve(updateGhosts, sum)
	if err != nil {
		return err
	}

	// The blocks are zero outside their owners, so their sum is the whole solution.
	solution := local.embedSolution()
	if err := weft.Reduce(ctx, world, solution, solution, weft.Sum, 0); err != nil || world.Rank() != 0 {
		return err
	}
	fmt.Fprintf(out, "%d unknowns on a grid of %v ranks: converged in %d iterations\n", len(solution), grid.Shape(), iterations)
	if err := compareWithSerial(solution, size); err != nil {
		return err
	}
	fmt.Fprintln(out, "the solution matches a serial run")
	return nil
}
