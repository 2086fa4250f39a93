package launch

import (
	"bufio"
	"encoding/json"
	"errors"
	"os"
	"sync"
	"time"

	"github.com/weft/weft/internal/explain"
	"github.com/weft/weft/internal/observe"
)

const (
	// replyTimeout is how long a rank has to reply to a status request.
	replyTimeout = 2 * time.Second
	// The ranks share maxJobEvents trace events, about what a trace viewer can load, but each gets at least minRankEvents.
	maxJobEvents, minRankEvents = 2_000_000, 10_000
)

// monitor is the supervisor's end of the ranks' monitor sockets.
type monitor struct {
	sockets []controlStream
	readers sync.WaitGroup
	// replies has capacity for one reply per rank. reportRequests receives the ranks that request a stall report.
	replies        chan statusReply
	reportRequests chan int
	round          int

	traceFile, reportFile *os.File

	mu           sync.Mutex
	trace        *explain.Trace
	counters     []*observe.Counters
	replyPending []bool // by rank
	disconnected []bool // by rank
}

// statusReply has a nil status if the rank's socket has closed.
type statusReply struct {
	rank   int
	status *observe.Status
}

// getMonitorConfig returns what each rank is to send without a request.
func (s Spec) getMonitorConfig() observe.MonitorConfig {
	config := observe.MonitorConfig{Counters: s.Report != ""}
	if s.Trace != "" {
		config.TraceCapacity = max(maxJobEvents/s.countRanks(), minRankEvents)
	}
	return config
}

func newMonitor(size int) *monitor {
	return &monitor{
		sockets: make([]controlStream, size), replies: make(chan statusReply, size), reportRequests: make(chan int, size),
		counters: make([]*observe.Counters, size), replyPending: make([]bool, size), disconnected: make([]bool, size),
	}
}

// addRank adds the next job rank.
func (m *monitor) addRank() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.sockets, m.counters = append(m.sockets, nil), append(m.counters, nil)
	m.replyPending, m.disconnected = append(m.replyPending, false), append(m.disconnected, false)
	if cap(m.replies) < len(m.sockets) {
		m.replies = make(chan statusReply, 2*len(m.sockets))
	}
}

// createFiles runs before the ranks start, so that an invalid path fails early.
func (m *monitor) createFiles(spec Spec) *failure {
	var err error
	if spec.Trace != "" {
		if m.traceFile, err = os.Create(spec.Trace); err != nil {
			return newFailure(statusFailed, "--trace: %v", err)
		}
		m.trace = explain.NewTrace(m.traceFile, time.Now(), len(spec.Hosts) > 0)
	}
	if spec.Report != "" {
		if m.reportFile, err = os.Create(spec.Report); err != nil {
			return newFailure(statusFailed, "--report: %v", err)
		}
	}
	return nil
}

func (m *monitor) attachRank(rank int, socket controlStream) {
	m.sockets[rank] = socket
	m.readers.Go(func() {
		messages := bufio.NewScanner(socket)
		messages.Buffer(nil, observe.MaxMessageSize)
		for messages.Scan() {
			// A killed rank may leave a truncated message.
			if message := new(observe.MonitorMessage); json.Unmarshal(messages.Bytes(), message) == nil {
				m.handleMessage(rank, message)
			}
		}
		m.mu.Lock()
		defer m.mu.Unlock()
		m.disconnected[rank] = true
		m.deliverReply(rank, nil)
	})
}

func (m *monitor) handleMessage(rank int, message *observe.MonitorMessage) {
	m.mu.Lock()
	defer m.mu.Unlock()
	switch {
	case message.Status != nil && message.Status.Round == m.round:
		m.deliverReply(rank, message.Status)
	case message.Counters != nil:
		m.counters[rank] = message.Counters
	case message.Events != nil && m.trace != nil:
		m.trace.Add(rank, message.Host, message.Events)
	case message.RequestsReport:
		select {
		case m.reportRequests <- rank:
		default:
		}
	}
}

func (m *monitor) deliverReply(rank int, status *observe.Status) {
	if m.replyPending[rank] {
		m.replyPending[rank] = false
		m.replies <- statusReply{rank, status}
	}
}

func (m *monitor) send(rank int, request observe.Request) bool {
	line, _ := json.Marshal(request) // it has only a number and a string
	return m.sockets[rank].tryWrite(line)
}

// collectStatuses requests the status of each rank whose entry in ranks is empty, and waits for up to replyTimeout.
func (m *monitor) collectStatuses(ranks []observe.Rank) {
	m.mu.Lock()
	for len(m.replies) > 0 { // late replies to an earlier round
		<-m.replies
	}
	m.round++
	pendingCount := 0
	for rank, r := range ranks {
		needsStatus := r == (observe.Rank{}) && !m.disconnected[rank]
		m.replyPending[rank] = needsStatus && m.send(rank, observe.Request{Round: m.round})
		if m.replyPending[rank] {
			pendingCount++
		}
	}
	m.mu.Unlock()
	for deadline := time.After(replyTimeout); pendingCount > 0; pendingCount-- {
		select {
		case reply := <-m.replies:
			ranks[reply.rank].Status = reply.status
		case <-deadline:
			return
		}
	}
}

// close writes the files, once no process is left.
func (m *monitor) close(spec Spec, jobFailure *failure) *failure {
	if m.traceFile == nil && m.reportFile == nil {
		return nil
	}
	for _, socket := range m.sockets {
		if socket != nil {
			socket.beginDrain()
		}
	}
	m.readers.Wait()
	var err error
	if m.traceFile != nil {
		err = errors.Join(m.trace.Close(), m.traceFile.Close())
	}
	if m.reportFile != nil {
		job := explain.Job{Command: spec.formatCommands(), Counters: m.counters}
		if jobFailure != nil {
			job.Failure = jobFailure.cause
		}
		err = errors.Join(err, explain.WritePage(m.reportFile, job), m.reportFile.Close())
	}
	if err != nil {
		return newFailure(statusFailed, "cannot write --trace or --report: %v", err)
	}
	return nil
}
