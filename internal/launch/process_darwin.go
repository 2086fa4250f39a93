package launch

import (
	"fmt"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

func setProcessName(string) {}

// getKernelIdentity returns a line that is the same for the processes of one user on one host, or "".
func getKernelIdentity() string {
	bootID, err := unix.Sysctl("kern.bootsessionuuid")
	if err != nil {
		return ""
	}
	return fmt.Sprintf("%s %d", bootID, os.Getuid())
}

func setTimerSlack(time.Duration) {}

// becomeSubreaper reports false: macOS reparents all orphans to launchd.
func becomeSubreaper() bool { return false }

// newChildAttributes gives a child its own process group.
func newChildAttributes() *syscall.SysProcAttr { return &syscall.SysProcAttr{Setpgid: true} }

// listProcesses returns the process table.
func listProcesses() []process {
	const stateZombie = 5
	infos, _ := unix.SysctlKinfoProcSlice("kern.proc.all")
	var table []process
	for _, info := range infos {
		pid := int(info.Proc.P_pid)
		if session, err := unix.Getsid(pid); err == nil && pid != 0 {
			table = append(table, process{pid, int(info.Eproc.Ppid), int(info.Eproc.Pgid), session, info.Proc.P_stat == stateZombie})
		}
	}
	return table
}

// ioctlUnreadBytes is FIONREAD.
const ioctlUnreadBytes = 0x4004667f

// peekPipe returns 0: macOS cannot read a pipe without consuming the data.
func peekPipe(int, []byte) int { return 0 }
