package cuda

import (
	"context"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weft/weft"
	"github.com/weft/weft/internal/device"
)

// cancelMidTransfer returns a context that is canceled during a long transfer on the rank's device. The transfer is then
// slowed, so that it cannot finish first, until requireIdle is called.
func (r rank) cancelMidTransfer() context.Context {
	ctx, cancel := context.WithCancel(r.ctx)
	var chunkCount atomic.Int32
	r.gpu.hook.Store(new(func(f function) result {
		staged := f == cuMemcpyHtoDAsync || f == cuMemcpyDtoHAsync
		if f == cuMemcpyDtoDAsync || staged && chunkCount.Add(1) == 3 {
			cancel()
		} else if staged && ctx.Err() != nil {
			time.Sleep(10 * time.Millisecond)
		}
		return success
	}))
	return ctx
}

// runMidTransfer calls act on another goroutine during the next long transfer. wait returns when act has.
func (r rank) runMidTransfer(act func()) (wait func()) {
	ended := make(chan struct{})
	context.AfterFunc(r.cancelMidTransfer(), func() {
		defer close(ended)
		act()
	})
	return func() { <-ended }
}

// requireIdle checks that the driver has no pending work on a segment.
func (s testBuffer) requireIdle() {
	s.gpu.hook.Store(nil)
	s.gpu.mu.Lock()
	defer s.gpu.mu.Unlock()
	mapped, _ := s.gpu.find(s.segment.Address(), 1)
	require(mapped == nil || !s.gpu.inUse(mapped), "a stream still has work on the buffer")
}

func TestCanceledReceiveKeepsItsMessage(t *testing.T) {
	data := randomBytes(0, longSize)
	runPairOnEachTransport(t, func(r rank) {
		requireNoError(weft.SendBuffer(r.ctx, r.other, 0, r.newDeviceBuffer(longSize).set(data).Buffer))
	}, func(r rank) {
		first := r.newDeviceBuffer(longSize)
		_, err := weft.RecvBuffer(r.cancelMidTransfer(), r.other, 0, first.Buffer)
		first.requireIdle()
		// One copy between devices may win the race.
		if err != nil || r.job.transport != "shm" {
			requireError(err, context.Canceled, "")
			requireNoError(first.segment.Close(r.ctx))
			first = r.newDeviceBuffer(longSize)
			requireValue(weft.RecvBuffer(r.ctx, r.other, 0, first.Buffer))
		}
		requireEqualBytes(first.get(), data, "the message")
	})
}

func TestCanceledReceiveKeepsMessageOverBufferLimit(t *testing.T) {
	data := randomBytes(0, longSize)
	runPairOnEachTransport(t, func(r rank) {
		requireNoError(weft.Send(r.ctx, r.other, 0, data))
	}, func(r rank) {
		own, got := r.newDeviceBuffer(longSize), make([]byte, longSize)
		requireError(dropValue(weft.RecvBuffer(r.cancelMidTransfer(), r.other, 0, own.Buffer)), context.Canceled, "")
		requireValue(weft.Recv(r.ctx, r.other, 0, got))
		requireEqualBytes(got, data, "the message")
	}, weft.WithBudget(1<<20))
}

func TestCanceledSendsAndAccesses(t *testing.T) {
	runPairOnEachTransport(t, func(r rank) {
		own, remote := r.newDeviceBuffer(longSize), r.receiveRemote()
		requireError(weft.SendBuffer(r.cancelMidTransfer(), r.other, 0, own.Buffer), context.Canceled, "")
		own.requireIdle()
		requireError(remote.PutBuffer(r.cancelMidTransfer(), 0, own.Buffer), context.Canceled, "")
		own.requireIdle()
		requireError(remote.GetBuffer(r.cancelMidTransfer(), own.Buffer, 0), context.Canceled, "")
		own.requireIdle()
		requireError(weft.CopyBuffer(r.cancelMidTransfer(), own.Buffer, weft.OnHost(make([]byte, longSize))), context.Canceled, "")
		own.requireIdle()
		request := weft.StartRecvBuffer(r.other, 0, own.Buffer)
		request.Cancel()
		requireError(dropValue(request.Wait(r.ctx)), context.Canceled, "")
		requireNoError(remote.PutBuffer(r.ctx, 0, own.set(randomBytes(0, 8)).Slice(0, 8)))
		r.barrier()
	}, func(r rank) {
		own := r.newDeviceBuffer(longSize)
		request := weft.StartRecv(r.other, 0, make([]byte, longSize))
		r.sendKey(own.segment.Bind(weft.ReadWrite | weft.Revocable))
		requireError(dropValue(request.Wait(r.ctx)), weft.ErrAborted, "")
		r.barrier()
		requireEqualBytes(own.get()[:8], randomBytes(0, 8), "a later put")
	})
}

func TestWaitInHandlerReleasesBuffer(t *testing.T) {
	const size = 100 << 10
	runPairOnEachTransport(t, func(r rank) {
		requireNoError(r.other.Post(r.ctx, 1, nil))
		r.barrier()
		requireNoError(weft.SendBuffer(r.ctx, r.other, 0, r.newDeviceBuffer(size).set(randomBytes(0, size)).Buffer))
	}, func(r rank) {
		first, second := r.newDeviceBuffer(size), r.newDeviceBuffer(size)
		request := weft.StartRecvBuffer(r.other, 0, first.Buffer)
		var err error
		r.Handle(1, func(*weft.Message) { _, err = request.Wait(r.ctx) })
		requireNoError(r.Await(r.ctx, func() bool { return err != nil }))
		requireError(err, weft.ErrInvalid, "a handler must not wait")
		r.barrier()
		requireValue(weft.RecvBuffer(r.ctx, r.other, 0, second.Buffer))
		requireEqualBytes(first.get(), make([]byte, size), "the buffer that was released")
		requireEqualBytes(second.get(), randomBytes(0, size), "the message")
	})
}

func TestClosingASegmentFailsItsOperations(t *testing.T) {
	runPairOnEachTransport(t, func(r rank) {
		own := r.newDeviceBuffer(longSize)
		waiting := weft.StartRecvBuffer(r.other, 1, own.Buffer)
		wait := r.runMidTransfer(func() { requireNoError(own.segment.Close(r.ctx)) })
		r.barrier()
		requireError(weft.SendBuffer(r.ctx, r.other, 0, own.Buffer), weft.ErrClosed, "device segment")
		wait()
		for _, request := range []weft.Request{waiting, weft.StartSendBuffer(r.other, 1, own.Buffer),
			weft.StartRecvBuffer(r.other, 1, own.Buffer)} {
			requireError(dropValue(request.Wait(r.ctx)), weft.ErrClosed, "device segment")
		}
		requireError(weft.CopyBuffer(r.ctx, own.Slice(0, 1), weft.OnHost([]byte{1})), weft.ErrClosed, "device segment")
		requireError(own.segment.After(0), weft.ErrClosed, "device segment")
		requireNoError(own.segment.Close(r.ctx))
		r.barrier()
	}, func(r rank) {
		request := weft.StartRecv(r.other, 0, make([]byte, longSize))
		r.barrier()
		requireError(dropValue(request.Wait(r.ctx)), weft.ErrAborted, "")
		r.barrier()
	})
}

func TestTargetThatClosesOrRevokesInMidAccess(t *testing.T) {
	runPairOnEachTransport(t, func(r rank) {
		own := r.newDeviceBuffer(longSize)
		for i := range 4 {
			if remote := r.receiveRemote(); i%2 == 0 {
				requireError(remote.PutBuffer(r.ctx, 0, own.Buffer), weft.ErrInvalid, "revoked")
			} else {
				requireError(remote.GetBuffer(r.ctx, own.Buffer, 0), weft.ErrInvalid, "revoked")
			}
			r.barrier()
		}
	}, func(r rank) {
		for i := range 4 {
			own := r.newDeviceBuffer(longSize)
			key := requireValue(own.segment.Bind(weft.ReadWrite | weft.Revocable))
			wait := r.runMidTransfer(func() {
				if i < 2 {
					requireNoError(r.Endpoint().Revoke(key))
					own.requireIdle()
				}
				requireNoError(own.segment.Close(r.ctx))
			})
			r.sendKey(key, nil)
			r.barrier()
			wait()
		}
	})
}

// The fake driver fails the test if memory is freed under a copy or an import, or is leaked.
func TestCancelsAndClosesAtAnyMoment(t *testing.T) {
	const rounds, size = 100, 600 << 10
	data := randomBytes(0, size)
	runOnEachTransport(t, func(_ *testing.T, j *job) {
		j.run(2, func(r rank) {
			random := rand.New(rand.NewPCG(7, uint64(r.Rank())))
			for round := range rounds {
				own, team := r.newDeviceBuffer(2*size).set(data), requireValue(r.Duplicate(r.ctx))
				other, in, length := team.Peer(1-r.Rank()), own.Slice(size, 2*size), size>>(round%3*4)
				r.sendKey(own.segment.Bind(weft.ReadWrite))
				remote, pause := r.receiveRemote(), time.Duration(random.IntN(1500))*time.Microsecond
				ctx, cancel := context.WithCancel(r.ctx)
				var running sync.WaitGroup
				running.Go(func() { _ = weft.SendBuffer(ctx, other, 0, own.Slice(0, length)) })
				running.Go(func() { _ = remote.PutBuffer(ctx, 0, own.Slice(0, size)) })
				running.Go(func() {
					got := make([]byte, size)
					status, err := weft.StartRecvBuffer(other, 0, in).Wait(ctx)
					if err == nil && weft.CopyBuffer(r.ctx, weft.OnHost(got), in) == nil {
						requireEqualBytes(got[:status.Len], data[:length], "a message that was received")
					}
				})
				time.Sleep(pause)
				if random.IntN(2) == 0 {
					cancel()
				}
				requireNoError(own.segment.Close(r.ctx))
				running.Wait()
				cancel()
				requireNoError(team.Close(r.ctx))
			}
		})
	})
}

func TestCanceledReceiveRestartsASendWithALayout(t *testing.T) {
	data, half := randomBytes(0, longSize), longSize/2
	runPairOnEachTransport(t, func(r rank) {
		swapped := weft.Vector(weft.Span{Index: longSize - half, Len: half}, weft.Span{Len: longSize - half})
		requireNoError(weft.SendLayout(r.ctx, r.other, 0, slices.Concat(data[half:], data[:half]), swapped))
	}, func(r rank) {
		dst := r.newDeviceBuffer(longSize)
		_, err := weft.RecvBuffer(r.cancelMidTransfer(), r.other, 0, dst.Buffer)
		dst.requireIdle()
		requireError(err, context.Canceled, "")
		requireValue(weft.RecvBuffer(r.ctx, r.other, 0, dst.Buffer))
		requireEqualBytes(dst.get(), data, "the message")
	})
}

// The sender is in a handler from before the receiver's copy until after its cancellation, so it cannot confirm the copy.
func TestReceiveCanceledAfterItsCopyKeepsItsMessage(t *testing.T) {
	data, isInHandler, isCanceled := randomBytes(0, 100<<10), make(chan struct{}), make(chan struct{})
	newSharedMemoryJob(t).runPair(func(r rank) {
		r.Handle(1, func(*weft.Message) {
			close(isInHandler)
			<-isCanceled
		})
		requireNoError(weft.SendBuffer(r.ctx, r.other, 0, r.newDeviceBuffer(len(data)).set(data).Buffer))
	}, func(r rank) {
		own, got := r.newDeviceBuffer(len(data)), make([]byte, len(data))
		ctx, cancel := context.WithCancel(r.ctx)
		defer cancel()
		r.gpu.injectAt(cuMemcpyDtoDAsync, 1, func() result {
			requireNoError(r.other.Post(r.ctx, 1, nil))
			<-isInHandler
			cancel()
			return success
		})
		_, err := weft.RecvBuffer(ctx, r.other, 0, own.Buffer)
		own.set(got)
		close(isCanceled)
		requireError(err, context.Canceled, "")
		requireValue(weft.Recv(r.ctx, r.other, 0, got))
		requireEqualBytes(got, data, "the message")
	})
}

// blockAt blocks the nth call of f from now until unblock is called. isBlocked is closed when that call begins.
func (p *process) blockAt(f function, nth int) (isBlocked <-chan struct{}, unblock func()) {
	entered, released := make(chan struct{}), make(chan struct{})
	p.injectAt(f, nth, func() result {
		close(entered)
		<-released
		return success
	})
	return entered, sync.OnceFunc(func() { close(released) })
}

func TestAbortedSendWaitsForItsDownloadWithoutTheLock(t *testing.T) {
	// Each case starts to abort a send, and calls onReturn once the caller may free the buffer.
	for name, abort := range map[string]func(r rank, send weft.Request, isBlocked <-chan struct{}, onReturn func(error)){
		"context": func(r rank, send weft.Request, isBlocked <-chan struct{}, onReturn func(error)) {
			ctx, cancel := context.WithCancel(r.ctx)
			go func() { onReturn(dropValue(send.Wait(ctx))) }()
			<-isBlocked
			cancel()
		},
		"Cancel": func(r rank, send weft.Request, isBlocked <-chan struct{}, onReturn func(error)) {
			<-isBlocked
			send.Cancel()
			go func() { onReturn(dropValue(send.Wait(r.ctx))) }()
		},
		"WaitAny": func(r rank, send weft.Request, isBlocked <-chan struct{}, onReturn func(error)) {
			go func() {
				_, _, err := weft.WaitAny(r.ctx, []weft.Request{send})
				onReturn(err)
			}()
			<-isBlocked
			send.Cancel()
		},
	} {
		t.Run(name, func(t *testing.T) {
			runPairOnEachTransport(t, func(r rank) {
				own, returned := r.newDeviceBuffer(device.ChunkSize), make(chan error, 1)
				isBlocked, unblock := r.gpu.blockAt(cuStreamSynchronize, 1)
				defer unblock()
				abort(r, weft.StartSendBuffer(r.other, 0, own.Buffer), isBlocked, func(err error) { returned <- err })
				// The peer enters the barriers once the abort has reached it, so they are traffic during the download.
				for range 10 {
					r.barrier()
				}
				require(len(returned) == 0, "the send has completed during its download")
				unblock()
				requireError(<-returned, context.Canceled, "")
				own.requireIdle()
			}, func(r rank) {
				requireError(dropValue(weft.Recv(r.ctx, r.other, 0, make([]byte, device.ChunkSize))), weft.ErrAborted, "")
				for range 10 {
					r.barrier()
				}
			})
		})
	}
}

func TestWaitInHandlerWaitsForTheDownloadOfACollective(t *testing.T) {
	isAborted := make(chan struct{})
	newSharedMemoryJob(t).runPair(func(r rank) {
		own, returned := r.newDeviceBuffer(device.ChunkSize), make(chan error, 1)
		isBlocked, unblock := r.gpu.blockAt(cuStreamSynchronize, 1)
		defer unblock()
		request := weft.StartBroadcastBuffer(r.Team, own.Buffer, 0)
		r.Handle(1, func(*weft.Message) { returned <- dropValue(request.Wait(r.ctx)) })
		<-isBlocked
		go func() { _ = r.Peer(0).Post(r.ctx, 1, nil) }() // It may run the handler.
		<-isAborted
		require(len(returned) == 0, "Wait has returned during the download")
		unblock()
		requireError(<-returned, weft.ErrInvalid, "a handler must not wait")
		own.requireIdle()
	}, func(r rank) {
		defer close(isAborted)
		requireError(weft.BroadcastBuffer(r.ctx, r.Team, r.newBuffer(false, device.ChunkSize).Buffer, 0), weft.ErrAborted, "")
	})
}
