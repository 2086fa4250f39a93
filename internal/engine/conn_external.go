package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"

	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/internal/wire"
)

// An external peer is the other end of a client-server connection. It is no rank of the job, so it takes no part in the failure
// ring, failure notifications or the close token. On its connection, team number 0 stands for the dialed team. Either end sends
// Disconnect, and the other responds by closing the link.

var errPeerDisconnected = fmt.Errorf("the peer has %w the connection", ErrClosed)

// AddExternalPeer takes over a link to an external peer, and returns the team of the two, in which this end has the given rank.
// index stands for the peer's job rank: it must be at least wire.JobRankLimit, and never be used again.
func (e *Engine) AddExternalPeer(l transport.Link, name string, index, rank int) (*Team, error) {
	e.mu.lock()
	defer e.unlockAndHandOff()
	if err := e.shutdown.getErr(); err != nil {
		return nil, errors.Join(err, l.Close())
	}
	t := e.newTeam()
	c := &conn{rank: index, route: noRoute, dialedTeam: t, name: name}
	e.conns.external[index] = c
	addresses := []Address{{JobRank: index}, {JobRank: index}}
	addresses[rank] = t.Address()
	t.setMembers(rank, addresses)
	e.attachLink(c, l)
	return t, nil
}

func (c *conn) isExternal() bool { return c.dialedTeam != nil }

// getTeamID returns this engine's number for the team of a frame from c.
func (c *conn) getTeamID(h wire.Header) uint32 {
	if h.Team() == 0 && c.isExternal() {
		return c.dialedTeam.id
	}
	return h.Team()
}

// ExternalPeerIndex returns the index of the team's external peer, or -1 if it has none.
func (t *Team) ExternalPeerIndex() int {
	if t.externalConn == nil {
		return -1
	}
	return t.externalConn.rank
}

func (e *Engine) listTeamsWith(external *conn) (teams []*Team) {
	for _, t := range e.teams.byID {
		if t.externalConn == external {
			teams = append(teams, t)
		}
	}
	return teams
}

func (e *Engine) failExternalConnection(c *conn, cause error) {
	if c.sentDisconnect {
		cause = errTeamClosed
	} else if !errors.Is(cause, ErrClosed) {
		e.LogLocked(slog.LevelWarn, "peer lost", "peer", c.String(), "cause", cause)
		cause = peerFailure{cause, c}
	}
	e.detachLink(c, cause)
	for _, t := range e.listTeamsWith(c) {
		t.findFailedMember()
	}
	e.recheckWildcards()
	e.advanceAgreements()
}

// Disconnect ends the connection of a team from AddExternalPeer, and closes every team that uses it. It waits for the peer for
// at most the stall timeout. It reports whether the call was valid.
func (t *Team) Disconnect(ctx context.Context) (bool, error) {
	e := t.e
	e.mu.lock()
	defer e.unlockAndHandOff()
	switch {
	case e.isCalledByHandler():
		return false, errInHandler
	case t.err != nil || t.draining:
		return false, cmp.Or(t.err, errTeamClosed)
	}
	return true, e.disconnect(ctx, t.externalConn)
}

func (e *Engine) disconnect(parent context.Context, c *conn) (err error) {
	ctx, cancel := context.WithTimeout(parent, e.config.StallTimeout)
	defer cancel()
	// A call that cannot wait, such as Listener.Close, must not poll, which runs handlers.
	err = parent.Err()
	mayWait := err == nil
	teams := e.listTeamsWith(c)
	for _, t := range teams {
		t.draining = true
	}
	e.retryQueuedAMs()
	for i := 0; mayWait && i < len(teams); i++ {
		err = cmp.Or(err, teams[i].flushForClose(ctx))
	}
	for _, t := range teams {
		t.rejectNewOps(errTeamClosed)
	}
	if mayWait {
		err = cmp.Or(err, e.wait(ctx, &waitCondition{expectedConn: c, reason: forClose},
			func() bool { return c.replyBacklog == 0 || c.err != nil }))
	}
	e.abortConnOps(c, func(*op) error { return errTeamClosed })
	// With no Disconnect frame, the peer sees a failure, and so knows that messages may be missing.
	if ctx.Err() == nil {
		e.sendDisconnect(c)
		e.flushSendQueues(keepLock)
	}
	if mayWait {
		err = cmp.Or(err, e.wait(ctx, &waitCondition{expectedConn: c, reason: forClose}, func() bool { return c.err != nil }))
	}
	if c.link != nil {
		// A handler may be reading its message from the link, so the progress loop must close it.
		c.replaceLink(closedLink{c.link})
		e.links.activate(c)
		e.wakeProgress()
	}
	if e.conns.external[c.rank] == c {
		delete(e.conns.external, c.rank)
		total := e.conns.removedTraffic[c.caps.Transport]
		total.Add(new(c.getTraffic()))
		e.conns.removedTraffic[c.caps.Transport] = total
	}
	if errors.Is(err, context.DeadlineExceeded) && parent.Err() == nil {
		return c.dialedTeam.members[1-c.dialedTeam.rank].wrapPeerError(fmt.Errorf("%w: it did not receive what was sent within the stall timeout of %v", ErrStalled, e.config.StallTimeout))
	}
	return err
}

// disconnectExternalPeers ends the client-server connections concurrently, so that none waits for another.
func (e *Engine) disconnectExternalPeers(ctx context.Context) (first error) {
	var all sync.WaitGroup
	for _, c := range e.conns.external {
		all.Go(func() {
			e.mu.lock()
			defer e.unlockAndHandOff()
			err := e.disconnect(ctx, c)
			first = cmp.Or(first, err)
		})
	}
	e.unlockAndHandOff()
	all.Wait()
	e.mu.lock()
	return first
}

// closedLink is a link that the next poll finds to have failed.
type closedLink struct{ transport.Link }

func (closedLink) Next() (wire.Header, []byte) {
	return wire.Header{Meta: uint64(wire.LinkFailed)}, nil
}
func (closedLink) Receive() bool            { return true }
func (closedLink) Err() error               { return errTeamClosed }
func (closedLink) Arm() transport.ArmResult { return transport.NotArmed }
