// Compare benchmarks weft against Open MPI, UCX, MPICH and net/rpc, and prints the speedup of
// each benchmark case. See bench/README.md.
//
// It installs and builds what it needs, then re-executes itself on two CPUs in a
// network namespace that has only loopback, where all runs take place.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"
)

// binariesVariable names the directory of built programs. It is set only inside the namespace.
const binariesVariable = "WEFT_COMPARE_PROGRAMS"

type options struct {
	transports []string
	benchmarks []string
	sizes      []int
	ranks      []int
	repeats    int
	timeout    time.Duration
	within     time.Duration
	json       bool
}

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := newCommand().ExecuteContext(ctx)
	stop()
	if err == nil {
		return
	}
	if !errors.Is(err, errReported) {
		fmt.Fprintln(os.Stderr, "compare:", err)
	}
	os.Exit(1)
}

var errReported = errors.New("the cause is already printed")

func newCommand() *cobra.Command {
	var opts options
	cmd := &cobra.Command{
		Use:   "compare",
		Short: "Benchmark weft against Open MPI, UCX, MPICH and net/rpc",
		Example: `  go run ./bench/compare
  go run ./bench/compare --transport shm --cells pingpong,heat --sizes 8`,
		Args:          cobra.NoArgs,
		SilenceUsage:  true,
		SilenceErrors: true,
		RunE:          func(cmd *cobra.Command, _ []string) error { return run(cmd.Context(), opts) },
	}
	flags := cmd.Flags()
	flags.StringSliceVar(&opts.transports, "transport", defaultTransports,
		"transports to compare on; tls has only the service cases, and ofi only those of MPICH")
	flags.StringSliceVar(&opts.benchmarks, "cells", nil,
		"benchmark cases to run (default all but the extra ones of bench/README.md): "+strings.Join(benchmarkNames(), ", "))
	flags.IntSliceVar(&opts.sizes, "sizes", nil,
		"message sizes in bytes (default 8 B, 1 KiB, 64 KiB, 1 MiB, 16 MiB, and sizes between those)")
	flags.IntSliceVar(&opts.ranks, "ranks", nil, "rank counts for the collectives, halos and cases with many peers (default their own)")
	flags.IntVar(&opts.repeats, "repeats", 3, "runs of each library in each case, all in one placement")
	flags.DurationVar(&opts.within, "within", 18*time.Minute, "start no run after this long, and report the results so far")
	flags.DurationVar(&opts.timeout, "timeout", time.Minute, "timeout for one run")
	flags.BoolVar(&opts.json, "json", false, "print JSON, with every run")
	cmd.AddCommand(newPublishCommand())
	cmd.CompletionOptions.DisableDefaultCmd = true
	return cmd
}

func run(ctx context.Context, opts options) error {
	tasks, err := plan(opts)
	if err != nil {
		return err
	}
	environ, err := newEnvironment(os.Getenv(binariesVariable), opts.timeout)
	if err != nil {
		return err
	}
	if environ.binaryDirectory == "" {
		return buildAndEnterNamespace(ctx, environ, tasks)
	}
	if err := enableLoopback(); err != nil {
		return err
	}
	rows, err := measureAll(ctx, environ, tasks, opts)
	if err != nil {
		return err
	}
	report := newReport(rows, environ.describe())
	if opts.json {
		return errors.Join(report.writeJSON(os.Stdout), report.failure())
	}
	return errors.Join(report.writeTable(os.Stdout), report.failure())
}

func buildAndEnterNamespace(ctx context.Context, environ environment, tasks []task) (err error) {
	namespace, err := namespaceAttributes()
	if err != nil {
		return err
	}
	if environ.binaryDirectory, err = os.MkdirTemp("", "weft-compare-"); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(environ.binaryDirectory)) }()
	if err := environ.install(ctx); err != nil {
		return err
	}
	if err := environ.build(ctx, tasks); err != nil {
		return err
	}
	self, err := os.Executable()
	if err != nil {
		return err
	}
	child := newProcess(ctx, []string{binariesVariable + "=" + environ.binaryDirectory}, append([]string{self}, os.Args[1:]...)...)
	child.Stdout, child.Stderr, child.SysProcAttr = os.Stdout, os.Stderr, namespace
	child.WaitDelay = 0 // it needs time to stop its own jobs
	if err := startOnTwoCPUs(child); err != nil {
		return fmt.Errorf("entering a network namespace on CPUs 0 and 1: %w", err)
	}
	err = child.Wait()
	if exit, ok := errors.AsType[*exec.ExitError](err); ok && exit.ExitCode() == 1 {
		return errReported
	}
	return err
}
