// Package backoff is the waiting policy: spin, then yield the CPU, then sleep.
//
// Each heuristic names the case that it speeds up. docs/architecture.md has the measurements.
package backoff

import (
	"math"
	"runtime"
	"time"
)

const (
	// SpinDuration is how long a wait spins before it yields.
	SpinDuration = 20 * time.Microsecond
	// A wait sleeps after both yieldDuration and a minimum number of yields, since
	// one yield on an oversubscribed CPU can take longer without wasting any time.
	yieldDuration                      = time.Millisecond
	minYields, minOversubscribedYields = 8, 128
	// pollsPerClockRead is the number of idle polls between readings of the clock while spinning.
	pollsPerClockRead = 8
	// A yield that returns within noOpYieldDuration has run no other thread.
	noOpYieldDuration = 2 * time.Microsecond
	minNoOpYields     = 16
)

// Config describes the competition for a rank's CPUs.
type Config struct {
	// JobSize is the number of ranks. It is 1 for an endpoint that is in no job.
	JobSize int
	// Oversubscribed says that ranks outnumber CPUs, and SharesProcess that the other ranks are goroutines of this process.
	Oversubscribed, SharesProcess bool
	// AlwaysSleep disables spinning and yielding, for a simulation.
	AlwaysSleep bool
	// Now returns a monotonic time that is never zero.
	Now func() time.Duration
}

// Policy decides how the waits of one endpoint pass their time. Only TryYield is safe for concurrent use.
type Policy struct {
	config Config
	// ranksPerCPU estimates how many ranks the kernel runs in turn on one CPU.
	ranksPerCPU int
	goroutines  goroutineState
	// noOpYieldsNeeded is the number of yields that must run no other thread before the CPU counts as unshared.
	noOpYieldsNeeded int
	hold             holdState
	history          yieldHistory
}

// Init prepares p for use.
func (p *Policy) Init(config Config) {
	const maxRanksPerCPU = 128
	p.config, p.ranksPerCPU = config, 1
	p.goroutines.init()
	if config.Oversubscribed && !config.SharesProcess {
		p.ranksPerCPU = min((config.JobSize-1)/runtime.NumCPU()+1, maxRanksPerCPU)
	}
	if config.AlwaysSleep {
		p.history.sleepUntil.Store(math.MaxInt64)
		p.noOpYieldsNeeded = minNoOpYields
	}
}

// Wait is the state of one wait since it last made progress. Its zero value is a new wait.
type Wait struct {
	pollCount, yieldCount int
	start                 time.Duration
	spinEnded             bool
}

// Action is what a wait does next.
type Action uint8

// The actions.
const (
	Spin    Action = iota // Poll again.
	EndSpin               // Poll again. The wait has proved long, so it may take costly steps to end it.
	Yield                 // Release any lock, and call Policy.Yield.
	Sleep
)

// MaySpin reports whether a wait begins by spinning. An endpoint that is in no job and has one
// CPU spins once its yields show that its peers run elsewhere: 9 times faster for a ping-pong.
func (p *Policy) MaySpin() bool {
	return !p.goroutines.wereRunnable && (!p.config.Oversubscribed || p.config.JobSize == 1 && p.noOpYieldsNeeded == 0)
}

// CountIdlePoll follows a poll that found nothing, and reports whether to poll again without calling Next.
func (p *Policy) CountIdlePoll(w *Wait) bool {
	w.pollCount++
	return p.MaySpin() && !w.spinEnded && w.pollCount%pollsPerClockRead != 0
}

// IsScanDue reports whether a wait should also check the descriptors on which it expects no event.
func (w *Wait) IsScanDue() bool { return w.pollCount%(pollsPerClockRead*pollsPerClockRead) == 0 }

// HasSpun reports whether w has lasted for SpinDuration.
func (w *Wait) HasSpun() bool { return w.spinEnded }

// HasLasted reports whether w, which must have called Next, has lasted for duration at the time now.
func (w *Wait) HasLasted(duration, now time.Duration) bool { return now-w.start >= duration }

// Next returns what w does after an idle poll.
func (p *Policy) Next(w *Wait, now time.Duration) Action {
	if w.start == 0 {
		w.start = now
		if p.IsSaturated() {
			p.hold.onEvent(now)
		}
		p.goroutines.wereRunnable = !p.config.AlwaysSleep && p.goroutines.sampleRunnable(&p.goroutines.atWait)
	}
	requiredYields := minYields
	if p.ranksPerCPU > 1 {
		requiredYields = minOversubscribedYields
	}
	switch waited := now - w.start; {
	case !w.spinEnded && waited >= SpinDuration:
		w.spinEnded = true
		return EndSpin
	case !w.spinEnded && p.MaySpin():
		return Spin
	case p.shouldHold(now), now == w.start && p.goroutines.wereRunnable && !p.config.SharesProcess:
	case p.IsSaturated() || p.history.prefersSleep(now) || waited >= yieldDuration && w.yieldCount >= requiredYields:
		p.history.lastYieldEnd.Store(0)
		return Sleep
	}
	return Yield
}

// Yield gives the CPU to runnable goroutines, or else to other threads.
func (p *Policy) Yield(w *Wait, now time.Duration) {
	// A query adds a tenth to an oversubscribed barrier, so it is rare there while the answer is no.
	const oversubscribedQueryInterval = 16
	if now != w.start && p.shouldHold(now) {
		p.holdProcessor(now)
		return
	}
	var toGoroutines bool
	switch {
	case now == w.start:
		toGoroutines = p.goroutines.wereRunnable
	case p.ranksPerCPU > 1 && !p.goroutines.wereRunnable:
		toGoroutines = p.history.count.Load()%oversubscribedQueryInterval == 0 && p.goroutines.findMissedRunnable()
	case w.yieldCount%2 == 0:
		// Every second yield is to the kernel, as the thread that has those goroutines may need this CPU.
		toGoroutines = p.goroutines.findMissedRunnable()
	}
	w.yieldCount++
	if toGoroutines && !p.config.SharesProcess {
		p.yieldToGoroutines(now, p.IsSaturated())
	} else if p.yieldTimed(now) > noOpYieldDuration {
		p.noOpYieldsNeeded = minNoOpYields
	} else if p.noOpYieldsNeeded > 0 {
		p.noOpYieldsNeeded--
	}
}

// WaitForLock passes the time before attempt number attempt to take a lock whose holder may need this CPU or this P.
// It is slow to sleep, because Go's shortest sleep takes a millisecond in an idle process.
func WaitForLock(attempt int) {
	const spinCount, threadYieldCount, yieldCount = 1000, 64, 2048
	switch {
	case attempt < spinCount:
	case attempt > spinCount+yieldCount:
		time.Sleep(50 * time.Microsecond)
	case attempt > spinCount+threadYieldCount && attempt%4 == 3:
		runtime.Gosched()
	default:
		YieldThread()
	}
}
