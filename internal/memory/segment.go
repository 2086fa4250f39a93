// Package memory manages host memory: segments that peers access by key, mappings of peers' segments, RDMA registration,
// and pooled buffers.
package memory

import (
	"errors"
	"fmt"
	"os"
	"sync"
	"time"

	"github.com/weft/weft/internal/arith"
	"github.com/weft/weft/internal/raw"
)

// ErrClosed is wrapped by every error that says that something has been closed.
var ErrClosed = errors.New("closed")

// ErrInvalid is wrapped by every error that says that an argument is invalid.
var ErrInvalid = errors.New("invalid argument")

// DeviceMemory is memory that the CPU cannot access. Package device implements it.
type DeviceMemory interface {
	// Describe returns its address on the device, its size, and whether other processes can import it.
	Describe() (address uint64, size int, importable bool)
	// ExportDMABuf returns all of the memory, which is not empty, in a new file.
	ExportDMABuf() (DMABuf, error)
	// GetDeviceIndex returns the ordinal of its device.
	GetDeviceIndex() int
	// RunInContext calls work on a thread where another library can call the driver about the memory.
	RunInContext(work func() error) error
	// Acquire, unless it fails, delays the closing of the memory until Release. It may call the driver, and Release never does.
	Acquire() error
	Release()
}

var errNotShareable = errors.New("the memory cannot be shared")

// Segment is memory that peers can reach once it is bound in a Table.
type Segment struct {
	Bytes   []byte
	Control *Control
	// Device is set, and Bytes is not, if the memory is a device's.
	Device DeviceMemory
	// MayFault is set if Bytes is the user's own mapping, in which an access can fault.
	MayFault bool

	// SharingErr is set if AllocateOrFallBack had to use private memory.
	SharingErr error

	// pages is nil if the memory is the user's. file is set if other processes can map it.
	pages *pages
	file  *os.File
	// mu serializes the atomics that have no CPU instruction, which may arrive through several endpoints.
	mu sync.Mutex

	closeHooks closeHooks
}

// Allocate returns a segment of size zeroed bytes, page-aligned, which other processes can map if shared is set.
func Allocate(size int, shared bool) (*Segment, error) { return allocate(size, shared, false) }

// AllocateSparse returns a shared segment whose bytes have no pages. Each range needs AllocateRange before its first access.
func AllocateSparse(size int) (*Segment, error) { return allocate(size, true, true) }

// AllocateRange allocates a range of the sparse segment in file, by default on the calling thread's NUMA node.
func AllocateRange(file *os.File, offset, size int) error {
	return AllocatePages(file, os.Getpagesize()+offset, size)
}

func allocate(size int, shared, sparse bool) (*Segment, error) {
	err := CheckSize(size)
	if err != nil {
		return nil, err
	}
	s, length := new(Segment), os.Getpagesize()+roundToPages(size)
	if shared {
		err = s.allocateShared(length, sparse)
	} else {
		s.pages, err = newPages(length, nil)
	}
	if err != nil {
		return nil, err
	}
	s.Control, s.Bytes = splitControlPage(s.pages.bytes)
	s.Bytes = s.Bytes[:size:size]
	s.Control.size.Store(uint64(size))
	s.Control.state.Store(stateOpen)
	return s, nil
}

// allocateShared wraps errNotShareable in the errors that private memory would avoid.
func (s *Segment) allocateShared(length int, sparse bool) (err error) {
	s.file, err = NewSparseFile(length)
	if err != nil {
		return fmt.Errorf("%w: %w", errNotShareable, err)
	}
	err = checkDescriptorLimit(s.file)
	if err == nil {
		s.pages, err = newPages(length, s.file)
	}
	if err != nil {
		return errors.Join(fmt.Errorf("%w: %w", errNotShareable, err), s.file.Close())
	}
	if sparse {
		length = os.Getpagesize() // The control page.
	}
	if err := AllocatePages(s.file, 0, length); err != nil {
		return errors.Join(err, s.Detach())
	}
	return nil
}

// AllocateOrFallBack is Allocate, but uses private memory and sets SharingErr if a limit forbids shared memory.
func AllocateOrFallBack(size int, shared bool) (*Segment, error) {
	s, sharingErr := Allocate(size, shared)
	if !errors.Is(sharingErr, errNotShareable) {
		return s, sharingErr
	}
	s, err := Allocate(size, false)
	if err != nil {
		return nil, err
	}
	s.SharingErr = sharingErr
	return s, nil
}

// Wrap returns a segment of the user's own memory.
func Wrap(bytes []byte) *Segment {
	s := &Segment{Bytes: bytes[:len(bytes):len(bytes)], Control: new(Control), MayFault: raw.MayFault(bytes)}
	s.Control.state.Store(stateOpen)
	return s
}

func (s *Segment) isAllocated() bool { return s.pages != nil }

// Atomic is arith.Atomic for any type, on target, which is an aligned part of the segment.
func (s *Segment) Atomic(f arith.Function, target, operand, compare, old []byte) {
	// The CPU updates a narrow element through the enclosing word, which in user memory may lie outside the segment.
	if t := f.Type(); !t.Wide() && (t.Size() >= 4 || s.isAllocated()) {
		arith.Atomic(f, target, operand, compare, old)
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	arith.Apply(f, target, operand, compare, old)
}

// Aligned reports whether address is aligned for atomics on elements of unit bytes.
func Aligned(unit int, address uintptr) bool { return address%uintptr(min(unit, 8)) == 0 }

// AlignedTo is Aligned for the start of target.
func AlignedTo(unit int, target []byte) bool { return Aligned(unit, raw.Address(target)) }

// Close marks the segment closed and frees its pages at once, even where peers map them. The bytes of an allocated
// segment stay valid, but their values are lost.
func (s *Segment) Close() error {
	s.closeHooks.run()
	s.Control.state.Store(0)
	if s.file == nil {
		return nil
	}
	return errors.Join(s.pages.detach(), discard(s.file, 0, len(s.pages.bytes)), s.file.Close())
}

// CloseAndKeep is Close, but Bytes keeps its values until it is garbage collected. A peer writes to a
// mapping before it checks the state, so if peers have the key and still map the segment, the data is copied.
func (s *Segment) CloseAndKeep(peersHaveKey bool) (err error) {
	s.closeHooks.run()
	s.Control.state.Store(0)
	if s.file == nil {
		return nil
	}
	if peersHaveKey && !s.waitForUnmap() {
		err = privatize(s.pages.bytes, s.file)
	} else {
		s.pages.setFinalizer(true)
	}
	closedSinceGC.Add(1)
	return errors.Join(err, s.file.Close())
}

// waitForUnmap reports whether all peers have closed their mappings. They are usually
// about to, so it waits for roughly as long as a copy of the segment would take.
func (s *Segment) waitForUnmap() bool {
	const pollInterval, copyTimePerKiB = time.Millisecond, 500 * time.Nanosecond
	deadline := time.Now().Add(time.Duration(len(s.Bytes)>>10) * copyTimePerKiB)
	for s.Control.mappingCount.Load() != 0 {
		if time.Until(deadline) < pollInterval {
			return false
		}
		time.Sleep(pollInterval)
	}
	return true
}

// Detach releases the owner's descriptor and mapping, and leaves the segment open for those that map it.
func (s *Segment) Detach() error {
	if s.file == nil {
		return nil
	}
	return errors.Join(s.pages.detach(), s.file.Close())
}

// Overlap reports whether a and b have a byte in common.
func Overlap(a, b []byte) bool {
	x, y := raw.Address(a), raw.Address(b)
	return x < y+uintptr(len(b)) && y < x+uintptr(len(a)) && len(a) > 0 && len(b) > 0
}
