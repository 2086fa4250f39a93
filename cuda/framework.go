package cuda

import "github.com/weft/weft/internal/device"

// These methods implement device.Framework, with which weft check makes the memory and streams that another library would.

func (d *gpuContext) AllocateMapped(size int) (device.Allocation, error) {
	properties := &allocationProperties{
		kind: allocationPinned, handleTypes: handleTypeDescriptor, location: location{locationDevice, int32(d.index)},
	}
	u, pieceCount := &undoList{context: d}, (size+mapAlignment-1)/mapAlignment
	base, err := u.mapPieces(uint64(pieceCount*mapAlignment), func(handle *uint64) (uint64, error) {
		return mapAlignment, d.callInContext(cuMemCreate, handle, mapAlignment, properties, 0)
	})
	return u.finish(base, size, err)
}

func (d *gpuContext) AllocatePooled(size int) (device.Allocation, error) {
	properties := &poolProperties{
		kind: allocationPinned, handleTypes: handleTypeDescriptor, location: location{locationDevice, int32(d.index)},
	}
	u := &undoList{context: d}
	var pool uintptr
	var address uint64
	err := u.call(nil, cuMemPoolCreate, &pool, properties)
	u.add(err, cuMemPoolDestroy, pool)
	err = u.call(err, cuMemAllocFromPoolAsync, &address, size, pool, d.memsetStream)
	u.add(err, cuMemFree, address)
	return u.finish(address, size, u.call(err, cuStreamSynchronize, d.memsetStream))
}

func (d *gpuContext) NewUserQueue() (device.Queue, uintptr, error) {
	q, err := d.newQueue(defaultPriority)
	if err != nil {
		return nil, 0, err
	}
	return q, q.stream, nil
}
