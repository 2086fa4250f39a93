package main

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestDroppedLoginIsRetried(t *testing.T) {
	t.Parallel()
	job := newJob(t, buildMockHostArgs(t, "--host a,dropping", "sh", "-c", "echo $HOST")...)
	job.Env = append(job.Env, "REMOVE="+writeFiles(t, "drop", "")+"/drop")
	job.run().expectLines(t, "a", "dropping")
}

func TestTwoNamesOfAHostAreOneHost(t *testing.T) {
	t.Parallel()
	const script = "echo $PMI_RANK:$HOST:$WEFT_LOCAL_RANK/$WEFT_LOCAL_SIZE"
	runWeft(t, buildMockHostArgs(t, "--host a,b,a-alias", "sh", "-c", script)...).
		expectLines(t, "0:a:0/2", "1:b:0/1", "2:a:1/2")
	runWeft(t, buildMockHostArgs(t, "--host a,a-alias", rankPath, "spans-hosts")...).expectLines(t, "false", "false")
}

func TestMissingWorkingDirectoryIsReported(t *testing.T) {
	t.Parallel()
	job := newJob(t, buildMockHostArgs(t, "--host bare", "pwd")...)
	job.Dir = filepath.Join(t.TempDir(), "project")
	if err := os.Mkdir(job.Dir, 0o700); err != nil {
		t.Fatal(err)
	}
	job.Env = append(job.Env, "REMOVE="+job.Dir, "PWD="+job.Dir)
	got := job.run()
	got.expectLines(t, "/")
	got.expectFailure(t, 0, "warning: cannot use the working directory "+job.Dir+" on bare: no such file or directory, so ranks run in /")

	for _, flags := range []string{"-n 1", "--host a"} {
		runWeft(t, buildMockHostArgs(t, flags+" --wdir missing", "true")...).
			expectFailure(t, 1, "cannot use the working directory /", "/missing: no such file")
	}
}

func TestInnerJobInheritsNothingFromAnOuterJob(t *testing.T) {
	t.Parallel()
	outerVariables := []string{
		"PMI_PORT=outer", "PMI_ID=outer", "WEFT_RANK=outer", "WEFT_JOINED=outer", "MPI_LOCALRANKID=outer",
		"OMPI_COMM_WORLD_SIZE=outer", "PMIX_NAMESPACE=outer", "WEFT_LOCAL_SIZE=outer",
	}
	for _, flags := range []string{"-n 1", "--host a,localhost"} {
		job := newJob(t, buildMockHostArgs(t, flags, "env")...)
		job.Env = append(job.Env, outerVariables...)
		if got := job.run(); got.status != 0 || strings.Contains(got.stdout, "=outer\n") {
			t.Errorf("%s: expected none of %q, got %v", flags, outerVariables, got)
		}
	}

	// The outer rank has every CPU, and each inner rank a small share.
	inner := []string{"run", "-n", "8", "sh", "-c", "echo $GOMAXPROCS"}
	runWeft(t, append([]string{"run", "-n", "1", weftPath}, inner...)...).expectLines(t, runWeft(t, inner...).getSortedLines()...)
	runWeft(t, "run", "-n", "1", "-x", "GOMAXPROCS=77", weftPath, "run", "-n", "1", "printenv", "GOMAXPROCS").expectLines(t, "77")

	// MPICH puts its socket on a descriptor that weft does not replace.
	const moveSocket = `exec 5<&8; PMI_FD=5 exec "$@"`
	runWeft(t, "run", "-n", "1", "sh", "-c", moveSocket, "sh", weftPath, "run", "-n", "1", "sh", "-c", "(: <&5) || echo closed").
		expectLines(t, "closed")
}
