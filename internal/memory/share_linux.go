package memory

import (
	"cmp"
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// CanShare returns why this platform cannot share memory between processes, or nil.
func CanShare() error { return nil }

// NewSparseFile returns an anonymous file of size bytes with no pages. Its size is sealed, so that
// access to a mapping never raises SIGBUS once AllocatePages or Populate has allocated the pages.
func NewSparseFile(size int) (*os.File, error) {
	fd, err := unix.MemfdCreate("weft", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return nil, os.NewSyscallError("memfd_create", err)
	}
	file := os.NewFile(uintptr(fd), "weft")
	err = unix.Ftruncate(fd, int64(size))
	if err == nil {
		_, err = unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, unix.F_SEAL_SHRINK|unix.F_SEAL_GROW|unix.F_SEAL_SEAL)
	}
	if err != nil {
		return nil, errors.Join(wrapAllocationError(size, err), file.Close())
	}
	return file, nil
}

// AllocatePages allocates size bytes of a file, from offset on.
func AllocatePages(file *os.File, offset, size int) (err error) {
	// An interrupted fallocate undoes its work, and the runtime's signals are frequent, so allocate in steps.
	const step = hugePageSize
	for done, huge := 0, offset%step == 0; done < size && err == nil; {
		huge = huge && size-done >= step && makeHugePage(file, offset+done)
		err = unix.Fallocate(int(file.Fd()), 0, int64(offset+done), int64(min(step, size-done)))
		if err == nil {
			// Other ranks may be allocating at the same time.
			done += step
			if done%(4*minCheckedSize) == 0 && done < size {
				err = checkAvailable(size - done)
			}
		} else if errors.Is(err, unix.EINTR) {
			err = nil
		}
	}
	if err != nil {
		return wrapAllocationError(size, err)
	}
	return nil
}

func wrapAllocationError(size int, cause error) error {
	return fmt.Errorf("allocating %d bytes of shared memory: %w", size, cause)
}

// Populate allocates the pages under a mapping, and fails where access would raise SIGBUS. It needs Linux 5.14.
func Populate(mapped []byte) error {
	_ = unix.Madvise(mapped, unix.MADV_COLLAPSE) // Base pages also work.
	return os.NewSyscallError("madvise", unix.Madvise(mapped, unix.MADV_POPULATE_WRITE))
}

// checkFile verifies that a peer cannot truncate the first size bytes of its file.
func checkFile(file *os.File, size int) error {
	seals, err := unix.FcntlInt(file.Fd(), unix.F_GET_SEALS, 0)
	if err != nil {
		return os.NewSyscallError("fcntl", err)
	}
	info, err := file.Stat()
	if err != nil {
		return err
	}
	// A peer could punch a hole in a file of hugetlbfs, and a write there raises SIGBUS once the pool is empty.
	var fileSystem unix.Statfs_t
	if err := unix.Fstatfs(int(file.Fd()), &fileSystem); err != nil || fileSystem.Type == unix.HUGETLBFS_MAGIC {
		return cmp.Or(os.NewSyscallError("fstatfs", err), errors.New("a peer's memory file is on hugetlbfs"))
	}
	if seals&unix.F_SEAL_SHRINK == 0 || info.Size() < int64(size) {
		return fmt.Errorf("a peer's memory file is unsealed or shorter than %d bytes", size)
	}
	return nil
}

// Map maps the first size bytes of a file that some process made with NewSparseFile.
func Map(file *os.File, size int) ([]byte, error) {
	if err := checkFile(file, size); err != nil {
		return nil, err
	}
	return mapAligned(file, 0, size)
}

// discard frees size bytes of a file from offset on. Where that is not supported, as in
// gVisor, they keep their values, and are freed with the file's last mapping.
func discard(file *os.File, offset, size int) error {
	const mode = unix.FALLOC_FL_PUNCH_HOLE | unix.FALLOC_FL_KEEP_SIZE
	err := unix.Fallocate(int(file.Fd()), mode, int64(offset), int64(size))
	if errors.Is(err, errors.ErrUnsupported) {
		return nil
	}
	return os.NewSyscallError("fallocate", err)
}

// Discard frees the pages under a shared mapping, which then reads as zero.
func Discard(mapped []byte) error {
	return os.NewSyscallError("madvise", unix.Madvise(mapped, unix.MADV_REMOVE))
}
