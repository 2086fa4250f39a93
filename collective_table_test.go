package weft_test

import (
	"fmt"
	"math"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weft/weft"
	"github.com/weft/weft/internal/bootstrap"
	"github.com/weft/weft/internal/collective"
	"github.com/weft/weft/internal/config"
)

// These tests take their calls from the algorithm selection table, so a new rule is either run at
// once or fails because no team configuration matches it.

// teamConfig describes a team: the host of each rank, and what selects its algorithms.
type teamConfig struct {
	hosts                        []int
	sharesMemory, oversubscribed bool
}

func (s teamConfig) String() string {
	return fmt.Sprintf("%d ranks, %s", len(s.hosts), strings.Join(s.listConditions(), ", "))
}

func listTeamConfigs() (all []teamConfig) {
	for _, oversubscribed := range []bool{false, true} {
		for _, sharesMemory := range []bool{true, false} {
			for _, hosts := range append(makeSingleHostPlacements(2, 3, 4, 9), []int{0, 0, 0, 1, 1}) {
				all = append(all, teamConfig{hosts, sharesMemory, oversubscribed})
			}
		}
	}
	return append(all, teamConfig{make([]int, 33), true, true})
}

// fakeJob reports a fixed oversubscription state, whatever the machine's CPU count.
type fakeJob struct {
	bootstrap.Job
	oversubscribed bool
}

func (j fakeJob) Oversubscribed() bool { return j.oversubscribed }

func (s teamConfig) getOptions() []weft.Option {
	transport := listTransports()[0]
	if !s.sharesMemory {
		transport = listTransports()[len(listTransports())-1]
	}
	return []weft.Option{weft.WithTransport(transport), func(c *config.Config) { c.Job = fakeJob{c.Job, s.oversubscribed} },
		withHosts(s.hosts)}
}

// listConditions returns the conditions of the selection table that the team meets after warm-up.
func (s teamConfig) listConditions() (words []string) {
	n, multiHost := len(s.hosts), slices.Max(s.hosts) > 0
	for word, has := range map[string]bool{
		"shared workspace": s.sharesMemory && !multiHost, "hierarchy": multiHost, "new or oversubscribed": s.oversubscribed && n > 2,
		"2 ranks": n == 2, "up to 8 ranks": n <= 8, "up to 32 ranks": n <= 32, "2^k ranks": n&(n-1) == 0,
	} {
		if has {
			words = append(words, word)
		}
	}
	slices.Sort(words)
	return words
}

// ruleRange is the range of sizes, in bytes, for which a team uses a rule.
type ruleRange struct {
	collective.Rule
	above, upTo int
}

func (s teamConfig) listRuleRanges() (all []ruleRange) {
	taken, conditions := map[string]int{}, append(s.listConditions(), "")
	for _, rule := range collective.Rules() {
		lacks := slices.ContainsFunc(strings.Split(rule.When, ", "),
			func(word string) bool { return !slices.Contains(conditions, word) })
		upTo := rule.UpTo
		if upTo == 0 {
			upTo = math.MaxInt
		}
		if above := taken[rule.Collective]; !lacks && upTo > above {
			all, taken[rule.Collective] = append(all, ruleRange{rule, above, upTo}), upTo
		}
	}
	return all
}

// makeTrials returns the shortest and the longest calls in the range, up to maxTrialLength. With
// shared memory, a slice from Make takes separate code paths.
func (r ruleRange) makeTrials(ranks int, sharesMemory bool) (trials []trial) {
	for _, name := range collectiveNames {
		if name != r.Collective && (name != r.Collective+"V" || name == "AlltoallV") && name != "Exclusive"+r.Collective {
			continue
		}
		most, unit := maxTrialLength, 8
		if !takesVector(name) {
			most /= ranks
		}
		if r.Collective == "ReduceScatter" {
			unit *= ranks
		}
		least, most := r.above/unit+1, min(most, r.upTo/unit)
		if testing.Short() {
			most = min(most, least+1000)
		}
		counts := []int{least, most}
		if sharesMemory {
			counts = append(counts, most)
		}
		for i := 0; i < len(counts) && least <= most; i++ {
			trials = append(trials, trial{Name: name, Counts: slices.Repeat(counts[i:i+1], ranks), Root: i % ranks,
				Registered: i == 2})
		}
	}
	return trials
}

func TestEverySelectionRuleMatchesTheReference(t *testing.T) { checkEveryRule(t, false) }

// checkEveryRule runs each rule in every team that matches it, or only in the smallest team of each category.
func checkEveryRule(t *testing.T, inEachTeam bool) {
	type category struct {
		collective.Rule
		sharesMemory, oversubscribed, isPair bool
	}
	tried, reached := map[category]bool{}, map[collective.Rule]bool{}
	for _, s := range listTeamConfigs() {
		ranks := len(s.hosts)
		trials, triesSparse := makeWarmUpTrials(ranks), false
		for _, r := range s.listRuleRanges() {
			more, key := r.makeTrials(ranks, s.sharesMemory), category{r.Rule, s.sharesMemory, s.oversubscribed, ranks == 2}
			isSparse := r.Collective == "AlltoallSparse"
			if (inEachTeam || !tried[key]) && (len(more) > 0 || r.Collective == "Barrier" || isSparse) {
				trials, tried[key], reached[r.Rule] = append(trials, more...), true, true
				triesSparse = triesSparse || isSparse
			}
		}
		t.Run(s.String(), func(t *testing.T) {
			runTrials(t, s.hosts, trials, s.getOptions()...)
			if triesSparse {
				runRanks(t, ranks, func(r rank) {
					r.warmUp()
					checkAlltoallSparse(r, drawLayoutTrial(ranks, ranks, shortLayoutCounts))
				}, s.getOptions()...)
			}
		})
	}
	for _, rule := range collective.Rules() {
		if !reached[rule] {
			t.Errorf("no call matches the rule %+v: an earlier one hides it, or it needs a new teamConfig or more than maxTrialLength", rule)
		}
	}
}

func TestEveryBarrierAlgorithmWaitsForAll(t *testing.T) {
	for _, s := range listTeamConfigs() {
		t.Run(s.String(), func(t *testing.T) {
			var arrived atomic.Int64
			runRanks(t, len(s.hosts), func(r rank) {
				r.warmUp()
				for i, late := range []int{0, r.Size() / 2, r.Size() - 1} {
					if late == r.Rank() {
						time.Sleep(200 * time.Microsecond)
					}
					arrived.Add(1)
					r.barrier()
					require(int(arrived.Load()) >= (i+1)*r.Size(), "the barrier did not wait for rank %d", late)
				}
			}, s.getOptions()...)
		})
	}
}

// Each length fills a slot, a staging buffer or a zero-copy block, and one element more makes a
// last round that fits in a slot.
func TestCollectivesAtEachWorkspaceThreshold(t *testing.T) {
	for ranks, sizes := range map[int][]int{2: {8, 1 << 10, 4 << 10, 64 << 10, 128 << 10, 512 << 10},
		3: {8, 1 << 10, 12 << 10, 64 << 10, 192 << 10}} {
		trials := makeWarmUpTrials(ranks)
		for _, size := range sizes {
			for _, name := range collectiveNames {
				for _, count := range []int{size / 8, size/8 + 1} {
					i := len(trials)
					trials = append(trials, trial{Name: name, Counts: slices.Repeat([]int{count}, ranks), Root: i / 2 % ranks,
						Overlap: i % 3, Registered: i%5 == 0})
				}
			}
		}
		t.Run(fmt.Sprint(ranks), func(t *testing.T) { runTrials(t, make([]int, ranks), trials, weft.WithTransport(listTransports()[0])) })
	}
}
