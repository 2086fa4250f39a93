//go:build cluster && linux

package network

import (
	"fmt"
	"net"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/weft/weft/internal/cluster"
)

var shortKeepAlive = fmt.Sprint("WEFT_KEEPALIVE=", keepAlive)

// maxDetectionTime is the bound of docs/failures.md.
const maxDetectionTime = keepAlive*4/3 + 2*time.Second

func expectWithinTimeout(t *testing.T, silenced, detected time.Time) {
	t.Helper()
	// The program must read its input, and be scheduled to print.
	const margin = 500 * time.Millisecond
	if elapsed := detected.Sub(silenced); elapsed > maxDetectionTime+margin {
		t.Errorf("the silent host was detected after %v, with a timeout of %v", elapsed, keepAlive)
	}
}

func TestSilentHostIsAnError(t *testing.T) {
	t.Parallel()
	c := cluster.New(t, 4)
	ranks := startJob(t, c.Hosts[0].IPv4, placeOn(c.Hosts...), "silence", shortKeepAlive)
	for _, p := range ranks {
		p.expectLine("ready")
	}
	c.Hosts[2].Partition()
	silenced := time.Now()
	survivors := []*process{ranks[0], ranks[1], ranks[3]}
	for _, p := range survivors {
		p.writeLine("")
	}
	expectWithinTimeout(t, silenced, ranks[0].expectLine("lost 2"))
	for _, p := range survivors[1:] {
		expectWithinTimeout(t, silenced, p.expectLine("lost 2", "keep-alive timeout of 2s"))
	}
	for _, p := range survivors {
		p.expectSuccess()
	}
}

func TestDialToSilentHost(t *testing.T) {
	t.Parallel()
	for _, name := range []string{"before it connects", "in the handshake"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := cluster.New(t, 2)
			server := startProcess(t, placement{Host: c.Hosts[0]}, "serve")
			client := startProcess(t, placement{Host: c.Hosts[1]}, "call", shortKeepAlive)
			server.expectLine("ready")
			client.expectLine("ready")
			address := net.JoinHostPort(c.Hosts[0].IPv4.String(), "7001")
			if name == "in the handshake" {
				requireNoError(t, server.cmd.Process.Signal(syscall.SIGSTOP))
				client.writeLine(address)
				expectNoOutput(t, client, maxDetectionTime)
				c.Hosts[0].Partition()
			} else {
				c.Hosts[0].Partition()
				client.writeLine(address)
			}
			expectWithinTimeout(t, time.Now(), client.expectLine(address, "keep-alive timeout of 2s"))
		})
	}
}

func expectNoOutput(t *testing.T, p *process, d time.Duration) {
	t.Helper()
	select {
	case l := <-p.lines:
		t.Fatalf("while its peer was only stopped, the program printed %q", l.text)
	case <-time.After(d):
	}
}

// The kernel probes a full window ever more rarely, so only the stopped end's own probes show that its host is up.
func TestStoppedProcessIsAlive(t *testing.T) {
	t.Parallel()
	for _, name := range []string{"and continues", "until its host goes silent"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := cluster.New(t, 2)
			// Only the sender has the short limit.
			placements := []placement{{c.Hosts[0], []string{"env", shortKeepAlive}}, {c.Hosts[1], nil}}
			ranks := startJob(t, c.Hosts[0].IPv4, placements, "flood")
			ranks[0].expectLine("ready")
			ranks[0].writeLine("")
			expectNoOutput(t, ranks[0], 4*keepAlive)
			if sockets := c.Hosts[0].Run("ss", "-Htno"); !strings.Contains(sockets, "persist") {
				t.Fatalf("the window is not full:\n%s", sockets)
			}
			if name == "and continues" {
				requireNoError(t, ranks[1].cmd.Process.Signal(syscall.SIGCONT))
				ranks[0].expectLine("sent")
				ranks[1].expectSuccess()
			} else {
				c.Hosts[1].Partition()
				expectWithinTimeout(t, time.Now(), ranks[0].expectLine("lost 1", "keep-alive"))
			}
			ranks[0].expectSuccess()
		})
	}
}
