package main

import (
	"syscall"
	"testing"
)

func TestChosenSignalsAreOnlyForwarded(t *testing.T) {
	t.Parallel()
	for _, flags := range []string{"-n 2", "--host a,b"} {
		job := newJob(t, buildMockHostArgs(t, flags+" --forward-signal usr1,SIGTERM --forward-signal 14", rankPath, "signals")...)
		job.startStreaming()
		job.readExpectedLines(2, "ready")
		for _, sig := range []syscall.Signal{syscall.SIGUSR1, syscall.SIGTERM, syscall.SIGALRM, syscall.SIGINT} {
			job.signal(sig)
			job.readExpectedLines(2, int(sig))
		}
		job.wait().expectFailure(t, 130, "stopped by SIGINT")
	}
}

func TestGracePeriodCanBeLengthened(t *testing.T) {
	t.Parallel()
	// The checkpoint takes longer than the default grace period after a failure. Rank 0 fails when its input ends.
	const script = `trap 'sleep 1.3; echo saved; exit' TERM; sleep 120 & echo ready; [ $PMI_RANK = 0 ] && { cat; exit 3; }; wait`
	job := newJob(t, buildMockHostArgs(t, "--host a,b --grace-period 1h", "sh", "-c", script)...)
	input, feed := job.newPipe()
	job.Stdin = input
	job.startStreaming()
	job.readExpectedLines(2, "ready")
	_ = feed.Close()
	job.readExpectedLines(1, "saved")
	job.wait().expectFailure(t, 3, "rank 0 on a exited")
}

func TestGracePeriodCanBeShortened(t *testing.T) {
	t.Parallel()
	job := newJob(t, "run", "-n", "2", "--grace-period", "1ms", "sh", "-c", `trap '' TERM; echo ready; sleep 2.9; echo late`)
	job.signalWhenReady(2, syscall.SIGTERM).expectFailure(t, 143)
	if job.lines.Scan() {
		t.Errorf("a rank printed %q after the grace period", job.lines.Text())
	}
}

func TestRanksCanCheckpointWhenTheirHostShutsDown(t *testing.T) {
	t.Parallel()
	const script = `trap 'sleep 0.1; echo saved; exit 0' TERM; sleep 120 & kill $PPID; wait`
	got := runWeft(t, buildMockHostArgs(t, "--host a", "sh", "-c", script)...)
	got.expectFailure(t, 1, "rank 0 on a was lost with its host: weft's agent received SIGTERM")
	if got.stdout != "saved\n" {
		t.Errorf("expected the rank to finish its checkpoint, got %v", got)
	}
}
