package weft

import (
	"errors"
	"math"
	"sync"
	"sync/atomic"

	"github.com/weft/weft/internal/memory"
	"github.com/weft/weft/internal/raw"
)

// A Segment is memory that other ranks can access once it is bound to an endpoint. [Array] allocates,
// binds and publishes segments in one call; these separate steps are for runtimes that need them.
type Segment struct {
	memory *memory.Segment
	// fromMake is set on the segment of a slice from Make.
	fromMake bool
	// multiEndpoint is set once it has been bound to two endpoints at a time.
	multiEndpoint atomic.Bool

	// mu is taken before an endpoint's bindings.mu.
	mu       sync.Mutex
	bindings map[*Endpoint]*memory.Binding
	closed   bool
}

// NewSegment allocates a segment of size zeroed bytes that starts on a page boundary. Its memory
// is committed when it returns; if there is not enough, this call fails. Ranks of the same host
// can map it, unless a resource limit forbids shared memory, which [Endpoint.Bind] reports.
func NewSegment(size int) (*Segment, error) {
	s, err := allocateSegment(size, memory.CanShare() == nil)
	return s, wrapError("NewSegment", err)
}

func allocateSegment(size int, shared bool) (*Segment, error) {
	if size < 0 {
		return nil, newInvalidError("the segment size %d is negative", size)
	}
	allocated, err := memory.AllocateOrFallBack(size, shared)
	if err != nil {
		return nil, err
	}
	return &Segment{memory: allocated, bindings: map[*Endpoint]*memory.Binding{}}, nil
}

// SegmentOf makes a segment of exactly the caller's own slice, at any alignment. Other ranks
// access it by messages to its endpoint, or by RDMA. If it is a read-only or truncated mapping, an
// access that faults fails at its origin with [ErrInvalid].
func SegmentOf[T any](slice []T) (*Segment, error) {
	if err := checkElement[T](); err != nil {
		return nil, wrapError("SegmentOf", err)
	}
	return &Segment{memory: memory.Wrap(raw.Bytes(slice)), bindings: map[*Endpoint]*memory.Binding{}}, nil
}

// Bytes returns the segment's memory. After Close it is still safe to use, but
// the values in a segment from [NewSegment] are lost.
func (s *Segment) Bytes() []byte { return s.memory.Bytes }

// Elements returns the segment's memory as elements of type T, leaving out any
// bytes after the last whole one. The memory must be aligned for T, as that from
// [NewSegment] always is.
func Elements[T any](s *Segment) ([]T, error) {
	if err := checkElement[T](); err != nil {
		return nil, wrapError("Elements", err)
	}
	if !memory.AlignedTo(alignOf[T](), s.Bytes()) {
		return nil, wrapError("Elements", newInvalidError("the segment is not aligned to %d bytes", alignOf[T]()))
	}
	return raw.Elements[T](s.Bytes()), nil
}

// Close revokes all the segment's keys and frees what weft allocated. It is local: it waits for no other rank, and
// later accesses fail at their origin. Once it returns, no other rank touches the memory. A second Close does nothing.
func (s *Segment) Close() error { return wrapError("Close", s.close()) }

func (s *Segment) close() error { return s.closeWith(s.memory.Close) }

// closeAndKeep is close, but the memory keeps its values.
func (s *Segment) closeAndKeep() error {
	return s.closeWith(func() error { return s.memory.CloseAndKeep(!s.fromMake) })
}

func (s *Segment) closeWith(closeMemory func() error) (err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return nil
	}
	s.closed = true
	for e := range s.bindings {
		err = errors.Join(err, s.unbind(e))
	}
	return errors.Join(err, closeMemory())
}

// unbind removes the binding of s to e, if any. The caller holds s.mu.
func (s *Segment) unbind(e *Endpoint) error {
	if b := s.bindings[e]; b != nil {
		delete(s.bindings, e)
		e.bindings.remove(b.Key.ID)
		e.engine.Unbind(b)
		if b.Registration != nil {
			return b.Registration.Close()
		}
	}
	return nil
}

// wakeWatchers notifies the other endpoints that s is bound to of a write that arrived through source.
func (s *Segment) wakeWatchers(source *Endpoint) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for e := range s.bindings {
		if e != source {
			e.engine.Notify()
		}
	}
}

// Make returns n zeroed elements of registered memory, which ranks of the same host can map. A long
// message or active message from such a slice or a subslice, or a collective between such slices, is copied once
// instead of twice where that is faster. Between two of them RDMA needs no CPU copy. [Array.Local] is such memory
// too. While the endpoint is open, only [Free] frees it. Afterwards it keeps its values, and is garbage
// collected like any slice. If a resource limit forbids shared memory, Make does as [Endpoint.Bind] does.
func Make[T any](e *Endpoint, n int) ([]T, error) {
	if err := checkCount[T](n); err != nil {
		return nil, wrapError("Make", err)
	}
	if n == 0 || !e.connector.SharesMemory() && e.findRegistrar() == nil {
		if err := memory.CheckSize(n * sizeOf[T]()); err != nil {
			return nil, wrapError("Make", err)
		}
		return make([]T, n), nil
	}
	s, _, err := e.newOwnedSegment(n*sizeOf[T](), true)
	if err != nil {
		return nil, wrapError("Make", err)
	}
	b, _ := e.segments.Locate(s.Bytes())
	if b == nil {
		// The memory is neither shared nor registered, so Free would not find its binding.
		err = s.closeAndKeep()
	}
	return raw.Elements[T](s.Bytes()), wrapError("Make", err)
}

// Free frees a slice from [Make], which no operation may be using. The slice stays safe to use,
// but its values are lost. The slice may be shortened, but must have its whole capacity: Free
// ignores any other slice, and does nothing once the endpoint is closed.
func Free[T any](e *Endpoint, slice []T) error {
	allocation := raw.Bytes(slice[:cap(slice)])
	b, _ := e.segments.Locate(allocation)
	if b == nil || len(allocation) != len(b.Segment.Bytes) {
		return nil
	}
	if s := e.bindings.find(b.Key.ID).segment; s != nil && s.fromMake {
		return wrapError("Free", s.close())
	}
	return nil
}

func checkCount[T any](n int) error {
	if err := checkElement[T](); err != nil {
		return err
	}
	if n < 0 || n > math.MaxInt/sizeOf[T]() {
		return newInvalidError("the element count %d is negative or too large", n)
	}
	return nil
}

// newOwnedSegment allocates and binds a segment that is closed with the endpoint at the latest.
func (e *Endpoint) newOwnedSegment(size int, fromMake bool) (*Segment, Key, error) {
	s, err := allocateSegment(size, e.connector.SharesMemory())
	if err != nil {
		return nil, Key{}, err
	}
	s.fromMake = fromMake
	key, err := e.bind(s, ReadWrite, true)
	if err != nil {
		return nil, Key{}, errors.Join(err, s.close())
	}
	return s, key, nil
}
