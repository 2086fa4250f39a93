package agreement

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/weft/weft/internal/admission"
	"github.com/weft/weft/internal/wire"
)

// Kind is how a team's successor differs from it.
type Kind string

// The kinds have the names of the calls.
const (
	Shrink  Kind = "Shrink"
	Replace Kind = "Replace"
	Grow    Kind = "Grow"
)

// Call is what a member has asked for.
type Call struct {
	Kind Kind
	// Count is the argument of Grow.
	Count int `json:",omitempty"`
}

func (c Call) String() string {
	if c.Kind == Grow {
		return fmt.Sprintf("Grow(%d)", c.Count)
	}
	return string(c.Kind)
}

// Survivor is a member's rank in the old team, and its number for the new one.
type Survivor struct {
	Rank int    `json:"R"`
	Team uint32 `json:"T"`
}

// Proposal is the outcome that a leader proposes: a team or a failure.
type Proposal struct {
	// Survivors is sorted by rank.
	Survivors []Survivor
	// Newcomers has a process for each index of ListVacancies.
	Newcomers []admission.Process `json:",omitempty"`
	Failure   *Failure            `json:",omitempty"`
}

// Failure is why the team gets no successor. It can then have another agreement.
type Failure struct {
	Cause Cause
	// Rank is the member that has closed.
	Rank int    `json:",omitempty"`
	Text string `json:",omitempty"`
}

// Cause is the kind of a Failure.
type Cause int

// The causes.
const (
	Mismatch Cause = iota
	NoNewcomer
	MemberClosed
)

// ListVacancies returns the indexes that newcomers take if call is made on a team of size members.
func (p *Proposal) ListVacancies(call Call, size int) (indexes []int) {
	for index := range size + call.Count {
		if index >= size || call.Kind == Replace && !p.hasSurvivor(index) {
			indexes = append(indexes, index)
		}
	}
	return indexes
}

func (p *Proposal) hasSurvivor(rank int) bool {
	_, found := slices.BinarySearchFunc(p.Survivors, rank, func(s Survivor, rank int) int { return cmp.Compare(s.Rank, rank) })
	return found
}

// isValid reports whether a member of a team of size members, which has made call, can act on p.
func (p *Proposal) isValid(receiver Survivor, call Call, size int) bool {
	previous := -1
	for _, s := range p.Survivors {
		if s.Rank <= previous || s.Rank >= size {
			return false
		}
		previous = s.Rank
	}
	hasInvalidRank := func(n admission.Process) bool { return uint(n.JobRank) >= wire.JobRankLimit }
	switch {
	case !slices.Contains(p.Survivors, receiver) || slices.ContainsFunc(p.Newcomers, hasInvalidRank):
		return false
	case p.Failure != nil:
		return len(p.Newcomers) == 0 && uint(p.Failure.Rank) < uint(size)
	}
	return len(p.Newcomers) == len(p.ListVacancies(call, size))
}

// decide returns the leader's proposal once every member has joined or is excluded, or nil while it waits for newcomers.
func (a *Agreement) decide() *Proposal {
	p := new(Proposal)
	for rank, m := range a.members {
		if !m.excluded {
			p.Survivors = append(p.Survivors, Survivor{rank, m.Team})
		}
	}
	p.Failure = a.findObstacle()
	vacancies := p.ListVacancies(a.members[a.rank].Call, len(a.members))
	if p.Failure != nil || len(vacancies) == 0 {
		return p
	}
	if !slices.Equal(vacancies, a.recruitment.vacancies) {
		a.recruitment = recruitment{vacancies: vacancies}
		a.output.Vacancies = vacancies
	}
	if r := a.recruitment; r.hasEnded {
		p.Newcomers, p.Failure = r.newcomers, r.failure
		return p
	}
	if rank := slices.IndexFunc(a.members, func(m memberState) bool { return m.GaveUp && !m.excluded }); rank >= 0 {
		text := fmt.Sprintf("the context of rank %d ended before %d could join", rank, len(vacancies))
		p.Failure, a.output.Vacancies = &Failure{Cause: NoNewcomer, Text: text}, nil
		return p
	}
	return nil
}

// findObstacle returns why no newcomer could give the team a successor, or nil.
func (a *Agreement) findObstacle() *Failure {
	call := a.members[a.rank].Call
	for rank, m := range a.members {
		if !m.excluded && m.Call != call {
			return &Failure{Cause: Mismatch, Text: fmt.Sprintf("rank %d called %v, and rank %d called %v", a.rank, call, rank, m.Call)}
		}
	}
	// To replace a member that has finished would repeat its work.
	if rank := slices.IndexFunc(a.members, func(m memberState) bool { return m.closed }); rank >= 0 && call.Kind != Shrink {
		return &Failure{Cause: MemberClosed, Rank: rank}
	}
	return nil
}
