package engine

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/weft/weft/internal/agreement"
	"github.com/weft/weft/internal/wire"
)

const (
	// maxGiveUpMargin bounds the time that is kept, before a context's deadline, to agree that no newcomer has come.
	maxGiveUpMargin = time.Second
	// urgentGracePeriod replaces failureGracePeriod for the members that Replace or Grow waits for.
	urgentGracePeriod = 50 * time.Millisecond
)

var errHasSuccessor = fmt.Errorf("%w: the team has been shrunk, replaced or grown already; use the team that the call returned", ErrInvalid)

// succession is one agreement on a team's successor, with the teams and connections that it concerns.
type succession struct {
	*agreement.Agreement
	round     uint8
	old, next *Team // next is nil until this rank makes its call
	call      agreement.Call
	proposal  *agreement.Proposal
	createdAt time.Duration
	// cancelRecruiter, if not nil, ends the leader's current call of Config.Recruiter.
	cancelRecruiter context.CancelFunc
	isAdmitting     bool
	// isUrgent is set once some member is known to have called Replace or Grow.
	isUrgent        bool
	abandoned, done bool // abandoned is set if the call returned before done
}

// AgreeOnSuccessor returns the team that the surviving members agree on.
func (t *Team) AgreeOnSuccessor(ctx context.Context, call agreement.Call) (*Team, error) {
	e, condition := t.e, waitCondition{team: t, reason: forAgreement}
	e.mu.lock()
	defer e.unlockAndHandOff()
	// An abandoned Replace or Grow usually fails, which allows this call.
	if s := t.succession; s != nil && s.abandoned && s.call.Kind != agreement.Shrink {
		if err := e.wait(ctx, new(condition), func() bool { return s.done || t.err != nil }); err != nil {
			return nil, err
		}
	}
	s, err := t.beginSuccession(call)
	if err != nil {
		return nil, err
	}
	if deadline, ok := ctx.Deadline(); ok && call.Kind != agreement.Shrink {
		remaining := time.Until(deadline)
		defer time.AfterFunc(remaining-min(remaining/5, maxGiveUpMargin), func() { e.RunLocked(s.giveUp) }).Stop()
	}
	err = e.wait(ctx, &condition, func() bool { return s.done || s.next.err != nil })
	if !s.done {
		s.abandoned = true
		s.giveUp()
		e.flushSendQueues(keepLock)
		return nil, cmp.Or(err, s.next.err)
	}
	if s.proposal.Failure != nil {
		return nil, newAgreedError(s.proposal.Failure)
	}
	return s.next, nil
}

func newAgreedError(failure *agreement.Failure) error {
	switch failure.Cause {
	case agreement.Mismatch:
		return fmt.Errorf("%w: %s", ErrMismatch, failure.Text)
	case agreement.MemberClosed:
		return &PeerError{failure.Rank, fmt.Errorf("the peer has %w the team or its endpoint", ErrClosed)}
	}
	return fmt.Errorf("%w: %s", ErrNoNewcomer, failure.Text)
}

func (t *Team) beginSuccession(call agreement.Call) (*succession, error) {
	switch {
	case t.err != nil:
		return nil, t.err
	case t.succession != nil || t.hasSuccessor:
		return nil, errHasSuccessor
	}
	s := t.e.findSuccession(t.id, t.agreementRound)
	if s == nil {
		s = t.e.addSuccession(t, t.agreementRound)
	}
	s.next, s.call, t.succession = t.e.newTeam(), call, s
	s.next.forming, s.next.generation = true, t.generation+1
	s.isUrgent = s.isUrgent || call.Kind != agreement.Shrink
	s.Start(call, s.next.id)
	s.advance()
	t.e.flushSendQueues(keepLock)
	return s, nil
}

func (s *succession) giveUp() {
	if !s.done && s.call.Kind != agreement.Shrink {
		s.GiveUp()
		s.advance()
	}
}

func (e *Engine) findSuccession(teamID uint32, round uint8) *succession {
	for _, s := range e.teams.agreements {
		if s.old.id == teamID && s.round == round {
			return s
		}
	}
	return nil
}

func (e *Engine) addSuccession(t *Team, round uint8) *succession {
	s := &succession{Agreement: agreement.New(t.rank, len(t.members)), round: round, old: t, createdAt: e.now()}
	e.teams.agreements = append(e.teams.agreements, s)
	e.stalls.scheduleCheck()
	return s
}

// advanceAgreements must be called after a peer connects, fails or closes, or a team is freed.
func (e *Engine) advanceAgreements() {
	for _, s := range slices.Clone(e.teams.agreements) {
		s.advance()
	}
}

// advance reports the state of the team and its connections to the agreement, and applies its output.
func (s *succession) advance() {
	e, members := s.old.e, s.old.members
	if s.done || e.shutdown.announced { // The others have excluded a rank that closes.
		return
	}
	for rank := range members {
		if c := members[rank].conn; c.err != nil || c.closing {
			s.Exclude(rank, c.closing)
		}
	}
	// A canceled Close must look like a failure.
	if s.old.err != nil && !e.shutdown.isCanceled {
		s.Withdraw()
	}
	if s.isAdmitting && s.areNewcomersSettled() {
		s.EndAdmission()
	}
	output := s.Advance()
	if output.Proposal != nil {
		s.installProposal(output.Proposal)
	}
	for _, m := range output.Messages {
		meta := wire.Meta(wire.Agree, wire.ControlChannel, wire.AgreeAux{Step: m.Step, Round: s.round, IsUrgent: s.isUrgent}.Encode()) | flagIf(m.More, wire.More)
		e.sendControl(members[m.Peer].conn, wire.Header{Meta: meta, Route: members[m.Peer].route, Word: wire.Route(s.old.id, m.Peer)},
			m.Body)
	}
	switch {
	case output.Done:
		s.finish()
	case output.MustAdmit:
		s.startAdmission()
	case output.Vacancies != nil:
		s.startRecruitment(output.Vacancies)
	}
}

func (s *succession) installProposal(p *agreement.Proposal) {
	s.proposal = p
	if p.Failure != nil {
		return
	}
	for _, process := range p.Newcomers {
		s.old.e.addNewcomer(process)
	}
	addresses := s.listNewMembers()
	s.next.setMembers(slices.Index(addresses, s.next.Address()), addresses)
}

func (s *succession) listNewMembers() (addresses []Address) {
	old := s.old.members
	if s.call.Kind == agreement.Shrink {
		for _, survivor := range s.proposal.Survivors {
			addresses = append(addresses, Address{JobRank: old[survivor.Rank].JobRank(), Team: survivor.Team})
		}
		return addresses
	}
	addresses = make([]Address, len(old)+s.call.Count)
	for rank := range old {
		addresses[rank] = Address{JobRank: old[rank].JobRank(), HasFailed: true}
	}
	for _, survivor := range s.proposal.Survivors {
		addresses[survivor.Rank] = Address{JobRank: old[survivor.Rank].JobRank(), Team: survivor.Team}
	}
	for i, index := range s.proposal.ListVacancies(s.call, len(old)) {
		addresses[index] = Address{JobRank: s.proposal.Newcomers[i].JobRank}
	}
	return addresses
}

func (s *succession) finish() {
	e := s.old.e
	s.done = true
	s.stopRecruiter()
	e.waiters.signalChange()
	e.teams.agreements = slices.DeleteFunc(e.teams.agreements, func(other *succession) bool { return other == s })
	if s.next == nil {
		return
	}
	s.old.succession = nil
	if s.proposal.Failure != nil {
		s.old.agreementRound++
		s.next.free()
		return
	}
	s.old.hasSuccessor, s.next.forming = true, false
	s.admitNewcomersToJob()
	s.next.checkForFailedMembers()
	if s.abandoned {
		cause := wire.Cause{Rank: s.next.rank, Text: fmt.Sprintf("it did not wait for %s to make the team", s.call.Kind)}
		s.next.collectives.OnRevoke(0, wire.Canceled, cause)
		s.next.freeAlone()
	}
}

func (e *Engine) onAgree(c *conn, h wire.Header, body []byte) {
	aux := wire.ParseAgreeAux(h.Aux())
	step, round := aux.Step, aux.Round
	message := agreement.Message{Peer: h.Rank(), Step: step, More: h.Meta&wire.More != 0, Body: body}
	needsReply := step == wire.Prepare || step == wire.Join
	s := e.findSuccession(c.getTeamID(h), round) // An abandoned agreement outlives the old team.
	// The sender is a round ahead if it has already committed a failure.
	if m := e.getSender(c, h); s == nil && needsReply && m != nil && !m.team.hasSuccessor && round-m.team.agreementRound <= 1 {
		s = e.addSuccession(m.team, round)
	}
	switch {
	case s == nil && needsReply:
		meta := wire.Meta(wire.Agree, wire.ControlChannel, wire.AgreeAux{Step: wire.Withdrawn, Round: round}.Encode())
		e.sendControl(c, wire.Header{Meta: meta, Route: h.Word}, nil)
	case s == nil || e.shutdown.announced:
	case message.Peer < len(s.old.members) && s.old.members[message.Peer].conn == c && s.Receive(message):
		s.isUrgent = s.isUrgent || aux.IsUrgent
		s.advance()
	default:
		e.failProtocol(c, h)
	}
}

// failOpsBlockingAgreement fails the tagged operations that this rank waits for on a team whose other survivors
// have waited for it in an agreement for the grace period. It reports whether any survivors wait for this rank.
func (e *Engine) failOpsBlockingAgreement(now time.Duration) (awaited bool) {
	for _, s := range e.teams.agreements {
		t := s.old
		if s.next != nil || t.failedMember == nil {
			continue
		}
		awaited = true
		isOverdue := s.isUrgent && now-s.createdAt >= urgentGracePeriod
		if isOverdue {
			t.reportFailedMember()
		}
		if isOverdue || now-s.createdAt >= failureGracePeriod {
			t.interruptErr = t.failedMember.wrapPeerError(
				fmt.Errorf("%w, and other members wait in Shrink, Replace or Grow", t.failedMember.conn.err))
			e.abortAll(e.listTeamOps(t), func(o *op) error {
				if o.channel == wire.TaggedChannel && o.isAwaited() && o.belongsTo(t) {
					return t.interruptErr
				}
				return nil
			})
		}
	}
	return awaited
}
