package shm

import "github.com/weft/weft/internal/wire"

// A ring carries frames from one writer to one reader, in memory that starts zeroed:
//
//	0          8         128             136           256             384
//	| consumed | granted | reader wakeup | ready index | writer wakeup | frame | frame | 0 ...
//
// consumed counts the bytes that the reader has released; each wrap counts as the ring's capacity. granted is the
// size up to which the writer may expand the ring (expansion.go). The other words are for wakeups (wakeup.go).
//
// A frame starts on a slot boundary. Its first word is never zero and is stored last, and the
// first word of the next frame is zeroed before that. So the reader polls the cache line that
// carries the data, and small frames share a line. A frame of two slots is padded to the end of a
// line, so that the next such frame takes only one. A long body starts on a line boundary, for copy speed.
// A wire.Wrap word sends the reader back to the start, and its size field gives the ring's size from then on.
const (
	controlSize      = 384
	slotSize         = 32
	lineSize         = 64
	maxShortBodySize = 255
)

type ring struct {
	// data holds the frames. mapping includes the control words, and is as long as the ring can become.
	data, mapping                                             []byte
	consumed, granted, readerWakeup, readyIndex, writerWakeup *uint64
	// initialSize is the size, with the control words, of a ring that is not expanded.
	initialSize int
	peer        *notifier
}

func newRing(mapping []byte, initialSize int, peer *notifier) ring {
	return ring{
		data: mapping[controlSize:len(mapping):len(mapping)], mapping: mapping, initialSize: initialSize, peer: peer,
		consumed: wordAt(mapping, 0), granted: wordAt(mapping, 8),
		readerWakeup: wordAt(mapping, 128), readyIndex: wordAt(mapping, 136), writerWakeup: wordAt(mapping, 256),
	}
}

// frameOffsets returns the offsets of the body and of the next frame, for a frame at start with a body of size bytes.
func frameOffsets(start, size int) (body, next int) {
	body = start + wire.HeaderSize
	if size > maxShortBodySize {
		body = (body + lineSize - 1) &^ (lineSize - 1)
	} else if size > slotSize-wire.HeaderSize && size <= lineSize-wire.HeaderSize {
		return body, (body + size + lineSize - 1) &^ (lineSize - 1)
	}
	return body, (body + size + slotSize - 1) &^ (slotSize - 1)
}

// isEngineKind reports whether a frame of kind k can be passed on as it is.
func isEngineKind(k wire.Kind) bool { return k-1 < wire.Fragment-1 }
