package shm

import (
	"unsafe"

	"github.com/weft/weft/internal/ordered"
	"github.com/weft/weft/internal/wire"
)

// Offsets and len(memory) are multiples of slotSize, so the bounds check of the first byte covers the slot.

func wordAt(memory []byte, offset int) *uint64 { return (*uint64)(unsafe.Pointer(&memory[offset])) }

func headerAt(memory []byte, offset int) *wire.Header {
	return (*wire.Header)(unsafe.Pointer(&memory[offset]))
}

// publishHeader writes a frame's header, its first word last.
func publishHeader(memory []byte, offset int, h wire.Header) {
	slot := headerAt(memory, offset)
	slot.Route, slot.Word = h.Route, h.Word
	ordered.StoreRelease(&slot.Meta, h.Meta)
}

// readHeader completes the header whose first word has been loaded.
func readHeader(memory []byte, offset int, meta uint64) wire.Header {
	slot := headerAt(memory, offset)
	return wire.Header{Meta: meta, Route: slot.Route, Word: slot.Word}
}

// publishSlot writes a frame whose body fits in the slot of its header.
func publishSlot(memory []byte, offset int, h wire.Header, body []byte) {
	slot := (*[slotSize]byte)(unsafe.Pointer(&memory[offset]))
	if len(body) == 8 {
		*(*[8]byte)(slot[wire.HeaderSize:]) = [8]byte(body)
	} else {
		for i, b := range body {
			slot[wire.HeaderSize+i&7] = b
		}
	}
	header := (*wire.Header)(unsafe.Pointer(slot))
	header.Route, header.Word = h.Route, h.Word
	ordered.StoreRelease(&header.Meta, h.Meta)
}

func slotBody(memory []byte, offset, size int) []byte {
	return (*[slotSize]byte)(unsafe.Pointer(&memory[offset]))[wire.HeaderSize:][:size:size]
}

func asReadySet(memory []byte) *readySet { return (*readySet)(unsafe.Pointer(&memory[:lineSize][0])) }
