package weft

import (
	"math"
	"math/bits"
	"sync"
	"sync/atomic"
	"time"
)

// A CallSide is the end at which a remote procedure call is counted.
type CallSide uint8

// The sides of a call.
const (
	ClientSide CallSide = iota
	ServerSide
)

// CallStats counts the completed calls of one method since the endpoint was opened.
type CallStats struct {
	// Calls includes Errors.
	Calls, Errors uint64
	// Total is the sum of the calls' latencies. P50 and P99 are percentiles of them, rounded up by at most an eighth.
	Total, P50, P99 time.Duration
}

// maxCountedMethods bounds the memory of a program that calls methods with generated names.
const maxCountedMethods = 4096

// RecordCall counts a completed remote procedure call in [Stats]. Package rpc calls it, as may any other
// RPC layer. Beyond 4,096 methods of one side, further ones are counted together under the empty name.
func (e *Endpoint) RecordCall(side CallSide, method string, latency time.Duration, failed bool) {
	counters := e.calls[side&1].getCounters(method)
	counters.buckets[findLatencyBucket(latency)].Add(1)
	counters.total.Add(int64(latency))
	if failed {
		counters.errorCount.Add(1)
	}
}

// callTable has the counters of one side.
type callTable struct {
	byMethod    sync.Map
	methodCount atomic.Int64
}

type callCounters struct {
	errorCount atomic.Uint64
	total      atomic.Int64
	buckets    [latencyBucketCount]atomic.Uint64
}

func (t *callTable) getCounters(method string) *callCounters {
	counters, found := t.byMethod.Load(method)
	if !found && t.methodCount.Load() >= maxCountedMethods {
		method = ""
		counters, found = t.byMethod.Load(method)
	}
	if !found {
		counters, found = t.byMethod.LoadOrStore(method, new(callCounters))
		if !found {
			t.methodCount.Add(1)
		}
	}
	return counters.(*callCounters)
}

func (t *callTable) getStats() map[string]CallStats {
	stats := map[string]CallStats{}
	for method, counters := range t.byMethod.Range {
		stats[method.(string)] = counters.(*callCounters).getStats()
	}
	return stats
}

func (c *callCounters) getStats() CallStats {
	// RecordCall adds an error last, so Errors never exceeds Calls.
	stats := CallStats{Errors: c.errorCount.Load(), Total: time.Duration(c.total.Load())}
	var cumulative [latencyBucketCount]uint64
	for i := range c.buckets {
		stats.Calls += c.buckets[i].Load()
		cumulative[i] = stats.Calls
	}
	getPercentile := func(fraction float64) time.Duration {
		bucket := 0
		for cumulative[bucket] < uint64(math.Ceil(fraction*float64(stats.Calls))) {
			bucket++
		}
		return getLatencyBound(bucket)
	}
	stats.P50, stats.P99 = getPercentile(0.5), getPercentile(0.99)
	return stats
}

// The latency histogram has 8 buckets for each power of two of nanoseconds.
const (
	mantissaBits       = 3
	latencyBucketCount = (64 - mantissaBits) << mantissaBits
)

func findLatencyBucket(latency time.Duration) int {
	nanoseconds := uint64(max(latency, 0))
	shift := max(bits.Len64(nanoseconds)-mantissaBits-1, 0)
	return shift<<mantissaBits + int(nanoseconds>>shift)
}

// getLatencyBound returns the highest latency of a bucket.
func getLatencyBound(bucket int) time.Duration {
	shift := max(bucket>>mantissaBits-1, 0)
	return time.Duration(uint64(bucket-shift<<mantissaBits+1)<<shift - 1)
}
