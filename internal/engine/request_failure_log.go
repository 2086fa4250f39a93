package engine

import (
	"cmp"
	"slices"

	"github.com/weft/weft/internal/goroutine"
)

// maxLoggedFailures bounds the entries that are kept for goroutines that may have exited.
const maxLoggedFailures = 1024

// failureLog holds the failures of operations that have no request: implicit RMA, active messages
// and requests that a Counter tracks. A failure is reported to the first wait that covers it, to
// all waits in progress at that time, and to the goroutine that issued the operation.
type failureLog struct {
	entries []failure
	// evictedGets holds failed gets beyond maxLoggedFailures, since their issuers must not read the buffers.
	evictedGets map[goroutine.ID][]failure
	// clock counts reports, and waitCount the waits in progress.
	clock     uint64
	waitCount int
}

type failure struct {
	err error
	// member is the target of the operation, or nil in the log of a user's Counter.
	member *Member
	// issuer is zero once it has been told. observer has been told by other means.
	issuer, observer goroutine.ID
	// reportedAt is the clock at the first report, or zero.
	reportedAt uint64
	// isRMA is set if a barrier must report the failure, and seenByBarrier once one has. isGet marks a GetImplicit.
	isRMA, seenByBarrier, isGet bool
}

// isNew reports whether no call has returned f.
func (f *failure) isNew() bool { return f.reportedAt == 0 && !f.seenByBarrier }

// findNew returns the first failure that no call has returned and for which matches is true, or nil.
func (l *failureLog) findNew(matches func(error) bool) error {
	for i := range l.entries {
		if f := &l.entries[i]; f.isNew() && matches(f.err) {
			return f.err
		}
	}
	return nil
}

// add keeps the first unreported failure for each issuer and member.
func (l *failureLog) add(f failure) {
	if slices.ContainsFunc(l.entries, func(old failure) bool {
		return old.isNew() && old.issuer == f.issuer && old.observer == f.observer && old.member == f.member &&
			old.isRMA == f.isRMA && old.isGet == f.isGet
	}) {
		return
	}
	if len(l.entries) >= maxLoggedFailures {
		oldest := max(slices.IndexFunc(l.entries, func(old failure) bool { return !old.isNew() }), 0)
		if old := l.entries[oldest]; old.isGet && old.issuer != 0 {
			if l.evictedGets == nil {
				l.evictedGets = map[goroutine.ID][]failure{}
			}
			l.evictedGets[old.issuer] = append(l.evictedGets[old.issuer], old)
		}
		l.entries = slices.Delete(l.entries, oldest, oldest+1)
	}
	l.entries = append(l.entries, f)
}

// beginWait returns the start time for has and report. endWait must follow.
func (l *failureLog) beginWait() (start uint64) {
	if len(l.evictedGets) > 0 {
		caller := goroutine.Current()
		l.entries = append(l.entries, l.evictedGets[caller]...)
		delete(l.evictedGets, caller)
	}
	l.waitCount++
	return l.clock
}

func (l *failureLog) endWait() {
	l.waitCount--
	if l.waitCount == 0 && len(l.entries) > 0 {
		l.entries = slices.DeleteFunc(l.entries, func(f failure) bool { return f.issuer == 0 && f.reportedAt != 0 })
	}
}

// isOwedTo reports whether the calling goroutine, whose wait began at start, must be told of f.
func (f *failure) isOwedTo(start uint64) bool {
	caller := goroutine.Current()
	return f.observer != caller && (f.issuer == caller || f.reportedAt == 0 || f.reportedAt > start)
}

// has reports whether report would return an error for any member.
func (l *failureLog) has(start uint64) bool {
	return slices.ContainsFunc(l.entries, func(f failure) bool { return f.isOwedTo(start) })
}

// report returns the first failure that is owed to the caller, of operations on member, or on any if it is nil.
func (l *failureLog) report(start uint64, member *Member) (first error) {
	for i := range l.entries {
		if f := &l.entries[i]; (member == nil || f.member == member) && f.isOwedTo(start) {
			first = cmp.Or(first, l.markReported(f))
		}
	}
	return first
}

func (l *failureLog) markReported(f *failure) error {
	if f.reportedAt == 0 {
		l.clock++
		f.reportedAt = l.clock
	}
	if f.issuer == goroutine.Current() {
		f.issuer = 0
	}
	return f.err
}

// reportToBarrier returns the first RMA failure that no barrier has reported, and leaves it for Flush.
func (l *failureLog) reportToBarrier() (first error) {
	for i := range l.entries {
		if f := &l.entries[i]; f.isRMA && !f.seenByBarrier && f.isOwedTo(l.clock) {
			f.seenByBarrier = true
			first = cmp.Or(first, f.err)
		}
	}
	return first
}
