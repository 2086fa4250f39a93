package memory

import (
	"errors"
	"fmt"
	"runtime"
	"runtime/debug"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// The Go runtime crashes if it cannot grow the heap because the process has vm.max_map_count
// virtual memory areas (VMAs). That limit is per process, so these counters are shared by all endpoints.
var (
	// vmaCount is the number of VMAs that segments use, including closed ones that await garbage collection.
	vmaCount atomic.Int64
	// closedSinceGC is the number of mappings that were closed since reserveVMAs last forced a collection.
	closedSinceGC atomic.Int64
	maxMapCount   = readMaxMapCount()
)

const (
	// overlayVMAs is the cost of a mapping in the middle of another, which it splits.
	overlayVMAs = 2
	// forcedGCInterval is the minimum number of closed mappings that justifies a forced collection.
	forcedGCInterval = 64
)

var errMappingLimit = errors.New("mapping limit reached")

// cacheVMALimit applies to mappings that messages can replace. It leaves the rest of totalVMALimit to the others.
func cacheVMALimit() int64 { return maxMapCount / 4 }
func totalVMALimit() int64 { return maxMapCount / 2 }

// reserveVMAs adds count to vmaCount unless the sum would exceed limit. It may run the garbage collector.
func reserveVMAs(count, limit int64) error {
	for collected := false; ; collected = true {
		if vmaCount.Add(count) <= limit {
			return nil
		}
		used := vmaCount.Add(-count)
		if collected || closedSinceGC.Load() < forcedGCInterval {
			return fmt.Errorf("%w: segments use %d mappings, and the limit is %d with vm.max_map_count = %d",
				errMappingLimit, used, limit, maxMapCount)
		}
		closedSinceGC.Store(0)
		RunFinalizers()
	}
}

// RunFinalizers runs the garbage collector and waits until the unreachable mappings are released.
func RunFinalizers() {
	const timeout = time.Second // A finalizer of the program may block the queue.
	// The order within one cycle is unspecified, so only the second sentinel follows all of the first cycle.
	for range 2 {
		done := make(chan struct{})
		runtime.SetFinalizer(new(*byte), func(**byte) { close(done) })
		runtime.GC()
		select {
		case <-done:
		case <-time.After(timeout):
		}
	}
}

// minCheckedSize is the smallest size that justifies the system calls of CheckSize.
const minCheckedSize = 16 << 20

// CheckSize rejects an allocation that would kill the process: Go cannot recover from a heap that fails to grow, and
// Linux's OOM killer ends a process whose pages cannot be allocated.
func CheckSize(size int) error {
	if size < minCheckedSize || checkAllocation(size) == nil {
		return nil
	}
	// Closed arrays hold their memory until they are collected.
	RunFinalizers()
	debug.FreeOSMemory()
	return checkAllocation(size)
}

func checkAllocation(size int) error {
	if err := checkAvailable(size); err != nil {
		return err
	}
	// A trial mapping shows whether a resource limit or strict overcommit forbids it.
	trial, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	if err != nil {
		return fmt.Errorf("cannot allocate %d bytes of memory: %w", size, err)
	}
	return unix.Munmap(trial)
}

func checkAvailable(size int) error {
	if available := readAvailable(); uint64(size) > available {
		return fmt.Errorf("%d bytes is more than the %d bytes of memory that are available", size, available)
	}
	return nil
}
