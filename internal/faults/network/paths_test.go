//go:build cluster && linux

package network

import (
	"fmt"
	"math/rand/v2"
	"net"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/weft/weft/internal/cluster"
)

// pathHosts is two hosts whose ranks may use only the paths between them.
type pathHosts struct {
	*cluster.Cluster
	tb    testing.TB
	paths []*cluster.Path
}

// newPathHosts makes a path for each rate in Mb/s.
func newPathHosts(tb testing.TB, rates ...int) *pathHosts {
	h := &pathHosts{Cluster: cluster.New(tb, 2), tb: tb}
	for _, rate := range rates {
		h.paths = append(h.paths, h.AddPath(h.Hosts[0], h.Hosts[1], rate))
	}
	return h
}

const onlyPaths = "WEFT_INTERFACES=path*"

func (h *pathHosts) startJob(program string, env ...string) []*process {
	return startJob(h.tb, h.Hosts[0].IPv4, placeOn(h.Hosts...), program, append(env, onlyPaths)...)
}

func (h *pathHosts) startClientAndServer(program string) (ends []*process) {
	for _, at := range placeOn(h.Hosts...) {
		p := startProcess(h.tb, at, program, onlyPaths)
		p.expectLine("ready")
		ends = append(ends, p)
	}
	ends[0].writeLine("")
	ends[1].writeLine(net.JoinHostPort(h.paths[0].Addresses[0].String(), "7001"))
	return ends
}

// waitForTraffic returns once the first host has sent another MiB on each of paths.
func (h *pathHosts) waitForTraffic(paths ...*cluster.Path) {
	h.tb.Helper()
	for _, p := range paths {
		target := h.Hosts[0].CountSentBytes(p.Device) + 1<<20
		for deadline := time.Now().Add(eventTimeout); h.Hosts[0].CountSentBytes(p.Device) < target; time.Sleep(2 * time.Millisecond) {
			if time.Now().After(deadline) {
				h.tb.Fatalf("%s carries no traffic:\n%s", p.Device, h.Hosts[0].Run("ss", "-tnoi"))
			}
		}
	}
}

// waitForSockets returns the first host's connections on the paths, one on each line, once they match.
func (h *pathHosts) waitForSockets(matches func(string) bool) string {
	h.tb.Helper()
	for deadline := time.Now().Add(eventTimeout); ; {
		time.Sleep(200 * time.Millisecond)
		sockets := h.Hosts[0].Run("ss", "-Htn", "--tos", "state", "established", "dst", "10.78.0.0/16")
		if matches(sockets) {
			return sockets
		} else if time.Now().After(deadline) {
			h.tb.Fatalf("the connections are not as expected:\n%s", sockets)
		}
	}
}

func expectReady(ends []*process) {
	for _, p := range ends {
		p.expectLine("ready")
	}
}

// stopTraffic ends verifyTraffic, which has printed any error.
func stopTraffic(ends []*process) {
	for _, p := range ends {
		p.writeLine("")
	}
	for _, p := range ends {
		p.expectSuccess()
	}
}

func TestPathsFailAtRandomMoments(t *testing.T) {
	t.Parallel()
	h := newPathHosts(t, 400, 400, 200)
	ranks := h.startJob("verify")
	expectReady(ranks)
	h.waitForTraffic(h.paths...)
	// A path stays down until it fails another time or is needed, so outages last from milliseconds to seconds.
	var down []*cluster.Path
	for range 100 {
		time.Sleep(rand.N(100 * time.Millisecond))
		if len(down) == len(h.paths)-1 {
			index := rand.IntN(len(down))
			down[index].SetUp(true)
			down = slices.Delete(down, index, index+1)
		}
		up := slices.DeleteFunc(slices.Clone(h.paths), func(p *cluster.Path) bool { return slices.Contains(down, p) })
		index := rand.IntN(len(up))
		up[index].SetUp(false)
		down = append(down, up[index])
		if rand.IntN(10) == 0 {
			h.waitForTraffic(up[(index+1)%len(up)])
		}
	}
	for _, p := range down {
		p.SetUp(true)
	}
	h.waitForTraffic(h.paths...)
	stopTraffic(ranks)
}

func TestEachPathCanFailForGoodAndReturn(t *testing.T) {
	t.Parallel()
	for _, name := range []string{"job", "client and server"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			h := newPathHosts(t, 100, 100)
			var ends []*process
			if name == "job" {
				ends = h.startJob("verify", shortKeepAlive)
			} else {
				ends = h.startClientAndServer("verify")
			}
			expectReady(ends)
			// The first path fails in the switch. The second loses its interface, and with that its route.
			h.paths[0].SetUp(false)
			time.Sleep(keepAlive)
			h.waitForTraffic(h.paths[1])
			h.paths[0].SetUp(true)
			h.waitForTraffic(h.paths[0])
			h.Hosts[1].Run("ip", "link", "set", h.paths[1].Device, "down")
			time.Sleep(keepAlive)
			h.waitForTraffic(h.paths[0])
			stopTraffic(ends)
		})
	}
}

func TestTotalOutage(t *testing.T) {
	t.Parallel()
	const timeout, outage = 6 * time.Second, 5700 * time.Millisecond
	for _, rates := range [][]int{{100}, {100, 100}} {
		t.Run(fmt.Sprint(len(rates), " paths"), func(t *testing.T) {
			t.Parallel()
			h := newPathHosts(t, rates...)
			ranks := h.startJob("verify", fmt.Sprint("WEFT_KEEPALIVE=", timeout))
			expectReady(ranks)
			setAllUp := func(isUp bool) {
				for _, p := range h.paths {
					p.SetUp(isUp)
				}
			}
			h.waitForTraffic(h.paths...)
			setAllUp(false)
			expectNoOutput(t, ranks[0], outage)
			setAllUp(true)
			h.waitForTraffic(h.paths...)
			setAllUp(false)
			for _, p := range ranks {
				p.expectLine("keep-alive timeout of 6s")
			}
		})
	}
}

func TestStoppedAndKilledPeerOnSeveralPaths(t *testing.T) {
	t.Parallel()
	h := newPathHosts(t, 100, 100)
	ranks := h.startJob("verify", shortKeepAlive, "WEFT_LOG=warn")
	expectReady(ranks)
	h.waitForTraffic(h.paths...)
	requireNoError(t, ranks[1].cmd.Process.Signal(syscall.SIGSTOP))
	expectNoOutput(t, ranks[0], maxDetectionTime)
	requireNoError(t, ranks[1].cmd.Process.Signal(syscall.SIGCONT))
	h.waitForTraffic(h.paths...)
	h.paths[1].SetUp(false)
	requireNoError(t, ranks[1].cmd.Process.Kill())
	line := ranks[0].readLine()
	for strings.Contains(line.text, "path down") {
		line = ranks[0].readLine()
	}
	if !strings.Contains(line.text, "connection lost") || strings.Contains(line.text, "keep-alive") {
		t.Errorf("after its peer was killed, a rank printed %q", line.text)
	}
}

func TestShortMessagesUseOneConnectionAndTheTrafficClass(t *testing.T) {
	t.Parallel()
	h := newPathHosts(t, 100, 100)
	ranks := h.startJob("flood", "WEFT_TRAFFIC_CLASS=104")
	ranks[0].expectLine("ready")
	sockets := h.waitForSockets(func(sockets string) bool { return strings.Contains(sockets, "tos:0x68") })
	if strings.Count(sockets, "\n") != 1 {
		t.Errorf("expected one connection, got:\n%s", sockets)
	}
}

// BenchmarkPaths gives the figures of docs/networks.md. A rate of 0 means an unshaped path.
func BenchmarkPaths(b *testing.B) {
	for _, c := range []struct {
		rates   []int
		flowCap int
	}{
		{rates: []int{500}}, {rates: []int{500, 500}}, {rates: []int{500, 500, 500, 500}},
		{rates: []int{1000, 250}}, {rates: []int{100, 400, 1500}}, {rates: []int{2000}, flowCap: 500},
		{rates: []int{0}}, {rates: []int{0, 0}},
	} {
		b.Run(fmt.Sprint(strings.Trim(fmt.Sprint(c.rates), "[]"), " cap ", c.flowCap), func(b *testing.B) {
			h := newPathHosts(b, c.rates...)
			if c.flowCap > 0 {
				h.Hosts[0].LimitFlows(h.paths[0].Device, c.flowCap)
			}
			var megabytes, microseconds float64
			for b.Loop() {
				ranks := h.startJob("measure")
				_, err := fmt.Sscan(ranks[0].readLine().text, &megabytes, &microseconds)
				requireNoError(b, err)
				ranks[0].expectSuccess()
				ranks[1].expectSuccess()
			}
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(8*megabytes, "Mb/s")
			b.ReportMetric(microseconds, "µs/roundtrip")
		})
	}
}
