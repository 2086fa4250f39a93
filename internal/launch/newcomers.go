package launch

import (
	"context"
	"encoding/base64"
	"fmt"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/weft/weft/internal/admission"
	"github.com/weft/weft/internal/pmi"
)

// newcomerState is the supervisor's side of Replace and Grow. Package pmi describes the requests.
type newcomerState struct {
	recruitments map[string]*recruitment // by team
	byRank       map[int]*newcomer
	// outgoingWelcomes holds, by rank, the fragments that a leader has put.
	outgoingWelcomes map[int][]string
	restartCount     int
	// standbyCount is the number of running newcomers that have not been admitted.
	standbyCount int

	prepared         chan preparedBatch
	preparations     sync.WaitGroup
	prepareContext   context.Context
	stopPreparations context.CancelFunc
}

// recruitment holds the vacancies that a team has declared, and the processes that have been started for it.
type recruitment struct {
	// vacancies is by the leader's rank. A team has two leaders in a network partition, or while a failed one's request is in transit.
	vacancies map[int][]admission.Vacancy
	declared  time.Time
	processes map[admission.Vacancy]*newcomer
}

// newcomer is a process that is started for a running job.
type newcomer struct {
	admission.Vacancy
	rank int
	team string
	// welcome is nil until it is admitted, and once it has read that.
	welcome                   []string
	awaitsWelcome, isAdmitted bool
	// hostFailed is set if its host could not start it.
	hostFailed bool
}

// preparedBatch is the result of processBackend.prepareBatch.
type preparedBatch struct {
	rankBatch
	starter batchStarter
	failed  *failure
}

func newNewcomerState() *newcomerState {
	n := &newcomerState{
		recruitments: map[string]*recruitment{}, byRank: map[int]*newcomer{}, outgoingWelcomes: map[int][]string{},
		prepared: make(chan preparedBatch),
	}
	n.prepareContext, n.stopPreparations = context.WithCancel(context.Background())
	return n
}

func (n *newcomerState) close() {
	n.stopPreparations()
	n.preparations.Wait()
}

func (n *newcomerState) isStandby(rank int) bool {
	return n.byRank[rank] != nil && !n.byRank[rank].isAdmitted
}

func (s *supervisor) handleAdmissionRequests() {
	for _, request := range s.server.takeAdmissionRequests() {
		rank, isValid := request.rank, true
		switch request.Command() {
		case pmi.VacancyCommand:
			isValid = s.declareVacancy(request)
		case pmi.RecruitCommand:
			isValid = s.recruit(request)
		case pmi.PutWelcomeCommand:
			if request.getNumber("position") == 0 {
				s.newcomers.outgoingWelcomes[rank] = nil
			}
			s.newcomers.outgoingWelcomes[rank] = append(s.newcomers.outgoingWelcomes[rank], request.Message["data"])
			s.server.replyToAdmission(rank)
		case pmi.AdmitCommand:
			isValid = s.admit(s.newcomers.byRank[request.getNumber("rank")], s.newcomers.outgoingWelcomes[rank])
			s.server.replyToAdmission(rank)
		case pmi.GetWelcomeCommand:
			isValid = s.sendWelcome(s.newcomers.byRank[rank], request.getNumber("position"))
		}
		if !isValid {
			s.server.rejectRequest(request)
		}
	}
}

func (s *supervisor) declareVacancy(request admissionRequest) (isValid bool) {
	team := request.Message["team"]
	vacancy := admission.Vacancy{Index: request.getNumber("index"), Replaces: request.getNumber("replaces")}
	if vacancy.Index < 0 || vacancy.Replaces < admission.NoRank || vacancy.Replaces >= len(s.exits) {
		return false
	}
	r := s.newcomers.recruitments[team]
	if r == nil {
		r = &recruitment{vacancies: map[int][]admission.Vacancy{}, processes: map[admission.Vacancy]*newcomer{}}
		s.newcomers.recruitments[team] = r
	}
	if request.getNumber("position") == 0 {
		r.vacancies[request.rank], r.declared = nil, time.Now()
	}
	r.vacancies[request.rank] = append(r.vacancies[request.rank], vacancy)
	if process := r.processes[vacancy]; process != nil {
		s.server.replyToAdmission(request.rank, "rank", strconv.Itoa(process.rank))
	} else {
		s.server.replyToAdmission(request.rank)
	}
	return true
}

func (s *supervisor) recruit(request admissionRequest) (isValid bool) {
	team, size := request.Message["team"], request.getNumber("size")
	r := s.newcomers.recruitments[team]
	if r == nil {
		return false
	}
	vacancies := r.vacancies[request.rank]
	if slices.ContainsFunc(vacancies, func(v admission.Vacancy) bool { return v.Index >= size }) {
		return false
	}
	missing, refusal := s.listMissingProcesses(r, vacancies)
	if refusal == "" && len(missing) > 0 && !s.awaitsExit(r, missing) {
		refusal = s.startNewcomers(team, missing, size)
	}
	if refusal != "" {
		refusal = refusal[:min(len(refusal), pmi.MaxLine/2)]
		s.server.replyToAdmission(request.rank, "refusal", base64.RawURLEncoding.EncodeToString([]byte(refusal)))
		return true
	}
	isLate := func(v admission.Vacancy) bool { return r.processes[v] == nil || !r.processes[v].awaitsWelcome }
	s.server.replyToAdmission(request.rank, "ready", strconv.FormatBool(!slices.ContainsFunc(vacancies, isLate)))
	return true
}

// listMissingProcesses returns the vacancies that need a process, or why they get none.
func (s *supervisor) listMissingProcesses(r *recruitment, vacancies []admission.Vacancy) (missing []admission.Vacancy, refusal string) {
	restartCount := 0
	for _, vacancy := range vacancies {
		process := r.processes[vacancy]
		if process != nil && s.exits[process.rank] == nil {
			continue
		}
		delete(r.processes, vacancy)
		missing = append(missing, vacancy)
		switch {
		case vacancy.Replaces != admission.NoRank:
			restartCount++
		case process != nil && !process.awaitsWelcome && !process.hostFailed:
			// Nothing else would bound the attempts to start a program that fails at once.
			refusal = s.mapping.attributeToRank(process.rank, s.exits[process.rank].failure).cause
		}
	}
	switch left := s.MaxRestarts - s.newcomers.restartCount; {
	case s.failure != nil:
		refusal = newJobEndedFailure().cause
	case restartCount > left:
		refusal = fmt.Sprintf("%d ranks need a restart, and weft run --max-restarts %d has %d left", restartCount, s.MaxRestarts, left)
	case len(s.exits)+len(missing) > maxRanks:
		refusal = fmt.Sprintf("a job can start at most %d processes", maxRanks)
	}
	return missing, refusal
}

// awaitsExit reports whether to wait for the exit of a failed rank, which frees its resources and shows whether its host is lost.
func (s *supervisor) awaitsExit(r *recruitment, vacancies []admission.Vacancy) bool {
	isRunning := func(v admission.Vacancy) bool { return v.Replaces != admission.NoRank && s.exits[v.Replaces] == nil }
	return time.Since(r.declared) < rootCauseTimeout && slices.ContainsFunc(vacancies, isRunning)
}

// startNewcomers begins to prepare a host for each vacancy, or returns why it cannot.
func (s *supervisor) startNewcomers(team string, vacancies []admission.Vacancy, teamSize int) (refusal string) {
	placements, refusal := s.placeNewcomers(vacancies)
	if refusal != "" {
		return refusal
	}
	n, batches := s.newcomers, map[int][]rankSlot{}
	for i, p := range placements {
		process := &newcomer{Vacancy: vacancies[i], rank: p.Rank, team: team}
		n.recruitments[team].processes[process.Vacancy], n.byRank[p.Rank] = process, process
		if process.Replaces != admission.NoRank {
			n.restartCount++
		}
		s.exits = append(s.exits, nil)
		s.mapping.addNewcomer(p)
		s.server.addStandby()
		s.monitor.addRank()
		batches[p.host] = append(batches[p.host], p.rankSlot)
	}
	for host, slots := range batches {
		batch, entry := rankBatch{Slots: slots, LocalSize: s.countLocalRanks(host), TeamSize: teamSize}, s.mapping.hosts[host]
		n.preparations.Go(func() {
			starter, failed := s.backend.prepareBatch(n.prepareContext, entry, batch)
			select {
			case n.prepared <- preparedBatch{batch, starter, failed}:
			case <-n.prepareContext.Done():
				starter.discard()
			}
		})
	}
	return ""
}

func (s *supervisor) startPreparedBatch(batch preparedBatch) {
	if s.failure != nil || s.runningCount == s.newcomers.standbyCount {
		batch.failed = newJobEndedFailure()
	}
	unstarted := batch.Slots
	if batch.failed != nil {
		s.newcomers.preparations.Go(batch.starter.discard)
	} else {
		batch.failed = batch.starter.start(func(rank int, streams rankStreams) bool {
			unstarted = unstarted[1:]
			s.newcomers.standbyCount++
			s.output.printMessage("starting " + s.mapping.describeRank(rank))
			return s.attachRank(rank, streams)
		})
	}
	for _, slot := range unstarted {
		process := s.newcomers.byRank[slot.Rank]
		process.hostFailed = true
		s.exits[slot.Rank] = &rankExit{rank: slot.Rank, failure: newFailure(statusFailed, "was not started")}
		if process.Replaces != admission.NoRank {
			s.newcomers.restartCount--
		}
	}
	if batch.failed != nil && len(unstarted) > 0 && s.failure == nil {
		s.lostHosts[s.mapping.hostOf[unstarted[0].Rank]] = batch.failed.cause
		s.output.printMessage(batch.failed.cause)
	}
}

// handleStandbyExit reports a newcomer that has exited before it was admitted. That does not fail the job.
func (s *supervisor) handleStandbyExit(exit *rankExit) {
	s.newcomers.standbyCount--
	if exit.failure == nil {
		exit.failure = newFailure(statusFailed, "exited without joining the job")
	}
	cause := s.mapping.attributeToRank(exit.rank, exit.failure).cause
	if exit.hostLost {
		s.newcomers.byRank[exit.rank].hostFailed = true
		s.lostHosts[s.mapping.hostOf[exit.rank]] = cause
	}
	if s.failure == nil {
		s.output.printMessage(cause + "; it had not been admitted")
	}
}

// admit ignores a process that an earlier leader has admitted.
func (s *supervisor) admit(process *newcomer, welcome []string) (isValid bool) {
	if process == nil || welcome == nil || !process.awaitsWelcome {
		return false
	}
	if process.isAdmitted {
		return true
	}
	process.isAdmitted = true
	if r := s.newcomers.recruitments[process.team]; r != nil {
		delete(r.processes, process.Vacancy)
		if len(r.processes) == 0 && len(r.vacancies) == 1 { // another leader may still be recruiting
			delete(s.newcomers.recruitments, process.team)
		}
	}
	if s.exits[process.rank] != nil {
		return true
	}
	// A replacement that failed before it was admitted has left its predecessor unreplaced.
	for p := process; p != nil && p.Replaces != admission.NoRank && !s.rankFailures.replaced[p.Replaces]; {
		s.rankFailures.replaced[p.Replaces] = true
		p = s.newcomers.byRank[p.Replaces]
	}
	s.newcomers.standbyCount--
	s.server.endStandby(process.rank)
	process.welcome = welcome
	s.sendWelcome(process, 0)
	return true
}

// sendWelcome replies with one fragment, or leaves that to admit.
func (s *supervisor) sendWelcome(process *newcomer, position int) (isValid bool) {
	switch {
	case process != nil && !process.isAdmitted && position == 0:
		process.awaitsWelcome = true
		return true
	case process == nil || position < 0 || position >= len(process.welcome):
		return false
	}
	hasMore := position < len(process.welcome)-1
	s.server.replyToAdmission(process.rank, "data", process.welcome[position], "more", strconv.FormatBool(hasMore))
	if !hasMore {
		process.welcome = nil
	}
	return true
}
