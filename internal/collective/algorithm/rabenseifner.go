package algorithm

// Rabenseifner's algorithm is a reduce-scatter by recursive halving, then an allgather (or gather) by recursive
// doubling. For n a power of two, allreduce takes 2L steps and 2V(n-1)/n bytes, which is optimal.
//
// Any other n is split into binary blocks: groups of ranks whose sizes are decreasing powers of two. Each group halves
// by itself, combines the result of the later groups, and sends its own to the previous one: up to 3L steps and 4V bytes.
// Either way, each of the first 2^k ranks, the owners, ends the halving with one part of the result.

// RabenseifnerAllreduce requires that dst is src or does not overlap it.
func (c *Comm) RabenseifnerAllreduce(dst, src []byte) {
	c.reduceByHalving(dst, src)
	ownerCount := FloorPowerOfTwo(c.Size)
	for bit := ownerCount / 2; bit > 0 && c.Rank < ownerCount; bit /= 2 {
		partner := c.Rank ^ bit
		c.sendReceive(partner, c.findPart(dst, c.Rank, 2*bit).Of(dst), partner, c.findPart(dst, partner, 2*bit).Of(dst))
	}
	if owner := c.Rank % ownerCount; owner+ownerCount < c.Size {
		c.transfer(dst, owner, owner+ownerCount)
	}
}

// RabenseifnerReduce needs a dst on every rank, for its partial result.
func (c *Comm) RabenseifnerReduce(dst, src []byte, root int) {
	c.reduceByHalving(dst, src)
	ownerCount := FloorPowerOfTwo(c.Size)
	gatherRoot := root % ownerCount
	for bit := ownerCount / 2; bit > 0 && c.Rank < ownerCount; bit /= 2 {
		partner := c.Rank ^ bit
		if (c.Rank^gatherRoot)&bit != 0 {
			c.send(partner, c.findPart(dst, c.Rank, 2*bit).Of(dst))
			break
		}
		c.receive(partner, c.findPart(dst, partner, 2*bit).Of(dst))
	}
	c.transfer(dst, gatherRoot, root)
}

// RecursiveHalvingReduceScatter has each owner send its part to the ranks whose blocks overlap it. work is as long as src.
func (c *Comm) RecursiveHalvingReduceScatter(dst, src, work []byte, b Blocks) {
	if c.Size == 2 { // The halves are the blocks, however unequal, so no part has to be sent on.
		partner := 1 - c.Rank
		c.exchangeAndCombine(partner, b.At(partner).Of(src), dst, b.At(c.Rank).Of(src), work[:len(dst)])
		return
	}
	c.reduceByHalving(work, src)
	if ownerCount := FloorPowerOfTwo(c.Size); c.Rank < ownerCount {
		part := c.findPart(work, c.Rank, ownerCount)
		for rank := range c.Size {
			if overlap := part.Intersect(b.At(rank)); overlap.Size() > 0 && rank != c.Rank {
				c.startSend(rank, overlap.Of(work))
			}
		}
	}
	c.receiveParts(dst, work, b.At(c.Rank), Range{0, len(work)}, 0, 1)
	c.WaitAll()
}

// receiveParts fills the overlap of block and parts, which covers the owners whose ranks are index modulo bit.
func (c *Comm) receiveParts(dst, work []byte, block, parts Range, index, bit int) {
	switch overlap := parts.Intersect(block); {
	case overlap.Size() == 0 || c.Err != nil:
	case 2*bit <= c.Size:
		lower, upper := c.halveRange(parts, index, bit)
		c.receiveParts(dst, work, block, lower, index, 2*bit)
		c.receiveParts(dst, work, block, upper, index+bit, 2*bit)
	case index == c.Rank:
		c.Copy(overlap.RelativeTo(block.Start).Of(dst), overlap.Of(work))
	default:
		c.receive(index, overlap.RelativeTo(block.Start).Of(dst))
	}
}

// halveRange returns the half of r that the rank with that index keeps in the step for bit, and the half that it sends.
func (c *Comm) halveRange(r Range, index, bit int) (kept, sent Range) {
	middle := r.Start + r.Size()/c.ElementSize/2*c.ElementSize
	if index&bit != 0 {
		return Range{middle, r.End}, Range{r.Start, middle}
	}
	return Range{r.Start, middle}, Range{middle, r.End}
}

// findPart returns the part of vector that belongs to one of ownerCount owners.
func (c *Comm) findPart(vector []byte, index, ownerCount int) Range {
	part := Range{0, len(vector)}
	for bit := 1; bit < ownerCount; bit *= 2 {
		part, _ = c.halveRange(part, index, bit)
	}
	return part
}

// reduceByHalving leaves each owner's part of the result at its offset in dst, which may be src.
func (c *Comm) reduceByHalving(dst, src []byte) {
	scratch := c.GetScratch(len(src))
	defer scratch.Release()
	first, groupSize := 0, FloorPowerOfTwo(c.Size)
	for c.Rank >= first+groupSize {
		first += groupSize
		groupSize = FloorPowerOfTwo(c.Size - first)
	}
	index, part := c.Rank-first, Range{0, len(src)}
	for bit := 1; bit < groupSize; bit *= 2 {
		kept, sent := c.halveRange(part, index, bit)
		c.exchangeAndCombine(c.Rank^bit, sent.Of(src), kept.Of(dst), kept.Of(src), scratch.Bytes[:kept.Size()])
		part, src = kept, dst
	}
	if first+groupSize < c.Size {
		c.receiveFromNextGroup(scratch.Bytes, first, groupSize)
		c.Combine(part.Of(dst), part.Of(src), part.Of(scratch.Bytes))
		src = dst
	}
	if first > 0 {
		c.send(first&(first-1)+index, part.Of(src))
	} else {
		c.Copy(part.Of(dst), part.Of(src))
	}
}

// receiveFromNextGroup gets this rank's part of the later groups' result.
// The next group is smaller, so its parts are halved further on their way down a tree.
func (c *Comm) receiveFromNextGroup(dst []byte, first, groupSize int) {
	index := c.Rank - first
	ownerCount, from := FloorPowerOfTwo(c.Size-first-groupSize), c.Rank+groupSize
	if index >= ownerCount {
		ownerCount, from = 2*FloorPowerOfTwo(index), c.Rank-FloorPowerOfTwo(index)
	}
	part := c.findPart(dst, index, ownerCount)
	c.receive(from, part.Of(dst))
	for bit := ownerCount; bit < groupSize; bit *= 2 {
		kept, sent := c.halveRange(part, index, bit)
		c.startSend(c.Rank+bit, sent.Of(dst))
		part = kept
	}
	c.WaitAll()
}
