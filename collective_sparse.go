package weft

import (
	"context"
	"slices"

	"github.com/weft/weft/internal/collective"
	"github.com/weft/weft/internal/collective/algorithm"
	"github.com/weft/weft/internal/memory"
	"github.com/weft/weft/internal/raw"
)

// Blocks is the result of [AlltoallSparse]. Data has Counts[i] elements from rank Ranks[i], for each i in turn. Ranks ascends.
type Blocks[T any] struct {
	Data          []T
	Ranks, Counts []int
}

// AlltoallSparse is a collective that sends src[i] to rank i, which need not know that it will get a block, or how long that is.
// It replaces dst with the blocks for the caller, reusing its memory unless src has some of that. Empty blocks and that
// of [NullRank] are left out. As in [RecvAppend], the result is as long as the peers make it, and does not count toward the receive-buffer limit.
// The cost depends on the blocks, and only on the logarithm of the team's size.
func AlltoallSparse[T any](ctx context.Context, t *Team, dst *Blocks[T], src map[int][]T) error {
	return t.runCollective(ctx, setSparse(t, &call{Kind: collective.AlltoallSparse}, dst, src))
}

// StartAlltoallSparse starts an [AlltoallSparse]. dst must not be accessed until the request has completed.
func StartAlltoallSparse[T any](t *Team, dst *Blocks[T], src map[int][]T) Request {
	return t.startCollective(setSparse(t, &call{Kind: collective.AlltoallSparse}, dst, src))
}

func setSparse[T any](t *Team, c *call, dst *Blocks[T], src map[int][]T) *call {
	setBuffers[T](t, c, nil, nil)
	if dst == nil {
		c.ValidationErr = newInvalidError("dst is nil")
	}
	c.Sparse = t.collectives.NewSparse()
	c.Sparse.Dst = (*sparseDestination[T])(dst)
	for rank, block := range src {
		switch err := t.checkRank("the key of src", rank); {
		case rank == NullRank || len(block) == 0:
		case err != nil:
			c.ValidationErr = err
		default:
			c.Sparse.Src = append(c.Sparse.Src, algorithm.SparseBlock{To: rank, Data: raw.Bytes(block)})
		}
	}
	return c
}

// sparseDestination keeps the method of collective.SparseDestination out of the API.
type sparseDestination[T any] Blocks[T]

func (d *sparseDestination[T]) Allocate(incoming []algorithm.Announcement, src []algorithm.SparseBlock) []byte {
	d.Ranks, d.Counts = reuseUnlessSource(d.Ranks, src), reuseUnlessSource(d.Counts, src)
	total := 0
	for _, a := range incoming {
		d.Ranks, d.Counts = append(d.Ranks, a.From), append(d.Counts, a.Size/sizeOf[T]())
		total += a.Size / sizeOf[T]()
	}
	d.Data = slices.Grow(reuseUnlessSource(d.Data, src), total)[:total]
	return raw.Bytes(d.Data)
}

// reuseUnlessSource returns slice[:0], or nil if its capacity overlaps a block of src.
func reuseUnlessSource[T any](slice []T, src []algorithm.SparseBlock) []T {
	reused := raw.Bytes(slice[:cap(slice)])
	if slices.ContainsFunc(src, func(block algorithm.SparseBlock) bool { return memory.Overlap(block.Data, reused) }) {
		return nil
	}
	return slice[:0]
}
