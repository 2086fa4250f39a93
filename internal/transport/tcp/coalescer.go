package tcp

import (
	"sync/atomic"
	"time"
)

const (
	// A frame that follows a gap longer than burstGap, about the cost of a write, starts a new burst.
	burstGap = 2 * time.Microsecond
	// maxCoalesceDelay bounds how long a continuing burst is buffered.
	maxCoalesceDelay = 50 * time.Microsecond
	// A flush later than lateFlushDelay after the last frame means that the caller went on to compute.
	lateFlushDelay = 200 * time.Microsecond
	// A burst of more than maxShortBurst frames is long. Only one in maxShortBurst of its frames is timed,
	// since reading the clock is half the cost of a frame.
	maxShortBurst = 8
	// A stream is at least minStreamBursts long bursts, each within maxCoalesceDelay of the one before.
	minStreamBursts = 16
)

// burstTracker is what the coalescers of an endpoint share, so that a burst is recognized however its frames are spread over
// the links. It changes with each write, not with each frame. A lost update only misjudges one gap.
type burstTracker struct {
	_ [falseSharingRange]byte
	// The endpoint is busy during a write and for burstGap after it. idleTotal is the rest of the time up to busyUntil.
	busyUntil, idleTotal atomic.Int64
	// bufferingLinks counts the links that are holding frames back.
	bufferingLinks atomic.Int64
	_              [falseSharingRange]byte
}

// getIdleTime converts a time to a clock that stops while the endpoint is busy.
func (b *burstTracker) getIdleTime(now time.Duration) time.Duration {
	return time.Duration(b.idleTotal.Load()) + max(now-time.Duration(b.busyUntil.Load()), 0)
}

func (b *burstTracker) recordWrite(start, end time.Duration) {
	b.idleTotal.Store(int64(b.getIdleTime(start)))
	b.busyUntil.Store(int64(end + burstGap))
}

// coalescer decides which frames of a link are written immediately: the first of a burst is, and the others are buffered.
// Its times are idle times, so writes to other links do not end a burst. Frames that other links buffer are
// not recorded, so its limits are multiplied by the number of those links.
//
// Two patterns change how many frames are written immediately:
//   - A program that sends a few frames and then computes would leave the last ones buffered until the engine's next tick,
//     so after a late flush it is that many. Otherwise 3 messages followed by 500 µs of computation take twice as long.
//   - In a stream it is none. Otherwise `weft bench --cells stream --sizes 8` takes 49% longer.
type coalescer struct {
	tracker *burstTracker
	// The times of the latest timed frame and of the latest write.
	lastFrame, lastWrite time.Duration
	// The first immediateFrames of the length frames in a burst are written immediately.
	length, immediateFrames int
	// streamBursts counts the long bursts that have closely followed each other.
	streamBursts int
	buffering    bool
}

func newCoalescer(tracker *burstTracker) coalescer {
	return coalescer{tracker: tracker, immediateFrames: 1}
}

// appendUntimed counts a frame that need not be timed, and reports false for one that must be.
func (c *coalescer) appendUntimed() bool {
	if !c.buffering || c.length <= maxShortBurst || c.length%maxShortBurst == 0 {
		return false
	}
	c.length++
	return true
}

// appendTimed counts a frame, and reports whether to write now.
func (c *coalescer) appendTimed(now time.Duration) bool {
	now = c.tracker.getIdleTime(now)
	linkCount := c.tracker.bufferingLinks.Load()
	// A long burst ends only after a write, as most of its gaps are not measured.
	inLongBurst := c.buffering && c.length > maxShortBurst
	if gap := now - max(c.lastFrame, c.lastWrite); !inLongBurst && gap > time.Duration(linkCount)*burstGap {
		c.startBurst(gap)
	}
	c.lastFrame = now
	c.length++
	isImmediate := c.length <= c.immediateFrames && c.streamBursts < minStreamBursts
	isOverdue := c.buffering && now-c.lastWrite > time.Duration(linkCount)*maxCoalesceDelay
	c.setBuffering(!isImmediate && !isOverdue)
	return !c.buffering
}

func (c *coalescer) startBurst(gap time.Duration) {
	c.streamBursts++
	if c.length <= maxShortBurst || gap > maxCoalesceDelay {
		c.streamBursts = 0
	}
	if c.length > maxShortBurst {
		c.immediateFrames = 1
	}
	c.length = 0
}

func (c *coalescer) setBuffering(buffering bool) {
	if buffering && !c.buffering {
		c.tracker.bufferingLinks.Add(1)
	} else if !buffering && c.buffering {
		c.tracker.bufferingLinks.Add(-1)
	}
	c.buffering = buffering
}

// beforeWrite precedes a write of frames that could have been coalesced.
func (c *coalescer) beforeWrite(now time.Duration) {
	c.lastWrite = c.tracker.getIdleTime(now)
	if c.buffering && c.length <= maxShortBurst && c.lastWrite-c.lastFrame > lateFlushDelay {
		c.immediateFrames = c.length
	}
}
