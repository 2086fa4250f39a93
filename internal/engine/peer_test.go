package engine

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/weft/weft/internal/arith"
	"github.com/weft/weft/internal/memory"
	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/internal/transport/shm"
	"github.com/weft/weft/internal/wire"
)

type frame struct {
	wire.Header
	body []byte
}

// scriptedPeer is a link whose peer sends a script and then fails. It borrows a descriptor that has no events.
type scriptedPeer struct {
	transport.Link
	script []frame
	sent   []wire.Header
}

func (p *scriptedPeer) Send(h wire.Header, _ []byte) transport.SendResult {
	p.sent = append(p.sent, h)
	return transport.Sent
}

func (p *scriptedPeer) Next() (wire.Header, []byte) {
	if len(p.script) == 0 {
		return wire.Header{Meta: uint64(wire.LinkFailed)}, nil
	}
	f := p.script[0]
	p.script = p.script[1:]
	return f.WithSize(len(f.body)), f.body
}

func (p *scriptedPeer) Receive() bool            { return true }
func (p *scriptedPeer) Err() error               { return transport.ErrDisconnected }
func (p *scriptedPeer) Arm() transport.ArmResult { return transport.NotArmed }

// stoppingPeer is a scriptedPeer that stops in place of failing. It calls onSend, if set, with each frame that it is sent.
type stoppingPeer struct {
	scriptedPeer
	onSend func(wire.Header, []byte)
}

func (p *stoppingPeer) Send(h wire.Header, body []byte) transport.SendResult {
	if p.onSend != nil {
		p.onSend(h, body)
	}
	return transport.Sent
}

func (p *stoppingPeer) Next() (wire.Header, []byte) {
	if len(p.script) == 0 {
		return wire.Header{}, nil
	}
	return p.scriptedPeer.Next()
}

func (p *stoppingPeer) Receive() bool            { return len(p.script) > 0 }
func (p *stoppingPeer) Err() error               { return nil }
func (p *stoppingPeer) Arm() transport.ArmResult { return transport.ArmedForRead }

// newEngineWithStoppingPeer returns rank 0 of 2, which lasts as long as the test.
func newEngineWithStoppingPeer(t *testing.T, peer *stoppingPeer) *Engine {
	e, err := New(Config{
		Size: 2, Segments: new(memory.Table), BufferLimit: 4 << 20, StallTimeout: time.Minute,
		ReportFailedRank: func(int) {}, NewCollectiveHook: newNoCollectives,
		Dial: func(_ context.Context, rank int, _ transport.PendingDial) (transport.Link, error) {
			loop, err := shm.NewLoopback()
			if rank == 0 || err != nil {
				return loop, err
			}
			peer.Link = loop
			return peer, nil
		},
	})
	if err != nil {
		t.Fatal(err)
	}
	// The context has ended by then, so the peer is not waited for.
	t.Cleanup(func() { _, _ = e.Close(t.Context(), func() {}) })
	return e
}

// runScript runs rank 0 of 2 against a script for rank 1, and returns what it sent and why the connection failed. The script is
// given the key of a segment of 64 bytes.
func runScript(t *testing.T, script func(key uint64) []frame) (sent []wire.Header, segment []byte, peerErr error) {
	s, err := memory.Allocate(64, false)
	if err != nil {
		t.Fatal(err)
	}
	sent, peerErr = runScriptOnSegment(t, s, script)
	return sent, s.Bytes, peerErr
}

// runScriptOnSegment is runScript with any segment.
func runScriptOnSegment(t *testing.T, s *memory.Segment, script func(key uint64) []frame) (sent []wire.Header, peerErr error) {
	var segments memory.Table
	noAck, err := shm.NewLoopback()
	if err != nil {
		t.Fatal(err)
	}
	peer := &scriptedPeer{Link: noAck, script: script(segments.Bind(s, memory.Readable|memory.Writable, nil).Key.ID)}
	ready := make(chan struct{})
	e, err := New(Config{
		Size: 2, Segments: &segments, BufferLimit: 1 << 20, StallTimeout: time.Minute,
		ReportFailedRank: func(int) {}, NewCollectiveHook: newNoCollectives,
		Dial: func(context.Context, int, transport.PendingDial) (transport.Link, error) { <-ready; return peer, nil },
	})
	if err != nil {
		t.Fatal(err)
	}
	world := e.World()
	world.Handle(1, &Handler{Run: func(call HandlerCall, _ int, header, payload []byte) {
		_ = e.Reply(call, Envelope{ID: 1}, header, [][]byte{payload})
	}})
	world.Handle(2, &Handler{Run: func(HandlerCall, int, []byte, []byte) {},
		GetBuffer: func(int, []byte, int) []byte { return make([]byte, 100) }})
	member := world.Member(1)
	source := Source{Team: world, Member: member, Mask: AnyTag}
	requests := []Request{source.StartRecv(1, make([]byte, 100), 100, 1),
		member.StartSend(wire.TaggedChannel, 1, make([]byte, 100), 0, true)}
	close(ready)

	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Second)
	defer cancel()
	if err := e.WaitUntil(ctx, nil, func() bool { return member.Err() != nil }); err != nil {
		t.Fatal(err)
	}
	for _, r := range requests {
		if _, ended, _ := r.Test(); !ended {
			t.Error("an operation outlived its peer")
		}
	}
	peerErr = member.Err()
	if _, err := e.Close(ctx, func() {}); err != nil {
		t.Fatal(err)
	}
	return peer.sent, peerErr
}

func newHeader(kind wire.Kind, channel wire.Channel, aux uint16, word uint64) wire.Header {
	return wire.Header{Meta: wire.Meta(kind, channel, aux), Route: wire.Route(0, 1), Word: word}
}

func TestAPeerWithoutCreditIsDropped(t *testing.T) {
	_, _, peerErr := runScript(t, func(uint64) (flood []frame) {
		for range 100 {
			flood = append(flood, frame{newHeader(wire.Short, wire.TaggedChannel, 0, 9), make([]byte, wire.MaxInline)})
		}
		return flood
	})
	if errors.Is(peerErr, transport.ErrDisconnected) {
		t.Fatal("the whole flood was kept")
	}
}

func TestAccessesAreCheckedAtTheTarget(t *testing.T) {
	sum := uint16(arith.Sum.On(arith.Int64))
	one := []byte{1, 0, 0, 0, 0, 0, 0, 0}
	cases := []struct {
		kind   wire.Kind
		aux    uint16
		access wire.RemoteRange
		rest   []byte
		status wire.Status
	}{
		{wire.Put, 0, wire.RemoteRange{Key: 1, Size: 1}, []byte{1}, wire.BadKey},
		{wire.Put, 0, wire.RemoteRange{Offset: 64, Size: 1}, []byte{1}, wire.OutOfRange},
		{wire.Put, 0, wire.RemoteRange{Offset: 1<<64 - 1, Size: 2}, []byte{1, 1}, wire.OutOfRange},
		{wire.Get, 0, wire.RemoteRange{Offset: 8, Size: 1<<64 - 8}, nil, wire.OutOfRange},
		{wire.Atomic, sum, wire.RemoteRange{Offset: 4, Size: 8}, one, wire.BadOperator},
		{wire.Atomic, sum, wire.RemoteRange{Size: 4}, one, wire.BadOperator},
		{wire.PutStrided, 0, wire.RemoteRange{Size: 1}, []byte{0xff, 1}, wire.OutOfRange},
		{wire.Atomic, 0xffff, wire.RemoteRange{Size: 8}, one, wire.BadOperator},
	}
	for i, c := range cases {
		sent, segment, _ := runScript(t, func(key uint64) []frame {
			c.access.Key += key
			return []frame{{newHeader(c.kind, wire.RMAChannel, c.aux, 5), append(c.access.Append(nil), c.rest...)}}
		})
		last := sent[len(sent)-1]
		if last.Kind() != wire.Response || wire.Status(last.Aux()) != c.status || [64]byte(segment) != [64]byte{} {
			t.Errorf("case %d: answered %+v, and the segment is %v", i, last, segment)
		}
	}
}

// noCollectives is the hook of a team that runs no collectives.
type noCollectives struct{ *Team }

func (noCollectives) Sequence() uint64                            { return 0 }
func (noCollectives) OnMembersSet()                               {}
func (noCollectives) OnMemberConnected(*Member)                   {}
func (noCollectives) OnMemberFailed(int, error)                   {}
func (noCollectives) OnRevoke(uint64, wire.Status, wire.Cause)    {}
func (noCollectives) OnCheckSignature(uint64, wire.CallSignature) {}

func newNoCollectives(t *Team) CollectiveHook { return noCollectives{t} }
