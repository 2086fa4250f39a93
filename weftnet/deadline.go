package weftnet

import (
	"context"
	"sync"
	"sync/atomic"
	"time"
)

// deadline is a context that is canceled at an adjustable time. It must be set before use.
type deadline struct {
	current atomic.Pointer[context.Context]

	mu     sync.Mutex
	cancel context.CancelFunc
	expiry time.Time
	timer  *time.Timer
	closed bool
}

func (d *deadline) context() context.Context { return *d.current.Load() }

// set keeps a context that is still live, since a call may be waiting on it. It reports false after close.
func (d *deadline) set(at time.Time) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.closed {
		return false
	}
	if d.cancel == nil || d.context().Err() != nil {
		ctx, cancel := context.WithCancel(context.Background())
		d.cancel = cancel
		d.current.Store(&ctx)
	}
	d.expiry = at
	d.updateTimer()
	return true
}

// updateTimer cancels the context if the deadline has passed, and otherwise arms the timer.
func (d *deadline) updateTimer() {
	if d.timer != nil {
		d.timer.Stop()
	}
	if d.expiry.IsZero() {
		return
	}
	switch remaining := time.Until(d.expiry); {
	case remaining <= 0:
		d.cancel()
	case d.timer != nil:
		d.timer.Reset(remaining)
	default:
		d.timer = time.AfterFunc(remaining, func() {
			d.mu.Lock()
			defer d.mu.Unlock()
			d.updateTimer()
		})
	}
}

// close cancels the context permanently.
func (d *deadline) close() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.closed = true
	d.expiry = time.Unix(1, 0)
	d.updateTimer()
}
