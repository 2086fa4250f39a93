package faults

import (
	"cmp"
	"context"
	"fmt"
	"math/bits"
	"os"
	"testing"

	"github.com/weft/weft"
)

// shareSegment binds segment on every rank, and returns a handle to that of owner.
func shareSegment[T any](ctx context.Context, world *weft.Team, segment *weft.Segment, owner int) (weft.Remote[T], error) {
	key, err := world.Endpoint().Bind(segment, weft.ReadWrite)
	keys := []weft.Key{key}
	err = cmp.Or(err, weft.Broadcast(ctx, world, keys, owner))
	return weft.RemoteAt[T](world.Peer(owner), keys[0], 0), err
}

func TestDataArrivesBeforeItsSignal(t *testing.T) { putThenSignal(t, scaled(200_000, 10_000)) }

// putThenSignal has rank 0 fill a ring of slots at rank 1, and increment a counter there
// for each. Rank 1 checks a slot as soon as it is counted, and returns credit for it.
func putThenSignal(t *testing.T, rounds int) {
	const slots, slotWords = 1024, 11
	runPair(t, func(ctx context.Context, world *weft.Team, other *weft.Peer) error {
		ring, ringErr := weft.NewArray[uint64](ctx, world, slots*slotWords)
		counts, countsErr := weft.NewArray[uint64](ctx, world, 1)
		if err := cmp.Or(ringErr, countsErr); err != nil {
			return err
		}
		theirs, theirCount, data := ring.At(other.Rank()), counts.At(other.Rank()), make([]uint64, slotWords)
		counted := 0
		waitForCount := func(count int) (err error) {
			if counted < count {
				var seen uint64
				seen, err = weft.Watch(ctx, counts.At(world.Rank()), 0, func(v uint64) bool { return v >= uint64(count) })
				counted = int(seen)
			}
			return err
		}
		for round := range rounds {
			var err error
			switch slot := round % slots * slotWords; {
			case world.Rank() == 1:
				err = cmp.Or(waitForCount(round+1), verifyPattern(ring.Local()[slot:][:slotWords], round))
				if round%(slots/4) == 0 {
					err = cmp.Or(err, weft.Update(ctx, theirCount, 0, weft.Write, uint64(round+1)))
				}
			case round%101 == 0:
				// A blocking put needs no signal to be ordered before the update.
				err = cmp.Or(waitForCount(round+1-slots), theirs.Put(ctx, slot, fillPattern(data, round)),
					weft.Update(ctx, theirCount, 0, weft.Sum, 1))
			default:
				err = cmp.Or(waitForCount(round+1-slots),
					theirs.PutSignal(ctx, slot, fillPattern(data, round), weft.Signal{Words: theirCount, Op: weft.Sum, Operand: 1}))
			}
			if err != nil {
				return fmt.Errorf("round %d: %w", round, err)
			}
		}
		return counts.Close(ctx)
	})
}

func TestFetchAddReturnsDistinctValues(t *testing.T) { runFetchAdds(t, scaled(100, 20)) }

// runFetchAdds has the owner of a counter, a node-local peer and two ranks over TCP increment it.
func runFetchAdds(t *testing.T, rounds int) {
	addCounts := []int{1990, 1990, 10, 10}
	transport := "auto"
	if os.Getenv("PMI_RANK") >= "2" {
		transport = "tcp"
	}
	options := []weft.Option{weft.WithTransport(transport)}
	job{ranks: len(addCounts), transport: "auto", options: options}.run(t, func(ctx context.Context, world *weft.Team) error {
		total := rounds * 2 * (addCounts[0] + addCounts[2])
		counter, err := weft.NewArray[int](ctx, world, 1)
		if err != nil {
			return err
		}
		fetched := make([]uint64, total/64+1)
		for range rounds {
			for range addCounts[world.Rank()] {
				value, err := weft.Fetch(ctx, counter.At(0), 0, weft.Sum, 1)
				if err != nil || value >= total {
					return cmp.Or(err, fmt.Errorf("fetched %d, expected less than %d", value, total))
				}
				fetched[value/64] |= 1 << (value % 64)
			}
			if err := world.Barrier(ctx); err != nil {
				return err
			}
		}
		if err := weft.Allreduce(ctx, world, fetched, fetched, weft.Or); err != nil {
			return err
		}
		distinct := 0
		for _, word := range fetched {
			distinct += bits.OnesCount64(word)
		}
		final, err := counter.At(0).GetValue(ctx, 0)
		if err == nil && (distinct != total || final != total) {
			err = fmt.Errorf("%d fetch-adds gave %d distinct values, and left the counter at %d", total, distinct, final)
		}
		return cmp.Or(err, counter.Close(ctx))
	})
}

const past32Bits = 1<<32 + 1<<20

// Few of the segment's pages are touched, so it takes little memory.
func TestOffsetsPast32Bits(t *testing.T) {
	runPair(t, func(ctx context.Context, world *weft.Team, _ *weft.Peer) error {
		memory := make([]uint64, world.Rank()*past32Bits/8)
		segment, err := weft.SegmentOf(memory)
		if err != nil {
			return err
		}
		remote, err := shareSegment[uint64](ctx, world, segment, 1)
		if err != nil {
			return err
		}
		return accessLargeOffsets(ctx, world, memory, remote)
	})
}

// accessLargeOffsets has rank 0 write and read across 2 GiB and 4 GiB of rank 1's memory, which rank 1 checks.
func accessLargeOffsets(ctx context.Context, world *weft.Team, local []uint64, remote weft.Remote[uint64]) error {
	for key, n := range []int{2, 1000, 20_000} {
		for _, index := range []int{1<<31/8 - n/2, 1<<32/8 - n/2, 1 << 32 / 8} {
			var err error
			if world.Rank() == 0 {
				words := fillPattern(make([]uint64, n), key)
				backwards, ends := weft.Strided(index+n-1, weft.Dim{Count: n, Stride: -1}), weft.Indexed(n/2, index, index+n/2)
				words[n-1]--
				err = cmp.Or(
					remote.Put(ctx, index, words),
					weft.Update(ctx, remote, index+n-1, weft.Sum, 1), world.Flush(ctx),
					remote.Get(ctx, words, index), verifyPattern(words, key),
					remote.GetLayout(ctx, words, weft.Layout{}, backwards),
					remote.PutLayout(ctx, backwards, words, weft.Layout{}),
					remote.GetLayout(ctx, words, weft.Layout{}, ends), verifyPattern(words, key))
			}
			err = cmp.Or(err, world.Barrier(ctx))
			if world.Rank() == 1 {
				err = cmp.Or(err, verifyPattern(local[index:][:n], key))
			}
			if err = cmp.Or(err, world.Barrier(ctx)); err != nil {
				return fmt.Errorf("%d words at index %d: %w", n, index, err)
			}
		}
	}
	return nil
}
