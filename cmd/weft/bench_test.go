package main

import (
	"slices"
	"strings"
	"testing"
)

// The service cases run in a second job, whose ranks are not bound.
func TestBenchPrintsOneTableForTwoJobs(t *testing.T) {
	result := runWeft(t, strings.Fields("bench --cells service,barrier --sizes 64 --goroutines 3 --round 0")...)
	var got []string
	for line := range strings.Lines(result.stdout) {
		got = append(got, strings.Join(strings.Fields(line)[:2], " "))
	}
	if expected := []string{"case ranks", "barrier 2", "service 3"}; result.status != 0 || !slices.Equal(got, expected) {
		t.Errorf("expected lines that start with %q, got %v", expected, result)
	}
}
