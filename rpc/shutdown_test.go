package rpc

import (
	"bytes"
	"context"
	"errors"
	"sync/atomic"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/weft/weft"
)

func TestShutdownDrains(t *testing.T) {
	runOnTransports(t, func(f *fixture) {
		client, idle, fill := f.dial(), f.dial(), NewMethod[int, []byte]("fill")
		expected, buffer := newRandomBytes(0, 1<<20), make([]byte, 1<<20)
		started, resume := make(chan struct{}), make(chan struct{})
		f.server.Register(fill, func(ctx context.Context, _ int) ([]byte, error) {
			close(started)
			<-resume
			return expected, GetCall(ctx).Bulk[byte](0).Put(ctx, 0, expected)
		})
		f.registerEchoStream()
		stream := f.openEchoStream(f.ctx, client)
		var response []byte
		filled := runInBackground(func() (err error) {
			response, err = client.CallWith(f.ctx, fill, 0, CallOptions{Bulk: []Bulk{BulkOf(buffer, weft.Writable)}})
			return err
		})
		f.receive(started)
		shutdown := runInBackground(func() error { return f.server.Shutdown(f.ctx) })
		for _, c := range []*Client{client, idle} {
			var err error
			f.waitUntil(func() bool { _, err = c.Call(f.ctx, echo, nil); return err != nil })
			f.require(f.getError(err, Unavailable).NotRun, "%v does not have NotRun", err)
		}
		close(resume)
		f.requireNoError(f.receive(filled))
		f.require(bytes.Equal(response, expected) && bytes.Equal(buffer, expected), "the response or the bulk data is wrong")
		f.requireNoError(stream.Send(expected))
		stream.CloseSend()
		f.require(len(shutdown) == 0, "Shutdown returned while a stream was open")
		response, err := stream.Recv()
		f.require(bytes.Equal(response, expected), "the stream's response is wrong: %v", err)
		f.requireEOF(dropValue(stream.Recv()))
		f.requireNoError(f.receive(shutdown))
	})
}

func TestHandlersAreCanceledWhenTheConnectionEnds(t *testing.T) {
	runOnTransports(t, func(f *fixture) {
		calls := f.registerBlock()
		for _, test := range []struct {
			end  func(*Client)
			code Code
		}{
			{func(c *Client) { f.requireNoError(c.Close(f.ctx)) }, Canceled},
			{func(c *Client) { killEndpoint(c.endpoint) }, Unavailable},
			{func(*Client) { f.require(f.server.Shutdown(newCanceledContext()) != nil, "Shutdown did not fail") }, Unavailable},
		} {
			client := f.dial()
			result, call := startBlock(f.ctx, client, 0), f.receive(calls)
			test.end(client)
			f.require(!f.getError(f.receive(result), test.code).NotRun, "a call that has run has NotRun")
			f.receive(call.ctx.Done())
			f.require(f.getError(dropValue(client.Call(f.ctx, echo, nil)), test.code).NotRun, "a later call does not have NotRun")
		}
	})
}

// The handlers return nil when they are canceled, which must not look like a stream's normal end.
func TestAbortedShutdownFailsRunningAndQueuedCalls(t *testing.T) {
	const runningCount, queuedCount = 200, 10
	runOnTransports(t, func(f *fixture) {
		client, watch := f.dial(), NewStreamMethod[int, int]("watch")
		f.server.RegisterStream(watch, func(ctx context.Context, _ *ServerStream[int, int]) error {
			<-ctx.Done()
			return nil
		})
		var streams []*ClientStream[int, int]
		for range runningCount + queuedCount {
			stream, err := client.OpenStream(f.ctx, watch, CallOptions{})
			f.requireNoError(err)
			streams = append(streams, stream)
		}
		f.waitForQueuedCalls(queuedCount)
		f.require(f.server.Shutdown(newCanceledContext()) != nil, "Shutdown did not fail")
		for _, stream := range streams {
			f.requireError(dropValue(stream.Recv()), Unavailable)
		}
	}, WithMaxCalls(runningCount, runningCount+queuedCount))
}

func TestReconnectionRepeatsNoCall(t *testing.T) {
	runOnTransports(t, func(f *fixture) {
		client, calls := f.dial(), f.registerBlock()
		result := runInBackground(func() error {
			return dropValue(client.CallWith(f.ctx, block, 0, CallOptions{WaitForReady: true}))
		})
		f.receive(calls)
		killEndpoint(f.endpoint)
		f.require(!f.getError(f.receive(result), Unavailable).NotRun, "a call that has run has NotRun")
		f.requireError(dropValue(client.Call(f.ctx, echo, nil)), Unavailable, "refused")
		f.requireError(dropValue(Dial(f.ctx, client.endpoint, f.address)), Unavailable, f.address)

		waiting := runInBackground(func() error {
			return dropValue(client.CallWith(f.ctx, echo, nil, CallOptions{WaitForReady: true}))
		})
		f.waitUntil(func() bool { return client.getAttempt().backoff >= 4*minBackoff })
		f.startServer()
		f.requireNoError(f.receive(waiting))
		f.requireEcho(client)
	})
}

func TestGracefulRestartLosesAndRepeatsNoCall(t *testing.T) {
	runOnTransports(t, func(f *fixture) {
		var callCount, runCount atomic.Int64
		countRuns := WithServerInterceptors(func(ctx context.Context, _ any, next func(context.Context) error) error {
			runCount.Add(1)
			return next(ctx)
		})
		restart := func() {
			f.requireNoError(f.server.Shutdown(f.ctx))
			f.startServer(countRuns)
		}
		f.requireEcho(f.dial())
		restart()
		var isDone atomic.Bool
		var callers errgroup.Group
		client := f.dial()
		for caller := range 8 {
			callers.Go(func() (err error) {
				for ; err == nil && !isDone.Load(); callCount.Add(1) {
					_, err = client.CallWith(f.ctx, echo, make([]byte, caller*10_000), CallOptions{WaitForReady: true})
				}
				isDone.Store(true)
				return err
			})
		}
		for range 5 {
			before := callCount.Load()
			f.waitUntil(func() bool { return callCount.Load() > before+20 || isDone.Load() })
			restart()
		}
		isDone.Store(true)
		f.requireNoError(callers.Wait())
		f.require(callCount.Load() == runCount.Load(), "%d calls ran %d times", callCount.Load(), runCount.Load())
	})
}

func TestServeEndsWithItsListener(t *testing.T) {
	f := newFixture(t, []weft.Option{testSecret})
	listener, err := f.endpoint.Listen("127.0.0.1:0")
	f.requireNoError(err)
	served := runInBackground(func() error { return f.server.Serve(listener) })
	f.requireNoError(listener.Close())
	err = f.receive(served)
	f.require(errors.Is(err, weft.ErrClosed), "got %v", err)
}
