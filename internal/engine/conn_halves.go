package engine

import (
	"runtime"
	"slices"

	"github.com/weft/weft/internal/observe"
	"github.com/weft/weft/internal/ordered"
	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/internal/wire"
)

// A connection has a send half and a receive half, with a lock each, so that long copies, TLS and system calls need not hold
// the engine lock. A goroutine may take a half's lock while it holds the engine lock, but never the other way round. So
// one that has released the engine lock leaves its result in the half, and unlocks that before it locks the engine again.
// Whoever must meanwhile cancel the work, or close the link, waits for the half and records the result itself.

// minUnlockedCopySize is the shortest copy for which releasing the engine lock costs little.
const minUnlockedCopySize = 4 << 10

// sendHalf is the state that sendMu guards, with the link's send half and the credit that has been spent.
type sendHalf struct {
	sendMu lock
	// isEngineWaiting is nonzero while the engine needs sendMu. Direct sends then take the slow path, so that they cannot starve it.
	isEngineWaiting uint64
	// awaitsResponse is nonzero when the peer's engine must respond to something. It needs no lock.
	awaitsResponse uint64
	// directTraffic counts the direct sends. It is nil until there is a link.
	directTraffic *observe.Traffic
	// scratch is where the body of a frame is gathered.
	scratch []byte
	// bufferedCount counts the direct sends that the link has buffered. It is read without the lock.
	bufferedCount uint64
	// isFlushScheduled is set from such a send until the link is flushed.
	isFlushScheduled bool
	// sendResult is the link's result for conn.transmission.
	sendResult transport.SendResult
}

// receiveHalf is the state of a goroutine that receives without the engine lock.
type receiveHalf struct {
	// receiveMu is held only by that goroutine. Holders of the engine lock check isReceiving, and leave the link alone.
	receiveMu   lock
	isReceiving bool
	// copyTarget is the transfer whose destination is being written. receiveMu guards copiedBytes, which it has yet to count.
	copyTarget  *inboundTransfer
	copiedBytes int
}

// TryLockSend implements transport.Owner.
func (c *conn) TryLockSend() bool { return c.sendMu.tryLock() }

// UnlockSend implements transport.Owner.
func (c *conn) UnlockSend() { c.sendMu.unlock() }

// lockSend takes the send half for the engine. It reports false if another goroutine has it, and need not be waited for.
func (e *Engine) lockSend(c *conn, mode lockMode) bool {
	if e.mustWaitForSender(mode) {
		c.sendMu.lock()
	} else if !c.sendMu.tryLock() {
		ordered.StoreRelease(&c.isEngineWaiting, 1)
		e.links.markPendingSends(c)
		return false
	}
	ordered.StoreRelease(&c.isEngineWaiting, 0)
	return true
}

func (c *conn) hasBusyHalf() bool {
	return c.isReceiving || c.hasReceiveWorker || c.transmission.op != nil || c.sendMu.isHeld()
}

// yieldToBusyHalf reports whether another goroutine has half of an active connection.
// If so it yields, since that goroutine may have been preempted and need this P.
func (e *Engine) yieldToBusyHalf() bool {
	isBusy := slices.ContainsFunc(e.links.active, (*conn).hasBusyHalf)
	if isBusy {
		e.mu.unlock()
		runtime.Gosched()
		e.mu.lock()
	}
	return isBusy
}

// waitForSenders returns once the direct sends that are in progress have ended.
func (c *conn) waitForSenders() {
	c.sendMu.lock()
	c.sendMu.unlock()
}

// lockHalves gives the caller the whole link.
func (c *conn) lockHalves() {
	if c.isReceiving {
		c.receiveMu.lock()
		c.receiveMu.unlock()
	}
	c.sendMu.lock()
}

func (c *conn) unlockHalves() { c.sendMu.unlock() }

// replaceLink has the progress loop see a wrapper in place of the link of c.
func (c *conn) replaceLink(wrapper transport.Link) {
	c.sendMu.lock()
	c.link, c.caps.Buffers, c.caps.Reserver = wrapper, nil, nil
	c.sendMu.unlock()
}

// revokeCredit stops the sends on the channels below end.
func (c *conn) revokeCredit(end wire.Channel) {
	c.sendMu.lock()
	for i := range end {
		c.channels[i].credit.Revoke()
	}
	c.sendMu.unlock()
}

func (c *conn) markAwaitsResponse() { ordered.StoreRelease(&c.awaitsResponse, 1) }

// getTraffic returns the counters of c.
func (c *conn) getTraffic() observe.Traffic {
	total := c.traffic
	if accesses := c.accesses.Load(); accesses != nil {
		total.Mapped = accesses.Sum()
	}
	if c.directTraffic != nil {
		c.sendMu.lock()
		total.Add(c.directTraffic)
		c.sendMu.unlock()
	}
	return total
}

// unlockForIO releases the engine lock. lockAfterIO must follow with its result. A handler may be running by then.
func (e *Engine) unlockForIO() (wasDeferring bool) {
	wasDeferring, e.handlers.deferring = e.handlers.deferring, false
	e.mu.unlock()
	return wasDeferring
}

func (e *Engine) lockAfterIO(wasDeferring bool) {
	e.mu.lock()
	e.handlers.deferring = wasDeferring
}

// runReceive calls receive with the receive half of c, which must be free, and without the engine lock.
func (e *Engine) runReceive(c *conn, receive func()) {
	c.isReceiving = true
	c.receiveMu.lock()
	wasDeferring := e.unlockForIO()
	receive()
	c.receiveMu.unlock()
	e.lockAfterIO(wasDeferring)
	c.isReceiving = false
}

// runCopy is runReceive for a function that writes to the destination of a transfer, and returns the bytes
// to count as received. It reports false if the transfer has meanwhile been freed or given another destination.
func (e *Engine) runCopy(transfer *inboundTransfer, write func() int) bool {
	c := transfer.conn
	c.copyTarget = transfer
	e.runReceive(c, func() { c.copiedBytes = write() })
	if c.copyTarget == nil {
		return false
	}
	transfer.received += c.copiedBytes
	c.copyTarget = nil
	return true
}

// waitForCopy precedes any change of the destination of a transfer.
func (transfer *inboundTransfer) waitForCopy() {
	if c := transfer.conn; c.copyTarget == transfer {
		c.receiveMu.lock()
		transfer.received += c.copiedBytes
		c.copyTarget = nil
		c.receiveMu.unlock()
	}
}
