package launch

import (
	"slices"
	"testing"
	"testing/fstest"

	"pgregory.net/rapid"

	"github.com/weft/weft/internal/topology/topologytest"
)

func TestPlacement(t *testing.T) {
	sparse := []int{1, 3, 4, 8, 9, 10, 40, 41}
	for _, c := range []struct {
		name          string
		ranks, usable int
		bind          string
		cpuSets       [][]int
		procs         []int
	}{
		{"uneven", 3, 8, BindAuto, [][]int{{1, 3}, {4, 8, 9}, {10, 40, 41}}, []int{3, 4, 4}},
		{"quota", 2, 4, BindAuto, [][]int{{1, 3, 4, 8}, {9, 10, 40, 41}}, []int{3, 3}},
		{"over quota", 3, 2, BindAuto, [][]int{nil, nil, nil}, []int{2, 2, 2}},
		{"core", 2, 8, BindCore, [][]int{{1}, {3}}, []int{2, 2}},
		{"core under quota", 2, 6, BindCore, [][]int{{1}, {3}}, []int{2, 2}},
		{"none", 2, 8, BindNone, [][]int{nil, nil}, []int{5, 5}},
	} {
		p := placement{rankCount: c.ranks, mask: sparse, usableCPUs: c.usable}
		p.assignShares(fstest.MapFS{}, c.bind)
		for rank := range c.ranks {
			if !slices.Equal(p.getRankCPUs(rank), c.cpuSets[rank]) || p.getMaxProcs(rank) != c.procs[rank] {
				t.Errorf("%s: rank %d has CPUs %v and GOMAXPROCS %d, expected %v and %d",
					c.name, rank, p.getRankCPUs(rank), p.getMaxProcs(rank), c.cpuSets[rank], c.procs[rank])
			}
		}
	}
}

func TestAutoBindingPartitionsTheMask(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		mask := rapid.SliceOfNDistinct(rapid.IntRange(0, 4095), 1, 200, rapid.ID).Draw(t, "mask")
		slices.Sort(mask)
		usable := rapid.IntRange(1, len(mask)).Draw(t, "usable")
		p := placement{rankCount: rapid.IntRange(1, usable).Draw(t, "ranks"), mask: mask, usableCPUs: usable}
		p.assignShares(fstest.MapFS{}, BindAuto)
		var assigned []int
		busyCPUCount := 0
		for rank := range p.rankCount {
			if procs := p.getMaxProcs(rank); procs < 2 || procs > len(p.getRankCPUs(rank))+1 {
				t.Fatalf("rank %d has CPUs %v and GOMAXPROCS %d", rank, p.getRankCPUs(rank), procs)
			}
			assigned = append(assigned, p.getRankCPUs(rank)...)
			busyCPUCount += p.getMaxProcs(rank) - 1
		}
		if !slices.Equal(assigned, mask) || busyCPUCount > usable {
			t.Fatalf("the ranks have CPUs %v and keep %d busy", assigned, busyCPUCount)
		}
	})
}

func TestBindingFollowsTheTopology(t *testing.T) {
	mask := []int{0, 1, 2, 3, 64, 65, 66, 67} // Two cores of each socket.
	for bind, expected := range map[string][][]int{
		BindAuto: {{0, 64}, {2, 66}, {1, 65, 3, 67}},
		BindCore: {{0}, {2}, {1}, {3}, {64}, {66}, {65}, {67}},
	} {
		p := placement{rankCount: 3, mask: mask, usableCPUs: len(mask)}
		p.assignShares(topologytest.XeonInterleaved.GenerateSysfs(), bind)
		if !slices.EqualFunc(p.shares, expected, slices.Equal) {
			t.Errorf("--bind %s gives the shares %v, expected %v", bind, p.shares, expected)
		}
	}
}
