package rpc

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"reflect"
	"runtime"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
)

func TestConcurrentCallsOfEverySize(t *testing.T) {
	runOnTransports(t, func(f *fixture) {
		client := f.dial()
		var callers errgroup.Group
		for caller := range 200 {
			callers.Go(func() error {
				for i, size := range sizes {
					if size > 1<<20 && caller >= 3 {
						break
					}
					request := newRandomBytes(caller*len(sizes)+i, size)
					response, err := client.Call(f.ctx, echo, request)
					if err != nil || !bytes.Equal(request, response) {
						return fmt.Errorf("%d bytes were echoed as %d others: %w", size, len(response), err)
					}
				}
				return nil
			})
		}
		f.requireNoError(callers.Wait())
		f.waitForFreeSlots(client)
	}, WithMaxCalls(16, 64))
}

func checkRoundTrip[T any](f *fixture, client *Client, message T, opts ...MethodOption) {
	f.Helper()
	method := NewMethod[T, T](fmt.Sprintf("%T %v", message, len(f.server.methods)), opts...)
	f.server.Register(method, func(_ context.Context, request T) (T, error) { return request, nil })
	response, err := client.Call(f.ctx, method, message)
	f.require(err == nil && reflect.DeepEqual(response, message), "%T was echoed as %.100v, %v", message, response, err)
}

func TestMessageTypes(t *testing.T) {
	type point struct {
		X    float64
		Tags [3]uint16
	}
	type user struct {
		Name    string
		Friends []string
	}
	type name string
	runOnTransports(t, func(f *fixture) {
		client := f.dial()
		checkRoundTrip(f, client, struct{}{})
		checkRoundTrip(f, client, int8(-3))
		checkRoundTrip(f, client, point{1.5, [3]uint16{1, 2, 3}})
		checkRoundTrip(f, client, []point{{X: 1}, {X: 2}, {X: 3}})
		checkRoundTrip(f, client, append(make([]float64, 20000), 7))
		checkRoundTrip(f, client, [20000]int32{19999: 7})
		checkRoundTrip(f, client, name("text"))
		checkRoundTrip(f, client, strings.Repeat("long", 20000))
		checkRoundTrip(f, client, user{"a", []string{"b"}}, WithCodec(JSON()))
		checkRoundTrip(f, client, &user{strings.Repeat("long", 20000), []string{}}, WithCodec(JSON()))
		checkRoundTrip(f, client, map[string]int{"a": 1}, WithCodec(JSON()))
	})
}

func TestBuffersAreInterchangeableWithBytes(t *testing.T) {
	runOnTransports(t, func(f *fixture) {
		client, pooledEcho := f.dial(), NewMethod[*Buffer, *Buffer]("test.PooledEcho")
		f.server.Register(pooledEcho, func(_ context.Context, request *Buffer) (*Buffer, error) { return request, nil })
		for _, name := range []string{pooledEcho.Name(), echo.Name()} {
			for i, size := range sizes {
				expected, request := newRandomBytes(i, size), NewBuffer(size)
				copy(request.Bytes, expected)
				response, err := client.Call(f.ctx, NewMethod[*Buffer, *Buffer](name), request)
				f.require(err == nil && bytes.Equal(response.Bytes, expected), "%d bytes were not echoed: %v", size, err)
				response.Release()
			}
		}
	})
}

func TestInvalidDefinitions(t *testing.T) {
	type pair struct{ A, B int }
	type exchanged struct{ B, A int }
	runOnTransports(t, func(f *fixture) {
		client := f.dial()
		f.server.Register(NewMethod[pair, int]("add"), func(_ context.Context, p pair) (int, error) { return p.A - p.B, nil })
		for _, test := range []struct {
			err  error
			code Code
			text string
		}{
			{dropValue(client.Call(f.ctx, NewMethod[int, int]("missing"), 0)), Unimplemented, `no method "missing"`},
			{dropValue(client.Call(f.ctx, NewMethod[exchanged, int]("add"), exchanged{})), InvalidArgument, "struct{A int; B int}"},
			{dropValue(client.Call(f.ctx, NewMethod[pair, float64]("add"), pair{})), InvalidArgument, "another definition"},
			{dropValue(client.Call(f.ctx, NewMethod[*pair, int]("add"), nil)), InvalidArgument, "WithCodec"},
			{dropValue(client.Call(f.ctx, NewMethod[int, []string]("add"), 0)), InvalidArgument, "[]string"},
			{dropValue(client.Call(f.ctx, NewMethod[func(), int]("add", WithCodec(JSON())), func() {})), InvalidArgument, "encoded"},
			{dropValue(client.Call(f.ctx, NewMethod[int, int](strings.Repeat("n", MaxNameLength+1)), 0)), InvalidArgument,
				"225 bytes"},
			{dropValue(client.Call(f.ctx, NewMethod[int, int](strings.Repeat("n", MaxNameLength)), 0)), Unimplemented, "nnn"},
			{dropValue(client.Call(f.ctx, Method[int, int]{}, 0)), InvalidArgument, "zero"},
		} {
			f.require(f.getError(test.err, test.code, test.text).NotRun, "%v does not have NotRun", test.err)
		}
		defer func() {
			f.require(strings.Contains(fmt.Sprint(recover()), "already registered"), "Register did not panic")
		}()
		f.server.Register(echo, func(context.Context, []byte) ([]byte, error) { return nil, nil })
	})
}

func TestHandlerFailures(t *testing.T) {
	nested := &Error{Code: Unavailable, Message: "nested", NotRun: true}
	tests := []struct {
		fail     func() error
		expected Error
	}{
		{func() error { return Errorf(NotFound, "no key %d", 7) }, Error{Code: NotFound, Message: "no key 7"}},
		{func() error { return &Error{Code: 99, Details: []byte{0, 255}} }, Error{Code: 99, Details: []byte{0, 255}}},
		{func() error { return nested }, Error{Code: Unavailable, Message: "nested"}},
		{func() error { return fmt.Errorf("outer: %w", nested) },
			Error{Code: Unavailable, Message: "outer: rpc: Unavailable: nested"}},
		{func() error { return errors.New("plain \n\xff text") }, Error{Code: Unknown, Message: "plain \n\xff text"}},
		{func() error { return &Error{Message: "no code"} }, Error{Code: Unknown, Message: "rpc: OK: no code"}},
		{func() error { return context.DeadlineExceeded }, Error{Code: DeadlineExceeded, Message: "context deadline exceeded"}},
		{func() error { panic("fault") }, Error{Code: Internal, Message: `the handler of method "fail" panicked: fault`}},
		{func() error { runtime.Goexit(); return nil },
			Error{Code: Internal, Message: `the handler of method "fail" panicked: runtime.Goexit`}},
		{func() error { return Errorf(Aborted, "%*s", MaxErrorSize, "") },
			Error{Code: Aborted, Message: strings.Repeat(" ", MaxErrorSize)}},
	}
	runOnTransports(t, func(f *fixture) {
		client, fail := f.dial(), NewMethod[int, int]("fail")
		f.server.Register(fail, func(_ context.Context, index int) (int, error) {
			if index == len(tests) {
				return 0, Errorf(Aborted, "%*s", MaxErrorSize+1, "")
			}
			return 0, tests[index].fail()
		})
		for i, test := range tests {
			_, err := client.Call(f.ctx, fail, i)
			f.require(reflect.DeepEqual(err, &test.expected), "case %d: got %#.100v, expected %#.100v", i, err, test.expected)
		}
		f.requireError(dropValue(client.Call(f.ctx, fail, len(tests))), Aborted, "truncated")
		f.requireEcho(client)
	}, WithMaxCalls(1, 1))
}

func TestCancellationReachesTheHandler(t *testing.T) {
	runOnTransports(t, func(f *fixture) {
		client, calls := f.dial(), f.registerBlock()
		ctx, cancel := context.WithCancel(context.Background())
		result, call := startBlock(ctx, client, 1), f.receive(calls)
		_, hasDeadline := call.ctx.Deadline()
		f.require(call.ctx.Err() == nil && !hasDeadline, "the handler's context has ended, or has a deadline")
		child, cancelChild := context.WithCancel(call.ctx)
		defer cancelChild()
		cancel()
		err := f.receive(result)
		f.require(!f.getError(err, Canceled).NotRun && errors.Is(err, context.Canceled), "got %#v", err)
		f.receive(child.Done())
		f.require(errors.Is(call.ctx.Err(), context.Canceled), "the handler's context has %v", call.ctx.Err())

		// The late response goes to no other call, and frees its slot.
		next, nextCall := startBlock(f.ctx, client, 2), f.receive(calls)
		close(call.resume)
		f.waitUntil(func() bool { return len(client.conn.Load().tokens) == 1 })
		close(nextCall.resume)
		f.requireNoError(f.receive(next))
		f.receive(nextCall.ctx.Done())

		f.require(f.getError(dropValue(client.Call(ctx, block, 3)), Canceled).NotRun, "a call with an ended context was sent")
	})
}

func TestDeadlineReachesTheHandler(t *testing.T) {
	runOnTransports(t, func(f *fixture) {
		client, calls := f.dial(), f.registerBlock()
		// The context ends when the test says so, whatever the load of the machine.
		expected := time.Now().Add(time.Second / 2)
		ctx := &manualDeadline{f.ctx, expected, make(chan struct{})}
		result, call := startBlock(ctx, client, 1), f.receive(calls)
		first, _ := call.ctx.Deadline()
		f.require(!first.Before(expected) && first.Before(time.Now().Add(time.Second/2)),
			"the deadline is %v, expected %v", first, expected)
		close(ctx.done)
		err := f.receive(result)
		f.require(errors.Is(err, context.DeadlineExceeded) && GetCode(err) == DeadlineExceeded, "got %v", err)
		f.receive(call.ctx.Done())
		second, _ := call.ctx.Deadline()
		f.require(errors.Is(call.ctx.Err(), context.DeadlineExceeded) && first.Equal(second),
			"the context has %v, %v", call.ctx.Err(), second)
	})
}

type manualDeadline struct {
	context.Context
	deadline time.Time
	done     chan struct{}
}

func (c *manualDeadline) Deadline() (time.Time, bool) { return c.deadline, true }
func (c *manualDeadline) Done() <-chan struct{}       { return c.done }

func (c *manualDeadline) Err() error {
	select {
	case <-c.done:
		return context.DeadlineExceeded
	default:
		return nil
	}
}

func TestLateLongResponseIsReleased(t *testing.T) {
	runOnTransports(t, func(f *fixture) {
		client, method := f.dial(), NewMethod[int, []byte]("late")
		ctx, cancel := context.WithCancel(f.ctx)
		f.server.Register(method, func(handlerContext context.Context, size int) ([]byte, error) {
			cancel()
			<-handlerContext.Done()
			return make([]byte, size), nil
		})
		f.requireError(dropValue(client.Call(ctx, method, 1<<20)), Canceled)
		f.requireEcho(client)
		f.requireNoError(f.server.Shutdown(f.ctx))
	}, WithMaxCalls(1, 1))
}

func TestHandlersCallOtherServices(t *testing.T) {
	runOnTransports(t, func(f *fixture) {
		sum := NewMethod[int, int]("sum")
		inner, err := Dial(f.ctx, f.endpoint, f.address)
		f.requireNoError(err)
		f.server.Register(sum, func(ctx context.Context, n int) (rest int, err error) {
			if n > 0 {
				rest, err = inner.Call(ctx, sum, n-1)
			}
			return n + rest, err
		})
		total, err := f.dial().Call(f.ctx, sum, 100)
		f.require(total == 5050, "got %d, %v", total, err)
		f.requireNoError(inner.Close(f.ctx))
	})
}
