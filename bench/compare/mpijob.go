package main

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/weft/weft/internal/bench"
)

// requestBytes is REQUEST_BYTES of harness.h.
const requestBytes = 64

// An mpiJob is a C program that runs with --follow, and sleeps between cases.
// Starting one takes longer than a placement lasts, so it is reused for many runs.
type mpiJob struct {
	ranks    int
	cmd      *exec.Cmd
	stop     context.CancelFunc
	requests *os.File
	output   *bufio.Scanner
}

// startMPIJob returns once the job is ready. The job outlives ctx.
func startMPIJob(ctx context.Context, dir string, ranks int, env, argv []string) (*mpiJob, error) {
	requests, err := newFIFO(dir)
	if err != nil {
		return nil, err
	}
	jobCtx, stop := context.WithCancel(context.WithoutCancel(ctx))
	job := &mpiJob{ranks: ranks, stop: stop, requests: requests}
	job.cmd = newProcess(jobCtx, env, append(argv, "--follow", requests.Name())...)
	reader, writer := io.Pipe()
	job.cmd.Stdout, job.cmd.Stderr, job.output = writer, writer, bufio.NewScanner(reader)
	go func() {
		err := job.cmd.Run()
		writer.CloseWithError(errors.Join(errors.New("the job ended"), err))
	}()
	if _, err := job.readUntilReady(ctx); err != nil {
		job.close()
		return nil, err
	}
	return job, nil
}

func newFIFO(parent string) (*os.File, error) {
	dir, err := os.MkdirTemp(parent, "job")
	if err != nil {
		return nil, err
	}
	path := filepath.Join(dir, "requests")
	if err := syscall.Mkfifo(path, 0o600); err != nil {
		return nil, os.NewSyscallError("mkfifo", err)
	}
	return os.OpenFile(path, os.O_RDWR, 0) // opening only to write would wait for a reader
}

// run has the job time one case, and returns what it printed.
func (j *mpiJob) run(ctx context.Context, c bench.Case) (string, error) {
	request := fmt.Appendf(nil, "%-*s", requestBytes, fmt.Sprintf("%s %d %d", c.Benchmark, c.Bytes, c.Goroutines))
	if _, err := j.requests.Write(bytes.Repeat(request, j.ranks)); err != nil {
		return "", err
	}
	return j.readUntilReady(ctx)
}

// readUntilReady returns what the job prints before it next sleeps. It stops the job if ctx ends first.
func (j *mpiJob) readUntilReady(ctx context.Context) (string, error) {
	defer context.AfterFunc(ctx, j.stop)()
	var printed strings.Builder
	for j.output.Scan() {
		if j.output.Text() == "ready" {
			return printed.String(), nil
		}
		fmt.Fprintln(&printed, j.output.Text())
	}
	err := j.output.Err()
	if ctx.Err() != nil {
		err = context.Cause(ctx)
	}
	return "", newProgramError(j.cmd.Path, err, printed.String())
}

// close lets the job finish, stops it if it does not, and waits for its exit.
func (j *mpiJob) close() {
	_ = j.requests.Close() // nothing is buffered
	defer j.stop()
	defer time.AfterFunc(5*time.Second, j.stop).Stop()
	for j.output.Scan() {
		continue // the output ends when the launcher has exited
	}
}
