package engine

import (
	"maps"
	"time"

	"github.com/weft/weft/internal/observe"
	"github.com/weft/weft/internal/wire"
)

// A message is counted by its first frame, with the size that this announces, and both ends count alike.

// messageSizes is the bytes that a frame announces in its own direction and in the other, if it begins a message.
type messageSizes struct {
	sent, returned int
	isFirstFrame   bool
}

// getMessageSizes trusts nothing in the frame.
func getMessageSizes(h wire.Header, body []byte) messageSizes {
	switch h.Kind() {
	case wire.Short:
		return messageSizes{len(body), 0, true}
	case wire.Eager, wire.RTS:
		transfer, header, _ := wire.ParseTransfer(body)
		if h.Meta&wire.SingleCopy != 0 {
			header, _, _, _ = splitSource(header)
		}
		return messageSizes{max(transfer.Size, 0) + len(header), 0, true}
	case wire.Put, wire.PutStrided, wire.Atomic:
		remoteRange, _, _ := wire.ParseRemoteRange(body)
		return messageSizes{max(int(remoteRange.Size), 0), 0, true}
	case wire.Get, wire.GetStrided:
		remoteRange, _, _ := wire.ParseRemoteRange(body)
		return messageSizes{0, max(int(remoteRange.Size), 0), true}
	}
	return messageSizes{}
}

// traceSendStart comes before the link has the frame, since it may arrive before Send returns.
func (e *Engine) traceSendStart() {
	if e.trace != nil {
		e.trace.sendingAt = e.now()
	}
}

func (e *Engine) countSent(c *conn, h wire.Header, sizes messageSizes) {
	if sizes.isFirstFrame {
		c.traffic.CountSent(sizes.sent)
		c.traffic.ReceivedBytes += uint64(sizes.returned)
		if e.trace != nil {
			e.traceMessage(observe.Sent, c, h, sizes.sent+sizes.returned, c.traffic.SentMessages(), e.trace.sendingAt)
		}
	}
}

func (e *Engine) countReceived(c *conn, h wire.Header, body []byte) {
	if sizes := getMessageSizes(h, body); sizes.isFirstFrame {
		c.traffic.CountReceived(sizes.sent)
		c.traffic.SentBytes += uint64(sizes.returned)
		if e.trace != nil {
			e.traceMessage(observe.Received, c, h, sizes.sent+sizes.returned, c.traffic.ReceivedMessages, e.now())
		}
	}
}

// waitClock adds up the time in which any goroutine waits. A wait counts from its first reading of the clock, so a short one
// costs nothing.
type waitClock struct {
	waiterCount  int
	since, total time.Duration
}

func (c *waitClock) begin(wait *waitCondition, now time.Duration) {
	if wait.since != 0 {
		return
	}
	wait.since = now
	c.waiterCount++
	if c.waiterCount == 1 {
		c.since = now
	}
}

func (e *Engine) endWait(wait *waitCondition) {
	now := e.now()
	e.diagnostics.waitClock.waiterCount--
	if e.diagnostics.waitClock.waiterCount == 0 {
		e.diagnostics.waitClock.total += now - e.diagnostics.waitClock.since
	}
	if e.trace != nil {
		e.traceWait(wait, now)
	}
}

// Counters returns the endpoint's counters. It works after Close.
func (e *Engine) Counters() observe.Counters {
	e.mu.lock()
	defer e.mu.unlock()
	counters := observe.Counters{Elapsed: e.now(), Waited: e.diagnostics.waitClock.total,
		Disconnected: maps.Clone(e.conns.removedTraffic), Collectives: maps.Clone(e.diagnostics.freedCollectives)}
	for _, t := range e.teams.byID {
		if t.addCollectiveCounts != nil {
			t.addCollectiveCounts(counters.Collectives)
		}
	}
	if e.diagnostics.waitClock.waiterCount > 0 {
		counters.Waited += counters.Elapsed - e.diagnostics.waitClock.since
	}
	counters.Held = e.inbound.assembly.memory.Used() + e.inbound.unexpectedPool.Used()
	for c := range e.conns.all {
		if c.caps.Transport != "" || c.accesses.Load() != nil {
			counters.Peers = append(counters.Peers, c.getCounters())
		}
		for i := range c.channels {
			counters.Held += c.channels[i].window.HeldOutsidePool()
		}
	}
	return counters
}

func (c *conn) getCounters() observe.Peer {
	return observe.Peer{Rank: c.jobRank(), Address: c.name, Transport: c.caps.Transport, Traffic: c.getTraffic()}
}

// Counters returns those of the member's connection, which all teams share.
func (m *Member) Counters() observe.Peer {
	m.e.mu.lock()
	defer m.e.mu.unlock()
	return m.conn.getCounters()
}
