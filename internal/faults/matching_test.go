package faults

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/weft/weft"
)

// Searching a list would make the reverse order cost billions of steps, and the forward order none.
func TestReverseMatchingTakesLinearTime(t *testing.T) {
	count := scaled(100_000, 30_000)
	for name, early := range map[string]int{"messages wait": 0, "receives wait": 1} {
		t.Run(name, func(t *testing.T) {
			runPair(t, func(ctx context.Context, world *weft.Team, _ *weft.Peer) error {
				forward, err := measureCPUTime(func() error { return matchAll(ctx, world, count, early, false) })
				if err != nil {
					return err
				}
				reverse, err := measureCPUTime(func() error { return matchAll(ctx, world, count, early, true) })
				if err == nil && reverse > 5*forward+time.Second {
					return fmt.Errorf("%d matches took %v of CPU time in order, and %v in reverse", count, forward, reverse)
				}
				return err
			})
		})
	}
}

// matchAll passes count words from rank 0 to rank 1, each with its own tag. The early rank starts
// all of its requests, in order, before the other starts any.
func matchAll(ctx context.Context, world *weft.Team, count, early int, reverse bool) error {
	words, requests := make([]uint64, count), make([]weft.Request, count)
	start, other := weft.StartRecv[uint64], world.Peer(1-world.Rank())
	if world.Rank() == 0 {
		start = weft.StartSend[uint64]
		fillPattern(words, 1)
	}
	// Messages arrive in order, so this one implies that the early rank's earlier messages have arrived.
	const startTag = weft.AnyTag - 1
	late := world.Rank() != early
	if late {
		if err := receiveAndVerify(ctx, other, startTag, nil, 0); err != nil {
			return err
		}
	}
	for i := range count {
		if late && reverse {
			i = count - 1 - i
		}
		requests[i] = start(other, weft.Tag(i), words[i:i+1])
	}
	if !late {
		if err := weft.Send[uint64](ctx, other, startTag, nil); err != nil {
			return err
		}
	}
	return errors.Join(weft.WaitAll(ctx, requests...), verifyPattern(words, 1), world.Barrier(ctx))
}

const headToHeadWords = 64 << 20 / 8

func TestHeadToHeadSendsComplete(t *testing.T) {
	t.Parallel()
	runPair(t, func(ctx context.Context, world *weft.Team, other *weft.Peer) error {
		buf := fillPattern(make([]uint64, headToHeadWords), world.Rank())
		if err := weft.Send(ctx, other, 0, buf); err != nil {
			return err
		}
		return receiveAndVerify(ctx, other, 0, buf, other.Rank())
	})
}

// One error is enough to end the deadlock: the rank that gets it can then receive.
func TestHeadToHeadSendsOverTheBufferLimitAreReported(t *testing.T) {
	t.Parallel()
	runPair(t, func(ctx context.Context, world *weft.Team, other *weft.Peer) error {
		buf, stalled := fillPattern(make([]uint64, headToHeadWords), world.Rank()), []int{0}
		var incoming weft.Request
		err := weft.Send(ctx, other, 0, buf)
		if errors.Is(err, weft.ErrStalled) {
			stalled[0] = 1
			incoming = weft.StartRecv(other, 0, buf)
		} else if err != nil {
			return err
		}
		if err := weft.Allreduce(ctx, world, stalled, stalled, weft.Sum); err != nil {
			return err
		}
		if stalled[0] == 0 {
			return errors.New("both sends completed, although each is larger than the buffer limit")
		}
		if stalled[0] == 2 || incoming == (weft.Request{}) {
			return nil
		}
		return errors.Join(weft.WaitAll(ctx, incoming), verifyPattern(buf, other.Rank()))
	}, weft.WithBudget(8<<20), weft.WithStallLimit(300*time.Millisecond))
}
