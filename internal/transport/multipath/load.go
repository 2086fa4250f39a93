package multipath

import "time"

const (
	// rateHorizon is the busy time over which a rate is averaged.
	rateHorizon = 100 * time.Millisecond
	// A member with fewer pending bytes than minSampleSize has only probes in flight, and counts as idle.
	minSampleSize = 1 << 10
	// An unused member is measured again once the others have worked 1<<shift times as long as that would take.
	// The shift grows each time, so that one bad sample is soon corrected, and a slow member costs little.
	minRemeasureShift, maxRemeasureShift = 2, 6
)

// load is the work that has been assigned to a member, and the rate at which it completes while there is any.
type load struct {
	pendingBytes int
	// The member has completed doneBytes in busyTime, up to measuredUntil. Both decay.
	doneBytes               float64
	busyTime, measuredUntil time.Duration
	// bypassedBytes counts what has been assigned to other members since the last assignment to this one.
	bypassedBytes, remeasureShift int
	// skipsSample is set if the next completion may be delayed by work that was not assigned here.
	skipsSample bool
}

func (d *load) isIdle() bool { return d.pendingBytes < minSampleSize }

// getRate returns bytes per nanosecond, or 0 if that is unknown.
func (d *load) getRate() float64 {
	if d.busyTime == 0 {
		return 0
	}
	return d.doneBytes / float64(d.busyTime)
}

// isFull reports whether to hold back size more bytes, because the pending ones take over maxDelay or an unknown time.
func (d *load) isFull(size int, maxDelay time.Duration) bool {
	if d.getRate() == 0 {
		return !d.isIdle()
	}
	return d.pendingBytes >= max(2*size, int(d.getRate()*float64(maxDelay)))
}

func (d *load) forgetRate() { d.doneBytes, d.busyTime = 0, 0 }

// complete records that size of the pending bytes are done.
func (d *load) complete(size int, now time.Duration) {
	d.pendingBytes -= size
	if size < minSampleSize {
		return
	}
	if d.skipsSample {
		d.skipsSample, d.measuredUntil = false, now
		return
	}
	// A longer time says more about the peer's process than about the path.
	d.busyTime += min(max(now-d.measuredUntil, 1), rateHorizon)
	d.doneBytes += float64(size)
	d.measuredUntil = now
	if d.busyTime > rateHorizon {
		d.doneBytes *= float64(rateHorizon) / float64(d.busyTime)
		d.busyTime = rateHorizon
	}
}

// scheduler selects one of the loads of a member, or nil if the member cannot be used.
type scheduler func(*member) *load

func getFrameLoad(m *member) *load {
	if !m.isHealthy() {
		return nil
	}
	return &m.frameLoad
}

func (getLoad scheduler) sumRates(members []*member) (total float64) {
	for _, m := range members {
		if d := getLoad(m); d != nil {
			total += d.getRate()
		}
	}
	return total
}

// selectMember returns the member that would complete size more bytes first, or nil if none can be used. That
// equalizes their delays, and so divides a transfer by their rates. An idle member whose rate is unknown comes first.
func (getLoad scheduler) selectMember(members []*member, size int) (best *member) {
	const unknownRate = 1e-9
	totalRate, bestTime := getLoad.sumRates(members), 0.0
	for _, m := range members {
		d := getLoad(m)
		if d == nil {
			continue
		}
		if d.isIdle() && float64(d.bypassedBytes)*d.getRate() > float64(size<<d.remeasureShift)*totalRate {
			d.forgetRate()
			d.remeasureShift = min(d.remeasureShift+2, maxRemeasureShift)
		}
		if d.isIdle() && d.getRate() == 0 {
			return m
		}
		if finishTime := float64(d.pendingBytes+size) / max(d.getRate(), unknownRate); best == nil || finishTime < bestTime {
			best, bestTime = m, finishTime
		}
	}
	return best
}

// assign adds size bytes to the load selected.
func (getLoad scheduler) assign(members []*member, selected *load, size int, now time.Duration) {
	for _, m := range members {
		if d := getLoad(m); d != nil {
			d.bypassedBytes += size
		}
	}
	if selected.isIdle() {
		selected.measuredUntil = now
	} else {
		selected.remeasureShift = minRemeasureShift
	}
	selected.pendingBytes += size
	selected.bypassedBytes = 0
}
