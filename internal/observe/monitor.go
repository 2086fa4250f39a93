package observe

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weft/weft/internal/pmi"
)

// StatusSource supplies the data that a Monitor sends.
type StatusSource interface {
	Status() Status
	Counters() Counters
	TakeEvents() []Event
}

const (
	// flushInterval is how much of its trace a rank that is killed may lose.
	flushInterval = 250 * time.Millisecond
	// maxEventsPerMessage keeps a message under MaxMessageSize.
	maxEventsPerMessage = 1024
	// MaxMessageSize is the size of the largest MonitorMessage that the launcher reads.
	MaxMessageSize = 64 << 20
)

// Monitor serves the launcher's requests for one rank. Flush and Close do nothing on a nil one.
type Monitor struct {
	socket MonitorSocket
	source StatusSource
	// reportLock allows one report request at a time. reports receives the reply, and is closed with the socket.
	reportLock chan struct{}
	reports    chan string

	writeMutex sync.Mutex
	goroutines sync.WaitGroup
	stop       context.CancelFunc
}

// NewMonitor takes ownership of socket.
func NewMonitor(socket MonitorSocket, source StatusSource) *Monitor {
	m := &Monitor{socket: socket, source: source, reportLock: make(chan struct{}, 1), reports: make(chan string, 1)}
	var ctx context.Context
	ctx, m.stop = context.WithCancel(context.Background())
	m.goroutines.Go(m.serveRequests)
	if socket.Counters || socket.TraceCapacity > 0 {
		m.goroutines.Go(func() { m.flushPeriodically(ctx) })
	}
	return m
}

func (m *Monitor) serveRequests() {
	defer close(m.reports)
	for requests := json.NewDecoder(m.socket.Socket); ; {
		var request Request
		if requests.Decode(&request) != nil {
			return
		}
		if request.Round != 0 {
			status := m.source.Status()
			status.Round = request.Round
			m.Flush()
			m.send(MonitorMessage{Status: &status})
		}
		if request.Report != "" {
			select {
			case m.reports <- request.Report:
			default:
			}
		}
	}
}

func (m *Monitor) flushPeriodically(ctx context.Context) {
	for ticks := time.Tick(flushInterval); ; {
		select {
		case <-ticks:
			m.Flush()
		case <-ctx.Done():
			return
		}
	}
}

// Flush sends the counters and the new events, if the MonitorConfig requests them.
func (m *Monitor) Flush() {
	if m == nil {
		return
	}
	m.writeMutex.Lock()
	defer m.writeMutex.Unlock()
	for events := range slices.Chunk(m.source.TakeEvents(), maxEventsPerMessage) {
		host, _ := os.Hostname() // Without it, arrows are still made to point forward.
		m.writeLocked(MonitorMessage{Events: events, Host: host})
	}
	if m.socket.Counters {
		counters := m.source.Counters()
		m.writeLocked(MonitorMessage{Counters: &counters})
	}
}

func (m *Monitor) send(message MonitorMessage) {
	m.writeMutex.Lock()
	defer m.writeMutex.Unlock()
	m.writeLocked(message)
}

func (m *Monitor) writeLocked(message MonitorMessage) {
	_ = json.NewEncoder(m.socket.Socket).Encode(message) // if the launcher has died, this rank is being killed
}

// Report returns the launcher's stall report.
func (m *Monitor) Report(ctx context.Context) (string, error) {
	select {
	case m.reportLock <- struct{}{}:
		defer func() { <-m.reportLock }()
	case <-ctx.Done():
		return "", ctx.Err()
	}
	select {
	case <-m.reports: // a stale reply to a canceled call
	default:
	}
	m.send(MonitorMessage{RequestsReport: true})
	select {
	case report, open := <-m.reports:
		if !open {
			return "", errors.New("the monitor socket to the launcher is closed")
		}
		return report, nil
	case <-ctx.Done():
		return "", ctx.Err()
	}
}

// Close flushes, and closes the socket.
func (m *Monitor) Close() error {
	if m == nil {
		return nil
	}
	m.stop()
	m.Flush()
	err := m.socket.Socket.Close()
	m.goroutines.Wait()
	return err
}

// A rank inherits its monitor socket as MonitorDescriptor. MonitorVariable holds the socket's identity and the MonitorConfig.
const (
	MonitorDescriptor = 7
	MonitorVariable   = "WEFT_MONITOR"
)

// MonitorConfig specifies what a rank sends to the launcher without a request.
type MonitorConfig struct {
	Counters bool
	// TraceCapacity is the maximum number of trace events, or 0 for no trace.
	TraceCapacity int
}

// FormatVariable returns NAME=VALUE for MonitorVariable. socketID comes from pmi.SocketID.
func (c MonitorConfig) FormatVariable(socketID string) string {
	return fmt.Sprintf("%s=%s %t %d", MonitorVariable, socketID, c.Counters, c.TraceCapacity)
}

// MonitorSocket is a rank's end of its connection to the launcher. The zero value means no connection.
type MonitorSocket struct {
	Socket *os.File
	MonitorConfig
}

// ClaimMonitorSocket takes ownership of the inherited monitor socket, if any. A wrapper script may have replaced it.
func ClaimMonitorSocket() (socket MonitorSocket) {
	var expected string
	var config MonitorConfig
	_, err := fmt.Sscan(os.Getenv(MonitorVariable), &expected, &config.Counters, &config.TraceCapacity)
	id, _ := pmi.SocketID(MonitorDescriptor, MonitorDescriptor)
	if err != nil || id != expected || !pmi.Inherited(MonitorDescriptor) {
		return socket
	}
	unix.CloseOnExec(MonitorDescriptor)
	if unix.SetNonblock(MonitorDescriptor, true) != nil {
		return socket
	}
	return MonitorSocket{os.NewFile(MonitorDescriptor, MonitorVariable), config}
}
