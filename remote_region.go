package weft

import (
	"context"
	"runtime"
	"sync/atomic"

	"github.com/weft/weft/internal/cacheline"
	"github.com/weft/weft/internal/engine"
	"github.com/weft/weft/internal/memory"
	"github.com/weft/weft/internal/observe"
	"github.com/weft/weft/internal/ordered"
)

// region is a Remote without its type. It is accessed through its mapping if it has one, and
// otherwise through the engine: by RDMA, or by messages to its owner.
type region struct {
	mapping      atomic.Pointer[memory.Mapping]
	disconnected *atomic.Bool
	// accesses is set before mapping.
	accesses atomic.Pointer[observe.AccessCounters]
	// The region has length elements of elementSize bytes, from offset in the segment.
	length, elementSize, offset int
	// aligned is set if atomics may be done on the elements.
	aligned bool

	owner  *Peer
	member *engine.Member
	key    memory.Key
	// keyRegions caches key.Regions.
	keyRegions []memory.Region
	// unmappable is set once it is known that there will never be a mapping of the segment.
	unmappable atomic.Bool
	// err fails every operation. array is set if the region is a partition of an Array.
	err   error
	array *array

	// copier belongs to the goroutine that has set copierBusy.
	copierBusy atomic.Bool
	copier     cacheline.AdaptiveCopier
}

// invalidRegion is the region of a zero Remote. Its error keeps it from ever changing.
var invalidRegion = &region{err: newInvalidError("the Remote is zero, or was made for a nil Peer")}

func (p *region) orInvalid() *region {
	if p == nil {
		return invalidRegion
	}
	return p
}

func (p *region) init(owner *Peer, key Key, offset, elementSize int) {
	p.owner, p.member = owner, owner.source.Member
	p.key, p.offset, p.elementSize = key.key, offset, elementSize
	switch {
	case p.member == nil:
		p.err = owner.newDestinationError()
	case key.key.ID == 0 || key.SegmentSize() < 0:
		p.err = newInvalidError("the key is zero or corrupt")
	case offset < 0 || offset > key.SegmentSize():
		p.err = newInvalidError("offset %d is out of range for a segment of %d bytes", offset, key.SegmentSize())
	default:
		p.disconnected = p.member.DisconnectedFlag()
		p.keyRegions = key.key.Regions()
		p.length = (key.SegmentSize() - offset) / elementSize
		p.aligned = memory.Aligned(elementSize, uintptr(key.key.PageOffset)+uintptr(offset))
		p.unmappable.Store(key.key.Flags&memory.Mappable == 0)
	}
}

// getMapping returns the region's mapping if that is all that an access needs, or nil.
func (p *region) getMapping(index, count int) *memory.Mapping {
	if m := p.mapping.Load(); m != nil && uint(index) <= uint(p.length) && count <= p.length-index && !p.disconnected.Load() {
		return m
	}
	return nil
}

// checkAccess returns an error unless an access to count elements from index is allowed.
func (p *region) checkAccess(requiredFlags memory.Flags, index, count int) error {
	switch {
	case p.err != nil:
		return p.err
	case p.array != nil && p.array.closed.Load():
		return errArrayClosed
	case index < 0 || count > p.length-index:
		return newInvalidError("%d elements at index %d are out of range for the %d elements of rank %d",
			count, index, p.length, p.owner.rank)
	case p.key.Flags&requiredFlags&memory.Readable != requiredFlags&memory.Readable:
		return newInvalidError("the key of rank %d does not allow reading", p.owner.rank)
	case p.key.Flags&requiredFlags != requiredFlags:
		return newInvalidError("the key of rank %d does not allow writing", p.owner.rank)
	}
	return p.member.Err()
}

// prepareAccess checks an access, and returns the region's mapping, or nil if the access must go
// through the engine. The first use creates the mapping, and waits for it unless ctx is nil.
func (p *region) prepareAccess(ctx context.Context, requiredFlags memory.Flags, index, count int) (*memory.Mapping, error) {
	for {
		if m := p.getMapping(index, count); m != nil {
			return m, nil
		}
		if err := p.checkAccess(requiredFlags, index, count); err != nil || p.unmappable.Load() {
			return nil, err
		}
		resolved, pending := p.findMapping()
		if resolved {
			continue
		}
		if pending == nil || ctx == nil {
			return nil, nil
		}
		select {
		case <-pending:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

// findMapping reports whether it has set p.mapping or p.unmappable. If not, pending is what to
// wait for, or nil if the segment cannot be mapped now but may be later.
func (p *region) findMapping() (resolved bool, pending <-chan struct{}) {
	var m *memory.Mapping
	e := p.owner.team.endpoint
	if !p.isLocal() {
		var err error
		m, pending, err = e.mappings.Lookup(p.member.JobRank(), p.key.ID)
		if m == nil && !memory.IsPermanent(err) {
			return false, pending
		}
	} else if b := e.segments.Find(p.key.ID); b != nil && b.Key.Flags&memory.Mappable != 0 {
		m = b.Segment.Mapping()
	}
	if p.matchesKey(m) {
		p.accesses.Store(p.member.GetAccessCounters())
		p.mapping.Store(m)
	} else {
		p.unmappable.Store(true)
	}
	return true, nil
}

func (p *region) isLocal() bool { return p.owner.rank == p.owner.team.Rank() }

// matchesKey reports whether the key describes m. If not, the access is left to the owner to reject.
func (p *region) matchesKey(m *memory.Mapping) bool {
	return m != nil && len(m.Bytes) == int(p.key.Size) && p.key.PageOffset == 0
}

func (p *region) getBytes(m *memory.Mapping, index, size int) []byte {
	return m.Bytes[p.offset+index*p.elementSize:][:size]
}

func (p *region) getLocation(index int) engine.Location {
	return engine.Location{Key: p.key.ID, Offset: uint64(p.offset + index*p.elementSize), Flags: p.key.Flags, Regions: p.keyRegions}
}

// finishAccess counts and ends an access to size bytes of a mapping.
func (p *region) finishAccess(m *memory.Mapping, kind observe.AccessKind, size int) error {
	if !p.accesses.Load().TryCount(kind, size) {
		p.member.CountAccess(kind, size)
	}
	ordered.Fence()
	if m.Control.IsOpenWithoutSleeper() {
		return keepAlive(m)
	}
	return p.checkMapping(m, kind.Writes())
}

// checkMapping follows an access, and wakes the owner if that waits for a write. It fails if the segment has been closed.
func (p *region) checkMapping(m *memory.Mapping, wrote bool) error {
	defer runtime.KeepAlive(m)
	ordered.Fence()
	switch {
	case m.Control.IsOpen():
		if wrote && m.Control.TakeWakeupRequest() {
			p.member.SendWakeup(p.key.ID)
		}
		return nil
	case p.array != nil:
		return errArrayClosed
	}
	if !p.isLocal() {
		_ = p.owner.team.endpoint.mappings.Drop(p.member.JobRank(), p.key.ID) // the garbage collector unmaps it in any case
	}
	return &engine.PeerError{Rank: p.owner.rank, Err: engine.ErrBadKey}
}

// finishRequest is finishAccess with the result as a completed request.
func (p *region) finishRequest(m *memory.Mapping, kind observe.AccessKind, size int) engine.Request {
	if err := p.finishAccess(m, kind, size); err != nil {
		return engine.Failed(err)
	}
	return engine.Succeeded()
}

// getCopyKind returns the kind of a put or a get.
func getCopyKind(isPut bool) observe.AccessKind {
	if isPut {
		return observe.MappedPut
	}
	return observe.MappedGet
}

// waitForRequest waits for a request on behalf of a blocking call.
func waitForRequest(ctx context.Context, call string, r engine.Request) error {
	_, err := r.Wait(ctx)
	return wrapError(call, err)
}

// noWaitContext is the context of the calls that must not wait for a mapping.
var noWaitContext context.Context

// keepAlive ends a successful access. The mapping must not be collected before that.
func keepAlive(m *memory.Mapping) error {
	runtime.KeepAlive(m)
	return nil
}
