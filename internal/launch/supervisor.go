package launch

import (
	"cmp"
	"os"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// rootCauseTimeout is how long a rank that its peers report as failed has to exit, so that its own status is reported.
	rootCauseTimeout = time.Second
	// failureGracePeriod is the time between SIGTERM and SIGKILL after a rank has failed. It is also how long descendants
	// may run after the last rank has exited.
	failureGracePeriod = time.Second
	// signalGracePeriod is the time until SIGKILL after a termination signal or --timeout.
	signalGracePeriod = 3 * time.Second
	// How long the reader of the output may be blocked before the rest is dropped, after a signal and after --timeout.
	outputTimeoutAfterSignal, outputTimeoutAfterDeadline = 3 * time.Second, time.Minute
)

// supervisor runs one job. Only the goroutine that calls run uses its fields.
type supervisor struct {
	launchConfig
	mapping         hostMapping
	signals         <-chan syscall.Signal
	backendFailures chan *failure // from the backend's goroutines
	backend         processBackend
	server          *pmiServer
	output          *output
	monitor         *monitor

	newcomers       *newcomerState
	firstSlots      []rankSlot     // by rank, for those that the job starts with
	lostHosts       map[int]string // by index in mapping.hosts, why a host takes no newcomers
	runningCount    int
	rankFailures    rankFailures
	exits           []*rankExit // by rank; nil until it exits
	firstFailedRank int         // the first rank seen to fail, or noRank
	failure         *failure    // set once, and then the job is terminating
	launcherDied    bool
	stopped         bool // by job control

	// Each timer is nil until it is started.
	rootCauseTimer, graceTimer <-chan time.Time
	killDeadline               time.Time // when graceTimer expires, if the job is terminating
	// outputTimeout is 0, for no limit, until a termination signal arrives or --timeout expires.
	outputTimeout time.Duration
}

func newSupervisor(config launchConfig, signals <-chan syscall.Signal) *supervisor {
	mapping, _ := config.mapRanksToHosts() // the launcher has validated it
	return &supervisor{
		launchConfig:    config,
		mapping:         mapping,
		signals:         signals,
		backendFailures: make(chan *failure, 1),
		output:          newOutput(os.Stdout, os.Stderr, config.TagOutput),
		monitor:         newMonitor(config.countRanks()),
		exits:           make([]*rankExit, config.countRanks()),
		firstFailedRank: noRank,
		rankFailures:    rankFailures{reported: map[int]bool{}, replaced: map[int]bool{}},
		newcomers:       newNewcomerState(),
		lostHosts:       map[int]string{},
	}
}

// run runs the job and returns its exit status.
func (s *supervisor) run() int {
	s.failure = s.createBackend()
	if s.failure == nil {
		defer s.backend.close()
		s.recordFirstSlots()
		s.addSpareHosts()
		s.server = newPMIServer(s.mapping, s.getProgramIndex)
		s.failure = s.waitUntilStartAllowed()
		if s.failure == nil {
			s.failure = s.monitor.createFiles(s.Spec)
		}
		if s.failure == nil {
			s.runRanks()
		}
	}
	_ = os.RemoveAll(s.TempDir) // the launcher removes it too
	return s.finishOutput()
}

func (s *supervisor) runRanks() {
	if failed := s.backend.startRanks(s.attachRank); failed != nil {
		s.failJob(failed)
	}
	s.runEventLoop()
	s.newcomers.close()
	s.backend.stopWaiting()
	s.failure = cmp.Or(s.failure, s.rankFailures.getJobFailure(s.exits))
	s.failure = cmp.Or(s.failure, s.monitor.close(s.Spec, s.failure))
}

func (s *supervisor) createBackend() (failed *failure) {
	if len(s.Hosts) > 0 {
		s.backend, failed = s.connectHosts()
		return failed
	}
	paths, failed := s.findExecutables()
	s.backend = newLocalBackend(s.Spec, paths, s.newFirstBatch(s.mapping.groupRanksByHost()[0]))
	return failed
}

// attachRank connects the streams of a started rank, and reports whether to start more ranks.
func (s *supervisor) attachRank(rank int, streams rankStreams) bool {
	s.runningCount++
	s.server.serveRank(rank, streams.pmi)
	s.monitor.attachRank(rank, streams.monitor)
	s.output.attachRank(s.getSlot(rank).Index, streams.stdout, streams.stderr)
	for s.failure == nil && (s.stopped || len(s.signals) > 0) {
		s.handleSignal(<-s.signals)
	}
	return s.failure == nil
}

// runEventLoop handles events until the job has no process left.
func (s *supervisor) runEventLoop() {
	exits := s.backend.getExits()
	var timeout <-chan time.Time
	if s.Timeout > 0 {
		timeout = time.After(s.Timeout)
	}
	for {
		prepared := s.newcomers.prepared
		if s.stopped {
			prepared = nil
		}
		select {
		case <-s.server.admissionRequested:
			s.handleAdmissionRequests()
		case batch := <-prepared:
			s.startPreparedBatch(batch)
		case exit, more := <-exits:
			if !more {
				return
			}
			s.handleExit(exit)
		case <-s.server.stateChanged:
			s.checkForFailure()
		case <-s.rootCauseTimer:
			s.failJob(s.updateRootCause().failure)
		case sig := <-s.signals:
			s.handleSignal(sig)
		case <-timeout:
			if joined, _ := summarizeStates(s.server.getStates()); joined && s.failure == nil && s.runningCount > 0 {
				s.printStallReport()
			}
			s.outputTimeout = cmp.Or(s.outputTimeout, outputTimeoutAfterDeadline)
			s.terminateJob(newTimeoutFailure(s.Timeout, s.exits), unix.SIGTERM, signalGracePeriod)
		case rank := <-s.monitor.reportRequests:
			s.sendStallReport(rank)
		case err := <-s.output.writeErrors:
			s.failJob(newOutputFailure(err))
		case failed := <-s.backendFailures:
			s.failJob(failed)
		case <-s.graceTimer:
			s.backend.signalAll(unix.SIGKILL)
			waitForExits(exits, agentExitTimeout, func(rankExit) {})
			return
		}
	}
}

func (s *supervisor) handleExit(exit rankExit) {
	s.server.drainRank(exit.rank)
	s.handleAdmissionRequests()
	s.runningCount--
	s.exits[exit.rank] = &exit
	delete(s.newcomers.outgoingWelcomes, exit.rank)
	if host := s.mapping.hostOf[exit.rank]; exit.hostLost {
		s.lostHosts[host] = s.mapping.hosts[host].Name + " is lost"
	}
	if s.newcomers.isStandby(exit.rank) {
		s.handleStandbyExit(&exit)
	}
	s.checkForFailure()
	if s.runningCount == s.newcomers.standbyCount && s.graceTimer == nil {
		s.graceTimer = time.After(failureGracePeriod)
	}
}

// checkForFailure terminates the job if a rank has failed and the root cause is known.
func (s *supervisor) checkForFailure() {
	if s.failure != nil {
		return
	}
	if s.KeepGoing || s.MaxRestarts > 0 {
		s.reportRankFailures()
		return
	}
	switch cause := s.updateRootCause(); {
	case cause.failure == nil:
	case cause.final:
		s.failJob(cause.failure)
	case s.rootCauseTimer == nil:
		s.rootCauseTimer = time.After(rootCauseTimeout)
	}
}

func (s *supervisor) updateRootCause() rootCause {
	cause := findRootCause(s.mapping, s.exits, s.server.getStates(), s.firstFailedRank)
	s.firstFailedRank = cause.firstFailedRank
	return cause
}

// terminateJob sends sig to the job and schedules SIGKILL after the grace period, unless the job is already terminating.
func (s *supervisor) terminateJob(reason *failure, sig syscall.Signal, defaultGracePeriod time.Duration) {
	if s.failure != nil {
		return
	}
	s.failure = reason
	s.output.setPaused(false) // or the ranks could block on their output during the grace period
	s.backend.signalAll(sig)
	if s.stopped { // or the ranks could not handle sig
		s.backend.signalAll(unix.SIGCONT)
	}
	s.scheduleKill(cmp.Or(s.GracePeriod, defaultGracePeriod))
}

// scheduleKill sends SIGKILL to the job after delay, unless it is terminating and that is due sooner.
func (s *supervisor) scheduleKill(delay time.Duration) {
	if deadline := time.Now().Add(delay); s.killDeadline.IsZero() || deadline.Before(s.killDeadline) {
		s.killDeadline = deadline
		s.graceTimer = time.After(delay)
	}
}

func (s *supervisor) failJob(reason *failure) {
	s.terminateJob(reason, unix.SIGTERM, failureGracePeriod)
}

// finishOutput writes the remaining output and the cause of a failure, and returns the job's status. It waits for a
// slow reader, unless that is blocked for s.outputTimeout or a termination signal arrives meanwhile.
func (s *supervisor) finishOutput() int {
	if s.launcherDied {
		return s.failure.status
	}
	jobFailure := s.failure
	written := make(chan *failure, 1)
	go func() { written <- s.closeOutput(jobFailure) }()

	var idleTimer, signalTimer <-chan time.Time
	for {
		idleTimer = nil
		if s.outputTimeout > 0 && !s.stopped {
			idleTimer = time.After(s.outputTimeout)
		}
		select {
		case failed := <-written:
			if failed == nil {
				return 0
			}
			return failed.status
		case <-s.output.progress:
		case sig := <-s.signals:
			s.updateStopped(sig)
			if isTerminationSignal(sig) && signalTimer == nil {
				s.failure = cmp.Or(s.failure, newSignalFailure(sig))
				signalTimer = time.After(failureGracePeriod)
			}
		case <-idleTimer:
			return s.dropOutput()
		case <-signalTimer:
			return s.dropOutput()
		}
	}
}

// dropOutput reports that output is lost, and returns the job's status.
func (s *supervisor) dropOutput() int {
	s.output.tryPrintMessage(strings.TrimPrefix(s.failure.cause+"; unread output was dropped", "; "))
	return s.failure.status
}

// closeOutput returns the job's failure, which may be that some output was lost.
func (s *supervisor) closeOutput(failed *failure) *failure {
	s.output.drain()
	if s.backend != nil {
		s.backend.wait()
	}
	select {
	case err := <-s.output.writeErrors:
		failed = cmp.Or(failed, newOutputFailure(err))
	case lost := <-s.backendFailures:
		failed = cmp.Or(failed, lost)
	default:
	}
	if failed != nil && failed.cause != "" {
		s.output.printMessage(failed.cause)
		s.output.drain()
	}
	return failed
}
