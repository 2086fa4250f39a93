package collective

import (
	"math"
	"strings"
)

// traits are the properties of a communicator that select an algorithm. They are equal on all its ranks.
type traits uint8

const (
	hasWorkspace traits = 1 << iota
	hasHierarchy
	// minimizeMessages is set if a communicator is new, since connecting is slow, or if its ranks are oversubscribed.
	minimizeMessages
	twoRanks
	upTo8Ranks
	upTo32Ranks
	powerOfTwo
)

var traitNames = [...]string{
	"shared workspace", "hierarchy", "new or oversubscribed", "2 ranks", "up to 8 ranks", "up to 32 ranks", "2^k ranks",
}

type algorithmName string

const (
	sharedFlat        algorithmName = "shared memory"
	sharedPartitioned algorithmName = "shared memory, partitioned"
	hierarchical      algorithmName = "hierarchical"
	multiLeader       algorithmName = "hierarchical, multi-leader"
	binomial          algorithmName = "binomial tree"
	fixedTree         algorithmName = "fixed binomial tree"
	linear            algorithmName = "linear"
	pairwise          algorithmName = "pairwise"
	dissemination     algorithmName = "dissemination"
	scatterAllgather  algorithmName = "scatter, allgather"
	recursiveDoubling algorithmName = "recursive doubling"
	recursiveHalving  algorithmName = "recursive halving"
	rabenseifner      algorithmName = "Rabenseifner"
	viaAllreduce      algorithmName = "allreduce"
	viaAlltoall       algorithmName = "alltoall of sizes"
	routedSizes       algorithmName = "Bruck routing of sizes"
	bruck             algorithmName = "Bruck"
)

// A rule applies to a communicator that has the required traits, up to maxSize:
// the bytes in the vector for a broadcast or a reduction, and otherwise those in the longest block.
type rule struct {
	required  traits
	maxSize   int
	algorithm algorithmName
}

const (
	anySize = math.MaxInt
	// alwaysFlatSize is the longest vector whose reduction is flat in a workspace of any size.
	alwaysFlatSize = 1 << 10
)

// selectionTable has the rules of each collective. The first that applies is used.
//
// With 8 ranks on 2 CPUs over TCP, the next rule takes 30 to 60% longer than linear, and 3 times as long for Alltoall.
// With 32, the first broadcasts from each root take over 20 times as long without fixedTree, because they must connect.
var selectionTable = [...][]rule{
	Barrier: {
		{hasWorkspace, anySize, sharedFlat}, {hasHierarchy, anySize, hierarchical},
		{minimizeMessages | upTo8Ranks, anySize, linear}, {minimizeMessages, anySize, binomial}, {0, anySize, dissemination},
	},
	Broadcast: {
		{hasWorkspace | twoRanks, 64 << 10, sharedFlat}, {twoRanks, anySize, binomial}, {hasWorkspace, anySize, sharedFlat},
		{hasHierarchy, anySize, hierarchical}, {minimizeMessages | upTo8Ranks, anySize, binomial},
		{minimizeMessages, anySize, fixedTree}, {0, 64 << 10, binomial}, {0, anySize, scatterAllgather},
	},
	Reduce: {
		{hasWorkspace | minimizeMessages | upTo32Ranks, 64 << 10, sharedFlat},
		{hasWorkspace | minimizeMessages, 16 << 10, sharedFlat}, {hasWorkspace | upTo8Ranks, 4 << 10, sharedFlat},
		{hasWorkspace, alwaysFlatSize, sharedFlat}, {hasWorkspace, anySize, sharedPartitioned}, {hasHierarchy, anySize, hierarchical},
		{twoRanks, anySize, binomial}, {minimizeMessages, anySize, binomial}, {0, 64 << 10, binomial}, {0, anySize, rabenseifner},
	},
	Allreduce: {
		{hasWorkspace | minimizeMessages | upTo8Ranks, 12 << 10, sharedFlat},
		{hasWorkspace | minimizeMessages | upTo32Ranks, 4 << 10, sharedFlat}, {hasWorkspace | upTo8Ranks, 4 << 10, sharedFlat},
		{hasWorkspace, alwaysFlatSize, sharedFlat}, {hasWorkspace, anySize, sharedPartitioned},
		{hasHierarchy, 64 << 10, hierarchical}, {hasHierarchy, anySize, multiLeader}, {twoRanks, anySize, recursiveDoubling},
		{minimizeMessages | upTo8Ranks, 4 << 10, linear}, {minimizeMessages, anySize, binomial},
		{powerOfTwo, 16 << 10, recursiveDoubling}, {0, 16 << 10, binomial}, {0, anySize, rabenseifner},
	},
	ReduceScatter: {
		{hasWorkspace, anySize, sharedFlat}, {hasHierarchy, anySize, viaAllreduce},
		{0, 16 << 10, viaAllreduce}, {0, anySize, recursiveHalving},
	},
	Scan: {
		{hasWorkspace, 4 << 10, sharedFlat}, {hasWorkspace | twoRanks, anySize, sharedPartitioned},
		{hasWorkspace | upTo8Ranks, anySize, sharedFlat}, {hasWorkspace | minimizeMessages | upTo32Ranks, anySize, sharedFlat},
		{0, anySize, recursiveDoubling},
	},
	Gather:  gatherScatterRules,
	Scatter: gatherScatterRules,
	Allgather: {
		{hasWorkspace, anySize, sharedFlat}, {hasHierarchy, anySize, hierarchical},
		{minimizeMessages | upTo8Ranks, 2 << 10, linear}, {minimizeMessages, 2 << 10, binomial}, {0, anySize, bruck},
	},
	Alltoall: {
		{hasWorkspace, anySize, sharedFlat}, {minimizeMessages | upTo32Ranks, 1 << 10, linear},
		{upTo8Ranks, anySize, pairwise}, {0, 1 << 10, bruck}, {0, anySize, pairwise},
	},
	AlltoallV:      {{hasWorkspace, anySize, sharedFlat}, {0, anySize, pairwise}},
	AlltoallSparse: {{hasWorkspace | upTo32Ranks, anySize, viaAlltoall}, {0, anySize, routedSizes}},
}

// When only one of two ranks sends, swapping staging buffers gains nothing, and the transport's ring is longer.
var gatherScatterRules = []rule{
	{hasWorkspace | twoRanks, 64 << 10, sharedFlat}, {twoRanks, anySize, linear}, {hasWorkspace, anySize, sharedFlat},
	{0, 8 << 10, binomial}, {0, anySize, linear},
}

func (c *communicator) selectAlgorithm(kind Kind, size int) algorithmName {
	available, rules := c.traits&^c.dispatcher.excludedTraits, selectionTable[kind]
	for rules[0].required&^available != 0 || size > rules[0].maxSize {
		rules = rules[1:]
	}
	return rules[0].algorithm
}

// Rule is a row of the selection table, for printing.
type Rule struct {
	Collective, When, Algorithm string
	// UpTo is in bytes, or 0 for any size.
	UpTo int
}

// Rules returns the selection table. Of a collective's rules, the first that applies is used.
func Rules() (all []Rule) {
	for kind, rules := range selectionTable {
		for _, r := range rules {
			var conditions []string
			for bit, name := range traitNames {
				if r.required>>bit&1 != 0 {
					conditions = append(conditions, name)
				}
			}
			all = append(all, Rule{Kind(kind).String(), strings.Join(conditions, ", "), string(r.algorithm), r.maxSize % anySize})
		}
	}
	return all
}
