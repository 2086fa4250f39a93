package collective

import (
	"context"

	"github.com/weft/weft/internal/arith"
	"github.com/weft/weft/internal/device"
	"github.com/weft/weft/internal/memory"
)

// A short step's time is that of its waits for the device. So a lane fuses a local copy or a reduction with the receive next
// to it, where that reads a node-local peer's device: the two then share one wait.

// deferredCopy is a copy that an algorithm takes to have been made, or the zero value. Nothing writes its source during the
// call, so a send can read that instead. It is the engine.Fetcher that submits it together with a receive's copy.
type deferredCopy struct {
	dst, src         []byte
	dstSpan, srcSpan device.Span
}

func (l *lane) Copy(dst, src []byte) error {
	if !l.makeDeferredCopy() {
		return l.Err
	}
	c, dstSpan, srcSpan := &l.group.deviceCall.call, l.translate(dst), l.translate(src)
	_, isFromSource := findOffset(src, c.Src)
	_, isToResult := findOffset(dst, c.Dst)
	if isFromSource && isToResult && dstSpan.Region != nil && srcSpan.Region != nil && !memory.Overlap(c.Dst, c.Src) {
		l.deferredCopy = deferredCopy{dst, src, dstSpan, srcSpan}
		return nil
	}
	return device.Copy(l.Ctx, dstSpan, srcSpan)
}

func (c *deferredCopy) Fetch(ctx context.Context, dst, src device.Span) error {
	if c.dst == nil {
		return device.Copy(ctx, dst, src)
	}
	err := device.CopyPair(ctx, [2]device.Span{dst, c.dstSpan}, [2]device.Span{src, c.srcSpan})
	if err == nil {
		*c = deferredCopy{}
	}
	return err
}

// makeDeferredCopy reports false if the call has failed.
func (l *lane) makeDeferredCopy() bool {
	if c := l.deferredCopy; c.dst != nil && l.Err == nil {
		l.deferredCopy, l.Err = deferredCopy{}, device.Copy(l.Ctx, c.dstSpan, c.srcSpan)
	}
	return l.Err == nil
}

// prepareAccess makes the deferred copy if that writes to buf. It reports false if that fails.
func (l *lane) prepareAccess(buf []byte) bool {
	return !memory.Overlap(buf, l.deferredCopy.dst) || l.makeDeferredCopy()
}

func (l *lane) Combine(f arith.Function, dst, left, right []byte) error {
	if !l.makeDeferredCopy() {
		return l.Err
	}
	return device.Reduce(l.Ctx, f, l.translate(dst), l.translate(left), l.translate(right))
}

func (l *lane) ReceiveAndCombine(from int, dst, local, remote []byte, isRemoteLeft bool) error {
	l.startDeferredReceive()
	if !l.makeDeferredCopy() {
		return l.Err
	}
	r := &l.reduction
	*r = fusedReduction{function: l.Function, dst: l.translate(dst), local: l.translate(local), isRemoteLeft: isRemoteLeft}
	if err := l.receive(l.Ctx, from, remote, r); err != nil || r.isDone {
		return err
	}
	return r.run(l.Ctx, l.translate(remote))
}

// fusedReduction is the engine.Fetcher whose kernel reads an operand from the sender's device.
type fusedReduction struct {
	function             arith.Function
	dst, local           device.Span
	isRemoteLeft, isDone bool
}

func (r *fusedReduction) Fetch(ctx context.Context, dst, src device.Span) error {
	if src.Size != r.dst.Size || !device.CanUseKernel(r.function, r.dst, r.local, src) {
		return device.Copy(ctx, dst, src)
	}
	err := r.run(ctx, src)
	r.isDone = err == nil
	return err
}

func (r *fusedReduction) run(ctx context.Context, remote device.Span) error {
	if r.isRemoteLeft {
		return device.Reduce(ctx, r.function, r.dst, remote, r.local)
	}
	return device.Reduce(ctx, r.function, r.dst, r.local, remote)
}
