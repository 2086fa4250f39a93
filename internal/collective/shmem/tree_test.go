package shmem

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/weft/weft/internal/collective/algorithm"
	"github.com/weft/weft/internal/raw"
	"github.com/weft/weft/internal/topology"
)

// hashPair is neither associative nor commutative, so its result identifies the order of combination.
func hashPair(left, right uint64) uint64 {
	x := (left*3 + right) * 0x9e3779b97f4a7c15
	return x ^ x>>29
}

var hashOperator = algorithm.Operator{ElementSize: 8, UserFunction: func(dst, left, right []byte) {
	results, lefts, rights := raw.Elements[uint64](dst), raw.Elements[uint64](left), raw.Elements[uint64](right)
	for i := range results {
		results[i] = hashPair(lefts[i], rights[i])
	}
}}

func getElement(rank, index int) uint64 { return uint64(rank)<<32 + uint64(index) }

func makeVector(rank, count int) []uint64 {
	vector := make([]uint64, count)
	for i := range vector {
		vector[i] = getElement(rank, i)
	}
	return vector
}

// hashRanks combines an element of the first rankCount ranks in pairs, then those in pairs, and so on.
func hashRanks(rankCount, index int) uint64 {
	values := make([]uint64, rankCount)
	for rank := range values {
		values[rank] = getElement(rank, index)
	}
	for distance := 1; distance < rankCount; distance *= 2 {
		for rank := 0; rank+distance < rankCount; rank += 2 * distance {
			values[rank] = hashPair(values[rank], values[rank+distance])
		}
	}
	return values[0]
}

// checkHashes checks up to about 500 elements, evenly spaced, and the last.
func checkHashes(t *testing.T, w *Workspace, name string, result []uint64, rankCount int) {
	t.Helper()
	for i := len(result) - 1; i >= 0 && w.Err == nil; i -= len(result)/1000*2 + 1 {
		if expected := hashRanks(rankCount, i); result[i] != expected {
			t.Errorf("%s of %d on rank %d of %d: element %d is %#x, expected %#x",
				name, len(result), w.rank, w.size, i, result[i], expected)
			break
		}
	}
	if w.Err != nil {
		t.Errorf("%s of %d on rank %d of %d: %v", name, len(result), w.rank, w.size, w.Err)
	}
}

func TestOrderOfCombinationIgnoresTheTopology(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for name, c := range map[string]struct {
		size  int
		getL3 func(rank int) int
	}{
		"flat":              {7, func(int) int { return 0 }},
		"unbound":           {21, func(int) int { return topology.Unknown }},
		"6 in each cache":   {31, func(rank int) int { return rank / 6 }},
		"round robin":       {20, func(rank int) int { return rank % 3 }},
		"alternating pairs": {70, func(rank int) int { return rank / 2 % 4 * 4 }},
		"random":            {27, func(int) int { return random.IntN(12) }},
	} {
		domains := make([]topology.Domain, c.size)
		for rank := range domains {
			l3 := c.getL3(rank)
			domains[rank] = topology.Domain{Socket: l3 / 8, Node: l3 / 4, L3: l3}
		}
		t.Run(name, func(t *testing.T) {
			runWorkspace(t, domains, false, func(w *Workspace) {
				w.Operator = hashOperator
				reduceInPlace := func(name string, count, rankCount int, run func(vector []byte)) {
					vector := makeVector(w.rank, count)
					w.Tag++
					run(raw.Bytes(vector))
					checkHashes(t, w, name, vector[:min(rankCount, 1)*count], rankCount)
				}
				for _, count := range []int{0, 1, 2, 100} {
					reduceInPlace("Reduce", count, w.size, func(v []byte) { w.Reduce(v, v, allRanks) })
					reduceInPlace("Reduce to rank 1", count, valueIf(w.rank == 1, w.size), func(v []byte) { w.Reduce(v, v, 1) })
					reduceInPlace("Scan", count, w.rank+1, func(v []byte) { w.Scan(v, v, w.rank+1) })
					reduceInPlace("exclusive Scan", count, w.rank, func(v []byte) { w.Scan(v, v, w.rank) })
				}
				for _, count := range []int{1, 300, 3*StagingSize/8 + 5} {
					reduceInPlace("ReducePartitioned", count, w.size, func(v []byte) { w.ReducePartitioned(v, v, allRanks) })
				}
				reduceInPlace("ReducePartitioned to rank 1", 300, valueIf(w.rank == 1, w.size),
					func(v []byte) { w.ReducePartitioned(v, v, 1) })
			})
		})
	}
}

// Rooted calls leave their rounds incomplete, so the tree barrier must run before flags and staging buffers are reused.
func TestTreeCompletesTheRoundsOfRootedCalls(t *testing.T) {
	const size = 20
	runWorkspace(t, makeUnboundRanks(size), false, func(w *Workspace) {
		for call := range 150 {
			count, root := []int{1, 1, 7, 9000}[call/10%4], call/7%size
			own, all := makeVector(w.rank+call, count), make([]uint64, size*count)
			w.Tag++
			if call%3 == 0 {
				w.Gather(raw.Bytes(all), raw.Bytes(own), algorithm.EqualBlocks(8*count, size), root)
			} else {
				w.Broadcast(raw.Bytes(own), root)
			}
			actual, expected := own, makeVector(root+call, count)
			if last := (root + size - 1) % size; call%3 == 0 && w.rank == root {
				actual, expected = all[last*count:][:count], makeVector(last+call, count)
			}
			if w.Err != nil || (call%3 != 0 || w.rank == root) && !slices.Equal(actual, expected) {
				t.Errorf("call %d on rank %d: wrong result, or the error %v", call, w.rank, w.Err)
			}
		}
	})
}
