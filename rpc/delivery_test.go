package rpc

import (
	"context"
	"io"
	"math"
	"net"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/weft/weft"
)

// A proxy forwards one TCP connection. While allowance, which counts down the client's bytes, is
// negative, it holds the server's bytes until resume is called.
type proxy struct {
	allowance          atomic.Int64
	resume, disconnect func()
}

// startProxy puts a proxy in front of the server, for the next client.
func (f *fixture) startProxy() *proxy {
	listener, err := net.Listen("tcp", getLoopbackAddress())
	f.requireNoError(err)
	server, err := net.Dial("tcp", f.address)
	f.requireNoError(err)
	f.address = listener.Addr().String()
	resumed, resume := context.WithCancel(f.ctx)
	disconnected, disconnect := context.WithCancel(f.ctx)
	p := &proxy{resume: resume, disconnect: disconnect}
	p.allowance.Store(math.MaxInt64)
	var goroutines sync.WaitGroup
	forward := func(destination, source net.Conn, beforeWrite func(size int)) {
		context.AfterFunc(disconnected, func() { _ = source.Close() })
		_, _ = io.Copy(writerFunc(func(data []byte) (int, error) {
			beforeWrite(len(data))
			return destination.Write(data)
		}), source)
	}
	goroutines.Go(func() {
		client, err := listener.Accept()
		_ = listener.Close()
		if err != nil {
			return
		}
		goroutines.Go(func() { forward(server, client, func(size int) { p.allowance.Add(-int64(size)) }) })
		forward(client, server, func(int) {
			if p.allowance.Load() < 0 {
				<-resumed.Done()
			}
		})
	})
	f.Cleanup(func() {
		_, _ = listener.Close(), server.Close()
		disconnect()
		resume()
		goroutines.Wait()
	})
	return p
}

type writerFunc func([]byte) (int, error)

func (w writerFunc) Write(data []byte) (int, error) { return w(data) }

// A receiver that is short of memory acknowledges a long active message, so its Post can fail although it has arrived.
func TestFailedPostOfARequest(t *testing.T) {
	t.Parallel()
	for name, test := range map[string]struct {
		isDelivered bool
		code        Code
	}{
		"canceled before delivery":    {false, Canceled},
		"canceled after delivery":     {true, Canceled},
		"disconnected after delivery": {true, Unavailable},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t, []weft.Option{testSecret, weft.WithTransport("tcp"), weft.WithBudget(512 << 10)}, WithMaxCalls(2, 1))
			hold, started := NewMethod[[]byte, int]("hold"), make(chan struct{}, 1)
			f.server.Register(hold, func(ctx context.Context, _ []byte) (int, error) {
				started <- struct{}{}
				<-ctx.Done()
				return 0, nil
			})
			proxy := f.startProxy()
			client := f.dial()
			proxy.allowance.Store(map[bool]int64{true: maxInlineSize}[test.isDelivered])
			ctx, cancel := context.WithCancel(f.ctx)
			defer cancel()
			// The metadata makes the frame too long to be sent eagerly.
			request, options := make([]byte, maxInlineSize), CallOptions{Metadata: Metadata{"key": nil}}
			result := runInBackground(func() error { return dropValue(client.CallWith(ctx, hold, request, options)) })
			if test.isDelivered {
				f.receive(started)
			} else {
				f.waitUntil(func() bool { return proxy.allowance.Load() < 0 && len(client.conn.Load().tokens) == 1 })
			}
			map[Code]func(){Canceled: cancel, Unavailable: proxy.disconnect}[test.code]()
			failure := f.getError(f.receive(result), test.code)
			f.require(!test.isDelivered || !failure.NotRun, "the call has run, but its error has NotRun: %v", failure)
			if test.code == Canceled {
				proxy.resume()
				f.requireEcho(client)
			}
		})
	}
}

func TestNotRunCoversEveryAttemptOfAnInterceptor(t *testing.T) {
	f := newFixture(t, []weft.Option{testSecret})
	f.registerEchoStream()
	isFirstAttemptSent := true
	client := f.dial(WithClientInterceptors(func(ctx context.Context, _ *ClientCall, next func(context.Context) error) error {
		if !isFirstAttemptSent {
			return io.ErrNoProgress
		}
		f.requireNoError(next(ctx))
		return next(newCanceledContext())
	}))
	for _, code := range []Code{Canceled, Unknown} {
		isFirstAttemptSent = code == Canceled
		for _, err := range []error{
			dropValue(client.Call(f.ctx, echo, nil)), dropValue(client.OpenStream(f.ctx, echoStream, CallOptions{})),
		} {
			f.require(f.getError(err, code).NotRun != isFirstAttemptSent, "%v has the wrong NotRun", err)
		}
	}
}
