package collective

import (
	"cmp"
	"slices"

	"github.com/weft/weft/internal/collective/algorithm"
	"github.com/weft/weft/internal/raw"
)

// Sparse replaces Dst and Src in AlltoallSparse.
type Sparse struct {
	// Src has at most one block for each rank, and no empty one.
	Src []algorithm.SparseBlock
	Dst SparseDestination
	// These are scratch space.
	announcements []algorithm.Announcement
	sizes         []int
}

// A SparseDestination takes the result of AlltoallSparse.
type SparseDestination interface {
	// Allocate returns memory for the incoming blocks, end to end, that overlaps none of src.
	Allocate(incoming []algorithm.Announcement, src []algorithm.SparseBlock) []byte
}

// NewSparse returns an empty Sparse, which the call that takes it recycles.
func (g *Group) NewSparse() *Sparse {
	if s, ok := g.freeSparse.Get().(*Sparse); ok {
		return s
	}
	return new(Sparse)
}

// runSparse tells each rank who sends it how much, and then moves the blocks.
func (g *Group) runSparse(s *Sparse) {
	s.announcements = s.announcements[:0]
	if g.all.selectAlgorithm(AlltoallSparse, 0) == viaAlltoall {
		g.announceToAll(s)
	} else {
		for _, block := range s.Src {
			s.announcements = append(s.announcements, algorithm.Announcement{From: g.all.Rank, To: block.To, Size: len(block.Data)})
		}
		s.announcements = g.all.RouteAnnouncements(s.announcements)
		slices.SortFunc(s.announcements, func(a, b algorithm.Announcement) int { return cmp.Compare(a.From, b.From) })
	}
	if g.getResult() == nil {
		g.all.ExchangeAnnounced(s.Dst.Allocate(s.announcements, s.Src), s.announcements, s.Src)
	}
	clear(s.Src)
	s.Src, s.Dst = s.Src[:0], nil
	g.freeSparse.Put(s)
}

func (g *Group) announceToAll(s *Sparse) {
	s.sizes = append(s.sizes[:0], make([]int, 2*g.all.Size)...)
	incoming, outgoing := s.sizes[:g.all.Size], s.sizes[g.all.Size:]
	for _, block := range s.Src {
		outgoing[block.To] = len(block.Data)
	}
	g.runAlgorithm(&Call{Kind: Alltoall, ElementSize: 8, Count: 1, Dst: raw.Bytes(incoming), Src: raw.Bytes(outgoing)})
	for from, size := range incoming {
		if size > 0 {
			s.announcements = append(s.announcements, algorithm.Announcement{From: from, To: g.all.Rank, Size: size})
		}
	}
}
