package main

import (
	"context"
	"strconv"
)

// netRPC runs bench/netrpc, the peer in the service cases.
type netRPC struct{ environment environment }

func (netRPC) name() string                        { return "net/rpc" }
func (netRPC) supports(t task) bool                { return t.IsService() }
func (netRPC) prepare(context.Context, task) error { return nil }
func (netRPC) release()                            {}

func (n netRPC) measure(ctx context.Context, t task) (timing, error) {
	printed, err := runProcess(ctx, nil, n.environment.binaryPath("netrpc"), "-transport", t.Transport, "-case", t.Benchmark,
		"-size", strconv.Itoa(t.Bytes), "-goroutines", strconv.Itoa(t.Goroutines))
	if err != nil {
		return timing{}, err
	}
	return newTiming(parseJSONTime(printed, t.Case))
}
