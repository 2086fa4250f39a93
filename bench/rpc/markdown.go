package main

import (
	"slices"
	"strings"

	"github.com/weft/weft/bench/internal/results"
	"github.com/weft/weft/internal/bench"
)

// A column is a title, and the text for each row.
type column struct {
	title  string
	format func(row) string
}

// formatTable omits the columns that are empty in every row.
func (r report) formatTable(columns []column) string {
	columns = append([]column{
		{"Transport", func(r row) string { return r.Transport }},
		{"Case", row.formatLoad},
		{"Size", func(r row) string { return bench.FormatSize(r.Size) }},
	}, columns...)
	var titles []string
	cells := make([][]string, len(r.Rows))
	for _, c := range columns {
		if !slices.ContainsFunc(r.Rows, func(r row) bool { return c.format(r) != "" }) {
			continue
		}
		titles = append(titles, c.title)
		for i, row := range r.Rows {
			cells[i] = append(cells[i], c.format(row))
		}
	}
	var text strings.Builder
	text.WriteString(results.FormatHeading(titles...))
	for _, rowCells := range cells {
		text.WriteString(results.FormatRow(rowCells...))
	}
	return text.String()
}

func newLibraryColumns(format func(entry) string) []column {
	var columns []column
	for _, l := range libraries {
		columns = append(columns, column{l.name, func(r row) string {
			switch e := r.findEntry(l.name); {
			case e.Library == "":
				return ""
			case e.Failure != "":
				return "failed"
			default:
				return format(e)
			}
		}})
	}
	return columns
}

// newSpeedupColumn is empty where either time is missing, and bold where the library is slower.
func newSpeedupColumn(title, library string, getBaselineTime func(row) float64) column {
	return column{title, func(r row) string {
		time, baselineTime := r.findEntry(library).Time, getBaselineTime(r)
		if time == 0 || baselineTime == 0 {
			return ""
		}
		text := results.FormatSpeedup(baselineTime / time)
		if time > baselineTime {
			return "**" + text + "**"
		}
		return text
	}}
}

func (r report) formatTimes() string {
	return r.formatTable(append(newLibraryColumns(func(e entry) string { return bench.FormatTime(e.Time) }),
		newSpeedupColumn(sliceName+" speedup", sliceName, row.getFastestPeerTime),
		newSpeedupColumn(bufferName+" speedup", bufferName, row.getFastestPeerTime),
		newSpeedupColumn(weftgrpcName+" over "+grpcName, weftgrpcName, func(r row) float64 { return r.findEntry(grpcName).Time })))
}

func (r report) formatLatencies() string {
	return r.formatTable(newLibraryColumns(func(e entry) string { return bench.FormatTime(e.P50) + " / " + bench.FormatTime(e.P99) }))
}

// formatMarkdown returns the report as it is printed, and as it is published.
func (r report) formatMarkdown() string {
	return r.FormatSetting() + "\nTime for each call:\n\n" + r.formatTimes() + "\nLatency, as p50 / p99:\n\n" + r.formatLatencies()
}
