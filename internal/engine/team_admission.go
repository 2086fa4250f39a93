package engine

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"

	"github.com/weft/weft/internal/admission"
)

// The leader of an agreement recruits the newcomers, and admits them once the new team is certain. A newcomer accepts
// no connection until it has its welcome, so a link to it is its acknowledgment.

var errCannotRecruit = errors.New(
	"the job needs weft run or WEFT_JOB_ADDRESS to admit one, and the team must not be from NewEndpoint, Dial or Accept")

// runRecruiter calls f without the lock, after ending the previous call.
func (s *succession) runRecruiter(f func(context.Context)) {
	e := s.old.e
	s.stopRecruiter()
	if e.shutdown.stopErr == nil {
		ctx, cancel := context.WithCancel(e.conns.dialContext)
		s.cancelRecruiter = cancel
		e.shutdown.goroutines.Go(func() { f(ctx) })
	}
}

func (s *succession) stopRecruiter() {
	if s.cancelRecruiter != nil {
		s.cancelRecruiter()
	}
}

func (s *succession) startRecruitment(indexes []int) {
	e, old := s.old.e, s.old
	name := old.getProgress().Team
	request := admission.Request{
		Team: fmt.Sprintf("%d.%d.%d", name.First, name.Number, old.generation), Size: len(old.members) + s.call.Count,
		HighestJobRank: e.conns.ranks[len(e.conns.ranks)-1].rank,
	}
	for _, index := range indexes {
		vacancy := admission.Vacancy{Index: index, Replaces: admission.NoRank}
		if index < len(old.members) {
			vacancy.Replaces = old.members[index].JobRank()
		}
		request.Vacancies = append(request.Vacancies, vacancy)
	}
	canRecruit := e.config.Recruiter != nil && old.externalConn == nil
	s.runRecruiter(func(ctx context.Context) {
		var newcomers []admission.Process
		err := errCannotRecruit
		if canRecruit {
			newcomers, err = e.config.Recruiter.Recruit(ctx, request)
		}
		e.RunLocked(func() {
			if ctx.Err() == nil {
				s.EndRecruitment(newcomers, err)
				s.advance()
			}
		})
	})
}

func (s *succession) startAdmission() {
	e, newcomers, welcome := s.old.e, s.proposal.Newcomers, s.buildWelcome()
	s.isAdmitting = true
	s.runRecruiter(func(ctx context.Context) {
		// A newcomer that gets no welcome times out and exits, which ends the wait for it.
		if err := e.config.Recruiter.Admit(ctx, newcomers, welcome); err != nil && ctx.Err() == nil {
			e.Log(slog.LevelWarn, "cannot admit new processes", "cause", err)
		}
	})
	// If a firewall blocks this rank's dial, the failure ring must reach the newcomer to ask it for one.
	s.admitNewcomersToJob()
	for _, process := range newcomers {
		e.connect(e.conns.get(process.JobRank))
	}
	s.advance() // An earlier leader may have admitted them all.
}

func (s *succession) admitNewcomersToJob() {
	for _, process := range s.proposal.Newcomers {
		s.old.e.admitToJob(process)
	}
	s.old.e.maintainFailureRing()
}

func (s *succession) areNewcomersSettled() bool {
	return !slices.ContainsFunc(s.proposal.Newcomers, func(process admission.Process) bool {
		c := s.old.e.conns.get(process.JobRank)
		return c.link == nil && c.err == nil
	})
}

func (s *succession) buildWelcome() admission.Welcome {
	e := s.old.e
	welcome := admission.Welcome{Members: s.listNewMembers(), Generation: s.next.generation, FirstSize: e.conns.firstSize}
	isMember := map[int]bool{}
	for _, member := range welcome.Members {
		isMember[member.JobRank] = true
	}
	// A member that has failed since the proposal is listed, so that frames that it has sent are still delivered.
	for _, c := range e.conns.ranks {
		switch {
		case !c.isLiveRank() && !isMember[c.rank]:
		case c.rank < e.conns.firstSize:
			welcome.FirstRanks = append(welcome.FirstRanks, c.rank)
		default:
			welcome.Newcomers = append(welcome.Newcomers, admission.Process{JobRank: c.rank, Address: c.address})
		}
	}
	return welcome
}
