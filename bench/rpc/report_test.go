package main

import (
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"time"
)

func TestEntryHasMedianAndPercentiles(t *testing.T) {
	rounds := []round{{Cost: 900, CallCount: 100}, {Cost: 100, CallCount: 50}, {Cost: 150, CallCount: 50}}
	for latency := range time.Duration(200) {
		r := &rounds[latency%3]
		r.Latencies = append(r.Latencies, 200-latency)
	}
	expected := entry{Library: "rpc", Time: 3, RoundTimes: []float64{9, 2, 3}, P50: 100, P99: 198, CallCount: 200}
	if got := newEntry("rpc", rounds, nil); !reflect.DeepEqual(got, expected) {
		t.Errorf("got %+v, expected %+v", got, expected)
	}
}

// newRow gives a library a failure in place of the time 0.
func newRow(callerCount int, times map[string]float64) row {
	r := row{benchmarkCase: benchmarkCase{"tcp", callersPattern, callerCount, 64}}
	for library, time := range times {
		e := entry{Library: library, Time: time, P50: time, P99: 2 * time}
		if time == 0 {
			e.Failure = "EOF"
		}
		r.Entries = append(r.Entries, e)
	}
	return r
}

func TestSpeedupsUseTheFastestPeer(t *testing.T) {
	r := report{Rows: []row{
		newRow(2, map[string]float64{"rpc": 10, "weftgrpc": 20, "netrpc": 30, "grpc": 80}),
		newRow(3, map[string]float64{"rpc": 500, "weftgrpc": 998, "grpc": 499}),
		newRow(4, map[string]float64{"rpc": 10, "weftgrpc": 20, "netrpc": 0, "grpc": 80}),
	}}
	const expected = `| Transport | Case | Size | rpc | weftgrpc | netrpc | grpc | rpc speedup | weftgrpc over grpc |
|---|---|---|---|---|---|---|---|---|
| tcp | 2 callers | 64 B | 10 ns | 20 ns | 30 ns | 80 ns | 3.00 | 4.00 |
| tcp | 3 callers | 64 B | 500 ns | 998 ns |  | 499 ns | **0.99** | **0.50** |
| tcp | 4 callers | 64 B | 10 ns | 20 ns | failed | 80 ns |  | 4.00 |
`
	if got := r.formatTimes(); got != expected {
		t.Errorf("got\n%sexpected\n%s", got, expected)
	}
}

func saveReport(t *testing.T, machine string, rows ...row) string {
	path, r := filepath.Join(t.TempDir(), "results.json"), report{Rows: rows}
	r.Machine = machine
	requireNoError(t, r.save(path))
	return path
}

func TestPublishReplacesOnlyItsSection(t *testing.T) {
	original, err := os.ReadFile(defaultPagePath)
	requireNoError(t, err)
	pagePath := filepath.Join(t.TempDir(), "performance.md")
	requireNoError(t, os.WriteFile(pagePath, original, 0o666))
	kept, replaced := newRow(2, map[string]float64{"rpc": 1}), newRow(3, map[string]float64{"rpc": 2})
	replacement := newRow(3, map[string]float64{"rpc": 3})
	_, err = runCommand(t, "publish --page", pagePath, saveReport(t, "A", kept, replaced), saveReport(t, "A", replacement))
	requireNoError(t, err)

	merged := report{Rows: []row{kept, replacement}}
	merged.Machine = "A"
	const opening, closing = "<!-- compare: rpc -->", "<!-- end -->"
	before, rest, _ := strings.Cut(string(original), opening)
	_, after, _ := strings.Cut(rest, closing)
	page, err := os.ReadFile(pagePath)
	requireNoError(t, err)
	if expected := opening + "\n\n" + merged.formatMarkdown() + "\n" + closing; string(page) != before+expected+after {
		t.Errorf("got\n%s\nexpected only this section to change:\n%s", page, expected)
	}
}

func TestPublishRejectsInvalidFiles(t *testing.T) {
	validRow := newRow(2, map[string]float64{"rpc": 1})
	validPath, pagePath := saveReport(t, "A", validRow), filepath.Join(t.TempDir(), "page.md")
	requireNoError(t, os.WriteFile(pagePath, []byte("# No markers\n"), 0o666))
	for expected, path := range map[string]string{
		"not a file from --json":       pagePath,
		"no rows of bench/rpc":         saveReport(t, "A"),
		"is from B, but the files":     saveReport(t, "B", validRow),
		"page.md: there is no section": validPath,
	} {
		_, err := runCommand(t, "publish --page", pagePath, validPath, path)
		requireError(t, err, expected)
	}
}
