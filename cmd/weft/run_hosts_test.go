package main

import (
	"crypto/rand"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"testing"
)

// mockRemoteShell replaces ssh. Every host is this one, with an empty environment and a profile that prints a banner.
const mockRemoteShell = `host=$1; shift
case $host in
refusing) echo "Permission denied (publickey)." >&2; exit 255 ;;
unresponsive) exec sleep 120 ;;
bare) cd /; rm -df "$REMOVE" ;;
dropping) rm "$REMOVE" && { echo "kex_exchange_identification: Connection closed by remote host" >&2; exit 255; } ;;
slow) cat "$GATE" ;;
esac
printf 'Welcome to %s' $host
exec env -i HOST=${host%-alias} PATH="${0%/*}:/usr/bin:/bin" TMPDIR="$TMPDIR" "$@"
`

// mockUname gives each mock host its own name.
const mockUname = `#!/bin/sh
[ "$1" = -n ] && exec echo "$HOST"
PATH=/usr/bin:/bin exec uname "$@"
`

// buildMockHostArgs returns the arguments of a job on mock hosts.
func buildMockHostArgs(t *testing.T, flags string, command ...string) []string {
	t.Helper()
	shell := "sh '" + mockShellPath + "'"
	return append(append([]string{"run", "--remote-shell", shell}, strings.Fields(flags)...), command...)
}

func TestRanksAreMappedToHosts(t *testing.T) {
	t.Parallel()
	hostfile := writeFiles(t, "hosts", "a slots=2\r\nb:1\r\n") + "/hosts"
	alternating := writeFiles(t, "hosts", "a:1\nb:1\na:1\n") + "/hosts"
	for flags, expected := range map[string][]string{
		"--host n[1-2] -n 4":                      {"0n1", "1n1", "2n2", "3n2"},
		"--map-by node --hostfile " + hostfile:    {"0a", "1b", "2a"},
		"-H a -H localhost -H refusing -n 2":      {"0a", "1here"},
		"--hostfile " + alternating:               {"0a", "1b", "2a"},
		"--map-by slot --hostfile " + alternating: {"0a", "1a", "2b"},
		"-ppn 2 --hostfile " + alternating:        {"0a", "1a", "2b", "3b"},
		"-x HOST --host a":                        {"0here"},
	} {
		job := newJob(t, buildMockHostArgs(t, flags, "sh", "-c", "echo $PMI_RANK$HOST")...)
		job.Env = append(job.Env, "HOST=here")
		job.run().expectLines(t, expected...)
	}
}

func TestRanksExchangeAddressesAcrossHosts(t *testing.T) {
	t.Parallel()
	runWeft(t, buildMockHostArgs(t, "--host a:2,b:3 --map-by node", rankPath, "exchange")...).expectExchanged(t, 5)
}

func TestRanksKnowIfTheJobSpansHosts(t *testing.T) {
	t.Parallel()
	for flags, expected := range map[string]string{"-n 2": "false", "--host a:2,b -n 2": "false", "--host a,b": "true"} {
		runWeft(t, buildMockHostArgs(t, flags, rankPath, "spans-hosts")...).expectLines(t, expected, expected)
	}
}

func TestRanksGetTheirLocalRankAndSize(t *testing.T) {
	t.Parallel()
	const script = "echo $PMI_RANK:$WEFT_LOCAL_RANK/$WEFT_LOCAL_SIZE"
	runWeft(t, buildMockHostArgs(t, "--map-by node --host a,b -n 3", "sh", "-c", script)...).
		expectLines(t, "0:0/2", "1:0/1", "2:1/2")
}

func TestEachHostBindsItsOwnRanks(t *testing.T) {
	t.Parallel()
	_, singleRank, _ := strings.Cut(runWeft(t, "run", "-n", "1", rankPath, "placement").getSortedLines()[0], " ")
	runWeft(t, buildMockHostArgs(t, "--host a,b,c", rankPath, "placement")...).
		expectLines(t, "0 "+singleRank, "1 "+singleRank, "2 "+singleRank)
}

const specialCharacters = "a b\t'c' \"d\" $HOME `e` \\ ! * ; \n\xff"

func TestArgumentsAndVariablesReachOtherHostsUnchanged(t *testing.T) {
	t.Parallel()
	args := buildMockHostArgs(t, "--host a", "-x", "SET="+specialCharacters,
		"sh", "-c", `printf '<%s>' "$@" "$SET" "$INHERITED" "$PWD"`, "sh", specialCharacters, "", "--")
	job := newJob(t, args...)
	job.Dir = filepath.Join(t.TempDir(), "it's $here")
	if err := os.Mkdir(job.Dir, 0o700); err != nil {
		t.Fatal(err)
	}
	job.Env = append(job.Env, "INHERITED="+specialCharacters, "PWD="+job.Dir)
	if got, expected := job.run(), fmt.Sprintf("<%s><><--><%[1]s><%[1]s><%s>", specialCharacters, job.Dir); got.stdout != expected {
		t.Errorf("expected %q, got %v", expected, got)
	}
}

func TestStreamsCrossHostsExactly(t *testing.T) {
	t.Parallel()
	expected := make([]byte, 3<<20)
	requireValue(rand.Read(expected))
	job := newJob(t, buildMockHostArgs(t, "--host a,b", "cat")...)
	job.Stdin = strings.NewReader(string(expected))
	if got := job.run(); got.status != 0 || got.stdout != string(expected) {
		t.Errorf("%d bytes in, %d different bytes out, status %d", len(expected), len(got.stdout), got.status)
	}
}

func TestRemoteJobConsumesOnlyTheInputThatRankZeroReads(t *testing.T) {
	t.Parallel()
	inputPath := writeFiles(t, "input", "1\n2\n3\n4\n") + "/input"
	scripts := []string{`while read line; do "$@"; done <"$0"`}
	if runtime.GOOS == "linux" {
		scripts = append(scripts, `cat "$0" | while read line; do "$@"; done`)
	}
	for _, script := range scripts {
		for program, expected := range map[string][]string{"echo x": {"x", "x", "x", "x"}, "read n; echo $n": {"2", "4"}} {
			args := append([]string{"-c", script, inputPath, weftPath}, buildMockHostArgs(t, "--host a", "sh", "-c", program)...)
			newCommand(t, "sh", args...).run().expectLines(t, expected...)
		}
	}
}

func TestStdinReadErrorFailsTheJob(t *testing.T) {
	t.Parallel()
	directory := requireValue(os.Open(t.TempDir()))
	defer directory.Close() //nolint:errcheck // only read from
	job := newJob(t, buildMockHostArgs(t, "--host a", "cat")...)
	job.Stdin = directory
	job.run().expectFailure(t, 1, "cannot read standard input: is a directory")
}

func TestWeftCopiesItselfToAHostThatLacksIt(t *testing.T) {
	t.Parallel()
	link := filepath.Join(filepath.Dir(weftPath), "weft's link")
	if err := os.Link(weftPath, link); err != nil {
		t.Fatal(err)
	}
	job := newCommand(t, link, buildMockHostArgs(t, "--host bare", "sh", "-c", `ls "$TMPDIR"/*`)...)
	job.Env = append(job.Env, "REMOVE="+link)
	job.run().expectLines(t, "weft")
}

func TestHostsThatCannotStartAreReported(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		flags, program string
		status         int
		expected       string
	}{
		{"--host a,refusing", "echo", 1, "on refusing: the remote shell exited with status 255: Permission denied"},
		{"--host unresponsive --start-timeout 200ms", "echo", 1, "on unresponsive: the host was not ready within 200ms"},
		{"--host a --remote-shell no-such-shell", "echo", 1, "no-such-shell"},
		{"--host a", "no-such-program", 127, "on a: cannot run no-such-program: no such program in PATH"},
		{"--host a", "./missing", 127, "on a: cannot run ./missing: no such file"},
	} {
		got := runWeft(t, buildMockHostArgs(t, c.flags, c.program)...)
		got.expectFailure(t, c.status, c.expected)
		if got.stdout != "" {
			t.Errorf("%s: a rank started: %v", c.flags, got)
		}
	}
}

func TestFirstFailureOnAnyHostIsReported(t *testing.T) {
	t.Parallel()
	const flags = "--host a,b,c"
	for range 5 {
		runWeft(t, buildMockHostArgs(t, flags, rankPath, "cascade")...).expectFailure(t, 3, "rank 2 on c exited with status 3\n")
	}
	runWeft(t, buildMockHostArgs(t, flags, rankPath, "fail", "return")...).expectFailure(t, 1, "rank 2 on c exited without joining")
	runWeft(t, buildMockHostArgs(t, flags, rankPath, "fail", "kill")...).expectFailure(t, 137, "rank 2 on c was killed by SIGKILL")
}

func TestLosingAHostEndsTheJob(t *testing.T) {
	t.Parallel()
	for killCommand, expected := range map[string]string{
		"kill -9 $PPID": "supervisor was killed by SIGKILL",
		"kill $PPID":    "agent received SIGTERM",
	} {
		got := runWeft(t, buildMockHostArgs(t, "--host a,b", "sh", "-c", "sleep 120 & [ $HOST = b ] && "+killCommand+"; wait")...)
		got.expectFailure(t, 1, "rank 1 on b was lost with its host", expected)
	}
}

func TestKeepGoingWhenAHostIsLostJustAfterItsRanks(t *testing.T) {
	t.Parallel()
	const script = `[ $HOST = a ] && exec sleep 0.5; (sleep 0.1; kill -9 $PPID) & kill -9 $$`
	runWeft(t, buildMockHostArgs(t, "--keep-going --host a,b", "sh", "-c", script)...).expectFailure(t, 0, "rank 1 on b was ")
}

func TestSignalsReachEveryHost(t *testing.T) {
	t.Parallel()
	checkSignalForwarding(t, buildMockHostArgs(t, "--host a,b:2", rankPath, "signals")...)

	job := newJob(t, buildMockHostArgs(t, "--host a,b", "sh", "-c", "sleep 120 & echo ready; wait")...)
	job.signalWhenReady(2, syscall.SIGKILL).expectFailure(t, -1)
}

func TestKeepGoing(t *testing.T) {
	t.Parallel()
	for _, flags := range []string{"-n 3", "--host a,b:2"} {
		run := func(command ...string) jobResult {
			return runWeft(t, buildMockHostArgs(t, "--keep-going "+flags, command...)...)
		}

		got := run(rankPath, "survive", "kill")
		got.expectLines(t, "survived", "survived")
		got.expectFailure(t, 0, "rank 0 on ", "SIGKILL (killed); the other ranks continue\n")

		got = run(rankPath, "survive", "exit")
		got.expectFailure(t, 3, "exited with status 3\n")
		if got.stdout != "survived\nsurvived\n" {
			t.Errorf("%s: the other ranks did not continue: %v", flags, got)
		}
		run("sh", "-c", "kill -9 $$").expectFailure(t, 137, "rank 0 ", "rank 1 ", "rank 2 ")
		// The others wait for this rank to join, so they cannot continue.
		run(rankPath, "fail", "kill").expectFailure(t, 137, "SIGKILL (killed)\n")
	}
}
