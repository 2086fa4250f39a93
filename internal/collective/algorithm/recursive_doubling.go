package algorithm

// In recursive doubling, step k exchanges a partial result with the rank that differs in bit k: L steps and LV bytes.

// RecursiveDoublingAllreduce requires that c.Size is a power of two.
func (c *Comm) RecursiveDoublingAllreduce(dst, src []byte) {
	remote := c.GetScratch(len(src))
	defer remote.Release()
	for bit := 1; bit < c.Size; bit *= 2 {
		c.exchangeAndCombine(c.Rank^bit, src, dst, src, remote.Bytes)
		src = dst
	}
	c.Copy(dst, src)
}

// RecursiveDoublingScan exchanges the totals of subtrees, and prepends each lower subtree's to the prefix in dst.
func (c *Comm) RecursiveDoublingScan(dst, src []byte, inclusive bool) {
	scratch := c.GetScratch(2 * len(src))
	defer scratch.Release()
	total, remote := scratch.Bytes[:len(src)], scratch.Bytes[len(src):]
	c.Copy(total, src)
	hasPrefix := inclusive
	if hasPrefix {
		c.Copy(dst, src)
	}
	for bit := 1; bit < c.Size; bit *= 2 {
		partner := c.Rank ^ bit
		switch {
		case c.Rank|(2*bit-1) < c.Size-1: // Only ranks beyond the two subtrees need their total.
			c.sendReceive(partner, total, partner, remote)
			c.CombineWithPartner(total, total, remote, partner)
		case partner < c.Rank:
			c.receive(partner, remote)
		case partner < c.Size:
			c.send(partner, total)
		}
		if partner < c.Rank && hasPrefix {
			c.Combine(dst, remote, dst)
		} else if partner < c.Rank && c.Err == nil {
			c.Copy(dst, remote)
			hasPrefix = true
		}
	}
}
