package rpc

import (
	"context"
	"errors"
	"testing"

	"github.com/weft/weft"
)

// runInHandler calls body from an active-message handler of a new endpoint, and returns its result.
func (f *fixture) runInHandler(body func() error) error {
	world, err := weft.Join(f.ctx)
	f.requireNoError(err)
	defer killEndpoint(world.Endpoint())
	result := make(chan error, 1)
	world.Handle(1, func(*weft.Message) { result <- body() })
	f.requireNoError(world.Peer(0).Post(f.ctx, 1, nil))
	return f.receive(result)
}

func TestWaitingInAnActiveMessageHandlerFails(t *testing.T) {
	runOnTransports(t, func(f *fixture) {
		f.registerBlock()
		f.server.RegisterStream(echoStream, func(ctx context.Context, _ *ServerStream[[]byte, []byte]) error {
			<-ctx.Done()
			return nil
		})
		client := f.dial()
		unconnected, err := NewClient(client.endpoint, f.address)
		f.requireNoError(err)
		stream, err := client.OpenStream(f.ctx, echoStream, CallOptions{})
		f.requireNoError(err)
		for _, wait := range []func() error{
			func() error { return dropValue(client.Call(f.ctx, block, 1)) },
			func() error { return dropValue(unconnected.Call(f.ctx, block, 1)) },
			func() (err error) {
				for err == nil {
					err = stream.Send(make([]byte, 1<<10))
				}
				return err
			},
			func() error {
				stream.Header()
				return dropValue(stream.Recv())
			},
			func() error { return client.Close(f.ctx) },
		} {
			err := f.runInHandler(wait)
			f.require(errors.Is(err, weft.ErrInvalid), "got %v, expected ErrInvalid", err)
			f.requireError(err, FailedPrecondition, "a handler must not wait")
		}
		f.requireEcho(client)
	})
}
