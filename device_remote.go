package weft

import (
	"cmp"
	"context"

	"github.com/weft/weft/internal/arith"
	"github.com/weft/weft/internal/engine"
	"github.com/weft/weft/internal/memory"
)

// PutBuffer is [Remote.Put] from a buffer.
func (r Remote[T]) PutBuffer(ctx context.Context, index int, src Buffer[T]) error {
	return r.newContiguousAccess(index, src, true).run(ctx, "PutBuffer")
}

// StartPutBuffer starts a [Remote.PutBuffer]. src must not change until the request has completed.
// Like every started put and get on buffers, it uses a goroutine, and a flush or a barrier waits for it.
func (r Remote[T]) StartPutBuffer(index int, src Buffer[T]) Request {
	return r.newContiguousAccess(index, src, true).start()
}

// GetBuffer is [Remote.Get] into a buffer.
func (r Remote[T]) GetBuffer(ctx context.Context, dst Buffer[T], index int) error {
	return r.newContiguousAccess(index, dst, false).run(ctx, "GetBuffer")
}

// StartGetBuffer starts a [Remote.GetBuffer]. dst must not be accessed until the request has completed.
func (r Remote[T]) StartGetBuffer(dst Buffer[T], index int) Request {
	return r.newContiguousAccess(index, dst, false).start()
}

// PutBufferLayout is [Remote.PutLayout] from a buffer. Between the devices of node-local peers, one kernel copies all the blocks.
func (r Remote[T]) PutBufferLayout(ctx context.Context, to Layout, src Buffer[T], from Layout) error {
	return r.newLayoutAccess(to, src, from, true).run(ctx, "PutBufferLayout")
}

// StartPutBufferLayout starts a [Remote.PutBufferLayout]. src and the slices that the layouts were made from
// must not change until the request has completed.
func (r Remote[T]) StartPutBufferLayout(to Layout, src Buffer[T], from Layout) Request {
	return r.newLayoutAccess(to, src, from, true).start()
}

// GetBufferLayout is [Remote.GetLayout] into a buffer.
func (r Remote[T]) GetBufferLayout(ctx context.Context, dst Buffer[T], to, from Layout) error {
	return r.newLayoutAccess(from, dst, to, false).run(ctx, "GetBufferLayout")
}

// StartGetBufferLayout starts a [Remote.GetBufferLayout]. dst and the slices that the layouts were made from
// must not be accessed until the request has completed.
func (r Remote[T]) StartGetBufferLayout(dst Buffer[T], to, from Layout) Request {
	return r.newLayoutAccess(from, dst, to, false).start()
}

// PutBufferSignal is [Remote.PutBuffer] followed by a signal: a rank that observes the signal also observes the data,
// as do the kernels that it then launches. No kernel may wait for the signal, since weft's copies may queue behind it.
// If the put fails, the signal is not applied. It returns once both have taken effect.
func (r Remote[T]) PutBufferSignal(ctx context.Context, index int, src Buffer[T], signal Signal) error {
	return r.newContiguousAccess(index, src, true).withSignal(signal).run(ctx, "PutBufferSignal")
}

// StartPutBufferSignal starts a [Remote.PutBufferSignal].
func (r Remote[T]) StartPutBufferSignal(index int, src Buffer[T], signal Signal) Request {
	return r.newContiguousAccess(index, src, true).withSignal(signal).start()
}

// PutBufferLayoutSignal is [Remote.PutBufferLayout] followed by a signal, as in [Remote.PutBufferSignal].
func (r Remote[T]) PutBufferLayoutSignal(ctx context.Context, to Layout, src Buffer[T], from Layout, signal Signal) error {
	return r.newLayoutAccess(to, src, from, true).withSignal(signal).run(ctx, "PutBufferLayoutSignal")
}

// StartPutBufferLayoutSignal starts a [Remote.PutBufferLayoutSignal].
func (r Remote[T]) StartPutBufferLayoutSignal(to Layout, src Buffer[T], from Layout, signal Signal) Request {
	return r.newLayoutAccess(to, src, from, true).withSignal(signal).start()
}

// bufferAccess is a put or get on a buffer, or why its arguments are invalid.
type bufferAccess struct {
	access engine.Access
	target *region
	err    error
}

func (r Remote[T]) newAccess(index, count int, local Buffer[T], isPut bool) bufferAccess {
	p, requiredFlags := r.region.orInvalid(), memory.Readable
	if isPut {
		requiredFlags = memory.Writable
	}
	if err := p.checkAccess(requiredFlags, index, count); err != nil {
		return bufferAccess{target: p, err: err}
	}
	span, err := local.getOriginSpan(p.owner.team.endpoint)
	a := bufferAccess{engine.NewAccess(p.getLocation(index), span, isPut), p, err}
	a.access.Target = (*regionMapper)(p)
	return a
}

func (r Remote[T]) newContiguousAccess(index int, local Buffer[T], isPut bool) bufferAccess {
	return r.newAccess(index, local.Len(), local, isPut)
}

func (r Remote[T]) newLayoutAccess(remoteLayout Layout, local Buffer[T], localLayout Layout, isPut bool) bufferAccess {
	a := r.newAccess(0, 0, local, isPut)
	if a.err == nil {
		_, a.err = a.target.measureLayouts(&remoteLayout.l, &localLayout.l, local.Len())
		a.access = a.access.WithShapes(engine.StridedShape{Layout: remoteLayout.l, Length: r.Len()},
			engine.StridedShape{Layout: localLayout.l, Length: local.Len()}, a.target.elementSize)
	}
	return a
}

func (a bufferAccess) withSignal(signal Signal) bufferAccess {
	words, f := signal.Words.region.orInvalid(), getFunction[uint64](signal.Op)
	a.err = cmp.Or(a.target.checkSignalTarget(words), a.err)
	if a.err == nil {
		_, a.err = words.prepareAtomics(noWaitContext, f, arith.Updating, signal.Index, 1)
		a.access = a.access.WithSignal(&engine.Signal{At: words.getLocation(signal.Index), Function: f, Operand: signal.Operand})
		a.access.SignalTarget = (*regionMapper)(words)
	}
	return a
}

func (a bufferAccess) run(ctx context.Context, call string) error {
	if a.err != nil {
		return wrapError(call, a.err)
	}
	return wrapError(call, a.target.member.RunAccess(ctx, a.access))
}

func (a bufferAccess) start() Request {
	if a.err != nil {
		return newFailedRequest(a.err)
	}
	return Request{a.target.member.StartAccess(a.access)}
}

// regionMapper is a region as an engine.Mapper.
type regionMapper region

func (p *regionMapper) Map(ctx context.Context) (*memory.Mapping, error) {
	return (*region)(p).prepareAccess(ctx, 0, 0, 0)
}

func (p *regionMapper) FinishAccess(m *memory.Mapping, wrote bool, size int) error {
	return (*region)(p).finishAccess(m, getCopyKind(wrote), size)
}

func (p *regionMapper) ApplySignal(m *memory.Mapping, signal engine.Signal) error {
	index := (int(signal.At.Offset) - p.offset) / p.elementSize
	_, err := (*region)(p).applyMappedAtomic(m, signal.Function, index, signal.Operand, 0)
	return err
}
