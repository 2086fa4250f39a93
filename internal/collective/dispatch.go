package collective

import (
	"github.com/weft/weft/internal/arith"
	"github.com/weft/weft/internal/collective/algorithm"
	"github.com/weft/weft/internal/collective/shmem"
	"github.com/weft/weft/internal/memory"
)

// dispatcher turns a Call on host memory into a collective of the team's communicator. It does not use the engine.
type dispatcher struct {
	algorithm.State
	// all is the whole team. levels has that, then the levels of hierarchy if there is one. local may have a workspace.
	all            communicator
	levels         []*communicator
	local          *communicator
	hierarchy      *algorithm.Hierarchy
	oversubscribed bool
	// hostCount is 0 until the team has its locations.
	hostCount, ownHost int
	// excludedTraits are those that the current call cannot use.
	excludedTraits traits
	// These are scratch space for the blocks of a call.
	offsets, srcOffsets []int
}

func (d *dispatcher) init(network algorithm.Network, buffers *memory.Pool, rank, size int) {
	d.State = algorithm.State{Network: network, Buffers: buffers}
	d.all = d.newCommunicator(algorithm.Comm{State: &d.State, Rank: rank, Size: size})
	d.levels, d.local = []*communicator{&d.all}, &d.all
}

// tryDispatchShort runs the commonest short calls on the team's workspace, without the selection table.
func (d *dispatcher) tryDispatchShort(w *shmem.Workspace, c *Call) bool {
	size := c.Count * c.ElementSize
	switch {
	case c.Kind == Allreduce && c.Combine == nil && isShortAllreduce(c.Dst, c.Src):
		d.Function, d.UserFunction, d.ElementSize = c.Function, nil, c.ElementSize
		w.Reduce(c.Dst, c.Src, algorithm.AllRanks)
	case size > shmem.ShortSize || memory.Overlap(c.Dst, c.Src):
		return false
	case c.Kind == Broadcast:
		w.Broadcast(c.Dst, c.Root)
	case c.Kind == Allgather:
		w.AllgatherShort(c.Dst, c.Src)
	case c.Kind == Alltoall && shmem.IsShortAlltoall(c.Src, size):
		w.AlltoallShort(c.Dst, c.Src, size)
	default:
		return false
	}
	return true
}

// isShortAllreduce reports whether the call is flat in any workspace, and is in place or has no overlap.
func isShortAllreduce(dst, src []byte) bool {
	return len(src) <= alwaysFlatSize && (!memory.Overlap(dst, src) || &dst[0] == &src[0])
}

func (d *dispatcher) dispatch(c *Call) {
	switch {
	case c.Kind == Close: // It consists of its checkpoint.
	case c.Kind == Barrier:
		d.all.Barrier()
	case c.Kind == Broadcast:
		d.all.Broadcast(c.Dst, c.Root)
	case memory.Overlap(c.Dst, c.Src) && !d.isInPlace(c):
		scratch, copied := d.GetScratch(len(c.Src)), *c
		defer scratch.Release()
		copied.Src = scratch.Bytes
		d.Copy(copied.Src, c.Src)
		d.dispatch(&copied)
	case c.Kind.Reduces():
		d.dispatchReduction(c)
	case c.Kind == Gather || c.Kind == GatherV:
		d.all.Gather(c.Dst, c.Src, d.getBlocks(c), c.Root)
	case c.Kind == Scatter || c.Kind == ScatterV:
		d.all.scatter(c.Dst, c.Src, d.getBlocks(c), c.Root)
	case c.Kind == Alltoall:
		d.all.alltoall(c.Dst, c.Src, d.getBlocks(c))
	case c.Kind == AlltoallV && d.all.selectAlgorithm(AlltoallV, 0) == sharedFlat:
		d.all.workspace.AlltoallV(c.Dst, c.Src, d.getBlocks(c), computeBlocks(&d.srcOffsets, c.SrcCounts, c.ElementSize))
	case c.Kind == AlltoallV:
		d.all.PairwiseAlltoall(c.Dst, c.Src, d.getBlocks(c), computeBlocks(&d.srcOffsets, c.SrcCounts, c.ElementSize))
	default:
		d.all.Allgather(c.Dst, c.Src, d.getBlocks(c))
	}
}

func (d *dispatcher) dispatchReduction(c *Call) {
	d.Function, d.UserFunction, d.ElementSize = c.Function, c.Combine, c.ElementSize
	if c.Combine != nil && d.hierarchy != nil && !d.hierarchy.Contiguous {
		d.excludedTraits |= hasHierarchy // A user-defined operator may not commute.
	}
	if c.Combine != nil && c.ElementSize > shmem.MaxElementSize(d.local.Size) {
		d.excludedTraits |= hasWorkspace
	}
	operandCount := d.all.Size
	switch c.Kind {
	case Allreduce:
		d.all.Allreduce(c.Dst, c.Src)
	case Reduce:
		d.all.Reduce(c.Dst, c.Src, c.Root)
	case Scan:
		operandCount = d.all.Rank + 1
		d.all.scan(c.Dst, c.Src, operandCount)
	case ExclusiveScan:
		operandCount = d.all.Rank
		d.all.scan(c.Dst, c.Src, operandCount)
	default:
		d.all.ReduceScatter(c.Dst, c.Src, d.getBlocks(c))
	}
	d.excludedTraits = 0
	// A logical operator gives 1 or 0 even for a single operand.
	if operandCount == 1 && c.Function.Op() >= arith.LogicalAnd && d.Err == nil {
		d.Function = arith.LogicalOr.On(c.Function.Type())
		d.Combine(c.Dst, c.Dst, c.Dst)
	}
}

func (d *dispatcher) getBlocks(c *Call) algorithm.Blocks {
	if c.Counts != nil {
		return computeBlocks(&d.offsets, c.Counts, c.ElementSize)
	}
	return algorithm.EqualBlocks(c.Count*c.ElementSize, d.all.Size)
}

func computeBlocks(offsets *[]int, counts []int, elementSize int) algorithm.Blocks {
	*offsets = append((*offsets)[:0], 0)
	for i, count := range counts {
		*offsets = append(*offsets, (*offsets)[i]+count*elementSize)
	}
	return algorithm.BlocksAt(*offsets)
}

// isInPlace reports whether c.Dst and c.Src, which overlap, do so in the way that the algorithms support.
func (d *dispatcher) isInPlace(c *Call) bool {
	switch c.Kind {
	case Reduce, Allreduce, Scan, ExclusiveScan:
		return &c.Dst[0] == &c.Src[0]
	case Alltoall, AlltoallV:
		return false
	case ReduceScatter, ReduceScatterV, Scatter, ScatterV:
		return &c.Dst[0] == &c.Src[d.getBlocks(c).Start(d.all.Rank)]
	}
	return &c.Src[0] == &c.Dst[d.getBlocks(c).Start(d.all.Rank)]
}
