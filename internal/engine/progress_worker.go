package engine

import (
	"context"

	"github.com/weft/weft/internal/backoff"
)

// The progress owner moves data on one core. So while there is an owner, a goroutine that waits for a long transfer does
// not park: it becomes the worker for that half of its connection, and the owner leaves the half to it.

// minWorkerTransferSize is the shortest rest of a transfer that is worth a wake-up.
const minWorkerTransferSize = 256 << 10

// isLongTransfer reports whether o has enough data in motion for a worker.
func (o *op) isLongTransfer() bool {
	return o.stage == streaming && o.remaining >= minWorkerTransferSize ||
		o.stage == receiving && o.transfer.state == receivingData && o.transfer.size-o.transfer.received >= minWorkerTransferSize
}

// wakeTransferWaiters follows the start of the data of started. If several halves have long transfers, it wakes their waiters.
func (e *Engine) wakeTransferWaiters(started *op) {
	if !e.mayUseWorkers || e.waiters.parked.Empty() || !started.isLongTransfer() {
		return
	}
	transfers := append(make([]*op, 0, 16), started)
	for _, c := range e.links.active {
		if o := c.findLongSend(); o != nil && (c != started.getConn() || started.stage != streaming) {
			transfers = append(transfers, o)
		}
		if o := c.findLongReceive(); o != nil && (c != started.getConn() || started.stage != receiving) {
			transfers = append(transfers, o)
		}
	}
	for _, o := range transfers {
		if len(transfers) > 1 && o.waiter != nil && o.waiter.op == o && !*o.getWorkerFlag() {
			e.waiters.wake(o.waiter)
		}
	}
}

func (c *conn) findLongSend() *op {
	for i := range c.channels {
		if n := c.channels[i].streamingSends.Front(); n != nil && n.Item.isLongTransfer() {
			return n.Item
		}
	}
	return nil
}

// findLongReceive gives up on a connection with many transfers, whose receives have no goroutine each.
func (c *conn) findLongReceive() *op {
	const maxScannedTransfers = 8
	if c.incoming.len() == 0 || c.incoming.len() > maxScannedTransfers {
		return nil
	}
	for _, transfer := range c.incoming.entries {
		if o := transfer.op; o != nil && o.isLongTransfer() {
			return o
		}
	}
	return nil
}

func (o *op) getWorkerFlag() *bool {
	if o.stage == streaming {
		return &o.conn.hasSendWorker
	}
	return &o.getConn().hasReceiveWorker
}

// progressTransfer moves the data of a long transfer for as long as it flows and another goroutine makes progress.
// It reports whether it has tried, and so released the lock.
func (e *Engine) progressTransfer(ctx context.Context, wait *waitCondition) bool {
	o, waiters := wait.op, &e.waiters
	if !e.mayUseWorkers || o == nil || !o.isLongTransfer() || *o.getWorkerFlag() || e.handlers.running {
		return false
	}
	c, stage, hasWorker := o.getConn(), o.stage, o.getWorkerFlag()
	*hasWorker = true
	waiters.workerCount++
	for lastMoved := e.now(); o.stage == stage && c.active && !e.handlers.running && ctx.Err() == nil &&
		(waiters.hasProgressOwner || waiters.wakingCount > 0); {
		var madeProgress bool
		if stage == streaming {
			madeProgress = e.flushConn(c, releaseLock)
		} else if madeProgress = !c.isReceiving && e.pollLink(c, wait, nil, initialBatchSize); madeProgress {
			e.links.markReceived(c)
			e.finishIteration()
		}
		if now := e.now(); madeProgress {
			lastMoved = now
		} else if now-lastMoved > backoff.SpinDuration {
			break
		}
		e.mu.pause()
	}
	*hasWorker = false
	waiters.workerCount--
	return true
}
