package engine

import (
	"cmp"
	"context"

	"github.com/weft/weft/internal/arith"
	"github.com/weft/weft/internal/device"
	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/internal/wire"
)

// A message from a device to a node-local peer uses the single-copy rendezvous protocol: a receive on a device copies from the
// source that the RTS names, and sends ATS. After a CTS, a goroutine downloads the payload ahead of the link. A send that has
// no chunk to transmit is paused: it leaves its channel's streamingSends, and so delays no other.

// StartSendSpan is StartSend from the host or a device. A sync send from a device stays there until it is received.
func (m *Member) StartSendSpan(channel wire.Channel, tag uint64, src device.Span, elementType arith.Type, sync bool) Request {
	if src.Region == nil {
		return m.StartSend(channel, tag, src.Host, elementType, false)
	}
	e := m.e
	e.mu.lock()
	isImportable := src.Size > 0 && src.Region.Key != 0 && m.conn.mayBeNodeLocal()
	isReadable := !isImportable && src.Size > EagerLimit && m.canOfferDeviceSource()
	e.mu.unlock()
	var source transport.RMAAddress
	if isReadable {
		source = registerSource(src)
	}
	p, isEager := e.newPipeline(src), !isImportable && src.Size <= EagerLimit && (src.Ready() || src.Size == 0)
	var payload []byte
	var err error
	if isEager && src.Size > 0 {
		payload, p.stagedEnd = p.getStaged(0), src.Size
		err = src.Download(context.Background(), payload)
	} else {
		err = src.Region.Err()
	}
	e.mu.lock()
	defer e.unlockAndHandOff()
	if err = cmp.Or(err, m.checkSend(channel, tag), src.Region.CachedErr()); err != nil {
		e.freePipeline(p)
		return Failed(err)
	}
	// Sync makes an RTS for any size.
	o := e.newMessage(m, wire.Meta(wire.None, channel, uint16(elementType))|flagIf(!isEager, wire.Sync), tag, nil, src.Size)
	o.header.Meta &^= flagIf(!sync, wire.Sync)
	o.pipeline, o.buf, p.op = p, payload, o
	e.resumeLater(o, deviceImport{})
	if isImportable {
		o.addSource(wire.RemoteRange{Key: src.Region.Key, Offset: uint64(src.Offset), Size: wire.OnDevice})
	} else if source.Regions != nil {
		o.addRegisteredSource(source, wire.OnDevice)
	}
	e.submitSend(o, keepLock)
	return e.requests.newRequest(o)
}

// onWindowedCTS lets a send, from any memory, continue as far as a receive on a device has staging memory.
func (e *Engine) onWindowedCTS(o *op, h wire.Header) {
	if o.header.Kind() != wire.RTS || o.channel > wire.CollectiveChannel || h.Route >= uint64(o.remaining) {
		e.failProtocol(o.conn, h)
		return
	}
	e.ticker.notePeerRequest()
	if len(o.parts) == 0 && len(o.buf) > 0 && o.stage == awaiting && o.pipeline == nil {
		// Suspend rewinds to the start of parts.
		o.parts, o.buf = append(o.parts, o.buf), nil
	}
	o.awaitsATS, o.ungranted = true, int(h.Route)
	e.resumeSend(o)
}

// resumeSend follows the arrival of what a send with bytes left may have been paused for.
func (e *Engine) resumeSend(o *op) {
	if o.stage == awaiting {
		e.startStreaming(o)
		e.links.scheduleFlush(o.conn)
	}
}

// pauseUnlessStaged pauses a streaming send and reports true, unless its next bytes are cleared and in host memory.
func (e *Engine) pauseUnlessStaged(o *op) bool {
	isStaged := true
	if p := o.pipeline; p != nil && len(o.buf) == 0 {
		offset := p.Size - o.remaining
		p.isCleared, isStaged = true, offset < p.stagedEnd
		if isStaged {
			o.buf = p.getStaged(offset)
		}
		if !p.isDownloading && p.needsDownload() {
			p.isDownloading = true
			e.devices.goroutines.Go(p.download)
		}
	}
	if isStaged && o.remaining > o.ungranted {
		return false
	}
	o.conn.channels[o.channel].streamingSends.Remove(&o.node)
	o.stage = awaiting
	o.conn.markAwaitsResponse()
	return true
}

func (p *pipeline) needsDownload() bool {
	return p.op != nil && p.isCleared && p.stagedEnd < p.getWindowEnd(p.Size-p.op.remaining)
}

// runDownloads fills the ring of a send. It takes the lock.
func (e *Engine) runDownloads(p *pipeline) {
	e.mu.lock()
	defer e.unlockAndHandOff()
	for p.needsDownload() {
		start, staged, rewindCount := p.stagedEnd, p.getStaged(p.stagedEnd), p.rewindCount
		p.isCopying = true
		e.unlockAndHandOff()
		err := p.Slice(start, start+len(staged)).Download(context.Background(), staged)
		e.mu.lock()
		p.isCopying = false
		switch o := p.op; {
		case o == nil:
			e.completeDeferredSend(p.deferredSend)
		case rewindCount != p.rewindCount:
		case err != nil:
			e.sendControlWord(o.conn, wire.Abort, uint16(wire.DeviceFailed), o.id)
			e.abortOp(o, err)
		default:
			p.stagedEnd += len(staged)
			e.resumeSend(o)
		}
		e.flushFromDevice()
	}
	p.isDownloading = false
	if p.op == nil {
		e.freePipeline(p)
	}
}

// rewind discards what a send has staged, and returns its size.
func (p *pipeline) rewind() int {
	p.stagedEnd, p.isCleared = 0, false
	p.rewindCount++
	return p.Size
}

// detachPipeline follows the end of a send. It reports true if the device is reading a chunk of the span, which the caller
// could free once the request has completed. runDownloads then completes it.
func (e *Engine) detachPipeline(p *pipeline) (isDeferred bool) {
	o := p.op
	p.op = nil
	if p.isCopying {
		p.deferredSend = &deferredSend{o, make(chan struct{})}
		o.task = p.deferredSend
		return true
	}
	if !p.isDownloading {
		e.freePipeline(p)
	}
	return false
}

// deferredSend is the Task of a send that has its outcome, and waits for its last download, which cannot be canceled.
type deferredSend struct {
	op        *op
	completed chan struct{}
}

func (s *deferredSend) Wait(context.Context, Request) { <-s.completed }
func (s *deferredSend) Cancel(Request, error)         {}
func (s *deferredSend) Revoke(Request, error)         { <-s.completed }

func (e *Engine) completeDeferredSend(s *deferredSend) {
	s.op.task = nil
	e.publishCompletion(s.op)
	e.wakeSignaledWaiters()
	close(s.completed)
}
