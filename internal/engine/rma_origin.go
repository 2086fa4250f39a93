package engine

import (
	"context"
	"errors"

	"github.com/weft/weft/internal/arith"
	"github.com/weft/weft/internal/device"
	"github.com/weft/weft/internal/flowcontrol"
	"github.com/weft/weft/internal/goroutine"
	"github.com/weft/weft/internal/memory"
	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/internal/wire"
)

// This is the origin's side of RMA by message. Requests are served in order and responded to in order, so any response shows
// that all earlier requests have taken effect. Requests for device memory are the exception (device_target.go).

// Location is an offset in a peer's segment.
type Location struct {
	Key, Offset uint64
	// Flags and Regions are those of the segment's memory.Key.
	Flags   memory.Flags
	Regions []memory.Region
}

// Signal is an atomic on a 64-bit word that follows a put, if that succeeds.
type Signal struct {
	At       Location
	Function arith.Function
	Operand  uint64
}

func (s *Signal) getFlags() uint64 { return wire.Signals | uint64(s.Function)<<16 }

func (s *Signal) encode() wire.Signal {
	return wire.Signal{Key: s.At.Key, Offset: s.At.Offset, Operand: s.Operand}
}

// StartPut starts to copy src to the member's segment. If noAck is set, the request ends once src may be reused, and Flush waits
// for the rest.
func (m *Member) StartPut(to Location, src []byte, noAck bool, signal *Signal) Request {
	if to.needsAccess(len(src)) || signal != nil && to.Flags&memory.OnDevice != 0 || signal.isOnDevice() {
		return m.StartAccess(NewAccess(to, device.HostSpan(src), true).WithSignal(signal))
	}
	m.e.mu.lock()
	defer m.e.unlockAndHandOff()
	return m.submitPut(m.newRMA(wire.Meta(wire.Put, wire.RMAChannel, 0)|flagIf(noAck, wire.NoAck), to, len(src)), to, src, signal)
}

func (m *Member) submitPut(o *op, to Location, src []byte, signal *Signal) Request {
	if signal != nil {
		o.header.Meta |= signal.getFlags()
		o.protocolHeader = signal.encode().Append(o.protocolHeader)
	}
	o.buf, o.remaining, o.inline = src, len(src), len(src) <= wire.MaxInline
	o.header.Meta |= flagIf(!o.inline, wire.More)
	request := transport.RMAOp{Local: src, Put: true}
	if signal != nil && !m.addOffloadedSignal(&request, signal) && o.inline {
		// One message is faster than a write and then a message.
		return m.e.requests.newRequest(m.submitRMA(o))
	}
	if o.isNoAck() && o.inline && m.tryDetachedPut(o, to, request) {
		return Succeeded()
	}
	if !m.tryOffload(o, to, request) {
		m.submitRMA(o)
	}
	return m.e.requests.newRequest(o)
}

func flagIf(condition bool, flag uint64) uint64 {
	if condition {
		return flag
	}
	return 0
}

// StartGet starts to fill dst from the member's segment.
func (m *Member) StartGet(dst []byte, from Location) Request {
	if from.needsAccess(len(dst)) {
		return m.StartAccess(NewAccess(from, device.HostSpan(dst), false))
	}
	m.e.mu.lock()
	defer m.e.unlockAndHandOff()
	return m.e.requests.newRequest(m.submitPutOrGet(m.newGet(dst, from), from, dst))
}

// GetImplicit is StartGet with no request: Flush waits for it. It waits itself only if the channel has a backlog.
func (m *Member) GetImplicit(ctx context.Context, dst []byte, from Location) error {
	if from.needsAccess(len(dst)) {
		return m.RunAccess(ctx, NewAccess(from, device.HostSpan(dst), false))
	}
	e := m.e
	e.mu.lock()
	o := m.submitPutOrGet(m.newGet(dst, from), from, dst)
	if o.stage != awaiting && (o.stage != offloaded || m.conn.rma.isSaturated()) {
		err := e.waitForSend(ctx, o)
		if errors.Is(err, ErrInvalid) {
			// Flush reports the target's rejection, however early that has come.
			m.logFailure(failure{err: err, issuer: goroutine.Current(), isRMA: true, isGet: true})
			err = nil
		}
		e.unlockAndHandOff()
		return err
	}
	o.waiter, o.issuer = &m.team.implicit.waiter, goroutine.Current()
	e.unlockAndHandOff()
	return nil
}

func (m *Member) newGet(dst []byte, from Location) *op {
	o := m.newRMA(wire.Meta(wire.Get, wire.RMAChannel, 0), from, len(dst))
	o.response = dst
	if len(dst) <= wire.MaxInline {
		o.cost += len(dst)
	} else {
		m.lastLongGet = o.issueNumber
	}
	return o
}

// Store is a put of at most wire.MaxInline bytes that keeps no reference to them.
func (m *Member) Store(ctx context.Context, to Location, value []byte) error {
	return m.roundTrip(ctx, wire.Meta(wire.Put, wire.RMAChannel, 0), to, len(value), value, nil, nil)
}

// Load is a get of at most wire.MaxInline bytes that keeps no reference to them.
func (m *Member) Load(ctx context.Context, value []byte, from Location) error {
	return m.roundTrip(ctx, wire.Meta(wire.Get, wire.RMAChannel, 0), from, len(value), nil, nil, value)
}

// Fetch applies f to one element, and keeps no reference to its arguments. compare is nil unless f compares.
func (m *Member) Fetch(ctx context.Context, at Location, f arith.Function, operand, compare, old []byte) error {
	return m.roundTrip(ctx, wire.Meta(wire.Atomic, wire.RMAChannel, uint16(f))|wire.Fetches, at, len(old), operand, compare, old)
}

// roundTrip copies its arguments in and its result out, so that they can stay on the caller's stack.
func (m *Member) roundTrip(ctx context.Context, meta uint64, at Location, size int, first, second, result []byte) error {
	e := m.e
	e.mu.lock()
	o := m.newRMA(meta, at, size)
	o.protocolHeader = append(append(o.protocolHeader, first...), second...)
	sent := len(o.protocolHeader)
	o.protocolHeader = append(o.protocolHeader, result...)
	response := o.protocolHeader[sent:]
	o.protocolHeader, o.response = o.protocolHeader[:sent], response
	o.cost += len(response)
	if o.header.Kind() == wire.Atomic {
		// A NIC's atomics are not atomic with the CPU's.
		m.submitRMA(o)
	} else {
		m.submitPutOrGet(o, at, o.protocolHeader[wire.RemoteRangeSize:][:size])
	}
	_, err := e.waitForOp(ctx, o)
	if err == nil {
		copy(result, response)
	}
	e.unlockAndHandOff()
	return err
}

// Update applies f to one element, with no acknowledgment. Flush waits for it, and reports its failure.
func (m *Member) Update(ctx context.Context, at Location, f arith.Function, operand []byte) error {
	meta := wire.Meta(wire.Atomic, wire.RMAChannel, uint16(f)) | wire.NoAck
	var buffer [wire.RemoteRangeSize + 16]byte
	body := append(wire.RemoteRange{Key: at.Key, Offset: at.Offset, Size: uint64(len(operand))}.Append(buffer[:0]), operand...)
	h := wire.Header{Meta: meta, Route: m.route, Word: wire.NoAckID(0, uint32(goroutine.Current()))}
	if at.Flags&memory.OnDevice == 0 && m.trySendDirect(h, body, nil, flowcontrol.FrameCost, len(operand)).Started() {
		return nil
	}
	e := m.e
	e.mu.lock()
	o := m.newRMA(meta, at, len(operand))
	o.protocolHeader = append(o.protocolHeader, operand...)
	m.allowDirect(wire.RMAChannel)
	err := e.waitForSend(ctx, m.submitRMA(o))
	e.unlockAndHandOff()
	return err
}

func (m *Member) newRMA(meta uint64, at Location, size int) *op {
	id := m.e.requests.newID()
	if meta&wire.NoAck != 0 {
		id = wire.NoAckID(id, uint32(goroutine.Current()))
	}
	m.team.markRMAPending()
	o := m.e.newSend(m.conn, m, wire.Header{Meta: meta, Route: m.route, Word: id})
	m.issue(rmaIssued)
	// A response to o acknowledges the direct sends before it, so the next must be counted.
	m.forbidDirect(wire.RMAChannel)
	o.id, o.cost, o.issueNumber = id, flowcontrol.FrameCost, m.issued[rmaIssued]
	if at.Flags&memory.OnDevice != 0 {
		o.header.Meta |= wire.ToDevice
		m.lastDeviceRequest = o.issueNumber
	}
	o.protocolHeader = wire.RemoteRange{Key: at.Key, Offset: at.Offset, Size: uint64(size)}.Append(o.protocolHeader)
	return o
}

func (m *Member) submitRMA(o *op) *op {
	if err := m.team.err; err != nil {
		m.e.failOp(o, err)
	} else {
		m.e.startSend(o)
	}
	return o
}

func (e *Engine) onResponse(c *conn, h wire.Header, result []byte) {
	o, more := e.getPending(c, h.Word), h.Meta&wire.More != 0
	status := statusToError(wire.Status(h.Aux()))
	switch {
	case h.Meta&wire.NoAck != 0:
		if m := e.getSender(c, h); m != nil && status != nil && wire.NoAckIssuer(h.Word) != noIssuer {
			m.logFailure(failure{err: m.wrapPeerError(status), issuer: goroutine.ID(wire.NoAckIssuer(h.Word)), isRMA: true})
		}
	case o == nil:
		if more && len(result) == 0 {
			e.sendControlWord(c, wire.NACK, uint16(wire.Canceled), h.Word|wire.ResponseID)
		}
	case status != nil:
		e.abortOp(o, o.wrapPeerError(status))
	case o.fragments != nil && o.fragments.consumeResponse(result) && (more || o.stage == awaiting && o.fragments.isAnswered()):
		if !more {
			e.completeAcknowledged(o)
		}
	case o.fragments != nil || o.stage != awaiting || o.header.Kind() < wire.Put:
		e.failProtocol(c, h)
	case more && o.header.Kind() == wire.Get && len(o.response) > 0:
		transfer := e.newInbound(c, o.member, h, 0)
		transfer.id, transfer.op, transfer.data, transfer.size = h.Word|wire.ResponseID, o, o.response, len(o.response)
		o.stage, o.transfer = receiving, transfer
		c.incoming.set(transfer.id, transfer)
	case len(result) == len(o.response):
		copy(o.response, result)
		e.completeAcknowledged(o)
	default:
		e.failProtocol(c, h)
	}
}

// completeAcknowledged completes an op whose response has arrived, which also acknowledges all before it on its channel.
func (e *Engine) completeAcknowledged(o *op) {
	if o.outbound && !o.mayHaveOvertakenDevice() {
		kind := rmaIssued
		switch o.channel {
		case wire.AMChannel:
			kind = amIssued
		case wire.ReplyChannel:
			kind = repliesIssued
		}
		o.member.flushed[kind] = max(o.member.flushed[kind], o.issueNumber)
	}
	e.completeOp(o)
}
