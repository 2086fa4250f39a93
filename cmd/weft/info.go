package main

import (
	"cmp"
	"fmt"
	"io"
	"os"
	"runtime"
	"text/tabwriter"

	"github.com/spf13/cobra"

	"github.com/weft/weft"
	"github.com/weft/weft/internal/arith"
	"github.com/weft/weft/internal/bench"
	"github.com/weft/weft/internal/collective"
	"github.com/weft/weft/internal/config"
	"github.com/weft/weft/internal/engine"
	"github.com/weft/weft/internal/topology"
	"github.com/weft/weft/internal/wire"
	"github.com/weft/weft/internal/wireup"
	"github.com/weft/weft/ofi"
	"github.com/weft/weft/rdma"
)

func newInfoCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "info",
		Short:   "Show the transports, network paths, GPUs, limits and protocols on this host",
		Long:    "Info tests each transport with a connection to itself, and reports why one is unusable.",
		Example: "  weft info",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			w := tabwriter.NewWriter(cmd.OutOrStdout(), 0, 0, 2, ' ', 0)
			printBuild(w)
			settings, err := config.Default()
			if err != nil {
				return err
			}
			ofi.Transport()(&settings)
			rdma.Transport()(&settings)
			printTransports(cmd, w, settings)
			if err := printPaths(w, settings); err != nil {
				return err
			}
			printDevices(w)
			printLimits(w)
			printAlgorithms(w)
			return w.Flush()
		},
	}
}

func printBuild(w io.Writer) {
	fmt.Fprintf(w, "weft %s, wire version %d, %s %s/%s, %d usable CPUs\n",
		getVersion(), wire.Version, runtime.Version(), runtime.GOOS, runtime.GOARCH, topology.CountUsableCPUs())
	fmt.Fprintln(w, "Reduction kernels:", arith.Kernels())
}

func printTransports(cmd *cobra.Command, w io.Writer, settings config.Config) {
	fmt.Fprintln(w, "\nTransports, in the order that auto prefers")
	for _, name := range []string{wireup.SHM, wireup.OFI, wireup.RDMA, wireup.TCP} {
		settings.Transport = name
		if capabilities, err := wireup.ProbeTransport(cmd.Context(), settings); err != nil {
			fmt.Fprintf(w, "  %s\tunusable: %v\n", name, err)
		} else {
			fmt.Fprintf(w, "  %s\tworks; chunk size %s, initial window %s per peer and virtual channel\n",
				name, bench.FormatSize(capabilities.MaxChunkSize), bench.FormatSize(capabilities.InitialWindow))
		}
	}
	if chosen := os.Getenv(config.TransportVariable); chosen != "" {
		fmt.Fprintf(w, "  %s is %q\n", config.TransportVariable, chosen)
	}
}

func printLimits(w io.Writer) {
	fmt.Fprintf(w, `
Limits
  active message header	%s
  payload of Reply or TryPost	%s
  active message payload without HandleInto	%s
  default receive-buffer limit (WithBudget)	%s
  default stall timeout (WithStallLimit)	%v

Protocols for tagged and active messages
  up to %s	short: a single frame
  up to %s	eager: the data follows immediately, in chunks
  longer	rendezvous: the data follows the receiver's clear-to-send
  over %s, between slices from Make	single copy, between cores that share a cache
`, bench.FormatSize(weft.MaxHeader), bench.FormatSize(weft.MaxReply),
		bench.FormatSize(config.DefaultBufferLimit/2), bench.FormatSize(config.DefaultBufferLimit), config.DefaultStallTimeout,
		bench.FormatSize(wire.MaxInline), bench.FormatSize(engine.EagerLimit), bench.FormatSize(engine.SingleCopyThreshold))
}

func printAlgorithms(w io.Writer) {
	fmt.Fprintln(w, "\nCollective algorithms: the first row that matches the team and the vector or block size is used")
	for _, rule := range collective.Rules() {
		size := "any size"
		if rule.UpTo != 0 {
			size = "up to " + bench.FormatSize(rule.UpTo)
		}
		fmt.Fprintf(w, "  %s\t%s\t%s\t%s\n", rule.Collective, cmp.Or(rule.When, "any team"), size, rule.Algorithm)
	}
}
