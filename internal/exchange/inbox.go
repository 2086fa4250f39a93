package exchange

import (
	"github.com/weft/weft/internal/engine"
	"github.com/weft/weft/internal/memory"
	"github.com/weft/weft/internal/raw"
)

// An inbox is where one neighbor writes to a rank. Each field starts on a cache line:
//
//	+--------+---------------------+--------------------+----------------+--------+--------+
//	| status | flags of even steps | flags of odd steps | progress words | slot 0 | slot 1 |
//	+--------+---------------------+--------------------+----------------+--------+--------+
//
// A slot has the packed parts of one step, each from a cache line on. A sender uses the two in turn. But ranks that map each
// other's segments use only slot 0 of each inbox, and swap those after every step: each writes the lines that it has just
// read, which are in its cache. The word after the status is set by a neighbor that has mapped the segment.
//
// Consecutive parts are sent together, as a batch. Each part has a flag of 8 bytes, but only that of a batch's first is written:
//
//	63     16         15   14         0
//	| step  | isOffered  | part count |
//
// failure.go has the format of the status, and pipeline.go that of a part's progress word.
const (
	lineSize, wordSize = 64, 8

	stepShift      = 16
	offeredBit     = 1 << 15
	maxBatchLength = offeredBit - 1
)

func roundToLines(size int) int { return (size + lineSize - 1) &^ (lineSize - 1) }

func getWord(bytes []byte, offset int) *uint64 {
	return &raw.Elements[uint64](bytes[offset:][:wordSize])[0]
}

func newFlag(step uint64, partCount int) uint64 { return step<<stepShift | uint64(partCount) }

func isFlagOfStep(flag, step uint64) bool { return flag>>stepShift<<stepShift == step<<stepShift }

// inbox locates the fields of an inbox in its segment. The sender and the receiver each compute it from their own parts.
type inbox struct {
	offset, flagsSize int
	// partOffsets has each part's offset in a slot, which has slotSize bytes.
	partOffsets []int
	slotSize    int
}

func newInbox(parts []*part) inbox {
	b := inbox{flagsSize: roundToLines(len(parts) * wordSize)}
	for _, p := range parts {
		b.partOffsets = append(b.partOffsets, b.slotSize)
		b.slotSize += roundToLines(p.size)
	}
	return b
}

// getSize leaves enough space from slot 0 on for the parts that go the other way, to opposite.
func (b *inbox) getSize(opposite *inbox) int {
	return lineSize + 3*b.flagsSize + max(2*b.slotSize, opposite.slotSize)
}

func (b *inbox) getIsMappedOffset() int { return b.offset + wordSize }

func (b *inbox) getFlagOffset(step uint64, position int) int {
	return b.offset + lineSize + int(step%2)*b.flagsSize + position*wordSize
}

func (b *inbox) getProgressOffset(position int) int {
	return b.offset + lineSize + 2*b.flagsSize + position*wordSize
}

func (b *inbox) getSlotOffset(step uint64) int {
	return b.offset + lineSize + 3*b.flagsSize + int(step%2)*b.slotSize
}

// neighbor is another rank that some part names.
type neighbor struct {
	rank   int
	member *engine.Member
	// Neither list is empty.
	sends, receives []*part
	// local is the inbox in this rank's segment, and remote that in the neighbor's, which has key.
	local, remote inbox
	key           memory.Key
	// isConnected is set once remote is known.
	isConnected bool
	// mapping is the neighbor's segment. If that is nil, parts are packed in staging, which has the size of a slot.
	mapping *memory.Mapping
	staging []byte
	regions []memory.Region
	// offers has the sends that the neighbor reads by single copy.
	offers []*part
	// sourceMappings has the neighbor's segments that receives read by single copy, by key.
	sourceMappings map[uint64]*memory.Mapping

	// These count, in this step, the receives that have arrived, those that are complete, and the offers that are.
	arrivedCount, receivedCount, closedOfferCount int
}

func (n *neighbor) getLocation(offset int) engine.Location {
	return engine.Location{Key: n.key.ID, Offset: uint64(offset), Flags: n.key.Flags, Regions: n.regions}
}

func (n *neighbor) newError(cause error) error { return &engine.PeerError{Rank: n.rank, Err: cause} }
