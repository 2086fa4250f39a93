package bench

import (
	"context"
	"fmt"
	"os/exec"
	"strconv"
	"time"
)

// Startup is the benchmark that times a whole job, from the start of its launcher to
// the launcher's exit. The ranks join, pass one barrier and close.
const Startup = "startup"

// JoinOnlyFlag is the flag of "weft bench" that makes it a rank of such a job.
const JoinOnlyFlag = "join-only"

// startupCommand returns the command line of such a job, given the path of the
// weft command. An empty transport means the default.
func startupCommand(executable string, ranks int, transport string) []string {
	argv := []string{executable, "run", "-n", strconv.Itoa(ranks)}
	if transport != "" {
		argv = append(argv, "--transport", transport)
	}
	return append(argv, executable, "bench", "--"+JoinOnlyFlag)
}

// RunStartup times a case of [Startup]: the median of five jobs.
func RunStartup(ctx context.Context, c Case, executable, transport string) (Result, error) {
	argv := startupCommand(executable, c.Ranks, transport)
	elapsed, err := medianOfRounds(func() (time.Duration, error) {
		start := time.Now()
		if output, err := exec.CommandContext(ctx, argv[0], argv[1:]...).CombinedOutput(); err != nil {
			return 0, fmt.Errorf("start-up of %d ranks: %w\n%s", c.Ranks, err, output)
		}
		return time.Since(start), nil
	})
	return Result{Case: c, Nanoseconds: float64(elapsed)}, err
}
