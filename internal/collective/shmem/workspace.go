// Package shmem has the collectives among ranks that share a memory region, the workspace.
//
// A collective is a series of rounds. In each, a rank may write its own staging buffer, sets its flag to the call's
// tag, and then reads the staging buffers of the ranks whose flags it has seen. A flag also says that its rank has
// finished reading earlier rounds, which is what allows flags and staging buffers to be reused.
package shmem

import (
	"sync/atomic"

	"github.com/weft/weft/internal/cacheline"
	"github.com/weft/weft/internal/collective/algorithm"
	"github.com/weft/weft/internal/engine"
	"github.com/weft/weft/internal/memory"
	"github.com/weft/weft/internal/topology"
)

const (
	// MaxRanks is the most ranks for which a staging buffer has a cache line each.
	MaxRanks = StagingSize / 64
	allRanks = algorithm.AllRanks
	// StagingSize is the most that a rank can write in a round, and flatChunkSize what it writes in a pipelined one without a tree.
	StagingSize, flatChunkSize = 128 << 10, 64 << 10
	// phaseBit is the bit of a flag that flips each time its row is used. No collective's tag has it.
	phaseBit = engine.OutOfBand
	// maxInlineSize is the capacity of a flag that has a cache line to itself.
	maxInlineSize = 48
)

// Team is what a workspace needs from the engine, to sleep, to fail or to map memory. Its ranks are those of the team.
type Team interface {
	Yield() bool
	// WaitUntil calls condition with the engine lock held, under which CollectiveErr and MemberErr may be called.
	WaitUntil(sleeper engine.Sleeper, condition func() bool) error
	CollectiveErr() error
	MemberErr(rank int) error
	WakeMember(rank int)
	// WaitForRevocation waits briefly for another rank to report why the call fails.
	WaitForRevocation()
	ExplainTagMismatch(expected uint64, rank int, actual uint64) error
	ExplainLengthMismatch(rank, expected, actual int) error
	// ExportBuffer returns the key 0 if buf is not in shareable memory, and MapSegment nil if it fails.
	ExportBuffer(buf []byte) (key, offset uint64)
	MapSegment(rank int, key uint64) *memory.Mapping
}

// wakeupState is where a rank tells the others when to wake it.
type wakeupState struct {
	// sleepReason is nonzero while it sleeps: sleepingInBarrier, or 1 more than the rank that it waits for.
	sleepReason atomic.Int32
	// hasSleepers is set when a sleeping rank needs this rank's next flag. revoked is written before closed.
	hasSleepers, closed, revoked atomic.Bool
	_                            [112]byte
}

// Workspace is one rank's view of the shared region.
type Workspace struct {
	*algorithm.State
	Layout
	// Every rank has set the same flags as this one up to completedRound. With a tree, that is equal on all ranks.
	round, completedRound uint64
	// row has the flags of this round, and expectedFlag is this rank's value.
	row, firstRow              flagRow
	expectedFlag               uint64
	rank, chunkSize, spinCount int
	// tree is nil if the barrier is flat.
	tree            *tree
	wakeup          *wakeupState
	wakeupNeighbors []*wakeupState
	// Rounds fill one of a rank's staging buffers, then the other. offset is that of this round in the two, or -1 if inline.
	offset, bufferIndex, bufferUsed int
	lastRoundOfBuffer               [2]uint64
	// swappedOffsets has the offsets at which two ranks have each other's buffer. swapped is 1 if offset is among them.
	swappedOffsets, swapped int
	// rotations has, for each bufferIndex and slot index, the distance of a slot from its writer's staging buffer.
	rotations [2][]int

	wakeups []*wakeupState
	staging []byte
	copier  cacheline.AdaptiveCopier
	// roundBeforeCall and nonTemporal are set by BeginCall.
	roundBeforeCall uint64
	nonTemporal     bool
	// operands, keys and descriptors have an entry for each rank, and partials a tile for each level of the tree.
	operands    [][]byte
	keys        []uint64
	descriptors []blockDescriptor
	partials    []byte
	// mappings keeps the other ranks' buffers mapped while operands points into them.
	mappings []*memory.Mapping

	plan      reductionPlan
	groupSize int
	// gatheredRound is the latest round in which this rank, as the root of a call, has read every rank's flag.
	gatheredRound uint64

	wait waitState
	// pollFunc is the method value of pollWait, which would otherwise be allocated for each wait.
	pollFunc func() bool
	comm     algorithm.Comm
	team     Team
}

// New returns the workspace of comm in region, which was zero at first. If the layout has a tree,
// domains has that of each rank. They must be equal on all ranks, whereas maySpin is about this rank alone.
func New(comm algorithm.Comm, team Team, layout Layout, region []byte, domains []topology.Domain, maySpin bool) *Workspace {
	w := &Workspace{
		State: comm.State, Layout: layout, comm: comm, rank: comm.Rank, team: team,
		chunkSize: flatChunkSize, groupSize: comm.Size, spinCount: valueIf(maySpin, maxSpinCount),
		operands: make([][]byte, comm.Size), keys: make([]uint64, comm.Size), descriptors: make([]blockDescriptor, comm.Size),
		rotations: [2][]int{make([]int, comm.Size), make([]int, comm.Size)},
	}
	if layout.HasTree() {
		w.tree, w.chunkSize, w.groupSize = buildTree(domains), StagingSize, chooseGroupSize(domains)
		w.plan = planReduction(w.tree, w.rank)
	}
	w.divideRegion(region)
	w.round, w.completedRound = w.rowCount-1, w.rowCount-1
	w.wakeup = w.wakeups[w.rank]
	w.pollFunc = w.pollWait
	for _, rank := range listWakeupNeighbors(w.rank) {
		if uint(rank) < uint(w.size) {
			w.wakeupNeighbors = append(w.wakeupNeighbors, w.wakeups[rank])
		}
	}
	return w
}

// MaxElementSize returns the size of the largest element that size ranks can reduce in a workspace.
func MaxElementSize(size int) int { return StagingSize / (size + 1) }

// BeginCall precedes a call that may be long. If rootOnly is not set, every rank gets resultSize bytes.
func (w *Workspace) BeginCall(resultSize int, rootOnly bool) {
	const minResultSize, minTotalSize = 1 << 20, 16 << 20 // Results this long stay in no cache.
	w.roundBeforeCall = w.round
	w.nonTemporal = resultSize > minResultSize && (resultSize >= minTotalSize || !rootOnly && resultSize*w.size >= minTotalSize)
}

// Round returns a number that changes with each call that uses the workspace.
func (w *Workspace) Round() uint64 { return w.round }

// beginRound begins a round in which a rank may write size bytes. It reports whether the call can go on.
func (w *Workspace) beginRound(size int) bool {
	if w.Err != nil {
		return false
	}
	w.AdvanceRound()
	return size <= w.inlineSize && w.completedRound+1 == w.round || w.reserveStaging(size)
}

// AdvanceRound begins a round that needs no staging buffer. It reads only Tag from the State.
func (w *Workspace) AdvanceRound() {
	w.round++
	w.row, w.offset, w.expectedFlag = w.getRow(w.round), -1, w.Tag
	if w.round&w.rowCount != 0 {
		w.expectedFlag |= phaseBit
	}
}

// reserveStaging sets w.offset, and waits until the other ranks have read what this round will overwrite.
func (w *Workspace) reserveStaging(size int) bool {
	// Ranks that have set their flag for this round have completed the one whose row is reused next.
	requiredRound := w.round - w.rowCount/2
	switch {
	case size <= w.inlineSize:
	case w.size == 2:
		// Two ranks swap buffers after each round, separately for each power-of-two size, so that each writes the
		// cache lines that it has just read. Without that, an allreduce of 64 KiB or 1 MiB takes 20% longer.
		w.offset = 2 * algorithm.FloorPowerOfTwo(max(size, 64)-1)
		w.swappedOffsets ^= w.offset
		w.swapped = valueIf(w.swappedOffsets&w.offset != 0, 1)
	default:
		// Switching as soon as that costs no wait keeps short rounds in the cache.
		if w.bufferUsed+size > StagingSize || w.lastRoundOfBuffer[1-w.bufferIndex] < requiredRound {
			w.bufferIndex, w.bufferUsed = 1-w.bufferIndex, 0
			requiredRound = max(requiredRound, w.lastRoundOfBuffer[w.bufferIndex]+1)
		}
		w.offset = w.bufferIndex*StagingSize + w.bufferUsed
		w.lastRoundOfBuffer[w.bufferIndex] = w.round
		w.bufferUsed += (size + 63) &^ 63
	}
	if w.tree == nil {
		w.waitThroughRound(requiredRound, false)
	} else if w.completedRound < requiredRound {
		w.runTreeBarrier(w.round - 1)
	}
	return w.Err == nil
}

// getStaging returns the first size bytes that rank writes in this round.
// After SetFlag, this rank's own may already have been swapped and overwritten.
func (w *Workspace) getStaging(rank, size int) []byte {
	if w.offset < 0 {
		return w.row.at(rank).inline[:size]
	}
	return w.getStagingAt(rank^w.swapped, w.offset)[:size]
}

// getStagingAt returns a rank's staging buffers from offset on.
func (w *Workspace) getStagingAt(rank, offset int) []byte {
	return w.staging[rank*2*StagingSize+offset:]
}

// copyIn copies to a staging buffer.
func (w *Workspace) copyIn(staging, src []byte) {
	const maxVectorCopySize = 1 << 10 // Up to here, REP MOVSB costs more to start than it saves.
	switch {
	case len(src) <= maxVectorCopySize:
		cacheline.CopyShort(staging, src)
	case len(src) < cacheline.SampleSize:
		cacheline.Copy(staging, src)
	default:
		w.copier.Copy(staging, src)
	}
}

// copyOut copies to the caller's buffer.
func (w *Workspace) copyOut(dst, src []byte) {
	if w.nonTemporal && len(src) >= tileSize {
		cacheline.CopyNonTemporal(dst, src)
	} else {
		algorithm.Copy(dst, src)
	}
}

func valueIf(condition bool, value int) int {
	if condition {
		return value
	}
	return 0
}
