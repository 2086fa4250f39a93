package cuda

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weft/weft"
	"github.com/weft/weft/internal/config"
	"github.com/weft/weft/internal/goroutine"
)

const (
	// A pipelined call in these tests has two chunks for each lane.
	laneCount, chunkCount = 4, 2 * laneCount
	// A long chunk exceeds an eager message. The fake GPU reduces a short one sooner.
	shortChunkSize, longChunkSize = 3 << 10, 72 << 10
)

// newPipelinedJob returns a job whose collectives have chunks of chunkSize bytes. hosts has the host of each rank.
func newPipelinedJob(tb testing.TB, transport string, chunkSize int, hosts ...int) *job {
	return &job{machine: newMachine(tb), transport: transport, options: []weft.Option{func(c *config.Config) {
		c.Host, c.DeviceChunkSize = fmt.Sprint("host", hosts[c.Job.Rank()]), chunkSize
	}}}
}

func (s testBuffer) asWords() weft.Buffer[int64] { return weft.OnDevice[int64](s.segment) }

func (r rank) allreduce(ctx context.Context, b weft.Buffer[int64]) error {
	return weft.AllreduceBuffer(ctx, r.Team, b, b, weft.Sum)
}

// pipelinedCalls work in place.
var pipelinedCalls = map[string]func(r rank, b weft.Buffer[int64]) error{
	"Allreduce": func(r rank, b weft.Buffer[int64]) error { return r.allreduce(r.ctx, b) },
	"Reduce":    func(r rank, b weft.Buffer[int64]) error { return weft.ReduceBuffer(r.ctx, r.Team, b, b, weft.Sum, 0) },
	"Broadcast": func(r rank, b weft.Buffer[int64]) error { return weft.BroadcastBuffer(r.ctx, r.Team, b, 0) },
	"ReduceScatter": func(r rank, b weft.Buffer[int64]) error {
		count := b.Len() / r.Size()
		return weft.ReduceScatterBuffer(r.ctx, r.Team, b.Slice(r.Rank()*count, (r.Rank()+1)*count), b, weft.Sum)
	},
}

// Ranks 1 and 2 share a host. The first intra-host step there is blocked until later chunks have moved between the hosts.
func TestBlockedChunkDoesNotStopOtherChunks(t *testing.T) {
	for name, call := range pipelinedCalls {
		t.Run(name, func(t *testing.T) {
			// The observing rank uploads only messages from the other host.
			blockedRank, blockedFunction, observingRank, chunkSize := 1, cuLaunchKernel, 0, shortChunkSize
			if name == "Broadcast" {
				blockedRank, blockedFunction, observingRank, chunkSize = 2, cuMemcpyHtoDAsync, 1, longChunkSize
			}
			var isBlocked atomic.Bool
			var uploadCount atomic.Int32
			newPipelinedJob(t, "tcp", chunkSize, 0, 1, 1).run(3, func(r rank) {
				own := r.newDeviceBuffer(chunkCount * chunkSize)
				r.gpu.hook.Store(new(func(f function) result {
					if r.Rank() == observingRank && f == cuMemcpyHtoDAsync && isBlocked.Load() {
						uploadCount.Add(1)
					}
					if r.Rank() == blockedRank && f == blockedFunction && !isBlocked.Swap(true) &&
						!waitUntil(func() bool { return uploadCount.Load() >= laneCount-1 }) {
						t.Errorf("%d chunks have moved while one was blocked", uploadCount.Load())
					}
					return success
				}))
				requireNoError(call(r, own.asWords()))
			})
			if !isBlocked.Load() {
				t.Error("no step was blocked")
			}
		})
	}
}

func TestPipelinedCallsBetweenAnyMix(t *testing.T) {
	for _, transport := range []string{"shm", "tcp"} {
		newPipelinedJob(t, transport, 1000, 0, 1, 1, 1).run(4, func(r rank) {
			const size = 9001
			for root := range 4 {
				buf := r.newBuffer((r.Rank()+root)%3 != 0, size).set(randomBytes(r.Rank(), size))
				requireNoError(weft.BroadcastBuffer(r.ctx, r.Team, buf.Buffer, root))
				requireEqualBytes(buf.get(), randomBytes(root, size), "a broadcast from rank %d", root)
			}
			requireSameAsHost(r, r.Rank()%2 == 0, r.Rank()/2 == 0, weft.Sum, randomValues(r, 1301, func(x float64) float32 { return float32(x) }))
		})
	}
}

func TestScratchMemoryIsBoundedByTheLanes(t *testing.T) {
	const size, minScratchSize = 12 << 20, 2 << 20
	newPipelinedJob(t, "shm", 1<<20, 0).run(1, func(r rank) {
		own := r.newDeviceBuffer(size)
		r.gpu.mu.Lock()
		r.gpu.capacity = r.gpu.used + 2*laneCount*minScratchSize
		r.gpu.mu.Unlock()
		var allocationCount atomic.Int32
		r.gpu.hook.Store(new(func(f function) result {
			allocationCount.Add(int32(boolToBit(f == cuMemAlloc)))
			return success
		}))
		requireNoError(pipelinedCalls["ReduceScatter"](r, own.asWords()))
		require(r.job.getUsage().downloaded == 0 && allocationCount.Load() <= 2*laneCount,
			"%d scratch regions were allocated, and %d bytes went to the host", allocationCount.Load(), r.job.getUsage().downloaded)
	})
}

// The watchdog finds a message for a lane that is still in its previous chunk.
func TestSlowLaneIsNotAMismatch(t *testing.T) {
	newPipelinedJob(t, "shm", shortChunkSize, 0, 0).run(2, func(r rank) {
		own, caller := r.newDeviceBuffer(chunkCount*shortChunkSize), goroutine.Current()
		var wasDelayed atomic.Bool
		r.gpu.hook.Store(new(func(f function) result {
			if r.Rank() == 0 && f == cuLaunchKernel && goroutine.Current() != caller && !wasDelayed.Swap(true) {
				time.Sleep(120 * time.Millisecond)
			}
			return success
		}))
		requireNoError(r.allreduce(r.ctx, own.asWords()))
	})
}

func TestMismatchedPipelinedCalls(t *testing.T) {
	const count = chunkCount * longChunkSize / 8
	for name, second := range map[string]func(r rank, b weft.Buffer[int64]) error{
		"AllreduceBuffer of 5 int64":     func(r rank, b weft.Buffer[int64]) error { return r.allreduce(r.ctx, b.Slice(0, 5)) },
		"AllreduceBuffer of 18432 int64": func(r rank, b weft.Buffer[int64]) error { return r.allreduce(r.ctx, b.Slice(0, count/4)) },
		"ReduceBuffer of 73728 int64":    pipelinedCalls["Reduce"],
	} {
		t.Run(name, func(t *testing.T) {
			newPipelinedJob(t, "shm", longChunkSize, 0, 0).run(2, func(r rank) {
				own := r.newDeviceBuffer(chunkCount * longChunkSize)
				// This sets the team up, so that the lanes find the mismatch.
				requireNoError(pipelinedCalls["Broadcast"](r, own.asWords()))
				err := []func(rank, weft.Buffer[int64]) error{pipelinedCalls["Allreduce"], second}[r.Rank()](r, own.asWords())
				requireError(err, weft.ErrMismatch, name)
				requireError(err, weft.ErrMismatch, "AllreduceBuffer of 73728 int64 by Sum")
				own.requireIdle()
			})
		})
	}
}

func TestFailureOfOneLaneEndsTheCall(t *testing.T) {
	// Each case makes the failing rank's call, and checks its error.
	for name, call := range map[string]func(r rank, own testBuffer){
		"driver": func(r rank, own testBuffer) {
			r.gpu.failAt(cuLaunchKernel, 2, errorIllegalAddress)
			requireError(r.allreduce(r.ctx, own.asWords()), nil, "CUDA_ERROR_ILLEGAL_ADDRESS")
		},
		"context": func(r rank, own testBuffer) {
			ctx, cancel := context.WithCancel(r.ctx)
			r.gpu.injectAt(cuLaunchKernel, 1, func() result { cancel(); return success })
			requireError(r.allreduce(ctx, own.asWords()), context.Canceled, "")
		},
		"segment": func(r rank, own testBuffer) {
			ended, cancel := context.WithCancel(r.ctx)
			cancel()
			r.gpu.injectAt(cuLaunchKernel, 1, func() result { _ = own.segment.Close(ended); return success })
			requireError(r.allreduce(r.ctx, own.asWords()), weft.ErrClosed, "device segment")
		},
		"Wait in a handler": func(r rank, own testBuffer) {
			isBlocked, unblock := r.gpu.blockAt(cuLaunchKernel, 1)
			defer unblock()
			request, returned := weft.StartAllreduceBuffer(r.Team, own.asWords(), own.asWords(), weft.Sum), make(chan error, 1)
			r.Handle(1, func(*weft.Message) {
				unblock()
				returned <- dropValue(request.Wait(r.ctx))
			})
			<-isBlocked
			requireNoError(r.Peer(0).Post(r.ctx, 1, nil))
			requireError(<-returned, weft.ErrInvalid, "a handler must not wait")
		},
		"call in a handler": func(r rank, own testBuffer) {
			returned := make(chan error, 1)
			r.Handle(1, func(*weft.Message) { returned <- r.allreduce(r.ctx, own.asWords()) })
			requireNoError(r.Peer(0).Post(r.ctx, 1, nil))
			requireError(<-returned, weft.ErrInvalid, "a handler must not wait")
		},
	} {
		for _, transport := range []string{"shm", "tcp"} {
			t.Run(name+"/"+transport, func(t *testing.T) {
				newPipelinedJob(t, transport, longChunkSize, 0, 0).run(2, func(r rank) {
					own := r.newDeviceBuffer(chunkCount * longChunkSize)
					requireNoError(pipelinedCalls["Broadcast"](r, own.asWords()))
					if r.Rank() == 0 {
						call(r, own)
					} else {
						requireError(r.allreduce(r.ctx, own.asWords()), nil, "")
					}
					own.requireIdle()
					// Neither rank closes while the other is in the call.
					requireNoError(weft.Send(r.ctx, r.other, 0, []byte{}))
					requireValue(weft.Recv(r.ctx, r.other, 0, []byte{}))
				})
			})
		}
	}
}

func TestPeerThatFailsInAPipelinedCall(t *testing.T) {
	newPipelinedJob(t, "tcp", shortChunkSize, 0, 1, 1).run(3, func(r rank) {
		words := r.newDeviceBuffer(chunkCount * shortChunkSize).asWords()
		if r.Rank() != 1 {
			err := r.allreduce(r.ctx, words)
			peer, isPeerError := errors.AsType[*weft.PeerError](err)
			require(isPeerError && peer.Rank == 1, "got %v", err)
			return
		}
		ended, cancel := context.WithCancel(r.ctx)
		cancel()
		r.gpu.injectAt(cuLaunchKernel, 1, func() result { _ = r.Endpoint().Close(ended); return success })
		requireError(r.allreduce(r.ctx, words), weft.ErrClosed, "")
	})
}

// This is a model, and says nothing of a real GPU's times: each GPU has one engine for uploads, one for downloads and one for
// kernels, and each takes stepTime for a call. It compares a pipelined call with a call for each chunk.
func BenchmarkModeledPipeline(b *testing.B) {
	const stepTime, chunkSize, chunkCount = 2 * time.Millisecond, 4 * 8 * 32, 16
	engines := []function{cuMemcpyHtoDAsync, cuMemcpyDtoHAsync, cuLaunchKernel}
	for _, name := range []string{"Allreduce", "Reduce", "ReduceScatter"} {
		for mode, callSize := range map[string]int{"serial": chunkSize, "pipelined": chunkCount * chunkSize} {
			b.Run(name+"/"+mode, func(b *testing.B) {
				newPipelinedJob(b, "tcp", chunkSize, 0, 0, 1, 1).run(4, func(r rank) {
					words := r.newDeviceBuffer(callSize).asWords()
					requireNoError(pipelinedCalls["Allreduce"](r, words))
					var busy [3]sync.Mutex
					r.gpu.hook.Store(new(func(f function) result {
						if i := slices.Index(engines, f); i >= 0 {
							busy[i].Lock()
							defer busy[i].Unlock()
							time.Sleep(stepTime)
						}
						return success
					}))
					if r.Rank() == 0 {
						b.ResetTimer()
					}
					for range b.N * chunkCount * chunkSize / callSize {
						requireNoError(pipelinedCalls[name](r, words))
					}
					r.barrier()
					if r.Rank() == 0 {
						b.StopTimer()
					}
				})
			})
		}
	}
}

func TestReduceScatterOnTwoRanksSendsEachBlockOnce(t *testing.T) {
	const size = chunkCount * 20 << 10
	j := newPipelinedJob(t, "tcp", size/chunkCount, 0, 1)
	j.run(2, func(r rank) { requireNoError(pipelinedCalls["ReduceScatter"](r, r.newDeviceBuffer(size).asWords())) })
	if downloaded := j.getUsage().downloaded; downloaded != size {
		t.Errorf("the ranks have sent %d bytes in all, expected %d", downloaded, size)
	}
}
