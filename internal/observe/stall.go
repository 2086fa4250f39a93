package observe

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"
)

// Rank is a snapshot of one rank's state.
type Rank struct {
	// Status is nil if the rank did not respond. AbsenceReason then says why, as in "has exited".
	Status        *Status
	AbsenceReason string
}

// Limits on the length of a stall report.
const (
	maxEntries      = 32
	maxCauses       = 8
	maxLinesPerRank = 12
)

// FormatLocalStallReport is the stall report of one rank of a job of size, for use without a launcher.
func FormatLocalStallReport(status Status, rank int) string {
	lines := status.describe(true, func(wait Wait) []int {
		return slices.DeleteFunc(slices.Clone(wait.Peers), func(peer int) bool { return peer < 0 || peer == rank && len(wait.Peers) > 1 })
	})
	return fmt.Sprintf("weft: stall report\n  rank %d:\n    %s\n", rank, strings.Join(lines, "\n    "))
}

// FormatStallReport lists what each rank waits for, and then the missing ranks or the deadlock that the waits lead to.
func FormatStallReport(ranks []Rank) string {
	g := newWaitGraph(ranks)
	var report strings.Builder
	report.WriteString("weft: stall report\n")
	// Ranks whose descriptions differ only in durations share an entry.
	var order []string
	groups := map[string][]int{}
	for rank := range ranks {
		key := strings.Join(g.describeRank(rank, false), "\n")
		if groups[key] == nil {
			order = append(order, key)
		}
		groups[key] = append(groups[key], rank)
	}
	for i, key := range order {
		if i == maxEntries {
			fmt.Fprintf(&report, "  and %d more entries\n", len(order)-i)
			break
		}
		fmt.Fprintf(&report, "  %s:\n", FormatRanks(groups[key]))
		for _, line := range g.describeRank(groups[key][0], true) {
			fmt.Fprintf(&report, "    %s\n", line)
		}
	}
	for _, cause := range g.findCauses() {
		fmt.Fprintf(&report, "weft: %s\n", cause)
	}
	return report.String()
}

func (g *waitGraph) describeRank(rank int, withDurations bool) []string {
	s := g.ranks[rank].Status
	if s == nil {
		return []string{g.ranks[rank].AbsenceReason}
	}
	return s.describe(withDurations, func(wait Wait) []int { return g.listAwaitedRanks(rank, wait) })
}

func (s *Status) describe(withDurations bool, listAwaitedRanks func(Wait) []int) (lines []string) {
	if s.InHandler || len(s.Waits) == 0 {
		lines = append(lines, s.describeActivity())
	}
	for _, wait := range s.Waits {
		line := "waits"
		if withDurations && wait.Length > 0 {
			line = "has waited " + RoundDuration(wait.Length).String()
		}
		if wait.Call != "" {
			line += " in " + wait.Call
		}
		if wait.File != "" {
			line += " at " + wait.Location()
		}
		line += " for " + wait.For
		if awaited := listAwaitedRanks(wait); wait.Any {
			line += ", from any rank of its team"
		} else if len(awaited) > 0 {
			line += ", from " + FormatRanks(awaited)
		}
		lines = append(lines, line)
	}
	for _, operation := range s.Unfinished {
		lines = append(lines, "has started "+operation)
	}
	for _, held := range s.Held {
		lines = append(lines, "holds "+held)
	}
	if excess := len(lines) - maxLinesPerRank; excess > 1 {
		lines = append(lines[:maxLinesPerRank], fmt.Sprintf("and %d more", excess))
	}
	return lines
}

// describeActivity describes a rank that has no edges in the graph.
func (g *waitGraph) describeActivity(rank int) string {
	s := g.ranks[rank].Status
	if s == nil {
		return g.ranks[rank].AbsenceReason
	}
	return s.describeActivity()
}

func (s *Status) describeActivity() string {
	text := "is not waiting in weft"
	if s.InHandler {
		text = "is running a handler"
	}
	if s.UserLocation != "" {
		text += ", at " + s.UserLocation
	}
	return text
}

// RoundDuration rounds d for display.
func RoundDuration(d time.Duration) time.Duration {
	if d < time.Second {
		return d.Round(time.Millisecond)
	}
	return d.Round(time.Second / 10)
}

// FormatRanks names some ranks briefly, as in "ranks 0-3, 7".
func FormatRanks(ranks []int) string {
	ranks = slices.Compact(slices.Sorted(slices.Values(ranks)))
	if len(ranks) == 1 {
		return "rank " + strconv.Itoa(ranks[0])
	}
	var ranges []string
	for len(ranks) > 0 {
		n := 1
		for n < len(ranks) && ranks[n] == ranks[0]+n {
			n++
		}
		if n > 2 {
			ranges = append(ranges, fmt.Sprintf("%d-%d", ranks[0], ranks[n-1]))
		} else {
			ranges = append(ranges, strconv.Itoa(ranks[0]))
			n = 1
		}
		ranks = ranks[n:]
	}
	return "ranks " + strings.Join(ranges, ", ")
}
