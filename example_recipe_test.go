package weft_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/weft/weft"
)

// receiveMany packs messages into buffer, and calls consume with each, until fewer than minFree elements are left.
func receiveMany[T any](ctx context.Context, from *weft.Peer, buffer []T, minFree int, consume func(weft.Status, []T)) error {
	for len(buffer) >= minFree {
		status, err := weft.Recv(ctx, from, weft.AnyTag, buffer)
		if err != nil {
			return err // A message that does not fit remains queued for the next buffer.
		}
		consume(status, buffer[:status.Len:status.Len])
		buffer = buffer[status.Len:]
	}
	return nil
}

// A multi-receive buffer, as with libfabric's FI_MULTI_RECV, is a loop that receives into the rest of a slice.
func ExampleRecv_multiReceive() {
	weft.Main(func(ctx context.Context, world *weft.Team) error {
		self := world.Peer(world.Rank())
		for _, word := range []string{"one", "two", "three"} {
			if err := weft.Send(ctx, self, 0, []byte(word)); err != nil {
				return err
			}
		}
		buffer := make([]byte, 16)
		err := receiveMany(ctx, world.Any(), buffer, 8, func(_ weft.Status, message []byte) { fmt.Printf("%s ", message) })
		fmt.Printf("in %s\n", buffer[:11])
		return err
	})
	// Output: one two three in onetwothree
}

// A trigger is an operation that starts once a counter has reached threshold.
type trigger struct {
	threshold uint64
	start     func() weft.Request
}

// runTriggers starts triggers, which are sorted by threshold, and has completions count them. To end ctx cancels the rest.
func runTriggers(ctx context.Context, counter, completions *weft.Counter, triggers ...trigger) error {
	for _, t := range triggers {
		if err := counter.Wait(ctx, t.threshold); err != nil {
			return err
		}
		completions.Track(t.start())
	}
	return nil
}

// Triggered operations, as with libfabric's FI_TRIGGER, are a goroutine that waits for a counter.
func ExampleCounter_triggered() {
	weft.Main(func(ctx context.Context, world *weft.Team) error {
		self, halves := world.Peer(world.Rank()), make([]int, 2)
		received, forwarded := world.Endpoint().NewCounter(), world.Endpoint().NewCounter()
		received.Track(weft.StartRecv(self, 1, halves[:1]))
		received.Track(weft.StartRecv(self, 2, halves[1:]))
		triggerErr := make(chan error, 1)
		go func() {
			triggerErr <- runTriggers(ctx, received, forwarded, trigger{2, func() weft.Request { return weft.StartSend(self, 3, halves) }})
		}()

		whole := make([]int, 2)
		err := weft.WaitAll(ctx, weft.StartSend(self, 2, []int{20}), weft.StartSend(self, 1, []int{10}), weft.StartRecv(self, 3, whole))
		fmt.Println(whole)
		return errors.Join(err, <-triggerErr, forwarded.Wait(ctx, 1))
	})
	// Output: [10 20]
}

// A non-blocking Duplicate is a goroutine that joins the group of all ranks. Join is not a collective of the old team,
// so that team's collectives can continue meanwhile.
func ExampleGroup_Join_nonblocking() {
	weft.Main(func(ctx context.Context, world *weft.Team) error {
		var duplicate *weft.Team
		joined := make(chan error, 1)
		go func() {
			var err error
			duplicate, err = world.Range(0, world.Size(), 1).Join(ctx)
			joined <- err
		}()
		if err := errors.Join(world.Barrier(ctx), <-joined); err != nil {
			return err
		}
		fmt.Println(duplicate.Size() == world.Size())
		return duplicate.Close(ctx)
	})
	// Output: true
}

// In place of GASNet-EX's negotiated payload, build each payload in one buffer. It stays in the cache, and is free when Post returns.
func ExamplePeer_Post_reusedBuffer() {
	weft.Main(func(ctx context.Context, world *weft.Team) error {
		world.Handle(1, func(m *weft.Message) { fmt.Printf("%s\n", m.Payload) })
		payload := make([]byte, 0, 1024)
		for step := range 2 {
			payload = fmt.Appendf(payload[:0], "step %d", step)
			if err := world.Peer(0).Post(ctx, 1, nil, payload); err != nil {
				return err
			}
		}
		return world.Flush(ctx)
	})
	// Output:
	// step 0
	// step 1
}

// WaitAny waits for a limited time, and cancels nothing.
func ExampleWaitAny_timeout() {
	weft.Main(func(ctx context.Context, world *weft.Team) error {
		self, data := world.Peer(world.Rank()), []int{0}
		receive := weft.StartRecv(self, 1, data)
		limited, cancel := context.WithTimeout(ctx, time.Millisecond)
		defer cancel()
		_, _, err := weft.WaitAny(limited, []weft.Request{receive})
		fmt.Println(err)

		err = weft.WaitAll(ctx, weft.StartSend(self, 1, []int{42}), receive)
		fmt.Println(data)
		return err
	})
	// Output:
	// context deadline exceeded
	// [42]
}

func ExampleRequest_Notify() {
	weft.Main(func(ctx context.Context, world *weft.Team) error {
		self, data := world.Peer(world.Rank()), []int{0}
		completed, timeout := make(chan weft.Request, 1), time.After(time.Millisecond)
		weft.StartRecv(self, 1, data).Notify(completed)
		for {
			select {
			case <-timeout:
				if err := weft.Send(ctx, self, 1, []int{42}); err != nil {
					return err
				}
			case request := <-completed:
				status, err := request.Wait(ctx)
				fmt.Println(data, "with tag", status.Tag)
				return err
			}
		}
	})
	// Output: [42] with tag 1
}

func ExampleClaim() {
	weft.Main(func(ctx context.Context, world *weft.Team) error {
		if err := weft.Send(ctx, world.Peer(world.Rank()), 1, []int{1, 2, 3}); err != nil {
			return err
		}
		claimed, err := weft.Claim[int](ctx, world.Any(), weft.AnyTag)
		if err != nil {
			return err
		}
		data := make([]int, claimed.Len)
		err = claimed.Recv(ctx, data)
		fmt.Println(data)
		return err
	})
	// Output: [1 2 3]
}

// sendRecvLayout is SendRecv with layouts, and the tag 0. With the caller as both peers, it is MPI_Pack or MPI_Unpack.
func sendRecvLayout[T any](
	ctx context.Context, to *weft.Peer, src []T, srcLayout weft.Layout, from *weft.Peer, dst []T, dstLayout weft.Layout,
) error {
	receive := weft.StartRecvLayout(from, 0, dst, dstLayout)
	sendErr := weft.SendLayout(ctx, to, 0, src, srcLayout)
	if sendErr != nil {
		receive.Cancel()
	}
	_, err := receive.Wait(ctx)
	return cmp.Or(sendErr, err)
}

// A message to the caller packs or unpacks, for a call that takes only slices. No other receive may match it meanwhile.
func ExampleSendLayout_pack() {
	weft.Main(func(ctx context.Context, world *weft.Team) error {
		self, matrix, packed := world.Peer(world.Rank()), []int{1, 2, 3, 4, 5, 6}, make([]int, 3)
		firstColumn, lastColumn := weft.Strided(0, weft.Dim{Count: 3, Stride: 2}), weft.Strided(1, weft.Dim{Count: 3, Stride: 2})
		if err := sendRecvLayout(ctx, self, matrix, firstColumn, self, packed, weft.Layout{}); err != nil {
			return err
		}
		if err := weft.Scan(ctx, world, packed, packed, weft.Sum); err != nil {
			return err
		}
		err := sendRecvLayout(ctx, self, packed, weft.Layout{}, self, matrix, lastColumn)
		fmt.Println(matrix)
		return err
	})
	// Output: [1 1 3 3 5 5]
}
