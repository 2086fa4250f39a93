package weft

import (
	"context"
	"time"

	"github.com/weft/weft/internal/bootstrap"
	"github.com/weft/weft/internal/observe"
)

// Traffic counts tagged and active messages, replies, one-sided operations and the messages of collectives, with
// their payload bytes. One that is canceled after it began to be sent counts in full.
type Traffic struct {
	SentMessages, SentBytes         uint64
	ReceivedMessages, ReceivedBytes uint64
	// Mapped has the one-sided operations that needed no message. Only their origin counts them.
	Mapped MappedStats
}

// MappedStats counts puts, gets and atomics on memory that the caller has mapped: its own, or that of a peer on its host.
// Every atomic but [Read] counts as a write. Accesses to a slice from [Remote.Slice] are not counted.
type MappedStats struct{ Operations, WrittenBytes, ReadBytes uint64 }

// CollectiveStats counts the calls of a collective. Bytes adds up the longer of the caller's two buffers.
type CollectiveStats struct{ Calls, Bytes uint64 }

func newTraffic(t *observe.Traffic) Traffic {
	return Traffic{t.SentMessages(), t.SentBytes, t.ReceivedMessages, t.ReceivedBytes, MappedStats(t.Mapped)}
}

// PeerStats is the traffic with one peer, on all teams.
type PeerStats struct {
	// Rank is in the job, or -1 for a peer from [Endpoint.Dial] or [Listener.Accept].
	Rank int
	// Address identifies such a peer: it is the text of [Peer.Addr]. For a rank of the job it is empty.
	Address string
	// Transport is the name of the transport, or empty before the peer is connected.
	Transport string
	Traffic
}

func newPeerStats(p *observe.Peer) PeerStats {
	return PeerStats{p.Rank, p.Address, p.Transport, newTraffic(&p.Traffic)}
}

// Stats is the counters of an endpoint, which are always on.
type Stats struct {
	// Peers has an entry for each peer that has been connected or mapped, except for closed connections outside the job.
	Peers []PeerStats
	// Transports has the totals by transport, closed connections included.
	Transports map[string]Traffic
	// SharedCollectives has, by name, the collectives that have used shared memory in place of messages.
	SharedCollectives map[string]CollectiveStats
	// Waited is the time for which some goroutine has waited in weft, except for the first microseconds of each wait.
	Waited time.Duration
	// Held is the number of bytes currently buffered for peers' messages; see [WithBudget].
	Held int
	// Called and Served have, by method, the remote procedure calls that the endpoint has made and handled.
	Called, Served map[string]CallStats
}

// Stats returns the endpoint's counters. It works after Close too. To serve them as JSON:
//
//	expvar.Publish("weft", expvar.Func(func() any { return endpoint.Stats() }))
func (e *Endpoint) Stats() Stats {
	counters := e.engine.Counters()
	stats := Stats{Transports: map[string]Traffic{}, Waited: counters.Waited, Held: counters.Held}
	stats.Called, stats.Served = e.calls[ClientSide].getStats(), e.calls[ServerSide].getStats()
	for i := range counters.Peers {
		stats.Peers = append(stats.Peers, newPeerStats(&counters.Peers[i]))
	}
	for name, total := range counters.ByTransport() {
		stats.Transports[name] = newTraffic(&total)
	}
	stats.SharedCollectives = map[string]CollectiveStats{}
	for name, count := range counters.Collectives {
		stats.SharedCollectives[name] = CollectiveStats(count)
	}
	return stats
}

// Stats returns the traffic with the peer's endpoint. It is zero for [Team.Any].
func (p *Peer) Stats() PeerStats {
	if p.source.Member == nil {
		return PeerStats{}
	}
	counters := p.source.Member.Counters()
	return newPeerStats(&counters)
}

// StallReport describes what each waiting goroutine waits for, from whom, since when and at which
// line of the program. Under "weft run" it covers every rank of the job and names the missing
// ranks or the cycle; elsewhere it covers this endpoint. Any goroutine may call it, and it affects
// no operation. The text is not meant to be parsed, and its format may change.
func (e *Endpoint) StallReport(ctx context.Context) (string, error) {
	if e.monitor == nil || bootstrap.HasJoinedAtAddress(e.job) {
		return observe.FormatLocalStallReport(e.engine.Status(), e.job.Rank()), nil
	}
	text, err := e.monitor.Report(ctx)
	return text, wrapError("StallReport", err)
}
