//go:build linux

package memory

import (
	"errors"
	"os"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

// mapAligned maps part of a file, if possible at an address that is aligned for huge pages.
func mapAligned(file *os.File, offset, size int) ([]byte, error) {
	var hint unsafe.Pointer
	if size >= hugePageSize {
		paddedSize := uintptr(size + hugePageSize)
		free, err := unix.MmapPtr(-1, 0, nil, paddedSize, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
		if err == nil {
			hint = unsafe.Add(free, -uintptr(free)%hugePageSize)
			// If another thread takes these addresses first, only the alignment is lost.
			_ = unix.MunmapPtr(free, paddedSize)
		}
	}
	start, err := unix.MmapPtr(int(file.Fd()), int64(offset), hint, uintptr(size), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return nil, os.NewSyscallError("mmap", err)
	}
	return unsafe.Slice((*byte)(start), size), nil
}

// makeHugePage tries to allocate a huge page at offset in file, and reports whether further attempts may succeed. A huge
// page is allocated, mapped and freed several times as fast as the equivalent base pages.
func makeHugePage(file *os.File, offset int) bool {
	mapped, err := mapAligned(file, offset, hugePageSize)
	if err != nil {
		return false
	}
	// Linux 6.1 and later collapse any range that has a page, unless shmem_enabled is "deny".
	err = unix.Fallocate(int(file.Fd()), 0, int64(offset), 1)
	if err == nil {
		err = unix.Madvise(mapped, unix.MADV_COLLAPSE)
	}
	return Unmap(mapped) == nil && (err == nil || errors.Is(err, unix.EAGAIN) || errors.Is(err, unix.EINTR))
}

// unreservedFlags map anonymous memory that does not count as committed.
const unreservedFlags = unix.MAP_PRIVATE | unix.MAP_ANONYMOUS | unix.MAP_NORESERVE

// reserveAddresses returns size bytes of anonymous memory that has no pages until it is written.
func reserveAddresses(size int) ([]byte, error) {
	start, err := unix.MmapPtr(-1, 0, nil, uintptr(size), unix.PROT_READ|unix.PROT_WRITE, unreservedFlags)
	if err != nil {
		return nil, os.NewSyscallError("mmap", err)
	}
	return unsafe.Slice((*byte)(start), size), nil
}

// overlay replaces whole pages by those of file, or by zeroed private ones if it is nil.
func overlay(pages []byte, file *os.File) error {
	if file == nil {
		return mapFixed(pages, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS, -1)
	}
	return mapFixed(pages, unix.MAP_SHARED, int(file.Fd()))
}

// overlayUnreserved returns pages from reserveAddresses to their initial state, so that their VMAs merge again.
func overlayUnreserved(pages []byte) error { return mapFixed(pages, unreservedFlags, -1) }

func mapFixed(pages []byte, flags, fd int) error {
	// unix.MmapPtr would turn the result into a pointer, which checkptr forbids for the heap.
	_, _, errno := unix.Syscall6(unix.SYS_MMAP, uintptr(unsafe.Pointer(&pages[0])), uintptr(len(pages)),
		unix.PROT_READ|unix.PROT_WRITE, uintptr(flags|unix.MAP_FIXED), uintptr(fd), 0)
	if errno != 0 {
		return os.NewSyscallError("mmap", errno)
	}
	return nil
}

// duplicateMapping maps the pages of a shared mapping at a second address.
func duplicateMapping(mapped []byte) ([]byte, error) {
	start, err := unix.MremapPtr(unsafe.Pointer(&mapped[0]), 0, nil, uintptr(len(mapped)), unix.MREMAP_MAYMOVE)
	if err != nil {
		return nil, os.NewSyscallError("mremap", err)
	}
	return unsafe.Slice((*byte)(start), len(mapped)), nil
}

// privatize turns a shared mapping of file into a private copy, and frees the file's pages. The kernel
// copies on write, so no concurrent store is lost. Going in chunks bounds the additional memory.
func privatize(mapped []byte, file *os.File) error {
	if err := mapFixed(mapped, unix.MAP_PRIVATE, int(file.Fd())); err != nil {
		return err
	}
	for offset := 0; offset < len(mapped); offset += hugePageSize {
		chunk := mapped[offset:min(offset+hugePageSize, len(mapped))]
		if unix.Madvise(chunk, unix.MADV_POPULATE_WRITE) != nil { // It needs Linux 5.14.
			for i := 0; i < len(chunk); i += os.Getpagesize() {
				atomic.AddUint32((*uint32)(unsafe.Pointer(&chunk[i])), 0)
			}
		}
		if err := discard(file, offset, len(chunk)); err != nil {
			return err
		}
	}
	return nil
}
