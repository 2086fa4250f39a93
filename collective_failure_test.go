package weft_test

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/weft/weft"
)

// runColdAndWarm runs body with short collectives as messages, and again once they use the shared-memory workspace.
func runColdAndWarm(t *testing.T, n int, body func(r rank)) {
	t.Run("cold", func(t *testing.T) { runOnTransports(t, []int{n}, body) })
	t.Run("warm", func(t *testing.T) { runOnTransports(t, []int{n}, func(r rank) { r.warmUp(); body(r) }) })
}

// messageBarrier waits until all ranks have called it, without using the team's collectives.
func (r rank) messageBarrier() {
	for other := range r.Size() {
		r.sendSignal(r.Peer(other))
	}
	for other := range r.Size() {
		r.waitForSignal(r.Peer(other))
	}
}

func TestInvalidCallOnEveryRankLeavesTheTeamUsable(t *testing.T) {
	runColdAndWarm(t, 3, func(r rank) {
		v := []float32{1, 2}
		requireError(weft.Allreduce(r.ctx, r.Team, v, v, weft.Xor), errors.ErrUnsupported, "Xor on float32")
		requireError(weft.Allreduce(r.ctx, r.Team, v, v, weft.Write), errors.ErrUnsupported)
		requireError(weft.Allreduce(r.ctx, r.Team, v[:1], v, weft.Sum), weft.ErrInvalid, "dst has 1")
		requireError(weft.Broadcast(r.ctx, r.Team, v, 3), weft.ErrInvalid, "root 3")
		requireError(weft.Broadcast(r.ctx, r.Team, []string{""}, 0), weft.ErrInvalid, "pointers")
		requireError(weft.Allgather(r.ctx, r.Team, v, v), weft.ErrInvalid, "need 6")
		requireError(weft.Alltoall(r.ctx, r.Team, v, v), weft.ErrInvalid, "multiple of 3")
		requireError(weft.Gather(r.ctx, r.Team, v, v, -1), weft.ErrInvalid, "root -1")
		requireError(weft.ReduceScatter(r.ctx, r.Team, v, v, weft.Sum), weft.ErrInvalid, "src has 2", "need 6")
		requireError(weft.AllgatherV(r.ctx, r.Team, v, v, []int{1, 1}), weft.ErrInvalid, "counts has 2 entries")
		requireError(weft.AllgatherV(r.ctx, r.Team, v, v, []int{2, 2, 2}), weft.ErrInvalid, "dst has 2", "adds up to 6")
		requireError(weft.ScatterV(r.ctx, r.Team, v, v, []int{1, 1, 1}, 0), weft.ErrInvalid, "dst has 2", "is 1")
		requireError(weft.GatherV(r.ctx, r.Team, v, v, []int{2, -1, 2}, 0), weft.ErrInvalid, "counts[1] cannot be -1")
		requireError(weft.AlltoallV(r.ctx, r.Team, v, v, []int{1, 1, 0}, []int{1, 1, 1}), weft.ErrInvalid, "srcCounts adds up to 3")
		requireError(weft.NewOperator[float32]("none", nil).Scan(r.ctx, r.Team, v, v), weft.ErrInvalid, "no combine function")
		requireError(dropValue(weft.StartScan(r.Team, v[:1], v, weft.Sum).Wait(r.ctx)), weft.ErrInvalid, "dst has 1")
		r.barrier()
	})
}

func TestInvalidCallOnOneRankFailsOnAll(t *testing.T) {
	runColdAndWarm(t, 5, func(r rank) {
		v := []int{1, 2}
		if r.Rank() == 3 {
			requireError(weft.Allreduce(r.ctx, r.Team, v, v[:1], weft.Sum), weft.ErrInvalid)
		} else {
			requireError(weft.Allreduce(r.ctx, r.Team, v, v, weft.Sum), weft.ErrMismatch, "rank 3", "src has 1")
		}
		r.messageBarrier()
	})
}

func TestCanceledCollectiveFailsOnAll(t *testing.T) {
	runColdAndWarm(t, 4, func(r rank) {
		switch r.Rank() {
		case 0:
			requireError(r.Barrier(r.cancelAfter(5*time.Millisecond)), context.Canceled)
		case 1, 2:
			err := r.Barrier(r.ctx)
			requirePeerError(err, 0)
			requireError(err, weft.ErrAborted)
		}
		r.messageBarrier()
	})
}

func TestRankThatClosesFailsTheCollective(t *testing.T) {
	runColdAndWarm(t, 4, func(r rank) {
		if r.Rank() == 3 {
			time.Sleep(5 * time.Millisecond)
			return
		}
		err := r.Barrier(r.ctx)
		requireError(err, weft.ErrClosed)
	})
}

func TestShortBufferOnTheRootFailsOnAll(t *testing.T) {
	runColdAndWarm(t, 3, func(r rank) {
		if err := weft.Scatter(r.ctx, r.Team, make([]int, 2), make([]int, 5), 1); r.Rank() == 1 {
			requireError(err, weft.ErrInvalid, "src has 5")
		} else {
			requireError(err, weft.ErrMismatch, "rank 1", "src has 5")
		}
		r.messageBarrier()
	})
}

func TestCancelingStartedCollectives(t *testing.T) {
	runColdAndWarm(t, 3, func(r rank) {
		if r.Rank() == 0 {
			first, second, third := r.StartBarrier(), r.StartBarrier(), r.StartBarrier()
			second.Cancel()
			requireError(dropValue(second.Wait(r.ctx)), context.Canceled)
			r.sendSignal(r.Peer(1))
			requireValue(first.Wait(r.ctx))
			requireError(dropValue(third.Wait(r.ctx)), weft.ErrAborted)
		} else {
			if r.Rank() == 1 {
				r.waitForSignal(r.Peer(0))
			}
			r.barrier()
			requirePeerError(r.Barrier(r.ctx), 0)
		}
		r.messageBarrier()
	})
	runColdAndWarm(t, 2, func(r rank) {
		if r.Rank() == 0 {
			v := make([]int, 50_000)
			request := weft.StartAllreduce(r.Team, v, v, weft.Sum)
			time.Sleep(2 * time.Millisecond) // until it is in progress
			requireError(dropValue(request.Wait(r.cancelAfter(time.Millisecond))), context.Canceled)
			clear(v)
		}
		r.messageBarrier()
	})
}

// The call is waiting for the others or is in progress. A root copies its own block last of all.
func TestWaitInAHandlerReleasesCollectiveBuffers(t *testing.T) {
	const n, mark = 300_000, -1
	for _, othersCall := range []bool{false, true} {
		runColdAndWarm(t, 3, func(r rank) {
			dst, src := make([]int, n), make([]int, r.Size()*n)
			if r.Rank() != 0 {
				r.waitForSignal(r.Peer(0))
				if r.Rank() == 1 {
					requireNoError(r.Peer(0).Post(r.ctx, 1, nil))
				}
				if othersCall {
					_ = weft.Scatter(r.ctx, r.Team, dst, src, 0) // it may or may not finish
				}
				r.messageBarrier()
				return
			}
			request, waited := weft.StartScatter(r.Team, dst, src, 0), make(chan error, 1)
			r.Handle(1, func(*weft.Message) {
				_, err := request.Wait(r.ctx)
				for i := range dst {
					dst[i], src[i] = mark, i
				}
				waited <- err
			})
			time.Sleep(2 * time.Millisecond) // until it is in progress
			r.sendSignal(r.Peer(1))
			r.sendSignal(r.Peer(2))
			if err := <-waited; err != nil {
				requireError(err, weft.ErrInvalid, "a handler must not wait")
				require(r.Barrier(r.ctx) != nil, "a collective succeeded after one was abandoned")
			}
			r.messageBarrier()
			i := slices.IndexFunc(dst, func(v int) bool { return v != mark })
			require(i < 0, "element %d was written after Wait had returned", i)
		})
	}
}

func TestClosingEndsStartedCollectives(t *testing.T) {
	runColdAndWarm(t, 2, func(r rank) {
		if r.Rank() == 0 {
			first, second := r.StartBarrier(), r.StartBarrier()
			requireNoError(r.Endpoint().Close(r.ctx))
			requireError(dropValue(first.Wait(r.ctx)), weft.ErrClosed)
			requireError(dropValue(second.Wait(r.ctx)), weft.ErrClosed)
		}
	})
}

func TestOperatorThatPanicsFailsTheCollective(t *testing.T) {
	faulty := weft.NewOperator("faulty", func(int, int) int { panic("no such value") })
	runColdAndWarm(t, 3, func(r rank) {
		v := []int{1}
		requireError(faulty.Allreduce(r.ctx, r.Team, v, v), nil, "the operator panicked: no such value")
		r.messageBarrier()
	})
}

// crashIgnoringError is crash for a rank that the others may precede in closing, which makes its own Close succeed.
func (r rank) crashIgnoringError() {
	ctx, cancel := context.WithCancel(r.ctx)
	cancel()
	_ = r.Endpoint().Close(ctx)
}

func TestRankFailureFailsALongCollective(t *testing.T) {
	runColdAndWarm(t, 4, func(r rank) {
		v := slices.Repeat([]int{1}, 50_000)
		requireNoError(weft.Allreduce(r.ctx, r.Team, v, v, weft.Sum))
		r.messageBarrier()
		if r.Rank() == 2 {
			r.crashIgnoringError()
			return
		}
		requirePeerError(weft.Allreduce(r.ctx, r.Team, v, v, weft.Sum), 2)
	})
}

func TestManyInvalidCallsAheadOfPeersRevokeTheTeam(t *testing.T) {
	const calls = 5000
	invalidCalls := func(r rank) {
		for range calls {
			requireError(weft.Broadcast(r.ctx, r.Team, []int{0}, -1), weft.ErrInvalid)
		}
	}
	runOnPair(t, func(r rank) {
		invalidCalls(r)
		requireNoError(r.next.Post(r.ctx, 0, nil))
		requireNoError(r.Flush(r.ctx))
		r.sendSignal(r.next)
		requireError(r.Barrier(r.ctx), weft.ErrMismatch, "invalid call")
		r.sendSignal(r.next)
	}, func(r rank) {
		r.Handle(0, func(*weft.Message) {})
		r.waitForSignal(r.next)
		invalidCalls(r)
		requireError(r.Barrier(r.ctx), weft.ErrMismatch, "invalid call")
		r.waitForSignal(r.next)
	})
}

// Only the collective makes progress, so the handler runs on its stack.
func TestHandlerNestedInABufferCollectiveCannotWaitForIt(t *testing.T) {
	runOnPair(t, func(r rank) {
		r.messageBarrier()
		request, waited := weft.StartBroadcastBuffer(r.Team, weft.OnHost(make([]int, 10)), 1), make(chan error, 1)
		r.Handle(1, func(*weft.Message) { waited <- dropValue(request.Wait(r.ctx)) })
		r.sendSignal(r.next)
		requireError(<-waited, weft.ErrInvalid, "a handler must not wait")
		r.messageBarrier()
	}, func(r rank) {
		r.messageBarrier()
		r.waitForSignal(r.next)
		requireNoError(r.next.Post(r.ctx, 1, nil))
		r.messageBarrier()
	})
}

// Each survivor closes its endpoint as soon as it fails, while others still wait for it.
func TestSurvivorsThatCloseAreNotReportedAsFailed(t *testing.T) {
	const dead = 3
	for _, hosts := range [][]int{{0, 0, 1, 1, 1}, {0, 0, 0, 0, 0, 0, 0}} {
		runOnTransports(t, []int{len(hosts)}, func(r rank) {
			r.warmUp()
			if r.Rank() == dead {
				r.messageBarrier()
				r.crashIgnoringError()
				return
			}
			r.messageBarrier()
			requirePeerError(r.Barrier(r.ctx), dead)
		}, withHosts(hosts))
	}
}

// Each member cancels its transfers and closes the team as soon as it fails.
func TestOnlyTheRankThatCancelsIsReported(t *testing.T) {
	runOnTransports(t, []int{4}, func(r rank) {
		for round := range 12 {
			team, ctx, failedRank := requireValue(r.Duplicate(r.ctx)), r.ctx, round%r.Size()
			if r.Rank() == failedRank {
				ctx = r.cancelAfter(time.Duration(1+round) * time.Millisecond)
			}
			var err error
			for v := make([]int, 60_000); err == nil; {
				err = weft.Allreduce(ctx, team, v, v, weft.Sum)
			}
			if r.Rank() != failedRank {
				requirePeerError(err, failedRank)
			}
			requireError(team.Close(r.ctx), weft.ErrAborted)
		}
	}, withHosts([]int{0, 0, 1, 1}))
}

func TestCanceledCloseBehindAStartedCollectiveFailsOnAll(t *testing.T) {
	runColdAndWarm(t, 3, func(r rank) {
		v := []int{1}
		duplicate := rank{requireValue(r.Duplicate(r.ctx)), r.ctx, nil, nil}
		if r.Rank() == 0 {
			request := weft.StartAllreduce(r.Team, v, v, weft.Sum)
			requireError(r.Close(r.cancelAfter(5*time.Millisecond)), context.Canceled)
			requireError(dropValue(request.Wait(r.ctx)), nil)
		}
		duplicate.barrier()
		if r.Rank() != 0 {
			// Rank 0's part in the first call may be done.
			_ = weft.Allreduce(r.ctx, r.Team, v, v, weft.Sum)
			requirePeerError(r.Barrier(r.cancelAfter(10*time.Second)), 0)
		}
		duplicate.messageBarrier()
	})
}

// A namedCall is a collective call, and the text by which an error must name it.
type namedCall struct {
	name string
	call func(r rank) error
}

func newAllreduceCall[T weft.Number](count int, op weft.Op) namedCall {
	return namedCall{fmt.Sprintf("Allreduce of %d %T by %v", count, *new(T), op), func(r rank) error {
		v := make([]T, count)
		return weft.Allreduce(r.ctx, r.Team, v, v, op)
	}}
}

func newTypedBroadcastCall[T any](count, root int, name string) namedCall {
	return namedCall{name, func(r rank) error { return weft.Broadcast(r.ctx, r.Team, make([]T, count), root) }}
}

func newBroadcastCall(count, root int) namedCall {
	return newTypedBroadcastCall[int64](count, root, fmt.Sprintf("Broadcast of %d int64 with root %d", count, root))
}

func newGatherCall(root int) namedCall {
	return namedCall{fmt.Sprintf("Gather of 1 int64 with root %d", root), func(r rank) error {
		return weft.Gather(r.ctx, r.Team, make([]int, r.Size()), []int{0}, root)
	}}
}

func newAllgatherVCall(counts ...int) namedCall {
	return namedCall{"AllgatherV", func(r rank) error {
		return weft.AllgatherV(r.ctx, r.Team, make([]byte, 6), make([]byte, counts[r.Rank()]), counts)
	}}
}

func newOperatorCall(name string) namedCall {
	return namedCall{"by an Operator", func(r rank) error {
		return weft.NewOperator(name, func(a, b int) int { return a + b }).Allreduce(r.ctx, r.Team, []int{0}, []int{0})
	}}
}

func newAlltoallVCall(counts ...int) namedCall {
	return namedCall{"AlltoallV", func(r rank) error {
		return weft.AlltoallV(r.ctx, r.Team, make([]byte, 4), make([]byte, counts[0]+3), []int{1, 1, 1, 1}, counts)
	}}
}

var (
	barrierCall = namedCall{"Barrier", func(r rank) error { return r.Barrier(r.ctx) }}
	splitCall   = namedCall{"Split", func(r rank) error { return dropValue(r.Split(r.ctx, 0, 0)) }}
)

// Rank 3 makes the second call of each pair, and the others the first.
var mismatchedCalls = map[string][2]namedCall{
	"operator":               {newAllreduceCall[int64](1, weft.Sum), newAllreduceCall[int64](1, weft.Max)},
	"type":                   {newAllreduceCall[int64](9, weft.Sum), newAllreduceCall[float64](9, weft.Sum)},
	"count":                  {newAllreduceCall[int32](1, weft.Sum), newAllreduceCall[int32](2, weft.Sum)},
	"empty":                  {newAllreduceCall[int32](1, weft.Sum), newAllreduceCall[int32](0, weft.Sum)},
	"either algorithm":       {newAllreduceCall[int64](8192, weft.Sum), newAllreduceCall[int64](8193, weft.Sum)},
	"short and long":         {newAllreduceCall[int64](512, weft.Sum), newAllreduceCall[int64](100_000, weft.Sum)},
	"collective":             {barrierCall, newAllreduceCall[int64](0, weft.Sum)},
	"workspace and messages": {barrierCall, newAlltoallVCall(1, 1, 1, 1)},
	"setup":                  {splitCall, barrierCall},
	"both send":              {newBroadcastCall(1, 0), newBroadcastCall(1, 3)},
	"no rank sends":          {newBroadcastCall(1, 3), newBroadcastCall(1, 0)},
	"both send long":         {newBroadcastCall(20_000, 0), newBroadcastCall(20_000, 3)},
	"no rank receives":       {newGatherCall(3), newGatherCall(0)},
	"one rank is ahead":      {newBroadcastCall(1, 3), newGatherCall(1)},
	"broadcast type":         {newBroadcastCall(2, 0), newTypedBroadcastCall[float64](2, 0, "Broadcast of 2 float64")},
	"layout": {
		newTypedBroadcastCall[struct{ a, b int32 }](1, 0, "1 struct"),
		newTypedBroadcastCall[struct{ a float64 }](1, 0, "element layout"),
	},
	"counts":          {newAllgatherVCall(1, 2, 1, 2), newAllgatherVCall(2, 1, 1, 2)},
	"operator's name": {newOperatorCall("sum"), newOperatorCall("total")},
	"pairwise counts": {newAlltoallVCall(1, 1, 1, 1), newAlltoallVCall(2, 1, 1, 1)},
}

func TestMismatchNamesBothCalls(t *testing.T) {
	// Much of the time is spent waiting for stall detection, so the cases run concurrently.
	var cases sync.WaitGroup
	for name, pair := range mismatchedCalls {
		cases.Go(func() {
			t.Run(name, func(t *testing.T) {
				runColdAndWarm(t, 4, func(r rank) {
					// A rank that only sends may detect the mismatch in a later call.
					err := cmp.Or(pair[r.Rank()/3].call(r), r.Barrier(r.ctx), r.Barrier(r.ctx))
					requireError(err, weft.ErrMismatch, pair[0].name, pair[1].name)
					if r.Barrier(r.ctx) == nil {
						require(false, "a barrier succeeded after %v", err)
					}
					r.messageBarrier()
				})
			})
		})
	}
	cases.Wait()
}

// runInTree runs body on 12 ranks that synchronize along a tree. Ranks 0 and 8 are its roots.
func runInTree(t *testing.T, body func(r rank)) {
	runRanks(t, 12, func(r rank) { r.warmUp(); body(r) }, teamConfig{make([]int, 12), true, false}.getOptions()...)
}

func TestMismatchInTheTreeNamesBothCalls(t *testing.T) {
	var cases sync.WaitGroup
	for name, deviatingRank := range map[string]int{
		"operator": 8, "count": 11, "short and long": 0, "collective": 3,
		"both send long": 3, "no rank receives": 3, "one rank is ahead": 8,
	} {
		cases.Go(func() {
			t.Run(name, func(t *testing.T) {
				runInTree(t, func(r rank) {
					pair := mismatchedCalls[name]
					call := pair[0].call
					if r.Rank() == deviatingRank {
						call = pair[1].call
					}
					requireError(cmp.Or(call(r), r.Barrier(r.ctx), r.Barrier(r.ctx)), weft.ErrMismatch, pair[0].name, pair[1].name)
					r.messageBarrier()
				})
			})
		})
	}
	cases.Wait()
}

func TestRankThatClosesOrCancelsInTheTreeIsReported(t *testing.T) {
	for _, leavingRank := range []int{8, 11} {
		runInTree(t, func(r rank) {
			if r.Rank() != leavingRank {
				err := r.Barrier(r.ctx)
				requireError(err, weft.ErrClosed)
				requirePeerError(err, leavingRank)
			}
		})
		runInTree(t, func(r rank) {
			if r.Rank() == leavingRank {
				requireError(r.Barrier(r.cancelAfter(5*time.Millisecond)), context.Canceled)
			} else if r.Rank() != 3 {
				requirePeerError(r.Barrier(r.ctx), leavingRank)
			}
			r.messageBarrier()
		})
	}
}

// A long alltoall writes to other ranks' staging buffers, which may hold the unread data of a mismatched broadcast.
func TestMismatchedAlltoallDoesNotCorruptABroadcast(t *testing.T) {
	const ranks, block, reader, root = 3, 32 << 10, 0, 2
	for earlier := range 6 {
		runRanks(t, ranks, func(r rank) {
			alltoall := func() error {
				return weft.Alltoall(r.ctx, r.Team, make([]byte, ranks*block), randomBytes(1, ranks*block))
			}
			r.warmUp()
			for range earlier {
				requireNoError(alltoall())
			}
			buf, expected := make([]byte, 2*block), randomBytes(2, 2*block)
			var err error
			switch r.Rank() {
			case root:
				err = weft.Broadcast(r.ctx, r.Team, expected, root)
				r.sendSignal(r.previous)
			case reader:
				r.waitForSignal(r.next)
				time.Sleep(5 * time.Millisecond)
				err = weft.Broadcast(r.ctx, r.Team, buf, root)
				require(err != nil || bytes.Equal(buf, expected), "after %d alltoalls, the broadcast returned wrong data", earlier)
			default:
				r.waitForSignal(r.next)
				r.sendSignal(r.previous)
				err = alltoall()
			}
			requireError(cmp.Or(err, r.Barrier(r.ctx), r.Barrier(r.ctx)), weft.ErrMismatch, "Alltoall", "Broadcast")
			r.messageBarrier()
		}, weft.WithTransport(listTransports()[0]))
	}
}

func TestRanksThatOnlySendDetectAMismatchAtClose(t *testing.T) {
	for name, end := range map[string]func(r rank) error{
		"team":     func(r rank) error { return r.Close(r.ctx) },
		"endpoint": func(r rank) error { return r.Endpoint().Close(r.ctx) },
	} {
		t.Run(name, func(t *testing.T) {
			runColdAndWarm(t, 2, func(r rank) {
				requireNoError(newBroadcastCall(1, r.Rank()).call(r))
				r.messageBarrier()
				requireError(end(r), weft.ErrMismatch, "root 0", "root 1")
			})
		})
	}
}

// The sequence numbers in tags wrap after 4,096 calls. By then an unreceived message must have been detected.
func TestStaleMessageNeverMatchesALaterCall(t *testing.T) {
	runOnTransports(t, []int{2}, func(r rank) {
		var err error
		for calls := 0; calls < 4096 && err == nil; calls++ {
			err = newBroadcastCall(1, r.Rank()).call(r)
		}
		requireError(err, weft.ErrMismatch, "root 0", "root 1")
		r.messageBarrier()
	})
}

func TestCallNumbersWrap(t *testing.T) {
	runOnTransports(t, []int{2}, func(r rank) {
		for call := range 9000 {
			v := []int{call * r.Rank()}
			requireNoError(weft.Broadcast(r.ctx, r.Team, v, 1))
			if v[0] != call {
				require(false, "call %d returned %d", call, v[0])
			}
		}
	})
}
