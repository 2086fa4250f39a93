package weft_test

import (
	"context"
	"errors"
	"sync"
	"testing"
	"time"

	"github.com/weft/weft"
)

func TestTestAndWaitAny(t *testing.T) {
	runOnTransports(t, []int{1, 2}, func(r rank) {
		var got [3][1]int
		requests := []weft.Request{weft.StartRecv(r.previous, 0, got[0][:]), weft.StartRecv(r.previous, 1, got[1][:]), {},
			weft.StartRecv(r.previous, 2, got[2][:])}
		i, _, err := weft.WaitAny(r.cancelAfter(time.Millisecond), requests)
		require(i == -1 && errors.Is(err, context.Canceled), "got %d, %v", i, err)
		_, found, err := weft.TryProbe[int](r.Any(), 1)
		require(!found && err == nil, "found %t, %v", found, err)
		for _, step := range [][2]int{{1, 1}, {2, 3}} {
			r.barrier()
			requireNoError(weft.Send(r.ctx, r.next, weft.Tag(step[0]), []int{42}))
			i, status, err := weft.WaitAny(r.ctx, requests)
			require(err == nil && i == step[1] && status.Tag == weft.Tag(step[0]) && got[step[0]][0] == 42,
				"got %d, %+v, %v", i, status, err)
		}
		r.barrier()
		requireNoError(weft.Send(r.ctx, r.next, 0, []int{43}))
		for completed := false; !completed; {
			_, completed, err = requests[0].Test()
			requireNoError(errors.Join(err, r.ctx.Err()))
		}
		require(got[0][0] == 43, "got %v", got)
		requireError(dropValue(requests[0].Wait(r.ctx)), weft.ErrInvalid, "already")
		i, _, err = weft.WaitAny(r.ctx, requests[1:])
		require(i == -1 && err == nil, "got %d, %v", i, err)
	})
}

func TestWaitAllCancelsAfterAFailure(t *testing.T) {
	runOnTransports(t, []int{1}, func(r rank) {
		never := weft.StartRecv(r.Any(), 1, make([]byte, 1))
		requireError(weft.WaitAll(r.ctx, weft.StartSend(r.Peer(9), 1, []byte{1}), never), weft.ErrInvalid, "rank 9")
		requireNoError(weft.Send(r.ctx, r.next, 1, []byte{1}))
		requireValue(weft.Probe[byte](r.ctx, r.Any(), 1))
	})
}

func TestCounters(t *testing.T) {
	runOnSegmentKinds(t, []int{2}, 100, func(r rank, _ []int, _, next weft.Remote[int]) {
		counter, src := r.Endpoint().NewCounter(), []int{1}
		for i := range 100 {
			counter.Track(next.StartPut(i, src))
		}
		counter.Add(5)
		requireNoError(counter.Wait(r.ctx, 105))
		never := weft.StartRecv(r.next, 1, []int{0})
		counter.Track(never)
		counter.Track(next.StartPut(100, src))
		requireError(counter.Wait(r.ctx, 106), weft.ErrInvalid, "index 100")
		never.Cancel()
		requireError(counter.Wait(r.ctx, 106), context.Canceled)
		succeeded, failed := counter.Read()
		require(succeeded == 105 && failed == 2, "counted %d and %d", succeeded, failed)
		counter.Set(7)
		requireNoError(counter.Wait(r.ctx, 7))
	})
}

func TestCounterReportsAFailureToTheTrackingGoroutine(t *testing.T) {
	runOnTransports(t, []int{1}, func(r rank) {
		counter := r.Endpoint().NewCounter()
		request := weft.StartRecv[byte](r.next, 1, nil)
		counter.Track(request)
		var waiter sync.WaitGroup
		var otherErr error
		waiter.Go(func() { otherErr = counter.Wait(r.ctx, 1) })
		request.Cancel()
		waiter.Wait()
		requireError(otherErr, nil, "context canceled")
		requireError(counter.Wait(r.ctx, 1), nil, "context canceled")
		requireNoError(counter.Wait(r.ctx, 0))
	})
}
