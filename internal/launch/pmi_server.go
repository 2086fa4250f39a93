package launch

import (
	"errors"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/weft/weft/internal/pmi"
)

const storeName = "weft"

// Limits as PMI-1 states them, counting a terminating NUL.
const (
	maxStoreNameSize = 256
	maxKeySize       = 64
	maxValueSize     = 1024
)

// pmiClientState is the PMI state of one rank.
type pmiClientState struct {
	joined, finalized bool
	inBarrier         bool
	isStandby         bool     // it is a newcomer that has not been admitted
	failedPeer        int      // the rank whose failure this one reported, or noRank
	fatalError        *failure // an abort request or a protocol violation
}

// pmiServer is the launcher's side of PMI-1.
type pmiServer struct {
	firstSize, hostCount int
	getProgramIndex      func(rank int) int
	stateChanged         chan struct{}   // signaled when a state change may imply a failure
	admissionRequested   chan struct{}   // signaled when admissionRequests has grown
	drained              []chan struct{} // by rank; closed when all its requests are handled

	mu                sync.Mutex
	sockets           []controlStream
	states            []pmiClientState
	store             map[string]string
	anyJoined         bool
	barrierCount      int
	admissionRequests []admissionRequest // for the supervisor
}

func newPMIServer(mapping hostMapping, getProgramIndex func(rank int) int) *pmiServer {
	size := len(mapping.hostOf)
	return &pmiServer{
		firstSize:          size,
		admissionRequested: make(chan struct{}, 1),
		hostCount:          len(mapping.hosts),
		getProgramIndex:    getProgramIndex,
		stateChanged:       make(chan struct{}, 1),
		drained:            make([]chan struct{}, size),
		sockets:            make([]controlStream, size),
		states:             slices.Repeat([]pmiClientState{{failedPeer: noRank}}, size),
		store:              map[string]string{"PMI_process_mapping": mapping.formatProcessMapping()},
	}
}

// serveRank starts to serve a rank's requests.
func (s *pmiServer) serveRank(rank int, socket controlStream) {
	drained := make(chan struct{})
	s.mu.Lock()
	s.sockets[rank], s.drained[rank] = socket, drained
	s.mu.Unlock()
	go func() {
		defer close(drained)
		for requests := pmi.NewReader(socket); ; {
			request, err := requests.Read()
			if err != nil && !errors.Is(err, pmi.ErrMalformed) {
				return
			}
			s.mu.Lock()
			if err != nil {
				s.recordFatalError(rank, newFailure(statusFailed, "wrote an invalid message to %s: %v", pmi.EnvFD, err))
			} else {
				s.handleRequest(rank, request)
			}
			s.mu.Unlock()
		}
	}()
}

// drainRank returns once everything that a rank wrote before it exited has been handled.
func (s *pmiServer) drainRank(rank int) {
	s.sockets[rank].beginDrain()
	<-s.drained[rank]
}

// getStates returns a snapshot of the ranks' states.
func (s *pmiServer) getStates() []pmiClientState {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.states)
}

func (s *pmiServer) handleRequest(rank int, request pmi.Message) {
	switch request.Command() {
	case "init":
		fields := []string{
			"pmi_version", "1", "pmi_subversion", "1", "kvsname", storeName,
			pmi.FailedRankCommand, "1", pmi.HostCountField, strconv.Itoa(s.hostCount),
		}
		if rank >= s.firstSize {
			fields = append(fields, pmi.JobRankField, strconv.Itoa(rank))
		}
		s.reply(rank, "response_to_init", s.join(rank, request), fields...)
	case pmi.VacancyCommand, pmi.RecruitCommand, pmi.PutWelcomeCommand, pmi.AdmitCommand, pmi.GetWelcomeCommand:
		s.admissionRequests = append(s.admissionRequests, admissionRequest{request, rank})
		notify(s.admissionRequested)
	case "get_maxes":
		s.reply(rank, "maxes", "",
			"kvsname_max", strconv.Itoa(maxStoreNameSize),
			"keylen_max", strconv.Itoa(maxKeySize), "vallen_max", strconv.Itoa(maxValueSize))
	case "get_my_kvsname":
		s.reply(rank, "my_kvsname", "", "kvsname", storeName)
	case "get_appnum":
		s.reply(rank, "appnum", "", "appnum", strconv.Itoa(s.getProgramIndex(rank)))
	case "get_universe_size":
		s.reply(rank, "universe_size", "", "size", strconv.Itoa(s.firstSize))
	case "put":
		s.reply(rank, "put_result", s.put(request))
	case "get":
		if value, ok := s.store[request["key"]]; ok && request["kvsname"] == storeName {
			s.reply(rank, "get_result", "", "value", value)
		} else {
			s.reply(rank, "get_result", "no such key")
		}
	case "barrier_in":
		s.enterBarrier(rank)
	case "finalize":
		s.states[rank].finalized = true
		s.reply(rank, "finalize_ack", "")
	case "abort":
		status, err := strconv.ParseUint(request["exitcode"], 10, 8)
		if err != nil || status == 0 {
			status = statusFailed
		}
		s.recordFatalError(rank, newFailure(int(status), "aborted the job with status %d", status))
	case pmi.FailedRankCommand:
		failedPeer, err := strconv.Atoi(request["rank"])
		if err == nil && failedPeer >= 0 && failedPeer < len(s.states) && s.states[rank].failedPeer == noRank {
			s.states[rank].failedPeer = failedPeer
		}
	default:
		s.recordFatalError(rank, newFailure(statusFailed, "sent the unsupported PMI command %.40q", request.Command()))
	}
}

// reply sends a reply, which is an error unless errorText is "". It never blocks: the socket buffer holds the reply to
// the one request that may be outstanding.
func (s *pmiServer) reply(rank int, command, errorText string, fields ...string) {
	result := []string{"rc", "0"}
	if errorText != "" {
		result = []string{"rc", "-1", "msg", strings.ReplaceAll(errorText, " ", "_")}
	}
	sent := s.sockets[rank].tryWrite(pmi.Format(command, append(result, fields...)...))
	if !sent {
		s.recordFatalError(rank, newFailure(statusFailed, "sends PMI requests but does not read the replies"))
	}
}

func (s *pmiServer) join(rank int, request pmi.Message) (errorText string) {
	switch {
	case request["pmi_version"] != "1":
		return "only PMI version 1 is supported"
	case s.states[rank].joined:
		return "this rank has already joined the job"
	}
	s.states[rank].joined = true
	if !s.anyJoined {
		s.anyJoined = true
		notify(s.stateChanged)
	}
	return ""
}

func (s *pmiServer) put(request pmi.Message) (errorText string) {
	key, value := request["key"], request["value"]
	_, exists := s.store[key]
	switch {
	case request["kvsname"] != storeName:
		return "no such kvsname"
	case key == "" || len(key) >= maxKeySize:
		return "key is empty or too long"
	case len(value) >= maxValueSize:
		return "value is too long"
	case exists:
		return "key is already set"
	}
	s.store[key] = value
	return ""
}

func (s *pmiServer) enterBarrier(rank int) {
	if !s.states[rank].joined || s.states[rank].inBarrier || rank >= s.firstSize {
		s.recordFatalError(rank, newFailure(statusFailed, "entered a PMI barrier before init, twice at once, or as a new process of a running job"))
		return
	}
	s.states[rank].inBarrier = true
	s.barrierCount++
	if s.barrierCount < s.firstSize {
		if s.barrierCount == 1 {
			notify(s.stateChanged)
		}
		return
	}
	s.barrierCount = 0
	for waiter := range s.firstSize {
		s.states[waiter].inBarrier = false
		s.reply(waiter, "barrier_out", "")
	}
}

func (s *pmiServer) recordFatalError(rank int, fatalError *failure) {
	if s.states[rank].fatalError == nil {
		s.states[rank].fatalError = fatalError
		notify(s.stateChanged)
	}
}

func notify(event chan<- struct{}) {
	select {
	case event <- struct{}{}:
	default:
	}
}
