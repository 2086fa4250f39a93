//go:build long

package faults

import (
	"cmp"
	"context"
	"testing"

	"github.com/weft/weft"
)

func TestLongDataArrivesBeforeItsSignal(t *testing.T) { putThenSignal(t, 10_000_000) }

func TestLongFetchAddReturnsDistinctValues(t *testing.T) { runFetchAdds(t, 2500) }

// This takes a little over 8 GiB of memory.
func TestLongPutAndGetPast32Bits(t *testing.T) {
	const index, n = 3, 1<<32/8 + 5
	runPair(t, func(ctx context.Context, world *weft.Team, _ *weft.Peer) error {
		array, err := weft.NewArray[uint64](ctx, world, world.Rank()*past32Bits/8)
		if err != nil {
			return err
		}
		var words []uint64
		if world.Rank() == 0 {
			words = fillPattern(make([]uint64, n), 1)
			err = array.At(1).Put(ctx, index, words)
		}
		if err = cmp.Or(err, world.Barrier(ctx)); err != nil {
			return err
		}
		if world.Rank() == 0 {
			clear(words)
			err = array.At(1).Get(ctx, words, index)
		} else {
			words = array.Local()[index:][:n]
		}
		return cmp.Or(err, verifyPattern(words, 1), world.Barrier(ctx), accessLargeOffsets(ctx, world, array.Local(), array.At(1)))
	})
}
