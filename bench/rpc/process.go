package main

import (
	"context"
	"encoding/gob"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"time"
)

// A process is the coordinator's end of a worker.
type process struct {
	role    string
	cmd     *exec.Cmd
	input   io.Closer
	encoder *gob.Encoder
	decoder *gob.Decoder
	stderr  strings.Builder
	timeout time.Duration
}

// startWorker starts a worker, and waits until it is ready. The caller must stop it, even after an error.
func startWorker(ctx context.Context, role string, t task, timeout time.Duration) (p *process, serverAddress string, err error) {
	self, err := os.Executable()
	if err != nil {
		return nil, "", err
	}
	p = &process{role: role, cmd: exec.CommandContext(ctx, self), timeout: timeout}
	p.cmd.Env, p.cmd.Stderr = append(os.Environ(), workerVariable+"=1"), &p.stderr
	input, inputErr := p.cmd.StdinPipe()
	output, outputErr := p.cmd.StdoutPipe()
	if err := errors.Join(inputErr, outputErr); err != nil {
		return nil, "", err
	}
	p.input, p.encoder, p.decoder = input, gob.NewEncoder(input), gob.NewDecoder(output)
	if err := p.cmd.Start(); err != nil {
		return nil, "", err
	}
	result, err := p.exchange(t)
	return p, result.ServerAddress, err
}

// startTimer ends the worker after the timeout with SIGQUIT, which makes it print its goroutines' stacks.
func (p *process) startTimer() *time.Timer {
	return time.AfterFunc(p.timeout, func() {
		_ = p.cmd.Process.Signal(syscall.SIGQUIT) // it may have exited
	})
}

// exchange sends a task or a command, and waits for the reply. If the worker has failed, stop returns the cause.
func (p *process) exchange(message any) (result reply, err error) {
	timer := p.startTimer()
	err = p.encoder.Encode(message)
	if err == nil {
		err = p.decoder.Decode(&result)
	}
	if !timer.Stop() {
		return reply{}, fmt.Errorf("the %s exceeded the timeout of %v", p.role, p.timeout)
	}
	if err != nil {
		return reply{}, fmt.Errorf("the %s did not reply: %w", p.role, err)
	}
	return result, nil
}

// stop waits for the worker to exit. It does nothing to nil.
func (p *process) stop() error {
	if p == nil {
		return nil
	}
	defer p.startTimer().Stop()
	if err := errors.Join(p.input.Close(), p.cmd.Wait()); err != nil {
		return fmt.Errorf("the %s: %w: %.8000s", p.role, err, strings.TrimSpace(p.stderr.String()))
	}
	return nil
}
