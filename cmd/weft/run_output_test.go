package main

import (
	"crypto/rand"
	"fmt"
	"io"
	"strings"
	"syscall"
	"testing"
	"time"
)

func TestLinesArriveWhole(t *testing.T) {
	const ranks, lines = 16, 100
	for _, c := range []struct{ tagged, merged bool }{{false, false}, {true, false}, {true, true}} {
		job := newJob(t, "run", "-n", fmt.Sprint(ranks), fmt.Sprint("--tag-output=", c.tagged),
			rankPath, "fragments", fmt.Sprint(lines))
		tag := func(rank int) string {
			if c.tagged {
				return fmt.Sprintf("[%d] ", rank)
			}
			return ""
		}
		var expected []string
		for i := range ranks * lines {
			expected = append(expected, fmt.Sprintf("%srank %d line %d end", tag(i%ranks), i%ranks, i/ranks))
		}
		if c.merged {
			job.Stderr, expected = job.Stdout, append(expected, expected...)
		}
		got := job.run()
		if !c.merged {
			jobResult{stdout: got.stderr}.expectLines(t, expected...)
		}
		got.expectLines(t, append(expected, tag(ranks-1)+strings.Repeat("x", 1<<20))...)
	}
}

func TestStandardInputReachesRankZeroOnly(t *testing.T) {
	job := newJob(t, "run", "-n", "3", "--tag-output", "cat")
	job.Stdin = strings.NewReader("one\ntwo\n")
	job.run().expectLines(t, "[0] one", "[0] two")
}

func TestSingleWriterIsCopiedExactly(t *testing.T) {
	binary := make([]byte, 1<<20)
	requireValue(rand.Read(binary))
	expected := string(binary) + strings.Repeat("x", 5<<20)
	job := newJob(t, "run", "-n", "2", "cat")
	job.Stdin = strings.NewReader(expected)
	if got := job.run(); got.status != 0 || got.stdout != expected {
		t.Errorf("%d bytes in, %d different bytes out, status %d", len(expected), len(got.stdout), got.status)
	}
}

func TestClosedOutputEndsTheJobQuietly(t *testing.T) {
	job := newJob(t, "run", "-n", "2", "yes")
	r, w := job.newPipe()
	job.Stdout = w
	_ = r.Close()
	if got := job.run(); got.status != 141 || got.stderr != "" {
		t.Errorf("expected status 141 and no message, got %v", got)
	}
}

func TestBlockedOutputDoesNotDelayTermination(t *testing.T) {
	t.Parallel()
	job := newJob(t, "run", "-n", "2", "yes")
	job.startStreaming()
	job.readExpectedLines(1, "y")
	job.signal(syscall.SIGTERM)
	job.wait().expectFailure(t, 143, "stopped by SIGTERM", "unread output was dropped")
}

func TestSlowReaderGetsAllOutputOfATerminatedJob(t *testing.T) {
	t.Parallel()
	// The output exceeds the launcher's stdout pipe, but fits in that and the rank's together.
	const outputSize, pieceSize = 100_000, 4096
	script := fmt.Sprintf("yes | head -c %d; echo ready >&3; exec sleep 120", outputSize)
	for flags, status := range map[string]int{"--timeout 2s": 124, "": 143} {
		t.Run(fmt.Sprint(status), func(t *testing.T) {
			t.Parallel()
			job := newJob(t, append(strings.Fields("run -n 1 "+flags), "sh", "-c", script)...)
			r, w := job.newPipe()
			job.Stdout = w
			job.start()
			_ = w.Close()
			requireValue(job.livenessPipe.Read(make([]byte, 16)))
			if flags == "" {
				job.signal(syscall.SIGTERM)
			} else {
				time.Sleep(2 * time.Second)
			}
			var received int64
			for range 8 { // longer in total than the launcher waits for a blocked reader
				time.Sleep(500 * time.Millisecond)
				received += requireValue(io.CopyN(io.Discard, r, pieceSize))
			}
			received += requireValue(io.Copy(io.Discard, r))
			job.wait().expectFailure(t, status)
			if received != outputSize {
				t.Errorf("received %d bytes, expected %d", received, outputSize)
			}
		})
	}
}
