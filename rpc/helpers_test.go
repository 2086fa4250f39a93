package rpc

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"os"
	"runtime"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/weft/weft"
)

func TestMain(m *testing.M) {
	if address := os.Getenv(soakAddressVariable); address != "" {
		runSoakServer(address)
		return
	}
	goleak.VerifyTestMain(m)
}

const hangTimeout = 30 * time.Second

var (
	testSecret = weft.WithSecret([]byte("the secret of the rpc tests"))
	// sizes lie on both sides of each change of protocol.
	sizes = []int{0, 1, 8 << 10, 8<<10 + 1, maxInlineSize, maxInlineSize + 1, 3<<20 + 5}

	echo       = NewMethod[[]byte, []byte]("test.Echo")
	block      = NewMethod[int, int]("test.Block")
	echoStream = NewStreamMethod[[]byte, []byte]("test.EchoStream")
)

// getLoopbackAddress returns, on Linux, an address at which no other package's test can take the port of a restarting server.
func getLoopbackAddress() string {
	if runtime.GOOS != "linux" {
		return "127.0.0.1:0"
	}
	return fmt.Sprintf("127.1.%d.%d:0", rand.IntN(256), 1+rand.IntN(254))
}

// fixture is a server with the method echo. Its checks must be called on the test's goroutine.
type fixture struct {
	testing.TB
	ctx      context.Context
	options  []weft.Option
	endpoint *weft.Endpoint
	server   *Server
	address  string
}

func runOnTransports(t *testing.T, test func(*fixture), opts ...ServerOption) {
	t.Parallel()
	for _, transport := range []string{"shm", "tcp"} {
		t.Run(transport, func(t *testing.T) {
			test(newFixture(t, []weft.Option{testSecret, weft.WithTransport(transport)}, opts...))
		})
	}
}

func newFixture(tb testing.TB, options []weft.Option, opts ...ServerOption) *fixture {
	ctx, cancel := context.WithTimeout(tb.Context(), hangTimeout)
	tb.Cleanup(cancel)
	f := &fixture{TB: tb, ctx: ctx, options: options, address: getLoopbackAddress()}
	f.startServer(opts...)
	return f
}

func (f *fixture) openEndpoint() *weft.Endpoint {
	e, err := weft.Open(f.options...)
	f.requireNoError(err)
	f.Cleanup(func() { killEndpoint(e) })
	return e
}

// killEndpoint looks to its peers like the end of its process.
func killEndpoint(e *weft.Endpoint) { _ = e.Close(newCanceledContext()) }

func newCanceledContext() context.Context {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	return ctx
}

// startServer starts a new server at the address of the previous one.
func (f *fixture) startServer(opts ...ServerOption) {
	f.endpoint = f.openEndpoint()
	server := NewServer(append([]ServerOption{WithLogger(slog.New(slog.DiscardHandler))}, opts...)...)
	server.Register(echo, func(_ context.Context, request []byte) ([]byte, error) { return request, nil })
	listener, err := f.endpoint.Listen(f.address)
	f.requireNoError(err)
	f.server, f.address = server, listener.Addr().String()
	served := runInBackground(func() error { return server.Serve(listener) })
	f.Cleanup(func() {
		_ = server.Shutdown(newCanceledContext())
		if err := <-served; err != nil && !errors.Is(err, weft.ErrClosed) {
			f.Errorf("Serve: %v", err)
		}
	})
}

func (f *fixture) dial(opts ...ClientOption) *Client {
	client, err := Dial(f.ctx, f.openEndpoint(), f.address, opts...)
	f.requireNoError(err)
	f.Cleanup(func() { _ = client.Close(newCanceledContext()) })
	return client
}

// blockedCall is a call of the method block. Its handler returns the request once resume is closed.
type blockedCall struct {
	ctx     context.Context
	request int
	resume  chan struct{}
}

func (f *fixture) registerBlock() <-chan blockedCall {
	calls := make(chan blockedCall, 1000)
	f.server.Register(block, func(ctx context.Context, request int) (int, error) {
		call := blockedCall{ctx, request, make(chan struct{})}
		calls <- call
		select {
		case <-call.resume:
		case <-f.ctx.Done():
		}
		return request, nil
	})
	return calls
}

func startBlock(ctx context.Context, client *Client, request int) <-chan error {
	return runInBackground(func() error {
		response, err := client.Call(ctx, block, request)
		if err == nil && response != request {
			return errors.New("the response is that of another call")
		}
		return err
	})
}

func runInBackground(run func() error) <-chan error {
	result := make(chan error, 1)
	go func() { result <- run() }()
	return result
}

func (f *fixture) receive[T any](c <-chan T) T {
	f.Helper()
	select {
	case value := <-c:
		return value
	case <-f.ctx.Done():
		f.Fatal("timeout")
		panic("unreachable")
	}
}

func (f *fixture) waitUntil(condition func() bool) {
	f.Helper()
	for !condition() {
		f.requireNoError(f.ctx.Err())
		time.Sleep(time.Millisecond)
	}
}

// waitForQueuedCalls returns once the server has count calls that wait for their turn.
func (f *fixture) waitForQueuedCalls(count int) {
	f.Helper()
	f.waitUntil(func() bool {
		f.server.mu.Lock()
		defer f.server.mu.Unlock()
		queuedCount := 0
		for _, conn := range f.server.ready {
			queuedCount += len(conn.queue)
		}
		return queuedCount == count
	})
}

// waitForFreeSlots returns once the server has ended every call of client.
func (f *fixture) waitForFreeSlots(client *Client) {
	f.Helper()
	f.waitUntil(func() bool { return len(client.conn.Load().tokens) == 0 })
}

func (f *fixture) require(condition bool, format string, args ...any) {
	f.Helper()
	if !condition {
		f.Fatalf(format, args...)
	}
}

func (f *fixture) requireNoError(err error) {
	f.Helper()
	f.require(err == nil, "unexpected error: %v", err)
}

func (f *fixture) requireError(err error, code Code, texts ...string) {
	f.Helper()
	_ = f.getError(err, code, texts...)
}

// getError returns err as an *Error, which must have code and contain each of texts.
func (f *fixture) getError(err error, code Code, texts ...string) *Error {
	f.Helper()
	failure, isError := errors.AsType[*Error](err)
	f.require(isError && failure.Code == code, "got %.300v, expected the code %v", err, code)
	for _, text := range texts {
		f.require(strings.Contains(failure.Message, text), "got %.300v, expected it to contain %q", err, text)
	}
	return failure
}

func (f *fixture) requireEcho(client *Client) {
	f.Helper()
	response, err := client.Call(f.ctx, echo, []byte("request"))
	f.require(string(response) == "request", "got the echo %q, %v", response, err)
}

func dropValue[T any](_ T, err error) error { return err }

func newRandomBytes(seed, size int) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(seed), byte(seed >> 8)}).Read(data)
	return data
}
