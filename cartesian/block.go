package cartesian

import "fmt"

// Block returns a rank's part of an index space with the shape global: in each dimension d, the count[d] indexes from
// start[d] on. The counts along a dimension differ by at most 1, the larger ones first. They may be 0.
// The results suit [weft.Subarray].
func (g *Grid) Block(rank int, global []int) (start, count []int) {
	g.checkLength("global", global)
	start, count = make([]int, len(global)), make([]int, len(global))
	for d, coord := range g.Coords(rank) {
		if global[d] < 0 {
			panic(fmt.Sprintf("cartesian: dimension %d of global has negative size %d", d, global[d]))
		}
		base, longBlocks := global[d]/g.shape[d], global[d]%g.shape[d]
		start[d], count[d] = coord*base+min(coord, longBlocks), base
		if coord < longBlocks {
			count[d]++
		}
	}
	return start, count
}

// Owner returns the rank whose [Grid.Block] of global holds index.
func (g *Grid) Owner(global, index []int) int {
	g.checkLength("global", global)
	g.checkLength("index", index)
	rank := 0
	for d, size := range g.shape {
		checkIndex("index", index[d], global[d])
		base, longBlocks := global[d]/size, global[d]%size
		rank *= size
		if index[d] < longBlocks*(base+1) {
			rank += index[d] / (base + 1)
		} else {
			rank += (index[d] - longBlocks) / base
		}
	}
	return rank
}
