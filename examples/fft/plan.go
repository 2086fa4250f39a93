package main

import (
	"context"
	"slices"

	"gonum.org/v1/gonum/dsp/fourier"

	"github.com/weft/weft"
	"github.com/weft/weft/cartesian"
)

// A pencil is a rank's block of the array, stored in row-major order. It has the whole of its last axis.
type pencil struct {
	start, shape [3]int
	values       []complex128
	fft          *fourier.CmplxFFT
}

func newPencil(start, shape [3]int) *pencil {
	return &pencil{start, shape, make([]complex128, shape[0]*shape[1]*shape[2]), fourier.NewCmplxFFT(shape[2])}
}

// getIndex returns the global index of values[i], in the pencil's order of axes.
func (p *pencil) getIndex(i int) [3]int {
	row := i / p.shape[2]
	return [3]int{p.start[0] + row/p.shape[1], p.start[1] + row%p.shape[1], i % p.shape[2]}
}

func (p *pencil) transformRows() {
	for row := range slices.Chunk(p.values, p.shape[2]) {
		p.fft.Coefficients(row, row)
	}
}

// A transpose turns pencils with the axes (a, b, c) into pencils with the axes (c, a, b).
// The ranks that divide b among themselves divide c instead.
type transpose struct {
	team     *weft.Team
	dst, src *pencil
	to, from []weft.Layout
}

// newTranspose returns the transpose of src, whose axis b has bSize indexes and is distributed over line.
func newTranspose(line *cartesian.Grid, src *pencil, bSize int) transpose {
	team, aCount, cSize := line.Team(), src.shape[0], src.shape[2]
	ownStart, ownCount := line.Block(team.Rank(), []int{cSize})
	t := transpose{team: team, src: src, dst: newPencil([3]int{ownStart[0], src.start[0], 0}, [3]int{ownCount[0], aCount, bSize})}
	for rank := range team.Size() {
		cStart, cCount := line.Block(rank, []int{cSize})
		t.from = append(t.from, weft.Subarray(src.shape[:], []int{0, 0, cStart[0]}, []int{aCount, src.shape[1], cCount[0]}))
		// Elements arrive in the sender's order of axes, and the strides put them in the receiver's.
		bStart, bCount := line.Block(rank, []int{bSize})
		t.to = append(t.to, weft.Strided(bStart[0], weft.Dim{Count: aCount, Stride: bSize},
			weft.Dim{Count: bCount[0], Stride: 1}, weft.Dim{Count: ownCount[0], Stride: aCount * bSize}))
	}
	return t
}

// A plan is the forward transform of an array that is distributed over a 2-D process grid.
type plan struct {
	// input has the axes (x, y, z), and output the axes (y, z, x).
	input, output *pencil
	transposes    []transpose
}

// newPlan is a collective. size has the array's extents along x, y and z.
func newPlan(ctx context.Context, team *weft.Team, size [3]int) (*plan, error) {
	grid, err := cartesian.New(ctx, team, []int{0, 0}, nil)
	if err != nil {
		return nil, err
	}
	start, count := grid.Block(team.Rank(), size[:2])
	input := newPencil([3]int{start[0], start[1], 0}, [3]int{count[0], count[1], size[2]})
	p := &plan{input: input, output: input}
	for _, axis := range []int{1, 0} {
		line, err := grid.Sub(ctx, axis)
		if err != nil {
			return nil, err
		}
		t := newTranspose(line, p.output, size[axis])
		p.transposes, p.output = append(p.transposes, t), t.dst
	}
	return p, nil
}

// transform is a collective that sets the output. It overwrites the input.
func (p *plan) transform(ctx context.Context) error {
	p.input.transformRows()
	for _, t := range p.transposes {
		if err := weft.AlltoallLayout(ctx, t.team, t.dst.values, t.to, t.src.values, t.from); err != nil {
			return err
		}
		t.dst.transformRows()
	}
	return nil
}
