// Package explain turns the counters and events of a job into an HTML report and a trace file.
package explain

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/weft/weft/internal/observe"
)

// Trace writes the events of all ranks incrementally, in the JSON form of the
// Trace Event Format. A rank is a process there, and its tracks are threads.
type Trace struct {
	out     *bufio.Writer
	encoder *json.Encoder
	origin  int64
	// aligner is nil if all ranks have one clock.
	aligner *clockAligner
	// extraTracks has each rank's tracks from firstExtraTrack on.
	extraTracks map[int][]extraTrack
	separator   string
}

// extraTrack holds waits or collectives, and is free from the time end on.
type extraTrack struct {
	name string
	end  int64
}

// The tracks of a rank. Waits and collectives take as many further ones as overlap.
const (
	messageTrack = iota + 1
	handlerTrack
	firstExtraTrack
)

type traceEvent struct {
	Name    string         `json:"name"`
	Phase   string         `json:"ph"`
	Process int            `json:"pid"`
	Track   int            `json:"tid"`
	Start   float64        `json:"ts"`
	Length  float64        `json:"dur,omitempty"`
	Flow    string         `json:"bind_id,omitempty"`
	FlowOut bool           `json:"flow_out,omitempty"`
	FlowIn  bool           `json:"flow_in,omitempty"`
	Details map[string]any `json:"args,omitempty"`
}

// NewTrace begins a trace whose times count from origin. If maySpanHosts is set, it writes no event before Close.
func NewTrace(w io.Writer, origin time.Time, maySpanHosts bool) *Trace {
	out := bufio.NewWriter(w)
	_, _ = out.WriteString(`{"displayTimeUnit":"ns","traceEvents":[` + "\n") // Close reports errors
	t := &Trace{out: out, encoder: json.NewEncoder(out), origin: origin.UnixNano(), extraTracks: map[int][]extraTrack{}}
	if maySpanHosts {
		t.aligner = newClockAligner()
	}
	return t
}

// Add adds events of a rank, which are ordered by end time on the clock of host.
func (t *Trace) Add(rank int, host string, events []observe.Event) {
	if t.aligner != nil {
		t.aligner.add(rank, host, events)
	} else {
		t.writeEvents(rank, events)
	}
}

func (t *Trace) writeEvents(rank int, events []observe.Event) {
	if _, started := t.extraTracks[rank]; !started {
		t.extraTracks[rank] = nil
		t.writeMetadata(rank, "process_name", 0, fmt.Sprint("rank ", rank))
		t.writeMetadata(rank, "thread_name", messageTrack, "messages")
		t.writeMetadata(rank, "thread_name", handlerTrack, "handlers")
	}
	for _, e := range events {
		// A flow arrow needs a slice at each end, so an instant event lasts a nanosecond.
		out := traceEvent{
			Name: e.Name, Phase: "X", Track: messageTrack,
			Start: float64(e.Start-t.origin) / 1e3, Length: float64(max(e.Length, 1)) / 1e3,
		}
		switch e.Kind {
		case observe.Sent:
			out.Name = "send " + e.Name
			out.Flow, out.FlowOut = formatFlowID(rank, e.Peer, e.Number), e.Peer >= 0
			out.Details = buildMessageDetails("to", e)
		case observe.Received:
			out.Name = "receive " + e.Name
			out.Flow, out.FlowIn = formatFlowID(e.Peer, rank, e.Number), e.Peer >= 0
			out.Details = buildMessageDetails("from", e)
		case observe.Handled:
			out.Name = fmt.Sprint("handler ", e.Word)
			out.Track = handlerTrack
			out.Details = map[string]any{"from": e.Peer, "bytes": e.Size}
		case observe.Accessed:
			out.Details = map[string]any{"owner": e.Peer, "bytes": e.Size}
		case observe.RanCollective:
			out.Track = t.assignTrack(rank, "shared-memory collectives", e)
			out.Details = map[string]any{"bytes": e.Size}
		case observe.Waited:
			out.Track = t.assignTrack(rank, "waiting", e)
			out.Details = map[string]any{"at": e.Location}
			if e.Peer >= 0 {
				out.Details["for"] = e.Peer
			}
		case observe.TraceFull:
			out.Name = "the trace of this rank is full"
		}
		t.write(rank, out)
	}
}

func formatFlowID(from, to int, number uint64) string {
	if from < 0 || to < 0 {
		return ""
	}
	return fmt.Sprintf("%#x", uint64(from)<<44|uint64(to)<<24|number&(1<<24-1))
}

func buildMessageDetails(direction string, e observe.Event) map[string]any {
	details := map[string]any{direction: e.Peer, "bytes": e.Size}
	switch e.Name {
	case "message":
		details["tag"] = e.Word
	case "active message", "reply":
		details["handler"] = e.Word
	}
	return details
}

func (t *Trace) assignTrack(rank int, name string, e observe.Event) int {
	i := slices.IndexFunc(t.extraTracks[rank], func(track extraTrack) bool { return track.name == name && track.end <= e.Start })
	if i < 0 {
		i = len(t.extraTracks[rank])
		t.extraTracks[rank] = append(t.extraTracks[rank], extraTrack{name: name})
		t.writeMetadata(rank, "thread_name", firstExtraTrack+i, name)
	}
	t.extraTracks[rank][i].end = e.Start + int64(max(e.Length, 1))
	return firstExtraTrack + i
}

func (t *Trace) writeMetadata(rank int, key string, track int, name string) {
	t.write(rank, traceEvent{Name: key, Phase: "M", Track: track, Details: map[string]any{"name": name}})
}

func (t *Trace) write(rank int, e traceEvent) {
	// Viewers reserve process 0 for the kernel, and assume that thread ids are globally unique.
	const tracksPerRank = 2048
	e.Process = (rank + 1) * tracksPerRank
	e.Track = e.Process + min(e.Track, tracksPerRank-1)
	_, _ = t.out.WriteString(t.separator)
	_ = t.encoder.Encode(e) // Close reports errors
	t.separator = ","
}

// Close ends the trace, and returns the first error in writing it.
func (t *Trace) Close() error {
	if t.aligner != nil {
		t.aligner.replay(t.origin, t.writeEvents)
	}
	_, _ = t.out.WriteString("]}\n")
	return t.out.Flush()
}
