package main

import (
	"errors"
	"net"
	"net/netip"
	"strings"
	"testing"

	"github.com/weft/weft/internal/config"
	"github.com/weft/weft/internal/nic"
	"github.com/weft/weft/internal/topology/topologytest"
	"github.com/weft/weft/internal/transport"
)

// listingProvider only selects among its devices.
type listingProvider struct {
	transport.Provider
	policy  nic.Policy
	devices []nic.Device
}

func (listingProvider) Name() string   { return "rdma" }
func (p listingProvider) Start() error { return p.policy.Select(p.devices, 0).Err() }
func (listingProvider) Close() error   { return nil }

func TestInfoExplainsEachDevice(t *testing.T) {
	root := topologytest.Server{SocketCount: 2, CoresPerSocket: 1, CoresPerNode: 1, CoresPerL3: 1, Threads: 1}.GenerateSysfs()
	topologytest.AddPCIDevice(root, nic.RDMALink("mlx5_0"), 0, 0, 0)
	topologytest.AddPCIDevice(root, nic.RDMALink("mlx5_1"), 1, 0, 0)
	devices := []nic.Device{
		{Name: "mlx5_0:1", SysfsLink: nic.RDMALink("mlx5_0"), Speed: 2500},
		{Name: "mlx5_0:2", Unusable: errors.New("the port is down")},
		{Name: "mlx5_1:1", SysfsLink: nic.RDMALink("mlx5_1"), Speed: 2500},
		{Name: "mlx5_2:1", Addresses: []netip.Addr{netip.MustParseAddr("10.0.0.1")}},
		{Name: "rxe0:1"},
	}
	for _, test := range []struct {
		transport string
		devices   []nic.Device
		expected  []string
	}{
		{"auto", devices, []string{
			"mlx5_1:1\tused: 2.5 Gb/s, PCI 0001:03:00.0 on NUMA node 1 (same NUMA node)",
			"mlx5_0:1\tused: 2.5 Gb/s, PCI 0000:03:00.0 on NUMA node 0 (other socket)",
			"mlx5_2:1\tused: speed unknown, virtual, 10.0.0.1",
			"mlx5_0:2\tunused: the port is down",
			"rxe0:1\tunused: it does not match \"mlx5_*\" (WEFT_NICS or its option)",
		}},
		{"rdma", nil, []string{"-\tunused: the host has no device"}},
		{"tcp", devices, []string{"-\tunused: WEFT_TRANSPORT is \"tcp\""}},
	} {
		settings := config.Config{Transport: test.transport}
		settings.NICs = nic.Policy{Root: root, CPUs: []int{1}, Filter: nic.Filter{Setting: "WEFT_NICS", Entries: []string{"mlx5_*"}}}
		var out strings.Builder
		err := printProviderPaths(&out, settings, func(policy nic.Policy) transport.Provider {
			return listingProvider{policy: policy, devices: test.devices}
		})
		if expected := "  rdma\t" + strings.Join(test.expected, "\n  rdma\t") + "\n"; err != nil || out.String() != expected {
			t.Errorf("under %s, got error %v and\n%s\nexpected\n%s", test.transport, err, &out, expected)
		}
	}
}

func TestInfoListsEveryInterfaceOnce(t *testing.T) {
	job := newJob(t, "info")
	job.Env = append(job.Env, "WEFT_INTERFACES=no-such-interface")
	got := job.run()
	rows := strings.Join(strings.Fields(got.stdout), " ")
	for _, i := range requireValue(net.Interfaces()) {
		if strings.Count(rows, " tcp "+i.Name+" unused: ") != 1 || got.status != 0 {
			t.Errorf("interface %s is not listed once as unused: %v", i.Name, got)
		}
	}
}
