package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/weft/weft/internal/flowcontrol"
	"github.com/weft/weft/internal/goroutine"
	"github.com/weft/weft/internal/ordered"
	"github.com/weft/weft/internal/wire"
)

// Indexes of Member.issued and Member.flushed.
const (
	amIssued = iota
	rmaIssued
	// repliesIssued counts only the replies into a segment.
	repliesIssued
)

var flushChannels = [...]wire.Channel{amIssued: wire.AMChannel, rmaIssued: wire.RMAChannel, repliesIssued: wire.ReplyChannel}

// Scope says what a flush waits for.
type Scope uint8

// The scopes.
const (
	// ScopeAll is active messages and RMA.
	ScopeAll Scope = iota
	// ScopeRMA is all that needs a segment, and so includes active messages and replies into one.
	ScopeRMA
	// ScopeFence is the RMA operations that could be reordered with a later one.
	ScopeFence
	// scopeBarrier is ScopeRMA as part of the team's current collective.
	scopeBarrier
)

// Flush waits until this rank's earlier operations on a member, or on all if it is nil, have taken effect. Unless scope is
// ScopeFence, it returns the first failure of those that had no request.
func (t *Team) Flush(ctx context.Context, only *Member, scope Scope) error {
	t.e.mu.lock()
	err := t.err
	if err == nil {
		err = t.flush(ctx, only, scope)
	}
	t.e.unlockAndHandOff()
	return err
}

func (t *Team) flush(ctx context.Context, only *Member, scope Scope) error {
	log := &t.implicit.failures
	start, lastID := log.beginWait(), t.e.requests.lastID
	var err error
	if only != nil {
		err = t.flushMembers(ctx, []*Member{only}, scope)
	} else {
		err = t.flushUnflushed(ctx, scope, nil)
	}
	switch {
	case scope == ScopeAll && err != nil:
		t.cancelImplicitGets(only, lastID, err)
	case scope == ScopeAll:
		err = log.report(start, only)
	case scope == ScopeRMA && err == nil:
		err = log.reportToBarrier()
	}
	log.endWait()
	return err
}

// cancelImplicitGets lets a Flush that has failed give back the buffers of the gets with ids up to lastID.
func (t *Team) cancelImplicitGets(only *Member, lastID uint64, cause error) {
	caller, log := goroutine.Current(), &t.implicit.failures
	t.e.abortAll(t.e.listTeamOps(t), func(o *op) error {
		if o.waiter != &t.implicit.waiter || o.id > lastID || only != nil && o.member != only {
			return nil
		}
		o.waiter, o.detached = nil, true
		err := fmt.Errorf("%w: a GetImplicit from rank %d was canceled, because another goroutine's Flush failed: %s", ErrAborted,
			o.member.rank, cause.Error())
		o.member.logFailure(failure{err: err, issuer: o.issuer, observer: caller, isRMA: true, isGet: true})
		return cause
	})
	for i := range log.entries {
		// The caller now knows that its own gets may have been canceled. Only the flushes in progress must still learn that.
		if f := &log.entries[i]; f.issuer == caller && f.observer != 0 && (only == nil || f.member == only) {
			_ = log.markReported(f)
		}
	}
}

// logFailure records the failure of an operation on m that has no request.
func (m *Member) logFailure(f failure) {
	f.member = m
	m.team.implicit.failures.add(f)
	if f.isRMA {
		m.team.markRMAPending()
	}
}

func (t *Team) markRMAPending() { ordered.StoreRelease(&t.rmaPending, 1) }

// HasPendingRMA reports whether CompleteRMA may have anything to do. It needs no lock.
func (t *Team) HasPendingRMA() bool { return ordered.LoadAcquire(&t.rmaPending) != 0 }

// CompleteRMA waits for this rank's one-sided operations, as the first step of the team's current collective.
// If one has failed, rejection says why; the collective can still go on.
func (t *Team) CompleteRMA(ctx context.Context) (rejection, err error) {
	t.e.mu.lock()
	ordered.StoreRelease(&t.rmaPending, 0)
	err = t.flushUnflushed(ctx, scopeBarrier, nil)
	if err == nil {
		rejection = t.implicit.failures.reportToBarrier()
	}
	t.e.unlockAndHandOff()
	return rejection, err
}

// checkRevoked returns why a flush that is part of a collective must end, or nil.
func (t *Team) checkRevoked(scope Scope) error {
	if scope != scopeBarrier {
		return nil
	}
	return t.collectives.Err()
}

func (m *Member) needsFlush(kind int, scope Scope) bool {
	switch {
	case m.issued[kind] == m.flushed[kind]:
		return false
	case kind == amIssued:
		return scope == ScopeAll || scope != ScopeFence && m.lastSegmentAM > m.flushed[kind]
	case kind == repliesIssued:
		return scope != ScopeFence
	case scope == ScopeFence:
		// A channel keeps its order, but a mapping or a NIC bypasses it, and a long get reads while its response is sent.
		return m.conn.link == nil || m.conn.caps.MayBeOvertaken || max(m.lastLongGet, m.lastDeviceRequest) > m.flushed[kind]
	}
	return true
}

// issue counts an operation of a kind that a flush must wait for.
func (m *Member) issue(kind int) {
	m.issued[kind]++
	m.markUnflushed()
}

func (m *Member) markUnflushed() {
	if !m.isUnflushed {
		m.isUnflushed = true
		m.team.unflushed = append(m.team.unflushed, m)
	}
}

// flushUnflushed is flushMembers for every member but except, at a cost that follows those with operations outstanding.
func (t *Team) flushUnflushed(ctx context.Context, scope Scope, except *Member) error {
	members := make([]*Member, 0, 32)
	t.unflushed = slices.DeleteFunc(t.unflushed, func(m *Member) bool {
		m.isUnflushed = m.issued != m.flushed || !m.startedAccesses.Empty() || m.conn.rma != nil && !m.conn.rma.inFlight.Empty()
		if m.isUnflushed && m != except {
			members = append(members, m)
		}
		return !m.isUnflushed
	})
	return t.flushMembers(ctx, members, scope)
}

// flushMembers sends a marker on each channel that needs one, and returns the first failure.
func (t *Team) flushMembers(ctx context.Context, members []*Member, scope Scope) (first error) {
	e, markers := t.e, make([]*op, 0, 32)
	for _, m := range members {
		if !m.startedAccesses.Empty() {
			first = cmp.Or(first, m.waitForAccesses(ctx, scope))
		}
		if m.conn.rma != nil {
			// This comes first, since an offloaded operation that fails becomes a message.
			first = cmp.Or(first, e.waitForOffloads(ctx, m, scope))
		}
		if err := m.team.checkRevoked(scope); err != nil {
			first = cmp.Or(first, err)
			break
		}
		for kind, channel := range flushChannels {
			if m.needsFlush(kind, scope) {
				o := m.newFlushMarker(channel)
				o.cost, o.issueNumber, o.revocable = flowcontrol.FrameCost, m.issued[kind], scope == scopeBarrier
				m.forbidDirect(channel)
				e.startSend(o)
				markers = append(markers, o)
			}
		}
	}
	for _, o := range markers {
		_, err := e.waitForOp(ctx, o)
		first = cmp.Or(first, err)
	}
	return first
}

func (m *Member) newFlushMarker(channel wire.Channel) *op {
	id := m.e.requests.newID()
	o := m.e.newSend(m.conn, m, wire.Header{Meta: wire.Meta(wire.Flush, channel, 0), Route: m.route, Word: id})
	o.id = id
	return o
}

// CheckOpen asks the member, and fails if it has begun to close the team.
func (m *Member) CheckOpen(ctx context.Context) error {
	m.e.mu.lock()
	o := m.newFlushMarker(wire.ControlChannel)
	m.e.startSend(o)
	err := m.e.waitForSend(ctx, o)
	m.e.unlockAndHandOff()
	return err
}

// flushForClose is flush for a team that is closing. A peer that has failed or closed has no more use for an active message, so
// that is no error.
func (t *Team) flushForClose(ctx context.Context) error {
	isReportable := func(err error) bool {
		_, peerFailed := errors.AsType[peerFailure](err)
		return err != nil && !peerFailed && !errors.Is(err, ErrClosed) && !errors.Is(err, ErrAborted)
	}
	err := t.flushUnflushed(ctx, ScopeAll, nil)
	if isReportable(err) {
		return err
	}
	if err != nil && ctx.Err() != nil {
		return ctx.Err()
	}
	return t.implicit.failures.findNew(isReportable)
}

func (e *Engine) onFlush(c *conn, h wire.Header) {
	e.ticker.notePeerRequest()
	switch h.Channel() {
	case wire.RMAChannel:
		if c.deviceRequests.Empty() {
			e.sendResponse(c, h, wire.OK, nil, flowcontrol.FrameCost)
		} else if transfer := e.newInbound(c, nil, h, flowcontrol.FrameCost); transfer != nil {
			e.enqueueDeviceRequest(transfer)
		}
	case wire.ControlChannel:
		status := wire.OK
		if m := e.getSender(c, h); m == nil || m.team.draining {
			status = wire.TeamClosed
		}
		e.sendControlWord(c, wire.Response, uint16(status), h.Word)
	case wire.AMChannel, wire.ReplyChannel:
		transfer := e.newInbound(c, e.getSender(c, h), h, flowcontrol.FrameCost)
		if transfer != nil && transfer.member != nil {
			e.enqueueAM(transfer)
		} else if transfer != nil {
			e.sendControlWord(c, wire.Response, uint16(wire.TeamClosed), h.Word)
			e.freeInbound(transfer)
		}
	default:
		e.failProtocol(c, h)
	}
}
