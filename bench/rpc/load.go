package main

import (
	"context"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/weft/weft/bench/internal/sockets"
	"github.com/weft/weft/internal/bench"
)

// A round is one library's measurements over one interval.
type round struct {
	// Cost is the elapsed time, or the server's CPU time, for CallCount calls.
	Cost      time.Duration
	CallCount int
	Latencies []time.Duration
}

// A loadFunc runs a round of about the given duration.
type loadFunc func(duration time.Duration) (round, error)

// newLoad connects to the server, in the client's process.
func newLoad(ctx context.Context, l library, c benchmarkCase, config sockets.Config, address string) (loadFunc, error) {
	clientCount := 1
	if c.Pattern == clientsPattern {
		clientCount = c.Count
	}
	clients, err := l.dial(ctx, config, address, clientCount)
	if err != nil {
		return nil, err
	}
	switch c.Pattern {
	case cpuPattern:
		echo, err := clients[0].newCaller()
		return newPacedLoad(echo, c), err
	case streamPattern:
		s, err := clients[0].openStream()
		return newStreamLoad(s, c), err
	}
	return newUnaryLoad(clients, c)
}

// A caller makes one call after another.
type caller struct {
	echo      bench.EchoFunc
	requests  *bench.EchoRequests
	latencies []time.Duration
}

// callUntil makes at least one call. It reads the clock once for each, so a latency includes
// writing the request and verifying the response.
func (c *caller) callUntil(start time.Time, duration time.Duration) error {
	latencies, previous := c.latencies[:0], time.Since(start)
	for len(latencies) == 0 || previous < duration {
		if err := c.requests.Call(c.echo); err != nil {
			return err
		}
		now := time.Since(start)
		latencies = append(latencies, now-previous)
		previous = now
	}
	c.latencies = latencies
	return nil
}

func newUnaryLoad(clients []client, c benchmarkCase) (loadFunc, error) {
	callers := make([]caller, c.Count)
	for i := range callers {
		echo, err := clients[i%len(clients)].newCaller()
		if err != nil {
			return nil, err
		}
		callers[i] = caller{echo: echo, requests: bench.NewEchoRequests(i, c.Size)}
	}
	return func(duration time.Duration) (round, error) {
		var group errgroup.Group
		start := time.Now()
		for i := range callers {
			group.Go(func() error { return callers[i].callUntil(start, duration) })
		}
		err := group.Wait()
		result := round{Cost: time.Since(start)}
		for i := range callers {
			result.Latencies = append(result.Latencies, callers[i].latencies...)
		}
		result.CallCount = len(result.Latencies)
		return result, err
	}, nil
}

func newPacedLoad(echo bench.EchoFunc, c benchmarkCase) loadFunc {
	interval := time.Second / time.Duration(c.Count)
	return func(duration time.Duration) (result round, err error) {
		timedEcho := func(request []byte) ([]byte, error) {
			start := time.Now()
			response, err := echo(request)
			result.Latencies = append(result.Latencies, time.Since(start))
			return response, err
		}
		result.CallCount = max(1, int(duration/interval))
		result.Cost, err = bench.MeasureServerCPU(timedEcho, c.Size, interval, result.CallCount)
		return result, err
	}
}

// A streamLoad sends on one goroutine and receives on another, with at most window requests unanswered.
type streamLoad struct {
	stream
	window         int
	sent, expected *bench.EchoRequests
	latencies      []time.Duration
}

func newStreamLoad(s stream, c benchmarkCase) loadFunc {
	l := &streamLoad{stream: s, window: c.Count, sent: bench.NewEchoRequests(0, c.Size), expected: bench.NewEchoRequests(0, c.Size)}
	return l.runRound
}

// runRound returns at the first error, and may then leave a goroutine blocked in the library.
func (l *streamLoad) runRound(duration time.Duration) (round, error) {
	// The receiver holds the time of one more request.
	sendTimes, errs := make(chan time.Duration, l.window-1), make(chan error, 2)
	start := time.Now()
	go func() { errs <- l.sendUntil(start, duration, sendTimes) }()
	go func() { errs <- l.receiveAll(start, sendTimes) }()
	for range cap(errs) {
		if err := <-errs; err != nil {
			return round{}, err
		}
	}
	return round{Cost: time.Since(start), CallCount: len(l.latencies), Latencies: slices.Clone(l.latencies)}, nil
}

func (l *streamLoad) sendUntil(start time.Time, duration time.Duration, sendTimes chan<- time.Duration) error {
	defer close(sendTimes)
	for {
		now := time.Since(start)
		sendTimes <- now
		if err := l.send(l.sent.Next()); err != nil || now >= duration {
			return err
		}
	}
}

func (l *streamLoad) receiveAll(start time.Time, sendTimes <-chan time.Duration) error {
	l.latencies = l.latencies[:0]
	for sendTime := range sendTimes {
		response, err := l.receive()
		if err != nil {
			return err
		}
		if err := l.expected.CheckNext(response); err != nil {
			return err
		}
		l.latencies = append(l.latencies, time.Since(start)-sendTime)
	}
	return nil
}
