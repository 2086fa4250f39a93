package main

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"
)

const (
	// hangTimeout turns a hang into a failure.
	hangTimeout = time.Minute
	// cleanupTimeout is how long a job's processes may outlive the launcher.
	cleanupTimeout = 5 * time.Second
)

// testJob is a run of a command that must leave no process and no file behind.
type testJob struct {
	*exec.Cmd
	t              *testing.T
	tmp            string
	stdout, stderr strings.Builder
	lines          *bufio.Scanner // standard output, after startStreaming
	// Every descendant inherits the other end of this pipe, so end of file
	// proves that none is left.
	livenessPipe *os.File
}

type jobResult struct {
	status         int // -1 after a signal
	stdout, stderr string
}

func requireValue[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func newJob(t *testing.T, args ...string) *testJob { return newCommand(t, weftPath, args...) }

func runWeft(t *testing.T, args ...string) jobResult {
	t.Helper()
	return newJob(t, args...).run()
}

func newCommand(t *testing.T, name string, args ...string) *testJob {
	ctx, cancel := context.WithTimeout(t.Context(), hangTimeout)
	t.Cleanup(cancel)
	j := &testJob{Cmd: exec.CommandContext(ctx, name, args...), t: t, tmp: t.TempDir()}
	j.Stdout, j.Stderr, j.WaitDelay = &j.stdout, &j.stderr, cleanupTimeout
	j.Env = append(os.Environ(), "TMPDIR="+j.tmp, "GOMAXPROCS=", "WEFT_TRANSPORT=")
	return j
}

func (j *testJob) newPipe() (r, w *os.File) {
	r, w, err := os.Pipe()
	if err != nil {
		j.t.Fatal(err)
	}
	j.t.Cleanup(func() { _, _ = r.Close(), w.Close() })
	return r, w
}

func (j *testJob) start() {
	j.t.Helper()
	var inheritedEnd *os.File
	j.livenessPipe, inheritedEnd = j.newPipe()
	j.ExtraFiles = []*os.File{inheritedEnd}
	if err := j.Start(); err != nil {
		j.t.Fatal(err)
	}
	_ = inheritedEnd.Close()
}

// startStreaming starts the job with its output to be read by readExpectedLines.
func (j *testJob) startStreaming() {
	j.t.Helper()
	r, w := j.newPipe()
	j.Stdout, j.lines = w, bufio.NewScanner(r)
	j.start()
	_ = w.Close()
}

// readExpectedLines reads count lines of output, which must all be expected.
func (j *testJob) readExpectedLines(count int, expected any) {
	j.t.Helper()
	for range count {
		if !j.lines.Scan() || j.lines.Text() != fmt.Sprint(expected) {
			j.t.Fatalf("the job printed %q, expected %q", j.lines.Text(), fmt.Sprint(expected))
		}
	}
}

func (j *testJob) signal(sig os.Signal) {
	j.t.Helper()
	if err := j.Process.Signal(sig); err != nil {
		j.t.Fatal(err)
	}
}

func (j *testJob) wait() jobResult {
	j.t.Helper()
	_ = j.Wait() // the status is in ProcessState
	got := jobResult{j.ProcessState.ExitCode(), j.stdout.String(), j.stderr.String()}
	_ = j.livenessPipe.SetReadDeadline(time.Now().Add(cleanupTimeout))
	if _, err := io.ReadAll(j.livenessPipe); err != nil {
		j.t.Errorf("a process outlived the launcher (%v): %v", err, got)
	}
	_ = j.livenessPipe.Close()
	if files := requireValue(os.ReadDir(j.tmp)); len(files) > 0 {
		j.t.Errorf("the job left files: %v", files)
	}
	return got
}

func (j *testJob) run() jobResult {
	j.t.Helper()
	j.start()
	return j.wait()
}

func (r jobResult) String() string {
	return fmt.Sprintf("status %d\nstdout: %.2000s\nstderr: %.2000s", r.status, r.stdout, r.stderr)
}

// sortedLines returns standard output's lines, which ranks write in any order.
func (r jobResult) getSortedLines() []string {
	return slices.Sorted(strings.SplitSeq(strings.TrimSuffix(r.stdout, "\n"), "\n"))
}

// expectLines checks for success and exactly these lines of output, in any order.
func (r jobResult) expectLines(t *testing.T, expected ...string) {
	t.Helper()
	if r.status != 0 || !slices.Equal(r.getSortedLines(), slices.Sorted(slices.Values(expected))) {
		t.Fatalf("expected success with the lines %q, got %v", expected, r)
	}
}

// expectFailure checks the status, and that standard error has each phrase.
func (r jobResult) expectFailure(t *testing.T, status int, phrases ...string) {
	t.Helper()
	missing := func(phrase string) bool { return !strings.Contains(r.stderr, phrase) }
	if r.status != status || slices.ContainsFunc(phrases, missing) {
		t.Fatalf("expected status %d and an error with %q, got %v", status, phrases, r)
	}
}

// formatRankFailure returns the launcher's message for a failed rank.
func formatRankFailure(rank int, cause string) string {
	return fmt.Sprintf("weft: rank %d on %s %s", rank, requireValue(os.Hostname()), cause)
}
