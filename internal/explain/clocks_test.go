package explain

import (
	"encoding/json"
	"fmt"
	"math"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/weft/weft/internal/observe"
)

// Ranks in a ring, two to a host, exchange a message each millisecond. Their clocks differ by up to an hour, and may drift.
func TestAlignedArrowsPointForward(t *testing.T) {
	const latency, interval, rounds = 5 * time.Microsecond, time.Millisecond, 20
	rapid.Check(t, func(t *rapid.T) {
		rankCount, isTwoWay := rapid.IntRange(1, 9).Draw(t, "ranks"), rapid.Bool().Draw(t, "two-way")
		offsets := rapid.SliceOfN(rapid.Int64Range(-int64(time.Hour), int64(time.Hour)), 5, 5).Draw(t, "offsets")
		drift := rapid.SampledFrom([]int64{0, 1}).Draw(t, "drift in thousandths for each host")
		origin := time.Unix(1_800_000_000, 0)
		var text strings.Builder
		trace := NewTrace(&text, origin, true)
		add := func(rank int, kind observe.EventKind, peer, number int, at time.Duration) {
			host := rank / 2
			start := origin.UnixNano() + offsets[host] + int64(at) + int64(at)*drift*int64(host)/1000
			trace.Add(rank, fmt.Sprint(host), []observe.Event{{Kind: kind, Start: start, Peer: peer, Number: uint64(number)}})
		}
		numbers := map[rankPair]int{}
		for i := range rounds * rankCount {
			from, to, at := i%rankCount, (i+1)%rankCount, time.Duration(i/rankCount)*interval
			if isTwoWay && i/rankCount%2 == 1 {
				from, to = to, from
			}
			numbers[rankPair{from, to}]++
			add(to, observe.Received, from, numbers[rankPair{from, to}], at+latency)
			add(from, observe.Sent, to, numbers[rankPair{from, to}], at)
		}
		var parsed struct{ TraceEvents []traceEvent }
		if err := trace.Close(); err != nil || json.Unmarshal([]byte(text.String()), &parsed) != nil {
			t.Fatal(err, &text)
		}
		lengths := map[string]float64{}
		for _, e := range parsed.TraceEvents {
			if e.Start < 0 || e.Start > float64(2*rounds*interval/time.Microsecond) {
				t.Fatalf("an event is at %v µs", e.Start)
			}
			if e.FlowIn {
				lengths[e.Flow] += e.Start
			} else if e.FlowOut {
				lengths[e.Flow] -= e.Start
			}
		}
		if len(lengths) != rounds*rankCount {
			t.Fatalf("there are %d arrows, expected %d", len(lengths), rounds*rankCount)
		}
		for flow, length := range lengths {
			if length <= 0 || isTwoWay && drift == 0 && math.Abs(length-5) > 0.01 {
				t.Fatalf("arrow %s lasts %v µs, and its message took %v", flow, length, latency)
			}
		}
	})
}
