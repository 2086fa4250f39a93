package engine

import (
	"context"
	"errors"
	"log/slog"

	"github.com/weft/weft/internal/arith"
	"github.com/weft/weft/internal/goroutine"
	"github.com/weft/weft/internal/list"
	"github.com/weft/weft/internal/memory"
	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/internal/wire"
)

// A put or get on a registered segment is offloaded to the NIC, if the link has RDMA. It is built as a message all the same, and
// is sent as one if the NIC fails it, so only the owner's engine says why an access is rejected.

const (
	// maxUnawaitedRMA bounds the offloaded operations of one connection that no caller waits for.
	maxUnawaitedRMA = 256
	// Up to maxStagedRMASize bytes, staging costs less than finding out whether they are registered.
	maxStagedRMASize = 4 << 10
)

// offloadState is the state of a connection whose link has RDMA.
type offloadState struct {
	link     transport.RMA
	features transport.RMAFeatures
	// inFlight holds the operations that the link has not reported, canceled ones too, in order of firstContext. byContext indexes them.
	inFlight    list.List[offload]
	byContext   idMap[offload]
	lastContext uint64
	remoteKeys  remoteKeyCache
	bounceSlots bounceSlots
	// loggedErr is the latest cause of a fallback to messages.
	loggedErr error

	// An RDMA write wakes nobody, so the writer sends WriteNotification, and no other until it gets WriteSubscription.
	// notificationsPaused is set during that time, and hasUnreportedWrite if this rank has written since.
	notificationsPaused, hasUnreportedWrite bool
}

// offload is an RDMA operation. It belongs to a put or get, to a single-copy read, or to neither once it is canceled.
type offload struct {
	node list.Node[offload]
	// context is that of the current batch.
	context, firstContext uint64
	op                    *op
	transfer              *inboundTransfer
	// keyID names the segment of op.
	keyID            uint64
	isPut, hasSignal bool
	// isBounced is set if the local memory is a bounce buffer.
	isBounced bool
	// The link's local memory is in the cached registration entry, or is the buffer packed, or neither.
	entry  *memory.CacheEntry
	packed *memory.Buffer
	// regions holds the source of transfer, and blocks the current batch of op. They are reused.
	regions []memory.Region
	blocks  []transport.Block
}

func (o *offload) releaseMemory() {
	o.entry.Release()
	if o.packed != nil {
		o.packed.Release()
	}
	o.entry, o.packed = nil, nil
}

func (d *offloadState) isSaturated() bool { return d.byContext.len() >= maxUnawaitedRMA }

// releaseMemory follows the closing of the link, which reports no more operations. d may be nil.
func (d *offloadState) releaseMemory() {
	if d != nil {
		for started := range d.inFlight.All {
			started.releaseMemory()
		}
	}
}

// hasCompletedThrough reports whether the link has reported every operation up to a context.
func (d *offloadState) hasCompletedThrough(context uint64) bool {
	return d.inFlight.Empty() || d.inFlight.Front().Item.firstContext > context
}

func (e *Engine) newOffload() *offload {
	if free := e.rma.freeOffloads.Get(); free != nil {
		return free
	}
	return new(offload)
}

func (e *Engine) recycleOffload(ended *offload) {
	ended.releaseMemory()
	*ended = offload{regions: ended.regions[:0], blocks: ended.blocks[:0]}
	e.rma.freeOffloads.Put(ended, maxUnawaitedRMA)
}

// locateRegistered returns the address of buf, if it is registered. flags is Readable for the peer's reads, Writable for this
// rank's gets, or 0. The caller must release the entry, which may be nil.
func (e *Engine) locateRegistered(c *conn, buf []byte, flags memory.Flags) (transport.RMAAddress, *memory.CacheEntry) {
	// A remote key outlives its message, so a peer outside the job gets one only for memory that it could map.
	if flags == memory.Readable && c.isExternal() {
		b, offset := e.config.Segments.Locate(buf)
		return transport.RMAAddress{Regions: b.Regions(), Offset: offset}, nil
	}
	if b, offset := e.config.Segments.LocateRegistered(buf, flags); b != nil {
		return transport.RMAAddress{Regions: b.Regions(), Offset: offset}, nil
	}
	entry, offset := e.config.Registrations.Acquire(buf, flags&memory.Readable)
	return transport.RMAAddress{Regions: entry.Regions(), Offset: offset}, entry
}

// submitOffload gives request to the link, with its Context and Registered set.
func (e *Engine) submitOffload(c *conn, started *offload, request transport.RMAOp) error {
	d, flags := c.rma, memory.Writable
	if request.Put {
		flags = 0
	}
	if len(request.Local) > maxStagedRMASize && started.packed == nil && !request.IsLocalOnDevice {
		request.Registered, started.entry = e.locateRegistered(c, request.Local, flags)
	}
	d.lastContext++
	request.Context = d.lastContext
	if err := d.link.StartRMA(request); err != nil {
		return err
	}
	started.context, started.isPut, started.hasSignal = request.Context, request.Put, request.Signal.Regions != nil
	started.isBounced = request.IsLocalOnDevice && d.features.NeedsBounceBuffer
	d.byContext.set(started.context, started)
	e.links.activate(c)
	return nil
}

// startOffload starts an RDMA operation, or recycles started and reports false.
func (e *Engine) startOffload(c *conn, started *offload, request transport.RMAOp) bool {
	if err := e.submitOffload(c, started, request); err != nil {
		e.logOffloadFailure(c, err)
		e.recycleOffload(started)
		return false
	}
	started.node.Item, started.firstContext = started, started.context
	c.rma.inFlight.PushBack(&started.node)
	return true
}

func (e *Engine) logOffloadFailure(c *conn, err error) {
	isExpected := errors.Is(err, transport.ErrDisconnected) || errors.Is(err, transport.ErrNotReady) || errors.Is(err, errors.ErrUnsupported)
	if !isExpected && !errors.Is(err, c.rma.loggedErr) {
		c.rma.loggedErr = err
		e.LogLocked(slog.LevelWarn, "cannot do a transfer by RDMA; falling back to messages", "peer", c.String(), "cause", err)
	}
}

func (e *Engine) cancelOffload(c *conn, started *offload) {
	started.op, started.transfer = nil, nil
	if started.isBounced {
		c.rma.bounceSlots.canceledCount++
	}
	if c.link != nil {
		c.rma.link.CancelRMA(started.context)
		e.links.activate(c)
	}
}

func (m *Member) canOffload() bool {
	return m.conn.rma != nil && m.conn.link != nil && m.team.err == nil
}

// tryOffload starts a new put or get as RDMA, if possible. It sets the Remote of request.
func (m *Member) tryOffload(o *op, at Location, request transport.RMAOp) bool {
	if !m.canOffload() || len(request.Local) == 0 {
		return false
	}
	request.Remote = m.e.resolveLocation(m.conn, at)
	return request.Remote.Regions != nil && m.startOffloadedOp(o, m.e.newOffload(), request, at.Key, len(request.Local))
}

// startOffloadedOp is startOffload for o, which transfers size bytes of the segment keyID.
func (m *Member) startOffloadedOp(o *op, started *offload, request transport.RMAOp, keyID uint64, size int) bool {
	c := m.conn
	if !m.e.startOffload(c, started, request) {
		return false
	}
	o.offload, started.op, started.keyID = started, o, keyID
	switch {
	case keyID == 0: // It reads a message, which its RTS has counted.
	case request.Put:
		c.traffic.SentBytes += uint64(size)
	default:
		c.traffic.ReceivedBytes += uint64(size)
	}
	// Flush needs no response from the target for it.
	m.issued[rmaIssued]--
	o.stage = offloaded
	return true
}

// submitPutOrGet is submitRMA that prefers RDMA.
func (m *Member) submitPutOrGet(o *op, at Location, local []byte) *op {
	if m.tryOffload(o, at, transport.RMAOp{Local: local, Put: o.header.Kind() == wire.Put}) {
		return o
	}
	return m.submitRMA(o)
}

// addOffloadedSignal adds signal to request if the NIC can apply it. That must be a plain store, since a NIC's atomics
// are not atomic with the CPU's. Any other signal is a message, which follows once the NIC has written the data.
func (m *Member) addOffloadedSignal(request *transport.RMAOp, signal *Signal) bool {
	if !m.canOffload() || !m.conn.rma.features.Signal || signal.Function != arith.Write.On(arith.Uint64) {
		return false
	}
	request.Signal, request.SignalValue = m.e.resolveLocation(m.conn, signal.At), signal.Operand
	request.IsSignalRelaxed = signal.At.Flags&memory.RelaxedOrdering != 0
	return request.Signal.Regions != nil
}

// tryDetachedPut offloads a short unacknowledged put with its own copy of the data, if possible.
func (m *Member) tryDetachedPut(o *op, to Location, request transport.RMAOp) bool {
	if d := m.conn.rma; d == nil || d.isSaturated() {
		return false
	}
	start := len(o.protocolHeader)
	o.protocolHeader, o.buf, o.remaining = append(o.protocolHeader, o.buf...), nil, 0
	request.Local = o.protocolHeader[start:]
	o.detached = m.tryOffload(o, to, request)
	return o.detached
}

func (e *Engine) withdrawOffload(o *op) {
	c := o.conn
	e.cancelOffload(c, o.offload)
	if c.link == nil {
		// Flush will ask the peer, and so learn that it has gone.
		o.member.issue(rmaIssued)
	}
}

// onRMACompletion handles the RDMA operations that have ended.
func (e *Engine) onRMACompletion(c *conn, h wire.Header) {
	d := c.rma
	if d == nil {
		e.failProtocol(c, h)
		return
	}
	if h.Aux() == wire.NeedsProgress {
		e.ticker.notePeerRequest()
		return
	}
	// To finish an operation may send a frame, and so end the connection.
	for c.link != nil {
		context, err := d.link.PollRMA()
		if context == 0 {
			break
		}
		e.finishOffload(c, d.byContext.get(context), err)
	}
	e.waiters.signalGeneral()
	e.notifyPeerOfWrites(c)
}

func (e *Engine) finishOffload(c *conn, ended *offload, err error) {
	d, o, transfer, hasSignal := c.rma, ended.op, ended.transfer, ended.hasSignal
	d.byContext.delete(ended.context)
	d.hasUnreportedWrite = d.hasUnreportedWrite || ended.isPut
	if err == nil && o != nil && o.fragments != nil {
		var isStarted bool
		if isStarted, err = e.continueStrided(c, ended); isStarted {
			return
		}
	}
	d.inFlight.Remove(&ended.node)
	if ended.isBounced && o == nil {
		d.bounceSlots.canceledCount--
		e.offerBounceSlot(&d.bounceSlots)
	}
	if err != nil {
		e.logOffloadFailure(c, err)
		// The segment may have been revoked, in which case its owner will give no remote key.
		delete(d.remoteKeys.regions, ended.keyID)
	}
	e.recycleOffload(ended)
	switch {
	case transfer != nil:
		e.finishRead(transfer, err == nil)
	case o == nil:
	case errors.Is(err, transport.ErrIndeterminate):
		e.failIndeterminate(o, o.wrapPeerError(err))
	case err != nil && o.fragments != nil && o.fragments.isOffloadOnly:
		e.failOp(o, errNotOffloaded)
	case err != nil:
		if o.fragments != nil {
			o.fragments.rewind()
		}
		e.resubmitAsMessage(o)
	case o.header.Kind() == wire.Put && o.header.Meta&wire.Signals != 0 && !hasSignal:
		removePutData(o)
		e.resubmitAsMessage(o)
	default:
		e.completeOp(o)
	}
}

// failIndeterminate fails a put that must not be repeated: the target may have seen its signal, and reused the memory.
func (e *Engine) failIndeterminate(o *op, err error) {
	if o.detached {
		o.member.logFailure(failure{err: err, issuer: goroutine.ID(wire.NoAckIssuer(o.id)), isRMA: true})
	}
	e.failOp(o, err)
}

// removePutData leaves only the signal of a long put.
func removePutData(o *op) {
	target, _, _ := wire.ParseRemoteRange(o.protocolHeader)
	target.Size = 0
	target.Append(o.protocolHeader[:0])
	o.header.Meta &^= wire.More
	o.buf, o.remaining, o.inline = nil, 0, true
}

func (e *Engine) resubmitAsMessage(o *op) {
	o.offload = nil
	m := o.member
	m.issue(rmaIssued)
	m.forbidDirect(wire.RMAChannel)
	o.issueNumber = m.issued[rmaIssued]
	if o.header.Meta&wire.ToDevice != 0 {
		m.lastDeviceRequest = o.issueNumber
	}
	e.submitSend(o, keepLock)
}

// waitForOffloads waits for the RDMA operations that have been started on the connection of m.
func (e *Engine) waitForOffloads(ctx context.Context, m *Member, scope Scope) error {
	c := m.conn
	d, last := c.rma, c.rma.lastContext
	return e.wait(ctx, &waitCondition{expectedConn: c},
		func() bool { return d.hasCompletedThrough(last) || c.link == nil || m.team.checkRevoked(scope) != nil })
}

func (e *Engine) notifyPeerOfWrites(c *conn) {
	if d := c.rma; d.hasUnreportedWrite && !d.notificationsPaused {
		d.hasUnreportedWrite, d.notificationsPaused = false, true
		e.sendControlWord(c, wire.Wakeup, wire.WriteNotification, 0)
	}
}

func (e *Engine) onWakeup(c *conn, h wire.Header) {
	switch {
	case h.Aux() == 0:
		e.wakeSegmentWatchers(e.rma.findBinding(h.Word))
	case c.rma == nil:
		e.failProtocol(c, h)
	case h.Aux() == wire.WriteSubscription:
		c.rma.notificationsPaused = false
		e.notifyPeerOfWrites(c)
	default:
		e.rma.pausedWriters[c] = struct{}{}
		e.waiters.signalGeneral()
		e.relayWrites()
	}
}

// subscribeToWrites asks the peers that have paused their write notifications to send the next.
func (e *Engine) subscribeToWrites() {
	for c := range e.rma.pausedWriters {
		e.sendControlWord(c, wire.Wakeup, wire.WriteSubscription, 0)
	}
	clear(e.rma.pausedWriters)
}

// RelayWrites has peers' RDMA writes wake the watchers of a segment that has other endpoints too. This engine cannot see when
// those sleep, so it always subscribes.
func (e *Engine) RelayWrites(b *memory.Binding) {
	e.mu.lock()
	defer e.unlockAndHandOff()
	if b.Registration != nil {
		e.rma.forwardedBindings[b] = struct{}{}
		e.relayWrites()
	}
}

func (e *Engine) relayWrites() {
	for b := range e.rma.forwardedBindings {
		e.notifyWrite(b)
		e.subscribeToWrites()
	}
}
