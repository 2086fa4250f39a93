package engine

import (
	"slices"
	"sync/atomic"

	"github.com/weft/weft/internal/ordered"
	"github.com/weft/weft/internal/transport"
)

// A link is either active, and polled in every progress iteration, or armed, and found through its transport.Interface.
const (
	// minActiveLinks may stay active however idle they are.
	minActiveLinks = 2
	// The idle iterations after which a link is armed: many if a poll reads memory, few if it is a system call.
	memoryIdleIterations = 512
	socketIdleIterations = 4
	// Iterations take longer the more links are active, so memoryIdleIterations shrinks with each activeLinkScale.
	activeLinkScale = 32
	// An oversubscribed collective polls other sockets than the expected one only once in collectivePollInterval
	// iterations, and so arms them later. A barrier of 8 ranks on TCP is 1.3 times faster for it.
	collectivePollInterval, collectiveIdleIterations = 16, 256
)

// linkSet holds the connections that have links.
type linkSet struct {
	active []*conn
	// sending holds the connections that have frames to send.
	sending  []*conn
	buffered bufferedLinks
	// iteration counts progress iterations. pollIndex is that of the active link that was polled last.
	iteration, pollIndex int
	// needsFlush is set when a link has buffered a frame that must leave in this iteration.
	needsFlush bool
	// hasBlockedSenders is set when a flush leaves goroutines parked whose frames could leave.
	hasBlockedSenders bool
	// byDescriptor holds every connection that has a link.
	byDescriptor map[int]*conn
	// interfaces is copied on write. It starts with descriptors, which has the links that have no interface of their own.
	interfaces  atomic.Pointer[[]transport.Interface]
	descriptors *transport.DescriptorSet
	// ready is the buffer of pollInterfaces.
	ready  []transport.Owner
	ticker *ticker
}

func (s *linkSet) init(t *ticker) {
	s.byDescriptor, s.descriptors, s.ticker = map[int]*conn{}, transport.NewDescriptorSet(t.poller), t
	s.resetInterfaces()
}

// resetInterfaces removes the transports' own interfaces, which must not be polled once they are closed. No link may be attached.
func (s *linkSet) resetInterfaces() { s.interfaces.Store(&[]transport.Interface{s.descriptors}) }

// attach adds the new link of c. detach must follow, even after an error.
func (s *linkSet) attach(c *conn) error {
	s.byDescriptor[c.caps.Descriptor] = c
	if err := c.link.SetOwner(c); err != nil {
		return err
	}
	if c.caps.Interface == nil {
		return s.descriptors.Add(&c.caps, c)
	}
	s.addInterface(c.caps.Interface)
	for _, i := range c.caps.MemberInterfaces {
		s.addInterface(i)
	}
	return nil
}

func (s *linkSet) addInterface(i transport.Interface) {
	if known := *s.interfaces.Load(); !slices.Contains(known, i) {
		s.interfaces.Store(new(append(slices.Clone(known), i)))
		s.ticker.poller.AddWakeupSource(i.Descriptor())
	}
}

// detach removes the link of c before it is closed.
func (s *linkSet) detach(c *conn) {
	s.remove(c)
	delete(s.byDescriptor, c.caps.Descriptor)
	if c.caps.Interface == nil {
		s.descriptors.Remove(&c.caps)
	}
}

// next returns the active links in round-robin order. There must be one.
func (s *linkSet) next() *conn {
	s.pollIndex++
	if s.pollIndex >= len(s.active) {
		s.pollIndex = 0
	}
	return s.active[s.pollIndex]
}

func (s *linkSet) markReceived(c *conn) {
	c.lastActiveIteration = s.iteration
	ordered.StoreRelease(&c.awaitsResponse, 0)
}

func (s *linkSet) hasUnsentFrames() bool { return len(s.sending)+len(s.buffered.conns) > 0 }

// markPendingSends has the next iteration send what c has queued.
func (s *linkSet) markPendingSends(c *conn) {
	if !c.hasPendingSends {
		c.hasPendingSends = true
		s.sending = append(s.sending, c)
		s.ticker.resume()
	}
	s.activate(c)
}

// scheduleFlush is markPendingSends for frames that must leave in this iteration.
func (s *linkSet) scheduleFlush(c *conn) {
	s.needsFlush = true
	s.markPendingSends(c)
}

// markUnflushed is scheduleFlush for frames that the link has buffered.
func (s *linkSet) markUnflushed(c *conn) {
	c.isUnflushed = true
	s.scheduleFlush(c)
}

func (s *linkSet) activate(c *conn) {
	if !c.active && c.link != nil {
		s.disarm(c, false)
	}
}

// disarm makes a link active. signaled says that its interface has reported an event.
func (s *linkSet) disarm(c *conn, signaled bool) {
	if c.caps.Buffers == nil {
		c.lockHalves()
		defer c.unlockHalves()
	}
	c.link.Disarm(signaled)
	c.lastActiveIteration = s.iteration
	if !c.active {
		c.active = true
		s.active = append(s.active, c)
		s.ticker.resume()
	}
}

// remove takes c out of the active links.
func (s *linkSet) remove(c *conn) {
	if c.active {
		c.active = false
		i := slices.Index(s.active, c)
		s.active = slices.Delete(s.active, i, i+1)
	}
}

// hasReady reports whether scanArmed is known to find a link. It needs no lock, and makes no system call.
// Such a link ends no Sleep unless armAllLinks has succeeded since any link was last active.
func (s *linkSet) hasReady() bool {
	return slices.ContainsFunc((*s.interfaces.Load())[1:], transport.Interface.HasReady)
}

func (s *linkSet) hasArmed() bool { return len(s.byDescriptor) > len(s.active) }

// scanArmed activates the armed links that have frames, and reports whether there were any.
// On shared memory it makes no system call.
func (s *linkSet) scanArmed() bool { return (s.hasArmed() || s.hasReady()) && s.pollInterfaces(false) }

// scan is scanArmed, and also finds doorbells and peer failures. It must follow a Sleep that ended early.
func (s *linkSet) scan() bool { return s.pollInterfaces(true) }

func (s *linkSet) pollInterfaces(checkDescriptors bool) bool {
	s.ready = s.ready[:0]
	for _, i := range *s.interfaces.Load() {
		s.ready = i.Poll(s.ready, checkDescriptors)
	}
	for _, owner := range s.ready {
		s.disarm(owner.(*conn), true)
	}
	clear(s.ready)
	return len(s.ready) > 0
}

// armInterfaces follows the arming of every link. It reports false if one has had an event since, and is active again.
func (s *linkSet) armInterfaces() bool {
	for _, i := range *s.interfaces.Load() {
		if !i.Arm() {
			s.scanArmed()
			return false
		}
	}
	return true
}

// shouldSkipPoll reports whether an oversubscribed rank should save the system call that it costs to poll c.
func (s *linkSet) shouldSkipPoll(c *conn, wait *waitCondition) bool {
	return wait.isCollectiveStep() && c != wait.expectedConn && !c.caps.CheapPoll &&
		s.iteration%collectivePollInterval != 0 && !c.hasPendingSends && c.pending.len()+c.incoming.len() == 0
}

// wakeAwaitedPeers wakes the peers that owe a response. One that is computing would
// answer only at its next tick: a get from such a peer takes 60 µs in place of 1.6 ms.
func (s *linkSet) wakeAwaitedPeers() {
	for _, c := range s.active {
		if ordered.LoadAcquire(&c.awaitsResponse) != 0 {
			ordered.StoreRelease(&c.awaitsResponse, 0)
			c.link.RingDoorbell()
		}
	}
}

// armLink arms the link of c, or reports false if it has work and so stays active.
func (e *Engine) armLink(c *conn) bool {
	if c.isBuffered || c.hasBusyHalf() || !c.sendMu.tryLock() {
		return false
	}
	result := c.link.Arm()
	if result == transport.NotArmed {
		c.link.Disarm(false)
	}
	c.sendMu.unlock()
	if result == transport.NotArmed {
		return false
	}
	if result == transport.ArmedUnfenced {
		e.ticker.scheduleRearm(c)
	}
	if c.caps.Interface == nil {
		if err := e.links.descriptors.Watch(&c.caps, result); err != nil {
			e.failConnection(c, err)
			return false
		}
	}
	e.links.remove(c)
	return true
}

func (e *Engine) armLinkIfIdle(c *conn, wait *waitCondition) {
	idleThreshold := socketIdleIterations
	if c.caps.CheapPoll {
		idleThreshold = memoryIdleIterations / (1 + len(e.links.active)/activeLinkScale)
	} else if e.config.Oversubscribed && wait.isCollectiveStep() {
		idleThreshold = collectiveIdleIterations
	}
	if !c.active || c.hasPendingSends || e.links.iteration-c.lastActiveIteration <= idleThreshold {
		return
	}
	if e.armLink(c) {
		e.links.pollIndex-- // The next link has moved to the index of c.
	}
}

// armAllLinks lets the background goroutine wake for the next event. It reports false if there is work to do first.
func (e *Engine) armAllLinks() bool {
	if e.handlers.running || e.shutdown.stopErr != nil {
		// The goroutine that runs the handler hands off progress when it returns.
		return true
	}
	e.links.scheduleBufferedFlush()
	if e.yieldToBusyHalf() || e.flushAll(keepLock) || e.inbound.hasDeferredWork {
		return false
	}
	for len(e.links.active) > 0 {
		if !e.armLink(e.links.active[len(e.links.active)-1]) {
			return false
		}
	}
	if !e.links.armInterfaces() {
		return false
	}
	e.waiters.startSweep()
	e.ticker.poller.EnableWakeup()
	return true
}
