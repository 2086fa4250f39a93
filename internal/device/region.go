package device

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weft/weft/internal/memory"
)

// ErrRegionClosed is the error of a region after BeginClose.
var ErrRegionClosed = fmt.Errorf("the device segment is %w", memory.ErrClosed)

// Region is a reference-counted allocation. It is safe for concurrent use.
type Region struct {
	Allocation
	// Device performs its copies. Imported memory may reside on another device.
	Device *Device
	// Key identifies it to peers that receive messages from it. It is 0 if they cannot import it.
	Key uint64
	// BeginClose makes Acquire fail, and frees the region in the background after the last Release.
	BeginClose context.CancelFunc

	// BeginClose cancels closing. freed is closed once the allocation is freed and freeErr is set.
	closing context.Context
	freed   chan struct{}
	freeErr error

	registerOnce sync.Once
	local        memory.Registration
	// idleTimer belongs to the scratch pool.
	idleTimer *time.Timer
	// Accesses is held for reading by an access through a key, so that revoking the key can wait for it.
	Accesses sync.RWMutex
	// atomicsMu is held during an atomic, and checkMu during Check.
	atomicsMu, checkMu sync.Mutex

	// mu is never held during a call of the driver.
	mu    sync.Mutex
	users sync.WaitGroup
	// proxy is nil until Span.Proxy is called.
	proxy []byte
	// events has those that OrderAfter has recorded and waitForEvents has yet to take. isWaiting is set while that runs.
	events    []uintptr
	isWaiting bool
	// takenEvents belongs to waitForEvents. startWaiting is that method, bound once so that starting it does not allocate.
	takenEvents  []uintptr
	startWaiting func()
	// After failure is set, no more events count as completed.
	failure         error
	recordedEvents  atomic.Uint64
	completedEvents atomic.Uint64
}

// newRegion must be called between Manager.beginUse and users.End.
func (d *Device) newRegion(a Allocation) *Region {
	r := &Region{Allocation: a, Device: d, freed: make(chan struct{})}
	r.startWaiting = r.waitForEvents
	r.closing, r.BeginClose = context.WithCancel(d.manager.closing)
	d.manager.users.AfterFunc(r.closing, r.freeWhenUnused)
	return r
}

func (r *Region) freeWhenUnused() {
	// Taking the lock ensures that every Acquire that saw the region open is counted in users.
	r.mu.Lock()
	r.failure = ErrRegionClosed
	r.mu.Unlock()
	r.users.Wait()
	r.freeErr = r.Device.manager.registrations.close(r)
	if r.Free != nil {
		r.freeErr = errors.Join(r.freeErr, r.Device.gate.run(r.Free))
	}
	close(r.freed)
}

// Span returns the whole region.
func (r *Region) Span() Span { return Span{Region: r, Size: r.Size} }

// Contains reports whether an untrusted range lies within the region.
func (r *Region) Contains(offset, size uint64) bool {
	return offset <= uint64(r.Size) && size <= uint64(r.Size)-offset
}

// Err returns why the region cannot be used, or nil.
func (r *Region) Err() error {
	err := r.Acquire()
	if err == nil {
		r.Release()
	}
	return err
}

// Acquire keeps the region from being freed until Release. It fails if the region is unusable.
func (r *Region) Acquire() error {
	r.mu.Lock()
	err := r.cachedErrLocked()
	if err == nil {
		r.users.Add(1)
	}
	r.mu.Unlock()
	if err != nil || r.Check == nil {
		return err
	}
	r.checkMu.Lock()
	defer r.checkMu.Unlock()
	if err = r.Check(); err != nil {
		r.Release()
	}
	return err
}

// Release follows a successful Acquire.
func (r *Region) Release() { r.users.Done() }

// CachedErr is Err without a driver call. It reports only a closed region or a failed event.
func (r *Region) CachedErr() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.cachedErrLocked()
}

func (r *Region) cachedErrLocked() error {
	if r.closing.Err() != nil {
		return ErrRegionClosed
	}
	return r.failure
}

// WaitUntilFreed waits until the allocation has been freed after BeginClose.
func (r *Region) WaitUntilFreed(ctx context.Context) error {
	if err := memory.Await(ctx, r.freed); err != nil {
		return err
	}
	return r.freeErr
}

// OrderAfter makes spans from later calls of Span.Ordered wait for the work that is now in stream.
func (r *Region) OrderAfter(stream uintptr) error {
	if err := r.Acquire(); err != nil {
		return err
	}
	event, err := r.Device.driver.RecordEvent(stream)
	if err != nil {
		r.Release()
		return err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.events = append(r.events, event)
	r.recordedEvents.Add(1)
	if !r.isWaiting {
		r.isWaiting = true
		go r.startWaiting()
	}
	return nil
}

// waitForEvents waits for one event at a time, since each wait blocks a thread.
func (r *Region) waitForEvents() {
	for events := r.takeEvents(); len(events) > 0; events = r.takeEvents() {
		for _, event := range events {
			err := r.Device.driver.WaitForEvent(event)
			r.mu.Lock()
			if r.failure == nil && err == nil {
				r.completedEvents.Add(1)
			} else if r.failure == nil {
				r.failure = fmt.Errorf("the work that the device segment was ordered after has failed: %w", err)
			}
			r.mu.Unlock()
			r.Device.manager.onProgress()
			r.Release()
		}
	}
}

func (r *Region) takeEvents() []uintptr {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.takenEvents, r.events = r.events, r.takenEvents[:0]
	r.isWaiting = len(r.takenEvents) > 0
	return r.takenEvents
}

// NewSegment returns the region as a segment that can be bound.
func (r *Region) NewSegment() *memory.Segment {
	s := memory.Wrap(nil)
	s.Device = r
	return s
}

// Describe implements memory.DeviceMemory.
func (r *Region) Describe() (address uint64, size int, importable bool) {
	return r.Address, r.Size, r.Export != nil
}

// RegionOf returns the region of a segment, or nil if it is host memory.
func RegionOf(s *memory.Segment) *Region {
	r, _ := s.Device.(*Region)
	return r
}
