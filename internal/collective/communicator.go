package collective

import (
	"iter"

	"github.com/weft/weft/internal/collective/algorithm"
	"github.com/weft/weft/internal/collective/shmem"
)

// communicator is a team, or one level of its hierarchy. It implements algorithm.Level by consulting the selection table.
type communicator struct {
	algorithm.Comm
	workspace  *shmem.Workspace
	traits     traits
	dispatcher *dispatcher
}

func (d *dispatcher) newCommunicator(comm algorithm.Comm) communicator {
	c := communicator{Comm: comm, traits: minimizeMessages, dispatcher: d}
	switch {
	case c.Size <= 2:
		c.traits = twoRanks | upTo8Ranks | upTo32Ranks
	case c.Size <= 8:
		c.traits |= upTo8Ranks | upTo32Ranks
	case c.Size <= 32:
		c.traits |= upTo32Ranks
	}
	if c.Size&(c.Size-1) == 0 {
		c.traits |= powerOfTwo
	}
	return c
}

// In a large team a chunk has minPartSize bytes for each rank, so that no rank's part is too short.
const minPartSize = 16 << 10

// splitVector yields the chunks in which a vector is reduced, which keeps scratch memory in a cache.
func (c *communicator) splitVector(size int) iter.Seq[algorithm.Range] {
	const minChunkSize = 1 << 20
	step := max(minChunkSize, minPartSize*c.Size)
	if c.Memory != nil {
		step = max(step, size) // deviceCall has divided it.
	}
	if size > step {
		step = max(step/c.ElementSize, 1) * c.ElementSize
	}
	return c.Split(size, step)
}

func (c *communicator) Barrier() {
	switch c.selectAlgorithm(Barrier, 0) {
	case sharedFlat:
		c.workspace.Barrier()
	case hierarchical:
		c.dispatcher.hierarchy.Barrier()
	case linear:
		c.LinearAllgather(nil, algorithm.Blocks{})
	case binomial:
		c.BinomialAllgather(nil, algorithm.Blocks{})
	default:
		c.DisseminationBarrier()
	}
}

func (c *communicator) Broadcast(buf []byte, root int) {
	switch c.selectAlgorithm(Broadcast, len(buf)) {
	case sharedFlat:
		c.workspace.Broadcast(buf, root)
	case hierarchical:
		c.dispatcher.hierarchy.Broadcast(buf, root)
	case binomial:
		c.BinomialBroadcast(buf, root)
	case fixedTree:
		c.FixedTreeBroadcast(buf, root)
	default:
		c.ScatterAllgatherBroadcast(buf, root)
	}
}

func (c *communicator) Reduce(dst, src []byte, root int) {
	reduceChunk := c.RabenseifnerReduce
	switch c.selectAlgorithm(Reduce, len(src)) {
	case sharedFlat:
		c.workspace.Reduce(dst, src, root)
		return
	case sharedPartitioned:
		c.workspace.ReducePartitioned(dst, src, root)
		return
	case hierarchical:
		reduceChunk = c.dispatcher.hierarchy.Reduce
	case binomial:
		reduceChunk = c.BinomialReduce
	}
	for chunk := range c.splitVector(len(src)) {
		if c.Rank == root {
			reduceChunk(chunk.Of(dst), chunk.Of(src), root)
			continue
		}
		partial := c.GetScratch(chunk.Size())
		reduceChunk(partial.Bytes, chunk.Of(src), root)
		partial.Release()
	}
}

func (c *communicator) Allreduce(dst, src []byte) {
	switch c.selectAlgorithm(Allreduce, len(src)) {
	case sharedFlat:
		c.workspace.Reduce(dst, src, algorithm.AllRanks)
	case sharedPartitioned:
		c.workspace.ReducePartitioned(dst, src, algorithm.AllRanks)
	case hierarchical:
		c.dispatcher.hierarchy.Allreduce(dst, src)
	case multiLeader:
		c.allreduceChunks(dst, src, c.dispatcher.hierarchy.MultiLeaderAllreduce)
	case linear:
		c.LinearAllreduce(dst, src)
	case binomial:
		c.allreduceChunks(dst, src, c.BinomialAllreduce)
	case recursiveDoubling:
		c.allreduceChunks(dst, src, c.RecursiveDoublingAllreduce)
	default:
		c.allreduceChunks(dst, src, c.RabenseifnerAllreduce)
	}
}

func (c *communicator) allreduceChunks(dst, src []byte, allreduce func(dst, src []byte)) {
	for chunk := range c.splitVector(len(src)) {
		allreduce(chunk.Of(dst), chunk.Of(src))
	}
}

func (c *communicator) ReduceScatter(dst, src []byte, b algorithm.Blocks) {
	selected := c.selectAlgorithm(ReduceScatter, len(src))
	if selected == sharedFlat {
		c.workspace.ReduceScatter(dst, src, b)
		return
	}
	work := c.GetScratch(len(src))
	defer work.Release()
	if selected == recursiveHalving {
		c.RecursiveHalvingReduceScatter(dst, src, work.Bytes, b)
		return
	}
	c.Allreduce(work.Bytes, src)
	if c.Err == nil {
		c.Copy(dst, b.At(c.Rank).Of(work.Bytes))
	}
}

// scan combines the first operandCount ranks: c.Rank of them, or one more if it is inclusive.
func (c *communicator) scan(dst, src []byte, operandCount int) {
	inclusive := operandCount > c.Rank
	switch selected := c.selectAlgorithm(Scan, len(src)); {
	case selected == recursiveDoubling:
		for chunk := range c.splitVector(len(src)) {
			c.RecursiveDoublingScan(chunk.Of(dst), chunk.Of(src), inclusive)
		}
	case selected == sharedPartitioned && inclusive:
		c.workspace.ReducePartitioned(dst, src, 1)
		if c.Rank == 0 {
			c.Copy(dst, src)
		}
	default:
		c.workspace.Scan(dst, src, operandCount)
	}
}

func (c *communicator) Gather(dst, src []byte, b algorithm.Blocks, root int) {
	if c.Rank == root {
		c.Copy(b.At(root).Of(dst), src)
	}
	switch c.selectAlgorithm(Gather, b.MaxSize) {
	case sharedFlat:
		c.workspace.Gather(dst, src, b, root)
	case binomial:
		c.BinomialGather(dst, src, b, root)
	default:
		c.LinearGather(dst, src, b, root)
	}
}

func (c *communicator) scatter(dst, src []byte, b algorithm.Blocks, root int) {
	switch c.selectAlgorithm(Scatter, b.MaxSize) {
	case sharedFlat:
		c.workspace.Scatter(dst, src, b, root)
	case binomial:
		c.BinomialScatter(dst, src, b, root)
	default:
		c.LinearScatter(dst, src, b, root)
	}
	if c.Rank == root {
		c.Copy(dst, b.At(root).Of(src))
	}
}

func (c *communicator) Allgather(dst, src []byte, b algorithm.Blocks) {
	selected := c.selectAlgorithm(Allgather, b.MaxSize)
	if selected != sharedFlat {
		c.Copy(b.At(c.Rank).Of(dst), src)
	}
	switch selected {
	case sharedFlat:
		c.workspace.Gather(dst, src, b, algorithm.AllRanks)
	case hierarchical:
		c.dispatcher.hierarchy.Allgather(dst, src, b)
	case linear:
		c.LinearAllgather(dst, b)
	case binomial:
		c.BinomialAllgather(dst, b)
	default:
		c.BruckAllgather(dst, b, algorithm.AllRanks)
	}
}

func (c *communicator) alltoall(dst, src []byte, b algorithm.Blocks) {
	switch c.selectAlgorithm(Alltoall, b.MaxSize) {
	case sharedFlat:
		c.workspace.Alltoall(dst, src, b.MaxSize)
	case linear:
		c.LinearAlltoall(dst, src, b)
	case bruck:
		c.BruckAlltoall(dst, src, b)
	default:
		c.PairwiseAlltoall(dst, src, b, b)
	}
}
