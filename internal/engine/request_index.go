package engine

import (
	"cmp"
	"iter"
	"maps"
	"slices"
)

// Unfinished ops are found through the queues that hold them, so a search
// costs nothing for finished ops, or for those of other teams and peers.

// appendOps appends the unfinished ops that use c, except receives that no message has matched.
func (e *Engine) appendOps(requests []Request, c *conn) []Request {
	for i := range c.channels {
		for o := range c.channels[i].queue.All {
			requests = append(requests, e.requests.newRequest(o))
		}
		for o := range c.channels[i].streamingSends.All {
			requests = append(requests, e.requests.newRequest(o))
		}
	}
	for o := range entries(e, c.pending.entries) {
		if o.stage == awaiting {
			requests = append(requests, e.requests.newRequest(o))
		}
	}
	for transfer := range entries(e, c.incoming.entries) {
		if transfer.op != nil {
			requests = append(requests, e.requests.newRequest(transfer.op))
		}
	}
	if c.rma != nil {
		for started := range c.rma.inFlight.All {
			if started.op != nil {
				requests = append(requests, e.requests.newRequest(started.op))
			}
		}
	}
	return requests
}

func (t *Team) appendPostedReceives(requests []Request) []Request {
	for i := range t.queues {
		for o := range t.queues[i].receives.All {
			requests = append(requests, t.e.requests.newRequest(o))
		}
	}
	return requests
}

// listTeamOps lists the unfinished ops of t, and those of other teams on the same connections.
func (e *Engine) listTeamOps(t *Team) []Request {
	requests := t.appendPostedReceives(nil)
	for i := range t.members {
		requests = e.appendOps(requests, t.members[i].conn)
	}
	return requests
}

// listPostedReceives lists the receives of all teams that no message has matched.
func (e *Engine) listPostedReceives() (requests []Request) {
	if e.requests.postedCount == 0 {
		return nil
	}
	for t := range entries(e, e.teams.byID) {
		requests = t.appendPostedReceives(requests)
	}
	return requests
}

// listOps lists all unfinished ops.
func (e *Engine) listOps() []Request {
	requests := e.listPostedReceives()
	for c := range e.conns.all {
		requests = e.appendOps(requests, c)
	}
	return requests
}

// unfinished ranges over the ops of requests, and skips those that finish meanwhile.
func unfinished(requests []Request) iter.Seq[*op] {
	return func(yield func(*op) bool) {
		for _, r := range requests {
			if r.isInState(active) && !yield(r.op) {
				return
			}
		}
	}
}

// abortAll aborts each of requests for which getCause returns an error.
func (e *Engine) abortAll(requests []Request, getCause func(*op) error) {
	for o := range unfinished(requests) {
		if err := getCause(o); err != nil {
			e.abortOp(o, err)
		}
	}
	e.waiters.signalChange()
}

// abortConnOps is abortAll for the unfinished ops that use c.
func (e *Engine) abortConnOps(c *conn, getCause func(*op) error) {
	e.abortAll(e.appendOps(e.listPostedReceives(), c), func(o *op) error {
		if o.getConn() != c {
			return nil
		}
		return getCause(o)
	})
}

// entries ranges over the values of a map, which the loop may delete. A simulation gets them by key, so that it can be replayed.
func entries[K cmp.Ordered, V any](e *Engine, m map[K]V) iter.Seq[V] {
	return func(yield func(V) bool) {
		if e.config.Scheduler == nil {
			maps.Values(m)(yield)
			return
		}
		for _, key := range slices.Sorted(maps.Keys(m)) {
			if value, present := m[key]; present && !yield(value) {
				return
			}
		}
	}
}

// idMap finds transfers by id. Unlike a plain map, it releases its memory after a burst. Its zero value is empty.
type idMap[T any] struct {
	entries  map[uint64]*T
	peakSize int
}

func (m *idMap[T]) get(id uint64) *T { return m.entries[id] }
func (m *idMap[T]) len() int         { return len(m.entries) }

func (m *idMap[T]) set(id uint64, value *T) {
	if m.entries == nil {
		m.entries = map[uint64]*T{}
	}
	m.entries[id] = value
	m.peakSize = max(m.peakSize, len(m.entries))
}

func (m *idMap[T]) delete(id uint64) {
	const maxRetainedSize = 4096
	delete(m.entries, id)
	if len(m.entries) == 0 && m.peakSize > maxRetainedSize {
		*m = idMap[T]{}
	}
}
