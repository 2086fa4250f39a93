package weft_test

import (
	"math/rand/v2"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/weft/weft"
)

// cell has 12 bytes, so that chunks end inside elements.
type cell [3]int32

var allTeamSizes = []int{1, 2, 3, 4, 5, 6, 7, 8, 9}

// A selection is a layout with the indexes that it selects.
type selection struct {
	layout  weft.Layout
	indexes []int
}

// drawSelection returns count distinct indexes from first to first+3*count, in one of the shapes that have a code path.
func drawSelection(random *rand.Rand, first, count int) selection {
	run := []int{1, 2, 3, 16, count / 2}[random.IntN(5)]
	if run == 0 || count%run != 0 {
		run = 1
	}
	rows, indexes := count/run, make([]int, count)
	fill := func(l weft.Layout, getIndex func(row, column int) int) selection {
		for i := range indexes {
			indexes[i] = first + getIndex(i/run, i%run)
		}
		return selection{l, indexes}
	}
	switch kind := random.IntN(7); {
	case kind == 0:
		return fill(weft.Vector(weft.Span{Index: first, Len: count}), func(row, column int) int { return row*run + column })
	case kind == 1:
		transposed := weft.Strided(first, weft.Dim{Count: rows, Stride: 1}, weft.Dim{Count: run, Stride: rows})
		return fill(transposed, func(row, column int) int { return row + column*rows })
	case kind == 2:
		reflected := weft.Strided(first+2*count, weft.Dim{Count: rows, Stride: -2 * run}, weft.Dim{Count: run, Stride: 1})
		return fill(reflected, func(row, column int) int { return 2*count - 2*run*row + column })
	case kind < 5:
		strided := weft.Strided(first, weft.Dim{Count: rows, Stride: run + 1}, weft.Dim{Count: run, Stride: 1})
		return fill(strided, func(row, column int) int { return row*(run+1) + column })
	}
	starts, spans := random.Perm(2 * rows)[:rows], make([]weft.Span, rows)
	for row := range starts {
		starts[row] = first + starts[row]*run
		spans[row] = weft.Span{Index: starts[row], Len: run}
	}
	listed := []weft.Layout{weft.Indexed(run, starts...), weft.Vector(spans...)}[random.IntN(2)]
	return fill(listed, func(row, column int) int { return starts[row] - first + column })
}

// side is a slice with a disjoint block for each count.
type side struct {
	cells   []cell
	layouts []weft.Layout
	indexes [][]int
}

// drawSide displaces the blocks in any order, or interleaves them.
func drawSide(random *rand.Rand, counts ...int) side {
	s := side{layouts: make([]weft.Layout, len(counts)), indexes: make([][]int, len(counts))}
	length, isInterleaved := 0, len(counts) > 1 && random.IntN(3) == 0
	for _, block := range random.Perm(len(counts)) {
		if isInterleaved {
			s.layouts[block] = weft.Strided(block, weft.Dim{Count: counts[block], Stride: len(counts)})
			for i := range counts[block] {
				s.indexes[block] = append(s.indexes[block], block+i*len(counts))
			}
			length = max(length, counts[block]*len(counts))
			continue
		}
		drawn := drawSelection(random, length, counts[block])
		s.layouts[block], s.indexes[block] = drawn.layout, drawn.indexes
		length += 3*counts[block] + 1
	}
	s.cells = make([]cell, length)
	return s
}

// fill writes the serial reference of a block: each element names its sender, its receiver and its position.
func (s side) fill(cells []cell, block, from, to int) {
	for i, index := range s.indexes[block] {
		cells[index] = cell{int32(from + 1), int32(to), int32(i)}
	}
}

type layoutTrial struct {
	Seed             uint64
	MaxCount, Root   int
	Started, Aliased bool
}

// The counts are on both sides of the limits of one frame, of the eager protocol and of staging, and reach several chunks.
var (
	shortLayoutCounts = []int{0, 1, 2, 48, 672, 688}
	longLayoutCounts  = []int{5456, 5472, 10912, 10928, 24000}
)

func drawLayoutTrial(seed, ranks int, counts []int) layoutTrial {
	return rapid.Custom(func(t *rapid.T) layoutTrial {
		return layoutTrial{
			rapid.Uint64().Draw(t, "seed"), counts[seed%len(counts)], rapid.IntRange(0, ranks-1).Draw(t, "root"),
			rapid.Bool().Draw(t, "started"), rapid.Bool().Draw(t, "aliased"),
		}
	}).Example(seed)
}

func (c layoutTrial) newRandom(rank int) *rand.Rand {
	return rand.New(rand.NewPCG(c.Seed, uint64(rank)))
}

// getCount returns the length of the block from one rank to another. Only a few are long.
func (c layoutTrial) getCount(from, to int) int {
	if from == c.Root || (from+to)%7 == 1 {
		return c.MaxCount
	}
	return min(c.MaxCount, (from*5+to*3)%4*16)
}

func (c layoutTrial) run(r rank, start func() weft.Request, call func() error) {
	if c.Started {
		requireValue(start().Wait(r.ctx))
	} else {
		requireNoError(call())
	}
}

func TestLayoutMessagesAgainstSerial(t *testing.T) {
	counts := slices.Concat(shortLayoutCounts, longLayoutCounts)
	runOnTransports(t, allTeamSizes, func(r rank) {
		for seed := range 2 + 60/r.Size()/r.Size() {
			c := drawLayoutTrial(r.Size()*100+seed, r.Size(), counts)
			random := c.newRandom(r.Rank())
			// The destination may be longer than the message.
			src, dst := drawSide(random, c.MaxCount), drawSide(random, c.MaxCount+16*random.IntN(2))
			dst.indexes[0] = dst.indexes[0][:c.MaxCount]
			expected := slices.Clone(dst.cells)
			src.fill(src.cells, 0, r.Rank(), 0)
			dst.fill(expected, 0, r.previous.Rank(), 0)
			var status weft.Status
			if c.Started {
				receive := weft.StartRecvLayout(r.Any(), weft.Tag(seed), dst.cells, dst.layouts[0])
				requireNoError(weft.SendLayout(r.ctx, r.next, weft.Tag(seed), src.cells, src.layouts[0]))
				status = requireValue(receive.Wait(r.ctx))
			} else {
				send := weft.StartSendLayout(r.next, weft.Tag(seed), src.cells, src.layouts[0])
				if c.Aliased {
					requireValue(weft.Probe[cell](r.ctx, r.previous, weft.Tag(seed)))
				}
				status = requireValue(weft.RecvLayout(r.ctx, r.previous, weft.Tag(seed), dst.cells, dst.layouts[0]))
				requireValue(send.Wait(r.ctx))
			}
			require(status.Len == c.MaxCount && status.From == r.previous.Rank(), "%+v: got %+v", c, status)
			require(slices.Equal(dst.cells, expected), "%+v: the destination differs", c)
		}
	})
}

func TestLayoutCollectivesAgainstSerial(t *testing.T) {
	checks := []func(rank, layoutTrial){checkBroadcastLayout, checkGatherLayout, checkScatterLayout, checkAllgatherLayout,
		checkAlltoallLayout, checkAlltoallSparse}
	runOnTransports(t, allTeamSizes, func(r rank) {
		// The later calls use the workspace, where there is one.
		for round, counts := range [][]int{shortLayoutCounts, longLayoutCounts[2:], shortLayoutCounts} {
			if round == 1 && r.Size() == 2 {
				r.warmUp()
			}
			for i, check := range checks {
				check(r, drawLayoutTrial(r.Size()*101+round*10+i, r.Size(), counts))
			}
		}
	})
}

func (r rank) listCounts(getCount func(other int) int) []int {
	counts := make([]int, r.Size())
	for other := range counts {
		counts[other] = getCount(other)
	}
	return counts
}

func checkBroadcastLayout(r rank, c layoutTrial) {
	buf := drawSide(c.newRandom(r.Rank()), c.MaxCount)
	expected := slices.Clone(buf.cells)
	buf.fill(expected, 0, c.Root, 0)
	if r.Rank() == c.Root {
		copy(buf.cells, expected)
	}
	c.run(r, func() weft.Request { return weft.StartBroadcastLayout(r.Team, buf.cells, buf.layouts[0], c.Root) },
		func() error { return weft.BroadcastLayout(r.ctx, r.Team, buf.cells, buf.layouts[0], c.Root) })
	require(slices.Equal(buf.cells, expected), "%+v: buf differs", c)
}

// drawRooted returns a side with a block for each rank and one with the caller's, and the cells of each once they are filled.
func drawRooted(r rank, c layoutTrial) (all, own side, filledAll, filledOwn []cell) {
	random, counts := c.newRandom(r.Rank()), r.listCounts(func(other int) int { return c.getCount(other, 0) })
	all, own = drawSide(random, counts...), drawSide(random, counts[r.Rank()])
	filledAll, filledOwn = slices.Clone(all.cells), slices.Clone(own.cells)
	for other := range counts {
		all.fill(filledAll, other, other, 0)
	}
	own.fill(filledOwn, 0, r.Rank(), 0)
	return all, own, filledAll, filledOwn
}

func checkGatherLayout(r rank, c layoutTrial) {
	all, own, expected, src := drawRooted(r, c)
	if r.Rank() != c.Root {
		all.cells, expected = nil, nil
	}
	c.run(r, func() weft.Request {
		return weft.StartGatherLayout(r.Team, all.cells, all.layouts, src, own.layouts[0], c.Root)
	},
		func() error {
			return weft.GatherLayout(r.ctx, r.Team, all.cells, all.layouts, src, own.layouts[0], c.Root)
		})
	require(slices.Equal(all.cells, expected), "%+v: dst differs", c)
}

func checkScatterLayout(r rank, c layoutTrial) {
	all, own, src, expected := drawRooted(r, c)
	if r.Rank() != c.Root {
		src = nil
	}
	c.run(r, func() weft.Request {
		return weft.StartScatterLayout(r.Team, own.cells, own.layouts[0], src, all.layouts, c.Root)
	},
		func() error {
			return weft.ScatterLayout(r.ctx, r.Team, own.cells, own.layouts[0], src, all.layouts, c.Root)
		})
	require(slices.Equal(own.cells, expected), "%+v: dst differs", c)
}

func checkAllgatherLayout(r rank, c layoutTrial) {
	all, own, expected, src := drawRooted(r, c)
	if c.Aliased {
		all.fill(all.cells, r.Rank(), r.Rank(), 0)
		src, own.layouts[0] = all.cells, all.layouts[r.Rank()]
	}
	c.run(r, func() weft.Request {
		return weft.StartAllgatherLayout(r.Team, all.cells, all.layouts, src, own.layouts[0])
	},
		func() error { return weft.AllgatherLayout(r.ctx, r.Team, all.cells, all.layouts, src, own.layouts[0]) })
	require(slices.Equal(all.cells, expected), "%+v: dst differs", c)
}

func checkAlltoallLayout(r rank, c layoutTrial) {
	random := c.newRandom(r.Rank())
	dst := drawSide(random, r.listCounts(func(from int) int { return c.getCount(from, r.Rank()) })...)
	src := drawSide(random, r.listCounts(func(to int) int { return c.getCount(r.Rank(), to) })...)
	if c.Aliased {
		dst.cells = make([]cell, max(len(dst.cells), len(src.cells)))
		src.cells = dst.cells
	}
	for to := range r.Size() {
		src.fill(src.cells, to, r.Rank(), to)
	}
	expected := slices.Clone(dst.cells)
	for from := range r.Size() {
		dst.fill(expected, from, from, r.Rank())
	}
	c.run(r, func() weft.Request {
		return weft.StartAlltoallLayout(r.Team, dst.cells, dst.layouts, src.cells, src.layouts)
	},
		func() error {
			return weft.AlltoallLayout(r.ctx, r.Team, dst.cells, dst.layouts, src.cells, src.layouts)
		})
	require(slices.Equal(dst.cells, expected), "%+v: dst differs", c)
}

func checkAlltoallSparse(r rank, c layoutTrial) {
	appendBlock := func(cells []cell, from, to int) []cell {
		for i := range c.getCount(from, to) {
			cells = append(cells, cell{int32(from), int32(to), int32(i)})
		}
		return cells
	}
	var expected, dst weft.Blocks[cell]
	src := map[int][]cell{weft.NullRank: {{}}}
	for other := range r.Size() {
		src[other] = appendBlock(nil, r.Rank(), other)
		if count := c.getCount(other, r.Rank()); count > 0 {
			expected.Data = appendBlock(expected.Data, other, r.Rank())
			expected.Ranks, expected.Counts = append(expected.Ranks, other), append(expected.Counts, count)
		}
	}
	if c.Aliased {
		src[r.next.Rank()] = slices.Grow(src[r.next.Rank()], len(expected.Data))
		dst = weft.Blocks[cell]{Data: src[r.next.Rank()], Ranks: []int{7}, Counts: []int{7}}
	}
	c.run(r, func() weft.Request { return weft.StartAlltoallSparse(r.Team, &dst, src) },
		func() error { return weft.AlltoallSparse(r.ctx, r.Team, &dst, src) })
	require(slices.Equal(dst.Ranks, expected.Ranks) && slices.Equal(dst.Counts, expected.Counts),
		"%+v: got %v elements from %v, expected %v from %v", c, dst.Counts, dst.Ranks, expected.Counts, expected.Ranks)
	require(slices.Equal(dst.Data, expected.Data), "%+v: the data differs", c)
}

func TestAlltoallSparseSendsThePreviousRanksAndCounts(t *testing.T) {
	runRanks(t, 2, func(r rank) {
		dst := weft.Blocks[int]{Ranks: []int{10, 11}, Counts: []int{20, 21}}
		requireNoError(weft.AlltoallSparse(r.ctx, r.Team, &dst, map[int][]int{0: dst.Ranks, 1: dst.Counts}))
		expected := [][]int{{10, 11, 10, 11}, {20, 21, 20, 21}}[r.Rank()]
		require(slices.Equal(dst.Data, expected), "received %v, expected %v", dst.Data, expected)
	})
}

func TestPutLayoutSignalAgainstSerial(t *testing.T) {
	counts := append(slices.Clone(shortLayoutCounts), 2048)
	runOnTransports(t, allTeamSizes, func(r rank) {
		data := requireValue(weft.NewArray[cell](r.ctx, r.Team, 3*slices.Max(counts)+1))
		flags := requireValue(weft.NewArray[uint64](r.ctx, r.Team, 1))
		for seed := range 2 + 14/r.Size()/r.Size() {
			c := drawLayoutTrial(r.Size()*100+seed, r.Size(), counts)
			src, dst := drawSide(c.newRandom(-1), c.MaxCount), drawSide(c.newRandom(-2), c.MaxCount)
			src.fill(src.cells, 0, r.Rank(), seed)
			expected := slices.Clone(data.Local())
			dst.fill(expected, 0, r.previous.Rank(), seed)
			r.barrier()
			signal := weft.Signal{Words: flags.At(r.next.Rank()), Op: weft.Sum, Operand: 1}
			requireNoError(data.At(r.next.Rank()).PutLayoutSignal(r.ctx, dst.layouts[0], src.cells, src.layouts[0], signal))
			count := requireValue(weft.Watch(r.ctx, flags.At(r.Rank()), 0, func(count uint64) bool { return count > uint64(seed) }))
			require(count == uint64(seed+1) && slices.Equal(data.Local(), expected), "%+v: the data differs at signal %d", c, count)
		}
	})
}

// numbers is a slice of which layout selects indexes.
type numbers struct {
	selection
	values []float32
}

// drawNumbers returns values of many magnitudes, so that the bits of a sum depend on the order of its terms.
func drawNumbers(random *rand.Rand, count int) numbers {
	n := numbers{drawSelection(random, 0, count), make([]float32, 3*count+1)}
	for i := range n.values {
		n.values[i] = float32(random.Int32()>>random.IntN(16)) / 3
	}
	return n
}

func (n numbers) pack() (packed []float32) {
	for _, index := range n.indexes {
		packed = append(packed, n.values[index])
	}
	return packed
}

// scatter returns a copy of the values, with packed in those that are selected.
func (n numbers) scatter(packed []float32) []float32 {
	values := slices.Clone(n.values)
	for i, index := range n.indexes {
		values[index] = packed[i]
	}
	return values
}

func TestLayoutReductionsAgainstSerial(t *testing.T) {
	// The last is one chunk and a part of another.
	counts := []int{1200, 66000, 0, 1, 48}
	runOnTransports(t, allTeamSizes, func(r rank) {
		// The long vector makes a workspace, if there can be one. Ranks then differ in whether they take the fast path.
		for i := range counts {
			c := drawLayoutTrial(r.Size()*100+i, r.Size(), counts)
			c.Started = (r.Rank()+i)%3 == 0
			checkReductionLayout(r, c, []int{allRanks, c.Root}[(r.Size()+i)%2])
			if r.Size() <= 3 || c.MaxCount < slices.Max(counts) {
				c.Aliased = !c.Aliased
				checkReductionLayout(r, c, []int{c.Root, allRanks}[(r.Size()+i)%2])
			}
		}
	})
}

const allRanks = -1

// checkReductionLayout compares a sum with the bits of the slice form, and for short vectors a maximum with a serial one.
func checkReductionLayout(r rank, c layoutTrial, root int) {
	reduce := func(op weft.Op, expectedPacked []float32) {
		random := c.newRandom(r.Rank())
		src, dst := drawNumbers(random, c.MaxCount), drawNumbers(random, c.MaxCount)
		if c.Aliased && r.Rank()%2 == 0 {
			dst.values = src.values
		} else if c.Aliased {
			dst = src
		}
		if expectedPacked == nil {
			expectedPacked = src.pack()
			requireNoError(weft.Allreduce(r.ctx, r.Team, expectedPacked, expectedPacked, op))
		}
		expected := dst.scatter(expectedPacked)
		if root == allRanks {
			c.run(r, func() weft.Request {
				return weft.StartAllreduceLayout(r.Team, dst.values, dst.layout, src.values, src.layout, op)
			}, func() error {
				return weft.AllreduceLayout(r.ctx, r.Team, dst.values, dst.layout, src.values, src.layout, op)
			})
		} else {
			if r.Rank() != root {
				expected, dst.layout = slices.Clone(dst.values), weft.Indexed(-1)
			}
			c.run(r, func() weft.Request {
				return weft.StartReduceLayout(r.Team, dst.values, dst.layout, src.values, src.layout, op, root)
			}, func() error {
				return weft.ReduceLayout(r.ctx, r.Team, dst.values, dst.layout, src.values, src.layout, op, root)
			})
		}
		require(slices.Equal(dst.values, expected), "%+v: the %v with root %d differs", c, op, root)
	}
	reduce(weft.Sum, nil)
	if c.MaxCount > slices.Max(longLayoutCounts) {
		return
	}
	maxima := drawNumbers(c.newRandom(0), c.MaxCount).pack()
	for other := 1; other < r.Size(); other++ {
		for i, value := range drawNumbers(c.newRandom(other), c.MaxCount).pack() {
			maxima[i] = max(maxima[i], value)
		}
	}
	reduce(weft.Max, maxima)
}

// The recipe sends to the caller to pack and unpack around calls that take only slices.
func TestSendRecvLayoutRecipeAgainstSerial(t *testing.T) {
	runOnTransports(t, allTeamSizes, func(r rank) {
		c := drawLayoutTrial(r.Size(), r.Size(), shortLayoutCounts)
		random, self, packed := c.newRandom(r.Rank()), r.Peer(r.Rank()), make([]float32, c.MaxCount)
		src, dst := drawNumbers(random, c.MaxCount), drawNumbers(random, c.MaxCount)
		previous := drawNumbers(c.newRandom(r.previous.Rank()), c.MaxCount).pack()
		expected := dst.scatter(previous)
		requireNoError(sendRecvLayout(r.ctx, r.next, src.values, src.layout, r.previous, dst.values, dst.layout))
		require(slices.Equal(dst.values, expected), "%+v: the shift differs", c)

		requireNoError(sendRecvLayout(r.ctx, self, src.values, src.layout, self, packed, weft.Layout{}))
		send := weft.StartSendSync(r.next, 1, packed)
		clear(dst.values)
		expected = dst.scatter(previous)
		requireValue(weft.RecvLayout(r.ctx, r.previous, 1, dst.values, dst.layout))
		requireValue(send.Wait(r.ctx))
		require(slices.Equal(dst.values, expected), "%+v: the synchronous message differs", c)

		maxima := slices.Clone(packed)
		for other := range r.Rank() {
			for i, value := range drawNumbers(c.newRandom(other), c.MaxCount).pack() {
				maxima[i] = max(maxima[i], value)
			}
		}
		expected = dst.scatter(maxima)
		requireNoError(weft.Scan(r.ctx, r.Team, packed, packed, weft.Max))
		requireNoError(sendRecvLayout(r.ctx, self, packed, weft.Layout{}, self, dst.values, dst.layout))
		require(slices.Equal(dst.values, expected), "%+v: the scan differs", c)
		checkPackedReductions(r, c)
		requireError(sendRecvLayout(r.ctx, self, packed, weft.Indexed(1, -1), self, packed, weft.Layout{}), weft.ErrInvalid, "index -1")
	})
}

// checkPackedReductions follows the recipe for a ReduceScatter, and for an Operator that does not commute.
func checkPackedReductions(r rank, c layoutTrial) {
	const count = 48
	drawSource := func(rank int) numbers { return drawNumbers(c.newRandom(rank), count*r.Size()) }
	src, self, packed := drawSource(r.Rank()), r.Peer(r.Rank()), make([]float32, count*r.Size())
	requireNoError(sendRecvLayout(r.ctx, self, src.values, src.layout, self, packed, weft.Layout{}))
	requireUnpacked := func(name string, result, expectedPacked []float32) {
		dst := drawNumbers(c.newRandom(-1), len(result))
		expected := dst.scatter(expectedPacked)
		requireNoError(sendRecvLayout(r.ctx, self, result, weft.Layout{}, self, dst.values, dst.layout))
		require(slices.Equal(dst.values, expected), "%+v: the result of %s differs", c, name)
	}

	maxima, block := src.pack(), make([]float32, count)
	for other := range r.Size() {
		for i, value := range drawSource(other).pack() {
			maxima[i] = max(maxima[i], value)
		}
	}
	requireNoError(weft.ReduceScatter(r.ctx, r.Team, block, packed, weft.Max))
	requireUnpacked("ReduceScatter", block, maxima[r.Rank()*count:][:count])

	last := weft.NewOperator("last", func(_, right float32) float32 { return right })
	requireNoError(last.Allreduce(r.ctx, r.Team, packed, packed))
	requireUnpacked("the Operator", packed, drawSource(r.Size()-1).pack())
}
