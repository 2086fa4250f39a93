package launch

import (
	"errors"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// killTimeout is how long to wait for processes that SIGKILL does not end, such
// as those of another user or those stuck in the kernel.
const killTimeout = 2 * time.Second

// reapChild waits for the child pid to exit, or for any child if pid is -1.
func reapChild(pid int) (reaped int, status unix.WaitStatus, err error) {
	for {
		if reaped, err = unix.Wait4(pid, &status, 0, nil); !errors.Is(err, unix.EINTR) {
			return reaped, status, err
		}
	}
}

// process is a row of the system's process table.
type process struct {
	pid, parent, group, session int
	zombie                      bool
}

// listSessionGroups returns the process groups, other than the caller's, of the
// live members of a session and of all their descendants.
func listSessionGroups(session int) map[int]bool {
	var members []process
	children := map[int][]process{}
	for _, p := range listProcesses() {
		if p.session == session {
			members = append(members, p)
		} else {
			children[p.parent] = append(children[p.parent], p)
		}
	}
	groups := map[int]bool{}
	for i := 0; i < len(members); i++ {
		p := members[i]
		members = append(members, children[p.pid]...)
		// kill(2) gives 0 and -1 special meanings.
		if !p.zombie && p.group > 1 && p.group != os.Getpid() {
			groups[p.group] = true
		}
	}
	return groups
}

func signalGroups(groups map[int]bool, sig syscall.Signal) {
	for group := range groups {
		_ = unix.Kill(-group, sig) // it may have exited since it was listed
	}
}

// killSession kills a supervisor's session and its descendants, except the caller. It repeats until no process is
// left, since they may be forking.
func killSession(session int) {
	for deadline := time.Now().Add(killTimeout); time.Now().Before(deadline); time.Sleep(time.Millisecond) {
		groups := listSessionGroups(session)
		if len(groups) == 0 {
			return
		}
		signalGroups(groups, unix.SIGKILL)
	}
}
