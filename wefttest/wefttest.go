// Package wefttest runs the ranks of a parallel program inside one go test:
//
//	func TestSolve(t *testing.T) { wefttest.Run(t, 4, solve) }
//
// where solve is the function that the program gives to [weft.Main].
package wefttest

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"testing"

	"github.com/weft/weft"
	"github.com/weft/weft/internal/bootstrap"
	"github.com/weft/weft/internal/config"
)

var errExited = errors.New("its goroutine exited, as by t.Fatal")

// Run runs body on n ranks, each a goroutine with an endpoint of its own, and
// returns when all have returned and closed. They communicate over the same transports
// as processes do, chosen by opts or WEFT_TRANSPORT.
//
// The first rank that returns an error fails the test: ctx is canceled on all
// ranks, and Run ends with tb.Fatalf. A body may close its endpoint itself;
// with a canceled context, that is how to simulate a process failure.
// [weft.Team.Replace] and [weft.Team.Grow] run body on new goroutines.
func Run(tb testing.TB, n int, body func(ctx context.Context, world *weft.Team) error, opts ...weft.Option) {
	tb.Helper()
	if n < 1 {
		tb.Fatalf("wefttest: a job cannot have %d ranks", n)
	}
	// The test's own context is canceled before its cleanups run.
	ctx, fail := context.WithCancelCause(context.WithoutCancel(tb.Context()))
	defer fail(nil)
	var ranks sync.WaitGroup
	start := func(job bootstrap.Job, rank int) {
		opts := append([]weft.Option{func(c *config.Config) { c.Job, c.SharesProcess = job, true }}, opts...)
		ranks.Go(func() {
			runRank(ctx, body, opts, func(err error) { fail(fmt.Errorf("rank %d of %d: %w", rank, job.Size(), err)) })
		})
	}
	for rank, job := range bootstrap.NewElasticLocalJobs(n, start) {
		start(job, rank)
	}
	ranks.Wait()
	if err := context.Cause(ctx); err != nil {
		tb.Fatalf("%v", err)
	}
}

func runRank(ctx context.Context, body func(context.Context, *weft.Team) error, opts []weft.Option, fail func(error)) {
	world, err := weft.Join(ctx, opts...)
	if err != nil {
		if !errors.Is(err, bootstrap.ErrNotAdmitted) {
			fail(err)
		}
		return
	}
	err = errExited
	defer func() {
		// Record err before Close, which causes secondary errors on the other ranks.
		if err != nil {
			fail(err)
		}
		if err := world.Endpoint().Close(ctx); err != nil && !errors.Is(err, weft.ErrClosed) {
			fail(err)
		}
	}()
	err = body(ctx, world)
}
