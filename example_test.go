package weft_test

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log"

	"github.com/weft/weft"
)

// Run by go test, each example is a job of one rank. They work with any number.

func Example() {
	weft.Main(func(ctx context.Context, world *weft.Team) error {
		ranks := []int{1}
		if err := weft.Allreduce(ctx, world, ranks, ranks, weft.Sum); err != nil {
			return err
		}
		fmt.Printf("rank %d of %d\n", world.Rank(), ranks[0])
		return nil
	})
	// Output: rank 0 of 1
}

func ExampleSendRecv() {
	weft.Main(func(ctx context.Context, world *weft.Team) error {
		right := world.Peer((world.Rank() + 1) % world.Size())
		halo := make([]float64, 8)
		status, err := weft.SendRecv(ctx, right, 7, []float64{1.5, 2.5}, world.Any(), 7, halo)
		fmt.Println(halo[:status.Len], "from rank", status.From)
		return err
	})
	// Output: [1.5 2.5] from rank 0
}

func ExampleTeam_Handle() {
	const request, reply weft.HandlerID = 1, 2
	weft.Main(func(ctx context.Context, world *weft.Team) error {
		world.Handle(request, func(m *weft.Message) {
			if err := m.Reply(reply, nil, []byte("hello, "), m.Payload); err != nil {
				fmt.Println(err)
			}
		})
		var greeting string
		world.Handle(reply, func(m *weft.Message) { greeting = string(m.Payload) })

		if err := world.Peer(0).Post(ctx, request, nil, []byte("weft")); err != nil {
			return err
		}
		err := world.Await(ctx, func() bool { return greeting != "" })
		fmt.Println(greeting)
		return err
	})
	// Output: hello, weft
}

func ExampleStartRecv() {
	weft.Main(func(ctx context.Context, world *weft.Team) error {
		type particle struct{ X, Y float64 }
		left := world.Peer((world.Rank() + world.Size() - 1) % world.Size())
		right := world.Peer((world.Rank() + 1) % world.Size())

		arriving := make([]particle, 2)
		receive := weft.StartRecv(left, 1, arriving)
		send := weft.StartSend(right, 1, []particle{{1, 2}, {3, 4}})
		// Both make progress while the rank computes.
		err := weft.WaitAll(ctx, receive, send)
		fmt.Println(arriving)
		return err
	})
	// Output: [{1 2} {3 4}]
}

func ExampleRecvAppend() {
	weft.Main(func(ctx context.Context, world *weft.Team) error {
		if err := weft.Send(ctx, world.Peer(0), 42, []byte("any length")); err != nil || world.Rank() != 0 {
			return err
		}
		for range world.Size() {
			text, status, err := weft.RecvAppend[byte](ctx, world.Any(), weft.AnyTag, nil)
			if err != nil {
				return err
			}
			fmt.Printf("%q from rank %d with tag %d\n", text, status.From, status.Tag)
		}
		return nil
	})
	// Output: "any length" from rank 0 with tag 42
}

func ExampleCounter() {
	weft.Main(func(ctx context.Context, world *weft.Team) error {
		counter, got := world.Endpoint().NewCounter(), make([]int, world.Size())
		for rank := range world.Size() {
			counter.Track(weft.StartRecv(world.Peer(rank), 1, got[rank:rank+1]))
			counter.Track(weft.StartSend(world.Peer(rank), 1, []int{100 + world.Rank()}))
		}
		err := counter.Wait(ctx, uint64(2*world.Size()))
		fmt.Println(got)
		return err
	})
	// Output: [100]
}

func ExampleEndpoint_Stats() {
	weft.Main(func(ctx context.Context, world *weft.Team) error {
		self := world.Peer(world.Rank())
		if _, err := weft.SendRecv(ctx, self, 1, make([]float64, 100), self, 1, make([]float64, 100)); err != nil {
			return err
		}
		for _, peer := range world.Endpoint().Stats().Peers {
			fmt.Println(peer.SentBytes, "bytes to rank", peer.Rank)
		}
		return nil
	})
	// Output: 800 bytes to rank 0
}

// The server and its client would usually be two programs.
func ExampleOpen() {
	ctx, secret := context.Background(), weft.WithSecret([]byte(rand.Text()))
	server, serverErr := weft.Open(secret)
	client, clientErr := weft.Open(secret)
	if err := cmp.Or(serverErr, clientErr); err != nil {
		log.Fatal(err)
	}
	listener, err := server.Listen("127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}

	toServer, err := client.Dial(ctx, listener.Addr().String())
	if err != nil {
		log.Fatal(err)
	}
	if err := cmp.Or(weft.Send(ctx, toServer.Peer(0), 1, []byte("hello")), client.Close(ctx)); err != nil {
		log.Fatal(err)
	}

	toClient, err := listener.Accept(ctx)
	if err != nil {
		log.Fatal(err)
	}
	for err == nil {
		var text []byte
		if text, _, err = weft.RecvAppend(ctx, toClient.Peer(1), 1, text); err == nil {
			fmt.Printf("%s\n", text)
		}
	}
	if peer, ok := errors.AsType[*weft.PeerError](err); ok && errors.Is(err, weft.ErrClosed) {
		fmt.Println("rank", peer.Rank, "has closed")
	}
	if err := server.Close(ctx); err != nil {
		log.Fatal(err)
	}
	// Output:
	// hello
	// rank 1 has closed
}
