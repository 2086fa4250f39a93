// Package inflight counts the operations in progress on an object, so that its Close can wait for them.
package inflight

import (
	"context"
	"net"
	"sync"
)

// Group is a sync.WaitGroup that rejects new operations once it is closed. The zero value is open.
type Group struct {
	mu         sync.Mutex
	closed     bool
	operations sync.WaitGroup
}

// Begin counts one operation until End. It returns net.ErrClosed once CloseAndWait has been called.
func (g *Group) Begin() error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.closed {
		return net.ErrClosed
	}
	g.operations.Add(1)
	return nil
}

// End ends an operation that Begin counted.
func (g *Group) End() { g.operations.Done() }

// Go runs f as an operation on a new goroutine. The caller must be within an operation, or precede CloseAndWait.
func (g *Group) Go(f func()) { g.operations.Go(f) }

// AfterFunc is Go, but starts the goroutine only when ctx ends. The operation counts from now.
func (g *Group) AfterFunc(ctx context.Context, f func()) {
	g.operations.Add(1)
	context.AfterFunc(ctx, func() {
		defer g.End()
		f()
	})
}

// CloseAndWait rejects new operations, and waits for the others to end.
func (g *Group) CloseAndWait() {
	g.mu.Lock()
	g.closed = true
	g.mu.Unlock()
	g.operations.Wait()
}
