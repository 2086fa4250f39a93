package backoff

import "sync/atomic"

// Retry spaces out the attempts at an optimization that fails: each failure quadruples the number of opportunities
// that are skipped. IsDue is safe for concurrent use, and Record with IsDue. The zero value skips none.
type Retry struct {
	skipCount int64
	skipsLeft atomic.Int64
}

// IsDue counts an opportunity, and reports whether to take it.
func (r *Retry) IsDue() bool { return r.skipsLeft.Load() <= 0 || r.skipsLeft.Add(-1) < 0 }

// Record follows an attempt. A success only halves the back-off, so attempts that mostly fail stay rare.
func (r *Retry) Record(succeeded bool) {
	const maxSkipCount = 1023
	if succeeded {
		r.skipCount /= 2
		return
	}
	r.skipsLeft.Store(r.skipCount)
	r.skipCount = min(4*r.skipCount+1, maxSkipCount)
}
