package faults

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
)

// Each rank count runs on one transport. The build tag long tests every combination.
func TestChecksPass(t *testing.T) {
	t.Parallel()
	transports := listTransports()
	runChecks(t, transports[0], scaled([]int{1, 2, 8}, []int{1})...)
	runChecks(t, transports[len(transports)-1], 3)
}

func runChecks(t *testing.T, transport string, rankCounts ...int) {
	for _, ranks := range rankCounts {
		t.Run(fmt.Sprint(ranks, " ranks on ", transport), func(t *testing.T) {
			out := requireSuccess(t, newWeftCommand(t, "check", "-n", strconv.Itoa(ranks), "--transport", transport))
			expectLines(t, out, fmt.Sprintf("ranks %d, seed ", ranks), "am ", "am-alltoall ", "segment ", "atomics ", "messages ", "passed")
		})
	}
}

func TestMessageChecksPassWhenOversubscribed(t *testing.T) {
	t.Parallel()
	runMessageChecks(t, "9")
}

func runMessageChecks(t *testing.T, ranks string) {
	forEachTransport(t, func(t *testing.T, transport string) {
		for _, check := range [][]string{{"am"}, {"am-alltoall", "--iters", "100"}, {"messages"}} {
			args := append([]string{"check", "-n", ranks, "--transport", transport}, check...)
			expectLines(t, requireSuccess(t, newWeftCommand(t, args...)), check[0]+" ", "passed")
		}
	})
}

func TestCheckFlagsReachTheRanks(t *testing.T) {
	t.Parallel()
	out := requireSuccess(t, newWeftCommand(t, strings.Fields("check am-alltoall -n 3 --seed 12 --iters 100 --hotspot --reply "+
		"--min-size 1 --max-size 9000 --step-size 700 --payload-byte 0xa5 --progress")...))
	expectLines(t, out, "ranks 3, seed 12", " 100%  102 of 102 messages", "passed")
	out = requireSuccess(t, newWeftCommand(t, strings.Fields("check atomics -n 2 -o bxor -z uint128 -I 7 -v -U -m -D host")...))
	expectLines(t, out, `{"class":"updating","op":"bxor","type":"uint128","max_elements":576460752303423487,"iters":7,`, "passed")
}

func TestSegmentFlags(t *testing.T) {
	t.Parallel()
	forEachTransport(t, func(t *testing.T, transport string) {
		for _, flags := range []string{
			"-n 1 --library-seg --page-align", "-n 2 --library-seg --no-page-align",
			"-n 3 --client-seg --page-align", "-n 8 --random-seg",
		} {
			expectLines(t, requireSuccess(t, newWeftCommand(t, strings.Fields("check segment --transport "+transport+" "+flags)...)), "passed")
		}
	})
}

// A shell gives each rank its own fill value, so that each finds the other's payloads wrong.
func TestAFailedCheckExitsWithOne(t *testing.T) {
	t.Parallel()
	cmd := newWeftCommand(t, "run", "-n", "2", "sh", "-c", `exec "$0" check am-alltoall --payload-byte "$PMI_RANK"`,
		filepath.Join(binaryDirectory, "weft"))
	out, err := cmd.Output()
	if exit, ok := errors.AsType[*exec.ExitError](err); !ok || exit.ExitCode() != 1 || !strings.HasSuffix(string(out), "\nfailed\n") {
		t.Errorf("%v after\n%s", err, out)
	}
}

func TestBadCheckArgumentsAreNamed(t *testing.T) {
	t.Parallel()
	for args, expected := range map[string]string{
		"nonesuch":                   `unknown check "nonesuch"`,
		"--iters 0":                  "--iters is 0",
		"--payload-byte 256":         "--payload-byte",
		"--polite --hotspot":         "hotspot polite",
		"--reply --no-reply":         "no-reply reply",
		"messages --iters 100":       "--iters is a flag of am-alltoall",
		"segment -U":                 "--delivery is a flag of atomics, not of segment",
		"atomics -D disk":            "host or cuda",
		"--library-seg --random-seg": "library-seg random-seg] were",
	} {
		out, err := newWeftCommand(t, strings.Fields("check -n 2 "+args)...).CombinedOutput()
		if err == nil || strings.Count(string(out), expected) != 1 {
			t.Errorf("%s: expected %q once, but got %v after\n%s", args, expected, err, out)
		}
	}
}

func TestHeat(t *testing.T) {
	t.Parallel()
	forEachTransport(t, func(t *testing.T, transport string) {
		cmd := newWeftCommand(t, "run", "-n", "4", "--transport", transport, filepath.Join(binaryDirectory, "heat"), "-steps", "500")
		expectLines(t, requireSuccess(t, cmd), "[##########] step", "every cell matches a serial run", "wrote heat.png")
		if _, err := os.Stat(filepath.Join(cmd.Dir, "heat.png")); err != nil {
			t.Error(err)
		}
	})
}

// expectLines checks that some line of out starts with each prefix.
func expectLines(t *testing.T, out string, prefixes ...string) {
	t.Helper()
	for _, prefix := range prefixes {
		if !strings.Contains("\n"+out, "\n"+prefix) {
			t.Errorf("no line starts with %q in\n%s", prefix, out)
		}
	}
}
