package backoff

import (
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"
)

// measurePolling returns the share of the time for which w is open, over count events that are gap apart.
func measurePolling(w *PollWindow, gap time.Duration, count int) float64 {
	var open time.Duration
	for range count {
		w.OnEvent(w.lastEvent + gap)
		open += min(w.length, gap)
	}
	return float64(open) / float64(gap) / float64(count)
}

func TestThePollWindowCoversShortGapsOnly(t *testing.T) {
	var w PollWindow
	for _, gap := range []time.Duration{time.Millisecond, time.Microsecond, 10 * time.Millisecond, 300 * time.Microsecond, time.Millisecond} {
		share := measurePolling(&w, gap, 1000)
		if isShort := gap <= MaxPollWindow; isShort && share < 0.99 || !isShort && share > 0.001 {
			t.Errorf("with events %v apart, the window was open for %.4f of the time", gap, share)
		}
	}
}

func TestPairsOfEventsDoNotOpenThePollWindow(t *testing.T) {
	var w PollWindow
	for now := time.Second; now < 2*time.Second; now += time.Millisecond {
		w.OnEvent(now)
		w.OnEvent(now + 100*time.Microsecond)
		if w.IsOpen(now + 100*time.Microsecond) {
			t.Fatalf("the window is open at %v", now)
		}
	}
}

// countHolds returns after how many of count events, which are gap apart, p keeps its P for long.
func countHolds(p *Policy, gap time.Duration, count int) (holdCount int) {
	for range count {
		p.hold.onEvent(p.hold.lastEvent + gap)
		if p.shouldHold(p.hold.lastEvent + maxHoldDuration/2) {
			holdCount++
		}
	}
	return holdCount
}

func TestAProcessorIsHeldOnlyWithinItsBudget(t *testing.T) {
	p := newPolicy(Config{JobSize: 2}, &fakeClock{})
	if count := countHolds(p, time.Microsecond, 100); count != 0 {
		t.Errorf("%d holds with no computing goroutine", count)
	}
	p.goroutines.computingCount = 1
	const gap, eventCount = 20 * time.Millisecond, 2000
	if count := countHolds(p, gap, eventCount); count < eventCount/25 || count > eventCount/15 {
		t.Errorf("%d holds after %d single messages, expected about one in %d", count, eventCount, holdShare)
	}
	for range 100 {
		countHolds(p, time.Microsecond, 60)
		if countHolds(p, gap, 1) != 1 {
			t.Fatal("no hold after a burst")
		}
	}
}

func TestYieldsPassOverAComputingGoroutine(t *testing.T) {
	const yieldCount = 120
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	p := newPolicy(Config{JobSize: 2}, &fakeClock{})
	p.goroutines.computingCount = 1
	var computation sync.WaitGroup
	var steps atomic.Int64
	var stop atomic.Bool
	computation.Go(func() {
		for !stop.Load() {
			steps.Add(1)
		}
	})
	runtime.Gosched()
	lostCount := 0
	for range yieldCount {
		before, hasRun := steps.Load(), make(chan struct{})
		go close(hasRun)
		p.YieldToWoken(0)
		<-hasRun
		if steps.Load() != before {
			lostCount++
		}
	}
	stop.Store(true)
	computation.Wait()
	if lostCount > yieldCount/2 {
		t.Errorf("%d of %d yields ran the computation", lostCount, yieldCount)
	}
}
