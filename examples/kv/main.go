// Kv is a key-value server and its client, on package rpc. It needs no launcher.
//
//	export KV_SECRET=$(openssl rand -hex 16)
//	kv serve localhost:7000 &
//	kv put localhost:7000 picture <picture.png
//	kv get localhost:7000 picture >copy.png
//	kv list localhost:7000
package main

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"

	"github.com/weft/weft"
	"github.com/weft/weft/rpc"
)

var (
	// A put's request is the name, and its bulk buffer is the value.
	putMethod  = rpc.NewMethod[string, struct{}]("kv.Put")
	getMethod  = rpc.NewMethod[string, []byte]("kv.Get")
	listMethod = rpc.NewStreamMethod[struct{}, string]("kv.List")
)

var errUsage = errors.New(
	"usage: kv serve ADDRESS | kv put ADDRESS NAME <FILE | kv get ADDRESS NAME | kv list ADDRESS, with a secret in KV_SECRET")

func main() {
	flag.Usage = func() {
		fmt.Fprintln(flag.CommandLine.Output(), errUsage)
		fmt.Fprintln(flag.CommandLine.Output(), "Example: kv put localhost:7000 picture <picture.png")
	}
	flag.Parse()
	if err := run(context.Background(), flag.Args(), os.Getenv("KV_SECRET"), os.Stdin, os.Stdout); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func run(ctx context.Context, args []string, secret string, in io.Reader, out io.Writer) (err error) {
	argumentCounts := map[string]int{"serve": 2, "put": 3, "get": 3, "list": 2}
	if secret == "" || len(args) == 0 || len(args) != argumentCounts[args[0]] {
		return errUsage
	}
	endpoint, err := weft.Open(weft.WithSecret([]byte(secret)))
	if err != nil {
		return err
	}
	// Closing the endpoint closes its listener and its connections.
	defer func() { err = cmp.Or(err, endpoint.Close(context.WithoutCancel(ctx))) }()
	if args[0] == "serve" {
		ctx, stop := signal.NotifyContext(ctx, os.Interrupt)
		defer stop()
		return serve(ctx, endpoint, args[1], out)
	}
	client, err := rpc.Dial(ctx, endpoint, args[1])
	if err != nil {
		return err
	}
	defer func() { err = cmp.Or(err, client.Close(ctx)) }()
	switch args[0] {
	case "put":
		return put(ctx, client, args[2], in)
	case "get":
		return get(ctx, client, args[2], out)
	}
	return list(ctx, client, out)
}
