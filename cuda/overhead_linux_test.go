//go:build !race && !cudatools

package cuda

import (
	"testing"

	"github.com/weft/weft"
)

// withNoOpDriver has rank 0 measure a put and a copy of 8 bytes, on a driver that does nothing.
func withNoOpDriver(tb testing.TB, measure func(put, upload, startPut func())) {
	(&job{machine: newMachine(tb), transport: "shm"}).runPair(func(r rank) {
		own, remote := r.wrapBuffer(r.gpu.userAllocate(8, false), 8), r.receiveRemote()
		host := weft.OnHost(make([]byte, 8))
		put := func() { requireNoError(remote.PutBuffer(r.ctx, 0, own.Buffer)) }
		upload := func() { requireNoError(weft.CopyBuffer(r.ctx, own.Buffer, host)) }
		startPut := func() { requireValue(remote.StartPutBuffer(0, own.Buffer).Wait(r.ctx)) }
		put()
		r.gpu.noOp.Store(true)
		measure(put, upload, startPut)
		r.gpu.noOp.Store(false)
		r.barrier()
	}, func(r rank) {
		r.sendKey(r.newDeviceBuffer(8).segment.Bind(weft.ReadWrite))
		r.barrier()
	})
}

func TestSteadyTransfersDoNotAllocate(t *testing.T) {
	withNoOpDriver(t, func(put, upload, startPut func()) {
		if allocations := testing.AllocsPerRun(200, func() { put(); upload(); startPut() }); allocations != 0 {
			t.Errorf("two puts and a copy allocate %v times", allocations)
		}
	})
}

func TestOrderingInAStreamDoesNotAllocate(t *testing.T) {
	newSharedMemoryJob(t).run(1, func(r rank) {
		own, pending := r.newDeviceBuffer(16), weft.StartRecv(r.other, 0, make([]byte, 1))
		defer pending.Cancel()
		remote := weft.RemoteAt[byte](r.other, requireValue(own.segment.Bind(weft.ReadWrite)), 8)
		put := func() {
			requireNoError(own.segment.After(0))
			requireValue(requireValue(own.segment.Before(0, remote.StartPutBuffer(0, own.Slice(0, 8)))).Wait(r.ctx))
		}
		put()
		r.gpu.noOp.Store(true)
		allocations := testing.AllocsPerRun(200, put)
		r.gpu.noOp.Store(false)
		require(allocations == 0, "After, a put and Before allocate %v times", allocations)
	})
}

// This is what weft adds to the driver's own time for a put between node-local peers.
func BenchmarkPutOverhead(b *testing.B) {
	withNoOpDriver(b, func(put, _, _ func()) {
		for b.Loop() {
			put()
		}
	})
}
