// Command weft launches parallel programs, and checks and measures the library
// that they communicate through.
package main

import (
	"errors"
	"fmt"
	"os"
	"runtime/debug"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/weft/weft/internal/launch"
)

func main() {
	launch.Supervise()
	os.Exit(execute(os.Args[1:]))
}

func newRootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:           "weft",
		Short:         "Launch, check and measure parallel programs",
		Example:       "  weft run -n 4 .\n  weft check -n 4",
		Version:       getVersion(),
		SilenceErrors: true,
		SilenceUsage:  true,
	}
	root.CompletionOptions.HiddenDefaultCmd = true
	root.AddCommand(
		newRunCommand(),
		newInfoCommand(),
		newCheckCommand(),
		newBenchCommand(),
	)
	root.InitDefaultHelpCmd()
	help, _, _ := root.Find([]string{"help"}) // it has just been added
	help.Example = "  weft help run"
	return root
}

func getVersion() string {
	if build, ok := debug.ReadBuildInfo(); ok {
		return build.Main.Version
	}
	return "(unknown version)"
}

// usageError is an invalid command line.
type usageError struct{ error }

// execute runs a command line and returns the exit status.
func execute(args []string) int {
	root := newRootCommand()
	parsed := false
	root.PersistentPreRun = func(*cobra.Command, []string) { parsed = true }

	cmd, err := executeWithMPIFlags(root, args)
	if err == nil {
		return 0
	}
	if job, ok := errors.AsType[*launch.ExitError](err); ok {
		return job.Status
	}
	fmt.Fprintln(os.Stderr, "weft:", strings.TrimPrefix(strings.TrimSpace(err.Error()), "weft: "))
	if parsed && !errors.As(err, new(usageError)) {
		return 1
	}
	fmt.Fprintf(os.Stderr, "See '%s --help'.\n", cmd.CommandPath())
	return 2
}

// executeWithMPIFlags executes root. A command that can start a job accepts the flags of mpirun and mpiexec too.
func executeWithMPIFlags(root *cobra.Command, args []string) (*cobra.Command, error) {
	cmd, _, err := root.Find(args)
	if err != nil || cmd.Flags().Lookup("ranks") == nil {
		root.SetArgs(args)
		return root.ExecuteC()
	}
	translator := newFlagTranslator(cmd)
	start := slices.Index(args, cmd.Name()) + 1
	translated, err := translator.translate(args[start:], cmd.Name() == "run")
	if err != nil {
		return cmd, err
	}
	root.SetArgs(slices.Concat(args[:start], translated))
	if err := root.Execute(); err != nil {
		return cmd, translator.explain(err)
	}
	return cmd, nil
}
