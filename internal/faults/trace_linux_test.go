package faults

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/weft/weft"
)

// With a list of hosts, the launcher holds the events to align their clocks.
func TestTraceAndReportCoverSharedMemory(t *testing.T) {
	t.Parallel()
	const ranks, rounds = 3, 20
	cmd := job{ranks: ranks, transport: "shm"}.newCommand(t, func(ctx context.Context, world *weft.Team) error {
		array, err := weft.NewArray[int64](ctx, world, 5)
		// The first collectives use messages.
		for i := 0; i < 10 && err == nil; i++ {
			err = world.Barrier(ctx)
		}
		for i, data := 0, make([]int64, 5); i < rounds && err == nil; i++ {
			err = errors.Join(array.At((world.Rank()+1)%ranks).Put(ctx, 0, data), weft.Allreduce(ctx, world, data, data, weft.Sum))
		}
		return err
	})
	out, err := withFlags(cmd, "--host", "localhost:3", "--trace", "trace.json", "--report", "report.html").CombinedOutput()
	if err != nil {
		t.Fatalf("%v:\n%s", err, out)
	}
	counts := map[string]int{}
	for _, e := range readTrace(t, cmd) {
		if e.Args["bytes"] == 40.0 {
			counts[e.Name]++
		}
	}
	if counts["mapped put"] != ranks*rounds || counts["Allreduce"] != ranks*rounds {
		t.Errorf("the trace has %v", counts)
	}
	page, _ := os.ReadFile(filepath.Join(cmd.Dir, "report.html"))
	for _, expected := range []string{"2.3 KiB in 60 operations on mapped memory", "2.3 KiB in 60 calls"} {
		if !strings.Contains(string(page), expected) {
			t.Errorf("the report lacks %q", expected)
		}
	}
}
