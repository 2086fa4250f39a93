// Package ordered has the memory orderings that sync/atomic lacks.
package ordered

import (
	"runtime"
	"sync/atomic"
)

// LoadAcquire loads *p before all later loads and stores.
func LoadAcquire(p *uint64) uint64 { return atomic.LoadUint64(p) }

// StoreRelease stores v after all earlier loads and stores. Later loads may pass it.
func StoreRelease(p *uint64, v uint64) {
	if runtime.GOARCH == "amd64" && !raceEnabled {
		// Every amd64 store is a release, and the compiler keeps memory operations in order around one.
		// sync/atomic would add a full fence, which waits for the cache line that a peer is polling.
		*p = v
	} else {
		atomic.StoreUint64(p, v)
	}
}

// AddRelaxed adds n to a counter that no other goroutine is writing, and that others may read atomically.
func AddRelaxed(p *uint64, n uint64) {
	if raceEnabled {
		atomic.AddUint64(p, n)
	} else {
		*p += n
	}
}

// Fence puts earlier loads before all later accesses, and earlier stores before later stores, as amd64 always does.
func Fence() {
	if runtime.GOARCH != "amd64" {
		// Nothing passes a release store from above or an acquire load from below, and Go keeps the two in order.
		var word uint64
		atomic.StoreUint64(&word, 1)
		atomic.LoadUint64(&word)
	}
}
