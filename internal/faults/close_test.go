package faults

import (
	"context"
	"testing"
	"time"

	"github.com/weft/weft"
	"github.com/weft/weft/wefttest"
)

// sendAndClose has rank 0 return as soon as its sends do, and rank 1 receive them after a delay.
func sendAndClose(delay time.Duration) rankFunc {
	return func(ctx context.Context, world *weft.Team) error {
		if world.Rank() == 1 {
			time.Sleep(delay)
		}
		for key, words := range []int{1, 0, 8192, 100, 8192, 1} {
			var err error
			if buf := make([]uint64, words); world.Rank() == 0 {
				err = weft.Send(ctx, world.Peer(1), 0, fillPattern(buf, key))
			} else {
				err = receiveAndVerify(ctx, world.Peer(0), 0, buf, key)
			}
			if err != nil {
				return err
			}
		}
		return nil
	}
}

func TestSendsOutliveTheirEndpoint(t *testing.T) {
	t.Parallel()
	closeAfterSending(t, 100)
}

func closeAfterSending(t *testing.T, jobCount int) {
	forEachTransport(t, func(t *testing.T, transport string) {
		for i := 0; i < jobCount && !t.Failed(); i++ {
			delay := time.Duration(i%3) * time.Millisecond
			wefttest.Run(t, 2, sendAndClose(delay), weft.WithTransport(transport))
		}
	})
}

func TestSendsOutliveTheirProcess(t *testing.T) {
	t.Parallel()
	forEachTransport(t, func(t *testing.T, transport string) {
		for range scaled(20, 5) {
			job{ranks: 2, transport: transport}.run(t, sendAndClose(10*time.Millisecond))
		}
	})
}
