package weft_test

import (
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/weft/weft"
)

func TestEveryFormOfPutAndGet(t *testing.T) {
	runOnSegmentKinds(t, []int{1, 2}, 2<<20, func(r rank, local []byte, _, next weft.Remote[byte]) {
		puts := []func(src []byte){
			func(src []byte) { requireNoError(next.Put(r.ctx, 3, src)) },
			func(src []byte) { requireValue(next.StartPut(3, src).Wait(r.ctx)) },
			func(src []byte) {
				requireNoError(next.PutImplicit(r.ctx, 3, src))
				clear(src)
				requireNoError(r.next.Flush(r.ctx))
			},
			func(src []byte) {
				requireValue(next.StartPutImplicit(3, src).Wait(r.ctx))
				clear(src)
				requireNoError(r.Flush(r.ctx))
			},
		}
		gets := []func(dst []byte){
			func(dst []byte) { requireNoError(next.Get(r.ctx, dst, 3)) },
			func(dst []byte) { requireValue(next.StartGet(dst, 3).Wait(r.ctx)) },
			func(dst []byte) { requireNoError(next.GetImplicit(r.ctx, dst, 3)); requireNoError(r.Flush(r.ctx)) },
		}
		for i, size := range messageSizes {
			for form, put := range puts {
				put(randomBytes(r.Rank()+form, size))
				r.barrier()
				require(bytes.Equal(local[3:][:size], randomBytes(r.previous.Rank()+form, size)) && local[2]|local[3+size] == 0,
					"put %d of %d bytes", form, size)
				got := make([]byte, size)
				gets[(i+form)%len(gets)](got)
				require(bytes.Equal(got, randomBytes(r.Rank()+form, size)), "get of %d bytes", size)
				r.barrier()
			}
		}
	})
}

func TestSingleValues(t *testing.T) {
	runOnSegmentKinds(t, []int{2}, 3, func(r rank, local [][2000]int64, own, next weft.Remote[[2000]int64]) {
		requireNoError(next.PutValue(r.ctx, 2, [2000]int64{1999: 4}))
		r.barrier()
		require(local[2][1999] == 4 && requireValue(own.GetValue(r.ctx, 2)) == local[2], "a large value differs")
	})
}

func TestFencePreventsReordering(t *testing.T) {
	const size = 4 << 20
	runOnSegmentKinds(t, []int{2}, size, func(r rank, _ []byte, _, next weft.Remote[byte]) {
		got := make([]byte, size)
		for round := range byte(5) {
			requireNoError(next.PutImplicit(r.ctx, 0, bytes.Repeat([]byte{round}, size)))
			requireNoError(r.next.Fence(r.ctx))
			requireNoError(next.GetImplicit(r.ctx, got, 0))
			requireNoError(r.Fence(r.ctx))
			requireNoError(next.PutImplicit(r.ctx, size-1, []byte{99}))
			requireNoError(r.Flush(r.ctx))
			require(bytes.Count(got, []byte{round}) == size, "round %d was reordered", round)
		}
	})
}

func TestManyImplicitGets(t *testing.T) {
	const count = 20000
	runOnSegmentKinds(t, []int{2}, count, func(r rank, local []int, _, next weft.Remote[int]) {
		for i := range local {
			local[i] = i
		}
		r.barrier()
		got := make([]int, count)
		for i := range got {
			requireNoError(next.GetImplicit(r.ctx, got[i:i+1], i))
		}
		requireNoError(r.Flush(r.ctx))
		require(slices.Equal(got, local), "a get is missing")
	})
}

func TestActiveMessagesAndRepliesIntoASegment(t *testing.T) {
	const replyAt = 2 << 20
	runOnSegmentKinds(t, []int{1, 2}, 3<<20, func(r rank, local []byte, _, next weft.Remote[byte]) {
		var results []error
		inPlace := true
		checkPayload := func(m *weft.Message, at int) {
			inPlace = inPlace && string(m.Header) == "hi" && bytes.Equal(m.Payload, randomBytes(5, len(m.Payload))) &&
				(len(m.Payload) == 0 || &m.Payload[0] == &local[at])
		}
		r.Handle(1, func(m *weft.Message) {
			checkPayload(m, 7)
			results = append(results, next.Reply(m, 2, m.Header, replyAt, m.Payload[:min(len(m.Payload), weft.MaxReply)]))
		})
		r.Handle(2, func(m *weft.Message) {
			checkPayload(m, replyAt)
			results = append(results, nil)
		})
		for i, size := range messageSizes {
			r.barrier()
			requireNoError(next.Post(r.ctx, 1, []byte("hi"), 7, randomBytes(5, size)))
			r.waitUntil(func() bool { return len(results) == 2*(i+1) })
			require(inPlace && results[2*i] == nil && results[2*i+1] == nil, "%d bytes: %v", size, results)
		}
		requireError(dropValue(next.StartPost(1, nil, 3<<20, []byte{1}).Wait(r.ctx)), weft.ErrInvalid)
	})
}

// listStartCalls returns the started operations, each on all of buf.
func listStartCalls(remote weft.Remote[int64], buf []int64) []func() weft.Request {
	backwards := weft.Strided(len(buf)-1, weft.Dim{Count: len(buf), Stride: -1})
	return []func() weft.Request{
		func() weft.Request { return remote.StartPut(0, buf) },
		func() weft.Request { return remote.StartPutImplicit(0, buf) },
		func() weft.Request { return remote.StartGet(buf, 0) },
		func() weft.Request { return remote.StartPutLayout(backwards, buf, weft.Layout{}) },
		func() weft.Request { return remote.StartGetLayout(buf, weft.Layout{}, backwards) },
		func() weft.Request { return weft.StartUpdateAll(remote, 0, weft.Max, buf) },
		func() weft.Request { return weft.StartFetchAll(remote, 0, weft.Max, buf, buf) },
		func() weft.Request { return remote.StartPost(1, nil, 0, buf) },
	}
}

// Buffers hold 1 while an operation may use them, and -1 from the moment that it has been canceled.
func TestCanceledAccessesReleaseTheirBuffersAndChannels(t *testing.T) {
	const n = 300_000
	runOnSegmentKinds(t, []int{2}, n, func(r rank, local []int64, _, next weft.Remote[int64]) {
		r.Handle(1, func(*weft.Message) {})
		random, buf := rand.New(rand.NewPCG(2, uint64(r.Rank()))), make([]int64, n)
		ones, poison := slices.Repeat([]int64{1}, n), slices.Repeat([]int64{-1}, n)
		for round := range 48 {
			size := []int{1, 2000, n}[round%3]
			copy(buf, ones[:size])
			request := listStartCalls(next, buf[:size])[round%8]()
			var completed bool
			var err error
			for polls := random.IntN(20); polls > 0 && !completed; polls-- {
				_, completed, err = request.Test()
			}
			if !completed {
				request.Cancel()
				_, err = request.Wait(r.ctx)
			}
			require(err == nil || errors.Is(err, context.Canceled), "round %d: %v", round, err)
			copy(buf, poison[:size])
			requireNoError(r.Flush(r.ctx))
			require(slices.Equal(buf[:size], poison[:size]), "round %d wrote to its buffer after it had completed", round)
		}
		r.barrier()
		require(!slices.Contains(local, -1), "a buffer was read after its operation had completed")
		r.barrier()
		requireNoError(next.Put(r.ctx, 0, ones))
		requireNoError(next.Get(r.ctx, buf, 0))
		require(slices.Equal(buf, ones), "a put or get went wrong after the canceled ones")
	})
}

func TestAccessesToAFailedRankNameIt(t *testing.T) {
	const n = 100_000
	for form := range 8 {
		runOnTransports(t, []int{2}, func(r rank) {
			r.Handle(1, func(*weft.Message) {})
			segment := requireValue(weft.SegmentOf(make([]int64, n)))
			unmapped := weft.RemoteAt[int64](r.next, r.exchangeKey(requireValue(r.Endpoint().Bind(segment, weft.ReadWrite))), 0)
			array := requireValue(weft.NewArray[int64](r.ctx, r.Team, n))
			if r.Rank() == 1 {
				r.waitForSignal(r.next)
				r.crash()
				return
			}
			r.sendSignal(r.next)
			for _, remote := range []weft.Remote[int64]{unmapped, array.At(1)} {
				var err error
				for start := listStartCalls(remote, make([]int64, n))[form]; err == nil; {
					_, err = start().Wait(r.ctx)
				}
				requirePeerError(err, 1)
			}
			requirePeerError(dropValue(weft.Watch(r.ctx, array.At(0), 0, func(int64) bool { return false })), 1)
		})
	}
}

// An access reads or writes the element at an index, and waits for the outcome.
type access struct {
	name   string
	writes bool
	do     func(index int) error
}

func listAccesses(r rank, remote weft.Remote[uint8], words weft.Remote[uint64]) []access {
	one, flushed := []uint8{1}, func(err error) error { return cmp.Or(err, r.Flush(r.ctx)) }
	return []access{
		{"Put", true, func(i int) error { return remote.Put(r.ctx, i, one) }},
		{"StartPut", true, func(i int) error { return weft.WaitAll(r.ctx, remote.StartPut(i, one)) }},
		{"PutImplicit", true, func(i int) error { return flushed(remote.PutImplicit(r.ctx, i, one)) }},
		{"a long Put", true, func(i int) error { return remote.Put(r.ctx, i-19999, make([]uint8, 20000)) }},
		{"PutValue", true, func(i int) error { return remote.PutValue(r.ctx, i, 1) }},
		{"PutLayout", true, func(i int) error { return remote.PutLayout(r.ctx, weft.Indexed(1, 0, i), []uint8{1, 1}, weft.Layout{}) }},
		{"PutSignal", true, func(i int) error {
			return flushed(remote.PutSignal(r.ctx, i, one, weft.Signal{Words: words, Op: weft.Sum, Operand: 1}))
		}},
		{"Post", true, func(i int) error { return flushed(remote.Post(r.ctx, 1, nil, i, one)) }},
		{"Update", true, func(i int) error { return flushed(weft.Update(r.ctx, remote, i, weft.Sum, 1)) }},
		{"UpdateAll", true, func(i int) error { return flushed(weft.UpdateAll(r.ctx, remote, i-1, weft.Sum, []uint8{1, 1})) }},
		{"Fetch", true, func(i int) error { return dropValue(weft.Fetch(r.ctx, remote, i, weft.Sum, 1)) }},
		{"Compare", true, func(i int) error { return dropValue(weft.Compare(r.ctx, remote, i, weft.SwapMasked, 0xff, 1)) }},
		{"Get", false, func(i int) error { return remote.Get(r.ctx, one, i) }},
		{"a long Get", false, func(i int) error { return remote.Get(r.ctx, make([]uint8, 20000), i-19999) }},
		{"GetImplicit", false, func(i int) error { return flushed(remote.GetImplicit(r.ctx, one, i)) }},
		{"GetValue", false, func(i int) error { return dropValue(remote.GetValue(r.ctx, i)) }},
		{"GetLayout", false, func(i int) error { return remote.GetLayout(r.ctx, one, weft.Layout{}, weft.Strided(i)) }},
	}
}

// forgePermissiveKey returns a key that claims every access flag and the maximum size, which
// leaves all checks to the owner.
func forgePermissiveKey(key weft.Key) weft.Key {
	encoded := requireValue(key.MarshalBinary())
	binary.LittleEndian.PutUint64(encoded[8:], math.MaxInt64)
	encoded[16] |= byte(weft.ReadWrite)
	requireNoError(key.UnmarshalBinary(encoded))
	return key
}

func TestRejectedAccessesChangeNothing(t *testing.T) {
	const size, guard = 30000, 64
	runOnTransports(t, []int{1, 2}, func(r rank) {
		handled := false
		r.Handle(1, func(*weft.Message) { handled = true })
		allocated, guarded := requireValue(weft.NewSegment(size)), randomBytes(1, size+2*guard)
		copy(allocated.Bytes(), randomBytes(2, size))
		words := requireValue(weft.NewArray[uint64](r.ctx, r.Team, 1))
		bind := func(rights weft.Rights) weft.Key {
			return requireValue(r.Endpoint().Bind(requireValue(weft.SegmentOf(guarded[guard:][:size])), rights))
		}
		revoked := bind(weft.ReadWrite | weft.Revocable)
		requireNoError(r.Endpoint().Revoke(revoked))
		whole, mapped := bind(weft.ReadWrite), requireValue(r.Endpoint().Bind(allocated, weft.ReadWrite))
		for _, c := range []struct {
			fault         string
			key           weft.Key
			offset, index int
			allowsReads   bool
		}{
			{"one byte past the end", whole, 0, size, false},
			{"one byte past a mapping", mapped, 0, size, false},
			{"one byte before the offset", mapped, 1, -1, false},
			{"an index that wraps", whole, 16, math.MaxInt - 8, false},
			{"an offset that wraps", mapped, math.MaxInt - 30000, 29999, false},
			{"a revoked key", revoked, 0, size - 1, false},
			{"a key for reading", bind(weft.Readable), 0, size - 1, true},
		} {
			remote := r.exchangeKey(c.key)
			for _, key := range []weft.Key{remote, forgePermissiveKey(remote)} {
				for _, a := range listAccesses(r, weft.RemoteAt[uint8](r.next, key, c.offset), words.At(r.next.Rank())) {
					err, allowed := a.do(c.index), c.allowsReads && !a.writes
					require(allowed && err == nil || !allowed && errors.Is(err, weft.ErrInvalid),
						"%s with %s: %v", a.name, c.fault, err)
				}
			}
		}
		r.barrier()
		require(bytes.Equal(guarded, randomBytes(1, size+2*guard)) && bytes.Equal(allocated.Bytes(), randomBytes(2, size)),
			"memory changed")
		require(!handled && words.Local()[0] == 0, "a handler ran, or a signal was applied")
		requireNoError(allocated.Close())
	})
}

func TestLocalCompletionDoesNotWaitForTheTarget(t *testing.T) {
	for _, transport := range listTransports() {
		busy, release := make(chan struct{}), make(chan struct{})
		runRanks(t, 2, func(r rank) {
			memory := make([]int64, 2)
			key := requireValue(r.Endpoint().Bind(requireValue(weft.SegmentOf(memory)), weft.ReadWrite))
			remote := weft.RemoteAt[int64](r.next, r.exchangeKey(key), 0)
			// A handler that blocks keeps its endpoint from serving anything.
			r.Handle(1, func(*weft.Message) { close(busy); <-release })
			r.barrier()
			if r.Rank() == 0 {
				requireNoError(r.next.Post(r.ctx, 1, nil))
				<-busy
				src := []int64{7}
				requireNoError(remote.PutImplicit(r.ctx, 0, src))
				src[0] = 8
				put := remote.StartPut(1, src)
				_, completed, _ := put.Test()
				close(release)
				require(!completed || transport == providerName, "a put completed before its target had served it")
				if !completed {
					requireValue(put.Wait(r.ctx))
				}
				requireNoError(r.Flush(r.ctx))
			}
			r.barrier()
			require(r.Rank() == 0 || memory[0] == 7 && memory[1] == 8, "the target has %v", memory)
		}, weft.WithTransport(transport))
	}
}

func TestZeroRemoteFailsEveryOperation(t *testing.T) {
	runRanks(t, 1, func(r rank) {
		good := requireValue(weft.NewArray[uint64](r.ctx, r.Team, 1)).At(0)
		one, all := make([]uint64, 1), weft.Layout{}
		wait := func(request weft.Request) error { return dropValue(request.Wait(r.ctx)) }
		for _, zero := range []weft.Remote[uint64]{{}, weft.RemoteAt[uint64](nil, weft.Key{}, 0)} {
			require(zero.Len() == 0, "it has %d elements", zero.Len())
			for i, err := range []error{
				zero.Put(r.ctx, 0, one), wait(zero.StartPut(0, one)), zero.PutImplicit(r.ctx, 0,
					one), wait(zero.StartPutImplicit(0, one)),
				zero.Get(r.ctx, one, 0), wait(zero.StartGet(one, 0)), zero.GetImplicit(r.ctx, one, 0),
				zero.PutValue(r.ctx, 0, 1), dropValue(zero.GetValue(r.ctx, 0)), dropValue(zero.Slice(r.ctx)),
				zero.PutLayout(r.ctx, all, one, all), wait(zero.StartPutLayout(all, one, all)),
				zero.GetLayout(r.ctx, one, all, all), wait(zero.StartGetLayout(one, all, all)),
				zero.Post(r.ctx, 1, nil, 0, one), wait(zero.StartPost(1, nil, 0, one)), zero.Reply(&weft.Message{}, 1, nil, 0, one),
				zero.PutSignal(r.ctx, 0, one, weft.Signal{Words: good, Op: weft.Sum}),
				good.PutSignal(r.ctx, 0, one, weft.Signal{Words: zero, Op: weft.Sum}),
				dropValue(weft.Watch(r.ctx, zero, 0, func(uint64) bool { return true })),
				weft.Update(r.ctx, zero, 0, weft.Sum,
					1), dropValue(weft.Fetch(r.ctx, zero, 0, weft.Sum, 1)), dropValue(weft.CompareSwap(r.ctx, zero, 0, 0, 1)),
				weft.UpdateAll(r.ctx, zero, 0, weft.Sum, one), weft.FetchAll(r.ctx, zero, 0, weft.Sum, one, one),
				wait(weft.StartCompareAll(zero, 0, weft.SwapIfEqual, one, one, one)),
			} {
				require(errors.Is(err, weft.ErrInvalid), "call %d returned %v", i, err)
			}
		}
	})
}
