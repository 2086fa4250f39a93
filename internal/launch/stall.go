package launch

import (
	"strings"

	"github.com/weft/weft/internal/observe"
)

// buildStallReport collects every rank's wait state. The PMI state supplies it for ranks that are starting or have exited.
func (s *supervisor) buildStallReport() string {
	states := s.server.getStates()
	joining := observe.Wait{Call: "Join", For: "a call of Join"}
	for rank, state := range states {
		if !state.inBarrier {
			joining.Peers = append(joining.Peers, rank)
		}
	}
	ranks := make([]observe.Rank, len(states))
	for rank, state := range states {
		switch exit := s.exits[rank]; {
		case exit != nil && exit.failure != nil:
			ranks[rank].AbsenceReason = exit.failure.cause
		case exit != nil:
			ranks[rank].AbsenceReason = "has exited"
		case state.isStandby:
			ranks[rank].AbsenceReason = "is a new process that no team has admitted yet"
		case state.finalized:
			ranks[rank].AbsenceReason = "has left the job, and is still running"
		case state.inBarrier:
			ranks[rank].Status = &observe.Status{Waits: []observe.Wait{joining}}
		case !state.joined:
			ranks[rank].AbsenceReason = "has not joined the job"
		}
	}
	s.monitor.collectStatuses(ranks)
	for rank, r := range ranks {
		if r == (observe.Rank{}) {
			ranks[rank].AbsenceReason = "does not respond on " + s.mapping.getHostName(rank) + ", and may be stopped"
		}
	}
	return observe.FormatStallReport(ranks)
}

func (s *supervisor) printStallReport() {
	s.output.printMessage(strings.TrimSuffix(strings.TrimPrefix(s.buildStallReport(), "weft: "), "\n"))
}

// sendStallReport sends one report to rank, and to every rank that has requested one in the meantime.
func (s *supervisor) sendStallReport(rank int) {
	report := observe.Request{Report: s.buildStallReport()}
	s.monitor.send(rank, report)
	for len(s.monitor.reportRequests) > 0 {
		s.monitor.send(<-s.monitor.reportRequests, report)
	}
}
