package backoff

import "time"

const (
	// MaxPollWindow is a few times the cost of a sleep and a wake-up on both ends of a round trip.
	MaxPollWindow = 400 * time.Microsecond
	// minShortGaps keeps the chance pairs of a light load from starting to poll.
	minShortGaps = 3
)

// PollWindow says for how long to poll after an event, where otherwise one would sleep. As in Linux's haltpoll, the
// window grows when a longer one would have caught an event, and shrinks when none would have. Its zero value is closed.
type PollWindow struct {
	lastEvent, length time.Duration
	// shortGaps counts the latest consecutive gaps between events that MaxPollWindow covers.
	shortGaps int
}

// OnEvent records an event at the time now.
func (w *PollWindow) OnEvent(now time.Duration) {
	switch gap := now - w.lastEvent; {
	case gap > MaxPollWindow:
		w.shortGaps = 0
		w.length /= 2
		if w.length < SpinDuration {
			w.length = 0
		}
	case gap > w.length:
		w.shortGaps++
		if w.length > 0 || w.shortGaps >= minShortGaps {
			w.length = min(max(2*gap, SpinDuration), MaxPollWindow)
		}
	}
	w.lastEvent = now
}

// Extend restarts the window at the time now, without adapting its length.
func (w *PollWindow) Extend(now time.Duration) { w.lastEvent = now }

// IsOpen reports whether to poll at the time now.
func (w *PollWindow) IsOpen(now time.Duration) bool { return now-w.lastEvent < w.length }

// IsRecent reports whether the latest event was less than duration before now.
func (w *PollWindow) IsRecent(now, duration time.Duration) bool { return now-w.lastEvent < duration }
