package main

import (
	"cmp"
	"context"
	"errors"
	"io"
	"strings"

	"github.com/spf13/cobra"

	"github.com/weft/weft"
	"github.com/weft/weft/cuda"
	"github.com/weft/weft/internal/check"
	"github.com/weft/weft/ofi"
	"github.com/weft/weft/pmix"
	"github.com/weft/weft/rdma"
)

func newCheckCommand() *cobra.Command {
	var job launchFlags
	var flags checkFlags
	var service serviceFlags
	cmd := &cobra.Command{
		Use:   "check [" + strings.Join(check.Names(), "|") + "] [flags]",
		Short: "Run the acceptance programs, which verify every byte",
		Long: `Run an acceptance program or, with no name, all of them.

  am           active messages: sizes, replies, Retain, gathered payloads, handlers
  am-alltoall  every rank sends active messages to every rank; reports the rate
  segment      creating, binding and publishing segments; put, get and
               active messages
  atomics      every operator on every type; named, it prints each one's latency
  collectives  every collective, from every root, on teams created from ranges
  messages     tagged messages: sizes, matching, probes, truncation, cancellation
  device       with -D cuda: transfers and reductions in GPU memory, which the
               atomics then use too

Each case gets a line, and the last line is "passed" (status 0) or "failed"
(status 1). With -n it starts its own ranks; without, it is one rank of the job
that started it. With --listen and --dial it runs between two processes, which
need the same WEFT_SECRET and the same arguments. The server prints the report.`,
		Example: `  weft check -n 4
  weft check am-alltoall -n 8 --transport tcp --hotspot --reply
  weft check atomics -n 2 -o sum -z all -I 1000
  weft check -n 2 -D cuda
  weft check atomics --listen :7000
  weft check atomics --dial node01:7000`,
		Args: cobra.MatchAll(cobra.MaximumNArgs(1), func(cmd *cobra.Command, _ []string) error {
			return cmd.ValidateFlagGroups() // here, so that conflicting flags are a usage error
		}),
		RunE: func(cmd *cobra.Command, args []string) error {
			config, err := flags.buildConfig(args)
			if err != nil {
				return usageError{err}
			}
			if service.requested() {
				return service.run(cmd, job.transport, config, flags.rankArguments(args))
			}
			if job.requested() {
				return job.launchSelf(cmd, flags.rankArguments(args))
			}
			return runChecksAsRank(cmd.Context(), job.transport, config, cmd.OutOrStdout())
		},
	}
	cmd.Flags().SortFlags = false
	job.register(cmd)
	service.register(cmd)
	flags.register(cmd)
	return cmd
}

func listCheckOptions(transport string) []weft.Option {
	return []weft.Option{weft.WithTransport(transport), ofi.Transport(), rdma.Transport(), cuda.Memory(), pmix.Bootstrap()}
}

func runChecks(ctx context.Context, team *weft.Team, config check.Config, out io.Writer) (err error) {
	if config.Device.Used {
		config.Device.Kind = getGPUOpener()
		if config.Device.Index, err = chooseGPU(ctx, team); err != nil {
			return err
		}
	}
	return check.Run(ctx, team, config, out)
}

func runChecksAsRank(ctx context.Context, transport string, config check.Config, out io.Writer) error {
	world, err := weft.Join(ctx, listCheckOptions(transport)...)
	if err != nil {
		return err
	}
	err = runChecks(ctx, world, config, out)
	if err != nil && !errors.Is(err, check.ErrFailed) {
		return err // without Close, which would wait for ranks that have not seen the error
	}
	// Only rank 0 reports the failure: if another rank exited first, the launcher would truncate the report.
	if world.Rank() != 0 {
		err = nil
	}
	return cmp.Or(err, world.Endpoint().Close(ctx))
}
