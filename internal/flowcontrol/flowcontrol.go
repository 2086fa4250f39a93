// Package flowcontrol is the accounting of credit-based flow control. It does no I/O and reads no clock.
//
// Each virtual channel of a connection has a window: the bytes of the receiver's memory that the sender may
// fill. The sender spends credit on each frame, and the receiver returns it in batches once the frame is consumed.
// To avoid deadlock, a window can grow with memory from a Pool that all peers share, and shrinks as its backlog does.
// The same Pool extends a window to the bandwidth-delay product of a long path.
package flowcontrol

import (
	"time"

	"github.com/weft/weft/internal/ordered"
)

// FrameCost is the credit that a frame takes beyond its payload: about the size of the record that holds it.
const FrameCost = 320

// Pool is a part of the receive-buffer limit.
type Pool struct{ capacity, used int }

// NewPool returns a pool of capacity bytes.
func NewPool(capacity int) Pool { return Pool{capacity: capacity} }

// Capacity returns the size of p in bytes.
func (p *Pool) Capacity() int { return p.capacity }

// Used returns the bytes that are taken.
func (p *Pool) Used() int { return p.used }

// Free returns the bytes that are not taken.
func (p *Pool) Free() int { return max(p.capacity-p.used, 0) }

// Take takes size bytes, even if fewer are free.
func (p *Pool) Take(size int) { p.used += size }

// Return undoes Take.
func (p *Pool) Return(size int) { p.used -= size }

// Sender is the sending side of a virtual channel. Its zero value has no credit. One goroutine may
// call Has, Spend and Refund while another calls the other methods, except for Revoke and ReleaseExtension.
type Sender struct {
	granted, spent uint64
	// requested is set from a credit request until the next grant.
	requested bool
	extension senderExtension
}

// Has reports whether there is credit for a frame that costs cost.
func (s *Sender) Has(cost int) bool { return s.getCredit() >= cost }

func (s *Sender) getCredit() int {
	return int(ordered.LoadAcquire(&s.granted) - ordered.LoadAcquire(&s.spent))
}

// Spend takes the credit for a frame.
func (s *Sender) Spend(cost int) { ordered.StoreRelease(&s.spent, s.spent+uint64(cost)) }

// Refund undoes Spend for a frame that was not sent.
func (s *Sender) Refund(cost int) { s.Spend(-cost) }

// Grant adds credit from the receiver.
func (s *Sender) Grant(credit int) {
	s.extension.consumed += credit
	ordered.StoreRelease(&s.granted, s.granted+uint64(credit))
	s.requested = false
}

// Revoke removes all credit.
func (s *Sender) Revoke() { ordered.StoreRelease(&s.granted, s.spent) }

// HasRequested reports whether a credit request is outstanding.
func (s *Sender) HasRequested() bool { return s.requested }

// MarkRequested records a credit request.
func (s *Sender) MarkRequested() { s.requested = true }

// Receiver is the receiving side of a virtual channel. The sender's credit is size - held - pending, less what is in flight.
type Receiver struct {
	// pending is credit that is free but not yet returned. It is due at batchSize.
	pending, batchSize int
	// held is in use by frames that wait here.
	held, size, initialSize int
	// extension is the part of size that only the sender can release.
	extension, requestedExtension int
	// exhausted is set while the sender waits for credit, and stalled once that has lasted for the stall timeout.
	exhausted, stalled bool
	exhaustedSince     time.Duration
}

// NewReceiver returns a window of size bytes, all of which the sender has as credit.
func NewReceiver(size int) Receiver {
	return Receiver{size: size, initialSize: size, batchSize: size / 4}
}

// Release frees the credit of a frame that was consumed at once, and reports whether to call TakeCredit.
func (r *Receiver) Release(cost int) bool {
	r.pending += cost
	return r.pending >= r.batchSize
}

// Charge accounts for a frame that must be kept, or reports false if the sender had no credit for it.
func (r *Receiver) Charge(cost int) bool {
	if r.held+cost > r.size {
		return false
	}
	r.held += cost
	return true
}

// Uncharge undoes Charge, and returns the part of cost to Release. A window that has grown returns the rest to pool.
func (r *Receiver) Uncharge(cost int, pool *Pool) int {
	r.held -= cost
	r.exhaustedSince, r.stalled = 0, false
	surplus := max(min(r.size-r.initialSize-r.extension-r.held, cost), 0)
	r.size -= surplus
	pool.Return(surplus)
	return cost - surplus
}

// TakeCredit returns the credit to send now.
func (r *Receiver) TakeCredit() int {
	credit := r.pending
	r.pending, r.exhausted, r.stalled, r.exhaustedSince = 0, false, false, 0
	return credit
}

// Size returns the size of the window.
func (r *Receiver) Size() int { return r.size }

// Grow doubles the window, as far as pool allows, and reports whether there is credit to send.
func (r *Receiver) Grow(pool *Pool) bool {
	const maxIncrement = 4 << 20
	increment := min(r.size, maxIncrement, pool.Free())
	pool.Take(increment)
	r.size += increment
	r.pending += increment
	return r.pending > 0
}

// HasGrownBy reports whether the window, less its extension, is at least factor times its initial size.
func (r *Receiver) HasGrownBy(factor int) bool { return r.size-r.extension >= factor*r.initialSize }

// OnRequest handles a credit request, and reports whether the window is exhausted. If a frame
// of maxCost would still fit, the credit that the sender lacks is already on its way.
func (r *Receiver) OnRequest(maxCost int) bool {
	exhausted := r.size-r.held-r.pending < maxCost
	r.exhausted = r.exhausted || exhausted
	return exhausted
}

// IsExhausted reports whether the sender is waiting for credit.
func (r *Receiver) IsExhausted() bool { return r.exhausted }

// MeasureBlocking returns for how long an exhausted window's backlog has not moved, counting from the first such call.
func (r *Receiver) MeasureBlocking(now time.Duration) time.Duration {
	if r.exhaustedSince == 0 {
		r.exhaustedSince = now
	}
	return now - r.exhaustedSince
}

// IsStalled reports whether MarkStalled has been called since the backlog last moved.
func (r *Receiver) IsStalled() bool { return r.stalled }

// MarkStalled records that the window has been exhausted for the stall timeout.
func (r *Receiver) MarkStalled() { r.stalled = true }

// Close returns to pool what the window has grown by but does not hold.
func (r *Receiver) Close(pool *Pool) {
	unused := r.size - max(r.initialSize, r.held)
	r.size -= unused
	r.exhausted, r.extension, r.requestedExtension = false, 0, 0
	pool.Return(unused)
}

// HeldOutsidePool returns what to add to Pool.Used for the memory that is in use. It is negative while growth is unused.
func (r *Receiver) HeldOutsidePool() int { return r.held - (r.size - r.initialSize) }
