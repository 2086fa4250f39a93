package main

import (
	"crypto/rand"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
)

// expectExchanged checks the output of "rank exchange", and returns the job's secret in hexadecimal.
func (r jobResult) expectExchanged(t *testing.T, size int) string {
	t.Helper()
	_, secret, _ := strings.Cut(r.getSortedLines()[0], " ")
	var expected []string
	for rank := range size {
		expected = append(expected, fmt.Sprintf("%d/%d %s", rank, size, secret))
	}
	r.expectLines(t, expected...)
	return secret
}

func TestRanksExchangeAddresses(t *testing.T) {
	secrets := map[string]bool{}
	for _, size := range []int{1, 2, 64} {
		secret := runWeft(t, "run", "-np", fmt.Sprint(size), rankPath, "exchange").expectExchanged(t, size)
		if len(secret) != 64 || secrets[secret] {
			t.Errorf("the secret %q is not 32 fresh bytes", secret)
		}
		secrets[secret] = true
	}
}

func TestArgumentsReachTheProgramUntouched(t *testing.T) {
	runWeft(t, "run", "-n", "1", "printf", `<%s>\n`, "-np", "--help", "--", "", "a b", "$HOME;*", "\xff").
		expectLines(t, "<-np>", "<--help>", "<-->", "<>", "<a b>", "<$HOME;*>", "<\xff>")
}

func TestVariablesReachTheRanks(t *testing.T) {
	for flags, expected := range map[string]string{
		"":                                       "outer  tcp",
		"-x A -x B=1,2=3":                        "outer 1,2=3 tcp",
		"-x A=first -x A=second":                 "second  tcp",
		"-x WEFT_TRANSPORT=shm":                  "outer  shm",
		"--transport auto -x WEFT_TRANSPORT=shm": "outer  auto",
	} {
		args := append(strings.Fields("run -n 2 "+flags), "sh", "-c", `echo "$PMI_RANK/$PMI_SIZE $A $B $WEFT_TRANSPORT"`)
		job := newJob(t, args...)
		job.Env = append(job.Env, "A=outer", "B=", "WEFT_TRANSPORT=tcp", "PMI_RANK=7")
		job.run().expectLines(t, "0/2 "+expected, "1/2 "+expected)
	}
}

func TestJobsNest(t *testing.T) {
	got := runWeft(t, "run", "-n", "2", weftPath, "run", "-n", "3", rankPath, "exchange")
	if got.status != 0 || strings.Count(got.stdout, "/3 ") != 6 {
		t.Errorf("expected two jobs of three ranks, got %v", got)
	}
}

func TestOnlyTheRankJoins(t *testing.T) {
	got := runWeft(t, "run", "-n", "2", rankPath, "spawn")
	if got.status != 0 || strings.Count(got.stdout, "is not the launcher's socket") != 2 {
		t.Errorf("expected each rank's child refused and the job to succeed, got %v", got)
	}
	runWeft(t, "run", "-n", "1", "sh", "-c", `"$0" exchange && "$0" exchange`, rankPath).expectFailure(t, 1, "already joined")
}

func TestTasksWithoutACoordinatorFail(t *testing.T) {
	for variable, hint := range map[string]string{
		"SLURM_STEP_NUM_TASKS": "srun --mpi=pmi2",
		"OMPI_COMM_WORLD_SIZE": "weft run",
	} {
		direct, launched := newCommand(t, memberPath, "finish"), newJob(t, "run", "-n", "2", memberPath, "finish")
		direct.Env = append(direct.Env, variable+"=4")
		direct.run().expectFailure(t, 1, variable, "4 tasks", hint)

		launched.Env = append(launched.Env, variable+"=4")
		launched.run().expectLines(t, "ready", "ready")
	}
}

func TestTooFewDescriptors(t *testing.T) {
	limited := func(ranks string) jobResult {
		return newCommand(t, "sh", "-c", `ulimit -n 128 && exec "$@"`, "sh", weftPath, "run", "-n", ranks, "true").run()
	}
	limited("25").expectFailure(t, 1, "needs 132 open files", "limit is 128")
	newCommand(t, "sh", append([]string{"-c", `ulimit -n 128 && exec "$@"`, "sh", weftPath}, buildMockHostArgs(t, "-H n[1-13]", "true")...)...).
		run().expectFailure(t, 1, "the job needs 136 open files")
	limited("24").expectLines(t, "")
}

// writeFiles creates files, given as name, text, name, text, in a new directory.
func writeFiles(t *testing.T, files ...string) string {
	dir := t.TempDir()
	for i := 0; i < len(files); i += 2 {
		if err := os.WriteFile(filepath.Join(dir, files[i]), []byte(files[i+1]), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	return dir
}

func makeExecutable(t *testing.T, path string) {
	if err := os.Chmod(path, 0o755); err != nil {
		t.Fatal(err)
	}
}

func TestProgramsThatCannotRun(t *testing.T) {
	dir := writeFiles(t, "go.mod", "module example.test/m\n", "text", "hello", "garbage", "hello", "crlf", "#!/bin/sh\r\ntrue\r\n")
	makeExecutable(t, dir+"/garbage")
	makeExecutable(t, dir+"/crlf")
	for _, c := range []struct {
		program  string
		status   int
		expected string
	}{
		{"no-such-program", 127, "no such program in PATH"},
		{"./missing", 127, "no such file"},
		{"bin/missing", 127, "no such file"},
		{"garbage", 127, "write ./garbage"},
		{"./text", 126, "permission denied"},
		{"./garbage", 126, `nor a script that starts with "#!": exec format error`},
		{"./crlf", 127, `its interpreter "/bin/sh\r" cannot be run`},
		{".", 1, "no Go files"},
	} {
		job := newJob(t, "run", "-n", "2", c.program)
		job.Dir = dir
		job.run().expectFailure(t, c.status, c.program, c.expected)
	}
}

// newModule returns the directory of a program that no build cache has seen.
func newModule(t *testing.T, body string) string {
	source := fmt.Sprintf("package main\n\nimport \"os\"\n\nvar unique = %q\n\nfunc main() { %s }\n", rand.Text(), body)
	return writeFiles(t, "go.mod", "module example.test/hello\n\ngo 1.27\n", "main.go", source)
}

func TestGoPackage(t *testing.T) {
	t.Parallel()
	// The ranks look for their own file, as a program that runs itself would.
	dir := newModule(t, `self, _ := os.Executable(); _, err := os.Stat(self); println(os.Args[1], err == nil)`)
	for _, c := range []struct{ dir, program string }{{"", dir}, {dir, "example.test/hello"}, {dir, "main.go"}} {
		job := newJob(t, "run", "-n", "2", c.program, "-v")
		job.Dir, job.Stderr = c.dir, job.Stdout
		job.run().expectLines(t, "-v true", "-v true")
	}
	if files := requireValue(os.ReadDir(dir)); len(files) != 2 {
		t.Errorf("building left files in the package: %v", files)
	}
}

func TestGoPackageThatDoesNotCompile(t *testing.T) {
	t.Parallel()
	dir := newModule(t, "os.Exit(undeclared)")
	runWeft(t, "run", "-n", "2", dir).expectFailure(t, 1, "undefined: undeclared", "cannot build the Go package "+dir)
}

func TestSignalDuringBuild(t *testing.T) {
	// A go command that makes a temporary file and never finishes.
	bin := writeFiles(t, "go", "#!/bin/sh\ntouch \"$GOTMPDIR/work\"\necho ready >&3\nsleep 120\n")
	makeExecutable(t, bin+"/go")
	for sig, status := range map[syscall.Signal]int{syscall.SIGINT: 130, syscall.SIGKILL: -1} {
		job := newJob(t, "run", "-n", "2", ".")
		job.Env = append(job.Env, "PATH="+bin+":"+os.Getenv("PATH"))
		job.start()
		requireValue(job.livenessPipe.Read(make([]byte, 16)))
		job.signal(sig)
		job.wait().expectFailure(t, status)
	}
}
