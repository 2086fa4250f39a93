//go:build !race

package simulator

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"syscall"
	"time"

	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/internal/wire"
)

type frame struct {
	header wire.Header
	body   []byte
}

// pipe is one direction of a connection.
type pipe struct {
	w              *world
	writer, reader *simulatedLink
	slowdown       float64
	// frames[:arrived] can be read. All of frames take used bytes of capacity.
	frames         []frame
	arrived        int
	used, capacity int
	// closed is set when the writer has closed, and eof when the reader can see that.
	closed, eof bool
	// stalled stops delivery, as if the writer's process had been stopped.
	stalled bool
	// extension is what the reader has granted to the writer's windows, less what that has released.
	extension uint64
}

func (p *pipe) inFlight() bool {
	return !p.stalled && (p.arrived < len(p.frames) || p.closed && !p.eof)
}

func (p *pipe) hasUnreadFrames() bool { return len(p.frames) > 0 && !p.reader.out.closed }

func (p *pipe) isExtended() bool { return p.extension != 0 && !p.closed && !p.reader.out.closed }

func (p *pipe) deliver() {
	if waiting := len(p.frames) - p.arrived; waiting > 0 {
		p.arrived += 1 + p.w.rng.IntN(waiting)
		p.reader.wakeIfArmed(&p.reader.readerWakeup)
	} else {
		p.eof = true
	}
}

// simulatedLink implements transport.Link, and behaves like a shared-memory ring or a socket.
type simulatedLink struct {
	capabilities transport.Capabilities
	rank         *rank
	in, out      *pipe
	rng          *rand.Rand
	// buffered holds the frames that a socket has accepted but not written.
	buffered []frame
	blocked  bool
	// On a ring, the peer rings the doorbell if a wakeup flag is set, and EOF is seen only after a signal.
	readerWakeup, writerWakeup, doorbellPending, sawEOF bool
}

func (w *world) connect(a, b *rank) (*simulatedLink, *simulatedLink) {
	isRing := a == b || w.isOneIn(2)
	capabilities := transport.Capabilities{Transport: "simulated",
		AlwaysWatched: isRing, CheapPoll: isRing, SameHost: isRing, MayBeOvertaken: isRing,
		MaxChunkSize: pick(w, 4<<10, 16<<10), InitialWindow: pick(w, 96<<10, 256<<10)}
	newEnd := func(r *rank) *simulatedLink {
		l := &simulatedLink{capabilities: capabilities, rank: r, rng: rand.New(rand.NewPCG(w.rng.Uint64(), 0))}
		l.capabilities.Descriptor = w.newID()
		if !isRing {
			l.capabilities.RoundTripTime = pick(w, 0, 60*time.Microsecond, 20*time.Millisecond)
		}
		l.out = &pipe{w: w, writer: l, slowdown: pick(w, 1.0, 1, 30), capacity: pick(w, 20<<10, 200<<10), closed: r.killed}
		w.pipes = append(w.pipes, l.out)
		r.links[l.capabilities.Descriptor] = l
		return l
	}
	local := newEnd(a)
	remote := local
	if a != b {
		remote = newEnd(b)
	}
	local.in, remote.in, local.out.reader, remote.out.reader = remote.out, local.out, remote, local
	return local, remote
}

// dial simulates a handshake, and yields between its steps.
func (r *rank) dial(ctx context.Context, to int, pending transport.PendingDial) (transport.Link, error) {
	w := r.w
	yield := func() { w.park(&yieldPoint{rank: r, id: -1 - to}) }
	yield()
	peer := w.ranks[to]
	if to >= w.firstSize && !r.newcomerAddresses[to] {
		return nil, errors.New("the address is unknown")
	}
	if peer.engine == nil {
		w.park(&yieldPoint{rank: r, id: -1 - to, ready: func() bool { return peer.engine != nil || peer.killed || ctx.Err() != nil }})
	}
	r.waitWhileFirewalled(ctx, peer, pending)
	switch {
	case ctx.Err() != nil:
		return nil, ctx.Err()
	case r.killed || peer.killed || peer.closed:
		return nil, syscall.ECONNREFUSED
	case peer == r:
		loop, _ := w.connect(r, r)
		return loop, nil
	case !pending.Commit():
		return nil, transport.ErrDeclined
	}
	yield()
	switch {
	case r.killed || peer.killed || peer.closed:
		return nil, syscall.ECONNRESET
	case !peer.engine.AdmitPeer(r.index):
		yield()
		return nil, transport.ErrDeclined
	}
	yield()
	if r.killed || ctx.Err() != nil {
		peer.engine.AttachLink(r.index, nil)
		return nil, syscall.ECONNRESET
	}
	local, remote := w.addNICs(w.connect(r, peer))
	peer.engine.AttachLink(r.index, remote)
	yield()
	return local, nil
}

// disconnect ends a link as the failure of its process would. A socket loses some of what it had written.
func (l *simulatedLink) disconnect() {
	if p := l.out; !p.closed && !l.capabilities.SameHost {
		p.frames = p.frames[:p.arrived+l.rng.IntN(len(p.frames)-p.arrived+1)]
	}
	l.out.closed = true
}

func (l *simulatedLink) wakeIfArmed(flag *bool) {
	if *flag {
		*flag, l.doorbellPending = false, true
	}
}

func (l *simulatedLink) isFull() bool { return l.out.used >= l.out.capacity && !l.in.eof }

func (l *simulatedLink) Capabilities() transport.Capabilities { return l.capabilities }

func (l *simulatedLink) Send(h wire.Header, body []byte) transport.SendResult {
	if l.isFull() {
		l.blocked = true
		return transport.WouldBlock
	}
	switch h.Kind() {
	case wire.Suspend:
		l.rank.suspendCount++
	case wire.WindowGrant:
		l.in.extension += h.Word
	case wire.WindowRelease:
		l.out.extension -= h.Word
	}
	l.out.used += wire.HeaderSize + len(body)
	l.buffered = append(l.buffered, frame{h.WithSize(len(body)), bytes.Clone(body)})
	if !l.capabilities.SameHost && l.rng.IntN(2) == 0 {
		return transport.Buffered
	}
	l.Flush()
	return transport.Sent
}

func (l *simulatedLink) Flush() bool {
	if !l.out.closed {
		l.out.frames = append(l.out.frames, l.buffered...)
	}
	l.buffered = l.buffered[:0]
	return true
}

func (l *simulatedLink) Next() (wire.Header, []byte) {
	p := l.in
	if p.arrived == 0 {
		if l.isDisconnected() {
			return wire.Header{Meta: uint64(wire.LinkFailed)}, nil
		}
		return wire.Header{}, nil
	}
	f := p.frames[0]
	if f.header.Kind() == wire.Data && !l.capabilities.SameHost && len(f.body) > 1 && l.rng.IntN(3) == 0 {
		n := 1 + l.rng.IntN(len(f.body)-1)
		p.frames[0].body, f.body = f.body[n:], f.body[:n]
	} else {
		p.frames = slices.Delete(p.frames, 0, 1)
		p.arrived--
		p.used -= wire.HeaderSize
	}
	p.used -= len(f.body)
	if !p.writer.isFull() {
		p.writer.wakeIfArmed(&p.writer.writerWakeup)
	}
	// The high bits of a word can identify a goroutine, which differs in a replay.
	l.rank.w.logEvent("rank %d reads a frame of kind %d, channel %d, word %#x and %d bytes from rank %d",
		l.rank.index, f.header.Kind(), f.header.Channel(), uint16(f.header.Word), len(f.body), p.writer.rank.index)
	return f.header.WithSize(len(f.body)), f.body
}

func (l *simulatedLink) isDisconnected() bool {
	return l.in.eof && (l.sawEOF || !l.capabilities.SameHost)
}

func (l *simulatedLink) SetOwner(transport.Owner) error { return nil }

func (l *simulatedLink) Receive() bool { return l.in.arrived > 0 || l.isDisconnected() }

func (l *simulatedLink) Fill([]byte) int { return 0 }

func (l *simulatedLink) Err() error {
	if l.isDisconnected() {
		return transport.ErrDisconnected
	}
	return nil
}

func (l *simulatedLink) Arm() transport.ArmResult {
	switch {
	case l.in.arrived > 0 || l.isDisconnected():
		return transport.NotArmed
	case l.blocked && !l.isFull():
		l.blocked = false
		return transport.NotArmed
	}
	l.readerWakeup, l.writerWakeup = true, l.blocked
	if !l.capabilities.SameHost && (l.blocked || len(l.buffered) > 0) {
		return transport.ArmedForReadWrite
	}
	if l.capabilities.SameHost && l.rng.IntN(2) == 0 {
		return transport.ArmedUnfenced
	}
	return transport.ArmedForRead
}

func (l *simulatedLink) Disarm(signaled bool) {
	l.readerWakeup, l.writerWakeup = false, false
	if signaled {
		l.doorbellPending, l.sawEOF = false, l.in.eof
	}
}

func (l *simulatedLink) RingDoorbell() { l.out.reader.doorbellPending = true }

func (l *simulatedLink) Close() error {
	l.out.closed = true
	return nil
}
