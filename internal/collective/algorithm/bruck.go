package algorithm

// Bruck's algorithms exchange with the ranks at distance 2^k in step k, for any n. The allgather takes L steps (up to
// 2L messages, as ranges wrap around) and (n-1)B bytes. The alltoall takes L steps and LnB/2 bytes.

// ScatterAllgatherBroadcast is van de Geijn's broadcast, a binomial scatter and a Bruck allgather: 2L steps and 2V bytes.
func (c *Comm) ScatterAllgatherBroadcast(buf []byte, root int) {
	b := DivideIntoBlocks(len(buf), 1, c.Size)
	c.scatterSubtree(buf, 0, b, root)
	c.BruckAllgather(buf, b, root)
}

// BruckAllgather doubles, in each step, the range of blocks that starts at this rank's, which must already be in dst.
// root is a rank that has every block and is sent none, or AllRanks.
func (c *Comm) BruckAllgather(dst []byte, b Blocks, root int) {
	startBlocks := func(start func(peer int, buf []byte), peer, first, end int) {
		start(peer, b.between(first, min(end, c.Size)).Of(dst))
		if end > c.Size {
			start(peer, b.between(0, end-c.Size).Of(dst))
		}
	}
	for distance := 1; distance < c.Size; distance *= 2 {
		count, to, from := min(distance, c.Size-distance), c.RankAt(-distance), c.RankAt(distance)
		if to != root {
			startBlocks(c.startSend, to, c.Rank, c.Rank+count)
		}
		if c.Rank != root {
			startBlocks(c.startReceive, from, from, from+count)
		}
		c.WaitAll()
	}
}

// BruckAlltoall forwards each block once for each bit of the distance to its destination, in one message a step.
// A block in transit is stored in dst, in the position of the incoming block with the same distance.
func (c *Comm) BruckAlltoall(dst, src []byte, b Blocks) {
	getBlock := func(distance int) []byte { return b.At(c.RankAt(-distance)).Of(dst) }
	for distance := range c.Size {
		c.Copy(getBlock(distance), b.At(c.RankAt(distance)).Of(src))
	}
	scratch := c.GetScratch(len(src))
	defer scratch.Release()
	for bit := 1; bit < c.Size && c.Err == nil; bit *= 2 {
		out := scratch.Bytes[:0]
		for distance := bit; distance < c.Size; distance = (distance + 1) | bit {
			out = out[:len(out)+c.Copy(scratch.Bytes[len(out):], getBlock(distance))]
		}
		in := scratch.Bytes[len(out):][:len(out)]
		c.sendReceive(c.RankAt(bit), out, c.RankAt(-bit), in)
		for distance := bit; distance < c.Size && c.Err == nil; distance = (distance + 1) | bit {
			in = in[c.Copy(getBlock(distance), in):]
		}
	}
}
