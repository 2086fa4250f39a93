package rpc

import (
	"context"
	"errors"
	"time"

	"github.com/weft/weft"
)

// A long unary request takes memory from its client's part and from the server's total. A stopped or slow client must not hold
// the latter, so a fetch that outlasts its interval while other requests wait gives it up, and starts again once the client responds.

// minFetchInterval doubles with each restart, so a slow client finishes.
const minFetchInterval = 200 * time.Millisecond

var errFetchPreempted = errors.New("the fetch is preempted")

// getClientMemory returns one client's part of WithRequestMemory.
func (s *Server) getClientMemory() int64 { return max(int64(s.config.requestMemory)/4, 1) }

func (s *Server) getReservation(request *inbound) int64 {
	return min(int64(request.size()), s.getClientMemory())
}

// fetchRequest waits for memory, and returns the bytes of a reference. If it succeeds, freeMemory must follow.
func (c *serverConn) fetchRequest(ctx context.Context, request *inbound, isPooled bool) (payload, *Error) {
	amount := c.server.getReservation(request)
	if err := c.requestMemory.Acquire(ctx, amount); err != nil {
		return payload{}, convertError(err)
	}
	for interval := minFetchInterval; ; interval *= 2 {
		p, wasPreempted, failure := c.tryFetchRequest(ctx, request, isPooled, interval)
		if wasPreempted {
			failure = c.waitForClient(ctx, request)
		}
		if failure != nil {
			c.requestMemory.Release(amount)
		}
		if failure != nil || !wasPreempted {
			return p, failure
		}
	}
}

func (c *serverConn) tryFetchRequest(
	ctx context.Context, request *inbound, isPooled bool, interval time.Duration,
) (p payload, wasPreempted bool, failure *Error) {
	memory, amount := c.server.requestMemory, c.server.getReservation(request)
	if err := memory.Acquire(ctx, amount); err != nil {
		return payload{}, false, convertError(err)
	}
	preemptible, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer time.AfterFunc(interval, func() {
		ticker := time.NewTicker(minFetchInterval)
		defer ticker.Stop()
		// TryAcquire fails if any goroutine is waiting.
		for memory.TryAcquire(0) {
			select {
			case <-ticker.C:
			case <-preemptible.Done():
				return
			}
		}
		cancel(errFetchPreempted)
	}).Stop()
	p, failure = c.link.fetch(preemptible, request, isPooled)
	if failure != nil {
		memory.Release(amount)
	}
	return p, failure != nil && errors.Is(context.Cause(preemptible), errFetchPreempted), failure
}

// waitForClient reads one byte of a reference.
func (c *serverConn) waitForClient(ctx context.Context, request *inbound) *Error {
	if _, err := weft.RemoteAt[byte](c.link.peer, request.key, 0).GetValue(ctx, 0); err != nil {
		return convertTransportError(ctx, c.link.endpoint, err)
	}
	return nil
}

func (c *serverConn) freeMemory(request *inbound) {
	amount := c.server.getReservation(request)
	c.server.requestMemory.Release(amount)
	c.requestMemory.Release(amount)
}
