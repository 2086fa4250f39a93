package device

import (
	"errors"
	"os"
	"sync"

	"github.com/weft/weft/internal/memory"
)

// localRegistrations holds the regions that are registered for this rank's own puts, gets and messages.
type localRegistrations struct {
	// mu is held while one is made or closed. Only goroutines that call the driver take it.
	mu       sync.Mutex
	byRegion map[*Region]*memory.Registration
}

// ExportDMABuf implements memory.DeviceMemory.
func (r *Region) ExportDMABuf() (memory.DMABuf, error) {
	if err := r.Acquire(); err != nil {
		return memory.DMABuf{}, err
	}
	defer r.Release()
	pageSize := uint64(os.Getpagesize())
	start, end := r.Address/pageSize*pageSize, (r.Address+uint64(r.Size)+pageSize-1)/pageSize*pageSize
	file, err := r.Device.driver.ExportDMABuf(start, int(end-start))
	return memory.DMABuf{File: file, Offset: int(r.Address - start), Size: r.Size}, err
}

// GetDeviceIndex implements memory.DeviceMemory.
func (r *Region) GetDeviceIndex() int { return r.DeviceIndex }

// RunInContext implements memory.DeviceMemory.
func (r *Region) RunInContext(work func() error) error { return r.Device.driver.RunInContext(work) }

// GetLocalRegions registers an acquired region on first use, and returns the NICs' keys, or nil if it must be staged.
func (r *Region) GetLocalRegions() []memory.Region {
	r.registerOnce.Do(func() {
		m := r.Device.manager
		l := &m.registrations
		l.mu.Lock()
		defer l.mu.Unlock()
		if m.closing.Err() != nil {
			return
		}
		address := memory.NewBinding(r.NewSegment(), 0, nil).Key.Address()
		registration, err := memory.RegisterDevice(m.Registrar, r, address, memory.Readable|memory.LocallyWritable)
		if err != nil {
			m.fallbacks.Report("cannot register a device segment for RDMA; staging through host memory", err, "size", r.Size)
			return
		}
		l.byRegion[r], r.local = registration, *registration
	})
	return r.local.Regions
}

// close closes the registration of only, or of all regions if that is nil.
func (l *localRegistrations) close(only *Region) (err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for r, registration := range l.byRegion {
		if only == nil || r == only {
			err = errors.Join(err, registration.Close())
			delete(l.byRegion, r)
		}
	}
	return err
}
