package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"
)

// A library is weft or a peer, on one transport.
type library interface {
	name() string
	supports(task) bool
	// prepare does the slow setup, so that the cache-line probes run immediately before and after a run.
	prepare(context.Context, task) error
	// measure performs one run.
	measure(context.Context, task) (timing, error)
	// release stops whatever prepare started.
	release()
}

// A timing is the nanoseconds per operation. For a program it is the time of the communication,
// the solve and the whole run.
type timing struct {
	Nanoseconds float64 `json:"ns_per_op"`
	Solving     float64 `json:"solving_ns,omitempty"`
	Total       float64 `json:"whole_ns,omitempty"`
}

func newTiming(nanoseconds float64, err error) (timing, error) {
	return timing{Nanoseconds: nanoseconds}, err
}

// newLibraries returns weft and its peers on each transport.
func newLibraries(s environment) map[string][]library {
	libraries := map[string][]library{}
	for _, transport := range allTransports {
		libraries[transport] = []library{weftBench{s}, netRPC{s}}
		for _, peer := range mpiPeers(s, transport) {
			libraries[transport] = append(libraries[transport], peer)
		}
	}
	return libraries
}

func releaseAll(libraries []library) {
	for _, lib := range libraries {
		lib.release()
	}
}

// measureAll runs the tasks until each has its repeats, or opts.within has passed.
func measureAll(ctx context.Context, s environment, tasks []task, opts options) ([]row, error) {
	libraries := newLibraries(s)
	for _, transport := range allTransports {
		defer releaseAll(libraries[transport])
	}
	groups, m := newComparisonGroups(tasks, libraries), &sampler{environment: s}
	var announced task
	waitCount := 0
	for start := time.Now(); time.Since(start) < opts.within; {
		now, err := m.observe(ctx)
		if err != nil {
			return nil, err
		}
		next, ok := chooseNextRun(groups, classifyPlacement(now.lineLatency, now.lineLatency), opts.repeats)
		if !ok {
			return collectRows(groups), nil
		}
		// Idle virtual CPUs often migrate, so waiting is cheaper than restarting a group in this placement.
		const waitInterval, maxWaits = 2 * observationLifetime, 20
		if !next.suboptimal {
			waitCount = 0
		} else if waitCount < maxWaits {
			waitCount++
			time.Sleep(waitInterval)
			continue
		}
		// Idle jobs of many ranks hold memory, and on TCP their packets would fail the transport check of other runs.
		if announced.isOversubscribed() && announced.getPhase() != next.task.getPhase() {
			releaseAll(libraries[announced.Transport])
		}
		if next.task != announced {
			announced = next.task
			fmt.Fprintf(os.Stderr, "[%.0f s, round %d of %d] %v\n", time.Since(start).Seconds(), next.round, opts.repeats, announced)
		}
		if run, err := m.runSample(ctx, next.library, next.task); err != nil {
			next.Failure = err.Error()
			next.library.release()
		} else {
			next.Samples = append(next.Samples, run)
		}
		if ctx.Err() != nil {
			return nil, context.Cause(ctx)
		}
	}
	fmt.Fprintf(os.Stderr, "stopped after %v: some rows have fewer than %d runs\n", opts.within, opts.repeats)
	return collectRows(groups), nil
}

// A sampler performs runs, and observes the machine before and after each.
type sampler struct {
	environment
	latest   observation
	observed time.Time
}

// runSample performs one run between two cache-line probes, and checks its transport.
func (m *sampler) runSample(ctx context.Context, c library, t task) (sample, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, m.timeout, fmt.Errorf("timed out after %v", m.timeout))
	defer cancel()
	if err := c.prepare(ctx, t); err != nil {
		return sample{}, err
	}
	before, err := m.observe(ctx)
	if err != nil {
		return sample{}, err
	}
	result, err := c.measure(ctx, t)
	if err != nil {
		return sample{}, err
	}
	m.observed = time.Time{}
	after, err := m.observe(ctx)
	if err != nil {
		return sample{}, err
	}
	run := sample{
		timing:    result,
		Placement: classifyPlacement(before.lineLatency, after.lineLatency),
		Probes:    []float64{before.lineLatency, after.lineLatency},
		Packets:   after.packets - before.packets,
	}
	if t.ignoresPlacement() {
		run.Placement = anyPlacement
	}
	if t.ignoresPackets() {
		return run, nil
	}
	return run, checkTransport(t.Transport, run.Packets)
}

// An observation is the state of the machine before or after a run.
type observation struct {
	lineLatency float64 // nanoseconds to transfer a cache line between the CPUs
	packets     uint64  // carried by loopback so far
}

// observationLifetime lets the observation after one run serve as that before the next, if it starts immediately.
const observationLifetime = 5 * time.Millisecond

func (m *sampler) observe(ctx context.Context) (observation, error) {
	if time.Since(m.observed) < observationLifetime {
		return m.latest, nil
	}
	probed, err := runProcess(ctx, nil, m.binaryPath("line_probe"))
	if err != nil {
		return observation{}, err
	}
	devices, err := os.ReadFile("/proc/net/dev")
	if err != nil {
		return observation{}, err
	}
	line, lineErr := parsePositive(probed)
	packets, packetsErr := parseLoopbackPackets(string(devices))
	m.latest = observation{line, packets}
	m.observed = time.Now()
	return m.latest, errors.Join(lineErr, packetsErr)
}

// checkTransport uses loopback's packet count to verify that a run used the
// requested transport. Setting up and timing a run take up to about 200,
// and a run over TCP takes thousands.
func checkTransport(transport string, packets uint64) error {
	const maxPacketsWithoutTCP = 400
	if usedTCP := packets > maxPacketsWithoutTCP; usedTCP != (transport != shm) {
		return fmt.Errorf("the run did not use %s: loopback carried %d packets", transport, packets)
	}
	return nil
}
