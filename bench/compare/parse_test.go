package main

import (
	"math"
	"testing"

	"github.com/weft/weft/internal/bench"
)

const ucxWarning = "[1798911142.536547] [vm:10709:0] UCX WARN transports 'a', 'b' are not available\n"

var pingpong8 = bench.Case{Benchmark: "pingpong", Ranks: 2, Bytes: 8}

var parsers = map[string]func(string) (float64, error){
	"mpi":   func(printed string) (float64, error) { return parseMPITime(printed, pingpong8) },
	"weft":  func(printed string) (float64, error) { return parseJSONTime(printed, pingpong8) },
	"probe": parsePositive,
	"program": func(printed string) (float64, error) {
		took, err := program{expectedOutput: []string{"right"}}.parse(printed)
		if err != nil {
			return 0, err
		}
		return took.Nanoseconds + took.Solving, nil
	},
}

var outputs = []struct {
	parser, printed string
	expected        float64 // 0 for an error
}{
	{"mpi", "pingpong 8 80.4\n", 80.4},
	{"mpi", ucxWarning + "pingpong 80 1.0\npingpong 8 80.4\n", 80.4},
	{"mpi", "stream 8 80.4\n", 0},
	{"mpi", "pingpong 8 nan\n", 0},
	{"mpi", "pingpong 8 0.0\n", 0},
	{"weft", `{"cell":"pingpong","ranks":2,"bytes":0,"ns_per_op":1}` + "\n" + `{"cell":"pingpong","ranks":2,"bytes":8,"ns_per_op":2}`, 2},
	{"weft", `{"cell":"pingpong","ranks":2,"bytes":8,"goroutines":64,"ns_per_op":61.5}`, 0},
	{"weft", `{"cell":"pingpong","ranks":2,"bytes":8,"ns_per_op":61.5,"allocs_per_op":0}` + "\n", 61.5},
	{"weft", `{"cell":"pingpong","ranks":2,"bytes":16,"ns_per_op":61.5}`, 0},
	{"weft", `{"cell":"pingpong","ranks":2,"bytes":8}`, 0},
	{"program", "communication took 1.500 ms of 20.000 ms\nright\n", 21.5e6},
	{"program", "communication took 1.500 ms of 20.000 ms\nwrong\n", 0},
	{"program", "communication took 1.500 ms of -1 ms\nright\n", 0},
	{"program", "right\n", 0},
	{"probe", "34.4\n", 34.4},
	{"probe", "", 0},
}

func TestParsers(t *testing.T) {
	for _, test := range outputs {
		if got, err := parsers[test.parser](test.printed); got != test.expected || (err != nil) != (test.expected == 0) {
			t.Errorf("%s on %q: got %v, %v; expected %v", test.parser, test.printed, got, err, test.expected)
		}
	}
}

const deviceTable = `Inter-|   Receive                                                |  Transmit
 face |bytes    packets errs drop fifo frame compressed multicast|bytes    packets errs drop fifo colls carrier compressed
  wlo:      10       1    0    0    0     0          0         0       10       1    0    0    0     0       0          0
    lo: 5470526   57645    0    0    0     0          0         0  5470526   57645    0    0    0     0       0          0
`

func TestParseLoopbackPackets(t *testing.T) {
	if got, err := parseLoopbackPackets(deviceTable); got != 57645 || err != nil {
		t.Errorf("got %d, %v", got, err)
	}
	if got, err := parseLoopbackPackets("lo: 1\n"); err == nil {
		t.Errorf("got %d from a line without packets", got)
	}
}

func FuzzParsers(f *testing.F) {
	f.Add(deviceTable)
	for _, test := range outputs {
		f.Add(test.printed)
	}
	f.Fuzz(func(t *testing.T, printed string) {
		for name, parse := range parsers {
			if got, err := parse(printed); err == nil && (got <= 0 || math.IsNaN(got) || math.IsInf(got, 0)) {
				t.Errorf("%s accepted the time %v", name, got)
			}
		}
		_, _ = parseLoopbackPackets(printed) // it must not panic
	})
}
