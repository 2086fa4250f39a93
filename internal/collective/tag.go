package collective

import (
	"fmt"
	"reflect"

	"github.com/weft/weft/internal/arith"
)

// A tag is a call's signature: all that the ranks must agree on. Every message and every workspace flag carries it.
//
//	bit 0      6    11     16       17         29       63
//	    | kind | op | type | hashed | sequence | extent | 0 |
//
// The sequence field has the low bits of the call's sequence number. The extent is the count, times the team's
// size plus the root if there is one. What does not fit is hashed into argumentHash, which is added to the extent.
// In a call on buffers, the top laneBits of the extent field are zero, and a message has the index of its lane there.
// The staged messages of an AlltoallLayout have the sender's checksum added to the extent.
type tag uint64

const (
	kindBits, opBits, typeBits, sequenceBits, extentBits = 6, 5, 5, 12, 34

	opShift       = kindBits
	typeShift     = opShift + opBits
	hashedBit     = 1 << (typeShift + typeBits)
	sequenceShift = typeShift + typeBits + 1
	extentShift   = sequenceShift + sequenceBits

	laneBits  = 2
	laneShift = extentShift + extentBits - laneBits
	laneMask  = (1<<laneBits - 1) << laneShift

	userOp = 1<<opBits - 1
	// Subtracting the wrong argumentHash almost never gives an extent this small.
	maxPlausibleExtent = 1 << 24
)

func newTag(kind Kind, sequence uint64) tag {
	return tag(kind) | tag(sequence%(1<<sequenceBits)<<sequenceShift)
}

func (c *Call) computeTag(sequence uint64, size int) (t tag, argumentHash Digest) {
	op, element, extent := uint64(c.Function.Op()), uint64(c.Function.Type())|uint64(c.Element), uint64(c.Count)
	if c.Combine != nil {
		op = userOp
	}
	if c.Kind.Rooted() {
		extent = extent*uint64(size) + uint64(c.Root)
	}
	argumentHash = c.Shape
	if c.Counts != nil && c.Kind.OnSlices() != AlltoallV {
		argumentHash = argumentHash.withAll(c.Counts)
	}
	maxExtent := c.Kind.getMaxExtent()
	if extent > maxExtent {
		argumentHash = argumentHash.With(extent)
	}
	if argumentHash != 0 {
		t = hashedBit
		extent += uint64(argumentHash)
	}
	return t | newTag(c.Kind, sequence).withArguments(op, element, extent&maxExtent), argumentHash
}

func (k Kind) getMaxExtent() uint64 {
	if k != k.OnSlices() {
		return 1<<(extentBits-laneBits) - 1
	}
	return 1<<extentBits - 1
}

// withoutLane returns the tag of the call that a message belongs to.
func (t tag) withoutLane() tag {
	if kind := Kind(t.getField(0, kindBits)); kind != kind.OnSlices() {
		return t &^ laneMask
	}
	return t
}

func (t tag) withArguments(op, element, extent uint64) tag {
	return t | tag(op<<opShift|element<<typeShift|extent%(1<<extentBits)<<extentShift)
}

func (t tag) getField(shift, bits int) uint64 { return uint64(t) >> shift % (1 << bits) }

// addToExtent wraps around within the field.
func (t tag) addToExtent(n uint64) tag {
	return (t % (1 << extentShift)).withArguments(0, 0, t.getField(extentShift, extentBits)+n)
}

// matchesWithChecksum reports whether t is of an AlltoallLayout, and remote differs at most by a checksum.
func (t tag) matchesWithChecksum(remote tag) bool {
	return Kind(t.getField(0, kindBits)) == AlltoallLayout && (t^remote)%(1<<extentShift) == 0
}

// getSequence returns the full sequence number, which must be close to nearby.
func (t tag) getSequence(nearby uint64) uint64 {
	const unusedBits = 64 - sequenceBits
	return nearby + uint64(int64(t.getField(sequenceShift, sequenceBits)-nearby)<<unusedBits>>unusedBits)
}

// describe formats the call for an error message. The count is known only if argumentHash, from the local call, is the same.
func (t tag) describe(size int, argumentHash Digest) string {
	kind, op, element := Kind(t.getField(0, kindBits)), t.getField(opShift, opBits), t.getField(typeShift, typeBits)
	if kind < Broadcast || kind.OnSlices() >= Split {
		return kind.String()
	}
	extent, known := t.withoutLane().getField(extentShift, extentBits), true
	if t&hashedBit != 0 {
		extent = (extent - uint64(argumentHash)) & kind.getMaxExtent()
		known = extent < maxPlausibleExtent
	}
	data, suffix := reflect.Kind(element).String(), ""
	if op == userOp {
		suffix = " by an Operator"
	} else if op != 0 {
		data, suffix = arith.Type(element).String(), " by "+arith.Op(op).String()
	}
	if !known {
		return fmt.Sprintf("%v of %s%s, with its own counts, element layout or operator name", kind, data, suffix)
	}
	if kind.Rooted() {
		suffix += fmt.Sprintf(" with root %d", extent%uint64(size))
		extent /= uint64(size)
	}
	if kind.OnSlices() != AlltoallV && kind != AlltoallLayout && kind != AlltoallSparse {
		data = fmt.Sprintf("%d %s", extent, data)
	}
	return fmt.Sprintf("%v of %s%s", kind, data, suffix)
}
