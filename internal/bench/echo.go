package bench

import (
	"encoding/binary"
	"fmt"
	"math"
	"syscall"
	"time"

	"github.com/weft/weft/internal/raw"
)

// This file has the parts of the service benchmarks that do not depend on the library under test.

// An EchoFunc sends request to the server, and returns the response. That is valid until the next call.
type EchoFunc func(request []byte) (response []byte, err error)

// cpuTimeQuery, in the first word of a request, asks the server to replace that word with its CPU time.
const cpuTimeQuery = math.MaxInt64

// requestIntervals has the benchmarks that measure the server's CPU time, and the time between their requests.
var requestIntervals = map[string]time.Duration{"service-cpu-100": time.Second / 100, "service-cpu-1000": time.Second / 1000}

// ServeEcho turns a request into its response, in place.
func ServeEcho(payload []byte) error {
	if binary.NativeEndian.Uint64(payload) != cpuTimeQuery {
		return nil
	}
	var usage syscall.Rusage
	err := syscall.Getrusage(syscall.RUSAGE_SELF, &usage)
	binary.NativeEndian.PutUint64(payload, uint64(usage.Utime.Nano()+usage.Stime.Nano()))
	return err
}

// TimeEcho times a service case on another library, in the client's process. It calls newCaller once for each caller.
func TimeEcho(c Case, roundTime time.Duration, newCaller func() EchoFunc) (Result, error) {
	work := newEchoLoop(c, func(int) EchoFunc { return newCaller() })
	calls, elapsed, err := work.measure(roundTime, work.timeCalls)
	if err == nil && work.cleanup != nil {
		err = work.cleanup()
	}
	return Result{Case: c, Nanoseconds: float64(elapsed) / float64(calls*work.opsPerCall)}, err
}

// newEchoLoop returns the client's workload. An operation is one request and its response.
func newEchoLoop(c Case, newCaller func(index int) EchoFunc) workload {
	if interval := requestIntervals[c.Benchmark]; interval > 0 {
		return newPacedEchoLoop(c.Bytes, interval, newCaller(0))
	}
	return runOnGoroutines(c.Goroutines, func(index int) workload {
		echo, requests := newCaller(index), NewEchoRequests(index, c.Bytes)
		return newLoop(1, func() error { return requests.Call(echo) })
	})
}

// EchoRequests generates the requests of one caller, in one buffer. Each differs from every other of any caller.
type EchoRequests struct {
	words    []int64
	sequence int64
}

// NewEchoRequests returns the requests of the caller with the given index. size is a positive multiple of 8.
func NewEchoRequests(callerIndex, size int) *EchoRequests {
	r := &EchoRequests{words: make([]int64, size/wordBytes), sequence: int64(callerIndex) << 40}
	produce(r.words)
	return r
}

// Next writes one word of each cache line of the next request, and returns it.
func (r *EchoRequests) Next() []byte {
	produce(r.words)
	return r.advance()
}

func (r *EchoRequests) advance() []byte {
	r.sequence++
	r.words[0] = r.sequence
	return raw.Bytes(r.words)
}

// Call sends the next request, and verifies its response.
func (r *EchoRequests) Call(echo EchoFunc) error {
	request := r.Next()
	response, err := echo(request)
	if err != nil {
		return err
	}
	return checkEcho(request, response)
}

// CheckNext verifies the response to the next request of another EchoRequests, which has the same index and size.
func (r *EchoRequests) CheckNext(response []byte) error { return checkEcho(r.advance(), response) }

// checkEcho compares one word of each cache line.
func checkEcho(request, response []byte) error {
	if len(response) != len(request) {
		return fmt.Errorf("the response has %d bytes, expected %d", len(response), len(request))
	}
	for i := 0; i < len(request); i += lineWords * wordBytes {
		if got, expected := binary.NativeEndian.Uint64(response[i:]), binary.NativeEndian.Uint64(request[i:]); got != expected {
			return fmt.Errorf("the response has %#x at offset %d, expected %#x", got, i, expected)
		}
	}
	return nil
}

func newPacedEchoLoop(size int, interval time.Duration, echo EchoFunc) workload {
	var cpuTime time.Duration
	loop := func(calls int) (err error) {
		cpuTime, err = MeasureServerCPU(echo, size, interval, calls)
		return err
	}
	return workload{loop: loop, opsPerCall: 1, interval: interval, getCost: func() time.Duration { return cpuTime }}
}

// MeasureServerCPU sends a request of size bytes at each interval. It returns the server's CPU time
// from its first request to its last, which covers one whole interval for each of callCount calls.
func MeasureServerCPU(echo EchoFunc, size int, interval time.Duration, callCount int) (time.Duration, error) {
	request, start := make([]int64, size/wordBytes), time.Now()
	var firstReading, lastReading time.Duration
	for i := range callCount + 1 {
		time.Sleep(time.Until(start.Add(time.Duration(i+1) * interval)))
		request[0] = 0
		if i == 0 || i == callCount {
			request[0] = cpuTimeQuery
		}
		response, err := echo(raw.Bytes(request))
		if err != nil {
			return 0, err
		}
		lastReading = time.Duration(binary.NativeEndian.Uint64(response))
		if i == 0 {
			firstReading = lastReading
		}
	}
	return lastReading - firstReading, nil
}
