package memory

import (
	"errors"
	"fmt"
	"os"
	"sync"

	"github.com/weft/weft/internal/raw"
)

// viewSpace allocates the addresses of views. A view lies outside the Go heap, so that it does not raise
// the heap goal. The collector therefore cannot tell when its last slice is gone, and its addresses are
// never reused. Closed views are adjacent anonymous mappings with no pages, which the kernel merges.
var viewSpace addressAllocator

var errAddressLimit = errors.New("address space limit for views reached")

// addressAllocator is a bump allocator of virtual addresses. It is safe for concurrent use.
type addressAllocator struct {
	mu       sync.Mutex
	free     []byte
	reserved int
}

// allocate returns length bytes of anonymous memory, aligned for a mapping of that length.
func (a *addressAllocator) allocate(length int) ([]byte, error) {
	const minChunk = 16 << 20
	a.mu.Lock()
	defer a.mu.Unlock()
	alignment := chooseAlignment(length)
	if len(a.free) < length+alignment {
		// Geometric growth bounds the number of chunks, each of which may be a VMA.
		size, limit := max(length+alignment, roundToPages(a.reserved/4), minChunk), readViewSpaceLimit()
		if a.reserved+size > limit {
			return nil, fmt.Errorf("%w: need %d bytes, and %d of %d are used", errAddressLimit, size, a.reserved, limit)
		}
		chunk, err := reserveAddresses(size)
		if err != nil {
			return nil, err
		}
		a.free = chunk
		a.reserved += size
	}
	start := int(-raw.Address(a.free)) & (alignment - 1)
	allocated := a.free[start : start+length : start+length]
	a.free = a.free[start+length:]
	return allocated, nil
}

// newView maps a segment's file so that slices of Mapping.Bytes stay valid for ever. If no addresses are
// left outside the heap, it uses the heap, whose addresses are recycled, and passes the cause to onFallback.
func newView(file *os.File, onFallback func(cause error)) (*Mapping, error) {
	length, err := checkSegmentFile(file)
	if err != nil {
		return nil, err
	}
	mapped, cause := viewSpace.allocate(length)
	if cause != nil {
		if err := CheckSize(length); err != nil {
			return nil, err
		}
		onFallback(cause)
		heap, err := newPages(length, file)
		if err != nil {
			return nil, err
		}
		return attachMapping(heap.bytes, heap.detach)
	}
	if err := reserveVMAs(overlayVMAs, totalVMALimit()); err != nil {
		return nil, err
	}
	detach := func() error {
		defer vmaCount.Add(-overlayVMAs)
		return overlayUnreserved(mapped)
	}
	if err := overlay(mapped, file); err != nil {
		return nil, errors.Join(err, detach())
	}
	return attachMapping(mapped, detach)
}
