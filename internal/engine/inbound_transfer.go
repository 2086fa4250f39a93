package engine

import (
	"sync"
	"time"

	"github.com/weft/weft/internal/device"
	"github.com/weft/weft/internal/flowcontrol"
	"github.com/weft/weft/internal/list"
	"github.com/weft/weft/internal/match"
	"github.com/weft/weft/internal/memory"
	"github.com/weft/weft/internal/wire"
)

// maxFreeInbound bounds the records that are kept after a backlog has cleared.
const maxFreeInbound = 4096

// inboundState is the engine's state for what peers send.
type inboundState struct {
	// hasDeferredWork is set when a queued active message may be able to run, or a single-copy read to advance.
	hasDeferredWork bool
	// unexpectedPool is the half of the buffer limit for unmatched and unhandled messages, and assembly is the other.
	unexpectedPool flowcontrol.Pool
	assembly       assemblyPool
	// pendingRTS holds the rendezvous transfers that have no destination yet, and reads those that are being read through a mapping.
	pendingRTS, reads list.List[inboundTransfer]
	// lastOrder numbers tagged messages in order of arrival.
	lastOrder uint64
	free      list.FreeList[inboundTransfer]
	// surplus takes the records that free does not. If they were dropped, a long backlog that moves would double the heap.
	surplus sync.Pool
}

// deferWork has the next progress iteration call runDeferredWork.
func (s *inboundState) deferWork() { s.hasDeferredWork = true }

// transferState is the protocol state of an inbound transfer.
type transferState uint8

const (
	// receivingData: Data frames are welcome. The transfer is complete once all its bytes have arrived.
	receivingData transferState = iota
	// awaitingDestination: an RTS has arrived, and the sender waits for CTS.
	awaitingDestination
	// suspended: the transfer was preempted, and returns to awaitingDestination at Resume.
	suspended
	// readingSource: this rank reads the payload from the sender's memory.
	readingSource
	// awaitingFIN: the payload has been read, and the sender must confirm that it had not canceled.
	awaitingFIN
)

// destinationKind says who has chosen where the payload of an active message goes.
type destinationKind uint8

const (
	notChosen     destinationKind = iota
	rangeInHeader                 // The header starts with a range of a segment.
	chosen                        // That range has been resolved, or Handler.GetBuffer has been called.
)

// inboundTransfer is anything from a peer that its first frame did not finish: an unexpected
// message, an active message that cannot run yet, or a transfer with data to come.
type inboundTransfer struct {
	inboundFields
	entry match.Message[inboundTransfer]
	// These link it into its amQueue or claimed list, pendingRTS, the assembly pool, and the single-copy reads.
	queueNode, rtsNode, assemblyNode, readNode list.Node[inboundTransfer]
	header                                     []byte
	inlineBuffer                               [32]byte
	// sourceRegions has the encoded regions of a source that is wire.Registered.
	sourceRegions []byte
}

// inboundFields is the part of an inboundTransfer that is cleared for reuse.
type inboundFields struct {
	conn   *conn
	member *Member
	// first is the header of the first frame. Its word is the tag or the handler id.
	first wire.Header
	id    uint64
	// data is the destination, which is part of buffer if that is set. received of its size bytes have arrived.
	data           []byte
	size, received int
	buffer         *memory.Buffer
	// op is the receive or get that owns data.
	op      *op
	amQueue *amQueue
	// cost is the credit that it holds. pool is where the memory of buffer was taken from, if credit does not cover it.
	cost    int
	pool    *flowcontrol.Pool
	rtsTime time.Duration

	// binding is set if data lies in a segment that the sender has named.
	binding *memory.Binding
	// source is where the sender's payload lies, if this rank can read it. In
	// readingSource, unreadSource is the rest of it in mapping, or else offload is the RMA operation.
	source       wire.RemoteRange
	mapping      *memory.Mapping
	unreadSource []byte
	offload      *offload
	assembly     assemblyState
	// pipeline replaces data on a device. It belongs to op. chunk holds the data of a put to a device.
	pipeline *pipeline
	chunk    device.Chunk
	// packer replaces data if op has a layout.
	packer *packer

	state       transferState
	destination destinationKind
	channel     wire.Channel
	// isUnexpected is set while it is in its team's queue of unexpected messages, and isClaimed while it is in the claimed list.
	isUnexpected, isClaimed bool
}

// isComplete reports whether the whole payload is here.
func (transfer *inboundTransfer) isComplete() bool {
	return transfer.state == receivingData && transfer.received == transfer.size && transfer.pipeline == nil
}

// senderAwaitsCTS reports whether no data is on its way.
func (transfer *inboundTransfer) senderAwaitsCTS() bool {
	return transfer.state == awaitingDestination || transfer.state == suspended
}

// mayFault reports whether the destination is a segment in which a write can fault.
func (transfer *inboundTransfer) mayFault() bool {
	return transfer.binding != nil && transfer.binding.Segment.MayFault
}

// countPresent returns how many bytes the destination holds.
func (transfer *inboundTransfer) countPresent() int {
	if transfer.state == awaitingFIN {
		return transfer.size
	}
	return transfer.received
}

// newInbound holds the credit of a first frame and returns its transfer, or nil if the peer had no credit.
func (e *Engine) newInbound(c *conn, m *Member, h wire.Header, cost int) *inboundTransfer {
	if cost > 0 && !e.holdCredit(c, h, cost) {
		return nil
	}
	transfer := e.inbound.free.Get()
	if transfer == nil {
		transfer, _ = e.inbound.surplus.Get().(*inboundTransfer)
	}
	if transfer == nil {
		transfer = new(inboundTransfer)
		transfer.entry.Init(transfer)
		transfer.queueNode.Item, transfer.rtsNode.Item, transfer.assemblyNode.Item, transfer.readNode.Item = transfer, transfer, transfer, transfer
	}
	transfer.conn, transfer.member, transfer.first, transfer.channel, transfer.cost = c, m, h, h.Channel(), cost
	if h.Meta&wire.IntoSegment != 0 {
		transfer.destination = rangeInHeader
	}
	return transfer
}

// allocateBuffer gives a transfer a buffer of its own, and copies what has arrived from its old destination, if any.
func (e *Engine) allocateBuffer(transfer *inboundTransfer) {
	transfer.waitForCopy()
	present := transfer.data[:min(transfer.countPresent(), len(transfer.data))]
	if transfer.size <= len(transfer.inlineBuffer) {
		transfer.data = transfer.inlineBuffer[:transfer.size]
	} else {
		transfer.buffer = e.Buffers.Get(transfer.size)
		transfer.data = transfer.buffer.Bytes
	}
	copy(transfer.data, present)
	if transfer.packer != nil {
		transfer.packer.view.Pack(transfer.data[:transfer.countPresent()])
		transfer.packer = nil
	}
}

// bufferPayload has a transfer keep a copy of a payload that came in one frame.
func (e *Engine) bufferPayload(transfer *inboundTransfer, payload []byte) {
	transfer.data, transfer.size, transfer.received = payload, len(payload), len(payload)
	e.allocateBuffer(transfer)
}

// allocateFrom is allocateBuffer for a payload that credit does not cover.
func (e *Engine) allocateFrom(transfer *inboundTransfer, pool *flowcontrol.Pool) {
	pool.Take(transfer.size)
	transfer.pool = pool
	e.allocateBuffer(transfer)
}

// tryAllocateFrom is allocateFrom, unless it reports that pool has too little free.
func (e *Engine) tryAllocateFrom(transfer *inboundTransfer, pool *flowcontrol.Pool) bool {
	fits := transfer.size <= pool.Free()
	if fits {
		e.allocateFrom(transfer, pool)
	}
	return fits
}

// setDestination has the payload go to dst from now on, and moves what has arrived.
func (e *Engine) setDestination(transfer *inboundTransfer, dst []byte) {
	transfer.waitForCopy()
	copy(dst, transfer.data[:transfer.countPresent()])
	transfer.data = dst[:transfer.size]
	e.releaseBuffer(transfer)
}

func (e *Engine) releaseBuffer(transfer *inboundTransfer) {
	if transfer.buffer != nil {
		transfer.buffer.Release()
		transfer.buffer = nil
	}
	if transfer.pool != nil {
		transfer.pool.Return(transfer.size)
		transfer.pool = nil
		e.deferQueuedAMs()
	}
}

// freeInbound removes a transfer from every queue, and returns its memory and credit.
func (e *Engine) freeInbound(transfer *inboundTransfer) {
	transfer.waitForCopy()
	e.cancelRead(transfer)
	e.moveToAssemblyList(transfer, nil)
	transfer.chunk.Release()
	if transfer.isUnexpected {
		transfer.dequeueUnexpected()
	} else if transfer.isClaimed {
		transfer.member.team.claimed.Remove(&transfer.queueNode)
	}
	if transfer.amQueue != nil {
		e.dequeueAM(transfer)
	}
	e.dequeuePendingRTS(transfer)
	if transfer.id != 0 {
		transfer.conn.incoming.delete(transfer.id)
	}
	e.releaseBuffer(transfer)
	if transfer.cost > 0 {
		e.releaseHeldCredit(transfer.conn, transfer.channel, transfer.cost)
	}
	transfer.inboundFields, transfer.header, transfer.entry.Order = inboundFields{}, transfer.header[:0], 0
	if !e.inbound.free.Put(transfer, maxFreeInbound) {
		e.inbound.surplus.Put(transfer)
	}
}

// failInbound frees a transfer that will never be complete, and fails its op.
func (e *Engine) failInbound(transfer *inboundTransfer, cause error) {
	o := transfer.op
	if o == nil && transfer.isClaimed {
		transfer.recordLostClaim(cause)
	}
	e.freeInbound(transfer)
	if o != nil {
		e.failOp(o, o.wrapPeerError(cause))
	}
}

// rejectInbound frees a transfer, and sends NACK unless its sender has finished.
func (e *Engine) rejectInbound(transfer *inboundTransfer, status wire.Status) {
	if !transfer.isComplete() {
		e.sendControlWord(transfer.conn, wire.NACK, uint16(status), transfer.id)
	}
	e.freeInbound(transfer)
}
