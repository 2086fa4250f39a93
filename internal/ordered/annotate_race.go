//go:build race

package ordered

import "sync/atomic"

const raceEnabled = true

// The race detector sees neither mapped memory nor raw system calls, so ranks
// in one process would seem unordered. Package syscall has a word like this
// one for the same reason.
var raceSyncWord atomic.Uint64

// AnnotateRelease tells the race detector that another rank may see what was done so far.
func AnnotateRelease() { raceSyncWord.Add(1) }

// AnnotateAcquire tells the race detector that what preceded an earlier AnnotateRelease is visible.
func AnnotateAcquire() { raceSyncWord.Load() }

// ProbeWrite faults if b is not writable, and changes nothing. A fault inside the race detector's atomics cannot be recovered.
func ProbeWrite(b []byte)
