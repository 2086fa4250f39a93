package engine

import (
	"bytes"
	"context"
	"errors"
	"sync"
	"testing"
	"time"

	"github.com/weft/weft/internal/wire"
)

func TestShortSendsNeedNoEngineLock(t *testing.T) {
	e, _ := newEngineWithPausingLinks(t)
	m := e.World().Member(1)
	if err := m.SendAM(t.Context(), Envelope{}, nil, nil); err != nil {
		t.Fatal(err)
	}
	e.RunLocked(func() {
		if !m.TrySendShort(wire.TaggedChannel, 0, nil, 0).Started() || !m.StartAM(Envelope{}, []byte{1}, nil).Started() {
			t.Error("a short send was not direct")
		}
	})
}

func TestAPausedSendDelaysNoOtherPeer(t *testing.T) {
	for _, kind := range []wire.Kind{wire.Short, wire.Eager, wire.Data} {
		e, links := newEngineWithPausingLinks(t)
		links[1].pauseAt.Store(uint32(kind))
		var sender sync.WaitGroup
		sender.Go(func() { sendToEach(t, e, 1) })
		<-links[1].paused
		sendToEach(t, e, 2)
		links[2].deliver(frame{wire.Header{Meta: wire.Meta(wire.Short, wire.TaggedChannel, 0), Route: wire.Route(0, 2)}, []byte{1}})
		source := Source{Team: e.World(), Member: e.World().Member(2), Mask: AnyTag}
		if result, err := source.Recv(t.Context(), 0, make([]byte, 1), 1, 1); err != nil || result.Len != 1 {
			t.Errorf("beside a paused frame of kind %d: got %+v and %v", kind, result, err)
		}
		close(links[1].resume)
		sender.Wait()
	}
}

// The copy is outside the engine lock, so only the receive half keeps Cancel from returning the buffer too early.
func TestACanceledReceiveKeepsWhatAnUnlockedCopyWrote(t *testing.T) {
	e, links := newEngineWithPausingLinks(t)
	source, dst := Source{Team: e.World(), Member: e.World().Member(1), Mask: AnyTag}, make([]byte, EagerLimit)
	receive := source.StartRecv(0, dst, len(dst), 1)
	links[1].pauseAt.Store(uint32(wire.Data))
	links[1].deliver(frame{newHeader(wire.Eager, wire.TaggedChannel, 0, 0), wire.Transfer{ID: 1, Size: len(dst)}.Append(nil)},
		frame{newHeader(wire.Data, wire.TaggedChannel, 0, 1), nil})
	<-links[1].paused
	sendToEach(t, e, 1, 2)
	time.AfterFunc(10*time.Millisecond, func() { close(links[1].resume) })
	receive.Cancel()
	if _, err := receive.Wait(t.Context()); err != nil && !errors.Is(err, context.Canceled) {
		t.Fatal(err)
	} else if err != nil {
		dst = make([]byte, len(dst))
		if _, err := source.Recv(t.Context(), 0, dst, len(dst), 1); err != nil {
			t.Fatal(err)
		}
	}
	if count := bytes.Count(dst, []byte{7}); count != len(dst) {
		t.Errorf("%d of %d bytes arrived", count, len(dst))
	}
}

func newAMFrame(rank int, id uint64) frame {
	return frame{Header: wire.Header{Meta: wire.Meta(wire.Short, wire.AMChannel, 0), Route: wire.Route(0, rank), Word: id}}
}

func TestALateReplyLeavesTheNextHandlerItsOwn(t *testing.T) {
	e, links := newEngineWithPausingLinks(t)
	lateResult, result := make(chan error), make(chan error, 1)
	reply := func(call HandlerCall) error { return e.Reply(call, Envelope{}, nil, nil) }
	for id, run := range []func(HandlerCall){
		func(call HandlerCall) { _ = reply(call) }, // The next reply is then direct.
		func(call HandlerCall) {
			links[1].pauseAt.Store(uint32(wire.Short))
			go func() { lateResult <- reply(call) }()
			<-links[1].paused
		},
		func(call HandlerCall) {
			close(links[1].resume)
			result <- errors.Join(<-lateResult, reply(call))
		},
	} {
		e.World().Handle(uint16(id), &Handler{Run: func(call HandlerCall, _ int, _, _ []byte) { run(call) }})
	}
	links[1].deliver(newAMFrame(1, 0), newAMFrame(1, 1), newAMFrame(1, 2))
	if err := <-result; err != nil {
		t.Error(err)
	}
}

func TestAHandlerCanSendBesideAnotherSender(t *testing.T) {
	for _, kind := range []wire.Kind{wire.Short, wire.Data} {
		e, links := newEngineWithPausingLinks(t)
		result := make(chan error)
		e.World().Handle(1, &Handler{Run: func(HandlerCall, int, []byte, []byte) {
			time.AfterFunc(time.Millisecond, func() { close(links[1].resume) })
			result <- e.World().Member(1).SendAM(t.Context(), Envelope{}, nil, [][]byte{make([]byte, EagerLimit)})
		}})
		links[1].pauseAt.Store(uint32(kind))
		var sender sync.WaitGroup
		sender.Go(func() {
			if !e.World().Member(1).TrySendShort(wire.TaggedChannel, 0, nil, 0).Started() {
				t.Error("a short send was not direct")
			}
			sendToEach(t, e, 1)
		})
		<-links[1].paused
		links[2].deliver(newAMFrame(2, 1))
		if err := <-result; err != nil {
			t.Errorf("beside a paused frame of kind %d: %v", kind, err)
		}
		sender.Wait()
	}
}

func TestABufferedSendLeavesWhileAnotherPeerFloods(t *testing.T) {
	e, links := newEngineWithPausingLinks(t)
	flushes := make(chan struct{}, 1)
	e.RunLocked(func() { links[1].flushes = flushes })
	links[2].isFlooding.Store(true)
	defer links[2].isFlooding.Store(false)
	links[2].deliver(newAMFrame(2, 0))
	for range 10 {
		if !e.World().Member(1).TrySendShort(wire.TaggedChannel, 0, nil, 0).Started() {
			t.Fatal("a short send was not direct")
		}
		<-flushes
	}
}
