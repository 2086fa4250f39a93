package algorithm

// The binomial tree pairs ranks 0 and 1, 2 and 3 and so on, then those pairs, and so on. A subtree's owner is the
// root if it contains that, and otherwise its first rank. Broadcast and reduce take L steps and LV bytes, gather and
// scatter L steps and (n-1)B bytes. Allreduce and allgather go up and down: 2L steps, but only 2(n-1) messages in all.
// Every reduction algorithm combines in the order of this tree, so all give the same bits.

const noRank = -1

// ForEachTreePair calls combine for each step of a reduction of count operands, in order. Each result replaces left.
func ForEachTreePair(count int, combine func(left, right int)) {
	for width := 1; width < count; width *= 2 {
		for left := 0; left+width < count; left += 2 * width {
			combine(left, left+width)
		}
	}
}

// findParent returns the width of the widest subtree that this rank owns, and the owner of the next.
func (c *Comm) findParent(root int) (width, parent int) {
	for width = 1; width < c.Size; width *= 2 {
		parent = c.Rank &^ (2*width - 1)
		if root&^(2*width-1) == parent {
			parent = root
		}
		if parent != c.Rank {
			return width, parent
		}
	}
	return width, noRank
}

// findChild returns the first rank of the subtree that is paired with this rank's of that width. It may be out of range.
func (c *Comm) findChild(width int) int { return c.Rank&^(width-1) ^ width }

// getSubtreeBlocks returns the blocks of the subtree of that width which contains rank.
func (c *Comm) getSubtreeBlocks(b Blocks, rank, width int) Range {
	first := rank &^ (width - 1)
	return b.between(first, min(first+width, c.Size))
}

// BinomialBroadcast sends buf down the tree.
func (c *Comm) BinomialBroadcast(buf []byte, root int) {
	width, parent := c.findParent(root)
	c.relay(buf, parent, noRank, width)
}

// FixedTreeBroadcast uses the tree of rank 0 for any root: up to 2L steps, but no new connections.
func (c *Comm) FixedTreeBroadcast(buf []byte, root int) {
	width, parent := c.findParent(0)
	switch distance := root - c.Rank; {
	case distance == 0:
		c.relay(buf, noRank, parent, width)
	case distance > 0 && distance < width:
		c.relay(buf, c.Rank+FloorPowerOfTwo(distance), parent, width)
	default:
		c.relay(buf, parent, noRank, width)
	}
}

// relay receives buf from source, and sends it to parent and the other children. source and parent may be noRank.
func (c *Comm) relay(buf []byte, source, parent, width int) {
	if source != noRank {
		c.receive(source, buf)
	}
	if parent != noRank {
		c.startSend(parent, buf)
	}
	for width /= 2; width > 0; width /= 2 {
		if child := c.findChild(width); child < c.Size && child != source {
			c.startSend(child, buf)
		}
	}
	c.WaitAll()
}

// BinomialReduce combines up the tree. Every rank needs a dst, for its partial result.
func (c *Comm) BinomialReduce(dst, src []byte, root int) {
	maxWidth, parent := c.findParent(root)
	if maxWidth > 1 {
		remote := c.GetScratch(len(src))
		defer remote.Release()
		for width := 1; width < maxWidth; width *= 2 {
			if child := c.findChild(width); child < c.Size {
				c.receiveAndCombine(child, dst, src, remote.Bytes)
				src = dst
			}
		}
	}
	if parent != noRank {
		c.send(parent, src)
	} else {
		c.Copy(dst, src)
	}
}

// BinomialAllreduce is a reduce followed by a broadcast.
func (c *Comm) BinomialAllreduce(dst, src []byte) {
	c.BinomialReduce(dst, src, 0)
	c.BinomialBroadcast(dst, 0)
}

// BinomialAllgather is a gather followed by a broadcast. This rank's block must already be in dst.
func (c *Comm) BinomialAllgather(dst []byte, b Blocks) {
	c.gatherSubtree(dst, 0, b, 0)
	c.BinomialBroadcast(dst, 0)
}

// BinomialGather gathers every block but the root's own.
func (c *Comm) BinomialGather(dst, src []byte, b Blocks, root int) {
	if width, _ := c.findParent(root); c.Rank == root {
		c.gatherSubtree(dst, 0, b, root)
	} else if width == 1 {
		c.gatherSubtree(src, b.Start(c.Rank), b, root)
	} else {
		scratch := c.GetScratch(c.getSubtreeBlocks(b, c.Rank, width).Size())
		defer scratch.Release()
		c.Copy(scratch.Bytes, src)
		c.gatherSubtree(scratch.Bytes, b.Start(c.Rank), b, root)
	}
}

// BinomialScatter scatters every block but the root's own.
func (c *Comm) BinomialScatter(dst, src []byte, b Blocks, root int) {
	if width, _ := c.findParent(root); c.Rank == root {
		c.scatterSubtree(src, 0, b, root)
	} else if width == 1 {
		c.scatterSubtree(dst, b.Start(c.Rank), b, root)
	} else {
		scratch := c.GetScratch(c.getSubtreeBlocks(b, c.Rank, width).Size())
		defer scratch.Release()
		c.scatterSubtree(scratch.Bytes, b.Start(c.Rank), b, root)
		if c.Err == nil {
			c.Copy(dst, scratch.Bytes)
		}
	}
}

// gatherSubtree receives the children's blocks, and sends them on with this rank's. buf begins at offset start of b.
func (c *Comm) gatherSubtree(buf []byte, start int, b Blocks, root int) {
	maxWidth, parent := c.findParent(root)
	for width := 1; width < maxWidth; width *= 2 {
		if child := c.findChild(width); child < c.Size {
			c.receive(child, c.getSubtreeBlocks(b, child, width).RelativeTo(start).Of(buf))
		}
	}
	if parent != noRank {
		c.send(parent, c.getSubtreeBlocks(b, c.Rank, maxWidth).RelativeTo(start).Of(buf))
	}
}

// scatterSubtree is the inverse of gatherSubtree.
func (c *Comm) scatterSubtree(buf []byte, start int, b Blocks, root int) {
	width, parent := c.findParent(root)
	if parent != noRank {
		c.receive(parent, c.getSubtreeBlocks(b, c.Rank, width).RelativeTo(start).Of(buf))
	}
	for width /= 2; width > 0; width /= 2 {
		if child := c.findChild(width); child < c.Size {
			c.startSend(child, c.getSubtreeBlocks(b, child, width).RelativeTo(start).Of(buf))
		}
	}
	c.WaitAll()
}
