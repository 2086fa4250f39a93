package main

import (
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestMain(m *testing.M) {
	if os.Getenv(workerVariable) != "" {
		main()
		return
	}
	m.Run()
}

// runCommand returns the standard output.
func runCommand(t *testing.T, args string, paths ...string) (string, error) {
	var output strings.Builder
	cmd := newCommand()
	cmd.SetArgs(append(strings.Fields(args), paths...))
	cmd.SetOut(&output)
	cmd.SetErr(io.Discard)
	err := cmd.ExecuteContext(t.Context())
	return output.String(), err
}

func requireNoError(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func requireError(t *testing.T, err error, expected string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), expected) {
		t.Fatalf("got the error %v, expected one with %q", err, expected)
	}
}

func TestEveryLibraryRunsEveryPattern(t *testing.T) {
	const streamlessLibraryCount = 1
	for args, rowCount := range map[string]int{
		"--cases callers --counts 3 --sizes 70000":                 3,
		"--cases clients,stream --counts 3 --sizes 64":             6,
		"--cases cpu --counts 1000 --transport shm":                1,
		"--cases sizes --sizes 5000000 --transport tcp --counts 1": 1, // over gRPC's default limit
	} {
		path := filepath.Join(t.TempDir(), "results.json")
		output, err := runCommand(t, args+" --rounds 2 --round 0 --json", path)
		requireNoError(t, err)
		var saved report
		requireNoError(t, saved.mergeFile(path))
		if len(saved.Rows) != rowCount || output != saved.formatMarkdown() {
			t.Errorf("%s: saved %d rows, expected %d and this table:\n%s", args, len(saved.Rows), rowCount, output)
		}
		for _, r := range saved.Rows {
			expectedCount := len(libraries)
			if r.Pattern == streamPattern {
				expectedCount -= streamlessLibraryCount
			}
			if len(r.Entries) != expectedCount {
				t.Errorf("%v: got %d libraries, expected %d", r.benchmarkCase, len(r.Entries), expectedCount)
			}
			for _, e := range r.Entries {
				if len(e.RoundTimes) != 2 || e.CallCount < 2 || e.P50 <= 0 || e.P99 < e.P50 {
					t.Errorf("%v: got %+v, expected 2 rounds with latencies", r.benchmarkCase, e)
				}
			}
		}
	}
}

func TestProfilesAreWritten(t *testing.T) {
	directory := filepath.Join(t.TempDir(), "profiles")
	_, err := runCommand(t, "--libraries rpc --transport shm --cases callers --counts 1 --round 0 --profile", directory)
	requireNoError(t, err)
	for _, role := range []string{"client", "server"} {
		profile, err := os.ReadFile(filepath.Join(directory, "rpc-shm-callers-1-64B-"+role+".pprof"))
		if len(profile) == 0 {
			t.Errorf("the %s's profile is empty: %v", role, err)
		}
	}
}

func TestFailedWorkerIsReported(t *testing.T) {
	output, err := runCommand(t, "--libraries netrpc --transport shm --cases callers --counts 1 --round 1h --timeout 200ms")
	requireError(t, err, "netrpc failed in shm, 1 caller, 64 B: the ")
	requireError(t, err, "exceeded the timeout of 200ms")
	if !strings.Contains(output, "| shm | 1 caller | 64 B | failed |") {
		t.Errorf("the table does not show the failure:\n%s", output)
	}
}

func TestInvalidFlagsAreNamed(t *testing.T) {
	for args, expected := range map[string]string{
		"--libraries corba":  `unknown library "corba"`,
		"--transport udp":    `unknown transport "udp"`,
		"--cases pingpong":   `unknown case "pingpong"`,
		"--sizes 0":          "invalid size 0",
		"--sizes 100":        "invalid size 100",
		"--sizes 1073741824": "invalid size 1073741824",
		"--counts 0":         "invalid count 0",
		"--rounds 0":         "invalid --rounds 0",
		"--round -1s":        "invalid --round -1s",
		"--timeout 0":        "invalid --timeout 0s",
	} {
		_, err := runCommand(t, args)
		requireError(t, err, expected)
	}
}
