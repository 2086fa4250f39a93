package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/weft/weft"
	"github.com/weft/weft/rpc"
)

func runPrefill(ctx context.Context, endpoint *weft.Endpoint, address string, out io.Writer) (err error) {
	p, err := newPool(endpoint)
	if err != nil {
		return err
	}
	client, err := rpc.Dial(ctx, endpoint, address)
	if err != nil {
		return err
	}
	defer func() { err = cmp.Or(err, client.Close(ctx)) }()
	size, err := handOff(ctx, client, p, computePage)
	if err == nil {
		fmt.Fprintf(out, "handed off %d layers from %s: %d bytes verified\n", layerCount, p.location, size)
	}
	return err
}

// handOff announces each layer once it is computed, so the decode process reads it while the next one is computed.
func handOff(ctx context.Context, client *rpc.Client, p pool, compute func(layer, index int) []byte) (verifiedSize int, err error) {
	stream, err := client.OpenStream(ctx, handoffMethod, rpc.CallOptions{Bulk: []rpc.Bulk{p.bulk}})
	if err != nil {
		return 0, err
	}
	defer stream.Close()
	for layer, pages := range allocatePages() {
		for index, offset := range pages {
			if err := weft.CopyBuffer(ctx, p.memory.Slice(offset, offset+pageSize), weft.OnHost(compute(layer, index))); err != nil {
				return 0, err
			}
		}
		if err := stream.Send(pages); errors.Is(err, io.EOF) {
			break // The handler has ended, and Recv says why.
		} else if err != nil {
			return 0, err
		}
	}
	return stream.Recv()
}
