package main

import (
	"context"
	"fmt"
	"io"
	"time"

	"github.com/weft/weft"
)

// A stopwatch accumulates the time that a rank spends in weft's calls.
type stopwatch struct {
	origin time.Time
	total  time.Duration
}

func (w *stopwatch) start() { w.total -= time.Since(w.origin) }
func (w *stopwatch) stop()  { w.total += time.Since(w.origin) }

// report prints the time of the rank that communicates least, since the others also wait for it.
func (w *stopwatch) report(ctx context.Context, team *weft.Team, out io.Writer) error {
	seconds := []float64{time.Since(w.origin).Seconds(), -w.total.Seconds()}
	if err := weft.Allreduce(ctx, team, seconds, seconds, weft.Max); err != nil {
		return err
	}
	fmt.Fprintf(out, "communication took %.3f ms of %.3f ms\n", -seconds[1]*1e3, seconds[0]*1e3)
	return nil
}
