//go:build softroce

package rdma

import (
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weft/weft"
)

// These run on both hosts of .ci/soft-roce at once, and change the network between them.

func getHostIndex() int { return countTrue(os.Getenv("HOST") == "1") }

// runShell changes the host's network, and so refuses to run anywhere but on an emulated host.
func runShell(script string) string {
	hostname := requireValue(os.Hostname())
	require(os.Getenv("HOSTS") == "2" && hostname == fmt.Sprint("host", getHostIndex()), "this test needs HOSTS=2 .ci/soft-roce")
	output, err := exec.Command("sh", "-ec", script).CombinedOutput()
	require(err == nil, "%s: %v: %s", script, err, output)
	return string(output)
}

// Filters for dropPacketsMatching.
const (
	roce4     = "protocol ip u32 match ip protocol 17 0xff"
	roce6     = "protocol ipv6 u32 match ip6 protocol 17 0xff"
	longRoCE4 = roce4 + " match u16 0x1000 0x1000 at 2"
)

// dropPacketsMatching discards the packets that come to this host and match a filter, until the test ends. Some must.
func dropPacketsMatching(t *testing.T, filters ...string) {
	if isRank() {
		return
	}
	runShell("tc qdisc add dev eth0 ingress")
	for _, filter := range filters {
		runShell("tc filter add dev eth0 ingress " + filter + " action drop")
	}
	t.Cleanup(func() {
		counts := runShell("tc -s qdisc show dev eth0 ingress; tc qdisc delete dev eth0 ingress")
		if strings.Contains(counts, "dropped 0,") {
			t.Errorf("nothing was dropped: %s", counts)
		}
	})
}

func runOnTwoHosts(t *testing.T, transport string, first, second func(testRank), options ...weft.Option) {
	if os.Getenv("HOSTS") != "2" {
		t.Fatal("this test needs HOSTS=2")
	}
	job := processJob{transport: transport, coordinator: "192.0.2.1", options: options, bodies: []func(testRank){first, second}}
	wait := job.start(t, getHostIndex())
	output, err := wait()
	if err != nil {
		t.Errorf("%v\n%s", err, output)
	} else if output != "" {
		t.Log(output)
	}
}

// exchangeOver transfers data in each direction, by message and by put, and checks which transport carried it.
func exchangeOver(transport string) func(testRank) {
	return func(s testRank) {
		const size = 200_000
		array, got := requireValue(weft.NewArray[byte](s.ctx, s.Team, size)), make([]byte, size)
		mine, theirs := byte(s.Rank()), byte(1-s.Rank())
		requireNoError(array.At(1-s.Rank()).Put(s.ctx, 0, fillPattern(make([]byte, size), mine)), s.Barrier(s.ctx))
		requireValue(weft.SendRecv(s.ctx, s.peer, 1, array.Local(), s.peer, 1, got))
		require(hasPattern(array.Local(), theirs) && hasPattern(got, mine), "the data is wrong")
		require(s.peer.Stats().Transport == transport, "the transport is %s", s.peer.Stats().Transport)
	}
}

func TestHostsSelectWorkingAddress(t *testing.T) {
	// Both have a bridge's address, and one in a subnet that ranks best and drops all packets. Host 0 has a gap in its GID table.
	if !isRank() {
		const each = "ip address %s 172.17.0.1/16 dev eth0; ip address %[1]s 10.1.0.%d/24 dev eth0"
		add := fmt.Sprintf(each, "add", 2+getHostIndex())
		if getHostIndex() == 0 {
			add = "ip address add 10.9.0.1/24 dev eth0; sleep 0.1; " + add + "; sleep 0.1; ip address delete 10.9.0.1/24 dev eth0"
		}
		t.Log(runShell(add + "; ibv_devinfo -v | grep 'GID\\['"))
		defer runShell(fmt.Sprintf(each, "delete", 2+getHostIndex()))
	}
	dropPacketsMatching(t, roce4+" match ip dst 10.1.0.0/24")
	runOnTwoHosts(t, "auto", exchangeOver(transportName), exchangeOver(transportName), weft.WithInterfaces("192.0.2.0/24"))
}

func TestHostsReduceMTU(t *testing.T) {
	dropPacketsMatching(t, longRoCE4, roce6)
	runOnTwoHosts(t, transportName, exchangeOver(transportName), exchangeOver(transportName))
}

func TestHostsFallBackToTCP(t *testing.T) {
	dropPacketsMatching(t, roce4, roce6)
	runOnTwoHosts(t, "auto", exchangeOver("tls"), exchangeOver("tls"))
}

func TestHostsReportFailedRoutes(t *testing.T) {
	dropPacketsMatching(t, roce4, roce6)
	body := func(s testRank) {
		_, err := weft.Recv[byte](s.ctx, s.peer, 0, nil)
		requirePeerError("Recv", err, 1-s.Rank())
		require(strings.Contains(err.Error(), "rxe0 port 1 GID 1 (192.0.2.1, RoCE v2)"), "got %v", err)
		fmt.Println(err)
	}
	runOnTwoHosts(t, transportName, body, body)
}

// runWithLinkDown takes the link of host 0 down for each of durations, after some traffic.
// On host 0 the requests fail at once, and on host 1 they are retransmitted. The control connection is down too.
func runWithLinkDown(t *testing.T, durations ...time.Duration) {
	var isFinished atomic.Bool
	exchange := exchangeUntil(&isFinished, weft.Sum)
	runOnTwoHosts(t, transportName, func(s testRank) {
		go func() {
			defer isFinished.Store(true)
			for _, duration := range durations {
				waitForBytes(s, "eth0")
				runShell(fmt.Sprintf("ip link set eth0 down; sleep %f; ip link set eth0 up", duration.Seconds()))
			}
		}()
		exchange(s)
	}, exchange)
}

func TestHostsSurviveLinkDown(t *testing.T) { runWithLinkDown(t, 8*time.Second) }

// Some of these outages cut off a read response, after which soft-RoCE may never complete the read, or complete it with no data.
func TestHostsSurviveShortLinkDowns(t *testing.T) {
	runWithLinkDown(t, slices.Repeat([]time.Duration{200 * time.Millisecond}, 5)...)
}

// waitForBytes returns once an interface has transmitted 256 KiB, which is more than the control connections do.
func waitForBytes(s testRank, name string) {
	readCount := func() int {
		text := requireValue(os.ReadFile("/sys/class/net/" + name + "/statistics/tx_bytes"))
		return requireValue(strconv.Atoi(strings.TrimSpace(string(text))))
	}
	for expected := readCount() + 256<<10; readCount() < expected && s.ctx.Err() == nil; {
		time.Sleep(20 * time.Millisecond)
	}
}

func TestHostsStripeAndFailOver(t *testing.T) {
	const dropAll = "tc qdisc add dev %s ingress; tc filter add dev %[1]s ingress protocol all u32 match u32 0 0 action drop"
	if !isRank() {
		const add = "ip link set eth1 mtu 9000 up; ip address add 198.51.100.%d/24 dev eth1; rdma link add rxe1 type rxe netdev eth1"
		runShell(fmt.Sprintf(add, 1+getHostIndex()))
		defer runShell("rdma link delete rxe1; ip link set eth1 down; ip address flush dev eth1")
	}
	var isFinished atomic.Bool
	exchange := exchangeUntil(&isFinished, weft.Write)
	runOnTwoHosts(t, transportName, func(s testRank) {
		go func() {
			defer isFinished.Store(true)
			for _, names := range [][2]string{{"eth1", "eth0"}, {"eth0", "eth1"}} {
				waitForBytes(s, "eth1")
				runShell(fmt.Sprintf(dropAll, names[0]))
				waitForBytes(s, names[1])
				runShell("tc qdisc delete dev " + names[0] + " ingress")
			}
			waitForBytes(s, "eth0")
		}()
		exchange(s)
	}, exchange)
}

// This test is last, because the hosts cannot synchronize once the link is down.
func TestHostsDetectLinkDown(t *testing.T) {
	const limit, delay = 2 * time.Second, 500 * time.Millisecond
	array := func(s testRank) *weft.Array[uint64] {
		return requireValue(weft.NewArray[uint64](s.ctx, s.Team, 1<<13+1))
	}
	runOnTwoHosts(t, transportName, func(s testRank) {
		operations := s.listOperations(array(s))
		s.receiveWord()
		// The outage starts at the last response, since the other host takes an unknown time to run its command.
		var lastResponse atomic.Pointer[time.Time]
		lastResponse.Store(new(time.Now()))
		for _, name := range []string{"Put", "registered Get", "Fetch"} {
			roundTrip := operations[name]
			operations[name] = func() error {
				err := roundTrip()
				if err == nil {
					lastResponse.Store(new(time.Now()))
				}
				return err
			}
		}
		repeatUntilPeerError(operations)
		elapsed := time.Since(*lastResponse.Load())
		require(elapsed < limit*4/3+3*time.Second, "failure detection took %v", elapsed)
		fmt.Println("detected after", elapsed)
	}, func(s testRank) {
		array(s)
		s.sendWord(0)
		time.Sleep(delay)
		runShell("ip link set eth0 down")
		_, err := weft.Recv[byte](s.ctx, s.peer, 0, nil)
		requirePeerError("Recv", err, 0)
	}, weft.WithKeepAlive(limit))
}
