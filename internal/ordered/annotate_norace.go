//go:build !race

package ordered

const raceEnabled = false

// AnnotateRelease tells the race detector that another rank may see what was done so far.
func AnnotateRelease() {}

// AnnotateAcquire tells the race detector that what preceded an earlier AnnotateRelease is visible.
func AnnotateAcquire() {}

// ProbeWrite does nothing without the race detector.
func ProbeWrite([]byte) {}
