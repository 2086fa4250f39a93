package rpc

import (
	"context"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/weft/weft"
)

func TestSizeLimits(t *testing.T) {
	const limit = 100 << 10
	runOnTransports(t, func(f *fixture) {
		client := f.dial()
		f.requireNoError(dropValue(client.Call(f.ctx, echo, make([]byte, limit))))
		_, err := client.Call(f.ctx, echo, make([]byte, limit+1))
		f.require(f.getError(err, ResourceExhausted, "request has 102401 bytes", "102400", "WithMaxRequestSize").NotRun,
			"it has run")
		for _, responseLimit := range []int{10, limit - 1} {
			client = f.dial(WithMaxResponseSize(responseLimit))
			f.requireError(dropValue(client.Call(f.ctx, echo, make([]byte, responseLimit+1))), ResourceExhausted,
				"WithMaxResponseSize")
			f.requireNoError(dropValue(client.Call(f.ctx, echo, make([]byte, responseLimit))))
		}
		f.requireNoError(f.server.Shutdown(f.ctx))
	}, WithMaxRequestSize(limit), WithMaxCalls(1, 1))
}

func TestInvalidOptions(t *testing.T) {
	f := newFixture(t, []weft.Option{testSecret})
	for name, option := range map[string]ServerOption{
		"WithMaxCalls": WithMaxCalls(1, 0), "WithMaxRequestSize": WithMaxRequestSize(-1), "WithRequestMemory": WithRequestMemory(-1),
	} {
		listener, err := f.endpoint.Listen("127.0.0.1:0")
		f.requireNoError(err)
		f.requireError(NewServer(option).Serve(listener), InvalidArgument, name)
	}
	f.requireError(dropValue(Dial(f.ctx, f.endpoint, f.address, WithMaxResponseSize(-1))), InvalidArgument, "WithMaxResponseSize")
}

func TestClientsTakeTurns(t *testing.T) {
	runOnTransports(t, func(f *fixture) {
		const floodCount, light = 20, -1
		flooder, calls := f.dial(), f.registerBlock()
		var results []<-chan error
		for i := range floodCount {
			results = append(results, startBlock(f.ctx, flooder, i))
		}
		f.waitForQueuedCalls(floodCount - 1)
		results = append(results, startBlock(f.ctx, f.dial(), light))
		f.waitForQueuedCalls(floodCount)
		var order []int
		for range results {
			call := f.receive(calls)
			f.require(len(calls) == 0, "two handlers run, over the limit of one")
			order = append(order, call.request)
			close(call.resume)
		}
		f.require(slices.Index(order, light) == 2, "the order was %v", order)
		for _, result := range results {
			f.requireNoError(f.receive(result))
		}
	}, WithMaxCalls(1, 100))
}

func TestCallsBeyondTheLimitWaitAtTheClient(t *testing.T) {
	runOnTransports(t, func(f *fixture) {
		client, calls := f.dial(), f.registerBlock()
		first, call := startBlock(f.ctx, client, 1), f.receive(calls)
		ctx, cancel := context.WithCancel(f.ctx)
		waiting, canceled := startBlock(f.ctx, client, 2), startBlock(ctx, client, 3)
		f.requireEcho(f.dial())
		cancel()
		f.require(f.getError(f.receive(canceled), Canceled).NotRun && len(calls) == 0, "a call beyond the limit was sent")
		close(call.resume)
		close(f.receive(calls).resume)
		f.requireNoError(f.receive(first))
		f.requireNoError(f.receive(waiting))
	}, WithMaxCalls(10, 1))
}

func TestCanceledQueuedCallNeverRuns(t *testing.T) {
	runOnTransports(t, func(f *fixture) {
		client, calls := f.dial(), f.registerBlock()
		first, call := startBlock(f.ctx, f.dial(), 1), f.receive(calls)
		ctx, cancel := context.WithCancel(f.ctx)
		canceled := startBlock(ctx, client, 2)
		f.waitForQueuedCalls(1)
		cancel()
		f.requireError(f.receive(canceled), Canceled)
		f.waitForFreeSlots(client)
		close(call.resume)
		f.requireNoError(f.receive(first))
		f.requireEcho(client)
		f.require(len(calls) == 0, "the canceled call has run")
	}, WithMaxCalls(1, 1))
}

func TestLongRequestsWaitInTheCallersMemory(t *testing.T) {
	const size = 1 << 20
	runOnTransports(t, func(f *fixture) {
		client, hold := f.dial(), NewMethod[[]byte, int]("hold")
		started, resume := make(chan struct{}, 3), make(chan struct{})
		f.server.Register(hold, func(context.Context, []byte) (int, error) {
			started <- struct{}{}
			<-resume
			return 0, nil
		})
		var results []<-chan error
		for range 3 {
			results = append(results, runInBackground(func() error {
				return dropValue(client.Call(f.ctx, hold, make([]byte, size)))
			}))
		}
		f.receive(started)
		f.requireEcho(client)
		f.requireNoError(dropValue(f.dial().Call(f.ctx, echo, make([]byte, size))))
		f.require(len(started) == 0, "one client has more than a quarter of the request memory")
		close(resume)
		for _, result := range results {
			f.requireNoError(f.receive(result))
		}
	}, WithRequestMemory(4*size))
}

func TestClientThatDoesNotReadBlocksNoOther(t *testing.T) {
	runOnTransports(t, func(f *fixture) {
		// The responses exceed the client's receive window, since it has no handler for them.
		const callCount = 100
		raw := f.dialRaw(false)
		for i := range callCount {
			raw.send(frame{kind: openFrame, id: callID(i), signature: echo.definition.signature,
				message: make([]byte, maxInlineSize)}, echo.Name())
		}
		f.waitUntil(func() bool { return f.endpoint.Stats().Served[echo.Name()].Calls == callCount })
		f.requireEcho(f.dial())
	}, WithMaxCalls(1, 100))
}

func TestAllocationsPerCall(t *testing.T) {
	f := newFixture(t, []weft.Option{testSecret})
	client, increment := f.dial(), NewMethod[[8]int, [8]int]("increment")
	f.server.Register(increment, func(_ context.Context, request [8]int) ([8]int, error) { return request, nil })
	// The server allocates the handler's context. Under the race detector, pools drop buffers.
	expected := 1.0
	if isRaceEnabled {
		expected = 5
	}
	count := testing.AllocsPerRun(200, func() { _, _ = client.Call(f.ctx, increment, [8]int{}) })
	f.require(count <= expected, "a call makes %v allocations, expected %v", count, expected)
}

func TestClientThatDoesNotReadRejectionsIsDisconnected(t *testing.T) {
	t.Parallel()
	logged := make(chan string, 1)
	logger := slog.New(slog.NewTextHandler(writerFunc(func(line []byte) (int, error) {
		logged <- string(line)
		return len(line), nil
	}), nil))
	f := newFixture(t, []weft.Option{testSecret, weft.WithBudget(1 << 20)}, WithMaxCalls(1, 1), WithLogger(logger))
	raw := f.dialRaw(false)
	// The rejections far exceed the client's receive buffers, since it has no handler for them.
	for i := 0; i < 50_000 && len(logged) == 0; i++ {
		raw.send(frame{kind: openFrame}, strings.Repeat("m", MaxNameLength))
	}
	line := f.receive(logged)
	f.require(strings.Contains(line, "does not read"), "the log has %q", line)
	f.requireEcho(f.dial())
}

func TestClosedConnectionLeavesTheScheduler(t *testing.T) {
	f := newFixture(t, []weft.Option{testSecret}, WithMaxCalls(1, 1))
	calls, client := f.registerBlock(), f.dial()
	startBlock(f.ctx, f.dial(), 0)
	f.receive(calls)
	startBlock(f.ctx, client, 1)
	f.waitForQueuedCalls(1)
	f.requireNoError(client.Close(f.ctx))
	readyCount := 0
	f.waitUntil(func() bool {
		f.server.mu.Lock()
		defer f.server.mu.Unlock()
		readyCount = len(f.server.ready)
		return f.server.connCount == 1
	})
	f.require(readyCount == 0, "the scheduler holds %d closed connections", readyCount)
}

func TestStoppedClientsGiveUpTheirRequestMemory(t *testing.T) {
	const size, clientCount = 1 << 20, 4
	runOnTransports(t, func(f *fixture) {
		// An endpoint serves no get while one of its handlers runs.
		resume := make(chan struct{})
		resumeClients := sync.OnceFunc(func() { close(resume) })
		defer resumeClients()
		var stopped []*rawPeer
		for range clientCount {
			team, err := f.openEndpoint().Dial(f.ctx, f.address)
			f.requireNoError(err)
			raw, isStopped := f.newRawPeer(team, toClient, toServer, true), make(chan struct{})
			open := frame{kind: openFrame, signature: echo.definition.signature}
			_, failure := raw.link.setMessage(&open, payload{bytes: make([]byte, size)})
			f.requireNoError(failure.asError())
			team.Handle(99, func(*weft.Message) { close(isStopped); <-resume })
			team.Endpoint().NewCounter().Track(team.Peer(team.Rank()).StartPost(99, nil))
			f.receive(isStopped)
			raw.send(open, echo.Name())
			stopped = append(stopped, raw)
		}
		f.waitUntil(func() bool {
			isFree := f.server.requestMemory.TryAcquire(1)
			if isFree {
				f.server.requestMemory.Release(1)
			}
			return !isFree
		})
		f.requireNoError(dropValue(f.dial().Call(f.ctx, echo, make([]byte, size))))
		resumeClients()
		for _, raw := range stopped {
			f.require(len(raw.waitForFrame(endFrame)) == weft.KeySize, "a resumed client did not get its response")
		}
	}, WithRequestMemory(clientCount*size))
}
