package main

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"io"
	"sync"

	"github.com/weft/weft"
	"github.com/weft/weft/rpc"
)

// decoder has pages for one cache, which mu guards.
type decoder struct {
	mu sync.Mutex
	pool
}

// serveDecode returns when ctx has ended.
func serveDecode(ctx context.Context, endpoint *weft.Endpoint, address string, out io.Writer) error {
	p, err := newPool(endpoint)
	if err != nil {
		return err
	}
	listener, err := endpoint.Listen(address)
	if err != nil {
		return err
	}
	fmt.Fprintf(out, "decoding in %s, listening on %s\n", p.location, listener.Addr())
	server := rpc.NewServer()
	server.RegisterStream(handoffMethod, (&decoder{pool: p}).receiveCache)
	defer context.AfterFunc(ctx, func() { _ = server.Shutdown(ctx) })() // The calls in progress get an error.
	return server.Serve(listener)
}

func (d *decoder) receiveCache(ctx context.Context, stream *rpc.ServerStream[[]int, int]) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	source, layers := rpc.GetCall(ctx).Bulk[byte](0), allocatePages()
	var gets []weft.Request
	var err error
	for _, pages := range layers {
		var sourcePages []int
		if sourcePages, err = stream.Recv(); err != nil {
			break
		}
		// Between the GPUs of one host, this is one kernel for all the pages of the layer.
		gets = append(gets, source.StartGetBufferLayout(d.memory, weft.Indexed(pageSize, pages...), weft.Indexed(pageSize, sourcePages...)))
	}
	// A handler must complete its gets before it returns.
	if err := cmp.Or(err, weft.WaitAll(ctx, gets...)); err != nil {
		return err
	}
	got := make([]byte, pageSize)
	for layer, pages := range layers {
		for index, offset := range pages {
			if err := weft.CopyBuffer(ctx, weft.OnHost(got), d.memory.Slice(offset, offset+pageSize)); err != nil {
				return err
			}
			if !bytes.Equal(got, computePage(layer, index)) {
				return rpc.Errorf(rpc.DataLoss, "page %d of layer %d is wrong", index, layer)
			}
		}
	}
	return stream.Send(layerCount * pagesPerLayer * pageSize)
}
