package backoff

import (
	"runtime"
	"runtime/metrics"
	"sync/atomic"
	"time"
)

// A goroutine that the caller has just woken waits for the caller's P, so to yield to it is 20 times faster for the
// case handed-on. An unconditional Gosched would wake a thread each time, and would lose the P for 10 ms to any
// goroutine that computes. So the policy asks the runtime how many goroutines are runnable.

// goroutineState is what a Policy knows of the goroutines that compete for its P.
type goroutineState struct {
	// wereRunnable is set if goroutines were waiting for a P when the latest wait began.
	wereRunnable bool
	// computingCount is the number of runnable goroutines that would keep a P for a whole time slice.
	computingCount uint64
	// These sample the count at the start of a wait, and after a handler.
	atWait, afterHandler sampler
	sample               [1]metrics.Sample

	// The functions are stored, so that a go statement does not allocate.
	resumed             chan struct{}
	resume, placeholder func()
	// placeholderCount is 1 while the placeholder has not run.
	placeholderCount atomic.Uint64
}

// sampler skips queries, which take the scheduler's global lock. Each that finds nothing doubles the number that are skipped.
type sampler struct{ skipCount, skipsLeft int }

func (g *goroutineState) init() {
	g.sample[0].Name = "/sched/goroutines/runnable:goroutines"
	g.resumed = make(chan struct{})
	g.placeholder = func() { g.placeholderCount.Store(0) }
	g.resume = func() { g.resumed <- struct{}{} }
}

func (g *goroutineState) countRunnable() uint64 {
	metrics.Read(g.sample[:])
	count := g.sample[0].Value.Uint64()
	return count - min(g.placeholderCount.Load(), count)
}

// queryRunnable reports whether any goroutine that is not computing waits for a P.
func (g *goroutineState) queryRunnable() bool {
	count := g.countRunnable()
	g.computingCount = min(g.computingCount, count)
	return count > g.computingCount
}

// findMissedRunnable is queryRunnable for a wait that has proved long. If the samplers missed a goroutine, they start over.
func (g *goroutineState) findMissedRunnable() bool {
	found := g.queryRunnable()
	if found {
		g.atWait, g.afterHandler = sampler{}, sampler{}
	}
	return found
}

// sampleRunnable is queryRunnable, but mostly assumes the answer no after that answer.
func (g *goroutineState) sampleRunnable(s *sampler) bool {
	const maxSkipCount = 255
	if s.skipsLeft > 0 {
		s.skipsLeft--
		return false
	}
	if g.queryRunnable() {
		s.skipCount = 0
		return true
	}
	s.skipsLeft = s.skipCount
	s.skipCount = min(2*s.skipCount+1, maxSkipCount)
	return false
}

// HasRunnableGoroutines reports whether any goroutine that is not known to be computing waits for a P.
func (p *Policy) HasRunnableGoroutines() bool {
	return !p.config.AlwaysSleep && p.goroutines.queryRunnable()
}

// HasWokenGoroutines reports whether the caller should call YieldToWoken, after it has run code that may wake some.
func (p *Policy) HasWokenGoroutines() bool {
	return !p.config.AlwaysSleep && p.goroutines.sampleRunnable(&p.goroutines.afterHandler)
}

// YieldToWoken gives the caller's P to the goroutines that it has woken, at the time now. The caller must hold no lock.
//
// To wake a goroutine also wakes an idle thread, unless one is looking for work. That system call is most of the cost of
// a request. A thread goes on looking for about 50 µs if it sees a goroutine that is next on a running P, so this leaves an empty
// one there: 1.45 times faster for the case service. If the runtime stops doing so, only that gain is lost.
func (p *Policy) YieldToWoken(now time.Duration) {
	g := &p.goroutines
	p.yieldToGoroutines(now, true)
	if !p.IsSaturated() && g.placeholderCount.Swap(1) == 0 {
		go g.placeholder()
	}
}

// yieldToGoroutines runs the goroutines of the caller's P, and unless onlyLocal is set, those of the global queue.
func (p *Policy) yieldToGoroutines(now time.Duration, onlyLocal bool) {
	// The runtime preempts a goroutine after 10 ms.
	const computingDuration = 5 * time.Millisecond
	g := &p.goroutines
	if onlyLocal {
		// Gosched would queue the caller globally, behind preempted goroutines and within reach of another thread.
		// Each go statement moves the goroutine before it to the end of this P's own queue, which the P prefers.
		go g.resume()
		go func() {}()
		<-g.resumed
	} else {
		runtime.Gosched()
	}
	p.history.lastYieldEnd.Store(0)
	if end := p.config.Now(); end-now > computingDuration {
		p.hold.lastEvent = end
		g.computingCount = g.countRunnable()
	}
}
