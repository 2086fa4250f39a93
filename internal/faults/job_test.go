package faults

import (
	"context"
	"flag"
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/weft/weft"
	"github.com/weft/weft/internal/config"
)

// rankVariable is set in a test binary that is a rank.
const rankVariable = "WEFT_FAULTS_RANK"

// jobTimeout is far longer than any job needs: one that reaches it has hung.
const jobTimeout = 3 * time.Minute

// binaryDirectory holds the weft command and the heat example.
var binaryDirectory string

func isRank() bool { return os.Getenv(rankVariable) != "" }

func TestMain(m *testing.M) {
	flag.Parse()
	if isRank() {
		m.Run()
		log.Fatal("this rank's test started no job")
	}
	if binaryDirectory != "" {
		m.Run()
		return
	}
	var err error
	binaryDirectory, err = os.MkdirTemp("", "weft-faults")
	if err != nil {
		log.Fatal(err)
	}
	defer func() { _ = os.RemoveAll(binaryDirectory) }()
	// Linking takes much less time without debug information.
	out, err := exec.Command("go", "build", "-buildvcs=false", "-ldflags=-w", "-o", binaryDirectory,
		"../../cmd/weft", "../../examples/heat").CombinedOutput()
	if err != nil {
		log.Panicf("go build: %v\n%s", err, out)
	}
	m.Run()
}

// scaled returns full, or reduced under -short or the race detector.
func scaled[T any](full, reduced T) T {
	if testing.Short() || raceDetector {
		return reduced
	}
	return full
}

// providerName and providerOptions are set in the builds that test only the transport rdma or ofi.
var (
	providerName    string
	providerOptions []weft.Option
)

func listTransports() []string {
	if providerName != "" {
		return []string{providerName}
	}
	if runtime.GOOS != "linux" {
		return []string{"tcp"}
	}
	return []string{"shm", "tcp"}
}

func forEachTransport(t *testing.T, test func(t *testing.T, transport string)) {
	for _, transport := range listTransports() {
		t.Run(transport, func(t *testing.T) { test(t, transport) })
	}
}

// newWeftCommand returns a weft command that runs in an empty directory.
func newWeftCommand(t *testing.T, args ...string) *exec.Cmd {
	// The test cache sees only what a test opens, and must notice when the programs' sources change.
	_, _ = filepath.Glob("../../[a-z]*/*/*.go")

	ctx, cancel := context.WithTimeout(t.Context(), jobTimeout)
	t.Cleanup(cancel)
	cmd := exec.CommandContext(ctx, filepath.Join(binaryDirectory, "weft"), args...)
	cmd.Dir = t.TempDir()
	// SIGQUIT makes the ranks of a hung job print their stacks.
	cmd.Cancel = func() error { return cmd.Process.Signal(syscall.SIGQUIT) }
	cmd.WaitDelay = 10 * time.Second
	return cmd
}

// requireSuccess runs a command that must exit with status 0, and returns its output.
func requireSuccess(t *testing.T, cmd *exec.Cmd) string {
	t.Helper()
	out, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%v: %v\n%s", cmd, err, out)
	}
	return string(out)
}

type rankFunc = func(ctx context.Context, world *weft.Team) error

// A job is a set of processes that each run a rankFunc. A test or subtest may have only one rankFunc.
type job struct {
	ranks     int
	transport string
	options   []weft.Option
	env       []string
	wrapper   []string // a command that runs each rank, given as its arguments
}

// newCommand returns the command that launches the job. In a rank, it runs rankMain and exits instead.
func (j job) newCommand(t *testing.T, rankMain rankFunc) *exec.Cmd {
	if isRank() {
		// Otherwise the CPUs that the job gets would decide whether slices from Make use single-copy transfers.
		forceSingleCopy := func(c *config.Config) { c.ForceSingleCopy = true }
		weft.Main(rankMain, slices.Concat(j.options, providerOptions, []weft.Option{forceSingleCopy})...)
		os.Exit(0)
	}
	self, err := os.Executable()
	if err != nil {
		t.Fatal(err)
	}
	thisTest := "^" + strings.ReplaceAll(regexp.QuoteMeta(t.Name()), "/", "$/^") + "$"
	cmd := newWeftCommand(t, slices.Concat(
		[]string{"run", "-n", strconv.Itoa(j.ranks), "--transport", j.transport},
		j.wrapper,
		[]string{self, "-test.run=" + thisTest, fmt.Sprint("-test.short=", testing.Short())},
	)...)
	// By default a program under the race detector sleeps for a second as it exits.
	cmd.Env = slices.Concat(os.Environ(), j.env, []string{rankVariable + "=1", "GORACE=atexit_sleep_ms=0 halt_on_error=1"})
	return cmd
}

// run launches the job, which must succeed.
func (j job) run(t *testing.T, rankMain rankFunc) {
	t.Helper()
	out := requireSuccess(t, j.newCommand(t, rankMain))
	if out != "" {
		t.Log(strings.TrimSpace(out))
	}
}

// runPair runs a job of two ranks on each transport.
func runPair(t *testing.T, rankMain func(ctx context.Context, world *weft.Team, other *weft.Peer) error, options ...weft.Option) {
	forEachTransport(t, func(t *testing.T, transport string) {
		job{ranks: 2, transport: transport, options: options}.run(t, func(ctx context.Context, world *weft.Team) error {
			return rankMain(ctx, world, world.Peer(1-world.Rank()))
		})
	})
}
