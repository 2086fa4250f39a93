package cuda

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/weft/weft"
	"github.com/weft/weft/internal/arith"
	"github.com/weft/weft/internal/config"
)

// listKernels returns every function that has one.
func listKernels() (all []arith.Function) {
	for f := range math.MaxUint16 {
		if hasKernel(arith.Function(f)) {
			all = append(all, arith.Function(f))
		}
	}
	return all
}

// listEdgeValues returns the bits of a type's boundary values and of the adjacent values, with both signs.
func listEdgeValues(t arith.Type) (values []uint64) {
	bits := 8 * t.Size()
	fraction := map[arith.Type]int{arith.Float16: 10, arith.BFloat16: 7, arith.Float32: 23, arith.Float64: 52}[t]
	step, sign := uint64(1)<<fraction, uint64(1)<<(bits-1)
	infinity := sign - step
	one := infinity >> 1 &^ (step - 1)
	for _, center := range []uint64{1, step / 2, step, one - uint64(fraction+1)*step, one - step, one, one + step/2, infinity,
		infinity + step/2} {
		for _, x := range []uint64{center - 1, center, center + 1} {
			values = append(values, x, x^sign)
		}
	}
	return values
}

func TestKernelsMatchHostBits(t *testing.T) {
	skipIfShort(t)
	kernels := listKernels()
	if len(kernels) != 8*10+4*7 {
		t.Fatalf("there are %d kernels", len(kernels))
	}
	p := newMachine(t).newProcess()
	d := requireValue(p.newOpener()(0))
	q, random := requireValue(d.NewQueue()), rand.New(rand.NewPCG(1, 2))
	for _, f := range kernels {
		unit, values := f.Type().Size(), listEdgeValues(f.Type())
		var left, right []byte
		add := func(x, y uint64) {
			left = binary.LittleEndian.AppendUint64(left, x)[:len(left)+unit]
			right = binary.LittleEndian.AppendUint64(right, y)[:len(right)+unit]
		}
		for _, x := range values {
			for _, y := range values {
				add(x, y)
			}
		}
		for range 2001 {
			// Half of the pairs are close enough in size for a sum to be rounded.
			x := random.Uint64()
			add(x, x^random.Uint64()&mask(8*unit-random.IntN(2)*5))
		}
		if unit == 2 && f.Op() <= arith.Prod && f.Type() >= arith.Float16 {
			for x := range uint64(1 << 16) {
				add(x, random.Uint64())
			}
		}
		// Bytes after the last element must not change.
		size := len(left)
		left = append(left, randomBytes(0, 8)...)
		lefts, rights := p.userAllocate(len(left), false), p.userAllocate(size, false)
		p.writeMemory(lefts, left)
		p.writeMemory(rights, right)
		requireNoError(errors.Join(d.LoadKernel(f), q.Reduce(f, uint64(lefts), uint64(lefts), uint64(rights), size), q.Wait()))
		got, expected := p.readMemory(lefts, len(left)), slices.Clone(left)
		arith.Reduce(f, expected[:size], left[:size], right)
		for i := 0; i < len(expected); i += unit {
			if !slices.Equal(got[i:][:unit], expected[i:][:unit]) {
				t.Errorf("%v of % x and % x is % x, expected % x", f, left[i:][:unit], right[min(i, size-unit):][:unit],
					got[i:][:unit], expected[i:][:unit])
				break
			}
		}
	}
	requireNoError(d.Close())
}

func newTypedBuffer[T any](r rank, onDevice bool, values []T) weft.Buffer[T] {
	b := weft.OnHost(slices.Clone(values))
	if onDevice {
		s := r.newDeviceBuffer(binary.Size(values))
		b = weft.OnDevice[T](s.set(requireValue(binary.Append(nil, binary.LittleEndian, values))).segment)
	}
	return b
}

func readBytes[T any](r rank, b weft.Buffer[T]) []byte {
	values := make([]T, b.Len())
	requireNoError(weft.CopyBuffer(r.ctx, weft.OnHost(values), b))
	return requireValue(binary.Append(nil, binary.LittleEndian, values))
}

// requireSameAsHost checks that AllreduceBuffer gives the same bits as Allreduce.
func requireSameAsHost[T weft.Number](r rank, dstOnDevice, srcOnDevice bool, op weft.Op, values []T) {
	expected := make([]T, len(values))
	dst, src := newTypedBuffer(r, dstOnDevice, expected), newTypedBuffer(r, srcOnDevice, values)
	requireNoError(weft.Allreduce(r.ctx, r.Team, expected, values, op))
	requireNoError(weft.AllreduceBuffer(r.ctx, r.Team, dst, src, op))
	requireEqualBytes(readBytes(r, dst), readBytes(r, weft.OnHost(expected)), "%v of %d %T", op, len(values), values)
	requireEqualBytes(readBytes(r, src), readBytes(r, weft.OnHost(values)), "src")
	requireValue(weft.StartAllreduceBuffer(r.Team, src, src, op).Wait(r.ctx))
	requireEqualBytes(readBytes(r, src), readBytes(r, weft.OnHost(expected)), "%v of %d %T in place", op, len(values), values)
}

func randomValues[T any](r rank, count int, convert func(float64) T) []T {
	random, values := rand.New(rand.NewPCG(uint64(r.Rank()), uint64(count))), make([]T, count)
	for i := range values {
		values[i] = convert(math.Ldexp(random.NormFloat64(), random.IntN(8)))
	}
	return values
}

func TestAllreduceMatchesHostTree(t *testing.T) {
	for _, hosts := range [][]int{{0}, {0, 0}, {0, 0, 0}, {0, 0, 0, 0, 0, 0, 0}, {0, 1, 1, 0, 2, 1}} {
		t.Run(fmt.Sprint(hosts), func(t *testing.T) {
			runOnEachTransport(t, func(t *testing.T, j *job) {
				j.options = []weft.Option{func(c *config.Config) { c.Host = fmt.Sprint("host", hosts[c.Job.Rank()]) }}
				j.run(len(hosts), func(r rank) {
					for mix := range 4 {
						// Each rank has each mix in turn.
						dst, src := (mix+r.Rank())%2 == 0, (mix+r.Rank())/2%2 == 0
						requireSameAsHost(r, dst, src, weft.Sum, randomValues(r, 300, func(x float64) float32 { return float32(x) }))
					}
					requireSameAsHost(r, true, true, weft.Sum, []float64{})
					requireSameAsHost(r, true, true, weft.LogicalXor, randomValues(r, 40, func(x float64) int16 { return int16(x) }))
					requireSameAsHost(r, true, true, weft.Prod,
						randomValues(r, 40, func(x float64) complex128 { return complex(x, 1/x) }))
					if len(hosts) == 3 {
						requireSameAsHost(r, r.Rank() != 1, true, weft.Sum,
							randomValues(r, 70_001, func(x float64) float64 { return x }))
					}
				})
				if j.getUsage().launched == 0 {
					t.Error("no kernel ran")
				}
			})
		})
	}
}

func TestAllreduceOfSeveralChunks(t *testing.T) {
	skipIfShort(t)
	const count = 16<<20/8 + 1000
	newSharedMemoryJob(t).run(2, func(r rank) {
		values := make([]int64, count)
		for i := 0; i < count; i += 499 {
			values[i] = int64(i * (1 + r.Rank()))
		}
		requireNoError(weft.AllreduceBuffer(r.ctx, r.Team, weft.OnHost(values), weft.OnHost(values), weft.Sum))
		for i := 0; i < count; i += 499 {
			require(values[i] == int64(3*i), "element %d is %d", i, values[i])
		}
	})
}

func TestBroadcastAndAllgatherBetweenAnyMix(t *testing.T) {
	const ranks = 3
	for _, devices := range []int{0b111, 0b101, 0b010} {
		t.Run(fmt.Sprintf("%03b", devices), func(t *testing.T) {
			runOnEachTransport(t, func(_ *testing.T, j *job) {
				j.gpus = 2
				j.run(ranks, func(r rank) {
					onDevice := devices>>r.Rank()&1 != 0
					for i, size := range []int{0, 5, 9 << 10, 300<<10 + 1, 900<<10 + 1} {
						buf, root := r.newBuffer(onDevice, size).set(randomBytes(r.Rank(), size)), i%ranks
						requireNoError(weft.BroadcastBuffer(r.ctx, r.Team, buf.Buffer, root))
						requireEqualBytes(buf.get(), randomBytes(root, size), "a broadcast of %d bytes", size)

						all, expected := r.newBuffer(onDevice, ranks*size),
							slices.Concat(randomBytes(0, size), randomBytes(1, size), randomBytes(2, size))
						requireNoError(weft.AllgatherBuffer(r.ctx, r.Team, all.Buffer, buf.set(randomBytes(r.Rank(), size)).Buffer))
						requireEqualBytes(all.get(), expected, "an allgather of %d bytes", size)
						all.set(slices.Repeat(randomBytes(r.Rank(), size), ranks))
						requireNoError(weft.WaitAll(r.ctx, weft.StartAllgatherBuffer(r.Team, all.Buffer,
							all.Slice(r.Rank()*size, (r.Rank()+1)*size)),
							weft.StartBroadcastBuffer(r.Team, buf.Buffer, 1)))
						requireEqualBytes(all.get(), expected, "an allgather of %d bytes in place", size)
						requireEqualBytes(buf.get(), randomBytes(1, size), "a started broadcast of %d bytes", size)
					}
					if devices == 0b111 {
						words := weft.OnDevice[uint64](r.newDeviceBuffer(1 << 10).segment)
						requireNoError(weft.AllreduceBuffer(r.ctx, r.Team, words, words, weft.Max))
					}
				})
				if devices == 0b111 {
					j.expectPath(true)
				}
			})
		})
	}
}

func TestMismatchedBufferCollectives(t *testing.T) {
	for name, second := range map[string]func(r rank, b weft.Buffer[int32]) error{
		"Allreduce of 4 int32": func(r rank, _ weft.Buffer[int32]) error {
			return weft.Allreduce(r.ctx, r.Team, make([]int32, 4), make([]int32, 4), weft.Sum)
		},
		"AllreduceBuffer of 3 int32": func(r rank, b weft.Buffer[int32]) error {
			return weft.AllreduceBuffer(r.ctx, r.Team, b.Slice(0, 3), b.Slice(0, 3), weft.Sum)
		},
	} {
		t.Run(name, func(t *testing.T) {
			runPairOnEachTransport(t, func(r rank) {
				b := newTypedBuffer(r, true, make([]int32, 4))
				requireError(weft.AllreduceBuffer(r.ctx, r.Team, b, b, weft.Sum), weft.ErrMismatch, name)
			}, func(r rank) {
				requireError(second(r, newTypedBuffer(r, true, make([]int32, 4))), weft.ErrMismatch,
					"AllreduceBuffer of 4 int32 by Sum")
			})
		})
	}
}

// collectiveForms calls a collective on slices, and its blocking and started forms on buffers, with the same other arguments.
type collectiveForms struct {
	name           string
	dstLen, srcLen int
	onSlices       func(dst, src []float32) error
	run            func(dst, src weft.Buffer[float32]) error
	start          func(dst, src weft.Buffer[float32]) weft.Request
}

// listCollectives returns every collective but Broadcast, for blocks of about blockLen elements.
func listCollectives(r rank, blockLen int) []collectiveForms {
	type floats = []float32
	type buffer = weft.Buffer[float32]
	ctx, t, root, all := r.ctx, r.Team, r.Size()-1, blockLen*r.Size()
	var counts, pairCounts []int
	var total, pairTotal int
	for rank := range r.Size() {
		counts, pairCounts = append(counts, blockLen*(rank%3)), append(pairCounts, blockLen*((rank+r.Rank())%3))
		total, pairTotal = total+counts[rank], pairTotal+pairCounts[rank]
	}
	own := counts[r.Rank()]
	return []collectiveForms{
		{"Reduce", all, all,
			func(dst, src floats) error { return weft.Reduce(ctx, t, dst, src, weft.Sum, root) },
			func(dst, src buffer) error { return weft.ReduceBuffer(ctx, t, dst, src, weft.Sum, root) },
			func(dst, src buffer) weft.Request { return weft.StartReduceBuffer(t, dst, src, weft.Sum, root) }},
		{"Allreduce", all, all,
			func(dst, src floats) error { return weft.Allreduce(ctx, t, dst, src, weft.Sum) },
			func(dst, src buffer) error { return weft.AllreduceBuffer(ctx, t, dst, src, weft.Sum) },
			func(dst, src buffer) weft.Request { return weft.StartAllreduceBuffer(t, dst, src, weft.Sum) }},
		{"ReduceScatter", blockLen, all,
			func(dst, src floats) error { return weft.ReduceScatter(ctx, t, dst, src, weft.Sum) },
			func(dst, src buffer) error { return weft.ReduceScatterBuffer(ctx, t, dst, src, weft.Sum) },
			func(dst, src buffer) weft.Request { return weft.StartReduceScatterBuffer(t, dst, src, weft.Sum) }},
		{"ReduceScatterV", own, total,
			func(dst, src floats) error { return weft.ReduceScatterV(ctx, t, dst, src, counts, weft.Sum) },
			func(dst, src buffer) error { return weft.ReduceScatterVBuffer(ctx, t, dst, src, counts, weft.Sum) },
			func(dst, src buffer) weft.Request {
				return weft.StartReduceScatterVBuffer(t, dst, src, counts, weft.Sum)
			}},
		{"Scan", blockLen, blockLen,
			func(dst, src floats) error { return weft.Scan(ctx, t, dst, src, weft.Sum) },
			func(dst, src buffer) error { return weft.ScanBuffer(ctx, t, dst, src, weft.Sum) },
			func(dst, src buffer) weft.Request { return weft.StartScanBuffer(t, dst, src, weft.Sum) }},
		{"ExclusiveScan", blockLen, blockLen,
			func(dst, src floats) error { return weft.ExclusiveScan(ctx, t, dst, src, weft.Sum) },
			func(dst, src buffer) error { return weft.ExclusiveScanBuffer(ctx, t, dst, src, weft.Sum) },
			func(dst, src buffer) weft.Request { return weft.StartExclusiveScanBuffer(t, dst, src, weft.Sum) }},
		{"Gather", all, blockLen,
			func(dst, src floats) error { return weft.Gather(ctx, t, dst, src, root) },
			func(dst, src buffer) error { return weft.GatherBuffer(ctx, t, dst, src, root) },
			func(dst, src buffer) weft.Request { return weft.StartGatherBuffer(t, dst, src, root) }},
		{"GatherV", total, own,
			func(dst, src floats) error { return weft.GatherV(ctx, t, dst, src, counts, root) },
			func(dst, src buffer) error { return weft.GatherVBuffer(ctx, t, dst, src, counts, root) },
			func(dst, src buffer) weft.Request { return weft.StartGatherVBuffer(t, dst, src, counts, root) }},
		{"Scatter", blockLen, all,
			func(dst, src floats) error { return weft.Scatter(ctx, t, dst, src, root) },
			func(dst, src buffer) error { return weft.ScatterBuffer(ctx, t, dst, src, root) },
			func(dst, src buffer) weft.Request { return weft.StartScatterBuffer(t, dst, src, root) }},
		{"ScatterV", own, total,
			func(dst, src floats) error { return weft.ScatterV(ctx, t, dst, src, counts, root) },
			func(dst, src buffer) error { return weft.ScatterVBuffer(ctx, t, dst, src, counts, root) },
			func(dst, src buffer) weft.Request { return weft.StartScatterVBuffer(t, dst, src, counts, root) }},
		{"Allgather", all, blockLen,
			func(dst, src floats) error { return weft.Allgather(ctx, t, dst, src) },
			func(dst, src buffer) error { return weft.AllgatherBuffer(ctx, t, dst, src) },
			func(dst, src buffer) weft.Request { return weft.StartAllgatherBuffer(t, dst, src) }},
		{"AllgatherV", total, own,
			func(dst, src floats) error { return weft.AllgatherV(ctx, t, dst, src, counts) },
			func(dst, src buffer) error { return weft.AllgatherVBuffer(ctx, t, dst, src, counts) },
			func(dst, src buffer) weft.Request { return weft.StartAllgatherVBuffer(t, dst, src, counts) }},
		{"Alltoall", all, all,
			func(dst, src floats) error { return weft.Alltoall(ctx, t, dst, src) },
			func(dst, src buffer) error { return weft.AlltoallBuffer(ctx, t, dst, src) },
			func(dst, src buffer) weft.Request { return weft.StartAlltoallBuffer(t, dst, src) }},
		{"AlltoallV", pairTotal, pairTotal,
			func(dst, src floats) error { return weft.AlltoallV(ctx, t, dst, src, pairCounts, pairCounts) },
			func(dst, src buffer) error { return weft.AlltoallVBuffer(ctx, t, dst, src, pairCounts, pairCounts) },
			func(dst, src buffer) weft.Request {
				return weft.StartAlltoallVBuffer(t, dst, src, pairCounts, pairCounts)
			}},
	}
}

func TestEveryCollectiveMatchesItsSliceForm(t *testing.T) {
	for _, c := range []struct {
		hosts     []int
		blockLens []int
		transport string
		chunkSize int
	}{
		{[]int{0}, []int{3}, "shm", 0}, {[]int{0, 0, 0, 0, 0}, []int{0, 3, 3500}, "shm", 0}, {[]int{0, 1, 1, 0}, []int{4200}, "tcp", 0},
		{make([]int, 9), []int{2}, "shm", 0},
		// These are pipelined. Chunks end within blocks, and the last ones of the shortest vector are empty.
		{[]int{0}, []int{3}, "shm", 3}, {[]int{0, 0, 0}, []int{4501}, "shm", 18 << 10}, {[]int{0, 1, 1, 0, 1}, []int{41}, "tcp", 130},
	} {
		t.Run(fmt.Sprint(c.hosts, c.chunkSize), func(t *testing.T) {
			newPipelinedJob(t, c.transport, c.chunkSize, c.hosts...).run(len(c.hosts), func(r rank) {
				memory := weft.OnDevice[float32](r.newDeviceBuffer(256 << 10).segment)
				for _, blockLen := range c.blockLens {
					for i, forms := range listCollectives(r, blockLen) {
						values := randomValues(r, forms.dstLen+forms.srcLen, func(x float64) float32 { return float32(x) })
						both := memory.Slice(0, len(values))
						requireNoError(weft.CopyBuffer(r.ctx, both, weft.OnHost(values)))
						// In every third call, the buffers overlap in part.
						srcStart := forms.dstLen - int(boolToBit(i%3 == 2 && forms.dstLen > 0))
						requireNoError(forms.onSlices(values[:forms.dstLen], values[srcStart:][:forms.srcLen]))
						dst, src := both.Slice(0, forms.dstLen), both.Slice(srcStart, srcStart+forms.srcLen)
						if (i+r.Rank())%2 == 0 {
							requireNoError(forms.run(dst, src))
						} else {
							requireValue(forms.start(dst, src).Wait(r.ctx))
						}
						requireEqualBytes(readBytes(r, both), readBytes(r, weft.OnHost(values)), "%s with blocks of %d", forms.name, blockLen)
					}
				}
			})
		})
	}
}

func TestShortAllreduceTakesLogarithmicSteps(t *testing.T) {
	j := newSharedMemoryJob(t)
	j.run(8, func(r rank) {
		b := newTypedBuffer(r, true, []int32{1})
		var copyCount atomic.Int32
		r.gpu.hook.Store(new(func(f function) result {
			copyCount.Add(int32(boolToBit(f == cuMemcpyDtoDAsync)))
			return success
		}))
		requireNoError(weft.AllreduceBuffer(r.ctx, r.Team, b, b, weft.Sum))
		require(copyCount.Load() == 3 && readBytes(r, b)[0] == 8, "8 ranks took %d copies each", copyCount.Load())
	})
}

func TestSegmentsOverTheSameMemoryAreInPlace(t *testing.T) {
	newSharedMemoryJob(t).run(2, func(r rank) {
		all := r.newDeviceBuffer(16).set(slices.Repeat(randomBytes(r.Rank(), 8), 2))
		own, straddling := r.wrapBuffer(all.segment.Address()+uintptr(8*r.Rank()), 8), r.wrapBuffer(all.segment.Address()+4, 8)
		requireNoError(weft.AllgatherBuffer(r.ctx, r.Team, all.Buffer, own.Buffer))
		requireEqualBytes(all.get(), slices.Concat(randomBytes(0, 8), randomBytes(1, 8)), "the result")
		requireError(weft.AllreduceBuffer(r.ctx, r.Team, own.Buffer, straddling.Buffer, weft.Sum), weft.ErrInvalid, "overlap in part")
	})
}

// While a stream waits for it, a collective cannot allocate or load a kernel. Those are made once the stream has continued.
func TestCollectiveThatAStreamWaitsForWarmsUp(t *testing.T) {
	j := newSharedMemoryJob(t)
	j.run(2, func(r rank) {
		_, stream, err := r.newFramework().NewUserQueue()
		requireNoError(err)
		own := r.newDeviceBuffer(8)
		isWarm := []bool{false}
		for round := 0; !isWarm[0]; round++ {
			b, finish := weft.OnDevice[int64](own.segment), own.startKernel([]byte{1, 0, 0, 0, 0, 0, 0, 0})
			request := requireValue(own.segment.Before(stream, weft.StartAllreduceBuffer(r.Team, b, b, weft.Sum)))
			finish()
			requireValue(request.Wait(r.ctx))
			require(own.get()[0] == 2, "round %d gives %v", round, own.get())
			isWarm[0] = j.getUsage().launched > 0
			require(round > 0 || !isWarm[0], "a kernel ran in the first round")
			requireNoError(weft.Broadcast(r.ctx, r.Team, isWarm, 0))
			r.barrier()
		}
	})
}
