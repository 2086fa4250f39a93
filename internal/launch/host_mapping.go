package launch

import (
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/weft/weft/internal/hostlist"
)

// Policies for mapping ranks to hosts.
const (
	MapBySlot = "slot" // fill one host, then the next
	MapByNode = "node" // round robin over the hosts
	// MapBySequence fills one entry of the list, then the next, so a host that is listed again gets ranks again.
	MapBySequence = "seq"
)

// hostMapping assigns each rank of a job to a host. Hosts that have no rank come last.
type hostMapping struct {
	hosts     []hostlist.Host
	hostOf    []int            // by rank
	newcomers map[int]rankSlot // by rank
}

// attributeToRank returns failed with the rank and its host prefixed to the cause.
func (m hostMapping) attributeToRank(rank int, failed *failure) *failure {
	return newFailure(failed.status, "%s %v", m.describeRank(rank), failed)
}

func (m hostMapping) describeRank(rank int) string {
	if slot, isNewcomer := m.newcomers[rank]; isNewcomer {
		return fmt.Sprintf("rank %d (job rank %d) on %s", slot.Index, rank, m.getHostName(rank))
	}
	return fmt.Sprintf("rank %d on %s", rank, m.getHostName(rank))
}

func (m *hostMapping) addNewcomer(p placedSlot) {
	if m.newcomers == nil {
		m.newcomers = map[int]rankSlot{}
	}
	m.hostOf, m.newcomers[p.Rank] = append(m.hostOf, p.host), p.rankSlot
}

func (m hostMapping) getHostName(rank int) string { return m.hosts[m.hostOf[rank]].Name }

func (m hostMapping) groupRanksByHost() [][]int {
	ranks := make([][]int, len(m.hosts))
	for rank, host := range m.hostOf {
		ranks[host] = append(ranks[host], rank)
	}
	return ranks
}

// CountSlots returns the number of ranks that fill hosts, or this host if there are none.
func (s Spec) CountSlots(hosts []hostlist.Host) int {
	if s.RanksPerHost != 0 {
		return s.RanksPerHost * max(len(mergeHosts(hosts)), 1)
	}
	return sumSlots(hosts)
}

func sumSlots(hosts []hostlist.Host) (total int) {
	for _, h := range hosts {
		total += max(h.Slots, 1)
	}
	return total
}

// mergeHosts combines the entries that name the same host, summing their slots.
func mergeHosts(entries []hostlist.Host) (hosts []hostlist.Host) {
	indexOf := map[hostKey]int{}
	for _, entry := range entries {
		entry.Slots = max(entry.Slots, 1)
		if index, seen := indexOf[getHostKey(entry)]; seen {
			hosts[index].Slots += entry.Slots
			hosts[index].MaxSlots += entry.MaxSlots
		} else {
			indexOf[getHostKey(entry)] = len(hosts)
			hosts = append(hosts, entry)
		}
	}
	return hosts
}

// mergeAdjacentHosts is mergeHosts for each run of entries that name the same host.
func mergeAdjacentHosts(entries []hostlist.Host) (hosts []hostlist.Host) {
	start := 0
	for end := 1; end <= len(entries); end++ {
		if end == len(entries) || getHostKey(entries[end]) != getHostKey(entries[start]) {
			hosts = append(hosts, mergeHosts(entries[start:end])...)
			start = end
		}
	}
	return hosts
}

// assignRanks returns the host index of each of n ranks. The sum of capacity must be at least n.
func assignRanks(n int, capacity []int, mapBy string) (hostOf []int) {
	capacity = slices.Clone(capacity)
	available := make([]int, len(capacity))
	for host := range available {
		available[host] = host
	}
	for len(hostOf) < n {
		available = slices.DeleteFunc(available, func(host int) bool { return capacity[host] == 0 })
		for _, host := range available {
			count := min(capacity[host], n-len(hostOf))
			if mapBy == MapByNode {
				count = min(count, 1)
			}
			hostOf = append(hostOf, slices.Repeat([]int{host}, count)...)
			capacity[host] -= count
		}
	}
	return hostOf
}

// countRanksPerHost returns how many of n ranks each host gets. Ranks beyond the slot count are distributed in
// proportion to the slots.
func countRanksPerHost(n int, hosts []hostlist.Host, mapBy string) []int {
	total := sumSlots(hosts)
	slots, counts := make([]int, len(hosts)), make([]int, len(hosts))
	for i, h := range hosts {
		slots[i] = h.Slots
	}
	if n <= total {
		for _, host := range assignRanks(n, slots, mapBy) {
			counts[host]++
		}
		return counts
	}
	// Rounding the running sum keeps each host within one rank of its exact share.
	slotSum, assignedCount := 0, 0
	for i := range hosts {
		slotSum += slots[i]
		counts[i] = (n*slotSum+total-1)/total - assignedCount
		assignedCount += counts[i]
	}
	return counts
}

// countRanksPerEntry is countRanksPerHost for a list in which a host may have several entries. It divides ranks beyond
// the slot count between hosts first, since rounding could favor the same host at each of its entries.
func countRanksPerEntry(n int, entries []hostlist.Host, mapBy string) []int {
	if n <= sumSlots(entries) {
		return countRanksPerHost(n, entries, mapBy)
	}
	entriesOf := map[hostKey][]hostlist.Host{}
	for _, entry := range entries {
		key := getHostKey(entry)
		entriesOf[key] = append(entriesOf[key], entry)
	}
	hosts := mergeHosts(entries)
	countsOf := map[hostKey][]int{}
	for i, count := range countRanksPerHost(n, hosts, mapBy) {
		key := getHostKey(hosts[i])
		countsOf[key] = countRanksPerHost(count, entriesOf[key], mapBy)
	}
	counts := make([]int, len(entries))
	for i, entry := range entries {
		key := getHostKey(entry)
		counts[i], countsOf[key] = countsOf[key][0], countsOf[key][1:]
	}
	return counts
}

// placeRanks returns the host of each of rankCount ranks, which it distributes over list.
func (s Spec) placeRanks(rankCount int, list []hostlist.Host) ([]*hostlist.Host, error) {
	hosts := mergeHosts(list)
	entries := hosts
	if s.RanksPerHost > 0 {
		if rankCount > s.CountSlots(hosts) {
			return nil, fmt.Errorf("-n is %d, but --ranks-per-host %d allows %d ranks on %d host(s)",
				rankCount, s.RanksPerHost, s.CountSlots(hosts), len(hosts))
		}
		for i := range hosts {
			hosts[i].Slots = s.RanksPerHost
		}
	} else if s.MapBy == MapBySequence {
		entries = mergeAdjacentHosts(list)
	}
	counts := countRanksPerEntry(rankCount, entries, s.MapBy)
	countOf := map[hostKey]int{}
	for i, entry := range entries {
		countOf[getHostKey(entry)] += counts[i]
	}
	for _, h := range hosts {
		if count := countOf[getHostKey(h)]; h.MaxSlots > 0 && count > h.MaxSlots {
			return nil, fmt.Errorf("-n %d would put %d ranks on %s, whose max_slots is %d", rankCount, count, h.Name, h.MaxSlots)
		}
	}
	placed := make([]*hostlist.Host, rankCount)
	for rank, index := range assignRanks(rankCount, counts, s.MapBy) {
		placed[rank] = &entries[index]
	}
	return placed, nil
}

// mapRanksToHosts distributes the ranks of each program over its own hosts, and all other ranks together over s.Hosts.
func (s Spec) mapRanksToHosts() (hostMapping, error) {
	jobHosts := s.Hosts
	if len(jobHosts) == 0 {
		ownHostname, _ := os.Hostname()
		jobHosts = []hostlist.Host{{Name: ownHostname, IsLocal: true}}
	}
	sharedRankCount := 0
	for _, program := range s.Programs {
		if len(program.Hosts) == 0 {
			sharedRankCount += program.Ranks
		}
	}
	shared, err := s.placeRanks(sharedRankCount, jobHosts)
	if err != nil {
		return hostMapping{}, err
	}
	var placed []*hostlist.Host
	for _, program := range s.Programs {
		if len(program.Hosts) == 0 {
			placed = append(placed, shared[:program.Ranks]...)
			shared = shared[program.Ranks:]
			continue
		}
		own, err := s.placeRanks(program.Ranks, program.Hosts)
		if err != nil {
			return hostMapping{}, err
		}
		placed = append(placed, own...)
	}
	return newHostMapping(placed), nil
}

// newHostMapping numbers the hosts in the order of their first ranks. placed has the host of each rank.
func newHostMapping(placed []*hostlist.Host) (m hostMapping) {
	indexOf := map[hostKey]int{}
	for _, host := range placed {
		key := getHostKey(*host)
		if _, seen := indexOf[key]; !seen {
			indexOf[key] = len(m.hosts)
			m.hosts = append(m.hosts, *host)
		}
		m.hostOf = append(m.hostOf, indexOf[key])
	}
	return m
}

// formatProcessMapping returns the value of MPICH's PMI_process_mapping key: blocks of (first host, host count, ranks
// per host), which repeat until every rank has a host. It returns "", for unknown, if that exceeds maxValueSize.
func (m hostMapping) formatProcessMapping() string {
	type block struct{ firstHost, hostCount, ranksPerHost int }
	var blocks []block
	for rest := m.hostOf[:findPeriod(m.hostOf)]; len(rest) > 0; {
		runLength := 1
		for runLength < len(rest) && rest[runLength] == rest[0] {
			runLength++
		}
		last := len(blocks) - 1
		if last >= 0 && blocks[last].ranksPerHost == runLength && blocks[last].firstHost+blocks[last].hostCount == rest[0] {
			blocks[last].hostCount++
		} else {
			blocks = append(blocks, block{rest[0], 1, runLength})
		}
		rest = rest[runLength:]
	}
	if len(m.hosts) == 1 {
		blocks[0].ranksPerHost = len(m.hostOf)
	}
	var text strings.Builder
	text.WriteString("(vector")
	for _, b := range blocks {
		fmt.Fprintf(&text, ",(%d,%d,%d)", b.firstHost, b.hostCount, b.ranksPerHost)
		if text.Len()+1 >= maxValueSize {
			return ""
		}
	}
	return text.String() + ")"
}

// findPeriod returns the length of the shortest prefix of sequence whose repetition gives all of sequence.
func findPeriod(sequence []int) int {
	border := make([]int, len(sequence)) // the Knuth-Morris-Pratt failure function
	for i := 1; i < len(sequence); i++ {
		k := border[i-1]
		for k > 0 && sequence[i] != sequence[k] {
			k = border[k-1]
		}
		if sequence[i] == sequence[k] {
			k++
		}
		border[i] = k
	}
	return len(sequence) - border[len(sequence)-1]
}
