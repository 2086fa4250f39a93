package launch

import (
	"cmp"
	"fmt"
	"io"
	"os"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// agent runs the ranks of one host for the supervisor, to which it has a tunnel on stdin and stdout. The supervisor
// makes every decision, except that the agent kills the ranks when the tunnel closes.
type agent struct {
	ownExecutable, tempDir string
	signals                <-chan syscall.Signal
	tunnel                 *tunnel

	backend     *localBackend
	ranks       map[int]agentRank
	exits       <-chan rankExit // nil before the ranks start, and once no process is left
	exitReports sync.WaitGroup  // goroutines that send msgRankExited
	outputs     sync.WaitGroup  // goroutines that must finish before msgFinished
	stdin       stdinPipe
	jobDone     chan struct{} // closed once no process is left

	// Both are nil until this process receives a termination signal. Ranks that exit afterwards count as lost.
	hostFailure *failure
	graceTimer  <-chan time.Time
}

type agentRank struct {
	rankStreams
	pmiForwarded chan struct{} // closed once all its PMI requests are in the tunnel
}

func runAgent(config launchConfig, signals <-chan syscall.Signal) int {
	defer os.RemoveAll(config.TempDir) //nolint:errcheck // the parent process removes it too
	fmt.Printf("\n%s%s %s %s\n", agentReadyPrefix, agentProtocol, platform, getKernelIdentity())
	a := &agent{
		ownExecutable: config.Executable, tempDir: config.TempDir, signals: signals, tunnel: newTunnel(os.Stdin, os.Stdout),
		ranks: map[int]agentRank{}, jobDone: make(chan struct{}),
	}
	status := a.serve()
	// Close the tunnel first, or the supervisor could mistake the killed ranks for a finished job.
	a.tunnel.closeWithError(errSessionEnded)
	a.killRanks()
	return status
}

func (a *agent) serve() int {
	for control := a.tunnel.control; ; {
		select {
		case <-a.tunnel.closed:
			return 0
		case m := <-control:
			a.handleMessage(m)
		case exit, more := <-a.exits:
			if more {
				a.reportExit(exit)
			} else {
				a.finishJob()
			}
		case sig := <-a.signals:
			if !isTerminationSignal(sig) {
				continue
			}
			cause := "weft's agent received " + describeSignal(sig)
			if sig == unix.SIGKILL || a.exits == nil && a.hostFailure == nil {
				fmt.Fprintln(os.Stderr, cause)
				return newSignalFailure(sig).status
			}
			a.terminateRanks(sig, cause)
		case <-a.graceTimer:
			a.killRanks()
		}
	}
}

// terminateRanks gives the ranks their grace period when the host is shutting down or the job is preempted there.
func (a *agent) terminateRanks(sig syscall.Signal, cause string) {
	if a.hostFailure == nil {
		a.hostFailure = newHostLostFailure(cause)
		a.backend.signalAll(sig)
		a.graceTimer = time.After(cmp.Or(a.backend.spec.GracePeriod, signalGracePeriod))
	}
}

func (a *agent) handleMessage(m message) {
	switch m.Kind {
	case msgConfigure:
		go a.tunnel.runHeartbeat(m.Config.HostTimeout)
		warning := enterWorkingDirectory(m.Config)
		failed := a.prepareHost(m.Config)
		if failed != nil {
			a.reportStartFailure(failed)
		} else {
			a.tunnel.send(message{Kind: msgReady, Text: warning})
		}
	case msgStart:
		if failed := a.startRanks(); failed != nil {
			a.reportStartFailure(failed)
		}
	case msgStdinChunk:
		if a.exits != nil {
			a.outputs.Go(func() {
				count := a.stdin.deliverChunk(m.Data, a.jobDone)
				a.tunnel.send(message{Kind: msgStdinConsumed, Count: count})
			})
		}
	case msgSignal:
		if sig := unix.SignalNum(m.Text); sig == unix.SIGKILL {
			a.killRanks()
		} else if a.exits != nil {
			a.backend.signalAll(sig)
		}
	}
}

func (a *agent) reportStartFailure(failed *failure) {
	a.tunnel.send(message{Kind: msgStartFailed, Status: failed.status, Text: failed.cause})
}

func (a *agent) startRanks() *failure {
	readEnd, writeEnd, err := os.Pipe()
	if err != nil {
		return newFailure(statusFailed, "%v", err)
	}
	a.stdin = stdinPipe{readEnd, writeEnd, readEnd.Fd()}
	go func() {
		_, _ = io.Copy(writeEnd, a.tunnel.getStream(0, stdinStream)) // cannot fail while readEnd is open
		_ = writeEnd.Close()
	}()
	a.backend.stdinFD = a.stdin.readFD
	a.exits = a.backend.getExits()
	return a.backend.startRanks(a.attachRank)
}

func (a *agent) attachRank(rank int, streams rankStreams) bool {
	a.outputs.Go(func() { a.tunnel.getStream(rank, stdoutStream).copyFrom(streams.stdout) })
	a.outputs.Go(func() { a.tunnel.getStream(rank, stderrStream).copyFrom(streams.stderr) })
	a.outputs.Go(func() { a.tunnel.getStream(rank, monitorStream).copyFrom(streams.monitor) })
	go readChunks(a.tunnel.getStream(rank, monitorStream), streams.monitor.tryWrite)
	supervisor := a.tunnel.getStream(rank, pmiStream)
	forwarded := make(chan struct{})
	go func() {
		defer close(forwarded)
		supervisor.copyFrom(streams.pmi)
	}()
	// If the rank does not read its replies, the stream's window fills, which the supervisor detects.
	go readChunks(supervisor, streams.pmi.tryWrite)
	a.ranks[rank] = agentRank{streams, forwarded}
	return true
}

// reportExit sends msgRankExited after all of the rank's PMI requests.
func (a *agent) reportExit(exit rankExit) {
	rank := a.ranks[exit.rank]
	if a.hostFailure != nil {
		exit.failure, exit.killed = a.hostFailure, true
	}
	m := message{Kind: msgRankExited, Rank: exit.rank, Killed: exit.killed, HostLost: a.hostFailure != nil}
	if exit.failure != nil {
		m.Status, m.Text = exit.failure.status, exit.failure.cause
	}
	rank.pmi.beginDrain()
	a.exitReports.Go(func() {
		<-rank.pmiForwarded
		a.tunnel.send(m)
	})
}

func (a *agent) killRanks() {
	if a.exits != nil {
		a.backend.signalAll(unix.SIGKILL)
		waitForExits(a.exits, killTimeout, a.reportExit)
		a.finishJob()
	}
}

// finishJob runs after the last process has exited. It drains the ranks' streams and notifies the supervisor.
func (a *agent) finishJob() {
	a.exits = nil
	close(a.jobDone)
	a.backend.stopWaiting()
	for _, rank := range a.ranks {
		rank.stdout.beginDrain()
		rank.stderr.beginDrain()
		rank.monitor.beginDrain()
	}
	go func() {
		a.exitReports.Wait()
		a.tunnel.send(message{Kind: msgIdle})
		a.outputs.Wait()
		a.tunnel.send(message{Kind: msgFinished})
	}()
}
