//go:build !race

package simulator

import (
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"fmt"

	"github.com/weft/weft/internal/arith"
	"github.com/weft/weft/internal/engine"
	"github.com/weft/weft/internal/memory"
)

// A segment is a counter, and then a region for each origin.
const regionSize = 30_000

// rmaState is a rank's segment, and a record of the operations on it.
type rmaState struct {
	segment   []byte
	key       memory.Key
	segments  *memory.Table
	registrar registrar
	// busy is set for an origin while it puts or gets. needsFence is set while its canceled put may take effect.
	busy, needsFence []bool
	// addCount counts the fetch-adds started, and fetched holds the old values that they returned.
	addCount uint64
	fetched  map[uint64]bool
}

func (r *rank) setUpRMA(size int, segments *memory.Table) {
	r.segment, r.busy, r.fetched = make([]byte, 8+size*regionSize), make([]bool, size), map[uint64]bool{}
	r.needsFence, r.segments, r.registrar.nicCount = make([]bool, size), segments, r.w.nicCount
	r.key = r.bindSegment(memory.Wrap(r.segment))
}

func (r *rank) bindSegment(s *memory.Segment) memory.Key {
	b := memory.NewBinding(s, memory.Readable|memory.Writable, nil)
	b.Key.ID = uint64(r.w.newID()) // a random one would differ in a replay
	if r.w.nicCount > 0 {
		r.w.check(b.Register(&r.registrar) == nil, "rank %d cannot register a segment", r.index)
	}
	r.segments.Add(b)
	return b.Key
}

// cloneToBuffer copies data for an operation on peer, sometimes to registered memory.
func (r *rank) cloneToBuffer(data []byte, peer *rank) []byte {
	const offset = 24
	hasRMA := false
	for _, l := range r.links {
		hasRMA = hasRMA || r.w.nicCount > 0 && l.capabilities.SameHost && l.out.reader.rank == peer && peer != r
	}
	if !hasRMA || len(data) < 4<<10 || r.w.isOneIn(4) {
		return bytes.Clone(data)
	}
	s, err := memory.Allocate(offset+len(data), false)
	if err != nil {
		r.w.t.Fatal(err)
	}
	r.bindSegment(s)
	copy(s.Bytes[offset:], data)
	return s.Bytes[offset:]
}

func (r *rank) getLocation(offset int) engine.Location {
	return engine.Location{Key: r.key.ID, Offset: uint64(offset), Flags: r.key.Flags, Regions: r.key.Regions()}
}

func (r *rank) startFencedAccess() { r.startFencedAccessTo(r.pickPeer()) }

// startFencedAccessTo checks that a fence orders puts and gets that nobody waits for, and that a flush completes them.
func (r *rank) startFencedAccessTo(target *rank) {
	const partCount = 4
	if target.busy[r.index] {
		return
	}
	target.busy[r.index] = true
	w, member, offset := r.w, r.team.Member(target.index), 8+r.index*regionSize
	partSize := 1 + w.rng.IntN(pick(w, 16, regionSize/partCount))
	size := partCount * partSize
	first, second, fetched := getPayload(w.newID(), size), getPayload(w.newID(), size), make([]byte, size)
	counter := r.engine.NewCounter()
	w.spawn(r, fmt.Sprint("fenced puts and gets on rank ", target.index), func(ctx context.Context) {
		var err error
		forEachPart := func(access func(at engine.Location, start, end int)) {
			err = cmp.Or(err, r.team.Flush(ctx, member, engine.ScopeFence))
			for start := 0; start < size && err == nil; start += partSize {
				access(target.getLocation(offset+start), start, start+partSize)
			}
		}
		forEachPart(func(at engine.Location, start, end int) {
			counter.Track(member.StartPut(at, first[start:end], true, nil))
		})
		forEachPart(func(at engine.Location, start, end int) { err = member.GetImplicit(ctx, fetched[start:end], at) })
		forEachPart(func(at engine.Location, start, end int) {
			counter.Track(member.StartPut(at, second[start:end], true, nil))
		})
		err = cmp.Or(err, r.team.Flush(ctx, member, engine.ScopeRMA))
		if target.killed || r.killed {
			return
		}
		w.check(r.isExpectedError(err, false), "rank %d: fenced puts and gets failed: %v", r.index, err)
		w.check(err != nil || bytes.Equal(fetched, first), "rank %d: a get has passed a fence", r.index)
		w.check(err != nil || bytes.Equal(target.segment[offset:][:size], second), "rank %d: wrong data after a flush", r.index)
		target.busy[r.index], target.needsFence[r.index] = err != nil, false
	})
}

// startPutOrGet checks that after a successful put or get both sides hold the same bytes.
func (r *rank) startPutOrGet() {
	target, isPut, size := r.pickPeer(), r.w.isOneIn(2), r.w.rng.IntN(pick(r.w, 16, regionSize))
	if target.busy[r.index] || target.needsFence[r.index] {
		r.startFencedAccessTo(target)
		return
	}
	target.busy[r.index] = true
	offset, local := 8+r.index*regionSize, r.cloneToBuffer(getPayload(r.w.newID(), size), target)
	name := fmt.Sprintf("an RMA operation (put: %t) of %d bytes on rank %d", isPut, size, target.index)
	o := r.addOperation(&operation{name: name, onComplete: func(_ engine.Result, err error) {
		r.w.check(err != nil || bytes.Equal(local, target.segment[offset:][:size]), "rank %d: wrong data after %s", r.index, name)
		clear(local)
		r.releasedBuffers = append(r.releasedBuffers, local)
		target.busy[r.index], target.needsFence[r.index] = false, isPut && err != nil && r.w.nicCount > 0
	}})
	at, member := target.getLocation(offset), r.team.Member(target.index)
	if isPut {
		o.request = member.StartPut(at, local, false, nil)
	} else {
		o.request = member.StartGet(local, at)
	}
}

func (r *rank) startFetchAdd() {
	target, old := r.pickPeer(), make([]byte, 8)
	target.addCount++
	o := r.addOperation(&operation{name: fmt.Sprint("a fetch-add on rank ", target.index), onComplete: func(_ engine.Result, err error) {
		if value := binary.LittleEndian.Uint64(old); err == nil {
			now := binary.LittleEndian.Uint64(target.segment)
			r.w.check(!target.fetched[value] && value < now && now <= target.addCount,
				"rank %d fetched %d from a counter that is now %d, after %d fetch-adds", r.index, value, now, target.addCount)
			target.fetched[value] = true
		}
	}})
	o.request = r.team.Member(target.index).StartAtomics(target.getLocation(0),
		arith.Sum.On(arith.Uint64), []byte{0: 1, 7: 0}, nil, old, false)
}
