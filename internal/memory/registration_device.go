package memory

import (
	"cmp"
	"errors"
	"fmt"
	"os"
)

// DMABuf is a range of device memory that Linux's dma-buf shares with a NIC.
type DMABuf struct {
	// File belongs to the caller of ExportDMABuf. A registration does not need it to stay open.
	File *os.File
	// Offset is less than the size of a page.
	Offset, Size int
}

// DeviceRegistrar is a Registrar whose NICs can access device memory.
type DeviceRegistrar interface {
	// RegisterDevice is Register for device memory, and never declines it without an error.
	// preferredAddress has the same offset in its page as memory.
	RegisterDevice(memory DeviceMemory, preferredAddress uint64, flags Flags) (*Registration, error)
}

var errNoDeviceRegistrar = fmt.Errorf("of the transports, only rdma and ofi access device memory: %w", errors.ErrUnsupported)

// RegisterDevice registers device memory with each of r that can, and fails if none can. A NIC's writes there keep their order.
func RegisterDevice(r Registrar, memory DeviceMemory, preferredAddress uint64, flags Flags) (*Registration, error) {
	all, _ := r.(Registrars)
	var parts []*Registration
	var causes error
	for _, member := range all {
		if registrar, ok := member.(DeviceRegistrar); ok {
			part, err := registrar.RegisterDevice(memory, preferredAddress, flags)
			if causes = errors.Join(causes, err); err == nil {
				parts = append(parts, part)
			}
		}
	}
	if parts == nil {
		return nil, cmp.Or(causes, errNoDeviceRegistrar)
	}
	return combineRegistrations(parts), nil
}
