package engine

import (
	"context"
	"errors"
	"log/slog"
	"math"
	"time"

	"github.com/weft/weft/internal/device"
	"github.com/weft/weft/internal/wire"
)

// A receive on a device takes an eager message in host memory, and then uploads it. A rendezvous message that it cannot copy
// from the sender's device is cleared one window at a time, as fast as the device takes it. That transfer is preemptible, so a
// receive that is canceled has the sender rewind, and leaves the message to the next receive.

// deviceRTSTimeout is how long a long message from a peer's device waits for its receive, before a waiting rank that is not
// blocked in a send buffers it in host memory.
const deviceRTSTimeout = 100 * time.Millisecond

// isOnPeerDevice reports whether a device could copy the payload from the sender's device.
func (transfer *inboundTransfer) isOnPeerDevice() bool {
	return transfer.source.Size == wire.OnDevice && transfer.conn.mayBeNodeLocal()
}

// canBypassHost reports whether a long payload on the sender's device could reach a receive on a device with no staging.
func (transfer *inboundTransfer) canBypassHost() bool {
	return transfer.size > EagerLimit && (transfer.isOnPeerDevice() || transfer.source.Size == wire.Registered|wire.OnDevice)
}

// prefersDeviceCopy reports whether deadlock avoidance should leave a transfer to its receive for now, since buffering it
// would turn one copy between devices into two over the bus.
func (e *Engine) prefersDeviceCopy(transfer *inboundTransfer, now time.Duration) bool {
	return transfer.canBypassHost() && transfer.rtsTime > now-deviceRTSTimeout && e.findBlockedSend(e.now()) == nil
}

func (e *Engine) logDeviceBuffering(transfer *inboundTransfer) {
	if transfer.canBypassHost() && !e.devices.hasLoggedBuffering {
		e.devices.hasLoggedBuffering = true
		e.LogLocked(slog.LevelWarn, "a message from a device has no receive, and is buffered in host memory",
			"peer", transfer.conn.String(), "tag", transfer.first.Word, "size", transfer.size)
	}
}

// A Fetcher replaces the copy by which a receive on a device takes a message from a node-local peer's device, if it does.
type Fetcher interface {
	// Fetch need not write dst. If it fails with device.ErrRegionClosed, the message may be staged instead.
	Fetch(ctx context.Context, dst, src device.Span) error
}

// RecvSpan is Recv into the host or a device. fetcher is nil except on the collective channel.
func (s *Source) RecvSpan(ctx context.Context, tag uint64, dst device.Span, element Element, fetcher Fetcher) (Result, error) {
	if dst.Region == nil {
		return s.Recv(ctx, tag, dst.Host, dst.Size/element.size(), element)
	}
	p, err := s.postDeviceReceive(tag, dst, element, fetcher)
	if err != nil {
		return Result{}, err
	}
	return p.run(ctx, context.Background())
}

// StartRecvSpan is the non-blocking form of RecvSpan. On a device, a goroutine completes it.
func (s *Source) StartRecvSpan(tag uint64, dst device.Span, element Element, fetcher Fetcher) Request {
	if dst.Region == nil {
		return s.StartRecv(tag, dst.Host, dst.Size/element.size(), element)
	}
	p, err := s.postDeviceReceive(tag, dst, element, fetcher)
	if err != nil {
		return Failed(err)
	}
	return s.Team.e.startDeviceTask(p)
}

// postDeviceReceive posts a receive, which pipeline.run completes. An eager message goes to the op's ownedBuffer.
func (s *Source) postDeviceReceive(tag uint64, dst device.Span, element Element, fetcher Fetcher) (*pipeline, error) {
	if err := dst.Region.Err(); err != nil {
		return nil, err
	}
	e := s.Team.e
	p, shortCount := e.newPipeline(dst), min(dst.Size, wire.MaxBody)/element.size()
	buffer := e.Buffers.Get(shortCount * element.size())
	e.mu.lock()
	defer e.unlockAndHandOff()
	o := e.requests.allocate()
	o.member, o.ownedBuffer, o.buf, o.element, o.result.Len = nil, buffer, buffer.Bytes, element, shortCount
	o.pipeline, p.op, p.fetcher = p, o, fetcher
	e.resumeLater(o, deviceImport{})
	if err := dst.Region.CachedErr(); err != nil {
		e.failOp(o, err)
	} else {
		s.postReceive(o, tag, true)
	}
	return p, nil
}

// capacity returns how many bytes a receive can take.
func (o *op) capacity() int {
	if o.flags&isClaim != 0 {
		return math.MaxInt
	}
	if o.pipeline != nil {
		return o.pipeline.Size
	}
	if o.packer != nil {
		return o.packer.view.Size
	}
	return len(o.buf)
}

// claimForDevice leaves a rendezvous transfer to the receive that has matched it, and reports true. For any other message it
// allocates a host buffer.
func (e *Engine) claimForDevice(transfer *inboundTransfer, o *op) bool {
	if !transfer.senderAwaitsCTS() || transfer.received == transfer.size {
		o.ownedBuffer.Release()
		o.ownedBuffer = e.Buffers.Get(transfer.size)
		o.buf = o.ownedBuffer.Bytes
		return false
	}
	e.dequeuePendingRTS(transfer)
	e.offerToBatch(o.pipeline, transfer)
	e.wakeDeviceReceive(o)
	return true
}

func (o *op) hasClaimedTransfer() bool {
	return o.stage == receiving && o.transfer.state == awaitingDestination
}

func (e *Engine) wakeDeviceReceive(o *op) {
	if o.waiter != nil {
		e.waiters.wake(o.waiter)
	}
}

// run is waitForOp for a receive on a device. It takes the lock.
func (p *pipeline) run(ctx, revocation context.Context) (Result, error) {
	o, e := p.op, p.op.e
	e.mu.lock()
	err := e.waitForDeviceReceive(ctx, o, o.hasClaimedTransfer)
	isClaimed := err == nil && o.stage != finished
	if isClaimed {
		err = e.fetchToDevice(ctx, o)
	}
	if err != nil {
		e.abortOp(o, err)
	}
	if isClaimed {
		e.flushFromDevice()
	}
	e.leaveBatch(p)
	buffer, unit, dst := o.ownedBuffer, o.element.size(), p.Span
	defer buffer.Release()
	o.pipeline, o.ownedBuffer = nil, nil
	result, err := e.requests.recycle(o)
	p.op = nil
	e.unlockAndHandOff()
	defer e.freePipeline(p)
	if err != nil || isClaimed || result.Len == 0 {
		return result, err
	}
	// The message has been taken, so to give up now would lose it.
	size := result.Len * unit
	if err := e.CopySpan(revocation, dst.Slice(0, size), device.HostSpan(buffer.Bytes[:size])); err != nil {
		return Result{}, err
	}
	return result, nil
}

func (p *pipeline) cancelOps() {
	if p.read != nil {
		p.read.cancelOps()
	}
	if o := p.op; o != nil {
		o.e.RunLocked(func() { o.e.abortOp(o, context.Canceled) })
		p.batchCopy.Wait()
	}
}

// waitForDeviceReceive waits until a receive has finished or cond holds. wakeDeviceReceive has it check again.
func (e *Engine) waitForDeviceReceive(ctx context.Context, o *op, cond func() bool) error {
	w := e.waiters.allocate()
	o.waiter = w
	err := o.checkWildcard(true)
	if err == nil {
		err = e.wait(ctx, &waitCondition{waiter: w, expectedConn: o.getConn()}, func() bool { return o.stage == finished || cond() })
	}
	o.waiter = nil
	e.waiters.release(w)
	return err
}

// runUnlocked calls work without the lock.
func (e *Engine) runUnlocked(work func() error) error {
	e.unlockAndHandOff()
	defer e.mu.lock()
	return work()
}

// fetchToDevice moves the payload that a receive has claimed. Whenever the lock has been released, the receive may have been
// aborted.
func (e *Engine) fetchToDevice(ctx context.Context, o *op) error {
	transfer, p := o.transfer, o.pipeline
	p.Span = p.Slice(0, transfer.size)
	var found deviceImport
	if transfer.isOnPeerDevice() {
		found = e.findImport(transfer.conn, p.Region.Device, transfer.source.Key)
		e.resumeLater(o, found)
	}
	err := e.waitForDeviceReceive(ctx, o, func() bool { return p.Ready() && found.isResolved() })
	if err != nil || o.stage == finished {
		return err
	}
	src := found.getSpan(transfer.source.Offset, transfer.size)
	isFetched := src.Region != nil
	if isFetched {
		err = e.fetchInBatch(ctx, p, src)
	} else if transfer.isOnPeerDevice() {
		e.leaveBatch(p) // Its import may have succeeded for another receive by now.
	} else {
		isFetched, err = e.readByNIC(ctx, o)
	}
	switch {
	case o.stage == finished:
		return nil
	case errors.Is(err, device.ErrRegionClosed) && p.Region.CachedErr() == nil:
		// The sender's segment has closed, which the sender reports.
		return e.uploadChunks(ctx, o)
	case err != nil:
		return err
	case !isFetched:
		return e.uploadChunks(ctx, o)
	}
	transfer.pipeline = p
	e.sendATS(transfer)
	err = e.waitForDeviceReceive(ctx, o, func() bool { return false })
	if err != nil && o.stage != finished && o.channel == wire.TaggedChannel { // Only that keeps a canceled message.
		e.readBackAndAbort(o, err)
	}
	return err
}

func (p *pipeline) fetch(ctx context.Context, src device.Span) error {
	if p.fetcher != nil {
		return p.fetcher.Fetch(ctx, p.Span, src)
	}
	return device.Copy(ctx, p.Span, src)
}

// readBackAndAbort moves to host memory the payload of a receive that is canceled after ATS, when the sender cannot rewind.
func (e *Engine) readBackAndAbort(o *op, cause error) {
	transfer, src := o.transfer, o.pipeline.Span
	buffer := e.Buffers.Get(src.Size)
	defer buffer.Release()
	err := e.runUnlocked(func() error { return device.Copy(context.Background(), device.HostSpan(buffer.Bytes), src) })
	if err == nil && o.stage != finished {
		transfer.pipeline, transfer.data = nil, buffer.Bytes
		e.abortOp(o, cause)
	}
}

// uploadChunks asks for the payload, and uploads each chunk that has arrived.
func (e *Engine) uploadChunks(ctx context.Context, o *op) error {
	transfer, p := o.transfer, o.pipeline
	transfer.pipeline, transfer.state = p, receivingData
	for start := 0; start < p.Size; start += device.ChunkSize {
		if end := p.getWindowEnd(start); end > p.stagedEnd {
			p.stagedEnd = end
			meta := wire.Meta(wire.CTS, wire.ControlChannel, 0) | wire.Preemptible | wire.Windowed
			e.sendControl(transfer.conn, wire.Header{Meta: meta, Route: uint64(p.Size - end), Word: transfer.id}, nil)
			e.flushFromDevice()
		}
		end := min(start+device.ChunkSize, p.Size)
		err := e.waitForDeviceReceive(ctx, o, func() bool { return transfer.received >= end })
		if err == nil && o.stage != finished {
			staged := p.getStaged(start)
			err = e.runUnlocked(func() error { return p.Slice(start, end).Upload(ctx, staged) })
		}
		if err != nil || o.stage == finished {
			return err
		}
	}
	e.sendControlWord(transfer.conn, wire.ATS, 0, transfer.id)
	e.completeInbound(transfer)
	return nil
}

// stageData is onData for a transfer that has a pipeline.
func (e *Engine) stageData(transfer *inboundTransfer, h wire.Header, body []byte, mode lockMode) (filled int) {
	p, link, start, end := transfer.pipeline, transfer.conn.link, transfer.received, transfer.pipeline.stagedEnd
	if len(body) > end-start {
		e.failProtocol(transfer.conn, h)
		return 0
	}
	write := func() int {
		offset := start
		for offset < start+len(body) {
			offset += copy(p.getStaged(offset), body[offset-start:])
		}
		if offset < end {
			filled = link.Fill(p.getStaged(offset))
		}
		return len(body) + filled
	}
	if mode == keepLock {
		transfer.received += write()
	} else if !e.runCopy(transfer, write) {
		return filled
	}
	if transfer.received/device.ChunkSize > start/device.ChunkSize || transfer.received == transfer.size {
		e.wakeDeviceReceive(transfer.op)
	}
	return filled
}

// requeueFromDevice is requeueMessage for a message whose sender keeps the payload, unless it has had ATS.
func (e *Engine) requeueFromDevice(transfer *inboundTransfer) error {
	switch transfer.state {
	case awaitingFIN:
		return errors.New("it could not be read back from the device")
	case receivingData:
		transfer.state, transfer.received = suspended, 0
		e.sendControlWord(transfer.conn, wire.Suspend, 0, transfer.id)
	}
	transfer.pipeline, transfer.packer, transfer.data = nil, nil, nil
	if !e.matchInbound(transfer) && transfer.state == awaitingDestination {
		e.enqueuePendingRTS(transfer)
	}
	return nil
}

// resumeMessage continues a tagged message whose sender has rewound it.
func (e *Engine) resumeMessage(transfer *inboundTransfer) {
	switch o := transfer.op; {
	case o == nil:
		e.enqueuePendingRTS(transfer)
	case o.pipeline != nil:
		e.wakeDeviceReceive(o)
	default:
		e.startReceiving(transfer)
	}
}
