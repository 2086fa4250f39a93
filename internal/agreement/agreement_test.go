package agreement

import (
	"errors"
	"math/rand/v2"
	"reflect"
	"slices"
	"testing"

	"github.com/weft/weft/internal/admission"
	"github.com/weft/weft/internal/wire"
)

// node is one member in a simulation.
type node struct {
	*Agreement
	// inbound holds a FIFO queue for each sender.
	inbound [][]Message
	// detected holds the failures that this node has detected.
	detected []bool
	proposal *Proposal
	// vacancies is what it is recruiting for, if that is not nil.
	vacancies                []int
	isAdmitting, mayGiveUp   bool
	withdraws, called        bool // it calls Withdraw instead of Start; it has made that call
	failed, finished, leader bool
}

type simulation struct {
	t     *testing.T
	seed  uint64
	rng   *rand.Rand
	nodes []*node
	call  Call
	// admitted is the proposal that a leader has admitted newcomers to.
	admitted    *Proposal
	lastJobRank int
}

func getTeamID(rank int) uint32 { return uint32(100 + rank) }

func newSimulation(t *testing.T, seed uint64, size int) *simulation {
	s := &simulation{t: t, seed: seed, rng: rand.New(rand.NewPCG(seed, 0))}
	s.call = []Call{{Kind: Shrink}, {Kind: Replace}, {Kind: Grow, Count: 2}}[s.rng.IntN(3)]
	for rank := range size {
		s.nodes = append(s.nodes, &node{
			Agreement: New(rank, size), inbound: make([][]Message, size), detected: make([]bool, size), withdraws: s.rng.IntN(16) == 0,
			mayGiveUp: s.rng.IntN(16) == 0,
		})
	}
	return s
}

func (s *simulation) enqueue(sender int, m Message) {
	receiver := s.nodes[m.Peer]
	m.Peer = sender
	receiver.inbound[sender] = append(receiver.inbound[sender], m)
}

func (s *simulation) advance(n *node) {
	output := n.Advance()
	if output.Proposal != nil {
		n.proposal = output.Proposal
	}
	if output.Vacancies != nil {
		n.vacancies = output.Vacancies
	}
	if output.MustAdmit {
		if s.admitted != nil && !reflect.DeepEqual(s.admitted, n.proposal) {
			s.t.Fatalf("seed %d: newcomers were admitted to both %+v and %+v", s.seed, s.admitted, n.proposal)
		}
		n.isAdmitting, s.admitted = true, n.proposal
	}
	for _, m := range output.Messages {
		s.enqueue(n.rank, m)
		n.leader = n.leader || m.Step == wire.Propose
	}
	if output.Done && n.finished {
		s.t.Fatalf("seed %d: rank %d finished twice", s.seed, n.rank)
	}
	n.finished = n.finished || output.Done
}

func (s *simulation) deliver(n *node, sender int) {
	m := n.inbound[sender][0]
	n.inbound[sender] = n.inbound[sender][1:]
	switch {
	case n.finished && (m.Step == wire.Prepare || m.Step == wire.Join):
		s.enqueue(n.rank, Message{Peer: sender, Step: wire.Withdrawn})
	case !n.finished && !n.Receive(m):
		s.t.Fatalf("seed %d: rank %d rejected %+v", s.seed, n.rank, m)
	}
}

// runStep runs one of the enabled events, chosen at random, and reports whether there was one.
// A failure may be detected before the messages of the failed rank arrive; those are then lost.
func (s *simulation) runStep() bool {
	var events []func()
	for _, n := range s.nodes {
		if n.failed {
			continue
		}
		addEvent := func(event func()) { events = append(events, func() { event(); s.advance(n) }) }
		switch {
		case n.called:
		case n.withdraws:
			addEvent(func() { n.called = true; n.Withdraw() })
		default:
			addEvent(func() { n.called = true; n.Start(s.pickCall(), getTeamID(n.rank)) })
		}
		if n.started && n.mayGiveUp {
			addEvent(func() { n.mayGiveUp = false; n.GiveUp() })
		}
		if n.vacancies != nil {
			addEvent(func() { n.EndRecruitment(s.recruit(len(n.vacancies))); n.vacancies = nil })
		}
		if n.isAdmitting {
			addEvent(func() { n.isAdmitting = false; n.EndAdmission() })
		}
		for rank, peer := range s.nodes {
			if peer.failed && !n.detected[rank] {
				addEvent(func() { n.detected[rank] = true; n.Exclude(rank, false) })
			}
			if len(n.inbound[rank]) > 0 && !n.detected[rank] {
				addEvent(func() { s.deliver(n, rank) })
			}
		}
	}
	if len(events) == 0 {
		return false
	}
	events[s.rng.IntN(len(events))]()
	return true
}

func (s *simulation) pickCall() Call {
	if s.rng.IntN(40) == 0 {
		return Call{Kind: Grow, Count: 1}
	}
	return s.call
}

func (s *simulation) recruit(count int) (newcomers []admission.Process, err error) {
	if s.rng.IntN(10) == 0 {
		return nil, errors.New("no restart is left")
	}
	for range count {
		s.lastJobRank++
		newcomers = append(newcomers, admission.Process{JobRank: s.lastJobRank, Address: []byte("address")})
	}
	return newcomers, nil
}

// failRank fails the lowest live rank, which is usually the leader, or else a random one.
func (s *simulation) failRank() {
	rank := slices.IndexFunc(s.nodes, func(n *node) bool { return !n.failed })
	if rank < 0 || s.rng.IntN(2) == 0 {
		rank = s.rng.IntN(len(s.nodes))
	}
	s.nodes[rank].failed = true
}

// checkDecision checks agreement, validity and termination, and returns the decision.
func (s *simulation) checkDecision() (decision *Proposal) {
	for _, n := range s.nodes {
		if !n.failed && !n.finished {
			s.t.Fatalf("seed %d: rank %d waits forever for ranks %v", s.seed, n.rank, n.AwaitedRanks())
		}
		if n.failed || n.withdraws {
			continue
		}
		if decision == nil {
			decision = n.proposal
		}
		if !reflect.DeepEqual(n.proposal, decision) || !slices.Contains(decision.Survivors, Survivor{n.rank, getTeamID(n.rank)}) {
			s.t.Fatalf("seed %d: rank %d decided %+v, expected %+v with itself as a member", s.seed, n.rank, n.proposal, decision)
		}
	}
	if decision == nil {
		return nil
	}
	if (s.admitted != nil || len(decision.Newcomers) > 0) && !reflect.DeepEqual(s.admitted, decision) {
		s.t.Fatalf("seed %d: newcomers were admitted to %+v, but the decision is %+v", s.seed, s.admitted, decision)
	}
	firstCall := s.nodes[decision.Survivors[0].Rank].members[decision.Survivors[0].Rank].Call
	for _, id := range decision.Survivors {
		n := s.nodes[id.Rank]
		if !n.started || id.Team != getTeamID(id.Rank) || decision.Failure == nil && n.members[id.Rank].Call != firstCall {
			s.t.Fatalf("seed %d: the decision %+v includes %v, which did not join with the same call", s.seed, decision, id)
		}
	}
	size := len(decision.Survivors) + len(decision.Newcomers)
	if decision.Failure == nil && firstCall.Kind == Replace && size != len(s.nodes) {
		s.t.Fatalf("seed %d: Replace gave %d members, expected %d", s.seed, size, len(s.nodes))
	}
	return decision
}

func TestSurvivorsDecideTheSameMembership(t *testing.T) {
	const maxSteps = 10000
	takeoverCount, admittedTakeoverCount := 0, 0
	for seed := range uint64(10000) {
		size := 1 + int(seed%7)
		s := newSimulation(t, seed, size)
		failureInterval := 1 + s.rng.IntN(10*size)
		for step := 0; s.runStep(); step++ {
			if step == maxSteps {
				t.Fatalf("seed %d: no termination after %d steps", seed, maxSteps)
			}
			if s.rng.IntN(failureInterval) == 0 {
				s.failRank()
			}
		}
		decision := s.checkDecision()
		if decision != nil && s.nodes[decision.Survivors[0].Rank].failed &&
			slices.ContainsFunc(s.nodes, func(n *node) bool { return n.leader && !n.failed }) {
			takeoverCount++
			admittedTakeoverCount += min(len(decision.Newcomers), 1)
		}
	}
	if admittedTakeoverCount == 0 || admittedTakeoverCount == takeoverCount {
		t.Errorf("new leaders committed %d proposals of failed ones, %d with newcomers; expected both kinds", takeoverCount, admittedTakeoverCount)
	}
}

func encodeRanks(ranks ...int) []byte {
	var p Proposal
	for _, rank := range ranks {
		p.Survivors = append(p.Survivors, Survivor{rank, getTeamID(rank)})
	}
	return encode(p)
}

func encodeJoin(rank int) []byte {
	return encode(join{Call: Call{Kind: Shrink}, Team: getTeamID(rank)})
}

func newFollower(rank, size int) *Agreement {
	a := New(rank, size)
	a.Start(Call{Kind: Shrink}, getTeamID(rank))
	a.Advance()
	return a
}

func TestProposalAboveMaxInlineIsFragmented(t *testing.T) {
	const size = wire.MaxInline/8 + 1
	leader, follower := New(0, size), newFollower(1, size)
	leader.Start(Call{Kind: Shrink}, getTeamID(0))
	for rank := 1; rank < size; rank++ {
		leader.Receive(Message{Peer: rank, Step: wire.Join, Body: encodeJoin(rank)})
	}
	output := leader.Advance()
	for _, m := range output.Messages {
		if m.Peer != 1 {
			continue
		}
		m.Peer = 0
		if len(m.Body) > wire.MaxInline || !follower.Receive(m) {
			t.Fatalf("step %d with a body of %d bytes is invalid", m.Step, len(m.Body))
		}
	}
	if actual := follower.Advance().Proposal; len(actual.Survivors) != size || !reflect.DeepEqual(actual, output.Proposal) {
		t.Errorf("the follower's proposal has %d members, expected the leader's %d", len(actual.Survivors), size)
	}
}

func TestNewLeaderExcludesRanksMissingFromItsProposal(t *testing.T) {
	a := newFollower(1, 3)
	a.Receive(Message{Step: wire.Propose, Body: encodeRanks(0, 1)})
	a.Advance()
	a.Exclude(0, false)
	a.Receive(Message{Peer: 2, Step: wire.Join, Body: encodeJoin(2)})
	output := a.Advance()
	isDecision := func(m Message) bool { return m.Step == wire.Propose || m.Step == wire.Commit }
	if !output.Done || output.Proposal != nil || slices.ContainsFunc(output.Messages, isDecision) {
		t.Errorf("output is %+v, expected Done with the same proposal, and neither Propose nor Commit for rank 2", output)
	}
}

// In each case, rank 1 of 3 follows rank 0, and only the last message is invalid.
func TestMalformedMessagesAreRejected(t *testing.T) {
	propose := func(body []byte) Message { return Message{Step: wire.Propose, Body: body} }
	valid := propose(encodeRanks(0, 1, 2))
	for name, messages := range map[string][]Message{
		"unknown step":                {{Step: wire.Withdrawn + 1}},
		"negative sender":             {{Peer: -1}},
		"sender out of range":         {{Peer: 3}},
		"sender is the receiver":      {{Peer: 1}},
		"truncated body":              {propose(valid.Body[:23])},
		"Join without a body":         {{Peer: 2, Step: wire.Join}},
		"Propose from a follower":     {{Peer: 2, Step: wire.Propose, Body: valid.Body}},
		"empty proposal":              {propose(nil)},
		"rank out of range":           {propose(encodeRanks(0, 1, 3))},
		"unsorted ranks":              {propose(encodeRanks(1, 0))},
		"duplicate rank":              {propose(encodeRanks(0, 1, 1))},
		"endless fragments":           {{Step: wire.Propose, More: true, Body: make([]byte, wire.MaxInline)}, {Step: wire.Propose, More: true, Body: valid.Body}},
		"newcomer in Shrink":          {propose(encode(Proposal{Survivors: []Survivor{{1, getTeamID(1)}}, Newcomers: make([]admission.Process, 1)}))},
		"closed rank out of range":    {propose(encode(Proposal{Survivors: []Survivor{{1, getTeamID(1)}}, Failure: &Failure{Rank: 3}}))},
		"receiver missing":            {propose(encodeRanks(0, 2))},
		"wrong team ID":               {propose(encode(Proposal{Survivors: []Survivor{{1, 7}}}))},
		"second proposal":             {propose(encodeRanks(0, 1)), propose(encodeRanks(1))},
		"Commit before Propose":       {{Step: wire.Commit}},
		"Commit from a follower":      {valid, {Peer: 2, Step: wire.Commit}},
		"message after the agreement": {valid, {Step: wire.Commit}, {Step: wire.Commit}},
	} {
		a := newFollower(1, 3)
		for i, m := range messages {
			actual := a.Receive(m)
			if expected := i < len(messages)-1; actual != expected {
				t.Errorf("%s: Receive of message %d returned %t, expected %t", name, i, actual, expected)
			}
		}
	}
}
