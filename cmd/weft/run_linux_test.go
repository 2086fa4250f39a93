package main

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weft/weft/internal/topology"
)

func TestSignalLeavesNoDaemon(t *testing.T) {
	checkTerminationSignals(t, "sh", "-c", `"$0" daemonize; echo ready; exec sleep 120`, rankPath)
}

func TestFullDiskIsAFailure(t *testing.T) {
	job := newJob(t, "run", "-n", "2", "echo", "result")
	full := requireValue(os.OpenFile("/dev/full", os.O_WRONLY, 0))
	defer full.Close() //nolint:errcheck // never written through
	job.Stdout = full
	job.run().expectFailure(t, 1, "no space left")
}

// runWithAffinity runs the placement program under a launcher confined to mask.
func runWithAffinity(t *testing.T, mask []int, flags string) jobResult {
	t.Helper()
	job := newJob(t, append(strings.Fields("run "+flags), rankPath, "placement")...)
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	own := requireValue(topology.GetAffinity())
	if err := topology.BindThread(mask); err != nil {
		t.Fatal(err)
	}
	job.start()
	if err := topology.BindThread(own); err != nil {
		t.Fatal(err)
	}
	return job.wait()
}

func TestOversubscribedRanksGetTimerSlack(t *testing.T) {
	own := strings.TrimSpace(string(requireValue(os.ReadFile("/proc/self/timerslack_ns"))))
	newJob(t, "run", "-n", "1", "cat", "/proc/self/timerslack_ns").run().expectLines(t, own)
	ranks := 3 * topology.CountUsableCPUs()
	newJob(t, "run", "-n", fmt.Sprint(ranks), "cat", "/proc/self/timerslack_ns").run().
		expectLines(t, slices.Repeat([]string{"150000"}, ranks)...)
}

func TestRanksStayInTheMask(t *testing.T) {
	all := requireValue(topology.GetAffinity())
	formatPlacement := func(rank int, mask []int, procs int, oversubscribed bool) string {
		return fmt.Sprint(rank, mask, procs, oversubscribed)
	}

	last := all[len(all)-1:]
	runWithAffinity(t, last, "-n 1").expectLines(t, formatPlacement(0, last, 2, false))
	runWithAffinity(t, last, "-n 2 --bind core").expectLines(t, formatPlacement(0, last, 2, true), formatPlacement(1, last, 2, true))
	runWithAffinity(t, last, "-n 1 -x GOMAXPROCS=7").expectLines(t, formatPlacement(0, last, 7, false))

	// A single rank keeps every CPU, so that two such jobs need not share one.
	runWithAffinity(t, all, "-n 1").expectLines(t, formatPlacement(0, all, topology.CountUsableCPUs()+1, false))

	ends := slices.Compact([]int{all[0], all[len(all)-1]})
	low, high := ends[:1], ends[len(ends)-1:]
	oversubscribed := min(len(ends), topology.CountUsableCPUs()) < 2
	if !oversubscribed {
		runWithAffinity(t, ends, "-n 2").expectLines(t, formatPlacement(0, low, 2, false), formatPlacement(1, high, 2, false))
	}
	runWithAffinity(t, ends, "-n 2 --bind none").
		expectLines(t, formatPlacement(0, ends, 2, oversubscribed), formatPlacement(1, ends, 2, oversubscribed))
	runWithAffinity(t, ends, "-n 3").
		expectLines(t, formatPlacement(0, ends, 2, true), formatPlacement(1, ends, 2, true), formatPlacement(2, ends, 2, true))
	runWithAffinity(t, ends, "-n 3 --bind core").
		expectLines(t, formatPlacement(0, low, 2, true), formatPlacement(1, high, 2, true), formatPlacement(2, low, 2, true))
}

// terminal is the user's side of a pseudo-terminal.
type terminal struct {
	*os.File
	t      *testing.T
	screen string
}

// startInTerminal starts job in the foreground of a new terminal.
func startInTerminal(t *testing.T, job *testJob) *terminal {
	fd := requireValue(unix.Open("/dev/ptmx", unix.O_RDWR|unix.O_NOCTTY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0))
	user := os.NewFile(uintptr(fd), "terminal")
	t.Cleanup(func() { _ = user.Close() })
	if err := unix.IoctlSetPointerInt(fd, unix.TIOCSPTLCK, 0); err != nil {
		t.Fatal(err)
	}
	ttyPath := fmt.Sprint("/dev/pts/", requireValue(unix.IoctlGetUint32(fd, unix.TIOCGPTN)))
	tty := requireValue(os.OpenFile(ttyPath, os.O_RDWR|unix.O_NOCTTY, 0))
	t.Cleanup(func() { _ = tty.Close() })
	job.Stdin, job.Stdout = tty, tty
	job.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Setctty: true}
	job.start()
	_ = user.SetDeadline(time.Now().Add(hangTimeout))
	return &terminal{File: user, t: t}
}

// waitForText reads until text has appeared count times.
func (term *terminal) waitForText(count int, text string) {
	term.t.Helper()
	for chunk := make([]byte, 256); strings.Count(term.screen, text) < count; {
		n, err := term.Read(chunk)
		if err != nil {
			term.t.Fatalf("waiting for %q on the screen %q: %v", text, term.screen, err)
		}
		term.screen += string(chunk[:n])
	}
}

func TestRankZeroPromptsOnATerminal(t *testing.T) {
	job := newJob(t, "run", "-n", "2", "sh", "-c", `if [ -t 0 ]; then printf "Name? "; read name; echo "Hello, $name"; fi`)
	term := startInTerminal(t, job)
	term.waitForText(1, "Name? ")
	requireValue(term.WriteString("Ada\n"))
	term.waitForText(1, "Hello, Ada")
	job.wait().expectLines(t, "")
}

func TestTerminalKeysReachTheRanks(t *testing.T) {
	job := newJob(t, "run", "-n", "2", "sh", "-c", `echo "pid $$"; exec "$0" signals`, rankPath)
	term := startInTerminal(t, job)
	term.waitForText(2, "ready")
	var rankPID int
	requireValue(fmt.Sscanf(term.screen, "pid %d", &rankPID))

	requireValue(term.WriteString("\x1a")) // Ctrl-Z
	waitUntilStopped(t, job.Process.Pid)
	waitUntilStopped(t, rankPID)
	job.signal(syscall.SIGCONT)
	term.screen = ""
	term.waitForText(2, fmt.Sprint(int(syscall.SIGCONT)))

	requireValue(term.WriteString("\x03")) // Ctrl-C
	job.wait().expectFailure(t, 130, "stopped by SIGINT")
}

func waitUntilStopped(t *testing.T, pid int) {
	t.Helper()
	stat := fmt.Sprintf("/proc/%d/stat", pid)
	deadline := time.Now().Add(hangTimeout)
	for !strings.Contains(string(requireValue(os.ReadFile(stat))), ") T ") {
		time.Sleep(time.Millisecond)
		if time.Now().After(deadline) {
			t.Fatalf("process %d did not stop", pid)
		}
	}
}

func TestStoppedRemoteJobDoesNotReadTheTerminal(t *testing.T) {
	job := newJob(t, buildMockHostArgs(t, "--host a", "sh", "-c", `printf "Name? "; read name; echo "Hello, $name"`)...)
	term := startInTerminal(t, job)
	term.waitForText(1, "Name? ")
	requireValue(term.WriteString("\x1a")) // Ctrl-Z
	waitUntilStopped(t, job.Process.Pid)

	requireValue(term.WriteString("Ada\n"))
	term.waitForText(1, "Ada")
	time.Sleep(50 * time.Millisecond) // for a reader to take the line
	if unread := requireValue(unix.IoctlGetInt(int(job.Stdin.(*os.File).Fd()), unix.TIOCINQ)); unread != len("Ada\n") {
		t.Errorf("the terminal has %d bytes left for the shell", unread)
	}
	job.signal(syscall.SIGCONT)
	term.waitForText(1, "Hello, Ada")
	job.wait().expectLines(t, "")
}

func TestBackgroundJobDoesNotReadTheTerminal(t *testing.T) {
	t.Parallel()
	// With job control, the shell gives the job a process group of its own.
	const script = `exec 2>&1; set -m; "$@" & until [ -e "$TMPDIR/started" ]; do sleep 0.01; done; rm "$TMPDIR/started"
		echo prompt; read line; echo "the shell read $line"; fg >/dev/null`
	job := newCommand(t, "sh", "-c", script, "sh",
		weftPath, "run", "-n", "1", "sh", "-c", `: >"$TMPDIR/started"; read line; echo "rank 0 read $line"`)
	term := startInTerminal(t, job)
	term.waitForText(1, "prompt")
	requireValue(term.WriteString("first\nsecond\n"))
	term.waitForText(1, "the shell read first")
	term.waitForText(1, "rank 0 read second")
	job.wait().expectLines(t, "")
}

// startUntilSlowLogin returns once job has begun to log in to the mock host "slow". Closing gate lets the login finish.
func startUntilSlowLogin(t *testing.T, job *testJob) (gate *os.File) {
	loginGate := t.TempDir() + "/gate"
	if err := unix.Mkfifo(loginGate, 0o600); err != nil {
		t.Fatal(err)
	}
	job.Env = append(job.Env, "GATE="+loginGate)
	job.start()
	return requireValue(os.OpenFile(loginGate, os.O_WRONLY, 0))
}

func TestStoppedJobStartsNoRank(t *testing.T) {
	t.Parallel()
	job := newJob(t, buildMockHostArgs(t, "--host a,slow", "echo", "started")...)
	output, outputEnd := job.newPipe()
	job.Stdout, job.Stderr = outputEnd, outputEnd
	gate := startUntilSlowLogin(t, job)
	job.lines = bufio.NewScanner(output)
	job.signal(syscall.SIGUSR1)
	if job.lines.Scan(); !strings.HasSuffix(job.lines.Text(), " slow") {
		t.Errorf("SIGUSR1 printed %q, expected the host that is logging in", job.lines.Text())
	}

	job.signal(syscall.SIGTSTP)
	waitUntilStopped(t, job.Process.Pid)
	_ = gate.Close()
	_ = output.SetReadDeadline(time.Now().Add(500 * time.Millisecond))
	if n, _ := output.Read(make([]byte, 1)); n > 0 {
		t.Fatal("a rank started while the job was stopped")
	}
	_ = output.SetReadDeadline(time.Time{})
	job.signal(syscall.SIGCONT)
	job.readExpectedLines(2, "started")
	job.wait().expectLines(t, "")
}

func TestBlockedStderrDoesNotKeepAStartingJobAlive(t *testing.T) {
	t.Parallel()
	job := newJob(t, buildMockHostArgs(t, "--host slow", "true")...)
	_, fullPipe := job.newPipe()
	pipeSize := requireValue(unix.FcntlInt(fullPipe.Fd(), unix.F_GETPIPE_SZ, 0))
	requireValue(fullPipe.Write(make([]byte, pipeSize)))
	job.Stdout, job.Stderr = fullPipe, fullPipe
	gate := startUntilSlowLogin(t, job)
	job.signal(syscall.SIGKILL)
	job.wait().expectFailure(t, -1)
	_ = gate.Close()
}

func TestStoppedJobWritesNoOutput(t *testing.T) {
	t.Parallel()
	// The output fits in the rank's pipe, so the rank exits while the launcher's is full.
	const outputSize, pipeSize = 60_000, 4096
	job := newJob(t, "run", "-n", "1", "sh", "-c", fmt.Sprintf("yes | head -c %d; echo done >&3", outputSize))
	output, outputEnd := job.newPipe()
	actualPipeSize := requireValue(unix.FcntlInt(outputEnd.Fd(), unix.F_SETPIPE_SZ, pipeSize))
	if actualPipeSize != pipeSize {
		t.Skipf("the smallest pipe holds %d bytes", actualPipeSize)
	}
	job.Stdout = outputEnd
	job.start()
	_ = outputEnd.Close()
	requireValue(job.livenessPipe.Read(make([]byte, 16)))
	job.signal(syscall.SIGTSTP)
	waitUntilStopped(t, job.Process.Pid)
	waitUntilSupervisorIsIdle(t, job.Process.Pid)

	_ = output.SetReadDeadline(time.Now().Add(100 * time.Millisecond))
	sizeWhileStopped, _ := io.Copy(io.Discard, output)
	if sizeWhileStopped > 2*pipeSize { // the pipe's contents, and the write in progress
		t.Errorf("the stopped job wrote %d bytes", sizeWhileStopped)
	}
	_ = output.SetReadDeadline(time.Time{})
	job.signal(syscall.SIGCONT)
	if size := sizeWhileStopped + requireValue(io.Copy(io.Discard, output)); size != outputSize {
		t.Errorf("received %d bytes, expected %d", size, outputSize)
	}
	job.wait().expectLines(t, "")
}

// waitUntilSupervisorIsIdle waits until no thread of the launcher's child is runnable, so it has handled every signal.
func waitUntilSupervisorIsIdle(t *testing.T, launcherPID int) {
	t.Helper()
	var supervisorPID int
	for _, path := range requireValue(filepath.Glob(fmt.Sprintf("/proc/%d/task/*/children", launcherPID))) {
		_, _ = fmt.Sscan(string(requireValue(os.ReadFile(path))), &supervisorPID) // only one thread has a child
	}
	if supervisorPID == 0 {
		t.Skip("the kernel does not list a thread's children")
	}
	isBusy := func(path string) bool {
		stat, _ := os.ReadFile(path)
		return !strings.Contains(string(stat), ") S ")
	}
	// A scan is not atomic, so it can miss a thread that another has just woken.
	deadline := time.Now().Add(hangTimeout)
	for idleScanCount := 0; idleScanCount < 5; time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("process %d did not become idle", supervisorPID)
		}
		idleScanCount++
		if slices.ContainsFunc(requireValue(filepath.Glob(fmt.Sprintf("/proc/%d/task/*/stat", supervisorPID))), isBusy) {
			idleScanCount = 0
		}
	}
}
