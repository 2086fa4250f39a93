package weft_test

import (
	"slices"
	"sync"
	"testing"

	"pgregory.net/rapid"

	"github.com/weft/weft"
	"github.com/weft/weft/cartesian"
)

// An exchangeSelection is a layout, with the indexes that it selects.
type exchangeSelection struct {
	layout  weft.Layout
	indexes []int
}

// drawExchangeSelection selects rows*columns distinct elements, from start on. It returns the index after the last.
func drawExchangeSelection(t *rapid.T, start, rows, columns int) (s exchangeSelection, end int) {
	kind := rapid.SampledFrom([]string{"contiguous", "rows", "cells", "transposed", "indexed", "vector"}).Draw(t, "kind")
	first, pitch, stride := start, columns+1, 1
	switch kind {
	case "contiguous":
		pitch = columns
	case "cells":
		pitch, stride = 2*columns+1, 2
	case "transposed":
		pitch, stride = 1, rows
	case "indexed":
		first, pitch = start+max(rows-1, 0)*pitch, -pitch
	}
	var rowStarts []int
	var spans []weft.Span
	for row := range rows {
		rowStarts, spans = append(rowStarts, first+row*pitch), append(spans, weft.Span{Index: first + row*pitch, Len: columns})
		for column := range columns {
			s.indexes = append(s.indexes, first+row*pitch+column*stride)
		}
	}
	switch kind {
	case "indexed":
		s.layout = weft.Indexed(columns, rowStarts...)
	case "vector":
		s.layout = weft.Vector(spans...)
	default:
		s.layout = weft.Strided(first, weft.Dim{Count: rows, Stride: pitch}, weft.Dim{Count: columns, Stride: stride})
	}
	return s, slices.Max(append([]int{start}, s.indexes...)) + 1
}

// An exchangeEdge is a send and its receive. from or to may be NullRank.
type exchangeEdge struct {
	from, to int
	src, dst exchangeSelection
	// readySteps has a bit for each step in which the send is marked ready.
	readySteps int
}

// An exchangeGraph is an exchange of a whole team. Each rank has a source and a destination slice of length elements.
type exchangeGraph struct {
	edges        []exchangeEdge
	length       int
	isRegistered []bool
}

const exchangeSteps = 4

func drawExchangeGraph(t *rapid.T, ranks int) (g exchangeGraph) {
	drawRank := func() int {
		if rank := rapid.IntRange(0, 4*ranks).Draw(t, "rank"); rank < 4*ranks {
			return rank % ranks
		}
		return weft.NullRank
	}
	free := map[int]int{}
	for i := range 4 * ranks {
		e := exchangeEdge{from: drawRank(), to: drawRank(), readySteps: rapid.IntRange(0, 1<<exchangeSteps-1).Draw(t, "ready")}
		rows, columns := rapid.IntRange(0, 12).Draw(t, "rows"), rapid.IntRange(0, 12).Draw(t, "columns")
		if i < 2 {
			// These are long enough for a single copy, and for a put from the slice itself.
			e.from, e.to, rows, columns = i%ranks, (i+1)%ranks, 65, 512
		}
		var srcEnd int
		e.src, srcEnd = drawExchangeSelection(t, rapid.IntRange(0, 9).Draw(t, "start"), rows, columns)
		if rapid.Bool().Draw(t, "reshape") {
			rows, columns = columns, rows
		}
		e.dst, free[e.to] = drawExchangeSelection(t, free[e.to], rows, columns)
		g.edges, g.length = append(g.edges, e), max(g.length, srcEnd, free[e.to])
	}
	g.edges = rapid.Permutation(g.edges).Draw(t, "order")
	g.isRegistered = rapid.SliceOfN(rapid.Bool(), ranks, ranks).Draw(t, "registered")
	return g
}

func getExchangeValue(rank, step, index int) float64 { return float64(1 + index<<8 + rank<<4 + step) }

func makeSlice[T any](r rank, length int, isRegistered bool) []T {
	if isRegistered {
		return requireValue(weft.Make[T](r.Endpoint(), length))
	}
	return make([]T, length)
}

func (g exchangeGraph) run(r rank) {
	src, dst := makeSlice[float64](r, g.length, g.isRegistered[r.Rank()]), make([]float64, g.length)
	var parts []weft.Part
	readySteps := map[int]int{}
	for _, e := range g.edges {
		if e.from == r.Rank() {
			readySteps[len(parts)] = e.readySteps
			parts = append(parts, weft.SendPart(r.Peer(e.to), src, e.src.layout))
		}
		if e.to == r.Rank() {
			parts = append(parts, weft.RecvPart(r.Peer(e.from), dst, e.dst.layout))
		}
	}
	exchange := requireValue(weft.NewExchange(r.ctx, r.Team, parts...))
	expected := make([]float64, g.length)
	for step := range exchangeSteps {
		for i := range src {
			src[i] = getExchangeValue(r.Rank(), step, i)
		}
		var workers sync.WaitGroup
		for index, steps := range readySteps {
			if steps>>step&1 != 0 {
				workers.Go(func() { exchange.Ready(index) })
			}
		}
		workers.Wait()
		require(slices.Equal(dst, expected), "step %d: dst has changed before Start", step)
		exchange.Start()
		requireNoError(exchange.Wait(r.ctx))
		for _, e := range g.edges {
			for i := 0; e.to == r.Rank() && e.from != weft.NullRank && i < len(e.dst.indexes); i++ {
				expected[e.dst.indexes[i]] = getExchangeValue(e.from, step, e.src.indexes[i])
			}
		}
		require(slices.Equal(dst, expected), "step %d: dst differs from the serial reference", step)
	}
	requireNoError(exchange.Close())
}

// A haloTrial is a halo exchange of blocks with one shape, on a grid with a dimension for each of its.
type haloTrial struct {
	interior []int
	periodic []bool
	width    int
	// gridShape has 0 for a dimension that package cartesian chooses.
	gridShape []int
}

func drawHaloTrial(t *rapid.T) haloTrial {
	dims, width := rapid.SampledFrom([]int{3, 3, 2, 1, 4}).Draw(t, "dims"), rapid.IntRange(1, 2).Draw(t, "width")
	sides := rapid.SampledFrom([]int{9, 8, 3, 2})
	interior := rapid.SliceOfN(sides, dims, dims).Draw(t, "interior")
	return haloTrial{interior, rapid.SliceOfN(rapid.Bool(), dims, dims).Draw(t, "periodic"), width, make([]int, dims)}
}

// findOwner returns the rank and the index of the interior cell that the cell with an index holds after an exchange.
func (h haloTrial) findOwner(grid *cartesian.Grid, index int) (rank, ownerIndex int) {
	coords, ghostDims := grid.Coords(grid.Team().Rank()), 0
	for d, rest, stride := len(coords)-1, index, 1; d >= 0; d-- {
		side := h.interior[d] + 2*h.width
		position, step := rest%side, 0
		if position < h.width {
			step = -1
		} else if position >= side-h.width {
			step = 1
		}
		coords[d], ghostDims = coords[d]+step, ghostDims+step*step
		ownerIndex += (position - step*h.interior[d]) * stride
		rest, stride = rest/side, stride*side
	}
	if rank = grid.Rank(coords...); rank == weft.NullRank || ghostDims > 1 {
		return grid.Team().Rank(), index
	}
	return rank, ownerIndex
}

func runHaloTrial[T float32 | float64](r rank, h haloTrial) {
	grid := requireValue(cartesian.New(r.ctx, r.Team, h.gridShape, h.periodic))
	shape, length := slices.Clone(h.interior), 1
	for d := range shape {
		shape[d] += 2 * h.width
		length *= shape[d]
	}
	cells := make([]T, length)
	var parts []weft.Part
	for dim := range shape {
		for _, direction := range []int{-1, 1} {
			from, to := grid.Shift(dim, direction)
			ghost, edge := weft.Faces(shape, h.width, dim, direction)
			parts = append(parts, weft.RecvPart(from, cells, ghost), weft.SendPart(to, cells, edge))
		}
	}
	exchange := requireValue(weft.NewExchange(r.ctx, r.Team, parts...))
	owners := make([][2]int, length)
	for i := range owners {
		owners[i][0], owners[i][1] = h.findOwner(grid, i)
	}
	for step := range 4 {
		for i := range cells {
			cells[i] = T(getExchangeValue(r.Rank(), step, i))
		}
		if step == 2 {
			exchange.Ready(len(parts) - 1)
		}
		exchange.Start()
		requireNoError(exchange.Wait(r.ctx))
		for i, owner := range owners {
			if expected := T(getExchangeValue(owner[0], step, owner[1])); cells[i] != expected {
				require(false, "%+v, step %d: cell %d is %v, expected %v", h, step, i, cells[i], expected)
			}
		}
	}
}

func compareExchangesWithReference(t *testing.T, rounds int) {
	var placements [][]int
	for ranks := 1; ranks <= 9; ranks++ {
		placements = append(placements, make([]int, ranks))
	}
	runOnPlacements(t, placements, func(t *testing.T, hosts []int, seed int, transport weft.Option) {
		for round := range rounds {
			graph := rapid.Custom(func(t *rapid.T) exchangeGraph { return drawExchangeGraph(t, len(hosts)) }).Example(seed + 100*round)
			halos := rapid.SliceOfN(rapid.Custom(drawHaloTrial), 2, 2).Example(seed + 100*round)
			runRanks(t, len(hosts), func(r rank) {
				graph.run(r)
				runHaloTrial[float64](r, halos[0])
				runHaloTrial[float32](r, halos[1])
			}, transport)
		}
	})
}

func TestExchangesMatchASerialReference(t *testing.T) { compareExchangesWithReference(t, 1) }

// Two of these faces have enough scattered cells for Start to unpack them while it packs. A rank at the end of a grid that
// is not periodic has one such face, and 3 cells of float64 are too wide to be fused.
func TestLongScatteredFacesMatchASerialReference(t *testing.T) {
	runOnTransports(t, []int{2, 3}, func(r rank) {
		shape := []int{1, 1, r.Size()}
		runHaloTrial[float64](r, haloTrial{[]int{97, 85, 2}, []bool{false, false, true}, 1, shape})
		runHaloTrial[float32](r, haloTrial{[]int{83, 101, 2}, []bool{false, false, false}, 1, shape})
		runHaloTrial[float64](r, haloTrial{[]int{85, 97, 3}, []bool{false, false, true}, 3, shape})
	})
}
