package engine

import (
	"cmp"
	"context"

	"github.com/weft/weft/internal/wire"
)

// These are the operations on which package exchange runs.

// noIssuer is the issuer of an unacknowledged put whose rejection is reported to no Flush.
const noIssuer = 0

// StartExchangePut starts a put with a signal, and sends it at once. No Flush reports the target's rejection. Once the
// request has completed, src may be reused, and no later put to the member can overtake this one.
func (m *Member) StartExchangePut(to Location, src []byte, signal *Signal) Request {
	e := m.e
	e.mu.lock()
	// Only an acknowledgment keeps a later put by the NIC from passing one that is repeated as a message.
	noAck := m.conn.link != nil && m.conn.rma == nil
	o := m.newRMA(wire.Meta(wire.Put, wire.RMAChannel, 0)|flagIf(noAck, wire.NoAck), to, len(src))
	if noAck {
		o.id = wire.NoAckID(o.id, noIssuer)
		o.header.Word = o.id
	}
	// With no progress owner, the background goroutine would poll for as long as this write has the link.
	takesOwnership := !e.hasProgressOwner()
	if takesOwnership {
		e.waiters.hasProgressOwner = true
	}
	r := m.submitPut(o, to, src, signal)
	e.flushSendQueues(releaseLock)
	if takesOwnership {
		e.waiters.hasProgressOwner = false
	}
	e.unlockAndHandOff()
	return r
}

// WaitInExchange is Engine.WaitUntil for a condition that needs a write from the member, and perhaps from others.
func (m *Member) WaitInExchange(ctx context.Context, sleeper Sleeper, cond func() bool) error {
	wait := waitCondition{sleeper: sleeper, pollAllLinks: true, expectedConn: m.conn, reason: forExchange}
	return m.e.lockAndWait(ctx, &wait, cond)
}

// CheckAwaitableLocked returns why a wait for the member must end, or nil.
func (m *Member) CheckAwaitableLocked() error { return cmp.Or(m.getEndErr(), m.team.interruptErr) }
