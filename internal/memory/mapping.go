package memory

import (
	"errors"
	"os"
	"runtime"
	"sync/atomic"
)

// ErrNotMappable says that the owner has closed a segment, or keeps it in private memory.
var ErrNotMappable = errors.New("the owner does not share the segment")

// Mapping is a segment in this process's address space. Bytes and Control are
// valid while the Mapping is reachable, so an access needs no lock against Close.
type Mapping struct {
	Bytes   []byte
	Control *Control

	// mapped is the whole file, and detach replaces it by zeroed private pages. Both are nil for the owner's mapping.
	mapped []byte
	detach func() error
	closed atomic.Bool
}

// Mapping returns the owner's mapping of the segment.
func (s *Segment) Mapping() *Mapping { return &Mapping{Bytes: s.Bytes, Control: s.Control} }

// NewMapping maps the segment in a memory file.
func NewMapping(file *os.File) (*Mapping, error) { return newMapping(file, totalVMALimit()) }

func newMapping(file *os.File, vmaLimit int64) (*Mapping, error) {
	length, err := checkSegmentFile(file)
	if err != nil {
		return nil, err
	}
	if err := reserveVMAs(1, vmaLimit); err != nil {
		return nil, err
	}
	mapped, err := mapAligned(file, 0, length)
	if err != nil {
		vmaCount.Add(-1)
		return nil, err
	}
	unmap := func(*Mapping) {
		_ = Unmap(mapped) // A finalizer cannot report an error.
		vmaCount.Add(-1)
	}
	m, err := attachMapping(mapped, func() error {
		closedSinceGC.Add(1)
		return overlay(mapped, nil)
	})
	if err != nil {
		unmap(nil)
		return nil, err
	}
	// Unlike a cleanup, a finalizer is ordered with the sentinels of RunFinalizers.
	runtime.SetFinalizer(m, unmap)
	return m, nil
}

// checkSegmentFile returns the length to map of a peer's segment file.
func checkSegmentFile(file *os.File) (int, error) {
	info, err := file.Stat()
	if err != nil {
		return 0, err
	}
	length := roundToPages(max(int(info.Size()), 1))
	return length, checkFile(file, length)
}

// attachMapping adds a new mapping to its segment's reference count. It detaches the mapping if the segment is closed.
func attachMapping(mapped []byte, detach func() error) (*Mapping, error) {
	m := &Mapping{mapped: mapped, detach: detach}
	m.Control, m.Bytes = splitControlPage(mapped)
	size := min(m.Control.size.Load(), uint64(len(m.Bytes)))
	m.Bytes = m.Bytes[:size:size]
	// Segment.CloseAndKeep does the same two steps in the opposite order, so one side sees the other.
	m.Control.mappingCount.Add(1)
	if !m.Control.IsOpen() {
		return nil, errors.Join(ErrNotMappable, m.Close())
	}
	return m, nil
}

// Close detaches the mapping from another process's segment. It then reads as zero, and so as closed. m may be nil.
func (m *Mapping) Close() error {
	if m == nil || m.mapped == nil || m.closed.Swap(true) {
		return nil
	}
	defer runtime.KeepAlive(m)
	// The count may drop only when no goroutine can write to the segment, so it needs a second mapping.
	controlPage, err := duplicateMapping(m.mapped[:os.Getpagesize()])
	if err != nil {
		return m.detach() // The owner then copies its data, as if this process were stopped.
	}
	err = m.detach()
	if err == nil {
		control, _ := splitControlPage(controlPage)
		control.mappingCount.Add(-1)
	}
	return errors.Join(err, Unmap(controlPage))
}
