package algorithm

import (
	"fmt"
	"math/bits"
	"slices"
	"testing"

	"github.com/weft/weft/internal/collective/networktest"
	"github.com/weft/weft/internal/memory"
	"github.com/weft/weft/internal/raw"
)

const maxTestSize, elementCount = 13, 37

// mix is neither commutative nor associative, so its result identifies the reduction tree.
func mix(left, right uint64) uint64 { return bits.RotateLeft64(left*0x9e3779b97f4a7c15, 7) + right }

func combineWords(dst, left, right []byte) {
	for i, l := range raw.Elements[uint64](left) {
		raw.Elements[uint64](dst)[i] = mix(l, raw.Elements[uint64](right)[i])
	}
}

func makeVector(rank, count int) []uint64 {
	vector := make([]uint64, count)
	for i := range vector {
		vector[i] = uint64(rank+1)<<32 | uint64(i)
	}
	return vector
}

// reduceSerially is the reference for the vectors of the ranks in [first, first+size).
func reduceSerially(first, size, count int) []uint64 {
	if size == 1 {
		return makeVector(first, count)
	}
	middle := FloorPowerOfTwo(size - 1)
	result := reduceSerially(first, middle, count)
	combineWords(raw.Bytes(result), raw.Bytes(result), raw.Bytes(reduceSerially(first+middle, size-middle, count)))
	return result
}

func checkEqual(actual, expected []uint64) error {
	if !slices.Equal(actual, expected) {
		return fmt.Errorf("got %x, expected %x", actual, expected)
	}
	return nil
}

func runComm(t *testing.T, size int, runRank func(c *Comm) error) networktest.Cost {
	t.Helper()
	buffers := new(memory.Pool)
	return networktest.Run(t, size, nil, func(network *networktest.Network) error {
		state := State{Network: network, Buffers: buffers, UserFunction: combineWords, ElementSize: 8}
		return runRank(&Comm{State: &state, Rank: network.Rank, Size: size})
	})
}

// runEverySizeAndRoot runs a subtest for each of the algorithms.
func runEverySizeAndRoot[F any](t *testing.T, algorithms map[string]F, runRank func(c *Comm, algorithm F, root int) error) {
	for name, algorithm := range algorithms {
		t.Run(name, func(t *testing.T) {
			for size := 1; size <= maxTestSize; size++ {
				for root := range size {
					runComm(t, size, func(c *Comm) error { return runRank(c, algorithm, root) })
				}
			}
		})
	}
}

func TestBroadcast(t *testing.T) {
	type broadcast = func(c *Comm, buf []byte, root int)
	runEverySizeAndRoot(t, map[string]broadcast{
		"binomial": (*Comm).BinomialBroadcast, "fixed tree": (*Comm).FixedTreeBroadcast,
		"scatter-allgather": (*Comm).ScatterAllgatherBroadcast,
	}, func(c *Comm, run broadcast, root int) error {
		buf := makeVector(c.Rank, elementCount)
		run(c, raw.Bytes(buf), root)
		return checkEqual(buf, makeVector(root, elementCount))
	})
}

func TestReductionsFollowOneTree(t *testing.T) {
	type reduce = func(c *Comm, dst, src []byte, root int)
	runEverySizeAndRoot(t, map[string]reduce{
		"binomial reduce":        (*Comm).BinomialReduce,
		"Rabenseifner reduce":    (*Comm).RabenseifnerReduce,
		"binomial allreduce":     func(c *Comm, dst, src []byte, _ int) { c.BinomialAllreduce(dst, src) },
		"Rabenseifner allreduce": func(c *Comm, dst, src []byte, _ int) { c.RabenseifnerAllreduce(dst, src) },
		"linear allreduce":       func(c *Comm, dst, src []byte, _ int) { c.LinearAllreduce(dst, src) },
	}, func(c *Comm, run reduce, root int) error {
		dst := make([]uint64, elementCount)
		run(c, raw.Bytes(dst), raw.Bytes(makeVector(c.Rank, elementCount)), root)
		if c.Rank != root {
			return nil
		}
		return checkEqual(dst, reduceSerially(0, c.Size, elementCount))
	})
}

func TestRecursiveDoublingAllreduceTakesLogSteps(t *testing.T) {
	for steps := range 6 {
		cost := runComm(t, 1<<steps, func(c *Comm) error {
			vector := makeVector(c.Rank, elementCount)
			c.RecursiveDoublingAllreduce(raw.Bytes(vector), raw.Bytes(vector))
			return checkEqual(vector, reduceSerially(0, c.Size, elementCount))
		})
		if cost.Steps != steps || cost.Sent != steps*8*elementCount {
			t.Errorf("%d ranks have the cost %+v, expected %d steps of %d bytes", 1<<steps, cost, steps, 8*elementCount)
		}
	}
}

func TestRecursiveHalvingReduceScatter(t *testing.T) {
	for size := 1; size <= maxTestSize; size++ {
		runComm(t, size, func(c *Comm) error {
			dst, count := make([]uint64, 3), 3*size
			src := raw.Bytes(makeVector(c.Rank, count))
			c.RecursiveHalvingReduceScatter(raw.Bytes(dst), src, make([]byte, 8*count), EqualBlocks(24, size))
			return checkEqual(dst, reduceSerially(0, size, count)[3*c.Rank:][:3])
		})
	}
}

func TestScatterInvertsGather(t *testing.T) {
	type rooted = func(c *Comm, dst, src []byte, b Blocks, root int)
	runEverySizeAndRoot(t, map[string][2]rooted{
		"binomial": {(*Comm).BinomialGather, (*Comm).BinomialScatter},
		"linear":   {(*Comm).LinearGather, (*Comm).LinearScatter},
	}, func(c *Comm, run [2]rooted, root int) error {
		b, dst := EqualBlocks(16, c.Size), make([]uint64, 2)
		all := make([]uint64, 2*c.Size)
		run[0](c, raw.Bytes(all), raw.Bytes(makeVector(c.Rank, 2)), b, root)
		run[1](c, raw.Bytes(dst), raw.Bytes(all), b, root)
		if c.Rank == root {
			return nil
		}
		return checkEqual(dst, makeVector(c.Rank, 2))
	})
}

func TestAllgatherOfUnevenBlocks(t *testing.T) {
	type allgather = func(c *Comm, dst []byte, b Blocks)
	runEverySizeAndRoot(t, map[string]allgather{
		"binomial": (*Comm).BinomialAllgather, "linear": (*Comm).LinearAllgather,
		"Bruck": func(c *Comm, dst []byte, b Blocks) { c.BruckAllgather(dst, b, AllRanks) },
	}, func(c *Comm, run allgather, shift int) error {
		expected, offsets := []uint64{}, []int{0}
		for rank := range c.Size {
			expected = append(expected, makeVector(rank, (rank+shift)%3)...)
			offsets = append(offsets, 8*len(expected))
		}
		b, dst := BlocksAt(offsets), make([]uint64, len(expected))
		copy(b.At(c.Rank).Of(raw.Bytes(dst)), b.At(c.Rank).Of(raw.Bytes(expected)))
		run(c, raw.Bytes(dst), b)
		return checkEqual(dst, expected)
	})
}

func TestAlltoall(t *testing.T) {
	type alltoall = func(c *Comm, dst, src []byte, b Blocks)
	runEverySizeAndRoot(t, map[string]alltoall{
		"Bruck": (*Comm).BruckAlltoall, "linear": (*Comm).LinearAlltoall,
		"pairwise": func(c *Comm, dst, src []byte, b Blocks) { c.PairwiseAlltoall(dst, src, b, b) },
	}, func(c *Comm, run alltoall, _ int) error {
		dst, expected := make([]uint64, c.Size), make([]uint64, c.Size)
		for from := range expected {
			expected[from] = makeVector(from, c.Size)[c.Rank]
		}
		run(c, raw.Bytes(dst), raw.Bytes(makeVector(c.Rank, c.Size)), EqualBlocks(8, c.Size))
		return checkEqual(dst, expected)
	})
}

func TestOperatorPanicBecomesAnError(t *testing.T) {
	state := State{UserFunction: func(_, _, _ []byte) { panic("overflow") }}
	state.Combine(make([]byte, 8), nil, nil)
	if expected := "the operator panicked: overflow"; state.Err == nil || state.Err.Error() != expected {
		t.Errorf("got the error %v, expected %q", state.Err, expected)
	}
}
