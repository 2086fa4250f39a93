//go:build cluster && linux

// Package cluster gives tests several hosts on one machine. A host is a
// network, host-name and mount namespace, and a bridge joins them. Hosts share
// the machine's files and CPUs. It needs root, iproute2 and util-linux.
package cluster

import (
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
)

const enteredVariable = "WEFT_TEST_IN_NAMESPACE"

// Enter must be the first call of TestMain. It starts the test program again
// in network, mount and process namespaces of its own, so that the tests cannot
// reach the machine's network, and nothing outlives them even if they crash.
// In the programs that a test starts, it does nothing.
func Enter() {
	if os.Getenv(enteredVariable) != "" {
		return
	}
	// The shell stays as process 1, to reap orphans.
	const script = `ip link set lo up && mount -t tmpfs run /run && mkdir /run/sshd &&
		mount --bind /dev/null /etc/resolv.conf && "$@"; exit`
	args := []string{"unshare", "--net", "--uts", "--pid", "--mount-proc", "--kill-child", "sh", "-c", script, "sh"}
	unshare, err := exec.LookPath(args[0])
	if err == nil {
		err = syscall.Exec(unshare, append(args, os.Args...), append(os.Environ(), enteredVariable+"=1"))
	}
	panic(err)
}

// Cluster is a set of hosts that lasts as long as a test. The test's own
// process can reach them by address, and they can reach each other by name too.
type Cluster struct {
	Hosts []*Host
	// Bridge names the interface, in the test's own namespace, that all traffic between hosts crosses.
	Bridge string

	tb        testing.TB
	number    int
	pathCount int
}

var clusters atomic.Int32

// New makes n hosts, at most 250, named node0, node1 and so on. Each has lo and eth0.
func New(tb testing.TB, n int) *Cluster {
	tb.Helper()
	if os.Getenv(enteredVariable) == "" {
		tb.Fatal("TestMain must start with cluster.Enter")
	}
	c := &Cluster{tb: tb, number: int(clusters.Add(1))}
	c.Bridge = fmt.Sprint("bridge", c.number)
	own := c.getAddresses(n)
	c.runIPBatch(exec.Command("ip", "-batch", "-"),
		fmt.Sprintf("link add %s address %s type bridge\n%s", c.Bridge, own.mac, own.formatSetupCommands(c.Bridge)))
	tb.Cleanup(func() { c.runIPBatch(exec.Command("ip", "-batch", "-"), "link delete "+c.Bridge) })

	var names strings.Builder
	names.WriteString("127.0.0.1 localhost\n::1 localhost\n")
	// All namespaces share one small neighbor (ARP) table, whose limit permanent entries do not count against.
	var neighborCommands, vethCommands string
	for i := range n {
		s := c.getAddresses(i)
		fmt.Fprintf(&names, "%s node%d\n", s.ipv4, i)
		neighborCommands += fmt.Sprintf("neighbor add %s lladdr %s dev eth0\n", s.ipv4, s.mac)
		neighborCommands += fmt.Sprintf("neighbor add %s lladdr %s dev eth0\n", s.ipv6, s.mac)
	}
	for i := range n {
		s := c.getAddresses(i)
		h := newHost(c, fmt.Sprint("node", i), s, names.String())
		c.Hosts = append(c.Hosts, h)
		vethCommands += fmt.Sprintf("link add port%d-%d up master %s type veth peer name eth0 address %s netns %d\n",
			c.number, i, c.Bridge, s.mac, h.pid)
	}
	c.runIPBatch(exec.Command("ip", "-batch", "-"), vethCommands)
	for i, h := range c.Hosts {
		c.runIPBatch(h.Command("ip", "-batch", "-"), "link set lo up\n"+c.getAddresses(i).formatSetupCommands("eth0")+neighborCommands)
	}
	return c
}

// interfaceAddresses is the addresses of one interface on the bridge.
type interfaceAddresses struct {
	ipv4, ipv6 netip.Addr
	mac        string
}

func (c *Cluster) getAddresses(i int) interfaceAddresses {
	return interfaceAddresses{
		ipv4: netip.MustParseAddr(fmt.Sprintf("10.77.%d.%d", c.number, i+1)),
		ipv6: netip.MustParseAddr(fmt.Sprintf("fd77:%x::%x", c.number, i+1)),
		mac:  fmt.Sprintf("02:77:00:00:%02x:%02x", c.number, i+1),
	}
}

// formatSetupCommands returns the commands that give an interface these addresses.
func (s interfaceAddresses) formatSetupCommands(device string) string {
	return fmt.Sprintf("address add %s/24 dev %s\naddress add %s/64 dev %[2]s nodad\nlink set %[2]s up\n", s.ipv4, device, s.ipv6)
}

func (c *Cluster) runIPBatch(batch *exec.Cmd, commands string) {
	c.tb.Helper()
	batch.Stdin = strings.NewReader(commands)
	c.run(batch)
}

func (c *Cluster) run(cmd *exec.Cmd) string {
	c.tb.Helper()
	output, err := cmd.CombinedOutput()
	if err != nil {
		c.tb.Fatalf("%v: %v\n%s", cmd, err, output)
	}
	return string(output)
}

func (c *Cluster) requireNoError(err error) {
	c.tb.Helper()
	if err != nil {
		c.tb.Fatal(err)
	}
}
