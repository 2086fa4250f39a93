package engine

import (
	"errors"

	"github.com/weft/weft/internal/match"
	"github.com/weft/weft/internal/wire"
)

// OutOfBand is set in the tag of a message on the collective channel that belongs to none of
// the team's collectives, and so is sent even if they are revoked or the team is closed.
// Its receive has the mask AnyTag, whereas a collective's receive has the mask OutOfBand.
const OutOfBand uint64 = 1 << 63

// CollectiveHook connects a team to package collective, which numbers, revokes and checks its
// collectives. The On methods run with the engine lock held, and may call the methods whose names end in Locked.
type CollectiveHook interface {
	// Sequence returns the number of the current or latest collective. It needs no lock.
	Sequence() uint64
	// Err returns why the current collective cannot finish, or nil. It needs no lock.
	Err() error
	OnMembersSet()
	OnMemberConnected(m *Member)
	OnMemberFailed(rank int, cause error)
	// OnRevoke revokes the collectives from number first on. It can precede OnMembersSet.
	OnRevoke(first uint64, status wire.Status, cause wire.Cause)
	OnCheckSignature(sequence uint64, signature wire.CallSignature)
}

// CollectiveHook returns the result of Config.NewCollectiveHook for this team.
func (t *Team) CollectiveHook() CollectiveHook { return t.collectives }

// RunLocked calls f with the engine lock held, and then sends the frames that f has queued.
func (e *Engine) RunLocked(f func()) {
	e.mu.lock()
	f()
	e.flushSendQueues(keepLock)
	e.unlockAndHandOff()
}

// IsConnectedLocked reports whether there is a link to the member.
func (m *Member) IsConnectedLocked() bool { return m.conn.link != nil }

// SendControlLocked queues a control frame for the member's team.
func (m *Member) SendControlLocked(kind wire.Kind, aux uint16, word uint64, body []byte) {
	m.e.sendControl(m.conn, wire.Header{Meta: wire.Meta(kind, wire.ControlChannel, aux), Route: m.route, Word: word}, body)
}

// NewFailureErrorLocked returns the error for a member whose failure another rank has reported.
func (m *Member) NewFailureErrorLocked(cause error) error {
	return m.wrapPeerError(m.e.newPeerFailure(m.conn, cause))
}

// FindFailure returns the member whose failure err, which may come from another team, reports. It needs no lock.
func (t *Team) FindFailure(err error) (cause wire.Cause, found bool) {
	if failure, ok := errors.AsType[peerFailure](err); ok {
		// Only conn is read, since the engine may be writing the other fields.
		for rank := range t.members {
			if t.members[rank].conn == failure.conn {
				return wire.Cause{Rank: rank, Text: failure.Error()}, true
			}
		}
	}
	return cause, false
}

// ProbeCollectiveLocked returns the tag of the member's oldest unexpected message that is part of a collective.
func (m *Member) ProbeCollectiveLocked() (tag uint64, found bool) {
	messages := &m.team.queues[wire.CollectiveChannel].messages
	if transfer := messages.Find(match.Pattern{From: m.rank, Mask: OutOfBand}); transfer != nil {
		return transfer.first.Word, true
	}
	return 0, false
}

// AbortCollectiveLocked fails the operations of the team's current collective, if that has been revoked.
func (t *Team) AbortCollectiveLocked() {
	t.e.abortAll(t.e.listTeamOps(t), func(o *op) error {
		if o.belongsTo(t) && (o.channel == wire.CollectiveChannel && !o.isOutOfBand() || o.revocable) {
			return t.collectives.Err()
		}
		return nil
	})
}

func (o *op) isOutOfBand() bool {
	if o.outbound {
		return o.header.Word&OutOfBand != 0
	}
	return o.entry.Tag&OutOfBand != 0
}

func (e *Engine) onRevoke(c *conn, h wire.Header, body []byte) {
	cause, ok := wire.ParseCause(body)
	t, m := e.teams.byID[c.getTeamID(h)], e.getSender(c, h)
	switch {
	case !ok || m != nil && cause.Rank >= len(m.team.members):
		e.failProtocol(c, h)
	case t != nil && (m != nil || len(t.members) == 0):
		t.collectives.OnRevoke(h.Word, wire.Status(h.Aux()), cause)
	}
}

func (e *Engine) onCheckSignature(c *conn, h wire.Header, body []byte) {
	signature, ok := wire.ParseCallSignature(body)
	m := e.getSender(c, h)
	switch {
	case m == nil:
	case !ok || signature.Rank >= len(m.team.members):
		e.failProtocol(c, h)
	default:
		m.team.collectives.OnCheckSignature(h.Word, signature)
	}
}

// reportFailedMembers tells the hook of each team that has a failed member.
func (e *Engine) reportFailedMembers() {
	for t := range entries(e, e.teams.byID) {
		t.reportFailedMember()
	}
}

func (t *Team) reportFailedMember() {
	// A client-server team can lose only its external peer, and whatever needs that peer fails by itself.
	if t.failedMember != nil && t.err == nil && t.externalConn == nil {
		t.collectives.OnMemberFailed(t.failedMember.rank, t.failedMember.conn.err)
	}
}
