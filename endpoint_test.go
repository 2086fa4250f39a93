package weft_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/weft/weft"
	"github.com/weft/weft/internal/config"
)

func TestRankFailureFailsDependentOperations(t *testing.T) {
	const failedRank = 2
	runColdAndWarm(t, 5, func(r rank) {
		a := requireValue(weft.NewArray[int](r.ctx, r.Team, 1))
		survivors := requireValue(r.Split(r.ctx, []int{0, 0, -1, 0, 0}[r.Rank()], 0))
		failedPeer := r.Peer(failedRank)
		if r.Rank() == failedRank {
			for range 4 {
				r.waitForSignal(r.Any())
			}
			requireNoError(weft.Send(r.ctx, r.Peer(0), 7, []int{7}))
			r.crash()
			return
		}
		pending := []weft.Request{weft.StartRecv(failedPeer, 1, []int{0}), weft.StartRecv(r.Any(), 1, []int{0}),
			weft.StartSendSync(failedPeer, 1, []int{0})}
		r.sendSignal(failedPeer)
		requirePeerError(r.Barrier(r.ctx), failedRank)
		for _, request := range pending {
			requirePeerError(dropValue(request.Wait(r.ctx)), failedRank)
		}
		requirePeerError(weft.Send(r.ctx, failedPeer, 1, []int{0}), failedRank)
		requirePeerError(failedPeer.Post(r.ctx, 1, nil), failedRank)
		requirePeerError(a.At(failedRank).Put(r.ctx, 0, []int{1}), failedRank)
		requirePeerError(r.Await(r.ctx, func() bool { return false }), failedRank)
		if r.Rank() == 0 {
			requireValue(weft.Recv(r.ctx, failedPeer, 7, []int{0}))
		}
		requireNoError(survivors.Barrier(r.ctx))
	})
}

func TestFailureOfAnUnconnectedRankIsDetected(t *testing.T) {
	runOnTransports(t, []int{6}, func(r rank) {
		if r.Rank() == 3 {
			r.crash()
			return
		}
		requirePeerError(dropValue(weft.Recv[byte](r.ctx, r.Any(), 1, nil)), 3)
	})
}

func TestCloseToleratesRankFailures(t *testing.T) {
	runOnTransports(t, []int{6}, func(r rank) {
		if r.Rank()%3 != 1 {
			return
		}
		// The others are in Close by now, or soon will be.
		requireError(dropValue(weft.Recv[byte](r.ctx, r.next, 1, nil)), weft.ErrClosed)
		if r.Rank() == 1 {
			r.crash()
		}
	})
}

func TestClosingRankServesButSendsNoMore(t *testing.T) {
	runOnTransports(t, []int{4}, func(r rank) {
		a := requireValue(weft.NewArray[int](r.ctx, r.Team, 1))
		a.Local()[0] = r.Rank()
		replies := 0
		r.Handle(1, func(m *weft.Message) { _ = m.Reply(2, nil) })
		r.Handle(2, func(*weft.Message) { replies++ })
		if r.Rank() != 0 {
			return
		}
		requireError(dropValue(weft.Recv[byte](r.ctx, r.Any(), 1, nil)), weft.ErrClosed, "every other rank")
		requirePeerError(dropValue(weft.Recv[byte](r.ctx, r.Peer(2), 1, nil)), 2)
		requireError(weft.Send(r.ctx, r.Peer(2), 1, []int{0}), weft.ErrClosed)
		require(requireValue(weft.Fetch(r.ctx, a.At(2), 0, weft.Read, 0)) == 2, "wrong value")
		requireNoError(r.Peer(2).Post(r.ctx, 1, nil))
		r.waitUntil(func() bool { return replies == 1 })
		requireNoError(r.Peer(2).Post(r.ctx, 3, nil))
		requireError(r.Flush(r.ctx), weft.ErrClosed, "no handler")
	})
}

func TestCloseFailsPendingOperations(t *testing.T) {
	runOnTransports(t, []int{1}, func(r rank) {
		blocked := make(chan error)
		go func() { blocked <- dropValue(weft.Recv[byte](r.ctx, r.Any(), 1, nil)) }()
		go func() { blocked <- r.Await(r.ctx, func() bool { return false }) }()
		started := weft.StartSendSync[byte](r.next, 2, nil)
		time.Sleep(5 * time.Millisecond)
		requireNoError(r.Endpoint().Close(r.ctx))
		for _, err := range []error{<-blocked, <-blocked, dropValue(started.Wait(r.ctx)), r.Barrier(r.ctx),
			r.next.Post(r.ctx, 1, nil), r.Endpoint().Close(r.ctx)} {
			requireError(err, weft.ErrClosed)
		}
	})
}

// Close unmaps the memory in which shared-memory links report their events.
func TestPollingCallsAfterCloseAccessNoTransport(t *testing.T) {
	runOnTransports(t, []int{2}, func(r rank) {
		counter := r.Endpoint().NewCounter()
		counter.Add(1)
		r.messageBarrier()
		requireNoError(r.Endpoint().Close(r.ctx))
		succeeded, _ := counter.Read()
		require(succeeded == 1, "the counter is %d, expected 1", succeeded)
		_, _, err := weft.TryProbe[byte](r.Any(), 1)
		requireError(err, weft.ErrClosed)
	})
}

var shortStallOptions = []weft.Option{weft.WithBudget(1 << 20), weft.WithStallLimit(100 * time.Millisecond)}

func TestReceiveBehindTooManyUnexpectedMessagesStalls(t *testing.T) {
	const count = 20000
	runOnPair(t, func(r rank) {
		for i := range count {
			requireNoError(weft.Send(r.ctx, r.next, 11, []int{i}))
		}
		r.sendSignal(r.next)
	}, func(r rank) {
		requireError(dropValue(weft.Recv[byte](r.ctx, r.next, signalTag, nil)), weft.ErrStalled, "tag 11")
		for i := range count {
			got := []int{0}
			requireValue(weft.Recv(r.ctx, r.next, 11, got))
			require(got[0] == i, "message %d is %d", i, got[0])
		}
		r.waitForSignal(r.next)
	}, shortStallOptions...)
}

func TestBufferingLetsAReceivePassUnexpectedMessages(t *testing.T) {
	runOnTransports(t, []int{1, 2}, func(r rank) {
		for i := range 20000 {
			requireNoError(weft.Send(r.ctx, r.next, 11, []int{i}))
			requireNoError(r.next.Post(r.ctx, 11, nil))
		}
		r.sendSignal(r.next)
		r.waitForSignal(r.previous)
		r.barrier()
	})
}

func TestActiveMessagesBehindAMissingHandlerStall(t *testing.T) {
	t.Parallel()
	runOnPair(t, func(r rank) {
		requireNoError(r.next.Post(r.ctx, 77, nil))
		requireError(r.Flush(r.ctx), weft.ErrStalled, "id 77")
		var err error
		for err == nil {
			err = r.next.Post(r.ctx, 1, nil, make([]byte, 1000))
		}
		requireError(err, weft.ErrStalled, "id 1,")
		// Messages that were still in flight are rejected too.
		if err := r.Flush(r.ctx); err != nil {
			requireError(err, weft.ErrStalled, "id 1,")
		}
		r.sendSignal(r.next)
	}, func(r rank) { r.waitForSignal(r.next) }, shortStallOptions...)
}

func TestCycleOfSendsIsADeadlock(t *testing.T) {
	t.Parallel()
	runOnTransports(t, []int{1, 2, 3}, func(r rank) {
		long := make([]byte, 2<<20)
		err := weft.Send(r.ctx, r.next, 12, long)
		stalled := []bool{errors.Is(err, weft.ErrStalled)}
		if err != nil {
			requireError(err, weft.ErrStalled, "deadlock", "tag 12")
		}
		// Receiving unblocks the previous rank, unless its send has failed too.
		receive := weft.StartRecv(r.previous, 12, long)
		all := make([]bool, r.Size())
		requireNoError(weft.Allgather(r.ctx, r.Team, all, stalled))
		if all[r.previous.Rank()] {
			receive.Cancel()
		}
		_, err = receive.Wait(r.ctx)
		require((err != nil) == all[r.previous.Rank()], "the receive ended with %v; stalled: %v", err, all)
	}, shortStallOptions...)
}

func TestSlowReceiverIsNotAStall(t *testing.T) {
	runOnPair(t, func(r rank) {
		requireNoError(weft.Send(r.ctx, r.next, 1, make([]byte, 2<<20)))
	}, func(r rank) {
		requireError(dropValue(weft.Recv[byte](r.cancelAfter(300*time.Millisecond), r.next, 2, nil)), context.Canceled)
		requireValue(weft.Recv(r.ctx, r.next, 1, make([]byte, 2<<20)))
	}, shortStallOptions...)
}

func TestRanksWithDifferentSecretsCannotConnect(t *testing.T) {
	ownSecret := func(c *config.Config) { weft.WithSecret(randomBytes(c.Job.Rank(), 32))(c) }
	runOnTransports(t, []int{2}, func(r rank) {
		requirePeerError(r.Barrier(r.ctx), r.next.Rank())
	}, ownSecret)
	runOnTransports(t, []int{2}, rank.barrier, weft.WithSecret(randomBytes(1, 32)))
}

func TestRejectionAtCloseIsNotARankFailure(t *testing.T) {
	runOnPair(t, func(r rank) {
		requireValue(weft.NewArray[int](r.ctx, r.Team, 1)).Local()[0] = 7
		key := make([]weft.Key, 1)
		requireValue(weft.Recv(r.ctx, r.next, 0, key))
		requireNoError(weft.RemoteAt[int](r.next, key[0], 0).PutImplicit(r.ctx, 0, []int{1}))
		requireError(r.Endpoint().Close(r.ctx), weft.ErrInvalid, "revoked")
	}, func(r rank) {
		a := requireValue(weft.NewArray[int](r.ctx, r.Team, 1))
		key := requireValue(r.Endpoint().Bind(requireValue(weft.SegmentOf(make([]int, 1))), weft.Writable|weft.Revocable))
		requireNoError(r.Endpoint().Revoke(key))
		requireNoError(weft.Send(r.ctx, r.next, 0, []weft.Key{key}))
		requireError(dropValue(weft.Recv[byte](r.ctx, r.next, 0, nil)), weft.ErrClosed)
		require(requireValue(a.At(0).GetValue(r.ctx, 0)) == 7, "the closing rank's array has changed")
	})
}
