package weft

import (
	"cmp"
	"context"

	"github.com/weft/weft/internal/collective"
	"github.com/weft/weft/internal/device"
)

// BroadcastBuffer is [Broadcast] on buffers.
//
// As with the other collectives on buffers, every member makes this call: the slice form on any
// member is [ErrMismatch]. Each member may pass host or device memory, and [OnHost] if it has a slice.
func BroadcastBuffer[T any](ctx context.Context, t *Team, buf Buffer[T], root int) error {
	return t.runCollective(ctx, setDeviceBuffers(t, &call{Kind: collective.Broadcast, Root: root}, buf, Buffer[T]{}))
}

// StartBroadcastBuffer starts a [BroadcastBuffer].
func StartBroadcastBuffer[T any](t *Team, buf Buffer[T], root int) Request {
	return t.startCollective(setDeviceBuffers(t, &call{Kind: collective.Broadcast, Root: root}, buf, Buffer[T]{}))
}

// ReduceBuffer is [Reduce] on buffers.
func ReduceBuffer[T Number](ctx context.Context, t *Team, dst, src Buffer[T], op Op, root int) error {
	return t.runCollective(ctx, setDeviceReduction(t, &call{Kind: collective.Reduce, Root: root}, dst, src, op))
}

// StartReduceBuffer starts a [ReduceBuffer].
func StartReduceBuffer[T Number](t *Team, dst, src Buffer[T], op Op, root int) Request {
	return t.startCollective(setDeviceReduction(t, &call{Kind: collective.Reduce, Root: root}, dst, src, op))
}

// AllreduceBuffer is [Allreduce] on buffers.
//
// As with the other reductions on buffers, the result has the same bits as on slices. A member whose buffers
// are on a device combines floats and integers of up to 64 bits there, and other types on the host.
func AllreduceBuffer[T Number](ctx context.Context, t *Team, dst, src Buffer[T], op Op) error {
	return t.runCollective(ctx, setDeviceReduction(t, &call{Kind: collective.Allreduce}, dst, src, op))
}

// StartAllreduceBuffer starts an [AllreduceBuffer].
func StartAllreduceBuffer[T Number](t *Team, dst, src Buffer[T], op Op) Request {
	return t.startCollective(setDeviceReduction(t, &call{Kind: collective.Allreduce}, dst, src, op))
}

// ReduceScatterBuffer is [ReduceScatter] on buffers.
func ReduceScatterBuffer[T Number](ctx context.Context, t *Team, dst, src Buffer[T], op Op) error {
	return t.runCollective(ctx, setDeviceReduction(t, &call{Kind: collective.ReduceScatter}, dst, src, op))
}

// StartReduceScatterBuffer starts a [ReduceScatterBuffer].
func StartReduceScatterBuffer[T Number](t *Team, dst, src Buffer[T], op Op) Request {
	return t.startCollective(setDeviceReduction(t, &call{Kind: collective.ReduceScatter}, dst, src, op))
}

// ReduceScatterVBuffer is [ReduceScatterV] on buffers.
func ReduceScatterVBuffer[T Number](ctx context.Context, t *Team, dst, src Buffer[T], counts []int, op Op) error {
	return t.runCollective(ctx, setDeviceReduction(t, &call{Kind: collective.ReduceScatterV, Counts: counts}, dst, src, op))
}

// StartReduceScatterVBuffer starts a [ReduceScatterVBuffer].
func StartReduceScatterVBuffer[T Number](t *Team, dst, src Buffer[T], counts []int, op Op) Request {
	return t.startCollective(setDeviceReduction(t, &call{Kind: collective.ReduceScatterV, Counts: counts}, dst, src, op))
}

// ScanBuffer is [Scan] on buffers.
func ScanBuffer[T Number](ctx context.Context, t *Team, dst, src Buffer[T], op Op) error {
	return t.runCollective(ctx, setDeviceReduction(t, &call{Kind: collective.Scan}, dst, src, op))
}

// StartScanBuffer starts a [ScanBuffer].
func StartScanBuffer[T Number](t *Team, dst, src Buffer[T], op Op) Request {
	return t.startCollective(setDeviceReduction(t, &call{Kind: collective.Scan}, dst, src, op))
}

// ExclusiveScanBuffer is [ExclusiveScan] on buffers.
func ExclusiveScanBuffer[T Number](ctx context.Context, t *Team, dst, src Buffer[T], op Op) error {
	return t.runCollective(ctx, setDeviceReduction(t, &call{Kind: collective.ExclusiveScan}, dst, src, op))
}

// StartExclusiveScanBuffer starts an [ExclusiveScanBuffer].
func StartExclusiveScanBuffer[T Number](t *Team, dst, src Buffer[T], op Op) Request {
	return t.startCollective(setDeviceReduction(t, &call{Kind: collective.ExclusiveScan}, dst, src, op))
}

// GatherBuffer is [Gather] on buffers.
func GatherBuffer[T any](ctx context.Context, t *Team, dst, src Buffer[T], root int) error {
	return t.runCollective(ctx, setDeviceBuffers(t, &call{Kind: collective.Gather, Root: root}, dst, src))
}

// StartGatherBuffer starts a [GatherBuffer].
func StartGatherBuffer[T any](t *Team, dst, src Buffer[T], root int) Request {
	return t.startCollective(setDeviceBuffers(t, &call{Kind: collective.Gather, Root: root}, dst, src))
}

// GatherVBuffer is [GatherV] on buffers.
func GatherVBuffer[T any](ctx context.Context, t *Team, dst, src Buffer[T], counts []int, root int) error {
	return t.runCollective(ctx, setDeviceBuffers(t, &call{Kind: collective.GatherV, Counts: counts, Root: root}, dst, src))
}

// StartGatherVBuffer starts a [GatherVBuffer].
func StartGatherVBuffer[T any](t *Team, dst, src Buffer[T], counts []int, root int) Request {
	return t.startCollective(setDeviceBuffers(t, &call{Kind: collective.GatherV, Counts: counts, Root: root}, dst, src))
}

// ScatterBuffer is [Scatter] on buffers.
func ScatterBuffer[T any](ctx context.Context, t *Team, dst, src Buffer[T], root int) error {
	return t.runCollective(ctx, setDeviceBuffers(t, &call{Kind: collective.Scatter, Root: root}, dst, src))
}

// StartScatterBuffer starts a [ScatterBuffer].
func StartScatterBuffer[T any](t *Team, dst, src Buffer[T], root int) Request {
	return t.startCollective(setDeviceBuffers(t, &call{Kind: collective.Scatter, Root: root}, dst, src))
}

// ScatterVBuffer is [ScatterV] on buffers.
func ScatterVBuffer[T any](ctx context.Context, t *Team, dst, src Buffer[T], counts []int, root int) error {
	return t.runCollective(ctx, setDeviceBuffers(t, &call{Kind: collective.ScatterV, Counts: counts, Root: root}, dst, src))
}

// StartScatterVBuffer starts a [ScatterVBuffer].
func StartScatterVBuffer[T any](t *Team, dst, src Buffer[T], counts []int, root int) Request {
	return t.startCollective(setDeviceBuffers(t, &call{Kind: collective.ScatterV, Counts: counts, Root: root}, dst, src))
}

// AllgatherBuffer is [Allgather] on buffers.
func AllgatherBuffer[T any](ctx context.Context, t *Team, dst, src Buffer[T]) error {
	return t.runCollective(ctx, setDeviceBuffers(t, &call{Kind: collective.Allgather}, dst, src))
}

// StartAllgatherBuffer starts an [AllgatherBuffer].
func StartAllgatherBuffer[T any](t *Team, dst, src Buffer[T]) Request {
	return t.startCollective(setDeviceBuffers(t, &call{Kind: collective.Allgather}, dst, src))
}

// AllgatherVBuffer is [AllgatherV] on buffers.
func AllgatherVBuffer[T any](ctx context.Context, t *Team, dst, src Buffer[T], counts []int) error {
	return t.runCollective(ctx, setDeviceBuffers(t, &call{Kind: collective.AllgatherV, Counts: counts}, dst, src))
}

// StartAllgatherVBuffer starts an [AllgatherVBuffer].
func StartAllgatherVBuffer[T any](t *Team, dst, src Buffer[T], counts []int) Request {
	return t.startCollective(setDeviceBuffers(t, &call{Kind: collective.AllgatherV, Counts: counts}, dst, src))
}

// AlltoallBuffer is [Alltoall] on buffers.
func AlltoallBuffer[T any](ctx context.Context, t *Team, dst, src Buffer[T]) error {
	return t.runCollective(ctx, setDeviceBuffers(t, &call{Kind: collective.Alltoall}, dst, src))
}

// StartAlltoallBuffer starts an [AlltoallBuffer].
func StartAlltoallBuffer[T any](t *Team, dst, src Buffer[T]) Request {
	return t.startCollective(setDeviceBuffers(t, &call{Kind: collective.Alltoall}, dst, src))
}

// AlltoallVBuffer is [AlltoallV] on buffers.
func AlltoallVBuffer[T any](ctx context.Context, t *Team, dst, src Buffer[T], dstCounts, srcCounts []int) error {
	c := &call{Kind: collective.AlltoallV, Counts: dstCounts, SrcCounts: srcCounts}
	return t.runCollective(ctx, setDeviceBuffers(t, c, dst, src))
}

// StartAlltoallVBuffer starts an [AlltoallVBuffer].
func StartAlltoallVBuffer[T any](t *Team, dst, src Buffer[T], dstCounts, srcCounts []int) Request {
	c := &call{Kind: collective.AlltoallV, Counts: dstCounts, SrcCounts: srcCounts}
	return t.startCollective(setDeviceBuffers(t, c, dst, src))
}

// setDeviceBuffers is setBuffers for buffers.
func setDeviceBuffers[T any](t *Team, c *call, dst, src Buffer[T]) *call {
	return setSpans(t, setBuffers[T](t, c, nil, nil), dst, src)
}

// setDeviceReduction is setReduction for buffers.
func setDeviceReduction[T Number](t *Team, c *call, dst, src Buffer[T], op Op) *call {
	return setSpans(t, setReduction[T](c, nil, nil, op), dst, src)
}

// setSpans makes c the form on buffers of its collective.
func setSpans[T any](t *Team, c *call, dst, src Buffer[T]) *call {
	to, toErr := dst.getSpan(t.endpoint)
	from, fromErr := src.getSpan(t.endpoint)
	var proxyErr error
	c.Dst, c.Src, proxyErr = getProxies(to, from)
	c.Kind, c.ValidationErr, c.Spans = c.Kind.OnBuffers(), cmp.Or(c.ValidationErr, toErr, fromErr, proxyErr), t.collectives.NewSpans()
	c.Spans.Dst, c.Spans.Src = collective.ProxiedSpan{Span: to, Proxy: c.Dst}, collective.ProxiedSpan{Span: from, Proxy: c.Src}
	return c
}

// getProxies returns slices that stand for two spans, and overlap as they do.
func getProxies(a, b device.Span) (aProxy, bProxy []byte, err error) {
	if a.Size < b.Size {
		bProxy, aProxy, err = getProxies(b, a)
		return aProxy, bProxy, err
	}
	aProxy, err = a.Proxy()
	if err == nil && a.Region != b.Region && a.Overlaps(b) {
		// Two segments wrap the same memory.
		offset := int(b.Address() - a.Address())
		if offset < 0 || offset+b.Size > a.Size {
			return nil, nil, newInvalidError("dst and src are in different segments, and overlap in part")
		}
		return aProxy, aProxy[offset:][:b.Size], nil
	}
	bProxy, bErr := b.Proxy()
	return aProxy, bProxy, cmp.Or(err, bErr)
}
