package rpc

import (
	"encoding/binary"
	"fmt"

	"github.com/weft/weft"
)

// A frame is one active message. Its header is, in little-endian order:
//
//	0      1       2         4                8         16      24          28
//	| kind | flags | version | extension size | call id | value | signature | method name ...
//
// Its payload is the message, if it has one, and then the extension. docs/wire.md has the meaning of each kind.
type frame struct {
	kind      frameKind
	flags     frameFlags
	id        callID
	value     uint64
	signature uint32
	// method is set only by parseFrame. message is the binary form of a key if the flag isReference is set.
	method, message, extension []byte
}

const (
	protocolVersion = 1
	frameHeaderSize = 28
	// maxInlineSize is the size of the longest message that travels in its frame. A longer one is sent by reference.
	maxInlineSize = 64 << 10
)

// The handlers of a team's clients and of its server.
const (
	toServer weft.HandlerID = iota + 1
	toClient
)

type frameKind uint8

const (
	// From the client.
	openFrame frameKind = iota + 1
	closeSendFrame
	releaseFrame
	// From either end.
	messageFrame
	creditFrame
	abortFrame
	// From the server.
	helloFrame
	headerFrame
	endFrame
	goAwayFrame
	drainedFrame
)

type frameFlags uint8

const (
	// isReference means that the receiver gets the message from the sender's memory.
	isReference frameFlags = 1 << iota
	// isDeadline, on a release, means that the call's deadline has passed.
	isDeadline
	// needsRelease, on an end, means that the server keeps the call until the client has read its references.
	needsRelease
	// notRun, on an end, means that the handler has not run.
	notRun
	// needsEnd, on a release, means that the open frame may be lost. The server ends the call even if it does not have it.
	needsEnd
)

// callID has the index of a slot in its low half, and in its high half the number of times that the slot has been used.
type callID uint64

const nextGeneration callID = 1 << 32

func (id callID) slotIndex() int { return int(uint32(id)) }

func (f *frame) appendHeader(b []byte, method string) []byte {
	le := binary.LittleEndian
	b = le.AppendUint16(append(b, byte(f.kind), byte(f.flags)), protocolVersion)
	b = le.AppendUint32(b, uint32(len(f.extension)))
	b = le.AppendUint64(b, uint64(f.id))
	b = le.AppendUint64(b, f.value)
	return append(le.AppendUint32(b, f.signature), method...)
}

// parse sets f from an active message. Its slices refer to header and payload.
func (f *frame) parse(header, payload []byte) error {
	le := binary.LittleEndian
	if len(header) < frameHeaderSize {
		return fmt.Errorf("a frame's header has %d bytes, expected at least %d", len(header), frameHeaderSize)
	}
	if version := le.Uint16(header[2:]); version != protocolVersion {
		return fmt.Errorf("a frame has the protocol version %d, expected %d", version, protocolVersion)
	}
	f.kind, f.flags, f.id = frameKind(header[0]), frameFlags(header[1]), callID(le.Uint64(header[8:]))
	f.value, f.signature, f.method = le.Uint64(header[16:]), le.Uint32(header[24:]), header[frameHeaderSize:]
	extensionSize := int(le.Uint32(header[4:]))
	messageSize := len(payload) - extensionSize
	switch {
	case f.kind < openFrame || f.kind > drainedFrame:
		return fmt.Errorf("a frame has the unknown kind %d", f.kind)
	case messageSize < 0 || extensionSize > f.kind.getMaxExtensionSize():
		return fmt.Errorf("a frame of kind %d with %d bytes has an extension of %d", f.kind, len(payload), extensionSize)
	case messageSize > maxInlineSize:
		return fmt.Errorf("a frame has an inline message of %d bytes, over the limit of %d", messageSize, maxInlineSize)
	}
	f.message, f.extension = payload[:messageSize], payload[messageSize:]
	if f.flags&isReference != 0 {
		var key weft.Key
		if key.UnmarshalBinary(f.message) != nil || key.SegmentSize() <= maxInlineSize {
			return fmt.Errorf("a frame's reference of %d bytes is not the key of a long message", messageSize)
		}
	}
	return nil
}

func (k frameKind) getMaxExtensionSize() int {
	// This covers the lengths of the fields.
	const overhead = 64
	if k == endFrame {
		return 2*MaxMetadataSize + MaxErrorSize + overhead
	}
	return MaxMetadataSize + MaxBulkCount*weft.KeySize + overhead
}

// limits is what a server tells its clients.
type limits struct{ CallCount, RequestSize int }

func (l limits) newHello() frame {
	return frame{kind: helloFrame, id: callID(l.CallCount), value: uint64(l.RequestSize)}
}

func (f *frame) getLimits() (limits, error) {
	l := limits{int(f.id), int(f.value)}
	if l.CallCount < 1 || l.CallCount > maxCallsPerClient || l.RequestSize < 0 {
		return l, fmt.Errorf("the server has the invalid limits of %d calls and %d bytes", l.CallCount, l.RequestSize)
	}
	return l, nil
}
