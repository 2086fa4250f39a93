package weft

import (
	"fmt"
	"math"
	"testing"
	"time"

	"pgregory.net/rapid"
)

func TestLatencyIsRoundedUpByAtMostAnEighth(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		latency := time.Duration(rapid.Int64Range(0, math.MaxInt64).Draw(t, "latency"))
		bucket := findLatencyBucket(latency)
		if bound := getLatencyBound(bucket); bucket >= latencyBucketCount || bound < latency || bound-latency > latency/8 {
			t.Fatalf("%d is in bucket %d, whose bound is %d", latency, bucket, bound)
		}
	})
}

func TestCallStats(t *testing.T) {
	var e Endpoint
	for i := range 100 {
		e.RecordCall(ServerSide, "method", time.Duration(i/10), i < 3)
	}
	expected := CallStats{Calls: 100, Errors: 3, Total: 450, P50: 4, P99: 9}
	if stats := e.calls[ServerSide].getStats()["method"]; stats != expected {
		t.Errorf("got %+v, expected %+v", stats, expected)
	}
	for i := range maxCountedMethods + 5 {
		e.RecordCall(ClientSide, fmt.Sprint(i), 0, false)
	}
	if stats := e.calls[ClientSide].getStats(); len(stats) != maxCountedMethods+1 || stats[""].Calls != 5 {
		t.Errorf("got %d methods, and %+v for the rest", len(stats), stats[""])
	}
}
