package engine

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/weft/weft/internal/goroutine"
	"github.com/weft/weft/internal/wire"
)

// rejectUnhandled rejects the active messages that have had no handler for the stall timeout, if they block anything else. It
// reports whether any handler is still missing.
func (e *Engine) rejectUnhandled(now time.Duration) (missing bool) {
	for queue := range e.handlers.queues.All {
		if queue.unhandledSince == 0 {
			continue
		}
		missing = true
		if deadline := queue.unhandledSince + e.config.StallTimeout; now < deadline || !queue.isBlocking(deadline) {
			continue
		}
		m := queue.member
		queue.lastRejected = 0
		e.LogLocked(slog.LevelWarn, "an active message has no handler", "peer", m.conn.String(), "id",
			uint16(queue.entries.Front().Item.first.Word))
		for transfer := range queue.entries.All {
			if transfer.first.Kind() != wire.Flush && m.team.getHandler(transfer.first.Word) == nil {
				e.rejectAM(transfer, wire.MissingHandler)
			}
		}
		e.wakeProgress()
	}
	return missing
}

// isBlocking reports whether the sender waits for the queue, has sent more since deadline, or has sent a message that has a
// handler.
func (queue *amQueue) isBlocking(deadline time.Duration) bool {
	if queue.awaitedCount > 0 || queue.member.conn.channels[queue.channel].window.IsExhausted() || queue.lastArrival > deadline {
		return true
	}
	if queue.searched {
		return false
	}
	queue.searched = true
	for transfer := range queue.entries.All {
		if queue.member.team.getHandler(transfer.first.Word) != nil {
			return true
		}
	}
	return false
}

// rejectAM rejects an active message or reply. A sender that is not waiting for it gets an AMRejected frame.
func (e *Engine) rejectAM(transfer *inboundTransfer, status wire.Status) {
	queue := transfer.amQueue
	if !transfer.senderAwaitsCTS() && queue.lastRejected != transfer.first.Word+1 &&
		(transfer.channel == wire.AMChannel || status != wire.Unhandled) {
		queue.lastRejected = transfer.first.Word + 1
		meta := wire.Meta(wire.AMRejected, wire.ControlChannel, uint16(status)) | transfer.first.Meta&wire.IntoSegment
		e.sendControl(transfer.conn, wire.Header{Meta: meta, Route: transfer.member.route, Word: transfer.first.Word}, nil)
	}
	e.rejectInbound(transfer, status)
}

func (e *Engine) onAMRejected(c *conn, h wire.Header) {
	if m := e.getSender(c, h); m != nil {
		status := max(wire.Status(h.Aux()), wire.Canceled)
		m.logFailure(failure{err: m.wrapPeerError(amError(c, status, h.Word)), issuer: goroutine.ID(wire.AMIssuer(h.Word)),
			isRMA: h.Meta&wire.IntoSegment != 0})
		if status == wire.MissingHandler {
			m.amRejected = true
			m.forbidDirect(wire.AMChannel)
		}
	}
}

// amError returns why the target has rejected the active message with a header word.
func amError(target *conn, status wire.Status, word uint64) error {
	if status == wire.MissingHandler {
		return fmt.Errorf("%w: %v has no handler for id %d, and has dropped the active message", ErrStalled, target, uint16(word))
	}
	return statusToError(status)
}

// reportRejection returns why m takes no active message: it has closed the team, or it has
// dropped an earlier one for lack of a handler. The latter is reported once.
func (m *Member) reportRejection() error {
	if m.closed {
		return m.wrapPeerError(errPeerClosedTeam)
	}
	if !m.amRejected {
		return nil
	}
	m.amRejected = false
	log := &m.team.implicit.failures
	log.beginWait()
	defer log.endWait()
	var first error
	for i := range log.entries {
		if f := &log.entries[i]; f.member == m && f.reportedAt == 0 && errors.Is(f.err, ErrStalled) {
			first = cmp.Or(first, log.markReported(f))
		}
	}
	return first
}
