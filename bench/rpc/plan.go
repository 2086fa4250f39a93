package main

import (
	"fmt"
	"slices"
	"time"

	"github.com/weft/weft/bench/internal/sockets"
	"github.com/weft/weft/internal/bench"
)

// A pattern says what the count of a case means.
type pattern string

const (
	callersPattern pattern = "callers" // goroutines that share a client
	clientsPattern pattern = "clients" // clients, with one goroutine each
	cpuPattern     pattern = "cpu"     // requests a second
	streamPattern  pattern = "stream"  // messages in flight on one stream
)

// A benchmarkCase is one row of the report.
type benchmarkCase struct {
	Transport string  `json:"transport"`
	Pattern   pattern `json:"pattern"`
	Count     int     `json:"count"`
	Size      int     `json:"bytes"`
}

func (c benchmarkCase) String() string {
	return fmt.Sprintf("%s, %s, %s", c.Transport, c.formatLoad(), bench.FormatSize(c.Size))
}

func (c benchmarkCase) formatLoad() string {
	switch {
	case c.Pattern == cpuPattern:
		return fmt.Sprintf("server CPU at %d/s", c.Count)
	case c.Pattern == streamPattern:
		return fmt.Sprintf("stream, window %d", c.Count)
	case c.Count == 1:
		return "1 caller"
	}
	return fmt.Sprintf("%d %s", c.Count, c.Pattern)
}

// scaleRoundTime lengthens the rounds in which there would be too few calls, in all or for each caller.
func (c benchmarkCase) scaleRoundTime(roundTime time.Duration) time.Duration {
	const pacedFactor, callersPerRoundTime = 2, 400
	switch c.Pattern {
	case cpuPattern:
		return pacedFactor * roundTime
	case streamPattern:
		return roundTime
	}
	return time.Duration(1+c.Count/callersPerRoundTime) * roundTime
}

// A series is one axis of the grid.
type series struct {
	name          string
	pattern       pattern
	counts, sizes []int
}

var grid = []series{
	{"callers", callersPattern, []int{1, 8, 64, 1000}, []int{64}},
	{"clients", clientsPattern, []int{8, 64, 1000}, []int{64}},
	{"sizes", callersPattern, []int{1}, []int{3000, 64 << 10, 200_000, 1 << 20, 64 << 20}},
	{"mixed", callersPattern, []int{16}, []int{20_000}},
	{"stream", streamPattern, []int{64}, []int{64, 64 << 10}},
	{"cpu", cpuPattern, []int{100, 1000}, []int{64}},
}

func listSeriesNames() []string {
	var names []string
	for _, s := range grid {
		names = append(names, s.name)
	}
	return names
}

// planCases returns the cases that the options select, without duplicates.
func planCases(opts options) ([]benchmarkCase, error) {
	if err := opts.validate(); err != nil {
		return nil, err
	}
	var cases []benchmarkCase
	for _, transport := range opts.transports {
		for _, s := range grid {
			if !slices.Contains(opts.series, s.name) {
				continue
			}
			for _, size := range overrideDefaults(s.sizes, opts.sizes) {
				for _, count := range overrideDefaults(s.counts, opts.counts) {
					c := benchmarkCase{transport, s.pattern, count, size}
					if !slices.Contains(cases, c) {
						cases = append(cases, c)
					}
				}
			}
		}
	}
	return cases, nil
}

func overrideDefaults(defaults, given []int) []int {
	if len(given) > 0 {
		return given
	}
	return defaults
}

const (
	maxCount    = 10_000
	minCaseSize = 8
	// maxCaseSize leaves space for a library's own encoding within maxMessageSize.
	maxCaseSize = maxMessageSize - 1<<10
)

func (o options) validate() error {
	for _, name := range o.libraries {
		if _, err := findLibrary(name); err != nil {
			return err
		}
	}
	for _, name := range o.transports {
		if err := sockets.ValidateTransport(name); err != nil {
			return err
		}
	}
	for _, name := range o.series {
		if !slices.Contains(listSeriesNames(), name) {
			return fmt.Errorf("unknown case %q: expected one of %q", name, listSeriesNames())
		}
	}
	for _, size := range o.sizes {
		if size < minCaseSize || size%8 != 0 || size > maxCaseSize {
			return fmt.Errorf("invalid size %d: expected a multiple of 8 from %d to %d", size, minCaseSize, maxCaseSize)
		}
	}
	for _, count := range o.counts {
		if count < 1 || count > maxCount {
			return fmt.Errorf("invalid count %d: expected 1 to %d", count, maxCount)
		}
	}
	switch {
	case o.roundCount < 1:
		return fmt.Errorf("invalid --rounds %d: expected at least 1", o.roundCount)
	case o.roundTime < 0:
		return fmt.Errorf("invalid --round %v: expected at least 0", o.roundTime)
	case o.timeout <= 0:
		return fmt.Errorf("invalid --timeout %v: expected more than 0", o.timeout)
	}
	return nil
}
