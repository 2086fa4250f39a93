// Package agreement decides a team's successor, for Shrink, Replace and Grow, by two-phase
// commit with leader takeover. It is a state machine with no clock or I/O.
//
// The leader is the lowest rank that is not excluded (failed, closed or withdrawn).
// It sends Prepare, collects a Join from each member, recruits the newcomers, sends Propose, collects Accepted,
// admits the newcomers, and sends Commit. Once every member has accepted, a leader that takes over holds that proposal
// and repeats it. So a newcomer is admitted only to a team that is certain, and takes no part in the agreement. And a
// member that has finished keeps no state: the caller answers Prepare and Join for it with Withdrawn.
// Messages between two members must arrive in order.
package agreement

import (
	"encoding/json"
	"slices"

	"github.com/weft/weft/internal/admission"
	"github.com/weft/weft/internal/wire"
)

// maxEncodedMember bounds the bytes of a proposal for each member of the new team.
const maxEncodedMember = 2 << 10

// Message is a protocol message from or to the member with rank Peer.
type Message struct {
	Peer int
	Step wire.Step
	More bool // another fragment of the proposal follows
	Body []byte
}

// Output is what the caller must act on after Advance.
type Output struct {
	// Proposal, if not nil, replaces the tentative one. Install it before
	// sending Messages, because members that commit first use the new team at once.
	Proposal *Proposal
	Messages []Message
	// Vacancies, if not nil, replaces any earlier ones. Recruit a process for each index, and call EndRecruitment.
	Vacancies []int
	// MustAdmit is set once. Admit the proposal's newcomers, and call EndAdmission when each has connected or failed.
	MustAdmit bool
	// Done is set once, at the end. If Start was called, the last Proposal is the decision.
	Done bool
}

// Agreement is one member's state. Report events with its other methods, then call Advance.
type Agreement struct {
	rank     int
	leader   int // the rank that this one follows, or -1
	members  []memberState
	proposal *Proposal
	// partialProposal holds the fragments received from the leader.
	partialProposal []byte
	recruitment     recruitment
	output          Output

	started, mustResendJoin, proposed, admitting, admitted, done bool
}

// join is the body of a Join message.
type join struct {
	Call
	// Team is the member's number for the new team.
	Team   uint32
	GaveUp bool `json:",omitempty"`
}

type memberState struct {
	join
	awaitsReply, joined, accepted, excluded, closed bool
}

// recruitment is the leader's search for newcomers.
type recruitment struct {
	vacancies []int
	hasEnded  bool
	newcomers []admission.Process
	failure   *Failure
}

// New returns the state of rank in a team of size members.
func New(rank, size int) *Agreement {
	return &Agreement{rank: rank, leader: -1, members: make([]memberState, size)}
}

// Start makes this rank take part. teamID is its number for the new team.
func (a *Agreement) Start(call Call, teamID uint32) {
	a.started = true
	a.members[a.rank].join = join{Call: call, Team: teamID}
}

// GiveUp asks the leader to decide on a failure rather than wait for newcomers. It must follow Start.
func (a *Agreement) GiveUp() {
	if own := &a.members[a.rank]; !own.GaveUp {
		own.GaveUp, a.mustResendJoin = true, true
	}
}

// Exclude records that another member has closed its endpoint or the team, or else has failed.
func (a *Agreement) Exclude(rank int, hasClosed bool) {
	if m := &a.members[rank]; rank != a.rank && !m.excluded {
		m.excluded, m.closed = true, hasClosed
	}
}

// Withdraw ends the agreement without this rank. It has no effect after Start.
func (a *Agreement) Withdraw() {
	if !a.started && !a.done {
		a.finish()
	}
}

// EndRecruitment gives the result for the latest Output.Vacancies.
func (a *Agreement) EndRecruitment(newcomers []admission.Process, err error) {
	a.recruitment.hasEnded = true
	if err != nil {
		a.recruitment.failure = &Failure{Cause: NoNewcomer, Text: err.Error()[:min(len(err.Error()), maxEncodedMember/4)]}
	} else {
		a.recruitment.newcomers = newcomers
	}
}

// EndAdmission follows Output.MustAdmit.
func (a *Agreement) EndAdmission() { a.admitted = true }

// Receive processes m, and reports whether it is well formed and legal in the current state.
func (a *Agreement) Receive(m Message) bool {
	if a.done || uint(m.Peer) >= uint(len(a.members)) || m.Peer == a.rank {
		return false
	}
	switch sender := &a.members[m.Peer]; {
	case m.Step == wire.Prepare:
		sender.awaitsReply = true
	case m.Step == wire.Join:
		sender.awaitsReply, sender.joined = true, true
		return json.Unmarshal(m.Body, &sender.join) == nil
	case m.Step == wire.Accepted:
		sender.accepted = true
	case m.Step == wire.Withdrawn:
		a.Exclude(m.Peer, true)
	case m.Step == wire.Propose && m.Peer == a.leader:
		return a.receiveProposal(m.Body, m.More)
	case m.Step == wire.Commit && m.Peer == a.leader && a.proposal != nil:
		a.finish()
	default:
		return false
	}
	return true
}

// Advance takes every step that the events so far allow, and returns the output since its last call.
func (a *Agreement) Advance() Output {
	switch leader := slices.IndexFunc(a.members, func(m memberState) bool { return !m.excluded }); {
	case a.done:
	case leader == a.rank:
		a.advanceAsLeader()
	case a.started && (leader != a.leader || a.mustResendJoin):
		if leader != a.leader {
			a.leader, a.partialProposal = leader, nil
		}
		a.mustResendJoin = false
		a.send(Message{Peer: leader, Step: wire.Join, Body: encode(a.members[a.rank].join)})
	}
	output := a.output
	a.output = Output{}
	return output
}

// AwaitedRanks returns the members from which this rank needs a message.
func (a *Agreement) AwaitedRanks() (ranks []int) {
	for rank, m := range a.members {
		if a.isActivePeer(rank) && (rank == a.leader || a.leader == a.rank && (!m.joined || a.proposed && !m.accepted)) {
			ranks = append(ranks, rank)
		}
	}
	return ranks
}

func (a *Agreement) isActivePeer(rank int) bool { return rank != a.rank && !a.members[rank].excluded }

func (a *Agreement) advanceAsLeader() {
	if a.leader != a.rank {
		a.leader = a.rank
		a.broadcast(wire.Prepare)
	}
	if a.started && !a.proposed && len(a.AwaitedRanks()) == 0 {
		a.propose()
	}
	switch {
	case !a.proposed || len(a.AwaitedRanks()) > 0:
	case len(a.proposal.Newcomers) == 0 || a.admitted:
		a.broadcast(wire.Commit)
		a.finish()
	case !a.admitting:
		a.admitting, a.output.MustAdmit = true, true
	}
}

func (a *Agreement) propose() {
	if a.proposal == nil {
		a.proposal = a.decide()
		a.output.Proposal = a.proposal
	}
	if a.proposal == nil {
		return
	}
	a.proposed = true
	encoded := encode(a.proposal)
	for rank := range a.members {
		if !a.proposal.hasSurvivor(rank) {
			a.Exclude(rank, false) // An earlier leader has excluded it.
		}
		for offset := 0; a.isActivePeer(rank) && offset < len(encoded); offset += wire.MaxInline {
			end := min(offset+wire.MaxInline, len(encoded))
			a.send(Message{Peer: rank, Step: wire.Propose, More: end < len(encoded), Body: encoded[offset:end]})
		}
	}
}

func (a *Agreement) receiveProposal(fragment []byte, more bool) (valid bool) {
	own := a.members[a.rank]
	a.partialProposal = append(a.partialProposal, fragment...)
	if more {
		return len(a.partialProposal) <= (len(a.members)+own.Count+1)*maxEncodedMember
	}
	p := new(Proposal)
	err := json.Unmarshal(a.partialProposal, p)
	if err != nil || !p.isValid(Survivor{a.rank, own.Team}, own.Call, len(a.members)) || a.members[a.leader].accepted {
		return false
	}
	// Members that have committed may be using the team of a proposal that is repeated.
	if a.proposal == nil || !slices.Equal(encode(a.proposal), a.partialProposal) {
		a.proposal, a.output.Proposal = p, p
	}
	a.partialProposal = nil
	a.members[a.leader].accepted = true // Each leader proposes once.
	a.send(Message{Peer: a.leader, Step: wire.Accepted})
	return true
}

func (a *Agreement) finish() {
	a.done, a.output.Done = true, true
	for rank, m := range a.members {
		if m.awaitsReply {
			a.send(Message{Peer: rank, Step: wire.Withdrawn})
		}
	}
}

func (a *Agreement) broadcast(step wire.Step) {
	for rank := range a.members {
		if a.isActivePeer(rank) {
			a.send(Message{Peer: rank, Step: step})
		}
	}
}

func (a *Agreement) send(m Message) { a.output.Messages = append(a.output.Messages, m) }

func encode(body any) []byte {
	encoded, _ := json.Marshal(body) // it has only numbers, strings and slices
	return encoded
}
