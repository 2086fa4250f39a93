package faults

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"runtime"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/weft/weft"
)

// withRandomTimeout returns a context that is canceled already, or after a roughly log-uniform delay of up to maxDelay.
func withRandomTimeout(ctx context.Context, maxDelay time.Duration) context.Context {
	ctx, cancel := context.WithCancel(ctx)
	if scale := rand.IntN(9); scale == 8 {
		cancel()
	} else {
		time.AfterFunc(rand.N(maxDelay>>scale), cancel)
	}
	return ctx
}

// ignoreCancellation returns nil if err is nil or context.Canceled, and otherwise err prefixed with name.
func ignoreCancellation(name string, err error) error {
	if err == nil || errors.Is(err, context.Canceled) {
		return nil
	}
	return fmt.Errorf("%s: %w", name, err)
}

// If a call does not return, the stopped rank is never continued, and the job hangs.
func TestEveryCallReturnsWhenItsContextEnds(t *testing.T) {
	t.Parallel()
	for _, state := range []string{"running", "stopped"} {
		t.Run(state, func(t *testing.T) {
			runPair(t, func(ctx context.Context, world *weft.Team, other *weft.Peer) error {
				own, err := setUpTarget(world, os.Getpid())
				theirs := []target{own}
				if err = cmp.Or(err, weft.Broadcast(ctx, world, theirs, 1)); err != nil || world.Rank() == 1 {
					return cmp.Or(err, serveUntilBarrier(ctx, world), exerciseAllPairs(ctx, world))
				}
				if state == "stopped" {
					err = sendSignal(theirs[0].pid, syscall.SIGSTOP)
				}
				var group errgroup.Group
				for name, call := range listPeerCalls(world, 1, theirs[0], own) {
					group.Go(func() (err error) {
						for i := 0; i < scaled(20, 5) && err == nil; i++ {
							err = ignoreCancellation(name, call(withRandomTimeout(ctx, 10*time.Millisecond)))
						}
						return err
					})
				}
				err = cmp.Or(err, group.Wait(), sendSignal(theirs[0].pid, syscall.SIGCONT))
				return cmp.Or(err, other.Flush(ctx), world.Barrier(ctx), exerciseAllPairs(ctx, world))
			})
		})
	}
}

// serveUntilBarrier matches rank 0's sends and receives, until rank 0 enters a barrier.
func serveUntilBarrier(ctx context.Context, world *weft.Team) error {
	serveCtx, stop := context.WithCancel(ctx)
	in, err := weft.Make[uint64](world.Endpoint(), longWords)
	out := make([]uint64, longWords)
	checkResult := func(err error) error {
		if errors.Is(err, weft.ErrAborted) {
			return nil
		}
		return cmp.Or(err, serveCtx.Err())
	}
	waitForFailures := repeatUntilFailure(serveCtx, map[string]operation{
		"Recv": func(ctx context.Context) error {
			return checkResult(getError(weft.Recv(ctx, world.Peer(0), toTag, in)))
		},
		"Send": func(ctx context.Context) error { return checkResult(weft.SendSync(ctx, world.Peer(0), fromTag, out)) },
	})
	err = cmp.Or(err, world.Barrier(ctx))
	stop()
	for name, f := range waitForFailures() {
		err = cmp.Or(err, ignoreCancellation(name, f.err))
	}
	return err
}

// One rank's context ends at some point of a collective, or of the use of what it makes. The other ranks have no deadline.
func TestACanceledCollectiveLeavesNoRankWaiting(t *testing.T) {
	t.Parallel()
	cancelCollectives(t, scaled(12, 4))
}

func cancelCollectives(t *testing.T, rounds int) {
	shrink := newTeamCollective("Shrink", func(ctx context.Context, t *weft.Team) (*weft.Team, error) { return t.Shrink(ctx) })
	forEachTransport(t, func(t *testing.T, transport string) {
		job{ranks: 3, transport: transport}.run(t, func(ctx context.Context, world *weft.Team) error {
			for round := range rounds {
				for _, c := range append(collectives, shrink) {
					if err := cancelCollective(ctx, world, c, round); err != nil {
						return fmt.Errorf("%s: %w", c.name, err)
					}
				}
			}
			return nil
		})
	})
}

func cancelCollective(ctx context.Context, world *weft.Team, c collective, round int) error {
	team, err := world.Duplicate(ctx)
	// After several collectives, a team uses shared memory for them.
	for i := 0; i < round%2*10 && err == nil; i++ {
		err = team.Barrier(ctx)
	}
	if err = cmp.Or(err, world.Barrier(ctx)); err != nil {
		return err
	}
	canceller := round % world.Size()
	if world.Rank() == canceller {
		timeoutCtx := withRandomTimeout(ctx, 4*time.Millisecond)
		err = ignoreCancellation("the canceled call", cmp.Or(c.call(timeoutCtx, team), team.Close(timeoutCtx)))
	} else if err = cmp.Or(c.call(ctx, team), team.Close(ctx)); errors.Is(err, weft.ErrAborted) || errors.Is(err, weft.ErrClosed) {
		err = nil
	} else if _, isPeerError := errors.AsType[*weft.PeerError](err); isPeerError && (c.name == "NewEndpoint" || c.name == "Group.Join") {
		// An abandoned endpoint counts as failed, and so does a Group.Join leader that has closed the team.
		err = nil
	}
	return cmp.Or(err, world.Barrier(ctx))
}

func TestACanceledTransferStopsUsingItsBuffer(t *testing.T) {
	t.Parallel()
	cancelTransfers(t, 4<<20, scaled(16, 8))
}

func cancelTransfers(t *testing.T, bytes, trials int) {
	runPair(t, func(ctx context.Context, world *weft.Team, other *weft.Peer) error {
		mappable, err := weft.Make[uint64](world.Endpoint(), bytes/8)
		plain, spare := make([]uint64, bytes/8), make([]uint64, bytes/8)
		for trial := 0; trial < trials && err == nil; trial++ {
			x := transfer{world, other, [][]uint64{plain, mappable}[trial%2], spare, trial, time.Duration(bytes)}
			if trial%4 < 2 {
				err = x.cancelSend(ctx)
			} else {
				err = x.cancelRecv(ctx)
			}
		}
		return err
	})
}

// A transfer goes from rank 0 to rank 1, with its key as its tag. It takes less than maxDuration.
type transfer struct {
	world       *weft.Team
	other       *weft.Peer
	buf, spare  []uint64
	key         int
	maxDuration time.Duration
}

const overwritten = 1 << 20

func (x transfer) cancelSend(ctx context.Context) error {
	tag := weft.Tag(x.key)
	if x.world.Rank() == 0 {
		fillPattern(x.buf, x.key)
		err := cmp.Or(x.world.Barrier(ctx), weft.Send(withRandomTimeout(ctx, x.maxDuration), x.other, tag, x.buf))
		clear(x.buf[len(x.buf)-1:])
		clear(x.buf)
		return cmp.Or(ignoreCancellation("Send", err), weft.Broadcast(ctx, x.world, []bool{err == nil}, 0))
	}
	request, sent := weft.StartRecv(x.other, tag, x.buf), []bool{false}
	if err := cmp.Or(x.world.Barrier(ctx), weft.Broadcast(ctx, x.world, sent, 0)); err != nil {
		return err
	}
	if !sent[0] {
		request.Cancel()
	}
	_, err := request.Wait(ctx)
	if err == nil || sent[0] {
		return cmp.Or(err, verifyPattern(x.buf, x.key))
	}
	if !errors.Is(err, weft.ErrAborted) {
		return ignoreCancellation("the receive of a canceled send", err)
	}
	return nil
}

func (x transfer) cancelRecv(ctx context.Context) error {
	tag := weft.Tag(x.key)
	if x.world.Rank() == 0 {
		fillPattern(x.buf, x.key)
		return cmp.Or(x.world.Barrier(ctx), weft.Send(ctx, x.other, tag, x.buf))
	}
	err := cmp.Or(x.world.Barrier(ctx), receiveAndVerify(withRandomTimeout(ctx, x.maxDuration), x.other, tag, x.buf, x.key))
	if !errors.Is(err, context.Canceled) {
		return err
	}
	fillPattern(x.buf, overwritten)
	return cmp.Or(receiveAndVerify(ctx, x.other, tag, x.spare, x.key), verifyPattern(x.buf, overwritten))
}

func TestTimeoutsLeakNoMemory(t *testing.T) {
	t.Parallel()
	runTimeouts(t, scaled(20_000, 5_000))
}

// runTimeouts lets count sends of 64 MiB, and as many receives, time out on both ranks.
func runTimeouts(t *testing.T, count int) {
	const goroutines = 50
	runPair(t, func(ctx context.Context, world *weft.Team, other *weft.Peer) error {
		huge := make([]byte, 64<<20)
		var live [2]runtime.MemStats
		for phase, count := range []int{count / 10, count} {
			var group errgroup.Group
			for range goroutines {
				group.Go(func() error {
					for range count / goroutines {
						timeoutCtx, cancel := context.WithTimeout(ctx, rand.N(100*time.Microsecond))
						receive := weft.StartRecv(other, neverTag, huge[len(huge):])
						sendErr, receiveErr := weft.SendSync(timeoutCtx, other, toTag, huge), weft.WaitAll(timeoutCtx, receive)
						cancel()
						if !errors.Is(sendErr, context.DeadlineExceeded) || !errors.Is(receiveErr, context.DeadlineExceeded) {
							return fmt.Errorf("expected two timeouts, but got %w and %w", sendErr, receiveErr)
						}
					}
					return nil
				})
			}
			if err := cmp.Or(group.Wait(), world.Barrier(ctx)); err != nil {
				return err
			}
			runtime.GC()
			runtime.ReadMemStats(&live[phase])
		}
		// Pools may still grow to the size of a receive window.
		runtime.KeepAlive(huge)
		if live[1].HeapAlloc > live[0].HeapAlloc+3<<20 {
			return fmt.Errorf("the heap grew from %d to %d bytes", live[0].HeapAlloc, live[1].HeapAlloc)
		}
		return nil
	})
}
