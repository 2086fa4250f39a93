package cuda

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weft/weft"
)

// startKernel orders a segment after a kernel that fills it with data, once finish is called.
func (s testBuffer) startKernel(data []byte) (finish func()) {
	stream, release := s.gpu.newUserStream(func() { s.gpu.writeMemoryLocked(s.segment.Address(), data) })
	requireNoError(s.segment.After(stream))
	return release
}

func runAfterDelay(f func()) { time.AfterFunc(3*time.Millisecond, f) }

func TestOperationsFollowUserStream(t *testing.T) {
	for _, size := range []int{8, 20 << 10, 200 << 10} {
		t.Run(fmt.Sprint(size), func(t *testing.T) {
			runPairOnEachTransport(t, func(r rank) {
				own, remote := r.newDeviceBuffer(size), r.receiveRemote()
				finish := own.startKernel(randomBytes(1, size))
				// Neither of these waits, and the second does not overtake the first.
				sends := []weft.Request{weft.StartSendBuffer(r.other, 0, own.Buffer),
					weft.StartSend(r.other, 0, randomBytes(2, size))}
				r.barrier()
				runAfterDelay(finish)
				requireNoError(weft.WaitAll(r.ctx, sends...))

				runAfterDelay(own.startKernel(randomBytes(4, size)))
				requireNoError(remote.PutBuffer(r.ctx, 0, own.Buffer))
				runAfterDelay(own.startKernel(randomBytes(5, size)))
				requireNoError(remote.GetBuffer(r.ctx, own.Buffer, 0))
				requireEqualBytes(readBytes(r, own.Buffer), randomBytes(4, size), "what was put and got")

				finish = own.startKernel(randomBytes(6, size))
				broadcast := weft.StartBroadcastBuffer(r.Team, own.Buffer, 0)
				// What has begun is not ordered after a later kernel.
				defer own.startKernel(randomBytes(7, size))()
				runAfterDelay(finish)
				requireValue(broadcast.Wait(r.ctx))
			}, func(r rank) {
				own := r.newDeviceBuffer(size)
				r.sendKey(r.newDeviceBuffer(size).segment.Bind(weft.ReadWrite))
				r.barrier()
				for seed := 1; seed <= 2; seed++ {
					runAfterDelay(own.startKernel(randomBytes(3, size)))
					requireValue(weft.RecvBuffer(r.ctx, r.other, 0, own.Buffer))
					// The kernel has run by the time that this copy does.
					requireEqualBytes(readBytes(r, own.Buffer), randomBytes(seed, size), "message %d", seed)
				}
				requireNoError(weft.BroadcastBuffer(r.ctx, r.Team, own.Buffer, 0))
				requireEqualBytes(own.get(), randomBytes(6, size), "the broadcast")
			})
		})
	}
}

func TestBlockedStreamDoesNotBlockCancel(t *testing.T) {
	const size = 100 << 10
	runPairOnEachTransport(t, func(r rank) {
		own, remote := r.newDeviceBuffer(size), r.receiveRemote()
		finish := own.startKernel(nil)
		defer finish()
		for _, operation := range []func(context.Context) error{
			func(ctx context.Context) error { return weft.SendBuffer(ctx, r.other, 0, own.Buffer) },
			func(ctx context.Context) error { return dropValue(weft.RecvBuffer(ctx, r.other, 0, own.Buffer)) },
			func(ctx context.Context) error { return remote.PutBuffer(ctx, 0, own.Buffer) },
			func(ctx context.Context) error {
				return dropValue(weft.StartBroadcastBuffer(r.Team, own.Buffer, 0).Wait(ctx))
			},
			own.segment.Close,
		} {
			ctx, cancel := context.WithTimeout(r.ctx, 3*time.Millisecond)
			requireError(operation(ctx), context.DeadlineExceeded, "")
			cancel()
		}
		got := make([]byte, size)
		requireValue(weft.Recv(r.ctx, r.other, 0, got))
		requireEqualBytes(got, randomBytes(0, size), "the message")
	}, func(r rank) {
		own := r.newDeviceBuffer(size).set(randomBytes(0, size))
		r.sendKey(own.segment.Bind(weft.ReadWrite))
		requireNoError(weft.SendBuffer(r.ctx, r.other, 0, own.Buffer))
	}, weft.WithBudget(0))
}

func TestKernelThatFailsIsAnError(t *testing.T) {
	newSharedMemoryJob(t).run(1, func(r rank) {
		own := r.newDeviceBuffer(8)
		r.gpu.failAt(cuEventSynchronize, 1, errorIllegalAddress)
		own.startKernel(nil)
		requireError(weft.CopyBuffer(r.ctx, weft.OnHost(make([]byte, 8)), own.Buffer), nil, "ordered after has failed")
	})
}

// The peer's context has not failed, so it could copy the failed kernel's partial output.
func TestOutputOfFailedKernelIsNotSent(t *testing.T) {
	const size = 100 << 10
	runPairOnEachTransport(t, func(r rank) {
		own, fault := r.newDeviceBuffer(size), make(chan struct{})
		r.gpu.injectAt(cuEventSynchronize, 1, func() result {
			<-fault
			return errorIllegalAddress
		})
		own.startKernel(nil)
		requests := []weft.Request{weft.StartSendBuffer(r.other, 0, own.Buffer), weft.StartRecvBuffer(r.other, 0, own.Buffer)}
		close(fault)
		for _, request := range requests {
			requireError(dropValue(request.Wait(r.ctx)), nil, "ordered after has failed")
		}
		requireNoError(weft.Send(r.ctx, r.other, 0, randomBytes(0, size)))
	}, func(r rank) {
		own := r.newDeviceBuffer(size)
		requireValue(weft.RecvBuffer(r.ctx, r.other, 0, own.Buffer))
		requireEqualBytes(own.get(), randomBytes(0, size), "the first message")
	})
}

// Each wait in the driver holds a thread, and Go ends a process that has ten thousand.
func TestSegmentWaitsForOneEventAtATime(t *testing.T) {
	newSharedMemoryJob(t).run(1, func(r rank) {
		own := r.newDeviceBuffer(8)
		var waits atomic.Int32
		r.gpu.hook.Store(new(func(f function) result {
			if f == cuEventSynchronize {
				waits.Add(1)
			}
			return success
		}))
		stream, finish := r.gpu.newUserStream(func() {})
		defer finish()
		for range 100 {
			requireNoError(own.segment.After(stream))
		}
		time.Sleep(10 * time.Millisecond)
		require(waits.Load() <= 1, "%d threads are waiting", waits.Load())
		finish()
		readBytes(r, own.Buffer)
		require(waits.Load() == 100, "only %d events were waited for", waits.Load())
	})
}

func TestLongKernelIsNoDeadlock(t *testing.T) {
	const size, limit = 100 << 10, 20 * time.Millisecond
	for slow, name := range []string{"source", "destination"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			j := newSharedMemoryJob(t)
			j.options = []weft.Option{weft.WithStallLimit(limit)}
			j.run(2, func(r rank) {
				ends := [2]testBuffer{r.newDeviceBuffer(size), r.newDeviceBuffer(size)}
				time.AfterFunc(10*limit, ends[slow].startKernel(nil))
				receive := weft.StartRecvBuffer(r.other, 0, ends[1].Buffer)
				r.barrier()
				requireNoError(weft.SendBuffer(r.ctx, r.other, 0, ends[0].Buffer))
				requireValue(receive.Wait(r.ctx))
			})
		})
	}
}

// Each rank's stream fills a buffer, has weft move it, and copies the result, all before the host waits for anything.
func TestStreamWaitsForRequest(t *testing.T) {
	const size = 100 << 10
	blocks := weft.Strided(0, weft.Dim{Count: 2, Stride: size / 2}, weft.Dim{Count: size / 2, Stride: 1})
	reversed := weft.Indexed(size/2, size/2, 0)
	runOnEachTransport(t, func(_ *testing.T, j *job) {
		j.run(2, func(r rank) {
			q, stream, err := r.newFramework().NewUserQueue()
			requireNoError(err)
			input, output := r.newDeviceBuffer(size), r.newDeviceBuffer(size)
			sent, received := r.newTarget(true, size), r.newDeviceBuffer(size)
			remote := r.receiveRemote()
			for seed, start := range []func() []weft.Request{
				func() []weft.Request {
					return []weft.Request{weft.StartRecvBuffer(r.other, 0, received.Buffer), weft.StartSendBuffer(r.other, 0, sent.Buffer)}
				},
				func() []weft.Request {
					requireNoError(q.Wait())
					r.barrier()
					return []weft.Request{remote.StartGetBufferLayout(received.Buffer, reversed, blocks)}
				},
			} {
				expected := randomBytes(2*seed+1-r.Rank(), size)
				if seed == 1 {
					expected = slices.Concat(expected[size/2:], expected[:size/2])
				}
				input.set(randomBytes(2*seed+r.Rank(), size))
				requireNoError(q.Copy(uint64(sent.segment.Address()), uint64(input.segment.Address()), size))
				requireNoError(sent.segment.After(stream))
				requests := start()
				for i := range requests {
					requests[i] = requireValue(received.segment.Before(stream, requests[i]))
				}
				requireNoError(q.Copy(uint64(output.segment.Address()), uint64(received.segment.Address()), size))
				requireNoError(q.Wait())
				requireEqualBytes(output.get(), expected, "result %d", seed)
				require(requireValue(requests[0].Wait(r.ctx)).Len == size*(1-seed), "the request has lost its status")
				requireNoError(weft.WaitAll(r.ctx, requests[1:]...))
				r.barrier()
			}
		})
	})
}

func TestCancelReleasesStreamAndDeferredFrees(t *testing.T) {
	newSharedMemoryJob(t).run(1, func(r rank) {
		q, stream, err := r.newFramework().NewUserQueue()
		requireNoError(err)
		own, other := r.newDeviceBuffer(8), r.newDeviceBuffer(8)
		request := weft.StartRecvBuffer(r.other, 0, own.Buffer)
		r.gpu.objects[stream].isCapturing = true
		requireError(dropValue(own.segment.Before(stream, request)), weft.ErrInvalid, "captured")
		requireError(own.segment.After(stream), weft.ErrInvalid, "captured")
		r.gpu.objects[stream].isCapturing = false
		requireError(dropValue(own.segment.Before(12345, request)), nil, "CUDA_ERROR_INVALID_HANDLE")

		request = requireValue(own.segment.Before(stream, request))
		ctx, cancel := context.WithTimeout(r.ctx, 3*time.Millisecond)
		defer cancel()
		requireError(other.segment.Close(ctx), context.DeadlineExceeded, "")
		requireError(dropValue(request.Wait(ctx)), context.DeadlineExceeded, "")
		requireNoError(q.Wait())
		requireNoError(other.segment.Close(r.ctx))
		// The endpoint closes before the stream has read this semaphore.
		requireValue(requireValue(own.segment.Before(stream, weft.StartSend(r.other, 1, []byte{1}))).Wait(r.ctx))
	})
}

// Rank 0's stream waits for what rank 1 does next, so no call of rank 1 may synchronize the context that they share.
func TestHeldStreamDefersCallsOfTheWholeProcess(t *testing.T) {
	blocks := selectBlocks(1, 0, 16, 4)
	for gpuCount := 1; gpuCount <= 2; gpuCount++ {
		j, isHeld := newSharedMemoryJob(t), make(chan struct{})
		j.gpus, j.oneProcess = gpuCount, true
		j.run(2, func(r rank) {
			own, floats := r.newTarget(true, 128), newTypedBuffer(r, true, make([]float32, 8))
			remote := r.receiveRemote()
			r.barrier()
			var receive weft.Request
			if r.Rank() == 0 {
				receive = requireValue(own.segment.Before(0, weft.StartRecvBuffer(r.other, 0, own.Slice(0, 8))))
				close(isHeld)
			}
			<-isHeld
			requireNoError(weft.AllreduceBuffer(r.ctx, r.Team, floats, floats, weft.Sum))
			if r.Rank() == 1 {
				requireNoError(remote.GetBufferLayout(r.ctx, own.Buffer, blocks.Layout, blocks.Layout))
				requireNoError(weft.SendBuffer(r.ctx, r.other, 0, own.Slice(0, 8)))
			}
			requireValue(receive.Wait(r.ctx))
		})
	}
}

func TestBeforeDoesNotWaitForAPeerThatStopsDuringAnImport(t *testing.T) {
	isStopped, resume := make(chan struct{}), make(chan struct{})
	newSharedMemoryJob(t).runPair(func(r rank) {
		own, remote := r.newDeviceBuffer(8), r.receiveRemote()
		get := remote.StartGetBuffer(own.Buffer, granularity)
		<-isStopped
		require(waitUntil(func() bool { return r.job.getUsage().opened == 1 }), "the first piece has not been imported")
		get = requireValue(own.segment.Before(0, get))
		close(resume)
		requireValue(get.Wait(r.ctx))
		requireEqualBytes(own.get(), randomBytes(0, 8), "the get")
		r.barrier()
	}, func(r rank) {
		allocation := requireValue(r.newFramework().AllocateMapped(2 * granularity))
		own := r.wrapBuffer(uintptr(allocation.Address), allocation.Size)
		r.gpu.writeMemory(own.segment.Address()+granularity, randomBytes(0, 8))
		r.gpu.injectAt(cuMemExportToShareableHandle, 2, func() result {
			close(isStopped)
			select {
			case <-resume:
			case <-r.ctx.Done():
			}
			return success
		})
		r.sendKey(own.segment.Bind(weft.ReadWrite))
		r.barrier()
		requireNoError(errors.Join(own.segment.Close(r.ctx), allocation.Free()))
	})
}

// A signal or a message with no data still tells the peer that the kernel has finished.
func TestEmptyOperationsFollowUserStream(t *testing.T) {
	runPairOnEachTransport(t, func(r rank) {
		own, key := r.newDeviceBuffer(8), r.receiveKey()
		remote, empty := weft.RemoteAt[byte](r.other, key, 0), own.Slice(4, 4)
		signal := weft.Signal{Words: weft.RemoteAt[uint64](r.other, key, 0), Op: weft.Sum, Operand: 1}
		for name, start := range map[string]func() weft.Request{
			"put":  func() weft.Request { return remote.StartPutBufferSignal(0, empty, signal) },
			"send": func() weft.Request { return weft.StartSendBuffer(r.other, 0, empty) },
		} {
			finish := own.startKernel(nil)
			ctx, cancel := context.WithTimeout(r.ctx, 20*time.Millisecond)
			err := dropValue(start().Wait(ctx))
			cancel()
			request := start()
			finish()
			require(errors.Is(err, context.DeadlineExceeded), "an empty %s has ended during the kernel, with %v", name, err)
			requireValue(request.Wait(r.ctx))
		}
		r.barrier()
	}, func(r rank) {
		word := r.newDeviceBuffer(8)
		r.sendKey(word.segment.Bind(weft.ReadWrite))
		requireValue(weft.RecvBuffer(r.ctx, r.other, 0, word.Buffer))
		r.barrier()
		requireEqualBytes(word.get(), binary.NativeEndian.AppendUint64(nil, 1), "the signal")
	})
}
