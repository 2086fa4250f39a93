package engine

import (
	"bytes"
	"context"
	"errors"
	"testing"
	"time"

	"github.com/weft/weft/internal/agreement"
	"github.com/weft/weft/internal/arith"
	"github.com/weft/weft/internal/flowcontrol"
	"github.com/weft/weft/internal/memory"
	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/internal/transport/shm"
	"github.com/weft/weft/internal/wire"
)

const (
	fuzzBufferLimit = 1 << 20
	fuzzSegment     = 2 * wire.MaxInline
	fuzzLong        = EagerLimit + 1
	guardByte       = 0xa5
	// stepSize is how many bytes of a recipe make a frame.
	stepSize = 12
)

// edges are the boundary values that a recipe's bytes from 224 up stand for. Smaller bytes stand for themselves, so that ids,
// tags and sizes often agree.
var edges = [32]uint64{
	wire.MaxInline, wire.MaxInline + 1, fuzzSegment - 8, fuzzSegment, fuzzSegment + 1, EagerLimit, fuzzLong, fuzzBufferLimit / 4,
	fuzzBufferLimit / 2, fuzzBufferLimit/2 + 1, 1<<31 - 1, 1 << 31, 1 << 32, 1<<32 + 1, 1 << 40, 1<<63 - 1,
	1 << 63, 1<<63 + 4, 1<<63 + 5, 1<<64 - 8, 1<<64 - 1, 256, 257, 4096,
}

func number(b byte) uint64 {
	if b < 224 {
		return uint64(b)
	}
	return edges[b-224]
}

// recipePeer is a link whose peer sends the frames that a fuzz input, the recipe, describes, and then fails.
type recipePeer struct {
	scriptedPeer
	recipe []byte
	rank   int
	// keys name a segment that may be written, and one that may not.
	keys       [2]uint64
	repeats    uint64
	notReading bool
	body       []byte
	// inspect is called before each frame, with the engine locked.
	inspect func()
}

func (p *recipePeer) Send(wire.Header, []byte) transport.SendResult {
	if p.notReading {
		return transport.WouldBlock
	}
	return transport.Sent
}

// Next reads a step, whose bytes are: kind, channel and flags, aux (2 bytes), word, first, offset, size, length, repeats, route,
// literal. The body is three words, cut or padded to the length, unless literal bytes follow the step.
func (p *recipePeer) Next() (wire.Header, []byte) {
	p.inspect()
	if len(p.recipe) < stepSize {
		return wire.Header{Meta: uint64(wire.LinkFailed)}, nil
	}
	s, rest := p.recipe[:stepSize], p.recipe[stepSize:]
	h := wire.Header{
		Meta:  wire.Meta(wire.Kind(s[0]%byte(wire.RemoteKey+1)+1), 0, uint16(s[2])|uint16(s[3])<<8) | uint64(s[1])<<8,
		Route: wire.Route(uint32(s[10]&3), p.rank^int(s[10]>>2&3)),
		Word:  number(s[4]) + p.repeats,
	}
	p.notReading = s[10] >= 192
	first := number(s[5]) + p.repeats
	if s[5] >= 254 {
		first = p.keys[s[5]-254]
	}
	p.body = wire.RemoteRange{Key: first, Offset: number(s[6]), Size: number(s[7])}.Append(p.body[:0])
	literal := min(int(s[11]), len(rest))
	p.body = append(p.body, rest[:literal]...)
	length := int(min(number(s[8]), wire.MaxBody))
	p.body = append(p.body, make([]byte, max(length-len(p.body), 0))...)[:length]
	p.repeats++
	if p.repeats > min(number(s[9]), 4096)/16 {
		p.recipe, p.repeats = rest[literal:], 0
	}
	return h.WithSize(length), p.body
}

// guarded allocates buffers with guard bytes on both sides.
type guarded [][]byte

func (wait *guarded) buffer(size int) []byte {
	whole := bytes.Repeat([]byte{guardByte}, size+128)
	*wait = append(*wait, whole[:64], whole[64+size:])
	return whole[64:][:size]
}

func (wait guarded) intact() bool {
	for _, guard := range wait {
		if bytes.Count(guard, []byte{guardByte}) != len(guard) {
			return false
		}
	}
	return true
}

// startAllOperations begins each kind of operation with a member. Those with ids get 1, 2 and so on.
func startAllOperations(m *Member, guards *guarded) []Request {
	one, anyone := Source{Team: m.team, Member: m, Mask: AnyTag}, Source{Team: m.team, Mask: AnyTag}
	long, remote := make([]byte, fuzzLong), Location{Key: 1}
	return []Request{
		one.StartRecv(1, guards.buffer(100), 100, 1),
		anyone.StartRecv(2, guards.buffer(fuzzLong), fuzzLong, 1),
		m.StartSend(wire.TaggedChannel, 1, long[:100], 0, true),
		m.StartSend(wire.TaggedChannel, 1, long, 0, false),
		m.StartAM(Envelope{ID: 1}, nil, [][]byte{long}),
		m.StartGet(guards.buffer(16), remote),
		m.StartGet(guards.buffer(wire.MaxInline+1), remote),
		m.StartPut(remote, long[:8], false, nil),
		m.StartAtomics(remote, arith.Sum.On(arith.Int64), long[:16], nil, guards.buffer(16), false),
	}
}

// FuzzFrames sends arbitrary frames to an engine that has operations, handlers, segments and a Shrink in progress.
func FuzzFrames(f *testing.F) {
	for kind := range byte(wire.Disconnect) {
		for channel := range byte(wire.ChannelCount) {
			f.Add([]byte{kind, channel, 0, 0, channel, 254, 20, 16, 16 + channel%4*8, 0, 0, 0, byte(wire.Data) - 1, channel, 0, 0, 254,
				0, 0, 0, 20, 0, 0, 0}, kind%2 == channel%2)
		}
	}
	f.Fuzz(func(t *testing.T, recipe []byte, leads bool) { _ = runRecipe(t, recipe, leads) })
}

// runRecipe returns why the connection failed. If leads is set, the engine is the leader of the Shrink.
func runRecipe(t *testing.T, recipe []byte, isLeader bool) (peerErr error) {
	noAck, err := shm.NewLoopback()
	if err != nil {
		t.Fatal(err)
	}
	var guards guarded
	var segments memory.Table
	peer, ready := &recipePeer{Link: noAck, recipe: recipe, rank: int(flagIf(isLeader, 1))}, make(chan struct{})
	readOnly := guards.buffer(fuzzSegment)
	guards = append(guards, readOnly)
	peer.keys[0] = segments.Bind(memory.Wrap(guards.buffer(fuzzSegment)), memory.Readable|memory.Writable, nil).Key.ID
	peer.keys[1] = segments.Bind(memory.Wrap(readOnly), memory.Readable, nil).Key.ID
	e, err := New(Config{
		Rank: 1 - peer.rank, Size: 2, Segments: &segments, BufferLimit: fuzzBufferLimit, StallTimeout: time.Minute,
		ReportFailedRank: func(int) {}, NewCollectiveHook: newNoCollectives,
		Dial: func(_ context.Context, rank int, _ transport.PendingDial) (transport.Link, error) {
			<-ready
			if rank != peer.rank {
				return shm.NewLoopback()
			}
			return peer, nil
		},
	})
	if err != nil {
		t.Fatal(err)
	}
	world, placed := e.World(), guards.buffer(100)
	member := world.Member(peer.rank)
	peer.inspect = func() { checkBufferLimit(t, e, member.conn) }
	world.Handle(1, &Handler{Run: func(call HandlerCall, _ int, header, payload []byte) {
		_ = e.Reply(call, Envelope{ID: 1}, header, [][]byte{payload})
	}})
	world.Handle(2, &Handler{Run: func(HandlerCall, int, []byte, []byte) {}, GetBuffer: func(int, []byte, int) []byte { return placed }})
	requests := startAllOperations(member, &guards)
	e.mu.lock()
	shrink, err := world.beginSuccession(agreement.Call{Kind: agreement.Shrink})
	e.unlockAndHandOff()
	close(ready)

	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	if err = errors.Join(err, e.WaitUntil(ctx, nil, func() bool { return member.Err() != nil && shrink.done })); err != nil {
		t.Fatal(err)
	}
	for i, r := range requests {
		if _, ended, _ := r.Test(); !ended {
			t.Errorf("operation %d outlived its peer", i)
		}
	}
	peerErr = member.Err()
	if _, err := e.Close(ctx, func() {}); err != nil {
		t.Fatal(err)
	}
	if !guards.intact() {
		t.Error("a byte changed outside what the peer may write")
	}
	return peerErr
}

// checkBufferLimit checks the accounting of what a peer has made the engine hold.
func checkBufferLimit(t *testing.T, e *Engine, c *conn) {
	held := e.inbound.unexpectedPool.Used()
	for i := range c.channels {
		outside := c.channels[i].window.HeldOutsidePool()
		held += outside
		if outside > c.caps.InitialWindow {
			t.Errorf("channel %d holds %d bytes outside the pool, with an initial window of %d", i, outside, c.caps.InitialWindow)
		}
	}
	if held < 0 {
		t.Errorf("the engine holds %d bytes", held)
	}
	for _, pool := range []*flowcontrol.Pool{&e.inbound.unexpectedPool, &e.inbound.assembly.memory} {
		if pool.Used() < 0 || pool.Used() > fuzzBufferLimit/2 {
			t.Errorf("a pool uses %d bytes of a buffer limit of %d", pool.Used(), fuzzBufferLimit)
		}
	}
}
