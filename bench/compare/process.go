package main

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"time"
)

// tuningVariable matches the inherited variables that would change a library's settings.
var tuningVariable = regexp.MustCompile(`^(UCX|UCC|OMPI|PRTE|PMIX|PMI|FI|MPIR|MPICH|HYDRA|WEFT)_`)

// newProcess returns a command that runs with the variables env added. When ctx
// ends it gets SIGTERM, so that a launcher can end its ranks, and SIGKILL later.
func newProcess(ctx context.Context, env []string, argv ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, argv[0], argv[1:]...)
	cmd.Env = append(slices.DeleteFunc(os.Environ(), tuningVariable.MatchString), env...)
	cmd.Cancel = func() error { return cmd.Process.Signal(syscall.SIGTERM) }
	cmd.WaitDelay = 5 * time.Second
	return cmd
}

// runProcess runs a command and returns its standard output.
func runProcess(ctx context.Context, env []string, argv ...string) (string, error) {
	var stdout, stderr bytes.Buffer
	cmd := newProcess(ctx, env, argv...)
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	if err := cmd.Run(); err != nil {
		if ctx.Err() != nil {
			err = context.Cause(ctx)
		}
		return "", newProgramError(argv[0], err, stdout.String()+stderr.String())
	}
	return stdout.String(), nil
}

// newProgramError wraps a program's failure with the beginning of its output.
func newProgramError(program string, err error, printed string) error {
	printed = strings.TrimSpace(printed)
	if printed == "" {
		return fmt.Errorf("%s: %w", filepath.Base(program), err)
	}
	return fmt.Errorf("%s: %w: %.2000s", filepath.Base(program), err, printed)
}

// measureWallTime returns the nanoseconds from a command's start to its exit.
func measureWallTime(ctx context.Context, env []string, argv ...string) (float64, error) {
	start := time.Now()
	_, err := runProcess(ctx, env, argv...)
	return float64(time.Since(start)), err
}
