package topology

import (
	"slices"
	"testing"
	"testing/fstest"

	"github.com/weft/weft/internal/topology/topologytest"
)

func TestSharesAreAdjacentAndWithinOneNode(t *testing.T) {
	for _, server := range topologytest.Servers {
		mask, coreCount := server.ListCPUs(), server.SocketCount*server.CoresPerSocket
		cpus := ReadCPUs(server.GenerateSysfs(), mask)
		for rankCount := 1; rankCount <= len(mask); rankCount++ {
			shares, previousCore := DivideCPUs(cpus, rankCount), -1
			if len(shares) != rankCount || !slices.Equal(slices.Sorted(slices.Values(slices.Concat(shares...))), mask) {
				t.Fatalf("%s: the shares of %d ranks do not partition the CPUs: %v", server.Name, rankCount, shares)
			}
			for rank, share := range shares {
				first, last := server.GetCore(share[0]), server.GetCore(share[len(share)-1])
				switch {
				case first < previousCore || first > previousCore+1:
					t.Errorf("%s: rank %d of %d starts at core %d, after core %d", server.Name, rank, rankCount, first, previousCore)
				case first == previousCore && rankCount <= coreCount:
					t.Errorf("%s: rank %d of %d shares core %d", server.Name, rank, rankCount, first)
				case first/server.CoresPerNode != last/server.CoresPerNode && rankCount >= coreCount/server.CoresPerNode:
					t.Errorf("%s: rank %d of %d spans NUMA nodes, with CPUs %v", server.Name, rank, rankCount, share)
				}
				previousCore = last
			}
		}
	}
}

func TestNodeWithTooFewCPUsStaysUnused(t *testing.T) {
	cpus := ReadCPUs(topologytest.EPYC7763.GenerateSysfs(), []int{63, 64, 65, 66, 67})
	if actual, expected := DivideCPUs(cpus, 2), [][]int{{64, 65}, {66, 67}}; !slices.EqualFunc(actual, expected, slices.Equal) {
		t.Errorf("got the shares %v, expected %v", actual, expected)
	}
}

func TestFindDomain(t *testing.T) {
	for _, c := range []struct {
		server   topologytest.Server
		mask     []int
		expected Domain
	}{
		{topologytest.EPYC7763NPS4, []int{90, 218}, Domain{64, 80, 88}},
		{topologytest.EPYC7763NPS4, []int{87, 88}, Domain{64, 80, Unknown}},
		{topologytest.EPYC7763NPS4, []int{63, 64}, Domain{Unknown, Unknown, Unknown}},
		{topologytest.XeonInterleaved, []int{3, 127}, Domain{1, 1, 1}},
		{topologytest.XeonSNC4, []int{70}, Domain{56, 70, 56}},
		{topologytest.Graviton3, []int{64}, Domain{Unknown, Unknown, Unknown}},
		{topologytest.Graviton3, nil, Domain{Unknown, Unknown, Unknown}},
	} {
		if actual := FindDomain(c.server.GenerateSysfs(), c.mask); actual != c.expected {
			t.Errorf("%s: CPUs %v have the domain %+v, expected %+v", c.server.Name, c.mask, actual, c.expected)
		}
	}
}

func TestReadCPUList(t *testing.T) {
	for text, expected := range map[string][]int{
		"0-2,5,8-9\n": {0, 1, 2, 5, 8, 9}, "7": {7}, "\n": nil, "0-": nil, "-1": nil, "1,x": nil, "0-99999999999": nil,
	} {
		if actual := readCPUList(fstest.MapFS{"list": {Data: []byte(text)}}, "list"); !slices.Equal(actual, expected) {
			t.Errorf("%q gives %v, expected %v", text, actual, expected)
		}
	}
}
