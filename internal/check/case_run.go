package check

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/weft/weft"
)

// A caseRun is one rank's state during one case. It has its own team, which isolates the case's tags
// and handlers. Most cases use the team as a ring: they send to next and receive from previous.
type caseRun struct {
	config  Config
	out     io.Writer
	pattern *pattern

	team           *weft.Team
	next, previous *weft.Peer
	fail           func(error) // fails the case; for handlers, which cannot return an error
	detail         string      // appended to the report line of a case that passes
}

// The world team's handlers, which propagate a failure.
const (
	causeID weft.HandlerID = iota
	stopID
)

// A rankFailure is the cause of a failed case, as reported by one rank.
type rankFailure struct {
	rank  int
	cause string
}

func (f rankFailure) Error() string { return fmt.Sprintf("rank %d: %s", f.rank, f.cause) }
func (f rankFailure) Unwrap() error { return ErrFailed }

// run runs c. A failure on one rank cancels c on all ranks, including blocked ones.
func (t *caseRun) run(ctx context.Context, world *weft.Team, c testCase) error {
	var running sync.WaitGroup
	defer running.Wait()
	caseCtx, stop := context.WithCancel(ctx)
	defer stop()
	causes := make(firstError, 1)
	world.Handle(causeID, func(m *weft.Message) { causes.record(rankFailure{m.From, string(m.Payload)}) })
	world.Handle(stopID, func(*weft.Message) { stop() })

	team, err := world.Split(ctx, 0, world.Rank())
	if err != nil {
		return err
	}
	result := make(firstError, 1)
	t.fail = result.record
	t.setTeam(team)
	running.Go(func() {
		err := c.run(caseCtx, t)
		if err == nil {
			err = flushAndBarrier(caseCtx, team)
		}
		result.record(err)
	})

	// Every rank gets the cause before any is canceled, since cancellation produces secondary errors.
	if err := <-result; err != nil && caseCtx.Err() == nil {
		if notifyAllRanks(ctx, world, causeID, err.Error()) != nil || notifyAllRanks(ctx, world, stopID, "") != nil {
			return err
		}
	}
	causes.record(cmp.Or(ctx.Err(), world.Barrier(ctx)))
	if err := <-causes; err != nil {
		return err
	}
	return team.Close(ctx)
}

func (t *caseRun) setTeam(team *weft.Team) {
	t.team = team
	t.next = team.Peer((team.Rank() + 1) % team.Size())
	t.previous = team.Peer((team.Rank() + team.Size() - 1) % team.Size())
}

// A firstError is a channel of capacity one that keeps the first value recorded.
type firstError chan error

func (f firstError) record(err error) {
	select {
	case f <- err:
	default:
	}
}

// notifyAllRanks sends text to handler id on every rank, and returns once all have handled it.
func notifyAllRanks(ctx context.Context, world *weft.Team, id weft.HandlerID, text string) error {
	for rank := range world.Size() {
		if err := world.Peer(rank).Post(ctx, id, nil, []byte(text)); err != nil {
			return err
		}
	}
	return world.Flush(ctx)
}

// flushAndBarrier returns once the active messages of every rank have been handled.
func flushAndBarrier(ctx context.Context, team *weft.Team) error {
	if err := team.Flush(ctx); err != nil {
		return err
	}
	return team.Barrier(ctx)
}

// runConcurrently runs each task on its own goroutine, since a rank in a ring both sends and receives.
func runConcurrently(ctx context.Context, tasks ...func(context.Context) error) error {
	group, ctx := errgroup.WithContext(ctx)
	for _, task := range tasks {
		group.Go(func() error { return task(ctx) })
	}
	return group.Wait()
}

// pollUntil repeats a non-blocking call until it succeeds. It sleeps between attempts, since
// ranks may share a CPU.
func pollUntil(ctx context.Context, try func() (bool, error)) error {
	for ctx.Err() == nil {
		if done, err := try(); done || err != nil {
			return err
		}
		time.Sleep(time.Millisecond)
	}
	return ctx.Err()
}

// makePayload returns the contents of this rank's message number seq. They are read-only.
func (t *caseRun) makePayload(seq, size int) []byte {
	return t.pattern.contents(messageID{t.team.Rank(), seq, size})
}

const (
	largestSize = 64 << 20
	// Rank r > 0 sends at most sweepBytes/r bytes at once, so that many ranks fit on a small machine.
	sweepBytes = 2 << 20
)

// powersOfTwo returns 1, 2, 4 ... limit.
func powersOfTwo(limit int) []int {
	var sizes []int
	for size := 1; size <= limit; size *= 2 {
		sizes = append(sizes, size)
	}
	return sizes
}

// sweepSizes returns the sizes that a rank sends: 0, 1, 2, 4 ... up to largestSize for rank 0,
// and up to sweepBytes/rank for the others.
func sweepSizes(rank int) []int {
	limit := largestSize
	if rank > 0 {
		limit = sweepBytes / rank
	}
	return append([]int{0}, powersOfTwo(limit)...)
}
