package rpc

import (
	"math/bits"
	"sync"
)

// A Buffer is bytes whose memory is reused. As the type of a request or a response, *Buffer is
// interchangeable with []byte at the other end, and makes no garbage. That matters for long messages.
//
// A received buffer belongs to its receiver, who should release it. To send a buffer,
// or return it from a handler, releases it, even if that fails. A nil buffer is sent as no bytes.
type Buffer struct {
	// Bytes may be resliced or replaced. It is sent as it is then.
	Bytes []byte

	// memory is nil if the buffer did not come from NewBuffer.
	memory []byte
}

// minBufferClass is the base-2 logarithm of the smallest capacity.
const minBufferClass = 7

// bufferPools has a pool for each power of two.
var bufferPools [bits.UintSize]sync.Pool

func getBufferClass(size int) int { return max(bits.Len(uint(max(size, 1)-1)), minBufferClass) }

// NewBuffer returns a buffer of size bytes. They are not zeroed, and may hold an earlier message.
func NewBuffer(size int) *Buffer {
	class := getBufferClass(size)
	b, found := bufferPools[class].Get().(*Buffer)
	if !found {
		b = &Buffer{memory: make([]byte, 1<<class)}
	}
	b.Bytes = b.memory[:size]
	return b
}

// Release lets the buffer and its memory be reused, so neither may be accessed again. Without
// it, the garbage collector frees them. It does nothing to nil, or to a Buffer that the program constructed.
func (b *Buffer) Release() {
	if b != nil && b.memory != nil && b.Bytes != nil {
		b.Bytes = nil
		bufferPools[getBufferClass(len(b.memory))].Put(b)
	}
}

// payload is the bytes of a message. If they are pooled, buffer holds them, and belongs to the payload's owner.
type payload struct {
	bytes  []byte
	buffer *Buffer
}

// isInBuffer reports whether the bytes are certainly in pooled memory, and not in the program's. They must not be empty.
func (p payload) isInBuffer() bool {
	if p.buffer == nil || p.buffer.memory == nil {
		return false
	}
	whole, memory := p.bytes[:cap(p.bytes)], p.buffer.memory
	return &whole[len(whole)-1] == &memory[len(memory)-1]
}

func newPayload(size int, isPooled bool) payload {
	if isPooled {
		buffer := NewBuffer(size)
		return payload{buffer.Bytes, buffer}
	}
	return payload{bytes: make([]byte, size)}
}

func clonePayload(source []byte, isPooled bool) payload {
	if !isPooled {
		return payload{bytes: append([]byte(nil), source...)}
	}
	p := newPayload(len(source), true)
	copy(p.bytes, source)
	return p
}
