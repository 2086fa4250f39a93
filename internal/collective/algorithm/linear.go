package algorithm

// In the linear (flat) algorithms one rank exchanges a message with each of the others. Gather and scatter take n-1
// steps and (n-1)B bytes at the root, as does the pairwise alltoall at every rank. The other collectives gather at
// rank 0, which then replies: 2(n-1) steps. That suits oversubscribed ranks, where each level of a tree waits for a CPU.

// windowSize is the maximum number of sends, and of receives, that a rank has in flight.
const windowSize = 32

// LinearGather gathers every block but the root's own.
func (c *Comm) LinearGather(dst, src []byte, b Blocks, root int) {
	if c.Rank == root {
		c.transferEachBlock(c.startReceive, dst, b)
	} else {
		c.send(root, src)
	}
}

// LinearScatter scatters every block but the root's own.
func (c *Comm) LinearScatter(dst, src []byte, b Blocks, root int) {
	if c.Rank == root {
		c.transferEachBlock(c.startSend, src, b)
	} else {
		c.receive(root, dst)
	}
}

func (c *Comm) transferEachBlock(start func(rank int, block []byte), buf []byte, b Blocks) {
	for distance := 1; distance < c.Size; distance++ {
		start(c.RankAt(distance), b.At(c.RankAt(distance)).Of(buf))
		if distance%windowSize == 0 || distance == c.Size-1 {
			c.WaitAll()
		}
	}
}

// PairwiseAlltoall sends to the rank at each distance and receives from the opposite one, windowSize distances at a time.
func (c *Comm) PairwiseAlltoall(dst, src []byte, dstBlocks, srcBlocks Blocks) {
	for first := 0; first < c.Size; first += windowSize {
		for distance := max(first, 1); distance < min(first+windowSize, c.Size); distance++ {
			c.startReceive(c.RankAt(-distance), dstBlocks.At(c.RankAt(-distance)).Of(dst))
			c.startSend(c.RankAt(distance), srcBlocks.At(c.RankAt(distance)).Of(src))
		}
		if first == 0 {
			c.Copy(dstBlocks.At(c.Rank).Of(dst), srcBlocks.At(c.Rank).Of(src))
		}
		c.WaitAll()
	}
}

// LinearAllgather requires that this rank's block is already in dst.
func (c *Comm) LinearAllgather(dst []byte, b Blocks) {
	if c.Rank != 0 {
		c.send(0, b.At(c.Rank).Of(dst))
		c.receive(0, dst)
		return
	}
	for rank := 1; rank < c.Size; rank++ {
		c.receive(rank, b.At(rank).Of(dst))
	}
	c.transferEachBlock(func(rank int, _ []byte) { c.startSend(rank, dst) }, dst, b)
}

// LinearAllreduce has rank 0 combine all the vectors.
func (c *Comm) LinearAllreduce(dst, src []byte) {
	c.transformAtRankZero(dst, src, false, func(matrix []byte, rows Blocks) {
		ForEachTreePair(c.Size, func(left, right int) {
			c.Combine(rows.At(left).Of(matrix), rows.At(left).Of(matrix), rows.At(right).Of(matrix))
		})
	})
}

// LinearAlltoall has rank 0 transpose the matrix of all blocks.
func (c *Comm) LinearAlltoall(dst, src []byte, b Blocks) {
	c.transformAtRankZero(dst, src, true, func(matrix []byte, rows Blocks) {
		scratch := b.At(0).Of(dst)
		for from := range c.Size {
			for to := range from {
				lower, upper := b.At(to).Of(rows.At(from).Of(matrix)), b.At(from).Of(rows.At(to).Of(matrix))
				c.Copy(scratch, lower)
				c.Copy(lower, upper)
				c.Copy(upper, scratch)
			}
		}
	})
}

// transformAtRankZero gathers each src as a row of a matrix, and calls transform.
// It replies to each rank with its own row if perRank is set, and otherwise with row 0.
func (c *Comm) transformAtRankZero(dst, src []byte, perRank bool, transform func(matrix []byte, rows Blocks)) {
	if c.Rank != 0 {
		c.send(0, src)
		c.receive(0, dst)
		return
	}
	matrix, rows := c.GetScratch(c.Size*len(src)), EqualBlocks(len(src), c.Size)
	defer matrix.Release()
	c.Copy(matrix.Bytes, src)
	for rank := 1; rank < c.Size; rank++ {
		c.receive(rank, rows.At(rank).Of(matrix.Bytes))
	}
	transform(matrix.Bytes, rows)
	c.transferEachBlock(func(rank int, row []byte) {
		if !perRank {
			row = rows.At(0).Of(matrix.Bytes)
		}
		c.startSend(rank, row)
	}, matrix.Bytes, rows)
	if c.Err == nil {
		c.Copy(dst, matrix.Bytes)
	}
}
