package multipath

import (
	"math/bits"
	"sync"
	"sync/atomic"

	"github.com/weft/weft/internal/wire"
)

// getStreamSize returns how far a frame advances the stream. Only the body of Data counts, since a link may split that.
func getStreamSize(h wire.Header, body []byte) uint64 {
	if h.Kind() == wire.Data {
		return uint64(len(body))
	}
	return uint64(wire.HeaderSize + len(body))
}

// block holds consecutive frames of the stream, encoded, from the offset start to end.
type block struct {
	start, end uint64
	frames     []byte
	// frames[cursor:] has yet to be sent or delivered, and begins at cursorOffset in the stream.
	cursor       int
	cursorOffset uint64
	// member carries the block. A sender's block has none while it is being filled, or is waiting.
	member *member
	// isStripe is set if the receiver acknowledges the block's arrival, and isQueued while it is in member.queue.
	isStripe, isQueued bool
}

func (b *block) getSize() int { return int(b.end - b.start) }

// getFreeSpace returns the longest body that fits.
func (b *block) getFreeSpace() int { return cap(b.frames) - len(b.frames) - wire.HeaderSize }

// canAppend reports whether a frame at offset with a body of size bytes continues b, which may be nil, and fits.
func (b *block) canAppend(offset uint64, size int) bool {
	return b != nil && b.end == offset && b.getFreeSpace() >= size
}

func (b *block) appendFrame(h wire.Header, body []byte) {
	b.frames = append(h.WithSize(len(body)).Append(b.frames), body...)
	b.end += getStreamSize(h, body)
}

// appendFilled appends a Data frame whose body fill writes, and returns its size.
func (b *block) appendFilled(h wire.Header, fill func(dst []byte) int) int {
	bodyStart := len(b.frames) + wire.HeaderSize
	size := fill(b.frames[bodyStart:cap(b.frames)])
	if size > 0 {
		b.frames = h.WithSize(size).Append(b.frames)[:bodyStart+size]
		b.end += uint64(size)
	}
	return size
}

func (b *block) isConsumed() bool { return b.cursor == len(b.frames) }

// peekFrame returns the frame at the cursor.
func (b *block) peekFrame() (wire.Header, []byte) {
	h := wire.ParseHeader(b.frames[b.cursor:])
	return h, b.frames[b.cursor+wire.HeaderSize:][:h.Size():h.Size()]
}

// skipFrame moves the cursor past the result of peekFrame.
func (b *block) skipFrame(h wire.Header, body []byte) {
	b.cursor += wire.HeaderSize + len(body)
	b.cursorOffset += getStreamSize(h, body)
}

const (
	minBlockShift, maxBlockShift = 12, 18
	maxBlockSize                 = 1 << maxBlockShift
	// headerSpace is added to a block's power of two, so that it holds that much Data.
	headerSpace = 512
)

// blockPool recycles blocks, by size. The garbage collector frees those that a burst has left.
type blockPool struct {
	classes [maxBlockShift - minBlockShift + 1]sync.Pool
	// retainedBytes is the capacity of the blocks that senders hold.
	retainedBytes atomic.Int64
}

func getBlockClass(size int) int {
	return min(max(bits.Len(uint(max(size, 1)-1)), minBlockShift), maxBlockShift) - minBlockShift
}

func getBlockCapacity(size int) int { return 1<<(getBlockClass(size)+minBlockShift) + headerSpace }

// getBlock returns an empty block at offset, with space for a body of size bytes, up to maxBlockSize.
func (p *blockPool) getBlock(offset uint64, size int) *block {
	b, _ := p.classes[getBlockClass(size)].Get().(*block)
	if b == nil {
		b = &block{frames: make([]byte, 0, getBlockCapacity(size))}
	}
	b.start, b.end, b.cursorOffset = offset, offset, offset
	return b
}

func (p *blockPool) putBlock(b *block) {
	*b = block{frames: b.frames[:0]}
	p.classes[getBlockClass(cap(b.frames)-headerSpace)].Put(b)
}
