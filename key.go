package weft

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"sync"

	"github.com/weft/weft/internal/collective"
	"github.com/weft/weft/internal/memory"
	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/internal/wireup"
)

// A Key is the remote key of a segment that is bound to one endpoint. It is a small, comparable value
// without pointers, so it can be the element of a message; its binary form fits in a header. The zero
// Key is invalid. Whoever holds a key, and is in a team with its endpoint, can use it with [RemoteAt].
type Key struct{ key memory.Key }

// KeySize is the length of a key's binary form.
const KeySize = 24

// SegmentSize returns the length of the segment in bytes.
func (k Key) SegmentSize() int { return int(k.key.Size) }

// Rights returns the access flags that the segment was bound with.
func (k Key) Rights() Rights {
	return Rights(k.key.Flags) & (ReadWrite | Revocable)
}

// AppendBinary appends the key's binary form to b. It never fails.
func (k Key) AppendBinary(b []byte) ([]byte, error) {
	b = binary.LittleEndian.AppendUint64(b, k.key.ID)
	b = binary.LittleEndian.AppendUint64(b, uint64(k.key.Size))
	return binary.LittleEndian.AppendUint64(b, uint64(k.key.Flags)|uint64(k.key.PageOffset)<<16|uint64(k.key.Handle)<<32), nil
}

// MarshalBinary returns the key's binary form. It never fails.
func (k Key) MarshalBinary() ([]byte, error) { return k.AppendBinary(nil) }

// UnmarshalBinary sets k from its binary form.
func (k *Key) UnmarshalBinary(b []byte) error {
	if len(b) != KeySize {
		return wrapError("UnmarshalBinary", newInvalidError("a key has %d bytes, but b has %d", KeySize, len(b)))
	}
	le := binary.LittleEndian
	k.key = memory.Key{
		ID: le.Uint64(b), Size: int64(le.Uint64(b[8:])),
		Flags: memory.Flags(le.Uint16(b[16:])), PageOffset: le.Uint16(b[18:]), Handle: le.Uint32(b[20:]),
	}
	return nil
}

// Rights are the access flags of a key.
type Rights uint8

// The access flags, to be combined with |. Only a key to a segment from [NewSegment] with exactly ReadWrite lets
// node-local peers map it. With any other, the owner's endpoint, or its NIC, checks and serves each access.
const (
	Readable = Rights(memory.Readable)
	Writable = Rights(memory.Writable)
	// Revocable lets [Endpoint.Revoke] invalidate the key while the segment stays open.
	Revocable = Rights(memory.Revocable)
	ReadWrite = Readable | Writable
)

// Bind lets the ranks that hold the resulting key access a segment through this endpoint. It is
// local. A segment can be bound to several endpoints, once to each. Anything else, such as a nil
// or closed segment or a closed endpoint, is [ErrInvalid] and changes nothing.
//
// If a resource limit forbids sharing or registering the memory, Bind logs the cause, and peers
// access the segment by messages. If [WithTransport] requires that transport, Bind fails instead.
func (e *Endpoint) Bind(s *Segment, rights Rights) (Key, error) {
	key, err := e.bind(s, rights, false)
	return key, wrapError("Bind", err)
}

// bind closes the segment with the endpoint if it is owned.
func (e *Endpoint) bind(s *Segment, rights Rights, owned bool) (Key, error) {
	if s == nil || s.memory == nil {
		return Key{}, newInvalidError("the segment is nil")
	}
	if rights&ReadWrite == 0 || rights&^(ReadWrite|Revocable) != 0 {
		return Key{}, newInvalidError("rights %#x must be Readable, Writable or both, with or without Revocable", uint8(rights))
	}
	var sharingErr error
	if rights == ReadWrite && e.connector.SharesMemory() {
		sharingErr = s.memory.SharingErr
	}
	if sharingErr != nil && e.config.Transport == wireup.SHM {
		return Key{}, sharingErr
	}
	// The engine calls this with its lock held, and so cannot wait for another engine's.
	b := memory.NewBinding(s.memory, memory.Flags(rights), func() {
		if s.multiEndpoint.Load() {
			go s.wakeWatchers(e)
		}
	})
	registrationErr, err := e.addBinding(s, b, owned)
	if err != nil {
		return Key{}, err
	}
	if sharingErr != nil {
		e.fallbacks.Report("cannot share a segment; falling back to messages", sharingErr, "size", b.Key.Size)
	}
	if registrationErr != nil {
		e.fallbacks.Report("cannot register a segment for RDMA; falling back to messages", registrationErr, "size", b.Key.Size)
	}
	return Key{b.Key}, nil
}

// addBinding registers b and makes it visible to peers. A failed registration of host memory is err if the transport was required.
func (e *Endpoint) addBinding(s *Segment, b *memory.Binding, owned bool) (registrationErr, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	e.bindings.mu.Lock()
	defer e.bindings.mu.Unlock()
	switch {
	case s.closed:
		return nil, newInvalidError("the segment is closed")
	case e.bindings.closed:
		return nil, fmt.Errorf("%w: the endpoint is %w", ErrInvalid, ErrClosed)
	case s.bindings[e] != nil:
		return nil, newInvalidError("the segment is bound to this endpoint already")
	}
	if nic := e.findRegistrar(); nic != nil {
		registrationErr = b.Register(nic)
	}
	if registrationErr != nil && e.config.Transport != wireup.Auto && s.memory.Device == nil {
		return nil, registrationErr
	}
	e.segments.Add(b)
	s.bindings[e] = b
	if len(s.bindings) > 1 {
		s.multiEndpoint.Store(true)
		for other, binding := range s.bindings {
			other.engine.RelayWrites(binding)
		}
	}
	e.bindings.byKey[b.Key.ID] = boundSegment{s, owned}
	return registrationErr, nil
}

// fetchSegmentFile is a memory.FetchFunc.
func (e *Endpoint) fetchSegmentFile(ctx context.Context, rank int, id uint64) (*os.File, error) {
	file, err := e.connector.FetchFile(ctx, rank, id)
	if errors.Is(err, transport.ErrDeclined) {
		return nil, memory.ErrNotMappable
	}
	return file, err
}

// findRegistrar returns the endpoint's NICs, or nil.
func (e *Endpoint) findRegistrar() memory.Registrar {
	var all memory.Registrars
	for _, provider := range e.connector.Providers() {
		if r, ok := provider.(memory.Registrar); ok {
			all = append(all, r)
		}
	}
	if all == nil {
		return nil
	}
	return all
}

// Revoke invalidates a key that this endpoint bound with the flag [Revocable]. Once it returns, no access with that key
// touches the memory; such accesses fail at their origin, even if in progress. The segment can then be bound again.
func (e *Endpoint) Revoke(key Key) error {
	s := e.bindings.find(key.key.ID).segment
	if s == nil {
		return wrapError("Revoke", newInvalidError("the key is not bound to this endpoint"))
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if b := s.bindings[e]; b != nil && b.Key.ID == key.key.ID {
		if b.Key.Flags&memory.Revocable == 0 {
			return wrapError("Revoke", newInvalidError("the key was not bound as Revocable; close its segment instead"))
		}
		return wrapError("Revoke", s.unbind(e))
	}
	return nil
}

func (e *Endpoint) unbindAll() (err error) {
	for _, b := range e.bindings.close() {
		if b.owned {
			err = errors.Join(err, b.segment.closeAndKeep())
			continue
		}
		b.segment.mu.Lock()
		err = errors.Join(err, b.segment.unbind(e))
		b.segment.mu.Unlock()
	}
	return err
}

// bindingTable finds an endpoint's segments by the IDs of their keys.
type bindingTable struct {
	mu     sync.Mutex
	byKey  map[uint64]boundSegment
	closed bool
}

type boundSegment struct {
	segment *Segment
	owned   bool
}

func (b *bindingTable) find(id uint64) boundSegment {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.byKey[id]
}

func (b *bindingTable) remove(id uint64) {
	b.mu.Lock()
	defer b.mu.Unlock()
	delete(b.byKey, id)
}

// close rejects new bindings, and returns the existing ones.
func (b *bindingTable) close() []boundSegment {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.closed = true
	return slices.Collect(maps.Values(b.byKey))
}

// Publish is a collective that makes each member's keys, which may be none, known to the endpoints of all, where
// [Peer.Keys] finds them from any team for the life of the endpoint. Publishing a key again changes nothing.
func (t *Team) Publish(ctx context.Context, keys ...Key) error {
	for i, key := range keys {
		if t.endpoint.segments.Find(key.key.ID) == nil {
			return t.rejectCollective("Publish", newInvalidError("keys[%d] is not bound to this endpoint, or is revoked", i))
		}
	}
	counts := make([]int, t.Size())
	if err := runSetupAllgather(ctx, t, collective.Publish, counts, len(keys)); err != nil {
		return wrapError("Publish", err)
	}
	// Exchange in rounds, so that one member with many keys does not cost that much buffer space for every member.
	const perRound = 256
	for first, maxCount := 0, slices.Max(counts); first < maxCount; first += perRound {
		block := min(maxCount-first, perRound)
		local, all := make([]Key, block), make([]Key, block*t.Size())
		copy(local, keys[min(first, len(keys)):])
		if err := runSetupAllgather(ctx, t, collective.Publish, all, local...); err != nil {
			return wrapError("Publish", err)
		}
		for i, key := range all {
			if key != (Key{}) {
				t.endpoint.publishedKeys.add(t.core.Member(i/block).JobRank(), key)
			}
		}
	}
	return nil
}

// Keys returns the keys that the peer has published to this endpoint, oldest
// first, including any that it has since revoked. It is local.
func (p *Peer) Keys() []Key {
	if p.source.Member == nil {
		return nil
	}
	return p.team.endpoint.publishedKeys.list(p.source.Member.JobRank())
}

// keyTable holds the published keys by job rank.
type keyTable struct {
	mu     sync.Mutex
	byRank map[int][]Key
	known  map[Key]bool
}

func (d *keyTable) add(rank int, key Key) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if !d.known[key] {
		d.known[key] = true
		d.byRank[rank] = append(d.byRank[rank], key)
	}
}

func (d *keyTable) removeRank(rank int) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, key := range d.byRank[rank] {
		delete(d.known, key)
	}
	delete(d.byRank, rank)
}

func (d *keyTable) list(rank int) []Key {
	d.mu.Lock()
	defer d.mu.Unlock()
	return slices.Clone(d.byRank[rank])
}
