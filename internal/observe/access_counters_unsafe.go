package observe

import (
	"sync/atomic"
	"unsafe"

	"github.com/weft/weft/internal/ordered"
)

// An access to mapped memory takes a few nanoseconds, and an atomic addition would double that. So a stripe of counters
// belongs to one block of stack memory, and the goroutine that is running in that block adds to it with plain stores.
// No other can be running there, and a stack moves only at a function call. All other goroutines add atomically.

const (
	stripeCount = 64
	// stackBlockSize divides the size and the address of every goroutine's stack.
	stackBlockSize = 2048
	// maxCallerDistance is more than the frames between CountShared and a TryCount that has failed.
	maxCallerDistance = 512
)

// AccessCounters counts the accesses to one peer's mapped memory. Its methods need no lock.
type AccessCounters [stripeCount]accessStripe

// accessStripe fills a cache line.
type accessStripe struct {
	// owner is the number of a stack block, or zero. It is set once.
	owner       uint64
	own, shared accessCounts
	_           uint64
}

type accessCounts struct {
	operations uint64
	// bytes is indexed by AccessKind&1.
	bytes [2]uint64
}

func getStackAddress() uint64 {
	var local byte
	return uint64(uintptr(unsafe.Pointer(&local)))
}

// TryCount counts an access, unless it reports that the caller has no stripe.
func (c *AccessCounters) TryCount(kind AccessKind, size int) bool {
	block := getStackAddress() / stackBlockSize
	s := &c[block%stripeCount]
	if atomic.LoadUint64(&s.owner) != block {
		return false
	}
	ordered.AddRelaxed(&s.own.operations, 1)
	ordered.AddRelaxed(&s.own.bytes[kind&1], uint64(size))
	return true
}

// CountShared counts an access for which TryCount has failed. If mayClaim is set, the next TryCount is likely to succeed.
func (c *AccessCounters) CountShared(kind AccessKind, size int, mayClaim bool) {
	address := getStackAddress()
	counts := &c[address/stackBlockSize%stripeCount].shared
	atomic.AddUint64(&counts.operations, 1)
	atomic.AddUint64(&counts.bytes[kind&1], uint64(size))
	if mayClaim {
		c.claim(address / stackBlockSize)
		c.claim((address + maxCallerDistance) / stackBlockSize)
	}
}

func (c *AccessCounters) claim(block uint64) {
	if owner := &c[block%stripeCount].owner; atomic.LoadUint64(owner) == 0 {
		atomic.CompareAndSwapUint64(owner, 0, block)
	}
}

// Sum returns the totals.
func (c *AccessCounters) Sum() (total MappedAccess) {
	for i := range c {
		for _, counts := range [...]*accessCounts{&c[i].own, &c[i].shared} {
			total.Add(MappedAccess{
				Operations:   atomic.LoadUint64(&counts.operations),
				WrittenBytes: atomic.LoadUint64(&counts.bytes[MappedPut]),
				ReadBytes:    atomic.LoadUint64(&counts.bytes[MappedGet]),
			})
		}
	}
	return total
}
