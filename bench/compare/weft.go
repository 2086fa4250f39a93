package main

import (
	"context"
	"strconv"
	"strings"

	"github.com/weft/weft/internal/bench"
)

const weftName = "weft"

// weftBench runs "weft bench" with default settings, as a new job each time.
type weftBench struct{ environment environment }

func (weftBench) name() string                        { return weftName }
func (weftBench) supports(task) bool                  { return true }
func (weftBench) prepare(context.Context, task) error { return nil }
func (weftBench) release()                            {}

func (w weftBench) measure(ctx context.Context, t task) (timing, error) {
	weft := w.environment.binaryPath("weft")
	launch := []string{weft, "run", "-n", strconv.Itoa(t.Ranks), "--transport", t.Transport, w.environment.binaryPath(t.Benchmark)}
	if t.Benchmark == bench.Startup {
		return newTiming(measureWallTime(ctx, nil, launch...))
	}
	if p, ok := t.program(); ok {
		return p.run(ctx, t.Transport, nil, launch)
	}
	argv := []string{weft, "bench", "--json", "-n", strconv.Itoa(t.Ranks), "--transport", t.Transport, "--cells", t.Benchmark}
	if t.Bytes > 0 {
		argv = append(argv, "--sizes", strconv.Itoa(t.Bytes))
	}
	if t.Goroutines > 0 {
		argv = append(argv, "--goroutines", strconv.Itoa(t.Goroutines))
	}
	var env []string
	if t.Transport == ofi {
		env = append(strings.Fields(libfabricEnv), "LD_LIBRARY_PATH="+w.environment.installedPath(mpichPrefix, "lib"))
	}
	printed, err := runProcess(ctx, env, argv...)
	if err != nil {
		return timing{}, err
	}
	return newTiming(parseJSONTime(printed, t.Case))
}
