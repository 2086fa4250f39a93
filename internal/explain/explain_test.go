package explain

import (
	"encoding/json"
	"strings"
	"testing"
	"time"

	"github.com/weft/weft/internal/observe"
)

func renderPage(t *testing.T, job Job) string {
	var page strings.Builder
	if err := WritePage(&page, job); err != nil {
		t.Fatal(err)
	}
	return page.String()
}

func TestPageEscapesHTML(t *testing.T) {
	const markup = `</title><script>alert("x")</script>`
	counters := &observe.Counters{Peers: []observe.Peer{{Rank: 7, Transport: markup}}}
	page := renderPage(t, Job{Command: markup, Failure: markup, Counters: []*observe.Counters{counters, nil}})
	if strings.Contains(page, "<script") || strings.Count(page, "&lt;script&gt;") != 4 ||
		!strings.Contains(page, "No counters came from rank 1") {
		t.Error(page)
	}
}

func TestPageGroupsManyRanksIntoRows(t *testing.T) {
	counters := make([]*observe.Counters, 1000)
	for rank := range counters {
		peers := []observe.Peer{{Rank: (rank + 1) % 1000}}
		counters[rank] = &observe.Counters{Elapsed: time.Second, Waited: time.Second / 4, Peers: peers}
		counters[rank].Peers[0].CountSent(1024)
	}
	page := renderPage(t, Job{Counters: counters})
	for _, expected := range []string{
		"1000 ranks sent 1000 KiB in 1000 messages", "0–15 to 0–15: 15 KiB, 15 messages",
		"992–999 to 0–15: 1 KiB", "250ms, 25%", "from 1 KiB",
	} {
		if !strings.Contains(page, expected) {
			t.Errorf("the page lacks %q", expected)
		}
	}
}

func TestPageShowsWhatNeededNoMessage(t *testing.T) {
	collectives := map[string]observe.CollectiveCount{"Allreduce": {Calls: 3, Bytes: 1 << 20}}
	peer := observe.Peer{Rank: 1, Mapped: observe.MappedAccess{Operations: 7, WrittenBytes: 1024, ReadBytes: 2048}}
	page := renderPage(t, Job{Counters: []*observe.Counters{
		{Peers: []observe.Peer{peer}, Collectives: collectives}, {Collectives: collectives},
	}})
	for _, expected := range []string{
		"0 to 1: 1 KiB, 0 messages, 7 mapped operations", "1 to 0: 2 KiB", "3 KiB in 7 operations on mapped memory", "2 MiB in 6 calls",
	} {
		if !strings.Contains(page, expected) {
			t.Errorf("the page lacks %q", expected)
		}
	}
}

func TestOverlappingWaitsGetSeparateTracks(t *testing.T) {
	var text strings.Builder
	trace := NewTrace(&text, time.Unix(0, 0), false)
	wait := func(name string, start int64, length time.Duration) observe.Event {
		return observe.Event{Kind: observe.Waited, Name: name, Start: start, Length: length}
	}
	trace.Add(0, "", []observe.Event{wait("first", 10, 10), wait("overlapping", 15, 10), wait("later", 20, 10)})
	var parsed struct{ TraceEvents []traceEvent }
	if err := trace.Close(); err != nil || json.Unmarshal([]byte(text.String()), &parsed) != nil {
		t.Fatal(err, &text)
	}
	tracks := map[string]int{}
	for _, e := range parsed.TraceEvents {
		tracks[e.Name] = e.Track
	}
	if tracks["first"] == tracks["overlapping"] || tracks["first"] != tracks["later"] {
		t.Errorf("the tracks are %v", tracks)
	}
}
