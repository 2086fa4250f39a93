package collective

import (
	"fmt"
	"math/bits"
	"slices"
	"testing"

	"github.com/weft/weft/internal/arith"
	"github.com/weft/weft/internal/collective/networktest"
	"github.com/weft/weft/internal/memory"
	"github.com/weft/weft/internal/raw"
)

// runAndCheckCall makes a call in which element i of rank r's source is (r+1)(i+1), and checks the result.
// count is the elements of the vector, or of a block.
func runAndCheckCall(d *dispatcher, kind Kind, count, root int) error {
	rank, size := d.all.Rank, d.all.Size
	sum := func(ranks, i int) int { return ranks * (ranks + 1) / 2 * (i + 1) }
	dstLen, srcLen, expected := count, count, func(i int) int { return sum(size, i) }
	switch kind {
	case Barrier:
		dstLen, srcLen = 0, 0
	case Broadcast:
		expected = func(i int) int { return (root + 1) * (i + 1) }
	case ReduceScatter:
		srcLen, expected = count*size, func(i int) int { return sum(size, rank*count+i) }
	case Scan:
		expected = func(i int) int { return sum(rank+1, i) }
	case ExclusiveScan:
		expected = func(i int) int { return sum(rank, i) }
	case Gather, Allgather:
		dstLen, expected = count*size, func(i int) int { return (i/count + 1) * (i%count + 1) }
	case Scatter:
		srcLen, expected = count*size, func(i int) int { return (root + 1) * (rank*count + i + 1) }
	case Alltoall:
		dstLen, srcLen, expected = count*size, count*size, func(i int) int { return (i/count + 1) * (rank*count + i%count + 1) }
	}
	if rank != root && (kind == Reduce || kind == Gather) {
		dstLen = 0
	}
	if rank != root && kind == Scatter {
		srcLen = 0
	}
	src := make([]uint32, srcLen)
	for i := range src {
		src[i] = uint32((rank + 1) * (i + 1))
	}
	dst := src
	if kind != Broadcast && kind != Allreduce {
		dst = make([]uint32, dstLen)
	}
	d.dispatch(&Call{
		Kind: kind, Function: arith.Sum.On(arith.Uint32), ElementSize: 4, Count: count, Root: root,
		Dst: raw.Bytes(dst), Src: raw.Bytes(src),
	})
	for i, actual := range dst {
		if actual != uint32(expected(i)) {
			return fmt.Errorf("%v of %d with root %d: element %d is %d, expected %d", kind, count, root, i, actual, uint32(expected(i)))
		}
	}
	return d.Err
}

// simulate runs runRank on each rank of a team that has been set up, and returns the maximum of each cost.
// If locations is nil, each rank has a host of its own.
func simulate(t *testing.T, size int, locations []Location, runRank func(d *dispatcher) error) networktest.Cost {
	t.Helper()
	var getHost func(rank int) int
	if locations != nil {
		getHost = func(rank int) int { return int(locations[rank].Host) }
	}
	buffers := new(memory.Pool)
	return networktest.Run(t, size, getHost, func(network *networktest.Network) error {
		d := new(dispatcher)
		d.init(network, buffers, network.Rank, size)
		if locations != nil {
			d.setLocations(locations)
		}
		d.stopMinimizingMessages()
		return runRank(d)
	})
}

func assignHosts(size int, getHost func(rank int) int) []Location {
	locations := make([]Location, size)
	for rank := range locations {
		locations[rank].Host = Digest(getHost(rank))
	}
	return locations
}

func measureCost(t *testing.T, size int, locations []Location, kind Kind, count int) networktest.Cost {
	t.Helper()
	return simulate(t, size, locations, func(d *dispatcher) error { return runAndCheckCall(d, kind, count, size*2/3) })
}

func log2(n int) int { return bits.Len(uint(n - 1)) }

// longCount is the elements of a vector for which every collective divides the work.
const longCount = 1<<14 + 1<<12

// checkSteps limits the steps of each collective to a multiple of log2(size).
func checkSteps(t *testing.T, size int, locations []Location, long bool) {
	t.Helper()
	for _, c := range []struct {
		kind          Kind
		count, factor int
		long          bool
	}{
		{Barrier, 0, 1, false}, {Broadcast, 1, 1, false}, {Reduce, 1, 1, false}, {Allreduce, 1, 2, false}, {Scan, 1, 1, false},
		{ExclusiveScan, 1, 1, false}, {Gather, 1, 1, false}, {Scatter, 1, 1, false}, {Allgather, 1, 2, false},
		{ReduceScatter, 1, 2, true}, {Alltoall, 1, 1, true}, {Allgather, 3, 2, true},
		{Broadcast, longCount, 3, true}, {Reduce, longCount, 3, true}, {Allreduce, longCount, 3, true},
		{ReduceScatter, longCount / size, 3, true}, {Scan, longCount, 1, true},
	} {
		if c.long && !long {
			continue
		}
		maxSteps := c.factor*log2(size) + 2
		if locations != nil {
			maxSteps *= 2 // Each host adds a gather and a broadcast.
		}
		if steps := measureCost(t, size, locations, c.kind, c.count).Steps; steps > maxSteps || steps < log2(size) {
			t.Errorf("%v of %d on %d ranks takes %d steps, expected %d to %d", c.kind, c.count, size, steps, log2(size), maxSteps)
		}
	}
}

func TestStepCountIsLogarithmic(t *testing.T) {
	for _, size := range []int{2, 16, 31, 33, 129} {
		checkSteps(t, size, nil, true)
	}
	checkSteps(t, 64, assignHosts(64, func(rank int) int { return rank % 8 }), true)
	checkSteps(t, 1025, nil, false)
}

func checkAllreduceBytes(t *testing.T, size, count int) {
	t.Helper()
	minBytes := 2 * 4 * count * (size - 1) / size
	if c := measureCost(t, size, nil, Allreduce, count); max(c.Sent, c.Received) > minBytes+minBytes/10 || c.Sent < minBytes {
		t.Errorf("on %d ranks one sends %d bytes and one receives %d, where the minimum is %d", size, c.Sent, c.Received, minBytes)
	}
}

func TestLongVectorAllreduceIsBandwidthOptimal(t *testing.T) {
	for size := 2; size <= 256; size *= 2 {
		checkAllreduceBytes(t, size, longCount+1)
	}
	checkAllreduceBytes(t, 8, 300_001)
}

func TestMultiLeaderAllreduceDividesInterHostTraffic(t *testing.T) {
	const size, hosts, count = 32, 4, 1 << 16
	minBytes := 2 * 4 * count * (hosts - 1) / hosts / (size / hosts)
	for name, host := range map[string]func(int) int{
		"consecutive": func(r int) int { return r / 8 },
		"round-robin": func(r int) int { return r % hosts },
	} {
		if sent := measureCost(t, size, assignHosts(size, host), Allreduce, count).SentOffHost; sent > minBytes+minBytes/10 {
			t.Errorf("%s: a rank sends %d bytes to other hosts, where the minimum is %d", name, sent, minBytes)
		}
	}
}

func TestEverySizeAndRoot(t *testing.T) {
	kinds := []Kind{Barrier, Broadcast, Reduce, Allreduce, ReduceScatter, Scan, ExclusiveScan, Gather, Scatter, Allgather, Alltoall}
	for size := 1; size <= 23; size++ {
		oversubscribed := slices.Repeat([]Location{{Oversubscribed: 1}}, size)
		for _, locations := range [][]Location{nil, oversubscribed, assignHosts(size, func(rank int) int { return rank * rank % 5 })} {
			simulate(t, size, locations, func(d *dispatcher) error {
				for _, kind := range kinds {
					long := longCount + 3
					if kind == ReduceScatter || kind >= Gather {
						long = 2049
					}
					err := runAndCheckCall(d, kind, long, size-1)
					for root := 0; root < size && err == nil && (root == 0 || kind.Rooted()); root++ {
						err = runAndCheckCall(d, kind, root%3, root)
					}
					if err != nil {
						return err
					}
				}
				return nil
			})
		}
	}
}
