package engine

import (
	"cmp"
	"context"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/weft/weft/internal/wire"
)

// shutdownState is the state of closing. A rank flushes, sends Closing and goes on serving requests. A token passes up the live
// ranks as each has done so. When it reaches the last, Disconnect frames spread over every connection.
type shutdownState struct {
	started, announced, disconnecting bool
	// isCanceled is set if the context of Close had ended before the call.
	isCanceled bool
	// hasToken is set once the token has arrived. tokenSentTo is the rank that it was passed to.
	hasToken    bool
	tokenSentTo *conn
	// failedRanks holds the encoded ranks whose failure has been reported to peers.
	failedRanks []byte
	// stopErr is why the engine has stopped, or nil.
	stopErr    error
	goroutines sync.WaitGroup
}

// getErr returns why no operation may start, or nil.
func (s *shutdownState) getErr() error {
	if s.started {
		return errEndpointClosed
	}
	return s.stopErr
}

// Close fails unfinished operations, calls onClosing without the lock, serves peers until every live rank has called Close, and
// frees the engine. If ctx ends first, peers see a failure. It reports whether the call was valid.
func (e *Engine) Close(ctx context.Context, onClosing func()) (bool, error) {
	e.mu.lock()
	if e.isCalledByHandler() {
		e.mu.unlock()
		return false, errInHandler
	}
	if e.shutdown.started {
		e.mu.unlock()
		return false, errEndpointClosed
	}
	e.shutdown.started, e.shutdown.isCanceled = true, ctx.Err() != nil
	err := e.shutdown.stopErr
	if err == nil {
		err = e.drainForClose(ctx, onClosing)
	}
	for e.handlers.running {
		// The handler's message may lie in a ring.
		e.mu.unlock()
		time.Sleep(tick)
		e.mu.lock()
	}
	e.stop(errEndpointClosed)
	e.unlockAndHandOff()
	e.shutdown.goroutines.Wait()
	e.waitForLogs(ctx)
	return true, cmp.Or(err, e.ticker.poller.Close())
}

func (e *Engine) drainForClose(ctx context.Context, onClosing func()) error {
	teams := slices.Collect(entries(e, e.teams.byID))
	for _, t := range teams {
		t.rejectNewOps(errEndpointClosed)
	}
	e.abortAll(e.listOps(), func(o *op) error {
		if o.detached {
			return nil
		}
		return errEndpointClosed
	})
	e.unlockAndHandOff()
	onClosing()
	e.mu.lock()
	failure := e.disconnectExternalPeers(ctx)
	for _, t := range teams {
		if t.externalConn != nil {
			continue
		}
		err := t.flushForClose(ctx)
		if err != nil && (ctx.Err() != nil || e.shutdown.stopErr != nil) {
			return err
		}
		// A rejection concerns only this rank, which the others still need.
		failure = cmp.Or(failure, err)
	}
	e.LogLocked(slog.LevelDebug, "closing")
	e.shutdown.announced = true
	// Peers must see a canceled Close as a failure, and not as a close that a failure follows.
	if ctx.Err() == nil {
		for c := range e.conns.connectedRanks {
			e.sendControlWord(c, wire.Closing, 0, 0)
		}
	}
	e.passCloseToken()
	return cmp.Or(e.wait(ctx, &waitCondition{reason: forClose}, e.areAllDisconnected), failure)
}

func (e *Engine) areAllDisconnected() bool {
	if !e.shutdown.disconnecting {
		return false
	}
	for _, c := range e.links.byDescriptor {
		if !c.isExternal() && (!c.receivedDisconnect || c.hasPendingSends) {
			return false
		}
	}
	return true
}

func (e *Engine) passCloseToken() {
	if !e.shutdown.announced || e.shutdown.disconnecting {
		return
	}
	own, _ := e.conns.findIndex(e.config.Rank)
	if !e.shutdown.hasToken && slices.ContainsFunc(e.conns.ranks[:own], (*conn).isLiveRank) {
		return
	}
	switch next := e.findRingNeighbor(1); {
	case next == nil || next.rank < e.config.Rank:
		e.startDisconnecting()
	case next != e.shutdown.tokenSentTo:
		e.shutdown.tokenSentTo = next
		e.sendControlWord(next, wire.CloseToken, 0, 0)
	}
}

func (e *Engine) onCloseToken(c *conn) {
	if c.isExternal() {
		e.failProtocol(c, wire.Header{Meta: uint64(wire.CloseToken)})
		return
	}
	e.shutdown.hasToken = true
	e.passCloseToken()
}

// onClosing fails what would wait for ever. The peer still handles active messages and RMA.
func (e *Engine) onClosing(c *conn) {
	c.closing, c.open = true, false
	for t := range entries(e, e.teams.byID) {
		t.signalEndedMembers()
	}
	e.waitForTransmission(c)
	c.revokeCredit(wire.CollectiveChannel + 1)
	e.abortConnOps(c, func(o *op) error {
		if o.channel <= wire.CollectiveChannel {
			return o.wrapPeerError(errPeerClosed)
		}
		return nil
	})
	e.recheckWildcards()
	e.advanceAgreements()
}

func (e *Engine) onDisconnect(c *conn) {
	if c.isExternal() {
		e.failConnection(c, errPeerDisconnected)
		return
	}
	if !e.shutdown.announced {
		e.failProtocol(c, wire.Header{Meta: uint64(wire.Disconnect)})
		return
	}
	c.receivedDisconnect = true
	e.startDisconnecting()
}

func (e *Engine) startDisconnecting() {
	e.waiters.signalChange()
	if !e.shutdown.disconnecting {
		e.shutdown.disconnecting = true
		for c := range e.conns.connectedRanks {
			e.sendDisconnect(c)
		}
	}
}

// sendDisconnect sends the last frame. Once both have been read, neither end holds
// unread bytes, which would make its close a reset.
func (e *Engine) sendDisconnect(c *conn) {
	e.abortConnOps(c, func(*op) error { return errEndpointClosed })
	e.waitForTransmission(c)
	c.revokeCredit(wire.ChannelCount)
	e.sendControlWord(c, wire.Disconnect, 0, 0)
	c.sentDisconnect = true
}

// stop ends every connection and operation at once. No handler may be running.
func (e *Engine) stop(cause error) {
	if e.shutdown.stopErr != nil {
		return
	}
	e.shutdown.stopErr = cause
	e.conns.cancelDials()
	if e.handlers.registered.Swap(false) {
		enginesWithHandlers.Add(-1)
	}
	for t := range entries(e, e.teams.byID) {
		t.rejectNewOps(cause)
	}
	e.abortAll(e.listOps(), func(*op) error { return cause })
	for c := range e.conns.all {
		if c.err == nil {
			e.detachLink(c, cause)
		}
	}
	for _, c := range e.links.byDescriptor {
		// An external peer that has been removed keeps its link until the next progress iteration.
		e.detachLink(c, cause)
	}
	e.links.resetInterfaces()
	e.notifiers.stop()
	e.devices.goroutines.Close()
	e.waiters.wakeAll()
	e.ticker.poller.Wake()
}
