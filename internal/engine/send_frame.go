package engine

import (
	"github.com/weft/weft/internal/ordered"
	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/internal/wire"
)

// transmission is a frame of an op that is being given to the link, perhaps without the engine lock.
type transmission struct {
	op *op
	// chunkSize is the length of a Data frame. For a first frame it is zero, and sizes is set.
	chunkSize int
	sizes     messageSizes
	// number counts the transmissions of the connection.
	number uint64
}

func (e *Engine) sendFirstFrame(c *conn, vc *virtualChannel, o *op, mode lockMode) bool {
	if o.pipeline != nil && !o.pipeline.Ready() {
		return false
	}
	body := o.protocolHeader
	if o.fragments != nil {
		o.fragments.prepareFrame(o)
		body = o.fragments.frame
	}
	if o.channel == wire.RMAChannel && o.header.Meta&wire.ToDevice != 0 {
		o.cost = getDeviceRequestCost(body, o.getInlineSize())
	}
	if !e.lockSend(c, mode) {
		return false
	}
	if !vc.credit.Has(o.cost) {
		c.sendMu.unlock()
		e.requestCredit(c, o.channel)
		return false
	}
	vc.credit.Spend(o.cost)
	if o.inline {
		body = o.buf
		if len(o.protocolHeader)+len(o.parts) > 0 {
			c.scratch = gather(append(append(c.scratch[:0], o.protocolHeader...), o.buf...), o.parts)
			body = c.scratch
		}
	}
	e.traceSendStart()
	c.transmission.chunkSize, c.transmission.sizes = 0, getMessageSizes(o.header, body)
	return e.transmit(c, o, o.header, body, o.cost, mode)
}

func (e *Engine) sendChunk(c *conn, o *op, mode lockMode) bool {
	if (o.pipeline != nil || o.ungranted > 0) && e.pauseUnlessStaged(o) {
		return true
	}
	if len(o.unstaged) > 0 && len(o.buf) == 0 && !e.stageChunk(o) {
		return true
	}
	if !e.lockSend(c, mode) {
		return false
	}
	var body []byte
	n := min(c.caps.MaxChunkSize, o.remaining-o.ungranted)
	if o.packer != nil {
		n = o.packer.getChunkSize(n)
	} else {
		n = min(n, len(o.nextPart()))
		body = o.buf[:n]
	}
	c.transmission.chunkSize = n
	h := wire.Header{Meta: wire.Meta(wire.Data, o.channel, 0) | flagIf(n < o.remaining, wire.More), Word: o.id}
	return e.transmit(c, o, h, body, 0, mode)
}

// transmit gives a frame of o to the link, and reports whether it was taken. A chunk with no body comes from the packer.
// The caller has spent cost of credit, and holds the send half, which this releases. o may have been recycled on return.
func (e *Engine) transmit(c *conn, o *op, h wire.Header, body []byte, cost int, mode lockMode) bool {
	c.transmission.op = o
	c.transmission.number++
	link, number, wasDeferring := c.link, c.transmission.number, false
	size := max(len(body), c.transmission.chunkSize)
	releases := mode == releaseLock && (c.caps.Buffers != nil || size >= minUnlockedCopySize) && e.trace == nil
	ordered.AnnotateRelease()
	if releases {
		wasDeferring = e.unlockForIO()
	}
	var result transport.SendResult
	if size > len(body) {
		result = o.packer.sendChunk(c, link, h, size, &e.Buffers)
	} else {
		result = link.Send(h, body)
	}
	if result == transport.WouldBlock && cost > 0 {
		c.channels[h.Channel()].credit.Refund(cost)
	}
	c.sendResult = result
	c.sendMu.unlock()
	if releases {
		e.lockAfterIO(wasDeferring)
	}
	if c.transmission.op != nil && c.transmission.number == number {
		e.finishTransmission(c)
	}
	return result != transport.WouldBlock
}

// waitForTransmission precedes any change to the op that c may be transmitting.
func (e *Engine) waitForTransmission(c *conn) {
	if c.transmission.op != nil {
		c.waitForSenders()
		e.finishTransmission(c)
	}
}

// getPending returns the op with an id that the peer has named, or nil. The peer may answer a frame before its transmit returns.
func (e *Engine) getPending(c *conn, id uint64) *op {
	if o := c.transmission.op; o != nil && o.id == id {
		e.waitForTransmission(c)
	}
	return c.pending.get(id)
}

func (e *Engine) finishTransmission(c *conn) {
	t := &c.transmission
	o := t.op
	t.op = nil
	switch c.sendResult {
	case transport.WouldBlock:
		c.markAwaitsResponse()
		e.links.markPendingSends(c)
		return
	case transport.Buffered:
		e.links.markUnflushed(c)
	}
	vc := &c.channels[o.channel]
	if t.chunkSize == 0 {
		e.finishFirstFrame(c, vc, o)
		return
	}
	if o.packer == nil {
		o.buf = o.buf[t.chunkSize:]
	}
	o.remaining -= t.chunkSize
	if o.remaining == 0 {
		vc.streamingSends.Remove(&o.node)
		e.finishSending(o)
	}
}

func (e *Engine) finishFirstFrame(c *conn, vc *virtualChannel, o *op) {
	e.countSent(c, o.header, c.transmission.sizes)
	if o.id != 0 && o.header.Kind() != wire.Eager && !o.isNoAck() {
		c.pending.set(o.id, o)
		e.ticker.resume()
		c.markAwaitsResponse()
	} else if o.channel == wire.AMChannel {
		c.markAwaitsResponse()
	}
	if o.fragments != nil && o.header.Meta&wire.More != 0 {
		o.fragments.frame = o.fragments.frame[:0]
		return
	}
	vc.queue.Remove(&o.node)
	// RMA requests and responses keep their order to the last byte. Other channels need only their first frames in order.
	if o.channel < wire.RMAChannel {
		vc.releaseOrder(o)
	}
	switch {
	case o.header.Kind() == wire.RTS:
		o.stage = awaiting
	case o.remaining > 0 && !o.inline:
		e.startStreaming(o)
	default:
		o.remaining = 0
		e.finishSending(o)
	}
}

func (o *op) isNoAck() bool { return o.channel == wire.RMAChannel && o.header.Meta&wire.NoAck != 0 }

func (e *Engine) startStreaming(o *op) {
	o.stage = streaming
	o.conn.channels[o.channel].streamingSends.PushBack(&o.node)
	e.wakeTransferWaiters(o)
}

// finishSending finishes a send whose frames have all left, unless it expects a Response or ATS.
func (e *Engine) finishSending(o *op) {
	o.conn.channels[o.channel].releaseOrder(o)
	if kind := o.header.Kind(); kind >= wire.Put && kind <= wire.Flush && !o.isNoAck() || o.awaitsATS {
		o.stage = awaiting
	} else {
		e.completeOp(o)
	}
}
