package backoff

import (
	"runtime"
	"sync/atomic"
	"time"
)

// A slow yield went to a rank that is computing. Sleeping is then better, because the kernel runs a woken
// thread ahead of such a rank: 6 times faster for an allreduce of 4 ranks that share 2 CPUs with 4 that compute.
const (
	slowYieldDuration = time.Millisecond
	sleepPeriod       = 20 * time.Millisecond
	// One slow yield may be chance. Each adds slowYieldPenalty, each fast one subtracts 1, and the third starts a sleepPeriod.
	slowYieldPenalty = 16
)

// yieldHistory records what recent yields have cost.
type yieldHistory struct {
	penalty, count atomic.Int64
	// sleepUntil and lastYieldEnd are times; the latter is zero if unknown. runTime is roughly the longest recent run between two yields.
	sleepUntil, lastYieldEnd, runTime atomic.Int64
}

func (h *yieldHistory) prefersSleep(now time.Duration) bool { return int64(now) < h.sleepUntil.Load() }

// TryYield lets another rank have the CPU, or reports false if it is better to sleep.
func (p *Policy) TryYield() bool {
	// Most yields are not timed while none is slow, which spares two readings of the clock.
	const timingInterval = 8
	h := &p.history
	if h.penalty.Load() == 0 && !p.config.AlwaysSleep && h.count.Load()%timingInterval != 0 {
		h.lastYieldEnd.Store(0)
		p.yield()
		return true
	}
	now := p.config.Now()
	if h.prefersSleep(now) {
		return false
	}
	p.yieldTimed(now)
	return true
}

func (p *Policy) yield() {
	p.history.count.Add(1)
	if p.config.SharesProcess {
		runtime.Gosched()
	} else {
		YieldThread()
	}
}

// yieldTimed yields at the time start, and returns how long that took.
func (p *Policy) yieldTimed(start time.Duration) time.Duration {
	h := &p.history
	runTime := h.runTime.Load() * 31 / 32
	if lastEnd := h.lastYieldEnd.Load(); lastEnd != 0 {
		runTime = max(runTime, min(int64(start)-lastEnd, int64(slowYieldDuration)))
	}
	h.runTime.Store(runTime)
	p.yield()
	end := p.config.Now()
	h.lastYieldEnd.Store(int64(end))
	switch {
	case end-start <= slowYieldDuration+p.estimateRound(time.Duration(runTime)):
		if h.penalty.Load() > 0 {
			h.penalty.Add(-1)
		}
	case h.penalty.Load() <= slowYieldPenalty:
		h.penalty.Add(slowYieldPenalty)
	default:
		h.sleepUntil.Store(int64(end + sleepPeriod))
		h.lastYieldEnd.Store(0)
	}
	return end - start
}

// estimateRound returns how long the other ranks of a CPU may take to run once each, for runTime. If that counted
// as computing, all would sleep; and since waking them takes longer still, they would never go back to yielding.
func (p *Policy) estimateRound(runTime time.Duration) time.Duration {
	const minRunTime = 500 * time.Microsecond
	otherRanks := p.ranksPerCPU - 1
	return max(time.Duration(max(otherRanks-3, 0))*minRunTime, time.Duration(otherRanks)*runTime*3/2)
}
