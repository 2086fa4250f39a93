package launch

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/weft/weft/internal/hostlist"
)

func TestMapRanksToHosts(t *testing.T) {
	for _, c := range []struct {
		file, mapBy, expected string
	}{
		{"a:2,b:2", MapBySlot, "aab"},
		{"a:2,b:2", MapBySlot, "aa"},
		{"a:3,b,c:2", MapByNode, "abcaca"},
		{"a,b,c", MapBySlot, "aaabbcc"},
		{"a,b,c", MapByNode, "abcabca"},
		{"a,b,a", MapBySlot, "aab"},
		{"a,b,a,b", MapBySequence, "abab"},
		{"a,b,a,b", MapBySequence, "aabbab"},
		{"a:2,b,A", MapBySequence, "aaba"},
		{"a,a,b,b", MapBySequence, "aaabbb"},
		{"a:2,b,a", MapBySequence, "aa"},
		{"a:2,b", MapBySlot, "aaaabb"},
		{"a:4,b:4", MapBySlot, "aaaaaabbbbbb"},
		{"a:4,b:2", MapByNode, "abababaaa"},
		{"a slots=2 max_slots=3\nb slots=2 max_slots=3", MapBySlot, "aaabbb"},
		{"a slots=1 max_slots=2\nb", MapBySlot, "aabb"},
	} {
		hosts, _ := hostlist.ReadFile(strings.NewReader(c.file))
		mapping, err := Spec{Programs: []Program{{Ranks: len(c.expected)}}, Hosts: hosts, MapBy: c.mapBy}.mapRanksToHosts()
		var got string
		for _, host := range mapping.hostOf {
			got += mapping.hosts[host].Name
		}
		if got != c.expected || slices.ContainsFunc(mapping.groupRanksByHost(), func(ranks []int) bool { return ranks == nil }) {
			t.Errorf("%q by %s gave %q on %v, %v; expected %q", c.file, c.mapBy, got, mapping.hosts, err, c.expected)
		}
	}
	_, err := Spec{Programs: []Program{{Ranks: 3}}, Hosts: []hostlist.Host{{Name: "a", MaxSlots: 2}}}.mapRanksToHosts()
	if err == nil || !strings.Contains(err.Error(), "3 ranks on a, whose max_slots is 2") {
		t.Errorf("got %v, expected an error that names max_slots", err)
	}
}

func TestProcessMappingMatchesTheHostMapping(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		rankCount := rapid.IntRange(1, 100).Draw(t, "ranks")
		spec := Spec{Programs: []Program{{Ranks: rankCount}}}
		spec.MapBy = rapid.SampledFrom([]string{MapBySlot, MapByNode}).Draw(t, "mapBy")
		for i, slots := range rapid.SliceOfN(rapid.IntRange(0, 5), 1, 6).Draw(t, "slots") {
			spec.Hosts = append(spec.Hosts, hostlist.Host{Name: fmt.Sprint("h", i), Slots: slots})
		}
		mapping, _ := spec.mapRanksToHosts()
		var cycle []int
		for _, block := range strings.Split(mapping.formatProcessMapping(), "(")[2:] {
			var first, hosts, ranks int
			if _, err := fmt.Sscanf(block, "%d,%d,%d)", &first, &hosts, &ranks); err != nil {
				t.Fatal(err)
			}
			for host := range hosts {
				cycle = append(cycle, slices.Repeat([]int{first + host}, ranks)...)
			}
		}
		if got := slices.Repeat(cycle, rankCount)[:rankCount]; !slices.Equal(got, mapping.hostOf) {
			t.Fatalf("%s means %v, not %v", mapping.formatProcessMapping(), got, mapping.hostOf)
		}
	})
}
