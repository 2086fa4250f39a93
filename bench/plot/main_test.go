package main

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestAChartHasItsLabels(t *testing.T) {
	const charts = `[{"File": "a.svg", "Title": "a < b", "Unit": "µs",
		"Curves": [{"Name": "weft", "Points": [{"X": 8, "Y": 0.08}, {"X": 1048576, "Y": 40}]}]}]`
	directory := t.TempDir()
	if err := run([]string{directory}, strings.NewReader(charts)); err != nil {
		t.Fatal(err)
	}
	svg, err := os.ReadFile(filepath.Join(directory, "a.svg"))
	if err != nil {
		t.Fatal(err)
	}
	for _, label := range []string{"a &lt; b", "µs", "weft   ", "16 B", "64 KiB", "1 MiB", "0.1", "30"} {
		if !strings.Contains(string(svg), ">"+label+"<") {
			t.Errorf("no label %q", label)
		}
	}
}
