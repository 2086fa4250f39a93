package cuda

import (
	"encoding/binary"
	"errors"
	"fmt"
	"slices"

	"github.com/weft/weft/internal/device"
)

// mapAlignment is a multiple of the granularity of cuMemMap.
const mapAlignment = 2 << 20

// undoList frees what a series of calls has created.
type undoList struct {
	context *gpuContext
	steps   []func() error
}

// call calls f in the context, unless err is set, and returns the first error.
func (u *undoList) call(err error, f function, args ...any) error {
	if err != nil {
		return err
	}
	return u.context.callInContext(f, args...)
}

// add has undo call f, unless err says that there is nothing to free.
func (u *undoList) add(err error, f function, args ...any) {
	if err == nil {
		u.steps = append(u.steps, func() error { return u.context.callInContext(f, args...) })
	}
}

func (u *undoList) undo() (err error) {
	for _, step := range slices.Backward(u.steps) {
		err = errors.Join(err, step())
	}
	return err
}

// finish returns an allocation that undo frees, or frees everything if err is set.
func (u *undoList) finish(address uint64, size int, err error) (device.Allocation, error) {
	if err != nil {
		return device.Allocation{}, errors.Join(err, u.undo())
	}
	return device.Allocation{Address: address, Size: size, DeviceIndex: u.context.index, Free: u.undo}, nil
}

func newAccessDescriptor(index int, flags uint32) *accessDescriptor {
	return &accessDescriptor{location{locationDevice, int32(index)}, flags}
}

func (d *gpuContext) Import(receive device.Receiver) (device.Allocation, error) {
	message, fd, err := receive()
	if err != nil {
		return device.Allocation{}, err
	}
	var h exportHeader
	if _, err := binary.Decode(message, binary.LittleEndian, &h); err != nil {
		return device.Allocation{}, fmt.Errorf("an export starts with %d bytes: %w", len(message), err)
	}
	if h.MAC == d.computeMAC(&h) {
		index := int(h.Index)
		return device.Allocation{Address: h.Address, Size: int(h.Size), DeviceIndex: index, IsCopyOnly: index != d.index}, nil
	}
	u := &undoList{context: d}
	var base uint64
	switch h.Kind {
	case fromMemAlloc:
		err = u.call(nil, cuIpcOpenMemHandle, &base, &h.Handle, ipcLazyPeerAccess)
		u.add(err, cuIpcCloseMemHandle, base)
	case fromPool:
		base, err = u.addPoolImport(fd, h.Handle)
	default:
		base, err = u.mapPieces(h.MappedSize, func(handle *uint64) (uint64, error) { return d.importPiece(receive, handle) })
	}
	if h.Kind == fromMemAlloc || h.Kind == fromPool {
		var start, length uint64
		err = u.call(err, cuMemGetAddressRange, &start, &length, base)
		h.MappedSize = start + length - base
	}
	// Validate the peer's range, since other memory of this process follows the mapping.
	if err == nil && (h.Offset > h.MappedSize || h.Size > h.MappedSize-h.Offset) {
		err = fmt.Errorf("a handle claims %d bytes at %d in an allocation of %d", h.Size, h.Offset, h.MappedSize)
	}
	return u.finish(base+h.Offset, int(h.Size), err)
}

func (u *undoList) addPoolImport(fd int, exported ipcHandle) (address uint64, err error) {
	pool, pointer, err := u.context.importFromPool(fd, exported)
	if err == nil {
		u.steps = append(u.steps, func() error { return u.context.releasePoolImport(pool, pointer) })
	}
	return pointer.address, err
}

func (d *gpuContext) importPiece(receive device.Receiver, handle *uint64) (size uint64, err error) {
	message, fd, err := receive()
	if err != nil {
		return 0, err
	}
	if len(message) != 8 || fd == device.NoDescriptor {
		return 0, fmt.Errorf("a piece of an export has %d bytes and the descriptor %d", len(message), fd)
	}
	return binary.LittleEndian.Uint64(message), d.callInContext(cuMemImportFromShareableHandle, handle, fd, handleTypeDescriptor)
}

// mapPieces reserves totalSize bytes of addresses, and fills them with the physical allocations that getPiece returns.
func (u *undoList) mapPieces(totalSize uint64, getPiece func(handle *uint64) (size uint64, err error)) (base uint64, err error) {
	err = u.call(nil, cuMemAddressReserve, &base, totalSize, mapAlignment, 0, 0)
	u.add(err, cuMemAddressFree, base, totalSize)
	for offset := uint64(0); offset < totalSize && err == nil; {
		var handle, size uint64
		if size, err = getPiece(&handle); err != nil {
			return 0, err
		}
		if size == 0 || size > totalSize-offset {
			err = fmt.Errorf("a piece has %d bytes, where %d remain", size, totalSize-offset)
		}
		err = u.call(err, cuMemMap, base+offset, size, 0, handle, 0)
		u.add(err, cuMemUnmap, base+offset, size)
		// The mapping keeps the memory.
		err = errors.Join(err, u.call(nil, cuMemRelease, handle))
		offset += size
	}
	return base, u.call(err, cuMemSetAccess, base, totalSize, newAccessDescriptor(u.context.index, accessReadWrite), 1)
}
