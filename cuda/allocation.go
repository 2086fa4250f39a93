package cuda

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/weft/weft"
	"github.com/weft/weft/internal/device"
)

func (d *gpuContext) Allocate(size int) (device.Allocation, error) {
	// The driver rejects an allocation of 0 bytes.
	var address uint64
	if err := d.callInContext(cuMemAlloc, &address, max(size, 1)); err != nil {
		return device.Allocation{}, fmt.Errorf("allocating %d bytes on GPU %d: %w", size, d.index, err)
	}
	free := func() error { return d.callInContext(cuMemFree, address) }
	err := d.callInContext(cuMemsetD8Async, address, 0, max(size, 1), d.memsetStream)
	if err := cmp.Or(err, d.callInContext(cuStreamSynchronize, d.memsetStream)); err != nil {
		return device.Allocation{}, errors.Join(err, free())
	}
	a := device.Allocation{Address: address, Size: size, DeviceIndex: d.index, Free: free}
	d.setExport(&a, nil)
	return a, nil
}

func (d *gpuContext) Wrap(address uint64, size int) (device.Allocation, error) {
	var kind, lastKind uint32
	var ordinal int32
	var start, length, id uint64
	err := d.getAttribute(&kind, attributeMemoryType, address)
	if isDriverError(err, errorValue) || err == nil && kind != memoryTypeDevice {
		return device.Allocation{},
			fmt.Errorf("%w: the address %#x is not in a GPU's memory; it may be the host's", weft.ErrInvalid, address)
	}
	err = cmp.Or(err,
		d.getAttribute(&ordinal, attributeDeviceOrdinal, address),
		d.getAttribute(&id, attributeBufferID, address),
		d.getAttribute(&start, attributeRangeStart, address),
		d.getAttribute(&length, attributeRangeSize, address))
	switch left := start + length - address; {
	case err != nil:
		return device.Allocation{}, err
	case int(ordinal) != d.index:
		return device.Allocation{}, fmt.Errorf("%w: the address %#x is on GPU %d, not %d", weft.ErrInvalid, address, ordinal,
			d.index)
	// A range of addresses that has been reserved may be mapped only in part.
	case uint64(size) > left || d.getAttribute(&lastKind, attributeMemoryType, address+uint64(max(size, 1)-1)) != nil:
		return device.Allocation{}, fmt.Errorf("%w: the allocation at %#x ends before %d bytes", weft.ErrInvalid, address, size)
	}
	pieces, err := d.listPieces(address, size)
	if err != nil {
		return device.Allocation{}, err
	}
	guard := &allocationGuard{gpuContext: d, id: id}
	guard.args = [...]uintptr{addressOf(&guard.current), attributeBufferID, uintptr(address)}
	a := device.Allocation{Address: address, Size: size, DeviceIndex: d.index, Check: guard.check}
	d.setExport(&a, pieces)
	return a, nil
}

func (d *gpuContext) getAttribute(value any, attribute int, address uint64) error {
	return d.callInContext(cuPointerGetAttribute, value, attribute, address)
}

// allocationGuard checks, by a buffer ID that is never reused, that an address still belongs to the same allocation.
// Otherwise peers that imported the old allocation would access memory that its owner no longer sees.
type allocationGuard struct {
	*gpuContext
	id, current uint64
	args        [3]uintptr
}

func (t *allocationGuard) check() error {
	err := t.inContext(func() error { return t.callNoAlloc(cuPointerGetAttribute, t.args[:]) })
	if isDriverError(err, errorValue) || err == nil && t.current != t.id {
		return fmt.Errorf("%w: the GPU memory at %#x was freed before its segment was closed", weft.ErrInvalid, t.args[2])
	}
	return err
}
