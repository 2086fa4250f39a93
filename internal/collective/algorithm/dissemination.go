package algorithm

// DisseminationBarrier is the dissemination barrier. Step k signals the rank at distance 2^k: L steps of empty messages.
func (c *Comm) DisseminationBarrier() {
	for distance := 1; distance < c.Size; distance *= 2 {
		c.sendReceive(c.RankAt(distance), nil, c.RankAt(-distance), nil)
	}
}
