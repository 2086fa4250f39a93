// Package devicetest has a device for the tests of transports whose NICs access device memory.
package devicetest

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/weft/weft/internal/arith"
	"github.com/weft/weft/internal/device"
	"github.com/weft/weft/internal/raw"
)

const (
	// An address on a device is that of the host's mapping, with the device's index plus 1 from bit indexShift on.
	indexShift = 56
	// An allocation starts allocationOffset bytes into its first page.
	allocationOffset = 256
)

// Device is a device.Driver whose allocations are memory files, which are their dma-bufs too. It copies at once, and cannot
// reduce or export to other processes. Its zero value is device 0.
type Device struct {
	device.Driver
	device.Queue
	Index int
	// ExportErr is the error of ExportDMABuf.
	ExportErr error
	// StagedSize counts the bytes that it has copied to or from the host, including tables of blocks.
	StagedSize atomic.Int64

	mu          sync.Mutex
	allocations []*allocation
}

type allocation struct {
	// base is the address of mapping on the device.
	base    uint64
	mapping []byte
	file    *os.File
}

// Allocate implements device.Driver.
func (d *Device) Allocate(size int) (device.Allocation, error) {
	fd, err := unix.MemfdCreate("device", unix.MFD_CLOEXEC)
	if err != nil {
		return device.Allocation{}, err
	}
	a, pageSize := &allocation{file: os.NewFile(uintptr(fd), "device")}, os.Getpagesize()
	length := (allocationOffset + size + pageSize - 1) / pageSize * pageSize
	if err = a.file.Truncate(int64(length)); err == nil {
		a.mapping, err = unix.Mmap(fd, 0, length, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	}
	if err != nil {
		return device.Allocation{}, errors.Join(err, a.file.Close())
	}
	a.base = uint64(raw.Address(a.mapping)) | uint64(d.Index+1)<<indexShift
	d.mu.Lock()
	defer d.mu.Unlock()
	d.allocations = append(d.allocations, a)
	free := func() error { return d.free(a) }
	return device.Allocation{Address: a.base + allocationOffset, Size: size, DeviceIndex: d.Index, Free: free}, nil
}

func (d *Device) free(a *allocation) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.allocations = slices.DeleteFunc(d.allocations, func(other *allocation) bool { return other == a })
	return errors.Join(unix.Munmap(a.mapping), a.file.Close())
}

// CountAllocations returns how many allocations have not been freed.
func (d *Device) CountAllocations() int {
	d.mu.Lock()
	defer d.mu.Unlock()
	return len(d.allocations)
}

func (d *Device) findAllocation(address uint64, size int) *allocation {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, a := range d.allocations {
		if address >= a.base && address+uint64(size) <= a.base+uint64(len(a.mapping)) {
			return a
		}
	}
	panic(fmt.Sprintf("no allocation has %d bytes at %#x", size, address))
}

// GetBytes returns the memory at an address. It panics unless one allocation has it all.
func (d *Device) GetBytes(address uint64, size int) []byte {
	a := d.findAllocation(address, size)
	return a.mapping[address-a.base:][:size]
}

// ExportDMABuf implements device.Driver, for the pages of a whole allocation.
func (d *Device) ExportDMABuf(address uint64, size int) (*os.File, error) {
	a := d.findAllocation(address, size)
	if address != a.base || size != len(a.mapping) {
		panic(fmt.Sprintf("%d bytes at %#x are exported, expected %d at %#x", size, address, len(a.mapping), a.base))
	}
	if d.ExportErr != nil {
		return nil, d.ExportErr
	}
	fd, err := unix.Dup(int(a.file.Fd()))
	return os.NewFile(uintptr(fd), "dma-buf"), err
}

// RunInContext implements device.Driver.
func (*Device) RunInContext(work func() error) error { return work() }

// Upload implements device.Queue.
func (d *Device) Upload(to uint64, src []byte) error {
	d.StagedSize.Add(int64(copy(d.GetBytes(to, len(src)), src)))
	return nil
}

// Download implements device.Queue.
func (d *Device) Download(dst []byte, from uint64) error {
	d.StagedSize.Add(int64(copy(dst, d.GetBytes(from, len(dst)))))
	return nil
}

// Copy implements device.Queue.
func (d *Device) Copy(to, from uint64, size int) error {
	copy(d.GetBytes(to, size), d.GetBytes(from, size))
	return nil
}

// CopyBlocks implements device.Queue.
func (d *Device) CopyBlocks(table uint64, count int) (err error) {
	for entry := range slices.Chunk(d.GetBytes(table, count*device.BlockEntrySize), device.BlockEntrySize) {
		getWord := func(index int) uint64 { return binary.LittleEndian.Uint64(entry[8*index:]) }
		err = errors.Join(err, d.Copy(getWord(0), getWord(1), int(getWord(2))))
	}
	return err
}

// AllocatePinned implements device.Driver.
func (*Device) AllocatePinned(size int) ([]byte, error) { return make([]byte, size), nil }

// NewQueue implements device.Driver.
func (d *Device) NewQueue() (device.Queue, error) { return d, nil }

// LoadCopyKernel implements device.Driver.
func (*Device) LoadCopyKernel() error { return nil }

// CanReduce implements device.Driver.
func (*Device) CanReduce(arith.Function) bool { return false }

// Wait implements device.Queue.
func (*Device) Wait() error { return nil }

// Close implements device.Driver.
func (*Device) Close() error { return nil }

// GetGate implements device.Driver. No stream is ever held, so the gate need not be shared.
func (*Device) GetGate() *device.Gate { return device.NewGate() }
