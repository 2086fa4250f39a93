package check

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"time"

	"github.com/weft/weft"
	"github.com/weft/weft/internal/device"
)

// These cases use device memory as a framework for inference or training does.

// exchangeKeys gives own to the previous rank, and returns the segment of the next.
func exchangeKeys[T any](ctx context.Context, t *caseRun, own weft.Key) (weft.Remote[T], error) {
	keys := make([]weft.Key, 1)
	_, err := weft.SendRecv(ctx, t.previous, 0, []weft.Key{own}, t.next, 0, keys)
	return weft.RemoteAt[T](t.next, keys[0], 0), err
}

func checkDeviceBlocks(ctx context.Context, t *caseRun) error {
	const capacity = 600 << 10
	// The segment has a source, the blocks that the previous rank writes, and the word that it then increments.
	return t.withBoundDevice(ctx, 3*capacity+8, func(segment *weft.DeviceSegment, key weft.Key) error {
		remote, err := exchangeKeys[byte](ctx, t, key)
		words, wordsErr := exchangeKeys[uint64](ctx, t, key)
		signal := weft.Signal{Words: words, Index: 3 * capacity / 8, Op: weft.Sum, Operand: 1}
		own, word := weft.OnDevice[byte](segment), weft.RemoteAt[uint64](t.team.Peer(t.team.Rank()), key, 3*capacity)
		err = cmp.Or(err, wordsErr)
		// The kernel has a loop for each of these alignments.
		for seq, shape := range []struct{ size, count int }{{48, 100}, {20, 9}, {6, 9}, {7, 9}, {capacity / 3, 3}} {
			if err != nil {
				return err
			}
			id := messageID{t.team.Rank(), seq, shape.size * shape.count}
			scattered := weft.Strided(capacity+2*id.size-shape.size, weft.Dim{Count: shape.count, Stride: -2 * shape.size},
				weft.Dim{Count: shape.size, Stride: 1})
			var src weft.Buffer[byte]
			src, err = t.fillBuffer(ctx, own, id)
			err = cmp.Or(err, weft.WaitAll(ctx, remote.StartPutBufferLayoutSignal(scattered, src, weft.Layout{}, signal)))
			for count := uint64(0); count <= uint64(seq) && err == nil; {
				count, err = weft.Fetch(ctx, word, 0, weft.Read, 0)
			}
			// What the previous rank has put is read back through this rank's own key.
			err = cmp.Or(err, weft.RemoteAt[byte](t.team.Peer(t.team.Rank()), key, 0).GetBufferLayout(ctx, src, weft.Layout{}, scattered),
				t.verifyBuffer(ctx, src, messageID{t.previous.Rank(), seq, id.size}),
				remote.GetBufferLayout(ctx, src, weft.Layout{}, scattered), t.verifyBuffer(ctx, src, id), t.team.Barrier(ctx))
		}
		return err
	})
}

// withFramework calls use with another library's access to the rank's device.
func (t *caseRun) withFramework(use func(device.Framework) error) error {
	driver, err := t.config.Device.Kind(t.config.Device.Index)
	if err != nil {
		return err
	}
	framework, ok := driver.(device.Framework)
	if !ok {
		return errors.Join(errors.ErrUnsupported, driver.Close())
	}
	return errors.Join(use(framework), driver.Close())
}

func checkMappedMemory(ctx context.Context, t *caseRun) error {
	return t.checkAllocator(ctx, device.Framework.AllocateMapped)
}

func checkPooledMemory(ctx context.Context, t *caseRun) error {
	return t.checkAllocator(ctx, device.Framework.AllocatePooled)
}

// checkAllocator puts, gets and sends memory of another library, and reports whether the puts and gets were staged.
func (t *caseRun) checkAllocator(ctx context.Context, allocate func(device.Framework, int) (device.Allocation, error)) error {
	const offset, size = 4096, deviceBufferSize
	e, id := t.team.Endpoint(), messageID{t.team.Rank(), 0, size}
	return t.withFramework(func(framework device.Framework) error {
		allocation, err := allocate(framework, offset+2*size)
		if err != nil {
			return err
		}
		segment, err := e.DeviceSegmentAt(t.config.Device.Index, uintptr(allocation.Address+offset), 2*size)
		if err != nil {
			return errors.Join(err, allocation.Free())
		}
		key, bindErr := segment.Bind(weft.ReadWrite)
		remote, exchangeErr := exchangeKeys[byte](ctx, t, key)
		src, err := t.fillBuffer(ctx, weft.OnDevice[byte](segment), id)
		dst, sentBefore := weft.OnDevice[byte](segment).Slice(size, 2*size), countSentBytes(e)
		err = cmp.Or(bindErr, exchangeErr, err, remote.PutBuffer(ctx, size, src), t.team.Barrier(ctx),
			t.verifyBuffer(ctx, dst, messageID{t.previous.Rank(), 0, size}),
			remote.GetBuffer(ctx, dst, 0), t.verifyBuffer(ctx, dst, messageID{t.next.Rank(), 0, size}), t.team.Barrier(ctx))
		t.detail = "imported"
		if countSentBytes(e)-sentBefore >= size {
			t.detail = "staged"
		}
		err = cmp.Or(err, weft.WaitAll(ctx, weft.StartRecvBuffer(t.previous, 0, dst), weft.StartSendBuffer(t.next, 0, src)),
			t.verifyBuffer(ctx, dst, messageID{t.previous.Rank(), 0, size}))
		if closeErr := segment.Close(ctx); closeErr != nil {
			return cmp.Or(err, closeErr)
		}
		return cmp.Or(err, allocation.Free())
	})
}

func countSentBytes(e *weft.Endpoint) (total uint64) {
	for _, traffic := range e.Stats().Transports {
		total += traffic.SentBytes
	}
	return total
}

// checkDeviceStreams has each of many streams produce a message, wait for another, and copy that, before the host waits.
func checkDeviceStreams(ctx context.Context, t *caseRun) error {
	// That is more streams than a GPU has hardware queues by default.
	const streamCount, size = 12, 16 << 10
	return t.withFramework(func(framework device.Framework) error {
		return t.withDevice(ctx, 4*size, func(segment *weft.DeviceSegment) error {
			whole, address := weft.OnDevice[byte](segment), uint64(segment.Address())
			for seq := range streamCount {
				q, stream, err := framework.NewUserQueue()
				_, fillErr := t.fillBuffer(ctx, whole, messageID{t.team.Rank(), seq, size})
				if err := cmp.Or(err, fillErr); err != nil {
					return err
				}
				if err := cmp.Or(q.Copy(address+size, address, size), segment.After(stream)); err != nil {
					return err
				}
				send := weft.StartSendBuffer(t.next, 0, whole.Slice(size, 2*size))
				receive, err := segment.Before(stream, weft.StartRecvBuffer(t.previous, 0, whole.Slice(2*size, 3*size)))
				// If the driver has deadlocked, this releases the stream.
				timer := time.AfterFunc(20*time.Second, receive.Cancel)
				err = cmp.Or(err, q.Copy(address+3*size, address+2*size, size), q.Wait(), weft.WaitAll(ctx, receive, send),
					t.verifyBuffer(ctx, whole.Slice(3*size, 4*size), messageID{t.previous.Rank(), seq, size}))
				timer.Stop()
				if err != nil {
					return fmt.Errorf("stream %d: %w", seq, err)
				}
			}
			return nil
		})
	})
}

func checkSendsBeforeReceives(ctx context.Context, t *caseRun) error {
	return t.withDevice(ctx, deviceBufferSize, func(segment *weft.DeviceSegment) error {
		start := time.Now()
		for seq, size := range deviceSizes {
			b, err := t.fillBuffer(ctx, weft.OnDevice[byte](segment), messageID{t.team.Rank(), seq, size})
			if err := cmp.Or(err, weft.SendBuffer(ctx, t.next, 0, b)); err != nil {
				return err
			}
			_, err = weft.RecvBuffer(ctx, t.previous, 0, b)
			if err := cmp.Or(err, t.verifyBuffer(ctx, b, messageID{t.previous.Rank(), seq, size})); err != nil {
				return err
			}
		}
		t.detail = fmt.Sprintf("%d exchanges in %v", len(deviceSizes), time.Since(start).Round(time.Millisecond))
		return nil
	})
}

// checkCanceledDeviceSends cancels long sends ever later, and overwrites their source. A receive gets all the message or an error.
func checkCanceledDeviceSends(ctx context.Context, t *caseRun) error {
	const roundCount = 7
	size, canceledCount := max(t.config.Device.getChunkSize(), deviceBufferSize), 0
	return t.withDevice(ctx, 2*size, func(segment *weft.DeviceSegment) error {
		whole, zeros := weft.OnDevice[byte](segment), weft.OnHost(make([]byte, size))
		for seq := range roundCount {
			src, err := t.fillBuffer(ctx, whole, messageID{t.team.Rank(), seq, size})
			dst, tag := whole.Slice(size, 2*size), weft.Tag(1+seq)
			receive := weft.StartRecvBuffer(t.previous, tag, dst)
			if err := cmp.Or(err, t.team.Barrier(ctx)); err != nil {
				return err
			}
			send := weft.StartSendBuffer(t.next, tag, src)
			// The last send shows that the others have left the connection usable.
			if seq < roundCount-1 {
				for start := time.Now(); time.Since(start) < 4*time.Microsecond<<(2*seq); {
					runtime.Gosched() // A timer could take a millisecond.
				}
				send.Cancel()
			}
			sendErr := weft.WaitAll(ctx, send)
			isCanceled, isPeerCanceled := errors.Is(sendErr, context.Canceled), []bool{false}
			if isCanceled {
				sendErr = nil
				canceledCount++
			}
			err = cmp.Or(sendErr, weft.CopyBuffer(ctx, src, zeros))
			_, exchangeErr := weft.SendRecv(ctx, t.next, 0, []bool{isCanceled}, t.previous, 0, isPeerCanceled)
			if isPeerCanceled[0] {
				receive.Cancel() // The message may not have left.
			}
			_, receiveErr := receive.Wait(ctx)
			if receiveErr == nil {
				receiveErr = t.verifyBuffer(ctx, dst, messageID{t.previous.Rank(), seq, size})
			} else if isPeerCanceled[0] && (errors.Is(receiveErr, weft.ErrAborted) || errors.Is(receiveErr, context.Canceled)) {
				receiveErr = nil
			}
			if err := cmp.Or(err, exchangeErr, receiveErr); err != nil {
				return fmt.Errorf("send %d: %w", seq, err)
			}
		}
		t.detail = fmt.Sprintf("%d of %d ended early", canceledCount, roundCount-1)
		return nil
	})
}

func checkOtherCollectives(ctx context.Context, t *caseRun) error {
	return t.compareCollectives(ctx, 2500)
}

// checkPipelinedCollectives has more chunks than are in flight at once. Between hosts they are shorter, so it has still more.
func checkPipelinedCollectives(ctx context.Context, t *caseRun) error {
	const chunkCount = 5
	return t.compareCollectives(ctx, chunkCount*t.config.Device.getChunkSize()/4/t.team.Size()-1)
}

// compareCollectives compares collectives on buffers with their slice forms, on vectors of blockLen elements for each rank.
func (t *caseRun) compareCollectives(ctx context.Context, blockLen int) error {
	type buffer = weft.Buffer[float32]
	team, all := t.team, blockLen*t.team.Size()
	return t.withDevice(ctx, 2*4*all, func(segment *weft.DeviceSegment) error {
		for _, c := range []struct {
			name           string
			dstLen, srcLen int
			onSlices       func(dst, src []float32) error
			onBuffers      func(dst, src buffer) error
		}{
			{"Broadcast", all, 0, func(dst, _ []float32) error { return weft.Broadcast(ctx, team, dst, 0) },
				func(dst, _ buffer) error { return weft.BroadcastBuffer(ctx, team, dst, 0) }},
			{"Allreduce", all, all, func(dst, src []float32) error { return weft.Allreduce(ctx, team, dst, src, weft.Sum) },
				func(dst, src buffer) error { return weft.AllreduceBuffer(ctx, team, dst, src, weft.Sum) }},
			{"Reduce", all, all, func(dst, src []float32) error { return weft.Reduce(ctx, team, dst, src, weft.Sum, 0) },
				func(dst, src buffer) error { return weft.ReduceBuffer(ctx, team, dst, src, weft.Sum, 0) }},
			{"ReduceScatter", blockLen, all, func(dst, src []float32) error { return weft.ReduceScatter(ctx, team, dst, src, weft.Sum) },
				func(dst, src buffer) error { return weft.ReduceScatterBuffer(ctx, team, dst, src, weft.Sum) }},
			{"Scan", all, all, func(dst, src []float32) error { return weft.Scan(ctx, team, dst, src, weft.Sum) },
				func(dst, src buffer) error { return weft.ScanBuffer(ctx, team, dst, src, weft.Sum) }},
			{"Gather", all, blockLen, func(dst, src []float32) error { return weft.Gather(ctx, team, dst, src, 0) },
				func(dst, src buffer) error { return weft.GatherBuffer(ctx, team, dst, src, 0) }},
			{"Scatter", blockLen, all, func(dst, src []float32) error { return weft.Scatter(ctx, team, dst, src, 0) },
				func(dst, src buffer) error { return weft.ScatterBuffer(ctx, team, dst, src, 0) }},
			{"Alltoall", all, all, func(dst, src []float32) error { return weft.Alltoall(ctx, team, dst, src) },
				func(dst, src buffer) error { return weft.AlltoallBuffer(ctx, team, dst, src) }},
		} {
			expected, got := make([]float32, c.dstLen+c.srcLen), make([]float32, c.dstLen+c.srcLen)
			for i := range expected {
				expected[i] = 1 / float32(1+i+team.Rank())
			}
			both := weft.OnDevice[float32](segment).Slice(0, len(got))
			err := cmp.Or(weft.CopyBuffer(ctx, both, weft.OnHost(expected)), c.onSlices(expected[:c.dstLen], expected[c.dstLen:]),
				c.onBuffers(both.Slice(0, c.dstLen), both.Slice(c.dstLen, len(got))), weft.CopyBuffer(ctx, weft.OnHost(got), both))
			if err != nil {
				return err
			} else if !slices.Equal(got, expected) {
				return fmt.Errorf("%sBuffer differs from %[1]s", c.name)
			}
		}
		return nil
	})
}
