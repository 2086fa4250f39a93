//go:build !race

package weft_test

import (
	"runtime"
	"testing"

	"github.com/weft/weft"
)

// The race detector allocates, and makes sync.Pool drop items.
func TestSteadyStateDoesNotAllocate(t *testing.T) {
	const rounds = 500
	runOnTransports(t, []int{2}, func(r rank) {
		checkError := func(err error) {
			if err != nil {
				requireNoError(err)
			}
		}
		src, dst, sums := make([]byte, 1<<17), make([]byte, 1<<17), make([]int64, 1<<12)
		array := requireValue(weft.NewArray[int64](r.ctx, r.Team, len(sums)))
		replies, messages, completed := 0, 0, make(chan weft.Request, 1)
		r.Handle(1, func(m *weft.Message) {
			m.Retain().Release()
			checkError(m.Reply(2, m.Header, m.Payload[:min(len(m.Payload), weft.MaxReply)]))
		})
		r.Handle(2, func(*weft.Message) { replies++ })
		var blocks weft.Blocks[byte]
		sparse, shuffled := map[int][]byte{r.next.Rank(): src[:8]}, []weft.Layout{weft.Indexed(1, 4, 0), weft.Indexed(1, 3, 1)}
		round := func() {
			for _, size := range [...]int{8, 1 << 14, 1 << 17} {
				checkError(dropValue(weft.SendRecv(r.ctx, r.next, 1, src[:size], r.Any(), 1, dst)))
				requests := [...]weft.Request{weft.StartSend(r.next, 2, src[:size]), weft.StartRecv(r.next, 2, dst)}
				_, _, err := weft.WaitAny(r.ctx, requests[:])
				checkError(err)
				checkError(weft.WaitAll(r.ctx, requests[:]...))
				weft.StartSend(r.next, 3, src[:size]).Notify(completed)
				claimed, err := weft.Claim[byte](r.ctx, r.next, 3)
				checkError(err)
				checkError(claimed.Recv(r.ctx, dst))
				checkError(dropValue((<-completed).Wait(r.ctx)))
				rows := weft.Subarray([]int{2, size / 2}, []int{0, 0}, []int{2, size/2 - 1})
				send := weft.StartSendLayout(r.next, 4, src, rows)
				checkError(dropValue(weft.RecvLayout(r.ctx, r.next, 4, dst, rows)))
				checkError(dropValue(send.Wait(r.ctx)))
				header := [8]byte{1}
				checkError(r.next.Post(r.ctx, 1, header[:], src[:size/2], src[:size/2]))
				messages++
				checkError(r.Await(r.ctx, func() bool { return replies == messages }))
				checkError(array.At(r.next.Rank()).Put(r.ctx, 0, sums[:size/64]))
				checkError(array.At(r.next.Rank()).Get(r.ctx, sums[:size/64], 0))
				checkError(weft.Allreduce(r.ctx, r.Team, sums[:(size+31)/32], sums[:(size+31)/32], weft.Sum))
			}
			checkError(weft.Update(r.ctx, array.At(0), 0, weft.Sum, 1))
			checkError(dropValue(weft.Fetch(r.ctx, array.At(0), 0, weft.Max, 1)))
			checkError(r.Flush(r.ctx))
			checkError(weft.Broadcast(r.ctx, r.Team, dst[:8], 0))
			checkError(weft.Alltoall(r.ctx, r.Team, dst[:64], src[:64]))
			checkError(weft.WaitAll(r.ctx, weft.StartAllgather(r.Team, dst[:16], src[:8])))
			checkError(weft.AlltoallLayout(r.ctx, r.Team, dst, shuffled, src, shuffled))
			checkError(weft.AllgatherLayout(r.ctx, r.Team, dst, shuffled, src, shuffled[0]))
			checkError(weft.AllreduceLayout(r.ctx, r.Team, dst, shuffled[0], src, weft.Strided(0, weft.Dim{Count: 2, Stride: 2}), weft.Sum))
			checkError(weft.AllreduceLayout(r.ctx, r.Team, dst[:8], weft.Layout{}, src, weft.Strided(0, weft.Dim{Count: 8, Stride: 2}), weft.Sum))
			checkError(weft.AlltoallSparse(r.ctx, r.Team, &blocks, sparse))
			checkError(r.Barrier(r.ctx))
		}
		var before, after runtime.MemStats
		for range rounds {
			round()
		}
		runtime.ReadMemStats(&before)
		for range rounds {
			round()
		}
		runtime.ReadMemStats(&after)
		// Pools grow occasionally, but any call that allocates would do so every round.
		require(after.Mallocs-before.Mallocs < rounds/2, "%d allocations in %d rounds", after.Mallocs-before.Mallocs, rounds)
	})
}

func TestOneSidedAccessDoesNotAllocate(t *testing.T) {
	const rounds, words = 100, 3000
	runOnSegmentKinds(t, []int{2}, 2*words+1, func(r rank, _ []uint64, own, next weft.Remote[uint64]) {
		checkError := func(err error) {
			if err != nil {
				requireNoError(err)
			}
		}
		src, dst, counter := make([]uint64, words), make([]uint64, words), r.Endpoint().NewCounter()
		wide := requireValue(weft.NewArray[weft.Int128](r.ctx, r.Team, 1)).At(r.next.Rank())
		alternate := weft.Strided(1, weft.Dim{Count: words, Stride: 2})
		var signals, tracked uint64
		r.Handle(1, func(m *weft.Message) { checkError(next.Reply(m, 2, nil, 1+words, src[:len(m.Payload)/8])) })
		r.Handle(2, func(*weft.Message) {})
		round := func() {
			for _, n := range [...]int{1, words} {
				src, dst := src[:n], dst[:n]
				checkError(next.Put(r.ctx, 1, src))
				checkError(next.PutImplicit(r.ctx, 1, src))
				checkError(next.GetImplicit(r.ctx, dst, 1))
				checkError(r.next.Flush(r.ctx))
				checkError(next.Get(r.ctx, dst, 1))
				checkError(weft.WaitAll(r.ctx, next.StartPut(1, src), next.StartGet(dst, 1)))
				counter.Track(next.StartPutImplicit(1, src))
				tracked++
				checkError(counter.Wait(r.ctx, tracked))
				checkError(r.Fence(r.ctx))
				checkError(weft.UpdateAll(r.ctx, next, 1, weft.Sum, src))
				checkError(weft.FetchAll(r.ctx, next, 1, weft.Max, src, dst))
				checkError(weft.CompareAll(r.ctx, next, 1, weft.SwapIfLess, src, src, dst))
				checkError(next.Post(r.ctx, 1, nil, 1, src))
			}
			checkError(next.PutLayout(r.ctx, alternate, src, weft.Layout{}))
			checkError(next.GetLayout(r.ctx, dst, weft.Layout{}, weft.Strided(1, weft.Dim{Count: len(dst), Stride: 2})))
			checkError(next.PutValue(r.ctx, 1, 1))
			checkError(dropValue(next.GetValue(r.ctx, 1)))
			checkError(dropValue(weft.CompareSwap(r.ctx, next, 1, 1, 2)))
			checkError(dropValue(weft.Fetch(r.ctx, wide, 0, weft.Sum, weft.Int128Of(1))))
			checkError(next.PutSignal(r.ctx, 1, src[:1], weft.Signal{Words: next, Op: weft.Sum, Operand: 1}))
			signals++
			checkError(dropValue(weft.Watch(r.ctx, own, 0, func(count uint64) bool { return count >= signals })))
		}
		var before, after runtime.MemStats
		for i := range 2 * rounds {
			if i == rounds {
				runtime.ReadMemStats(&before)
			}
			round()
		}
		runtime.ReadMemStats(&after)
		// Pools grow occasionally, but any call that allocates would do so every round, on both ranks.
		require(after.Mallocs-before.Mallocs < rounds, "%d allocations in %d rounds", after.Mallocs-before.Mallocs, rounds)
		checkError(r.Flush(r.ctx))
		r.barrier()
	})
}

// Messages from a slab would average under one allocation each, so this counts bytes.
func TestHandlerThatKeepsNoPointerMakesNoGarbage(t *testing.T) {
	const messageCount = 20000
	runOnTransports(t, []int{1}, func(r rank) {
		handledCount := 0
		r.Handle(1, func(m *weft.Message) { handledCount += 1 + len(m.Header) })
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		for range messageCount {
			if err := r.Peer(0).Post(r.ctx, 1, nil); err != nil {
				requireNoError(err)
			}
		}
		requireNoError(r.Flush(r.ctx))
		runtime.ReadMemStats(&after)
		perMessage := (after.TotalAlloc - before.TotalAlloc) / messageCount
		require(handledCount == messageCount && perMessage < 44, "%d messages were handled, with %d bytes each", handledCount, perMessage)
	})
}

func TestExchangeDoesNotAllocate(t *testing.T) {
	const steps = 100
	runOnTransports(t, []int{2}, func(r rank) {
		src, dst := requireValue(weft.Make[int64](r.Endpoint(), 1<<15)), make([]int64, 1<<15+30)
		column, self := weft.Strided(0, weft.Dim{Count: 10, Stride: 2}), r.Peer(r.Rank())
		exchange := requireValue(weft.NewExchange(r.ctx, r.Team,
			weft.SendPart(r.next, src, column), weft.SendPart(r.next, src, weft.Layout{}), weft.SendPart(self, src, weft.Indexed(5, 9, 1)),
			weft.RecvPart(r.next, dst, column), weft.RecvPart(r.next, dst[30:], weft.Layout{}), weft.RecvPart(self, dst[1:], column)))
		var stats [2]runtime.MemStats
		for i := range stats {
			for range steps {
				exchange.Ready(0)
				if err := runStep(r.ctx, exchange); err != nil {
					requireNoError(err)
				}
			}
			runtime.ReadMemStats(&stats[i])
		}
		r.barrier()
		require(stats[1].Mallocs-stats[0].Mallocs < steps/2, "%d allocations in %d steps", stats[1].Mallocs-stats[0].Mallocs, steps)
	})
}
