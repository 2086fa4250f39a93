package engine

import (
	"github.com/weft/weft/internal/ordered"
	"github.com/weft/weft/internal/wire"
)

// maxChunksPerFlush bounds the data sent on one channel before the other channels and the receive side are served.
const maxChunksPerFlush = 4

// lockMode says whether a function may release the engine lock for a long copy or a system call.
type lockMode bool

const (
	keepLock    lockMode = false
	releaseLock lockMode = true
)

// mustWaitForSender reports whether to wait for a goroutine that has the send half. Otherwise
// the next progress iteration tries again, but there is none while a handler runs.
func (e *Engine) mustWaitForSender(mode lockMode) bool { return mode == keepLock || e.handlers.running }

// flushSendQueues sends what it can on every connection that has pending sends, and reports whether anything moved.
// With keepLock it waits for other senders, and with releaseLock it leaves their connections for the next call.
func (e *Engine) flushSendQueues(mode lockMode) (progress bool) {
	links := &e.links
	links.needsFlush = false
	for i := 0; i < len(links.sending); {
		c := links.sending[i]
		// An armed link is waiting for buffer space.
		if c.active && (mode == keepLock || !c.hasSendWorker) {
			progress = e.flushConn(c, mode) || progress
		}
		// Another goroutine may have changed the list.
		if i >= len(links.sending) || links.sending[i] != c || c.link != nil && c.canSendMore() {
			i++
			continue
		}
		c.hasPendingSends, progress = false, true
		last := len(links.sending) - 1
		links.sending[i], links.sending = links.sending[last], links.sending[:last]
		if e.shutdown.disconnecting {
			e.waiters.signalChange()
		}
	}
	return progress
}

// flushAll is flushSendQueues, and includes the buffered direct sends.
func (e *Engine) flushAll(mode lockMode) (progress bool) {
	e.links.scheduleBufferedFlush()
	ordered.StoreRelease(&e.requests.flushCount, e.requests.flushCount+1)
	return e.flushSendQueues(mode)
}

// canSendMore reports whether c has frames that wait for nothing but the link.
func (c *conn) canSendMore() bool {
	for i := range c.channels {
		if c.channels[i].canSendMore() {
			return true
		}
	}
	return c.isUnflushed || c.isEngineWaiting != 0
}

// canSendMore is false for frames that wait only for credit, since its arrival restarts them.
func (vc *virtualChannel) canSendMore() bool {
	return !vc.streamingSends.Empty() || !vc.queue.Empty() && (vc.credit.Has(vc.queue.Front().Item.cost) || !vc.credit.HasRequested())
}

// flushConn sends what it can on the active link of c, and reports whether anything moved.
func (e *Engine) flushConn(c *conn, mode lockMode) (progress bool) {
	for channel := wire.ChannelCount; channel > 0; channel-- {
		if vc := &c.channels[channel-1]; !vc.queue.Empty() || !vc.streamingSends.Empty() {
			progress = e.flushChannel(c, vc, mode) || progress
		}
	}
	// A credit request that found the send half busy has been queued since.
	if control := &c.channels[wire.ControlChannel]; !control.queue.Empty() {
		progress = e.flushChannel(c, control, mode) || progress
	}
	if c.link == nil || !c.isUnflushed && c.isEngineWaiting == 0 || !e.lockSend(c, mode) {
		return progress
	}
	link, releases, wasDeferring := c.link, mode == releaseLock && c.caps.Buffers != nil, false
	c.isUnflushed, c.isFlushScheduled = false, false
	if releases {
		wasDeferring = e.unlockForIO()
	}
	isFlushed := link.Flush()
	c.sendMu.unlock()
	if releases {
		e.lockAfterIO(wasDeferring)
	}
	if !isFlushed {
		c.isUnflushed = true
		e.links.markPendingSends(c)
	}
	return progress
}

// flushChannel sends the frames of a channel that credit and buffer space allow.
func (e *Engine) flushChannel(c *conn, vc *virtualChannel, mode lockMode) (progress bool) {
	wakesLeft := 1 + vc.extraWakes
	for bytesLeft := maxChunksPerFlush * c.caps.MaxChunkSize; bytesLeft > 0 && c.link != nil; progress = true {
		if e.mustWaitForSender(mode) {
			e.waitForTransmission(c)
		} else if c.transmission.op != nil {
			break
		}
		var first *op
		if !vc.queue.Empty() {
			first = vc.queue.Front().Item
		}
		// An RTS goes ahead of data, so that its CTS is back when that has left.
		if !vc.streamingSends.Empty() && (first == nil || !vc.isReadyRTS(first)) {
			if !e.sendChunk(c, vc.streamingSends.Front().Item, mode) {
				break
			}
			bytesLeft -= c.caps.MaxChunkSize
			continue
		}
		if first == nil {
			break
		}
		if first.mayBeOvertaken && first.waiter != nil {
			if wakesLeft == 0 {
				vc.extraWakes = 2*vc.extraWakes + 1
				e.links.hasBlockedSenders = true
				break
			}
			wakesLeft--
		}
		if e.sendFirstFrame(c, vc, first, mode) {
			bytesLeft -= wire.MaxInline
			continue
		}
		vc.extraWakes = 0
		break
	}
	if c.link != nil && vc.canSendMore() {
		e.links.markPendingSends(c)
	}
	return progress
}

func (vc *virtualChannel) isReadyRTS(o *op) bool {
	return o.header.Kind() == wire.RTS && vc.credit.Has(o.cost) && (o.pipeline == nil || o.pipeline.Ready())
}

// holdOrder keeps direct sends behind o.
func (vc *virtualChannel) holdOrder(o *op) {
	o.holdsOrder = true
	ordered.StoreRelease(&vc.orderedCount, vc.orderedCount+1)
}

func (vc *virtualChannel) releaseOrder(o *op) {
	if o.holdsOrder {
		o.holdsOrder = false
		ordered.StoreRelease(&vc.orderedCount, vc.orderedCount-1)
	}
}
