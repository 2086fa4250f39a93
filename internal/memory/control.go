package memory

import "sync/atomic"

// Control is the state that all users of a segment share. It is the first page of a memory file, and the data follows:
//
//	0       8      16             24
//	| state | size | mappingCount |
type Control struct {
	state atomic.Uint64
	size  atomic.Uint64
	// mappingCount is the number of open mappings, other than the owner's.
	mappingCount atomic.Int64
}

// The bits of Control.state. A zeroed page reads as closed.
const (
	stateOpen = 1 << iota
	stateWakeupRequested
)

// IsOpenWithoutSleeper reports whether the segment is open and its owner is not sleeping in Watch.
func (c *Control) IsOpenWithoutSleeper() bool { return c.state.Load() == stateOpen }

// IsOpen reports whether the owner has not closed the segment.
func (c *Control) IsOpen() bool { return c.state.Load()&stateOpen != 0 }

// RequestWakeup requests that the next writer wake the owner. It reports false if that was already requested.
func (c *Control) RequestWakeup() bool {
	return c.state.Or(stateWakeupRequested)&stateWakeupRequested == 0
}

// TakeWakeupRequest clears the wake-up request, and reports to exactly one writer that it must wake the owner.
func (c *Control) TakeWakeupRequest() bool {
	return c.state.Load()&stateWakeupRequested != 0 && c.state.And(^uint64(stateWakeupRequested))&stateWakeupRequested != 0
}
