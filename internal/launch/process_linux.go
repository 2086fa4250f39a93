package launch

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"strconv"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

func setProcessName(name string) { _ = os.WriteFile("/proc/self/comm", []byte(name), 0) }

// getKernelIdentity returns a line that is the same for the processes of one user in one container or host, or "".
func getKernelIdentity() string {
	bootID, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	if err != nil {
		return ""
	}
	networkNamespace, _ := os.Readlink("/proc/self/ns/net")
	pidNamespace, _ := os.Readlink("/proc/self/ns/pid")
	return fmt.Sprintf("%s %s %s %d", bytes.TrimSpace(bootID), networkNamespace, pidNamespace, os.Getuid())
}

// setTimerSlack applies to the calling thread and the processes that it starts. Zero restores the thread's default.
func setTimerSlack(slack time.Duration) {
	_ = unix.Prctl(unix.PR_SET_TIMERSLACK, uintptr(slack), 0, 0, 0) // at worst the job is slower
}

// becomeSubreaper makes this process the parent of descendants that lose theirs,
// so that having no child means having no descendant.
func becomeSubreaper() bool { return unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == nil }

// newChildAttributes gives a child its own process group, and kills it if the
// supervisor dies. That signal is tied to the starting thread, so no goroutine
// of the supervisor may exit while locked to its thread.
func newChildAttributes() *syscall.SysProcAttr {
	return &syscall.SysProcAttr{Setpgid: true, Pdeathsig: unix.SIGKILL}
}

// listProcesses returns the process table, or nothing if /proc belongs to another
// PID namespace, whose numbers mean other processes here.
func listProcesses() []process {
	if self, _ := os.Readlink("/proc/self"); self != strconv.Itoa(os.Getpid()) {
		return nil
	}
	entries, _ := os.ReadDir("/proc")
	var table []process
	for _, entry := range entries {
		pid, err := strconv.Atoi(entry.Name())
		if err != nil {
			continue
		}
		stat, _ := os.ReadFile("/proc/" + entry.Name() + "/stat")
		if p, ok := parseStat(pid, stat); ok {
			table = append(table, p)
		}
	}
	return table
}

// parseStat reads "pid (name) state parent group session ...". The name may contain anything.
func parseStat(pid int, stat []byte) (process, bool) {
	p := process{pid: pid}
	var state string
	_, err := fmt.Sscan(string(stat[bytes.LastIndexByte(stat, ')')+1:]), &state, &p.parent, &p.group, &p.session)
	p.zombie = state == "Z"
	return p, err == nil
}

// ioctlUnreadBytes is FIONREAD.
const ioctlUnreadBytes = unix.TIOCINQ

// peekPipe waits for data in the pipe fd, copies it to buffer without consuming it, and returns its size.
// It returns 0 at end of file, or if fd is not a pipe.
func peekPipe(fd int, buffer []byte) int {
	readEnd, writeEnd, err := os.Pipe()
	if err != nil {
		return 0
	}
	defer func() { _, _ = readEnd.Close(), writeEnd.Close() }()
	size, err := unix.Tee(fd, int(writeEnd.Fd()), len(buffer), 0)
	if err != nil {
		return 0
	}
	n, _ := io.ReadFull(readEnd, buffer[:size])
	return n
}
