package multipath

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weft/weft/internal/transport"
)

const (
	// MaxPaths is the most paths of a link.
	MaxPaths   = transport.MaxNICs
	maxMembers = 2 * MaxPaths
	// maxExtraMembers bounds the members that an endpoint opens for bandwidth. Failover may exceed it.
	maxExtraMembers = 128
	// The other paths are opened once a link has carried minBulkTotal bytes of long transfers.
	minBulkTotal = 4 << 20
	// While no member is healthy, one more path is dialed after each failoverDialTicks.
	failoverDialTicks = 2
	// The listener leaves long transfers to the dialer's members until those have not changed for listenerDelayTicks.
	listenerDelayTicks = 20
	// A path is dialed again after a delay that doubles with each failure.
	minRedialDelay, maxRedialDelay = 100 * time.Millisecond, 10 * time.Second
)

// dialer opens and retires members. Except for mailbox, it is changed only while both halves are held.
type dialer struct {
	paths []path
	dials []*dial
	// lastMemberID is odd at the dialer and even at the listener.
	lastMemberID uint64
	// extraCount is this link's part of resources.extraMembers.
	extraCount    int
	bulkTotal     int
	failoverTicks int
	tuner         tuner
	// stableBulkTicks counts the ticks with bulk frames since the members last changed.
	stableBulkTicks int
	dialContext     context.Context
	cancelDials     context.CancelFunc

	mailbox struct {
		sync.Mutex
		results  []dialResult
		isClosed bool
	}
}

type path struct {
	redialAt, redialDelay time.Duration
}

// dial is a call of Options.Dial.
type dial struct {
	path        int
	isConnected atomic.Bool
}

// dialResult has a member or an error. dial is nil if the peer has dialed.
type dialResult struct {
	dial   *dial
	member *member
	err    error
}

func (l *Link) initDialer() {
	l.paths = make([]path, l.options.PathCount)
	l.dialContext, l.cancelDials = context.WithCancel(context.Background())
	l.tuner = newTuner(min(l.options.MaxConnections, MaxPaths/l.options.PathCount))
	if l.options.IsDialer {
		l.lastMemberID = 1
	}
}

// CanAccept reports whether the peer may add a member.
func (l *Link) CanAccept() bool {
	return l.options.PathCount > 1 || l.shared.extraMembers.Load() < maxExtraMembers
}

// Accept opens a member that the peer has dialed. It blocks, and may be called by any goroutine, even after Close.
func (l *Link) Accept(session transport.Session, path int, memberID uint64) {
	if path >= l.options.PathCount {
		return
	}
	link, err := l.options.Accept(session, path)
	if err != nil {
		return
	}
	l.postResult(dialResult{member: newMember(link, memberID, path)})
}

func (l *Link) postResult(result dialResult) {
	l.mailbox.Lock()
	isTaken := !l.mailbox.isClosed && (result.dial != nil || len(l.mailbox.results) < maxMembers)
	if isTaken {
		l.mailbox.results = append(l.mailbox.results, result)
	}
	l.mailbox.Unlock()
	if isTaken {
		l.requestMaintenance()
	} else {
		result.discard()
	}
}

func (r dialResult) discard() {
	if r.member != nil {
		_ = r.member.link.Close() // it was never used
	}
}

func (l *Link) takeResults(isLast bool) []dialResult {
	l.mailbox.Lock()
	defer l.mailbox.Unlock()
	results := l.mailbox.results
	l.mailbox.results, l.mailbox.isClosed = nil, isLast
	return results
}

func (l *Link) closeMailbox() {
	l.cancelDials()
	for _, result := range l.takeResults(true) {
		result.discard()
	}
}

func (l *Link) readMailbox() {
	for _, result := range l.takeResults(false) {
		if result.dial != nil {
			l.finishDial(result.dial, result.err)
		} else if l.options.NICCount > 0 {
			result.member.path = l.selectPathOnNIC(result.member.capabilities.NIC)
		}
		if m := result.member; m != nil && !l.addMember(m) {
			result.discard()
		}
	}
}

// selectPathOnNIC returns the least used path of a local NIC. The index that the peer has dialed is in its own order of NICs.
func (l *Link) selectPathOnNIC(nic int) int {
	best := nic
	for index := nic; index < len(l.paths); index += l.options.NICCount {
		if l.countOnPath(index) < l.countOnPath(best) {
			best = index
		}
	}
	return best
}

func (l *Link) finishDial(d *dial, err error) {
	l.dials = slices.DeleteFunc(l.dials, func(other *dial) bool { return other == d })
	p := &l.paths[d.path]
	if err == nil {
		p.redialDelay = 0
	}
	p.redialDelay = min(max(2*p.redialDelay, minRedialDelay), maxRedialDelay)
	if l.findMember((*member).isHealthy) == nil {
		p.redialDelay = min(p.redialDelay, l.options.KeepAlive/16)
	}
	p.redialAt = l.env.readClock() + p.redialDelay
	if len(l.members) == 0 && errors.Is(err, transport.ErrDeclined) {
		l.fail(l.pathErr) // The peer has closed the link.
	}
}

func (l *Link) addMember(m *member) bool {
	if len(l.members) >= maxMembers || l.err != nil || (m.rma == nil) != (l.rma == nil) ||
		(m.capabilities.Buffers == nil) != (l.capabilities.Buffers == nil) || m.capabilities.MaxChunkSize < l.capabilities.MaxChunkSize {
		return false
	}
	if l.watchMember(m) != nil {
		l.unwatchMember(m)
		return false
	}
	m.needsProbe = true
	l.setMembers(append(slices.Clone(l.members), m), l.closing)
	l.requestTick()
	return true
}

func (l *Link) updateExtraCount() {
	count := max(len(l.members)+len(l.dials)-1, 0)
	l.shared.extraMembers.Add(int64(count - l.extraCount))
	l.extraCount = count
}

func (l *Link) hasConnectedDial() bool {
	return slices.ContainsFunc(l.dials, func(d *dial) bool { return d.isConnected.Load() })
}

// countOnPath returns the members of a path, including those being dialed.
func (l *Link) countOnPath(index int) int {
	count := countMembers(l.members, func(m *member) bool { return m.path == index })
	for _, d := range l.dials {
		if d.path == index {
			count++
		}
	}
	return count
}

func (l *Link) mayDial(index int) bool {
	return l.options.Dial != nil && l.env.readClock() >= l.paths[index].redialAt && len(l.members)+len(l.dials) < maxMembers
}

func (l *Link) startDial(index int) {
	d := &dial{path: index}
	l.dials = append(l.dials, d)
	l.updateExtraCount()
	l.lastMemberID += 2
	id := l.lastMemberID
	l.env.start(func() {
		link, err := l.options.Dial(l.dialContext, index, id, func() { d.isConnected.Store(true) })
		result := dialResult{dial: d, err: err}
		if err == nil {
			result.member = newMember(link, id, index)
		}
		l.postResult(result)
	})
}

// dialsForFrames reports whether bulk frames make this end open members. The dialer sees all frames, but does not know that
// a NIC of the listener is unused, as one is that was down when the dialer opened its paths.
func (l *Link) dialsForFrames() bool { return l.options.IsDialer || l.options.NICCount > 0 }

// adjustMembers is the part of a tick that opens and retires members. It reports whether it needs the next tick.
func (l *Link) adjustMembers() (needsTick bool) {
	var bulkBytes int
	if frameBytes := l.sentBulkBytes + l.receivedBulkBytes; frameBytes > 0 && l.dialsForFrames() {
		l.stableBulkTicks++
		if l.options.IsDialer || l.stableBulkTicks > listenerDelayTicks {
			bulkBytes = frameBytes
		}
	}
	l.sentBulkBytes, l.receivedBulkBytes = 0, 0
	if l.rma != nil {
		bulkBytes += int(l.rma.bulkBytes.Swap(0))
	}
	l.bulkTotal += bulkBytes
	if l.findMember((*member).isHealthy) == nil {
		l.dialForFailover()
		return true
	}
	l.failoverTicks = 0
	if l.bulkTotal >= minBulkTotal {
		l.adjustForBandwidth(bulkBytes)
	}
	if l.options.NeedsStandby && len(l.members)+len(l.dials) == 1 {
		l.dialLeastUsedPath(1)
	}
	return bulkBytes > 0 || l.tuner.isInTrial()
}

func (l *Link) adjustForBandwidth(bulkBytes int) {
	if l.options.IsDialer && l.options.MaxConnections > 1 {
		l.tuner.addTick(bulkBytes, l.isCongested, l.env.readClock())
		l.retireSurplus()
	}
	if bulkBytes > 0 {
		l.dialForBandwidth()
	}
}

// dialForFailover opens paths one by one, since a peer that is only busy makes its members stall too. With no member it opens all.
func (l *Link) dialForFailover() {
	if l.options.PathCount > 1 && l.failoverTicks%failoverDialTicks == 0 && (len(l.members) > 0 || l.outageLeft >= 0) {
		// A new connection on a path that has returned need not wait for the old one's retransmission timer.
		for hasDialed := true; hasDialed; {
			hasDialed = l.dialLeastUsedPath(l.tuner.connectionCount+1) && len(l.members) == 0
		}
	}
	l.failoverTicks++
}

// dialLeastUsedPath dials a path that has fewer than limit members, and reports whether there was one.
func (l *Link) dialLeastUsedPath(limit int) bool {
	best := -1
	for index := range l.paths {
		isDialing := slices.ContainsFunc(l.dials, func(d *dial) bool { return d.path == index })
		if count := l.countOnPath(index); count < limit && !isDialing && l.mayDial(index) {
			best, limit = index, count
		}
	}
	if best >= 0 {
		l.startDial(best)
	}
	return best >= 0
}

func (l *Link) dialForBandwidth() {
	for index := range l.paths {
		isOpen := l.findMember(func(m *member) bool { return m.path == index && m.isHealthy() }) != nil
		target := 1
		if isOpen {
			target = l.tuner.connectionCount
		}
		for l.countOnPath(index) < target && l.mayDial(index) && l.shared.extraMembers.Load() < maxExtraMembers {
			l.startDial(index)
		}
	}
}

// retireSurplus removes the newest healthy members of each path that has more than the tuner's count.
func (l *Link) retireSurplus() {
	for _, m := range slices.Backward(l.members) {
		isSibling := func(other *member) bool { return other.path == m.path && other.isHealthy() }
		if m.isHealthy() && !m.isEssential && countMembers(l.members, isSibling) > l.tuner.connectionCount {
			l.removeMember(m, transport.ErrDisconnected, 0)
		}
	}
}
