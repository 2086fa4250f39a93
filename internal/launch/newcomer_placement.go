package launch

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/weft/weft/internal/admission"
	"github.com/weft/weft/internal/hostlist"
)

// placedSlot is a rankSlot with its index in hostMapping.hosts.
type placedSlot struct {
	rankSlot
	host int
}

// addSpareHosts adds the listed hosts that start with no rank. A job that starts on one host listens only on loopback, unless it
// asks for restarts.
func (s *supervisor) addSpareHosts() {
	if len(s.mapping.hosts) == 1 && s.MaxRestarts == 0 {
		return
	}
	// Unlike s.mapping, this still has the hosts that have turned out to be aliases.
	used, _ := s.mapRanksToHosts()
	isKnown := map[hostKey]bool{}
	for _, host := range used.hosts {
		isKnown[getHostKey(host)] = true
	}
	for index := range s.Programs {
		for _, host := range s.listProgramHosts(index) {
			if !isKnown[getHostKey(host)] {
				isKnown[getHostKey(host)] = true
				s.mapping.hosts = append(s.mapping.hosts, host)
			}
		}
	}
}

func (s *supervisor) listProgramHosts(programIndex int) []hostlist.Host {
	switch {
	case len(s.Programs[programIndex].Hosts) > 0:
		return mergeHosts(s.Programs[programIndex].Hosts)
	case len(s.Hosts) > 0:
		return mergeHosts(s.Hosts)
	}
	return []hostlist.Host{{Slots: 1, IsLocal: true}}
}

func (s *supervisor) recordFirstSlots() {
	s.firstSlots = make([]rankSlot, s.countRanks())
	for _, ranks := range s.mapping.groupRanksByHost() {
		for _, slot := range s.newFirstBatch(ranks).Slots {
			s.firstSlots[slot.Rank] = slot
		}
	}
}

// getSlot returns the description of a rank that has been started.
func (s *supervisor) getSlot(rank int) rankSlot {
	if slot, isNewcomer := s.mapping.newcomers[rank]; isNewcomer {
		return slot
	}
	return s.firstSlots[rank]
}

// countLocalRanks returns the number of local ranks that a host has had at once.
func (s *supervisor) countLocalRanks(host int) (count int) {
	for rank, other := range s.mapping.hostOf {
		if other == host {
			count = max(count, s.getSlot(rank).LocalRank+1)
		}
	}
	return count
}

// placeNewcomers gives a replacement the host and the local rank of the failed rank, unless that host is lost. Any
// other newcomer goes to the listed host that has the fewest ranks for its slots.
func (s *supervisor) placeNewcomers(vacancies []admission.Vacancy) (placements []placedSlot, refusal string) {
	usedLocalRanks := make([]map[int]bool, len(s.mapping.hosts))
	for host := range usedLocalRanks {
		usedLocalRanks[host] = map[int]bool{}
	}
	for rank, host := range s.mapping.hostOf {
		if s.exits[rank] == nil && !s.rankFailures.replaced[rank] {
			usedLocalRanks[host][s.getSlot(rank).LocalRank] = true
		}
	}
	placements = make([]placedSlot, len(vacancies))
	var moving []*placedSlot
	for i, vacancy := range vacancies {
		p := &placements[i]
		p.rankSlot = rankSlot{Rank: len(s.exits) + i, Index: vacancy.Index, ProgramIndex: len(s.Programs) - 1}
		if vacancy.Replaces == admission.NoRank {
			moving = append(moving, p)
			continue
		}
		failed := s.getSlot(vacancy.Replaces)
		p.host, p.LocalRank, p.ProgramIndex = s.mapping.hostOf[failed.Rank], failed.LocalRank, failed.ProgramIndex
		// A rank that has not exited still holds its local rank, and may be on a host that cannot be reached.
		if s.lostHosts[p.host] != "" || usedLocalRanks[p.host][p.LocalRank] {
			moving = append(moving, p)
			continue
		}
		usedLocalRanks[p.host][p.LocalRank] = true
	}
	for _, p := range moving {
		if p.host, refusal = s.selectHost(p.ProgramIndex, usedLocalRanks); refusal != "" {
			return nil, refusal
		}
		for p.LocalRank = 0; usedLocalRanks[p.host][p.LocalRank]; {
			p.LocalRank++
		}
		usedLocalRanks[p.host][p.LocalRank] = true
	}
	return placements, ""
}

func (s *supervisor) selectHost(programIndex int, usedLocalRanks []map[int]bool) (selected int, refusal string) {
	indexOf := map[hostKey]int{}
	for index, host := range s.mapping.hosts {
		indexOf[getHostKey(host)] = index
	}
	var lowestLoad float64
	var causes []string
	for _, entry := range s.listProgramHosts(programIndex) {
		host, isUsable := indexOf[getHostKey(entry)]
		if !isUsable {
			continue
		}
		count, limit := len(usedLocalRanks[host]), cmp.Or(s.RanksPerHost, entry.MaxSlots, maxRanks)
		switch load := float64(count+1) / float64(cmp.Or(s.RanksPerHost, entry.Slots)); {
		case s.lostHosts[host] != "":
			causes = append(causes, s.lostHosts[host])
		case count >= limit:
			causes = append(causes, fmt.Sprintf("%s has its limit of %d ranks", s.mapping.hosts[host].Name, limit))
		case lowestLoad == 0 || load < lowestLoad:
			selected, lowestLoad = host, load
		}
	}
	if lowestLoad == 0 {
		return 0, "no listed host can take another rank: " + strings.Join(causes, "; ")
	}
	return selected, ""
}
