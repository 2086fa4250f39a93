//go:build cluster && linux

package cluster_test

import (
	"testing"
	"time"

	"github.com/weft/weft/internal/cluster"
)

func TestMain(m *testing.M) {
	cluster.Enter()
	m.Run()
}

func TestHostsReachEachOtherUntilPartitioned(t *testing.T) {
	c := cluster.New(t, 3)
	c.StartSSH()
	first, last := c.Hosts[0], c.Hosts[2]
	for _, address := range []string{last.Name, last.IPv4.String(), last.IPv6.String()} {
		if got := first.Run("ssh", address, "hostname"); got != "node2\n" {
			t.Errorf("%s is the host %q", address, got)
		}
	}
	c.RequireIdle(5 * time.Second)

	last.Partition()
	if first.Command("ssh", "-o", "ConnectTimeout=1", last.Name, "true").Run() == nil {
		t.Error("a partitioned host responded")
	}
}

func TestKillEndsAHostsProcesses(t *testing.T) {
	c := cluster.New(t, 2)
	c.Hosts[1].Run("sh", "-c", "setsid sleep 120 >/dev/null 2>&1 &")
	if idle, busy := c.Hosts[0].Processes(), c.Hosts[1].Processes(); len(idle) != 0 || len(busy) != 1 {
		t.Errorf("the hosts run %v and %v", idle, busy)
	}
	c.Hosts[1].Kill()
	c.RequireIdle(0)
}
