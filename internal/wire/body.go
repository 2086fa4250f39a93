package wire

import "math"

// Encoded sizes in bytes.
const (
	RemoteRangeSize = 24
	SignalSize      = 24
)

// Transfer starts the body of Eager and RTS:
//
//	0    8      16
//	| id | size | active-message header ...
type Transfer struct {
	ID   uint64
	Size int
}

// Append appends the encoded transfer to b.
func (t Transfer) Append(b []byte) []byte { return appendWords(b, t.ID, uint64(t.Size)) }

// ParseTransfer decodes the start of body and returns the rest.
func ParseTransfer(body []byte) (t Transfer, rest []byte, ok bool) {
	if len(body) < 16 {
		return t, nil, false
	}
	t = Transfer{getWord(body, 0), int(getWord(body, 1))}
	return t, body[16:], t.Size >= 0
}

// RemoteRange is a byte range in a segment:
//
//	0     8        16     24
//	| key | offset | size |
type RemoteRange struct{ Key, Offset, Size uint64 }

// Append appends the encoded range to b.
func (r RemoteRange) Append(b []byte) []byte { return appendWords(b, r.Key, r.Offset, r.Size) }

// ParseRemoteRange decodes the start of body and returns the rest.
func ParseRemoteRange(body []byte) (r RemoteRange, rest []byte, ok bool) {
	if len(body) < RemoteRangeSize {
		return r, nil, false
	}
	return RemoteRange{getWord(body, 0), getWord(body, 1), getWord(body, 2)}, body[RemoteRangeSize:], true
}

// Signal is the atomic operation that follows a Put:
//
//	0     8        16        24
//	| key | offset | operand |
type Signal struct{ Key, Offset, Operand uint64 }

// Append appends the encoded signal to b.
func (s Signal) Append(b []byte) []byte { return appendWords(b, s.Key, s.Offset, s.Operand) }

// ParseSignal decodes b.
func ParseSignal(b *[SignalSize]byte) Signal {
	return Signal{getWord(b[:], 0), getWord(b[:], 1), getWord(b[:], 2)}
}

// Cause is the body of Revoke: the team rank that caused the failure, and a description.
//
//	0      8
//	| rank | text ...
type Cause struct {
	Rank int
	Text string
}

const maxCauseText = 512

// Append appends the encoded cause to b, truncating Text to maxCauseText bytes.
func (c Cause) Append(b []byte) []byte {
	return append(appendWords(b, uint64(c.Rank)), c.Text[:min(len(c.Text), maxCauseText)]...)
}

// ParseCause decodes body.
func ParseCause(body []byte) (c Cause, ok bool) {
	if len(body) < 8 {
		return c, false
	}
	rank := getWord(body, 0)
	return Cause{int(rank), string(body[8:])}, rank <= math.MaxInt32
}

// CallSignature is the body of CheckSignature: a team rank, and the tag of the call that it made.
//
//	0      8     16
//	| rank | tag |
type CallSignature struct {
	Rank int
	Tag  uint64
}

// Append appends the encoded signature to b.
func (c CallSignature) Append(b []byte) []byte { return appendWords(b, uint64(c.Rank), c.Tag) }

// ParseCallSignature decodes body.
func ParseCallSignature(body []byte) (c CallSignature, ok bool) {
	if len(body) != 16 {
		return c, false
	}
	rank := getWord(body, 0)
	return CallSignature{int(rank), getWord(body, 1)}, rank <= math.MaxInt32
}

// Step is the message type of an Agree frame.
type Step uint8

// The steps of the two-phase commit in package agreement.
const (
	Prepare   Step = iota // the leader requests Join or Withdrawn
	Join                  // body: the sender's call, and its number for the new team
	Propose               // body: the proposal; with More, another fragment follows
	Accepted              // the sender holds the proposal
	Commit                // every member holds the proposal
	Withdrawn             // the sender has finished the agreement, or has closed the team
)

// AgreeAux is the aux of an Agree frame:
//
//	0      7        8       16
//	| step | urgent | round |
type AgreeAux struct {
	Step Step
	// IsUrgent says that the call is Replace or Grow.
	IsUrgent bool
	// Round numbers a team's agreements, since one that fails can be followed by another.
	Round uint8
}

const urgentBit = 1 << 7

// Encode returns the aux.
func (a AgreeAux) Encode() uint16 {
	aux := uint16(a.Round)<<8 | uint16(a.Step)
	if a.IsUrgent {
		aux |= urgentBit
	}
	return aux
}

// ParseAgreeAux decodes aux.
func ParseAgreeAux(aux uint16) AgreeAux {
	return AgreeAux{Step(aux) &^ urgentBit, aux&urgentBit != 0, uint8(aux >> 8)}
}

// JobRankLimit is above every job rank. The indexes of external peers start there.
const JobRankLimit = 1 << 62

// AppendRank appends a job rank to the body of a PeerFailed frame.
func AppendRank(b []byte, rank int) []byte { return appendWords(b, uint64(rank)) }

// ParseRanks decodes the body of a PeerFailed frame.
func ParseRanks(body []byte) (ranks []int, ok bool) {
	for i := range len(body) / 8 {
		if getWord(body, i) >= JobRankLimit {
			return nil, false
		}
		ranks = append(ranks, int(getWord(body, i)))
	}
	return ranks, len(body)%8 == 0
}
