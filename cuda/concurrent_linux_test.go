package cuda

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/weft/weft"
)

// runConcurrently calls body on count goroutines, and ends the rank with the first failure.
func runConcurrently(count int, body func(index int)) {
	failures := make(chan error, count)
	for index := range count {
		go func() {
			defer func() {
				p := recover()
				f, ok := p.(failure)
				if p != nil && !ok {
					panic(p)
				}
				failures <- f.error
			}()
			body(index)
		}()
	}
	var first error
	for range count {
		if err := <-failures; first == nil {
			first = err
		}
	}
	requireNoError(first)
}

// selectRandomly selects count distinct elements out of capacity, in blocks of any length and alignment.
func selectRandomly(random *rand.Rand, capacity, count int) (s selection) {
	var spans []weft.Span
	for start, slack, left := 0, capacity-count, count; left > 0; {
		gap, length := random.IntN(slack/4+1), random.IntN(left+1)
		spans = append(spans, weft.Span{Index: start + gap, Len: length})
		start, slack, left = start+gap+length, slack-gap, left-length
	}
	random.Shuffle(len(spans), func(i, j int) { spans[i], spans[j] = spans[j], spans[i] })
	for _, span := range spans {
		for offset := range span.Len {
			s.indexes = append(s.indexes, span.Index+offset)
		}
	}
	s.Layout = weft.Vector(spans...)
	return s
}

// Each goroutine has its own slot in every rank's segment, its own rank's included.
func TestConcurrentAccessesMatchAModel(t *testing.T) {
	const rankCount, goroutineCount, slotSize, stepCount = 3, 4, 10<<10 + 1, 6
	const targetSize = rankCount * goroutineCount * slotSize
	for _, rights := range []weft.Rights{weft.ReadWrite, weft.ReadWrite | weft.Revocable} {
		runOnEachTransport(t, func(_ *testing.T, j *job) {
			j.gpus = 2
			j.run(rankCount, func(r rank) {
				target, words, keys := r.newDeviceBuffer(targetSize), r.newDeviceBuffer(8), make([]weft.Key, 2*rankCount)
				requireNoError(weft.Allgather(r.ctx, r.Team, keys,
					[]weft.Key{requireValue(target.segment.Bind(rights)), requireValue(words.segment.Bind(rights))}))
				var locals [goroutineCount]testBuffer
				for i := range locals {
					locals[i] = r.newBuffer(i > 0, slotSize)
				}
				runConcurrently(goroutineCount, func(index int) {
					slot, local := r.Rank()*goroutineCount+index, locals[index]
					random, models := rand.New(rand.NewPCG(3, uint64(slot))), [rankCount][slotSize]byte{}
					for step := range stepCount {
						owner, count := step%rankCount, random.IntN(slotSize)>>random.IntN(16)
						remote := weft.RemoteAt[byte](r.Peer(owner), keys[2*owner], slot*slotSize)
						signal := weft.Signal{Words: weft.RemoteAt[uint64](r.Peer(owner), keys[2*owner+1], 0), Op: weft.Sum, Operand: 1}
						to, from := selectRandomly(random, slotSize, count), selectRandomly(random, slotSize, count)
						data := randomBytes(step, slotSize)
						put := remote.StartPutBufferLayoutSignal(to.Layout, local.set(data).Buffer, from.Layout, signal)
						if index == 1 {
							put = requireValue(local.segment.Before(0, put))
						}
						requireValue(put.Wait(r.ctx))
						copySelected(models[owner][:], to, data, from)
						to, from = selectRandomly(random, slotSize, slotSize/2), selectRandomly(random, slotSize, slotSize/2)
						requireNoError(remote.GetBufferLayout(r.ctx, local.Buffer, to.Layout, from.Layout))
						copySelected(data, to, models[owner][:], from)
						requireEqualBytes(local.get(), data, "step %d of slot %d", step, slot)
						requireValue(remote.StartGetBuffer(local.Buffer, 0).Wait(r.ctx))
						requireEqualBytes(local.get(), models[owner][:], "slot %d after step %d", slot, step)
					}
				})
				r.barrier()
				signalCount := requireValue(weft.Fetch(r.ctx, weft.RemoteAt[uint64](r.Peer(r.Rank()), keys[2*r.Rank()+1], 0), 0, weft.Read, 0))
				require(signalCount == goroutineCount*stepCount, "%d signals have arrived", signalCount)
			})
		})
	}
}

// Transfers that wait for a worker must not take staging memory, of which there would be no limit.
func TestWaitingTransfersTakeNoStagingMemory(t *testing.T) {
	const count = 100
	blocks := selectBlocks(1, 0, 16, 2)
	for _, isTargetOnDevice := range []bool{true, false} {
		newSharedMemoryJob(t).runPair(func(r rank) {
			own, remote := r.newDeviceBuffer(64), r.receiveRemote()
			requireNoError(remote.PutBufferLayout(r.ctx, blocks.Layout, own.Buffer, blocks.Layout))
			resume := make(chan struct{})
			r.gpu.hook.Store(new(func(f function) result {
				if f == cuStreamSynchronize {
					<-resume
				}
				return success
			}))
			var puts []weft.Request
			for range count {
				if isTargetOnDevice {
					puts = append(puts, remote.StartPutBufferLayout(blocks.Layout, own.Buffer, blocks.Layout))
				} else {
					puts = append(puts, remote.StartGetBuffer(own.Buffer, 0))
				}
			}
			runAfterDelay(func() { close(resume) })
			requireNoError(weft.WaitAll(r.ctx, puts...))
			require(r.job.getUsage().pageable == 0, "the usage is %+v", r.job.getUsage())
			r.barrier()
		}, func(r rank) {
			r.newTarget(isTargetOnDevice, 64)
			r.barrier()
		})
	}
}

// A direct copy involves no connection, and a stream may never finish, so neither can report these.
func TestAccessesFailWithTheirTeamOrPeer(t *testing.T) {
	canceled, cancel := context.WithCancel(t.Context())
	cancel()
	runOnEachTransport(t, func(_ *testing.T, j *job) {
		j.runPair(func(r rank) {
			team, own, pending := requireValue(r.Duplicate(r.ctx)), r.newDeviceBuffer(8), r.newDeviceBuffer(8)
			key := r.receiveKey()
			remote := weft.RemoteAt[byte](team.Peer(1), key, 0)
			requireNoError(remote.PutBuffer(r.ctx, 0, own.Buffer))
			defer pending.startKernel(nil)()
			put := remote.StartPutBuffer(0, pending.Buffer)
			requireError(team.Close(canceled), context.Canceled, "")
			requireError(dropValue(put.Wait(r.ctx)), weft.ErrClosed, "team")
			requireError(remote.PutBuffer(r.ctx, 0, own.Buffer), weft.ErrClosed, "team")
			requireError(remote.GetBuffer(r.ctx, own.Slice(0, 0), 0), weft.ErrClosed, "team")

			put = weft.RemoteAt[byte](r.other, key, 0).StartPutBuffer(0, pending.Buffer)
			requireNoError(weft.Send(r.ctx, r.other, 0, []byte{1}))
			_, err := put.Wait(r.ctx)
			peer, isPeerError := errors.AsType[*weft.PeerError](err)
			require(isPeerError && peer.Rank == 1, "got %v", err)
		}, func(r rank) {
			requireValue(r.Duplicate(r.ctx))
			r.newTarget(true, 8)
			requireValue(weft.Recv(r.ctx, r.other, 0, make([]byte, 1)))
			requireError(r.Endpoint().Close(canceled), context.Canceled, "")
		})
	})
}

// The fake driver fails the test if memory is freed under a copy, or the device is synchronized while a stream is held.
func TestHeldAndScatteredAccessesEndAtAnyMoment(t *testing.T) {
	const roundCount, blockLen = 30, 4 << 10
	blocks := weft.Indexed(blockLen, 2*blockLen, 0)
	runOnEachTransport(t, func(_ *testing.T, j *job) {
		j.run(3, func(r rank) {
			random := rand.New(rand.NewPCG(5, uint64(r.Rank())))
			for range roundCount {
				own, keys := r.newDeviceBuffer(3*blockLen), make([]weft.Key, r.Size())
				requireNoError(weft.Allgather(r.ctx, r.Team, keys, []weft.Key{requireValue(own.segment.Bind(weft.ReadWrite))}))
				var requests []weft.Request
				for owner, key := range keys {
					if owner == r.Rank() {
						continue
					}
					remote := weft.RemoteAt[byte](r.Peer(owner), key, 0)
					requireNoError(own.segment.After(0))
					requests = append(requests, remote.StartPutBufferLayout(blocks, own.Buffer, blocks),
						requireValue(own.segment.Before(0, remote.StartGetBufferLayout(own.Buffer, blocks, blocks))))
				}
				time.Sleep(time.Duration(random.IntN(1000)) * time.Microsecond)
				requests[random.IntN(len(requests))].Cancel()
				requireNoError(own.segment.Close(r.ctx))
				for _, request := range requests {
					_, err := request.Wait(r.ctx)
					require(err == nil || errors.Is(err, context.Canceled) || errors.Is(err, weft.ErrClosed) || errors.Is(err, weft.ErrInvalid),
						"got %v", err)
				}
			}
		})
	})
}

func TestLayoutsOfWideElementsInAnArray(t *testing.T) {
	reversed := weft.Strided(3, weft.Dim{Count: 3, Stride: -1})
	runOnEachTransport(t, func(_ *testing.T, j *job) {
		j.run(2, func(r rank) {
			array, own := requireValue(weft.NewArray[uint64](r.ctx, r.Team, 5)), newTypedBuffer(r, true, []uint64{1, 2, 3, 4, 5})
			remote := array.At(r.other.Rank())
			signal := weft.Signal{Words: remote, Index: 4, Op: weft.Sum, Operand: 7}
			requireNoError(remote.PutBufferLayoutSignal(r.ctx, reversed, own.Slice(1, 4), weft.Layout{}, signal))
			r.barrier()
			require(slices.Equal(array.Local(), []uint64{0, 4, 3, 2, 7}), "the array is %v", array.Local())
			got := make([]uint64, 5)
			requireNoError(remote.GetBufferLayout(r.ctx, own, reversed, weft.Indexed(1, 4, 1, 4)))
			requireNoError(weft.CopyBuffer(r.ctx, weft.OnHost(got), own))
			require(slices.Equal(got, []uint64{1, 7, 4, 7, 5}), "the buffer is %v", got)
			r.barrier()
		})
	})
}
