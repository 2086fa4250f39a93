package tcp

import (
	"math/rand/v2"
	"testing"
	"time"
)

// simulatedEndpoint drives the coalescers of several links, as their senders would, on a simulated clock.
type simulatedEndpoint struct {
	tracker    burstTracker
	links      []coalescer
	now        time.Duration
	writeCount int
}

func newSimulatedEndpoint(linkCount int) *simulatedEndpoint {
	e := &simulatedEndpoint{now: time.Second}
	for range linkCount {
		e.links = append(e.links, newCoalescer(&e.tracker))
	}
	return e
}

func (e *simulatedEndpoint) write(c *coalescer) {
	const writeDuration = 6 * time.Microsecond
	c.beforeWrite(e.now)
	c.setBuffering(false)
	e.tracker.recordWrite(e.now, e.now+writeDuration)
	e.now += writeDuration
	e.writeCount++
}

func (e *simulatedEndpoint) send(linkIndex int, gap time.Duration) {
	e.now += gap
	if c := &e.links[linkIndex]; !c.appendUntimed() && c.appendTimed(e.now) {
		e.write(c)
	}
}

// sendBurst sends frames to the links in turn, after a gap, and returns the number of writes.
func (e *simulatedEndpoint) sendBurst(gap time.Duration, frameCount int) int {
	e.now += gap
	e.writeCount = 0
	for i := range frameCount {
		e.send(i%len(e.links), 100*time.Nanosecond)
	}
	return e.writeCount
}

func (e *simulatedEndpoint) flush(delay time.Duration) {
	e.now += delay
	for i := range e.links {
		if e.links[i].buffering {
			e.write(&e.links[i])
		}
	}
}

func TestFirstFramesOfABurstAreWrittenImmediately(t *testing.T) {
	const roundTrip = 10 * time.Microsecond
	for _, linkCount := range []int{1, 2, 31} {
		e := newSimulatedEndpoint(linkCount)
		for _, step := range []struct {
			name string
			// frames and expectedWrites are for each link, in the last of the repeats.
			repeats, frames, expectedWrites int
			gap, flushDelay                 time.Duration
		}{
			{"a single frame", 1, 1, 1, time.Millisecond, 0},
			{"round trips", 100, 1, 1, roundTrip, 0},
			{"a few frames and a wait", 5, 3, 1, roundTrip, 0},
			{"a few frames, flushed late", 1, 3, 1, roundTrip, time.Millisecond},
			{"the same again", 1, 3, 3, roundTrip, time.Millisecond},
			{"a long burst after that", 1, 64, 3, roundTrip, 0},
			{"another long burst", 1, 64, 1, roundTrip, 0},
			{"a single frame after a long burst", 1, 1, 1, roundTrip, 0},
			{"a stream", minStreamBursts + 1, 64, 0, roundTrip, 0},
			{"a single frame long after a stream", 1, 1, 1, 2 * maxCoalesceDelay, 0},
			{"a burst that exceeds maxCoalesceDelay", 1, 800, 2, time.Millisecond, 0},
		} {
			writeCount := 0
			for range step.repeats {
				writeCount = e.sendBurst(step.gap, step.frames*linkCount)
				e.flush(step.flushDelay)
			}
			if writeCount != step.expectedWrites*linkCount {
				t.Errorf("%d links, %s: %d writes before the flush, expected %d each", linkCount, step.name, writeCount, step.expectedWrites)
			}
		}
	}
}

func TestFramesToRandomLinksAreCoalesced(t *testing.T) {
	const frameCount, meanGap = 100_000, 300 * time.Nanosecond
	for _, linkCount := range []int{1, 2, 3, 7, 31} {
		e, random := newSimulatedEndpoint(linkCount), rand.New(rand.NewPCG(uint64(linkCount), 0))
		for range frameCount {
			e.send(random.IntN(linkCount), time.Duration(random.ExpFloat64()*float64(meanGap)))
		}
		if e.writeCount > frameCount/100 {
			t.Errorf("%d frames to %d links took %d writes", frameCount, linkCount, e.writeCount)
		}
	}
}

func TestSingleFramesAreNotDelayedByABurstOnAnotherLink(t *testing.T) {
	e := newSimulatedEndpoint(2)
	for range 100 {
		for range 100 {
			e.send(0, 100*time.Nanosecond)
		}
		e.send(1, 0)
		if e.links[1].buffering {
			t.Fatalf("a single frame was buffered at %v", e.now)
		}
	}
}
