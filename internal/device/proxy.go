package device

import (
	"fmt"
	"runtime"

	"golang.org/x/sys/unix"
)

// Proxy returns a slice that stands for the span, so that code which only slices and compares buffers can work on device
// memory. On a device it lies in host addresses that are reserved for the region, and faults if it is accessed.
func (s Span) Proxy() ([]byte, error) {
	r := s.Region
	if r == nil {
		return s.Host, nil
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.proxy == nil {
		reserved, err := unix.Mmap(-1, 0, r.Size, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANON)
		if err != nil {
			return nil, fmt.Errorf("reserving %d bytes of addresses for a device segment: %w", r.Size, err)
		}
		r.proxy = reserved
		runtime.AddCleanup(r, func(reserved []byte) { _ = unix.Munmap(reserved) }, reserved)
	}
	return r.proxy[s.Offset:][:s.Size:s.Size], nil
}
