package verbs

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/weft/weft/internal/ccall"
)

// ErrLockedMemory is wrapped by the error of a call that exceeded the locked-memory limit.
var ErrLockedMemory = errors.New("the locked-memory limit (ulimit -l) is too low")

// Region is a registered memory region (MR).
type Region struct {
	// Local is the key for this process's requests, and Remote for a peer's.
	Local, Remote uint32

	device *Device
	object uintptr
}

// Register pins bytes, which must not be on a stack. Work requests address its first
// byte as address (the IOVA), which must have the same offset in its page.
func (d *Device) Register(bytes []byte, address uint64, access Access) (Region, error) {
	object, err := d.library.callForObject("ibv_reg_mr_iova2", d.pd,
		uintptr(AddressOf(bytes)), uintptr(len(bytes)), uintptr(address), uintptr(access))
	if err != nil {
		return Region{}, annotateMemlockError(err, len(bytes))
	}
	return d.newRegion(object), nil
}

// RegisterDMABuf is Register for size bytes at an offset in a dma-buf. address must have the same offset in its page.
func (d *Device) RegisterDMABuf(file *os.File, offset, size int, address uint64, access Access) (Region, error) {
	if d.library[registerDMABuf] == 0 {
		return Region{}, fmt.Errorf("libibverbs is older than rdma-core 34, and has no %s: %w", registerDMABuf, errors.ErrUnsupported)
	}
	object, err := d.library.callForObject(registerDMABuf, d.pd, uintptr(offset), uintptr(size), uintptr(address), file.Fd(), uintptr(access))
	if err != nil {
		return Region{}, err
	}
	return d.newRegion(object), nil
}

func (d *Device) newRegion(object uintptr) Region {
	return Region{ccall.PointerTo[cMR](object).local, ccall.PointerTo[cMR](object).remote, d, object}
}

// Close ends the device's access. Requests in flight fail.
func (r Region) Close() error { return r.device.library.callForStatus("ibv_dereg_mr", r.object) }

// Buffer is registered memory outside the Go heap, whose IOVA is its virtual address.
type Buffer struct {
	Region
	Bytes []byte
}

// NewBuffer returns size zeroed bytes.
func (d *Device) NewBuffer(size int, access Access) (*Buffer, error) {
	bytes, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	if err != nil {
		return nil, os.NewSyscallError("mmap", err)
	}
	region, err := d.Register(bytes, AddressOf(bytes), access)
	if err != nil {
		return nil, errors.Join(err, unix.Munmap(bytes))
	}
	return &Buffer{region, bytes}, nil
}

// Close frees the buffer.
func (b *Buffer) Close() error { return errors.Join(b.Region.Close(), unix.Munmap(b.Bytes)) }

// RaiseMemlockLimit raises the soft locked-memory limit to the hard one. A batch system passes on the soft limit of the login node.
func RaiseMemlockLimit() {
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) == nil && limit.Cur < limit.Max {
		limit.Cur = limit.Max
		_ = unix.Setrlimit(unix.RLIMIT_MEMLOCK, &limit) // a registration over the limit reports it
	}
}

// maxQueuePinnedBytes bounds what a provider pins for one of weft's queues.
const maxQueuePinnedBytes = 128 << 10

// annotateMemlockError adds RLIMIT_MEMLOCK to the error of a call that would have pinned size bytes, if that limit is the cause.
func annotateMemlockError(err error, size int) error {
	var limit unix.Rlimit
	if !errors.Is(err, unix.ENOMEM) && !errors.Is(err, unix.EPERM) || unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) != nil {
		return err
	}
	status, _ := os.ReadFile("/proc/self/status") // without it, the amount is too low by what is pinned already
	_, line, _ := strings.Cut(string(status), "VmPin:")
	var pinned uint64
	_, _ = fmt.Sscan(line, &pinned)
	// Memory that is not aligned touches up to two pages more than it fills.
	needed := pinned + uint64(size/os.Getpagesize()+2)*uint64(os.Getpagesize())>>10
	if needed <= limit.Cur>>10 {
		return err
	}
	return fmt.Errorf("%w: it is %d KiB, and this process needs at least %d KiB; set it to unlimited for RDMA (%w)",
		ErrLockedMemory, limit.Cur>>10, needed, err)
}
