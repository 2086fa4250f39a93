package main

import (
	"syscall"
	"testing"
)

func TestFirstFailureIsReported(t *testing.T) { checkFirstFailure(t, 20) }

// checkFirstFailure runs each case in which the ranks race to exit raceCount times.
func checkFirstFailure(t *testing.T, raceCount int) {
	for _, c := range []struct {
		name     string
		args     []string
		runCount int
		status   int
		expected []string
	}{
		{"exit", []string{"fail", "exit"}, raceCount, 3, []string{formatRankFailure(2, "exited with status 3\n")}},
		{"panic", []string{"fail", "panic"}, raceCount, 2,
			[]string{"panic: injected failure", formatRankFailure(2, "exited with status 2\n")}},
		{"never joins", []string{"fail", "return"}, raceCount, 1, []string{formatRankFailure(2, "exited without joining")}},
		{"peers exit first", []string{"cascade"}, raceCount, 3, []string{formatRankFailure(2, "exited with status 3\n")}},
		{"killed", []string{"fail", "kill"}, 10, 137, []string{formatRankFailure(2, "was killed by SIGKILL")}},
		{"never leaves", []string{"fail", "no-finalize"}, 10, 1, []string{formatRankFailure(2, "exited without leaving")}},
		{"leaves early", []string{"fail", "no-exchange"}, 10, 1,
			[]string{formatRankFailure(2, "left the job while other ranks wait")}},
		{"reports a live rank", []string{"report-live-rank"}, 1, 5,
			[]string{formatRankFailure(0, "exited with status 5 after losing rank 1")}},
	} {
		t.Run(c.name, func(t *testing.T) {
			t.Parallel()
			for range c.runCount {
				runWeft(t, append([]string{"run", "-n", "3", rankPath}, c.args...)...).expectFailure(t, c.status, c.expected...)
			}
		})
	}
}

func TestCascadingFailuresAreNotReported(t *testing.T) { checkCascadingFailures(t, 3) }

func checkCascadingFailures(t *testing.T, runCount int) {
	for _, c := range []struct {
		mode   string
		status int
		cause  string
	}{
		{"exit", 3, "exited with status 3\n"},
		{"panic", 2, "exited with status 2\n"},
		{"error", 1, "exited with status 1\n"},
		{"kill", 137, "was killed by SIGKILL"},
		{"exit-zero", 1, "exited without leaving"},
	} {
		for _, transport := range []string{"auto", "tcp"} {
			t.Run(c.mode+"/"+transport, func(t *testing.T) {
				t.Parallel()
				for range runCount {
					runWeft(t, "run", "-n", "4", "--transport", transport, memberPath, c.mode).
						expectFailure(t, c.status, formatRankFailure(3, c.cause))
				}
			})
		}
	}
}

func TestAbortEndsTheJob(t *testing.T) {
	script := `[ $PMI_RANK = 1 ] && echo cmd=abort exitcode=7 >&$PMI_FD; sleep 120`
	runWeft(t, "run", "-n", "2", "sh", "-c", script).expectFailure(t, 7, formatRankFailure(1, "aborted the job"))
}

func TestSignalLeavesNoProcess(t *testing.T) {
	t.Run("joining", func(t *testing.T) { checkTerminationSignals(t, rankPath, "barrier") })
	t.Run("barrier", func(t *testing.T) { checkTerminationSignals(t, memberPath, "sleep") })
	t.Run("busy", func(t *testing.T) { checkTerminationSignals(t, rankPath, "spin") })
	t.Run("script", func(t *testing.T) { checkTerminationSignals(t, "sh", "-c", `"$0" sleep; echo survived`, memberPath) })
}

// checkTerminationSignals terminates a job with each signal, once its ranks have printed "ready".
func checkTerminationSignals(t *testing.T, command ...string) {
	for sig, status := range map[syscall.Signal]int{syscall.SIGINT: 130, syscall.SIGTERM: 143, syscall.SIGKILL: -1} {
		t.Run(sig.String(), func(t *testing.T) {
			newJob(t, append([]string{"run", "-n", "4"}, command...)...).signalWhenReady(4, sig).expectFailure(t, status)
		})
	}
}

// signalWhenReady runs the job, and sends sig once rankCount ranks have printed "ready".
func (j *testJob) signalWhenReady(rankCount int, sig syscall.Signal) jobResult {
	j.t.Helper()
	j.startStreaming()
	j.readExpectedLines(rankCount, "ready")
	j.signal(sig)
	return j.wait()
}

func TestKilledSupervisorLeavesNoProcess(t *testing.T) {
	runWeft(t, "run", "-n", "2", "sh", "-c", `sleep 120 & [ $PMI_RANK = 1 ] && kill -9 $PPID; wait`).
		expectFailure(t, 137, "supervisor was killed by SIGKILL")
}

func TestSignalsReachTheRanks(t *testing.T) {
	checkSignalForwarding(t, "run", "-n", "3", rankPath, "signals")
}

func checkSignalForwarding(t *testing.T, args ...string) {
	job := newJob(t, args...)
	job.startStreaming()
	job.readExpectedLines(3, "ready")
	job.signal(syscall.SIGUSR2)
	job.readExpectedLines(3, int(syscall.SIGUSR2))
	job.signal(syscall.SIGINT)
	job.readExpectedLines(3, int(syscall.SIGINT))
	job.wait().expectFailure(t, 130, "stopped by SIGINT")
}

func TestTimeoutKillsRanksThatIgnoreSIGTERM(t *testing.T) {
	t.Parallel()
	runWeft(t, "run", "-n", "2", "--timeout", "200ms", "sh", "-c", `trap "" TERM; sleep 120`).
		expectFailure(t, 124, "exceeded --timeout 200ms", "still running: 0, 1")
}

func TestSuccessLeavesNoProcess(t *testing.T) {
	t.Parallel()
	runWeft(t, "run", "-n", "2", "sh", "-c", "sleep 120 & echo done").expectLines(t, "done", "done")
}
