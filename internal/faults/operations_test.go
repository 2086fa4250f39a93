package faults

import (
	"cmp"
	"context"
	"errors"

	"github.com/weft/weft"
)

const (
	// Lengths in words that select the eager and rendezvous protocols.
	eagerWords, longWords = 4 << 10, 128 << 10

	echoID, ignoreID weft.HandlerID = 1, 2
	// Messages go to a target with toTag, and come from it with fromTag. None has neverTag.
	toTag, fromTag, neverTag, readyTag weft.Tag = 1, 2, 3, 4
)

type operation = func(ctx context.Context) error

// A target is a rank that calls depend on, with one segment that node-local peers can map, and one that they cannot.
type target struct {
	pid              int
	mapped, unmapped weft.Key
}

// setUpTarget registers the handlers, and binds the segments of a target.
func setUpTarget(world *weft.Team, pid int) (t target, err error) {
	world.Handle(echoID, func(m *weft.Message) { _ = m.Reply(ignoreID, nil) }) // its sender may have been killed
	world.Handle(ignoreID, func(*weft.Message) {})
	mapped, err := weft.NewSegment(8 * longWords)
	if err != nil {
		return t, err
	}
	unmapped, err := weft.SegmentOf(make([]uint64, longWords))
	if err != nil {
		return t, err
	}
	t.mapped, err = world.Endpoint().Bind(mapped, weft.ReadWrite)
	if err == nil {
		t.unmapped, err = world.Endpoint().Bind(unmapped, weft.ReadWrite)
	}
	t.pid = pid
	return t, err
}

// listPeerCalls returns every non-collective call that takes a context and depends on rank, whose target is theirs.
func listPeerCalls(world *weft.Team, rank int, theirs, own target) map[string]operation {
	peer, source := world.Peer(rank), make([]uint64, longWords)
	newBuffer := func() []uint64 { return make([]uint64, longWords) }
	shared, err := weft.Make[uint64](world.Endpoint(), longWords)
	bytes, long, appended, exchanged := make([]byte, 8*longWords), newBuffer(), newBuffer(), newBuffer()
	calls := map[string]operation{
		"short Send":       func(ctx context.Context) error { return weft.Send(ctx, peer, toTag, source[:1]) },
		"eager Send":       func(ctx context.Context) error { return weft.Send(ctx, peer, toTag, source[:eagerWords]) },
		"long Send":        func(ctx context.Context) error { return weft.Send(ctx, peer, toTag, source) },
		"single-copy Send": func(ctx context.Context) error { return cmp.Or(err, weft.Send(ctx, peer, toTag, shared)) },
		"SendSync":         func(ctx context.Context) error { return weft.SendSync(ctx, peer, toTag, source[:1]) },
		"Recv":             func(ctx context.Context) error { return getError(weft.Recv(ctx, peer, fromTag, long)) },
		"Recv from any":    func(ctx context.Context) error { return getError(weft.Recv[byte](ctx, world.Any(), neverTag, nil)) },
		"Probe":            func(ctx context.Context) error { return getError(weft.Probe[byte](ctx, peer, neverTag)) },
		"RecvAppend": func(ctx context.Context) error {
			_, _, err := weft.RecvAppend(ctx, peer, fromTag, appended[:0])
			return err
		},
		"SendRecv": func(ctx context.Context) error {
			return getError(weft.SendRecv(ctx, peer, toTag, source, peer, fromTag, exchanged))
		},
		"WaitAll": func(ctx context.Context) error {
			return weft.WaitAll(ctx, weft.StartSend(peer, toTag, source), weft.StartRecv[byte](peer, neverTag, nil))
		},
		"WaitAny": func(ctx context.Context) error {
			request := weft.StartRecv[byte](peer, neverTag, nil)
			defer request.Cancel()
			_, _, err := weft.WaitAny(ctx, []weft.Request{request})
			return err
		},
		"Counter.Wait": func(ctx context.Context) error {
			counter, request := world.Endpoint().NewCounter(), weft.StartRecv[byte](peer, neverTag, nil)
			defer request.Cancel()
			counter.Track(request)
			return counter.Wait(ctx, 1)
		},
		"short Post": func(ctx context.Context) error { return peer.Post(ctx, echoID, nil, bytes[:8]) },
		"long Post":  func(ctx context.Context) error { return peer.Post(ctx, echoID, nil, bytes) },
		"Flush": func(ctx context.Context) error {
			return cmp.Or(peer.Post(ctx, echoID, nil), ignoreAborted(peer.Flush(ctx)))
		},
		"Await": func(ctx context.Context) error { return world.Await(ctx, func() bool { return false }) },
		"Watch": func(ctx context.Context) error {
			local := weft.RemoteAt[uint64](world.Peer(world.Rank()), own.mapped, 0)
			return getError(weft.Watch(ctx, local, 0, func(uint64) bool { return false }))
		},
	}
	for kind, key := range map[string]weft.Key{"mapped ": theirs.mapped, "unmapped ": theirs.unmapped} {
		for name, call := range listRMACalls(world, weft.RemoteAt[uint64](peer, key, 0), source) {
			calls[kind+name] = call
		}
	}
	return calls
}

func listRMACalls(world *weft.Team, r weft.Remote[uint64], source []uint64) map[string]operation {
	newBuffer := func() []uint64 { return make([]uint64, eagerWords) }
	few, sparse := source[:eagerWords], weft.Strided(0, weft.Dim{Count: eagerWords, Stride: 2})
	long, implicit, gathered, old := make([]uint64, longWords), newBuffer(), newBuffer(), newBuffer()
	return map[string]operation{
		"Put":         func(ctx context.Context) error { return r.Put(ctx, 0, source) },
		"Get":         func(ctx context.Context) error { return r.Get(ctx, long, 0) },
		"PutValue":    func(ctx context.Context) error { return r.PutValue(ctx, 0, 1) },
		"GetValue":    func(ctx context.Context) error { return getError(r.GetValue(ctx, 0)) },
		"PutImplicit": func(ctx context.Context) error { return cmp.Or(r.PutImplicit(ctx, 0, few), world.Fence(ctx)) },
		"GetImplicit": func(ctx context.Context) error {
			return cmp.Or(r.GetImplicit(ctx, implicit, 0), ignoreAborted(world.Flush(ctx)))
		},
		"PutLayout":   func(ctx context.Context) error { return r.PutLayout(ctx, sparse, few, weft.Layout{}) },
		"GetLayout":   func(ctx context.Context) error { return r.GetLayout(ctx, gathered, weft.Layout{}, sparse) },
		"PutSignal":   func(ctx context.Context) error { return r.PutSignal(ctx, 1, few, weft.Signal{Words: r, Op: weft.Sum}) },
		"Post":        func(ctx context.Context) error { return r.Post(ctx, echoID, nil, 0, few) },
		"Update":      func(ctx context.Context) error { return weft.Update(ctx, r, 0, weft.Sum, 1) },
		"Fetch":       func(ctx context.Context) error { return getError(weft.Fetch(ctx, r, 0, weft.Sum, 1)) },
		"CompareSwap": func(ctx context.Context) error { return getError(weft.CompareSwap(ctx, r, 0, 1, 2)) },
		"UpdateAll":   func(ctx context.Context) error { return weft.UpdateAll(ctx, r, 0, weft.Sum, few) },
		"FetchAll":    func(ctx context.Context) error { return weft.FetchAll(ctx, r, 0, weft.Sum, few, old) },
	}
}

// A collective is a call that all members make. If it makes a team, it also uses and closes that.
type collective struct {
	name string
	call func(ctx context.Context, t *weft.Team) error
}

// newBlockCollective is a collective whose buffers have a block for each member.
func newBlockCollective(name string, call func(ctx context.Context, t *weft.Team, dst, src []uint64, block int) error) collective {
	return collective{name, func(ctx context.Context, t *weft.Team) error {
		const block = 3 * eagerWords
		return call(ctx, t, make([]uint64, block*t.Size()), make([]uint64, block*t.Size()), block)
	}}
}

func newTeamCollective(name string, call func(context.Context, *weft.Team) (*weft.Team, error)) collective {
	return collective{name, func(ctx context.Context, t *weft.Team) error {
		created, err := call(ctx, t)
		if err != nil {
			return err
		}
		err = created.Barrier(ctx)
		if created.Endpoint() != t.Endpoint() {
			return cmp.Or(err, created.Endpoint().Close(ctx))
		}
		return cmp.Or(err, created.Close(ctx))
	}}
}

var collectives = []collective{
	{"Barrier", func(ctx context.Context, t *weft.Team) error { return t.Barrier(ctx) }},
	{"StartBarrier", func(ctx context.Context, t *weft.Team) error {
		return weft.WaitAll(ctx, t.StartBarrier(), t.StartBarrier())
	}},
	{"Locality", func(ctx context.Context, t *weft.Team) error { return getError(t.Locality(ctx)) }},
	{"Publish", func(ctx context.Context, t *weft.Team) error { return t.Publish(ctx) }},
	{"NewArray", func(ctx context.Context, t *weft.Team) error {
		array, err := weft.NewArray[int](ctx, t, 1)
		if err != nil {
			return err
		}
		return array.Close(ctx)
	}},
	newBlockCollective("Allreduce", func(ctx context.Context, t *weft.Team, dst, src []uint64, _ int) error {
		return weft.Allreduce(ctx, t, dst, src, weft.Sum)
	}),
	newBlockCollective("Reduce", func(ctx context.Context, t *weft.Team, dst, src []uint64, _ int) error {
		return weft.Reduce(ctx, t, dst, src, weft.Sum, 0)
	}),
	newBlockCollective("Scan", func(ctx context.Context, t *weft.Team, dst, src []uint64, _ int) error {
		return weft.Scan(ctx, t, dst, src, weft.Sum)
	}),
	newBlockCollective("ReduceScatter", func(ctx context.Context, t *weft.Team, dst, src []uint64, block int) error {
		return weft.ReduceScatter(ctx, t, dst[:block], src, weft.Sum)
	}),
	newBlockCollective("Broadcast", func(ctx context.Context, t *weft.Team, dst, _ []uint64, _ int) error {
		return weft.Broadcast(ctx, t, dst, 0)
	}),
	newBlockCollective("Gather", func(ctx context.Context, t *weft.Team, dst, src []uint64, block int) error {
		return weft.Gather(ctx, t, dst, src[:block], 0)
	}),
	newBlockCollective("Scatter", func(ctx context.Context, t *weft.Team, dst, src []uint64, block int) error {
		return weft.Scatter(ctx, t, dst[:block], src, 0)
	}),
	newBlockCollective("Allgather", func(ctx context.Context, t *weft.Team, dst, src []uint64, block int) error {
		return weft.Allgather(ctx, t, dst, src[:block])
	}),
	newBlockCollective("Alltoall", func(ctx context.Context, t *weft.Team, dst, src []uint64, _ int) error {
		return weft.Alltoall(ctx, t, dst, src)
	}),
	newTeamCollective("Duplicate", func(ctx context.Context, t *weft.Team) (*weft.Team, error) { return t.Duplicate(ctx) }),
	newTeamCollective("SplitByHost", func(ctx context.Context, t *weft.Team) (*weft.Team, error) { return t.SplitByHost(ctx) }),
	newTeamCollective("Group.Join", func(ctx context.Context, t *weft.Team) (*weft.Team, error) { return t.Range(0, t.Size(), 1).Join(ctx) }),
	newTeamCollective("NewEndpoint", func(ctx context.Context, t *weft.Team) (*weft.Team, error) { return t.NewEndpoint(ctx) }),
}

// ignoreAborted is for a Flush, which reports a GetImplicit that the failure of a concurrent Flush has canceled.
func ignoreAborted(err error) error {
	if errors.Is(err, weft.ErrAborted) {
		return nil
	}
	return err
}
