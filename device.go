package weft

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/weft/weft/internal/device"
	"github.com/weft/weft/internal/memory"
	"github.com/weft/weft/internal/raw"
	"github.com/weft/weft/internal/wire"
)

// A DeviceSegment is memory of a GPU, which the CPU cannot access. [OnDevice] makes it the source or
// destination of an operation, and [DeviceSegment.Bind] lets other ranks access it. It belongs to one
// endpoint, and is closed with that endpoint at the latest. The endpoint needs the option of package cuda.
type DeviceSegment struct {
	endpoint *Endpoint
	segment  *Segment
	region   *device.Region
}

// NewDeviceSegment allocates size zeroed bytes on the host's device with the given index, from 0. The first
// segment on a device opens it, which is slow. With no driver or device the error wraps [errors.ErrUnsupported].
func (e *Endpoint) NewDeviceSegment(index, size int) (*DeviceSegment, error) {
	s, err := e.newDeviceSegment(index, size, func(d device.Driver) (device.Allocation, error) { return d.Allocate(size) })
	return s, wrapError("NewDeviceSegment", err)
}

// DeviceSegmentAt wraps size bytes at an address on device index, which another library has allocated. Close the
// segment before that library frees them. Memory that is not all on that device, such as the host's, is [ErrInvalid].
func (e *Endpoint) DeviceSegmentAt(index int, address uintptr, size int) (*DeviceSegment, error) {
	wrap := func(d device.Driver) (device.Allocation, error) { return d.Wrap(uint64(address), size) }
	s, err := e.newDeviceSegment(index, size, wrap)
	return s, wrapError("DeviceSegmentAt", err)
}

func (e *Endpoint) newDeviceSegment(index, size int, allocate func(device.Driver) (device.Allocation, error)) (*DeviceSegment, error) {
	switch {
	case e.devices == nil:
		return nil, fmt.Errorf("device memory requires the option cuda.Memory: %w", errors.ErrUnsupported)
	case size < 0:
		return nil, newInvalidError("the segment size %d is negative", size)
	}
	r, err := e.devices.NewRegion(index, allocate)
	if err != nil {
		return nil, err
	}
	return &DeviceSegment{e, &Segment{memory: r.NewSegment(), bindings: map[*Endpoint]*memory.Binding{}}, r}, nil
}

var errNoDeviceSegment = newInvalidError("the device segment is nil or zero")

func (s *DeviceSegment) isZero() bool { return s == nil || s.region == nil }

// Address returns the segment's address on its device, for kernels and other libraries.
func (s *DeviceSegment) Address() uintptr {
	if s.isZero() {
		return 0
	}
	return uintptr(s.region.Address)
}

// Bind is [Endpoint.Bind] to the segment's endpoint. With the key, a [Remote] takes puts, gets,
// signals and atomics as on the host, but no active messages or [Watch]. Only with
// exactly ReadWrite do the devices of node-local peers copy to and from it directly.
func (s *DeviceSegment) Bind(rights Rights) (Key, error) {
	if s.isZero() {
		return Key{}, wrapError("Bind", errNoDeviceSegment)
	}
	return s.endpoint.Bind(s.segment, rights)
}

// After orders the operations that this rank begins on the segment from now on after the work that
// is now in a stream of its device. It does not wait. Stream 0 is the default one. Accesses
// through a key are not delayed. If that work fails, so do those operations.
//
// Once an operation has completed, work in any stream sees its effects. [DeviceSegment.Before] has a stream wait for that.
func (s *DeviceSegment) After(stream uintptr) error {
	if s.isZero() {
		return wrapError("After", errNoDeviceSegment)
	}
	return wrapError("After", s.region.OrderAfter(stream))
}

// Before has the work that is submitted to a stream of the segment's device from now on wait until request has ended.
// It does not wait for either. It consumes request, and returns one with the same outcome, or else request and an error.
// The stream also continues if the request fails, or is canceled.
//
// CUDA does not see this dependency. Until the request has ended, no thread may make a call that synchronizes the
// device, as [Endpoint.NewDeviceSegment], freeing memory and loading a kernel can, or it may wait until the request is canceled.
func (s *DeviceSegment) Before(stream uintptr, request Request) (Request, error) {
	if s.isZero() {
		return request, wrapError("Before", errNoDeviceSegment)
	}
	if err := s.region.CachedErr(); err != nil {
		return request, wrapError("Before", err)
	}
	hold, err := s.region.Device.HoldStream(stream)
	if err != nil {
		return request, wrapError("Before", err)
	}
	return Request{s.endpoint.engine.ReleaseAfter(request.request, hold)}, nil
}

// Close revokes the segment's key, fails the operations on it with [ErrClosed], and frees what weft allocated. It waits
// for the streams given to After, for the process's requests given to Before, and for node-local peers to release the memory,
// which they do automatically unless their process is stopped or has such a request. If ctx ends first,
// closing continues in the background, and a second Close waits again.
func (s *DeviceSegment) Close(ctx context.Context) error {
	if s.isZero() {
		return wrapError("Close", errNoDeviceSegment)
	}
	err := s.segment.close()
	s.endpoint.engine.CloseRegion(s.region)
	return wrapError("Close", cmp.Or(err, s.region.WaitUntilFreed(ctx)))
}

// A Buffer is elements of type T on a device or on the host. It is a small value, and the zero Buffer has
// no elements. Each call that takes one is like the call on a slice whose name it shares, and the other
// end may be either kind of memory. If it was made from an invalid argument, every operation on it fails.
type Buffer[T any] struct {
	span device.Span
	// segment is nil on the host.
	segment *DeviceSegment
	err     error
}

// OnDevice returns a segment's memory as elements of type T, leaving out any bytes after the last whole one.
func OnDevice[T any](s *DeviceSegment) Buffer[T] {
	if s.isZero() {
		return Buffer[T]{err: errNoDeviceSegment}
	}
	if !isValidElement[T]() {
		return Buffer[T]{err: checkElement[T]()}
	}
	return Buffer[T]{span: s.region.Span().Slice(0, s.region.Size-s.region.Size%sizeOf[T]()), segment: s}
}

// OnHost returns a slice as a buffer. That needs no device, and no option.
func OnHost[T any](slice []T) Buffer[T] {
	if !isValidElement[T]() {
		return Buffer[T]{err: checkElement[T]()}
	}
	return Buffer[T]{span: device.HostSpan(raw.Bytes(slice))}
}

// Len returns the number of elements.
func (b Buffer[T]) Len() int { return b.span.Size / max(sizeOf[T](), 1) }

// Slice returns the elements from start up to end.
func (b Buffer[T]) Slice(start, end int) Buffer[T] {
	if start < 0 || end < start || end > b.Len() {
		err := newInvalidError("elements %d to %d are out of range for a buffer of %d", start, end, b.Len())
		return Buffer[T]{err: cmp.Or(b.err, err)}
	}
	b.span = b.span.Slice(start*sizeOf[T](), end*sizeOf[T]())
	return b
}

// getSpan returns the memory of b for an operation that starts now on e.
func (b Buffer[T]) getSpan(e *Endpoint) (device.Span, error) {
	switch {
	case b.err != nil || !isValidElement[T]():
		return device.Span{}, cmp.Or(b.err, checkElement[T]())
	case b.segment != nil && b.segment.endpoint != e:
		return device.Span{}, newInvalidError("the device segment belongs to another endpoint")
	}
	return b.span.Ordered(), nil
}

// getOriginSpan is getSpan for a send, put or get. A peer can observe an empty one, so that keeps its region while it has to wait.
func (b Buffer[T]) getOriginSpan(e *Endpoint) (device.Span, error) {
	span, err := b.getSpan(e)
	if err == nil && span.Size == 0 && b.segment != nil {
		if empty := (device.Span{Region: b.segment.region}).Ordered(); !empty.Ready() {
			return empty, nil
		}
	}
	return span, err
}

// CopyBuffer copies src to dst, which has the same length. It is local. On a device the two must not overlap.
func CopyBuffer[T any](ctx context.Context, dst, src Buffer[T]) error {
	var e *Endpoint
	if s := cmp.Or(dst.segment, src.segment); s != nil {
		e = s.endpoint
	}
	to, toErr := dst.getSpan(e)
	from, fromErr := src.getSpan(e)
	switch {
	case toErr != nil || fromErr != nil:
		return wrapError("CopyBuffer", cmp.Or(toErr, fromErr))
	case to.Size != from.Size:
		return wrapError("CopyBuffer", newInvalidError("dst has %d elements and src has %d", dst.Len(), src.Len()))
	case e == nil:
		return device.Copy(ctx, to, from)
	}
	return wrapError("CopyBuffer", e.engine.CopySpan(ctx, to, from))
}

// SendBuffer is [Send] from a buffer, and any kind of receive can match the message. From a device
// to a rank of the same host, even a short message waits for its receive, or until that rank
// waits for something else and buffers the message in host memory.
func SendBuffer[T any](ctx context.Context, to *Peer, tag Tag, src Buffer[T]) error {
	return waitForRequest(ctx, "SendBuffer", StartSendBuffer(to, tag, src).request)
}

// StartSendBuffer starts a [SendBuffer]. src must not change until the request has completed.
func StartSendBuffer[T any](to *Peer, tag Tag, src Buffer[T]) Request {
	if !to.isValidDestination(tag) {
		return newFailedRequest(newSendArgumentError[T](to, tag))
	}
	span, err := src.getOriginSpan(to.team.endpoint)
	if err != nil {
		return newFailedRequest(err)
	}
	return Request{to.source.Member.StartSendSpan(wire.TaggedChannel, uint64(tag), span, getMessageType[T](), false)}
}

// RecvBuffer is [Recv] into a buffer, of a message from any send. If ctx ends when the
// message is already in host memory, as a short one from the host or a network
// soon is, it still waits for the streams given to [DeviceSegment.After].
func RecvBuffer[T any](ctx context.Context, from *Peer, tag Tag, dst Buffer[T]) (Status, error) {
	span, err := dst.getReceiveSpan(from)
	if err != nil {
		return skipReceive("RecvBuffer", err)
	}
	result, err := from.source.RecvSpan(ctx, uint64(tag), span, newReceiveElement[T](), nil)
	return newStatus(result), wrapError("RecvBuffer", err)
}

// StartRecvBuffer starts a [RecvBuffer], which on a device uses a goroutine. dst must not be
// accessed until the request has completed.
func StartRecvBuffer[T any](from *Peer, tag Tag, dst Buffer[T]) Request {
	span, err := dst.getReceiveSpan(from)
	if err != nil {
		return from.newSkippedReceive(err)
	}
	return Request{from.source.StartRecvSpan(uint64(tag), span, newReceiveElement[T](), nil)}
}

func (b Buffer[T]) getReceiveSpan(source *Peer) (device.Span, error) {
	if source.err != nil {
		return device.Span{}, source.err
	}
	return b.getSpan(source.team.endpoint)
}
