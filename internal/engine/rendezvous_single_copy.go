package engine

import (
	"runtime"

	"github.com/weft/weft/internal/cacheline"
	"github.com/weft/weft/internal/memory"
	"github.com/weft/weft/internal/ordered"
	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/internal/wire"
)

// Single-copy rendezvous: if the RTS says where the payload lies, the receiver reads it from there, through a mapping or by
// RDMA, and sends ATS (ack to sender) in place of CTS. The sender responds with FIN, which proves that it had not canceled and
// reused its buffer. No peer writes the receiver's buffer, so canceling waits for none. Until FIN, a CTS restarts the transfer
// as Data frames.

const (
	// SingleCopyThreshold is the longest payload that goes through the ring even if it could be copied once. A ping-pong of 4
	// MiB between cores that share a cache is 1.3 times faster with one copy.
	SingleCopyThreshold = 256 << 10
	// singleCopyChunkSize is the most that is copied in one progress iteration.
	singleCopyChunkSize = 128 << 10
)

// prefersRingCopy reports whether two copies through the link are faster than one. A single copy leaves the source
// in the receiver's cache, and to take it back is slow while it fits there, or if the cores share no cache.
func (e *Engine) prefersRingCopy(c *conn, size int) bool {
	// Only copies through the ring show whether the cores share a cache, so some take it in any case.
	const ringInterval = 16
	copier := c.caps.Copier
	if copier == nil || c.rank == e.config.Rank || e.config.ForceSingleCopy {
		return false
	}
	c.sendMu.lock()
	crossesLLC := copier.CrossesLLC()
	c.sendMu.unlock()
	if size <= SingleCopyThreshold || crossesLLC {
		return true
	}
	c.singleCopyCount++
	return c.singleCopyCount%ringInterval == 0
}

// addSourceRange adds the location of a payload to its RTS, if the peer may be able to read it.
func (e *Engine) addSourceRange(o *op, payload []byte) {
	if o.header.Kind() != wire.RTS || len(payload) <= EagerLimit || len(payload) != o.remaining {
		return
	}
	if o.conn.rma != nil {
		var address transport.RMAAddress
		if address, o.source = e.locateRegistered(o.conn, payload, memory.Readable); address.Regions != nil {
			o.addRegisteredSource(address, 0)
		}
	} else if b, offset := e.config.Segments.Locate(payload); b != nil && !e.prefersRingCopy(o.conn, o.remaining) {
		o.addSource(wire.RemoteRange{Key: b.Key.ID, Offset: offset})
	}
}

// addRegisteredSource takes wire.OnDevice or 0 as flags.
func (o *op) addRegisteredSource(address transport.RMAAddress, flags uint64) {
	o.protocolHeader = memory.AppendRegions(o.protocolHeader, address.Regions)
	o.addSource(wire.RemoteRange{Key: uint64(len(address.Regions)), Offset: address.Offset, Size: wire.Registered | flags})
}

func (o *op) addSource(source wire.RemoteRange) {
	o.header.Meta |= wire.SingleCopy
	o.protocolHeader = source.Append(o.protocolHeader)
}

// splitSource removes what addSourceRange has added from the header of an RTS. ok is false if that is malformed.
func splitSource(header []byte) (rest, regions []byte, source wire.RemoteRange, ok bool) {
	end := len(header) - wire.RemoteRangeSize
	if end < 0 {
		return nil, nil, source, false
	}
	source, _, _ = wire.ParseRemoteRange(header[end:])
	if source.Size&wire.Registered == 0 {
		return header[:end], nil, source, true
	}
	start := end - int(source.Key)*memory.EncodedRegionSize
	if source.Key > memory.MaxRegions || start < 0 {
		return nil, nil, source, false
	}
	return header[:start], header[start:end], source, true
}

// startSingleCopy starts to read the payload of a transfer, if that is possible and it has its final destination.
func (e *Engine) startSingleCopy(transfer *inboundTransfer) bool {
	c, source := transfer.conn, transfer.source
	if source == (wire.RemoteRange{}) || source.Size == wire.OnDevice || !c.caps.SameHost && c.rma == nil || c.link == nil ||
		transfer.buffer != nil || transfer.pipeline != nil || transfer.packer != nil || transfer.size <= EagerLimit || transfer.mayFault() {
		return false
	}
	if c.rma != nil {
		return source.Size&wire.Registered != 0 && e.tryOffloadRead(transfer)
	}
	// A segment that is not mapped yet will be for the next message.
	m, _ := e.config.Mappings.Find(c.rank, source.Key)
	if m == nil || source.Offset > uint64(len(m.Bytes)) || transfer.size > len(m.Bytes)-int(source.Offset) {
		return false
	}
	transfer.state, transfer.mapping, transfer.unreadSource = readingSource, m, m.Bytes[source.Offset:][:transfer.size]
	e.inbound.reads.PushBack(&transfer.readNode)
	e.inbound.deferWork()
	e.ticker.resume()
	return true
}

func (e *Engine) tryOffloadRead(transfer *inboundTransfer) bool {
	started := e.newOffload()
	started.regions, _ = memory.ParseRegions(started.regions, transfer.sourceRegions) // splitSource has checked the length
	remote := transport.RMAAddress{Regions: started.regions, Offset: transfer.source.Offset}
	if !e.startOffload(transfer.conn, started, transport.RMAOp{Local: transfer.data, Remote: remote}) {
		return false
	}
	started.transfer, transfer.offload, transfer.state = transfer, started, readingSource
	return true
}

// finishRead follows a read that has ended. If it failed, the payload comes as Data frames.
func (e *Engine) finishRead(transfer *inboundTransfer, ok bool) {
	transfer.offload, transfer.mapping, transfer.unreadSource = nil, nil, nil
	e.ticker.notePeerRequest()
	if ok {
		e.sendATS(transfer)
	} else {
		e.sendCTS(transfer, 0)
	}
}

func (e *Engine) sendATS(transfer *inboundTransfer) {
	transfer.state = awaitingFIN
	e.sendControlWord(transfer.conn, wire.ATS, 0, transfer.id)
}

// copyNextChunk copies a chunk of the oldest read through a mapping, and reports whether there was one.
func (e *Engine) copyNextChunk() bool {
	if e.inbound.reads.Empty() {
		return false
	}
	transfer := e.inbound.reads.Front().Item
	e.inbound.deferWork()
	if transfer.conn.isReceiving || e.handlers.running {
		return false
	}
	e.ticker.notePeerRequest()
	dst, src, mapping := transfer.data[transfer.size-len(transfer.unreadSource):], transfer.unreadSource, transfer.mapping
	src = src[:min(len(src), singleCopyChunkSize)]
	isOpen := false
	isUnchanged := e.runCopy(transfer, func() int {
		cacheline.Copy(dst, src)
		// A mapping that was closed meanwhile reads as zeros.
		ordered.Fence()
		isOpen = mapping.Control.IsOpen()
		runtime.KeepAlive(mapping)
		return 0
	})
	if !isUnchanged {
		return true
	}
	transfer.unreadSource = transfer.unreadSource[len(src):]
	if len(transfer.unreadSource) == 0 || !isOpen {
		e.inbound.reads.Remove(&transfer.readNode)
		e.finishRead(transfer, isOpen)
	}
	return true
}

// cancelRead stops the read of a transfer, and reports whether one was in progress.
func (e *Engine) cancelRead(transfer *inboundTransfer) bool {
	transfer.waitForCopy()
	switch {
	case transfer.offload != nil:
		e.cancelOffload(transfer.conn, transfer.offload)
	case transfer.mapping != nil:
		e.inbound.reads.Remove(&transfer.readNode)
	default:
		return false
	}
	transfer.offload, transfer.mapping, transfer.unreadSource = nil, nil, nil
	return true
}

func (e *Engine) onATS(c *conn, h wire.Header) {
	o := e.getPending(c, h.Word)
	if o == nil || o.stage != awaiting || o.header.Kind() != wire.RTS {
		return
	}
	e.ticker.notePeerRequest()
	if !o.awaitsATS {
		e.sendControlWord(c, wire.FIN, 0, o.id)
	}
	e.completeOp(o)
}

func (e *Engine) onFIN(c *conn, h wire.Header) {
	switch transfer := c.incoming.get(h.Word); {
	case transfer == nil:
	case transfer.state != awaitingFIN:
		e.failProtocol(c, h)
	default:
		transfer.state, transfer.received = receivingData, transfer.size
		e.completeInbound(transfer)
	}
}
