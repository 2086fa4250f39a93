package engine

import (
	"cmp"
	"time"

	"github.com/weft/weft/internal/observe"
	"github.com/weft/weft/internal/wire"
)

// tracer records events. The engine has one only until TraceCapacity is reached.
type tracer struct {
	remainingEvents int
	sendingAt       time.Duration
	sites           map[observe.Stack]tracedSite
}

type tracedSite struct{ call, location string }

func (e *Engine) recordEvent(event observe.Event, start time.Duration) {
	e.trace.remainingEvents--
	if e.trace.remainingEvents == 0 {
		e.trace, event, start = nil, observe.Event{Kind: observe.TraceFull}, e.now()
		e.diagnostics.isTracing.Store(false)
	}
	event.Start = e.origin.UnixNano() + int64(start)
	e.diagnostics.events = append(e.diagnostics.events, event)
}

// TakeEvents returns what has been traced since the last call. It works after Close.
func (e *Engine) TakeEvents() (events []observe.Event) {
	e.mu.lock()
	defer e.mu.unlock()
	events, e.diagnostics.events = e.diagnostics.events, nil
	return events
}

// describeKind says what sort of message a first frame begins.
func describeKind(h wire.Header) string {
	switch h.Kind() {
	case wire.Put, wire.PutStrided:
		return "put"
	case wire.Get, wire.GetStrided:
		return "get"
	case wire.Atomic:
		return "atomic"
	case wire.Flush:
		return "flush"
	}
	return [...]string{"message", "collective message", "active message", "reply"}[h.Channel()&3]
}

func (e *Engine) traceMessage(kind observe.EventKind, c *conn, h wire.Header, size int, number uint64, at time.Duration) {
	if h.Channel() == wire.AMChannel {
		h.Word = uint64(uint16(h.Word))
	}
	e.recordEvent(observe.Event{Kind: kind, Name: describeKind(h), Peer: c.jobRank(), Size: size, Word: h.Word, Number: number}, at)
}

func (e *Engine) traceWait(wait *waitCondition, now time.Duration) {
	stack := observe.CaptureStack()
	traced, known := e.trace.sites[stack]
	if !known {
		site := stack.CallSite()
		traced = tracedSite{cmp.Or(site.Call, "a started operation"), site.Location()}
		e.trace.sites[stack] = traced
	}
	event := observe.Event{Kind: observe.Waited, Length: now - wait.since, Name: traced.call, Location: traced.location, Peer: -1}
	if wait.expectedConn != nil {
		event.Peer = wait.expectedConn.jobRank()
	}
	e.recordEvent(event, wait.since)
}

// runHandler is callHandler with tracing.
func (e *Engine) runHandler(handler *Handler, id uint64, from *Member, mayReply bool, header, payload []byte) {
	var start time.Duration
	if e.trace != nil {
		start = e.now()
	}
	e.callHandler(handler.Run, from, mayReply, header, payload)
	if e.trace != nil {
		e.recordEvent(observe.Event{Kind: observe.Handled, Length: e.now() - start, Peer: from.conn.jobRank(),
			Size: len(header) + len(payload), Word: uint64(uint16(id))}, start)
	}
}
