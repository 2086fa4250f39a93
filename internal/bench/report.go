package bench

import (
	"encoding/json"
	"fmt"
	"io"
	"strconv"
)

// A Result is the cost of one operation of a case.
type Result struct {
	Case
	Nanoseconds float64 `json:"ns_per_op"`
	// Allocs counts heap allocations on the rank that makes the most. It is nil for [Startup].
	Allocs *float64 `json:"allocs_per_op,omitempty"`
}

// A Printer writes results incrementally, as table rows or as one JSON object per line.
type Printer struct {
	Output io.Writer
	JSON   bool
}

const rowFormat = "%-18s %5v %8s %10s %9s\n"

// PrintHeading writes the table's first line, and nothing for JSON.
func (p Printer) PrintHeading() error {
	if p.JSON {
		return nil
	}
	_, err := fmt.Fprintf(p.Output, rowFormat, "case", "ranks", "size", "time/op", "allocs/op")
	return err
}

// Print writes one result.
func (p Printer) Print(r Result) error {
	if p.JSON {
		return json.NewEncoder(p.Output).Encode(r)
	}
	name, allocs := r.Benchmark, "-"
	if r.Goroutines > 0 {
		name += " " + strconv.Itoa(r.Goroutines)
	}
	if r.Allocs != nil {
		allocs = fmt.Sprintf("%.2f", *r.Allocs)
	}
	_, err := fmt.Fprintf(p.Output, rowFormat, name, r.Ranks, FormatSize(r.Bytes), FormatTime(r.Nanoseconds), allocs)
	return err
}

// FormatSize formats a size in the largest unit that divides it, and "-" for none.
func FormatSize(bytes int) string {
	switch {
	case bytes == 0:
		return "-"
	case bytes%(1<<20) == 0:
		return fmt.Sprintf("%d MiB", bytes>>20)
	case bytes%(1<<10) == 0:
		return fmt.Sprintf("%d KiB", bytes>>10)
	}
	return fmt.Sprintf("%d B", bytes)
}

// FormatTime formats a time to three significant digits.
func FormatTime(nanoseconds float64) string {
	value := nanoseconds
	for _, unit := range []string{"ns", "µs", "ms"} {
		if value < 999.5 {
			return fmt.Sprintf("%.3g %s", value, unit)
		}
		value /= 1000
	}
	return fmt.Sprintf("%.3g s", value)
}
