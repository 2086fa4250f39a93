package main

import (
	"fmt"
	"math"
	"slices"
)

// tolerance is the norm of the residual, relative to that of the right-hand side, at which the solver stops.
const tolerance = 1e-10

// A block is a part of a cube of size^3 unknowns: in each dimension, count of them from start on.
type block struct {
	size         int
	start, count []int
	// The vectors have shape, which includes a ghost layer. The ghost cells are zero in all but direction.
	shape                                  []int
	solution, residual, direction, product []float64
}

// newBlock returns a block whose solution is zero, so that its residual is the right-hand side.
func newBlock(size int, start, count []int) *block {
	b := &block{size: size, start: start, count: count, shape: []int{count[0] + 2, count[1] + 2, count[2] + 2}}
	for _, vector := range []*[]float64{&b.solution, &b.residual, &b.direction, &b.product} {
		*vector = make([]float64, b.shape[0]*b.shape[1]*b.shape[2])
	}
	for first, global := range b.rows {
		for i := range count[2] {
			b.residual[first+i] = getSource(size, global+i)
		}
	}
	copy(b.direction, b.residual)
	return b
}

// getSource returns the right-hand side at an index of the cube: a smooth peak, off center in every dimension.
func getSource(size, index int) float64 {
	offset := func(i int, center float64) float64 { return float64(i+1)/float64(size+1) - center }
	z, y, x := offset(index/size/size, 0.3), offset(index/size%size, 0.45), offset(index%size, 0.6)
	return math.Exp(-20 * (x*x + y*y + z*z))
}

// rows yields the index of the first cell of each interior row: in the block's vectors, and in the cube.
func (b *block) rows(yield func(first, global int) bool) {
	for z := range b.count[0] {
		for y := range b.count[1] {
			if !yield(((z+1)*b.shape[1]+y+1)*b.shape[2]+1, ((b.start[0]+z)*b.size+b.start[1]+y)*b.size+b.start[2]) {
				return
			}
		}
	}
}

// solve runs conjugate gradients. updateGhosts fills the ghost cells of b.direction, and sum adds up values over all blocks.
func (b *block) solve(updateGhosts func() error, sum func(values []float64) error) (iterations int, err error) {
	total := make([]float64, 1)
	dot := func(u, v []float64) float64 {
		total[0] = 0
		for first := range b.rows {
			for i := first; i < first+b.count[2]; i++ {
				total[0] += u[i] * v[i]
			}
		}
		if err == nil {
			err = sum(total)
		}
		return total[0]
	}
	squaredNorm := dot(b.residual, b.residual)
	for target := squaredNorm * tolerance * tolerance; squaredNorm > target && err == nil; iterations++ {
		if iterations > 20*b.size {
			return iterations, fmt.Errorf("no convergence in %d iterations", iterations)
		}
		err = updateGhosts()
		b.applyLaplacian()
		step := squaredNorm / dot(b.direction, b.product)
		b.combine(b.solution, b.solution, step, b.direction)
		b.combine(b.residual, b.residual, -step, b.product)
		previous := squaredNorm
		squaredNorm = dot(b.residual, b.residual)
		b.combine(b.direction, b.residual, squaredNorm/previous, b.direction)
	}
	return iterations, err
}

// applyLaplacian sets product to the negative Laplacian of direction, by the seven-point stencil.
func (b *block) applyLaplacian() {
	u, row, plane := b.direction, b.shape[2], b.shape[1]*b.shape[2]
	for first := range b.rows {
		for i := first; i < first+b.count[2]; i++ {
			b.product[i] = 6*u[i] - u[i-1] - u[i+1] - u[i-row] - u[i+row] - u[i-plane] - u[i+plane]
		}
	}
}

// combine sets the interior of dst to u + scale*v.
func (b *block) combine(dst, u []float64, scale float64, v []float64) {
	for first := range b.rows {
		for i := first; i < first+b.count[2]; i++ {
			dst[i] = u[i] + scale*v[i]
		}
	}
}

// embedSolution returns a cube that has the block's solution, and zero elsewhere.
func (b *block) embedSolution() []float64 {
	cube := make([]float64, b.size*b.size*b.size)
	for first, global := range b.rows {
		copy(cube[global:], b.solution[first:first+b.count[2]])
	}
	return cube
}

// compareWithSerial allows for rounding, since the two runs add up their dot products in different orders.
func compareWithSerial(solution []float64, size int) error {
	whole := newBlock(size, []int{0, 0, 0}, []int{size, size, size})
	if _, err := whole.solve(func() error { return nil }, func([]float64) error { return nil }); err != nil {
		return err
	}
	expected := whole.embedSolution()
	maxDifference := 100 * tolerance * slices.Max(expected)
	for i := range expected {
		if difference := math.Abs(solution[i] - expected[i]); difference > maxDifference || math.IsNaN(difference) {
			return fmt.Errorf("unknown %d is %g, but %g in a serial run", i, solution[i], expected[i])
		}
	}
	return nil
}
