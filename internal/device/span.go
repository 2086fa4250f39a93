package device

import (
	"bytes"
	"cmp"
	"context"
	"fmt"

	"github.com/weft/weft/internal/arith"
	"github.com/weft/weft/internal/memory"
	"github.com/weft/weft/internal/raw"
)

// maxCopySize bounds one device-to-device copy, and so the latency of cancellation.
const maxCopySize = 256 << 20

// ErrOverlap is the error of a copy between different spans of a device that overlap.
var ErrOverlap = fmt.Errorf("%w: the source and the destination overlap on a device", memory.ErrInvalid)

// Span is Size bytes of host or device memory.
type Span struct {
	// Host is used if Region is nil.
	Host   []byte
	Region *Region
	Offset int
	Size   int
	// requiredEvents is the number of the region's events that must complete before the span is accessed.
	requiredEvents uint64
}

// HostSpan returns b as a span.
func HostSpan(b []byte) Span { return Span{Host: b, Size: len(b)} }

// Slice returns the bytes from start up to end, which are within the span. An empty result has no Region.
func (s Span) Slice(start, end int) Span {
	switch {
	case start == end:
		return Span{}
	case s.Region == nil:
		return HostSpan(s.Host[start:end])
	}
	s.Offset += start
	s.Size = end - start
	return s
}

// Ordered returns the span for an operation that must follow all earlier calls of Region.OrderAfter.
func (s Span) Ordered() Span {
	if s.Region != nil {
		s.requiredEvents = s.Region.recordedEvents.Load()
	}
	return s
}

// Ready reports whether the work that the span is ordered after has succeeded.
func (s Span) Ready() bool {
	return s.requiredEvents == 0 || s.Region.completedEvents.Load() >= s.requiredEvents
}

// Resolved reports whether the span is ready, or never will be.
func (s Span) Resolved() bool { return s.Ready() || s.Region.CachedErr() != nil }

// Address returns the device or host address of the first byte.
func (s Span) Address() uint64 {
	if s.Region == nil {
		return uint64(raw.Address(s.Host))
	}
	return s.Region.Address + uint64(s.Offset)
}

// Overlaps reports whether two spans of one process have a byte in common.
func (s Span) Overlaps(other Span) bool {
	x, y := s.Address(), other.Address()
	sameAddressSpace := (s.Region == nil) == (other.Region == nil)
	return sameAddressSpace && x < y+uint64(other.Size) && y < x+uint64(s.Size) && s.Size > 0 && other.Size > 0
}

// Copy copies between spans of one size that are ready.
func Copy(ctx context.Context, dst, src Span) error {
	switch {
	case dst.Region == nil && src.Region == nil:
		copy(dst.Host, src.Host)
		return nil
	case dst.Region == nil:
		return src.copyStaged(ctx, dst.Host, false)
	case src.Region == nil:
		return dst.copyStaged(ctx, src.Host, true)
	case dst.Address() == src.Address():
		return cmp.Or(dst.Region.Err(), src.Region.Err())
	case dst.Overlaps(src):
		return ErrOverlap
	}
	err := src.Region.Acquire()
	if err != nil {
		return err
	}
	defer src.Region.Release()
	for done := 0; done < src.Size && err == nil; done += maxCopySize {
		end := min(done+maxCopySize, src.Size)
		err = dst.Region.run(ctx, func(w *worker) error { return w.copyRange(dst.Slice(done, end), src.Slice(done, end)) })
	}
	return err
}

// copyRange submits a copy between spans of one size, on any devices.
func (w *worker) copyRange(dst, src Span) error {
	to, from := dst.Region, src.Region
	if to.DeviceIndex != from.DeviceIndex || to.IsCopyOnly {
		return w.CopyPeer(dst.Address(), src.Address(), src.Size, to.DeviceIndex, from.DeviceIndex)
	}
	return w.Copy(dst.Address(), src.Address(), src.Size)
}

// Atomic is arith.Apply on a device span of at most ChunkSize/2 bytes, staged through host memory.
func (s Span) Atomic(f arith.Function, operand, compare, old []byte) error {
	s.Region.atomicsMu.Lock()
	defer s.Region.atomicsMu.Unlock()
	chunk := s.Region.Device.GetChunk(2 * s.Size)
	defer chunk.Release()
	before, after := chunk.Bytes[:s.Size], chunk.Bytes[s.Size:]
	if err := s.Download(context.Background(), before); err != nil {
		return err
	}
	copy(after, before)
	arith.Apply(f, after, operand, compare, old)
	// Writing back an unchanged value could undo a concurrent put, which a failed swap on the host never does.
	if bytes.Equal(before, after) {
		return nil
	}
	return s.Upload(context.Background(), after)
}
