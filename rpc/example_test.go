package rpc_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	"github.com/weft/weft"
	"github.com/weft/weft/rpc"
)

var divide = rpc.NewMethod[[2]int, int]("calculator.Divide")

func Example() {
	ctx := context.Background()
	endpoint, err := weft.Open(weft.WithSecret([]byte("use 16 or more random bytes")))
	if err != nil {
		log.Fatal(err)
	}
	listener, err := endpoint.Listen("127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	server := rpc.NewServer()
	server.Register(divide, func(_ context.Context, operands [2]int) (int, error) {
		if operands[1] == 0 {
			return 0, rpc.Errorf(rpc.InvalidArgument, "the divisor is zero")
		}
		return operands[0] / operands[1], nil
	})
	served := make(chan error)
	go func() { served <- server.Serve(listener) }()

	client, err := rpc.Dial(ctx, endpoint, listener.Addr().String())
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(client.Call(ctx, divide, [2]int{84, 2}))
	fmt.Println(client.Call(ctx, divide, [2]int{1, 0}))
	fmt.Println(errors.Join(client.Close(ctx), server.Shutdown(ctx), <-served, endpoint.Close(ctx)))
	// Output:
	// 42 <nil>
	// 0 rpc: InvalidArgument: the divisor is zero
	// <nil>
}
