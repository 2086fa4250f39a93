package device

import (
	"cmp"
	"context"

	"github.com/weft/weft/internal/arith"
)

// CanReduce reports whether the device has a kernel for f.
func (d *Device) CanReduce(f arith.Function) bool { return d.driver.CanReduce(f) }

// hasLoadedKernel loads the kernel for f if it can now, and reports whether that has been done.
func (d *Device) hasLoadedKernel(f arith.Function) bool {
	if !d.driver.IsKernelLoaded(f) && d.CanReduce(f) {
		d.runOrDefer("cannot load a kernel; reducing on the host", func() error { return d.driver.LoadKernel(f) })
	}
	return d.driver.IsKernelLoaded(f)
}

// CanUseKernel reports whether Reduce uses a kernel: whether one device can access all the operands, and they are aligned.
func CanUseKernel(f arith.Function, dst, left, right Span) bool {
	isOperand := func(s Span) bool {
		return s.Region != nil && s.Region.Device == dst.Region.Device && !s.Region.IsCopyOnly && s.Address()%uint64(f.Type().Size()) == 0
	}
	return isOperand(dst) && isOperand(left) && isOperand(right) && dst.Region.Device.hasLoadedKernel(f)
}

// Reduce is arith.Reduce on spans that are ready and not empty.
func Reduce(ctx context.Context, f arith.Function, dst, left, right Span) error {
	r := cmp.Or(dst.Region, left.Region, right.Region)
	if r == nil {
		arith.Reduce(f, dst.Host, left.Host, right.Host)
		return nil
	}
	if !CanUseKernel(f, dst, left, right) {
		return r.Device.reduceOnHost(ctx, f, dst, left, right)
	}
	return r.runWith(ctx, []*Region{left.Region, right.Region}, func(w *worker) error {
		return w.Reduce(f, dst.Address(), left.Address(), right.Address(), dst.Size)
	})
}

// reduceOnHost stages the operands a chunk at a time.
func (d *Device) reduceOnHost(ctx context.Context, f arith.Function, dst, left, right Span) error {
	leftChunk, rightChunk := d.GetChunk(min(dst.Size, ChunkSize)), d.GetChunk(min(dst.Size, ChunkSize))
	defer leftChunk.Release()
	defer rightChunk.Release()
	for start := 0; start < dst.Size; start += ChunkSize {
		end := min(start+ChunkSize, dst.Size)
		x, y := leftChunk.Bytes[:end-start], rightChunk.Bytes[:end-start]
		if err := cmp.Or(left.Slice(start, end).Download(ctx, x), right.Slice(start, end).Download(ctx, y)); err != nil {
			return err
		}
		arith.Reduce(f, x, x, y)
		if err := dst.Slice(start, end).Upload(ctx, x); err != nil {
			return err
		}
	}
	return nil
}
