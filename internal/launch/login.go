package launch

import (
	"context"
	"fmt"
	"math/rand/v2"
	"regexp"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"
)

const (
	// By default sshd starts to drop connections once 10 are unauthenticated (MaxStartups). All of a job's logins may
	// pass through one such server, a jump host.
	minConcurrentLogins, maxConcurrentLogins = 8, 128

	maxLoginAttempts = 6
	// firstRetryDelay doubles with each attempt.
	firstRetryDelay = 200 * time.Millisecond
)

// loginPacer limits the number of logins that have not been accepted yet. As in TCP's slow start, each success raises
// the limit by one. After a server has dropped a login, the limit stays at minConcurrentLogins.
type loginPacer struct {
	slots *semaphore.Weighted

	mu         sync.Mutex
	limit      int // the slots that are free or held by a login
	anyDropped bool
}

func newLoginPacer() *loginPacer {
	p := &loginPacer{slots: semaphore.NewWeighted(maxConcurrentLogins), limit: minConcurrentLogins}
	p.slots.TryAcquire(maxConcurrentLogins - minConcurrentLogins)
	return p
}

func (p *loginPacer) acquireSlot(ctx context.Context) error { return p.slots.Acquire(ctx, 1) }

// releaseSlot ends a login, and adjusts the limit.
func (p *loginPacer) releaseSlot(accepted bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.anyDropped = p.anyDropped || !accepted
	step := 0
	if !p.anyDropped && p.limit < maxConcurrentLogins {
		step = 1
	} else if p.anyDropped && p.limit > minConcurrentLogins {
		step = -1
	}
	p.limit += step
	p.slots.Release(int64(1 + step))
}

// isLoginDropped reports whether a remote shell's stderr says that the server closed the connection before authentication.
// A jump host that denies the login closes it too, but a retry would only risk a lockout.
func isLoginDropped(stderr string) bool {
	const (
		dropped = `exchange_identification|banner exchange|Connection (closed|reset) by|Session open refused`
		denied  = `Permission denied|verification failed|authentication failures|Could not resolve|open failed`
	)
	return regexp.MustCompile(dropped).MatchString(stderr) && !regexp.MustCompile(denied).MatchString(stderr)
}

// logIn starts the host's agent. It retries a login that the server dropped.
func (h *remoteHost) logIn(ctx context.Context, pacer *loginPacer, bundle *deployment) *failure {
	for attempt := 1; ; attempt++ {
		cause, dropped := h.tryLogIn(ctx, pacer, bundle)
		switch {
		case cause == "":
			return nil
		case !dropped:
			return h.newStartFailure(statusFailed, cause)
		case attempt == maxLoginAttempts:
			return h.newStartFailure(statusFailed, fmt.Sprintf("after %d login attempts, %s", attempt, cause))
		}
		delay := firstRetryDelay << (attempt - 1)
		select {
		case <-time.After(delay + rand.N(delay)):
		case <-ctx.Done():
		}
	}
}

// tryLogIn returns the cause of its failure, or "", and whether the server dropped the login.
func (h *remoteHost) tryLogIn(ctx context.Context, pacer *loginPacer, bundle *deployment) (cause string, dropped bool) {
	if err := pacer.acquireSlot(ctx); err != nil {
		return err.Error(), false
	}
	accepted := false
	releaseSlot := sync.OnceFunc(func() { pacer.releaseSlot(accepted) })
	defer releaseSlot()
	shell, err := startRemoteShell(bundle.config.RemoteShell, h.Host)
	if err != nil {
		return err.Error(), false
	}
	h.shell = shell
	defer shell.closeOnCancel(ctx)()
	h.tunnel, h.agent, err = shell.startAgent(bundle, func() {
		accepted = true
		releaseSlot()
	})
	if err == nil {
		return "", false
	}
	cause = h.closeAndDescribe(err)
	return cause, !accepted && isLoginDropped(shell.stderrTail.String())
}
