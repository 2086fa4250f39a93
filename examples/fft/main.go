// Fft computes a 3-D fast Fourier transform of an array that is distributed over the ranks in pencils.
//
//	go build -C examples/fft && weft run -n 4 examples/fft/fft [-size 64]
//
// Each rank transforms the one axis that it has whole with Gonum. Between axes, the ranks of each row or column of the
// process grid transpose their pencils with one AlltoallLayout. The input is a plane wave, whose transform is a single peak.
package main

import (
	"context"
	"flag"
	"fmt"
	"io"
	"math"
	"math/cmplx"
	"os"
	"time"

	"github.com/weft/weft"
)

func main() {
	size := flag.Int("size", 64, "points along each axis")
	flag.Usage = func() {
		fmt.Fprintln(flag.CommandLine.Output(), "Example: weft run -n 4 ./fft -size 128")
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
	const xFrequency, yFrequency, zFrequency = 1, 2, 3
	const maxSize, tolerance = 1 << 12, 1e-10
	if size <= zFrequency || size > maxSize {
		return fmt.Errorf("-size is %d, but must be from %d to %d", size, zFrequency+1, maxSize)
	}
	p, err := newPlan(ctx, world, [3]int{size, size, size})
	if err != nil {
		return err
	}
	for i := range p.input.values {
		index := p.input.getIndex(i)
		cycles := float64(xFrequency*index[0]+yFrequency*index[1]+zFrequency*index[2]) / float64(size)
		p.input.values[i] = cmplx.Rect(1/math.Pow(float64(size), 3), 2*math.Pi*cycles)
	}
	start := time.Now()
	if err := p.transform(ctx); err != nil {
		return err
	}
	seconds, maxError := time.Since(start).Seconds(), 0.0
	for i, value := range p.output.values {
		if p.output.getIndex(i) == [3]int{yFrequency, zFrequency, xFrequency} {
			value--
		}
		maxError = max(maxError, cmplx.Abs(value))
	}
	worst := []float64{seconds, maxError}
	if err := weft.Allreduce(ctx, world, worst, worst, weft.Max); err != nil {
		return err
	}
	if world.Rank() == 0 {
		fmt.Fprintf(out, "%d^3 points, %d ranks: %.3f s, largest error %.1e\n", size, world.Size(), worst[0], worst[1])
	}
	if !(worst[1] <= tolerance) {
		return fmt.Errorf("the error %g is over the tolerance of %g", worst[1], tolerance)
	}
	return nil
}
