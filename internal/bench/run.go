package bench

import (
	"cmp"
	"context"
	"fmt"
	"runtime"
	"slices"
	"time"

	"github.com/weft/weft"
)

// RoundTime is the default minimum duration of a timed round.
const RoundTime = 20 * time.Millisecond

const rounds = 5

// A runner is one rank's state during a run.
type runner struct {
	ctx        context.Context
	abort      context.CancelCauseFunc // cancels ctx, for an error on a background goroutine
	world      *weft.Team
	benchmarks []benchmark
	device     Device
	out, in    []int64
	sink       int64
}

// A workload is one rank's part in a case.
type workload struct {
	loop       func(calls int) error
	opsPerCall int          // operations in one call
	cleanup    func() error // optional

	// getCost, if set, returns the cost of the last loop, which replaces its elapsed time.
	getCost func() time.Duration
	// interval is the time between calls, if the workload paces them.
	interval time.Duration
	// minCallsPerMillisecond, times the round time, is the least number of calls in a round.
	minCallsPerMillisecond int
}

// newLoop returns a workload that calls op repeatedly.
func newLoop(opsPerCall int, op func() error) workload {
	return workload{opsPerCall: opsPerCall, loop: func(calls int) error {
		for range calls {
			if err := op(); err != nil {
				return err
			}
		}
		return nil
	}}
}

// newIdleLoop returns the workload of a rank that does not participate in a case.
func newIdleLoop(opsPerCall int) workload {
	return workload{opsPerCall: opsPerCall, loop: func(int) error { return nil }}
}

// Run times the cases, which come from [Plan] and do not include [Startup], on
// a team of at least two ranks. It is collective, and calls report on rank 0
// after each case.
//
// The number of calls in a round doubles until the slowest rank needs
// roundTime for them. A result is the median of five such rounds.
func Run(ctx context.Context, world *weft.Team, cases []Case, roundTime time.Duration, report func(Result) error) error {
	bufferSize := 0
	for _, c := range cases {
		if !c.IsService() {
			bufferSize = max(bufferSize, min(c.Bytes, mediumBytes)*max(window, world.Size()))
		}
	}
	r := &runner{ctx: ctx, world: world, benchmarks: allBenchmarks()}
	r.out, r.in = newBuffer(bufferSize/wordBytes), newBuffer(bufferSize/wordBytes)
	return r.run(cases, roundTime, report)
}

func (r *runner) run(cases []Case, roundTime time.Duration, report func(Result) error) error {
	r.ctx, r.abort = context.WithCancelCause(r.ctx)
	defer r.abort(nil)
	world := r.world
	if world.Size() < 2 {
		return fmt.Errorf("the benchmarks need at least 2 ranks, and this job has %d", world.Size())
	}
	for _, c := range cases {
		c.Ranks = world.Size()
		result, err := r.measure(c, roundTime)
		if err == nil && world.Rank() == 0 {
			err = report(result)
		}
		if err != nil {
			return fmt.Errorf("%v: %w", c, cmp.Or(context.Cause(r.ctx), err))
		}
	}
	return nil
}

func (r *runner) measure(c Case, roundTime time.Duration) (Result, error) {
	benchmarks := r.benchmarks
	i := slices.IndexFunc(benchmarks, func(b benchmark) bool { return b.name == c.Benchmark })
	if i < 0 || benchmarks[i].prepare == nil {
		return Result{}, fmt.Errorf("benchmark case %q cannot run inside a job", c.Benchmark)
	}
	work, err := benchmarks[i].prepare(r, c)
	if err != nil {
		return Result{}, err
	}
	calls, elapsed, err := work.measure(roundTime, func(calls int) (time.Duration, error) { return r.timeRound(work, calls) })
	if err != nil {
		return Result{}, err
	}
	allocs, err := r.countAllocations(work, calls)
	if err == nil && work.cleanup != nil {
		err = work.cleanup()
	}
	ops := float64(calls * work.opsPerCall)
	return Result{Case: c, Nanoseconds: float64(elapsed) / ops, Allocs: new(float64(allocs) / ops)}, err
}

// A roundFunc runs one round, and returns its time.
type roundFunc = func(calls int) (time.Duration, error)

// measure returns the number of calls in a round, and the median time of the rounds.
func (w workload) measure(roundTime time.Duration, runRound roundFunc) (calls int, elapsed time.Duration, err error) {
	calls, err = w.calibrate(roundTime, runRound)
	if err == nil {
		elapsed, err = medianOfRounds(func() (time.Duration, error) { return runRound(calls) })
	}
	return calls, elapsed, err
}

// calibrate returns the number of calls in a round. Its first round only warms up.
func (w workload) calibrate(roundTime time.Duration, runRound roundFunc) (int, error) {
	longRoundTime, calls := 10*roundTime, 2
	warmUpTime, err := runRound(calls)
	if err != nil {
		return 0, err
	}
	if w.interval > 0 {
		return max(calls, int(longRoundTime/w.interval)), nil // roundTime would have too few calls
	}
	if warmUpTime > longRoundTime {
		calls = 1
	}
	for ; ; calls *= 2 {
		if elapsed, err := runRound(calls); err != nil || elapsed >= roundTime && calls >= w.minCallsPerMillisecond*int(roundTime.Milliseconds()) {
			return calls, err
		}
	}
}

// timeCalls returns this process's time for one round.
func (w workload) timeCalls(calls int) (time.Duration, error) {
	start := time.Now()
	err := w.loop(calls)
	if w.getCost != nil {
		return w.getCost(), err
	}
	return time.Since(start), err
}

func medianOfRounds(round func() (time.Duration, error)) (time.Duration, error) {
	times := make([]time.Duration, rounds)
	for i := range times {
		var err error
		if times[i], err = round(); err != nil {
			return 0, err
		}
	}
	slices.Sort(times)
	return times[rounds/2], nil
}

// timeRound returns the slowest rank's time for one round.
func (r *runner) timeRound(work workload, calls int) (time.Duration, error) {
	if err := r.world.Barrier(r.ctx); err != nil {
		return 0, err
	}
	elapsed, err := work.timeCalls(calls)
	if err != nil {
		return 0, err
	}
	slowest, err := r.reduceMax(int64(elapsed))
	return time.Duration(slowest), err
}

// countAllocations returns the maximum, over the ranks, of the heap allocations in one round.
// It runs a separate round, since ReadMemStats stops the world.
func (r *runner) countAllocations(work workload, calls int) (int64, error) {
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	if err := r.world.Barrier(r.ctx); err != nil {
		return 0, err
	}
	if err := work.loop(calls); err != nil {
		return 0, err
	}
	runtime.ReadMemStats(&after)
	return r.reduceMax(int64(after.Mallocs - before.Mallocs))
}

func (r *runner) passBarrier() error { return r.world.Barrier(r.ctx) }

func (r *runner) reduceMax(value int64) (int64, error) {
	all := []int64{value}
	err := weft.Allreduce(r.ctx, r.world, all, all, weft.Max)
	return all[0], err
}

// buffers returns the first bytes of the send and receive buffers.
func (r *runner) buffers(bytes int) (out, in []int64) {
	return r.out[:bytes/wordBytes], r.in[:bytes/wordBytes]
}

// partner returns rank 1 on rank 0, rank 0 on rank 1, and nil on other ranks.
func (r *runner) partner() *weft.Peer {
	if r.world.Rank() > 1 {
		return nil
	}
	return r.world.Peer(1 - r.world.Rank())
}
