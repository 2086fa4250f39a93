package check

import (
	"context"
	"encoding/binary"
	"fmt"
	"slices"

	"github.com/weft/weft"
)

// A member is one rank's state in a team that was created from a range of ranks.
type member struct {
	*caseRun
	// rank and size are those of the new team, which replaces that of the caseRun.
	rank, size int
}

// inEachGroup runs a case on teams created from three rank ranges. Ranks outside a range skip it.
func inEachGroup(run func(context.Context, member) error) func(context.Context, *caseRun) error {
	return func(ctx context.Context, t *caseRun) error {
		n := t.team.Size()
		for _, r := range [][3]int{{0, n, 1}, {1, n, 2}, {n - 1, -1, -3}} {
			if err := t.inGroup(ctx, r[0], r[1], r[2], run); err != nil {
				return fmt.Errorf("in the range (%d, %d, %d): %w", r[0], r[1], r[2], err)
			}
		}
		return nil
	}
}

func (t *caseRun) inGroup(ctx context.Context, start, end, stride int, run func(context.Context, member) error) error {
	var ranks []int
	for rank := start; (end-rank)*stride > 0; rank += stride {
		ranks = append(ranks, rank)
	}
	team, err := t.team.Range(start, end, stride).Join(ctx)
	rank := slices.Index(ranks, t.team.Rank())
	switch {
	case err != nil:
		return err
	case (team == nil) != (rank < 0):
		return fmt.Errorf("for the members %v, Join returned the team %v", ranks, team)
	case team == nil:
		return nil
	case team.Rank() != rank || team.Size() != len(ranks):
		return fmt.Errorf("this rank joined as %d of %d, expected %d of %d", team.Rank(), team.Size(), rank, len(ranks))
	}
	inner := *t
	inner.setTeam(team)
	if err := run(ctx, member{&inner, rank, len(ranks)}); err != nil {
		return err
	}
	return team.Close(ctx)
}

// checkNonblockingJoins duplicates the team and joins half of it, from two goroutines, while a third makes collectives on it.
func checkNonblockingJoins(ctx context.Context, t *caseRun) error {
	n := t.team.Size()
	sumInputs := func(ctx context.Context, m member) error {
		sums := m.inputValues(m.rank, 0, 13)
		return waitAndCompare(ctx, weft.StartAllreduce(m.team, sums, sums, weft.Sum), sums, m.sumInputs(m.size, 0, len(sums)))
	}
	return runConcurrently(ctx,
		func(ctx context.Context) error { return t.inGroup(ctx, 0, n, 1, sumInputs) },
		func(ctx context.Context) error { return t.inGroup(ctx, n-1, -1, -2, sumInputs) },
		func(ctx context.Context) error { return sumInputs(ctx, member{t, t.team.Rank(), n}) },
	)
}

// A distribution is the element count of each member in a collective.
type distribution struct {
	counts []int
	// uneven selects the V variant of the collective.
	uneven bool
}

// largeCount is an element count that selects the large-message algorithms.
const largeCount = 40_000

// forEachDistribution runs a collective with one, a few and many elements per member, and with uneven counts.
func (m member) forEachDistribution(run func(s distribution) error) error {
	uneven := make([]int, m.size)
	for rank := range uneven {
		uneven[rank] = []int{3, 0, 1001, 1, 64}[(rank+m.size)%5]
	}
	each := func(count int) distribution { return distribution{counts: slices.Repeat([]int{count}, m.size)} }
	for _, s := range []distribution{each(1), each(13), each(largeCount/m.size + 1), {uneven, true}} {
		if err := run(s); err != nil {
			return fmt.Errorf("with the counts %v: %w", s.counts, err)
		}
	}
	return nil
}

// forEachRoot runs a collective from every root. Large counts use only the first, middle and last.
func (m member) forEachRoot(elements int, run func(root int) error) error {
	for root := range m.size {
		if elements >= largeCount && root != 0 && root != m.size/2 && root != m.size-1 {
			continue
		}
		if err := run(root); err != nil {
			return fmt.Errorf("root %d: %w", root, err)
		}
	}
	return nil
}

// blockRange returns the index range of a member's block when all blocks are packed in rank order.
func (s distribution) blockRange(rank int) (from, to int) {
	for _, count := range s.counts[:rank] {
		from += count
	}
	return from, from + s.counts[rank]
}

func (s distribution) total() int {
	_, total := s.blockRange(len(s.counts) - 1)
	return total
}

// inputValues returns elements [from, to) of a rank's input. Element 0 is the rank, and the rest are random.
func (m member) inputValues(rank, from, to int) []uint64 {
	values := make([]uint64, to-from)
	m.addValues(values, rank, from)
	return values
}

func (m member) addValues(sum []uint64, rank, from int) {
	const odd = 0x9e3779b97f4a7c15
	if from == 0 && len(sum) > 0 {
		sum[0] += uint64(rank)
		sum = sum[1:]
		from = 1
	}
	x := (binary.LittleEndian.Uint64(m.pattern.cycle) + uint64(rank)<<32 + uint64(from)) * odd
	for i := range sum {
		sum[i] += x ^ x>>29
		x += odd
	}
}

// packedInputs concatenates every member's input, in rank order.
func (m member) packedInputs(s distribution) []uint64 {
	all, from := make([]uint64, s.total()), 0
	for rank, count := range s.counts {
		m.addValues(all[from:][:count], rank, 0)
		from += count
	}
	return all
}

// sumInputs sums elements [from, to) of the inputs of the ranks below end.
func (m member) sumInputs(end, from, to int) []uint64 {
	sum := make([]uint64, to-from)
	for rank := range end {
		m.addValues(sum, rank, from)
	}
	return sum
}

// waitAndCompare waits for a collective, and compares its output got with expected.
func waitAndCompare[T comparable](ctx context.Context, request weft.Request, got, expected []T) error {
	if _, err := request.Wait(ctx); err != nil {
		return err
	}
	for i := range expected {
		if got[i] != expected[i] {
			return fmt.Errorf("element %d of %d is %v, expected %v", i, len(expected), got[i], expected[i])
		}
	}
	return nil
}
