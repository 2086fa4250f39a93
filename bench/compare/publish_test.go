package main

import (
	"bytes"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/weft/weft/bench/internal/results"
	"github.com/weft/weft/internal/bench"
)

func newPairRow(name string, size int, p placement, own, peer float64) row {
	return newRow(task{Transport: shm, Benchmark: name, Ranks: cpuCount, Bytes: size},
		[]entry{{Name: weftName, Samples: newSamples(p, own)}, {Name: "UCX", Samples: newSamples(p, peer)}})
}

func saveReport(t *testing.T, machine string, rows ...row) string {
	var saved bytes.Buffer
	path := filepath.Join(t.TempDir(), "results.json")
	if err := newReport(rows, results.System{Machine: machine}).writeJSON(&saved); err != nil {
		t.Fatal(err)
	}
	if err := os.WriteFile(path, saved.Bytes(), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func TestSavedResultsFillThePage(t *testing.T) {
	groups := newComparisonGroups(shmTasks(t, "sort"), shmLibraries)
	simulate(groups, 1, 100, newRandomDrift(1000))
	r, err := readReports([]string{
		saveReport(t, "a", newPairRow("pingpong", 8, sharedL3, 1, 1), newPairRow("pingpong", 64, sharedL3, 400, 100),
			newPairRow("barrier", 0, crossL3, 1000, 999)),
		saveReport(t, "a", append(collectRows(groups), newPairRow("pingpong", 8, sharedL3, 50, 200))...),
	})
	if err != nil {
		t.Fatal(err)
	}
	old, err := os.ReadFile("../../docs/performance.md")
	if err != nil {
		t.Fatal(err)
	}
	page, err := results.FillSections(string(old), r.formatSections())
	if err != nil {
		t.Fatal(err)
	}
	for _, expected := range []string{
		"| Shared memory | The grid | 2.00 | 1.00 | 1 of 2 |",
		"| Shared memory | Sizes between the grid's | 0.25 | 0.25 | 1 of 1 |",
		"(latency-shm.svg)",
		"|\n| pingpong | 8 B | 50 ns | UCX | 200 ns | 4.00 | shared L3 | 1 |\n" +
			"| barrier |  | 1 µs | UCX | 999 ns | **0.99** | cross L3 | 1 |\n\n",
		"worst first: barrier (0.99).",
		"it is slower in: pingpong 64 B (0.25).",
		"| `sort -class A` | Shared memory | whole program | 3 µs | Open MPI | 3 µs | 1.00 | shared L3 | 1 |",
		"\n## Method\n",
	} {
		if !strings.Contains(page, expected) {
			t.Errorf("no %q in\n%s", expected, page)
		}
	}
	if again, err := results.FillSections(page, r.formatSections()); again != page || err != nil {
		t.Errorf("a second filling changed the page: %v", err)
	}
	if _, err := results.FillSections(strings.Replace(page, "<!-- end -->", "", 1), r.formatSections()); err == nil {
		t.Error("a section with no end was filled")
	}
}

func TestEachRowIsInOneTable(t *testing.T) {
	newTestRow := func(c bench.Case, peer string, own ...sample) row {
		entries := []entry{{Name: weftName, Samples: own}, {Name: peer, Samples: newSamples(crossL3, 600)}}
		return newRow(task{Transport: tcp, Case: c}, slices.DeleteFunc(entries, func(e entry) bool { return e.Name == "" }))
	}
	run := sample{Nanoseconds: 300, Placement: crossL3}
	r := newReport([]row{
		newTestRow(bench.Case{Benchmark: "service", Ranks: 2, Bytes: 64, Goroutines: 64}, "net/rpc", run),
		newTestRow(bench.Case{Benchmark: "goroutines", Ranks: 2, Bytes: 8, Goroutines: 10}, "UCX", run),
		newTestRow(bench.Case{Benchmark: "single-post", Ranks: 4, Bytes: 8}, "",
			slices.Concat(newSamples(sharedL3, 10, 10), newSamples(crossL3, 100))...),
		newTestRow(bench.Case{Benchmark: "fanout-post", Ranks: 4, Bytes: 8}, "UCX", run),
		newTestRow(bench.Case{Benchmark: "barrier", Ranks: 6}, "UCX", run),
		newTestRow(bench.Case{Benchmark: "halo", Ranks: 8, Bytes: 1024}, "UCX", run),
	}, results.System{})
	expected := map[string][]string{
		"summary":    {"6 ranks on 2 CPUs | 2.00 | 2.00 | 0 of 1 |"},
		"services":   {"service | 64 | 64 B | 300 ns | net/rpc | 600 ns | 2.00 | cross L3 | 1 |"},
		"goroutines": {"goroutines | 10 | 8 B | 300 ns | UCX | 600 ns | 2.00 | cross L3 | 1 |  |"},
		"peers": {
			"single-post | 4 | 8 B | 10 ns |  |  |  | shared L3 | 2 |  |",
			"fanout-post | 4 | 8 B | 300 ns | UCX | 600 ns | 2.00 | cross L3 | 1 | 3.00 |", // against the cross L3 run
		},
		"halo":             {"halo, 8 ranks | 1 KiB | 300 ns | UCX | 600 ns | 2.00 | cross L3 | 1 |"},
		"oversubscription": {"barrier, 6 ranks |  | 300 ns | UCX | 600 ns | 2.00 | cross L3 | 1 |"},
	}
	for _, s := range r.formatSections() {
		var got []string
		for line := range strings.Lines(s.Text) {
			if strings.Contains(line, " ns |") || strings.Contains(line, " of 1 |") {
				got = append(got, strings.TrimSpace(strings.TrimPrefix(line, "| TCP on loopback |")))
			}
		}
		if !slices.Equal(got, expected[s.Name]) {
			t.Errorf("section %s has the rows %q, expected %q", s.Name, got, expected[s.Name])
		}
	}
}

func TestHaloTableHasTheFloorOfTheSamePlacement(t *testing.T) {
	floor := newRow(task{Transport: shm, Case: bench.Case{Benchmark: "halo-floor", Ranks: 2, Bytes: 1024}},
		[]entry{{Name: weftName, Samples: slices.Concat(newSamples(crossL3, 50, 50), newSamples(sharedL3, 70))}})
	table := newReport([]row{newPairRow("halo", 1024, sharedL3, 100, 300), floor}, results.System{}).formatHaloTable()
	if !strings.HasSuffix(table, "| 3.00 | shared L3 | 1 | 70 ns |\n") || strings.Contains(table, "halo-floor") {
		t.Errorf("the table does not end with the row of halo and a floor of 70 ns:\n%s", table)
	}
}

func TestHaloResultsReplaceOnlyTheirOwnSection(t *testing.T) {
	for name, expected := range map[string]int{"halo": 1, "pingpong": 0} {
		sections := newReport([]row{newPairRow(name, 1024, sharedL3, 1, 1)}, results.System{}).formatSections()
		others := slices.DeleteFunc(slices.Clone(sections), func(s results.Section) bool { return s.Name == "halo" })
		if len(sections)-len(others) != expected || len(others) > 0 == (expected == 1) {
			t.Errorf("a row of %s fills %d sections, of which %d are not halo", name, len(sections), len(others))
		}
	}
}

func TestResultsOfTwoMachinesAreNotMerged(t *testing.T) {
	r := newPairRow("barrier", 0, crossL3, 1, 1)
	_, err := readReports([]string{saveReport(t, "one", r), saveReport(t, "another", r)})
	if err == nil || !strings.Contains(err.Error(), "another") {
		t.Errorf("got %v", err)
	}
}

func TestUnknownPlacementIsRejected(t *testing.T) {
	r := newPairRow("barrier", 0, crossL3, 1, 1)
	r.Placement = "other"
	_, err := readReports([]string{saveReport(t, "a", r)})
	if err == nil || !strings.Contains(err.Error(), `placement "other"`) {
		t.Errorf("got %v", err)
	}
}

func TestAChartHasOnePlacement(t *testing.T) {
	charts := report{Rows: []row{
		newPairRow("stream", 64, crossL3, 32, 64), newPairRow("stream", 16, sharedL3, 1, 1), newPairRow("stream", 8, crossL3, 16, 2),
	}}.buildCharts()
	if len(charts) != 1 || len(charts[0].Curves) != 2 || !slices.Equal(charts[0].Curves[0].Points, []point{{8, 0.5}, {64, 2}}) {
		t.Errorf("got %+v", charts)
	}
}
