//go:build cluster && linux

package cluster

import (
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"strconv"
	"strings"
)

// Path is a network of its own between two hosts: an interface of each, and a switch that can fail.
type Path struct {
	// Device names the interface on both hosts.
	Device string
	// Addresses are those of the two hosts.
	Addresses [2]netip.Addr

	cluster *Cluster
	bridge  string
}

// AddPath joins two hosts by new interfaces, named path0, path1 and so on, each of which sends at a rate in Mb/s, unless that is 0.
func (c *Cluster) AddPath(a, b *Host, megabits int) *Path {
	c.tb.Helper()
	index := c.pathCount
	c.pathCount++
	p := &Path{Device: fmt.Sprint("path", index), cluster: c, bridge: fmt.Sprintf("switch%d-%d", c.number, index)}
	c.runIPBatch(exec.Command("ip", "-batch", "-"), fmt.Sprintf("link add %s up type bridge", p.bridge))
	c.tb.Cleanup(func() { c.runIPBatch(exec.Command("ip", "-batch", "-"), "link delete "+p.bridge) })
	formatMAC := func(side int) string { return fmt.Sprintf("02:78:00:%02x:%02x:%02x", c.number, index, side+1) }
	formatAddress := func(side int) string { return fmt.Sprintf("10.78.%d.%d", index, side+1) }
	for side, h := range []*Host{a, b} {
		c.runIPBatch(exec.Command("ip", "-batch", "-"),
			fmt.Sprintf("link add %s-%d up master %[1]s type veth peer name %[3]s address %s netns %d",
				p.bridge, side, p.Device, formatMAC(side), h.pid))
		c.runIPBatch(h.Command("ip", "-batch", "-"),
			fmt.Sprintf("address add %s/24 dev %s\nlink set %[2]s up\nneighbor add %s lladdr %s dev %[2]s",
				formatAddress(side), p.Device, formatAddress(1-side), formatMAC(1-side)))
		p.Addresses[side] = netip.MustParseAddr(formatAddress(side))
		if megabits > 0 {
			h.Run("tc", "qdisc", "add", "dev", p.Device, "root", "handle", "1:", "tbf",
				"rate", fmt.Sprint(megabits, "mbit"), "burst", "128kb", "latency", "20ms")
		}
	}
	return p
}

// SetUp starts or stops the switch. While it is down it drops every packet, and the hosts' interfaces stay up.
func (p *Path) SetUp(isUp bool) {
	p.cluster.tb.Helper()
	p.cluster.run(exec.Command("ip", "link", "set", p.bridge, map[bool]string{true: "up", false: "down"}[isUp]))
}

// LimitFlows caps each TCP connection that leaves a shaped interface at a rate in Mb/s, as clouds do. The
// connections must differ in bits 1 to 7 of their source port, which the host that has dialed them chooses at random.
func (h *Host) LimitFlows(device string, megabits int) {
	h.cluster.tb.Helper()
	commands := fmt.Sprintf("qdisc add dev %s parent 1:1 handle 2: htb\n", device)
	for class := range 128 {
		commands += fmt.Sprintf("class add dev %s parent 2: classid 2:%x htb rate %dmbit burst 128kb cburst 128kb quantum 65536\n",
			device, class+1, megabits)
		commands += fmt.Sprintf("filter add dev %s parent 2: prio 1 protocol ip u32 match ip sport %d 0xfe flowid 2:%x\n",
			device, 2*class, class+1)
	}
	h.cluster.runIPBatch(h.Command("tc", "-batch", "-"), commands)
}

// CountSentBytes returns the counter of an interface.
func (h *Host) CountSentBytes(device string) int {
	const sentBytesField = 8
	table, err := os.ReadFile(fmt.Sprintf("/proc/%d/net/dev", h.pid))
	h.cluster.requireNoError(err)
	_, counters, _ := strings.Cut(string(table), " "+device+":")
	count, err := strconv.Atoi(strings.Fields(counters)[sentBytesField])
	h.cluster.requireNoError(err)
	return count
}
