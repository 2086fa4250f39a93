package main

import (
	"errors"
	"maps"
	"math"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/weft/weft/bench/internal/results"
	"github.com/weft/weft/internal/bench"
)

var shmPingpong = task{Transport: shm, Case: pingpong8}

func newSamples(p placement, times ...float64) (samples []sample) {
	for _, nanoseconds := range times {
		samples = append(samples, sample{Nanoseconds: nanoseconds, Placement: p})
	}
	return samples
}

func TestClassifyPlacement(t *testing.T) {
	for probes, expected := range map[[2]float64]placement{
		{25, 75}: sharedL3, {220, 240}: crossL3, {40, 220}: unstable, {220, 40}: unstable, {220, 3000}: unstable, {900, 900}: unstable,
	} {
		if got := classifyPlacement(probes[0], probes[1]); got != expected {
			t.Errorf("%v: got %s, expected %s", probes, got, expected)
		}
	}
}

func TestCheckTransport(t *testing.T) {
	if err := errors.Join(checkTransport(shm, 126), checkTransport(tcp, 8000)); err != nil {
		t.Error(err)
	}
	if checkTransport(shm, 8000) == nil || checkTransport(tcp, 126) == nil {
		t.Error("a run on the other transport passed")
	}
}

func TestRowComparesOnePlacement(t *testing.T) {
	r := newRow(shmPingpong, []entry{
		{Name: weftName, Samples: slices.Concat(newSamples(sharedL3, 50, 50, 50, 50), newSamples(crossL3, 200, 900, 150))},
		{Name: "slow", Samples: slices.Concat(newSamples(sharedL3, 90, 90), newSamples(crossL3, 500))},
		{Name: "fast", Samples: slices.Concat(newSamples(unstable, 1), newSamples(crossL3, 400, 300))},
	})
	peers := []summary{{"fast", 300, 2}, {"slow", 500, 1}}
	if r.Placement != crossL3 || r.Weft != (summary{weftName, 200, 3}) || !slices.Equal(r.Peers, peers) || r.Speedup != 1.5 {
		t.Errorf("got %+v", r)
	}
}

func TestRowHasNoSpeedupWithoutEveryPeer(t *testing.T) {
	r := newRow(shmPingpong, []entry{
		{Name: weftName, Samples: newSamples(sharedL3, 50)},
		{Name: "slow", Samples: newSamples(sharedL3, 500)},
		{Name: "fast", Samples: newSamples(crossL3, 100)},
	})
	if r.Speedup != 0 || r.formatOtherPeers() != "fast had no shared L3 run" {
		t.Errorf("got %+v", r)
	}
}

func TestReportNamesFailures(t *testing.T) {
	r := newReport([]row{newRow(shmPingpong, []entry{
		{Name: weftName, Samples: newSamples(sharedL3, 50)},
		{Name: "UCX", Samples: newSamples(sharedL3, 100)},
		{Name: "MPICH", Failure: "timed out after 1m0s"},
	})}, results.System{})
	var table strings.Builder
	if err := r.writeTable(&table); err != nil {
		t.Fatal(err)
	}
	const expected = "shm pingpong 2 8 B 50 ns UCX 100 ns 2.00 shared L3 1, 1 MPICH FAILED"
	if !strings.Contains(strings.Join(strings.Fields(table.String()), " "), expected) {
		t.Errorf("no row %q in\n%s", expected, &table)
	}
	if err := r.failure(); err == nil || !strings.Contains(err.Error(), "MPICH failed in shm pingpong (2 ranks, 8 bytes): timed out") {
		t.Errorf("got %v", err)
	}
}

func TestMeans(t *testing.T) {
	got := computeMeans([]row{
		{task: shmPingpong, Speedup: 8},
		{task: shmPingpong, Speedup: 0.5},
		{task: shmPingpong},
		{Transport: shm, Benchmark: bench.Startup, Ranks: 16, Speedup: 40},
		{Transport: shm, Benchmark: "allreduce", Ranks: cpuCount, Bytes: 4096, Speedup: 40},
		{Transport: shm, Benchmark: "allreduce", Ranks: 6, Bytes: 8, Speedup: 5},
		{Transport: shm, Benchmark: "goroutines", Ranks: cpuCount, Bytes: 8, Goroutines: 10, Speedup: 40},
		{Transport: tcp, Benchmark: "barrier", Ranks: 6},
		{Transport: tcp, Case: pingpong8, Speedup: 27},
		{Transport: tcp, Case: pingpong8, Speedup: 1},
		{Transport: tcp, Case: pingpong8, Speedup: 1},
	})
	for i := range got {
		got[i].Speedup = math.Round(got[i].Speedup*1e6) / 1e6
	}
	expected := []mean{
		{Transport: shm, Set: gridSet, Speedup: 2, Cases: 3, Compared: 2, Slower: 1, median: 0.5},
		{Transport: shm, Set: intermediateSet, Speedup: 40, Cases: 1, Compared: 1, median: 40},
		{Transport: shm, Set: "6 ranks on 2 CPUs", Speedup: 5, Cases: 1, Compared: 1, median: 5},
		{Transport: tcp, Set: gridSet, Speedup: 3, Cases: 3, Compared: 3, median: 1},
	}
	if !slices.Equal(got, expected) {
		t.Errorf("got %+v, expected %+v", got, expected)
	}
}

func TestFullPlan(t *testing.T) {
	tasks, err := plan(options{transports: allTransports, repeats: 1, timeout: time.Second, within: time.Second})
	if err != nil {
		t.Fatal(err)
	}
	counts, libraries := map[string]int{}, newLibraries(environment{})
	for _, task := range tasks {
		if !slices.Contains(tasks, task.getBaseline()) {
			t.Errorf("the baseline of %v is not planned", task)
		}
		set := task.getMeanSet()
		if set == "" {
			continue
		}
		counts[task.Transport+": "+set]++
		if !slices.ContainsFunc(libraries[task.Transport][1:], func(peer library) bool { return peer.supports(task) }) {
			t.Errorf("no peer has %v", task)
		}
	}
	expected := map[string]int{
		"shm: " + gridSet: 45, "shm: " + intermediateSet: 53, "shm: 6 ranks on 2 CPUs": 18,
		"tcp: " + gridSet: 45, "tcp: " + intermediateSet: 11, "tcp: 6 ranks on 2 CPUs": 18,
		// MPICH has no active messages.
		"ofi: " + gridSet: 36, "ofi: " + intermediateSet: 11, "ofi: 6 ranks on 2 CPUs": 18,
	}
	if !maps.Equal(counts, expected) {
		t.Errorf("the means are over %v cases, expected %v", counts, expected)
	}
}

func TestPlan(t *testing.T) {
	valid := options{transports: []string{tcp, tls}, benchmarks: []string{"barrier", "am-bfs", "service-cpu-100"}, ranks: []int{3},
		repeats: 1, timeout: time.Second, within: time.Second}
	expectedTasks := []task{
		{Transport: tcp, Benchmark: "barrier", Ranks: 3},
		{Transport: tcp, Benchmark: "service-cpu-100", Ranks: 2, Bytes: 64},
		{Transport: tcp, Benchmark: "am-bfs", Ranks: 3, Bytes: 8},
		{Transport: tls, Benchmark: "service-cpu-100", Ranks: 2, Bytes: 64},
	}
	if got, err := plan(valid); err != nil || !slices.Equal(got, expectedTasks) {
		t.Errorf("got %v, %v; expected %v", got, err, expectedTasks)
	}
	for expected, invalidate := range map[string]func(*options){
		`unknown benchmark case "wildcard"`: func(o *options) { o.benchmarks = []string{"wildcard"} },
		"--ranks must be at least 2":        func(o *options) { o.ranks = []int{4, 1} },
		`unknown transport "udp"`:           func(o *options) { o.transports = []string{"udp"} },
		"invalid size 3":                    func(o *options) { o.sizes = []int{3} },
		"must be positive":                  func(o *options) { o.repeats = 0 },
	} {
		opts := valid
		invalidate(&opts)
		if _, err := plan(opts); err == nil || !strings.Contains(err.Error(), expected) {
			t.Errorf("got %v, expected %q", err, expected)
		}
	}
}
