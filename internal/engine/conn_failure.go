package engine

import (
	"errors"
	"log/slog"
	"slices"
	"syscall"
	"time"

	"github.com/weft/weft/internal/wire"
)

// Failure detection: a link that breaks means that its peer has failed, whereas a stopped process is alive. Each rank stays
// connected to the next live one (the failure ring) and floods PeerFailed, so ranks with no link to the failed one learn of it too.

// failConnection handles the end of a connection, or the failure to make one. All that
// the peer delivered has been handled by now.
func (e *Engine) failConnection(c *conn, cause error) {
	if c.err != nil || e.shutdown.stopErr != nil {
		return
	}
	if c.isExternal() {
		e.failExternalConnection(c, cause)
		return
	}
	if e.shutdown.disconnecting {
		e.detachLink(c, errPeerClosed)
		return
	}
	e.detachLink(c, e.newPeerFailure(c, cause))
	for t := range entries(e, e.teams.byID) {
		t.findFailedMember()
	}
	e.LogLocked(slog.LevelWarn, "peer lost", "peer", c.String(), "cause", cause)
	e.recheckWildcards()
	e.advanceAgreements()
	e.scheduleFailureCheck()
	// A rank that this one lacks the resources to reach may be alive for the others.
	if !errors.Is(cause, syscall.EMFILE) && !errors.Is(cause, syscall.ENFILE) && !errors.Is(cause, syscall.ENOMEM) {
		e.floodFailures(wire.AppendRank(nil, c.rank))
	}
	e.maintainFailureRing()
}

// floodFailures reports the encoded job ranks as failed, to the peers that are connected now and to those that connect later.
func (e *Engine) floodFailures(ranks []byte) {
	e.shutdown.failedRanks = append(e.shutdown.failedRanks, ranks...)
	for c := range e.conns.connectedRanks {
		e.sendFailures(c, ranks)
	}
}

func (e *Engine) sendFailures(c *conn, ranks []byte) {
	for body := range slices.Chunk(ranks, wire.MaxInline) {
		e.sendControl(c, wire.Header{Meta: wire.Meta(wire.PeerFailed, wire.ControlChannel, 0)}, body)
	}
}

// peerFailure is the cause in the PeerError of a rank that has failed or cannot be reached.
type peerFailure struct {
	error
	conn *conn
}

func (d peerFailure) Unwrap() error { return d.error }

func (e *Engine) newPeerFailure(c *conn, cause error) error {
	if !c.isExternal() {
		e.config.ReportFailedRank(c.rank)
	}
	return peerFailure{cause, c}
}

// onPeerFailed passes on the failures of ranks that this one does not know, since others may know them.
func (e *Engine) onPeerFailed(from *conn, h wire.Header, body []byte) {
	ranks, ok := wire.ParseRanks(body)
	if !ok || from.isExternal() {
		e.failProtocol(from, h)
		return
	}
	var unknownRanks []byte
	for _, rank := range ranks {
		if index, found := e.conns.findIndex(rank); found {
			e.noteReportedFailure(e.conns.ranks[index])
		} else if !e.conns.unknownFailedRanks[rank] {
			e.conns.unknownFailedRanks[rank] = true
			unknownRanks = wire.AppendRank(unknownRanks, rank)
		}
	}
	e.floodFailures(unknownRanks)
}

// noteReportedFailure fails c, unless it has a link or may soon have one. The link then reports the failure itself, after the
// rank's last frames.
func (e *Engine) noteReportedFailure(c *conn) {
	if stop := c.cancelDial; c.dialing && !c.reportedFailed {
		// The dial may be waiting for an address that does not respond.
		time.AfterFunc(failureGracePeriod, func() { stop(errReportedFailed) })
	}
	c.reportedFailed = true
	if c.rank != e.config.Rank && c.link == nil && !c.dialing && !c.accepting {
		e.failConnection(c, errReportedFailed)
	}
}

// sendInitialState sends a newly connected peer the notifications that it has missed.
func (e *Engine) sendInitialState(c *conn) {
	e.sendFailures(c, e.shutdown.failedRanks)
	e.sendTeamState(c)
	if e.shutdown.announced {
		e.sendControlWord(c, wire.Closing, 0, 0)
	}
	if e.shutdown.disconnecting {
		e.sendDisconnect(c)
	}
}

// maintainFailureRing keeps a connection to the next live rank. Each failure is thus detected by some rank, and its notification
// has a path to all.
func (e *Engine) maintainFailureRing() {
	if successor := e.findRingNeighbor(1); successor != nil {
		e.connect(successor)
		e.sendNewcomers(successor)
	}
	if predecessor := e.findPredecessorToDial(); predecessor != nil {
		e.startDial(predecessor)
	}
	e.passCloseToken()
}

// findPredecessorToDial returns the previous live rank if a firewall may keep it from dialing this one, and otherwise nil.
func (e *Engine) findPredecessorToDial() *conn {
	if !e.config.MaySpanHosts {
		return nil
	}
	return e.findRingNeighbor(-1)
}

// findRingNeighbor returns the nearest other live rank in direction, which is 1 or -1, or nil if there is none.
func (e *Engine) findRingNeighbor(direction int) *conn {
	size := len(e.conns.ranks)
	own, _ := e.conns.findIndex(e.config.Rank)
	for step := 1; step < size; step++ {
		if c := e.conns.ranks[(own+size+direction*step)%size]; c.isLiveRank() {
			return c
		}
	}
	return nil
}
