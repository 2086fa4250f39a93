package faults

import (
	"context"
	"fmt"
	"math"
	"math/rand/v2"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/weft/weft"
)

// A waiter spins for some 20 µs, yields for up to 1 ms and then sleeps. A send that comes just as
// it changes from one to the next must still wake it; if not, the job hangs.
func TestNoWakeupIsLost(t *testing.T) { pingPongWithPauses(t, 30_000) }

func pingPongWithPauses(t *testing.T, roundTrips int) {
	const shortest, longest, oneIn = 10 * time.Microsecond, 2 * time.Millisecond, 500
	runPair(t, func(ctx context.Context, world *weft.Team, _ *weft.Peer) error {
		random := rand.New(rand.NewPCG(1, uint64(world.Rank())))
		return runPingPong(ctx, world, 0, roundTrips, func() {
			if random.IntN(oneIn) == 0 {
				busyWait(time.Duration(float64(shortest) * math.Pow(float64(longest/shortest), random.Float64())))
			}
		})
	})
}

// Neither rank waits inside weft, so only its progress goroutine can run the handler. That
// goroutine sleeps within a tick or two of the rank's last call.
func TestNoWakeupOfTheProgressGoroutineIsLost(t *testing.T) {
	t.Parallel()
	const longest = 2500 * time.Microsecond
	messageCount := scaled(500, 200)
	runPair(t, func(ctx context.Context, world *weft.Team, other *weft.Peer) error {
		handled := make(chan struct{}, messageCount)
		world.Handle(0, func(*weft.Message) { handled <- struct{}{} })
		random := rand.New(rand.NewPCG(1, uint64(world.Rank())))
		// An active message needs no response, so its sender rings the doorbell only once.
		for turn := range 2 * messageCount {
			if turn%2 != world.Rank() {
				<-handled
				continue
			}
			busyWait(time.Duration(random.Int64N(int64(longest))))
			if err := other.Post(ctx, 0, nil); err != nil {
				return err
			}
		}
		return nil
	})
}

// If every message woke every waiting goroutine, a thousand would cost hundreds of times more than one.
func TestCostDoesNotGrowWithWaitingGoroutines(t *testing.T) {
	roundTrips := scaled(20_000, 5_000)
	runPair(t, func(ctx context.Context, world *weft.Team, _ *weft.Peer) error {
		var limit time.Duration
		for _, goroutines := range []int{1, 10, 100, 1000} {
			cost, err := measureCPUTime(func() error {
				group, ctx := errgroup.WithContext(ctx)
				for tag := range weft.Tag(goroutines) {
					group.Go(func() error { return runPingPong(ctx, world, tag, roundTrips/goroutines, func() {}) })
				}
				return group.Wait()
			})
			if err != nil {
				return err
			}
			each := cost / time.Duration(roundTrips)
			if goroutines == 1 {
				limit = 10*each + scaled(100*time.Microsecond, time.Millisecond)
			} else if each > limit {
				return fmt.Errorf("with %d goroutines a round trip took %v of CPU time, over %v", goroutines, each, limit)
			}
		}
		return nil
	})
}
