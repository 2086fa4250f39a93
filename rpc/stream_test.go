package rpc

import (
	"bytes"
	"context"
	"errors"
	"io"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weft/weft"
)

func echoUntilEOF(_ context.Context, stream *ServerStream[[]byte, []byte]) error {
	for {
		request, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err == nil {
			err = stream.Send(request)
		}
		if err != nil {
			return err
		}
	}
}

func (f *fixture) registerEchoStream() { f.server.RegisterStream(echoStream, echoUntilEOF) }

func (f *fixture) openStream[Req, Resp any](
	ctx context.Context, client *Client, m StreamMethod[Req, Resp],
) *ClientStream[Req, Resp] {
	f.Helper()
	stream, err := client.OpenStream(ctx, m, CallOptions{})
	f.requireNoError(err)
	f.Cleanup(stream.Close)
	return stream
}

func (f *fixture) openEchoStream(ctx context.Context, client *Client) *ClientStream[[]byte, []byte] {
	f.Helper()
	return f.openStream(ctx, client, echoStream)
}

func (f *fixture) requireEOF(err error) {
	f.Helper()
	f.require(errors.Is(err, io.EOF), "got %v, expected io.EOF", err)
}

func TestStreamKeepsOrderAcrossSizes(t *testing.T) {
	const messageCount = 3000
	getSize := func(i int) int {
		if i%200 < len(sizes) && i < 600 {
			return sizes[i%200]
		}
		return i % 500
	}
	runOnTransports(t, func(f *fixture) {
		f.registerEchoStream()
		client := f.dial()
		stream := f.openEchoStream(f.ctx, client)
		sent := runInBackground(func() error {
			defer stream.CloseSend()
			for i := range messageCount {
				request := newRandomBytes(i, getSize(i))
				if err := stream.Send(request); err != nil {
					return err
				}
				clear(request)
			}
			return nil
		})
		for i := range messageCount {
			response, err := stream.Recv()
			f.require(err == nil && bytes.Equal(response, newRandomBytes(i, getSize(i))), "response %d is wrong: %v", i, err)
		}
		f.requireEOF(dropValue(stream.Recv()))
		f.requireEOF(dropValue(stream.Recv()))
		f.requireNoError(f.receive(sent))
		f.waitForFreeSlots(client)
	})
}

func TestSlowReaderBlocksOnlyItsOwnStream(t *testing.T) {
	runOnTransports(t, func(f *fixture) {
		client, flood := f.dial(), NewStreamMethod[int, []byte]("flood")
		var sentCount atomic.Int64
		result := make(chan error, 1)
		f.server.RegisterStream(flood, func(_ context.Context, stream *ServerStream[int, []byte]) error {
			size, err := stream.Recv()
			for ; err == nil; sentCount.Add(1) {
				err = stream.Send(make([]byte, size))
			}
			result <- err
			return err
		})
		for size, expected := range map[int]int64{1024 - messageCost: 1024, 1 << 20: 4, 8 << 20: 1} {
			sentCount.Store(0)
			stream := f.openStream(f.ctx, client, flood)
			f.requireNoError(stream.Send(size))
			f.waitUntil(func() bool { return sentCount.Load() >= expected })
			f.requireEcho(client)
			f.require(sentCount.Load() == expected,
				"%d messages of %d bytes were sent, expected %d", sentCount.Load(), size, expected)
			stream.Close()
			f.requireError(f.receive(result), Canceled)
			f.requireError(dropValue(stream.Recv()), Canceled)
			f.waitForFreeSlots(client)
		}
		f.requireNoError(f.server.Shutdown(f.ctx))
	})
}

func TestResponsesPrecedeTheStreamsError(t *testing.T) {
	runOnTransports(t, func(f *fixture) {
		client, method := f.dial(), NewStreamMethod[int, []byte]("fail")
		f.server.RegisterStream(method, func(ctx context.Context, stream *ServerStream[int, []byte]) error {
			call := GetCall(ctx)
			err := errors.Join(call.AddHeader(Metadata{"h": {"1"}}), stream.Send([]byte{1}), stream.Send(newRandomBytes(0, 1<<20)),
				call.AddTrailer(Metadata{"t": {"2"}}))
			return Errorf(DataLoss, "%v, %v", err, call.AddHeader(Metadata{}))
		})
		stream := f.openStream(f.ctx, client, method)
		f.require(stream.Header().Get("h") == "1", "the header is %v", stream.Header())
		f.waitUntil(func() bool { return errors.Is(stream.Send(0), io.EOF) })
		for _, expected := range [][]byte{{1}, newRandomBytes(0, 1<<20)} {
			response, err := stream.Recv()
			f.require(bytes.Equal(response, expected), "got %d bytes, %v", len(response), err)
		}
		f.requireError(dropValue(stream.Recv()), DataLoss, "<nil>, ", "header", "already been sent")
		f.require(stream.Trailer().Get("t") == "2", "the trailer is %v", stream.Trailer())
		f.requireEcho(client)
	}, WithMaxCalls(1, 1))
}

func TestEndedStreamHoldsNoSlot(t *testing.T) {
	runOnTransports(t, func(f *fixture) {
		f.registerEchoStream()
		client := f.dial()
		unread := f.openEchoStream(f.ctx, client)
		f.requireNoError(unread.Send([]byte("unread")))
		unread.CloseSend()
		next := f.openEchoStream(f.ctx, client)
		response, err := unread.Recv()
		f.require(string(response) == "unread", "got %q, %v", response, err)
		unread.Close()
		f.requireNoError(next.Send(nil))
		f.requireNoError(dropValue(next.Recv()))
	}, WithMaxCalls(1, 1))
}

func TestStreamErrors(t *testing.T) {
	runOnTransports(t, func(f *fixture) {
		f.registerEchoStream()
		client := f.dial(WithMaxResponseSize(5))
		f.requireError(dropValue(f.openStream(f.ctx, client, NewStreamMethod[int, int]("missing")).Recv()), Unimplemented, "missing")
		f.requireError(dropValue(f.openStream(f.ctx, client, NewStreamMethod[[]byte, []byte](echo.Name())).Recv()),
			InvalidArgument, "unary")

		stream := f.openEchoStream(f.ctx, client)
		f.requireError(stream.Send(make([]byte, 11)), ResourceExhausted, "WithMaxRequestSize")
		f.requireNoError(stream.Send(make([]byte, 6)))
		f.requireError(dropValue(stream.Recv()), ResourceExhausted, "WithMaxResponseSize")

		ctx, cancel := context.WithCancel(f.ctx)
		stream = f.openEchoStream(ctx, client)
		received := runInBackground(func() error { return dropValue(stream.Recv()) })
		cancel()
		f.requireError(f.receive(received), Canceled)
		f.require(stream.Header() == nil, "a canceled stream has a header")

		stream = f.openEchoStream(f.ctx, client)
		stream.CloseSend()
		f.require(stream.Send(nil) != nil, "Send succeeded after CloseSend")
		f.requireEOF(dropValue(stream.Recv()))
		f.waitForFreeSlots(client)

		stream = f.openEchoStream(f.ctx, client)
		killEndpoint(f.endpoint)
		f.requireError(dropValue(stream.Recv()), Unavailable)
	}, WithMaxRequestSize(10))
}

func TestFailureNeverMatchesEOF(t *testing.T) {
	f := newFixture(t, []weft.Option{testSecret})
	codec := JSON()
	codec.Unmarshal = func([]byte, any) error { return io.EOF }
	method := NewStreamMethod[int, []string]("undecodable", WithCodec(codec))
	f.server.RegisterStream(method, func(_ context.Context, stream *ServerStream[int, []string]) error { return stream.Send(nil) })
	_, err := f.openStream(f.ctx, f.dial(), method).Recv()
	f.requireError(err, Internal, "cannot be decoded: EOF")
	f.require(!errors.Is(err, io.EOF), "%v looks like the normal end of the stream", err)
}

// lateContext has a deadline whose timer has yet to fire.
type lateContext struct{ context.Context }

func (lateContext) Deadline() (time.Time, bool) { return time.Now().Add(20 * time.Millisecond), true }

func TestDeadlineAtTheServerIsNoNormalEnd(t *testing.T) {
	f := newFixture(t, []weft.Option{testSecret})
	f.server.RegisterStream(echoStream, func(ctx context.Context, _ *ServerStream[[]byte, []byte]) error {
		<-ctx.Done()
		return nil
	})
	f.requireError(dropValue(f.openEchoStream(lateContext{f.ctx}, f.dial()).Recv()), DeadlineExceeded)
}

func TestCancellationTakesEffectAtOnce(t *testing.T) {
	f := newFixture(t, []weft.Option{testSecret})
	results := make(chan error, 1)
	f.server.RegisterStream(echoStream, func(ctx context.Context, stream *ServerStream[[]byte, []byte]) error {
		stream.SendHeader()
		results <- dropValue(stream.Recv())
		GetCall(ctx).Cancel()
		results <- stream.Send(nil)
		return nil
	})
	client := f.dial()
	for i := range 20 {
		ctx, cancel := context.WithCancel(f.ctx)
		stream := f.openEchoStream(ctx, client)
		stream.Header()
		if i%2 == 0 {
			cancel()
		}
		stream.CloseSend()
		if i%2 == 0 {
			// The handler must not take a canceled upload for a complete one.
			f.requireError(f.receive(results), Canceled)
		} else {
			f.requireEOF(f.receive(results))
		}
		f.requireError(f.receive(results), Canceled)
		cancel()
	}
}

func TestSendDoesNotKeepTheProgramsBytes(t *testing.T) {
	f := newFixture(t, []weft.Option{testSecret})
	method, sent := NewStreamMethod[int, *Buffer]("reuse"), make(chan error, 1)
	f.server.RegisterStream(method, func(_ context.Context, stream *ServerStream[int, *Buffer]) error {
		reused, replaced := newRandomBytes(0, maxInlineSize+1), NewBuffer(1)
		replaced.Bytes = reused
		err := errors.Join(stream.Send(&Buffer{Bytes: reused}), stream.Send(replaced))
		clear(reused)
		sent <- err
		return nil
	})
	stream := f.openStream(f.ctx, f.dial(), method)
	f.requireNoError(f.receive(sent))
	for i := range 2 {
		response, err := stream.Recv()
		f.requireNoError(err)
		f.require(bytes.Equal(response.Bytes, newRandomBytes(0, maxInlineSize+1)), "response %d changed after Send had returned", i)
	}
}
