package multipath

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/internal/transport/transporttest"
	"github.com/weft/weft/internal/wire"
)

// getPayload returns random bytes, from which each message takes a different part.
var getPayload = sync.OnceValue(func() []byte {
	payload := make([]byte, 8<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(payload)
	return payload
})

// message is one Short frame, or Data frames. Its word is unique.
type message struct {
	kind wire.Kind
	word uint64
	rest []byte
}

// end is the environment and the user of a Link. Like the engine, it polls an armed link only after an event.
type end struct {
	transport.Interface
	t       *testing.T
	network *network
	link    *Link
	lock    transporttest.SendLock

	isArmed, isSignaled, isStopped, isClosed bool
	// tickAt is zero if no tick is scheduled.
	tickAt  time.Duration
	started []func()
	// unsent has this end's messages, and expected the peer's.
	unsent, expected []*message
	sentCount        uint64
	receivedBytes    int
	// rmaResults has the error of each operation that has completed, by context.
	rmaResults map[uint64]error
	downPaths  []int
	err        error
}

func (e *end) readClock() time.Duration               { return e.network.now }
func (e *end) scheduleTick(*Link)                     { e.tickAt = e.network.now + tickPeriod }
func (e *end) signal(*Link)                           { e.isSignaled = true }
func (e *end) start(run func())                       { e.started = append(e.started, run) }
func (*end) forget(*Link)                             {}
func (*end) getDescriptors() *transport.DescriptorSet { return nil }

// newNetwork returns a network with a path for each rate, in KiB for each step. Call open next.
func newNetwork(seed uint64, rates ...int) *network {
	n := &network{random: rand.New(rand.NewPCG(seed, 1)), chunkSize: 256 << 10, hasBuffers: true}
	for _, rate := range rates {
		n.paths = append(n.paths, &mockPath{rate: rate << 10})
	}
	return n
}

// open links the ends by the first path. configure, if not nil, may change each end's options.
func (n *network) open(t *testing.T, configure func(*Options)) (dialer, listener *end) {
	for side := range n.ends {
		n.ends[side] = &end{t: t, network: n, rmaResults: map[uint64]error{}}
	}
	var first [2]transport.Link
	first[0], first[1] = n.connect(0, 0)
	for side, e := range n.ends {
		options := Options{IsDialer: side == 0, PathCount: len(n.paths), MaxConnections: 1, KeepAlive: testKeepAlive}
		options.Dial = func(_ context.Context, path int, id uint64, onConnected func()) (transport.Link, error) {
			return n.dial(side, path, id, onConnected)
		}
		options.OnPathDown = func(path int, _ error) { e.downPaths = append(e.downPaths, path) }
		if configure != nil {
			configure(&options)
		}
		e.link = newLink(e, &n.shared, -1, first[side], options)
		if err := e.link.SetOwner(&e.lock); err != nil {
			t.Fatal(err)
		}
	}
	t.Cleanup(n.checkRelease)
	return n.ends[0], n.ends[1]
}

func (n *network) dial(side, path int, id uint64, onConnected func()) (transport.Link, error) {
	n.dialCount++
	peer := n.ends[1-side]
	if n.paths[path].isDown || n.ends[side].isClosed {
		return nil, errors.New("no route to host")
	}
	onConnected()
	if peer.isClosed {
		return nil, transport.ErrDeclined
	}
	local, remote := n.connect(path, side)
	peer.link.postResult(dialResult{member: newMember(remote, id, path)})
	return local, nil
}

func (n *network) checkRelease() {
	for _, e := range n.ends {
		e.close()
	}
	t := n.ends[0].t
	if retained, members := n.shared.pool.retainedBytes.Load(), n.shared.extraMembers.Load(); retained != 0 || members != 0 {
		t.Errorf("after Close, %d bytes are retained and %d members are counted", retained, members)
	}
	if size := n.shared.reorderBytes.Load(); size != 0 {
		t.Errorf("after Close, %d bytes of reorder buffers are counted", size)
	}
	for _, p := range n.paths {
		if slices.ContainsFunc(p.links, func(l *mockLink) bool { return !l.isClosed }) {
			t.Error("a member is open after Close")
		}
	}
}

func (e *end) close() {
	if !e.isClosed {
		e.isClosed = true
		_ = e.link.Close() // a mock cannot fail
	}
}

func (e *end) getPeer() *end { return e.network.ends[1-slices.Index(e.network.ends[:], e)] }

// post queues a message of size bytes.
func (e *end) post(size int) {
	e.sentCount++
	m := message{kind: wire.Short, word: e.sentCount, rest: getPayload()[e.sentCount*37%4096:][:size]}
	if size > wire.MaxInline {
		m.kind = wire.Data
	}
	e.unsent, e.getPeer().expected = append(e.unsent, new(m)), append(e.getPeer().expected, new(m))
	e.isArmed = false
}

func (e *end) runStep() {
	if e.isStopped || e.isClosed {
		return
	}
	if len(e.started) > 0 && e.network.random.IntN(3) == 0 {
		run := e.started[0]
		e.started = e.started[1:]
		run()
	}
	if e.tickAt != 0 && e.network.now >= e.tickAt {
		e.tickAt = 0
		e.link.onTimer()
	}
	hasEvent := e.isSignaled || slices.ContainsFunc(e.link.members, func(m *member) bool { return getMock(m).hasEvent() })
	if e.isArmed && !hasEvent || e.err != nil {
		return
	}
	e.isSignaled = false
	e.link.Disarm(hasEvent)
	for range 100 {
		e.receive()
		e.lock.Lock()
		e.send()
		e.isArmed = e.link.Arm() != transport.NotArmed
		e.lock.Unlock()
		if e.isArmed || e.err != nil {
			return
		}
		e.link.Disarm(false)
	}
	e.t.Fatalf("at %v, a link can neither make progress nor be armed", e.network.now)
}

func (e *end) send() {
	for len(e.unsent) > 0 {
		m := e.unsent[0]
		size := min(len(m.rest), e.link.Capabilities().MaxChunkSize)
		h := wire.Header{Meta: uint64(m.kind), Word: m.word}
		if size < len(m.rest) {
			h.Meta |= wire.More
		}
		if e.link.Send(h, m.rest[:size]) == transport.WouldBlock {
			break
		}
		m.rest = m.rest[size:]
		if len(m.rest) == 0 {
			e.unsent = e.unsent[1:]
		}
	}
	e.link.Flush()
}

var fillBuffer [64 << 10]byte

func (e *end) receive() {
	for {
		h, body := e.link.Next()
		switch h.Kind() {
		case wire.None:
			return
		case wire.LinkFailed:
			e.err = e.link.Err()
			return
		case wire.RMACompletion:
			e.pollRMA()
			continue
		}
		if h.Kind() != wire.Data || len(body) > 0 {
			e.check(h, body)
		}
		if h.Kind() == wire.Data && e.network.random.IntN(2) == 0 {
			if size := e.link.Fill(fillBuffer[:]); size > 0 {
				e.check(h.WithSize(size), fillBuffer[:size])
			}
		}
	}
}

func (e *end) check(h wire.Header, body []byte) {
	if len(e.expected) == 0 {
		e.t.Fatalf("at %v, got the unexpected frame %+v", e.network.now, h)
	}
	m := e.expected[0]
	if h.Kind() != m.kind || h.Word != m.word || h.Size() != len(body) || !bytes.HasPrefix(m.rest, body) ||
		m.kind == wire.Short && len(body) != len(m.rest) {
		e.t.Fatalf("at %v, got %+v with %d bytes, expected the last %d of message %d", e.network.now, h, len(body), len(m.rest), m.word)
	}
	e.receivedBytes += len(body)
	m.rest = m.rest[len(body):]
	if len(m.rest) == 0 {
		e.expected = e.expected[1:]
	}
}

func (e *end) pollRMA() {
	for context, err := e.link.rma.PollRMA(); context != 0; context, err = e.link.rma.PollRMA() {
		if _, isRepeated := e.rmaResults[context]; isRepeated {
			e.t.Fatalf("operation %d completed twice", context)
		}
		e.rmaResults[context] = err
	}
}

func (n *network) runStep() {
	n.now += step
	for _, p := range n.paths {
		p.advance()
	}
	for _, e := range n.ends {
		e.runStep()
	}
}

func (n *network) runFor(duration time.Duration) {
	for range duration / step {
		n.runStep()
	}
}

// runUntil returns how long it took until done returned true.
func (n *network) runUntil(timeout time.Duration, done func() bool) time.Duration {
	t, start := n.ends[0].t, n.now
	t.Helper()
	for ; !done(); n.runStep() {
		if n.now-start > timeout {
			t.Fatalf("the condition is false after %v; the links' errors are %v and %v", timeout, n.ends[0].err, n.ends[1].err)
		}
	}
	return n.now - start
}

func (n *network) isDelivered() bool { return len(n.ends[0].expected)+len(n.ends[1].expected) == 0 }

func (n *network) isIdle() bool {
	return !slices.ContainsFunc(n.ends[:], func(e *end) bool { return e.tickAt != 0 || e.isSignaled || !e.isArmed || len(e.started) > 0 })
}

// stream sends long messages for duration, and returns the KiB that have arrived for each step.
func (e *end) stream(duration time.Duration) float64 {
	before := e.getPeer().receivedBytes
	for range duration / step {
		for len(e.unsent) < 4 {
			e.post(1 << 20)
		}
		e.network.runStep()
	}
	return float64(e.getPeer().receivedBytes-before) / 1024 / float64(duration/step)
}

// openAllPaths has e stream until each path has a healthy member.
func (e *end) openAllPaths() {
	for range 100 {
		if e.stream(tickPeriod); countMembers(e.link.members, (*member).isHealthy) >= len(e.network.paths) {
			return
		}
	}
	e.t.Fatalf("%d members are open on %d paths", len(e.link.members), len(e.network.paths))
}
