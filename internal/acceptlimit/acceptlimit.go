// Package acceptlimit runs an accept loop that bounds the resources held by unauthenticated connections.
package acceptlimit

import (
	"context"
	"net"
	"slices"
	"sync"
	"time"
)

const (
	// A connection must authenticate within authTimeout, or within evictionAge once there are maxPending.
	authTimeout = 10 * time.Second
	evictionAge = 500 * time.Millisecond
	maxPending  = 128
	// retryInterval is the wait for a free slot, or for descriptors after a failed accept.
	retryInterval = 10 * time.Millisecond
)

// Serve calls handle on a new goroutine for each connection, until ctx ends. It
// then closes the listener and the connections, and waits for those calls.
//
// A connection is closed when handle returns, or if handle does not call onAuthenticated
// in time. The peer may only have been stopped, so dialers should reconnect.
func Serve(ctx context.Context, listener net.Listener, handle func(conn net.Conn, onAuthenticated func())) {
	var handlers sync.WaitGroup
	defer handlers.Wait()
	defer CloseWith(ctx, listener)()
	var pending pendingList
	for ctx.Err() == nil {
		if !pending.reserveSlot() {
			time.Sleep(retryInterval)
			continue
		}
		conn, err := listener.Accept()
		if err != nil {
			if ctx.Err() == nil {
				time.Sleep(retryInterval)
			}
			continue
		}
		p := pending.add(conn)
		handlers.Go(func() {
			defer CloseWith(ctx, conn)()
			defer pending.remove(p)
			handle(conn, func() { pending.remove(p) })
		})
	}
}

// CloseWith closes c when ctx ends or the returned function is called.
func CloseWith(ctx context.Context, c interface{ Close() error }) func() {
	closeOnce := sync.OnceFunc(func() { _ = c.Close() })
	stop := context.AfterFunc(ctx, closeOnce)
	return func() {
		stop()
		closeOnce()
	}
}

type pendingConn struct {
	conn       net.Conn
	acceptedAt time.Time
	timer      *time.Timer
}

type pendingList struct {
	mu sync.Mutex
	// conns has the oldest first.
	conns []*pendingConn
}

func (l *pendingList) add(conn net.Conn) *pendingConn {
	l.mu.Lock()
	defer l.mu.Unlock()
	p := &pendingConn{conn: conn, acceptedAt: time.Now()}
	p.timer = time.AfterFunc(authTimeout, func() { l.closeIfPending(p) })
	l.conns = append(l.conns, p)
	return p
}

// closeIfPending holds the lock, so that no connection is closed after onAuthenticated has returned.
func (l *pendingList) closeIfPending(p *pendingConn) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if slices.Contains(l.conns, p) {
		_ = p.conn.Close() // its handler then fails and returns
	}
}

func (l *pendingList) remove(p *pendingConn) {
	p.timer.Stop()
	l.mu.Lock()
	defer l.mu.Unlock()
	l.conns = slices.DeleteFunc(l.conns, func(other *pendingConn) bool { return other == p })
}

// reserveSlot reports whether another connection may be accepted. At the limit it evicts the oldest, if that is old enough.
func (l *pendingList) reserveSlot() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.conns) >= maxPending && time.Since(l.conns[0].acceptedAt) >= evictionAge {
		_ = l.conns[0].conn.Close() // its handler then fails and returns
		l.conns = slices.Delete(l.conns, 0, 1)
	}
	return len(l.conns) < maxPending
}
