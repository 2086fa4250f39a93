package device

import (
	"fmt"
	"sync"
	"sync/atomic"
)

// A bounce buffer is registered device memory that stands between the user's and a NIC whose operations cannot be canceled.

const (
	// BounceBufferSize takes a NIC several times as long as the device takes to copy it.
	BounceBufferSize = 4 << 20
	maxBounceBuffers = 32
)

var errNoBounceBuffer = fmt.Errorf("all %d bounce buffers of the device are in use", maxBounceBuffers)

// bouncePool holds a device's bounce buffers, which it keeps until the manager closes.
type bouncePool struct {
	// getMu keeps a new buffer for the caller that has allocated it.
	getMu sync.Mutex
	// unowned has those without an owner. A NIC may still access them.
	unowned scratchPool
	count   atomic.Int32
	// isUnusable is set once a registration has failed.
	isUnusable atomic.Bool
}

// GetBounceBuffer returns a region of BounceBufferSize bytes for PutBounceBuffer, or nil if the device has none now.
// GetLocalRegions succeeds on it, and no NIC accesses it.
func (d *Device) GetBounceBuffer() *Region {
	p := &d.bounce
	p.getMu.Lock()
	defer p.getMu.Unlock()
	isIdle := func(r *Region) bool { return !r.local.IsInUse() }
	if r := p.unowned.take(isIdle); r != nil || p.isUnusable.Load() {
		return r
	}
	d.runOrDefer("cannot allocate a bounce buffer on a device; staging through host memory", d.addBounceBuffer)
	return p.unowned.take(isIdle)
}

func (d *Device) addBounceBuffer() error {
	p := &d.bounce
	if p.count.Add(1) > maxBounceBuffers {
		p.count.Add(-1)
		return errNoBounceBuffer
	}
	a, err := d.driver.Allocate(BounceBufferSize)
	if err != nil {
		p.count.Add(-1)
		return err
	}
	r := d.newRegion(a)
	if r.GetLocalRegions() == nil { // it has logged the cause
		p.isUnusable.Store(true)
		r.BeginClose()
		return nil
	}
	d.PutBounceBuffer(r)
	return nil
}

// PutBounceBuffer returns a region from GetBounceBuffer, whose operations have completed or have been canceled.
func (d *Device) PutBounceBuffer(r *Region) {
	p := &d.bounce.unowned
	p.mu.Lock()
	defer p.mu.Unlock()
	p.idle = append(p.idle, r)
}
