package launch

import (
	"fmt"
	"os"
	"os/signal"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// forwardableSignals leaves out those that cannot be caught, those of job control, and those that the Go runtime uses.
var forwardableSignals = []syscall.Signal{
	unix.SIGUSR1, unix.SIGUSR2, unix.SIGHUP, unix.SIGINT, unix.SIGQUIT, unix.SIGTERM,
	unix.SIGABRT, unix.SIGALRM, unix.SIGXCPU, unix.SIGWINCH,
}

// ParseForwardedSignal parses an element of Spec.ForwardedSignals: a number, or a name with or without "SIG".
func ParseForwardedSignal(text string) (syscall.Signal, error) {
	var names []string
	for _, sig := range forwardableSignals {
		name := strings.TrimPrefix(unix.SignalName(sig), "SIG")
		if strings.TrimPrefix(strings.ToUpper(text), "SIG") == name || text == strconv.Itoa(int(sig)) {
			return sig, nil
		}
		names = append(names, name)
	}
	return 0, fmt.Errorf("%.40q is not one of %s", text, strings.Join(names, ", "))
}

// notifyTerminationSignals subscribes to the signals that terminate a job.
func notifyTerminationSignals(signals chan<- os.Signal) {
	signal.Notify(signals, unix.SIGINT, unix.SIGTERM, unix.SIGQUIT)
	if !signal.Ignored(unix.SIGHUP) { // as under nohup
		signal.Notify(signals, unix.SIGHUP)
	}
}

func isTerminationSignal(sig syscall.Signal) bool {
	return sig == unix.SIGINT || sig == unix.SIGTERM || sig == unix.SIGQUIT || sig == unix.SIGHUP || sig == unix.SIGKILL
}

func isJobControlSignal(sig syscall.Signal) bool { return sig == unix.SIGSTOP || sig == unix.SIGCONT }

// updateStopped also pauses the output of a stopped job, until the job continues or must terminate.
func (s *supervisor) updateStopped(sig syscall.Signal) {
	if isJobControlSignal(sig) {
		s.stopped = sig == unix.SIGSTOP
	}
	if isJobControlSignal(sig) || isTerminationSignal(sig) {
		s.output.setPaused(sig == unix.SIGSTOP)
	}
}

// handleStartupSignal handles a signal that arrives before any rank has started, while the supervisor is busy with
// activity. It returns a failure if the signal ends the job.
func (s *supervisor) handleStartupSignal(sig syscall.Signal, activity string) *failure {
	s.updateStopped(sig)
	if isTerminationSignal(sig) {
		s.limitOutputWait(sig)
		return newSignalFailure(sig)
	}
	if !isJobControlSignal(sig) {
		s.output.printMessage(fmt.Sprintf("received %s before any rank has started, while %s", unix.SignalName(sig), activity))
	}
	return nil
}

// waitUntilStartAllowed handles the pending signals, and waits for as long as the job is stopped.
func (s *supervisor) waitUntilStartAllowed() *failure {
	for s.stopped || len(s.signals) > 0 {
		if failed := s.handleStartupSignal(<-s.signals, "preparing the job"); failed != nil {
			return failed
		}
	}
	return nil
}

// handleSignal handles a signal that arrives once ranks have started.
func (s *supervisor) handleSignal(sig syscall.Signal) {
	s.updateStopped(sig)
	switch {
	case slices.Contains(s.ForwardedSignals, sig):
		s.backend.signalAll(sig)
	case sig == unix.SIGUSR1:
		s.printStallReport()
	case isTerminationSignal(sig):
		s.handleTerminationSignal(sig)
	default:
		s.backend.signalAll(sig)
	}
}

func (s *supervisor) handleTerminationSignal(sig syscall.Signal) {
	s.limitOutputWait(sig)
	if s.failure != nil {
		s.backend.signalAll(sig)
		if sig == unix.SIGINT { // Ctrl-C shortens a long grace period
			s.scheduleKill(signalGracePeriod)
		}
	}
	s.terminateJob(newSignalFailure(sig), sig, signalGracePeriod)
	if sig == unix.SIGKILL {
		s.scheduleKill(0)
	}
}

// limitOutputWait keeps a blocked reader of the output from delaying the exit after the termination signal sig.
func (s *supervisor) limitOutputWait(sig syscall.Signal) {
	s.outputTimeout = outputTimeoutAfterSignal
	s.launcherDied = s.launcherDied || sig == unix.SIGKILL
}
