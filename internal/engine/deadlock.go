package engine

import (
	"cmp"
	"fmt"
	"log/slog"
	"time"

	"github.com/weft/weft/internal/wire"
)

const (
	// stallCheckPeriod is the time between checks while something stays blocked.
	stallCheckPeriod = 50 * time.Millisecond
	// failureGracePeriod lets a collective finish whose failed member had done its part.
	failureGracePeriod = 250 * time.Millisecond
	// maxRTSPerCheck bounds the time spent on transfers that are too large to buffer.
	maxRTSPerCheck = 1024
)

// stallDetector is the state of deadlock avoidance and detection. While this rank is itself waiting, it spends its buffer limit
// on what others are trying to send it. What is still blocked after the stall timeout fails.
type stallDetector struct {
	// due is the time of the next check, or zero if there is nothing to check.
	due                     time.Duration
	peerFailedAt, lastProbe time.Duration
	// probeDue is the time of the next deadlock probe, or zero. A send that is merely blocked needs no check before it.
	probeDue time.Duration
	// probeID marks this engine's deadlock probes. A rank would not do, as they pass through external peers.
	probeID uint64
	// onlySelfCanSend is set while a wildcard receive can only match a message from this rank.
	onlySelfCanSend bool
	// awaitedSince has the time from which each operation has waited for a member that is in Close.
	awaitedSince map[Request]time.Duration
	ticker       *ticker
}

// scheduleCheck has the next tick call checkStalls.
func (d *stallDetector) scheduleCheck() {
	if d.due != 1 {
		d.due = 1
		d.ticker.requireTick()
	}
}

// getNextCheck returns the time of the next check for any reason, or zero.
func (d *stallDetector) getNextCheck() time.Duration { return cmp.Or(d.due, d.probeDue) }

func (e *Engine) scheduleFailureCheck() {
	if e.stalls.peerFailedAt == 0 {
		e.stalls.peerFailedAt = e.now()
	}
	e.stalls.scheduleCheck()
}

func (e *Engine) watchBlockedSend(o *op) {
	blockedSend := o != nil && o.outbound && o.channel == wire.TaggedChannel
	if blockedSend && o.blockedSince == 0 {
		o.blockedSince = e.now()
	}
	if blockedSend || e.stalls.due != 0 {
		e.stalls.scheduleCheck()
	}
}

// checkStalls runs a check if one is due. polled says that a caller has made progress since the last tick.
func (e *Engine) checkStalls(now time.Duration, polled bool) {
	if due := e.stalls.getNextCheck(); due == 0 || now < due {
		return
	}
	if e.stalls.onlySelfCanSend {
		e.stalls.onlySelfCanSend = false
		e.recheckWildcards()
	}
	e.stalls.due = 0
	waiting := polled || e.waiters.hasProgressOwner || !e.waiters.parked.Empty()
	hasNewerRTS := waiting && e.bufferUnexpectedRendezvous(now-tick)
	exhausted, grown := e.growBlockedWindows(now, waiting)
	unhandled := e.rejectUnhandled(now)
	e.sendDeadlockProbe(now)
	blockingAgreement := e.failOpsBlockingAgreement(now)
	assembling, closing := e.preemptSlowTransfers(now), e.failOpsAwaitingClosingMembers(now)
	if failedAt := e.stalls.peerFailedAt; failedAt != 0 && now-failedAt >= failureGracePeriod {
		e.stalls.peerFailedAt = 0
		e.reportFailedMembers()
	}
	extended := e.releaseUnusedExtensions(now)
	switch {
	case hasNewerRTS || grown:
		e.stalls.due = now + tick
	case e.stalls.due == 0 && (exhausted || unhandled || blockingAgreement || assembling || closing || e.stalls.onlySelfCanSend ||
		extended || e.stalls.peerFailedAt != 0 || !e.inbound.pendingRTS.Empty()):
		e.stalls.due = now + stallCheckPeriod
	}
}

// bufferUnexpectedRendezvous accepts into buffers, as the limit allows, the transfers whose RTS came before a time. It reports
// whether later ones remain.
func (e *Engine) bufferUnexpectedRendezvous(before time.Duration) (hasNewer bool) {
	n := e.inbound.pendingRTS.Front()
	for checkCount := 0; n != nil && checkCount < maxRTSPerCheck; checkCount++ {
		transfer := n.Item
		n = n.Next()
		if transfer.rtsTime > before {
			return true
		}
		if e.prefersDeviceCopy(transfer, before) {
			continue
		}
		// An active message that has a handler needs no buffering.
		if (transfer.amQueue == nil || transfer.amQueue.unhandledSince != 0) && e.tryAllocateFrom(transfer, &e.inbound.unexpectedPool) {
			e.logDeviceBuffering(transfer)
			e.startReceiving(transfer)
		}
	}
	return false
}

// growBlockedWindows grows the exhausted windows whose backlog is not moving.
func (e *Engine) growBlockedWindows(now time.Duration, waiting bool) (exhausted, recheckSoon bool) {
	stalled := false
	for c := range entries(e, e.links.byDescriptor) {
		for channel := range wire.RMAChannel {
			window := &c.channels[channel].window
			if !window.IsExhausted() {
				continue
			}
			switch blockedFor := window.MeasureBlocking(now); {
			case blockedFor == 0:
				recheckSoon = true
			case !waiting || blockedFor < tick/2 || e.growReceiveWindow(c, channel):
				recheckSoon = recheckSoon || waiting
			case blockedFor > e.config.StallTimeout:
				if !window.IsStalled() {
					e.LogLocked(slog.LevelWarn, "a peer is blocked, because its messages fill the receive-buffer limit",
						"peer", c.String())
				}
				window.MarkStalled()
				stalled = true
			}
			exhausted = true
		}
	}
	if stalled {
		e.abortAll(e.listPostedReceives(), func(o *op) error {
			if o.stage != posted || !o.isAwaited() {
				return nil
			}
			return (&Source{Team: o.team, Member: o.member, Channel: o.channel}).checkStalled()
		})
	}
	return exhausted, recheckSoon
}

// findBlockedSend returns the send that a parked caller has waited for longest, if since before a time, or nil.
func (e *Engine) findBlockedSend(before time.Duration) (oldest *op) {
	for n := e.waiters.parked.Front(); n != nil; n = n.Next() {
		if o := n.Item.op; o != nil && o.blockedSince != 0 && o.blockedSince <= before && o.stage != streaming {
			oldest, before = o, o.blockedSince-1
		}
	}
	return oldest
}

// sendDeadlockProbe detects a cycle of blocked sends by edge chasing (Chandy-Misra-Haas). It sends a probe along a send that has
// been blocked for the stall timeout, and each rank that is also blocked forwards it. It sets stalls.probeDue.
func (e *Engine) sendDeadlockProbe(now time.Duration) {
	limit := e.config.StallTimeout
	if o := e.findBlockedSend(now - limit); o != nil && now-e.stalls.lastProbe > limit/4 {
		e.stalls.lastProbe = now
		e.forwardDeadlockProbe(o, wire.Header{Meta: wire.Meta(wire.DeadlockProbe, wire.ControlChannel, 0), Word: e.stalls.probeID})
	}
	e.stalls.probeDue = 0
	if o := e.findBlockedSend(now); o != nil {
		e.stalls.probeDue = max(o.blockedSince+limit, e.stalls.lastProbe+limit/4, now+stallCheckPeriod)
	}
}

func (e *Engine) forwardDeadlockProbe(o *op, h wire.Header) {
	const maxExternalHops = 64
	h.Route++ // A probe's Route is its hop count.
	if h.Route <= uint64(len(e.conns.ranks)+maxExternalHops) {
		e.sendControl(o.conn, h, nil)
	}
}

func (e *Engine) onDeadlockProbe(h wire.Header) {
	switch o := e.findBlockedSend(e.now() - e.config.StallTimeout); {
	case o == nil || e.hasDeviceTransfer():
	case h.Word != e.stalls.probeID:
		e.forwardDeadlockProbe(o, h)
	default:
		e.abortOp(o, o.wrapPeerError(fmt.Errorf("%w: deadlock: the send with tag %d is one of %d that each wait for a rank that is itself sending",
			ErrStalled, o.header.Word, h.Route)))
	}
}
