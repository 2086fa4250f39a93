package nic

import (
	"errors"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/weft/weft/internal/topology"
	"github.com/weft/weft/internal/topology/topologytest"
)

// host has CPUs 0 and 1 on NUMA node 0, 2 and 3 on node 1, and so on. Its devices are in the order of their nodes.
type host struct {
	root    fstest.MapFS
	devices []Device
}

// newHost puts each NIC on a PCIe switch of its own.
func newHost(socketCount, nodesPerSocket, nicsPerNode int) (h host) {
	server := topologytest.Server{SocketCount: socketCount, CoresPerSocket: 2 * nodesPerSocket, CoresPerNode: 2, CoresPerL3: 2, Threads: 1}
	h.root = server.GenerateSysfs()
	for i := range socketCount * nodesPerSocket * nicsPerNode {
		name := fmt.Sprint("mlx5_", i)
		topologytest.AddPCIDevice(h.root, RDMALink(name), i/nicsPerNode, i%nicsPerNode, 0)
		h.devices = append(h.devices, Device{Name: name + ":1", SysfsLink: RDMALink(name), Speed: 400_000})
	}
	return h
}

func (h host) newPolicy(localRank, node int) Policy {
	return Policy{Root: h.root, CPUs: []int{2 * node}, LocalRank: localRank}
}

func expectNames(t *testing.T, choices []Choice, expected string) {
	t.Helper()
	var names []string
	for _, c := range choices {
		names = append(names, c.Name)
	}
	if got := strings.Join(names, " "); got != expected {
		t.Errorf("got %q, expected %q", got, expected)
	}
}

func TestEightRanksUseEightLocalNICs(t *testing.T) {
	server := topologytest.Server{SocketCount: 2, CoresPerSocket: 4, CoresPerNode: 4, CoresPerL3: 4, Threads: 2, Interleaved: true}
	root := server.GenerateSysfs()
	var devices []Device
	for i := range 8 {
		devices = append(devices, Device{Name: fmt.Sprint("mlx5_", i), SysfsLink: RDMALink(fmt.Sprint("mlx5_", i))})
		topologytest.AddPCIDevice(root, devices[i].SysfsLink, i%2, i/2, 0)
	}
	used := map[int]bool{}
	for rank, cpus := range topology.DivideCPUs(topology.ReadCPUs(root, server.ListCPUs()), 8) {
		first := Policy{Root: root, CPUs: cpus, LocalRank: rank}.Select(devices, 0).Used[0]
		if node := server.GetCore(cpus[0]) / server.CoresPerNode; first.Index%2 != node || used[first.Index] {
			t.Errorf("rank %d on node %d prefers %s, and earlier ranks prefer %v", rank, node, first.Name, used)
		}
		used[first.Index] = true
	}
}

func TestRanksSpreadEvenlyUnderEachLayout(t *testing.T) {
	for _, shape := range [][3]int{{1, 1, 3}, {2, 1, 1}, {2, 1, 4}, {2, 2, 2}, {3, 1, 2}, {2, 1, 3}} {
		h := newHost(shape[0], shape[1], shape[2])
		nodeCount, nicsPerNode := shape[0]*shape[1], shape[2]
		for ranksPerNIC := 1; ranksPerNIC <= 2; ranksPerNIC++ {
			for layout, getNode := range map[string]func(rank int) int{
				"block":   func(rank int) int { return rank / (ranksPerNIC * nicsPerNode) },
				"cyclic":  func(rank int) int { return rank % nodeCount },
				"unbound": nil,
			} {
				loads := make([]int, len(h.devices))
				for rank := range ranksPerNIC * len(h.devices) {
					policy := Policy{Root: h.root, LocalRank: rank}
					if getNode != nil {
						policy = h.newPolicy(rank, getNode(rank))
					}
					first := policy.Select(h.devices, 0).Used[0].Index
					if getNode != nil && first/nicsPerNode != getNode(rank) {
						t.Errorf("%v, %s: rank %d on node %d prefers NIC %d", shape, layout, rank, getNode(rank), first)
					}
					loads[first]++
				}
				if slices.Max(loads) != ranksPerNIC {
					t.Errorf("%v, %s: the NICs have %v ranks", shape, layout, loads)
				}
			}
		}
	}
}

func TestSpreadRankIsBalanced(t *testing.T) {
	for groupCount := 1; groupCount <= 16; groupCount++ {
		for groupSize := 1; groupSize <= 16; groupSize++ {
			for group := range groupCount {
				block, cyclic := map[int]bool{}, map[int]bool{}
				for i := range groupSize {
					block[spreadRank(group*groupSize+i, groupCount, groupSize)] = true
					cyclic[spreadRank(group+i*groupCount, groupCount, groupSize)] = true
				}
				if len(block) != groupSize || len(cyclic) != groupSize {
					t.Fatalf("group %d of %d, with %d devices, uses %v and %v", group, groupCount, groupSize, block, cyclic)
				}
			}
		}
	}
}

func TestSameSocketPrecedesOtherSocket(t *testing.T) {
	h := newHost(2, 2, 1)
	used := h.newPolicy(0, 3).Select(h.devices, 0).Used
	expectNames(t, used, "mlx5_3:1 mlx5_2:1 mlx5_0:1 mlx5_1:1")
	if got := fmt.Sprint(used[0].Distance, used[1].Distance, used[2].Distance); got != "same NUMA node same socket other socket" {
		t.Errorf("the distances are %s", got)
	}
}

func TestNICOnTheSwitchOfTheGPUIsFirst(t *testing.T) {
	h := newHost(2, 1, 2)
	topologytest.AddPCIDevice(h.root, PCILink("0001:2a:00.0"), 1, 1, 1)
	policy := Policy{Root: h.root, LocateGPU: func(int) string { return "0001:2A:00.0" }}
	expectNames(t, policy.Select(h.devices, 0).Used, "mlx5_3:1 mlx5_2:1 mlx5_0:1 mlx5_1:1")
	policy.CPUs = []int{0}
	expectNames(t, policy.Select(h.devices, 0).Used, "mlx5_0:1 mlx5_1:1 mlx5_3:1 mlx5_2:1")

	policy = Policy{Root: h.root, LocateGPU: func(int) string { return "" }}
	expectNames(t, policy.Select(h.devices, 0).Used, "mlx5_0:1 mlx5_1:1 mlx5_2:1 mlx5_3:1")
	policy.LocateGPU = func(int) string {
		t.Error("the GPU was located, though one NIC is the fastest")
		return ""
	}
	h.devices[2].Speed++
	policy.Select(h.devices, 0)
}

func TestGPUDirectPutsTheGPUBeforeTheCPUs(t *testing.T) {
	for _, nicsPerNode := range []int{1, 2} {
		h := newHost(2, 1, nicsPerNode)
		address := ""
		topologytest.AddPCIDevice(h.root, PCILink("0001:2a:00.0"), 1, 1, nicsPerNode-1)
		policy := Policy{Root: h.root, CPUs: []int{0}, IsGPUDirect: true, LocateGPU: func(int) string { return address }}
		expectNames(t, policy.Select(h.devices, 1).Used, "mlx5_0:1")
		address = "0001:2a:00.0"
		expectNames(t, policy.Select(h.devices, 1).Used, h.devices[len(h.devices)-1].Name)
	}
}

func TestBondHasTheLocationOfItsLowerInterface(t *testing.T) {
	h := newHost(2, 1, 0)
	topologytest.AddPCIDevice(h.root, InterfaceLink("eth1"), 1, 0, 0)
	addLink := func(name, target string) { h.root[name] = &fstest.MapFile{Mode: fs.ModeSymlink, Data: []byte(target)} }
	for name, speed := range map[string]string{"bond0.7": "1000\n", "bond0": "1000\n", "docker0": "10000\n", "tun0": "-1\n"} {
		addLink(InterfaceLink(name), "../../devices/virtual/net/"+name)
		h.root["sys/devices/virtual/net/"+name+"/speed"] = &fstest.MapFile{Data: []byte(speed)}
	}
	addLink("sys/devices/virtual/net/bond0.7/lower_bond0", "../bond0")
	lower := strings.TrimPrefix(string(h.root[InterfaceLink("eth1")].Data), "../../devices/")
	addLink("sys/devices/virtual/net/bond0/lower_eth1", "../../../"+lower)
	policy := h.newPolicy(0, 0)
	var devices []Device
	for _, name := range []string{"tun0", "docker0", "bond0.7"} {
		devices = append(devices, Device{Name: name, SysfsLink: InterfaceLink(name), Speed: policy.ReadInterfaceSpeed(name)})
	}
	used := policy.Select(devices, 0).Used
	expectNames(t, used, "bond0.7 docker0 tun0")
	if used[0].Distance != topology.OtherSocket || used[0].Speed != 1000 || used[2].Speed != 0 {
		t.Errorf("got %+v", used)
	}
}

func TestFilterSelectsNamesPortsAndSubnets(t *testing.T) {
	devices := []Device{
		{Name: "mlx5_1:1"}, {Name: "mlx5_1:2"},
		{Name: "mlx5_10:1", Addresses: []netip.Addr{netip.MustParseAddr("::ffff:10.1.2.3")}},
	}
	for entries, expected := range map[string]string{
		"": "mlx5_10:1 mlx5_1:1 mlx5_1:2", "mlx5_1": "mlx5_1:1 mlx5_1:2", "*:1": "mlx5_10:1 mlx5_1:1",
		"10.1.0.0/16 mlx5_1:2": "mlx5_10:1 mlx5_1:2", "mlx5": "",
	} {
		s := Policy{Filter: Filter{"WEFT_NICS", strings.Fields(entries)}}.Select(devices, 0)
		expectNames(t, s.Used, expected)
		if err := s.Err(); (err != nil) != (expected == "") ||
			err != nil && !strings.Contains(err.Error(), `device mlx5_1:2: it does not match "mlx5" (WEFT_NICS`) {
			t.Errorf("%q: got error %v", entries, err)
		}
	}
	if (Policy{}).Select(nil, 0).Err() == nil {
		t.Error("a host with no device has no error")
	}
}

func TestSelectionProperties(t *testing.T) {
	h, errDown := newHost(2, 2, 2), errors.New("down")
	for seed := range uint64(60) {
		random := rand.New(rand.NewPCG(seed, 0))
		devices := slices.Clone(h.devices)
		usableCount := 0
		for i := range devices {
			devices[i].Speed, devices[i].Priority = 100*random.IntN(2), random.IntN(4)/3
			if random.IntN(5) == 0 {
				devices[i].Unusable = errDown
			} else {
				usableCount++
			}
		}
		node, limit := random.IntN(4), 1+random.IntN(9)
		policy := h.newPolicy(random.IntN(64), node)
		s := policy.Select(devices, limit)

		getCost := func(c Choice) []int { return []int{c.Priority, -c.Speed, c.Index/4 ^ node/2, min(c.Index/2^node, 1)} }
		compareCosts := func(a, b Choice) int { return slices.Compare(getCost(a), getCost(b)) }
		if len(s.Used) != min(limit, usableCount) || !slices.IsSortedFunc(s.Used, compareCosts) {
			t.Fatalf("seed %d: with limit %d, a rank on node %d uses %+v", seed, limit, node, s.Used)
		}
		seen := map[int]bool{}
		for i, c := range slices.Concat(s.Used, s.Unused) {
			seen[c.Index] = true
			isOverLimit := c.Unusable != nil && devices[c.Index].Unusable == nil
			if c.Name != devices[c.Index].Name || (c.Unusable == nil) != (i < len(s.Used)) ||
				isOverLimit && compareCosts(c, s.Used[len(s.Used)-1]) < 0 {
				t.Fatalf("seed %d: choice %d is %+v", seed, i, c)
			}
		}
		if len(seen) != len(devices) || len(s.Used)+len(s.Unused) != len(devices) {
			t.Fatalf("seed %d: %+v does not list each device once", seed, s)
		}

		random.Shuffle(len(devices), func(i, j int) { devices[i], devices[j] = devices[j], devices[i] })
		shuffled := policy.Select(devices, limit)
		if !slices.EqualFunc(s.Used, shuffled.Used, func(a, b Choice) bool { return a.Name == b.Name }) {
			t.Fatalf("seed %d: another order of the devices gives %+v, not %+v", seed, shuffled.Used, s.Used)
		}
	}
}
