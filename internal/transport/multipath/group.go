package multipath

import (
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weft/weft/internal/poller"
	"github.com/weft/weft/internal/socketpair"
	"github.com/weft/weft/internal/transport"
)

// linksPerTickPeriod is how many links tick at tickPeriod. With more, the period grows, so that probes cost no more.
const linksPerTickPeriod = 64

// Group has the links of one endpoint. It is their transport.Interface, and their clock and timer.
type Group struct {
	resources
	events      *poller.Set
	descriptors *transport.DescriptorSet
	// A byte sent on wakeup[1] makes events readable.
	wakeup     [2]int
	origin     time.Time
	goroutines sync.WaitGroup
	hasReady   atomic.Bool

	mu sync.Mutex
	// tokens has every open link, and links the inverse.
	tokens map[*Link]uint64
	links  map[uint64]*Link
	lastID int
	// ready has the links to report, and ticking those that wait for timer.
	ready, ticking []*Link
	timer          *time.Timer
	tickDelay      time.Duration
}

// NewGroup returns a group with no links.
func NewGroup() (*Group, error) {
	events, err := poller.NewSet()
	if err != nil {
		return nil, err
	}
	g := &Group{events: events, descriptors: transport.NewDescriptorSet(events), origin: time.Now(), tickDelay: tickPeriod}
	g.tokens, g.links = map[*Link]uint64{}, map[uint64]*Link{}
	g.wakeup, err = socketpair.New(unix.SOCK_STREAM)
	if err != nil {
		return nil, errors.Join(err, events.Close())
	}
	g.timer = time.AfterFunc(time.Hour, g.onTimer)
	g.timer.Stop()
	if err := events.Watch(g.wakeup[0], poller.WhileReadable); err != nil {
		return nil, errors.Join(err, g.Close())
	}
	return g, nil
}

// Bond returns a link that owns first as its only member. Find returns it for token until it is closed.
func (g *Group) Bond(first transport.Link, token uint64, options Options) *Link {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.lastID--
	l := newLink(g, &g.resources, g.lastID, first, options)
	g.tokens[l], g.links[token] = token, l
	return l
}

// Find returns the open link with a token, or nil.
func (g *Group) Find(token uint64) *Link {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.links[token]
}

// Close frees the group, once every link has been closed.
func (g *Group) Close() error {
	g.timer.Stop()
	g.goroutines.Wait()
	return errors.Join(g.events.Close(), unix.Close(g.wakeup[0]), unix.Close(g.wakeup[1]))
}

// Poll implements transport.Interface.
func (g *Group) Poll(owners []transport.Owner, checkDescriptor bool) []transport.Owner {
	// The set has no owner for the wakeup socket.
	start := len(owners)
	owners = g.descriptors.Poll(owners, checkDescriptor)
	owners = owners[:start+len(slices.DeleteFunc(owners[start:], func(owner transport.Owner) bool { return owner == nil }))]
	if !g.hasReady.Load() {
		return owners
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	g.hasReady.Store(false)
	_, _ = unix.Read(g.wakeup[0], make([]byte, 1)) // signal has written it
	for _, l := range g.ready {
		// A link that has no owner yet is polled before it is armed.
		if l.owner != nil {
			owners = append(owners, l.owner)
		}
	}
	g.ready = slices.Delete(g.ready, 0, len(g.ready))
	return owners
}

// HasReady implements transport.Interface.
func (g *Group) HasReady() bool { return g.hasReady.Load() }

// Arm implements transport.Interface.
func (*Group) Arm() bool { return true }

// Descriptor implements transport.Interface.
func (g *Group) Descriptor() int { return g.events.Descriptor() }

func (g *Group) readClock() time.Duration                 { return time.Since(g.origin) }
func (g *Group) start(run func())                         { g.goroutines.Go(run) }
func (g *Group) getDescriptors() *transport.DescriptorSet { return g.descriptors }

func (g *Group) signal(l *Link) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if _, isOpen := g.tokens[l]; !isOpen {
		return
	}
	g.ready = append(g.ready, l)
	if !g.hasReady.Swap(true) {
		_, _ = unix.Write(g.wakeup[1], []byte{0}) // the socket is empty
	}
}

func (g *Group) scheduleTick(l *Link) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.ticking = append(g.ticking, l)
	if len(g.ticking) == 1 {
		g.timer.Reset(g.tickDelay)
	}
}

func (g *Group) onTimer() {
	g.mu.Lock()
	links := g.ticking
	g.ticking = nil
	g.tickDelay = tickPeriod * time.Duration(1+len(links)/linksPerTickPeriod)
	g.mu.Unlock()
	for _, l := range links {
		l.onTimer()
	}
}

func (g *Group) forget(l *Link) {
	g.mu.Lock()
	defer g.mu.Unlock()
	delete(g.links, g.tokens[l])
	delete(g.tokens, l)
	g.ready = slices.DeleteFunc(g.ready, func(other *Link) bool { return other == l })
}
