package launch

import (
	"errors"
	"fmt"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weft/weft/internal/bootstrap"
)

// Exit statuses, as shells and timeout(1) use them.
const (
	statusFailed    = 1
	statusTimeout   = 124
	statusCannotRun = 126
	statusNotFound  = 127
	statusSignal    = 128 // plus the signal's number
)

// noRank is the absence of a rank.
const noRank = -1

// failure is the cause of a failed job or rank, with its exit status.
type failure struct {
	status int
	cause  string // "" if no message is to be printed
}

func newFailure(status int, format string, args ...any) *failure {
	return &failure{status, fmt.Sprintf(format, args...)}
}

func (f *failure) String() string { return f.cause }

// newExitFailure returns nil for status 0.
func newExitFailure(status unix.WaitStatus) *failure {
	switch {
	case status.Signaled():
		return &failure{statusSignal + int(status.Signal()), describeStatus(status)}
	case status.ExitStatus() != 0:
		return &failure{status.ExitStatus(), describeStatus(status)}
	}
	return nil
}

func describeStatus(status unix.WaitStatus) string {
	if status.Signaled() {
		return "was killed by " + describeSignal(status.Signal())
	}
	return fmt.Sprint("exited with status ", status.ExitStatus())
}

func describeSignal(sig syscall.Signal) string {
	if name := unix.SignalName(sig); name != "" {
		return fmt.Sprintf("%s (%v)", name, sig)
	}
	return sig.String()
}

func newSignalFailure(sig syscall.Signal) *failure {
	return newFailure(statusSignal+int(sig), "the job was stopped by %s", describeSignal(sig))
}

func newHostLostFailure(cause string) *failure {
	return newFailure(statusFailed, "was lost with its host: %s", cause)
}

func newOutputFailure(err error) *failure {
	if errors.Is(err, unix.EPIPE) { // as in "weft run ... | head"
		return &failure{status: statusSignal + int(unix.SIGPIPE)}
	}
	return newFailure(statusFailed, "cannot write the job's output: %v", err)
}

func newTimeoutFailure(timeout time.Duration, exits []*rankExit) *failure {
	var running []int
	for rank, exit := range exits {
		if exit == nil {
			running = append(running, rank)
		}
	}
	if len(running) == 0 {
		return newFailure(statusTimeout, "the job exceeded --timeout %v; its ranks had exited, but not their child processes",
			timeout)
	}
	return newFailure(statusTimeout, "the job exceeded --timeout %v; ranks still running: %s",
		timeout, bootstrap.FormatRanks(running))
}

// rootCause is the failure to report, given the exits and PMI states so far.
type rootCause struct {
	failure         *failure // nil if no rank has failed
	firstFailedRank int      // the first rank seen to fail
	final           bool     // false while the peer that the failed rank reported is still running
}

// findRootCause finds the failure that caused the others. When a rank dies, its peers fail within microseconds and may
// be reaped before it, so exit order gives only a starting point, from which it follows the chain of failedPeer
// reports. firstFailedRank comes from the previous result, or is noRank.
func findRootCause(mapping hostMapping, exits []*rankExit, states []pmiClientState, firstFailedRank int) rootCause {
	anyJoined, anyInBarrier := summarizeStates(states)
	getFailure := func(rank int) *failure { return getRankFailure(exits[rank], states[rank], anyJoined, anyInBarrier) }

	for rank := 0; rank < len(states) && firstFailedRank == noRank; rank++ {
		if getFailure(rank) != nil {
			firstFailedRank = rank
		}
	}
	if firstFailedRank == noRank {
		return rootCause{firstFailedRank: noRank}
	}

	origin := firstFailedRank
	seen := map[int]bool{noRank: true, firstFailedRank: true}
	failedPeer := states[origin].failedPeer
	for !seen[failedPeer] && getFailure(failedPeer) != nil {
		seen[failedPeer] = true
		origin, failedPeer = failedPeer, states[failedPeer].failedPeer
	}
	failed := mapping.attributeToRank(origin, getFailure(origin))
	if !seen[failedPeer] {
		failed.cause += fmt.Sprintf(" after losing rank %d", failedPeer)
	}
	return rootCause{failure: failed, firstFailedRank: firstFailedRank, final: seen[failedPeer] || exits[failedPeer] != nil}
}

func summarizeStates(states []pmiClientState) (anyJoined, anyInBarrier bool) {
	for _, state := range states {
		anyJoined = anyJoined || state.joined
		anyInBarrier = anyInBarrier || state.inBarrier
	}
	return anyJoined, anyInBarrier
}

// getRankFailure returns the failure of a rank, or nil. exit is nil while the rank runs.
func getRankFailure(exit *rankExit, state pmiClientState, anyJoined, anyInBarrier bool) *failure {
	switch {
	case state.fatalError != nil:
		return state.fatalError
	case exit == nil || state.isStandby:
		return nil
	case exit.failure != nil:
		return exit.failure
	case !state.joined && anyJoined:
		return newFailure(statusFailed, "exited without joining the job, while other ranks wait for it")
	case state.joined && !state.finalized:
		return newFailure(statusFailed, "exited without leaving the job (use weft.Main, or close the endpoint before exiting)")
	case anyInBarrier && !state.inBarrier:
		return newFailure(statusFailed, "left the job while other ranks wait for it to join")
	}
	return nil
}
