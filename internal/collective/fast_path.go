package collective

import (
	"context"
	"reflect"

	"github.com/weft/weft/internal/arith"
	"github.com/weft/weft/internal/collective/algorithm"
	"github.com/weft/weft/internal/collective/shmem"
	"github.com/weft/weft/internal/memory"
)

// The fast paths make the commonest blocking calls in a workspace, with the same tags and rounds as Run but without a Call.
// On 2 ranks, Run takes 25 to 40% longer for 8 bytes. Each Try method takes valid arguments, and reports whether it made the call.

// Barrier is Run for a barrier. In a workspace, this path and one cache-line transfer are all that it costs.
func (g *Group) Barrier(ctx context.Context) error {
	if !g.tryLockForBlockingCall() {
		return g.runQueued(ctx, &Call{Kind: Barrier})
	}
	sequence, err := g.sequencer.advance()
	switch w := g.all.workspace; {
	case err != nil:
	case w == nil || g.isTraced || sequence >= g.setup.nextSequence || !w.IsSynchronized() || g.team.HasPendingRMA():
		err = g.runCall(ctx, &Call{Kind: Barrier}, sequence)
	default:
		g.Tag = uint64(newTag(Barrier, sequence))
		w.AdvanceRound()
		w.SetFlag()
		g.beginCall(ctx, sequence, tag(g.Tag), 0)
		g.counts[Barrier].Count(0)
		w.WaitForFlags(algorithm.AllRanks)
		err = g.getResult()
	}
	return g.unlock(err)
}

// AllreduceWord is Run for the Allreduce of one 8-byte element. On 2 ranks, Run takes 20% longer.
func (g *Group) AllreduceWord(ctx context.Context, f arith.Function, dst, src *[8]byte) error {
	newCall := func() *Call {
		return &Call{Kind: Allreduce, Function: f, ElementSize: len(src), Count: 1, Dst: dst[:], Src: src[:]}
	}
	if !g.tryLockForBlockingCall() {
		return g.runQueued(ctx, newCall())
	}
	sequence, err := g.sequencer.advance()
	switch w := g.all.workspace; {
	case err != nil:
	case w == nil || g.isTraced || sequence >= g.setup.nextSequence || !w.IsSynchronized():
		err = g.runCall(ctx, newCall(), sequence)
	default:
		g.Tag = uint64(newTag(Allreduce, sequence).withArguments(uint64(f.Op()), uint64(f.Type()), 1))
		w.BeginAllreduceWord(src)
		g.beginCall(ctx, sequence, tag(g.Tag), 0)
		g.counts[Allreduce].Count(len(src))
		w.EndAllreduceWord(f, dst, src)
		err = g.getResult()
	}
	return g.unlock(err)
}

// TryBroadcast is the fast path of Broadcast, for count scalar elements.
func (g *Group) TryBroadcast(ctx context.Context, element reflect.Kind, count, root int, buf []byte) (bool, error) {
	signature := tag(Broadcast).withArguments(0, uint64(element), uint64(count*g.all.Size+root))
	if len(buf) > shmem.ShortSize || !g.tryBeginShortCall(ctx, signature) {
		return false, nil
	}
	g.all.workspace.Broadcast(buf, root)
	g.counts[Broadcast].Count(len(buf))
	return true, g.unlock(g.getResult())
}

// TryAllgather is the fast path of Allgather, for blocks of count scalar elements.
func (g *Group) TryAllgather(ctx context.Context, element reflect.Kind, count int, dst, src []byte) (bool, error) {
	signature := tag(Allgather).withArguments(0, uint64(element), uint64(count))
	if len(src) > shmem.ShortSize || memory.Overlap(dst, src) || !g.tryBeginShortCall(ctx, signature) {
		return false, nil
	}
	g.all.workspace.AllgatherShort(dst, src)
	g.counts[Allgather].Count(len(dst))
	return true, g.unlock(g.getResult())
}

// TryAlltoall is the fast path of Alltoall, for blocks of count scalar elements and blockSize bytes.
func (g *Group) TryAlltoall(ctx context.Context, element reflect.Kind, count, blockSize int, dst, src []byte) (bool, error) {
	signature := tag(Alltoall).withArguments(0, uint64(element), uint64(count))
	if !shmem.IsShortAlltoall(src, blockSize) || memory.Overlap(dst, src) || !g.tryBeginShortCall(ctx, signature) {
		return false, nil
	}
	g.all.workspace.AlltoallShort(dst, src, blockSize)
	g.counts[Alltoall].Count(len(dst))
	return true, g.unlock(g.getResult())
}

// TryAllreduce is the fast path of Allreduce, for count elements of elementSize bytes.
func (g *Group) TryAllreduce(ctx context.Context, f arith.Function, count, elementSize int, dst, src []byte) (bool, error) {
	signature := tag(Allreduce).withArguments(uint64(f.Op()), uint64(f.Type()), uint64(count))
	if !isShortAllreduce(dst, src) || !g.tryBeginShortCall(ctx, signature) {
		return false, nil
	}
	g.Operator = algorithm.Operator{Function: f, ElementSize: elementSize}
	g.all.workspace.Reduce(dst, src, algorithm.AllRanks)
	g.counts[Allreduce].Count(len(dst))
	return true, g.unlock(g.getResult())
}

// tryBeginShortCall takes the team lock and begins a call, unless there is no workspace or a checkpoint is due.
// signature is the call's tag without a sequence number. If the call must fail, it sets g.Err.
func (g *Group) tryBeginShortCall(ctx context.Context, signature tag) bool {
	if g.workspace.Load() == nil || !g.tryLockForBlockingCall() {
		return false
	}
	if g.all.workspace == nil || g.isTraced || g.sequencer.Sequence()+1 >= g.setup.nextSequence {
		_ = g.unlock(nil) // It returns its argument.
		return false
	}
	sequence, err := g.sequencer.advance()
	g.Err = err
	if err == nil {
		g.beginCall(ctx, sequence, signature|newTag(invalidCall, sequence), 0)
	}
	return true
}
