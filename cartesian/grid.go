// Package cartesian arranges the ranks of a team as a process grid of any dimension,
// and distributes a global index space over it in blocks.
//
// Ranks are in row-major order: the last coordinate changes fastest. Like an index into a slice, a rank,
// a dimension or a list of the wrong length makes the local methods of a [Grid] panic.
package cartesian

import (
	"context"
	"fmt"
	"slices"

	"github.com/weft/weft"
)

// A Grid gives each rank of a team coordinates. It is immutable, and holds nothing that must be closed.
type Grid struct {
	team     *weft.Team
	shape    []int
	periodic []bool
}

// New is a collective that returns a grid of all the ranks of team, with shape[d] of them along dimension d.
// Where shape has 0, it chooses sizes that are as equal as possible, the largest first. Dimension d wraps
// around if periodic[d] is set, and none does if periodic is nil. Members that pass different arguments get
// [weft.ErrMismatch]. A shape that does not fit the team's size is [weft.ErrInvalid].
func New(ctx context.Context, team *weft.Team, shape []int, periodic []bool) (*Grid, error) {
	if periodic == nil {
		periodic = make([]bool, len(shape))
	}
	// Once the arguments are known to be equal, every member reaches the same result.
	err := checkEqual(ctx, team, "the lengths of shape and periodic", []int{len(shape), len(periodic)})
	if err != nil {
		return nil, err
	}
	if len(periodic) != len(shape) {
		return nil, newError(weft.ErrInvalid, "shape has %d dimensions, but periodic has %d", len(shape), len(periodic))
	}
	if err := checkEqual(ctx, team, "shape and periodic", append(slices.Clone(shape), convertFlags(periodic)...)); err != nil {
		return nil, err
	}
	shape, err = completeShape(shape, team.Size())
	if err != nil {
		return nil, err
	}
	return &Grid{team, shape, slices.Clone(periodic)}, nil
}

func newError(cause error, format string, args ...any) error {
	return fmt.Errorf("cartesian: %w: %s", cause, fmt.Sprintf(format, args...))
}

func convertFlags(flags []bool) []int {
	numbers := make([]int, len(flags))
	for i, flag := range flags {
		if flag {
			numbers[i] = 1
		}
	}
	return numbers
}

// checkEqual is a collective that fails on every member unless they all pass the same values.
func checkEqual(ctx context.Context, team *weft.Team, name string, values []int) error {
	// The maximum of the complements gives the minimum.
	extremes := make([]weft.Located[int], 0, 2*len(values))
	for _, value := range values {
		extremes = append(extremes, weft.Located[int]{Value: value, Index: team.Rank()})
		extremes = append(extremes, weft.Located[int]{Value: ^value, Index: team.Rank()})
	}
	if err := weft.Allreduce(ctx, team, extremes, extremes, weft.Max); err != nil {
		return err
	}
	for pair := range slices.Chunk(extremes, 2) {
		if highest, lowest := pair[0], pair[1]; highest.Value != ^lowest.Value {
			return newError(weft.ErrMismatch, "in %s, rank %d has %d where rank %d has %d",
				name, lowest.Index, ^lowest.Value, highest.Index, highest.Value)
		}
	}
	return nil
}

// Team returns the team whose ranks form the grid.
func (g *Grid) Team() *weft.Team { return g.team }

// Shape returns the number of ranks along each dimension.
func (g *Grid) Shape() []int { return slices.Clone(g.shape) }

// Coords returns the coordinates of a rank of the team.
func (g *Grid) Coords(rank int) []int {
	checkIndex("rank", rank, g.team.Size())
	coords := make([]int, len(g.shape))
	for d, size := range slices.Backward(g.shape) {
		coords[d], rank = rank%size, rank/size
	}
	return coords
}

// Rank returns the rank at coords. Coordinates wrap around in periodic dimensions.
// If another is outside the grid, the result is [weft.NullRank].
func (g *Grid) Rank(coords ...int) int {
	g.checkLength("coords", coords)
	rank := 0
	for d, size := range g.shape {
		coord, ok := g.move(d, 0, coords[d])
		if !ok {
			return weft.NullRank
		}
		rank = rank*size + coord
	}
	return rank
}

// move returns the coordinate that is displacement from coord in dim, and whether the grid has one.
func (g *Grid) move(dim, coord, displacement int) (int, bool) {
	size := g.shape[dim]
	if g.periodic[dim] {
		return (coord + displacement%size + size) % size, true
	}
	return coord + displacement, -coord <= displacement && displacement < size-coord
}

// Shift returns the peers from which the caller receives and to which it sends, if every rank sends to the one whose
// coordinate in dim is greater by displacement. Beyond the end of a dimension that is not periodic is the null peer.
func (g *Grid) Shift(dim, displacement int) (from, to *weft.Peer) {
	checkIndex("dimension", dim, len(g.shape))
	return g.getNeighbor(dim, -displacement), g.getNeighbor(dim, displacement)
}

func (g *Grid) getNeighbor(dim, displacement int) *weft.Peer {
	stride := 1
	for _, size := range g.shape[dim+1:] {
		stride *= size
	}
	own := g.team.Rank() / stride % g.shape[dim]
	coord, ok := g.move(dim, own, displacement)
	if !ok {
		return g.team.Peer(weft.NullRank)
	}
	return g.team.Peer(g.team.Rank() + (coord-own)*stride)
}

// Sub is a collective that returns the grid of the ranks whose coordinates differ from the caller's only in dims.
// Its dimensions are those, in the order given. It has a new team, which the caller may close.
func (g *Grid) Sub(ctx context.Context, dims ...int) (*Grid, error) {
	if err := checkEqual(ctx, g.team, "the length of dims", []int{len(dims)}); err != nil {
		return nil, err
	}
	if err := checkEqual(ctx, g.team, "dims", dims); err != nil {
		return nil, err
	}
	sub := new(Grid)
	coords, subRank := g.Coords(g.team.Rank()), 0
	for i, d := range dims {
		if d < 0 || d >= len(g.shape) || slices.Contains(dims[:i], d) {
			return nil, newError(weft.ErrInvalid, "dimension %d is repeated, or is out of range for a grid of %d", d, len(g.shape))
		}
		sub.shape, sub.periodic = append(sub.shape, g.shape[d]), append(sub.periodic, g.periodic[d])
		subRank = subRank*g.shape[d] + coords[d]
		coords[d] = 0
	}
	var err error
	sub.team, err = g.team.Split(ctx, g.Rank(coords...), subRank)
	if err != nil {
		return nil, err
	}
	return sub, nil
}

func checkIndex(name string, index, count int) {
	if index < 0 || index >= count {
		panic(fmt.Sprintf("cartesian: %s %d is out of range [0, %d)", name, index, count))
	}
}

func (g *Grid) checkLength(name string, values []int) {
	if len(values) != len(g.shape) {
		panic(fmt.Sprintf("cartesian: %s has %d dimensions, but the grid has %d", name, len(values), len(g.shape)))
	}
}
