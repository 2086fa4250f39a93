// Heat simulates a metal plate on a spiral heating coil, and draws it.
//
//	weft run -n 4 ./examples/heat [-size 512] [-steps 2000] [-o heat.png]
//
// Each rank owns a strip of the plate's rows. A cell's next temperature depends on its four
// neighbors, so at every step a rank exchanges its boundary rows with the ranks above and below.
// At the end rank 0 collects the strips and compares them with a serial run.
package main

import (
	"context"
	"flag"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/weft/weft"
)

type settings struct {
	size, steps int
	output      string
}

// maxSize keeps the whole plate, which rank 0 holds several copies of, within a few GB.
const maxSize = 8192

func main() {
	var s settings
	flag.IntVar(&s.size, "size", 512, "cells along each side of the plate")
	flag.IntVar(&s.steps, "steps", 2000, "time steps")
	flag.StringVar(&s.output, "o", "heat.png", "PNG file to write; empty for none")
	flag.Usage = func() {
		fmt.Fprintln(flag.CommandLine.Output(), "Example: weft run -n 4 ./examples/heat -size 1024 -o plate.png")
		flag.PrintDefaults()
	}
	flag.Parse()

	weft.Main(func(ctx context.Context, world *weft.Team) error {
		if flag.NArg() > 0 {
			return fmt.Errorf("unexpected argument %q", flag.Arg(0))
		}
		return run(ctx, world, s, os.Stdout)
	})
}

func run(ctx context.Context, world *weft.Team, s settings, out io.Writer) error {
	if s.size < 1 || s.size > maxSize {
		return fmt.Errorf("-size is %d, but must be from 1 to %d", s.size, maxSize)
	}
	if s.steps < 1 {
		return fmt.Errorf("-steps is %d, but must be at least 1", s.steps)
	}
	if world.Rank() != 0 {
		out = io.Discard
	}

	// With more ranks than rows, the extra ranks stay out of the team.
	color := 0
	if world.Rank() >= s.size {
		color = -1
	}
	team, err := world.Split(ctx, color, world.Rank())
	if team == nil {
		return err
	}

	fmt.Fprintf(out, "plate %d x %d, steps %d, ranks %d\n", s.size, s.size, s.steps, team.Size())
	local := newStrip(s.size, s.size*team.Rank()/team.Size(), s.size*(team.Rank()+1)/team.Size())
	if err := team.Barrier(ctx); err != nil {
		return err
	}
	watch := &stopwatch{origin: time.Now()}
	if err := solve(ctx, team, local, s.steps, watch, out); err != nil {
		return err
	}
	plate, err := gatherPlate(ctx, team, local, watch)
	if err != nil {
		return err
	}
	if err := watch.report(ctx, team, out); err != nil {
		return err
	}
	if err := team.Close(ctx); err != nil || world.Rank() != 0 {
		return err
	}

	if err := compareWithSerial(plate, s); err != nil {
		return err
	}
	fmt.Fprintln(out, "every cell matches a serial run")
	if s.output == "" {
		return nil
	}
	if err := writeImage(s.output, plate, s.size); err != nil {
		return err
	}
	fmt.Fprintln(out, "wrote", s.output)
	return nil
}

// solve advances this rank's strip through all time steps.
func solve(ctx context.Context, team *weft.Team, local *strip, steps int, watch *stopwatch, out io.Writer) error {
	for step := 1; step <= steps; step++ {
		if err := advance(ctx, team, local, watch); err != nil {
			return err
		}
		if tenths := step * 10 / steps; tenths > (step-1)*10/steps {
			hottest := []float64{slices.Max(local.cells())}
			watch.start()
			if err := weft.Allreduce(ctx, team, hottest, hottest, weft.Max); err != nil {
				return err
			}
			watch.stop()
			fmt.Fprintf(out, "[%-10s] step %6d, hottest point %6.1f degrees above ambient\n",
				strings.Repeat("#", tenths), step, hottest[0])
		}
	}
	return nil
}

const (
	haloTag weft.Tag = iota
	stripTag
)

// advance performs one time step. The interior rows need no halo, so computing them overlaps the exchange.
func advance(ctx context.Context, team *weft.Team, s *strip, watch *stopwatch) error {
	requests := make([]weft.Request, 0, 4)
	startExchange := func(neighbor, edge, halo int) {
		if neighbor >= 0 && neighbor < team.Size() {
			peer := team.Peer(neighbor)
			requests = append(requests, weft.StartRecv(peer, haloTag, s.row(halo)), weft.StartSend(peer, haloTag, s.row(edge)))
		}
	}
	watch.start()
	startExchange(team.Rank()-1, 0, -1)
	startExchange(team.Rank()+1, s.rows-1, s.rows)
	watch.stop()

	s.compute(1, s.rows-1)
	watch.start()
	if err := weft.WaitAll(ctx, requests...); err != nil {
		return err
	}
	watch.stop()
	s.compute(0, 1)
	s.compute(s.rows-1, s.rows)
	s.commit()
	return nil
}

// gatherPlate returns the whole plate on rank 0, and nil on the others.
func gatherPlate(ctx context.Context, team *weft.Team, s *strip, watch *stopwatch) ([]float64, error) {
	defer watch.stop()
	if team.Rank() != 0 {
		watch.start()
		return nil, weft.Send(ctx, team.Peer(0), stripTag, s.cells())
	}
	plate := append(make([]float64, 0, s.columns*s.columns), s.cells()...)
	watch.start()
	for rank := 1; rank < team.Size(); rank++ {
		var err error
		if plate, _, err = weft.RecvAppend(ctx, team.Peer(rank), stripTag, plate); err != nil {
			return nil, err
		}
	}
	return plate, nil
}

// compareWithSerial requires bitwise equality, since both runs apply the same arithmetic to each cell.
func compareWithSerial(plate []float64, s settings) error {
	whole := newStrip(s.size, 0, s.size)
	for range s.steps {
		whole.compute(0, s.size)
		whole.commit()
	}
	for i, expected := range whole.cells() {
		if plate[i] != expected {
			return fmt.Errorf("row %d, column %d is %g, but %g in a serial run", i/s.size, i%s.size, plate[i], expected)
		}
	}
	return nil
}
