package launch

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/weft/weft/internal/hostlist"
)

// connectHosts prepares every host to start its ranks. If one fails, it disconnects from all.
func (s *supervisor) connectHosts() (processBackend, *failure) {
	bundle, failed := s.buildDeployment()
	if failed == nil {
		failed = s.waitUntilStartAllowed()
	}
	if failed != nil {
		return nil, failed
	}
	r := &remoteBackend{
		exitEvents: make(chan rankExit, s.countRanks()), backendFailures: s.backendFailures, stdinConsumed: make(chan int, 1),
		bundle: bundle, pacer: newLoginPacer(),
	}
	for i, ranks := range s.mapping.groupRanksByHost() {
		r.hosts = append(r.hosts, &remoteHost{Host: s.mapping.hosts[i], ranks: ranks})
	}

	failed = s.runOnHosts(r.hosts, func(ctx context.Context, h *remoteHost) *failure { return h.logIn(ctx, r.pacer, bundle) })
	if failed == nil {
		closeSessions(s.mergeAliases(r))
		failed = s.runOnHosts(r.hosts, func(ctx context.Context, h *remoteHost) *failure {
			return h.configure(ctx, bundle, s.newFirstBatch(h.ranks))
		})
	}
	if failed != nil {
		r.close()
		return nil, failed
	}
	s.printDirectoryWarning(r.hosts, bundle.config.Dir)
	return r, nil
}

// runOnHosts runs step for all hosts concurrently. It cancels the steps after a failure or a termination signal, or if
// none has finished for s.StartTimeout, and returns when all have returned.
func (s *supervisor) runOnHosts(hosts []*remoteHost, step func(context.Context, *remoteHost) *failure) (failed *failure) {
	type result struct {
		host   *remoteHost
		failed *failure
	}
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	results := make(chan result, len(hosts))
	for _, h := range hosts {
		go func() { results <- result{h, step(ctx, h)} }()
	}

	finished := map[*remoteHost]bool{}
	listPending := func() []*remoteHost {
		return slices.DeleteFunc(slices.Clone(hosts), func(h *remoteHost) bool { return finished[h] })
	}
	timeout := time.NewTimer(s.StartTimeout)
	timedOut := false
	for len(finished) < len(hosts) && failed == nil && !timedOut {
		select {
		case r := <-results:
			finished[r.host], failed = true, r.failed
			timeout.Reset(s.StartTimeout)
		case <-timeout.C:
			timedOut = true
		case sig := <-s.signals:
			failed = s.handleStartupSignal(sig, "waiting for "+formatHosts(listPending()))
		}
	}
	cancel()
	pending := listPending()
	for range pending {
		<-results
	}
	if timedOut {
		return newStartTimeoutFailure(pending, s.StartTimeout)
	}
	return failed
}

// formatHosts names the first of hosts, and the second or the number of the others.
func formatHosts(hosts []*remoteHost) string {
	switch len(hosts) {
	case 1:
		return hosts[0].Name
	case 2:
		return hosts[0].Name + " and " + hosts[1].Name
	}
	return fmt.Sprintf("%s and %d more hosts", hosts[0].Name, len(hosts)-1)
}

func newStartTimeoutFailure(lateHosts []*remoteHost, timeout time.Duration) *failure {
	// A host that was still queued for its login is not the cause.
	lateHosts = slices.DeleteFunc(lateHosts, func(h *remoteHost) bool { return h.shell == nil })
	if len(lateHosts) == 0 {
		return newFailure(statusFailed, "no login started within %v (--start-timeout)", timeout)
	}
	cause := fmt.Sprintf("the host was not ready within %v (--start-timeout)", timeout)
	if len(lateHosts) == 2 {
		cause += ", nor was " + lateHosts[1].Name
	} else if len(lateHosts) > 2 {
		cause += ", nor were " + formatHosts(lateHosts[1:])
	}
	return lateHosts[0].newStartFailure(statusFailed, cause+lateHosts[0].shell.stderrTail.String())
}

// configure has the host's agent find the programs.
func (h *remoteHost) configure(ctx context.Context, bundle *deployment, batch rankBatch) *failure {
	defer h.shell.closeOnCancel(ctx)()
	if len(bundle.packages) > 0 && h.agent.platform != platform {
		return h.newStartFailure(statusCannotRun, fmt.Sprintf(
			"the host is %s, but the package was built for %s; build an executable for each host", h.agent.platform, platform))
	}
	config := bundle.config
	config.Batch = batch
	h.tunnel.send(message{Kind: msgConfigure, Config: &config})
	go h.tunnel.runHeartbeat(config.HostTimeout)
	for m := range h.tunnel.control {
		switch m.Kind {
		case msgRequestProgram:
			go h.tunnel.getStream(m.Count, programStream).copyFrom(bytes.NewReader(bundle.packages[m.Count].contents))
		case msgStartFailed:
			return h.newStartFailure(m.Status, m.Text)
		case msgReady:
			h.directoryWarning = m.Text
			return nil
		}
	}
	return h.newStartFailure(statusFailed, h.closeAndDescribe(h.tunnel.getError()))
}

// prepareBatch logs in again, and starts another agent, so that it also tests whether the host is still there.
func (r *remoteBackend) prepareBatch(ctx context.Context, host hostlist.Host, batch rankBatch) (batchStarter, *failure) {
	h := &remoteHost{Host: host, hasNewcomers: true}
	for _, slot := range batch.Slots {
		h.ranks = append(h.ranks, slot.Rank)
	}
	ctx, cancel := context.WithTimeout(ctx, r.bundle.config.StartTimeout)
	defer cancel()
	failed := h.logIn(ctx, r.pacer, r.bundle)
	if failed == nil {
		failed = h.configure(ctx, r.bundle, batch)
	}
	if failed != nil && ctx.Err() != nil {
		failed = newStartTimeoutFailure([]*remoteHost{h}, r.bundle.config.StartTimeout)
	}
	start := func(attach attachFunc) *failure {
		r.hosts = append(r.hosts, h)
		return r.startHosts([]*remoteHost{h}, attach)
	}
	return batchStarter{start, func() { closeSessions([]*remoteHost{h}) }}, failed
}

// printDirectoryWarning prints one line for all the hosts whose ranks cannot run in dir.
func (s *supervisor) printDirectoryWarning(hosts []*remoteHost, dir string) {
	hosts = slices.DeleteFunc(slices.Clone(hosts), func(h *remoteHost) bool { return h.directoryWarning == "" })
	if len(hosts) > 0 {
		s.output.printMessage(fmt.Sprintf("warning: cannot use the working directory %s on %s: %s (see --wdir)",
			cmp.Or(dir, "(removed)"), formatHosts(hosts), hosts[0].directoryWarning))
	}
}
