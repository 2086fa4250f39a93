package launch

import (
	"math"
	"strconv"

	"github.com/weft/weft/internal/pmi"
)

// admissionRequest is a PMI request that the supervisor handles, in newcomers.go.
type admissionRequest struct {
	pmi.Message
	rank int
}

// getNumber returns a field's value, or one that is out of every range.
func (r admissionRequest) getNumber(field string) int {
	number, err := strconv.Atoi(r.Message[field])
	if err != nil {
		return math.MinInt
	}
	return number
}

func (s *pmiServer) takeAdmissionRequests() (requests []admissionRequest) {
	s.mu.Lock()
	defer s.mu.Unlock()
	requests, s.admissionRequests = s.admissionRequests, nil
	return requests
}

func (s *pmiServer) replyToAdmission(rank int, fields ...string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.reply(rank, pmi.AdmissionReply, "", fields...)
}

func (s *pmiServer) rejectRequest(request admissionRequest) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.recordFatalError(request.rank, newFailure(statusFailed, "sent an invalid PMI request %q", request.Command()))
}

// addStandby adds the next job rank.
func (s *pmiServer) addStandby() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.states = append(s.states, pmiClientState{failedPeer: noRank, isStandby: true})
	s.sockets, s.drained = append(s.sockets, nil), append(s.drained, nil)
}

func (s *pmiServer) endStandby(rank int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.states[rank].isStandby = false
}
