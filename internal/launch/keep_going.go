package launch

import (
	"cmp"
	"slices"
)

// rankFailures records the failed ranks of a job that runs with --keep-going.
type rankFailures struct {
	reported map[int]bool
	// replaced holds the ranks whose index a new process has taken.
	replaced map[int]bool
	// exits lists the failures in order, each with its rank in the cause.
	exits []rankExit
}

// reportRankFailures prints each new rank failure. It terminates the job only after a fatal PMI error, or if other
// ranks wait in a PMI barrier that the failed rank will never enter.
func (s *supervisor) reportRankFailures() {
	states := s.server.getStates()
	anyJoined, anyInBarrier := summarizeStates(states)
	for rank, state := range states {
		failed := getRankFailure(s.exits[rank], state, anyJoined, anyInBarrier)
		if failed == nil {
			continue
		}
		fatal := state.fatalError != nil || anyInBarrier && !state.inBarrier
		if s.rankFailures.reported[rank] && !fatal {
			continue
		}
		s.rankFailures.reported[rank] = true
		failed = s.mapping.attributeToRank(rank, failed)
		if fatal {
			s.failJob(failed)
			return
		}
		s.rankFailures.exits = append(s.rankFailures.exits, rankExit{rank: rank, failure: failed, killed: s.exits[rank].killed})
		if s.runningCount > 0 {
			s.output.printMessage(failed.cause + "; the other ranks continue")
		} else if s.rankFailures.getJobFailure(s.exits) != failed {
			s.output.printMessage(failed.cause)
		}
	}
}

// getJobFailure returns the job's result. Ranks that were replaced do not count, nor do those that were killed or lost if
// some rank succeeded.
func (f *rankFailures) getJobFailure(exits []*rankExit) (firstKilled *failure) {
	for _, exit := range f.exits {
		switch {
		case f.replaced[exit.rank]:
		case exit.killed:
			firstKilled = cmp.Or(firstKilled, exit.failure)
		default:
			return exit.failure
		}
	}
	if slices.ContainsFunc(exits, func(e *rankExit) bool { return e != nil && e.failure == nil }) {
		return nil
	}
	return firstKilled
}
