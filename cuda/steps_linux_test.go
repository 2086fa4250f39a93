package cuda

import (
	"math/bits"
	"slices"
	"sync"
	"testing"

	"github.com/weft/weft"
	"github.com/weft/weft/internal/goroutine"
)

// cost is what an operation asks of the driver.
type cost struct {
	// submitCount counts copies and kernels, and handOffCount the waits on a goroutine other than the caller's.
	submitCount, waitCount, handOffCount int
}

// measureCost runs an operation until its imports, kernels and scratch memory exist, and returns the cost of one more run.
func (r rank) measureCost(run func() error) (c cost) {
	requireNoError(run())
	r.barrier()
	var mu sync.Mutex
	caller := goroutine.Current()
	r.gpu.hook.Store(new(func(f function) result {
		mu.Lock()
		defer mu.Unlock()
		switch f {
		case cuCtxPushCurrent, cuCtxPopCurrent, cuStreamCreate:
		case cuStreamSynchronize:
			c.waitCount++
			c.handOffCount += int(boolToBit(goroutine.Current() != caller))
		default:
			c.submitCount++
		}
		return success
	}))
	defer r.gpu.hook.Store(nil)
	requireNoError(run())
	return c
}

// listOperations returns operations out of place, on blocks of count elements.
func listOperations(r rank, count int) map[string]func() error {
	ctx, t := r.ctx, r.Team
	allDst, allSrc := r.newDeviceBuffer(8*count*r.Size()).asWords(), r.newDeviceBuffer(8*count*r.Size()).asWords()
	dst, src := allDst.Slice(0, count), allSrc.Slice(0, count)
	return map[string]func() error{
		"message": func() error {
			if r.Rank() == 0 {
				return dropValue(weft.RecvBuffer(ctx, r.other, 0, dst))
			}
			return weft.SendBuffer(ctx, r.other, 0, src)
		},
		"download":      func() error { return weft.CopyBuffer(ctx, weft.OnHost(make([]int64, count)), src) },
		"Broadcast":     func() error { return weft.BroadcastBuffer(ctx, t, dst, 1) },
		"Reduce":        func() error { return weft.ReduceBuffer(ctx, t, dst, src, weft.Sum, 0) },
		"Allreduce":     func() error { return weft.AllreduceBuffer(ctx, t, dst, src, weft.Sum) },
		"ReduceScatter": func() error { return weft.ReduceScatterBuffer(ctx, t, dst, allSrc, weft.Sum) },
		"Scan":          func() error { return weft.ScanBuffer(ctx, t, dst, src, weft.Sum) },
		"Gather":        func() error { return weft.GatherBuffer(ctx, t, allDst, src, 0) },
		"Allgather":     func() error { return weft.AllgatherBuffer(ctx, t, allDst, src) },
		"Alltoall":      func() error { return weft.AlltoallBuffer(ctx, t, allDst, allSrc) },
	}
}

func TestTwoRanksOnOneGPUWaitForItOnce(t *testing.T) {
	for _, count := range []int{1, 9 << 10} {
		newSharedMemoryJob(t).run(2, func(r rank) {
			operations := listOperations(r, count)
			for _, c := range []struct {
				name        string
				submitCount int
			}{
				{"download", 1}, {"message", 1}, {"Broadcast", 1}, {"Reduce", 1}, {"Allreduce", 1},
				{"Gather", 2}, {"Allgather", 2}, {"Alltoall", 2},
			} {
				expected := cost{submitCount: c.submitCount, waitCount: 1}
				if got := r.measureCost(operations[c.name]); r.Rank() == 0 && got != expected {
					t.Errorf("%s of %d elements costs %+v, expected %+v", c.name, count, got, expected)
				}
			}
		})
	}
}

func TestShortCollectivesWaitLogarithmically(t *testing.T) {
	const size = 16
	stepCount := bits.Len(size - 1)
	newSharedMemoryJob(t).run(size, func(r rank) {
		operations := listOperations(r, 1)
		// A linear algorithm takes size-1 waits at least.
		for _, c := range []struct {
			name         string
			maxWaitCount int
		}{
			{"Broadcast", 1}, {"Reduce", stepCount}, {"Allreduce", 2*stepCount - 1}, {"ReduceScatter", 2 * stepCount},
			{"Scan", 3*stepCount + 1}, {"Gather", stepCount}, {"Allgather", stepCount + 1},
		} {
			if got := r.measureCost(operations[c.name]); got.waitCount > c.maxWaitCount {
				t.Errorf("%s costs %+v on rank %d, expected at most %d waits", c.name, got, r.Rank(), c.maxWaitCount)
			}
		}
	})
}

// In one process, a kernel cannot read another GPU's memory. A rank's own buffers may be on two GPUs too.
func TestFusedStepsBetweenTwoGPUs(t *testing.T) {
	for _, oneProcess := range []bool{false, true} {
		j := newSharedMemoryJob(t)
		j.gpus, j.oneProcess = 2, oneProcess
		j.run(2, func(r rank) {
			requireSameAsHost(r, true, true, weft.Sum, randomValues(r, 300, func(x float64) float32 { return float32(x) }))
			all := weft.OnDevice[byte](requireValue(r.Endpoint().NewDeviceSegment(1, 16)))
			requireNoError(weft.AllgatherBuffer(r.ctx, r.Team, all, r.newDeviceBuffer(8).set(randomBytes(r.Rank(), 8)).Buffer))
			requireEqualBytes(readBytes(r, all), slices.Concat(randomBytes(0, 8), randomBytes(1, 8)), "the result")
		})
	}
}
