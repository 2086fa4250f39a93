package backoff

import "time"

// While goroutines compute on every P, one that sleeps gets a P again only when one of them is preempted, after 10 ms. Two
// ranks that wait for each other would pay that for each message. So a wait keeps its P until the peer has had time to get one.
// That takes the P from the computation, so holds have a budget: a small share of the time, and more while messages come in bursts.

const (
	// maxHoldDuration covers the peer's wait for the network poller and then for a P.
	maxHoldDuration = 25 * time.Millisecond
	// MinHoldDuration needs no budget, so that a peer that is holding can start a burst.
	MinHoldDuration = 200 * time.Microsecond
	// The budget grows by one part in holdShare of the time, and by burstCredit for each event that closely follows another.
	holdShare      = 20
	burstCredit    = 400 * time.Microsecond
	maxHoldDeficit = 4 * maxHoldDuration
	// holdSleepDuration is how long the thread sleeps between polls. sliceRenewalInterval is less than Go's time slice.
	holdSleepDuration    = 20 * time.Microsecond
	sliceRenewalInterval = 6 * time.Millisecond
)

// holdState decides when to keep a P.
type holdState struct {
	lastEvent, lastRenewal time.Duration
	// deficit is the time spent in holds that the budget has not covered yet.
	deficit time.Duration
}

func (h *holdState) hasBudget() bool { return h.deficit < maxHoldDeficit }

func (h *holdState) onEvent(now time.Duration) {
	gap := now - h.lastEvent
	if gap <= yieldDuration {
		h.deficit -= burstCredit
	} else if h.hasBudget() {
		h.deficit += min(gap, maxHoldDuration)
	}
	h.deficit = max(h.deficit-gap/holdShare, 0)
	h.lastEvent, h.lastRenewal = now, now
}

// IsSaturated reports whether goroutines appear to compute on every P. Next then decides for how long to poll.
func (p *Policy) IsSaturated() bool { return p.goroutines.computingCount > 0 }

func (p *Policy) shouldHold(now time.Duration) bool {
	waited := now - p.hold.lastEvent
	return p.IsSaturated() && (waited < MinHoldDuration || waited < maxHoldDuration && p.hold.hasBudget())
}

// holdProcessor gives the CPU to other threads for a moment, and the P only to goroutines that are not computing.
func (p *Policy) holdProcessor(now time.Duration) {
	if p.goroutines.findMissedRunnable() || now-p.hold.lastRenewal > sliceRenewalInterval {
		p.hold.lastRenewal = now
		p.yieldToGoroutines(now, true)
	} else {
		sleepThread(holdSleepDuration)
	}
}
