package check

import (
	"context"
	"errors"
	"slices"

	"github.com/weft/weft"
)

// With one element per member, the data are the rank numbers: 0 ... n-1, or their sum.
var collectiveCases = []testCase{
	{"non-blocking join and duplicate", checkNonblockingJoins},
	{"join, and send a message around a ring", inEachGroup(checkRankOrder)},
	{"barrier", inEachGroup(checkBarrier)},
	{"allreduce", inEachGroup(checkAllreduce)},
	{"allgather", inEachGroup(checkAllgather)},
	{"scatter from every root", inEachGroup(checkScatter)},
	{"broadcast from every root", inEachGroup(checkBroadcast)},
	{"gather to every root", inEachGroup(checkGather)},
	{"reduce to every root", inEachGroup(checkReduce)},
	{"reduce-scatter", inEachGroup(checkReduceScatter)},
	{"alltoall", inEachGroup(checkAlltoall)},
	{"scan, inclusive and exclusive", inEachGroup(checkScans)},
	{"every operator and type that CanReduce allows", checkAllReductions},
	{"an operator that does not commute", inEachGroup(checkNonCommutative)},
	{"float sums are bitwise reproducible", inEachGroup(checkReproducibleSum)},
}

const tokenSize = 16

// checkRankOrder verifies that the members agree on their ranks.
func checkRankOrder(ctx context.Context, m member) error {
	send := m.startSend(dataTag, 0, tokenSize)
	if err := m.receive(ctx, m.previous, dataTag, m.expectFromPrevious(dataTag, 0, tokenSize)); err != nil {
		return err
	}
	return weft.WaitAll(ctx, send)
}

// checkBarrier delays one member until all the others have verified that their barrier is incomplete.
func checkBarrier(ctx context.Context, m member) error {
	for _, late := range []int{0, m.size / 2, m.size - 1} {
		// A token travels around the ring, from the late member's successor to the late member.
		var barrier weft.Request
		if m.rank != late {
			barrier = m.team.StartBarrier()
		}
		if m.rank != (late+1)%m.size {
			if err := m.receive(ctx, m.previous, dataTag, m.expectFromPrevious(dataTag, late, tokenSize)); err != nil {
				return err
			}
		}
		if m.rank == late {
			barrier = m.team.StartBarrier()
		} else if _, done, err := barrier.Test(); err != nil {
			return err
		} else if done {
			return errors.New("a barrier completed before every member had started it")
		} else if err := weft.WaitAll(ctx, m.startSend(dataTag, late, tokenSize)); err != nil {
			return err
		}
		if err := weft.WaitAll(ctx, barrier); err != nil {
			return err
		}
	}
	return nil
}

func checkAllgather(ctx context.Context, m member) error {
	return m.forEachDistribution(func(s distribution) error {
		got, local := newPoisonedBuffer(s.total()), m.inputValues(m.rank, 0, s.counts[m.rank])
		if s.uneven {
			return waitAndCompare(ctx, weft.StartAllgatherV(m.team, got, local, s.counts), got, m.packedInputs(s))
		}
		return waitAndCompare(ctx, weft.StartAllgather(m.team, got, local), got, m.packedInputs(s))
	})
}

func checkScatter(ctx context.Context, m member) error {
	return m.forEachDistribution(func(s distribution) error {
		expected := m.inputValues(m.rank, 0, s.counts[m.rank])
		return m.forEachRoot(s.total(), func(root int) error {
			var all []uint64
			if m.rank == root {
				all = m.packedInputs(s)
			}
			got := newPoisonedBuffer(len(expected))
			if s.uneven {
				return waitAndCompare(ctx, weft.StartScatterV(m.team, got, all, s.counts, root), got, expected)
			}
			return waitAndCompare(ctx, weft.StartScatter(m.team, got, all, root), got, expected)
		})
	})
}

func checkBroadcast(ctx context.Context, m member) error {
	return m.forEachDistribution(func(s distribution) error {
		expected := m.packedInputs(s)
		slices.Reverse(expected)
		buf, poison := newPoisonedBuffer(len(expected)), newPoisonedBuffer(len(expected))
		return m.forEachRoot(len(expected), func(root int) error {
			copy(buf, poison)
			if m.rank == root {
				copy(buf, expected)
			}
			return waitAndCompare(ctx, weft.StartBroadcast(m.team, buf, root), buf, expected)
		})
	})
}

func checkGather(ctx context.Context, m member) error {
	return m.forEachDistribution(func(s distribution) error {
		local := m.inputValues(m.rank, 0, s.counts[m.rank])
		return m.forEachRoot(s.total(), func(root int) error {
			var got, expected []uint64
			if m.rank == root {
				got, expected = newPoisonedBuffer(s.total()), m.packedInputs(s)
			}
			if s.uneven {
				return waitAndCompare(ctx, weft.StartGatherV(m.team, got, local, s.counts, root), got, expected)
			}
			return waitAndCompare(ctx, weft.StartGather(m.team, got, local, root), got, expected)
		})
	})
}

func checkAlltoall(ctx context.Context, m member) error {
	return m.forEachDistribution(func(s distribution) error {
		// Each member sends the counts rotated by its rank, so that all members' counts differ.
		sentBy := func(rank int) distribution {
			return distribution{counts: slices.Concat(s.counts[m.size-rank:], s.counts[:m.size-rank])}
		}
		var expected []uint64
		var receiving []int
		for rank := range m.size {
			from, to := sentBy(rank).blockRange(m.rank)
			expected = append(expected, m.inputValues(rank, from, to)...)
			receiving = append(receiving, to-from)
		}
		got, local := newPoisonedBuffer(len(expected)), m.inputValues(m.rank, 0, s.total())
		if s.uneven {
			return waitAndCompare(ctx, weft.StartAlltoallV(m.team, got, local, receiving, sentBy(m.rank).counts), got, expected)
		}
		return waitAndCompare(ctx, weft.StartAlltoall(m.team, got, local), got, expected)
	})
}

// newPoisonedBuffer returns a buffer whose contents, unlike zeros, cannot be mistaken for a result.
func newPoisonedBuffer(n int) []uint64 { return slices.Repeat([]uint64{0xa5a5a5a5a5a5a5a5}, n) }
