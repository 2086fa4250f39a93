package launch

import "slices"

// rankBatch describes ranks that start together on one host.
type rankBatch struct {
	Slots []rankSlot
	// LocalSize is the number of ranks that share the host, and TeamSize that of their world team.
	LocalSize, TeamSize int
}

// rankSlot describes one process. Rank is its job rank, which differs from its Index in the team if it is a newcomer.
type rankSlot struct {
	Rank, Index, LocalRank, ProgramIndex int
}

// newFirstBatch describes ranks, which are all that one host starts the job with.
func (s Spec) newFirstBatch(ranks []int) rankBatch {
	batch := rankBatch{LocalSize: len(ranks), TeamSize: s.countRanks()}
	for localRank, rank := range ranks {
		batch.Slots = append(batch.Slots, rankSlot{rank, rank, localRank, s.getProgramIndex(rank)})
	}
	return batch
}

func (b rankBatch) runsProgram(index int) bool {
	return slices.ContainsFunc(b.Slots, func(slot rankSlot) bool { return slot.ProgramIndex == index })
}
