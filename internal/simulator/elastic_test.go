//go:build !race

package simulator

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/weft/weft/internal/admission"
	"github.com/weft/weft/internal/agreement"
	"github.com/weft/weft/internal/engine"
)

// The ids of the recruiter's yield points differ from those of dials and tasks.
const recruitID, admitID = -1000, -1001

// Recruit implements admission.Recruiter. Each call starts other processes, and some fail or never end.
func (r *rank) Recruit(ctx context.Context, request admission.Request) (processes []admission.Process, err error) {
	w := r.w
	w.park(&yieldPoint{rank: r, id: recruitID, ready: func() bool { return !w.newcomersAreLate || ctx.Err() != nil }})
	if ctx.Err() != nil || w.isOneIn(10) {
		return nil, errors.New("no restart is left")
	}
	for range request.Vacancies {
		newcomer := w.newRank()
		w.logEvent("rank %d recruits rank %d", r.index, newcomer.index)
		processes = append(processes, admission.Process{JobRank: newcomer.index, Address: []byte("address")})
	}
	return processes, nil
}

// Admit implements admission.Recruiter. The caller can be killed between two processes.
func (r *rank) Admit(ctx context.Context, processes []admission.Process, welcome admission.Welcome) error {
	for _, process := range processes {
		r.w.park(&yieldPoint{rank: r, id: admitID})
		newcomer := r.w.ranks[process.JobRank]
		switch {
		case r.killed || ctx.Err() != nil || newcomer.killed || newcomer.engine != nil:
		case r.w.isOneIn(12):
			newcomer.kill()
		default:
			r.w.logEvent("rank %d admits rank %d", r.index, newcomer.index)
			newcomer.startEngine(len(welcome.Members), &welcome)
		}
	}
	return nil
}

// runAgreements shrinks, replaces and grows the team in turn. A rank that leaves it stays in the job.
func (w *world) runAgreements() {
	for range 1 + w.rng.IntN(3) {
		call := pick(w, agreement.Call{Kind: agreement.Shrink}, agreement.Call{Kind: agreement.Replace},
			agreement.Call{Kind: agreement.Grow, Count: 1 + w.rng.IntN(2)})
		if members := w.listMembers(); len(members) > 1 && w.isOneIn(6) {
			r := pick(w, members...)
			w.logEvent("rank %d leaves the team", r.index)
			r.team.Free(true)
			r.team = nil
		}
		if w.failure == nil {
			w.runAgreement(call)
		}
	}
}

func (w *world) listMembers() []*rank {
	return slices.DeleteFunc(w.getLiveRanks(), func(r *rank) bool { return r.team == nil })
}

// runAgreement checks that the survivors and newcomers agree, and that their new team works.
func (w *world) runAgreement(call agreement.Call) {
	before, firstNewcomer := w.listMembers(), len(w.ranks)
	teams, errs := map[*rank]*engine.Team{}, map[*rank]error{}
	w.newcomersAreLate = call.Kind != agreement.Shrink && w.isOneIn(8)
	w.runOnRanks(before, func(r *rank) {
		w.spawn(r, call.String(), func(ctx context.Context) {
			if w.newcomersAreLate {
				var cancel context.CancelFunc
				// Equal deadlines would make the order of the timers random.
				ctx, cancel = context.WithTimeout(ctx, 15*time.Second+time.Duration(r.index))
				defer cancel()
			}
			teams[r], errs[r] = r.team.AgreeOnSuccessor(ctx, call)
		})
	})
	survivors := slices.DeleteFunc(slices.Clone(before), func(r *rank) bool { return r.killed })
	if w.failure != nil {
		return
	}
	w.timeOutNewcomers()
	newcomers := slices.DeleteFunc(slices.Clone(w.ranks[firstNewcomer:]), func(r *rank) bool { return r.killed })
	if len(survivors) > 0 && errs[survivors[0]] != nil {
		w.checkAgreedError(call, survivors, errs)
		w.check(len(newcomers) == 0, "%v failed, but admitted %d processes", call, len(newcomers))
		return
	}
	for _, r := range survivors {
		w.check(errs[r] == nil, "rank %d: %v failed on it alone: %v", r.index, call, errs[r])
		if w.failure != nil {
			return
		}
		w.checkSuccessor(call, r.team, teams[r], before)
		if w.isOneIn(2) {
			r.team.Free(false)
		}
		r.team = teams[r]
	}
	w.checkTeam(slices.Concat(survivors, newcomers))
}

// timeOutNewcomers ends the processes that no team has admitted.
func (w *world) timeOutNewcomers() {
	for _, r := range w.ranks {
		if r.engine == nil && !r.killed {
			r.kill()
		}
	}
}

func (w *world) checkAgreedError(call agreement.Call, survivors []*rank, errs map[*rank]error) {
	expected := errs[survivors[0]]
	w.check(call.Kind != agreement.Shrink && (errors.Is(expected, engine.ErrNoNewcomer) || errors.Is(expected, engine.ErrClosed)),
		"%v failed unexpectedly: %v", call, expected)
	for _, r := range survivors {
		w.check(fmt.Sprint(errs[r]) == expected.Error(), "rank %d got %v from %v, expected %v", r.index, errs[r], call, expected)
	}
}

// checkSuccessor checks one survivor's new team. before has the members that were alive at the start.
func (w *world) checkSuccessor(call agreement.Call, old, next *engine.Team, before []*rank) {
	w.check(next.Generation() == old.Generation()+1, "generation %d follows %d", next.Generation(), old.Generation())
	if call.Kind != agreement.Shrink {
		w.check(next.Size() == old.Size()+call.Count && next.Rank() == old.Rank(),
			"%v made rank %d of %d into rank %d of %d", call, old.Rank(), old.Size(), next.Rank(), next.Size())
	}
	for i := 0; i < old.Size() && call.Kind != agreement.Grow; i++ {
		member := w.ranks[old.Member(i).JobRank()]
		w.check(slices.Contains(before, member) || !slices.Contains(w.listTeam(next), member),
			"%v kept rank %d, which had failed or left before the call", call, member.index)
	}
}

func (w *world) listTeam(team *engine.Team) (members []*rank) {
	for i := range team.Size() {
		members = append(members, w.ranks[team.Member(i).JobRank()])
	}
	return members
}

func (w *world) checkTeam(live []*rank) {
	for _, r := range live {
		members := w.listTeam(r.team)
		isSame := slices.Equal(members, w.listTeam(live[0].team)) && r.team.Generation() == live[0].team.Generation()
		w.check(isSame && members[r.team.Rank()] == r, "rank %d disagrees about the new team", r.index)
		if w.failure == nil {
			w.spawn(r, "an exchange on the new team", func(ctx context.Context) { r.exchangeWithAll(ctx, r.team, members) })
		}
	}
	w.waitForTasks()
}

// The leader, rank 1, cannot dial the newcomer, which cannot dial its neighbors in the failure ring.
func TestANewcomerIsReachedThroughAFirewall(t *testing.T) {
	for seed := range uint64(20) {
		synctest.Test(t, func(t *testing.T) {
			w := newWorld(t, seed, false)
			w.firewall = func(from, to int) bool { return from == 1 && to == 3 || from == 3 && to%2 == 0 }
			for w.firstSize = 3; len(w.ranks) < w.firstSize; {
				w.newRank().startEngine(w.firstSize, nil)
			}
			w.ranks[0].team.Free(true)
			w.ranks[0].team = nil
			w.runAgreement(agreement.Call{Kind: agreement.Shrink})
			w.runAgreement(agreement.Call{Kind: agreement.Grow, Count: 1})
			if w.failure != nil {
				t.Errorf("seed %d: %v", seed, w.failure)
			}
			w.tearDown()
		})
	}
}
