package wire

// HelloSize is the length of an encoded Hello.
const HelloSize = 40

// Hello is the first message that each side of an authenticated connection sends.
// The version comes first and the length never changes, so that any two builds
// can detect a version mismatch.
//
//	0         8      16            24        32    40
//	| version | rank | incarnation | purpose | key |
type Hello struct {
	Version uint64
	// Rank is the sender's rank in the job.
	Rank uint64
	// Incarnation is that of the listening endpoint, as the sender knows it, or zero.
	Incarnation uint64
	Purpose     Purpose
	// Key is, for ForLink, the index of a transport in the listener's endpoint address; for
	// ForMemory, the segment's key; for OutOfDescriptors, the file descriptor limit; and for
	// ForTeam on shared memory, and for ForPath, a token derived from an earlier TLS session.
	Key uint64
}

// Purpose is what a dialer requests. The listener echoes it, or responds with Declined.
type Purpose uint64

// The purposes.
const (
	Declined Purpose = iota
	ForLink
	ForMemory
	// OutOfDescriptors reports that the listener has reached its file descriptor limit.
	OutOfDescriptors
	// ForTeam starts a client-server connection.
	ForTeam
	// ForPath adds a member to a multipath link.
	ForPath
)

// Append appends the encoded hello to b.
func (h Hello) Append(b []byte) []byte {
	return appendWords(b, h.Version, h.Rank, h.Incarnation, uint64(h.Purpose), h.Key)
}

// ParseHello decodes b.
func ParseHello(b *[HelloSize]byte) Hello {
	return Hello{getWord(b[:], 0), getWord(b[:], 1), getWord(b[:], 2), Purpose(getWord(b[:], 3)), getWord(b[:], 4)}
}
