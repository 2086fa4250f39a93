package engine

import (
	"github.com/weft/weft/internal/arith"
	"github.com/weft/weft/internal/flowcontrol"
	"github.com/weft/weft/internal/layout"
	"github.com/weft/weft/internal/list"
	"github.com/weft/weft/internal/memory"
	"github.com/weft/weft/internal/ordered"
	"github.com/weft/weft/internal/raw"
	"github.com/weft/weft/internal/wire"
)

// This is the target's side of RMA by message. It validates every request, whatever the origin has checked, and a rejected
// request changes no memory.

// segmentRange is a checked part of a bound segment.
type segmentRange struct {
	binding *memory.Binding
	bytes   []byte
}

// rmaState is the engine's state for one-sided access.
type rmaState struct {
	segments *memory.Table
	// lastBinding caches the latest lookup in segments.
	lastBinding *memory.Binding
	// pausedWriters holds the peers that await a WriteSubscription, and forwardedBindings the bindings given to RelayWrites.
	pausedWriters     map[*conn]struct{}
	forwardedBindings map[*memory.Binding]struct{}
	freeOffloads      list.FreeList[offload]
	freeFragments     list.FreeList[fragmentedRMA]
}

func (s *rmaState) findBinding(id uint64) *memory.Binding {
	if s.lastBinding == nil || s.lastBinding.Key.ID != id {
		s.lastBinding = s.segments.Find(id)
	}
	return s.lastBinding
}

func (s *rmaState) resolveRange(remoteRange wire.RemoteRange, need memory.Flags) (segmentRange, wire.Status) {
	b := s.findBinding(remoteRange.Key)
	if b == nil {
		return segmentRange{}, wire.BadKey
	}
	if b.Key.Flags&need != need {
		return segmentRange{}, wire.Denied
	}
	if b.Segment.Device != nil {
		return segmentRange{}, wire.HostOnly
	}
	bytes, inside := b.Slice(remoteRange.Offset, remoteRange.Size)
	if !inside {
		return segmentRange{}, wire.OutOfRange
	}
	return segmentRange{b, bytes}, wire.OK
}

// notifyWrite wakes whoever waits on a word of the segment.
func (e *Engine) notifyWrite(b *memory.Binding) {
	if b.Segment.Control.TakeWakeupRequest() {
		e.wakeSegmentWatchers(b)
	}
}

func (e *Engine) wakeSegmentWatchers(b *memory.Binding) {
	e.waiters.signalGeneral()
	if b != nil && b.OnWrite != nil {
		b.OnWrite()
	}
}

func (e *Engine) onRMARequest(c *conn, h wire.Header, body []byte) {
	remoteRange, rest, ok := wire.ParseRemoteRange(body)
	if !ok || h.Channel() != wire.RMAChannel {
		e.failProtocol(c, h)
		return
	}
	e.ticker.notePeerRequest()
	if h.Meta&wire.ToDevice != 0 {
		e.onDeviceRequest(c, h, body)
		return
	}
	// The credit for a request covers its response, which may have to be queued.
	cost := flowcontrol.FrameCost
	if (h.Kind() == wire.Get || h.Kind() == wire.GetStrided || h.Kind() == wire.Atomic && h.Meta&wire.Fetches != 0) &&
		remoteRange.Size <= wire.MaxInline {
		cost += int(remoteRange.Size)
	}
	var result []byte
	var status wire.Status
	responded := false
	switch h.Kind() {
	case wire.Put:
		status, responded = e.servePut(c, h, remoteRange, rest)
		h.Meta &^= wire.More
	case wire.Get:
		var source segmentRange
		source, status = e.rma.resolveRange(remoteRange, memory.Readable)
		result = source.bytes
		switch {
		case len(result) > wire.MaxInline:
			if o := e.newStreamedResponse(c, h, source); o != nil {
				if source.binding.Segment.MayFault {
					o.buf, o.unstaged = nil, o.buf
				}
				e.enqueueSend(o)
				e.links.scheduleFlush(c)
			}
			return
		case status == wire.OK && source.binding.Segment.MayFault:
			result = e.scratch[:len(result)]
			if raw.CatchFault(func() { copy(result, source.bytes) }) {
				result, status = nil, wire.MemoryFault
			}
		}
	case wire.Atomic:
		result, status = e.serveAtomic(h, remoteRange, rest)
	case wire.PutStrided:
		status = e.servePutStrided(c, h, remoteRange, rest)
	default:
		result, status = e.serveStrided(h, remoteRange, rest)
	}
	if !responded {
		e.sendResponse(c, h, status, result, cost)
	}
}

// servePut reports true if it has taken care of the response.
func (e *Engine) servePut(c *conn, h wire.Header, remoteRange wire.RemoteRange, data []byte) (wire.Status, bool) {
	signal, data, ok := splitSignal(h, data)
	if !ok {
		return wire.Malformed, false
	}
	target, status := e.rma.resolveRange(remoteRange, memory.Writable)
	if status == wire.OK {
		status = e.applySignal(h, signal, false)
	}
	switch {
	case status != wire.OK:
		return status, false
	case len(data) == int(remoteRange.Size):
		if !accessSegment(target.binding, func() { copy(target.bytes, data) }) {
			return wire.MemoryFault, false
		}
		e.notifyWrite(target.binding)
		return e.applySignal(h, signal, true), false
	case len(data) > 0 || !c.isUnusedID(h.Word):
		return wire.Malformed, false
	}
	if transfer := e.newInbound(c, nil, h, flowcontrol.FrameCost); transfer != nil {
		transfer.id, transfer.data, transfer.size, transfer.binding = h.Word, target.bytes, int(remoteRange.Size), target.binding
		transfer.header = append(transfer.header, signal...)
		c.incoming.set(transfer.id, transfer)
	}
	return wire.OK, true
}

// splitSignal removes the signal, if h has one, from the start of body. ok is false if that is too short.
func splitSignal(h wire.Header, body []byte) (signal, rest []byte, ok bool) {
	if h.Meta&wire.Signals == 0 {
		return nil, body, true
	}
	size := min(wire.SignalSize, len(body))
	return body[:size], body[size:], size == wire.SignalSize
}

// servePutStrided serves a frame of a put with layouts. The last one applies the signal, unless an earlier one has failed.
func (e *Engine) servePutStrided(c *conn, h wire.Header, remoteRange wire.RemoteRange, body []byte) wire.Status {
	signal, body, ok := splitSignal(h, body)
	if !ok {
		return wire.Malformed
	}
	status := e.applySignal(h, signal, false)
	if status == wire.OK {
		_, status = e.serveStrided(h, remoteRange, body)
	}
	if status != wire.OK {
		c.failedPutID = h.Word
	} else if h.Meta&wire.More == 0 && c.failedPutID != h.Word {
		status = e.applySignal(h, signal, true)
	}
	return status
}

// finishPut responds to a put whose data came in chunks.
func (e *Engine) finishPut(transfer *inboundTransfer, status wire.Status) {
	c, request := transfer.conn, transfer.first
	if status == wire.OK {
		e.notifyWrite(transfer.binding)
		status = e.applySignal(request, transfer.header, true)
	}
	// The credit passes to the response.
	c.channels[wire.RMAChannel].window.Uncharge(transfer.cost, &e.inbound.unexpectedPool)
	transfer.cost = 0
	e.freeInbound(transfer)
	request.Meta &^= wire.More
	e.sendResponse(c, request, status, nil, flowcontrol.FrameCost)
}

// applySignal checks the signal of a put, if it has one, and applies it if asked to.
func (e *Engine) applySignal(put wire.Header, encoded []byte, apply bool) wire.Status {
	if len(encoded) == 0 {
		return wire.OK
	}
	s, f := wire.ParseSignal((*[wire.SignalSize]byte)(encoded)), arith.Function(put.Aux())
	remoteRange, operand := wire.RemoteRange{Key: s.Key, Offset: s.Offset, Size: 8}, encoded[wire.SignalSize-8:]
	word, status := e.rma.resolveRange(remoteRange, memory.Writable)
	switch {
	case status != wire.OK:
		return status
	case !f.In(arith.Updating) || f.Type() != arith.Uint64 || !memory.AlignedTo(8, word.bytes):
		return wire.BadOperator
	case apply:
		if !word.applyAtomic(f, operand, nil, nil) {
			return wire.MemoryFault
		}
		e.notifyWrite(word.binding)
	}
	return wire.OK
}

// GetAtomicAccessFlags returns the access flags that an atomic needs.
func GetAtomicAccessFlags(op arith.Op, fetches bool) memory.Flags {
	switch {
	case op == arith.Read:
		return memory.Readable
	case fetches:
		return memory.Readable | memory.Writable
	}
	return memory.Writable
}

// splitOperands splits what follows the range in an Atomic frame, and reports whether it is valid for the frame's function.
func splitOperands(h wire.Header, remoteRange wire.RemoteRange, body []byte) (operands, compare []byte, ok bool) {
	f, size, class := arith.Function(h.Aux()), int(remoteRange.Size), arith.Updating
	operands = body
	if h.Meta&wire.Fetches != 0 {
		class = arith.Fetching
		if len(body) == 2*size && f.In(arith.Comparing) {
			class, operands, compare = arith.Comparing, body[:size], body[size:]
		}
	}
	return operands, compare, f.In(class) && len(operands) == size && size <= wire.MaxInline && size%f.Type().Size() == 0
}

func (e *Engine) serveAtomic(h wire.Header, remoteRange wire.RemoteRange, operands []byte) (old []byte, status wire.Status) {
	f, fetches := arith.Function(h.Aux()), h.Meta&wire.Fetches != 0
	target, status := e.rma.resolveRange(remoteRange, GetAtomicAccessFlags(f.Op(), fetches))
	if status != wire.OK {
		return nil, status
	}
	operands, compare, ok := splitOperands(h, remoteRange, operands)
	if !ok || !memory.AlignedTo(f.Type().Size(), target.bytes) {
		return nil, wire.BadOperator
	}
	if fetches {
		old = e.scratch[:remoteRange.Size]
	}
	if !target.applyAtomic(f, operands, compare, old) {
		return nil, wire.MemoryFault
	}
	if f.Op() != arith.Read {
		e.notifyWrite(target.binding)
	}
	return old, wire.OK
}

// serveStrided serves one frame of a put or get with a layout.
func (e *Engine) serveStrided(h wire.Header, remoteRange wire.RemoteRange, description []byte) ([]byte, wire.Status) {
	size, need := int(min(remoteRange.Size, wire.MaxInline+1)), memory.Readable
	var data []byte
	if h.Kind() == wire.PutStrided {
		splitAt := max(len(description)-size, 0)
		description, data, need = description[:splitAt], description[splitAt:], memory.Writable
	}
	target, status := e.rma.resolveRange(wire.RemoteRange{Key: remoteRange.Key, Offset: remoteRange.Offset}, need)
	if status != wire.OK {
		return nil, status
	}
	segment := target.binding.Segment.Bytes[remoteRange.Offset:]
	covered, ok := layout.Check(description, len(segment))
	switch {
	case !ok:
		return nil, wire.OutOfRange
	case covered != size || size > wire.MaxInline || h.Kind() == wire.PutStrided && len(data) != size:
		return nil, wire.Malformed
	case h.Kind() == wire.GetStrided:
		if !accessSegment(target.binding, func() { layout.Gather(e.scratch[:size], segment, description) }) {
			return nil, wire.MemoryFault
		}
		return e.scratch[:size], wire.OK
	}
	if !accessSegment(target.binding, func() { layout.Scatter(segment, description, data) }) {
		return nil, wire.MemoryFault
	}
	e.notifyWrite(target.binding)
	return nil, wire.OK
}

// newStreamedResponse returns the op that streams the response to a get, or nil if the peer had no credit.
func (e *Engine) newStreamedResponse(c *conn, request wire.Header, source segmentRange) *op {
	if !e.holdCredit(c, request, flowcontrol.FrameCost) {
		return nil
	}
	o := e.newSend(c, nil, wire.Header{Meta: wire.Meta(wire.Response, wire.ResponseChannel, 0) | wire.More, Word: request.Word})
	o.detached, o.id, o.heldCredit = true, request.Word|wire.ResponseID, flowcontrol.FrameCost
	o.buf, o.remaining, o.binding = source.bytes, len(source.bytes), source.binding
	return o
}

// sendResponse sends a Response, unless the request needs none, and returns its credit once that has left.
func (e *Engine) sendResponse(c *conn, request wire.Header, status wire.Status, result []byte, cost int) {
	flags := request.Meta & (wire.NoAck | wire.More)
	if status != wire.OK || flags == 0 || len(result) > 0 {
		h := wire.Header{Meta: wire.Meta(wire.Response, wire.ResponseChannel, uint16(status)) | flags, Route: noRoute, Word: request.Word}
		if status != wire.OK {
			h.Meta &^= wire.More
			if m := e.getSender(c, request); m != nil {
				h.Route = m.route
			}
		}
		if o := e.sendControl(c, h, result); o != nil {
			if e.holdCredit(c, request, cost) {
				o.heldCredit = cost
			}
			return
		}
	}
	e.releaseCredit(c, wire.RMAChannel, cost)
}

// Unbind removes a binding, and ends the transfers by message that are touching its memory.
func (e *Engine) Unbind(b *memory.Binding) {
	defer waitForDeviceAccesses(b)
	e.mu.lock()
	defer e.unlockAndHandOff()
	e.config.Segments.Unbind(b)
	delete(e.rma.forwardedBindings, b)
	e.rma.lastBinding = nil
	e.waiters.signalChange()
	for n := e.handlers.queues.Front(); n != nil; n = n.Next() {
		if first := n.Item.entries.Front(); first != nil && first.Item.binding == b {
			e.rejectAM(first.Item, wire.BadKey)
			e.wakeProgress()
		}
	}
	for c := range entries(e, e.links.byDescriptor) {
		for transfer := range entries(e, c.incoming.entries) {
			if transfer.binding == b {
				e.finishPut(transfer, wire.BadKey)
			}
		}
		e.waitForTransmission(c)
		responses := &c.channels[wire.ResponseChannel]
		for n := responses.queue.Front(); n != nil; n = n.Next() {
			if o := n.Item; o.binding == b {
				o.header.Meta, o.buf, o.unstaged, o.remaining = wire.Meta(wire.Response, wire.ResponseChannel, uint16(wire.BadKey)), nil, nil, 0
			}
		}
		if n := responses.streamingSends.Front(); n != nil && n.Item.binding == b {
			e.sendControlWord(c, wire.Abort, uint16(wire.BadKey), n.Item.id)
			e.abortOp(n.Item, ErrClosed)
		}
	}
	e.flushSendQueues(keepLock)
}

// A segment can be the user's own mapping: read-only, or of a file that is truncated at any time. A fault in it
// must fail only the operation. So the engine copies such memory itself, and never gives it to a link.

// accessSegment calls access, which touches the memory of b, and reports whether it did so without a fault.
func accessSegment(b *memory.Binding, access func()) bool {
	if b.Segment.MayFault {
		return !raw.CatchFault(access)
	}
	access()
	return true
}

// applyAtomic is accessSegment for an atomic operation on r.
func (r segmentRange) applyAtomic(f arith.Function, operands, compare, old []byte) bool {
	return accessSegment(r.binding, func() {
		if f.Op() != arith.Read {
			ordered.ProbeWrite(r.bytes)
		}
		r.binding.Segment.Atomic(f, r.bytes, operands, compare, old)
	})
}

// stageChunk copies the next chunk of the response to a get, or aborts o and reports false.
func (e *Engine) stageChunk(o *op) bool {
	// A chunk of this size stays in the L2 cache.
	const maxChunkSize = 256 << 10
	if o.ownedBuffer == nil {
		o.ownedBuffer = e.Buffers.Get(min(len(o.unstaged), maxChunkSize))
	}
	if raw.CatchFault(func() { o.buf = o.ownedBuffer.Bytes[:copy(o.ownedBuffer.Bytes, o.unstaged)] }) {
		e.withdrawSend(o, wire.MemoryFault)
		e.completeOp(o)
		return false
	}
	o.unstaged = o.unstaged[len(o.buf):]
	return true
}

// writeMayFault is onData for the payload of a put or an active message.
func (e *Engine) writeMayFault(transfer *inboundTransfer, body []byte) {
	switch faulted := raw.CatchFault(func() { transfer.received += copy(transfer.data[transfer.received:], body) }); {
	case faulted && transfer.first.Kind() == wire.Put:
		e.finishPut(transfer, wire.MemoryFault)
	case faulted:
		e.rejectAM(transfer, wire.MemoryFault)
	case transfer.received == transfer.size:
		e.completeInbound(transfer)
	}
}
