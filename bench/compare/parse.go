package main

import (
	"encoding/json"
	"fmt"
	"strconv"
	"strings"

	"github.com/weft/weft/internal/bench"
)

// parsePositive reads a time. Its range keeps ratios and reciprocals finite.
func parsePositive(text string) (float64, error) {
	value, err := strconv.ParseFloat(strings.TrimSpace(text), 64)
	inRange := value >= 1e-3 && value <= 1e15
	if err != nil || !inRange {
		return 0, fmt.Errorf("expected a positive number, got %q", text)
	}
	return value, nil
}

// parseMPITime finds the line "name bytes nanoseconds" of a case, among any warnings.
func parseMPITime(printed string, c bench.Case) (float64, error) {
	for line := range strings.Lines(printed) {
		if nanoseconds, ok := strings.CutPrefix(line, fmt.Sprintf("%s %d ", c.Benchmark, c.Bytes)); ok {
			return parsePositive(nanoseconds)
		}
	}
	return 0, fmt.Errorf("the output has no time for %v: %q", c, printed)
}

// parseJSONTime finds the line of a case in the output of "weft bench --json" or of bench/netrpc.
func parseJSONTime(printed string, c bench.Case) (float64, error) {
	for line := range strings.Lines(printed) {
		var result bench.Result
		if err := json.Unmarshal([]byte(line), &result); err == nil && result.Case == c && result.Nanoseconds > 0 {
			return result.Nanoseconds, nil
		}
	}
	return 0, fmt.Errorf("the output has no time for %v: %q", c, printed)
}

// parseLoopbackPackets returns the packets that loopback has carried, from /proc/net/dev.
func parseLoopbackPackets(table string) (uint64, error) {
	for line := range strings.Lines(table) {
		counters, ok := strings.CutPrefix(strings.TrimSpace(line), "lo:")
		if fields := strings.Fields(counters); ok && len(fields) > 1 {
			return strconv.ParseUint(fields[1], 10, 64)
		}
	}
	return 0, fmt.Errorf("no counters for loopback in %q", table)
}
