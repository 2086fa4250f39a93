package tcp

import (
	"errors"
	"fmt"
	"net"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weft/weft/internal/transport"
)

// The default and the range of the keep-alive timeout. Kernels probe in whole seconds.
const (
	DefaultKeepAlive = 30 * time.Second
	MinKeepAlive     = 2 * time.Second
	MaxKeepAlive     = time.Hour
)

// checksPerLimit is how often a keepAliveMonitor checks its socket within the silence limit.
const checksPerLimit = 16

// getProbePeriod returns the interval of the kernel's keep-alive probes.
func getProbePeriod(timeout time.Duration) time.Duration {
	return max(timeout/15, time.Second).Truncate(time.Second)
}

// getMaxBackoff returns the bound on the interval of retransmissions. Linux gives up after about 12 of those, later than timeout.
func getMaxBackoff(timeout time.Duration) time.Duration {
	return min(max(timeout/10, time.Second), 2*time.Minute)
}

// getSilenceLimit returns the longest time without packets that an outage of timeout can cause. The outage may start just
// before a probe, and end just after a retransmission. Linux's timers expire up to an eighth late.
func getSilenceLimit(timeout time.Duration) time.Duration {
	return timeout + (getProbePeriod(timeout)+getMaxBackoff(timeout))*9/8
}

func newKeepAliveError(timeout time.Duration) error {
	cause := fmt.Errorf("%w: the peer's host did not respond within the keep-alive timeout of %v", transport.ErrDisconnected, timeout)
	return transport.PathError{Cause: cause, Silence: timeout}
}

// keepAliveMonitor shuts down a connection on which no packet arrives. Both kernels send keep-alive
// probes, so packets arrive while the peer's host is up, even if its process is stopped. The kernel's own
// timeouts are unsuitable: keep-alive is off while data is unacknowledged, and TCP_USER_TIMEOUT also
// ends a connection whose reader is stopped. A nil monitor does nothing.
type keepAliveMonitor struct {
	timeout       time.Duration
	local, remote *net.TCPAddr

	mu    sync.Mutex
	timer *time.Timer
	// control gives access to the socket, and fails once that is closed.
	control func(func(fd uintptr)) error
	packets uint32
	// Checks are counted, not timed, so that time during which this process was stopped does not count.
	idleChecks int
	// hasProbedHost limits probeHost to one call for each silence.
	hasProbedHost, timedOut bool
}

func startKeepAliveMonitor(socket *net.TCPConn, timeout time.Duration) (*keepAliveMonitor, error) {
	raw, err := socket.SyscallConn()
	if err != nil {
		return nil, err
	}
	m := &keepAliveMonitor{timeout: timeout, control: raw.Control}
	m.local, m.remote = socket.LocalAddr().(*net.TCPAddr), socket.RemoteAddr().(*net.TCPAddr)
	m.mu.Lock()
	defer m.mu.Unlock()
	m.timer = time.AfterFunc(m.getCheckPeriod(), m.checkSocket)
	return m, configureProbes(socket, timeout, timeout)
}

func (m *keepAliveMonitor) getCheckPeriod() time.Duration {
	return getSilenceLimit(m.timeout) / checksPerLimit
}

// configureProbes has the kernel probe often enough for the shorter of the two ends' timeouts, and fail after the local one.
func configureProbes(socket *net.TCPConn, shorter, local time.Duration) error {
	const maxCount = 127
	period := getProbePeriod(shorter)
	count := min(int(getSilenceLimit(local)/period), maxCount)
	return socket.SetKeepAliveConfig(net.KeepAliveConfig{Enable: true, Idle: period, Interval: period, Count: count})
}

func (m *keepAliveMonitor) checkSocket() {
	m.mu.Lock()
	defer m.mu.Unlock()
	_ = m.control(func(fd uintptr) { // the monitor ends with its socket
		packets, backoff := readSocketActivity(int(fd))
		if packets == 0 {
			return
		}
		if m.recordCheck(packets, backoff) {
			go m.probeHost()
		}
		if m.timedOut {
			_ = unix.Shutdown(int(fd), unix.SHUT_RDWR) // it may have been reset already
		} else {
			m.timer.Reset(m.getCheckPeriod())
		}
	})
}

// recordCheck takes the results of readSocketActivity, and reports whether to call probeHost. m.mu is held.
func (m *keepAliveMonitor) recordCheck(packets uint32, backoff time.Duration) (needsProbe bool) {
	m.idleChecks++
	if packets != m.packets {
		m.packets, m.idleChecks, m.hasProbedHost = packets, 0, false
	}
	m.timedOut = m.idleChecks >= checksPerLimit
	needsProbe = m.idleChecks == checksPerLimit-1 && backoff > 2*getMaxBackoff(m.timeout) && !m.hasProbedHost
	m.hasProbedHost = m.hasProbedHost || needsProbe
	return needsProbe
}

// probeHost is for a kernel that does not bound its backoff, and so may retransmit long after an outage has ended. If the
// peer's host accepts or refuses a new connection, the silence limit starts again, and covers the next retransmission.
func (m *keepAliveMonitor) probeHost() {
	const maxTimeout = 3 * time.Second
	dialer := net.Dialer{Timeout: min(m.getCheckPeriod(), maxTimeout), LocalAddr: &net.TCPAddr{IP: m.local.IP, Zone: m.local.Zone}}
	conn, err := dialer.Dial("tcp", m.remote.String())
	if err == nil {
		_ = conn.Close() // nothing was written to it
	} else if !errors.Is(err, unix.ECONNREFUSED) {
		return
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.idleChecks = 0
}

// setDescriptor makes the monitor use fd, a duplicate of the socket, until stop.
func (m *keepAliveMonitor) setDescriptor(fd int) {
	if m != nil {
		m.mu.Lock()
		defer m.mu.Unlock()
		m.control = func(use func(uintptr)) error {
			use(uintptr(fd))
			return nil
		}
	}
}

func (m *keepAliveMonitor) stop() {
	if m != nil {
		m.mu.Lock()
		defer m.mu.Unlock()
		m.timer.Stop()
		m.control = func(func(uintptr)) error { return net.ErrClosed }
	}
}

// translateError returns err, or the keep-alive timeout that caused it.
func (m *keepAliveMonitor) translateError(err error) error {
	if m == nil || err == nil {
		return err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	// When the kernel times out, it reports the latest ICMP error in place of ETIMEDOUT.
	if m.timedOut || errors.Is(err, unix.ETIMEDOUT) || errors.Is(err, unix.EHOSTUNREACH) || errors.Is(err, unix.ENETUNREACH) {
		return newKeepAliveError(m.timeout)
	}
	return err
}
