package multipath

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/internal/wire"
)

// A link ticks only while it has traffic. Timeouts count ticks, so that time during which this process was stopped does not count.
//
// A silent member may have a failed path or a busy peer. So it is only stalled at first: its blocks are sent again on others,
// and it recovers with its next acknowledgment. It is removed once the peer has kept responding on other members.
// It is closed only when the peer has closed its end, so that the end of a connection still means that the peer has ended.
const (
	tickPeriod = 50 * time.Millisecond
	// A longer gap between ticks than maxTickGap means that the process was stopped.
	maxTickGap = time.Second
	// A member is stalled after stallTicks of silence, and removed after removalTicks in which others got responses.
	stallTicks, removalTicks = 2, 8
	// After a connection has ended, the peer has peerEndTicks to respond on another.
	peerEndTicks = 20
	// A peer that has been silent for quietProbeTicks is probed only at that interval.
	quietProbeTicks = 16
)

var errNoResponse = errors.New("the peer responds only on other paths")

// health is changed only while both halves are held.
type health struct {
	// offsetAtTick is sentOffset at the latest tick. quietTicks counts the ticks since the peer was last heard.
	offsetAtTick uint64
	quietTicks   int
	// peerErr ended a connection, and fails the link after peerErrTicks ticks without a delivery or a response.
	// Unless isFatal is set, a response to a later request clears it.
	peerErr         error
	isFatal         bool
	peerErrTicks    int
	deliveredAtTick uint64
	// pathErr is why the latest member was removed. It fails the link if there is no member for outageLeft more time.
	pathErr                error
	outageLeft, lastTickAt time.Duration
}

// memberHealth has flags that the receive half sets and a tick clears, and the tick's counts.
type memberHealth struct {
	wasPolled, wasHeard, hasAcked bool
	silentTicks, missedTicks      int
	// requestedAtPeerErr is requestedCount when peerErr was set. The peer may have acknowledged that much before it ended.
	requestedAtPeerErr uint64
}

// requestTick may be called by any goroutine.
func (l *Link) requestTick() {
	if !l.isTickScheduled.Load() && !l.isTickScheduled.Swap(true) {
		l.env.scheduleTick(l)
	}
}

// onTimer may be called by any goroutine.
func (l *Link) onTimer() {
	l.isTickDue.Store(true)
	l.requestMaintenance()
}

func (l *Link) requestMaintenance() {
	l.needsMaintenance.Store(true)
	l.env.signal(l)
}

// maintain adds and removes members, and runs the tick. It needs both halves.
func (l *Link) maintain() {
	l.needsMaintenance.Store(false)
	l.applyAcks()
	l.readMailbox()
	for m := l.findMember(hasCloseFrames); m != nil; m = l.findMember(hasCloseFrames) {
		frames := m.closeFrames
		m.closeFrames = nil
		for _, h := range frames {
			l.handlePathClose(m, h)
		}
	}
	for m := l.findMember(hasEnded); m != nil; m = l.findMember(hasEnded) {
		l.handleMemberEnd(m)
	}
	if l.isTickDue.Swap(false) && l.err == nil {
		l.isTickScheduled.Store(false)
		l.runTick()
	}
	if len(l.members) == 0 && l.peerErr != nil {
		l.fail(l.peerErr)
	}
	l.updateExtraCount()
	l.hasBacklog.Store(true)
}

func hasCloseFrames(m *member) bool { return len(m.closeFrames) > 0 }
func hasEnded(m *member) bool       { return m.err != nil }

func (l *Link) findMember(matches func(*member) bool) *member {
	if index := slices.IndexFunc(l.members, matches); index >= 0 {
		return l.members[index]
	}
	return nil
}

func (l *Link) setMembers(members, closing []*member) {
	for _, m := range members {
		m.ackOffset = &l.ackOffset
	}
	if l.rma != nil {
		l.rma.mu.Lock()
		defer l.rma.mu.Unlock()
		if !l.rma.waiting.Empty() {
			l.rma.hasCompletion.Store(true) // PollRMA starts them.
		}
	}
	l.members, l.closing = members, closing
	l.isParallel = l.shouldRunInParallel()
	l.retains = l.options.PathCount > 1 || len(members) != 1
	l.isPollDue.Store(true)
	if !l.retains {
		l.unassignLog() // drainLog frees it with no acknowledgment, so the peer must not have to reorder it
	}
	l.reroute()
	l.updateWindow()
	l.tuner.restartSample()
	l.stableBulkTicks = 0
	if !slices.Contains(members, l.current) {
		l.current = l.primary
	}
}

func (l *Link) handleMemberEnd(m *member) {
	pathErr, isPathErr := errors.AsType[transport.PathError](m.err)
	switch {
	case isPathErr && m.isEssential:
		l.fail(m.err)
	case isPathErr:
		l.reportPathDown(m, m.err)
	case m.getState() != joining && !l.isFatal: // The peer may have given up a dial that this end has accepted.
		l.peerErr, l.isFatal, l.peerErrTicks = m.err, m.isEssential, 0
		for _, other := range l.members {
			other.requestedAtPeerErr, other.needsProbe = other.requestedCount, true
		}
	}
	l.removeMember(m, m.err, pathErr.Silence)
}

func (l *Link) reportPathDown(m *member, cause error) {
	if report := l.options.OnPathDown; report != nil {
		l.env.start(func() { report(m.path, cause) })
	}
}

// removeMember stops the use of m, on which the peer has been silent for silence, and asks the peer to close its end.
func (l *Link) removeMember(m *member, cause error, silence time.Duration) {
	l.unwatchMember(m)
	l.setMembers(slices.DeleteFunc(slices.Clone(l.members), func(other *member) bool { return other == m }), append(l.closing, m))
	if len(l.closing) > maxMembers {
		l.fail(fmt.Errorf("%w: the peer has left over %d removed connections open", transport.ErrDisconnected, maxMembers))
	}
	l.pathErr = cause
	l.outageLeft, l.lastTickAt = max(l.options.KeepAlive-silence, l.options.KeepAlive/8), l.env.readClock()
	l.sendPathClose(wire.CloseRequest, m.id)
	l.requestTick()
}

// sendPathClose uses every member, since any of them may have failed too.
func (l *Link) sendPathClose(step uint16, id uint64) {
	h := wire.Header{Meta: wire.Meta(wire.PathClose, 0, step), Word: id}
	for _, m := range l.members {
		if len(m.control) < 2*maxMembers && !slices.Contains(m.control, h) {
			m.control = append(m.control, h)
		}
	}
}

func (l *Link) handlePathClose(from *member, h wire.Header) {
	hasID := func(m *member) bool { return m.id == h.Word }
	if m := l.findMember(hasID); m != nil && h.Aux() == wire.CloseRequest {
		cause := fmt.Errorf("%w: the peer has closed the last path", transport.ErrDisconnected)
		if m.isEssential || m == from {
			l.fail(cause)
		}
		l.removeMember(m, cause, 0)
	}
	if index := slices.IndexFunc(l.closing, hasID); index >= 0 {
		l.closeMember(index)
	}
	if h.Aux() == wire.CloseRequest {
		l.sendPathClose(wire.CloseResponse, h.Word)
	}
}

// closeMember closes l.closing[index].
func (l *Link) closeMember(index int) {
	m := l.closing[index]
	if l.rma != nil {
		l.rma.mu.Lock()
		defer l.rma.mu.Unlock()
		defer l.rma.restartPieces(m)
	}
	l.closing = slices.Delete(l.closing, index, index+1)
	_ = m.link.Close() // its traffic has moved to other members
}

func (l *Link) runTick() {
	wasAnswered := slices.ContainsFunc(l.members, func(m *member) bool { return m.hasAcked })
	l.checkPeer(wasAnswered)
	isSuspicious := l.peerErr != nil || len(l.closing) > 0 || l.findMember(func(m *member) bool { return !m.isHealthy() }) != nil
	isWaiting := len(l.log) > 0 && l.ackedOffset < l.offsetAtTick || l.rma != nil && l.rma.isBusy()
	l.offsetAtTick = l.sentOffset
	l.quietTicks++
	mayProbe := l.quietTicks < quietProbeTicks || l.quietTicks%quietProbeTicks == 0
	for _, m := range l.members {
		wasHeard := l.checkMember(m, wasAnswered)
		m.needsProbe = m.needsProbe || mayProbe && (isSuspicious || isWaiting && !wasHeard)
	}
	for _, m := range l.members {
		if m.missedTicks >= removalTicks && !m.isEssential && len(l.members) > 1 {
			l.reportPathDown(m, errNoResponse)
			l.removeMember(m, fmt.Errorf("%w: %w", transport.ErrDisconnected, errNoResponse), 0)
		}
	}
	if mayProbe {
		for _, m := range l.closing {
			l.sendPathClose(wire.CloseRequest, m.id)
		}
	}
	l.unstripedTicksLeft = max(l.unstripedTicksLeft-1, 0)
	if l.hasPeerDiscarded.Swap(false) {
		l.unstripedTicksLeft = unstripedTicks
		l.unassignLog()
	}
	l.reroute()
	l.isPollDue.Store(true)
	if needsTick := l.adjustMembers(); needsTick || isSuspicious || isWaiting || len(l.log) > 0 {
		l.requestTick()
	}
}

// checkPeer fails the link if the peer has ended, or has been out of reach for the keep-alive timeout.
func (l *Link) checkPeer(wasAnswered bool) {
	l.peerErrTicks++
	if l.deliveredOffset != l.deliveredAtTick {
		l.deliveredAtTick, l.peerErrTicks = l.deliveredOffset, 0
	}
	if wasAnswered && !l.isFatal {
		l.peerErrTicks = 0
	}
	if !l.isFatal && l.findMember(func(m *member) bool { return m.ackedCount > m.requestedAtPeerErr }) != nil {
		l.peerErr = nil
	}
	if l.peerErr != nil && l.peerErrTicks > peerEndTicks+l.getRoundTripTicks() {
		l.fail(l.peerErr)
	}
	if len(l.members) > 0 {
		return
	}
	now := l.env.readClock()
	l.outageLeft -= min(now-l.lastTickAt, maxTickGap)
	l.lastTickAt = now
	// A peer whose host has accepted a connection is alive, even if its process is stopped.
	if l.outageLeft < 0 && !l.hasConnectedDial() {
		l.fail(l.pathErr)
	}
}

func (l *Link) getRoundTripTicks() int { return int(4 * l.capabilities.RoundTripTime / tickPeriod) }

// checkMember updates the state of m, and reports whether anything has arrived on it since the last tick.
func (l *Link) checkMember(m *member, wasAnswered bool) (wasHeard bool) {
	wasHeard = m.wasHeard || m.hasCompletedPiece.Swap(false)
	isExpected := m.requestedCount > m.ackedCount || m.needsProbe || len(m.queue) > 0
	monitor, _ := m.link.(transport.PathMonitor)
	switch {
	case wasHeard:
		m.silentTicks, m.missedTicks, l.quietTicks = 0, 0, 0
	case !isExpected || !m.wasPolled:
	case monitor != nil && monitor.IsPathUp():
		m.silentTicks, m.missedTicks = 0, 0
	default:
		m.silentTicks++
	}
	if m.silentTicks >= stallTicks+l.getRoundTripTicks() {
		if m.isHealthy() {
			m.setState(stalled)
		}
		if wasAnswered {
			m.missedTicks++
		}
	}
	m.wasPolled, m.wasHeard, m.hasAcked = false, false, false
	return wasHeard
}
