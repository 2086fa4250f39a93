package engine

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/internal/wire"
)

// A connection is made by whichever end can dial the other, since a firewall or NAT may block one direction. A rank whose dial
// gets no response sends a DialRequest by way of other ranks. The failure ring, which both ends dial, gives that a route.

// connect starts to make the connection if nothing else has. If that fails, so has the peer.
func (e *Engine) connect(c *conn) {
	c.requested = true
	e.startDial(c)
}

func (e *Engine) startDial(c *conn) {
	if !c.dialing && e.needsLink(c) {
		ctx, stop := context.WithCancelCause(e.conns.dialContext)
		c.dialing, c.cancelDial = true, stop
		e.shutdown.goroutines.Go(func() {
			defer stop(nil)
			e.dial(ctx, c)
		})
	}
}

// needsLink reports whether c can still be connected, and no dial of the peer has been admitted.
func (e *Engine) needsLink(c *conn) bool {
	return c.link == nil && c.err == nil && !c.accepting && e.shutdown.stopErr == nil
}

// dial runs without the lock. When two ranks have committed to their dials at once, the lower rank's wins. The other is
// declined, and is retried in case the winner's fails.
func (e *Engine) dial(ctx context.Context, c *conn) {
	for retryDelay, total := time.Millisecond, time.Duration(0); ; retryDelay, total = min(2*retryDelay, time.Second), total+retryDelay {
		l, err := e.config.Dial(ctx, c.rank, pendingDial{e, c})
		if err != nil && ctx.Err() != nil {
			err = context.Cause(ctx)
		}
		declined := errors.Is(err, transport.ErrDeclined) && total < e.config.StallTimeout+time.Minute
		if declined {
			select {
			case <-time.After(retryDelay):
			case <-ctx.Done():
			}
		}
		e.mu.lock()
		retry := declined && e.needsLink(c)
		c.dialing, c.dialCommitted = retry, false
		if err == nil {
			e.attachLink(c, l)
		} else if !retry && e.needsLink(c) && e.dependsOn(c) {
			e.failConnection(c, fmt.Errorf("connecting: %w", err))
		}
		e.unlockAndHandOff()
		if !retry {
			return
		}
	}
}

// dependsOn reports whether the lack of a link to c means that the peer has failed. It does not if only the peer asked
// for one, or if the peer may have closed: the ring's predecessor can do so once this rank has.
func (e *Engine) dependsOn(c *conn) bool {
	return c.requested || c.reportedFailed || !e.shutdown.announced && c == e.findPredecessorToDial()
}

// pendingDial implements transport.PendingDial.
type pendingDial struct {
	e *Engine
	c *conn
}

func (d pendingDial) Commit() bool {
	d.e.mu.lock()
	defer d.e.mu.unlock()
	d.c.dialCommitted = d.e.needsLink(d.c)
	return d.c.dialCommitted
}

func (d pendingDial) RequestReverseDial() {
	d.e.mu.lock()
	defer d.e.unlockAndHandOff()
	if d.e.needsLink(d.c) && d.e.dependsOn(d.c) {
		// One stopped rank blocks only one of the two routes.
		for _, direction := range []uint16{wire.Ascending, wire.Descending} {
			d.e.forwardDialRequest(direction, uint64(d.e.config.Rank), uint64(d.c.rank))
		}
	}
}

func (e *Engine) onDialRequest(from *conn, h wire.Header) {
	origin, target := h.Route, h.Word
	switch {
	case from.isExternal():
		e.failProtocol(from, h)
	case int(target) != e.config.Rank:
		e.forwardDialRequest(h.Aux(), origin, target)
	default:
		// A newcomer repeats its request until this rank has learned its address.
		if index, found := e.conns.findIndex(int(origin)); found {
			e.startDial(e.conns.ranks[index])
		}
	}
}

// forwardDialRequest sends a request to the connected rank that is nearest to target in direction, if one is nearer than
// this rank. The origin repeats its request, so one may be dropped, and none accumulate for a stopped rank.
func (e *Engine) forwardDialRequest(direction uint16, origin, target uint64) {
	const maxQueuedFrames = 64
	getDistance := func(rank int) uint64 {
		if direction == wire.Ascending {
			return target - uint64(rank)
		}
		return uint64(rank) - target
	}
	var nextHop *conn
	shortest := getDistance(e.config.Rank)
	for c := range e.conns.connectedRanks {
		if distance := getDistance(c.rank); distance < shortest && c.queuedControlFrames < maxQueuedFrames {
			nextHop, shortest = c, distance
		}
	}
	if nextHop != nil {
		e.sendControl(nextHop, wire.Header{Meta: wire.Meta(wire.DialRequest, wire.ControlChannel, direction), Route: origin, Word: target}, nil)
	}
}

// AdmitPeer decides whether rank, which has dialed, may open a link. If so, AttachLink must follow.
func (e *Engine) AdmitPeer(rank int) bool {
	e.mu.lock()
	defer e.mu.unlock()
	c := e.conns.getOrAdd(rank)
	if !e.needsLink(c) || c.dialCommitted && e.config.Rank <= rank {
		return false
	}
	c.accepting = true
	return true
}

// AttachLink takes over the link to an admitted rank. l is nil if opening it failed.
func (e *Engine) AttachLink(rank int, l transport.Link) {
	e.mu.lock()
	defer e.unlockAndHandOff()
	c := e.conns.getOrAdd(rank)
	c.accepting = false
	switch {
	case l != nil:
		if c.dialing {
			c.cancelDial(nil)
		}
		e.attachLink(c, l)
	case e.dependsOn(c):
		e.startDial(c)
	}
}
