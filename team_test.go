package weft_test

import (
	"cmp"
	"context"
	"errors"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weft/weft"
)

func TestNothingWaitsForAMemberThatHasClosedTheTeam(t *testing.T) {
	// With 8 ranks, some have no connection to the member yet.
	runOnTransports(t, []int{2, 8}, func(r rank) {
		team, closingRank := requireValue(r.Duplicate(r.ctx)), r.Size()/2+r.Size()/8
		if r.Rank() == closingRank {
			requireNoError(weft.Send(r.ctx, team.Peer(0), 1, []int{1}))
			requireNoError(weft.SendSync[byte](r.ctx, r.Peer(0), 1, nil))
			requireError(team.Close(newCanceledContext()), context.Canceled)
		} else {
			from := team.Peer(closingRank)
			if r.Rank() == 0 {
				started := weft.StartRecv[int](from, 2, nil)
				requireValue(weft.Recv[byte](r.ctx, r.Peer(closingRank), 1, nil))
				requireError(dropValue(started.Wait(r.ctx)), weft.ErrClosed, "closed the team")
				requireValue(weft.Recv(r.ctx, from, 1, make([]int, 1)))
			}
			for team.Barrier(r.ctx) == nil {
				continue
			}
			requirePeerError(dropValue(weft.Recv[int](r.ctx, from, 1, nil)), closingRank)
			requireError(dropValue(weft.Probe[int](r.ctx, from, 1)), weft.ErrClosed)
			requireError(weft.Send(r.ctx, from, 1, []int{1}), weft.ErrClosed)
			requireError(from.Post(r.ctx, 1, nil, nil), weft.ErrClosed)
			if r.Size() == 2 {
				requireError(dropValue(weft.Recv[int](r.ctx, team.Any(), 1, nil)), weft.ErrClosed)
				requireError(team.Await(r.ctx, alwaysFalse), weft.ErrStalled)
			}
		}
		r.barrier()
	}, shortStallOptions...)
}

func TestWaitingForAMemberThatWaitsInCloseStalls(t *testing.T) {
	t.Parallel()
	runOnTransports(t, []int{2}, func(r rank) {
		team := requireValue(r.Duplicate(r.ctx))
		team.Handle(1, func(m *weft.Message) { weft.StartSend[byte](team.Peer(m.From), 1, nil) })
		r.Handle(2, func(*weft.Message) {})
		if r.Rank() == 1 {
			requireError(dropValue(weft.Recv[byte](r.ctx, team.Peer(0), 1, nil)), weft.ErrClosed, "stalled")
			requireError(dropValue(weft.Probe[byte](r.ctx, team.Any(), 1)), weft.ErrClosed, "stalled")
			requireError(weft.SendSync[byte](r.ctx, team.Peer(0), 1, nil), weft.ErrClosed, "stalled")
			var err error
			for request := weft.StartRecv[byte](team.Peer(0), 1, nil); err == nil; err = cmp.Or(err, r.ctx.Err()) {
				_, _, err = request.Test()
			}
			requireError(err, weft.ErrClosed, "stalled")

			// Other traffic does not restart the timeout.
			trafficContext, stopTraffic := context.WithCancel(r.ctx)
			var traffic sync.WaitGroup
			traffic.Go(func() {
				for r.Peer(0).Post(trafficContext, 2, nil) == nil && r.Flush(trafficContext) == nil && trafficContext.Err() == nil {
					time.Sleep(time.Millisecond)
				}
			})
			requireError(dropValue(weft.Recv[byte](r.ctx, team.Peer(0), 1, nil)), weft.ErrClosed, "stalled")
			stopTraffic()
			traffic.Wait()

			// Its handlers can still send.
			requireNoError(team.Peer(0).Post(r.ctx, 1, nil))
			requireValue(weft.Recv[byte](r.ctx, team.Peer(0), 1, nil))
		}
		requireNoError(team.Close(r.ctx))
	}, shortStallOptions...)
}

func TestCanceledCollectiveIsNeverReportedAsClosed(t *testing.T) {
	runOnTransports(t, []int{2}, func(r rank) {
		vector := make([]int64, 40000)
		for round := range 100 {
			team := requireValue(r.Duplicate(r.ctx))
			ctx, cancel := context.WithTimeout(r.ctx, 2*time.Millisecond+time.Duration(round*r.Rank())*time.Microsecond)
			var err error
			for err == nil {
				err = weft.Allreduce(ctx, team, vector, vector, weft.Sum)
			}
			cancel()
			require(errors.Is(err, context.DeadlineExceeded) || errors.Is(err, weft.ErrAborted), "got %v", err)
			_ = team.Close(newCanceledContext())
		}
	})
}

func TestCleanCloseIsNeverReportedAsAborted(t *testing.T) {
	const size = 64 << 20
	runServiceOnTransports(t, func(s service) {
		buffer := make([]byte, size)
		key := requireValue(s.endpoint.Bind(requireValue(weft.SegmentOf(make([]byte, size))), weft.Readable))
		for _, start := range []func(server, client rank) weft.Request{
			func(_, client rank) weft.Request { return weft.RemoteAt[byte](client.next, key, 0).StartGet(buffer, 0) },
			func(server, client rank) weft.Request {
				weft.StartSend(server.next, 1, make([]byte, size))
				return weft.StartRecv(client.next, 1, buffer)
			},
			func(server, client rank) weft.Request {
				weft.StartRecv(server.next, 1, make([]byte, size))
				return weft.StartSend(client.next, 1, buffer)
			},
		} {
			server, client := s.connect()
			request := start(server, client)
			checkRoundTrip(server, client)
			requireNoError(server.Close(s.ctx))
			if _, err := request.Wait(s.ctx); err != nil {
				requireError(err, weft.ErrClosed)
			}
		}
	})
}

func readLiveHeap() int {
	var stats runtime.MemStats
	// The second collection empties every sync.Pool.
	runtime.GC()
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc)
}

func TestMemoryIsReturnedAfterABurstOfRequests(t *testing.T) {
	const requestCount = 100_000
	runRanks(t, 1, func(r rank) {
		r.sendSignal(r.next)
		r.waitForSignal(r.next)
		before := readLiveHeap()
		for _, receivesFirst := range []bool{true, false} {
			requests := make([]weft.Request, 0, 2*requestCount)
			for _, receives := range []bool{receivesFirst, !receivesFirst} {
				for i := range requestCount {
					if receives {
						requests = append(requests, weft.StartRecv[byte](r.next, weft.Tag(requestCount-1-i), nil))
					} else {
						requests = append(requests, weft.StartSendSync[byte](r.next, weft.Tag(i), nil))
					}
				}
			}
			requireNoError(weft.WaitAll(r.ctx, requests...))
		}
		// The requests took 90 MB.
		grown := readLiveHeap() - before
		require(grown < 12<<20, "%d bytes are still in use", grown)
	})
}

func TestHighHandlerIDTakesLittleMemory(t *testing.T) {
	const teamCount = 100
	runRanks(t, 1, func(r rank) {
		teams := make([]*weft.Team, teamCount)
		for i := range teams {
			teams[i] = requireValue(r.Duplicate(r.ctx))
		}
		before := readLiveHeap()
		for _, team := range teams {
			team.Handle(0xffff, func(*weft.Message) {})
		}
		perTeam := (readLiveHeap() - before) / teamCount
		require(perTeam < 16<<10, "a handler takes %d bytes", perTeam)
	})
}

// callInGoroutine returns the result of call on a new goroutine.
func callInGoroutine(call func() error) error {
	result := make(chan error)
	go func() { result <- call() }()
	return <-result
}

// exchangeSegments gives each rank the next one's slice, which is accessed by messages.
func exchangeSegments[T any](r rank, own []T, rights weft.Rights) (weft.Key, weft.Remote[T]) {
	key, remote := requireValue(r.Endpoint().Bind(requireValue(weft.SegmentOf(own)), rights)), make([]weft.Key, 1)
	requireValue(weft.SendRecv(r.ctx, r.previous, 1, []weft.Key{key}, r.next, 1, remote))
	return key, weft.RemoteAt[T](r.next, remote[0], 0)
}

func TestFailedFlushDoesNotHideAnotherGoroutinesGet(t *testing.T) {
	runOnTransports(t, []int{2}, func(r rank) {
		_, remote := exchangeSegments(r, slices.Repeat([]int{7}, 1<<20), weft.ReadWrite)
		blocked, release := make(chan struct{}), make(chan struct{})
		r.Handle(1, func(*weft.Message) { close(blocked); <-release })
		if r.Rank() == 0 {
			// No response is read while the handler runs, so the get cannot finish.
			r.Endpoint().NewCounter().Track(r.Peer(0).StartPost(1, nil))
			<-blocked
			dst := make([]int, 1<<20)
			requireNoError(remote.GetImplicit(r.ctx, dst, 0))
			requireError(callInGoroutine(func() error { return r.Flush(newCanceledContext()) }), nil, "context canceled")
			close(release)
			requireError(r.Flush(r.ctx), weft.ErrAborted, "GetImplicit")
			requireNoError(remote.GetImplicit(r.ctx, dst, 0))
			requireNoError(r.Flush(r.ctx))
			require(dst[len(dst)-1] == 7, "the get was not finished")
		}
		r.barrier()
	})
}

func TestEveryIssuerLearnsOfItsFailedGet(t *testing.T) {
	const issuerCount = 1200 // More than the failure log keeps for other operations.
	runOnTransports(t, []int{2}, func(r rank) {
		key, remote := exchangeSegments(r, make([]int, 1), weft.ReadWrite|weft.Revocable)
		requireNoError(r.Endpoint().Revoke(key))
		r.barrier()
		var issued, finished sync.WaitGroup
		var errorCount atomic.Int32
		flushed := make(chan struct{})
		issued.Add(issuerCount)
		for range issuerCount {
			finished.Go(func() {
				err := remote.GetImplicit(r.ctx, make([]int, 1), 0)
				issued.Done()
				<-flushed
				if err != nil || r.Flush(r.ctx) != nil {
					errorCount.Add(1)
				}
			})
		}
		issued.Wait()
		requireError(r.Flush(r.ctx), weft.ErrInvalid, "revoked")
		close(flushed)
		finished.Wait()
		require(errorCount.Load() == issuerCount, "%d of %d issuers got the error", errorCount.Load(), issuerCount)
		r.barrier()
	})
}

func TestCanceledGetDoesNotHideALaterFailure(t *testing.T) {
	runOnTransports(t, []int{2}, func(r rank) {
		key, remote := exchangeSegments(r, make([]int, 1<<20), weft.ReadWrite|weft.Revocable)
		requireNoError(r.Endpoint().Revoke(key))
		r.barrier()
		blocked, release := make(chan struct{}), make(chan struct{})
		r.Handle(1, func(*weft.Message) { close(blocked); <-release })
		if r.Rank() == 0 {
			r.Endpoint().NewCounter().Track(r.Peer(0).StartPost(1, nil))
			<-blocked
			next, results := make(chan struct{}), make(chan error)
			go func() {
				results <- remote.GetImplicit(r.ctx, make([]int, 1), 0)
				<-next
				results <- remote.GetImplicit(r.ctx, make([]int, 1), 0)
			}()
			requireNoError(<-results)
			requireError(r.Flush(newCanceledContext()), nil, "context canceled")
			close(release)
			close(next)
			requireNoError(<-results)
			requireError(r.Flush(r.ctx), weft.ErrInvalid, "revoked")
		}
		r.barrier()
	})
}

func TestRejectionReachesTheIssuerAndTheFirstFlush(t *testing.T) {
	runOnTransports(t, []int{2}, func(r rank) {
		key, remote := exchangeSegments(r, make([]int, 4096), weft.ReadWrite|weft.Revocable)
		r.Handle(1, func(*weft.Message) {})
		requireNoError(r.Endpoint().Revoke(key))
		r.barrier()
		flush := func() error { return r.Flush(r.ctx) }
		for _, issue := range []func() error{
			func() error { return weft.Update(r.ctx, remote, 0, weft.Sum, 1) },
			func() error { return remote.PutImplicit(r.ctx, 0, make([]int, 1)) },
			func() error { return remote.PutImplicit(r.ctx, 0, make([]int, 4096)) },
			func() error { return remote.GetImplicit(r.ctx, make([]int, 1), 0) },
			func() error { return remote.Post(r.ctx, 1, nil, 0, make([]int, 1)) },
		} {
			requireNoError(issue())
			requireError(callInGoroutine(flush), weft.ErrInvalid, "revoked")
			requireNoError(callInGoroutine(flush))
			requireError(flush(), weft.ErrInvalid, "revoked")
			requireNoError(flush())

			requireNoError(issue())
			requireError(r.Barrier(r.ctx), weft.ErrInvalid, "revoked")
			r.barrier()
			requireError(flush(), weft.ErrInvalid, "revoked")
		}
	})
}

func TestBarrierCompletesOneSidedOperations(t *testing.T) {
	const length = 1 << 15
	runOnTransports(t, []int{2, 5}, func(r rank) {
		array := requireValue(weft.NewArray[int](r.ctx, r.Team, 1))
		own := make([]int, 2*length)
		_, remote := exchangeSegments(r, own, weft.ReadWrite)
		r.Handle(1, func(*weft.Message) {})
		fetched := make([]int, 1)
		// Later rounds use the shared-memory barrier.
		for round := 1; round <= countWarmUpCalls(r.Size())/2+20; round++ {
			for i := range 4 * r.Size() {
				requireNoError(weft.Update(r.ctx, array.At(i%r.Size()), 0, weft.Sum, 1))
			}
			requireNoError(remote.PutImplicit(r.ctx, 0, slices.Repeat([]int{round}, length)))
			requireNoError(r.Fence(r.ctx))
			requireNoError(remote.GetImplicit(r.ctx, fetched, 0))
			requireNoError(remote.Post(r.ctx, 1, nil, length, []int{round}))
			if round%2 == 0 {
				r.barrier()
			} else {
				requireValue(r.StartBarrier().Wait(r.ctx))
			}
			got := []int{array.Local()[0] / (4 * r.Size()), own[length-1], own[length], fetched[0]}
			require(slices.Equal(got, slices.Repeat([]int{round}, 4)), "round %d: got %v", round, got)
			r.barrier()
		}
	})
}

func TestBarrierThatWaitsForOneSidedOperationsCanBeCanceled(t *testing.T) {
	runOnTransports(t, []int{2}, func(r rank) {
		team := requireValue(r.Duplicate(r.ctx))
		array := requireValue(weft.NewArray[int](r.ctx, team, 1))
		if r.Rank() == 0 {
			requireNoError(array.At(1).Post(r.ctx, 1, nil, 0, []int{1})) // It has no handler yet.
			requireError(dropValue(team.StartBarrier().Wait(r.cancelAfter(10*time.Millisecond))), nil, "context canceled")
		}
		r.barrier()
		team.Handle(1, func(*weft.Message) {})
	})
}

func TestPeerDoneIgnoresTheOtherMembers(t *testing.T) {
	const failed, closed, alive = 1, 2, 3
	runOnTransports(t, []int{4}, func(r rank) {
		canceled, cancel := context.WithCancel(r.ctx)
		cancel()
		switch r.Rank() {
		case 0:
			for _, ended := range []int{failed, closed} {
				requireNoError(r.Peer(ended).Err())
				done := r.Peer(ended).Done()
				r.sendSignal(r.Peer(ended))
				<-done
				peerErr, isPeerError := errors.AsType[*weft.PeerError](r.Peer(ended).Err())
				require(isPeerError && peerErr.Rank == ended && errors.Is(peerErr, weft.ErrClosed) == (ended == closed), "got %v", peerErr)
			}
			select {
			case <-r.Peer(alive).Done():
				require(false, "a live peer is done: %v", r.Peer(alive).Err())
			default:
				r.sendSignal(r.Peer(alive))
			}
		case failed:
			r.waitForSignal(r.Peer(0))
			_ = r.Endpoint().Close(canceled)
		default:
			r.waitForSignal(r.Peer(0))
		}
	})
}
