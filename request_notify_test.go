package weft_test

import (
	"context"
	"testing"
	"time"

	"github.com/weft/weft"
)

func TestNotifyCoversEveryKindOfRequest(t *testing.T) {
	runOnSegmentKinds(t, []int{2}, 1, func(r rank, _ []int, _, next weft.Remote[int]) {
		r.Handle(1, func(*weft.Message) {})
		sum := []int{1}
		requests := []weft.Request{
			{}, weft.StartSend(r.next, 1, []int{1}), weft.StartRecv(r.next, 1, []int{0}), next.StartPut(0, []int{1}),
			r.next.StartPost(1, nil), weft.StartAllreduce(r.Team, sum, sum, weft.Sum),
		}
		// It is unbuffered, so every notification finds it full.
		completed := make(chan weft.Request)
		for _, request := range requests {
			request.Notify(completed)
		}
		for range requests {
			r.takeCompleted(completed)
		}
		require(sum[0] == 2, "the sum is %d", sum[0])
		weft.StartSend(r.Peer(9), 1, sum).Notify(completed)
		requireError(dropValue((<-completed).Wait(r.ctx)), weft.ErrInvalid, "rank 9")
	})
}

func TestNotifyIsReplacedAndLeavesTheRequestToWait(t *testing.T) {
	runOnTransports(t, []int{1}, func(r rank) {
		first, second := make(chan weft.Request, 2), make(chan weft.Request, 2)
		replaced, removed := weft.StartRecv(r.next, 1, []int{0}), weft.StartRecv(r.next, 2, []int{0})
		replaced.Notify(first)
		replaced.Notify(second)
		removed.Notify(first)
		removed.Notify(nil)
		removed.Cancel()
		requireError(dropValue(replaced.Wait(r.cancelAfter(time.Millisecond))), context.Canceled)
		require(len(first) == 0 && len(second) == 1 && <-second == replaced, "the channels have %d and %d requests", len(first), len(second))
	})
}

func TestANotifiedRequestCountsAsAwaited(t *testing.T) {
	runOnTransports(t, []int{2}, func(r rank) {
		// Both ranks wait for a rendezvous before they receive, which only deadlock avoidance resolves.
		completed, data := make(chan weft.Request, 1), make([]byte, 1<<17)
		weft.StartSend(r.next, 1, data).Notify(completed)
		r.takeCompleted(completed)
		requireValue(weft.Recv(r.ctx, r.next, 1, data))
		r.barrier()
		if r.Rank() == 0 {
			weft.StartRecv(r.Any(), 1, data).Notify(completed)
			requireError(dropValue(requireValue(r.Endpoint().AwaitChannel(r.ctx, completed)).Wait(r.ctx)), weft.ErrClosed)
		}
	})
}

func TestAwaitChannelFailsInAHandler(t *testing.T) {
	runOnTransports(t, []int{1}, func(r rank) {
		other := requireValue(r.NewEndpoint(r.ctx)).Endpoint()
		var errs []error
		r.Handle(1, func(*weft.Message) {
			for _, e := range []*weft.Endpoint{r.Endpoint(), other} {
				errs = append(errs, dropValue(e.AwaitChannel(r.ctx, make(chan int))))
			}
		})
		requireNoError(r.next.Post(r.ctx, 1, nil))
		requireNoError(r.Await(r.ctx, func() bool { return len(errs) == 2 }))
		for _, err := range errs {
			requireError(err, weft.ErrInvalid, "a handler must not wait")
		}
		requireNoError(other.Close(r.ctx))
	})
}
