package weft_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"reflect"
	"runtime"
	"slices"
	"sync"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/weft/weft"
)

func TestMessagesOfEverySize(t *testing.T) {
	runOnTransports(t, []int{1, 2, 3}, func(r rank) {
		for _, size := range messageSizes {
			src, expected := randomBytes(r.Rank(), size), randomBytes(r.previous.Rank(), size)
			expectedStatus := weft.Status{From: r.previous.Rank(), Tag: 5, Len: size}

			dst := make([]byte, size+9)
			receive := weft.StartRecv(r.previous, 5, dst)
			r.barrier()
			requireNoError(weft.Send(r.ctx, r.next, 5, src))
			require(requireValue(receive.Wait(r.ctx)) == expectedStatus && bytes.Equal(dst, append(expected, make([]byte, 9)...)),
				"expected, %d bytes", size)

			// Every rank sends before any receives.
			requireNoError(weft.Send(r.ctx, r.next, 5, src))
			require(requireValue(weft.Probe[byte](r.ctx, r.Any(), weft.AnyTag)) == expectedStatus, "probe of %d bytes", size)
			unexpected, status, err := weft.RecvAppend(r.ctx, r.Any(), weft.AnyTag, []byte("x"))
			requireNoError(err)
			require(status == expectedStatus && bytes.Equal(unexpected[1:], expected) && unexpected[0] == 'x',
				"unexpected, %d bytes", size)

			clear(dst)
			status = requireValue(weft.SendRecv(r.ctx, r.next, 5, src, r.previous, 5, dst))
			require(status == expectedStatus && bytes.Equal(dst[:size], expected), "SendRecv of %d bytes", size)
		}
	})
}

func TestMessagesMatchInOrderWhateverTheirSize(t *testing.T) {
	runOnTransports(t, []int{1, 2}, func(r rank) {
		var sends []weft.Request
		for i := range 60 {
			sends = append(sends, weft.StartSend(r.next, weft.Tag(i), randomBytes(i, messageSizes[i*7%len(messageSizes)])))
		}
		for i := range 60 {
			got, status, err := weft.RecvAppend[byte](r.ctx, r.previous, weft.AnyTag, nil)
			requireNoError(err)
			require(status.Tag == weft.Tag(i) && bytes.Equal(got, randomBytes(i, messageSizes[i*7%len(messageSizes)])),
				"message %d is %+v", i, status)
		}
		requireNoError(weft.WaitAll(r.ctx, sends...))
	})
}

func TestMasksAndStructs(t *testing.T) {
	type particle struct {
		Position [3]float64
		Kind     uint8
	}
	runOnTransports(t, []int{1, 2}, func(r rank) {
		for _, tag := range []weft.Tag{0x110, 0x220, 0x221} {
			requireNoError(weft.Send(r.ctx, r.next, tag, []particle{{Kind: uint8(tag)}, {Position: [3]float64{1, 2, 3}}}))
		}
		for _, step := range [][3]weft.Tag{{0xf00, 0x2ff, 0x220}, {0x00f, 0x001, 0x221}, {0, 0x999, 0x110}} {
			got := make([]particle, 3)
			status := requireValue(weft.Recv(r.ctx, r.previous.Masked(step[0]), step[1], got))
			require(status.Tag == step[2] && status.Len == 2 && got[0].Kind == uint8(step[2]) && got[1].Position[2] == 3,
				"%+v: %v", status, got)
		}
	})
}

func TestShortReceiveLosesNothing(t *testing.T) {
	runOnTransports(t, []int{1, 2}, func(r rank) {
		for _, n := range []int{3, 4000, 100000} {
			src := slices.Repeat([]int32{7}, n)
			early := weft.StartRecv(r.previous, 1, make([]int32, 2))
			r.barrier()
			send := weft.StartSend(r.next, 1, src)
			for _, err := range []error{dropValue(early.Wait(r.ctx)),
				dropValue(weft.Recv(r.ctx, r.previous, 1, make([]int32, 2)))} {
				short, isShort := errors.AsType[*weft.TruncatedError](err)
				require(isShort && *short == weft.TruncatedError{From: r.previous.Rank(), Tag: 1, Len: n, Room: 2}, "got %v", err)
			}
			requireError(dropValue(weft.Recv(r.ctx, r.previous, 1, make([][7]byte, n))), weft.ErrInvalid, "7-byte")
			dst := make([]int32, n)
			requireValue(weft.Recv(r.ctx, r.previous, 1, dst))
			require(slices.Equal(dst, src), "the message changed")
			requireValue(send.Wait(r.ctx))
		}
	})
}

func TestSendSyncWaitsForItsReceive(t *testing.T) {
	runOnTransports(t, []int{1, 2}, func(r rank) {
		for _, size := range []int{0, 8, 8 << 10, 8<<10 + 1, 1 << 17} {
			send := weft.StartSendSync(r.next, 1, randomBytes(1, size))
			status := requireValue(weft.Probe[byte](r.ctx, r.previous, 1))
			require(status.Len == size, "a message of %d bytes was probed as %+v", size, status)
			// A rank that waits buffers ordinary rendezvous messages, but must not buffer this one.
			requireError(dropValue(weft.Recv[byte](r.cancelAfter(10*time.Millisecond), r.previous, 2, nil)), context.Canceled)
			_, completed, err := send.Test()
			require(!completed && err == nil, "completed with no receive: %v", err)
			r.barrier()
			r.requireMessage(r.previous, 1, 1, randomBytes(1, size))
			requireValue(send.Wait(r.ctx))
		}
	})
}

// runOnMemoryKinds runs a test with ordinary buffers, and with those that use the single-copy protocol.
func runOnMemoryKinds(t *testing.T, test func(t *testing.T, buffer func(r rank, size int) []byte)) {
	t.Run("heap", func(t *testing.T) { test(t, func(_ rank, size int) []byte { return make([]byte, size) }) })
	t.Run("registered", func(t *testing.T) {
		test(t, func(r rank, size int) []byte { return requireValue(weft.Make[byte](r.Endpoint(), size)) })
	})
}

func TestCanceledReceiveLosesNothing(t *testing.T) { runOnMemoryKinds(t, cancelReceives) }

func cancelReceives(t *testing.T, buffer func(rank, int) []byte) {
	const size, rounds = 4 << 20, 24
	runOnPair(t, func(r rank) {
		src := buffer(r, size)
		for round := range rounds {
			copy(src, randomBytes(round, size))
			r.barrier()
			requireNoError(weft.Send(r.ctx, r.next, 1, src))
		}
	}, func(r rank) {
		dst := buffer(r, size)
		for round := range rounds {
			r.barrier()
			receive := weft.StartRecv(r.next, 1, dst)
			completed, err := false, error(nil)
			for i := 0; i < round && !completed; i++ {
				for start := time.Now(); time.Since(start) < 10*time.Microsecond; {
					runtime.Gosched()
				}
				_, completed, err = receive.Test()
			}
			if !completed {
				receive.Cancel()
				_, err = receive.Wait(r.ctx)
			}
			got := dst
			if err != nil {
				requireError(err, context.Canceled)
				clear(dst)
				got = make([]byte, size)
				requireValue(weft.Recv(r.ctx, r.next, 1, got))
				require(bytes.Count(dst, []byte{0}) == size, "the buffer was written after its receive completed")
			}
			require(bytes.Equal(got, randomBytes(round, size)), "round %d has wrong data", round)
		}
	}, forceSingleCopy)
}

func TestCanceledSendIsAllOrNothing(t *testing.T) { runOnMemoryKinds(t, cancelSends) }

func cancelSends(t *testing.T, buffer func(rank, int) []byte) {
	const size, rounds = 4 << 20, 24
	runOnPair(t, func(r rank) {
		src := buffer(r, size)
		for round := range rounds {
			copy(src, randomBytes(round, size))
			r.barrier()
			err := weft.Send(r.cancelAfter(time.Duration(round*round)*4*time.Microsecond), r.next, 1, src)
			require(err == nil || errors.Is(err, context.Canceled), "%v", err)
			clear(src)
			requireNoError(weft.Send(r.ctx, r.next, 2, []bool{err == nil}))
		}
	}, func(r rank) {
		dst, sent := buffer(r, size), []bool{false}
		for round := range rounds {
			receive := weft.StartRecv(r.next, 1, dst)
			r.barrier()
			requireValue(weft.Recv(r.ctx, r.next, 2, sent))
			if sent[0] {
				requireValue(receive.Wait(r.ctx))
				require(bytes.Equal(dst, randomBytes(round, size)), "round %d has wrong data", round)
			} else {
				requireError(dropValue(receive.Wait(r.ctx)), weft.ErrAborted)
			}
		}
	}, forceSingleCopy)
}

func TestManyGoroutinesShareAnEndpoint(t *testing.T) {
	runOnTransports(t, []int{1, 2}, func(r rank) {
		var group sync.WaitGroup
		errs := make([]error, 50)
		for g := range errs {
			group.Go(func() {
				size := messageSizes[g%(len(messageSizes)-1)]
				dst := make([]byte, size)
				for i := 0; i < 40 && errs[g] == nil; i++ {
					src := randomBytes(g*100+i, size)
					_, errs[g] = weft.SendRecv(r.ctx, r.next, weft.Tag(g), src, r.previous, weft.Tag(g), dst)
					if errs[g] == nil && !bytes.Equal(src, dst) {
						errs[g] = errors.New("wrong data")
					}
				}
			})
		}
		group.Wait()
		requireNoError(errors.Join(errs...))
	})
}

func TestInvalidArgumentsNameTheirCause(t *testing.T) {
	type named struct{ Name string }
	runOnTransports(t, []int{2}, func(r rank) {
		one := []int{1}
		requireError(weft.Send(r.ctx, r.Peer(2), 0, one), weft.ErrInvalid, "Send", "rank 2", "team of 2")
		requireError(dropValue(weft.Recv(r.ctx, r.Peer(-1), 0, one)), weft.ErrInvalid, "rank -1")
		requireError(weft.SendSync(r.ctx, r.Any(), 0, one), weft.ErrInvalid, "Any")
		requireError(weft.Send(r.ctx, r.next, weft.AnyTag, one), weft.ErrInvalid, "AnyTag")
		requireError(weft.Send(r.ctx, r.next, 0, []named{{}}), weft.ErrInvalid, "named", "pointers")
		requireError(dropValue(weft.StartRecv(r.next, 0, []*int{nil}).Wait(r.ctx)), weft.ErrInvalid, "*int", "pointers")
		requireError(dropValue(weft.Probe[any](r.ctx, r.next, 0)), weft.ErrInvalid, "pointers")
		requireError(weft.Send(r.ctx, r.next, 0, []struct{}{}), weft.ErrInvalid, "no size")
		requireError(dropValue(weft.SendRecv(r.ctx, r.next, 0, one, r.next, 0, one)), weft.ErrInvalid, "overlap")
		requireError(r.Peer(7).Post(r.ctx, 0, nil), weft.ErrInvalid, "rank 7")
		requireError(r.next.Post(r.ctx, 0, make([]byte, weft.MaxHeader+1)), weft.ErrInvalid, "257", "256")
		requireError(dropValue(r.next.TryPost(0, nil, make([]byte, weft.MaxReply+1))), weft.ErrInvalid, "65537")
	})
}

// A root that gathers from all ranks, itself included, may be the last to send.
func TestWildcardMatchesASelfSendAfterTheOthersHaveClosed(t *testing.T) {
	runOnTransports(t, []int{3}, func(r rank) {
		if r.Rank() != 0 {
			return
		}
		self, buf := r.Peer(0), make([]int, 1)
		early := weft.StartRecv(r.Any(), 1, buf)
		requireError(dropValue(weft.Recv(r.ctx, r.Any(), 9, buf[:0])), weft.ErrClosed, "every other rank")
		requireNoError(weft.Send(r.ctx, self, 1, []int{1}))
		requireValue(early.Wait(r.ctx))
		requireNoError(weft.Send(r.ctx, self, 2, []int{2}))
		requireValue(weft.Recv(r.ctx, r.Any(), 2, buf))
		requireNoError(weft.Send(r.ctx, self, 3, []int{3}))
		requireValue(weft.Probe[int](r.ctx, r.Any(), 3))

		// With no matching message in flight, no form of receive hangs.
		for _, form := range []func() error{
			func() error { return dropValue(weft.Recv(r.ctx, r.Any(), 9, buf)) },
			func() error { return dropValue(weft.Probe[int](r.ctx, r.Any(), 9)) },
			func() error { return dropValue(weft.StartRecv(r.Any(), 9, buf).Wait(r.ctx)) },
			func() (err error) {
				for request := weft.StartRecv(r.Any(), 9, buf); err == nil && r.ctx.Err() == nil; {
					_, _, err = request.Test()
				}
				return err
			},
		} {
			requireNoError(weft.Send(r.ctx, self, 4, []int{4}))
			requireError(form(), weft.ErrClosed, "every other rank")
		}
	})
}

// checkElementTypes sends S to a receive of R by each protocol and kind of receive.
func checkElementTypes[S, R any](r rank, mismatchNames ...string) {
	for _, size := range []int{48, 48 << 10, 480 << 10} {
		src, dst := make([]S, size/int(reflect.TypeFor[S]().Size())), make([]R, size/int(reflect.TypeFor[R]().Size()))
		for _, start := range []func(*weft.Peer, weft.Tag, []S) weft.Request{weft.StartSend[S], weft.StartSendSync[S]} {
			posted := weft.StartRecv(r.previous, 1, dst)
			r.barrier()
			send := start(r.next, 1, src)
			if _, err := posted.Wait(r.ctx); mismatchNames == nil {
				requireNoError(err)
			} else {
				requireError(err, weft.ErrMismatch, mismatchNames...)
				requireError(dropValue(weft.Probe[R](r.ctx, r.previous, 1)), weft.ErrMismatch, mismatchNames...)
				requireError(dropValue(weft.Recv(r.ctx, r.Any(), 1, dst)), weft.ErrMismatch, mismatchNames...)
				requireError(dropValue(weft.RecvBuffer(r.ctx, r.previous, 1, weft.OnHost(dst))), weft.ErrMismatch, mismatchNames...)
				require(requireValue(weft.Recv(r.ctx, r.previous, 1, make([]S, len(src)))).Len == len(src),
					"the message did not remain queued")
			}
			requireValue(send.Wait(r.ctx))
		}
	}
}

func TestNumericElementsMustHaveTheSameKindAndWidth(t *testing.T) {
	type celsius float64
	type point struct{ X, Y float32 }
	runOnTransports(t, []int{2}, func(r rank) {
		checkElementTypes[int64, float64](r, "int64", "float64")
		checkElementTypes[float32, float64](r, "float32", "float64")
		checkElementTypes[int32, uint32](r, " int32", "uint32")
		checkElementTypes[weft.Float16, weft.BFloat16](r, " Float16", "BFloat16")
		checkElementTypes[weft.Int128, complex128](r, "Int128", "complex128")
		checkElementTypes[int, int64](r)
		checkElementTypes[celsius, float64](r)
		checkElementTypes[byte, float64](r)
		checkElementTypes[float64, byte](r)
		checkElementTypes[point, float32](r)

		// A blocking receive that finds its frame in the ring takes the fast path.
		for range 100 {
			requireNoError(weft.SendBuffer(r.ctx, r.next, 2, weft.OnHost([]int64{1})))
			requireError(dropValue(weft.Recv(r.ctx, r.previous, 2, make([]float64, 1))), weft.ErrMismatch)
			requireValue(weft.Recv(r.ctx, r.previous, 2, make([]int64, 1)))
		}
		requireNoError(weft.Send(r.ctx, r.next, 3, []int{}))
		requireValue(weft.Recv(r.ctx, r.previous, 3, []float64{}))
	})
}

// Each rank's goroutines send and receive long messages at once, so that some move their own data beside the progress owner.
func TestConcurrentLongTransfersArriveWhole(t *testing.T) {
	const goroutineCount, roundCount, wordCount = 2, 6, 1 << 18
	runOnTransports(t, []int{2}, func(r rank) {
		var group errgroup.Group
		for tag := range weft.Tag(goroutineCount) {
			getWords := func(round int) []uint64 { return slices.Repeat([]uint64{uint64(tag)<<32 | uint64(round)}, wordCount) }
			group.Go(func() (err error) {
				for round := 0; round < roundCount && err == nil; round++ {
					err = weft.Send(r.ctx, r.next, tag, getWords(round))
				}
				return err
			})
			group.Go(func() error {
				received := make([]uint64, wordCount)
				for round := range roundCount {
					if _, err := weft.Recv(r.ctx, r.next, tag, received); err != nil {
						return err
					}
					if !slices.Equal(received, getWords(round)) {
						return fmt.Errorf("message %d with tag %d has other contents", round, tag)
					}
				}
				return nil
			})
		}
		requireNoError(group.Wait())
	})
}
