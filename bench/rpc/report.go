package main

import (
	"errors"
	"fmt"
	"runtime"
	"runtime/debug"
	"slices"
	"time"

	"github.com/weft/weft/bench/internal/results"
)

type report struct {
	results.System
	Rows []row `json:"rows"`
}

type row struct {
	benchmarkCase
	Entries []entry `json:"libraries"`
}

// An entry is one library's result in one case. Its times are in nanoseconds.
type entry struct {
	Library string `json:"name"`
	// Time is the median of RoundTimes, which has each round's time for a call.
	Time       float64   `json:"ns_per_call,omitempty"`
	RoundTimes []float64 `json:"rounds,omitempty"`
	// P50 and P99 are percentiles of the CallCount latencies of all rounds.
	P50       float64 `json:"p50_ns,omitempty"`
	P99       float64 `json:"p99_ns,omitempty"`
	CallCount int     `json:"calls,omitempty"`
	Failure   string  `json:"failure,omitempty"`
}

func newEntry(library string, rounds []round, err error) entry {
	e := entry{Library: library}
	if err != nil {
		e.Failure = err.Error()
		return e
	}
	var latencies []time.Duration
	for _, r := range rounds {
		e.RoundTimes = append(e.RoundTimes, float64(r.Cost)/float64(r.CallCount))
		latencies = append(latencies, r.Latencies...)
	}
	slices.Sort(latencies)
	e.Time = getPercentile(slices.Sorted(slices.Values(e.RoundTimes)), 50)
	e.P50, e.P99 = float64(getPercentile(latencies, 50)), float64(getPercentile(latencies, 99))
	e.CallCount = len(latencies)
	return e
}

// getPercentile uses the nearest-rank method.
func getPercentile[T any](sorted []T, percent int) T { return sorted[(len(sorted)*percent+99)/100-1] }

// findEntry returns a zero entry if the library did not run.
func (r row) findEntry(library string) entry {
	for _, e := range r.Entries {
		if e.Library == library {
			return e
		}
	}
	return entry{}
}

// getFastestPeerTime returns 0 if no peer has run, or if one has failed, since that might be the fastest.
func (r row) getFastestPeerTime() float64 {
	var times []float64
	for _, l := range libraries {
		if e := r.findEntry(l.name); l.isPeer && e.Library != "" {
			times = append(times, e.Time)
		}
	}
	if len(times) == 0 {
		return 0
	}
	return slices.Min(times)
}

func (r report) joinFailures() error {
	var errs []error
	for _, row := range r.Rows {
		for _, e := range row.Entries {
			if e.Failure != "" {
				errs = append(errs, fmt.Errorf("%s failed in %v: %s", e.Library, row.benchmarkCase, e.Failure))
			}
		}
	}
	return errors.Join(errs...)
}

// peerModules has the name of each module whose version the report gives.
var peerModules = map[string]string{"google.golang.org/grpc": "gRPC", "storj.io/drpc": "DRPC"}

func describeSystem() results.System {
	system := results.System{Machine: results.DescribeMachine(runtime.NumCPU()), Versions: []string{runtime.Version()}}
	if info, ok := debug.ReadBuildInfo(); ok {
		for _, module := range info.Deps {
			if name := peerModules[module.Path]; name != "" {
				system.Versions = append(system.Versions, name+" "+module.Version)
			}
		}
	}
	return system
}
