package engine

import (
	"fmt"

	"github.com/weft/weft/internal/cacheline"
	"github.com/weft/weft/internal/flowcontrol"
	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/internal/wire"
)

// The rendezvous protocol moves a payload of over EagerLimit, or a synchronous message, only once it has a destination:
//
//	sender               receiver
//	RTS (id, size)  ->   matches a receive, or finds a handler
//	                <-   CTS (id), or NACK
//	Data ...        ->   copies to the destination
//
// Either side can cancel, with Abort or NACK. An eager message is the same without the wait for CTS: its
// credit covers a buffer at the receiver. rendezvous_single_copy.go has a variant with no Data frames.

// nonTemporalThreshold is the size from which a payload exceeds the last-level cache.
const nonTemporalThreshold = 8 << 20

// onTransfer handles an Eager or RTS frame.
func (e *Engine) onTransfer(c *conn, h wire.Header, body []byte) {
	t, header, ok := wire.ParseTransfer(body)
	isEager := h.Kind() == wire.Eager
	var source wire.RemoteRange
	var regions []byte
	if ok && h.Meta&wire.SingleCopy != 0 {
		header, regions, source, ok = splitSource(header)
	}
	// A short synchronous message comes with its RTS, where an active message has its header.
	hasPayload := !isEager && h.Channel() == wire.TaggedChannel && h.Meta&(wire.Sync|wire.SingleCopy) == wire.Sync && t.Size == 0
	maxHeaderSize := maxWireHeader
	if hasPayload {
		maxHeaderSize = wire.MaxInline
	}
	if !ok || h.Channel() > wire.ReplyChannel || len(header) > maxHeaderSize || !c.isUnusedID(t.ID) ||
		isEager && (t.Size == 0 || t.Size > c.channels[h.Channel()].window.Size()) {
		e.failProtocol(c, h)
		return
	}
	cost, state := flowcontrol.FrameCost+len(header), awaitingDestination
	if isEager {
		cost, state = cost+t.Size, receivingData
	}
	transfer := e.newInbound(c, e.getSender(c, h), h, cost)
	if transfer == nil {
		return
	}
	transfer.id, transfer.state, transfer.source = t.ID, state, source
	transfer.sourceRegions = append(transfer.sourceRegions[:0], regions...)
	if hasPayload {
		e.bufferPayload(transfer, header)
	} else {
		transfer.size, transfer.header = t.Size, append(transfer.header, header...)
	}
	if transfer.member == nil {
		e.rejectInbound(transfer, wire.TeamClosed)
		return
	}
	c.incoming.set(transfer.id, transfer)
	if transfer.channel > wire.CollectiveChannel {
		e.enqueueAM(transfer)
	} else if e.matchInbound(transfer) {
		return
	}
	if isEager {
		e.allocateBuffer(transfer)
	} else {
		e.enqueuePendingRTS(transfer)
	}
}

// enqueuePendingRTS lets deadlock avoidance buffer a transfer that has no destination, unless only a receive may accept it.
func (e *Engine) enqueuePendingRTS(transfer *inboundTransfer) {
	if transfer.first.Meta&wire.Sync == 0 {
		transfer.rtsTime = e.now()
		e.inbound.pendingRTS.PushBack(&transfer.rtsNode)
		e.stalls.scheduleCheck()
	}
}

func (c *conn) isUnusedID(id uint64) bool {
	return c.err == nil && id != 0 && id&wire.ResponseID == 0 && c.incoming.get(id) == nil
}

func (e *Engine) dequeuePendingRTS(transfer *inboundTransfer) {
	if transfer.rtsTime != 0 {
		transfer.rtsTime = 0
		e.inbound.pendingRTS.Remove(&transfer.rtsNode)
	}
}

// startReceiving follows the choice of a destination: it asks for the data, or completes the transfer if none is missing.
func (e *Engine) startReceiving(transfer *inboundTransfer) {
	if transfer.state == awaitingDestination {
		e.ticker.notePeerRequest()
		e.dequeuePendingRTS(transfer)
		e.moveToAssemblyList(transfer, nil)
		if !e.startSingleCopy(transfer) {
			e.sendCTS(transfer, 0)
		}
	}
	if transfer.isComplete() {
		e.completeInbound(transfer)
	} else if transfer.op != nil {
		e.wakeTransferWaiters(transfer.op)
	}
}

func (e *Engine) sendCTS(transfer *inboundTransfer, flags uint64) {
	transfer.state = receivingData
	e.sendControl(transfer.conn, wire.Header{Meta: wire.Meta(wire.CTS, wire.ControlChannel, 0) | flags, Word: transfer.id}, nil)
}

// onData returns how many bytes it read beyond body.
func (e *Engine) onData(c *conn, h wire.Header, body []byte, mode lockMode) (filled int) {
	transfer := c.incoming.get(h.Word)
	if transfer == nil || transfer.state == suspended {
		// The transfer was canceled or preempted. An empty part is no progress, but the next will not be empty.
		return 0
	}
	if transfer.state != receivingData || len(body) > transfer.size-transfer.received {
		e.failProtocol(c, h)
		return 0
	}
	e.ticker.notePeerRequest()
	if transfer.pipeline != nil {
		return e.stageData(transfer, h, body, mode)
	}
	if transfer.mayFault() {
		e.writeMayFault(transfer, body)
		return 0
	}
	id, link, data, packer, offset := transfer.id, c.link, transfer.data, transfer.packer, transfer.received
	write := func() int {
		if packer != nil {
			filled = packer.receiveChunk(link, body)
		} else {
			filled = receiveChunk(link, data, offset, body)
		}
		return len(body) + filled
	}
	if mode == keepLock || len(body) < minUnlockedCopySize && (c.caps.Buffers == nil || len(body) == transfer.size-offset) {
		transfer.received += write()
	} else if !e.runCopy(transfer, write) {
		transfer = c.incoming.get(id)
	}
	if transfer != nil && transfer.isComplete() {
		e.completeInbound(transfer)
	}
	return filled
}

// receiveChunk copies a part of a Data frame to an offset in data. It returns how many more bytes it has had link read there.
func receiveChunk(link transport.Link, data []byte, offset int, body []byte) (filled int) {
	dst := data[offset:]
	if len(data) >= nonTemporalThreshold {
		cacheline.CopyNonTemporal(dst, body)
	} else {
		copy(dst, body)
	}
	if len(body) < len(dst) {
		return link.Fill(dst[len(body):])
	}
	return 0
}

// completeInbound follows the last byte of a transfer.
func (e *Engine) completeInbound(transfer *inboundTransfer) {
	if transfer.assembly.queue != nil {
		e.moveToAssemblyList(transfer, nil)
		e.sendControlWord(transfer.conn, wire.ATS, 0, transfer.id)
	}
	if transfer.id != 0 {
		transfer.conn.incoming.delete(transfer.id)
		transfer.id = 0
	}
	switch o := transfer.op; {
	case o != nil:
		e.freeInbound(transfer)
		e.completeAcknowledged(o)
	case transfer.first.Kind() == wire.Put && transfer.first.Meta&wire.ToDevice != 0:
		e.enqueueDeviceRequest(transfer)
	case transfer.first.Kind() == wire.Put:
		e.finishPut(transfer, wire.OK)
	case transfer.amQueue != nil:
		e.inbound.deferWork()
	}
}

func (e *Engine) onAbort(c *conn, h wire.Header) {
	if transfer := c.incoming.get(h.Word); transfer != nil {
		e.failInbound(transfer, statusToError(max(wire.Status(h.Aux()), wire.Canceled)))
	}
}

// cancelInbound takes a transfer away from its op, which is failing with cause, and
// returns that op's error. A message is kept for another receive.
func (e *Engine) cancelInbound(transfer *inboundTransfer, cause error) error {
	transfer.waitForCopy()
	transfer.op = nil
	switch {
	case transfer.channel != wire.TaggedChannel || transfer.member.team.err != nil:
		e.rejectInbound(transfer, getAbortStatus(cause))
	case transfer.senderAwaitsCTS() || transfer.pipeline != nil:
		if err := e.requeueFromDevice(transfer); err != nil {
			cause = fmt.Errorf("%w; a partly received message of %d bytes was dropped, as %w", cause, transfer.size, err)
			e.rejectInbound(transfer, wire.Canceled)
		}
	default:
		e.requeueMessage(transfer)
	}
	return cause
}

// requeueMessage makes a message that was arriving unexpected again. It may exceed the
// buffer limit, by no more than the size of the receive that the program has canceled.
func (e *Engine) requeueMessage(transfer *inboundTransfer) {
	if e.cancelRead(transfer) {
		e.sendCTS(transfer, 0)
	}
	if transfer.first.Kind() == wire.Eager {
		e.allocateBuffer(transfer)
	} else {
		e.allocateFrom(transfer, &e.inbound.unexpectedPool)
	}
	e.matchInbound(transfer)
}

func (e *Engine) onCTS(c *conn, h wire.Header) {
	o := e.getPending(c, h.Word)
	if o != nil && h.Meta&wire.Windowed != 0 {
		e.onWindowedCTS(o, h)
		return
	}
	if o == nil || o.stage != awaiting || o.header.Kind() != wire.RTS || o.awaitsATS {
		// It has been canceled, or is being sent as Data already.
		return
	}
	e.ticker.notePeerRequest()
	if o.remaining == 0 {
		e.completeOp(o)
		return
	}
	o.awaitsATS = h.Meta&wire.Preemptible != 0 && o.channel == wire.AMChannel
	e.startStreaming(o)
	e.links.scheduleFlush(c)
}

func (e *Engine) onNACK(c *conn, h wire.Header) {
	switch o := e.getPending(c, h.Word); {
	case o == nil:
	case wire.Status(h.Aux()) == wire.MessageDropped && o.channel == wire.TaggedChannel:
		e.abortOp(o, nil)
	default:
		e.abortOp(o, o.wrapPeerError(amError(c, max(wire.Status(h.Aux()), wire.Canceled), o.header.Word)))
	}
}
