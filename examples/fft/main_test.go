package main

import (
	"context"
	"fmt"
	"math"
	"math/cmplx"
	"strings"
	"testing"

	"gonum.org/v1/gonum/dsp/fourier"

	"github.com/weft/weft"
	"github.com/weft/weft/wefttest"
)

func getOffset(size [3]int, x, y, z int) int { return (x*size[1]+y)*size[2] + z }

func getSample(offset int) complex128 {
	return complex(math.Sin(float64(offset*offset)), math.Cos(float64(3*offset)))
}

// transformSerially transforms the whole array in place, one axis after another, with no transpose.
func transformSerially(size [3]int) []complex128 {
	values := make([]complex128, size[0]*size[1]*size[2])
	for offset := range values {
		values[offset] = getSample(offset)
	}
	for axis, stride := range []int{size[1] * size[2], size[2], 1} {
		fft, line := fourier.NewCmplxFFT(size[axis]), make([]complex128, size[axis])
		for first := range values {
			if first/stride%size[axis] != 0 {
				continue
			}
			for i := range line {
				line[i] = values[first+i*stride]
			}
			for i, coefficient := range fft.Coefficients(nil, line) {
				values[first+i*stride] = coefficient
			}
		}
	}
	return values
}

func requireSerialResult(t *testing.T, size [3]int, ranks int, opts ...weft.Option) {
	expected := transformSerially(size)
	wefttest.Run(t, ranks, func(ctx context.Context, world *weft.Team) error {
		p, err := newPlan(ctx, world, size)
		if err != nil {
			return err
		}
		for i := range p.input.values {
			index := p.input.getIndex(i)
			p.input.values[i] = getSample(getOffset(size, index[0], index[1], index[2]))
		}
		if err := p.transform(ctx); err != nil {
			return err
		}
		for i, actual := range p.output.values {
			index := p.output.getIndex(i)
			if serial := expected[getOffset(size, index[2], index[0], index[1])]; !(cmplx.Abs(actual-serial) < 1e-9) {
				return fmt.Errorf("size %v: the coefficient at (y, z, x) = %v is %v, expected %v", size, index, actual, serial)
			}
		}
		total := []int{len(p.output.values)}
		if err := weft.Allreduce(ctx, world, total, total, weft.Sum); err != nil || total[0] == len(expected) {
			return err
		}
		return fmt.Errorf("size %v: the ranks have %d coefficients, expected %d", size, total[0], len(expected))
	}, opts...)
}

func TestTransformMatchesSerialRun(t *testing.T) {
	for ranks := 1; ranks <= 9; ranks++ {
		// With over 6 ranks along an axis, some pencils are empty.
		requireSerialResult(t, [3]int{6, 10, 7}, ranks)
	}
	// These blocks are long enough to be sent without staging.
	requireSerialResult(t, [3]int{48, 40, 45}, 4)
	requireSerialResult(t, [3]int{48, 40, 45}, 4, weft.WithTransport("tcp"))
}

func TestRun(t *testing.T) {
	var out strings.Builder
	wefttest.Run(t, 4, func(ctx context.Context, world *weft.Team) error { return run(ctx, world, 12, &out) })
	if !strings.HasPrefix(out.String(), "12^3 points, 4 ranks") {
		t.Errorf("the output is %q", &out)
	}
}
