package engine

import (
	"github.com/weft/weft/internal/flowcontrol"
	"github.com/weft/weft/internal/list"
	"github.com/weft/weft/internal/wire"
)

// Credit-based flow control: package flowcontrol does the accounting, and this file exchanges its frames.

// maxCredit bounds the bytes that a peer may name in one frame.
const maxCredit = 1 << 40

// maxFrameCost is the most credit that a frame waits for.
const maxFrameCost = flowcontrol.FrameCost + maxWireHeader + EagerLimit

// virtualChannel is one class of traffic on one connection, with its own order and credit.
type virtualChannel struct {
	credit flowcontrol.Sender
	// orderedCount counts the ops that a direct send must not overtake. It is read without the engine lock.
	orderedCount uint64
	// Blocked goroutines are resumed few at a time, so that the first can use the rest of the credit with no goroutine
	// switch. A flush resumes 1 + extraWakes, which doubles for as long as credit and buffer space are left.
	extraWakes int
	// queue holds the ops whose first frame has not left, and streamingSends those with data to follow.
	queue, streamingSends list.List[op]
	window                flowcontrol.Receiver
}

func (v *virtualChannel) open(windowSize int) {
	v.credit.Grant(windowSize)
	v.window = flowcontrol.NewReceiver(windowSize)
}

// releaseCredit returns the credit of a frame that has been consumed.
func (e *Engine) releaseCredit(c *conn, id wire.Channel, cost int) {
	if c.channels[id].window.Release(cost) {
		e.sendCredit(c, id)
	}
}

// holdCredit accounts for a frame that must be kept. It fails a peer that had no credit for it.
func (e *Engine) holdCredit(c *conn, h wire.Header, cost int) bool {
	hadCredit := c.channels[h.Channel()].window.Charge(cost)
	if !hadCredit {
		e.failProtocol(c, h)
	}
	return hadCredit
}

func (e *Engine) releaseHeldCredit(c *conn, id wire.Channel, cost int) {
	e.releaseCredit(c, id, c.channels[id].window.Uncharge(cost, &e.inbound.unexpectedPool))
}

func (e *Engine) sendCredit(c *conn, id wire.Channel) {
	window := &c.channels[id].window
	meta := wire.Meta(wire.Credit, wire.ControlChannel, uint16(id)) | flagIf(window.ShouldRecall(&e.inbound.unexpectedPool), wire.Recall)
	if window.IsExhausted() {
		e.ticker.notePeerRequest()
	} else {
		meta |= wire.More
	}
	e.sendControl(c, wire.Header{Meta: meta, Word: uint64(window.TakeCredit())}, nil)
	e.grantExtension(c, id)
}

// growReceiveWindow reports whether the peer got any credit.
func (e *Engine) growReceiveWindow(c *conn, id wire.Channel) bool {
	hasCredit := c.channels[id].window.Grow(&e.inbound.unexpectedPool)
	if hasCredit {
		e.sendCredit(c, id)
	}
	return hasCredit
}

// growExhaustedWindows is for an idle waiter, whose message may be behind a peer's backlog. It takes the first
// steps at once, which is 6 times faster for the case backlog. growBlockedWindows takes the rest.
func (e *Engine) growExhaustedWindows(expected *conn) {
	const maxFactor = 8
	for i := 0; e.stalls.due != 0 && i < len(e.links.active); i++ {
		c := e.links.active[i]
		window := &c.channels[wire.TaggedChannel].window
		if window.IsExhausted() && !window.HasGrownBy(maxFactor) && (expected == nil || expected == c) {
			e.growReceiveWindow(c, wire.TaggedChannel)
		}
	}
}

// requestCredit tells the peer, once, that a channel is waiting for credit.
func (e *Engine) requestCredit(c *conn, id wire.Channel) {
	if credit := &c.channels[id].credit; !credit.HasRequested() {
		credit.MarkRequested()
		c.markAwaitsResponse()
		e.sendControlWord(c, wire.CreditRequest, uint16(id), 0)
		e.requestExtension(c, id)
	}
}

func (e *Engine) onCredit(c *conn, h wire.Header) {
	id := wire.Channel(h.Aux())
	if h.Aux() >= uint16(wire.ResponseChannel) || h.Word > maxCredit {
		e.failProtocol(c, h)
		return
	}
	if c.acceptsCredit(id) {
		c.channels[id].credit.Grant(int(h.Word))
		if h.Meta&wire.Recall != 0 {
			e.releaseExtension(c, id)
		}
		e.useCredit(c, &c.channels[id])
	}
}

// acceptsCredit reports false once the credit of a channel has been revoked.
func (c *conn) acceptsCredit(id wire.Channel) bool {
	return !c.sentDisconnect && (!c.closing || id > wire.CollectiveChannel)
}

// useCredit follows the arrival of credit.
func (e *Engine) useCredit(c *conn, channel *virtualChannel) {
	if channel.credit.CanRelease() && e.stalls.due == 0 {
		e.stalls.scheduleCheck()
	}
	if !channel.queue.Empty() {
		e.ticker.notePeerRequest()
		e.links.scheduleFlush(c)
	}
}

func (e *Engine) onCreditRequest(c *conn, h wire.Header) {
	if h.Aux() >= uint16(wire.ResponseChannel) {
		e.failProtocol(c, h)
	} else if c.channels[h.Aux()].window.OnRequest(maxFrameCost) {
		e.stalls.scheduleCheck()
	}
}
