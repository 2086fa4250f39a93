package faults

import (
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/weft/weft"
)

// In each job, ten senders are stopped and ten are killed.
const flooderCount, faultsPerJob = 3, 20

func TestAFailingSenderDoesNotAffectOthers(t *testing.T) {
	t.Parallel()
	failSenders(t, faultsPerJob)
}

func failSenders(t *testing.T, faults int) {
	forEachTransport(t, func(t *testing.T, transport string) {
		for i := 0; i < faults && !t.Failed(); i += faultsPerJob {
			job{ranks: 1 + flooderCount + faultsPerJob/2, transport: transport}.runWithKills(t, func(ctx context.Context, world *weft.Team) error {
				pids := make([]int, world.Size())
				if err := weft.Gather(ctx, world, pids, []int{syscall.Getpid()}, 0); err != nil {
					return err
				}
				if world.Rank() == 0 {
					return receiveFloods(ctx, world, pids)
				}
				return floodUntilKilled(ctx, world)
			})
		}
	})
}

// getFloodLength cycles through lengths that select each protocol.
func getFloodLength(i int) int { return []int{1, 100, 1000, 3, eagerWords, 20, 9 * eagerWords}[i%7] }

func floodUntilKilled(ctx context.Context, world *weft.Team) error {
	buf, err := weft.Make[uint64](world.Endpoint(), 9*eagerWords)
	if world.Rank()%2 == 0 {
		buf = make([]uint64, len(buf))
	}
	err = cmp.Or(err, receiveAndVerify(ctx, world.Peer(0), readyTag, nil, 0))
	for i := 0; err == nil; i++ {
		err = weft.Send(ctx, world.Peer(0), toTag, fillPattern(buf[:getFloodLength(i)], i<<8+world.Rank()))
	}
	return err
}

// A flood is the receiver's state for one sender.
type flood struct {
	pid      int
	received atomic.Int64
	killed   atomic.Bool
}

func (f *flood) receive(ctx context.Context, world *weft.Team, rank int) error {
	buf, err := weft.Make[uint64](world.Endpoint(), 9*eagerWords)
	err = cmp.Or(err, weft.Send[byte](ctx, world.Peer(rank), readyTag, nil))
	for i := 0; err == nil; i++ {
		err = receiveAndVerify(ctx, world.Peer(rank), toTag, buf[:getFloodLength(i)], i<<8+rank)
		f.received.Add(1)
	}
	if f.killed.Load() {
		return checkPeerError(err, rank)
	}
	return err
}

func (f *flood) kill() error {
	f.killed.Store(true)
	return sendSignal(f.pid, syscall.SIGKILL)
}

// receiveFloods keeps three senders flooding. Each one that is killed is replaced.
func receiveFloods(ctx context.Context, world *weft.Team, pids []int) (err error) {
	group, ctx := errgroup.WithContext(ctx)
	var floods []*flood
	// waitForProgress waits for a message of every protocol from each sender.
	waitForProgress := func(floods []*flood) error {
		for _, f := range floods {
			for targetCount := f.received.Load() + 7; f.received.Load() < targetCount && ctx.Err() == nil; {
				time.Sleep(100 * time.Microsecond)
			}
		}
		return ctx.Err()
	}
	for rank := 1; rank < world.Size() && err == nil; rank++ {
		f := &flood{pid: pids[rank]}
		group.Go(func() error { return f.receive(ctx, world, rank) })
		floods = append(floods, f)
		if len(floods) < flooderCount || rank == world.Size()-1 {
			continue
		}
		rand.Shuffle(flooderCount, func(i, j int) { floods[i], floods[j] = floods[j], floods[i] })
		err = cmp.Or(waitForProgress(floods), sendSignal(floods[0].pid, syscall.SIGSTOP), waitForProgress(floods[1:]),
			sendSignal(floods[0].pid, syscall.SIGCONT), waitForProgress(floods))
		busyWait(rand.N(time.Millisecond))
		err = cmp.Or(err, floods[0].kill())
		floods = floods[1:]
	}
	err = cmp.Or(err, waitForProgress(floods))
	for _, f := range floods {
		err = cmp.Or(err, f.kill())
	}
	if err = cmp.Or(group.Wait(), err); err != nil {
		return fmt.Errorf("receiving the floods: %w", err)
	}
	return nil
}
