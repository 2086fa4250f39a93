package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strconv"
	"strings"
	"text/tabwriter"

	"github.com/weft/weft/bench/internal/results"
	"github.com/weft/weft/internal/bench"
)

type report struct {
	results.System
	Means []mean `json:"means"`
	Rows  []row  `json:"rows"`
}

func newReport(rows []row, s results.System) report {
	return report{System: s, Means: computeMeans(rows), Rows: rows}
}

// failure returns every failed run, or nil.
func (r report) failure() error {
	var failures []error
	for _, row := range r.Rows {
		for _, e := range row.Entries {
			if e.Failure != "" && (row.Part == "" || row.Part == communication) {
				failures = append(failures, fmt.Errorf("%s failed in %v: %s", e.Name, row.task, e.Failure))
			}
		}
	}
	return errors.Join(failures...)
}

func (r report) writeJSON(w io.Writer) error {
	encoder := json.NewEncoder(w)
	encoder.SetIndent("", "  ")
	return encoder.Encode(r)
}

func (r report) writeTable(w io.Writer) error {
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "transport\tcase\tranks\tsize\tweft\tfastest peer\tpeer time\tspeedup\tplacement\truns\tother peers")
	for _, row := range r.Rows {
		fastest, speedup := row.fastest(), "-"
		if row.Speedup > 0 {
			speedup = results.FormatSpeedup(row.Speedup)
		}
		fmt.Fprintf(table, "%s\t%s\t%d\t%s\t%s\t%s\t%s\t%s\t%s\t%d, %d\t%s\n",
			row.Transport, strings.TrimSpace(row.Benchmark+" "+row.Part+formatCount(row.Goroutines)),
			row.Ranks, bench.FormatSize(row.Bytes), row.Weft.measure(), fastest.Name, fastest.measure(),
			speedup, row.Placement, row.Weft.Runs, fastest.Runs, row.formatOtherPeers())
	}
	fmt.Fprintln(table, "\nTimes are medians of the runs in the row's placement; runs counts weft's, then the fastest peer's.")
	for _, m := range r.Means {
		fmt.Fprintf(table, "%s on %s: geometric mean speedup %.2f (median %.2f) over %d of %d cases, %d of them under 1\n",
			m.Set, m.Transport, m.Speedup, m.median, m.Compared, m.Cases, m.Slower)
	}
	fmt.Fprintf(table, "machine: %s\nversions: %s\n", r.Machine, strings.Join(r.Versions, ", "))
	return table.Flush()
}

// formatCount returns "" for a count of 0.
func formatCount(count int) string {
	if count == 0 {
		return ""
	}
	return strconv.Itoa(count)
}

func (s summary) measure() string {
	if s.Runs == 0 {
		return "-"
	}
	return bench.FormatTime(s.Nanoseconds)
}

// formatOtherPeers lists every library that has no column of its own.
func (r row) formatOtherPeers() string {
	var notes []string
	for _, peer := range r.Peers[min(1, len(r.Peers)):] {
		notes = append(notes, peer.Name+" "+peer.measure())
	}
	for _, name := range r.Absent {
		notes = append(notes, fmt.Sprintf("%s had no %s run", name, r.Placement))
	}
	for _, name := range r.Failed {
		notes = append(notes, name+" FAILED")
	}
	return strings.Join(notes, ", ")
}
