package weft_test

import (
	"bytes"
	"context"
	"errors"
	"math"
	"runtime"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weft/weft"
)

func TestPutAndGet(t *testing.T) {
	runOnTransports(t, []int{1, 2, 3}, func(r rank) {
		a := requireValue(weft.NewArray[byte](r.ctx, r.Team, 2<<20+r.Rank()))
		remote := a.At(r.next.Rank())
		require(remote.Len() == 2<<20+r.next.Rank() && bytes.Count(a.Local(), []byte{0}) == 2<<20+r.Rank(), "a new array is wrong")
		for _, size := range messageSizes {
			r.barrier()
			requireNoError(remote.Put(r.ctx, 3, randomBytes(r.Rank(), size)))
			r.sendSignal(r.next)
			r.waitForSignal(r.previous)
			require(bytes.Equal(a.Local()[3:][:size], randomBytes(r.previous.Rank(), size)) && a.Local()[2]|a.Local()[3+size] == 0,
				"put of %d", size)
			got := make([]byte, size)
			requireNoError(remote.Get(r.ctx, got, 3))
			require(bytes.Equal(got, randomBytes(r.Rank(), size)), "get of %d", size)
		}
		requireNoError(a.Close(r.ctx))
	})
}

func TestInvalidAccessesAreErrors(t *testing.T) {
	runOnTransports(t, []int{2}, func(r rank) {
		requireError(dropValue(weft.NewArray[*int](r.ctx, r.Team, 1)), weft.ErrInvalid, "pointers")
		requireError(dropValue(weft.NewArray[int](r.ctx, r.Team, -1)), weft.ErrInvalid, "-1")
		requireError(dropValue(weft.NewArray[byte](r.ctx, r.Team, r.Rank()<<50)), nil, []string{"rank 1", "memory"}[r.Rank()])

		a := requireValue(weft.NewArray[float64](r.ctx, r.Team, 4))
		remote, two := a.At(r.next.Rank()), []float64{1, 2}
		requireNoError(remote.Put(r.ctx, 4, nil))
		requireError(remote.Put(r.ctx, 3, two), weft.ErrInvalid, "index 3", "the 4 elements of rank")
		requireError(remote.Get(r.ctx, two, -1), weft.ErrInvalid)
		requireError(remote.Get(r.ctx, two, math.MaxInt), weft.ErrInvalid)
		requireError(a.At(2).Put(r.ctx, 0, two), weft.ErrInvalid, "rank 2")
		requireError(weft.Update(r.ctx, remote, 4, weft.Sum, 1), weft.ErrInvalid)
		requireError(weft.Update(r.ctx, remote, 0, weft.And, 1), errors.ErrUnsupported, "And on float64")
		requireError(dropValue(weft.Fetch(r.ctx, remote, 0, weft.Op(99), 1)), errors.ErrUnsupported)
		r.barrier()
		require([4]float64(a.Local()) == [4]float64{}, "the array changed: %v", a.Local())

		local := a.Local()
		requireNoError(a.Close(r.ctx))
		runtime.GC()
		local[0] = 1
		requireError(remote.Put(r.ctx, 0, two), weft.ErrClosed)
		requireError(a.At(r.Rank()).Get(r.ctx, two, 0), weft.ErrClosed)
		requireError(a.Close(r.ctx), weft.ErrClosed)
	})
}

func TestArrayCloseWaitsForActiveMessages(t *testing.T) {
	runOnTransports(t, []int{2}, func(r rank) {
		for round := range 20 {
			a := requireValue(weft.NewArray[byte](r.ctx, r.Team, 100))
			var got []byte
			r.Handle(1, func(m *weft.Message) { got = bytes.Clone(m.Payload) })
			r.barrier()
			requireNoError(a.At(r.next.Rank()).Post(r.ctx, 1, nil, 0, randomBytes(round, 100)))
			requireNoError(a.Close(r.ctx))
			requireNoError(r.Flush(r.ctx))
			requireNoError(r.Await(r.ctx, func() bool { return got != nil }))
			require(bytes.Equal(got, randomBytes(round, 100)), "the handler got %v", got)
		}
	})
}

func TestArrayCloseWaitsForReplies(t *testing.T) {
	runOnTransports(t, []int{2}, func(r rank) {
		a := requireValue(weft.NewArray[byte](r.ctx, r.Team, 100))
		r.Handle(1, func(m *weft.Message) { _ = a.At(m.From).Reply(m, 2, nil, 50, m.Payload) }) // a lost reply is detected below
		// The reply is held for its handler until both ranks are well into Close.
		var got atomic.Value
		time.AfterFunc(20*time.Millisecond, func() {
			r.Handle(2, func(m *weft.Message) { got.Store(string(m.Payload)) })
		})
		requireNoError(a.At(r.next.Rank()).Post(r.ctx, 1, nil, 0, []byte("echo")))
		requireNoError(a.Close(r.ctx))
		require(got.Load() == "echo", "the reply's handler got %v", got.Load())
	})
}

func TestReplyWithNoHandlerStallsArrayClose(t *testing.T) {
	runOnTransports(t, []int{2}, func(r rank) {
		a := requireValue(weft.NewArray[byte](r.ctx, r.Team, 100))
		r.Handle(1, func(m *weft.Message) { _ = a.At(m.From).Reply(m, 2, nil, 50, m.Payload) }) // a lost reply is detected below
		if r.Rank() == 0 {
			requireNoError(a.At(1).Post(r.ctx, 1, nil, 0, []byte("echo")))
			requireNoError(a.Close(r.ctx))
		} else {
			requireError(a.Close(r.ctx), weft.ErrStalled, "no handler for id 2")
		}
	}, weft.WithStallLimit(50*time.Millisecond))
}

func TestSlicesKeepValuesAfterClose(t *testing.T) {
	for name, closeArray := range map[string]func(rank, *weft.Team, *weft.Array[byte]) error{
		"array":    func(r rank, _ *weft.Team, a *weft.Array[byte]) error { return a.Close(r.ctx) },
		"team":     func(r rank, team *weft.Team, _ *weft.Array[byte]) error { return team.Close(r.ctx) },
		"endpoint": func(r rank, team *weft.Team, _ *weft.Array[byte]) error { return team.Endpoint().Close(r.ctx) },
	} {
		t.Run(name, func(t *testing.T) {
			runOnTransports(t, []int{1, 3}, func(r rank) {
				for _, size := range []int{1, 5<<20 + 3} {
					team, expected := requireValue(r.NewEndpoint(r.ctx)), randomBytes(r.Rank(), size)
					array, registered := requireValue(weft.NewArray[byte](r.ctx, team, size)),
						requireValue(weft.Make[byte](team.Endpoint(), size))
					copy(registered, expected)
					requireNoError(array.At(r.next.Rank()).Put(r.ctx, 0, randomBytes(r.next.Rank(), size)))
					local := array.Local()
					requireNoError(closeArray(r, team, array))
					if name != "endpoint" {
						requireNoError(team.Endpoint().Close(r.ctx))
					}
					requireNoError(weft.Free(team.Endpoint(), registered))
					runtime.GC()
					require(bytes.Equal(local, expected) && bytes.Equal(registered, expected),
						"slices of %d bytes lost their values", size)
				}
			})
		})
	}
}

// The owner's Close fails, so the peer still has its mappings and does not know of it.
func TestPeerCannotChangeClosedArray(t *testing.T) {
	const size = 3 << 20
	runOnTransports(t, []int{2}, func(r rank) {
		array := requireValue(weft.NewArray[byte](r.ctx, requireValue(r.Split(r.ctx, 0, 0)), size))
		expected := randomBytes(1, size)
		copy(array.Local(), expected)
		r.barrier()
		if r.Rank() == 1 {
			r.waitForSignal(r.next)
			canceled, cancel := context.WithCancel(r.ctx)
			cancel()
			requireError(array.Close(canceled), context.Canceled)
			r.sendSignal(r.next)
			r.waitForSignal(r.next)
			require(bytes.Equal(array.Local(), expected), "the closed array changed")
			return
		}
		remote, got := array.At(1), make([]byte, size)
		view, _ := remote.Slice(r.ctx) // It is nil without shared memory.
		r.sendSignal(r.next)
		for remote.Get(r.ctx, got, 0) == nil {
			require(bytes.Equal(got, expected), "a get that raced with Close returned wrong data")
		}
		r.waitForSignal(r.next)
		require(bytes.Count(view, []byte{0}) == len(view), "the slice of a closed array is not zero")
		clear(view)
		requireError(remote.Put(r.ctx, 0, []byte{1, 2, 3}), nil)
		requireError(dropValue(weft.Fetch(r.ctx, remote, 8, weft.Sum, 1)), nil)
		r.sendSignal(r.next)
	})
}

func TestSliceOfClosedArrayIsPrivate(t *testing.T) {
	runOnTransports(t, []int{2}, func(r rank) {
		var views [][]int
		for round := range 20 {
			array := requireValue(weft.NewArray[int](r.ctx, r.Team, 1))
			array.Local()[0] = round + 1
			r.barrier()
			view, err := array.At(r.next.Rank()).Slice(r.ctx)
			if !errors.Is(err, errors.ErrUnsupported) {
				require(err == nil && view[0] == round+1, "got %v, %v", view, err)
				views = append(views, view)
			}
			for _, view := range views[:max(len(views)-1, 0)] {
				require(view[0] == 0, "the slice of a closed array shows %d", view[0])
			}
			requireNoError(array.Close(r.ctx))
			runtime.GC()
		}
	})
}

func TestSendFromArrayCompletesAfterClose(t *testing.T) {
	const size = 8 << 20
	runOnTransports(t, []int{2}, func(r rank) {
		dst := requireValue(weft.Make[byte](r.Endpoint(), size))
		for range 4 {
			array := requireValue(weft.NewArray[byte](r.ctx, requireValue(r.Split(r.ctx, r.Rank(), 0)), size))
			copy(array.Local(), randomBytes(r.Rank(), size))
			// These create the mappings.
			for range 3 {
				requireValue(weft.SendRecv(r.ctx, r.next, 1, array.Local(), r.next, 1, dst))
			}
			clear(dst)
			send := weft.StartSend(r.next, 2, array.Local())
			requireNoError(array.Close(r.ctx))
			r.barrier()
			requireValue(weft.Recv(r.ctx, r.next, 2, dst))
			requireNoError(weft.WaitAll(r.ctx, send))
			require(bytes.Equal(dst, randomBytes(r.next.Rank(), size)), "the message differs")
		}
	}, forceSingleCopy)
}
