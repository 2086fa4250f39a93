// Package launch runs a job's ranks, on this host or on a list of hosts.
//
// Two processes share the work, so that either can clean up if the other is killed:
//
//	launcher ── control pipe ──▶ supervisor ──▶ ranks
//
// The launcher is the process that the user started. It only forwards the signals
// that it receives over the control pipe. The supervisor is the same executable in a
// new session. It starts the ranks, serves PMI-1, relays output, reaps orphans as a
// subreaper, and kills all its descendants when the control pipe closes. Because the
// ranks are outside the terminal's session, they receive Ctrl-C once, and rank 0 can
// read the terminal without being in its foreground process group.
//
// With a list of hosts, each host runs such a pair, with an agent in the supervisor's role:
//
//	supervisor ── ssh ──▶ launcher ── control pipe ──▶ agent ──▶ ranks
//
// The agent starts the ranks, and tunnels their streams and exit statuses through ssh.
// The supervisor still makes every decision.
package launch

import (
	"encoding/gob"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"strconv"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// ExitError is the result of a job that failed. The cause is already on
// standard error.
type ExitError struct {
	Status int // for the launcher to exit with
}

func (e *ExitError) Error() string { return fmt.Sprintf("the job ended with status %d", e.Status) }

// Run runs a job on this process's standard streams, and returns when none of
// its processes is left. The program's main must start with Supervise.
func Run(spec Spec) error {
	if err := spec.Validate(); err != nil {
		return err
	}
	closeOuterJobSocketsOnExec()
	childCount := spec.countRanks()
	if len(spec.Hosts) > 0 {
		mapping, _ := spec.mapRanksToHosts()
		childCount = 2 * len(mapping.hosts) // a remote shell needs twice the descriptors of a rank
	}
	return runSupervisorProcess(launchConfig{Spec: spec, TempDir: newTempDirPath()}, childCount)
}

// runSupervisorProcess starts a supervisor or an agent with config, waits for it, and cleans up if it dies.
func runSupervisorProcess(config launchConfig, childCount int) error {
	controlFD, err := reserveDescriptors(childCount)
	if err != nil {
		return err
	}
	config.Executable, err = FindOwnExecutable()
	if err != nil {
		return err
	}
	signals := make(chan os.Signal, 16)
	signal.Notify(signals, unix.SIGTSTP, unix.SIGCONT, unix.SIGUSR1, unix.SIGUSR2)
	for _, sig := range config.ForwardedSignals {
		signal.Notify(signals, sig)
	}
	notifyTerminationSignals(signals)
	defer signal.Stop(signals)

	files := listInheritedFiles(controlFD)
	var terminalRelay *os.File
	if info, _ := os.Stdin.Stat(); isTerminal(info) && (len(config.Hosts) > 0 || isInBackground()) {
		var childEnd *os.File
		if childEnd, terminalRelay, err = os.Pipe(); err != nil {
			return err
		}
		defer childEnd.Close() //nolint:errcheck // never read from here
		files[0] = childEnd.Fd()
	}
	supervisor, controlPipe, err := startSupervisor(getOwnImagePath(config.Executable), files)
	if err != nil {
		return fmt.Errorf("start the job's supervisor: %w", err)
	}
	defer controlPipe.Close() //nolint:errcheck // nothing is buffered
	if terminalRelay != nil {
		go relayTerminalInput(terminalRelay)
	}
	_ = gob.NewEncoder(controlPipe).Encode(config) // fails only if the supervisor has exited
	status, err := forwardSignalsUntilExit(supervisor, controlPipe, signals)
	if err != nil {
		return fmt.Errorf("wait for the job's supervisor: %w", err)
	}
	if status.Exited() && status.ExitStatus() == 0 {
		return nil
	}
	// A supervisor that was killed or crashed has not cleaned up.
	killSession(supervisor)
	_ = os.RemoveAll(config.TempDir)
	if status.Signaled() {
		fmt.Fprintf(os.Stderr, "weft: the job's supervisor %v\n", newExitFailure(status))
	}
	return &ExitError{newExitFailure(status).status}
}

// isInBackground reports whether stdin is the controlling terminal, and another process group is in its foreground.
func isInBackground() bool {
	foregroundGroup, err := unix.IoctlGetInt(unix.Stdin, unix.TIOCGPGRP)
	return err == nil && foregroundGroup != unix.Getpgrp()
}

// relayTerminalInput reads the terminal for a job that starts in the background or forwards stdin to another host. The
// job must not consume input meant for the shell, and job control enforces that only within the terminal's session.
func relayTerminalInput(to *os.File) {
	const retryInterval = 200 * time.Millisecond
	defer to.Close()            //nolint:errcheck // nothing is buffered
	signal.Ignore(unix.SIGTTIN) // a read in the background then fails, and does not stop the launcher
	for {
		if _, err := io.Copy(to, os.Stdin); !errors.Is(err, unix.EIO) {
			return
		}
		time.Sleep(retryInterval)
	}
}

func startSupervisor(self string, files []uintptr) (pid int, controlPipe *os.File, err error) {
	childEnd, controlPipe, err := os.Pipe()
	if err != nil {
		return 0, nil, err
	}
	defer childEnd.Close() //nolint:errcheck // only read from
	pid, err = syscall.ForkExec(self, []string{supervisorName, supervisorFlag, strconv.Itoa(len(files))}, &syscall.ProcAttr{
		Env:   os.Environ(),
		Files: append(files, childEnd.Fd()),
		Sys:   &syscall.SysProcAttr{Setsid: true},
	})
	if err != nil {
		return 0, nil, errors.Join(err, controlPipe.Close())
	}
	return pid, controlPipe, nil
}

// forwardSignalsUntilExit writes each signal's number to controlPipe until the supervisor exits.
func forwardSignalsUntilExit(supervisor int, controlPipe *os.File, signals <-chan os.Signal) (unix.WaitStatus, error) {
	var status unix.WaitStatus
	done := make(chan error, 1)
	go func() {
		var err error
		_, status, err = reapChild(supervisor)
		done <- err
	}()
	for {
		select {
		case err := <-done:
			return status, err
		case received := <-signals:
			sig := received.(syscall.Signal)
			if sig == unix.SIGTSTP {
				sig = unix.SIGSTOP
			}
			// This fails only if the supervisor has exited, which done reports.
			_, _ = controlPipe.Write([]byte{byte(sig)})
			if sig == unix.SIGSTOP {
				_ = unix.Kill(os.Getpid(), unix.SIGSTOP)
			}
		}
	}
}
