package engine

import (
	"slices"
	"weak"

	"github.com/weft/weft/internal/ordered"
)

const (
	opsPerSlab = 64
	// retainedSlabs are never released, so that steady use allocates nothing.
	retainedSlabs = 4
	maxFreeOps    = 2 * opsPerSlab
	// slabsPerRefill bounds the search for reusable ops.
	slabsPerRefill = 4
)

type opSlab [opsPerSlab]op

// requestPool recycles ops. The owner of a Request marks its op unused without the lock, and the pool
// finds such ops when the free list is empty. It refers to slabs weakly, so the garbage collector
// releases those that no queue and no Request refers to.
type requestPool struct {
	free []*op
	// postedCount counts the receives that no message has matched.
	postedCount int
	lastID      uint64
	slabs       []weak.Pointer[opSlab]
	retained    []*opSlab
	// nextSlab is the index at which the next search starts.
	nextSlab int
	// bufferedSend stands for any send that a link has taken but not yet flushed.
	bufferedSend op
	// flushCount counts the calls of flushAll. It is read without the lock.
	flushCount uint64
}

func (p *requestPool) allocate() *op {
	if len(p.free) == 0 {
		p.refill()
	}
	return p.take()
}

// take returns an op from the free list, which must not be empty.
func (p *requestPool) take() *op {
	last := len(p.free) - 1
	o := p.free[last]
	p.free[last] = nil
	p.free = p.free[:last]
	ordered.StoreRelease(&o.state, o.state+active)
	return o
}

// recycle is consume for a caller that holds the lock.
func (p *requestPool) recycle(o *op) (Result, error) {
	if len(p.free) < maxFreeOps {
		p.free = append(p.free, o)
	}
	return o.consume()
}

// newID returns an id by which frames can name an op.
func (p *requestPool) newID() uint64 {
	p.lastID++
	return p.lastID
}

// refill adds at least half a slab to the empty free list, which keeps its cost constant for each op.
func (p *requestPool) refill() {
	for range min(slabsPerRefill, len(p.slabs)) {
		if slab := p.slabs[p.nextSlab].Value(); slab != nil {
			for i := range slab {
				if ordered.LoadAcquire(&slab[i].state)%generation == unused {
					p.free = append(p.free, &slab[i])
				}
			}
		}
		if len(p.free) >= opsPerSlab/2 {
			return
		}
		p.nextSlab = (p.nextSlab + 1) % len(p.slabs)
	}
	p.addSlab()
}

func (p *requestPool) addSlab() {
	slab := new(opSlab)
	for i := range slab {
		o := &slab[i]
		o.e, o.node.Item = p.bufferedSend.e, o
		o.entry.Init(o)
		p.free = append(p.free, o)
	}
	if len(p.retained) < retainedSlabs {
		p.retained = append(p.retained, slab)
	}
	if len(p.slabs) == cap(p.slabs) {
		p.slabs = slices.DeleteFunc(p.slabs, func(s weak.Pointer[opSlab]) bool { return s.Value() == nil })
		p.slabs = slices.Grow(p.slabs, len(p.slabs))
	}
	p.nextSlab = len(p.slabs)
	p.slabs = append(p.slabs, weak.Make(slab))
}

// dropReferences keeps finished ops from holding a closed team, and its connections, in memory.
func (p *requestPool) dropReferences() {
	drop := func(o *op) {
		if o.stage == finished {
			o.team, o.member = nil, nil
		}
	}
	for _, slab := range p.retained {
		for i := range slab {
			drop(&slab[i])
		}
	}
	for _, o := range p.free {
		drop(o)
	}
}
