package engine

import (
	"time"

	"github.com/weft/weft/internal/list"
	"github.com/weft/weft/internal/memory"
	"github.com/weft/weft/internal/wire"
)

// amQueue keeps one member's active messages, or its replies, in order while the first waits for data, a handler or memory.
type amQueue struct {
	node    list.Node[amQueue]
	member  *Member
	channel wire.Channel
	entries list.List[inboundTransfer]
	// unhandledSince is when the first entry was found to have no handler.
	unhandledSince time.Duration
	// awaitedCount counts the entries whose sender is waiting for them: RTS and Flush frames.
	awaitedCount int
	// lastArrival is the time of the latest entry that came while the first had no handler.
	lastArrival time.Duration
	// searched is set once the entries are known to have no handlers either.
	searched bool
	// lastRejected is one more than the word of the latest AMRejected, which need not be repeated until the next flush.
	lastRejected uint64
}

func (transfer *inboundTransfer) isAwaitedBySender() bool {
	return transfer.first.Kind() == wire.RTS || transfer.first.Kind() == wire.Flush
}

func (e *Engine) enqueueAM(transfer *inboundTransfer) {
	m, queueIndex := transfer.member, transfer.channel-wire.AMChannel
	if m.amQueues[queueIndex] == nil {
		queue := &amQueue{member: m, channel: transfer.channel}
		queue.node.Item, m.amQueues[queueIndex] = queue, queue
	}
	queue := m.amQueues[queueIndex]
	if !m.hasQueuedAM[queueIndex] {
		m.hasQueuedAM[queueIndex] = true
		e.inbound.deferWork()
		e.handlers.queues.PushBack(&queue.node)
	}
	if queue.unhandledSince != 0 {
		queue.lastArrival, queue.searched = e.now(), false
	}
	transfer.amQueue = queue
	queue.entries.PushBack(&transfer.queueNode)
	if transfer.isAwaitedBySender() {
		queue.awaitedCount++
	}
}

// dequeueAM leaves an empty queue listed, so that dispatchQueuedAMs can continue its iteration.
func (e *Engine) dequeueAM(transfer *inboundTransfer) {
	queue := transfer.amQueue
	if queue.entries.Front() == &transfer.queueNode {
		queue.unhandledSince = 0
	}
	queue.entries.Remove(&transfer.queueNode)
	if transfer.isAwaitedBySender() {
		queue.awaitedCount--
	}
	transfer.amQueue = nil
	e.inbound.deferWork()
}

// retryQueuedAMs makes sure that the queued active messages are tried soon.
func (e *Engine) retryQueuedAMs() {
	if e.deferQueuedAMs() {
		e.wakeProgress()
	}
}

// deferQueuedAMs has the next progress iteration try the queued active messages, and reports whether there are any.
func (e *Engine) deferQueuedAMs() bool {
	hasQueued := !e.handlers.queues.Empty()
	if hasQueued {
		e.inbound.deferWork()
	}
	return hasQueued
}

func (e *Engine) dispatchQueuedAMs() (progress bool) {
	for n := e.handlers.queues.Front(); n != nil; {
		queue := n.Item
		progress = e.runHandlerBatch(queue.member.conn, func(batchSize int) bool { return e.advanceAMQueue(queue, batchSize) }) || progress
		n = n.Next()
		if queue.entries.Empty() {
			queue.member.hasQueuedAM[queue.channel-wire.AMChannel], queue.lastRejected = false, 0
			e.handlers.queues.Remove(&queue.node)
		}
	}
	if progress && !e.handlers.queues.Empty() {
		// A queue may have filled its batch.
		e.inbound.deferWork()
	}
	return progress
}

// advanceAMQueue calls at most batchSize handlers, and reports whether anything moved.
func (e *Engine) advanceAMQueue(queue *amQueue, batchSize int) (progress bool) {
	lastCall := e.handlers.callCount + uint64(batchSize)
	for e.handlers.callCount < lastCall && !queue.entries.Empty() && e.shutdown.stopErr == nil && e.advanceFirstAM(queue) {
		progress = true
	}
	return progress
}

// advanceFirstAM takes the first entry of a queue one step toward its handler, and reports whether it could.
func (e *Engine) advanceFirstAM(queue *amQueue) bool {
	m, transfer := queue.member, queue.entries.Front().Item
	handler := m.team.getHandler(transfer.first.Word)
	switch {
	case transfer.first.Kind() == wire.Flush:
		queue.lastRejected = 0
		e.sendControlWord(m.conn, wire.Response, uint16(wire.OK), transfer.first.Word)
		e.freeInbound(transfer)
	case handler == nil && (m.team.draining || m.team.err != nil):
		e.rejectAM(transfer, wire.Unhandled)
	case handler == nil:
		if queue.unhandledSince == 0 {
			queue.unhandledSince, queue.searched = e.now(), false
			e.waiters.signalChange()
			if transfer.senderAwaitsCTS() {
				e.moveToAssemblyList(transfer, nil)
			}
			e.stalls.scheduleCheck()
		}
		return false
	case transfer.destination == rangeInHeader:
		e.setSegmentDestination(transfer)
	case handler.GetBuffer != nil && transfer.size > 0 && transfer.destination == notChosen && transfer.state != suspended:
		e.getHandlerBuffer(queue, transfer, handler)
	case transfer.senderAwaitsCTS() && transfer.size > e.config.BufferLimit/2:
		e.rejectInbound(transfer, wire.TooLarge)
	case transfer.senderAwaitsCTS():
		return e.startAssembly(transfer)
	case !transfer.isComplete() || !mayRunHandler(m.conn, queue.channel) && transfer.pool != &e.inbound.assembly.memory:
		// A message in the shared pool does not wait for its sender to read replies.
		return false
	default:
		e.dequeueAM(transfer)
		e.handlers.current.queued = transfer
		if transfer.binding != nil {
			e.notifyWrite(transfer.binding)
		}
		e.runHandler(handler, transfer.first.Word, m, queue.channel == wire.AMChannel,
			transfer.header[:len(transfer.header):len(transfer.header)], transfer.data[:transfer.size:transfer.size])
		e.handlers.current.queued = nil
		e.freeInbound(transfer)
	}
	return true
}

// setSegmentDestination resolves the range of a segment that the sender has named for a payload.
func (e *Engine) setSegmentDestination(transfer *inboundTransfer) {
	remoteRange, header, ok := wire.ParseRemoteRange(transfer.header)
	target, status := e.rma.resolveRange(remoteRange, memory.Writable)
	if !ok || transfer.size != 0 && transfer.size != len(target.bytes) && status == wire.OK {
		status = wire.Malformed
	}
	if status != wire.OK {
		e.rejectAM(transfer, status)
		return
	}
	transfer.header = transfer.header[:copy(transfer.header, header)]
	transfer.destination, transfer.binding = chosen, target.binding
	if transfer.size == 0 {
		transfer.data, transfer.size, transfer.received = target.bytes, len(target.bytes), len(target.bytes)
	} else if !accessSegment(transfer.binding, func() { e.setDestination(transfer, target.bytes) }) {
		e.rejectAM(transfer, wire.MemoryFault)
		return
	}
	e.startReceiving(transfer)
}

// getHandlerBuffer asks the handler for the destination of a payload.
func (e *Engine) getHandlerBuffer(queue *amQueue, transfer *inboundTransfer, handler *Handler) {
	// The transfer may be freed, and its record reused, while the lock is released.
	e.handlers.headerCopy = append(e.handlers.headerCopy[:0], transfer.header...)
	header, size := e.handlers.headerCopy, transfer.size
	transfer.destination = chosen
	var dst []byte
	e.callHandler(func(_ HandlerCall, from int, header, _ []byte) { dst = handler.GetBuffer(from, header, size) }, queue.member,
		false, header, nil)
	if transfer.amQueue == queue && transfer.destination == chosen && len(dst) >= size {
		e.setDestination(transfer, dst)
		e.startReceiving(transfer)
	}
}
