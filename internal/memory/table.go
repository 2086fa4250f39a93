package memory

import (
	"cmp"
	"math/rand/v2"
	"os"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/weft/weft/internal/raw"
)

// Flags are a key's access flags and capabilities.
type Flags uint16

// The flags.
const (
	Readable Flags = 1 << iota
	Writable
	Revocable
	// Mappable says that the owner need not check each access, so peers may map the segment.
	Mappable
	// Registered says that the owner's NIC serves puts and gets, at Key.Address and with Key.Handle.
	Registered
	// Importable says that a node-local peer may lease the segment, which is device memory.
	Importable
	// OnDevice says that the segment is device memory.
	OnDevice
	// RemoteKeyOnRequest replaces Registered if the origin must ask the owner for the address and the remote key.
	RemoteKeyOnRequest
	// RelaxedOrdering says that a NIC's write to the segment may pass its earlier writes on the way to memory.
	RelaxedOrdering
	// LocallyWritable is only for a Registrar. It says that the owner's own gets may write the memory.
	LocallyWritable
)

// Key is what a peer needs to reach a bound segment. Only ID is trusted at the owner.
type Key struct {
	// ID is random, except that its low bits are the index of the segment's first page in a huge page.
	ID    uint64
	Size  int64
	Flags Flags
	// PageOffset is the segment's offset in its first page.
	PageOffset uint16
	// Handle is the rkey of a Registered segment.
	Handle uint32
}

// Binding is a segment as one endpoint exposes it.
type Binding struct {
	Key     Key
	Segment *Segment
	// OnWrite, if set, is called after a write that may have to wake a Watch on the segment.
	OnWrite func()
	// Registration is set if the key is Registered or RemoteKeyOnRequest.
	Registration *Registration
	// Revoked is set once it has been removed from its table.
	Revoked atomic.Bool
}

// Slice returns an untrusted range of the segment, or false if it is out of bounds.
func (b *Binding) Slice(offset, size uint64) ([]byte, bool) {
	if length := uint64(len(b.Segment.Bytes)); offset > length || size > length-offset {
		return nil, false
	}
	return b.Segment.Bytes[offset : offset+size : offset+size], true
}

// Table holds the bindings of an endpoint. It is safe for concurrent use, and its zero value is empty.
type Table struct {
	mu       sync.Mutex
	bindings map[uint64]*Binding
	// mappable holds the bindings that support zero-copy transfers, sorted by address. anyMappable avoids taking the
	// lock.
	mappable    []*Binding
	anyMappable atomic.Bool
	// registered holds the bindings that have a Registration, sorted by address. They may overlap.
	registered []*Binding
}

const (
	smallestPageSize = 4 << 10
	pagesPerHugePage = hugePageSize / smallestPageSize
)

func newKey(bytes []byte, flags Flags) Key {
	address := uint64(raw.Address(bytes))
	id := max(rand.Uint64()/pagesPerHugePage, 1)*pagesPerHugePage + address%hugePageSize/smallestPageSize
	return Key{ID: id, Size: int64(len(bytes)), Flags: flags, PageOffset: uint16(address % uint64(os.Getpagesize()))}
}

// NewBinding gives a segment a new key. flags must not have Mappable or Registered.
func NewBinding(s *Segment, flags Flags, onWrite func()) *Binding {
	if s.isAllocated() && flags == Readable|Writable {
		flags |= Mappable
	}
	key := newKey(s.Bytes, flags)
	if s.Device != nil {
		address, size, importable := s.Device.Describe()
		key.Size = int64(size)
		key.Flags |= OnDevice
		key.PageOffset = uint16(address % uint64(os.Getpagesize()))
		if importable && (flags == 0 || flags == Readable|Writable) {
			key.Flags |= Importable
		}
	}
	return &Binding{Key: key, Segment: s, OnWrite: onWrite}
}

// Bind adds a new binding that is not registered.
func (t *Table) Bind(s *Segment, flags Flags, onWrite func()) *Binding {
	b := NewBinding(s, flags, onWrite)
	t.Add(b)
	return b
}

// Add lets peers use a binding.
func (t *Table) Add(b *Binding) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.bindings == nil {
		t.bindings = map[uint64]*Binding{}
	}
	t.bindings[b.Key.ID] = b
	if b.Registration != nil {
		t.registered = slices.Insert(t.registered, t.searchRegistered(b.Segment.Bytes), b)
	}
	if b.supportsZeroCopy() {
		t.mappable = slices.Insert(t.mappable, t.searchMappable(raw.Address(b.Segment.pages.bytes)), b)
		t.anyMappable.Store(true)
	}
}

func (b *Binding) supportsZeroCopy() bool {
	return b.canBeMapped() || b.Key.Flags&Mappable != 0 && b.Registration != nil
}

func (b *Binding) canBeMapped() bool { return b.Key.Flags&Mappable != 0 && b.Segment.file != nil }

// searchMappable returns the index of the first mappable binding whose pages start beyond an address.
func (t *Table) searchMappable(address uintptr) int {
	i, _ := slices.BinarySearchFunc(t.mappable, address+1, func(b *Binding, address uintptr) int {
		return cmp.Compare(raw.Address(b.Segment.pages.bytes), address)
	})
	return i
}

// Unbind removes a binding that is in the table.
func (t *Table) Unbind(b *Binding) {
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.bindings, b.Key.ID)
	b.Revoked.Store(true)
	if b.Registration != nil {
		t.registered = slices.DeleteFunc(t.registered, func(other *Binding) bool { return other == b })
	}
	if b.supportsZeroCopy() {
		i := t.searchMappable(raw.Address(b.Segment.pages.bytes))
		t.mappable = slices.Delete(t.mappable, i-1, i)
		t.anyMappable.Store(len(t.mappable) > 0)
	}
}

// Find returns the binding with a key's ID, or nil.
func (t *Table) Find(id uint64) *Binding {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.bindings[id]
}

// Locate returns the mappable binding that holds all of buf, and the offset of buf in it, or nil.
func (t *Table) Locate(buf []byte) (*Binding, uint64) {
	if !t.anyMappable.Load() {
		return nil, 0
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if i := t.searchMappable(raw.Address(buf)); i > 0 {
		b := t.mappable[i-1]
		offset := uint64(raw.Address(buf) - raw.Address(b.Segment.Bytes))
		if _, inside := b.Slice(offset, uint64(len(buf))); inside {
			return b, offset
		}
	}
	return nil, 0
}

// searchRegistered returns the index of the first registered binding that starts beyond the start of buf.
func (t *Table) searchRegistered(buf []byte) int {
	i, _ := slices.BinarySearchFunc(t.registered, raw.Address(buf)+1, func(b *Binding, address uintptr) int {
		return cmp.Compare(raw.Address(b.Segment.Bytes), address)
	})
	return i
}

// LocateRegistered returns a registered binding that has flags and holds all of buf, and the offset of buf in it, or nil.
func (t *Table) LocateRegistered(buf []byte, flags Flags) (*Binding, uint64) {
	// Only under more nested segments than this can it miss one.
	const maxCandidates = 8
	t.mu.Lock()
	defer t.mu.Unlock()
	end := t.searchRegistered(buf)
	for _, b := range slices.Backward(t.registered[max(end-maxCandidates, 0):end]) {
		offset := uint64(raw.Address(buf) - raw.Address(b.Segment.Bytes))
		if _, inside := b.Slice(offset, uint64(len(buf))); inside && b.Key.Flags&flags == flags {
			return b, offset
		}
	}
	return nil, 0
}

// File returns the memory file that a key's holder may map, or nil. The segment still owns it.
func (t *Table) File(id uint64) *os.File {
	if b := t.Find(id); b != nil && b.canBeMapped() {
		return b.Segment.file
	}
	return nil
}
