package main

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/weft/weft/bench/internal/results"
	"github.com/weft/weft/bench/internal/sockets"
	"github.com/weft/weft/internal/bench"
)

// formatSections returns the parts of docs/performance.md that hold the results.
func (r report) formatSections() []results.Section {
	sections := []results.Section{
		{Name: "summary", Text: r.formatSummary()},
		{Name: "setting", Text: r.FormatSetting()},
		{Name: shm, Text: r.formatTransportSection(shm)},
		{Name: tcp, Text: r.formatTransportSection(tcp)},
		{Name: "services", Text: r.formatScalingTable("Callers", task.IsService)},
		{Name: "goroutines", Text: r.formatScalingTable("Goroutines", func(t task) bool { return !t.IsService() && !t.hasManyPeers() })},
		{Name: "peers", Text: r.formatScalingTable("Ranks", task.hasManyPeers)},
		{Name: "oversubscription", Text: r.formatCaseTable(func(t task) bool { return t.isOversubscribed() && t.isCollective() })},
		{Name: "programs", Text: r.formatProgramTable()},
	}
	// The halo exchanges have a run of their own, whose results must not empty the other sections, nor theirs this one.
	if !slices.ContainsFunc(r.Rows, func(r row) bool { return !r.isHalo() }) {
		sections = nil
	}
	if slices.ContainsFunc(r.Rows, row.isHalo) {
		sections = append(sections, results.Section{Name: "halo", Text: r.formatHaloTable()})
	}
	return sections
}

func (r report) formatSummary() string {
	var text strings.Builder
	text.WriteString(results.FormatHeading("Transport", "Cases", "Geometric mean of the speedups", "Median", "Cases where weft is slower"))
	for _, m := range r.Means {
		slower := fmt.Sprintf("%d of %d", m.Slower, m.Compared)
		if m.Compared < m.Cases {
			slower += fmt.Sprintf(", and %d not comparable", m.Cases-m.Compared)
		}
		text.WriteString(results.FormatRow(sockets.Titles[m.Transport], m.Set, fmt.Sprintf("%.2f", m.Speedup),
			fmt.Sprintf("%.2f", m.median), slower))
	}
	return text.String()
}

func (r report) formatTransportSection(transport string) string {
	var text strings.Builder
	for _, c := range r.buildCharts() {
		if c.transport == transport {
			fmt.Fprintf(&text, "![%s](%s)\n", c.Title, c.File)
		}
	}
	text.WriteString("\n" + results.FormatHeading(append([]string{"Case", "Size"}, resultTitles...)...))
	var slower []row
	for _, row := range r.Rows {
		if row.Transport != transport || row.Part != "" || row.isScaling() || row.isHalo() ||
			row.isOversubscribed() && row.isCollective() {
			continue
		}
		if row.getMeanSet() != intermediateSet {
			text.WriteString(results.FormatRow(append([]string{row.title(), row.size()}, row.resultColumns()...)...))
		}
		if row.isSlower() {
			slower = append(slower, row)
		}
	}
	slices.SortStableFunc(slower, func(a, b row) int { return cmp.Compare(a.Speedup, b.Speedup) })
	text.WriteString(formatSlowerCases("Cases where weft is slower, worst first", slower, false))
	text.WriteString(formatSlowerCases("At the sizes between the grid's, it is slower in", slower, true))
	return text.String()
}

func formatSlowerCases(heading string, slower []row, isIntermediate bool) string {
	var names []string
	for _, r := range slower {
		if (r.getMeanSet() == intermediateSet) == isIntermediate {
			names = append(names, fmt.Sprintf("%s (%s)", strings.TrimSpace(r.title()+" "+r.size()), results.FormatSpeedup(r.Speedup)))
		}
	}
	if len(names) == 0 {
		return ""
	}
	return "\n" + heading + ": " + strings.Join(names, ", ") + ".\n"
}

// formatScalingTable lists the scaling rows that includes selects. The column countTitle has
// the ranks of a case with many peers, and the goroutines of any other.
func (r report) formatScalingTable(countTitle string, includes func(task) bool) string {
	rows := slices.DeleteFunc(slices.Clone(r.Rows), func(r row) bool { return !r.isScaling() || !includes(r.task) })
	titles := append([]string{"Transport", "Case", countTitle, "Size"}, resultTitles...)
	if slices.ContainsFunc(rows, func(r row) bool { return r.getBaseline() != r.task }) {
		titles = append(titles, "weft over its baseline")
	}
	var text strings.Builder
	text.WriteString(results.FormatHeading(titles...))
	for _, row := range rows {
		count, ratio := row.Goroutines, ""
		if row.hasManyPeers() {
			count = row.Ranks
		}
		if value := row.getBaselineRatio(rows); value > 0 {
			ratio = fmt.Sprintf("%.2f", value)
		}
		labels := []string{sockets.Titles[row.Transport], row.Benchmark, formatCount(count), row.size()}
		text.WriteString(results.FormatRow(slices.Concat(labels, row.resultColumns(), []string{ratio})[:len(titles)]...))
	}
	return text.String()
}

// formatCaseTable lists the rows that includes selects.
func (r report) formatCaseTable(includes func(task) bool) string {
	var text strings.Builder
	text.WriteString(results.FormatHeading(append([]string{"Transport", "Case", "Size"}, resultTitles...)...))
	for _, row := range r.Rows {
		if includes(row.task) {
			labels := []string{sockets.Titles[row.Transport], row.title(), row.size()}
			text.WriteString(results.FormatRow(append(labels, row.resultColumns()...)...))
		}
	}
	return text.String()
}

// formatHaloTable gives the floors a column, if any were run, in place of rows of their own.
func (r report) formatHaloTable() string {
	if !slices.ContainsFunc(r.Rows, row.IsFloor) {
		return r.formatCaseTable(task.isHalo)
	}
	var text strings.Builder
	text.WriteString(results.FormatHeading(slices.Concat([]string{"Transport", "Case", "Size"}, resultTitles, []string{"Floor"})...))
	for _, row := range r.Rows {
		if !row.isHalo() || row.IsFloor() {
			continue
		}
		floor := ""
		if ratio := row.getBaselineRatio(r.Rows); ratio > 0 {
			floor = bench.FormatTime(row.Weft.Nanoseconds / ratio)
		}
		labels := []string{sockets.Titles[row.Transport], row.title(), row.size()}
		text.WriteString(results.FormatRow(slices.Concat(labels, row.resultColumns(), []string{floor})...))
	}
	return text.String()
}

func (r report) formatProgramTable() string {
	var text strings.Builder
	text.WriteString(results.FormatHeading(append([]string{"Program", "Transport", "Phase"}, resultTitles...)...))
	for _, row := range r.Rows {
		if row.Part != "" {
			name := "`" + row.Benchmark + " " + strings.TrimSuffix(row.Args, " -o=") + "`"
			text.WriteString(results.FormatRow(append([]string{name, sockets.Titles[row.Transport], row.Part}, row.resultColumns()...)...))
		}
	}
	return text.String()
}

func (r row) title() string {
	if r.isOversubscribed() {
		return fmt.Sprintf("%s, %d ranks", r.Benchmark, r.Ranks)
	}
	return r.Benchmark
}

func (r row) size() string { return strings.TrimPrefix(bench.FormatSize(r.Bytes), "-") }

func (r row) isSlower() bool { return r.Speedup > 0 && r.Speedup < 1 }

var resultTitles = []string{"weft", "Fastest peer", "Peer time", "Speedup", "Placement", "Runs"}

func (r row) resultColumns() []string {
	fastest, speedup := r.fastest(), results.FormatSpeedup(r.Speedup)
	if len(r.Entries) == 1 && len(r.Failed) == 0 { // no peer has this case
		return []string{r.Weft.measure(), "", "", "", string(r.Placement), fmt.Sprint(r.Weft.Runs)}
	}
	if r.Speedup == 0 {
		speedup = "not comparable"
	} else if r.isSlower() {
		speedup = "**" + speedup + "**"
	}
	if len(r.Failed) > 0 {
		speedup += " (" + strings.Join(r.Failed, ", ") + " failed)"
	}
	return []string{r.Weft.measure(), fastest.Name, fastest.measure(), speedup, string(r.Placement),
		fmt.Sprint(min(r.Weft.Runs, fastest.Runs))}
}
