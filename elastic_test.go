package weft_test

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weft/weft"
)

// useEveryFeature checks messages, collectives, one-sided access and team creation on r's team.
func (r rank) useEveryFeature() {
	previous, expected := r.previous.Rank(), randomBytes(r.previous.Rank(), 200<<10)
	received := make([]byte, len(expected))
	send := weft.StartSend(r.next, 1, randomBytes(r.Rank(), len(expected)))
	requireValue(weft.Recv(r.ctx, r.previous, 1, received))
	requireValue(send.Wait(r.ctx))
	require(slices.Equal(received, expected), "the message from rank %d has wrong bytes", previous)

	r.warmUp()
	sum := []int{r.Rank()}
	requireNoError(weft.Allreduce(r.ctx, r.Team, sum, sum, weft.Sum))
	require(sum[0] == r.Size()*(r.Size()-1)/2, "the sum of the ranks is %d in a team of %d", sum[0], r.Size())

	array := requireValue(weft.NewArray[int](r.ctx, r.Team, 1))
	requireNoError(array.At(r.next.Rank()).Put(r.ctx, 0, []int{r.Rank()}))
	r.barrier()
	require(array.Local()[0] == previous, "the array has %d, expected %d", array.Local()[0], previous)
	requireNoError(array.Close(r.ctx))

	duplicate := requireValue(r.Duplicate(r.ctx))
	require(duplicate.Generation() == r.Generation(), "a duplicate has generation %d, expected %d", duplicate.Generation(), r.Generation())
	requireNoError(duplicate.Close(r.ctx))
}

func TestReplaceFillsEachFailedIndex(t *testing.T) {
	// In generation g, the members at failedIndexes[g] fail. In the end no first rank is left.
	failedIndexes := [][]int{{0}, {1, 3}, {}, {0, 2}}
	var arrivalCount atomic.Int32
	runOnTransports(t, []int{4}, func(r rank) {
		for generation := r.Generation(); generation < len(failedIndexes); generation++ {
			require(r.Size() == 4 && r.Generation() == generation, "the team has size %d and generation %d", r.Size(), r.Generation())
			r.useEveryFeature()
			// A failure would interrupt a rank that is still in the last collective.
			arrival := arrivalCount.Add(1)
			for arrivalCount.Load() < (arrival+3)/4*4 && r.ctx.Err() == nil {
				time.Sleep(time.Millisecond)
			}
			if slices.Contains(failedIndexes[generation], r.Rank()) {
				r.crash()
				return
			}
			next := r.on(requireValue(r.Replace(r.ctx)))
			require(next.Rank() == r.Rank(), "rank %d became rank %d", r.Rank(), next.Rank())
			for index := range next.Size() {
				_, survived := next.Translate(index, r.Team)
				require(survived != slices.Contains(failedIndexes[generation], index), "Translate of index %d gave %t", index, survived)
			}
			requireError(dropValue(r.Grow(r.ctx, 1)), weft.ErrInvalid, "already")
			r = next
		}
		r.useEveryFeature()
	})
}

func TestGrowAddsIndexesAndKeepsSegments(t *testing.T) {
	runOnTransports(t, []int{1, 3}, func(r rank) {
		if r.Generation() == 0 {
			requireError(dropValue(r.Grow(r.ctx, -1)), weft.ErrInvalid, "count -1")
			old, array := r, requireValue(weft.NewArray[int](r.ctx, r.Team, 1))
			r = r.on(requireValue(r.Grow(r.ctx, 2)))
			require(r.Size() == old.Size()+2 && r.Rank() == old.Rank(), "rank %d of %d became %d of %d", old.Rank(), old.Size(), r.Rank(), r.Size())
			requireNoError(array.At(old.next.Rank()).Put(r.ctx, 0, []int{7}))
			old.barrier()
			require(array.Local()[0] == 7, "the old team's array has %d, expected 7", array.Local()[0])
		}
		r.useEveryFeature()
	})
}

func TestSubteamsGrowSeparatelyAndCloseTogether(t *testing.T) {
	var closingCount atomic.Int32
	runRanks(t, 4, func(r rank) {
		if r.Generation() == 0 {
			half := requireValue(r.Split(r.ctx, r.Rank()%2, 0))
			r = r.on(requireValue(half.Grow(r.ctx, 2)))
		}
		r.useEveryFeature()
		closingCount.Add(1)
		requireNoError(r.Endpoint().Close(r.ctx))
		require(closingCount.Load() == 8, "Close returned when %d of 8 ranks had called it", closingCount.Load())
	})
}

func TestGrowKeepsTheIndexOfAFailedMember(t *testing.T) {
	runRanks(t, 3, func(r rank) {
		switch {
		case r.Generation() == 0 && r.Rank() == 0:
			r.crash()
			return
		case r.Generation() == 0:
			r = r.on(requireValue(r.Grow(r.ctx, 1)))
		}
		if r.Generation() == 1 {
			requirePeerError(r.Barrier(r.ctx), 0)
			r = r.on(requireValue(r.Replace(r.ctx)))
		}
		require(r.Size() == 4, "the team has size %d, expected 4", r.Size())
		r.useEveryFeature()
	})
}

func TestFailedAgreementGivesAllOneErrorAndAllowsAnother(t *testing.T) {
	runRanks(t, 4, func(r rank) {
		requireError(dropValue(r.Grow(r.ctx, 1+r.Rank()/3)), weft.ErrMismatch, "rank 0 called Grow(1), and rank 3 called Grow(2)")
		other := requireValue(r.NewEndpoint(r.ctx))
		requireError(dropValue(other.Grow(r.ctx, 1)), weft.ErrNoNewcomer, "NewEndpoint")
		requireNoError(other.Endpoint().Close(r.ctx))
		if r.Rank() == 2 {
			return
		}
		_, err := r.Replace(r.ctx)
		requirePeerError(err, 2)
		requireError(err, weft.ErrClosed)
		survivors := r.on(requireValue(r.Shrink(r.ctx)))
		require(survivors.Size() == 3 && survivors.Generation() == 1, "size %d, generation %d", survivors.Size(), survivors.Generation())
		survivors.useEveryFeature()
	})
}

func TestCanceledGrowFailsOnAllAndAllowsShrink(t *testing.T) {
	runRanks(t, 3, func(r rank) {
		require(r.Generation() == 0, "a process was admitted")
		ctx, expected := r.ctx, weft.ErrNoNewcomer
		if r.Rank() == 0 {
			var cancel context.CancelFunc
			ctx, cancel = context.WithDeadline(ctx, time.Now())
			cancel()
			expected = context.DeadlineExceeded
		} else {
			r.waitForSignal(r.Peer(0))
		}
		_, err := r.Grow(ctx, 1)
		require(errors.Is(err, expected), "got error %v, expected %v", err, expected)
		for other := 1; other < r.Size() && r.Rank() == 0; other++ {
			r.sendSignal(r.Peer(other))
		}
		r.on(requireValue(r.Shrink(r.ctx))).useEveryFeature()
	})
}
