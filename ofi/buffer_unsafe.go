package ofi

import (
	"errors"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/weft/weft/internal/ccall"
	"github.com/weft/weft/internal/list"
	"github.com/weft/weft/ofi/internal/fabric"
)

// libfabric cannot cancel a send, a read or a write, and one to a stopped peer may stay outstanding for ever. So a domain's main
// endpoint is never given a caller's memory: each operation has a buffer, which stays out of its pool until the operation completes.

// bufferRole says which operation a buffer is for.
type bufferRole uint8

const (
	// A buffer in its pool is unused, or stale if it has been there since the last trim.
	unused bufferRole = iota
	stale
	forReceive
	forPacket
	forPut
	forGet
	// forDirectRead has the caller's bytes, and no pool.
	forDirectRead
	// forDevice is a put or get on a bounce buffer, which its bytes only stand for. It has no pool.
	forDevice
)

// buffer is registered memory with the state of one operation.
type buffer struct {
	// request comes first, so that a completion has the address of the buffer.
	request fabric.Request
	// bytes is the part in use.
	bytes    []byte
	pool     *bufferPool
	region   *fabric.Region
	nextFree *buffer
	role     bufferRole
	// cost is the part of a link's window that it takes.
	cost int
	// isPosted is set while the provider has the buffer, and isQueued while the backlog of link has.
	isPosted, isQueued bool
	// isRetained is set while the packet may have to be sent again.
	isRetained bool
	node       list.Node[buffer]
	link       *fabricLink
	// A fragment belongs to op, at offset in its local bytes.
	op     *rmaOperation
	offset int
}

func toBuffer(request uintptr) *buffer { return ccall.PointerTo[buffer](request) }

// slab is one mapping and one region, divided into buffers.
type slab struct {
	memory  []byte
	region  *fabric.Region
	buffers []buffer
}

// bufferPool holds buffers of one size. It grows by slabs, and reuses the most recent buffer, which is likely to be cached.
type bufferPool struct {
	domain *domain
	size   int
	free   *buffer
	slabs  []*slab
}

// slabSize is the least by which a pool grows.
const slabSize = 512 << 10

// get returns a buffer whose bytes have any length.
func (p *bufferPool) get(role bufferRole) (*buffer, error) {
	if p.free == nil {
		if err := p.grow(); err != nil {
			return nil, err
		}
	}
	b := p.free
	p.free, b.role = b.nextFree, role
	return b, nil
}

func (b *buffer) release() {
	b.link, b.role = nil, unused
	b.nextFree, b.pool.free = b.pool.free, b
}

// releaseIfUnused releases a buffer for a packet, unless something still needs it.
func (b *buffer) releaseIfUnused() {
	if !b.isPosted && !b.isQueued && !b.isRetained {
		b.release()
	}
}

func (p *bufferPool) grow() (err error) {
	// An odd number of cache lines spreads the buffers' headers over the sets of the cache.
	const lineSize = 64
	stride := ((p.size+lineSize-1)/lineSize | 1) * lineSize
	s := &slab{buffers: make([]buffer, slabSize/stride+1)}
	s.memory, err = unix.Mmap(-1, 0, len(s.buffers)*stride, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	if err != nil {
		return os.NewSyscallError("mmap", err)
	}
	s.region, err = p.domain.register(s.memory, fabric.LocalAccess)
	if err != nil {
		return errors.Join(err, unix.Munmap(s.memory))
	}
	p.slabs = append(p.slabs, s)
	for i := range s.buffers {
		b := &s.buffers[i]
		b.pool, b.region = p, s.region
		b.bytes, b.cost, b.node.Item = s.memory[i*stride:][:0:p.size], getCost(p.size), b
		b.release()
	}
	return nil
}

// trim frees the slabs, except for the first, whose buffers are all stale. If freesUnused is set, all the unused ones count as stale.
func (p *bufferPool) trim(freesUnused bool) {
	if len(p.slabs) <= 1 {
		return
	}
	isNeeded := func(b buffer) bool { return b.role != stale && (b.role != unused || !freesUnused) }
	for _, s := range p.slabs[1:] {
		if !slices.ContainsFunc(s.buffers, isNeeded) && s.region.Close() == nil {
			_ = unix.Munmap(s.memory) // it fails only on bad arguments
			s.memory = nil
		}
	}
	p.slabs = slices.DeleteFunc(p.slabs, func(s *slab) bool { return s.memory == nil })
	// The first slabs go on top, so that a lighter load leaves the last ones stale.
	p.free = nil
	for _, s := range slices.Backward(p.slabs) {
		for i := range s.buffers {
			if b := &s.buffers[i]; b.role == unused || b.role == stale {
				b.release()
				b.role = stale
			}
		}
	}
}

// unmap follows the closing of the endpoint.
func (p *bufferPool) unmap() (err error) {
	for _, s := range p.slabs {
		// Under the provider shm, a peer that was stopped may yet write the result of a get. It must not find other memory there.
		if slices.ContainsFunc(s.buffers, func(b buffer) bool { return b.isPosted && b.role == forGet }) {
			err = errors.Join(err, unix.Madvise(s.memory, unix.MADV_DONTNEED))
		} else {
			err = errors.Join(err, unix.Munmap(s.memory))
		}
	}
	p.slabs, p.free = nil, nil
	return err
}
