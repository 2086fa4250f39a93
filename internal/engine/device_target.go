package engine

import (
	"context"
	"errors"

	"github.com/weft/weft/internal/arith"
	"github.com/weft/weft/internal/device"
	"github.com/weft/weft/internal/flowcontrol"
	"github.com/weft/weft/internal/layout"
	"github.com/weft/weft/internal/memory"
	"github.com/weft/weft/internal/wire"
)

// A request for device memory covers at most one chunk. It joins a queue of its connection, which a goroutine serves in order,
// and holds credit until its response has left. Requests for host memory overtake it, but a Flush does not.

// stagingRatio is the bytes of a chunk that one byte of credit covers.
const stagingRatio = 16

// getDeviceRequestCost returns the credit for a request whose body is head, which starts with a RemoteRange, and then
// tailSize more bytes.
func getDeviceRequestCost(head []byte, tailSize int) int {
	remoteRange, _, _ := wire.ParseRemoteRange(head)
	size := int(min(remoteRange.Size, device.ChunkSize))
	return flowcontrol.FrameCost + len(head) + tailSize + min(size, wire.MaxInline) + size/stagingRatio
}

func (o *op) getInlineSize() int {
	if o.inline {
		return len(o.buf)
	}
	return 0
}

// mayHaveOvertakenDevice reports whether requests for device memory may be unfinished in spite of the response to o.
func (o *op) mayHaveOvertakenDevice() bool {
	return o.channel == wire.RMAChannel && o.member.lastDeviceRequest > o.member.flushed[rmaIssued] && o.header.Kind() != wire.Flush
}

// resolveDeviceRange is resolveRange for the request h.
func (s *rmaState) resolveDeviceRange(h wire.Header, remoteRange wire.RemoteRange) (*memory.Binding, wire.Status) {
	need := memory.Readable
	switch h.Kind() {
	case wire.Put:
		need = memory.Writable
	case wire.Atomic:
		need = GetAtomicAccessFlags(arith.Function(h.Aux()).Op(), h.Meta&wire.Fetches != 0)
	case wire.PutStrided, wire.GetStrided:
		return nil, wire.Malformed
	}
	switch b := s.findBinding(remoteRange.Key); {
	case b == nil || b.Segment.Device == nil:
		return nil, wire.BadKey
	case b.Key.Flags&need != need:
		return nil, wire.Denied
	case remoteRange.Size > device.ChunkSize:
		return nil, wire.Malformed
	case !hasBlocks(h) && !device.RegionOf(b.Segment).Contains(remoteRange.Offset, remoteRange.Size):
		return nil, wire.OutOfRange
	default:
		return b, wire.OK
	}
}

func hasBlocks(h wire.Header) bool { return h.Kind() != wire.Atomic && h.Aux() == wire.HasBlocks }

func (e *Engine) onDeviceRequest(c *conn, h wire.Header, body []byte) {
	remoteRange, rest, _ := wire.ParseRemoteRange(body)
	cost, size := getDeviceRequestCost(body, 0), int(remoteRange.Size)
	isStreamed := h.Kind() == wire.Put && (hasBlocks(h) || len(rest) != size)
	if h.Kind() == wire.Put {
		h.Meta &^= wire.More
	}
	b, status := e.rma.resolveDeviceRange(h, remoteRange)
	if status == wire.OK && isStreamed && (size == 0 || len(rest) > 0 && !hasBlocks(h) || !c.isUnusedID(h.Word)) {
		status = wire.Malformed
	}
	if status != wire.OK {
		e.sendResponse(c, h, status, nil, cost)
		return
	}
	transfer := e.newInbound(c, nil, h, cost)
	if transfer == nil {
		return
	}
	transfer.header = append(transfer.header, body...)
	if !isStreamed {
		e.enqueueDeviceRequest(transfer)
		return
	}
	transfer.chunk = device.RegionOf(b.Segment).Device.GetChunk(size)
	transfer.id, transfer.data, transfer.size = h.Word, transfer.chunk.Bytes, size
	c.incoming.set(transfer.id, transfer)
}

func (e *Engine) enqueueDeviceRequest(transfer *inboundTransfer) {
	c := transfer.conn
	if c.deviceRequests.Empty() {
		s, _ := e.devices.servers.Get().(*deviceServer)
		if s == nil {
			s = &deviceServer{e: e}
			s.start = s.run
		}
		s.conn = c
		e.devices.goroutines.Go(s.start)
	}
	c.deviceRequests.PushBack(&transfer.queueNode)
}

// deviceServer is the goroutine that serves the deviceRequests of a connection. It is reused.
type deviceServer struct {
	e    *Engine
	conn *conn
	// start is run, bound once so that starting it does not allocate.
	start     func()
	blocks    []layout.Span
	selection device.Selection
}

func (s *deviceServer) run() {
	e, c := s.e, s.conn
	e.mu.lock()
	for !c.deviceRequests.Empty() {
		transfer := c.deviceRequests.Front().Item
		remoteRange, rest, _ := wire.ParseRemoteRange(transfer.header)
		var result []byte
		status := wire.OK
		if transfer.first.Kind() != wire.Flush {
			var b *memory.Binding
			if b, status = e.rma.resolveDeviceRange(transfer.first, remoteRange); status == wire.OK {
				e.unlockAndHandOff()
				result, status = s.serve(transfer, b, remoteRange, rest)
				e.mu.lock()
			}
		}
		c.deviceRequests.Remove(&transfer.queueNode)
		e.respondFromDevice(transfer, status, result)
		e.flushFromDevice()
	}
	e.unlockAndHandOff()
	s.conn, s.selection.Span = nil, device.Span{}
	e.devices.servers.Put(s)
}

// serve is called without the lock. The result is in transfer.chunk.
func (s *deviceServer) serve(
	transfer *inboundTransfer, b *memory.Binding, remoteRange wire.RemoteRange, rest []byte,
) (result []byte, status wire.Status) {
	h, r, size := transfer.first, device.RegionOf(b.Segment), int(remoteRange.Size)
	r.Accesses.RLock()
	defer r.Accesses.RUnlock()
	switch {
	case b.Revoked.Load():
		return nil, wire.BadKey
	case size == 0:
		return nil, wire.OK
	case !s.selectBlocks(h, r, remoteRange, rest):
		return nil, wire.OutOfRange
	case transfer.chunk.Bytes == nil:
		transfer.chunk = r.Device.GetChunk(size)
	}
	data := transfer.chunk.Bytes
	switch h.Kind() {
	case wire.Put:
		if !hasBlocks(h) {
			copy(data, rest)
		}
		return nil, getDeviceStatus(s.selection.Unpack(context.Background(), data))
	case wire.Get:
		return data, getDeviceStatus(s.selection.Pack(context.Background(), data))
	}
	target, _ := s.selection.TakeContiguous(size)
	f := arith.Function(h.Aux())
	operands, compare, ok := splitOperands(h, remoteRange, rest)
	if !ok || !memory.Aligned(f.Type().Size(), uintptr(target.Address())) {
		return nil, wire.BadOperator
	}
	if h.Meta&wire.Fetches != 0 {
		result = data
	}
	return result, getDeviceStatus(target.Atomic(f, operands, compare, result))
}

// selectBlocks sets s.selection to the memory that a request names, and reports whether that is in r and has the request's size.
func (s *deviceServer) selectBlocks(h wire.Header, r *device.Region, remoteRange wire.RemoteRange, rest []byte) bool {
	s.blocks = s.blocks[:0]
	if !hasBlocks(h) {
		s.blocks = append(s.blocks, layout.Span{Index: int(remoteRange.Offset), Len: int(remoteRange.Size)})
	}
	for ; hasBlocks(h) && len(rest) >= wire.BlockSize; rest = rest[wire.BlockSize:] {
		offset, size := wire.ParseBlock(rest)
		s.blocks = append(s.blocks, layout.Span{Index: int(offset), Len: int(size)})
	}
	selected := layout.Vector(s.blocks)
	if size, err := selected.Measure(r.Size); err != nil || size != int(remoteRange.Size) {
		return false
	}
	s.selection.Span = r.Span()
	s.selection.Cursor.Reset(&selected, r.Size, 1)
	return true
}

// respondFromDevice frees a request that has been served. Its credit passes to the response.
func (e *Engine) respondFromDevice(transfer *inboundTransfer, status wire.Status, result []byte) {
	c, request, cost, chunk := transfer.conn, transfer.first, transfer.cost, transfer.chunk
	transfer.cost, transfer.chunk = 0, device.Chunk{}
	e.freeInbound(transfer)
	if status != wire.OK {
		result = nil
	}
	if len(result) <= wire.MaxInline {
		c.channels[wire.RMAChannel].window.Uncharge(cost, &e.inbound.unexpectedPool)
		e.sendResponse(c, request, status, result, cost)
		chunk.Release()
		return
	}
	o := e.newSend(c, nil, wire.Header{Meta: wire.Meta(wire.Response, wire.ResponseChannel, 0) | wire.More, Word: request.Word})
	o.detached, o.id, o.heldCredit = true, request.Word|wire.ResponseID, cost
	o.buf, o.remaining, o.chunk = result, len(result), chunk
	e.submitSend(o, keepLock)
}

// waitForDeviceAccesses waits for the requests that may have passed their check of a revoked binding. It needs no lock.
func waitForDeviceAccesses(b *memory.Binding) {
	if r := device.RegionOf(b.Segment); r != nil {
		r.Accesses.Lock()
		defer r.Accesses.Unlock()
	}
}

// getDeviceStatus returns the status that reports the result of a device operation to a peer.
func getDeviceStatus(err error) wire.Status {
	switch {
	case err == nil:
		return wire.OK
	case errors.Is(err, ErrClosed) || errors.Is(err, ErrInvalid):
		return wire.BadKey
	}
	return wire.DeviceFailed
}
