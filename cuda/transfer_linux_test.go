package cuda

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/weft/weft"
	"github.com/weft/weft/internal/device"
	"github.com/weft/weft/internal/memory"
)

// runOnEachMemoryPair runs a test with each end on the host and on a device.
func runOnEachMemoryPair(t *testing.T, test func(j *job, firstOnDevice, secondOnDevice bool)) {
	names := []string{"host", "device"}
	for mix := range 4 {
		t.Run(fmt.Sprintf("%s-%s", names[mix/2], names[mix%2]), func(t *testing.T) {
			runOnEachTransport(t, func(_ *testing.T, j *job) { test(j, mix/2 == 1, mix%2 == 1) })
		})
	}
}

// expectPath checks that data between devices touches host memory only over a network, and then only pinned memory.
func (j *job) expectPath(betweenDevices bool) {
	u, direct := j.getUsage(), betweenDevices && j.transport == "shm"
	if staged := u.uploaded + u.downloaded; direct && (staged > 0 || u.copied == 0) || !direct && u.opened > 0 || u.pageable > 0 {
		j.tb.Errorf("the data took the wrong path: %+v", u)
	}
}

func TestMessagesBetweenAnyMix(t *testing.T) {
	const margin = 3
	maxSize := slices.Max(sizes) + 2*margin
	runOnEachMemoryPair(t, func(j *job, from, to bool) {
		j.runPair(func(r rank) {
			src := r.newBuffer(from, maxSize)
			for i, size := range slices.Concat(sizes, sizes) {
				data := randomBytes(i, maxSize)
				src.set(data)
				r.barrier()
				if from {
					requireNoError(weft.SendBuffer(r.ctx, r.other, weft.Tag(i), src.Slice(1, 1+size)))
				} else {
					requireNoError(weft.Send(r.ctx, r.other, weft.Tag(i), data[1:][:size]))
				}
			}
		}, func(r rank) {
			dst := r.newBuffer(to, maxSize)
			for i, size := range slices.Concat(sizes, sizes) {
				expected := randomBytes(100, maxSize)
				dst.set(expected)
				copy(expected[margin:], randomBytes(i, maxSize)[1:][:size])
				var status weft.Status
				// The first round has its receive waiting, and the second its message.
				if buffer := dst.Slice(margin, maxSize); i < len(sizes) {
					request := weft.StartRecvBuffer(r.Any(), weft.AnyTag, buffer)
					r.barrier()
					status = requireValue(request.Wait(r.ctx))
				} else {
					r.barrier()
					probed := requireValue(weft.Probe[byte](r.ctx, r.other, weft.Tag(i)))
					if probed.Len == size && to {
						status = requireValue(weft.RecvBuffer(r.ctx, r.other, weft.Tag(i), buffer))
					} else {
						status = requireValue(weft.Recv(r.ctx, r.other, weft.Tag(i), dst.host[margin:]))
					}
				}
				require(status == weft.Status{Tag: weft.Tag(i), Len: size}, "a message of %d bytes has the status %+v", size, status)
				requireEqualBytes(dst.get(), expected, "a message of %d bytes", size)
			}
		})
		j.expectPath(from && to)
	})
}

func TestPutsAndGetsBetweenAnyMix(t *testing.T) {
	maxSize := slices.Max(sizes) + 8
	runOnEachMemoryPair(t, func(j *job, origin, target bool) {
		j.runPair(func(r rank) {
			local, remote := r.newBuffer(origin, maxSize), r.receiveRemote()
			for i, size := range sizes {
				data := randomBytes(i, maxSize)
				requireNoError(remote.PutBuffer(r.ctx, 5, local.set(data).Slice(2, 2+size)))
				r.barrier()
				r.barrier()
				requireNoError(remote.GetBuffer(r.ctx, local.Slice(3, 3+size), 1))
				copy(data[3:], randomBytes(50+i, maxSize)[1:][:size])
				requireEqualBytes(local.get(), data, "a get of %d bytes", size)
			}
			r.barrier()
		}, func(r rank) {
			var own testBuffer
			if target {
				own = r.newDeviceBuffer(maxSize)
				r.sendKey(own.segment.Bind(weft.ReadWrite))
			} else {
				segment := requireValue(weft.NewSegment(maxSize))
				defer func() { requireNoError(segment.Close()) }()
				own.host = segment.Bytes()
				r.sendKey(r.Endpoint().Bind(segment, weft.ReadWrite))
			}
			expected := make([]byte, maxSize)
			for i, size := range sizes {
				r.barrier()
				copy(expected[5:], randomBytes(i, maxSize)[2:][:size])
				requireEqualBytes(own.get(), expected, "a put of %d bytes", size)
				expected = randomBytes(50+i, maxSize)
				own.set(expected)
				r.barrier()
			}
			r.barrier()
		})
		j.expectPath(origin && target)
	})
}

func TestManyMessagesAtOnceKeepTheirOrder(t *testing.T) {
	const count, size = 48, 70 << 10
	runOnEachTransport(t, func(_ *testing.T, j *job) {
		j.run(3, func(r rank) {
			data := randomBytes(r.Rank(), count*size)
			buffers := [][2]testBuffer{{r.newDeviceBuffer(count * size).set(data), r.newDeviceBuffer(count * size)},
				{r.newBuffer(false, count*size).set(data), r.newBuffer(false, count*size)}}
			from := (r.Rank() + 2) % 3
			var requests []weft.Request
			for i := range count {
				// Lengths and kinds of memory alternate, under one tag.
				start, end := i*size, i*size+size>>(i%5*3)
				requests = append(requests, weft.StartSendBuffer(r.other, 0, buffers[i%2][0].Slice(start, end)),
					weft.StartRecvBuffer(r.Peer(from), 0, buffers[i/2%2][1].Slice(start, start+size)))
			}
			requireNoError(weft.WaitAll(r.ctx, requests...))
			expected, got := randomBytes(from, count*size), [][]byte{buffers[0][1].get(), buffers[1][1].get()}
			for i := range count {
				start, end := i*size, i*size+size>>(i%5*3)
				requireEqualBytes(got[i/2%2][start:end], expected[start:end], "message %d", i)
			}
		})
	})
}

func TestLoopbackDeviceAccess(t *testing.T) {
	const size = 100 << 10
	runOnEachTransport(t, func(t *testing.T, j *job) {
		j.run(1, func(r rank) {
			a, b, c := r.newDeviceBuffer(size).set(randomBytes(1, size)), r.newDeviceBuffer(size), r.newDeviceBuffer(size)
			requireEqualBytes(b.get(), make([]byte, size), "a new segment")
			requireNoError(weft.RemoteAt[byte](r.other, requireValue(b.segment.Bind(weft.ReadWrite)), 0).PutBuffer(r.ctx, 0,
				a.Buffer))
			requireNoError(weft.WaitAll(r.ctx, weft.StartSendBuffer(r.other, 0, b.Buffer),
				weft.StartRecvBuffer(r.other, 0, c.Buffer)))
			requireEqualBytes(c.get(), a.get(), "the copy")
		})
		if u := j.getUsage(); u.copied != 2*size || u.opened+u.uploaded+u.downloaded > 0 {
			t.Errorf("the data took the wrong path: %+v", u)
		}
	})
}

func TestCopyBuffer(t *testing.T) {
	j := newSharedMemoryJob(t)
	j.gpus = 2
	j.run(1, func(r rank) {
		for _, size := range sizes {
			second := requireValue(r.Endpoint().NewDeviceSegment(1, size))
			chain := []weft.Buffer[byte]{weft.OnHost(randomBytes(1, size)), r.newBuffer(false, size).Buffer,
				r.newDeviceBuffer(size).Buffer, weft.OnDevice[byte](second)}
			end := r.newBuffer(false, size)
			for i, dst := range append(chain[1:], end.Buffer) {
				requireNoError(weft.CopyBuffer(r.ctx, dst, chain[i]))
			}
			requireEqualBytes(end.get(), randomBytes(1, size), "%d bytes", size)
		}
	})
}

func TestShortReceiveOnADeviceLosesNothing(t *testing.T) {
	runPairOnEachTransport(t, func(r rank) {
		for _, size := range []int{16, 20 << 10, 200 << 10} {
			requireNoError(weft.SendBuffer(r.ctx, r.other, 0, r.newDeviceBuffer(size).set(randomBytes(0, size)).Buffer))
		}
	}, func(r rank) {
		for _, size := range []int{16, 20 << 10, 200 << 10} {
			dst := r.newDeviceBuffer(size)
			words := weft.OnDevice[uint32](dst.segment)
			short, is := errors.AsType[*weft.TruncatedError](dropValue(weft.RecvBuffer(r.ctx, r.other, 0, words.Slice(1, size/4))))
			require(is && short.Len == size/4 && short.Room == size/4-1, "got %v", short)
			require(requireValue(weft.RecvBuffer(r.ctx, r.other, 0, words)).Len == size/4, "the length is not in elements")
			requireEqualBytes(dst.get(), randomBytes(0, size), "the message")
		}
	})
}

func TestRanksThatBothSendFirstDoNotDeadlock(t *testing.T) {
	j := newSharedMemoryJob(t)
	getLog := j.captureLogs(2)
	j.run(2, func(r rank) {
		// At a second for each message, these would exceed the job's deadline.
		for _, size := range slices.Repeat([]int{8, device.ChunkSize + 1}, 25) {
			own := r.newDeviceBuffer(size).set(randomBytes(r.Rank(), size))
			requireNoError(weft.SendBuffer(r.ctx, r.other, 0, own.Buffer))
			requireValue(weft.RecvBuffer(r.ctx, r.other, 0, own.Buffer))
			requireEqualBytes(own.get(), randomBytes(1-r.Rank(), size), "the message")
		}
	})
	if logged := getLog(); !strings.Contains(logged, "buffered in host memory") {
		t.Errorf("the log has only %q", logged)
	}
}

func TestSignalsFollowDataOnADevice(t *testing.T) {
	const size = 100 << 10
	runPairOnEachTransport(t, func(r rank) {
		data, wordsKey := r.receiveKey(), r.receiveKey()
		words := weft.RemoteAt[uint64](r.other, wordsKey, 0)
		bytes, counter := weft.RemoteAt[byte](r.other, data, 8), weft.RemoteAt[uint64](r.other, data, 0)
		requireNoError(bytes.PutSignal(r.ctx, 0, randomBytes(1, 8), weft.Signal{Words: counter, Op: weft.Sum, Operand: 7}))
		hostBytes, second := weft.RemoteAt[byte](r.other, wordsKey, 8), weft.Vector(weft.Span{Index: 1, Len: 1})
		increment := weft.Signal{Words: counter, Op: weft.Sum, Operand: 1}
		requireNoError(hostBytes.PutSignal(r.ctx, 0, []byte{1}, increment))
		requireNoError(hostBytes.PutLayoutSignal(r.ctx, second, []byte{1, 2}, second, increment))
		requireNoError(bytes.PutSignal(r.ctx, 0, randomBytes(2, size), weft.Signal{Words: words, Op: weft.Write, Operand: 1}))
		requireNoError(r.Flush(r.ctx))
		r.barrier()
	}, func(r rank) {
		own := r.newDeviceBuffer(8 + size)
		words := requireValue(r.Endpoint().Bind(requireValue(weft.SegmentOf(make([]uint64, 2))), weft.ReadWrite))
		r.sendKey(own.segment.Bind(weft.ReadWrite))
		r.sendKey(words, nil)
		requireValue(weft.Watch(r.ctx, weft.RemoteAt[uint64](r.Peer(1), words, 0), 0, func(word uint64) bool { return word == 1 }))
		requireEqualBytes(own.get(), append([]byte{9, 0, 0, 0, 0, 0, 0, 0}, randomBytes(2, size)...), "the segment")
		r.barrier()
	})
}

func TestAtomicsOnADeviceAreAtomicAmongRanks(t *testing.T) {
	const ranks, fetchCount = 3, 200
	runOnEachTransport(t, func(_ *testing.T, j *job) {
		j.run(ranks, func(r rank) {
			keys := []weft.Key{requireValue(r.newDeviceBuffer(8).segment.Bind(weft.ReadWrite))}
			requireNoError(weft.Broadcast(r.ctx, r.Team, keys, 0))
			counter, tickets := weft.RemoteAt[int64](r.Peer(0), keys[0], 0), make([]int32, ranks*fetchCount)
			for range fetchCount {
				tickets[requireValue(weft.Fetch(r.ctx, counter, 0, weft.Sum, 1))]++
			}
			requireNoError(weft.Allreduce(r.ctx, r.Team, tickets, tickets, weft.Sum))
			require(slices.Min(tickets) == 1, "a ticket was given twice")
			uploaded := r.job.getUsage().uploaded
			require(requireValue(weft.CompareSwap(r.ctx, counter, 0, -1, 0)) == ranks*fetchCount &&
				r.job.getUsage().uploaded == uploaded, "a swap that failed wrote")
			r.barrier()
		})
	})
}

func TestStagingFallsBackToPageableMemory(t *testing.T) {
	const size = 2*device.ChunkSize + 1
	m := newMachine(t)
	devices := device.NewManager(m.newProcess().newOpener(), new(memory.Table), nil, nil, nil)
	region := requireValue(devices.NewRegion(0, func(d device.Driver) (device.Allocation, error) { return d.Allocate(size) }))
	data, got := randomBytes(0, size), make([]byte, size)
	requireNoError(device.Copy(t.Context(), region.Span(), device.HostSpan(data)))
	chunks := make([]device.Chunk, 40)
	for i := range chunks {
		chunks[i] = region.Device.GetChunk(1)
	}
	requireNoError(device.Copy(t.Context(), device.HostSpan(got), region.Span()))
	requireEqualBytes(got, data, "the copy")
	require(m.getUsage().pageable == size, "the usage is %+v", m.getUsage())
	for i := range chunks {
		chunks[i].Release()
	}
	requireNoError(devices.Close(t.Context()))
}

func TestSynchronousSendToDevice(t *testing.T) {
	sizes := []int{8, 8 << 10, 8<<10 + 1}
	runPairOnEachTransport(t, func(r rank) {
		for _, size := range sizes {
			requireNoError(weft.SendSync(r.ctx, r.other, 0, randomBytes(1, size)))
		}
	}, func(r rank) {
		for _, size := range sizes {
			own := r.newDeviceBuffer(size)
			requireValue(weft.RecvBuffer(r.ctx, r.other, 0, own.Buffer))
			requireEqualBytes(own.get(), randomBytes(1, size), "the message")
		}
	})
}
