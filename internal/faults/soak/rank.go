package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"sync/atomic"
	"syscall"

	"github.com/weft/weft"
	"github.com/weft/weft/internal/config"
)

const (
	cancelSignal = syscall.SIGUSR1
	finishSignal = syscall.SIGUSR2
)

var errCanceled = errors.New("canceled by a signal")

// A rank runs rounds of traffic on a team until one fails, and then continues with the team that Shrink or Replace returns.
type rank struct {
	seed     uint64
	replaces bool
	// cancel ends the operations on the current team.
	cancel    atomic.Pointer[context.CancelCauseFunc]
	finishing atomic.Bool
	buffers   buffers
}

func runRank(seed uint64, replaces bool) error {
	r := &rank{seed: seed, replaces: replaces}
	signals := make(chan os.Signal, 16)
	signal.Notify(signals, cancelSignal, finishSignal)
	go r.handleSignals(signals)
	before, err := listResources()
	if err != nil {
		return err
	}
	team, err := weft.Join(context.Background(), func(c *config.Config) { c.ForceSingleCopy = true })
	if err != nil {
		return err
	}
	if err := r.buffers.init(team.Endpoint()); err != nil {
		return err
	}
	fmt.Println("joined", os.Getpid(), os.Getppid())
	if err := r.runWithRecovery(team); err != nil {
		return err
	}
	r.buffers.check()
	if err := team.Endpoint().Close(context.Background()); err != nil {
		return err
	}
	// Slices from Make stay mapped for as long as the program holds them.
	r.buffers = buffers{}
	if err := checkLeaks(before); err != nil {
		return err
	}
	fmt.Println("closed", os.Getpid())
	return nil
}

func (r *rank) handleSignals(signals <-chan os.Signal) {
	for s := range signals {
		if cancel := r.cancel.Load(); s == finishSignal {
			r.finishing.Store(true)
		} else if cancel != nil {
			(*cancel)(errCanceled)
		}
	}
}

// runWithRecovery sets no deadline, so that any call that weft leaves waiting shows as a hang.
func (r *rank) runWithRecovery(team *weft.Team) error {
	for background := context.Background(); ; {
		ctx, cancel := context.WithCancelCause(background)
		r.cancel.Store(&cancel)
		team.Handle(cancelID, func(*weft.Message) { cancel(nil) })
		err := r.runTraffic(ctx, team)
		cancel(nil)
		_, isPeerError := errors.AsType[*weft.PeerError](err)
		if !isPeerError && !errors.Is(err, context.Canceled) || errors.Is(err, weft.ErrStalled) {
			return err
		}
		// weft notifies the other ranks of a failure, but not of a cancellation.
		for peer := 0; peer < team.Size() && errors.Is(context.Cause(ctx), errCanceled); peer++ {
			_ = team.Peer(peer).Post(background, cancelID, nil) // the peer may have been killed
		}
		next, err := r.getSuccessor(background, team)
		if err != nil {
			return err
		}
		_ = team.Close(background) // its collectives are revoked, or mismatched
		team = next
	}
}

func (r *rank) getSuccessor(ctx context.Context, team *weft.Team) (*weft.Team, error) {
	if r.replaces {
		// A member closes only when the job is finishing.
		if next, err := team.Replace(ctx); !errors.Is(err, weft.ErrClosed) {
			return next, err
		}
	}
	return team.Shrink(ctx)
}

// runTraffic returns nil once some member has received finishSignal.
func (r *rank) runTraffic(ctx context.Context, team *weft.Team) error {
	t, err := newTraffic(ctx, team, &r.buffers, r.seed<<16+uint64(team.Generation()))
	for finished := false; err == nil && !finished; {
		finished, err = t.runRound(ctx, r.finishing.Load())
		if err == nil {
			fmt.Println("round", os.Getpid(), team.Size(), team.Generation())
		}
	}
	return err
}
