package cuda

import (
	"cmp"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/weft/weft"
	"github.com/weft/weft/internal/device"
)

// An export starts with a message that holds an exportHeader. What else it has depends on the allocator:
//
//	allocator         Handle                    descriptors
//	cuMemAlloc        CUipcMemHandle            none
//	a pool            CUmemPoolPtrExportData    the pool's, with the header
//	cuMemMap          unused                    one for each piece, in a message that holds its size

type allocatorKind uint64

const (
	fromMemAlloc allocatorKind = iota
	fromPool
	fromMemMap
)

type exportHeader struct {
	Kind   allocatorKind
	Handle ipcHandle
	// The segment is Size bytes at Offset in the driver's allocation, or in the MappedSize bytes of the pieces.
	Offset, Size, MappedSize uint64
	// A process cannot open its own handles. It recognizes one by MAC, and uses Address on GPU Index instead.
	Address, Index uint64
	MAC            [sha256.Size]byte
}

func (l *library) computeMAC(h *exportHeader) (sum [sha256.Size]byte) {
	mac := hmac.New(sha256.New, []byte(l.secret))
	fmt.Fprint(mac, h.Address, h.Size, h.Index)
	mac.Sum(sum[:0])
	return sum
}

func (h *exportHeader) encode() []byte {
	message, _ := binary.Append(nil, binary.LittleEndian, h) // Its size is fixed.
	return message
}

// piece is a physical allocation that cuMemMap has mapped.
type piece struct{ address, size uint64 }

// listPieces returns the mappings that cover a range, or none if it is not from cuMemMap or the driver is too old to say.
func (d *gpuContext) listPieces(address uint64, size int) (pieces []piece, err error) {
	var handle uint64
	if d.callInContext(cuMemRetainAllocationHandle, &handle, address) != nil {
		return nil, nil
	}
	if err := d.callInContext(cuMemRelease, handle); err != nil {
		return nil, err
	}
	for next := address; next == address || next < address+uint64(size); {
		var p piece
		if d.getAttribute(&p.address, attributeMappingBase, next) != nil || d.getAttribute(&p.size, attributeMappingSize, next) != nil ||
			p.address+p.size <= next {
			if next == address {
				return nil, nil
			}
			return nil, fmt.Errorf("%w: the address %#x, within %d bytes of %#x, is not mapped", weft.ErrInvalid, next, size, address)
		}
		pieces, next = append(pieces, p), p.address+p.size
	}
	return pieces, nil
}

// setExport sets a.Export, or a.ExportErr if the driver cannot export the memory. pieces is from listPieces.
func (d *gpuContext) setExport(a *device.Allocation, pieces []piece) {
	header := &exportHeader{Size: uint64(a.Size), Address: a.Address, Index: uint64(d.index)}
	header.MAC = d.computeMAC(header)
	var pool uintptr
	_ = d.getAttribute(&pool, attributePool, a.Address) // A driver that does not know the attribute has no IPC handle for it either.
	var export func(device.Sender) error
	switch {
	case pool != 0:
		export, a.ExportErr = d.exportFromPool(header, pool)
	case len(pieces) > 0:
		export, a.ExportErr = d.exportPieces(header, pieces)
	default:
		a.ExportErr = d.describeAllocation(header, cuIpcGetMemHandle)
		export = func(send device.Sender) error { return send(header.encode(), device.NoDescriptor) }
	}
	if a.ExportErr == nil {
		a.Export = export
	}
}

// describeAllocation sets the Offset of header, and has getHandle fill its Handle for the whole allocation.
func (d *gpuContext) describeAllocation(header *exportHeader, getHandle function) error {
	var base, length uint64
	if err := d.callInContext(cuMemGetAddressRange, &base, &length, header.Address); err != nil {
		return err
	}
	if header.Address+header.Size > base+length {
		return fmt.Errorf("%d bytes at %#x are in several allocations", header.Size, header.Address)
	}
	header.Offset = header.Address - base
	return d.callInContext(getHandle, &header.Handle, base)
}

// sendDescriptor sends message with a new descriptor for an object of the driver.
func (d *gpuContext) sendDescriptor(send device.Sender, message []byte, export function, object uint64) error {
	var fd int32
	if err := d.callInContext(export, &fd, object, handleTypeDescriptor, 0); err != nil {
		return fmt.Errorf("the memory may have been created without CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR: %w", err)
	}
	defer unix.Close(int(fd)) //nolint:errcheck // nothing was written to it
	return send(message, int(fd))
}

// discardMessage is the sender of a trial export.
func discardMessage([]byte, int) error { return nil }

func (d *gpuContext) exportFromPool(header *exportHeader, pool uintptr) (func(device.Sender) error, error) {
	header.Kind = fromPool
	export := func(send device.Sender) error {
		return d.sendDescriptor(send, header.encode(), cuMemPoolExportToShareableHandle, uint64(pool))
	}
	// A pool must have been exported before its allocations are.
	if err := export(discardMessage); err != nil {
		return nil, err
	}
	return export, d.describeAllocation(header, cuMemPoolExportPointer)
}

func (d *gpuContext) exportPieces(header *exportHeader, pieces []piece) (func(device.Sender) error, error) {
	last := pieces[len(pieces)-1]
	header.Kind, header.Offset, header.MappedSize = fromMemMap, header.Address-pieces[0].address, last.address+last.size-pieces[0].address
	export := func(send device.Sender) error {
		err := send(header.encode(), device.NoDescriptor)
		for i := 0; i < len(pieces) && err == nil; i++ {
			err = d.exportPiece(send, pieces[i])
		}
		return err
	}
	return export, d.exportPiece(discardMessage, pieces[0])
}

func (d *gpuContext) exportPiece(send device.Sender, p piece) error {
	var handle uint64
	if err := d.callInContext(cuMemRetainAllocationHandle, &handle, p.address); err != nil {
		return err
	}
	err := d.sendDescriptor(send, binary.LittleEndian.AppendUint64(nil, p.size), cuMemExportToShareableHandle, handle)
	return cmp.Or(err, d.callInContext(cuMemRelease, handle))
}

func (d *gpuContext) ExportDMABuf(address uint64, size int) (*os.File, error) {
	var fd int32
	if err := d.callInContext(cuMemGetHandleForAddressRange, &fd, address, size, rangeHandleDMABuf, 0); err != nil {
		return nil, fmt.Errorf("exporting a dma-buf, which needs CUDA 11.7 and NVIDIA's open kernel modules: %w", err)
	}
	return os.NewFile(uintptr(fd), "dma-buf"), nil
}
