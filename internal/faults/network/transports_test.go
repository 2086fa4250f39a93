//go:build cluster && linux

package network

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/weft/weft/internal/cluster"
)

func TestUnreachableInterfaces(t *testing.T) {
	const idleCount = 200
	c := cluster.New(t, 2)
	for i, h := range c.Hosts {
		commands := "link add docker0 up type bridge\naddress add 172.17.0.1/16 dev docker0\n"
		for n := range idleCount {
			// Each host has a route to the other's, which discards all packets.
			commands += fmt.Sprintf("tuntap add idle%d mode tun\nlink set idle%[1]d up\n", n)
			commands += fmt.Sprintf("address add 10.200.%d.%d/24 dev idle%[1]d\n", n, i+1)
		}
		runIPCommands(h, commands)
	}
	// With so few ports, the address of the other host's bridge leads to a rank of this one.
	ranks := startJob(t, c.Hosts[0].IPv4, placeOn(c.Hosts[0], c.Hosts[0], c.Hosts[1], c.Hosts[1]), "exchange", "WEFT_PORTS=7100-7101")
	expectTransports(t, ranks, "- shm tls tls", "shm - tls tls", "tls tls - shm", "tls tls shm -")
	for _, h := range c.Hosts {
		var attemptCount int
		_, err := fmt.Sscanf(h.Run("sh", "-c", "nstat -asz TcpActiveOpens | tail -1"), "TcpActiveOpens %d", &attemptCount)
		if err != nil || attemptCount == 0 || attemptCount >= idleCount {
			t.Errorf("%s has made %d connection attempts, expected fewer than its %d interfaces: %v", h.Name, attemptCount, idleCount, err)
		}
	}
}

func TestIPv6Only(t *testing.T) {
	c := cluster.New(t, 3)
	for _, h := range c.Hosts[1:] {
		runIPCommands(h, fmt.Sprintf("address delete %s/24 dev eth0\naddress delete 127.0.0.1/8 dev lo", h.IPv4))
	}
	ranks := startJob(t, c.Hosts[0].IPv6, placeOn(c.Hosts[0], c.Hosts[1], c.Hosts[2], c.Hosts[2]), "exchange", "WEFT_TRANSPORT=tcp")
	expectTransports(t, ranks, "- tls tls tls", "tls - tls tls", "tls tls - tcp", "tls tls tcp -")
}

func TestLimitsOnInterfacesAndPorts(t *testing.T) {
	c := cluster.New(t, 2)
	h := c.Hosts[1]
	runIPCommands(h, "link add other up type bridge\naddress add 10.99.0.1/24 dev other")
	subnet := netip.PrefixFrom(h.IPv6, 64).Masked().String()
	ranks := startJob(t, c.Hosts[0].IPv4, placeOn(c.Hosts...), "flood", "WEFT_INTERFACES=ib*,"+subnet, "WEFT_PORTS=7123")
	ranks[0].expectLine("ready")
	listening := strings.Fields(h.Run("sh", "-c", "ss -Hltn | awk '{print $4}' | sort"))
	if expected := []string{"127.0.0.1:7123", net.JoinHostPort(h.IPv6.String(), "7123")}; !slices.Equal(listening, expected) {
		t.Errorf("the rank listens on %v, expected %v", listening, expected)
	}

	startProcess(t, placement{Host: h}, "exchange", "WEFT_PORTS=7123", "WEFT_TRANSPORT=tcp").
		expectLine("every port from 7123 to 7123 is in use")
	startJob(t, h.IPv4, placeOn(h, h), "exchange", "WEFT_INTERFACES=ib*")[0].expectLine("no interface", "ib*")
}

func TestNamespacesOfOneHost(t *testing.T) {
	c := cluster.New(t, 2)
	h, otherNamespace := c.Hosts[0], c.Hosts[1]
	otherNamespace.Run("hostname", h.Name)
	placements := []placement{
		{h, nil},
		{h, []string{"unshare", "--pid", "--mount-proc", "--kill-child"}},
		{h, []string{"unshare", "--ipc"}},
		{otherNamespace, nil},
	}
	expectTransports(t, startJob(t, h.IPv4, placements, "exchange"), "- shm shm tls", "shm - shm tls", "shm shm - tls", "tls tls tls -")
}

func TestLimitOnDescriptors(t *testing.T) {
	job := func(t *testing.T, size, limit int) []*process {
		h := cluster.New(t, 1).Hosts[0]
		placements := slices.Repeat([]placement{{h, []string{"prlimit", fmt.Sprint("--nofile=", limit)}}}, size)
		if limit < 2*size {
			// Rank 0 is the coordinator too.
			placements[0].wrapper = nil
		}
		return startJob(t, h.IPv4, placements, "exchange")
	}
	t.Run("enough", func(t *testing.T) { expectTransports(t, job(t, 128, 1024), slices.Repeat([]string{"shm"}, 128)...) })
	t.Run("too few", func(t *testing.T) {
		var output string
		for _, p := range job(t, 32, 40) {
			output += p.readLine().text + "\n"
		}
		if !strings.Contains(output, "limit of 40 open files (ulimit -n); talking to all 32 ranks needs up to 192") {
			t.Errorf("no rank named the limit:\n%s", output)
		}
	})
}

// capturePackets returns the packets between the hosts during run.
func capturePackets(t *testing.T, c *cluster.Cluster, run func()) []byte {
	file := filepath.Join(t.TempDir(), "packets")
	tcpdump := exec.Command("tcpdump", "-n", "-Z", "root", "-B", "32768", "--immediate-mode", "-U", "-i", c.Bridge, "-w", file)
	log, err := tcpdump.StderrPipe()
	requireNoError(t, err)
	requireNoError(t, tcpdump.Start())
	defer func() { _, _ = tcpdump.Process.Kill(), tcpdump.Wait() }()
	if first, _ := bufio.NewReader(log).ReadString('\n'); !strings.Contains(first, "listening") {
		t.Fatal(first)
	}
	run()
	const last = "the end of the capture"
	conn, err := net.Dial("udp", net.JoinHostPort(c.Hosts[0].IPv4.String(), "9"))
	requireNoError(t, err)
	_, err = conn.Write([]byte(last))
	requireNoError(t, errors.Join(err, conn.Close()))
	for deadline := time.Now().Add(eventTimeout); time.Now().Before(deadline); time.Sleep(10 * time.Millisecond) {
		if packets, _ := os.ReadFile(file); bytes.Contains(packets, []byte(last)) {
			return packets
		}
	}
	t.Fatal("the capture is incomplete")
	return nil
}

func TestNoPlaintextBetweenHosts(t *testing.T) {
	for setting, transport := range map[string]string{"WEFT_PLAINTEXT=": "tls", "WEFT_PLAINTEXT=1": "tcp"} {
		c := cluster.New(t, 2)
		for name, run := range map[string]func(){
			"job": func() {
				expectTransports(t, startJob(t, c.Hosts[0].IPv4, placeOn(c.Hosts...), "exchange", setting), transport, transport)
			},
			"service": func() {
				server := startProcess(t, placement{Host: c.Hosts[0]}, "serve", setting)
				client := startProcess(t, placement{Host: c.Hosts[1]}, "call", setting)
				server.expectLine("ready")
				client.expectLine("ready")
				client.writeLine("node0:7001")
				server.expectLine(transport)
				client.expectLine(transport)
				expectTransports(t, []*process{server, client}, transport, transport)
			},
		} {
			packets := capturePackets(t, c, run)
			if hasPlaintext := bytes.Contains(packets, []byte(marker)); hasPlaintext != (transport == "tcp") || len(packets) < 400_000 {
				t.Errorf("%s with %s: %d bytes were captured; payload in plaintext: %t", name, setting, len(packets), hasPlaintext)
			}
			if bytes.Contains(packets, []byte(secret)) {
				t.Errorf("%s with %s: the secret was in plaintext", name, setting)
			}
		}
	}
}
