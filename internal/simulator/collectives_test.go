//go:build !race

package simulator

import (
	"bytes"
	"context"
	"errors"
	"reflect"
	"slices"
	"sync/atomic"

	"github.com/weft/weft/internal/arith"
	"github.com/weft/weft/internal/collective"
	"github.com/weft/weft/internal/engine"
)

// plan is a collective that all ranks call.
type plan struct {
	kind            collective.Kind
	id, count, root int
}

// newCall returns the arguments of rank, and the expected contents of its Dst.
func (p plan) newCall(rank, size int) (c collective.Call, expected []byte) {
	c = collective.Call{Kind: p.kind, Element: reflect.Uint8, ElementSize: 1, Count: p.count}
	input := func(rank int) []byte { return getPayload(p.id+rank, p.count) }
	switch p.kind {
	case collective.Allreduce:
		c.Function, c.Element, c.Src, expected = arith.Sum.On(arith.Uint8), 0, bytes.Clone(input(rank)), make([]byte, p.count)
		for other := range size {
			for i, b := range input(other) {
				expected[i] += b
			}
		}
	case collective.Allgather:
		c.Src = bytes.Clone(input(rank))
		for other := range size {
			expected = append(expected, input(other)...)
		}
	case collective.Broadcast:
		c.Root, expected = p.root, input(p.root)
		if rank == p.root {
			c.Dst = bytes.Clone(expected)
			return c, expected
		}
	default:
		return collective.Call{Kind: collective.Barrier}, nil
	}
	c.Dst = make([]byte, len(expected))
	return c, expected
}

// runCollectives makes the same calls on all ranks, placed on random hosts. Each must give the right data or an expected error.
func (w *world) runCollectives() {
	plans := make([]plan, w.rng.IntN(12))
	for i := range plans {
		kind := pick(w, collective.Barrier, collective.Allreduce, collective.Allgather, collective.Broadcast)
		plans[i] = plan{kind, w.newID(), w.rng.IntN(pick(w, 10, 10, 1000, 70_000)), w.rng.IntN(len(w.ranks))}
	}
	var groups []*collective.Group
	first, injectCancels := len(w.tasks), w.isOneIn(4)
	for _, r := range w.ranks {
		location := collective.Location{Host: collective.Digest(w.rng.IntN(2)), SharedMemoryDomain: collective.Digest(r.index)}
		groups = append(groups, collective.NewGroup(r.team, collective.Resources{Location: location, WorkspaceCount: new(atomic.Int32)}))
	}
	w.runOnRanks(w.getLiveRanks(), func(r *rank) {
		w.spawn(r, "collectives", func(ctx context.Context) { r.runPlans(ctx, groups[r.index], plans) })
		if t := pick(w, w.tasks[first:]...); injectCancels && w.isOneIn(3) {
			t.rank.canceled = true
			t.cancel()
		}
	})
	for _, g := range groups {
		w.check(g.Free() == nil, "Group.Free failed")
	}
}

func (r *rank) runPlans(ctx context.Context, group *collective.Group, plans []plan) {
	for i, p := range plans {
		c, expected := p.newCall(r.index, len(r.w.ranks))
		err := group.Run(ctx, &c)
		r.w.logEvent("rank %d ends collective %d: %v", r.index, i, err)
		if err != nil {
			r.w.check(r.isExpectedError(err, ctx.Err() != nil) && !errors.Is(err, engine.ErrMismatch),
				"rank %d: %+v failed unexpectedly: %v", r.index, p, err)
			return
		}
		r.w.check(slices.Equal(c.Dst, expected), "rank %d: %+v gave wrong data", r.index, p)
	}
}
