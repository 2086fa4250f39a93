package faults

import (
	"bufio"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/weft/weft"
)

// withFlags adds flags of weft run to a job's command.
func withFlags(cmd *exec.Cmd, flags ...string) *exec.Cmd {
	cmd.Args = slices.Insert(cmd.Args, 2, flags...)
	return cmd
}

// waitForStallReport requests stall reports from the launcher of a hung job, until one matches expected.
func waitForStallReport(t *testing.T, cmd *exec.Cmd, expected string) {
	output, err := cmd.StdoutPipe()
	cmd.Stderr = cmd.Stdout
	if errors.Join(err, cmd.Start()) != nil {
		t.Fatal("the job did not start")
	}
	defer func() {
		_ = cmd.Process.Signal(syscall.SIGTERM)
		_, _ = io.Copy(io.Discard, output)
		_ = cmd.Wait()
	}()
	var report string
	for lines := bufio.NewScanner(output); lines.Scan(); {
		line := lines.Text()
		if line == "weft: stall report" {
			report = ""
			continue
		}
		report += line + "\n"
		if regexp.MustCompile(expected).MatchString(report) {
			return
		}
		if line == "ready" || strings.HasPrefix(line, "weft: ") {
			time.Sleep(10 * time.Millisecond)
			_ = cmd.Process.Signal(syscall.SIGUSR1)
		}
	}
	t.Errorf("no report matched %s; the last was\n%s", expected, report)
}

func printReady(world *weft.Team) {
	if world.Rank() == 0 {
		fmt.Println("ready")
	}
}

func TestStallReportNamesACycle(t *testing.T) {
	t.Parallel()
	cmd := job{ranks: 4, transport: "auto"}.newCommand(t, func(ctx context.Context, world *weft.Team) error {
		printReady(world)
		_, err := weft.Recv[byte](ctx, world.Peer(world.Rank()%3+1), 7, nil)
		return err
	})
	waitForStallReport(t, cmd, `(?s)ranks 0, 3:\n +has waited \S+ in Recv at stall_report_test.go:\d+ for a message with tag 7, from rank 1\n`+
		`.*deadlock: .*: 1 -> 2 -> 3 -> 1\n`)
}

func TestStallReportNamesTheRankMissingFromACollective(t *testing.T) {
	t.Parallel()
	forEachTransport(t, func(t *testing.T, transport string) {
		cmd := job{ranks: 5, transport: transport}.newCommand(t, func(ctx context.Context, world *weft.Team) (err error) {
			printReady(world)
			for call := 0; err == nil; call++ {
				if call == 100 && world.Rank() == 3 {
					time.Sleep(jobTimeout)
				}
				err = world.Barrier(ctx)
			}
			return err
		})
		waitForStallReport(t, cmd, `missing: rank 3, needed by ranks 0-2, 4; it is not waiting in weft, at stall_report_test.go:\d+`)
	})
}

func TestStallReportNamesTheRankMissingFromAnExchange(t *testing.T) {
	t.Parallel()
	forEachTransport(t, func(t *testing.T, transport string) {
		cmd := job{ranks: 2, transport: transport}.newCommand(t, func(ctx context.Context, world *weft.Team) error {
			peer := world.Peer(1 - world.Rank())
			exchange, err := weft.NewExchange(ctx, world,
				weft.SendPart(peer, []int{1}, weft.Layout{}), weft.RecvPart(peer, []int{0}, weft.Layout{}))
			if err != nil {
				return err
			}
			printReady(world)
			if world.Rank() == 1 {
				time.Sleep(jobTimeout)
			}
			exchange.Start()
			return exchange.Wait(ctx)
		})
		waitForStallReport(t, cmd, `(?s)in Exchange.Wait at stall_report_test.go:\d+ .*missing: rank 1, needed by rank 0`)
	})
}

func TestStallReportNamesAStoppedRank(t *testing.T) {
	t.Parallel()
	cmd := job{ranks: 2, transport: "auto"}.newCommand(t, func(_ context.Context, world *weft.Team) error {
		printReady(world)
		if world.Rank() == 1 {
			// Another thread may take the signal, so this one must not go on to close.
			defer time.Sleep(jobTimeout)
			return syscall.Kill(os.Getpid(), syscall.SIGSTOP)
		}
		return nil
	})
	waitForStallReport(t, cmd, `(?s)in Endpoint.Close .*missing: rank 1, needed by rank 0; it does not respond`)
}

func TestTimeoutNamesTheRankThatHasNotJoined(t *testing.T) {
	t.Parallel()
	// Rank 0 speaks PMI from the shell, and is waiting long before the timeout.
	script := `[ $PMI_RANK = 1 ] || printf 'cmd=init pmi_version=1\ncmd=barrier_in\n' >&8; exec sleep 100`
	out, err := newWeftCommand(t, "run", "-n", "2", "--timeout", "1s", "sh", "-c", script).CombinedOutput()
	if err == nil {
		t.Error("the job succeeded")
	}
	expectLines(t, string(out), "weft: missing: rank 1, needed by rank 0; it has not joined the job", "weft: the job exceeded --timeout 1s")
}

func TestARankCanRequestAStallReport(t *testing.T) {
	t.Parallel()
	job{ranks: 2, transport: "auto"}.run(t, func(ctx context.Context, world *weft.Team) (err error) {
		if world.Rank() == 0 {
			for report := ""; err == nil && !strings.Contains(report, "missing: rank 0, needed by rank 1"); {
				report, err = world.Endpoint().StallReport(ctx)
			}
		}
		return errors.Join(err, world.Barrier(ctx))
	})
}

type traceEvent struct {
	Name string
	Time float64 `json:"ts"`
	Flow string  `json:"bind_id"`
	Args map[string]any
}

// readTrace returns the events of the trace.json that cmd has written, in order of time.
func readTrace(t *testing.T, cmd *exec.Cmd) []traceEvent {
	var trace struct{ TraceEvents []traceEvent }
	text, err := os.ReadFile(filepath.Join(cmd.Dir, "trace.json"))
	if err := errors.Join(err, json.Unmarshal(text, &trace)); err != nil {
		t.Fatal(err)
	}
	slices.SortFunc(trace.TraceEvents, func(a, b traceEvent) int { return cmp.Compare(a.Time, b.Time) })
	return trace.TraceEvents
}

func TestTraceAndReportCoverAJobThatFails(t *testing.T) {
	t.Parallel()
	const ranks, roundTrips = 3, 20
	cmd := job{ranks: ranks, transport: "auto"}.newCommand(t, func(ctx context.Context, world *weft.Team) error {
		if world.Rank() == 2 {
			return nil
		}
		err := runPingPong(ctx, world, 5, roundTrips, func() { time.Sleep(time.Millisecond) })
		if err != nil || world.Rank() == 0 {
			return err
		}
		// A stall report makes every rank send its events. Rank 0 has recorded its last receive once it waits in Close.
		closing := regexp.MustCompile(`ranks? 0.*:\n +has waited \S+ in Endpoint.Close`)
		for report := ""; err == nil && !closing.MatchString(report); {
			report, err = world.Endpoint().StallReport(ctx)
		}
		return cmp.Or(err, errors.New("intentional failure"))
	})
	if out, err := withFlags(cmd, "--trace", "trace.json", "--report", "report.html").CombinedOutput(); err == nil ||
		!strings.Contains(string(out), "intentional failure") {
		t.Fatalf("the job ended with %v, expected the intentional failure:\n%s", err, out)
	}
	flows, waits := map[string][]string{}, 0
	for _, e := range readTrace(t, cmd) {
		if e.Args["tag"] == 5.0 {
			flows[e.Flow] = append(flows[e.Flow], e.Name)
		} else if e.Name == "Recv" && strings.HasPrefix(fmt.Sprint(e.Args["at"]), "helpers_test.go:") {
			waits++
		}
	}
	for flow, ends := range flows {
		if !slices.Equal(ends, []string{"send message", "receive message"}) {
			t.Errorf("flow %s links %q", flow, ends)
		}
	}
	if len(flows) != 2*roundTrips || waits == 0 {
		t.Errorf("the trace has %d flows and %d waits", len(flows), waits)
	}
	page, _ := os.ReadFile(filepath.Join(cmd.Dir, "report.html"))
	for _, expected := range []string{"0 to 1: 160 B, 20 messages", "1 to 0: 160 B, 20 messages", "It failed: rank 1 on "} {
		if !strings.Contains(string(page), expected) {
			t.Errorf("the report lacks %q", expected)
		}
	}
}

func TestABadTracePathFailsBeforeTheRun(t *testing.T) {
	t.Parallel()
	out, err := newWeftCommand(t, "run", "-n", "1", "--trace", "no/such/trace.json", "echo", "ran").CombinedOutput()
	if err == nil || !strings.HasPrefix(string(out), "weft: --trace: open no/such/trace.json") {
		t.Errorf("%v after\n%s", err, out)
	}
}
