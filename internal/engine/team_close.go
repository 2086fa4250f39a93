package engine

import (
	"cmp"
	"fmt"
	"maps"
	"time"

	"github.com/weft/weft/internal/wire"
)

// A successful Team.Close needs no notification, because every member is in it. A rank that
// frees a team alone, or waits long for the others, sends CloseTeam so that none waits for its messages.

// AnnounceClosing tells the members that this rank is waiting for them in Close. Its handlers can still send.
func (t *Team) AnnounceClosing() {
	t.e.mu.lock()
	defer t.e.unlockAndHandOff()
	if t.err != nil {
		return
	}
	t.closingAnnounced = true
	for i := range t.members {
		if m := &t.members[i]; m.conn.link != nil && i != t.rank {
			t.e.sendCloseTeam(m.conn, m.route, wire.WaitingInClose)
		}
	}
	t.e.flushSendQueues(keepLock)
}

func (t *Team) freeAlone() {
	e := t.e
	if e.teams.byID[t.id] != t {
		return
	}
	t.free()
	for i := range t.members {
		switch m := &t.members[i]; {
		case i == t.rank || m.closed || m.conn.err != nil:
		case m.conn.link != nil:
			e.sendCloseTeam(m.conn, m.route, wire.TeamFreed)
		default:
			// A member connects before it waits for this rank, and is told then.
			m.conn.closedRoutes = append(m.conn.closedRoutes, m.route)
		}
	}
	e.flushSendQueues(keepLock)
}

func (e *Engine) sendCloseTeam(c *conn, route uint64, aux uint16) {
	e.sendControl(c, wire.Header{Meta: wire.Meta(wire.CloseTeam, wire.ControlChannel, aux), Route: route}, nil)
}

// sendTeamState tells a peer that had no link at the time which teams are revoked, closing or freed.
func (e *Engine) sendTeamState(c *conn) {
	for t := range entries(e, e.teams.byID) {
		for i := range t.members {
			if m := &t.members[i]; m.conn == c && i != t.rank {
				t.collectives.OnMemberConnected(m)
				if t.closingAnnounced {
					e.sendCloseTeam(c, m.route, wire.WaitingInClose)
				}
			}
		}
	}
	for _, route := range c.closedRoutes {
		e.sendCloseTeam(c, route, wire.TeamFreed)
	}
	c.closedRoutes = nil
}

func (e *Engine) onCloseTeam(c *conn, h wire.Header) {
	switch t, m := e.teams.byID[c.getTeamID(h)], e.getSender(c, h); {
	case m != nil && h.Aux() == wire.WaitingInClose:
		m.closing, m.team.hasClosingMember = true, true
		e.stalls.scheduleCheck()
	case m != nil:
		m.closed = true
		m.team.signalEndedMembers()
		m.forbidAllDirect()
		e.abortAll(e.listTeamOps(t), func(o *op) error {
			if o.member == m && o.channel == wire.TaggedChannel && o.stage != receiving {
				return m.wrapPeerError(errPeerClosedTeam)
			}
			return o.checkWildcard(o.isAwaited())
		})
	case t != nil && len(t.members) == 0:
		t.closedEarly[c] = true
	}
}

// hasClosed reports whether m has closed the team or its endpoint.
func (m *Member) hasClosed() bool { return m.closed || m.conn.closing }

// checkSendersClosing returns an error if every member that could send to s is waiting in Close, or has closed.
func (s *Source) checkSendersClosing() error {
	t, closing := s.Team, s.Member
	if !t.hasClosingMember || s.Channel != wire.TaggedChannel {
		return nil
	}
	for i := 0; s.Member == nil && i < len(t.members); i++ {
		if m := &t.members[i]; m.closing {
			closing = m
		} else if i != t.rank && !m.hasClosed() {
			return nil
		}
	}
	if closing == nil || !closing.closing {
		return nil
	}
	return closing.wrapPeerError(fmt.Errorf("%w: %w, and has not matched the operation for %v", ErrStalled, errPeerClosedTeam,
		t.e.config.StallTimeout))
}

// noteAwaited starts the stall timeout of o, if its peers are waiting in Close.
func (e *Engine) noteAwaited(o *op) {
	if o.checkPeersClosing() != nil {
		r := e.requests.newRequest(o)
		e.stalls.awaitedSince[r] = cmp.Or(e.stalls.awaitedSince[r], e.now())
	}
}

// checkPeersClosing is checkSendersClosing for a receive or send that has not been matched.
func (o *op) checkPeersClosing() error {
	switch {
	case o.stage == posted:
		return (&Source{Team: o.team, Member: o.member, Channel: o.channel}).checkSendersClosing()
	case o.member != nil && (o.stage == queued || o.stage == awaiting):
		return (&Source{Team: o.member.team, Member: o.member, Channel: o.channel}).checkSendersClosing()
	}
	return nil
}

// failOpsAwaitingClosingMembers fails the tagged operations that have been awaited for the stall
// timeout while their peers wait in Close. It reports whether any member of any team does.
func (e *Engine) failOpsAwaitingClosingMembers(now time.Duration) (found bool) {
	maps.DeleteFunc(e.stalls.awaitedSince, func(r Request, _ time.Duration) bool { return !r.isInState(active) })
	for t := range entries(e, e.teams.byID) {
		if !t.hasClosingMember {
			continue
		}
		found = true
		e.abortAll(e.listTeamOps(t), func(o *op) error {
			if o.isAwaited() {
				e.noteAwaited(o)
			}
			if since, known := e.stalls.awaitedSince[e.requests.newRequest(o)]; known && now-since >= e.config.StallTimeout {
				return o.checkPeersClosing()
			}
			return nil
		})
	}
	return found
}
