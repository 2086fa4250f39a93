package memory

import (
	"math/bits"
	"sync"
	"sync/atomic"
)

// Buffer is memory from a Pool. Its initial contents are undefined.
type Buffer struct {
	Bytes []byte
	class *sync.Pool
	// shared is set while it has two references.
	shared atomic.Bool
}

// Pool recycles buffers in size classes. Unused ones are garbage collected. It is safe for concurrent use, and its zero
// value is empty.
type Pool struct{ classes [4 * 64]sync.Pool }

// Get returns a buffer of size bytes. Its capacity is at most 25% larger, or 64.
func (p *Pool) Get(size int) *Buffer {
	last := max(size, 64) - 1
	shift := bits.Len(uint(last)) - 3
	class := &p.classes[4*shift+last>>shift&3]
	b, _ := class.Get().(*Buffer)
	if b == nil {
		b = &Buffer{Bytes: make([]byte, (last>>shift+1)<<shift), class: class}
	}
	b.Bytes = b.Bytes[:size]
	return b
}

// Share adds a second reference to b. It reports false if there already is one.
func (b *Buffer) Share() bool { return !b.shared.Swap(true) }

// Release drops the caller's reference. The last one returns b to its pool.
func (b *Buffer) Release() {
	if !b.shared.Load() || !b.shared.Swap(false) {
		b.class.Put(b)
	}
}
