package engine

import (
	"context"

	"github.com/weft/weft/internal/arith"
	"github.com/weft/weft/internal/wire"
)

// Send returns once payload may be reused: for a sync send, not before a receive has matched it.
func (m *Member) Send(ctx context.Context, channel wire.Channel, tag uint64, payload []byte, elementType arith.Type, sync bool) error {
	e := m.e
	e.mu.lock()
	err := e.waitForSend(ctx, m.sendTagged(channel, tag, payload, elementType, sync, true))
	e.unlockAndHandOff()
	return err
}

// StartSend is the non-blocking form of Send.
func (m *Member) StartSend(channel wire.Channel, tag uint64, payload []byte, elementType arith.Type, sync bool) Request {
	e := m.e
	e.mu.lock()
	r := e.requests.newRequest(m.sendTagged(channel, tag, payload, elementType, sync, false))
	if channel == wire.TaggedChannel {
		e.advanceBacklog(m.conn, channel, len(payload))
	}
	e.unlockAndHandOff()
	return r
}

// waitForSend waits for o.
func (e *Engine) waitForSend(ctx context.Context, o *op) error {
	_, err := e.waitForOp(ctx, o)
	return err
}

// checkSend returns the error that rejects a send, or nil.
func (m *Member) checkSend(channel wire.Channel, tag uint64) error {
	outOfBand := channel == wire.CollectiveChannel && tag&OutOfBand != 0
	if err := m.team.err; err != nil && (!outOfBand || m.e.shutdown.getErr() != nil) {
		return err
	}
	if m.closed && channel == wire.TaggedChannel {
		return m.wrapPeerError(errPeerClosedTeam)
	}
	if channel == wire.CollectiveChannel && !outOfBand {
		return m.team.collectives.Err()
	}
	return nil
}

func (m *Member) sendTagged(channel wire.Channel, tag uint64, payload []byte, elementType arith.Type, sync, blocks bool) *op {
	e := m.e
	if err := m.checkSend(channel, tag); err != nil {
		return e.newFailedOp(err)
	}
	var o *op
	if sync && len(payload) <= wire.MaxInline {
		// A short payload goes in the RTS, which saves a round trip. It is not copied to protocolHeader, whose memory the op would
		// keep.
		o = e.newMessage(m, wire.Meta(wire.None, channel, uint16(elementType))|wire.Sync, tag, nil, 0)
		o.inline, o.cost = true, o.cost+len(payload)
	} else {
		o = e.newMessage(m, wire.Meta(wire.None, channel, uint16(elementType))|flagIf(sync, wire.Sync), tag, nil, len(payload))
	}
	o.buf, o.mayBeOvertaken = payload, blocks && o.header.Kind() == wire.Short
	e.addSourceRange(o, payload)
	m.allowDirect(channel)
	e.startSend(o)
	return o
}

func (e *Engine) newFailedOp(err error) *op {
	o := e.requests.allocate()
	e.failOp(o, err)
	return o
}
