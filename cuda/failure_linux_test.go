package cuda

import (
	"context"
	"errors"
	"strings"
	"syscall"
	"testing"

	"github.com/weft/weft"
	"github.com/weft/weft/internal/device"
	"github.com/weft/weft/wefttest"
)

func TestWithNoDriverOrGPU(t *testing.T) {
	requireError(dropValue(loadDriver("libweft-has-no-such-driver.so")), errors.ErrUnsupported, "cannot load the CUDA driver")
	requireError(dropValue(loadDriver("libc.so.6")), errors.ErrUnsupported, "cuInit")
	wefttest.Run(t, 1, func(_ context.Context, world *weft.Team) error {
		requireError(dropValue(world.Endpoint().NewDeviceSegment(0, 8)), errors.ErrUnsupported, "cuda.Memory")
		return nil
	})
	j := newSharedMemoryJob(t)
	j.gpus = 0
	j.run(1, func(r rank) {
		requireError(dropValue(r.Endpoint().NewDeviceSegment(0, 8)), errors.ErrUnsupported,
			"no GPU to use: cuInit: it failed (CUDA_ERROR_NO_DEVICE)")
	})
}

func TestDevicesAreListed(t *testing.T) {
	m := newMachine(t)
	m.gpus, m.capacity = 2, 80<<30
	got := requireValue(requireValue(newLibrary(bind(t, m.newProcess().call))).listDevices())
	require(len(got) == 2 && got[1] == Device{"Fake GPU 1", 80 << 30}, "got %v", got)
}

func TestRankLocatesItsGPU(t *testing.T) {
	m := newMachine(t)
	m.gpus = 2
	l := requireValue(newLibrary(bind(t, m.newProcess().call)))
	for localRank, expected := range []string{"0000:3A:00.0", "0000:3B:00.0", "0000:3A:00.0"} {
		require(l.locateGPU(localRank) == expected, "local rank %d got %q", localRank, l.locateGPU(localRank))
	}
}

func TestRunningOutOfMemory(t *testing.T) {
	j := newSharedMemoryJob(t)
	j.capacity = 1 << 20
	j.run(1, func(r rank) {
		r.gpu.failAt(cuMemHostAlloc, 1, errorOutOfMemory)
		requireError(dropValue(r.Endpoint().NewDeviceSegment(0, 8)), syscall.ENOMEM, "pinning")
		for range 3 {
			s := r.newDeviceBuffer(600 << 10)
			requireError(dropValue(r.Endpoint().NewDeviceSegment(0, 600<<10)), syscall.ENOMEM, "allocating 614400 bytes on GPU 0")
			requireNoError(s.segment.Close(r.ctx))
		}
	})
	getLog := j.captureLogs(2)
	j.run(2, func(r rank) { requireSameAsHost(r, true, true, weft.Sum, []float32{1, float32(r.Rank())}) })
	if log := getLog(); !strings.Contains(log, "cannot allocate scratch memory") {
		t.Errorf("the log is %q", log)
	}
}

func TestBadArguments(t *testing.T) {
	j := newSharedMemoryJob(t)
	j.gpus = 2
	j.run(1, func(r rank) {
		e, own, host := r.Endpoint(), r.newDeviceBuffer(64), new([64]byte)
		foreign := requireValue(r.NewEndpoint(r.ctx))
		remote := weft.RemoteAt[byte](r.other, requireValue(own.segment.Bind(weft.ReadWrite)), 0)
		var pinned uintptr
		for address, t := range r.gpu.objects {
			if t.pinned != nil {
				pinned = address
			}
		}
		var none *weft.DeviceSegment
		for _, c := range []struct {
			err  error
			text string
		}{
			{dropValue(e.NewDeviceSegment(2, 8)), "no GPU 2, as this process has 2"},
			{dropValue(e.NewDeviceSegment(-1, 8)), "no GPU -1"},
			{dropValue(e.NewDeviceSegment(0, -1)), "size -1 is negative"},
			{dropValue(e.DeviceSegmentAt(0, addressOf(host), 64)), "it may be the host's"},
			{dropValue(e.DeviceSegmentAt(0, pinned, 64)), "it may be the host's"},
			{dropValue(e.DeviceSegmentAt(0, 0, 0)), "0x0 is not in a GPU's memory"},
			{dropValue(e.DeviceSegmentAt(1, own.segment.Address(), 64)), "is on GPU 0, not 1"},
			{dropValue(e.DeviceSegmentAt(0, own.segment.Address()+1, 64)), "ends before 64 bytes"},
			{dropValue(own.segment.Bind(weft.ReadWrite)), "already"},
			{dropValue(none.Bind(weft.ReadWrite)), "nil or zero"},
			{none.After(0), "nil or zero"},
			{new(weft.DeviceSegment).Close(r.ctx), "nil or zero"},
			{weft.SendBuffer(r.ctx, r.other, 0, weft.OnDevice[byte](none)), "nil or zero"},
			{weft.SendBuffer(r.ctx, r.other, 0, weft.OnDevice[*int](own.segment).Slice(0, 1)), "pointers"},
			{weft.SendBuffer(r.ctx, r.other, 0, weft.Buffer[string]{}), "pointers"},
			{weft.SendBuffer(r.ctx, r.Any(), 0, own.Buffer), "Any is a source"},
			{weft.SendBuffer(r.ctx, foreign.Peer(0), 0, own.Buffer), "another endpoint"},
			{dropValue(weft.RecvBuffer(r.ctx, r.Peer(1), 0, own.Buffer)), "out of range"},
			{dropValue(weft.RecvBuffer(r.ctx, r.other, 0, own.Slice(8, 65))), "elements 8 to 65 are out of range"},
			{weft.CopyBuffer(r.ctx, own.Slice(0, 8), own.Slice(8, 17)), "dst has 8 elements and src has 9"},
			{weft.CopyBuffer(r.ctx, own.Slice(0, 8), own.Slice(7, 15)), "overlap"},
			{remote.PutBuffer(r.ctx, 1, own.Buffer), "out of range"},
			{remote.GetBuffer(r.ctx, own.Slice(1, 9), 0), "overlap"},
			{weft.Remote[byte]{}.GetBuffer(r.ctx, own.Buffer, 0), "the Remote is zero"},
			{weft.BroadcastBuffer(r.ctx, r.Team, own.Buffer, 1), "root 1"},
			{weft.AllgatherBuffer(r.ctx, r.Team, own.Slice(0, 2), own.Slice(2, 5)), "need 3"},
		} {
			requireError(c.err, weft.ErrInvalid, c.text)
		}
		requireError(own.segment.After(12345), nil, "CUDA_ERROR_INVALID_HANDLE")
		floats := weft.OnDevice[float32](own.segment)
		requireError(weft.AllreduceBuffer(r.ctx, r.Team, floats, floats, weft.Xor), errors.ErrUnsupported, "Xor on float32")
		requireNoError(foreign.Endpoint().Close(r.ctx))
		requireError(dropValue(foreign.Endpoint().NewDeviceSegment(0, 8)), weft.ErrClosed, "endpoint")
	})
}

func TestUnsupportedDeviceOperations(t *testing.T) {
	runPairOnEachTransport(t, func(r rank) {
		key, own := r.receiveKey(), r.newDeviceBuffer(32<<10)
		remote := weft.RemoteAt[byte](r.other, key, 0)
		require(key.Rights() == weft.ReadWrite && key.SegmentSize() == 64, "the key is %v", key)
		requireError(errors.Join(remote.Post(r.ctx, 1, nil, 0, []byte{1}), r.Flush(r.ctx)), errors.ErrUnsupported, "device segment")
		requireError(dropValue(remote.Slice(r.ctx)), errors.ErrUnsupported, "not mapped")
		requireError(dropValue(weft.Fetch(r.ctx, weft.RemoteAt[int32](r.other, key, 2), 0, weft.Sum, 1)), weft.ErrInvalid, "aligned")

		// A key that has been damaged to claim more is refused by the owner.
		encoded := requireValue(key.MarshalBinary())
		encoded[10] = 1
		requireNoError(key.UnmarshalBinary(encoded))
		requireError(weft.RemoteAt[byte](r.other, key, 0).PutBuffer(r.ctx, 0, own.Buffer), weft.ErrInvalid, "outside")
		requireError(weft.RemoteAt[byte](r.other, key, 60).GetBuffer(r.ctx, own.Slice(0, 5), 0), weft.ErrInvalid, "outside")
		r.barrier()
	}, func(r rank) {
		own := r.newDeviceBuffer(64)
		key := requireValue(own.segment.Bind(weft.ReadWrite))
		r.Handle(1, func(*weft.Message) { r.job.tb.Error("the handler ran") })
		r.sendKey(key, nil)
		requireError(dropValue(weft.Watch(r.ctx, weft.RemoteAt[int32](r.Peer(1), key, 0), 0, func(int32) bool { return true })),
			errors.ErrUnsupported, "device segment")
		r.barrier()
		requireEqualBytes(own.get(), make([]byte, 64), "the segment")
	})
}

// longSize exceeds a link's buffer capacity.
const longSize = 40 * device.ChunkSize

func TestDriverThatFailsIsAnErrorAtBothEnds(t *testing.T) {
	const size = 3 * device.ChunkSize
	runPairOnEachTransport(t, func(r rank) {
		own, remote := r.newDeviceBuffer(size), r.receiveRemote()
		r.gpu.failAt(cuMemcpyDtoHAsync, 3, errorIllegalAddress)
		requireError(weft.SendBuffer(r.ctx, r.other, 0, own.Buffer), nil,
			"cuMemcpyDtoHAsync_v2: it failed (CUDA_ERROR_ILLEGAL_ADDRESS)")
		r.barrier()
		requireNoError(weft.Send(r.ctx, r.other, 0, randomBytes(0, size)))
		for _, access := range []func() error{
			func() error { return remote.Put(r.ctx, 0, make([]byte, 8)) },
			func() error { return remote.Put(r.ctx, 0, make([]byte, size)) },
			func() error { return remote.Get(r.ctx, make([]byte, 8), 0) },
			func() error { return remote.Get(r.ctx, make([]byte, size), 0) },
			func() error { return dropValue(weft.Fetch(r.ctx, remote, 0, weft.Sum, 1)) },
		} {
			r.barrier()
			r.barrier()
			requireError(access(), nil, "its device failed")
			requireNoError(access())
		}
		r.barrier()
	}, func(r rank) {
		own := r.newDeviceBuffer(size)
		r.sendKey(own.segment.Bind(weft.ReadWrite))
		requireError(dropValue(weft.Recv(r.ctx, r.other, 0, make([]byte, size))), nil, "its device failed")
		r.gpu.failAt(cuMemcpyHtoDAsync, 1, 12345)
		request := weft.StartRecvBuffer(r.other, 0, own.Buffer)
		r.barrier()
		requireError(dropValue(request.Wait(r.ctx)), nil, "cuMemcpyHtoDAsync_v2: error 12345")
		requireValue(weft.RecvBuffer(r.ctx, r.other, 0, own.Buffer))
		requireEqualBytes(own.get()[:size], randomBytes(0, size), "the message that could not be uploaded")
		for range 5 {
			r.barrier()
			r.gpu.failAt(cuCtxPushCurrent, 1, errorContext)
			r.barrier()
		}
		r.barrier()
	})
}

func TestCopyThatFailsKeepsTheMessage(t *testing.T) {
	newSharedMemoryJob(t).runPair(func(r rank) {
		requireNoError(weft.SendBuffer(r.ctx, r.other, 0, r.newDeviceBuffer(100).set(randomBytes(0, 100)).Buffer))
	}, func(r rank) {
		own := r.newDeviceBuffer(100)
		r.gpu.failAt(cuMemcpyDtoDAsync, 1, errorIllegalAddress)
		requireError(dropValue(weft.RecvBuffer(r.ctx, r.other, 0, own.Buffer)), nil, "CUDA_ERROR_ILLEGAL_ADDRESS")
		requireValue(weft.RecvBuffer(r.ctx, r.other, 0, own.Buffer))
		requireEqualBytes(own.get(), randomBytes(0, 100), "the message")
	})
}

func TestStickyErrorFailsOnlyDeviceOperations(t *testing.T) {
	blocks := selectBlocks(1, 0, 16, 2)
	faulting := func(r rank) {
		own, remote := r.newTarget(true, 64), r.receiveRemote()
		requireNoError(remote.PutBuffer(r.ctx, 0, own.Buffer))
		r.gpu.faultKernel()
		receive := weft.StartRecv(r.other, 0, make([]byte, 1))
		for _, err := range []error{
			remote.PutBuffer(r.ctx, 0, own.Buffer),
			dropValue(remote.StartGetBufferLayout(own.Buffer, blocks.Layout, blocks.Layout).Wait(r.ctx)),
			weft.CopyBuffer(r.ctx, own.Buffer, weft.OnHost(make([]byte, 64))),
			dropValue(r.Endpoint().NewDeviceSegment(0, 8)), own.segment.After(0), dropValue(own.segment.Before(0, receive)),
		} {
			requireError(err, nil, "CUDA_ERROR_ILLEGAL_ADDRESS")
		}
		r.barrier()
		requireValue(receive.Wait(r.ctx))
		requireError(own.segment.Close(r.ctx), nil, "CUDA_ERROR_ILLEGAL_ADDRESS")
		requireError(r.Endpoint().Close(r.ctx), nil, "CUDA_ERROR_ILLEGAL_ADDRESS")
	}
	healthy := func(r rank) {
		own, remote := r.newTarget(true, 64), r.receiveRemote()
		r.barrier()
		requireError(remote.Get(r.ctx, make([]byte, 8), 0), nil, "its device failed")
		requireNoError(own.segment.Close(r.ctx))
		requireNoError(weft.Send(r.ctx, r.other, 0, []byte{1}))
	}
	runOnEachTransport(t, func(t *testing.T, j *job) {
		getLog := j.captureLogs(2)
		j.runPair(faulting, healthy)
		if log := getLog(); strings.Contains(log, "cannot close the import") != (j.transport == "shm") {
			t.Errorf("the log is %q", log)
		}
	})
}
