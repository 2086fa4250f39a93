package algorithm

import (
	"fmt"
	"math/bits"
	"slices"
	"strings"
	"testing"

	"github.com/weft/weft/internal/raw"
)

func TestSparseAlltoallCostFollowsTheNeighbors(t *testing.T) {
	const blockSize, announcementSize, countSize = 100, 24, 8
	for _, size := range []int{5, 64, 1000} {
		distances := []int{1, size / 2, size - 1}
		cost := runComm(t, size, func(c *Comm) error {
			var src []SparseBlock
			var announcements []Announcement
			for _, distance := range distances {
				src = append(src, SparseBlock{c.RankAt(distance), slices.Repeat([]byte{byte(c.Rank)}, blockSize)})
				announcements = append(announcements, Announcement{c.Rank, c.RankAt(distance), blockSize})
			}
			incoming, dst := c.RouteAnnouncements(announcements), make([]byte, len(distances)*blockSize)
			c.ExchangeAnnounced(dst, incoming, src)
			for _, distance := range distances {
				from := c.RankAt(-distance)
				if i := slices.Index(incoming, Announcement{from, c.Rank, blockSize}); i < 0 || dst[i*blockSize] != byte(from) {
					return fmt.Errorf("the block of rank %d is missing or wrong; the announcements are %v", from, incoming)
				}
			}
			return c.Err
		})
		levels := bits.Len(uint(size - 1))
		maxSteps, maxSent := 2*levels+len(distances), len(distances)*(blockSize+levels*announcementSize)+levels*countSize
		if cost.Steps > maxSteps || cost.Sent > maxSent {
			t.Errorf("%d ranks: the cost is %+v, expected at most %d steps and %d bytes", size, cost, maxSteps, maxSent)
		}
	}
}

func TestEveryRankMayAnnounceToEveryRank(t *testing.T) {
	for size := 1; size <= maxTestSize; size++ {
		runComm(t, size, func(c *Comm) error {
			var announcements []Announcement
			for to := range size {
				announcements = append(announcements, Announcement{c.Rank, to, 1})
			}
			if incoming := c.RouteAnnouncements(announcements); len(incoming) != size {
				return fmt.Errorf("the announcements are %v, expected %d: %w", incoming, size, c.Err)
			}
			return c.Err
		})
	}
}

func TestAnImpossibleCountOfAnnouncementsIsNotAllocated(t *testing.T) {
	for _, count := range []int{-1, 3, 1 << 50} {
		runComm(t, 2, func(c *Comm) error {
			if c.Rank == 1 {
				c.startSend(0, raw.Bytes([]int{count}))
				c.receive(0, make([]byte, 8))
				c.WaitAll()
				return c.Err
			}
			if c.RouteAnnouncements(nil); c.Err == nil || !strings.Contains(c.Err.Error(), fmt.Sprint("rank 1 forwards ", count)) {
				return fmt.Errorf("a count of %d: the error is %w", count, c.Err)
			}
			return nil
		})
	}
}
