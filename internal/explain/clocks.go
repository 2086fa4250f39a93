package explain

import (
	"bytes"
	"cmp"
	"encoding/gob"
	"maps"
	"math"
	"slices"

	"github.com/weft/weft/internal/observe"
)

// Hosts' clocks differ by far more than a message takes, and a viewer drops an arrow that points back in time. So the offset
// between two hosts is estimated as NTP does it, from the fastest message in each direction. Drift can still put an arrival
// before its send, and it is then moved to just after that.

// clockAligner holds the events of a job on several hosts until it ends.
type clockAligner struct {
	// batches holds encoded eventBatch values, at a quarter of their size.
	batches bytes.Buffer
	encoder *gob.Encoder
	// hostByName and hostByRank have host indexes. firstTimes has the time of each host's first event.
	hostByName map[string]int
	hostByRank map[int]int
	firstTimes []int64
	flows      map[rankPair]*flowTimes
}

type eventBatch struct {
	Rank   int
	Events []observe.Event
}

type rankPair struct{ from, to int }

// flowTimes has the times of the messages of a rankPair, by number, on the clock of each end. A missing one is zero.
type flowTimes struct{ sent, received []int64 }

// maxMessageNumber bounds a flowTimes. It is above the capacity of any rank's trace.
const maxMessageNumber = 1 << 22

func newClockAligner() *clockAligner {
	a := &clockAligner{hostByName: map[string]int{}, hostByRank: map[int]int{}, flows: map[rankPair]*flowTimes{}}
	a.encoder = gob.NewEncoder(&a.batches)
	return a
}

func (a *clockAligner) add(rank int, hostName string, events []observe.Event) {
	host, isKnown := a.hostByName[hostName]
	if !isKnown {
		host = len(a.firstTimes)
		a.hostByName[hostName], a.firstTimes = host, append(a.firstTimes, math.MaxInt64)
	}
	a.hostByRank[rank] = host
	for _, e := range events {
		a.firstTimes[host] = min(a.firstTimes[host], e.Start)
		switch {
		case e.Peer < 0 || e.Number >= maxMessageNumber:
		case e.Kind == observe.Sent:
			setTime(&a.getFlow(rankPair{rank, e.Peer}).sent, e)
		case e.Kind == observe.Received:
			setTime(&a.getFlow(rankPair{e.Peer, rank}).received, e)
		}
	}
	_ = a.encoder.Encode(eventBatch{rank, events}) // A bytes.Buffer does not fail.
}

func (a *clockAligner) getFlow(pair rankPair) *flowTimes {
	if a.flows[pair] == nil {
		a.flows[pair] = new(flowTimes)
	}
	return a.flows[pair]
}

func setTime(times *[]int64, e observe.Event) {
	for uint64(len(*times)) <= e.Number {
		*times = append(*times, 0)
	}
	(*times)[e.Number] = e.Start
}

type hostPair struct{ from, to int }

// findLeastDelays returns the least apparent duration of a message, for each pair of hosts that has any.
func (a *clockAligner) findLeastDelays() map[hostPair]int64 {
	delays := map[hostPair]int64{}
	for ranks, flow := range a.flows {
		hosts := hostPair{a.hostByRank[ranks.from], a.hostByRank[ranks.to]}
		for number := range min(len(flow.sent), len(flow.received)) {
			sent, received := flow.sent[number], flow.received[number]
			if least, isKnown := delays[hosts]; sent != 0 && received != 0 && (!isKnown || received-sent < least) {
				delays[hosts] = received - sent
			}
		}
	}
	return delays
}

// clockEstimate says that the clock of host to is ahead of that of host from.
type clockEstimate struct {
	hostPair
	lead int64
	// roundTrip bounds the error. It is the maximum if messages went in only one direction.
	roundTrip int64
}

// estimateLeads returns the most accurate estimate first.
func (a *clockAligner) estimateLeads() (estimates []clockEstimate) {
	delays := a.findLeastDelays()
	for hosts, delay := range delays {
		if reverseDelay, isTwoWay := delays[hostPair{hosts.to, hosts.from}]; isTwoWay {
			estimates = append(estimates, clockEstimate{hosts, (delay - reverseDelay) / 2, delay + reverseDelay})
		} else {
			estimates = append(estimates, clockEstimate{hosts, delay, math.MaxInt64})
		}
	}
	slices.SortFunc(estimates, func(x, y clockEstimate) int {
		return cmp.Or(cmp.Compare(x.roundTrip, y.roundTrip), x.from-y.from, x.to-y.to)
	})
	return estimates
}

// computeOffsets returns what to add to each host's times, so that the first event of each connected set of hosts is at origin.
// It uses the estimates that form a minimum spanning tree (Kruskal).
func (a *clockAligner) computeOffsets(origin int64) []int64 {
	offsets, components := make([]int64, len(a.firstTimes)), slices.Sorted(maps.Values(a.hostByName))
	for _, e := range a.estimateLeads() {
		kept, merged := components[e.from], components[e.to]
		shift := offsets[e.from] - e.lead - offsets[e.to]
		for host := 0; host < len(offsets) && kept != merged; host++ {
			if components[host] == merged {
				components[host] = kept
				offsets[host] += shift
			}
		}
	}
	starts := slices.Repeat([]int64{math.MaxInt64}, len(offsets))
	for host, component := range components {
		starts[component] = min(starts[component], a.firstTimes[host]+offsets[host])
	}
	for host, component := range components {
		offsets[host] += origin - starts[component]
	}
	return offsets
}

// replay gives write the events that add was given, with aligned times from origin on.
func (a *clockAligner) replay(origin int64, write func(rank int, events []observe.Event)) {
	offsets := a.computeOffsets(origin)
	for decoder := gob.NewDecoder(&a.batches); ; {
		var batch eventBatch
		if decoder.Decode(&batch) != nil {
			return
		}
		for i := range batch.Events {
			e := &batch.Events[i]
			e.Start += offsets[a.hostByRank[batch.Rank]]
			flow := a.flows[rankPair{e.Peer, batch.Rank}]
			if e.Kind == observe.Received && flow != nil && e.Number < uint64(len(flow.sent)) && flow.sent[e.Number] != 0 {
				e.Start = max(e.Start, flow.sent[e.Number]+offsets[a.hostByRank[e.Peer]]+minArrowLength)
			}
		}
		write(batch.Rank, batch.Events)
	}
}

// minArrowLength, in nanoseconds, is more than a send's slice and the rounding of both times.
const minArrowLength = 4
