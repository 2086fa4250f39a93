package cuda

import (
	"context"
	"errors"
	"math/rand/v2"
	"runtime"
	"sync/atomic"
	"testing"

	"github.com/weft/weft"
)

const windowSize, windowMessageSize = 32, 100

// runWindow has rank 0 receive a window of messages that have arrived, which one event of a stream makes ready together.
// receive calls finishKernel, waits for the requests, and zeroes those that have failed, whose messages must remain.
func runWindow(t *testing.T, receive func(r rank, own testBuffer, requests []weft.Request, finishKernel func())) {
	data := randomBytes(0, windowSize*windowMessageSize)
	getMessage := func(own testBuffer, i int) weft.Buffer[byte] {
		return own.Slice(i*windowMessageSize, (i+1)*windowMessageSize)
	}
	newSharedMemoryJob(t).runPair(func(r rank) {
		own := r.newDeviceBuffer(len(data))
		requireValue(weft.RecvBuffer(r.ctx, r.other, 0, own.Buffer)) // This imports the sender's segment.
		finishKernel := own.startKernel(make([]byte, len(data)))
		var requests []weft.Request
		for i := range windowSize {
			requests = append(requests, weft.StartRecvBuffer(r.other, weft.Tag(i), getMessage(own, i)))
		}
		r.barrier()
		requireValue(weft.Recv(r.ctx, r.other, windowSize, []byte{}))
		receive(r, own, requests, finishKernel)
		got := make([]byte, len(data))
		for i, request := range requests {
			if message := got[i*windowMessageSize:][:windowMessageSize]; request == (weft.Request{}) {
				requireValue(weft.Recv(r.ctx, r.other, weft.Tag(i), message))
			} else {
				requireNoError(weft.CopyBuffer(r.ctx, weft.OnHost(message), getMessage(own, i)))
			}
		}
		requireEqualBytes(got, data, "the messages")
	}, func(r rank) {
		own := r.newDeviceBuffer(len(data)).set(data)
		requireNoError(weft.SendBuffer(r.ctx, r.other, 0, own.Buffer))
		r.barrier()
		var requests []weft.Request
		for i := range windowSize {
			requests = append(requests, weft.StartSendBuffer(r.other, weft.Tag(i), getMessage(own, i)))
		}
		requireNoError(weft.WaitAll(r.ctx, append(requests, weft.StartSend(r.other, windowSize, []byte{}))...))
	})
}

func TestReadyReceivesShareOneWait(t *testing.T) {
	runWindow(t, func(r rank, _ testBuffer, requests []weft.Request, finishKernel func()) {
		var waitCount, copyCount atomic.Int32
		r.gpu.hook.Store(new(func(f function) result {
			waitCount.Add(int32(boolToBit(f == cuStreamSynchronize)))
			copyCount.Add(int32(boolToBit(f == cuMemcpyDtoDAsync)))
			return success
		}))
		finishKernel()
		requireNoError(weft.WaitAll(r.ctx, requests...))
		require(waitCount.Load() == 1 && copyCount.Load() == windowSize, "there were %d copies and %d waits", copyCount.Load(), waitCount.Load())
	})
}

func TestReceivesOfAFailedBatchCopyAgain(t *testing.T) {
	runWindow(t, func(r rank, _ testBuffer, requests []weft.Request, finishKernel func()) {
		r.gpu.failAt(cuMemcpyDtoDAsync, 3, errorValue)
		finishKernel()
		requireNoError(weft.WaitAll(r.ctx, requests...))
	})
}

func TestCanceledReceiveWaitsForItsBatch(t *testing.T) {
	runWindow(t, func(r rank, own testBuffer, requests []weft.Request, finishKernel func()) {
		isBlocked, unblock := r.gpu.blockAt(cuStreamSynchronize, 1)
		defer unblock()
		finishKernel()
		<-isBlocked
		for _, request := range requests {
			request.Cancel()
		}
		requirePending(requests)
		unblock()
		waitForWindow(r, requests)
		own.requireIdle()
	})
}

// With one P, the other receives are aborted before their goroutines have run.
func TestAbortedReceiveWaitsForItsBatch(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	runWindow(t, func(r rank, own testBuffer, requests []weft.Request, finishKernel func()) {
		ended, cancel := context.WithCancel(r.ctx)
		cancel()
		isBlocked, unblocked := make(chan struct{}), make(chan struct{})
		r.gpu.injectAt(cuMemcpyDtoDAsync, 1, func() result {
			_ = own.segment.Close(ended)
			close(isBlocked)
			<-unblocked
			return success
		})
		finishKernel()
		<-isBlocked
		func() {
			defer close(unblocked)
			requirePending(requests)
		}()
		for i, request := range requests {
			requireError(dropValue(request.Wait(r.ctx)), weft.ErrClosed, "device segment")
			requests[i] = weft.Request{}
		}
	})
}

// requirePending tests each request several times, which lets its goroutine run.
func requirePending(requests []weft.Request) {
	for range 10 {
		for i, request := range requests {
			_, hasEnded, _ := request.Test()
			require(!hasEnded, "receive %d has ended during its copy", i)
		}
	}
}

func TestWaitInHandlerWaitsForTheBatch(t *testing.T) {
	runWindow(t, func(r rank, own testBuffer, requests []weft.Request, finishKernel func()) {
		isBlocked, unblock := r.gpu.blockAt(cuStreamSynchronize, 1)
		defer unblock()
		returned := make(chan error, 1)
		r.Handle(1, func(*weft.Message) {
			runAfterDelay(unblock)
			err := dropValue(requests[windowSize/2].Wait(r.ctx))
			r.gpu.mu.Lock()
			defer r.gpu.mu.Unlock()
			if mapped, _ := r.gpu.find(own.segment.Address(), 1); r.gpu.inUse(mapped) {
				err = errors.New("it has returned during the copy")
			}
			returned <- err
		})
		finishKernel()
		<-isBlocked
		requireNoError(r.Peer(0).Post(r.ctx, 1, nil))
		requireError(<-returned, weft.ErrInvalid, "a handler must not wait")
		waitForWindow(r, requests)
	})
}

// waitForWindow zeroes the requests that have been canceled.
func waitForWindow(r rank, requests []weft.Request) {
	for i, request := range requests {
		if _, err := request.Wait(r.ctx); err != nil {
			require(errors.Is(err, context.Canceled) || errors.Is(err, weft.ErrInvalid), "receive %d: %v", i, err)
			requests[i] = weft.Request{}
		}
	}
}

func TestBatchedReceivesThatAreCanceledAtAnyMoment(t *testing.T) {
	for seed := range uint64(*seedCount) {
		runWindow(t, func(r rank, _ testBuffer, requests []weft.Request, finishKernel func()) {
			finishKernel()
			for _, i := range rand.New(rand.NewPCG(seed, 0)).Perm(windowSize)[:windowSize/2] {
				runtime.Gosched()
				requests[i].Cancel()
			}
			waitForWindow(r, requests)
		})
	}
}
