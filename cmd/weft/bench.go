package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"runtime/pprof"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/weft/weft"
	"github.com/weft/weft/cuda"
	"github.com/weft/weft/internal/bench"
	"github.com/weft/weft/internal/bootstrap"
	"github.com/weft/weft/internal/launch"
	"github.com/weft/weft/ofi"
	"github.com/weft/weft/pmix"
	"github.com/weft/weft/rdma"
)

type benchFlags struct {
	launchFlags
	names           []string
	sizes           []int
	goroutineCounts []int
	printer         bench.Printer
	round           time.Duration
	profile         string
	device          deviceFlag
	joinOnly        bool
	hasHeading      bool
}

func newBenchCommand() *cobra.Command {
	var f benchFlags
	cmd := &cobra.Command{
		Use:   "bench [flags]",
		Short: "Time the library's operations",
		Long: `Time the library's operations, on 2 ranks unless -n or a launcher says otherwise.

Each time is the median of five rounds, on the slowest rank. In the ping-pong
cases an operation is one message, half of a round trip.

Benchmark cases: ` + strings.Join(bench.GridNames(), ", ") + `

These cover the rest of the API. They run only when named, or all together as "` + bench.Calls + `":
` + strings.Join(bench.CallNames(), ", ") + `

These cover many goroutines or peers, and are together "` + bench.Scaling + `". The ranks of the
service cases are not bound to CPUs, unless --bind is given:
` + strings.Join(bench.ScalingNames(), ", ") + `

These compare layouts with packing by hand, for runs of 1, 8 and 512 words:
` + strings.Join(bench.LayoutNames(), ", ") + `

These are a 3-D halo exchange, whose size is that of a face. They run only when named:
` + strings.Join(bench.HaloNames(), ", ") + `

With -D cuda the cases are these, in GPU memory and up to 256 MiB. The first four
are baselines: the driver's copy and wait within a GPU, to it and from it, and a
put between slices in host memory.
` + strings.Join(bench.DeviceNames(), ", "),
		Example: `  weft bench
  weft bench --transport tcp --cells pingpong,stream --sizes 8,1024 --json
  weft bench --cells calls --sizes 8,65536 --round 2ms
  weft bench --cells service --sizes 64 --goroutines 1,64,1000
  weft bench -n 8 --transport tcp --cells single-post,fanout-post
  weft bench -D cuda --cells driver-copy,put`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return f.run(cmd) },
	}
	f.register(cmd)
	flags := cmd.Flags()
	flags.StringSliceVar(&f.names, "cells", nil, "run only the benchmark cases `A,B` (default the first list)")
	flags.IntSliceVar(&f.sizes, "sizes", bench.DefaultSizes(), "message sizes in `BYTES`, multiples of 8")
	flags.IntSliceVar(&f.goroutineCounts, "goroutines", nil, "goroutine `COUNTS` for the cases that have one (default their own)")
	f.device.register(flags)
	flags.DurationVar(&f.round, "round", bench.RoundTime, "the minimum `TIME` of a round")
	flags.BoolVar(&f.printer.JSON, "json", false, "print one JSON object per line")
	flags.StringVar(&f.profile, "cpuprofile", "", "write rank 0's CPU profile to `FILE`, and rank R's to FILE.R")
	flags.BoolVar(&f.joinOnly, bench.JoinOnlyFlag, false, "only join, pass a barrier and close")
	flags.Lookup(bench.JoinOnlyFlag).Hidden = true
	flags.BoolVar(&f.hasHeading, "heading", true, "print the heading of the table")
	flags.Lookup("heading").Hidden = true
	return cmd
}

func (f *benchFlags) run(cmd *cobra.Command) error {
	f.printer.Output = cmd.OutOrStdout()
	if !cmd.Flags().Changed("sizes") {
		f.sizes = nil
	}
	if f.round < 0 {
		return usageError{fmt.Errorf("--round is %v, but must not be negative", f.round)}
	}
	planner := bench.Plan
	if f.device {
		planner = bench.PlanOnDevices
	}
	plan, err := planner(f.names, f.sizes)
	if err == nil {
		plan, err = bench.WithGoroutines(plan, f.goroutineCounts)
	}
	if err != nil {
		return usageError{err}
	}
	var inJob, startups []bench.Case
	for _, c := range plan {
		if c.Benchmark == bench.Startup {
			startups = append(startups, c)
		} else {
			inJob = append(inJob, c)
		}
	}
	if len(inJob) == 0 && f.profile != "" {
		return usageError{errors.New("--cpuprofile would write nothing: the startup case is not profiled")}
	}
	isRank := f.joinOnly || !f.requested() && bootstrap.Launched()
	if len(f.spec.Hosts) > 0 {
		if slices.Contains(f.names, bench.Startup) {
			return usageError{errors.New("the startup case runs on this host only, so it takes no hosts")}
		}
		startups = nil
	}
	if !isRank {
		return f.launchAll(cmd, inJob, startups)
	}
	if slices.Contains(f.names, bench.Startup) {
		return usageError{errors.New("the startup case times the launcher, so it cannot run under one: run weft bench directly")}
	}
	weft.Main(func(ctx context.Context, world *weft.Team) error {
		if f.joinOnly {
			return world.Barrier(ctx)
		}
		return f.runRank(ctx, world, inJob)
	}, weft.WithTransport(f.transport), ofi.Transport(), rdma.Transport(), cuda.Memory(), pmix.Bootstrap())
	return nil
}

// launchAll runs the cases that are timed inside a job, and then the start-up cases.
func (f *benchFlags) launchAll(cmd *cobra.Command, inJob, startups []bench.Case) error {
	if !f.requested() {
		f.program.Ranks = 2
	}
	if f.program.Ranks < 2 {
		return usageError{fmt.Errorf("-n is %d, but the benchmarks need at least 2 ranks", f.program.Ranks)}
	}
	self, err := launch.FindOwnExecutable()
	if err != nil {
		return err
	}
	if len(inJob) > 0 {
		err = f.launchJobs(cmd, inJob)
	} else {
		err = f.printer.PrintHeading()
	}
	if err != nil {
		return err
	}
	for _, c := range startups {
		result, err := bench.RunStartup(cmd.Context(), c, self, f.transport)
		if err != nil {
			return err
		}
		if err := f.printer.Print(result); err != nil {
			return err
		}
	}
	return nil
}

// launchJobs runs the cases in one job, or in two if only some of them need unbound ranks.
func (f *benchFlags) launchJobs(cmd *cobra.Command, cases []bench.Case) error {
	bound := slices.DeleteFunc(slices.Clone(cases), bench.Case.IsService)
	if cmd.Flags().Changed("bind") || len(bound) == len(cases) {
		return f.launchSelf(cmd, f.rankArgs(cases))
	}
	if len(bound) > 0 {
		if f.profile != "" {
			return usageError{errors.New("--cpuprofile covers one job, but the service cases run in their own: give --bind")}
		}
		if err := f.launchSelf(cmd, f.rankArgs(bound)); err != nil {
			return err
		}
		f.hasHeading = false
	}
	f.spec.Bind = launch.BindNone
	return f.launchSelf(cmd, f.rankArgs(slices.DeleteFunc(cases, func(c bench.Case) bool { return !c.IsService() })))
}

// rankArgs returns the arguments that make a rank run the cases.
func (f *benchFlags) rankArgs(cases []bench.Case) []string {
	args := []string{"bench", "--json=" + strconv.FormatBool(f.printer.JSON), "--cpuprofile=" + f.profile,
		"--round=" + f.round.String(), "--device=" + f.device.String(), "--heading=" + strconv.FormatBool(f.hasHeading)}
	for _, c := range cases {
		args = append(args, "--cells="+c.Benchmark)
	}
	for _, size := range f.sizes {
		args = append(args, "--sizes="+strconv.Itoa(size))
	}
	for _, count := range f.goroutineCounts {
		args = append(args, "--goroutines="+strconv.Itoa(count))
	}
	return args
}

func (f *benchFlags) runRank(ctx context.Context, world *weft.Team, cases []bench.Case) (err error) {
	if f.profile != "" {
		stop, startErr := startProfile(f.profile, world.Rank())
		if startErr != nil {
			return fmt.Errorf("--cpuprofile: %w", startErr)
		}
		defer func() { err = errors.Join(err, stop()) }()
	}
	run := bench.Run
	if f.device {
		index, err := chooseGPU(ctx, world)
		if err != nil {
			return err
		}
		run = bench.Device{Kind: getGPUOpener(), Index: index}.Run
	}
	if world.Rank() == 0 && f.hasHeading {
		if err := f.printer.PrintHeading(); err != nil {
			return err
		}
	}
	return run(ctx, world, cases, f.round, f.printer.Print)
}

func startProfile(path string, rank int) (stop func() error, err error) {
	if rank > 0 {
		path += "." + strconv.Itoa(rank)
	}
	file, err := os.Create(path)
	if err != nil {
		return nil, err
	}
	if err := pprof.StartCPUProfile(file); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return func() error {
		pprof.StopCPUProfile()
		return file.Close()
	}, nil
}
