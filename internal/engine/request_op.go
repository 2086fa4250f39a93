package engine

import (
	"time"

	"github.com/weft/weft/internal/device"
	"github.com/weft/weft/internal/flowcontrol"
	"github.com/weft/weft/internal/goroutine"
	"github.com/weft/weft/internal/list"
	"github.com/weft/weft/internal/match"
	"github.com/weft/weft/internal/memory"
	"github.com/weft/weft/internal/ordered"
	"github.com/weft/weft/internal/wire"
)

// Result describes a received message. It is zero for other operations.
type Result struct {
	From int
	Tag  uint64
	// Len counts elements.
	Len int
}

// stage says where an unfinished operation is kept.
type stage uint8

const (
	finished  stage = iota
	posted          // in its team's receives
	receiving       // its transfer is writing to buf
	queued          // in its channel's queue
	streaming       // in its channel's streamingSends
	awaiting        // only in its connection's pending
	offloaded       // in its connection's offloaded operations
)

// An operation's state is a generation, which a Request must match, plus one of these.
const (
	unused = iota
	active
	done
	generation = 4
)

// opFlags mark the ops that the fast path of a receive must not complete.
type opFlags uint8

const (
	isClaim opFlags = 1 << iota
	hasNotifier
)

// op is an operation that could not finish in the call that began it.
type op struct {
	state  uint64
	e      *Engine
	result Result
	err    error

	stage   stage
	channel wire.Channel
	// detached is set on the engine's own sends, which nobody waits for.
	detached bool
	// outbound is set when sendFields is in use.
	outbound bool
	flags    opFlags
	// buf is a receive's destination, or the part of a payload that is sent next.
	buf    []byte
	waiter *waiter
	// packer replaces buf if a layout selects the payload.
	packer *packer
	// member is nil for a wildcard receive and for control frames.
	member *Member

	entry   match.Receive[op]
	team    *Team
	element Element
	// issuer is the goroutine that gave the op to a counter.
	issuer   goroutine.ID
	transfer *inboundTransfer
	// task is set while a layer above is doing the work. The stage is then finished.
	task     Task
	setEntry waitSetEntry
	notifier Notifier
	// claim is the result of Source.Claim.
	claim Claim

	sendFields
}

// sendFields is the part of an op that describes frames to be sent.
type sendFields struct {
	node   list.Node[op]
	conn   *conn
	header wire.Header
	// protocolHeader starts the body of the first frame. The payload follows it if inline is set.
	protocolHeader []byte
	inline         bool
	// holdsOrder is set while it counts in its channel's orderedCount. The short frame of a blocking call never
	// does, and has mayBeOvertaken, since any send that overtakes it is concurrent with it.
	holdsOrder, mayBeOvertaken bool
	// isCountedControl is set if countControlFrame has counted it.
	isCountedControl bool
	// The payload is buf and then parts[partIndex:]. remaining bytes of it are unsent.
	parts                [][]byte
	partIndex, remaining int
	// id is nonzero if later frames name the operation.
	id uint64
	// cost is the credit that the first frame needs. heldCredit is the peer's credit that an RMA response holds until it has
	// left.
	cost, heldCredit int
	// ownedBuffer holds the payload of a detached send.
	ownedBuffer  *memory.Buffer
	blockedSince time.Duration

	// response is where the result of an RMA operation goes. issueNumber is its position among its member's operations.
	response    []byte
	issueNumber uint64
	// offload is the link's operation, if it is offloaded.
	offload   *offload
	fragments *fragmentedRMA
	// source is the cached registration from which the receiver may read the payload, or nil.
	source *memory.CacheEntry
	// awaitsATS is set once the receiver has made the transfer preemptible.
	awaitsATS bool
	// revocable is set on a flush marker that is part of a collective.
	revocable bool
	// unstaged is the rest of a payload that may fault, which is sent through ownedBuffer.
	unstaged []byte
	// binding is set on a response that reads a segment as it is sent.
	binding *memory.Binding
	// pipeline is set if the payload is in a device's memory. A receive may have one too.
	pipeline *pipeline
	// chunk holds the payload of a response from a device.
	chunk device.Chunk
	// ungranted is the number of bytes at the end of the payload that a windowed CTS has not cleared.
	ungranted int
}

// consume takes the outcome of a finished op and invalidates its Request. It needs no lock.
func (o *op) consume() (Result, error) {
	result, err := o.result, o.err
	if err != nil {
		o.err = nil
	}
	ordered.StoreRelease(&o.state, o.state-done+generation)
	return result, err
}

// completeOp finishes an op that is in no queue.
func (e *Engine) completeOp(o *op) {
	o.stage, o.buf, o.transfer = finished, nil, nil
	if o.packer != nil {
		e.releasePacker(o)
	}
	if o.outbound {
		e.completeSend(o)
		return
	}
	e.publishCompletion(o)
}

func (e *Engine) publishCompletion(o *op) {
	w, ticket := o.waiter, o.state-active
	ordered.StoreRelease(&o.state, ticket+done)
	if o.flags&hasNotifier != 0 {
		e.takeNotifier(o).Notify(Request{o, ticket})
	}
	if w != nil {
		e.notifyWaiter(w, o)
	}
}

func (e *Engine) notifyWaiter(w *waiter, o *op) {
	if w.set.opCount > 0 {
		e.notifyWaitSet(w, o)
		return
	}
	if w.counter == nil {
		e.waiters.wake(w)
		return
	}
	o.waiter = nil
	_, err := e.requests.recycle(o)
	w.counter.countResult(err, o.issuer, o.member)
}

// nextPart returns the next part of the payload that is not empty. Some must be left.
func (o *op) nextPart() []byte {
	for len(o.buf) == 0 {
		o.buf = o.parts[o.partIndex]
		o.partIndex++
	}
	return o.buf
}

func (e *Engine) completeSend(o *op) {
	c := o.conn
	c.channels[o.channel].releaseOrder(o)
	if o.id != 0 {
		c.pending.delete(o.id)
	}
	if o.heldCredit > 0 {
		e.releaseHeldCredit(c, wire.RMAChannel, o.heldCredit)
	}
	if o.isCountedControl {
		c.queuedControlFrames--
		e.conns.queuedControlFrames--
	}
	if o.ownedBuffer != nil {
		if o.channel == wire.ReplyChannel {
			c.replyBacklog -= flowcontrol.FrameCost + len(o.ownedBuffer.Bytes)
			e.deferQueuedAMs()
			if c.replyBacklog == 0 && c.isExternal() && c.dialedTeam.err != nil {
				e.waiters.signalChange() // Disconnect waits for this.
			}
		}
		o.ownedBuffer.Release()
	}
	if o.source != nil {
		o.source.Release()
	}
	if o.fragments != nil {
		e.recycleFragmented(o.fragments)
	}
	isDeferred := o.pipeline != nil && e.detachPipeline(o.pipeline)
	o.chunk.Release()
	clear(o.parts)
	o.sendFields = sendFields{node: list.Node[op]{Item: o}, protocolHeader: o.protocolHeader[:0], parts: o.parts[:0]}
	detached := o.detached
	o.outbound, o.detached = false, false
	if isDeferred {
		return
	}
	e.publishCompletion(o)
	if detached {
		_, _ = e.requests.recycle(o) // nobody waits for it
	}
}

func (e *Engine) failOp(o *op, err error) {
	o.err, o.result = err, Result{}
	e.completeOp(o)
}

// abortOp fails an unfinished op, wherever it is. Nothing touches its buffer afterwards, unless it then has a task.
func (e *Engine) abortOp(o *op, err error) {
	if o.outbound && o.conn.transmission.op == o {
		e.waitForTransmission(o.conn)
	}
	switch o.stage {
	case finished:
		return
	case posted:
		o.team.queues[o.channel].receives.Remove(&o.entry)
		e.requests.postedCount--
	case receiving:
		err = e.cancelInbound(o.transfer, err)
	case offloaded:
		e.withdrawOffload(o)
	default:
		e.withdrawSend(o, getAbortStatus(err))
	}
	e.failOp(o, err)
}

// getConn returns the connection that o depends on, or nil for an unmatched wildcard receive.
func (o *op) getConn() *conn {
	switch {
	case o.outbound:
		return o.conn
	case o.member != nil:
		return o.member.conn
	}
	return nil
}

// wrapPeerError attributes cause to the peer of o.
func (o *op) wrapPeerError(cause error) error {
	if o.member == nil {
		return cause
	}
	return o.member.wrapPeerError(cause)
}
