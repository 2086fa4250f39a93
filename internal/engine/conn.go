package engine

import (
	"context"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"github.com/weft/weft/internal/list"
	"github.com/weft/weft/internal/observe"
	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/internal/wire"
)

// conn is this rank's state for one rank of the job, connected or not, or for an external peer.
type conn struct {
	// link is nil before the connection is made, and after it has ended. To change it takes sendMu too.
	link transport.Link
	sendHalf
	receiveHalf
	transmission transmission
	// route and member cache the sender of the latest frame.
	route  uint64
	member *Member

	// open is set while there is a link, and the peer has not called Close.
	open                    bool
	active, hasPendingSends bool
	// isUnflushed is set if the link must be flushed, and isBuffered while c is in linkSet.buffered.
	isUnflushed, isBuffered bool
	// isPolled is set while its frames are handled. A system call for the frames that answer them can then wait.
	isPolled                        bool
	hasSendWorker, hasReceiveWorker bool
	// inBurst is set if the latest poll that found frames found several.
	inBurst             bool
	lastActiveIteration int
	handlerShare        handlerShare
	caps                transport.Capabilities
	channels            [wire.ChannelCount]virtualChannel
	traffic             observe.Traffic

	rank int
	// isAdmitted is set once it is a rank of the job, and not only a proposed one. A newcomer has an address.
	isAdmitted bool
	address    []byte
	// sentNewcomerCount is how many of connTable.newcomers it has been told of.
	sentNewcomerCount int
	// An external peer has the team that came with its connection, and its address as a name.
	dialedTeam *Team
	name       string
	// pending holds this rank's operations that the peer may name.
	pending idMap[op]
	// incoming holds the transfers whose data has not all arrived.
	incoming idMap[inboundTransfer]
	// closedRoutes names the teams that this rank freed before there was a link.
	closedRoutes []uint64
	// replyBacklog counts the bytes of replies that wait to be sent.
	replyBacklog int
	// queuedControlFrames counts the control frames that wait to be sent.
	queuedControlFrames int
	armedAt             time.Duration
	// accesses is nil until the peer's memory is mapped.
	accesses atomic.Pointer[observe.AccessCounters]
	// rma is set if the link offloads, or offloaded, puts and gets.
	rma *offloadState
	// deviceRequests holds the peer's accesses to device memory. A goroutine serves them while it is not empty.
	deviceRequests list.List[inboundTransfer]
	// failedPutID names its latest put with layouts of which a frame was rejected.
	failedPutID uint64
	// singleCopyCount counts the payloads that were eligible for a single copy.
	singleCopyCount int

	requested, dialing, accepting bool
	// dialCommitted is set once a dial has reached the peer and may send its hello.
	dialCommitted bool
	// cancelDial is set while dialing.
	cancelDial     context.CancelCauseFunc
	reportedFailed bool
	// closing is set once the peer has called Close.
	closing                            bool
	sentDisconnect, receivedDisconnect bool
	// err is why the connection has ended. disconnected says so to readers without the lock.
	err          error
	disconnected atomic.Bool
}

// noRoute names no member, as no team has that many.
const noRoute = ^uint64(0)

// String names the peer. A nil conn stands for any.
func (c *conn) String() string {
	if c == nil {
		return "any rank"
	}
	if c.isExternal() {
		return c.name
	}
	return fmt.Sprint("rank ", c.rank)
}

// jobRank returns the peer's rank in the job, or -1 if it is outside it.
func (c *conn) jobRank() int {
	if c.isExternal() {
		return -1
	}
	return c.rank
}

// connTable holds the connections, made or not.
type connTable struct {
	// ranks is sorted by job rank. Those below firstSize started with the job, and newcomers lists the others that are admitted.
	ranks, newcomers []*conn
	firstSize        int
	// unknownFailedRanks holds the job ranks that were reported as failed while they were not in ranks.
	unknownFailedRanks map[int]bool
	// external holds the client-server connections by index, until this end disconnects.
	external map[int]*conn
	// removedTraffic is that of the external connections that have been removed, by transport.
	removedTraffic map[string]observe.Traffic
	// queuedControlFrames is the sum over all connections.
	queuedControlFrames int
	dialContext         context.Context
	cancelDials         context.CancelFunc
}

func (t *connTable) init() {
	t.unknownFailedRanks = map[int]bool{}
	t.external, t.removedTraffic = map[int]*conn{}, map[string]observe.Traffic{}
	t.dialContext, t.cancelDials = context.WithCancel(context.Background())
}

// all ranges over the connections.
func (t *connTable) all(yield func(*conn) bool) {
	for _, c := range t.ranks {
		if !yield(c) {
			return
		}
	}
	for _, index := range slices.Sorted(maps.Keys(t.external)) {
		if !yield(t.external[index]) {
			return
		}
	}
}

// connectedRanks ranges over the ranks of the job that have a link.
func (t *connTable) connectedRanks(yield func(*conn) bool) {
	for _, c := range t.ranks {
		if c.link != nil && !yield(c) {
			return
		}
	}
}

// get returns the connection to a rank of the job, or to an external peer, which may have been removed.
func (t *connTable) get(index int) *conn {
	if index < wire.JobRankLimit {
		return t.getOrAdd(index)
	}
	c := t.external[index]
	if c == nil {
		c = &conn{rank: index, route: noRoute, dialedTeam: new(Team), err: errPeerDisconnected}
		c.disconnected.Store(true)
	}
	return c
}

func (e *Engine) attachLink(c *conn, l transport.Link) {
	if c.link != nil || c.err != nil || e.shutdown.stopErr != nil {
		_ = l.Close() // it was never used
		return
	}
	c.sendMu.lock()
	c.link, c.directTraffic = l, new(observe.Traffic)
	c.sendMu.unlock()
	c.caps, c.requested, c.open = l.Capabilities(), true, true
	if rma, ok := l.(transport.RMA); ok {
		c.rma = &offloadState{link: rma, features: rma.RMAFeatures()}
	}
	if err := e.links.attach(c); err != nil {
		e.failConnection(c, err)
		return
	}
	c.handlerShare = newHandlerShare()
	for i := range c.channels {
		c.channels[i].open(c.caps.InitialWindow)
	}
	e.LogLocked(slog.LevelDebug, "connected", "peer", c.String(), "transport", c.caps.Transport)
	if !c.isExternal() {
		e.sendInitialState(c)
		e.advanceAgreements()
	}
	e.links.markPendingSends(c)
	e.flushSendQueues(keepLock)
	e.wakeProgress()
}

// detachLink closes the link of c and drops the transfers that it had begun to deliver.
func (e *Engine) detachLink(c *conn, cause error) {
	e.waitForTransmission(c)
	c.err, c.open, c.closedRoutes = cause, false, nil
	c.disconnected.Store(true)
	c.revokeCredit(wire.ChannelCount)
	for i := range c.channels {
		c.channels[i].window.Close(&e.inbound.unexpectedPool)
	}
	if c.link != nil {
		e.links.detach(c)
		delete(e.rma.pausedWriters, c)
		c.lockHalves()
		_ = c.link.Close() // nothing more can be done with it
		c.link, c.scratch = nil, nil
		c.unlockHalves()
		c.rma.releaseMemory()
	}
	for transfer := range entries(e, c.incoming.entries) {
		e.failInbound(transfer, cause)
	}
	e.abortConnOps(c, func(o *op) error { return o.wrapPeerError(cause) })
}
