package engine

import (
	"runtime"

	"github.com/weft/weft/internal/ordered"
	"github.com/weft/weft/internal/wire"
)

const (
	// maxFramesPerPoll bounds the short frames that are read from one link before the others are polled.
	maxFramesPerPoll = 128
	// minBacklogSendSize is the shortest send that amortizes a poll of its link.
	minBacklogSendSize = 2 << 10
	// iterationsPerScan bounds how long a busy progress loop ignores the armed links.
	iterationsPerScan = 4096
)

// progress is one iteration of the progress loop. It sends what is queued, then handles what has
// arrived, and stops early once the wait is satisfied. It reports whether anything moved.
func (e *Engine) progress(wait *waitCondition, cond func() bool) (madeProgress bool) {
	if e.handlers.running {
		return false
	}
	links := &e.links
	links.iteration++
	if links.iteration%iterationsPerScan == 0 || links.hasArmed() && links.hasReady() {
		links.scanArmed()
	}
	callCount := e.handlers.callCount
	if len(links.sending) > 0 {
		madeProgress = e.flushSendQueues(releaseLock)
	}
	// Whenever the lock has been released, another goroutine may have begun to run a handler.
	if e.inbound.hasDeferredWork && !e.handlers.running {
		madeProgress = e.runDeferredWork() || madeProgress
	}
	for left := len(links.active); left > 0 && len(links.active) > 0 && !e.handlers.running &&
		(!madeProgress || !e.isSatisfied(wait, cond)); left-- {
		switch c := links.next(); {
		case c.isReceiving || c.hasReceiveWorker:
		case e.config.Oversubscribed && links.shouldSkipPoll(c, wait):
		case e.runHandlerBatch(c, func(batchSize int) bool { return e.pollLink(c, wait, cond, batchSize) }):
			madeProgress = true
			links.markReceived(c)
		case len(links.active) > minActiveLinks && c != wait.expectedConn && !e.handlers.running:
			e.armLinkIfIdle(c, wait)
		}
	}
	if callCount != e.handlers.callCount {
		links.scheduleBufferedFlush()
	}
	e.finishIteration()
	return madeProgress
}

// finishIteration sends the frames that answer those received, and wakes the goroutines that these concern.
func (e *Engine) finishIteration() {
	if e.links.needsFlush {
		e.flushSendQueues(releaseLock)
	}
	e.wakeSignaledWaiters()
}

// runDeferredWork dispatches queued active messages and advances single-copy reads. It reports whether anything moved.
func (e *Engine) runDeferredWork() (madeProgress bool) {
	if !e.handlers.deferring || e.handlers.queues.Empty() {
		e.inbound.hasDeferredWork = false
		madeProgress = e.dispatchQueuedAMs()
	}
	return e.copyNextChunk() || madeProgress
}

// poll is progress for a caller that must not wait. It runs no handler, since
// the caller may hold a mutex that one takes. unlockAfterPoll must follow.
func (e *Engine) poll(expected *conn) {
	e.ticker.markPolled()
	if expected != nil {
		e.links.activate(expected)
	} else {
		e.links.scanArmed()
	}
	e.links.scheduleBufferedFlush()
	e.handlers.deferring = true
	e.progress(&waitCondition{expectedConn: expected}, nil)
	e.handlers.deferring = false
}

// unlockAfterPoll is unlockAndHandOff, and has the background goroutine run the handlers that poll has deferred.
func (e *Engine) unlockAfterPoll() {
	hasDeferredHandlers := e.inbound.hasDeferredWork && !e.handlers.queues.Empty() && !e.hasProgressOwner()
	if hasDeferredHandlers {
		e.wakeProgress()
	}
	e.unlockAndHandOff()
	if hasDeferredHandlers {
		// A caller that polls in a loop may have the only P.
		runtime.Gosched()
	}
}

// advanceBacklog follows the start of a send of size bytes, and moves about as much of the channel's backlog while
// that is still cached. It runs no handler. A stream of 64 KiB messages on shared memory is 1.3 times faster for it.
func (e *Engine) advanceBacklog(c *conn, id wire.Channel, size int) {
	if size < minBacklogSendSize || !c.caps.CheapPoll || e.handlers.running {
		return
	}
	channel := &c.channels[id]
	var wait waitCondition
	e.handlers.deferring = true
	for ; size >= 0 && c.active && !c.isReceiving && !e.handlers.running && !e.mu.isContended() &&
		(!channel.queue.Empty() || c.pending.len() > 1); size -= 2 * c.caps.MaxChunkSize {
		e.ticker.markPolled()
		received := e.pollLink(c, &wait, nil, maxFramesPerPoll)
		sent := e.flushSendQueues(releaseLock)
		if !sent && !received {
			break
		}
	}
	e.handlers.deferring = false
}

// pollLink handles the frames that have arrived on a link whose receive half is free, and reports whether there were any.
func (e *Engine) pollLink(c *conn, wait *waitCondition, cond func() bool, handlersLeft int) (madeProgress bool) {
	// To poll for a frame that is not there costs a cache miss or a system call. So go on after the wait is
	// satisfied only if other receives are posted, or in a burst of active messages (1.3 times faster for am-flood).
	inBurst := c.inBurst
	for framesLeft := maxFramesPerPoll; ; {
		var h wire.Header
		var body []byte
		if c.caps.Buffers == nil {
			h, body = c.link.Next()
		} else {
			h, body = e.takeFrame(c)
		}
		if h.Meta == 0 {
			return madeProgress
		}
		ordered.AnnotateAcquire()
		framesLeft -= 1 + int(uint(len(body))/wire.MaxInline)
		if h.Kind() == wire.Short && e.trace == nil {
			c.traffic.CountReceived(len(body))
		} else {
			e.countReceived(c, h, body)
		}
		c.isPolled = true
		switch {
		case h.Kind() == wire.Short && h.Channel() <= wire.CollectiveChannel:
			inBurst = false
			if !e.tryDeliverInOrder(c, h, body) {
				e.onShortMessage(c, h, body)
			}
		case h.Kind() == wire.Short:
			e.onShortAM(c, h, body)
			handlersLeft--
		case h.Kind() == wire.Data:
			filled := e.onData(c, h, body, releaseLock)
			if len(body)+filled == 0 {
				c.isPolled = false
				return madeProgress
			}
			framesLeft -= filled / wire.MaxInline
			if e.handlers.running {
				framesLeft = 0
			}
		default:
			e.dispatchFrame(c, h, body)
			if e.endsPoll(h.Kind()) {
				framesLeft = 0
			}
		}
		c.isPolled, c.inBurst = false, madeProgress && wait.op == nil
		madeProgress = true
		if framesLeft <= 0 || handlersLeft == 0 || c.link == nil ||
			!inBurst && (e.requests.postedCount == 0 || wait.op == nil && wait.waiter == nil) && e.isSatisfied(wait, cond) {
			return true
		}
	}
}

// takeFrame is Link.Next with the lock released for the system call. It returns no frame if a handler has begun meanwhile.
func (e *Engine) takeFrame(c *conn) (h wire.Header, body []byte) {
	if h, body = c.caps.Buffers.Take(); h.Meta != 0 {
		return h, body
	}
	link, hasFrame := c.link, false
	e.runReceive(c, func() { hasFrame = link.Receive() })
	if !hasFrame || c.link != link || e.handlers.running {
		return wire.Header{}, nil
	}
	return c.caps.Buffers.Take()
}

// endsPoll reports whether a frame that has just been handled leaves work that must come before the next frame.
func (e *Engine) endsPoll(kind wire.Kind) bool {
	switch kind {
	case wire.Eager:
		// Let Handler.GetBuffer choose a destination before the data, which follows, is copied elsewhere.
		return e.inbound.hasDeferredWork
	case wire.RTS, wire.CTS, wire.Credit:
		return e.links.needsFlush
	}
	return false
}
