package tcp

import (
	"net"
	"testing"
	"time"
)

// measureSilence returns the sum of the check periods until m times out, on a socket that receives no more packets.
func measureSilence(m *keepAliveMonitor, backoff time.Duration) (silence time.Duration) {
	for m.recordCheck(1, 0); !m.timedOut && silence < 10*m.timeout; silence += m.getCheckPeriod() {
		if m.recordCheck(1, backoff) {
			m.probeHost()
		}
	}
	return silence
}

func TestMonitorOutlastsAnOutageOfTheTimeout(t *testing.T) {
	for _, timeout := range []time.Duration{MinKeepAlive, 10 * time.Second, DefaultKeepAlive, MaxKeepAlive} {
		m := &keepAliveMonitor{timeout: timeout}
		silence := measureSilence(m, getMaxBackoff(timeout))
		lowest, highest := getProbePeriod(timeout)+timeout+getMaxBackoff(timeout), timeout*4/3+2*time.Second-m.getCheckPeriod()
		if silence < lowest || silence > highest {
			t.Errorf("with the timeout %v, the monitor expired after %v, expected %v to %v", timeout, silence, lowest, highest)
		}
	}
}

func TestRespondingHostExtendsAnUnboundedBackoffOnce(t *testing.T) {
	listener, err := Listen("127.0.0.1:0")
	requireNoError(t, err)
	address := listener.Addr().(*net.TCPAddr)
	expectLimitCount := func(name string, local *net.TCPAddr, count int) {
		m := &keepAliveMonitor{timeout: DefaultKeepAlive, local: local, remote: address}
		limit := getSilenceLimit(m.timeout)
		if silence, expected := measureSilence(m, m.timeout), time.Duration(count)*limit; silence.Round(limit) != expected {
			t.Errorf("if the probe %s, the monitor expires after %v, expected about %v", name, silence, expected)
		}
	}
	expectLimitCount("is accepted", address, 2)
	expectLimitCount("cannot be sent", &net.TCPAddr{IP: net.IPv6loopback}, 1)
	requireNoError(t, listener.Close())
	expectLimitCount("is refused", address, 2)
}
