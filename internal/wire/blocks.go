package wire

import "encoding/binary"

// HasBlocks is the aux of a Put or Get with ToDevice whose RemoteRange is followed by a list of blocks. The range's offset is
// then unused, and the data of a Put follows as Data. A block is:
//
//	byte 0                       8      12
//	     | offset in the segment | size |
const HasBlocks uint16 = 1

// BlockSize is the size of an encoded block.
const BlockSize = 12

// MaxBlockCount is the most blocks in a frame.
const MaxBlockCount = MaxInline / BlockSize

// AppendBlock appends an encoded block to b.
func AppendBlock(b []byte, offset uint64, size uint32) []byte {
	return binary.LittleEndian.AppendUint32(appendWords(b, offset), size)
}

// ParseBlock decodes the first BlockSize bytes of b, which must be at least that long.
func ParseBlock(b []byte) (offset uint64, size uint32) {
	return getWord(b, 0), binary.LittleEndian.Uint32(b[8:])
}
