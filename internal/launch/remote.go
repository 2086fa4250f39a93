package launch

import (
	"errors"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weft/weft/internal/hostlist"
)

// agentExitTimeout is how long an agent has to kill its ranks and exit.
const agentExitTimeout = killTimeout + time.Second

// remoteBackend runs the ranks of a job that has a list of hosts. An agent on each host, this one included, starts
// them and tunnels their streams to the supervisor.
type remoteBackend struct {
	hosts      []*remoteHost
	exitEvents chan rankExit
	// backendFailures receives the first failure that is not attributable to a rank.
	backendFailures chan<- *failure
	stdinConsumed   chan int       // the Count of each msgStdinConsumed
	unfinishedHosts sync.WaitGroup // hosts that have not finished
	bundle          *deployment
	pacer           *loginPacer

	mu sync.Mutex
	// busyCount is the number of hosts that have processes. When it returns to 0, exitEvents is closed and hasEnded is set.
	busyCount int
	hasEnded  bool
}

// remoteHost is the supervisor's connection to one agent.
type remoteHost struct {
	hostlist.Host
	ranks  []int
	shell  *remoteShell // nil until the first login attempt
	tunnel *tunnel      // nil until the agent runs
	agent  agentInfo
	// directoryWarning is set if the ranks cannot run in the launcher's working directory.
	directoryWarning string
	hasNewcomers     bool // its ranks are started for a running job
	idle             atomic.Bool
}

func (h *remoteHost) newStartFailure(status int, cause string) *failure {
	return newFailure(status, "cannot start ranks on %s: %s", h.Name, cause)
}

// closeAndDescribe closes a remote shell session that failed with err, and returns the cause.
func (h *remoteHost) closeAndDescribe(err error) string {
	if !errors.Is(err, errSessionEnded) {
		h.shell.closeSession(0)
		return err.Error()
	}
	h.shell.closeSession(agentExitTimeout)
	return h.shell.describeExit()
}

func (r *remoteBackend) startRanks(attach attachFunc) *failure {
	failed := r.startHosts(r.hosts, attach)
	go r.forwardStdin(r.hosts[0].tunnel)
	return failed
}

// addBusyHosts adds delta to r.busyCount, unless the job has ended.
func (r *remoteBackend) addBusyHosts(delta int) (added bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.hasEnded {
		return false
	}
	r.busyCount += delta
	if r.busyCount == 0 {
		r.hasEnded = true
		close(r.exitEvents)
	}
	return true
}

func (r *remoteBackend) startHosts(hosts []*remoteHost, attach attachFunc) *failure {
	if !r.addBusyHosts(len(hosts)) {
		return newJobEndedFailure()
	}
	for _, h := range hosts {
		h.tunnel.send(message{Kind: msgStart})
	}
	for _, h := range hosts {
		for _, rank := range h.ranks {
			t := h.tunnel
			attach(rank, rankStreams{
				stdout: t.getStream(rank, stdoutStream), stderr: t.getStream(rank, stderrStream),
				pmi: t.getStream(rank, pmiStream), monitor: t.getStream(rank, monitorStream),
			})
		}
		r.unfinishedHosts.Go(func() { r.serveHost(h) })
	}
	return nil
}

// serveHost handles a host's control messages until it has finished or is lost.
func (r *remoteBackend) serveHost(h *remoteHost) {
	markIdle := sync.OnceFunc(func() {
		h.idle.Store(true)
		r.addBusyHosts(-1)
	})
	defer markIdle()
	running := make(map[int]bool, len(h.ranks))
	for _, rank := range h.ranks {
		running[rank] = true
	}
	anyFailed := false
	for m := range h.tunnel.control {
		switch {
		case m.Kind == msgRankExited && running[m.Rank]:
			delete(running, m.Rank)
			exit := rankExit{rank: m.Rank, killed: m.Killed, hostLost: m.HostLost}
			if m.Status != 0 {
				exit.failure = &failure{m.Status, m.Text}
				anyFailed = true
			}
			r.exitEvents <- exit
		case m.Kind == msgStartFailed && h.hasNewcomers:
			h.tunnel.closeWithError(errSessionEnded)
			h.shell.closeSession(agentExitTimeout)
			r.reportLostRanks(h, running, newFailure(m.Status, "was not started: %s", m.Text))
			return
		case m.Kind == msgStartFailed:
			r.reportFailure(h.newStartFailure(m.Status, m.Text))
		case m.Kind == msgStdinConsumed:
			r.consumeStdin(m.Count)
		case m.Kind == msgIdle:
			clear(running)
			markIdle()
		case m.Kind == msgFinished:
			h.tunnel.closeWithError(errSessionEnded)
			h.shell.closeSession(agentExitTimeout)
			return
		}
	}

	cause := h.closeAndDescribe(h.tunnel.getError())
	// A host that shuts down may kill its ranks first, and then their exits already report the failure.
	if len(running) == 0 && !anyFailed {
		r.reportFailure(newFailure(statusFailed, "host %s was lost before all its output was received: %s", h.Name, cause))
	}
	r.reportLostRanks(h, running, newHostLostFailure(cause))
}

func (r *remoteBackend) reportLostRanks(h *remoteHost, running map[int]bool, failed *failure) {
	for _, rank := range h.ranks {
		if running[rank] {
			r.exitEvents <- rankExit{rank: rank, failure: failed, killed: true, hostLost: true}
		}
	}
}

func (r *remoteBackend) reportFailure(failed *failure) {
	select {
	case r.backendFailures <- failed:
	default:
	}
}

func (r *remoteBackend) getExits() <-chan rankExit { return r.exitEvents }

func (r *remoteBackend) signalAll(sig syscall.Signal) {
	for _, h := range r.hosts {
		h.tunnel.send(message{Kind: msgSignal, Text: unix.SignalName(sig)})
	}
}

func (r *remoteBackend) stopWaiting() {
	go func() {
		for range r.exitEvents { // newcomers can exceed its capacity
		}
	}()
	for _, h := range r.hosts {
		if !h.idle.Load() {
			h.tunnel.closeWithError(errors.New("the agent did not respond to the request to kill its processes"))
		}
	}
}

func (r *remoteBackend) wait() { r.unfinishedHosts.Wait() }

func (r *remoteBackend) close() { closeSessions(r.hosts) }

func closeSessions(hosts []*remoteHost) {
	var shells sync.WaitGroup
	for _, h := range hosts {
		if h.shell != nil {
			shells.Go(func() { h.shell.closeSession(agentExitTimeout) })
		}
	}
	shells.Wait()
}
