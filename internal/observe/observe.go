// Package observe defines a rank's diagnostics (counters, wait state and trace events), sends them to the launcher as
// JSON, and builds stall reports from them. Rank numbers are those of the job.
package observe

import (
	"cmp"
	"maps"
	"math/bits"
	"time"
)

// Request is a message from the launcher to a rank.
type Request struct {
	// Round, unless it is zero, requests a Status with the same Round.
	Round int `json:",omitempty"`
	// Report is the reply to MonitorMessage.RequestsReport.
	Report string `json:",omitempty"`
}

// MonitorMessage is a message from a rank to the launcher.
type MonitorMessage struct {
	Status   *Status   `json:",omitempty"`
	Counters *Counters `json:",omitempty"`
	Events   []Event   `json:",omitempty"`
	// Host names the host on whose clock the times of Events are.
	Host string `json:",omitempty"`
	// RequestsReport asks for the stall report of the job.
	RequestsReport bool `json:",omitempty"`
}

// SizeClasses is the number of classes of message size. Class i holds the sizes of i bits, and the last all larger ones.
const SizeClasses = 32

// SizeClass returns the class of a size in bytes.
func SizeClass(size int) int { return min(bits.Len(uint(size)), SizeClasses-1) }

// Traffic counts the messages between two ranks.
type Traffic struct {
	ReceivedMessages, ReceivedBytes uint64
	SentBytes                       uint64
	// Sizes counts the messages sent, by class.
	Sizes [SizeClasses]uint64
	// Mapped counts the operations that needed no message.
	Mapped MappedAccess `json:",omitzero"`
}

// CountSent counts a sent message.
func (t *Traffic) CountSent(size int) {
	t.SentBytes += uint64(size)
	t.Sizes[SizeClass(size)]++
}

// UncountSent reverts a CountSent.
func (t *Traffic) UncountSent(size int) {
	t.SentBytes -= uint64(size)
	t.Sizes[SizeClass(size)]--
}

// CountReceived counts a message that has arrived.
func (t *Traffic) CountReceived(size int) {
	t.ReceivedMessages++
	t.ReceivedBytes += uint64(size)
}

// SentMessages returns the number of messages sent.
func (t *Traffic) SentMessages() (n uint64) {
	for _, count := range t.Sizes {
		n += count
	}
	return n
}

// Add adds other to t.
func (t *Traffic) Add(other *Traffic) {
	t.ReceivedMessages += other.ReceivedMessages
	t.ReceivedBytes += other.ReceivedBytes
	t.SentBytes += other.SentBytes
	t.Mapped.Add(other.Mapped)
	for class, count := range other.Sizes {
		t.Sizes[class] += count
	}
}

// Peer is the counters of one connection.
type Peer struct {
	// Rank is -1 for a peer outside the job.
	Rank int
	// Address is set for a peer outside the job.
	Address   string `json:",omitempty"`
	Transport string
	Traffic
}

// Counters is the counters of an endpoint.
type Counters struct {
	Peers []Peer
	// Disconnected has the traffic of peers outside the job that have disconnected, by transport.
	Disconnected map[string]Traffic `json:",omitempty"`
	// Collectives has those that have used a shared-memory workspace, by name.
	Collectives map[string]CollectiveCount `json:",omitempty"`
	// Waited is the part of Elapsed in which some goroutine was waiting.
	Elapsed, Waited time.Duration
	// Held is the number of bytes of unexpected messages that are buffered.
	Held int
}

// ByTransport returns the total traffic of each transport.
func (c *Counters) ByTransport() map[string]Traffic {
	totals := map[string]Traffic{}
	maps.Copy(totals, c.Disconnected)
	for i := range c.Peers {
		// A peer that is not connected has only had its memory mapped.
		name := cmp.Or(c.Peers[i].Transport, "shm")
		total := totals[name]
		total.Add(&c.Peers[i].Traffic)
		totals[name] = total
	}
	return totals
}

// EventKind says what an Event is.
type EventKind uint8

// The kinds of event.
const (
	Sent EventKind = iota
	Received
	Waited
	Handled
	// Accessed is a one-sided operation on mapped memory, and RanCollective a collective in a shared-memory workspace.
	Accessed
	RanCollective
	// TraceFull is a rank's last event, when it has recorded TraceCapacity events.
	TraceFull
)

// Event is one entry of a trace.
type Event struct {
	Kind EventKind `json:"k"`
	// Start is in nanoseconds since 1970.
	Start  int64         `json:"t"`
	Length time.Duration `json:"d,omitempty"`
	// Name is the kind of message, access or collective, or the call that waited.
	Name string `json:"n"`
	// Peer is -1 unless the event concerns a single rank of the job.
	Peer int `json:"p"`
	Size int `json:"b,omitempty"`
	// Word is a tag or a handler's id.
	Word uint64 `json:"w,omitempty"`
	// Number is a message's sequence number among those from its sender to its receiver.
	Number uint64 `json:"i,omitempty"`
	// Location is the line of the user's code that waited.
	Location string `json:"l,omitempty"`
}

// Status is what a rank is doing at one moment.
type Status struct {
	Round int
	// Waits has the longest first.
	Waits []Wait
	// Unfinished describes started operations that no goroutine waits for, and
	// Held the unexpected messages and pending active messages.
	Unfinished, Held []string
	// InHandler is set if a handler is running, which blocks the other handlers.
	InHandler bool
	// UserLocation is where the program is, if it is in a handler or no goroutine waits.
	UserLocation string
	// Closing is set once the rank has called Close.
	Closing bool
	// Teams has the latest collective of each team.
	Teams []Progress
}

// Wait is a goroutine that is waiting.
type Wait struct {
	CallSite
	// For describes what it waits for.
	For    string
	Length time.Duration
	// It needs each of Peers, or if Any is set, one of them.
	Peers []int
	Any   bool
	// Collective is set if it needs those of Peers that have not reached that collective.
	Collective *Progress
	// ForClose is set if it needs the ranks that have not called Close.
	ForClose bool
}

// Progress is the number of the latest collective that a rank has begun on a team.
type Progress struct {
	Team   TeamName
	Number uint64
}

// TeamName is the same for all members of a team: its first member, and that member's id for the team.
type TeamName struct {
	First  int
	Number uint32
}
