package device

import (
	"math/bits"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// Scratch memory is allocated in powers of two from minScratchSize to maxRetainedScratchSize, and then in multiples of that.
	minScratchSize, maxRetainedScratchSize = 2 << 20, 64 << 20
	// scratchIdleTimeout is how long a larger region is kept unused. Allocating one, and importing it, takes milliseconds.
	scratchIdleTimeout = 5 * time.Second
)

// scratchPool holds the idle scratch regions of a device.
type scratchPool struct {
	mu   sync.Mutex
	idle []*Region
}

func roundScratchSize(size int) int {
	if size > maxRetainedScratchSize {
		return (size + maxRetainedScratchSize - 1) / maxRetainedScratchSize * maxRetainedScratchSize
	}
	return 1 << bits.Len(uint(max(size, minScratchSize)-1))
}

// take removes the first idle region that matches, or returns nil.
func (p *scratchPool) take(matches func(*Region) bool) *Region {
	p.mu.Lock()
	defer p.mu.Unlock()
	index := slices.IndexFunc(p.idle, matches)
	if index < 0 {
		return nil
	}
	r := p.idle[index]
	p.idle = slices.Delete(p.idle, index, index+1)
	return r
}

// GetScratch returns a region of at least size bytes for PutScratch, or nil if the device has none now.
func (d *Device) GetScratch(size int) *Region {
	rounded := roundScratchSize(size)
	fits := func(r *Region) bool { return r.Size == rounded }
	for {
		// Another goroutine may take the region that this one has allocated.
		if r := d.scratch.take(fits); r != nil || !d.addScratch(rounded) {
			return r
		}
	}
}

// addScratch adds a region to the pool, and reports whether it has done so by now.
func (d *Device) addScratch(size int) bool {
	var isAdded atomic.Bool
	d.runOrDefer("cannot allocate scratch memory on a device; a collective uses host memory", func() error {
		a, err := d.driver.Allocate(size)
		if err == nil {
			d.PutScratch(d.newExportedRegion(a))
			isAdded.Store(true)
		}
		return err
	})
	return isAdded.Load()
}

// PutScratch returns a region from GetScratch to the pool.
func (d *Device) PutScratch(r *Region) {
	p := &d.scratch
	p.mu.Lock()
	defer p.mu.Unlock()
	p.idle = append(p.idle, r)
	switch {
	case r.idleTimer != nil:
		r.idleTimer.Reset(scratchIdleTimeout)
	case r.Size > maxRetainedScratchSize:
		r.idleTimer = time.AfterFunc(scratchIdleTimeout, func() {
			if p.take(func(idle *Region) bool { return idle == r }) != nil {
				r.BeginClose()
			}
		})
	}
}
