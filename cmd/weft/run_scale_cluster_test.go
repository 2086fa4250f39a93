//go:build cluster && linux

package main

import (
	"fmt"
	"math/bits"
	"slices"
	"strconv"
	"strings"
	"testing"
)

// Limits on the resident memory of a rank in a large job, in KiB.
const maxIdleMemory, memoryPerPeer = 40 << 10, 256

// expectFewConnections checks a job of nearest neighbors, with a reduction and a barrier at each step.
func (r jobResult) expectFewConnections(t *testing.T, ranks int) {
	t.Helper()
	if r.status != 0 || len(r.getSortedLines()) != ranks {
		t.Fatalf("expected %d lines, got %v", ranks, r)
	}
	var sockets, resident int
	for _, line := range r.getSortedLines() {
		var socketCount, size int
		requireValue(fmt.Sscan(line, &socketCount, &size))
		sockets, resident = max(sockets, socketCount), max(resident, size)
	}
	t.Logf("a rank has at most %d sockets and %d KiB", sockets, resident)
	if limit := 2*bits.Len(uint(ranks)) + 6; sockets > limit || resident > maxIdleMemory {
		t.Errorf("expected at most %d sockets and %d KiB", limit, maxIdleMemory)
	}
}

func TestManyRanksOnOneHost(t *testing.T) {
	runWeft(t, "run", "-n", "256", memberPath, "neighbors").expectFewConnections(t, 256)
}

func TestManyHosts(t *testing.T) {
	const hosts = 64
	_, weft := startSSHCluster(t, hosts)
	run := fmt.Sprintf("run --host node[0-%d]", hosts-1)
	weft(run, memberPath, "neighbors").run().expectFewConnections(t, hosts)

	// On two CPUs this takes longer than a job is otherwise given.
	job := weft(run+" --timeout 3m", rankPath, "max-rss", weftPath, "check", "collectives")
	job.Cancel, job.WaitDelay = nil, 0
	got := job.run()
	got.expectCheckPassed(t)
	var peaks []int
	for peak := range strings.FieldsSeq(got.stderr) {
		peaks = append(peaks, requireValue(strconv.Atoi(peak)))
	}
	slices.Sort(peaks)
	t.Logf("in the check, the median rank peaks at %d KiB and the largest at %d", peaks[hosts/2], peaks[hosts-1])
	if limit := maxIdleMemory + (hosts-1)*memoryPerPeer; peaks[hosts-1] > limit {
		t.Errorf("expected every rank within %d KiB, got %v", limit, peaks)
	}
}
