// Package wire defines the binary format of everything that ranks exchange.
// All integers are little-endian, and all functions are pure.
//
// A frame is a header and a body:
//
//	byte  0      1               2        4           8        12       16       24
//	      | kind | channel,flags | aux    | body size | team   | rank   | word   | body ...
//	      '-------------------- Meta -----------------'----- Route -----'- Word -'
//
// Team is the receiver's ID for the team and rank is the sender's rank in
// it. What aux, word and the body mean depends on the kind.
package wire

import "encoding/binary"

// Version changes whenever ranks built before and after are incompatible.
const Version = 5

// Sizes in bytes.
const (
	HeaderSize = 24
	// MaxInline is the longest payload that is sent in a message's first frame.
	MaxInline = 8 << 10
	// MaxBody bounds the body of every kind except Data.
	MaxBody = MaxInline + 512
)

// Kind is the type of a frame.
type Kind uint8

// The kinds of frame. An id identifies an operation of the rank that started it.
const (
	None Kind = iota // no frame

	Short // word: tag or handler id; aux: header length; body: header, payload
	Eager // as Short, but the body is a Transfer and the header; Data follows
	RTS   // rendezvous request to send: as Eager, but Data follows only after CTS
	Data  // word: id; body: the next bytes. A link may split it anywhere

	CTS   // clear to send; word: id. With SingleCopy, body: the destination's RemoteRange
	NACK  // word: id; aux: Status. The receiver abandons a transfer
	Abort // word: id; aux: Status. The sender abandons a transfer
	ATS   // word: id. Ack to sender: the receiver has the payload of a single-copy or preemptible transfer
	FIN   // word: id. The sender had not canceled a single-copy transfer when ATS arrived

	Put        // word: id; aux: the signal's operator; body: a RemoteRange, a Signal, then short data; else Data follows
	Get        // word: id; body: a RemoteRange
	PutStrided // word: id; body: a RemoteRange, any Signal, a layout fragment, and its data
	GetStrided // word: id; body: a RemoteRange and a layout fragment
	Atomic     // word: id; aux: operator and type; body: a RemoteRange, the operands, then the comparands
	Flush      // word: id. Acknowledged once its channel's earlier frames have taken effect; in ControlChannel, if the team is open
	Response   // word: id; aux: Status; body: the result. With More, Data or another Response follows

	Credit        // word: additional bytes that may be sent on the channel
	CreditRequest // the channel has run out of credit
	AMRejected    // word: that of an active message that was dropped; aux: Status
	DeadlockProbe // word: identity of the engine at which a chain of blocked sends began; route: its length

	Wakeup         // wakes a rank that waits on shared memory; word: the key of a segment, or 0
	Revoke         // word: the first revoked collective; aux: Status; body: a Cause
	CheckSignature // word: the number of a collective that has stalled; body: a CallSignature
	Agree          // word: the route for a reply; aux: AgreeAux

	PeerFailed // body: job ranks
	Closing    // the sender has called Close
	CloseToken // the sender and all lower ranks have closed or failed
	Disconnect // the last frame of a connection

	CloseTeam // the sender has closed the team; aux: TeamFreed or WaitingInClose
	Suspend   // word: id. The receiver has discarded the data of a preemptible transfer
	Resume    // word: id. The sender has rewound it, and waits for CTS

	WindowRequest // word: the bytes by which the sender asks to extend the window of channel aux
	WindowGrant   // word: the bytes of that extension, which are credit too
	WindowRelease // word: the bytes of an extension, and of credit, that the sender gives up

	RemoteKeyRequest // word: the key of a segment
	RemoteKey        // word: the same; body: the segment's regions, one for each NIC (memory.AppendRegions)

	DialRequest // word: the job rank of its target, which is to dial the job rank in route; aux: a direction
	PeerJoined  // word: the job rank of a newcomer; body: its endpoint address

	// Between the ends of a multipath link, on each of its members.
	StreamOffset Kind = 240 // word: the offset in the stream of the next frame; route: a count to acknowledge, or 0
	StreamAck    Kind = 241 // word: the offset up to which the stream has been delivered; route: the latest count; aux: 0 or Discarded
	PathClose    Kind = 242 // word: the id of another member; aux: CloseRequest or CloseResponse

	Fragment   Kind = 252 // inside a ring: the start of the next frame's body
	Wrap       Kind = 254 // inside a ring: continue at its start
	LinkFailed Kind = 255 // from a link to its engine: the connection has ended
)

// The directions in which a DialRequest is forwarded around the ring of ranks.
const (
	Ascending = iota
	Descending
)

// Channel is a virtual channel: a class of traffic with its own ordering and flow-control credit.
type Channel uint8

// The virtual channels. The last two carry only responses and control frames, and need no credit.
const (
	TaggedChannel Channel = iota
	CollectiveChannel
	AMChannel
	ReplyChannel
	RMAChannel
	ResponseChannel
	ControlChannel
	ChannelCount
)

// Flags modify a frame. They are bits of Header.Meta, which different kinds use differently.
const (
	// More says that another frame follows soon, so a link may delay this one to coalesce them.
	More uint64 = 1 << 12
	// Sync marks an RTS that only a matching receive may accept. If the size is
	// zero, the payload, of up to MaxInline bytes, replaces the active-message header.
	Sync uint64 = 1 << 13
	// NoAck marks an RMA operation that gets a Response only if it fails, and that Response.
	NoAck uint64 = 1 << 13
	// Recall marks a Credit that asks for a WindowRelease.
	Recall uint64 = 1 << 13
	// SingleCopy marks an RTS whose body ends with the RemoteRange of its payload, and a CTS that selects that protocol.
	SingleCopy uint64 = 1 << 14
	// Preemptible marks a CTS after which the sender keeps its payload until ATS, in case of Suspend.
	Preemptible uint64 = 1 << 13
	// Windowed marks a Preemptible CTS that clears all but the payload's last Route bytes. Further such frames follow.
	Windowed uint64 = 1 << 15
	// ToDevice marks a Put, Get or Atomic on device memory. Its aux may be HasBlocks.
	ToDevice uint64 = 1 << 14
	// IntoSegment marks an active message or reply whose header starts with the RemoteRange of
	// its payload's destination. If it has no payload, the sender has already written it there.
	IntoSegment uint64 = 1 << 15
	// Signals marks a Put or PutStrided that has a Signal, and Fetches an Atomic that returns the old values.
	Signals uint64 = 1 << 15
	Fetches uint64 = 1 << 15
)

// ResponseID is set in the id of the Data that responds to a Get, since that id is the receiver's.
const ResponseID uint64 = 1 << 63

// Status is the outcome that NACK, Abort, Response, AMRejected and Revoke report.
type Status uint16

// The outcomes.
const (
	OK Status = iota
	Canceled
	TeamClosed
	TooLarge
	Unhandled
	BadKey
	Denied
	Malformed
	OutOfRange
	BadOperator
	Mismatch
	Skipped
	PeerLost
	HostOnly
	DeviceFailed
	MissingHandler
	MemoryFault
	// MessageDropped in a NACK says that the receiver has dropped a tagged message on purpose, so its send succeeds.
	MessageDropped
)

// Header is three words, so that it is passed in registers.
type Header struct{ Meta, Route, Word uint64 }

// Meta packs the first word of a header, except for the body size, which the link adds.
func Meta(kind Kind, channel Channel, aux uint16) uint64 {
	return uint64(kind) | uint64(channel)<<8 | uint64(aux)<<16
}

// Route packs the second word of a header.
func Route(team uint32, rank int) uint64 { return uint64(team) | uint64(rank)<<32 }

// Kind is the frame's kind.
func (h Header) Kind() Kind { return Kind(h.Meta) }

// Channel is the frame's virtual channel. It is not checked against ChannelCount.
func (h Header) Channel() Channel { return Channel(h.Meta >> 8 & 15) }

// Aux is the frame's small argument.
func (h Header) Aux() uint16 { return uint16(h.Meta >> 16) }

// Size is the length of the body.
func (h Header) Size() int { return int(h.Meta >> 32) }

// Team is the receiver's ID for the frame's team.
func (h Header) Team() uint32 { return uint32(h.Route) }

// Rank is the sender's rank in the frame's team.
func (h Header) Rank() int { return int(h.Route >> 32) }

// WithSize returns h with the given body length.
func (h Header) WithSize(size int) Header {
	h.Meta = uint64(uint32(h.Meta)) | uint64(size)<<32
	return h
}

// Append appends the encoded header to b.
func (h Header) Append(b []byte) []byte { return appendWords(b, h.Meta, h.Route, h.Word) }

// Put encodes the header in the first HeaderSize bytes of b, which must be at least that long.
func (h Header) Put(b []byte) {
	encoded := (*[HeaderSize]byte)(b)
	binary.LittleEndian.PutUint64(encoded[:], h.Meta)
	binary.LittleEndian.PutUint64(encoded[8:], h.Route)
	binary.LittleEndian.PutUint64(encoded[16:], h.Word)
}

// ParseHeader decodes the first HeaderSize bytes of b, which must be at least that long.
func ParseHeader(b []byte) Header { return Header{getWord(b, 0), getWord(b, 1), getWord(b, 2)} }

// ParseFrame splits the first frame off a packet that holds frames back to back. ok is false if that frame is malformed.
func ParseFrame(packet []byte) (h Header, body, rest []byte, ok bool) {
	if len(packet) < HeaderSize {
		return h, nil, nil, false
	}
	h = ParseHeader(packet)
	end := HeaderSize + h.Size()
	if end > len(packet) || h.Kind() == None || h.Kind() >= RMACompletion || h.Kind() != Data && h.Size() > MaxBody {
		return h, nil, nil, false
	}
	return h, packet[HeaderSize:end:end], packet[end:], true
}

func getWord(b []byte, i int) uint64 { return binary.LittleEndian.Uint64(b[8*i:]) }

func appendWords(b []byte, words ...uint64) []byte {
	for _, w := range words {
		b = binary.LittleEndian.AppendUint64(b, w)
	}
	return b
}

// The aux of CloseTeam.
const (
	TeamFreed uint16 = iota
	WaitingInClose
)

// The aux of PathClose.
const (
	CloseRequest uint16 = iota
	CloseResponse
)

// An operation that has no request carries the 32-bit identity of the goroutine that issued it, and a failure echoes that.

// AMWord returns the word of an active message: the handler id in the low 16 bits, and then the issuer.
func AMWord(id uint16, issuer uint32) uint64 { return uint64(id) | uint64(issuer)<<16 }

// AMIssuer returns the issuer in the word of an active message.
func AMIssuer(word uint64) uint32 { return uint32(word >> 16) }

// NoAckID returns the id of an RMA operation with NoAck: a serial number in the low 30 bits, the issuer, and bit 62.
func NoAckID(serial uint64, issuer uint32) uint64 { return serial%(1<<30) | uint64(issuer)<<30 | 1<<62 }

// NoAckIssuer returns the issuer in an id from NoAckID.
func NoAckIssuer(id uint64) uint32 { return uint32(id >> 30) }

// RMACompletion goes from a link to its engine, and reports that RMA operations have completed.
const RMACompletion Kind = 253

// NeedsProgress is the aux of an RMACompletion that reports none, but that the peer's RMA advances only while the link is polled.
const NeedsProgress uint16 = 1

// The aux of a Wakeup between ranks that write each other's memory by RDMA.
const (
	// WriteNotification reports such a write. The sender sends no other until it receives WriteSubscription.
	WriteNotification uint16 = iota + 1
	WriteSubscription
)

// Registered is set in the Size of the RemoteRange that ends a SingleCopy RTS, if the receiver's
// NIC can read the payload. Key is then the number of regions that precede the RemoteRange, and Offset is in those.
const Registered uint64 = 1 << 32

// OnDevice is set in that Size if the payload is in device memory. Unless it is Registered, Key then identifies a lease on it.
const OnDevice uint64 = 1 << 33

// Discarded is the aux of a StreamAck whose sender has dropped frames of that member, because its reorder buffer was full.
const Discarded uint16 = 1
