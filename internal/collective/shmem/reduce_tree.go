package shmem

import "github.com/weft/weft/internal/collective/algorithm"

// A short reduction is part of the tree barrier. The order of combination is that of the binomial tree over the ranks, whatever the
// barrier's tree is: a leader only combines those nodes of the binomial tree whose ranks all lie in its subtree, and stages
// them as partial results. The roots combine the rest, and the result travels down with the release.

// A rank stages vectors in these slots. It has few enough partial results for vectors of one word to stay inline.
const operandSlot, resultSlot, firstPartialSlot, maxSlotCount = 0, 1, 2, maxInlineSize / 8

// stagedVector is the combination of some consecutive ranks, and where it is staged.
type stagedVector struct {
	ranks       algorithm.Range
	owner, slot int
}

// combination is a node of the binomial tree, as inputs that cover its ranks.
type combination struct {
	inputs []stagedVector
	// operands has an entry for each rank. It is nil unless an input starts at that rank.
	operands [][]byte
}

// reductionPlan is one rank's part in short reductions.
type reductionPlan struct {
	// slotCount is the most slots that any rank uses.
	slotCount int
	// partials are what this rank stages from firstPartialSlot on.
	partials []combination
	// prefixes has the combination of the first k ranks, for each k that this rank may need.
	prefixes map[int]*combination
}

// reductionPlanner assigns the nodes of the binomial tree to ranks.
type reductionPlanner struct {
	tree     *tree
	staged   map[algorithm.Range]stagedVector
	partials [][]algorithm.Range
}

func planReduction(t *tree, rank int) reductionPlan {
	size := len(t.parents)
	p := reductionPlanner{t, map[algorithm.Range]stagedVector{}, make([][]algorithm.Range, size)}
	p.assignPartials(algorithm.NewRange(0, size))
	plan := reductionPlan{prefixes: map[int]*combination{}}
	for _, partials := range p.partials {
		plan.slotCount = max(plan.slotCount, firstPartialSlot+len(partials))
	}
	for _, ranks := range p.partials[rank] {
		left, right := splitRanks(ranks)
		inputs := p.appendInputs(p.appendInputs(nil, left), right)
		plan.partials = append(plan.partials, combination{inputs, make([][]byte, ranks.Size())})
	}
	for _, count := range []int{max(rank, 1), rank + 1, size} {
		plan.prefixes[count] = &combination{p.appendInputs(nil, algorithm.NewRange(0, count)), make([][]byte, count)}
	}
	return plan
}

// splitRanks returns the children of a node of the binomial tree.
func splitRanks(ranks algorithm.Range) (left, right algorithm.Range) {
	middle := ranks.Start + algorithm.FloorPowerOfTwo(ranks.Size()-1)
	return algorithm.Range{Start: ranks.Start, End: middle}, algorithm.Range{Start: middle, End: ranks.End}
}

// assignPartials returns the lowest common ancestor of ranks. It stages each half that has a lower one there.
func (p *reductionPlanner) assignPartials(ranks algorithm.Range) (ancestor int) {
	if ranks.Size() == 1 {
		return ranks.Start
	}
	left, right := splitRanks(ranks)
	owners := [...]int{p.assignPartials(left), p.assignPartials(right)}
	ancestor = p.tree.findCommonAncestor(owners[0], owners[1])
	for i, half := range [...]algorithm.Range{left, right} {
		if owners[i] == ancestor || half.Size() == 1 {
			continue
		}
		if slot := firstPartialSlot + len(p.partials[owners[i]]); slot < maxSlotCount {
			p.staged[half] = stagedVector{half, owners[i], slot}
			p.partials[owners[i]] = append(p.partials[owners[i]], half)
		}
	}
	return ancestor
}

// appendInputs appends the fewest staged vectors that cover ranks.
func (p *reductionPlanner) appendInputs(inputs []stagedVector, ranks algorithm.Range) []stagedVector {
	if ranks.Size() == 1 {
		return append(inputs, stagedVector{ranks, ranks.Start, operandSlot})
	}
	if partial, found := p.staged[ranks]; found {
		return append(inputs, partial)
	}
	left, right := splitRanks(ranks)
	return p.appendInputs(p.appendInputs(inputs, left), right)
}

func (w *Workspace) fitsTree(src []byte) bool {
	return w.tree != nil && len(src) <= StagingSize/maxSlotCount&^7
}

// beginTreeRound stages src for allreduceInTree or scanInTree. It reports whether the call can go on.
func (w *Workspace) beginTreeRound(src []byte) bool {
	if !w.beginRound(w.plan.slotCount * roundUpToWords(len(src))) {
		return false
	}
	w.copyIn(w.getVector(w.rank, operandSlot, len(src)), src)
	w.SetFlag()
	return true
}

func roundUpToWords(size int) int { return (size + 7) &^ 7 }

func (w *Workspace) getVector(rank, slot, size int) []byte {
	offset := slot * roundUpToWords(size)
	return w.getStaging(rank, offset+size)[offset:]
}

func (w *Workspace) combineInputs(dst []byte, c *combination) {
	for _, input := range c.inputs {
		c.operands[input.ranks.Start-c.inputs[0].ranks.Start] = w.getVector(input.owner, input.slot, len(dst))
	}
	w.combineOperands(dst, c.operands)
}

// stagePartials is the tree barrier up to its release, in which each leader stages its partial results of size bytes.
func (w *Workspace) stagePartials(size int) bool {
	if !w.waitForSubtrees(w.tree.children[w.rank], w.round) {
		return false
	}
	for i := range w.plan.partials {
		w.combineInputs(w.getVector(w.rank, firstPartialSlot+i, size), &w.plan.partials[i])
	}
	return w.Err == nil && w.waitForOtherSubtrees(w.round)
}

func (w *Workspace) allreduceInTree(dst []byte) {
	if !w.stagePartials(len(dst)) {
		return
	}
	result := dst
	if len(w.tree.children[w.rank]) > 0 {
		result = w.getVector(w.rank, resultSlot, len(dst))
	}
	if parent := w.tree.parents[w.rank]; parent != noRank {
		algorithm.Copy(result, w.getVector(parent, resultSlot, len(dst)))
	} else {
		w.combineInputs(result, w.plan.prefixes[w.size])
	}
	if w.Err == nil {
		w.releaseSubtree(w.round)
		algorithm.CopyIfDistinct(dst, result)
	}
}

func (w *Workspace) scanInTree(dst []byte, size, operandCount int) {
	if !w.stagePartials(size) {
		return
	}
	w.releaseSubtree(w.round)
	if operandCount > 0 {
		w.combineInputs(dst, w.plan.prefixes[operandCount])
	}
}
