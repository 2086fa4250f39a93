// Kvcache hands a paged attention cache from a prefill process to a decode process, layer by layer, on package rpc.
// Each process keeps its pages on GPU 0, or in host memory if it has no GPU.
//
//	export KVCACHE_SECRET=$(openssl rand -hex 16)
//	kvcache decode localhost:7000 &
//	kvcache prefill localhost:7000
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
	"github.com/weft/weft/cuda"
	"github.com/weft/weft/rpc"
)

// The bulk buffer of a handoff is the prefill process's pool of pages. Each request lists the pages of the next layer, as offsets
// in that pool. The one response is the number of bytes that the decode process has verified.
var handoffMethod = rpc.NewStreamMethod[[]int, int]("kvcache.Handoff")

var errUsage = errors.New("usage: kvcache decode ADDRESS | kvcache prefill ADDRESS, with a secret in KVCACHE_SECRET")

func main() {
	flag.Usage = func() {
		fmt.Fprintln(flag.CommandLine.Output(), errUsage)
		fmt.Fprintln(flag.CommandLine.Output(), "Example: kvcache prefill localhost:7000")
	}
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	err := run(ctx, flag.Args(), os.Getenv("KVCACHE_SECRET"), os.Stdout)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func run(ctx context.Context, args []string, secret string, out io.Writer) (err error) {
	roles := map[string]func(context.Context, *weft.Endpoint, string, io.Writer) error{"decode": serveDecode, "prefill": runPrefill}
	if secret == "" || len(args) != 2 || roles[args[0]] == nil {
		return errUsage
	}
	endpoint, err := weft.Open(weft.WithSecret([]byte(secret)), cuda.Memory())
	if err != nil {
		return err
	}
	// Closing the endpoint frees its GPU memory too.
	defer func() { err = cmp.Or(err, endpoint.Close(context.WithoutCancel(ctx))) }()
	return roles[args[0]](ctx, endpoint, args[1], out)
}
