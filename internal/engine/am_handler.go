package engine

import (
	"runtime"
	"slices"
	"sync/atomic"

	"github.com/weft/weft/internal/flowcontrol"
	"github.com/weft/weft/internal/list"
	"github.com/weft/weft/internal/memory"
	"github.com/weft/weft/internal/ordered"
	"github.com/weft/weft/internal/wire"
)

// Handler runs for the active messages and replies with one id, with the engine unlocked.
type Handler struct {
	Run HandlerFunc
	// GetBuffer, if set, may return at least size bytes as the destination of a payload.
	GetBuffer func(from int, header []byte, size int) []byte
}

// HandlerFunc is the function of a Handler.
type HandlerFunc func(call HandlerCall, from int, header, payload []byte)

// HandlerCall identifies one run of a handler, so that an expired message cannot act on a later one.
type HandlerCall uint64

// handlersPerPage sizes the two-level table of handlers, so that a high id takes little memory.
const handlersPerPage = 256

// handlerState is the engine's state for active-message handlers.
type handlerState struct {
	// running is set while a handler runs with the lock released. Nobody else may make progress.
	running bool
	// deferring is set while active messages must be queued, and not dispatched.
	deferring bool
	// registered is set while the engine counts in enginesWithHandlers.
	registered atomic.Bool
	// isInvoking is 1 while running is set, for readers without the lock.
	isInvoking uint64
	// callCount counts the handlers that have returned.
	callCount uint64
	current   handlerContext
	// queues holds the queues that have entries.
	queues list.List[amQueue]
	// headerCopy is the header that Handler.GetBuffer sees. headerScratch is where that of a message into a segment is built.
	headerCopy    []byte
	headerScratch [maxWireHeader]byte
}

// handlerContext describes the message whose handler is running.
type handlerContext struct {
	// from and replyCall are read without the lock, in that order.
	from atomic.Pointer[Member]
	// replyCall is the running HandlerCall if its message may get a reply, and otherwise zero.
	replyCall uint64
	// queued is set if the message was in an amQueue.
	queued *inboundTransfer
}

func (c *handlerContext) setReplyCall(call HandlerCall) {
	ordered.StoreRelease(&c.replyCall, uint64(call))
}

// claimReply returns the member to reply to, or nil if call has replied, has returned, or handles a reply.
func (c *handlerContext) claimReply(call HandlerCall) *Member {
	from := c.from.Load()
	if !atomic.CompareAndSwapUint64(&c.replyCall, uint64(call), 0) {
		return nil
	}
	return from
}

// maxReplyBacklog is the size of unsent replies at which a peer's active messages are no longer dispatched.
const maxReplyBacklog = 2 * EagerLimit

// Handle sets the handler of an id, or removes it if h is nil.
func (t *Team) Handle(id uint16, h *Handler) {
	e := t.e
	e.mu.lock()
	if !e.handlers.registered.Load() && e.shutdown.stopErr == nil {
		enginesWithHandlers.Add(1)
		e.handlers.registered.Store(true)
	}
	page, index := int(id/handlersPerPage), int(id%handlersPerPage)
	t.handlers = extend(t.handlers, page+1)
	t.handlers[page] = extend(t.handlers[page], index+1)
	t.handlers[page][index] = h
	for queue := range e.handlers.queues.All {
		queue.searched = false
	}
	e.retryQueuedAMs()
	e.unlockAndHandOff()
}

// extend returns s with at least length elements.
func extend[T any](s []T, length int) []T { return append(s, make([]T, max(length-len(s), 0))...) }

// getHandler returns the handler for the header word of an active message, or nil.
func (t *Team) getHandler(word uint64) *Handler {
	page, index := int(uint16(word)/handlersPerPage), int(word%handlersPerPage)
	if page < len(t.handlers) && index < len(t.handlers[page]) {
		return t.handlers[page][index]
	}
	return nil
}

func (e *Engine) onShortAM(c *conn, h wire.Header, body []byte) {
	channel, splitAt := h.Channel(), int(h.Aux())
	if channel > wire.ReplyChannel || splitAt > min(len(body), maxWireHeader) {
		e.failProtocol(c, h)
		return
	}
	header, payload, cost := body[:splitAt:splitAt], body[splitAt:], flowcontrol.FrameCost+len(body)
	if m := e.getSender(c, h); m != nil {
		handler := m.getReadyHandler(&h)
		if handler == nil || e.handlers.deferring {
			if transfer := e.newInbound(c, m, h, cost); transfer != nil {
				transfer.header = append(transfer.header, header...)
				e.bufferPayload(transfer, payload)
				e.enqueueAM(transfer)
			}
			return
		}
		if e.trace == nil {
			e.callHandler(handler.Run, m, channel == wire.AMChannel, header, payload)
		} else {
			e.runHandler(handler, h.Word, m, channel == wire.AMChannel, header, payload)
		}
	}
	e.releaseCredit(c, channel, cost)
}

// getReadyHandler returns the handler of a short active message or reply, or nil if that must be queued.
func (m *Member) getReadyHandler(h *wire.Header) *Handler {
	handler, channel := m.team.getHandler(h.Word), h.Channel()
	if handler == nil || handler.GetBuffer != nil || h.Meta&wire.IntoSegment != 0 || m.hasQueuedAM[channel&1] ||
		!mayRunHandler(m.conn, channel) {
		return nil
	}
	return handler
}

func mayRunHandler(c *conn, channel wire.Channel) bool {
	return channel == wire.ReplyChannel || c.replyBacklog < maxReplyBacklog
}

func (h *handlerState) setRunning(running bool) {
	var flag uint64
	if running {
		flag = 1
	}
	h.running = running
	ordered.StoreRelease(&h.isInvoking, flag)
}

// callHandler runs user code with the lock released, so that it can start operations.
func (e *Engine) callHandler(run HandlerFunc, from *Member, mayReply bool, header, payload []byte) {
	h := &e.handlers
	call := HandlerCall(h.callCount + 1)
	h.setRunning(true)
	if h.current.from.Load() != from {
		h.current.from.Store(from)
	}
	if mayReply {
		h.current.setReplyCall(call)
	}
	e.mu.unlock()
	returned := false
	defer func() {
		if !returned {
			e.mu.lock()
			h.setRunning(false)
			e.stopAndUnlock()
		}
	}()
	invoke(run, call, from.rank, header, payload)
	returned = true
	e.mu.lock()
	h.setRunning(false)
	h.current.setReplyCall(0)
	h.callCount++
	if !e.waiters.parked.Empty() {
		e.waiters.signalHandlerReturn(from.team)
	}
	e.ticker.notePeerRequest()
}

// stopIfUnwinding is deferred around a callback that runs with the lock held, while *inCallback is set.
func (e *Engine) stopIfUnwinding(inCallback *bool) {
	if *inCallback {
		e.stopAndUnlock()
	}
}

// stopAndUnlock is for a panic or runtime.Goexit that is about to pass through
// the functions that would have unlocked. Other goroutines then get errors, and do not hang.
func (e *Engine) stopAndUnlock() {
	e.waiters.hasProgressOwner = false
	e.stop(errUnwound)
	e.mu.unlock()
}

// SharePayload adds a reference to the buffer that holds the payload of a running call, and returns it, or nil if there is none.
func (e *Engine) SharePayload(call HandlerCall) *memory.Buffer {
	e.mu.lock()
	defer e.mu.unlock()
	if transfer := e.handlers.current.queued; transfer != nil && e.handlers.isRunning(call) && transfer.buffer != nil &&
		transfer.buffer.Share() {
		return transfer.buffer
	}
	return nil
}

// isRunning reports whether the handler of call has yet to return.
func (h *handlerState) isRunning(call HandlerCall) bool {
	return h.running && call == HandlerCall(h.callCount+1)
}

// A call that waits inside a handler would wait for ever, on this engine or on another, because
// the handler's engine makes no progress until it returns. Such a call finds invoke on its stack.

// invoke calls a handler.
//
//go:noinline
func invoke(run HandlerFunc, call HandlerCall, from int, header, payload []byte) {
	run(call, from, header, payload)
}

// invokeReturnPC is the return address of every handler.
var invokeReturnPC = func() uintptr {
	var pc [1]uintptr
	invoke(func(HandlerCall, int, []byte, []byte) { runtime.Callers(2, pc[:]) }, 0, 0, nil, nil)
	return pc[0]
}()

// enginesWithHandlers counts the running engines of the process that have had a handler. It only saves stack walks.
var enginesWithHandlers atomic.Int32

// isCalledByHandler reports whether the calling goroutine is inside a handler of any engine.
func (e *Engine) isCalledByHandler() bool { return e.CheckMayWait() != nil }

// CheckMayWait is the function CheckMayWait, but reads the stack only if some handler may be running. It needs no lock.
func (e *Engine) CheckMayWait() error {
	var ownCount int32
	if e.handlers.registered.Load() {
		ownCount = 1
	}
	if enginesWithHandlers.Load() <= ownCount && ordered.LoadAcquire(&e.handlers.isInvoking) == 0 {
		return nil
	}
	return CheckMayWait()
}

// CheckMayWait returns an error if the calling goroutine is inside a handler. It needs no lock.
func CheckMayWait() error {
	var callers [64]uintptr
	for skip, count := 2, len(callers); count == len(callers); skip += count {
		count = runtime.Callers(skip, callers[:])
		if slices.Contains(callers[:count], invokeReturnPC) {
			return errInHandler
		}
	}
	return nil
}
