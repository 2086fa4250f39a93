//go:build !race

package layout

import (
	"context"
	"os"
	"os/exec"
	"runtime"
	"testing"
	"time"

	"golang.org/x/sys/cpu"
)

// A child process starts copies that would take hours. With one P and no signals, it exits only if they have preemption points.
func TestAssemblyCopiesCanBePreempted(t *testing.T) {
	const childVariable = "LAYOUT_TEST_IS_CHILD"
	if os.Getenv(childVariable) == "" {
		ctx, cancel := context.WithTimeout(t.Context(), 30*time.Second)
		defer cancel()
		child := exec.CommandContext(ctx, os.Args[0], "-test.run=^"+t.Name()+"$")
		child.Env = append(os.Environ(), childVariable+"=1", "GOMAXPROCS=1", "GODEBUG=asyncpreemptoff=1")
		if output, err := child.CombinedOutput(); err != nil {
			t.Fatalf("the child process failed: %v\n%s", err, output)
		}
		return
	}
	const count = 1 << 44
	dst, src := basePointer(make([]byte, 128)), basePointer(make([]byte, 128))
	copies := []func(){func() { copyPairsOf8(dst, dst, src, src, &grid{count: count}, &grid{count: count}, 1) }}
	if cpu.X86.HasAVX {
		copies = append(copies, func() { copyMediumRuns(dst, src, 0, 0, 128, count) })
	}
	for _, run := range copies {
		started := make(chan struct{})
		go func() {
			close(started)
			run()
		}()
		<-started
	}
	runtime.GC()
}
