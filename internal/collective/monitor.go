package collective

import (
	"context"
	"sync"
	"time"
)

// failurePollInterval is how often a waiting CreateTeam checks for a member that has failed or closed.
const failurePollInterval = 250 * time.Millisecond

// monitorSet lets the calls that wait for the same thing share one periodic check. If each
// had its own, thousands of concurrent calls would delay each other, and so make ever more checks.
type monitorSet[K comparable] struct {
	mu    sync.Mutex
	byKey map[K]*monitor
}

type monitor struct {
	// ctx ends when the check fails, with the error as its cause.
	ctx         context.Context
	cancel      context.CancelCauseFunc
	timer       *time.Timer
	waiterCount int
}

// acquire returns the monitor of key, which the caller must release. A new one calls check after each failurePollInterval.
func (s *monitorSet[K]) acquire(key K, check func(context.Context) error) *monitor {
	s.mu.Lock()
	defer s.mu.Unlock()
	m := s.byKey[key]
	if m == nil || m.ctx.Err() != nil {
		ctx, cancel := context.WithCancelCause(context.Background())
		timer := time.AfterFunc(failurePollInterval, func() { cancel(pollUntilError(ctx, check)) })
		m = &monitor{ctx: ctx, cancel: cancel, timer: timer}
		if s.byKey == nil {
			s.byKey = map[K]*monitor{}
		}
		s.byKey[key] = m
	}
	m.waiterCount++
	return m
}

func (s *monitorSet[K]) release(key K, m *monitor) {
	s.mu.Lock()
	defer s.mu.Unlock()
	m.waiterCount--
	if m.waiterCount > 0 {
		return
	}
	m.timer.Stop()
	m.cancel(nil)
	if s.byKey[key] == m {
		delete(s.byKey, key)
	}
}

func pollUntilError(ctx context.Context, check func(context.Context) error) error {
	for ticks := time.Tick(failurePollInterval); ; {
		if err := check(ctx); err != nil {
			return err
		}
		select {
		case <-ticks:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}
