package engine

import (
	"log/slog"
	"time"

	"github.com/weft/weft/internal/flowcontrol"
	"github.com/weft/weft/internal/list"
	"github.com/weft/weft/internal/wire"
)

// A long active message whose handler gives it no destination is assembled in a pool that all peers
// share, in order of arrival. A stopped or slow sender must not hold that memory, so the receiver can
// preempt a transfer: it sends Suspend and discards the data, the sender rewinds and sends Resume,
// and the transfer joins the queue again. For that, the sender keeps its payload until it receives ATS.

const (
	// preemptionInterval is the time over which a transfer's rate is measured. It doubles
	// with each preemption, so a slow transfer finishes.
	preemptionInterval = 200 * time.Millisecond
	// maxRemainingIntervals is how much longer a transfer may take while another waits.
	maxRemainingIntervals = 4
	// maxUnacknowledgedSize is the longest payload for which the round trip of an ATS is a noticeable cost.
	maxUnacknowledgedSize = 1 << 20
)

// assemblyPool is the half of the buffer limit that holds long active messages.
type assemblyPool struct {
	memory flowcontrol.Pool
	// waiting holds the transfers that need memory, and active those that are receiving data.
	waiting, active list.List[inboundTransfer]
	// checkedCallCount is the number of handlers that had returned at the last check.
	checkedCallCount uint64
}

// assemblyState is the part of an inbound transfer that the pool uses.
type assemblyState struct {
	// queue is the pool's list that holds the transfer, or nil.
	queue *list.List[inboundTransfer]
	// measuredBytes had arrived at measuredAt.
	measuredAt      time.Duration
	measuredBytes   int
	preemptionCount int
}

// moveToAssemblyList puts a transfer at the end of a list of the pool, or in none if queue is nil.
func (e *Engine) moveToAssemblyList(transfer *inboundTransfer, queue *list.List[inboundTransfer]) {
	if transfer.assembly.queue != nil {
		transfer.assembly.queue.Remove(&transfer.assemblyNode)
		e.inbound.deferWork()
	}
	transfer.assembly.queue = queue
	if queue != nil {
		queue.PushBack(&transfer.assemblyNode)
	}
}

// startAssembly allocates memory for a transfer and sends CTS, or reports false if it must wait.
func (e *Engine) startAssembly(transfer *inboundTransfer) bool {
	pool := &e.inbound.assembly
	if transfer.assembly.queue == nil {
		if transfer.state == suspended || !mayRunHandler(transfer.conn, transfer.channel) {
			return false
		}
		// Transfers that cannot be preempted take at most an eighth of the other half of the limit.
		if other := &e.inbound.unexpectedPool; transfer.size <= maxUnacknowledgedSize && other.Used()+transfer.size <= other.Capacity()/8 {
			e.allocateFrom(transfer, other)
			e.startReceiving(transfer)
			return true
		}
		e.moveToAssemblyList(transfer, &pool.waiting)
		e.stalls.scheduleCheck()
	}
	if pool.waiting.Front().Item != transfer || !e.tryAllocateFrom(transfer, &pool.memory) {
		return false
	}
	e.moveToAssemblyList(transfer, &pool.active)
	transfer.assembly.measuredAt = 0
	e.ticker.notePeerRequest()
	e.dequeuePendingRTS(transfer)
	e.sendCTS(transfer, wire.Preemptible)
	return true
}

// preemptSlowTransfers suspends the transfers that block others. It reports whether any transfer is waiting.
func (e *Engine) preemptSlowTransfers(now time.Duration) bool {
	pool := &e.inbound.assembly
	if pool.waiting.Empty() {
		return false
	}
	// No data is read while one long handler runs, which is not the sender's fault.
	inLongHandler := e.handlers.running && e.handlers.callCount == pool.checkedCallCount
	pool.checkedCallCount = e.handlers.callCount
	for transfer := range pool.active.All {
		state := &transfer.assembly
		if state.measuredAt != 0 && !inLongHandler {
			if now-state.measuredAt < preemptionInterval<<state.preemptionCount {
				continue
			}
			if transfer.size-transfer.received > maxRemainingIntervals*(transfer.received-state.measuredBytes) {
				e.suspendTransfer(transfer)
			}
		}
		state.measuredAt, state.measuredBytes = now, transfer.received
	}
	return true
}

func (e *Engine) suspendTransfer(transfer *inboundTransfer) {
	e.LogLocked(slog.LevelWarn, "an active message is restarted to free its memory, because its sender is stopped or slow",
		"peer", transfer.conn.String(), "size", transfer.size, "received", transfer.received)
	transfer.waitForCopy()
	e.moveToAssemblyList(transfer, nil)
	e.releaseBuffer(transfer)
	transfer.state, transfer.data, transfer.received = suspended, nil, 0
	transfer.assembly.preemptionCount++
	e.sendControlWord(transfer.conn, wire.Suspend, 0, transfer.id)
	e.wakeProgress()
}

func (e *Engine) onSuspend(c *conn, h wire.Header) {
	o := e.getPending(c, h.Word)
	if o == nil || !o.awaitsATS {
		return
	}
	if o.stage == streaming {
		c.channels[o.channel].streamingSends.Remove(&o.node)
	}
	o.stage, o.awaitsATS = awaiting, false
	o.buf, o.partIndex, o.remaining, o.ungranted = nil, 0, totalSize(o.parts), 0
	if o.pipeline != nil {
		o.remaining = o.pipeline.rewind()
	} else if o.packer != nil {
		o.remaining = o.packer.rewind()
	}
	e.sendControlWord(c, wire.Resume, 0, o.id)
}

func (e *Engine) onResume(c *conn, h wire.Header) {
	if transfer := c.incoming.get(h.Word); transfer != nil && transfer.state == suspended {
		transfer.state = awaitingDestination
		e.inbound.deferWork()
		if transfer.channel == wire.TaggedChannel {
			e.resumeMessage(transfer)
		}
	}
}
