package rpc

import (
	"context"
	"errors"
	"slices"
	"testing"

	"github.com/weft/weft"
)

func TestBulkBuffersLastAsLongAsTheCall(t *testing.T) {
	runOnTransports(t, func(f *fixture) {
		client, reverse := f.dial(), NewMethod[int, int]("reverse")
		kept := make(chan weft.Remote[int32], 1)
		f.server.Register(reverse, func(ctx context.Context, _ int) (int, error) {
			call := GetCall(ctx)
			source, destination := call.Bulk[int32](0), call.Bulk[int32](1)
			kept <- destination
			values := make([]int32, source.Len())
			if source.Put(ctx, 0, values) == nil || destination.Get(ctx, values, 0) == nil ||
				call.Bulk[int32](2).Put(ctx, 0, nil) == nil {
				return 0, errors.New("an access without the right succeeded")
			}
			err := source.Get(ctx, values, 0)
			slices.Reverse(values)
			return call.BulkCount(), errors.Join(err, destination.Put(ctx, 0, values))
		})
		source, destination := make([]int32, 300_000), make([]int32, 300_000)
		for i := range source {
			source[i] = int32(i)
		}
		options := CallOptions{Bulk: []Bulk{BulkOf(source, weft.Readable), BulkOf(destination, weft.Writable)}}
		count, err := client.CallWith(f.ctx, reverse, 0, options)
		slices.Reverse(destination)
		f.require(count == 2 && slices.Equal(source, destination), "got %d buffers, %v", count, err)
		err = f.receive(kept).Put(f.ctx, 0, []int32{-1})
		f.require(errors.Is(err, weft.ErrInvalid) && destination[0] == 0, "a put after the call gave %v", err)

		for text, buffers := range map[string][]Bulk{
			"buffer 1 is zero": {BulkOf(source, weft.Readable), {}},
			"pointers":         {BulkOf([]string{""}, weft.Readable)},
			"rights":           {BulkOf(source, 0)},
			"cuda.Memory":      {BulkOnDevice(0, 4096, 1, weft.Readable)},
		} {
			f.requireError(dropValue(client.CallWith(f.ctx, reverse, 0, CallOptions{Bulk: buffers})), InvalidArgument, text)
		}
		f.requireError(dropValue(client.CallWith(f.ctx, reverse, 0, CallOptions{Bulk: make([]Bulk, MaxBulkCount+1)})),
			ResourceExhausted, "257")
	})
}

// The race detector also checks that no put follows the end of the call.
func TestCancellationStopsABulkTransfer(t *testing.T) {
	runOnTransports(t, func(f *fixture) {
		client, unary, streaming := f.dial(), NewMethod[int, int]("fill"), NewStreamMethod[int, int]("fillStream")
		cancels, results := make(chan context.CancelFunc, 1), make(chan error, 1)
		fillUntilRevoked := func(ctx context.Context) (err error) {
			cancel, ones := <-cancels, slices.Repeat([]byte{1}, 1<<20)
			for err == nil {
				err = GetCall(ctx).Bulk[byte](0).Put(f.ctx, 0, ones)
				cancel()
			}
			results <- err
			return err
		}
		f.server.Register(unary, func(ctx context.Context, _ int) (int, error) { return 0, fillUntilRevoked(ctx) })
		f.server.RegisterStream(streaming, func(ctx context.Context, _ *ServerStream[int, int]) error {
			return fillUntilRevoked(ctx)
		})
		buffer := make([]byte, 1<<20)
		options := CallOptions{Bulk: []Bulk{BulkOf(buffer, weft.ReadWrite)}}
		for _, call := range []func(context.Context) error{
			func(ctx context.Context) error { return dropValue(client.CallWith(ctx, unary, 0, options)) },
			func(ctx context.Context) error {
				stream, err := client.OpenStream(ctx, streaming, options)
				f.requireNoError(err)
				return dropValue(stream.Recv())
			},
		} {
			ctx, cancel := context.WithCancel(f.ctx)
			cancels <- cancel
			f.requireError(call(ctx), Canceled)
			f.require(buffer[len(buffer)-1] == 1, "the first put has not arrived")
			clear(buffer)
			err := f.receive(results)
			f.require(errors.Is(err, weft.ErrInvalid) && !slices.Contains(buffer, 1),
				"the buffer was written after the call: %v", err)
		}
	})
}
