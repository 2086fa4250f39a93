// Package multipath bonds several links to one peer, its members, into one link. It stripes long transfers over them by
// their speed, and moves the traffic of a member whose path fails to the others. The engine sees one ordered link.
//
// The frames of each direction form a stream, in which a frame has an offset. Members carry frames unchanged, with a
// StreamOffset frame wherever the stream continues elsewhere. The sender retains frames until StreamAck covers them,
// and the receiver restores their order and drops duplicates. On a single path with one member, nothing is retained or added.
//
// A Link has no clock and does no I/O but through its members and its environment, so that a seeded test can drive it.
package multipath

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"github.com/weft/weft/internal/transport"
)

// Options describe the paths to a peer. They are numbered best first, and alike at both ends unless NICCount is set.
type Options struct {
	// IsDialer is set at the end that dialed the first member, which is on the path FirstPath.
	IsDialer             bool
	PathCount, FirstPath int
	// NICCount, if not zero, means that each end numbers the paths for itself: path p is on its own NIC p % NICCount.
	NICCount int
	// MaxConnections is the most members that the dialer opens on one path.
	MaxConnections int
	// Dial opens a member on a path, and has the peer call Accept with memberID. It calls onConnected once the
	// peer's host has responded. It is nil if this end cannot dial; the other then sets NeedsStandby.
	Dial         func(ctx context.Context, path int, memberID uint64, onConnected func()) (transport.Link, error)
	NeedsStandby bool
	// Accept opens this end of a member that the peer has dialed.
	Accept func(session transport.Session, path int) (transport.Link, error)
	// KeepAlive is the longest outage of all paths that the link survives.
	KeepAlive time.Duration
	// Interfaces has the Capabilities.Interface of every possible member.
	Interfaces []transport.Interface
	// IsEncrypted means that a member costs a core, so that several should run in parallel.
	IsEncrypted bool
	// OnPathDown is called, on its own goroutine, when a member is removed because its path has failed.
	OnPathDown func(path int, cause error)
}

// environment is all that a Link needs of its endpoint. Group implements it.
type environment interface {
	transport.Interface
	readClock() time.Duration
	// scheduleTick has l.onTimer called after about tickPeriod.
	scheduleTick(l *Link)
	// signal makes the Interface report the owner of l.
	signal(l *Link)
	// start runs a function that may block.
	start(run func())
	// forget ends all calls for l.
	forget(l *Link)
	getDescriptors() *transport.DescriptorSet
}

// resources are shared by the links of an endpoint.
type resources struct {
	pool blockPool
	// extraMembers counts the members and dials beyond the first of each link.
	extraMembers atomic.Int64
	// reorderBytes is the capacity of all reorder buffers.
	reorderBytes atomic.Int64
}

// Link is a transport.Link. It changes its members in Next, Take and Arm, which therefore count as Disarm and Close of a link
// of their Interface: the caller serializes them with those and with the Interface's methods, as the engine lock does.
type Link struct {
	// These change only while both halves are held.
	members []*member
	// closing has the removed members whose other end may still be open.
	closing []*member
	// retains is set while sent frames may have to be retransmitted.
	retains    bool
	isParallel bool
	owner      transport.Owner
	// err is why the link has ended.
	err error

	// hasFeedback is set when the receive half has an acknowledgment for the send half, or needs one sent.
	hasFeedback atomic.Bool
	// hasPeerDiscarded is set from a StreamAck with wire.Discarded until the next tick.
	hasPeerDiscarded atomic.Bool
	// hasBacklog is set while a member has output that the caller may not know to flush.
	hasBacklog atomic.Bool
	// needsMaintenance is set when maintain has work.
	needsMaintenance           atomic.Bool
	isTickScheduled, isTickDue atomic.Bool

	sender
	_ [falseSharingRange]byte
	receiver
	health
	dialer
	// rma is nil unless the members implement transport.RMA.
	rma *rmaLink

	options      Options
	capabilities transport.Capabilities
	env          environment
	shared       *resources
}

// falseSharingRange covers a pair of cache lines, which CPUs prefetch together.
const falseSharingRange = 128

// newLink returns a link whose Capabilities.Descriptor is id.
func newLink(env environment, shared *resources, id int, first transport.Link, options Options) *Link {
	l := &Link{options: options, capabilities: first.Capabilities(), env: env, shared: shared}
	c := &l.capabilities
	c.Interface, c.MemberInterfaces, c.Descriptor, c.AlwaysWatched = env, options.Interfaces, id, false
	c.MaxChunkSize = min(c.MaxChunkSize, maxStripeSize)
	if c.Buffers != nil {
		c.Buffers = l
	}
	if rma, ok := first.(transport.RMA); ok {
		l.rma = newRMALink(l, rma)
	}
	l.initDialer()
	l.sendWorkers.run, l.receiveWorkers.run = (*member).transmit, l.drainMember
	m := newMember(first, 0, options.FirstPath)
	m.setState(healthy)
	// What it carries before there is a second member is not retained.
	m.isEssential = options.PathCount == 1
	l.setMembers([]*member{m}, nil)
	l.isTickDue.Store(options.NeedsStandby)
	l.needsMaintenance.Store(options.NeedsStandby)
	return l
}

// AsLink returns l, with the methods of transport.RMA if its members have them.
func (l *Link) AsLink() transport.Link {
	if l.rma != nil {
		return l.rma
	}
	return l
}

// Capabilities implements transport.Link.
func (l *Link) Capabilities() transport.Capabilities { return l.capabilities }

// SetOwner implements transport.Link. Without an owner, the receive half sends no acknowledgments.
func (l *Link) SetOwner(owner transport.Owner) error {
	l.owner = owner
	for _, m := range l.members {
		if err := l.watchMember(m); err != nil {
			return err
		}
	}
	return nil
}

func (l *Link) watchMember(m *member) error {
	if err := m.link.SetOwner(l.owner); err != nil || m.capabilities.Interface != nil {
		return err
	}
	m.isWatched = true
	return l.env.getDescriptors().Add(&m.capabilities, l.owner)
}

func (l *Link) unwatchMember(m *member) {
	if m.isWatched {
		m.isWatched = false
		l.env.getDescriptors().Remove(&m.capabilities)
	}
}

// runWithSendHalf is called by the receive half. If the send half is busy, it does nothing.
func (l *Link) runWithSendHalf(run func(*Link)) {
	if l.owner != nil && l.owner.TryLockSend() {
		run(l)
		l.owner.UnlockSend()
	}
}

// Err implements transport.Link.
func (l *Link) Err() error { return l.err }

// Arm implements transport.Link.
func (l *Link) Arm() transport.ArmResult {
	if l.isBlocked || l.isPollDue.Load() && len(l.members) > 1 {
		l.pollMembers()
	}
	if l.needsMaintenance.Load() {
		l.maintain()
	}
	if l.hasFeedback.Load() || l.hasBacklog.Load() || l.stripe != nil {
		l.Flush()
	}
	if l.isBlocked && l.canSend() {
		l.isBlocked = false
		return transport.NotArmed
	}
	if l.hasFrame() {
		return transport.NotArmed
	}
	for _, m := range l.members {
		if !l.armMember(m) {
			l.isPollDue.Store(true)
			return transport.NotArmed
		}
	}
	return transport.ArmedForRead
}

func (l *Link) armMember(m *member) bool {
	if m.hasHead {
		return false
	}
	result := m.link.Arm()
	if result == transport.NotArmed || !m.isWatched {
		return result != transport.NotArmed
	}
	if err := l.env.getDescriptors().Watch(&m.capabilities, result); err != nil {
		l.fail(err)
		return false
	}
	return true
}

// Disarm implements transport.Link. The event may be any member's.
func (l *Link) Disarm(signaled bool) {
	for _, m := range l.members {
		m.link.Disarm(signaled)
	}
	if signaled && len(l.members) > 1 {
		l.isPollDue.Store(true)
	}
}

// RingDoorbell does nothing, as on every network.
func (*Link) RingDoorbell() {}

// Close implements transport.Link.
func (l *Link) Close() (err error) {
	l.closeMailbox()
	l.env.forget(l)
	for _, m := range slices.Concat(l.members, l.closing) {
		l.unwatchMember(m)
		err = errors.Join(err, m.link.Close())
	}
	l.shared.extraMembers.Add(-int64(l.extraCount))
	l.releaseBlocks(len(l.log))
	l.addReorderBytes(-int(l.reorderBytes.Load()))
	return err
}

// fail ends the link. Frames that are in order are still delivered.
func (l *Link) fail(cause error) {
	if l.err == nil {
		l.err = cause
	}
}
