package faults

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/weft/weft"
)

// The victim is opposite rank 0 in a ring of four, so the two need never connect.
const victim = 2

// The limit allows for a loaded machine. The long test uses the documented limit.
func TestAKilledPeerIsNamed(t *testing.T) { killDuringEveryCall(t, 10*time.Second) }

func killDuringEveryCall(t *testing.T, limit time.Duration) {
	forEachTransport(t, func(t *testing.T, transport string) {
		for _, state := range []string{"running", "stopped", "unconnected"} {
			t.Run(state, func(t *testing.T) {
				job{ranks: 4, transport: transport}.runWithKills(t, func(ctx context.Context, world *weft.Team) error {
					return surviveKill(ctx, world, state, limit)
				})
			})
		}
	})
}

// surviveKill has rank 0 kill the victim while every kind of operation depends on it.
func surviveKill(ctx context.Context, world *weft.Team, state string, limit time.Duration) error {
	own, err := setUpTarget(world, os.Getpid())
	if err != nil {
		return err
	}
	calls := map[string]operation{"Barrier": world.Barrier}
	for i := 0; i < len(collectives) && state != "unconnected"; i++ {
		team, err := world.Duplicate(ctx)
		if err != nil {
			return err
		}
		calls["a team's "+collectives[i].name] = func(ctx context.Context) error { return collectives[i].call(ctx, team) }
	}
	// A message goes around the ring from rank 1. It tells rank 0 that all ranks are ready, and carries the victim's PID and keys.
	theirs := []target{own}
	if world.Rank() != 1 {
		err = getError(weft.Recv(ctx, world.Peer((world.Rank()+3)%4), readyTag, theirs))
	}
	if world.Rank() == victim {
		theirs[0] = own
	}
	if world.Rank() != 0 {
		err = cmp.Or(err, weft.Send(ctx, world.Peer((world.Rank()+1)%4), readyTag, theirs))
	}
	if err != nil {
		return err
	}
	switch world.Rank() {
	case victim:
		if state == "unconnected" {
			time.Sleep(jobTimeout)
		}
		return serveUntilKilled(ctx, world, calls)
	case 0:
		maps.Copy(calls, listPeerCalls(world, victim, theirs[0], own))
		if state == "unconnected" && world.Peer(victim).Stats().Transport != "" {
			return errors.New("the victim is connected")
		}
		if state != "running" {
			err = sendSignal(theirs[0].pid, syscall.SIGSTOP)
		}
	}
	waitForFailures, killedAt := repeatUntilFailure(ctx, calls), []int64{0}
	if world.Rank() == 0 {
		time.Sleep(30*time.Millisecond + rand.N(30*time.Millisecond))
		killedAt[0] = time.Now().UnixNano()
		err = cmp.Or(err, sendSignal(theirs[0].pid, syscall.SIGKILL))
	}
	failures := waitForFailures()
	survivors, shrinkErr := world.Shrink(ctx)
	if err = cmp.Or(err, shrinkErr); err != nil {
		return err
	}
	err = weft.Broadcast(ctx, survivors, killedAt, 0)
	var slowest time.Duration
	for name, f := range failures {
		delay := f.at.Sub(time.Unix(0, killedAt[0]))
		checkErr := checkPeerError(f.err, victim)
		if _, isPeerError := errors.AsType[*weft.PeerError](f.err); isPeerError && name == "a team's NewEndpoint" {
			checkErr = nil // an endpoint that a survivor could not create also counts as failed
		}
		if checkErr != nil || delay < 0 || delay > limit {
			err = errors.Join(err, fmt.Errorf("%s ended %v after the kill, with: %w", name, delay, f.err))
		}
		slowest = max(slowest, delay)
	}
	if world.Rank() == 0 {
		fmt.Printf("%d kinds of call failed within %v\n", len(failures), slowest.Round(time.Millisecond))
	}
	return cmp.Or(err, exerciseAllPairs(ctx, survivors))
}

// serveUntilKilled matches rank 0's sends and receives until this rank is killed.
func serveUntilKilled(ctx context.Context, world *weft.Team, calls map[string]operation) error {
	out := make([]uint64, longWords)
	in, err := weft.Make[uint64](world.Endpoint(), longWords)
	calls["Recv"] = func(ctx context.Context) error { return getError(weft.Recv(ctx, world.Peer(0), toTag, in)) }
	calls["Send"] = func(ctx context.Context) error { return weft.SendSync(ctx, world.Peer(0), fromTag, out) }
	return cmp.Or(err, fmt.Errorf("the victim's calls failed before it was killed: %v", repeatUntilFailure(ctx, calls)()))
}

type failure struct {
	err error
	at  time.Time
}

// repeatUntilFailure repeats all the calls concurrently. It returns a function that waits for them to fail.
func repeatUntilFailure(ctx context.Context, calls map[string]operation) func() map[string]*failure {
	var all sync.WaitGroup
	failures := map[string]*failure{}
	for name, call := range calls {
		f := new(failure)
		failures[name] = f
		all.Go(func() {
			for f.err = call(ctx); f.err == nil; f.err = call(ctx) {
				time.Sleep(time.Millisecond)
			}
			f.at = time.Now()
		})
	}
	return func() map[string]*failure {
		all.Wait()
		return failures
	}
}
