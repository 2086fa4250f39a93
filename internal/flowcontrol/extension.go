package flowcontrol

import "time"

// A sender cannot send more than a window in one round trip. On a long path it therefore requests an extension of the window,
// the receiver grants what it can from its Pool, and the sender releases it when it no longer uses it.

const (
	// maxBytesPerNanosecond is more than one connection carries.
	maxBytesPerNanosecond = 8
	// extensionFactor is how much a window grows in a round trip. Unused credit takes no memory, so overshooting costs little.
	extensionFactor = 8
	// minReviewPeriod is the shortest time over which the use of an extension is measured.
	minReviewPeriod = 500 * time.Millisecond
)

// Path is what a sender knows about its connection.
type Path struct {
	InitialWindow int
	RoundTripTime time.Duration
}

// getMaxExtension returns a bound on the bandwidth-delay product, or 0 if the initial window covers that well.
func (p Path) getMaxExtension() int {
	if size := int(p.RoundTripTime) * maxBytesPerNanosecond; size >= p.InitialWindow/2 {
		return size
	}
	return 0
}

// PrefersEager reports whether the round trip of a rendezvous costs more than buffering size bytes at the receiver.
func (p Path) PrefersEager(size int) bool { return size <= p.getMaxExtension()/4 }

// senderExtension is the sender's record of an extension.
type senderExtension struct {
	size      int
	requested bool
	// consumed is the credit that the receiver has returned since reviewedAt.
	consumed   int
	reviewedAt time.Duration
}

// RequestExtension returns the bytes to request from the receiver now, which may be 0.
func (s *Sender) RequestExtension(path Path) int {
	if s.extension.requested {
		return 0
	}
	size := max(min((extensionFactor-1)*(path.InitialWindow+s.extension.size), path.getMaxExtension()-s.extension.size), 0)
	s.extension.requested = size > 0
	return size
}

// Extend adds the receiver's grant, or reports false if none was requested.
func (s *Sender) Extend(size int, now time.Duration) bool {
	if !s.extension.requested {
		return false
	}
	s.Grant(size)
	s.extension = senderExtension{size: s.extension.size + size, reviewedAt: now}
	return true
}

// HasInExtension reports whether the extension alone covers cost, so that short frames keep the whole initial window.
func (s *Sender) HasInExtension(cost int, path Path) bool {
	return cost <= min(s.extension.size, s.getCredit()-path.InitialWindow)
}

// CanRelease reports whether some of an extension is unspent.
func (s *Sender) CanRelease() bool { return s.extension.size > 0 && s.getCredit() > 0 }

// ReviewExtension reports whether a period has ended in which less was consumed than the extension holds.
func (s *Sender) ReviewExtension(path Path, now time.Duration) (isUnderused bool) {
	if now-s.extension.reviewedAt < max(minReviewPeriod, 4*path.RoundTripTime) {
		return false
	}
	isUnderused = s.extension.consumed < s.extension.size
	s.extension.consumed, s.extension.reviewedAt = 0, now
	return isUnderused
}

// ReleaseExtension gives up as much of the extension as leaves minCredit, and returns that size.
func (s *Sender) ReleaseExtension(minCredit int) int {
	size := max(min(s.extension.size, s.getCredit()-minCredit), 0)
	s.extension.size -= size
	s.Spend(size)
	return size
}

// getExtensionSpace returns what extensions may take. The second half of p is for deadlock avoidance only.
func (p *Pool) getExtensionSpace() int { return p.capacity/2 - p.used }

// OnExtensionRequest records a request, which stands until GrantExtension can serve it.
func (r *Receiver) OnExtensionRequest(size int) { r.requestedExtension = size }

// GrantExtension returns the bytes to grant now, which may be 0. A larger window would not help a sender whose frames are
// waiting here. An extension never grows beyond the space that it leaves, so n busy senders get about 1/(n+1) each.
func (r *Receiver) GrantExtension(pool *Pool) int {
	available := (pool.getExtensionSpace() - r.extension) / 2
	if r.held > r.size/2 || available < r.batchSize {
		return 0
	}
	size := min(r.requestedExtension, available)
	pool.Take(size)
	r.size += size
	r.extension += size
	r.requestedExtension = 0
	return size
}

// ShouldRecall reports whether to ask the sender to release its extension, because other senders or deadlock avoidance need it.
func (r *Receiver) ShouldRecall(pool *Pool) bool {
	return r.extension > max(2*pool.getExtensionSpace(), 0)
}

// Shrink takes back what the sender has released, or reports false if it did not have that much.
func (r *Receiver) Shrink(size int, pool *Pool) bool {
	if size > min(r.extension, r.size-r.held-r.pending) {
		return false
	}
	r.size -= size
	r.extension -= size
	pool.Return(size)
	return true
}
