package engine

import (
	"time"

	"github.com/weft/weft/internal/flowcontrol"
	"github.com/weft/weft/internal/wire"
)

// On a path with a long round trip, a window is extended with memory of the unexpected pool:
//
//	sender                   receiver
//	WindowRequest       ->   waits until the pool has space, and the window has no backlog
//	                    <-   WindowGrant
//	WindowRelease       ->   after the burst, or after a Credit with Recall

func (c *conn) getPath() flowcontrol.Path {
	return flowcontrol.Path{InitialWindow: c.caps.InitialWindow, RoundTripTime: c.caps.RoundTripTime}
}

// requestExtension follows a send for which the window was too small.
func (e *Engine) requestExtension(c *conn, id wire.Channel) {
	if size := c.channels[id].credit.RequestExtension(c.getPath()); size > 0 {
		e.sendControlWord(c, wire.WindowRequest, uint16(id), uint64(size))
	}
}

// selectLongEager reports whether a message of over EagerLimit is sent eagerly, and extends the window for the next one if needed.
// Such a message never waits for credit and takes none from short ones, so it blocks nothing that an RTS would let pass.
func (e *Engine) selectLongEager(c *conn, id wire.Channel, cost int) bool {
	channel := &c.channels[id]
	if !c.getPath().PrefersEager(cost) || !channel.queue.Empty() {
		return false
	}
	if channel.credit.HasInExtension(cost, c.getPath()) {
		return true
	}
	e.requestExtension(c, id)
	return false
}

// grantExtension responds to the peer's WindowRequest, if there is one and it can be served now.
func (e *Engine) grantExtension(c *conn, id wire.Channel) {
	if size := c.channels[id].window.GrantExtension(&e.inbound.unexpectedPool); size > 0 {
		e.sendControlWord(c, wire.WindowGrant, uint16(id), uint64(size))
	}
}

// releaseExtension keeps the credit of the first queued send, which may be a long eager one.
func (e *Engine) releaseExtension(c *conn, id wire.Channel) {
	channel, minCredit := &c.channels[id], 0
	if !channel.queue.Empty() {
		minCredit = channel.queue.Front().Item.cost
	}
	c.sendMu.lock()
	size := channel.credit.ReleaseExtension(minCredit)
	c.sendMu.unlock()
	if size > 0 {
		e.sendControlWord(c, wire.WindowRelease, uint16(id), uint64(size))
	}
}

// releaseUnusedExtensions releases the extensions that are underused, and reports whether any must be reviewed again.
func (e *Engine) releaseUnusedExtensions(now time.Duration) (extended bool) {
	for c := range entries(e, e.links.byDescriptor) {
		for id := range wire.ResponseChannel {
			credit := &c.channels[id].credit
			if credit.CanRelease() && credit.ReviewExtension(c.getPath(), now) {
				e.releaseExtension(c, id)
			}
			extended = extended || credit.CanRelease()
		}
	}
	return extended
}

func (e *Engine) onWindowFrame(c *conn, h wire.Header) {
	if h.Aux() >= uint16(wire.ResponseChannel) || h.Word > maxCredit {
		e.failProtocol(c, h)
		return
	}
	id, size := wire.Channel(h.Aux()), int(h.Word)
	channel, isValid := &c.channels[id], true
	switch {
	case h.Kind() == wire.WindowRequest:
		channel.window.OnExtensionRequest(size)
		e.grantExtension(c, id)
	case h.Kind() == wire.WindowRelease:
		isValid = channel.window.Shrink(size, &e.inbound.unexpectedPool)
	case c.acceptsCredit(id):
		isValid = channel.credit.Extend(size, e.now())
		e.useCredit(c, channel)
	}
	if !isValid {
		e.failProtocol(c, h)
	}
}
