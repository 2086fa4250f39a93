package cacheline

import (
	"time"

	"github.com/weft/weft/internal/raw"
)

// AdaptiveCopier copies to memory that other cores have read, and will read next. If they share the
// last-level cache (LLC) with this core, ordinary stores are fastest. If not, non-temporal stores are.
// Threads and virtual CPUs migrate, so it periodically times both on a sample. Its zero value is ready.
// Without it, `weft bench --cells pingpong --sizes 1048576` takes 19% longer between cores with separate LLCs.
//
// The destinations should cycle through one buffer in ascending order. The samples then fall on the same
// lines, which other copies never write with non-temporal stores: that would make the cache appear slow.
type AdaptiveCopier struct {
	// score is positive while non-temporal stores have been faster. The next sample is due after bytesUntilSample.
	score, bytesUntilSample int
	// lastCopy and lastSample are the destination addresses of the latest copy and the latest sample.
	lastCopy, lastSample uintptr
	// bestNonTemporal approximates the recent minimum time of a sample's non-temporal half.
	bestNonTemporal time.Duration
}

const (
	// SampleSize is the length of the memory that a sample overwrites.
	SampleSize = 8 << 10
	// These are in bytes. The second applies while ordinary stores have been consistently faster.
	sampleInterval, stableSampleInterval = 1 << 20, 8 << 20
	maxScore                             = 3
	// Non-temporal stores also slow the reader, so they must be faster by this factor.
	nonTemporalMargin = 4
	// minNonTemporalSize is the length from which non-temporal stores outweigh the fence after them.
	minNonTemporalSize = 1 << 10
)

// Copy is copy for slices that do not overlap.
func (c *AdaptiveCopier) Copy(dst, src []byte) {
	if len(src) < minNonTemporalSize {
		Copy(dst, src)
		return
	}
	c.bytesUntilSample -= len(src)
	if raw.Address(dst) <= c.lastCopy && len(src) >= SampleSize {
		c.SampleIfDue(dst, src)
	}
	c.lastCopy = raw.Address(dst)
	cached := len(src)
	if c.CrossesLLC() {
		sampleOffset := c.lastCopy - c.lastSample
		cached = min(cached, SampleSize-int(min(sampleOffset, SampleSize)))
	}
	Copy(dst, src[:cached])
	if cached < len(src) {
		CopyNonTemporal(dst[cached:], src[cached:])
	}
}

// SkipCopy reports whether ordinary stores suit size bytes. If so, it counts them as copied, and the caller writes them itself.
func (c *AdaptiveCopier) SkipCopy(size int) bool {
	if size < minNonTemporalSize {
		return true
	}
	if c.CrossesLLC() {
		return false
	}
	c.bytesUntilSample -= size
	return true
}

// CrossesLLC reports whether the reader has recently appeared to share no cache with this core.
func (c *AdaptiveCopier) CrossesLLC() bool { return c.score > 0 }

// SampleIfDue takes a sample, if one is due, by copying src and then zeros to the start of dst. Copy does
// so itself for long copies; a caller with shorter copies calls this when it wraps to its buffer's start.
func (c *AdaptiveCopier) SampleIfDue(dst, src []byte) {
	if c.bytesUntilSample >= 0 {
		return
	}
	// The source is loaded first, so that its cache misses are not timed.
	var source [SampleSize]byte
	copy(source[:], src)
	start := time.Now()
	CopyNonTemporal(dst, source[:SampleSize/2])
	nonTemporal := time.Since(start)
	Copy(dst[SampleSize/2:], source[SampleSize/2:])
	c.recordSample(nonTemporal, time.Since(start)-nonTemporal)
	c.bytesUntilSample = sampleInterval
	c.lastSample = raw.Address(dst)
	if c.score == 1-maxScore {
		c.bytesUntilSample = stableSampleInterval
	}
}

// recordSample updates the score. It compares against the best recent non-temporal time, because
// memory contention slows a short sample more than it does a long copy.
func (c *AdaptiveCopier) recordSample(nonTemporal, cached time.Duration) {
	c.bestNonTemporal += c.bestNonTemporal/32 + 1
	if c.bestNonTemporal == 1 || nonTemporal < c.bestNonTemporal {
		c.bestNonTemporal = nonTemporal
	}
	if cached > nonTemporalMargin*c.bestNonTemporal {
		c.score = min(c.score+1, maxScore)
	} else {
		c.score = max(c.score-1, 1-maxScore)
	}
}
