//go:build !race && !cudatools

package cuda

import (
	"sync"
	"testing"

	"github.com/weft/weft"
)

// runOnNoOpDrivers has two ranks call measure for an operation on 8 bytes, once their drivers do nothing.
func runOnNoOpDrivers(tb testing.TB, name string, measure func(r rank, run func())) {
	(&job{machine: newMachine(tb), transport: "shm"}).run(2, func(r rank) {
		operations, own := listOperations(r, 1), r.newDeviceBuffer(8*streamWindow).asWords()
		requests := make([]weft.Request, streamWindow)
		operations["stream"] = func() error {
			for i := range requests {
				if r.Rank() == 0 {
					requests[i] = weft.StartRecvBuffer(r.other, 0, own.Slice(i, i+1))
				} else {
					requests[i] = weft.StartSendBuffer(r.other, 0, own.Slice(i, i+1))
				}
			}
			return weft.WaitAll(r.ctx, requests...)
		}
		run := func() { requireNoError(operations[name]()) }
		run()
		r.createAllStreams(own)
		r.gpu.noOp.Store(true)
		measure(r, run)
		r.gpu.noOp.Store(false)
		r.barrier()
	})
}

const streamWindow = 64

// createAllStreams makes as many copies at once as a device has streams, since a driver that does nothing cannot create one.
func (r rank) createAllStreams(b weft.Buffer[int64]) {
	const streamCount = 8
	var waiting, copies sync.WaitGroup
	waiting.Add(streamCount)
	r.gpu.hook.Store(new(func(f function) result {
		if f == cuStreamSynchronize {
			waiting.Done()
			waiting.Wait()
		}
		return success
	}))
	for range streamCount {
		copies.Go(func() { requireNoError(weft.CopyBuffer(r.ctx, weft.OnHost(make([]int64, b.Len())), b)) })
	}
	copies.Wait()
	r.gpu.hook.Store(nil)
}

func TestSteadyCollectivesDoNotAllocate(t *testing.T) {
	const runCount = 200
	for _, name := range []string{"Allreduce", "Allgather"} {
		runOnNoOpDrivers(t, name, func(r rank, run func()) {
			for range runCount {
				run() // Each of the endpoint's requests allocates its header once.
			}
			if r.Rank() == 1 {
				for range 1 + runCount {
					run()
				}
			} else if allocations := testing.AllocsPerRun(runCount, run); allocations != 0 {
				t.Errorf("%s allocates %v times", name, allocations)
			}
		})
	}
}

// This is what weft adds to the driver's own time between two node-local ranks. A stream has streamWindow messages.
func BenchmarkTwoRankOverhead(b *testing.B) {
	for _, name := range []string{"message", "stream", "Broadcast", "Allreduce", "Allgather"} {
		b.Run(name, func(b *testing.B) {
			runOnNoOpDrivers(b, name, func(r rank, run func()) {
				if r.Rank() == 0 {
					b.ResetTimer()
					defer b.StopTimer()
				}
				for range b.N {
					run()
				}
			})
		})
	}
}
