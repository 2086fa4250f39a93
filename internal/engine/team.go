package engine

import (
	"context"
	"sync/atomic"

	"github.com/weft/weft/internal/admission"
	"github.com/weft/weft/internal/list"
	"github.com/weft/weft/internal/observe"
	"github.com/weft/weft/internal/wire"
)

// Team is an ordered group with its own queues and handlers. Each rank numbers
// its teams for itself, so making one needs no agreement on a number.
type Team struct {
	e *Engine
	// err is why no operation may start. Peers are served until the team is freed.
	err      error
	queues   [2]matchQueues
	handlers [][]*Handler
	members  []Member
	id       uint32
	rank     int
	// draining is set once Close has been called.
	draining bool
	// externalConn is the connection of the member from outside the job, if there is one.
	externalConn *conn
	// done is closed once failedMember or err is set.
	done chan struct{}
	// watchedMembers holds the members whose Done channel is open.
	watchedMembers []*Member
	// failedMember is a member that has failed.
	failedMember *Member
	// forming is set until an agreement has decided the members, and hasSuccessor once one on this team has made another.
	forming, hasSuccessor bool
	// agreementRound counts the agreements that have failed. succession is the one in which this rank has made its call, or nil.
	agreementRound uint8
	succession     *succession
	generation     int
	// interruptErr is set when other members have long waited for this one in an agreement.
	interruptErr error
	// firstOpenPeerOffset is how far beyond this rank the first member is that has not closed.
	firstOpenPeerOffset int

	// closingAnnounced is set once this rank has sent WaitingInClose, and hasClosingMember once it has received that.
	closingAnnounced, hasClosingMember bool
	// closedEarly holds the peers that freed the team before it had its members here.
	closedEarly map[*conn]bool
	// claimed holds the claimed messages. lostClaims has, by order, the errors of those that were canceled or whose sender failed.
	claimed    list.List[inboundTransfer]
	lostClaims map[uint64]error
	// awaiters holds the goroutines that are parked in Await.
	awaiters waitList
	// implicit counts the operations that only Flush waits for.
	implicit Counter
	// unflushed holds the members that a flush may have to wait for.
	unflushed []*Member
	// rmaPending is nonzero if a barrier may have one-sided operations to complete. It is read without the lock.
	rmaPending uint64

	collectives CollectiveHook
	// addCollectiveCounts is nil unless the team has a workspace.
	addCollectiveCounts func(totals map[string]observe.CollectiveCount)
	// endErr is err, for readers without the lock.
	endErr atomic.Pointer[error]
}

// Member is one rank of a team.
type Member struct {
	e     *Engine
	team  *Team
	conn  *conn
	rank  int
	route uint64
	// directChannels has a bit for each channel on which sends may be direct. It is read without the engine lock.
	directChannels uint64
	// issued counts active messages, RMA operations and replies, and flushed those known to have taken effect.
	issued, flushed [len(flushChannels)]uint64
	// For active messages and for replies: whether any are queued in amQueues.
	hasQueuedAM [2]bool
	// closed is set once the member has freed the team, and closing once it has waited long in Close.
	closed, closing bool
	// isUnflushed is set while the member is in its team's unflushed.
	isUnflushed bool
	// amRejected is set if the next active message should report that an earlier one had no handler.
	amRejected bool
	amQueues   [2]*amQueue
	// lastLongGet is the value of issued at the latest get whose response comes in chunks.
	lastLongGet uint64
	// lastDeviceRequest is the value of issued at the latest request for device memory.
	lastDeviceRequest uint64
	// startedAccesses holds the unfinished calls of StartAccess, in order.
	startedAccesses list.List[spanAccess]
	// lastSegmentAM is the value of issued at the latest active message into a segment.
	lastSegmentAM uint64
	// done is nil until Done is called.
	done chan struct{}
}

// teamTable holds the teams by this rank's number for them.
type teamTable struct {
	byID       map[uint32]*Team
	world      *Team
	lastID     uint32
	agreements []*succession
}

// Address is how to reach a member.
type Address = admission.Member

// NewTeam returns a team that has a number but no members yet.
func (e *Engine) NewTeam() *Team {
	e.mu.lock()
	defer e.mu.unlock()
	return e.newTeam()
}

func (e *Engine) newTeam() *Team {
	for e.teams.lastID++; e.teams.lastID == 0 || e.teams.byID[e.teams.lastID] != nil; {
		e.teams.lastID++
	}
	t := e.addTeam(e.teams.lastID)
	if e.shutdown.started || e.shutdown.stopErr != nil {
		t.rejectNewOps(errEndpointClosed)
	}
	return t
}

func (e *Engine) addTeam(id uint32) *Team {
	t := &Team{e: e, id: id, firstOpenPeerOffset: 1, done: make(chan struct{}), closedEarly: map[*conn]bool{}}
	t.implicit.e, t.implicit.isImplicit, t.implicit.waiter.counter = e, true, &t.implicit
	t.collectives = e.config.NewCollectiveHook(t)
	e.teams.byID[id] = t
	return t
}

// Address returns how other members reach this rank.
func (t *Team) Address() Address { return Address{JobRank: t.e.config.Rank, Team: t.id} }

// SetMembers sets the members. No member may use the team until all have done so.
func (t *Team) SetMembers(rank int, addresses []Address) {
	t.e.mu.lock()
	defer t.e.mu.unlock()
	t.setMembers(rank, addresses)
}

func (t *Team) setMembers(rank int, addresses []Address) {
	e := t.e
	t.rank, t.members, t.externalConn = rank, make([]Member, len(addresses)), nil
	for i, address := range addresses {
		c := e.conns.get(address.JobRank)
		if address.HasFailed && c.err == nil {
			c = newFailedConn(address.JobRank, errFailedEarlier)
		}
		t.members[i] = Member{e: e, team: t, conn: c, rank: i, closed: t.closedEarly[c], route: wire.Route(address.Team, rank)}
		if c.isExternal() {
			t.externalConn = c
		}
	}
	t.checkForFailedMembers()
	t.collectives.OnMembersSet()
	if t.collectives.Err() != nil {
		e.flushSendQueues(keepLock)
	}
}

func (t *Team) checkForFailedMembers() {
	t.findFailedMember()
	if t.failedMember != nil {
		t.e.scheduleFailureCheck()
	}
}

// Engine returns the engine of the team.
func (t *Team) Engine() *Engine { return t.e }

// Rank returns this rank's position in the team.
func (t *Team) Rank() int { return t.rank }

// Generation returns the number of agreements that led to the team.
func (t *Team) Generation() int { return t.generation }

// SetGeneration gives a team the generation of the one that it is made from.
func (t *Team) SetGeneration(generation int) { t.generation = generation }

// Size returns the number of members.
func (t *Team) Size() int { return len(t.members) }

// Member returns the member with a rank, which must be in range.
func (t *Team) Member(rank int) *Member { return &t.members[rank] }

// Err returns why the team can start no more operations, or nil. It needs no lock.
func (t *Team) Err() error {
	if err := t.endErr.Load(); err != nil {
		return *err
	}
	return nil
}

// Done returns a channel that is closed once a member has failed or the team is closed.
func (t *Team) Done() <-chan struct{} { return t.done }

// markDone comes just before failedMember or err is set.
func (t *Team) markDone() {
	if t.failedMember == nil && t.err == nil {
		close(t.done)
	}
}

// JobRank returns the member's rank in the job, or the index of an external peer.
func (m *Member) JobRank() int { return m.conn.rank }

// DisconnectedFlag returns the flag that is set when the member's connection has ended.
func (m *Member) DisconnectedFlag() *atomic.Bool { return &m.conn.disconnected }

// Err returns why the member's connection has ended, or nil. It needs no lock.
func (m *Member) Err() error {
	if !m.conn.disconnected.Load() {
		return nil
	}
	return m.wrapPeerError(m.conn.err)
}

func (m *Member) wrapPeerError(cause error) error { return &PeerError{m.rank, cause} }

// getSender returns the member that a frame comes from, or nil if its team is gone.
func (e *Engine) getSender(c *conn, h wire.Header) *Member {
	if h.Route == c.route {
		return c.member
	}
	return e.findSender(c, h)
}

func (e *Engine) findSender(c *conn, h wire.Header) *Member {
	t := e.teams.byID[c.getTeamID(h)]
	if t == nil || h.Rank() >= len(t.members) || t.members[h.Rank()].conn != c {
		return nil
	}
	c.route, c.member = h.Route, &t.members[h.Rank()]
	return c.member
}

func (t *Team) findFailedMember() {
	t.signalEndedMembers()
	for i := 0; i < len(t.members) && t.failedMember == nil && !t.forming; i++ {
		if t.members[i].conn.err != nil {
			t.markDone()
			t.failedMember = &t.members[i]
		}
	}
}

// rejectNewOps stops new operations, and has active messages with no handler dropped.
func (t *Team) rejectNewOps(cause error) {
	if t.err == nil {
		t.markDone()
		t.err = cause
		t.endErr.Store(&cause)
		t.signalEndedMembers()
		for i := range t.members {
			t.members[i].forbidAllDirect()
		}
		t.e.waiters.signalChange()
		t.e.retryQueuedAMs()
	}
}

// Drain begins to close the team: it waits until this rank's active messages have been handled or dropped, and drops those of
// others that have no handler.
func (t *Team) Drain(ctx context.Context) error {
	e := t.e
	e.mu.lock()
	defer e.unlockAndHandOff()
	if t.err != nil {
		return t.err
	}
	t.draining = true
	e.retryQueuedAMs()
	return t.flushForClose(ctx)
}

// Free fails the team's unfinished operations and drops what it has not received.
// peersMayUse means that other members may still be using the team, and so must be notified.
func (t *Team) Free(peersMayUse bool) {
	t.e.mu.lock()
	defer t.e.unlockAndHandOff()
	if peersMayUse {
		t.freeAlone()
	} else {
		t.free()
	}
	t.e.advanceAgreements()
}

func (t *Team) free() {
	e := t.e
	if e.teams.byID[t.id] != t {
		return
	}
	t.rejectNewOps(errTeamClosed)
	t.keepCollectiveCounts()
	delete(e.teams.byID, t.id)
	t.handlers = nil
	e.abortAll(e.listTeamOps(t), func(o *op) error {
		if o.belongsTo(t) && !o.detached && (!o.outbound || o.channel != wire.CollectiveChannel || !o.isOutOfBand()) {
			return errTeamClosed
		}
		return nil
	})
	e.requests.dropReferences()
	for i := range t.queues {
		for messages := &t.queues[i].messages; !messages.Empty(); {
			e.rejectInbound(messages.Oldest(), wire.TeamClosed)
		}
	}
	for !t.claimed.Empty() {
		e.rejectInbound(t.claimed.Front().Item, wire.TeamClosed)
	}
	for i := range t.members {
		if c := t.members[i].conn; c.member == &t.members[i] {
			c.route, c.member = noRoute, nil
		}
	}
}

func (o *op) belongsTo(t *Team) bool {
	if o.outbound {
		return o.member != nil && o.member.team == t
	}
	return o.team == t
}
