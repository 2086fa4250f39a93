package memory

import (
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"
)

func requireValue[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func TestSegmentIsSharedUntilClosed(t *testing.T) {
	var table Table
	s := requireValue(Allocate(10000, true))
	file := table.File(table.Bind(s, Readable|Writable, nil).Key.ID)
	if err := file.Truncate(0); err == nil {
		t.Error("the memory file can be shrunk")
	}
	m := requireValue(NewMapping(file))
	m.Bytes[9999] = 1
	if s.Bytes[9999] != 1 || len(m.Bytes) != 10000 || !m.Control.IsOpenWithoutSleeper() {
		t.Error("the mapping is not of the open segment")
	}
	if err := s.Close(); err != nil {
		t.Fatal(err)
	}
	s.Bytes[9999] = 2
	if m.Bytes[9999] != 0 || m.Control.IsOpen() {
		t.Error("a closed segment still has its shared memory")
	}
	if err := m.Close(); err != nil {
		t.Error(err)
	}
}

func TestOnlyMappableBindingsAreMappedOrLocated(t *testing.T) {
	var table Table
	for _, flags := range []Flags{Readable | Writable, Readable, Readable | Writable | Revocable, Readable | Writable} {
		s := requireValue(Allocate(4096, true))
		b := table.Bind(s, flags, nil)
		direct := flags == Readable|Writable
		found, offset := table.Locate(s.Bytes[7:])
		if (found == b) != direct || (table.File(b.Key.ID) != nil) != direct || direct && offset != 7 {
			t.Errorf("flags %b: located %v at %d", flags, found, offset)
		}
		defer func() {
			table.Unbind(b)
			if found, _ := table.Locate(s.Bytes); found != nil || table.Find(b.Key.ID) != nil || s.Close() != nil {
				t.Error("an unbound segment is still found")
			}
		}()
	}
}

func TestUnsealedFileIsNotMapped(t *testing.T) {
	file, err := os.Create(filepath.Join(t.TempDir(), "file"))
	if err != nil {
		t.Fatal(err)
	}
	if err := file.Truncate(4096); err != nil {
		t.Fatal(err)
	}
	if _, err := Map(file, 4096); err == nil || file.Close() != nil {
		t.Error("a file that could shrink under its mapping was mapped")
	}
}

func TestHugetlbFileIsNotMapped(t *testing.T) {
	const hugePageSize = 2 << 20
	fd, err := unix.MemfdCreate("test", unix.MFD_HUGETLB|unix.MFD_ALLOW_SEALING|unix.MFD_CLOEXEC)
	if err != nil {
		t.Skip("the kernel has no hugetlbfs:", err)
	}
	file := os.NewFile(uintptr(fd), "test")
	err = file.Truncate(hugePageSize)
	if _, sealErr := unix.FcntlInt(file.Fd(), unix.F_ADD_SEALS, unix.F_SEAL_SHRINK); err != nil || sealErr != nil {
		t.Fatal(err, sealErr)
	}
	if err := checkFile(file, hugePageSize); err == nil || file.Close() != nil {
		t.Error("a file in which a peer can cause SIGBUS was accepted")
	}
}
