// Farm counts the primes below a limit, and completes even if workers are killed.
//
//	weft run --keep-going -n 4 ./examples/farm [-limit 2000000000] [-tasks 400] [-crash 2]
//
// Rank 0 splits the range into tasks and sends them to the other ranks, one at a
// time. When a worker fails, its task goes to another, or to rank 0 if none is
// left. Kill workers yourself, or have some kill themselves with -crash. At the
// end rank 0 verifies the sum by another method. A failure of rank 0 ends the job.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"syscall"

	"golang.org/x/sync/errgroup"

	"github.com/weft/weft"
)

const (
	taskTag, resultTag weft.Tag = 1, 2

	maxLimit, maxTasks = 1 << 40, 1 << 20
)

// A task is the range [First, End). An empty message instead of a task tells the worker to exit.
type task struct{ First, End int }

func main() {
	limit := flag.Int("limit", 2_000_000_000, "count the primes below this")
	tasks := flag.Int("tasks", 400, "the number of tasks")
	crash := flag.Int("crash", 0, "this many workers kill themselves during a task")
	flag.Usage = func() {
		fmt.Fprintln(flag.CommandLine.Output(), "Example: weft run --keep-going -n 4 ./examples/farm -crash 2")
		flag.PrintDefaults()
	}
	flag.Parse()

	weft.Main(func(ctx context.Context, world *weft.Team) error {
		switch {
		case flag.NArg() > 0:
			return fmt.Errorf("unexpected argument %q", flag.Arg(0))
		case *limit < 0 || *limit > maxLimit:
			return fmt.Errorf("-limit is %d, and must be from 0 to %d", *limit, maxLimit)
		case *tasks < 1 || *tasks > maxTasks:
			return fmt.Errorf("-tasks is %d, and must be from 1 to %d", *tasks, maxTasks)
		case world.Rank() > 0:
			return runWorker(ctx, world.Peer(0), world.Rank() <= *crash)
		}
		count, err := runCoordinator(ctx, world, *limit, *tasks)
		if err == nil {
			err = verifyCount(count, *limit)
		}
		if err == nil {
			fmt.Printf("there are %d primes below %d, and a second method agrees\n", count, *limit)
		}
		return err
	})
}

func runWorker(ctx context.Context, coordinator *weft.Peer, crash bool) error {
	for next := make([]task, 1); ; {
		status, err := weft.Recv(ctx, coordinator, taskTag, next)
		if err != nil || status.Len == 0 {
			return err
		}
		count := sieve(next[0])
		if crash {
			return syscall.Kill(os.Getpid(), syscall.SIGKILL)
		}
		if err := weft.Send(ctx, coordinator, resultTag, []int{count}); err != nil {
			return err
		}
	}
}

// runCoordinator starts a goroutine per worker, so each receive names its source and fails
// only if that worker does.
func runCoordinator(ctx context.Context, world *weft.Team, limit, tasks int) (sum int, err error) {
	pending, counts := make(chan task, tasks), make(chan int, tasks)
	for i := range tasks {
		pending <- task{limit * i / tasks, limit * (i + 1) / tasks}
	}
	supervisors, ctx := errgroup.WithContext(ctx)
	for rank := 1; rank < world.Size(); rank++ {
		supervisors.Go(func() error { return superviseWorker(ctx, world.Peer(rank), pending, counts) })
	}
	workersDone := make(chan struct{})
	go func() {
		err = supervisors.Wait()
		close(workersDone)
	}()
	for range tasks {
		select {
		case count := <-counts:
			sum += count
		case <-workersDone:
			if err != nil {
				return 0, err
			}
			// Each task that has not been counted is in one of the channels.
			if len(counts) == 0 {
				counts <- sieve(<-pending)
			}
			sum += <-counts
		}
	}
	close(pending)
	<-workersDone
	return sum, err
}

// superviseWorker keeps a worker busy until there are no more tasks or the worker fails.
func superviseWorker(ctx context.Context, worker *weft.Peer, pending chan task, counts chan<- int) error {
	for count := []int{0}; ; counts <- count[0] {
		var next task
		var more bool
		select {
		case next, more = <-pending:
		case <-ctx.Done():
			return ctx.Err()
		}
		if !more {
			return ignorePeerError(weft.Send[task](ctx, worker, taskTag, nil))
		}
		err := weft.Send(ctx, worker, taskTag, []task{next})
		if err == nil {
			_, err = weft.Recv(ctx, worker, resultTag, count)
		}
		if err != nil {
			fmt.Printf("worker %d is lost, so %d to %d will be done again\n", worker.Rank(), next.First, next.End)
			pending <- next
			return ignorePeerError(err)
		}
	}
}

func ignorePeerError(err error) error {
	if _, isPeerError := errors.AsType[*weft.PeerError](err); isPeerError {
		return nil
	}
	return err
}

func verifyCount(count, limit int) error {
	if expected := countPrimes(limit); count != expected {
		return fmt.Errorf("the farm counted %d primes, but there are %d", count, expected)
	}
	return nil
}
