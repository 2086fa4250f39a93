//go:build !race

package simulator

import (
	"cmp"
	"context"
	"fmt"
	"hash"
	"hash/fnv"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"
)

// world is the scheduler of a simulation. Every other goroutine is blocked, at a
// yield point or in an engine, except the one that it has just resumed.
type world struct {
	t     *testing.T
	rng   *rand.Rand
	ranks []*rank
	pipes []*pipe
	// firstSize is the number of ranks that start with the job. While newcomersAreLate is set, no others come.
	firstSize        int
	newcomersAreLate bool
	// nicCount is the number of NICs of each rank. If it is not zero, rings between ranks have RMA.
	nicCount int
	firewall firewall
	// history is a digest of all that has happened.
	history hash.Hash64
	verbose bool
	failure error
	tasks   []*task
	lastID  int

	// mu guards parked, to which several goroutines may append concurrently.
	mu     sync.Mutex
	parked []*yieldPoint
}

// yieldPoint is where a goroutine waits to be scheduled.
type yieldPoint struct {
	rank *rank
	id   int
	// ready is nil if the goroutine is always runnable. It also becomes runnable at deadline, unless that is zero.
	ready    func() bool
	deadline time.Time
	resume   chan struct{}
}

// task is a blocking call on a goroutine of its own.
type task struct {
	name   string
	rank   *rank
	cancel context.CancelFunc
	done   bool
}

type taskID struct{}

// hangTimeout is the simulated time that pending operations may take once no new one is started.
const hangTimeout = 20 * time.Second

func newWorld(t *testing.T, seed uint64, verbose bool) *world {
	w := &world{t: t, rng: rand.New(rand.NewPCG(seed, 0)), history: fnv.New64a(), verbose: verbose}
	w.nicCount = pick(w, 0, 0, 1, 3)
	w.firewall = w.pickFirewall()
	return w
}

func (w *world) logEvent(format string, args ...any) {
	fmt.Fprintf(w.history, format, args...)
	if w.verbose {
		w.t.Logf(format, args...)
	}
}

func (w *world) check(condition bool, format string, args ...any) {
	if !condition && w.failure == nil {
		w.failure = fmt.Errorf(format, args...)
		w.logEvent("FAILURE: %v", w.failure)
	}
}

func (w *world) isOneIn(oneIn int) bool { return w.rng.IntN(oneIn) == 0 }

func pick[T any](w *world, choices ...T) T { return choices[w.rng.IntN(len(choices))] }

func (w *world) newID() int {
	w.lastID++
	return w.lastID
}

func (w *world) park(g *yieldPoint) {
	g.resume = make(chan struct{})
	w.mu.Lock()
	w.parked = append(w.parked, g)
	w.mu.Unlock()
	<-g.resume
}

// spawn runs a call until it first blocks.
func (w *world) spawn(r *rank, name string, call func(ctx context.Context)) *task {
	ctx, cancel := context.WithCancel(context.WithValue(context.Background(), taskID{}, w.newID()))
	t := &task{name: name, rank: r, cancel: cancel}
	w.tasks = append(w.tasks, t)
	w.logEvent("rank %d calls %s", r.index, name)
	synctest.Wait()
	go func() {
		call(ctx)
		t.done = true
	}()
	synctest.Wait()
	return t
}

// runStep lets one goroutine run or some frames arrive, and reports false if nothing can happen now.
func (w *world) runStep() bool {
	synctest.Wait()
	slices.SortFunc(w.parked, func(a, b *yieldPoint) int { return cmp.Or(a.rank.index-b.rank.index, a.id-b.id) })
	// The lowest random delay is chosen, so a slow rank or pipe seldom runs while anything else can.
	var nextGoroutine *yieldPoint
	var nextPipe *pipe
	var lowest float64
	now := time.Now()
	isEarliest := func(slowdown float64) bool {
		delay := w.rng.ExpFloat64() * slowdown
		if (nextGoroutine != nil || nextPipe != nil) && delay >= lowest {
			return false
		}
		lowest, nextGoroutine, nextPipe = delay, nil, nil
		return true
	}
	for _, g := range w.parked {
		runnable := g.ready == nil || g.ready() || !g.deadline.IsZero() && !now.Before(g.deadline)
		if runnable && isEarliest(g.rank.slowdown) {
			nextGoroutine = g
		}
	}
	for _, p := range w.pipes {
		if p.inFlight() && isEarliest(p.slowdown) {
			nextPipe = p
		}
	}
	switch {
	case nextGoroutine != nil:
		w.parked = slices.DeleteFunc(w.parked, func(g *yieldPoint) bool { return g == nextGoroutine })
		close(nextGoroutine.resume)
		synctest.Wait()
	case nextPipe != nil:
		nextPipe.deliver()
	default:
		return false
	}
	return true
}

// runRandomSteps takes a few steps, and sometimes advances the clock.
func (w *world) runRandomSteps() {
	for range w.rng.IntN(pick(w, 1, 4, 16)) {
		w.runStep()
	}
	if w.isOneIn(8) {
		w.sleep(pick(w, 50*time.Microsecond, time.Millisecond, time.Millisecond, 300*time.Millisecond))
	}
}

func (w *world) sleep(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

// runUntil starts nothing, and polls no engine. It reports false after hangTimeout.
func (w *world) runUntil(done func() bool) bool {
	const maxSteps = 1_000_000
	start, delay := time.Now(), time.Millisecond
	for range maxSteps {
		synctest.Wait()
		switch {
		case done():
			return true
		case w.runStep():
		case time.Since(start) > hangTimeout:
			return false
		default:
			w.sleep(delay)
			delay = min(delay+delay/4, 50*time.Millisecond)
		}
	}
	return false
}

// waitForTasks runs until every call of a live rank has returned.
func (w *world) waitForTasks() {
	unfinished := func(t *task) bool { return !t.done && !t.rank.killed }
	if !w.runUntil(func() bool { return !slices.ContainsFunc(w.tasks, unfinished) }) {
		t := w.tasks[slices.IndexFunc(w.tasks, unfinished)]
		w.check(false, "hang: rank %d is still in %s", t.rank.index, t.name)
	}
}
