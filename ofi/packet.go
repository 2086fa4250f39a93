package ofi

import (
	"encoding/binary"

	"github.com/weft/weft/internal/wire"
)

// A packet is one message of libfabric. All peers share an endpoint, and the provider need keep no order, so it starts with:
//
//	byte  0      1                 8          12             16
//	      | kind | token           | sequence | acknowledged | body ...
//
// The token is a random number that the receiver gave the link over TLS, so a packet that lacks it is dropped. Sequence numbers
// count the link's packets, other than those of kind ackPacket. Acknowledged counts those that the sender has read.
type packetHeader struct {
	kind                   packetKind
	token                  uint64
	sequence, acknowledged uint32
}

const packetHeaderSize = 16

type packetKind uint8

const (
	// framePacket holds frames back to back.
	framePacket packetKind = iota
	// ackPacket has no body.
	ackPacket
	// leasePacket holds a leaseMessage.
	leasePacket
	// progressPacket has no body. It says that the sender's RMA needs the receiver to poll.
	progressPacket
	// readerPacket holds the address of the sender's endpoint for direct reads.
	readerPacket

	// ackRequested is a flag. The receiver acknowledges the packet as soon as it has read it.
	ackRequested packetKind = 1 << 7
)

const (
	// smallPacketSize holds any one frame other than Data.
	smallPacketSize = packetHeaderSize + wire.HeaderSize + wire.MaxBody
	// A packet of largePacketSize holds a whole chunk and the frame before it.
	maxChunkSize    = 128 << 10
	largePacketSize = maxChunkSize + 1<<10

	// windowSize bounds a link's unacknowledged packets. One of over smallPacketSize counts once for each windowUnit of its buffer,
	// up to maxCost.
	windowSize = 64
	windowUnit = 32 << 10
	maxCost    = 8
)

// getCost returns the part of a window that a buffer of size bytes takes.
func getCost(size int) int { return min(max(size/windowUnit, 1), maxCost) }

func (h packetHeader) put(packet []byte) {
	binary.LittleEndian.PutUint64(packet, uint64(h.kind)|h.token<<8)
	binary.LittleEndian.PutUint64(packet[8:], uint64(h.sequence)|uint64(h.acknowledged)<<32)
}

// parsePacketHeader decodes the start of packet, which has at least packetHeaderSize bytes.
func parsePacketHeader(packet []byte) packetHeader {
	first, second := binary.LittleEndian.Uint64(packet), binary.LittleEndian.Uint64(packet[8:])
	return packetHeader{packetKind(first), first >> 8, uint32(second), uint32(second >> 32)}
}
