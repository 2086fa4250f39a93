package main

import (
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/weft/weft"
	"github.com/weft/weft/rpc"
)

func put(ctx context.Context, client *rpc.Client, name string, in io.Reader) error {
	value, err := io.ReadAll(in)
	if err == nil {
		_, err = client.CallWith(ctx, putMethod, name, rpc.CallOptions{Bulk: []rpc.Bulk{rpc.BulkOf(value, weft.Readable)}})
	}
	return err
}

func get(ctx context.Context, client *rpc.Client, name string, out io.Writer) error {
	value, err := client.Call(ctx, getMethod, name)
	if err == nil {
		_, err = out.Write(value)
	}
	return err
}

func list(ctx context.Context, client *rpc.Client, out io.Writer) error {
	stream, err := client.OpenStream(ctx, listMethod, rpc.CallOptions{})
	if err != nil {
		return err
	}
	defer stream.Close()
	for err == nil {
		var name string
		name, err = stream.Recv()
		if err == nil {
			_, err = fmt.Fprintln(out, name)
		}
	}
	if errors.Is(err, io.EOF) {
		return nil
	}
	return err
}
