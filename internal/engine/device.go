package engine

import (
	"context"
	"slices"
	"sync"

	"github.com/weft/weft/internal/device"
	"github.com/weft/weft/internal/goroutine"
	"github.com/weft/weft/internal/list"
	"github.com/weft/weft/internal/memory"
)

// The engine never calls a device's driver, or waits for it, with the lock held.
// Under the lock, a payload moves only between a link and chunks of host memory.
// A caller, or a goroutine that stands in for it, copies those to or from the device:
//
//	device_send, device_receive   tagged messages, with a device_pipeline each
//	device_batch                  the copies of several receives that share a wait
//	device_access, device_target  the origin and the target of a put, get or atomic
//	device_offload                a put or get that a NIC makes on device memory
//	device_bounce                 the same through a buffer on the device, if the NIC cannot be stopped
//	device_rendezvous             a message that a NIC reads from or to device memory
//	device_task                   the goroutine behind a started operation
//	device_hold                   a stream that waits for a request

// deviceState is the engine's state for device memory.
type deviceState struct {
	pipelines, tasks, accesses, servers sync.Pool
	// suspended has the sends and receives that ResumeDeviceOps has yet to continue, and some that have ended.
	suspended []suspendedOp
	// offered has the receives whose copies may join a fetchBatch.
	offered list.List[pipeline]
	// goroutines runs the tasks, the downloads of sends, and the servers.
	goroutines goroutine.Pool
	// hasLoggedBuffering is set once a long message from a peer's device has been buffered in host memory.
	hasLoggedBuffering bool
}

// WaitReady waits for the work that a span is ordered after.
func (e *Engine) WaitReady(ctx context.Context, s device.Span) error {
	if s.Ready() {
		return nil
	}
	if err := e.WaitUntil(ctx, nil, s.Resolved); err != nil {
		return err
	}
	return s.Region.Err()
}

// CopySpan copies between spans of one size, once they are ready. It must be called without the lock.
func (e *Engine) CopySpan(ctx context.Context, dst, src device.Span) error {
	for _, s := range [...]device.Span{dst, src} {
		if err := e.WaitReady(ctx, s); err != nil {
			return err
		}
	}
	return device.Copy(ctx, dst, src)
}

// suspendedOp is a send or receive that waits for its span to be ready, or for an import.
type suspendedOp struct {
	request Request
	source  deviceImport
}

// resumeLater has ResumeDeviceOps continue o, unless its span is ready and source is resolved.
func (e *Engine) resumeLater(o *op, source deviceImport) {
	if !o.pipeline.Ready() || !source.isResolved() {
		e.devices.suspended = append(e.devices.suspended, suspendedOp{e.requests.newRequest(o), source})
	}
}

// ResumeDeviceOps continues the operations that wait for a span to be ready, or for an import.
func (e *Engine) ResumeDeviceOps() {
	e.mu.lock()
	defer e.unlockAndHandOff()
	e.devices.suspended = slices.DeleteFunc(e.devices.suspended, e.tryResume)
	e.waiters.signalChange()
	e.flushFromDevice()
}

// tryResume reports false if s still has to wait.
func (e *Engine) tryResume(s suspendedOp) bool {
	switch o := s.request.op; {
	case !s.request.isInState(active) || o.pipeline == nil:
	case !o.pipeline.Ready():
		err := o.pipeline.Region.CachedErr()
		if err == nil {
			return false
		}
		e.abortOp(o, err)
	case !s.source.isResolved():
		return false
	case o.stage == queued && o.conn.link != nil:
		e.links.markPendingSends(o.conn)
	case !o.outbound && o.waiter != nil:
		e.waiters.wake(o.waiter)
	}
	return true
}

// hasDeviceTransfer reports whether some transfer waits for a device, and so is not deadlocked however long it takes.
func (e *Engine) hasDeviceTransfer() bool {
	return slices.ContainsFunc(e.listOps(), func(r Request) bool {
		return r.op.pipeline != nil && (r.op.stage == receiving || !r.op.pipeline.Ready())
	})
}

// CloseRegion closes a region that has been unbound, and fails the operations on it.
func (e *Engine) CloseRegion(r *device.Region) {
	e.mu.lock()
	defer e.unlockAndHandOff()
	r.BeginClose()
	e.abortAll(e.listOps(), func(o *op) error {
		// A receive that awaits FIN has its data, and no more use for the region.
		if o.pipeline == nil || o.pipeline.Region != r || o.stage == receiving && o.transfer.state == awaitingFIN {
			return nil
		}
		return device.ErrRegionClosed
	})
	e.flushSendQueues(keepLock)
}

// flushFromDevice sends what a goroutine has queued that makes no progress itself.
func (e *Engine) flushFromDevice() {
	e.flushAll(keepLock)
	if len(e.links.sending) > 0 && !e.hasProgressOwner() {
		e.wakeProgress()
	}
}

// mayBeNodeLocal reports false once the peer is known to be reached by a network.
func (c *conn) mayBeNodeLocal() bool { return c.link == nil || c.caps.SameHost }

// deviceImport is how a device reaches a segment of this rank or of a node-local peer. Its zero value is none.
type deviceImport struct {
	own  *device.Region
	peer *device.Import
}

func (e *Engine) findImport(c *conn, d *device.Device, key uint64) (found deviceImport) {
	if c.isExternal() || c.rank != e.config.Rank {
		if c.err == nil && c.mayBeNodeLocal() {
			found.peer = d.Import(c.rank, key)
		}
	} else if b := e.config.Segments.Find(key); b != nil && b.Key.Flags&memory.Importable != 0 {
		found.own = device.RegionOf(b.Segment)
	}
	return found
}

func (i deviceImport) isResolved() bool { return i.peer == nil || i.peer.Resolved() }

// getSpan returns a range of the segment, or the zero Span if it is not accessible.
func (i deviceImport) getSpan(offset uint64, size int) device.Span {
	r := i.own
	if i.peer != nil {
		r = i.peer.Region()
	}
	if r == nil || !r.Contains(offset, uint64(size)) {
		return device.Span{}
	}
	return r.Span().Slice(int(offset), int(offset)+size)
}
