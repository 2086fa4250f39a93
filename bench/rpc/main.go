// Rpc benchmarks package rpc and module weftgrpc against other RPC libraries for Go,
// with an echo between two processes. See bench/README.md.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/weft/weft/bench/internal/sockets"
)

type options struct {
	libraries, transports, series []string
	counts, sizes                 []int
	roundCount                    int
	roundTime, timeout            time.Duration
	jsonPath, profileDirectory    string
}

func main() {
	run := runCoordinator
	if os.Getenv(workerVariable) != "" {
		run = runWorker
	}
	if err := run(context.Background()); err != nil {
		fmt.Fprintln(os.Stderr, "bench/rpc:", err)
		os.Exit(1)
	}
}

func runCoordinator(ctx context.Context) error {
	ctx, stop := signal.NotifyContext(ctx, os.Interrupt, syscall.SIGTERM)
	defer stop()
	return newCommand().ExecuteContext(ctx)
}

func newCommand() *cobra.Command {
	var opts options
	cmd := &cobra.Command{
		Use:   "rpc",
		Short: "Benchmark package rpc and module weftgrpc against other RPC libraries",
		Example: `  go run -C bench/rpc . --json results.json
  go run -C bench/rpc . --libraries rpc,grpc --transport shm --cases callers --counts 1,64`,
		Args:          cobra.NoArgs,
		SilenceUsage:  true,
		SilenceErrors: true,
		RunE:          func(cmd *cobra.Command, _ []string) error { return runCases(cmd, opts) },
	}
	flags := cmd.Flags()
	flags.StringSliceVar(&opts.libraries, "libraries", listLibraryNames(), "libraries to run")
	flags.StringSliceVar(&opts.transports, "transport", []string{sockets.SHM, sockets.TCP, sockets.TLS}, "transports to compare on")
	flags.StringSliceVar(&opts.series, "cases", listSeriesNames(), "cases to run")
	flags.IntSliceVar(&opts.counts, "counts", nil, "replaces each case's callers, clients, stream window or requests a second")
	flags.IntSliceVar(&opts.sizes, "sizes", nil, "replaces each case's message sizes, in bytes")
	flags.IntVar(&opts.roundCount, "rounds", 5, "rounds of each library in each case")
	flags.DurationVar(&opts.roundTime, "round", 50*time.Millisecond, "the minimum time of a round")
	flags.DurationVar(&opts.timeout, "timeout", time.Minute, "timeout for connecting, and for each round")
	flags.StringVar(&opts.jsonPath, "json", "", "also save the results to this `FILE`, for publish")
	flags.StringVar(&opts.profileDirectory, "profile", "", "write a CPU profile of each client and server into this `DIRECTORY`")
	cmd.AddCommand(newPublishCommand())
	cmd.CompletionOptions.DisableDefaultCmd = true
	return cmd
}

func runCases(cmd *cobra.Command, opts options) error {
	cases, err := planCases(opts)
	if err != nil {
		return err
	}
	ctx, result := cmd.Context(), report{System: describeSystem()}
	for i, c := range cases {
		start := time.Now()
		measured := measureCase(ctx, c, opts)
		if ctx.Err() != nil {
			break
		}
		result.Rows = append(result.Rows, measured)
		cmd.PrintErrf("[%d/%d] %v: %.1f s\n", i+1, len(cases), c, time.Since(start).Seconds())
	}
	fmt.Fprint(cmd.OutOrStdout(), result.formatMarkdown())
	if opts.jsonPath != "" {
		err = result.save(opts.jsonPath)
	}
	return errors.Join(err, result.joinFailures(), context.Cause(ctx))
}
