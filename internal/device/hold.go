package device

import (
	"sync"
	"sync/atomic"
)

// A user's stream that is held waits for an operation of weft. The driver may synchronize with every stream when it allocates,
// frees, imports or loads a kernel, and would then wait for the operation that waits for it. So those calls are made only
// while no stream is held, and an operation that cannot wait for one stages through the host.

// Gate excludes holds and synchronizing calls from each other. All the devices and endpoints of a process share one, since
// they share the driver's contexts.
type Gate struct {
	mu      sync.Mutex
	changed sync.Cond
	// holdCount is also read without mu.
	holdCount atomic.Int32
	callCount int
	// unprepared has the open devices for which no hold has called prepareBlockCopies.
	unprepared map[*Device]bool
}

// NewGate returns a gate with no holds.
func NewGate() *Gate {
	g := &Gate{unprepared: map[*Device]bool{}}
	g.changed.L = &g.mu
	return g
}

func (g *Gate) isHeld() bool { return g.holdCount.Load() > 0 }

// update calls change with the lock held, and wakes the waiters.
func (g *Gate) update(change func()) {
	g.mu.Lock()
	defer g.mu.Unlock()
	change()
	g.changed.Broadcast()
}

// tryBeginCall is beginCall that reports false instead of waiting.
func (g *Gate) tryBeginCall() bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.isHeld() {
		return false
	}
	g.callCount++
	return true
}

// beginCall waits until no stream is held, and delays new holds until endCall.
func (g *Gate) beginCall() {
	g.mu.Lock()
	defer g.mu.Unlock()
	for g.isHeld() {
		g.changed.Wait()
	}
	g.callCount++
}

func (g *Gate) endCall() { g.update(func() { g.callCount-- }) }

// run makes a call that may synchronize, once no stream is held.
func (g *Gate) run(call func() error) error {
	g.beginCall()
	defer g.endCall()
	return call()
}

// beginHold first has every device load its copy kernel, which an operation with a layout cannot do without.
func (g *Gate) beginHold() {
	g.mu.Lock()
	defer g.mu.Unlock()
	for g.callCount > 0 {
		g.changed.Wait()
	}
	if !g.isHeld() {
		// Device.close cannot begin while the lock is held.
		for d := range g.unprepared {
			_, _ = d.prepareBlockCopies() // An operation that needs it tries again, and reports the error.
		}
		clear(g.unprepared)
	}
	g.holdCount.Add(1)
}

func (g *Gate) endHold() { g.update(func() { g.holdCount.Add(-1) }) }

// runOrDefer makes a call that may synchronize, if no stream is held. Otherwise a goroutine makes it once none is, for the
// benefit of later operations. If the call fails, description is logged.
func (d *Device) runOrDefer(description string, call func() error) {
	m, g := d.manager, d.gate
	if !m.beginUse() {
		return
	}
	run := func() {
		defer m.users.End()
		defer g.endCall()
		if err := call(); err != nil {
			m.fallbacks.Report(description, err)
		}
	}
	if g.tryBeginCall() {
		run()
	} else if _, isDeferred := d.deferredCalls.LoadOrStore(description, true); isDeferred {
		m.users.End()
	} else {
		go func() {
			defer d.deferredCalls.Delete(description)
			g.beginCall()
			run()
		}()
	}
}

// HasHeldStream reports whether a stream of the process waits for a release.
func (d *Device) HasHeldStream() bool { return d.gate.isHeld() }

// Hold is a stream that waits for Release. Its zero value has been released.
type Hold struct {
	device    *Device
	semaphore int
}

// HoldStream has the later work in a stream of the user wait.
func (d *Device) HoldStream(stream uintptr) (Hold, error) {
	if !d.manager.beginUse() {
		return Hold{}, errManagerClosed
	}
	d.gate.beginHold()
	semaphore, err := d.driver.BlockStream(stream)
	if err != nil {
		d.gate.endHold()
		d.manager.users.End()
		return Hold{}, err
	}
	return Hold{d, semaphore}, nil
}

// Release lets the stream continue, and makes h the zero Hold. It does not call the driver's library.
func (h *Hold) Release() {
	if d := h.device; d != nil {
		d.driver.UnblockStream(h.semaphore)
		d.gate.endHold()
		d.manager.users.End()
	}
	*h = Hold{}
}
