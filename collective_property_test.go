package weft_test

import (
	"context"
	"fmt"
	"math"
	"slices"
	"strconv"
	"testing"

	"pgregory.net/rapid"

	"github.com/weft/weft"
	"github.com/weft/weft/internal/config"
)

var asymmetricOperator = weft.NewOperator("asymmetric", combineAsymmetrically)

// withHosts simulates several hosts on one machine, with rank r on host hosts[r].
func withHosts(hosts []int) weft.Option {
	return func(c *config.Config) { c.Host = strconv.Itoa(hosts[c.Job.Rank()]) }
}

// trial describes one collective call, the same on all ranks.
type trial struct {
	Name string
	// Number is its index among the calls of a test.
	Number int
	// Counts has the length of each rank's block, and Counts[0] that of a vector.
	Counts                      []int
	Root                        int
	Custom, Started, Registered bool
	// Overlap makes dst and src disjoint (0), in place (1), or one element off from in place (2).
	Overlap int
}

var collectiveNames = []string{
	"Allreduce", "Reduce", "ReduceScatter", "ReduceScatterV", "Scan", "ExclusiveScan",
	"Broadcast", "Gather", "GatherV", "Scatter", "ScatterV", "Allgather", "AllgatherV", "Alltoall", "AlltoallV",
}

// Lengths lie on both sides of each algorithm threshold and chunk size.
var trialCounts = []int{0, 1, 2, 7, 128, 129, 257, 512, 513, 1024, 1025, 2049, 8192, 8193, 20001, 70001}

const maxTrialLength = 150_000

// takesVector reports whether a rank passes one vector to a collective, and not a block for each rank or from each.
func takesVector(name string) bool {
	return slices.Contains([]string{"Allreduce", "Reduce", "Scan", "ExclusiveScan", "Broadcast"}, name)
}

func drawTrial(t *rapid.T, name string, ranks int) trial {
	c := trial{
		Name: name, Root: rapid.IntRange(0, ranks-1).Draw(t, "root"), Overlap: rapid.IntRange(0, 2).Draw(t, "overlap"),
		Custom: rapid.Bool().Draw(t, "custom"), Started: rapid.Bool().Draw(t, "started"), Registered: rapid.Bool().Draw(t,
			"registered"),
	}
	longest := rapid.SampledFrom(rapid.Permutation(trialCounts).Draw(t, "order")).Draw(t, "count")
	if !takesVector(name) {
		longest = min(longest, maxTrialLength/ranks)
	}
	c.Counts = slices.Repeat([]int{longest}, ranks)
	for rank := 0; rank < ranks && name[len(name)-1] == 'V'; rank++ {
		c.Counts[rank] = longest * rapid.IntRange(0, 3).Draw(t, "thirds") / 3
	}
	return c
}

// getCallForms returns the blocking and the started form of the call.
func (c trial) getCallForms(ctx context.Context, t *weft.Team, dst, src []float64) (func() error, func() weft.Request) {
	o, counts, root, name := asymmetricOperator, c.Counts, c.Root, c.Name
	if c.Custom && slices.Index(collectiveNames, name) < slices.Index(collectiveNames, "Broadcast") {
		name = "Operator." + name
	}
	var dstCounts, srcCounts []int
	for other := range counts {
		dstCounts, srcCounts = append(dstCounts, c.getPairCount(other, t.Rank())),
			append(srcCounts, c.getPairCount(t.Rank(), other))
	}
	switch name {
	case "Allreduce":
		return func() error { return weft.Allreduce(ctx, t, dst, src, weft.Sum) },
			func() weft.Request { return weft.StartAllreduce(t, dst, src, weft.Sum) }
	case "Operator.Allreduce":
		return func() error { return o.Allreduce(ctx, t, dst, src) }, func() weft.Request { return o.StartAllreduce(t, dst, src) }
	case "Reduce":
		return func() error { return weft.Reduce(ctx, t, dst, src, weft.Sum, root) },
			func() weft.Request { return weft.StartReduce(t, dst, src, weft.Sum, root) }
	case "Operator.Reduce":
		return func() error { return o.Reduce(ctx, t, dst, src, root) },
			func() weft.Request { return o.StartReduce(t, dst, src, root) }
	case "ReduceScatter":
		return func() error { return weft.ReduceScatter(ctx, t, dst, src, weft.Sum) },
			func() weft.Request { return weft.StartReduceScatter(t, dst, src, weft.Sum) }
	case "Operator.ReduceScatter":
		return func() error { return o.ReduceScatter(ctx, t, dst, src) },
			func() weft.Request { return o.StartReduceScatter(t, dst, src) }
	case "ReduceScatterV":
		return func() error { return weft.ReduceScatterV(ctx, t, dst, src, counts, weft.Sum) },
			func() weft.Request { return weft.StartReduceScatterV(t, dst, src, counts, weft.Sum) }
	case "Operator.ReduceScatterV":
		return func() error { return o.ReduceScatterV(ctx, t, dst, src, counts) },
			func() weft.Request { return o.StartReduceScatterV(t, dst, src, counts) }
	case "Scan":
		return func() error { return weft.Scan(ctx, t, dst, src, weft.Sum) },
			func() weft.Request { return weft.StartScan(t, dst, src, weft.Sum) }
	case "Operator.Scan":
		return func() error { return o.Scan(ctx, t, dst, src) }, func() weft.Request { return o.StartScan(t, dst, src) }
	case "ExclusiveScan":
		return func() error { return weft.ExclusiveScan(ctx, t, dst, src, weft.Sum) },
			func() weft.Request { return weft.StartExclusiveScan(t, dst, src, weft.Sum) }
	case "Operator.ExclusiveScan":
		return func() error { return o.ExclusiveScan(ctx, t, dst, src) },
			func() weft.Request { return o.StartExclusiveScan(t, dst, src) }
	case "Broadcast":
		return func() error { return weft.Broadcast(ctx, t, dst, root) },
			func() weft.Request { return weft.StartBroadcast(t, dst, root) }
	case "Gather":
		return func() error { return weft.Gather(ctx, t, dst, src, root) },
			func() weft.Request { return weft.StartGather(t, dst, src, root) }
	case "GatherV":
		return func() error { return weft.GatherV(ctx, t, dst, src, counts, root) },
			func() weft.Request { return weft.StartGatherV(t, dst, src, counts, root) }
	case "Scatter":
		return func() error { return weft.Scatter(ctx, t, dst, src, root) },
			func() weft.Request { return weft.StartScatter(t, dst, src, root) }
	case "ScatterV":
		return func() error { return weft.ScatterV(ctx, t, dst, src, counts, root) },
			func() weft.Request { return weft.StartScatterV(t, dst, src, counts, root) }
	case "Allgather":
		return func() error { return weft.Allgather(ctx, t, dst, src) },
			func() weft.Request { return weft.StartAllgather(t, dst, src) }
	case "AllgatherV":
		return func() error { return weft.AllgatherV(ctx, t, dst, src, counts) },
			func() weft.Request { return weft.StartAllgatherV(t, dst, src, counts) }
	case "Alltoall":
		return func() error { return weft.Alltoall(ctx, t, dst, src) },
			func() weft.Request { return weft.StartAlltoall(t, dst, src) }
	case "AlltoallV":
		return func() error { return weft.AlltoallV(ctx, t, dst, src, dstCounts, srcCounts) },
			func() weft.Request { return weft.StartAlltoallV(t, dst, src, dstCounts, srcCounts) }
	}
	panic(name)
}

// run makes the call with dst and src inside buffer, and checks the result and that nothing else has changed.
func (c trial) run(r rank, hosts []int, buffer []float64) {
	values, expected, shift := c.computeReference(r.Rank(), hosts)
	dstLen := len(expected)
	if c.Name == "ExclusiveScan" {
		dstLen = len(values)
	}
	switch {
	case c.Name == "Broadcast":
	case c.Overlap == 0:
		shift = dstLen + 1
	case c.Overlap == 2:
		shift++
	}
	dstAt := 1 + max(-shift, 0)
	buffer = buffer[:max(dstAt+dstLen, dstAt+shift+len(values))+1]
	clear(buffer)
	dst, src := buffer[dstAt:][:dstLen], buffer[dstAt+shift:][:len(values)]
	copy(src, values)
	after := slices.Clone(buffer)
	copy(after[dstAt:], expected)

	blocking, start := c.getCallForms(r.ctx, r.Team, dst, src)
	if c.Started {
		requireNoError(weft.WaitAll(r.ctx, start()))
	} else {
		requireNoError(blocking())
	}
	for i, got := range buffer {
		if got != after[i] {
			require(false, "%+v: element %d of dst is %v, expected %v", c, i-dstAt, got, after[i])
		}
	}
}

// makeWarmUpTrials returns enough calls that a team completes its lazy setup and creates its shared-memory workspace.
func makeWarmUpTrials(ranks int) []trial {
	return slices.Repeat([]trial{{Name: "Broadcast", Counts: make([]int, ranks)}}, countWarmUpCalls(ranks))
}

func runTrials(t *testing.T, hosts []int, trials []trial, opts ...weft.Option) {
	runRanks(t, len(hosts), func(r rank) {
		buffers := map[bool][]float64{false: make([]float64, 2*maxTrialLength+3),
			true: requireValue(weft.Make[float64](r.Endpoint(), 2*maxTrialLength+3))}
		for i, c := range trials {
			c.Number = i
			c.run(r, hosts, buffers[c.Registered])
		}
	}, append(opts, withHosts(hosts), forceSingleCopy)...)
}

func compareWithReference(t *testing.T, hosts []int, seed, rounds int, opts ...weft.Option) {
	runTrials(t, hosts, rapid.Custom(func(t *rapid.T) (trials []trial) {
		for _, name := range rapid.Permutation(slices.Repeat(collectiveNames, rounds)).Draw(t, "names") {
			trials = append(trials, drawTrial(t, name, len(hosts)))
		}
		return trials
	}).Example(seed), opts...)
}

// runOnPlacements runs a test on each transport and on a mixture, with each placement of ranks on hosts.
func runOnPlacements(t *testing.T, placements [][]int, test func(t *testing.T, hosts []int, seed int, transport weft.Option)) {
	seed := 0
	for _, hosts := range placements {
		for _, transport := range append(listTransports(), "mixed") {
			option := weft.WithTransport(transport)
			if transport == "mixed" {
				option = withMixedTransports()
			}
			seed++
			t.Run(fmt.Sprint(transport, hosts), func(t *testing.T) { test(t, hosts, seed, option) })
		}
	}
}

func makeSingleHostPlacements(sizes ...int) (placements [][]int) {
	for _, size := range sizes {
		placements = append(placements, make([]int, size))
	}
	return placements
}

func TestCollectivesMatchASerialReference(t *testing.T) {
	placements := append(makeSingleHostPlacements(1, 2, 3, 4, 9), []int{0, 0, 0, 1, 1}, []int{0, 1, 0, 1, 2, 0}, []int{0, 1, 2})
	runOnPlacements(t, placements, func(t *testing.T, hosts []int, seed int, transport weft.Option) {
		compareWithReference(t, hosts, seed, 3, transport)
	})
}

// The reference depends on neither the length nor an element's index, and the calls run before and
// after the team's lazy setup.
func TestIllConditionedSumsAreBitwiseReproducible(t *testing.T) {
	runOnPlacements(t, append(makeSingleHostPlacements(3, 5, 7, 8), []int{0, 0, 0, 1, 1, 1, 1}),
		func(t *testing.T, hosts []int, _ int, transport weft.Option) {
			var trials []trial
			for i, count := range []int{1, 97, 2049, 8193, 0, 1, 3, 70001, 1, 129, 513, 2047, 2049, 8193} {
				trials = append(trials, trial{Name: "Allreduce", Counts: slices.Repeat([]int{count}, len(hosts)), Overlap: i % 2,
					Started: i%3 == 0, Registered: i%4 == 1})
			}
			runTrials(t, hosts, trials, transport)
		})
}

// The rest of this file is the serial reference implementation of the collectives.

// A rank's source repeats after period elements, which keeps the reference fast.
const period = 97

// getInput returns an input value. The sums are ill-conditioned, so that any change in the order of a sum
// changes its bits. It differs from call to call, so that what an earlier one left in a buffer is wrong.
func (c trial) getInput(rank, i int) float64 {
	x := uint64(c.Number<<20+rank*period+i%period+1) * 0x9e3779b97f4a7c15
	x = (x ^ x>>31) * 0x9e3779b97f4a7c15
	return math.Ldexp(float64(int64(x))/(1<<63), int(x>>20%40))
}

// combineAsymmetrically is neither commutative nor associative, so its result shows the order and the tree.
func combineAsymmetrically(left, right float64) float64 { return float64(left*0.75) - right }

// reduceAlongTree combines values in pairs, then those in pairs, and so on.
func reduceAlongTree(values []float64, combine func(left, right float64) float64) float64 {
	for len(values) > 1 {
		var next []float64
		for pair := range slices.Chunk(values, 2) {
			next = append(next, pair[0])
			if len(pair) == 2 {
				next[len(next)-1] = combine(pair[0], pair[1])
			}
		}
		values = next
	}
	return values[0]
}

func (c trial) getOffset(rank int) (elements int) {
	for _, count := range c.Counts[:rank] {
		elements += count
	}
	return elements
}

// getPairCount returns how many elements one rank sends to another in an Alltoall.
func (c trial) getPairCount(from, to int) int { return c.Counts[(from+2*to)%len(c.Counts)] }

func (c trial) getInputs(rank, first, count int) []float64 {
	return makePeriodic(count, func(i int) float64 { return c.getInput(rank, first+i) })
}

func makePeriodic(count int, element func(i int) float64) []float64 {
	values := make([]float64, count)
	for i := range min(count, period) {
		values[i] = element(i)
	}
	for done := period; done < count; done *= 2 {
		copy(values[done:], values[:done])
	}
	return values
}

// computeReduction returns a range of the reduction over the first len(hosts) ranks: within each
// of their hosts, and then across those.
func (c trial) computeReduction(hosts []int, first, count int) []float64 {
	combine := func(left, right float64) float64 { return left + right }
	if c.Custom {
		combine = combineAsymmetrically
	}
	var order []int
	for _, host := range hosts {
		if !slices.Contains(order, host) {
			order = append(order, host)
		}
	}
	if c.Custom && len(slices.Compact(slices.Clone(hosts))) > len(order) {
		return c.computeReduction(make([]int, len(hosts)), first, count)
	}
	return makePeriodic(count, func(i int) float64 {
		var totals []float64
		for _, host := range order {
			var local []float64
			for rank := range hosts {
				if hosts[rank] == host {
					local = append(local, c.getInput(rank, first+i))
				}
			}
			totals = append(totals, reduceAlongTree(local, combine))
		}
		return reduceAlongTree(totals, combine)
	})
}

// computeReference is the serial reference. It returns a rank's source and result, and how far the
// source starts after the result when in place.
func (c trial) computeReference(me int, hosts []int) (src, expected []float64, shift int) {
	own, at, total := c.Counts[me], c.getOffset(me), c.getOffset(len(hosts))
	src = c.getInputs(me, 0, own)
	switch c.Name {
	case "Allreduce", "Reduce":
		expected = c.computeReduction(hosts, 0, own)
	case "Scan":
		expected = c.computeReduction(make([]int, me+1), 0, own)
	case "ExclusiveScan":
		if me > 0 {
			expected = c.computeReduction(make([]int, me), 0, own)
		}
	case "ReduceScatter", "ReduceScatterV":
		src, expected, shift = c.getInputs(me, 0, total), c.computeReduction(hosts, at, own), -at
	case "Broadcast":
		expected = c.getInputs(c.Root, 0, own)
	case "Scatter", "ScatterV":
		src, expected, shift = c.getInputs(me, 0, total), c.getInputs(c.Root, at, own), -at
	case "Alltoall", "AlltoallV":
		src = nil
		for other := range hosts {
			src, expected = append(src, c.getInputs(me, other, c.getPairCount(me, other))...),
				append(expected, c.getInputs(other, me, c.getPairCount(other, me))...)
		}
	default:
		for other, count := range c.Counts {
			expected = append(expected, c.getInputs(other, 0, count)...)
		}
		shift = at
	}
	if me != c.Root && slices.Contains([]string{"Reduce", "Gather", "GatherV"}, c.Name) {
		expected = nil
	}
	return src, expected, shift
}
