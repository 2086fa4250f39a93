package algorithm

import (
	"fmt"
	"slices"

	"github.com/weft/weft/internal/raw"
)

// In a sparse alltoall only a block's sender knows of it. It announces the block to the receiver along the route that Bruck's
// alltoall would use, and then sends it directly. That takes up to 2L steps and one for each neighbor. An announcement
// makes up to L hops, and nothing is proportional to n. Unlike the NBX algorithm it needs no wildcard receive or probe.

// An Announcement says that rank From has a block of Size bytes for rank To.
type Announcement struct{ From, To, Size int }

// A SparseBlock is data for a rank.
type SparseBlock struct {
	To   int
	Data []byte
}

// RouteAnnouncements takes this rank's announcements, and returns those for it, reusing that memory. It is also a barrier.
func (c *Comm) RouteAnnouncements(held []Announcement) []Announcement {
	const countSize, announcementSize = 8, 24
	for bit := 1; bit < c.Size && c.Err == nil; bit *= 2 {
		// The scratch buffer has the outgoing count, the incoming count, and the outgoing announcements.
		scratch := c.Buffers.Get(2*countSize + len(held)*announcementSize)
		counts, forwarded := raw.Elements[int](scratch.Bytes[:2*countSize]), scratch.Bytes[2*countSize:][:0]
		held = slices.DeleteFunc(held, func(a Announcement) bool {
			forwards := (a.To-c.Rank+c.Size)%c.Size&bit != 0
			if forwards {
				forwarded = append(forwarded, raw.Bytes([]Announcement{a})...)
			}
			return forwards
		})
		counts[0] = len(forwarded) / announcementSize
		c.startSend(c.RankAt(bit), raw.Bytes(counts[:1]))
		if len(forwarded) > 0 {
			c.startSend(c.RankAt(bit), forwarded)
		}
		c.receive(c.RankAt(-bit), raw.Bytes(counts[1:]))
		switch count := counts[1]; {
		case c.Err != nil || count == 0:
		case count < 0 || count > bit*(c.Size/(2*bit)+1):
			// They come from the bit ranks that end at the sender, and go to every (2*bit)-th rank from this one.
			c.Err = fmt.Errorf("protocol violation: rank %d forwards %d announcements in a team of %d", c.RankAt(-bit), count, c.Size)
		default:
			held = append(held, make([]Announcement, count)...)
			c.receive(c.RankAt(-bit), raw.Bytes(held[len(held)-count:]))
		}
		c.WaitAll()
		scratch.Release()
	}
	for _, a := range held {
		if c.Err == nil && (a.To != c.Rank || a.From < 0 || a.From >= c.Size || a.Size <= 0) {
			c.Err = fmt.Errorf("protocol violation: rank %d has received the announcement %+v", c.Rank, a)
		}
	}
	return held
}

// ExchangeAnnounced sends the blocks of src, and receives the incoming ones into dst, end to end.
func (c *Comm) ExchangeAnnounced(dst []byte, incoming []Announcement, src []SparseBlock) {
	var own []byte
	for _, a := range incoming {
		if a.From == c.Rank {
			own = dst[:a.Size]
		} else {
			c.startReceive(a.From, dst[:a.Size])
		}
		dst = dst[a.Size:]
	}
	for _, block := range src {
		if block.To == c.Rank {
			Copy(own, block.Data)
		} else {
			c.startSend(block.To, block.Data)
		}
	}
	c.WaitAll()
}
