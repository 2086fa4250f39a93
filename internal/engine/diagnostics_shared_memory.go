package engine

import (
	"time"

	"github.com/weft/weft/internal/observe"
)

// One-sided access to mapped memory and collectives in a workspace bypass the engine, and report to it here.

// GetAccessCounters returns the counters of the member's connection, which it allocates at the first call. It needs no lock.
func (m *Member) GetAccessCounters() *observe.AccessCounters {
	if m.conn.accesses.Load() == nil {
		m.conn.accesses.CompareAndSwap(nil, new(observe.AccessCounters))
	}
	return m.conn.accesses.Load()
}

// CountAccess counts and traces an access for which AccessCounters.TryCount has failed, as it does until the trace is full.
func (m *Member) CountAccess(kind observe.AccessKind, size int) {
	isTracing := m.e.IsTracing()
	m.GetAccessCounters().CountShared(kind, size, !isTracing)
	if isTracing {
		m.e.traceEvent(observe.Event{Kind: observe.Accessed, Name: kind.String(), Peer: m.conn.jobRank(), Size: size}, m.e.now())
	}
}

// IsTracing reports whether events are being recorded. Once false, it stays so. It needs no lock.
func (e *Engine) IsTracing() bool { return e.diagnostics.isTracing.Load() }

// TraceCollective records a collective in a workspace, which has just ended.
func (e *Engine) TraceCollective(name string, size int, start time.Time) {
	e.traceEvent(observe.Event{Kind: observe.RanCollective, Name: name, Peer: -1, Size: size, Length: time.Since(start)},
		start.Sub(e.origin))
}

func (e *Engine) traceEvent(event observe.Event, start time.Duration) {
	e.mu.lock()
	defer e.mu.unlock()
	if e.trace != nil {
		e.recordEvent(event, start)
	}
}

// SetCollectiveCounts gives the function that adds the team's collectives in a workspace to totals. It is called with the lock held.
func (t *Team) SetCollectiveCounts(addTo func(totals map[string]observe.CollectiveCount)) {
	t.e.mu.lock()
	defer t.e.mu.unlock()
	t.addCollectiveCounts = addTo
}

// keepCollectiveCounts precedes the removal of t from the engine.
func (t *Team) keepCollectiveCounts() {
	if t.addCollectiveCounts != nil {
		t.addCollectiveCounts(t.e.diagnostics.freedCollectives)
	}
}
