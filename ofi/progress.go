package ofi

import (
	"runtime"
	"time"

	"github.com/weft/weft/internal/list"
	"github.com/weft/weft/internal/poller"
)

const (
	// fastTick is the interval of polls where nothing else would cause one.
	fastTick = time.Millisecond
	// slowTick is the interval where a caller should be polling, or the provider's descriptor may miss an event.
	slowTick = 20 * time.Millisecond
)

// progressLoop is a goroutine that polls while either end of any link has not reported that it is idle. Most providers
// send, retransmit and serve RMA only during a poll, and the engine makes none while it sleeps or runs a handler.
//
// It also sleeps on the completion queues for the engine. Linux nests at most five epoll sets, and the
// descriptor of ofi_rxm is three, so there is no level left for an Interface between it and the engine's poller.
type progressLoop struct {
	// awake holds those links.
	awake list.List[fabricLink]
	// interval is that of the current sleep, or poller.Forever.
	interval time.Duration
	// hasTimedPolls is set if the latest tick found a domain that needs fastTick.
	hasTimedPolls bool
	// lastActivity is when a link last woke, finished an operation, or was polling for packets.
	lastActivity time.Time
	lastTrim     time.Time
	poller       *poller.Poller
	isStopping   bool
	stopped      chan struct{}
}

func (g *progressLoop) start(p *provider) (err error) {
	if g.poller, err = poller.New(); err != nil {
		return err
	}
	for _, d := range p.domains {
		d.hasDescriptor = d.endpoint.Descriptor >= 0 && canNest(d.endpoint.Descriptor)
		if d.hasDescriptor {
			g.poller.AddWakeupSource(d.endpoint.Descriptor)
		}
	}
	g.stopped = make(chan struct{})
	go g.run(p)
	return nil
}

// canNest reports whether fd can be a wake-up source of a poller, which puts it below two epoll sets.
func canNest(fd int) bool {
	for range 2 {
		set, err := poller.NewSet()
		if err != nil {
			return false
		}
		defer set.Close() //nolint:errcheck // it was only a test
		if set.Watch(fd, poller.OnceReadable) != nil {
			return false
		}
		fd = set.Descriptor()
	}
	return true
}

// stop ends the goroutine. It locks p.mu.
func (g *progressLoop) stop(p *provider) error {
	p.mu.Lock()
	g.isStopping = true
	g.wake()
	p.mu.Unlock()
	<-g.stopped
	return g.poller.Close()
}

func (g *progressLoop) wake() {
	g.interval = fastTick
	g.poller.Wake()
}

// watchQueues has the next event of any domain cause a tick, or reports false if one must be polled first.
func (g *progressLoop) watchQueues(p *provider) bool {
	for _, d := range p.domains {
		if d.hasDescriptor && !d.endpoint.TryWait() {
			d.poll()
			return false
		}
		if d.linkCount > 0 && d.needsTimedPolls() && !g.hasTimedPolls && !g.awake.Empty() {
			g.wake()
		}
	}
	g.poller.EnableWakeup()
	return true
}

func (g *progressLoop) add(l *fabricLink) {
	g.lastActivity = time.Now()
	if l.awakeNode.Item == nil {
		l.awakeNode.Item = l
		g.awake.PushBack(&l.awakeNode)
	}
	if g.interval != fastTick {
		g.wake()
	}
}

func (g *progressLoop) remove(l *fabricLink) {
	if l.awakeNode.Item != nil {
		g.awake.Remove(&l.awakeNode)
		l.awakeNode.Item = nil
	}
}

func (g *progressLoop) run(p *provider) {
	defer close(g.stopped)
	p.mu.Lock()
	defer p.mu.Unlock()
	for !g.isStopping {
		g.interval = g.tick(p, time.Now())
		timeout := g.interval
		if p.events.isAsleep && !p.events.hasRung && !g.watchQueues(p) {
			timeout = 0
		}
		p.mu.Unlock()
		if timeout == 0 {
			runtime.Gosched()
		} else {
			g.poller.Sleep(timeout)
		}
		p.mu.Lock()
	}
}

// tick polls, and returns the time until the next tick, which is poller.Forever if all links are idle.
func (g *progressLoop) tick(p *provider, now time.Time) time.Duration {
	// This also keeps add from causing a second tick.
	g.interval = fastTick
	interval := longIdleTimeout
	for _, d := range p.domains {
		interval = min(interval, d.pollOnTick())
	}
	g.hasTimedPolls = interval == fastTick
	p.events.readControls()
	for l := range g.awake.All {
		interval = min(interval, g.serveLink(l, now))
	}
	if g.awake.Empty() || now.Sub(g.lastTrim) > longIdleTimeout {
		g.freeMemory(p, now)
	}
	switch {
	case g.awake.Empty():
		return poller.Forever
	case now.Sub(g.lastActivity) > time.Second:
		// The peers that have yet to report are stopped.
		return max(interval, idleTimeout)
	}
	return interval
}

// freeMemory frees the buffers that have not been used since the last call, or all unused ones if every link is idle.
func (g *progressLoop) freeMemory(p *provider, now time.Time) {
	g.lastTrim = now
	p.expireRetained(now)
	for _, d := range p.domains {
		for _, pool := range d.listPools() {
			pool.trim(g.awake.Empty())
		}
	}
}

// pollOnTick polls unless the engine does, and returns how soon the domain needs another tick.
func (d *domain) pollOnTick() time.Duration {
	isAsleep := d.provider.events.isAsleep
	hasOtherPoller := d.wasPolled && !isAsleep
	d.reader.isPollDue = true
	// A domain with no link still has the ends of its connections to handle, and its descriptor is readable until then.
	if !hasOtherPoller {
		d.pollUntilIdle(1)
	}
	d.wasPolled = false
	switch {
	case d.linkCount == 0:
	case !hasOtherPoller && d.needsTimedPolls():
		return fastTick
	case !isAsleep || !d.hasReliableDescriptor():
		return slowTick
	}
	return longIdleTimeout
}

// serveLink returns how soon the link needs another tick.
func (g *progressLoop) serveLink(l *fabricLink, now time.Time) time.Duration {
	c := &l.control
	if count := l.sender.acknowledged + l.rma.completedCount; c.isPolling || count != l.progressCount {
		g.lastActivity, l.progressCount = now, count
	}
	interval := l.checkIdle(now)
	switch {
	case l.isClosed() && (l.err != nil || c.hasPeerClosed || now.After(l.lingerDeadline)):
		_ = l.free() // Close has returned already
	case l.isClosed():
		// The engine may have gone, and then nobody else reads the control connection.
		return min(interval, slowTick)
	case l.err != nil || !c.isPolling && !c.isPeerPolling:
		g.remove(l)
	}
	return interval
}
