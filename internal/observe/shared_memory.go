package observe

import (
	"sync/atomic"

	"github.com/weft/weft/internal/ordered"
)

// AccessKind is a kind of one-sided operation on mapped memory. The odd kinds only read.
type AccessKind uint8

// The kinds of access.
const (
	MappedPut AccessKind = iota
	MappedGet
	MappedAtomic
	MappedAtomicRead
)

func (k AccessKind) String() string {
	return [...]string{"mapped put", "mapped get", "mapped atomic", "mapped atomic"}[k]
}

// Writes reports whether the access may change the memory.
func (k AccessKind) Writes() bool { return k&1 == 0 }

// MappedAccess counts a rank's one-sided operations on mapped memory.
type MappedAccess struct{ Operations, WrittenBytes, ReadBytes uint64 }

// Add adds other to a.
func (a *MappedAccess) Add(other MappedAccess) {
	a.Operations += other.Operations
	a.WrittenBytes += other.WrittenBytes
	a.ReadBytes += other.ReadBytes
}

// CollectiveCount counts a rank's collectives of one kind in shared memory. Bytes adds up the longer buffer of each.
type CollectiveCount struct{ Calls, Bytes uint64 }

// Count counts a call. One goroutine at a time may call it, while others call AddTo.
func (c *CollectiveCount) Count(size int) {
	ordered.AddRelaxed(&c.Calls, 1)
	ordered.AddRelaxed(&c.Bytes, uint64(size))
}

// AddTo adds c to totals[name], unless it is zero.
func (c *CollectiveCount) AddTo(totals map[string]CollectiveCount, name string) {
	if calls := atomic.LoadUint64(&c.Calls); calls > 0 {
		totals[name] = CollectiveCount{totals[name].Calls + calls, totals[name].Bytes + atomic.LoadUint64(&c.Bytes)}
	}
}
