package weft_test

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/weft/weft"
)

func TestLayouts(t *testing.T) {
	const side = 150
	runOnSegmentKinds(t, []int{1, 2}, side*side, func(r rank, local []int32, _, next weft.Remote[int32]) {
		matrix, shuffle := make([]int32, side*side), rand.New(rand.NewPCG(1, 2)).Perm(side*side)
		for i := range matrix {
			matrix[i] = int32(i + 1)
		}
		for name, c := range map[string]struct {
			layout weft.Layout
			count  int
			index  func(i int) int
		}{
			"transpose": {weft.Strided(0, weft.Dim{Count: side, Stride: 1}, weft.Dim{Count: side, Stride: side}), side * side,
				func(i int) int { return i%side*side + i/side }},
			"reflected": {weft.Strided(9000, weft.Dim{Count: 3000, Stride: -3}), 3000, func(i int) int { return 9000 - 3*i }},
			"indexed":   {weft.Indexed(1, shuffle...), side * side, func(i int) int { return shuffle[i] }},
			"vector": {weft.Vector(weft.Span{Index: 9000, Len: 5000}, weft.Span{}, weft.Span{Index: 1, Len: 2}), 5002,
				func(i int) int { return (i + 9000) - i/5000*13999 }},
		} {
			// Map iteration order differs on each rank, so each checks through gets alone.
			requireNoError(next.Put(r.ctx, 0, make([]int32, side*side)))
			requireNoError(next.PutLayout(r.ctx, c.layout, matrix[:c.count], weft.Layout{}))
			expected, got := make([]int32, side*side), make([]int32, side*side)
			for i := range c.count {
				expected[c.index(i)] = matrix[i]
			}
			requireNoError(next.Get(r.ctx, got, 0))
			require(slices.Equal(got, expected), "the %s put differs", name)
			clear(got)
			requireValue(next.StartGetLayout(got, c.layout, c.layout).Wait(r.ctx))
			require(slices.Equal(got, expected), "the %s get differs", name)
		}
		requireError(next.PutLayout(r.ctx, weft.Indexed(2, side*side-1), matrix[:2], weft.Layout{}), weft.ErrInvalid)
		requireError(next.GetLayout(r.ctx, matrix[:3], weft.Layout{}, weft.Indexed(2, 0)), weft.ErrInvalid,
			"3 elements locally and 2")
		require(len(local) == next.Len(), "lengths differ")
	})
}

// The layouts have rows that a copy would reorder for speed, and blocks that are long enough for a NIC.
func TestRepeatedDestinationGetsTheLastValue(t *testing.T) {
	const length = 4000
	var selections []selection
	for _, dims := range [][2]weft.Dim{{{Count: 200, Stride: 1}, {Count: 3, Stride: 2}}, {{Count: 90, Stride: 1}, {Count: 70, Stride: 20}},
		{{Count: 9, Stride: 100}, {Count: 1000, Stride: 1}}} {
		s := selection{layout: weft.Strided(0, dims[:]...)}
		for i := range dims[0].Count * dims[1].Count {
			s.indexes = append(s.indexes, i/dims[1].Count*dims[0].Stride+i%dims[1].Count*dims[1].Stride)
		}
		selections = append(selections, s)
	}
	selections = append(selections, selection{weft.Indexed(2, 5, 0, 4, 1, 5), []int{5, 6, 0, 1, 4, 5, 1, 2, 5, 6}})
	runOnSegmentKinds(t, []int{1, 2}, 3*length, func(r rank, _ []int32, _, next weft.Remote[int32]) {
		for i, s := range selections {
			values, expected, got := make([]int32, len(s.indexes)), make([]int32, length), make([]int32, length)
			for n, index := range s.indexes {
				values[n], expected[index] = int32(n+1), int32(n+1)
			}
			requireNoError(next.Put(r.ctx, 0, got))
			requireNoError(next.PutLayout(r.ctx, s.layout, values, weft.Layout{}))
			requireNoError(next.Get(r.ctx, got, 0))
			require(slices.Equal(got, expected), "the put with layout %d differs", i)
			clear(got)
			requireNoError(next.Put(r.ctx, 0, values))
			requireNoError(next.GetLayout(r.ctx, got, s.layout, weft.Vector(weft.Span{Len: len(values)})))
			require(slices.Equal(got, expected), "the get with layout %d differs", i)
		}
	})
}

// Short messages are packed straight into the ring, so these cross its end and the limit of its zeroed part at many offsets.
func TestStreamOfShortLayoutMessages(t *testing.T) {
	const messageCount, maxCount = 4000, 300
	src := randomBytes(1, messageCount+2*maxCount)
	runOnPair(t, func(r rank) {
		for i := range messageCount {
			requireNoError(weft.SendLayout(r.ctx, r.next, 1, src, selectAlternate(i, i*7%maxCount)))
		}
	}, func(r rank) {
		for i := range messageCount {
			count, from := i*7%maxCount, []*weft.Peer{r.next, r.Any()}[i%2]
			got, expected := make([]byte, 2*maxCount), make([]byte, 2*maxCount)
			for j := range count {
				expected[2*j] = src[i+2*j]
			}
			status := requireValue(weft.RecvLayout(r.ctx, from, 1, got, selectAlternate(0, count)))
			require(status.Len == count && slices.Equal(got, expected), "message %d differs, with %+v", i, status)
		}
	})
}
