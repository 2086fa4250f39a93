package faults

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/weft/weft"
	"github.com/weft/weft/internal/topology"
)

// A rank that spins while the one it waits for needs its CPU wastes whole time slices, of
// milliseconds each, at every step of every barrier.
func TestOversubscribedRanksUseLittleCPU(t *testing.T) {
	rounds, limit := scaled(200, 30), scaled(2*time.Millisecond, 10*time.Millisecond)
	forEachTransport(t, func(t *testing.T, transport string) {
		useTwoCPUs(t)
		job{ranks: 32, transport: transport}.run(t, func(ctx context.Context, world *weft.Team) error {
			// The first round makes the connections.
			if err := runRingRounds(ctx, world, 1); err != nil {
				return err
			}
			cost, err := measureCPUTime(func() error { return runRingRounds(ctx, world, rounds) })
			if each := cost / time.Duration(rounds); err == nil && each > limit {
				return fmt.Errorf("a round took %v of this rank's CPU time", each)
			}
			return err
		})
	})
}

// runRingRounds repeats a shift around the ring, a sum of what was shifted, and a barrier.
func runRingRounds(ctx context.Context, world *weft.Team, rounds int) error {
	rank, ranks := world.Rank(), world.Size()
	next, previous := world.Peer((rank+1)%ranks), world.Peer((rank+ranks-1)%ranks)
	for round := range rounds {
		sum := []int{0}
		_, err := weft.SendRecv(ctx, next, 0, []int{round}, previous, 0, sum)
		if err := errors.Join(err, weft.Allreduce(ctx, world, sum, sum, weft.Sum), world.Barrier(ctx)); err != nil {
			return err
		}
		if sum[0] != round*ranks {
			return fmt.Errorf("the sum of round %d is %d", round, sum[0])
		}
	}
	return nil
}

// useTwoCPUs restricts the jobs that this test starts to two CPUs. The thread is never unlocked, so it ends
// with the test.
func useTwoCPUs(t *testing.T) {
	if !topology.CanBind || isRank() {
		return
	}
	runtime.LockOSThread()
	mask, err := topology.GetAffinity()
	if err == nil {
		err = topology.BindThread(mask[:min(2, len(mask))])
	}
	if err != nil {
		t.Fatal(err)
	}
}

// Rank 0 sleeps while the others wait for it: in Recv, in Await, in SendSync and in Barrier.
func TestABlockedRankUsesNoCPU(t *testing.T) {
	blocked := scaled(10*time.Second, 5*time.Second)
	blockedJob := func(ctx context.Context, world *weft.Team) error {
		if err := exerciseAllPairs(ctx, world); err != nil {
			return err
		}
		handled := false
		world.Handle(1, func(*weft.Message) { handled = true })
		wait := []func() error{
			func() error {
				time.Sleep(blocked)
				return errors.Join(
					weft.Send[uint64](ctx, world.Peer(1), 1, nil),
					world.Peer(2).Post(ctx, 1, nil),
					receiveAndVerify(ctx, world.Peer(3), 1, nil, 0))
			},
			func() error { return receiveAndVerify(ctx, world.Peer(0), 1, nil, 0) },
			func() error { return world.Await(ctx, func() bool { return handled }) },
			func() error { return weft.SendSync[uint64](ctx, world.Peer(0), 1, nil) },
			func() error { return nil },
		}[world.Rank()]
		cost, err := measureCPUTime(func() error { return errors.Join(wait(), world.Barrier(ctx)) })
		if err == nil && cost > blocked/100 {
			return fmt.Errorf("used %v of CPU time while blocked for %v", cost, blocked)
		}
		return err
	}

	// The jobs are idle, so they start now and run in parallel with the tests that need the CPUs.
	var jobs errgroup.Group
	for _, transport := range listTransports() {
		var out strings.Builder
		cmd := job{ranks: 5, transport: transport}.newCommand(t, blockedJob)
		cmd.Stdout, cmd.Stderr = &out, &out
		if err := cmd.Start(); err != nil {
			t.Fatal(err)
		}
		jobs.Go(func() error {
			if err := cmd.Wait(); err != nil {
				return fmt.Errorf("%s: %w\n%s", transport, err, &out)
			}
			return nil
		})
	}
	t.Parallel()
	if err := jobs.Wait(); err != nil {
		t.Error(err)
	}
}
