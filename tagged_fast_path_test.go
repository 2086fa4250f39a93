package weft_test

import (
	"bytes"
	"errors"
	"runtime"
	"testing"

	"github.com/weft/weft"
)

// A blocking call on an idle endpoint takes the next frame on the fast path, but not every time, so each case
// is repeated. With one rank the frame has already arrived; with two, it may also arrive during the call.
func repeatWhileIdle(t *testing.T, body func(r rank, round int)) {
	runOnTransports(t, []int{1, 2}, func(r rank) {
		for round := range 50 {
			r.sendSignal(r.next)
			r.waitForSignal(r.previous)
			body(r, round)
		}
	})
}

func (r rank) requireMessage(from *weft.Peer, tag, expectedTag weft.Tag, expected []byte) {
	got := make([]byte, len(expected))
	status := requireValue(weft.Recv(r.ctx, from, tag, got))
	require(status == weft.Status{From: r.previous.Rank(), Tag: expectedTag, Len: len(expected)} && bytes.Equal(got, expected),
		"got %+v", status)
}

func TestFastPathMessageShorterThanItsBuffer(t *testing.T) {
	repeatWhileIdle(t, func(r rank, round int) {
		src, dst := randomBytes(round, round*round*3), make([][3]byte, 2500)
		requireNoError(weft.Send(r.ctx, r.next, 1, src))
		status := requireValue(weft.Recv(r.ctx, r.previous, 1, dst))
		var got []byte
		for _, element := range dst {
			got = append(got, element[:]...)
		}
		require(status.Len == round*round && bytes.Equal(got, append(src, make([]byte, len(got)-len(src))...)), "got %+v", status)
	})
}

func TestFastPathKeepsATruncatedMessage(t *testing.T) {
	repeatWhileIdle(t, func(r rank, round int) {
		src, dst := randomBytes(round, 12-round%2), make([]int32, 2+round%2)
		requireNoError(weft.Send(r.ctx, r.next, 1, src))
		err := dropValue(weft.Recv(r.ctx, r.previous, 1, dst))
		_, short := errors.AsType[*weft.TruncatedError](err)
		require(short == (len(dst) == 2) && (short || errors.Is(err, weft.ErrInvalid)) && dst[0] == 0, "got %v, %v", dst, err)
		r.requireMessage(r.previous, 1, 1, src)
	})
}

func TestFastPathMatchesUnderAMask(t *testing.T) {
	repeatWhileIdle(t, func(r rank, round int) {
		for _, tag := range []weft.Tag{0x110, 0x220, 0x330} {
			requireNoError(weft.Send(r.ctx, r.next, tag, randomBytes(round+int(tag), 8)))
		}
		r.requireMessage(r.previous.Masked(0xf00), 0x1ff, 0x110, randomBytes(round+0x110, 8))
		r.requireMessage(r.previous.Masked(0x0f0), 0xf3f, 0x330, randomBytes(round+0x330, 8))
		r.requireMessage(r.previous, weft.AnyTag, 0x220, randomBytes(round+0x220, 8))
	})
}

func TestFastPathMatchesOnlyItsTeam(t *testing.T) {
	runOnTransports(t, []int{1, 2}, func(r rank) {
		other := requireValue(r.Duplicate(r.ctx))
		peers := []*weft.Peer{r.next, other.Peer(r.next.Rank())}
		for round := range 50 {
			first, second := peers[round/3%2], peers[1-round/3%2]
			requireNoError(weft.Send(r.ctx, first, 1, []byte{1}))
			requireNoError(weft.Send(r.ctx, second, 1, []byte{2}))
			r.requireMessage(second, 1, 1, []byte{2})
			r.requireMessage(first, 1, 1, []byte{1})
		}
	})
}

func TestFastPathMatchesAWildcardOfItsTeam(t *testing.T) {
	runOnTransports(t, []int{1, 2}, func(r rank) {
		other := requireValue(r.Duplicate(r.ctx))
		teams := []*weft.Team{r.Team, other}
		for round := range 50 {
			first, second := teams[round/3%2], teams[1-round/3%2]
			for i, team := range []*weft.Team{first, first, second} {
				requireNoError(weft.Send(r.ctx, team.Peer(r.next.Rank()), 1, randomBytes(round+i, 8)))
			}
			r.requireMessage(first.Any(), weft.AnyTag, 1, randomBytes(round, 8))
			r.requireMessage(second.Any(), 1, 1, randomBytes(round+2, 8))
			r.requireMessage(first.Any(), 1, 1, randomBytes(round+1, 8))
		}
	})
}

func TestFastPathPrefersAnEarlierWildcard(t *testing.T) {
	repeatWhileIdle(t, func(r rank, _ int) {
		first := []byte{0}
		earlier := weft.StartRecv(r.Any(), 1, first)
		requireNoError(weft.Send(r.ctx, r.next, 1, []byte{1}))
		requireNoError(weft.Send(r.ctx, r.next, 1, []byte{2}))
		r.requireMessage(r.previous, 1, 1, []byte{2})
		requireValue(earlier.Wait(r.ctx))
		require(first[0] == 1, "the wildcard got %d", first[0])
	})
}

// The handler, which runs within the receive, starts a later one for the same tag.
func TestFastPathHandlesAnEarlierActiveMessage(t *testing.T) {
	runOnTransports(t, []int{1, 2}, func(r rank) {
		for range 50 {
			var later weft.Request
			handled, got := false, [2][]byte{{0}, {0}}
			r.Handle(1, func(*weft.Message) { later, handled = weft.StartRecv(r.previous, 1, got[1]), true })
			r.sendSignal(r.next)
			r.waitForSignal(r.previous)
			requireNoError(r.next.Post(r.ctx, 1, nil))
			requireNoError(weft.Send(r.ctx, r.next, 1, []byte{1}))
			requireNoError(weft.Send(r.ctx, r.next, 1, []byte{2}))
			requireValue(weft.Recv(r.ctx, r.previous, 1, got[0]))
			r.waitUntil(func() bool { return handled })
			requireValue(later.Wait(r.ctx))
			require(got[0][0]*got[1][0] == 2, "got %v", got)
		}
	})
}

func TestFastPathAwaitKeepsAnEarlierTaggedMessage(t *testing.T) {
	runOnTransports(t, []int{1, 2}, func(r rank) {
		handled := 0
		r.Handle(1, func(*weft.Message) { handled++ })
		for round := range 50 {
			requireNoError(weft.Send(r.ctx, r.next, 1, randomBytes(round, 8)))
			requireNoError(r.next.Post(r.ctx, 1, nil))
			r.waitUntil(func() bool { return handled > round })
			r.requireMessage(r.previous, 1, 1, randomBytes(round, 8))
		}
	})
}

func TestFastPathHandlerRepliesButCannotWait(t *testing.T) {
	runOnTransports(t, []int{1, 2}, func(r rank) {
		var reply []byte
		var waitErr error
		r.Handle(1, func(m *weft.Message) {
			_, waitErr = weft.Recv[byte](r.ctx, r.Any(), 99, nil)
			_ = m.Reply(2, m.Payload, m.Header) // Await reports a failure
		})
		r.Handle(2, func(m *weft.Message) { reply = append(bytes.Clone(m.Payload), m.Header...) })
		for round := range 50 {
			sent := randomBytes(round, 1+round)
			requireNoError(r.next.Post(r.ctx, 1, sent[:round/2], sent[round/2:]))
			var err error
			r.waitUntil(func() bool { err = waitErr; return err != nil && bytes.Equal(reply, sent) })
			requireError(err, weft.ErrInvalid, "handler")
		}
		r.barrier()
	})
}

func TestFastPathHandlerGoexitDoesNotHang(t *testing.T) {
	runOnTransports(t, []int{1}, func(r rank) {
		handled, finished := 0, make(chan struct{})
		r.Handle(1, func(*weft.Message) {
			handled++
			if handled == 5 {
				runtime.Goexit()
			}
		})
		go func() {
			defer close(finished)
			for round := 0; r.next.Post(r.ctx, 1, nil) == nil && r.Await(r.ctx, func() bool { return handled > round }) == nil; {
				round++
			}
		}()
		<-finished
		requireError(r.Barrier(r.ctx), weft.ErrClosed, "panicked")
	})
}

func TestFastPathReceivesFromAFailedSender(t *testing.T) {
	runOnPair(t, func(r rank) {
		r.waitForSignal(r.next)
		for round := range 50 {
			requireNoError(weft.Send(r.ctx, r.next, 1, randomBytes(round, 8)))
		}
		requireValue(weft.StartSend[byte](r.next, 2, nil).Wait(r.ctx)) // so that none is still queued
		r.crash()
	}, func(r rank) {
		r.sendSignal(r.next)
		for round := range 50 {
			r.requireMessage(r.next, 1, 1, randomBytes(round, 8))
		}
		requirePeerError(dropValue(weft.Recv[byte](r.ctx, r.next, 1, nil)), 0)
	})
}
