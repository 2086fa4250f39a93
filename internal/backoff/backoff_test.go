package backoff

import (
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"
)

// fakeClock advances by step at each reading.
type fakeClock struct{ now, step time.Duration }

func (c *fakeClock) read() time.Duration {
	c.now += c.step
	return c.now
}

func newPolicy(config Config, clock *fakeClock) *Policy {
	p := new(Policy)
	config.Now = clock.read
	p.Init(config)
	return p
}

// listPhases runs one wait until it sleeps, and returns its actions without repeats.
func listPhases(p *Policy, clock *fakeClock) (actions []Action) {
	// The wait has begun, so the test's own goroutines do not affect it.
	w := Wait{start: clock.read()}
	for action := Spin; action != Sleep; actions = append(actions, action) {
		now := clock.read()
		action = p.Next(&w, now)
		if action == Yield {
			p.Yield(&w, now)
		}
	}
	return slices.Compact(actions)
}

func TestPhasesOfAWait(t *testing.T) {
	for _, c := range []struct {
		config   Config
		expected []Action
	}{
		{Config{JobSize: 2}, []Action{Spin, EndSpin, Yield, Sleep}},
		{Config{JobSize: 1000, Oversubscribed: true}, []Action{Yield, EndSpin, Yield, Sleep}},
		{Config{JobSize: 2, Oversubscribed: true, AlwaysSleep: true}, []Action{Sleep}},
	} {
		clock := &fakeClock{step: time.Microsecond}
		if got := listPhases(newPolicy(c.config, clock), clock); !slices.Equal(got, c.expected) {
			t.Errorf("%+v: got the actions %v, expected %v", c.config, got, c.expected)
		}
	}
}

func TestThreeSlowYieldsStartAPeriodOfSleep(t *testing.T) {
	clock := &fakeClock{step: 2 * slowYieldDuration}
	p := newPolicy(Config{JobSize: 2}, clock)
	got := []bool{p.TryYield(), p.TryYield(), p.TryYield(), p.TryYield()}
	clock.now += sleepPeriod
	got = append(got, p.TryYield())
	if expected := []bool{true, true, true, false, true}; !slices.Equal(got, expected) {
		t.Errorf("TryYield returned %v, expected %v", got, expected)
	}
}

func TestARunnableGoroutineIsSeen(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	p := newPolicy(Config{JobSize: 2}, &fakeClock{step: 1})
	var done sync.WaitGroup
	var stop atomic.Bool
	done.Go(func() {
		for !stop.Load() { //nolint:revive // It spins, so that it stays runnable.
		}
	})
	if action := p.Next(new(Wait), 1); action != Yield || p.MaySpin() {
		t.Errorf("got action %d, expected a yield to the other goroutine", action)
	}
	stop.Store(true)
	done.Wait()
}
