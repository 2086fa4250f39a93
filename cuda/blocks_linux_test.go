package cuda

import (
	"bytes"
	"context"
	"math/rand/v2"
	"testing"

	"github.com/weft/weft"
	"github.com/weft/weft/internal/device"
)

// newTarget returns bound memory, and sends its key.
func (r rank) newTarget(onDevice bool, size int) testBuffer {
	if onDevice {
		own := r.newDeviceBuffer(size)
		r.sendKey(own.segment.Bind(weft.ReadWrite))
		return own
	}
	segment := requireValue(weft.NewSegment(size))
	r.gpu.tb.Cleanup(func() { requireNoError(segment.Close()) })
	r.sendKey(r.Endpoint().Bind(segment, weft.ReadWrite))
	return testBuffer{Buffer: weft.OnHost(segment.Bytes()), host: segment.Bytes()}
}

// selection is a layout with the indexes that it selects.
type selection struct {
	weft.Layout
	indexes []int
}

// selectBlocks selects blocks in random order, with gaps between them, from start on.
func selectBlocks(seed, start, blockLen, blockCount int) (s selection) {
	starts := rand.New(rand.NewPCG(uint64(seed), 0)).Perm(2 * blockCount)[:blockCount]
	for i := range starts {
		starts[i] = start + starts[i]*blockLen
		for offset := range blockLen {
			s.indexes = append(s.indexes, starts[i]+offset)
		}
	}
	s.Layout = weft.Indexed(blockLen, starts...)
	return s
}

func copySelected(dst []byte, to selection, src []byte, from selection) {
	for i, index := range to.indexes {
		dst[index] = src[from.indexes[i]]
	}
}

func TestLayoutsBetweenAnyMix(t *testing.T) {
	const size = 2*600<<10 + 16
	// The blocks need each width of access, several requests, and several chunks.
	cases := [][2]selection{
		{selectBlocks(1, 0, 48, 20), selectBlocks(2, 16, 96, 10)},
		{selectBlocks(3, 4, 12, 20), selectBlocks(4, 0, 240, 1)},
		{selectBlocks(5, 2, 4200, 1), selectBlocks(6, 0, 6, 700)},
		{selectBlocks(7, 1, 7, 30), selectBlocks(8, 0, 5, 42)},
		{selectBlocks(9, 0, 200<<10, 3), selectBlocks(10, 16, 300<<10, 2)},
	}
	runOnEachMemoryPair(t, func(j *job, origin, target bool) {
		j.runPair(func(r rank) {
			local, remote := r.newBuffer(origin, size), r.receiveRemote()
			for i, c := range cases {
				expected := randomBytes(i, size)
				requireNoError(remote.PutBufferLayout(r.ctx, c[1].Layout, local.set(expected).Buffer, c[0].Layout))
				r.barrier()
				r.barrier()
				requireValue(remote.StartGetBufferLayout(local.Buffer, c[0].Layout, c[1].Layout).Wait(r.ctx))
				copySelected(expected, c[0], randomBytes(50+i, size), c[1])
				requireEqualBytes(local.get(), expected, "get %d", i)
			}
			r.barrier()
		}, func(r rank) {
			own, expected := r.newTarget(target, size), make([]byte, size)
			for i, c := range cases {
				r.barrier()
				copySelected(expected, c[1], randomBytes(i, size), c[0])
				requireEqualBytes(own.get(), expected, "put %d", i)
				expected = randomBytes(50+i, size)
				own.set(expected)
				r.barrier()
			}
			r.barrier()
		})
	})
}

func TestSlicesWithLayoutsReachADevice(t *testing.T) {
	to, from := selectBlocks(1, 0, 8, 6), selectBlocks(2, 1, 4, 12)
	runPairOnEachTransport(t, func(r rank) {
		remote, data := r.receiveRemote(), randomBytes(0, 100)
		got, expected := make([]byte, 100), make([]byte, 100)
		requireNoError(remote.PutLayout(r.ctx, to.Layout, data, from.Layout))
		requireNoError(remote.GetLayout(r.ctx, got, from.Layout, to.Layout))
		copySelected(expected, from, data, from)
		requireEqualBytes(got, expected, "what was put and got")
		requireError(remote.PutBufferLayout(r.ctx, to.Layout, weft.OnHost(data), weft.Layout{}), weft.ErrInvalid, "100 elements locally")
		requireError(remote.GetBufferLayout(r.ctx, weft.OnHost(data[:9]), to.Layout, to.Layout), weft.ErrInvalid, "out of range")
		r.barrier()
	}, func(r rank) {
		r.newTarget(true, 100)
		r.barrier()
	})
}

func TestDriverCallsDoNotGrowWithBlockCount(t *testing.T) {
	const size = 512 * 32
	runPairOnEachTransport(t, func(r rank) {
		own, remote := r.newDeviceBuffer(4*size), r.receiveRemote()
		countCalls := func(blockCount int) int {
			blocks, before := selectBlocks(1, 0, size/blockCount, blockCount), r.job.getUsage().callCount
			requireNoError(remote.PutBufferLayout(r.ctx, blocks.Layout, own.Buffer, blocks.Layout))
			requireNoError(remote.GetBufferLayout(r.ctx, own.Buffer, blocks.Layout, blocks.Layout))
			return r.job.getUsage().callCount - before
		}
		countCalls(2) // It loads the kernel.
		few, many := countCalls(2), countCalls(1024)
		// Across a network, 1,024 blocks take two requests.
		require(many == few || r.job.transport == "tcp" && many <= 2*few, "2 blocks take %d calls, and 1,024 take %d", few, many)
		r.barrier()
	}, func(r rank) {
		r.newTarget(true, 4*size)
		r.barrier()
	})
}

// A kernel can access another GPU only through an IPC handle.
func TestLayoutsBetweenGPUsOfOneProcess(t *testing.T) {
	j := newSharedMemoryJob(t)
	j.gpus, j.oneProcess = 2, true
	blocks := selectBlocks(1, 0, 16, 4)
	j.runPair(func(r rank) {
		requireNoError(r.receiveRemote().PutBufferLayout(r.ctx, blocks.Layout, r.newDeviceBuffer(128).set(randomBytes(0, 128)).Buffer,
			blocks.Layout))
		r.barrier()
	}, func(r rank) {
		own, expected := r.newTarget(true, 128), make([]byte, 128)
		r.barrier()
		copySelected(expected, blocks, randomBytes(0, 128), blocks)
		requireEqualBytes(own.get(), expected, "the put")
	})
}

func TestSignalFollowsStartedPuts(t *testing.T) {
	const count, size = 6, device.ChunkSize + 16
	data := randomBytes(0, count*size)
	runOnEachMemoryPair(t, func(j *job, origin, target bool) {
		j.runPair(func(r rank) {
			own, remote := r.newBuffer(origin, len(data)).set(data), r.receiveRemote()
			signal := weft.Signal{Words: weft.RemoteAt[uint64](r.other, r.receiveKey(), 8), Index: 1, Op: weft.Sum, Operand: 1}
			requireError(remote.PutBufferSignal(r.ctx, 1, own.Buffer, signal), weft.ErrInvalid, "out of range")
			requireError(remote.PutBufferSignal(r.ctx, 0, own.Buffer, weft.Signal{}), weft.ErrInvalid, "signal.Words")
			var requests []weft.Request
			for start := 0; start < len(data); start += 2 * size {
				part := weft.Vector(weft.Span{Index: start + size + 16, Len: size - 16}, weft.Span{Index: start + size, Len: 16})
				requests = append(requests, remote.StartPutBufferSignal(start, own.Slice(start, start+size), signal),
					remote.StartPutBufferLayoutSignal(part, own.Buffer, part, signal))
			}
			requireNoError(weft.WaitAll(r.ctx, requests...))
			r.barrier()
		}, func(r rank) {
			own := r.newTarget(target, len(data))
			key := requireValue(r.Endpoint().Bind(requireValue(weft.NewSegment(24)), weft.ReadWrite))
			r.sendKey(key, nil)
			requireValue(weft.Watch(r.ctx, weft.RemoteAt[uint64](r.Peer(1), key, 0), 2, func(word uint64) bool { return word == count }))
			requireEqualBytes(own.get(), data, "the puts")
			r.barrier()
		})
	})
}

func TestFlushWaitsForStartedAndImplicitOperations(t *testing.T) {
	const size = 2*device.ChunkSize + 8
	runOnEachTransport(t, func(_ *testing.T, j *job) {
		var target testBuffer
		isBound := make(chan struct{})
		j.runPair(func(r rank) {
			own, key := r.newDeviceBuffer(size), r.receiveKey()
			remote, hostRemote := weft.RemoteAt[byte](r.other, key, 0), r.receiveRemote()
			<-isBound
			runAfterDelay(own.startKernel(randomBytes(1, size)))
			put := remote.StartPutBuffer(0, own.Buffer)
			requireNoError(r.Flush(r.ctx))
			requireEqualBytes(target.get(), randomBytes(1, size), "a started put")
			requireValue(put.Wait(r.ctx))

			// The response to a later put to the host does not acknowledge this one.
			resumed, resume := context.WithCancel(r.ctx)
			target.gpu.injectAt(cuStreamSynchronize, 1, func() result {
				<-resumed.Done()
				return success
			})
			requireNoError(remote.PutImplicit(r.ctx, 0, []byte("implicit")))
			requireNoError(hostRemote.Put(r.ctx, 0, []byte{1}))
			runAfterDelay(resume)
			requireNoError(r.Flush(r.ctx))
			require(bytes.HasPrefix(target.get(), []byte("implicit")), "Flush has not waited for the device")
			r.barrier()
		}, func(r rank) {
			target = r.newTarget(true, size)
			close(isBound)
			r.sendKey(r.Endpoint().Bind(requireValue(weft.SegmentOf(make([]byte, 1))), weft.ReadWrite))
			r.barrier()
		})
	})
}

// Inside each call of the driver, its rank makes a round trip to the other. That cannot end if the call holds a lock that
// other traffic needs, at either end.
func TestTrafficFlowsDuringEveryDriverCall(t *testing.T) {
	const size = pipelineSize + 1
	runOnEachTransport(t, func(t *testing.T, j *job) {
		j.run(2, func(r rank) {
			own := r.wrapBuffer(r.gpu.userAllocate(size, false), size)
			r.sendKey(own.segment.Bind(weft.ReadWrite))
			r.sendKey(r.Endpoint().Bind(requireValue(weft.SegmentOf(make([]uint64, 1))), weft.ReadWrite))
			remote, counter := r.receiveRemote(), weft.RemoteAt[uint64](r.other, r.receiveKey(), 0)
			r.gpu.hook.Store(new(func(f function) result {
				if _, err := weft.Fetch(r.ctx, counter, 0, weft.Sum, 1); err != nil {
					t.Errorf("during %s: %v", symbols[f], err)
				}
				return success
			}))
			host, blocks := make([]byte, size), selectBlocks(1, 0, 16, 4)
			for _, length := range []int{8, 20 << 10, size} {
				if part := own.Slice(0, length); r.Rank() == 0 {
					requireNoError(weft.SendBuffer(r.ctx, r.other, 0, part))
					requireNoError(weft.Send(r.ctx, r.other, 0, host[:length]))
					requireNoError(remote.PutBuffer(r.ctx, 0, part))
					requireNoError(remote.Put(r.ctx, 0, host[:length]))
					requireNoError(remote.Get(r.ctx, host[:length], 0))
					requireNoError(remote.GetBufferLayout(r.ctx, own.Buffer, blocks.Layout, blocks.Layout))
					requireValue(weft.Fetch(r.ctx, remote, 0, weft.Sum, 1))
				} else {
					requireValue(weft.RecvBuffer(r.ctx, r.other, 0, part))
					requireValue(weft.RecvBuffer(r.ctx, r.other, 0, part))
				}
			}
			r.barrier()
			r.gpu.hook.Store(nil)
			r.barrier()
		})
	})
}

// pipelineSize is the most bytes that one transfer stages at a time.
const pipelineSize = 4 * device.ChunkSize
