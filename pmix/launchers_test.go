//go:build cluster && linux

package pmix_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/weft/weft"
	"github.com/weft/weft/internal/cluster"
	"github.com/weft/weft/pmix"
)

// programs are what the test binary runs as a task. The argument names one.
var programs = map[string]func(){
	"sum":            func() { weft.Main(printSum, pmix.Bootstrap()) },
	"without-option": func() { weft.Main(printSum) },
	"shrink":         func() { weft.Main(shrinkAfterKill, pmix.Bootstrap()) },
	"cancel":         joinWithTimeout,
}

func TestMain(m *testing.M) {
	if program := programs[os.Args[len(os.Args)-1]]; program != nil {
		program()
		return
	}
	cluster.Enter()
	m.Run()
}

// printSum also checks that a signal still reaches Go, and that the rank cannot join again.
func printSum(ctx context.Context, world *weft.Team) error {
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, syscall.SIGTERM)
	sum := []int{world.Rank()}
	if err := errors.Join(weft.Allreduce(ctx, world, sum, sum, weft.Sum), syscall.Kill(os.Getpid(), syscall.SIGTERM)); err != nil {
		return err
	}
	<-signals
	if _, err := weft.Join(ctx, pmix.Bootstrap()); world.Size() > 1 && !strings.Contains(fmt.Sprint(err), "joins its job once") {
		return fmt.Errorf("a second Join returned %v", err) //nolint:errorlint // err may be nil
	}
	host, err := os.Hostname()
	fmt.Printf("%d/%d %s %d\n", world.Rank(), world.Size(), host, sum[0])
	return err
}

func shrinkAfterKill(ctx context.Context, world *weft.Team) error {
	if world.Rank() == 0 {
		if err := world.Barrier(ctx); err != nil {
			return err
		}
		_ = syscall.Kill(os.Getpid(), syscall.SIGKILL)
	}
	for world.Barrier(ctx) == nil { //nolint:revive // until the failure is detected
	}
	survivors, err := world.Shrink(ctx)
	if err != nil {
		return err
	}
	// A launcher that kills the job has done so by the end of this.
	time.Sleep(500 * time.Millisecond)
	return printSum(ctx, survivors)
}

// joinWithTimeout has rank 0 wait for rank 1, which does not join.
func joinWithTimeout() {
	if os.Getenv("PMIX_RANK") != "0" {
		time.Sleep(time.Minute)
	}
	ctx, cancel := context.WithTimeout(context.Background(), 500*time.Millisecond)
	defer cancel()
	_, err := weft.Join(ctx, pmix.Bootstrap())
	fmt.Println("deadline exceeded:", errors.Is(err, context.DeadlineExceeded))
	os.Exit(1)
}

// launch runs a program under a launcher on h, and returns the output of all tasks.
func launch(t *testing.T, h *cluster.Host, launcher, program string) string {
	self, err := os.Executable()
	if err != nil {
		t.Fatal(err)
	}
	args := slices.Concat([]string{"60", "env", "TMPDIR=/run"}, strings.Fields(launcher), []string{self, program})
	output, _ := h.Command("timeout", args...).CombinedOutput()
	return string(output)
}

func expectOutput(t *testing.T, output string, substrings ...string) {
	t.Helper()
	if slices.ContainsFunc(substrings, func(s string) bool { return !strings.Contains(output, s) }) {
		t.Errorf("expected %q in the output:\n%s", substrings, output)
	}
}

// getOpenMPICommand returns a launcher that .ci/cluster has installed.
func getOpenMPICommand(name string) string {
	cache, _ := os.UserCacheDir()
	return filepath.Join(cache, "weft-peers", "openmpi", "bin", name) + " --allow-run-as-root --bind-to none"
}

// hideSystemLibrary makes Debian's libpmix an empty file on hosts.
func hideSystemLibrary(hosts ...*cluster.Host) {
	for _, h := range hosts {
		h.Run("sh", "-c", "mount --bind /dev/null /usr/lib/*/libpmix.so.2")
	}
}

var cyclicSums = []string{"0/4 node0 6\n", "1/4 node1 6\n", "2/4 node0 6\n", "3/4 node1 6\n"}

func TestSlurmPMIxPlugin(t *testing.T) {
	t.Parallel()
	c := cluster.New(t, 2)
	c.StartSlurm()
	const srun = "srun --mpi=pmix -N 2 --ntasks-per-node 2 -m cyclic"
	head := c.Hosts[0]
	expectOutput(t, launch(t, head, srun, "sum"), cyclicSums...)
	expectOutput(t, launch(t, head, srun, "shrink"), "0/3 node1 3\n", "1/3 node0 3\n", "2/3 node1 3\n")
	expectOutput(t, launch(t, head, srun, "without-option"), "pmix.Bootstrap()", "WEFT_SECRET")
	expectOutput(t, launch(t, head, "WEFT_SECRET=0123456789abcdef "+srun, "without-option"), cyclicSums...)
}

func TestOpenMPILaunchers(t *testing.T) {
	t.Parallel()
	c := cluster.New(t, 2)
	c.StartSSH()
	const onTwoHosts = " -n 4 --host node0:2,node1:2 --map-by node"
	head, mpirun, prterun := c.Hosts[0], getOpenMPICommand("mpirun"), getOpenMPICommand("prterun")
	for _, launcher := range []string{mpirun, prterun} {
		expectOutput(t, launch(t, head, launcher+onTwoHosts, "sum"), cyclicSums...)
		expectOutput(t, launch(t, head, launcher+onTwoHosts, "without-option"), "pmix.Bootstrap()")
	}
	expectOutput(t, launch(t, head, prterun+" -n 1", "sum"), "0/1 node0 0\n")
	expectOutput(t, launch(t, head, prterun+onTwoHosts, "cancel"), "deadline exceeded: true")

	// The tasks then find the launcher's own library, which is of another version.
	hideSystemLibrary(c.Hosts...)
	expectOutput(t, launch(t, head, prterun+onTwoHosts+" env -u LD_LIBRARY_PATH timeout 60", "sum"), cyclicSums...)
}

func TestUnusableLibraryOrServerIsAnError(t *testing.T) {
	t.Parallel()
	host := cluster.New(t, 1).Hosts[0]
	const variables = "PMIX_RANK=3 PMIX_NAMESPACE=job"
	expectOutput(t, launch(t, host, variables, "sum"), "PMIx_Init")
	hideSystemLibrary(host)
	expectOutput(t, launch(t, host, variables, "sum"), "cannot load libpmix", "libpmix.so.2")
}
