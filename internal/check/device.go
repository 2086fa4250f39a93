package check

import (
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"reflect"

	"github.com/weft/weft"
	"github.com/weft/weft/internal/collective"
	"github.com/weft/weft/internal/device"
)

var deviceCases = []testCase{
	{"copies, wrapped memory and invalid arguments", checkDeviceBasics},
	{"messages between host and device", checkDeviceMessages},
	{"puts and gets between host and device", checkDeviceRMA},
	{"sends before receives", checkSendsBeforeReceives},
	{"canceled sends", checkCanceledDeviceSends},
	{"scattered blocks and signals", checkDeviceBlocks},
	{"order in streams", checkDeviceStreams},
	{"memory from cuMemMap", checkMappedMemory},
	{"memory from a stream-ordered pool", checkPooledMemory},
	{"broadcast and allgather", checkDeviceCollectives},
	{"other collectives match the host's", checkOtherCollectives},
	{"pipelined collectives match the host's", checkPipelinedCollectives},
	{"allreduce matches the host's bit for bit", checkDeviceReductions},
}

// deviceSizes lie on both sides of each protocol threshold.
var deviceSizes = []int{0, 1, 8 << 10, 8<<10 + 1, 64 << 10, 64<<10 + 1, deviceBufferSize}

// deviceBufferSize spans several staging chunks.
const deviceBufferSize = 2<<20 + 3

// Device selects the memory of the device and atomics programs. Its zero value selects host memory.
type Device struct {
	Used bool
	// Kind is that of the rank's endpoint. Some cases use it directly, as another library would.
	Kind device.Opener
	// Index may differ between ranks.
	Index int
	// ChunkSize is the endpoint's DeviceChunkSize, which only tests set.
	ChunkSize int
}

func (d Device) getChunkSize() int { return cmp.Or(d.ChunkSize, collective.IntraHostChunkSize) }

// withDevice calls use with a new segment on the rank's device, and closes that once all ranks are done.
func (t *caseRun) withDevice(ctx context.Context, size int, use func(*weft.DeviceSegment) error) error {
	segment, err := t.team.Endpoint().NewDeviceSegment(t.config.Device.Index, size)
	if err != nil {
		return err
	}
	if err := use(segment); err != nil {
		return err
	}
	return cmp.Or(flushAndBarrier(ctx, t.team), segment.Close(ctx))
}

// withBoundDevice is withBoundSegment for a segment on the rank's device.
func (t *caseRun) withBoundDevice(ctx context.Context, size int, use func(*weft.DeviceSegment, weft.Key) error) error {
	return t.withDevice(ctx, size, func(segment *weft.DeviceSegment) error {
		key, err := segment.Bind(weft.ReadWrite)
		if err != nil {
			return err
		}
		return use(segment, key)
	})
}

// memoryKinds names the two kinds of memory, in the order of newBufferPair.
var memoryKinds = [2]string{"host", "device"}

// newBufferPair returns a host buffer and a device buffer of size bytes, the latter at offset index*size+1 of segment.
func newBufferPair(segment *weft.DeviceSegment, index, size int) [2]weft.Buffer[byte] {
	return [2]weft.Buffer[byte]{weft.OnHost(make([]byte, size)), weft.OnDevice[byte](segment).Slice(index*size+1, (index+1)*size+1)}
}

// fillBuffer copies a message to the start of b, and returns that slice.
func (t *caseRun) fillBuffer(ctx context.Context, b weft.Buffer[byte], l messageID) (weft.Buffer[byte], error) {
	b = b.Slice(0, l.size)
	return b, weft.CopyBuffer(ctx, b, weft.OnHost(t.pattern.contents(l)))
}

// verifyBuffer verifies the message at the start of a buffer.
func (t *caseRun) verifyBuffer(ctx context.Context, b weft.Buffer[byte], l messageID) error {
	got := make([]byte, l.size)
	return cmp.Or(weft.CopyBuffer(ctx, weft.OnHost(got), b.Slice(0, l.size)), t.pattern.verify(got, l))
}

// forEachMemoryPair runs step for each size, with each kind of memory on each of the two sides.
func forEachMemoryPair(step func(first, second, seq, size int) error) error {
	for i, size := range deviceSizes {
		for mix := range 4 {
			if err := step(mix/2, mix%2, 4*i+mix, size); err != nil {
				return fmt.Errorf("%s and %s: %w", memoryKinds[mix/2], memoryKinds[mix%2], err)
			}
		}
	}
	return nil
}

func checkDeviceBasics(ctx context.Context, t *caseRun) error {
	e, index, l := t.team.Endpoint(), t.config.Device.Index, messageID{t.team.Rank(), 0, deviceBufferSize}
	if _, err := e.NewDeviceSegment(index, 1<<46); err == nil {
		return errors.New("allocating 64 TiB of device memory succeeded")
	}
	if _, err := e.DeviceSegmentAt(index, reflect.ValueOf(new([64]byte)).Pointer(), 64); !errors.Is(err, weft.ErrInvalid) {
		return newUnexpectedError("a host pointer", err, weft.ErrInvalid)
	}
	return t.withDevice(ctx, 2*l.size, func(segment *weft.DeviceSegment) error {
		if _, err := e.DeviceSegmentAt(index, segment.Address(), 1<<40); !errors.Is(err, weft.ErrInvalid) {
			return newUnexpectedError("a range beyond the allocation", err, weft.ErrInvalid)
		}
		// The second half simulates another library's memory, which the next rank reads.
		wrapped, err := e.DeviceSegmentAt(index, segment.Address()+uintptr(l.size), l.size)
		if err != nil {
			return err
		}
		whole, half := weft.OnDevice[byte](segment), weft.OnDevice[byte](wrapped)
		initial := make([]byte, l.size)
		if weft.CopyBuffer(ctx, weft.OnHost(initial), half) != nil || bytes.Count(initial, []byte{0}) != l.size {
			return errors.New("a new segment cannot be read, or is not zeroed")
		}
		first, err := t.fillBuffer(ctx, whole, l)
		return cmp.Or(err, wrapped.After(0), weft.CopyBuffer(ctx, half, first),
			weft.WaitAll(ctx, weft.StartSendBuffer(t.next, 0, half), weft.StartRecvBuffer(t.previous, 0, first)),
			t.verifyBuffer(ctx, first, messageID{t.previous.Rank(), 0, l.size}), wrapped.Close(ctx))
	})
}

func checkDeviceMessages(ctx context.Context, t *caseRun) error {
	return t.withDevice(ctx, 2*deviceBufferSize+1, func(segment *weft.DeviceSegment) error {
		out, in := newBufferPair(segment, 0, deviceBufferSize), newBufferPair(segment, 1, deviceBufferSize)
		return forEachMemoryPair(func(from, to, seq, size int) error {
			src, err := t.fillBuffer(ctx, out[from], messageID{t.team.Rank(), seq, size})
			if err != nil {
				return err
			}
			send := weft.StartSendBuffer(t.next, weft.Tag(seq), src)
			status, err := weft.RecvBuffer(ctx, t.previous, weft.Tag(seq), in[to])
			expected := expectedMessage{messageID{t.previous.Rank(), seq, size}, weft.Tag(seq)}
			return cmp.Or(err, weft.WaitAll(ctx, send), expected.verifyStatus(status), t.verifyBuffer(ctx, in[to], expected.messageID))
		})
	})
}

func checkDeviceRMA(ctx context.Context, t *caseRun) error {
	host, err := weft.NewSegment(deviceBufferSize + 1)
	if err != nil {
		return err
	}
	return t.withBoundSegment(ctx, host, func(hostKey weft.Key) error {
		return t.withBoundDevice(ctx, 2*deviceBufferSize+1, func(segment *weft.DeviceSegment, deviceKey weft.Key) error {
			keys := make([]weft.Key, 2)
			if _, err := weft.SendRecv(ctx, t.previous, 0, []weft.Key{hostKey, deviceKey}, t.next, 0, keys); err != nil {
				return err
			}
			own, local := newBufferPair(segment, 0, deviceBufferSize), newBufferPair(segment, 1, deviceBufferSize)
			own[0] = weft.OnHost(host.Bytes()[1:])
			return forEachMemoryPair(func(origin, target, seq, size int) error {
				remote, id := weft.RemoteAt[byte](t.next, keys[target], 1), messageID{t.team.Rank(), seq, size}
				src, err := t.fillBuffer(ctx, local[origin], id)
				if err := cmp.Or(err, remote.PutBuffer(ctx, 0, src)); err != nil {
					return err
				}
				return cmp.Or(t.team.Barrier(ctx), t.verifyBuffer(ctx, own[target], messageID{t.previous.Rank(), seq, size}),
					weft.CopyBuffer(ctx, src, weft.OnHost(make([]byte, size))), remote.GetBuffer(ctx, src, 0),
					t.verifyBuffer(ctx, src, id), t.team.Barrier(ctx))
			})
		})
	})
}

func checkDeviceCollectives(ctx context.Context, t *caseRun) error {
	ranks, me := t.team.Size(), t.team.Rank()
	capacity := deviceBufferSize + ranks
	return t.withDevice(ctx, 2*capacity+1, func(segment *weft.DeviceSegment) error {
		out, in := newBufferPair(segment, 0, capacity), newBufferPair(segment, 1, capacity)
		return forEachMemoryPair(func(even, odd, seq, size int) error {
			kind, root, block := [2]int{even, odd}[me%2], seq%ranks, (size+ranks-1)/ranks
			buf, err := t.fillBuffer(ctx, out[kind], messageID{me, seq, size})
			err = cmp.Or(err, weft.BroadcastBuffer(ctx, t.team, buf, root), t.verifyBuffer(ctx, buf, messageID{root, seq, size}))
			if err != nil {
				return err
			}
			buf, err = t.fillBuffer(ctx, out[kind], messageID{me, seq, block})
			err = cmp.Or(err, weft.AllgatherBuffer(ctx, t.team, in[kind].Slice(0, ranks*block), buf))
			for rank := range ranks {
				err = cmp.Or(err, t.verifyBuffer(ctx, in[kind].Slice(rank*block, capacity), messageID{rank, seq, block}))
			}
			return err
		})
	})
}

func checkDeviceReductions(ctx context.Context, t *caseRun) error {
	const short, long = 1027, 150_001
	return t.withDevice(ctx, 8*long, func(segment *weft.DeviceSegment) error {
		pairs := 0
		for _, reduce := range []func(context.Context, *caseRun, *weft.DeviceSegment, weft.Op, int) (bool, error){
			reduceOnDevice[int8], reduceOnDevice[int16], reduceOnDevice[int32], reduceOnDevice[int64],
			reduceOnDevice[uint8], reduceOnDevice[uint16], reduceOnDevice[uint32], reduceOnDevice[uint64],
			reduceOnDevice[weft.Float16], reduceOnDevice[weft.BFloat16], reduceOnDevice[float32], reduceOnDevice[float64],
			reduceOnDevice[complex64],
		} {
			for op := weft.Sum; op <= weft.LogicalXor; op++ {
				valid, err := reduce(ctx, t, segment, op, short)
				if err != nil {
					return err
				} else if valid {
					pairs++
				}
			}
		}
		t.detail = fmt.Sprintf("%d pairs of operator and type", pairs)
		_, err := reduceOnDevice[float32](ctx, t, segment, weft.Sum, long)
		return err
	})
}

// reduceOnDevice compares an allreduce in place with the host's, and reports whether T supports op.
func reduceOnDevice[T weft.Number](ctx context.Context, t *caseRun, segment *weft.DeviceSegment, op weft.Op, count int) (bool, error) {
	if !weft.CanReduce[T](op) {
		return false, nil
	}
	values, got := make([]T, count), make([]T, count)
	random := rand.New(rand.NewPCG(t.config.Seed, uint64(t.team.Rank())))
	if _, err := binary.Decode(generateEdgeCases(random, count, binary.Size(values)/count), binary.LittleEndian, values); err != nil {
		return true, err
	}
	b := weft.OnDevice[T](segment).Slice(0, count)
	if err := cmp.Or(weft.CopyBuffer(ctx, b, weft.OnHost(values)), weft.AllreduceBuffer(ctx, t.team, b, b, op),
		weft.CopyBuffer(ctx, weft.OnHost(got), b), weft.Allreduce(ctx, t.team, values, values, op)); err != nil {
		return true, err
	}
	gotBits, _ := binary.Append(nil, binary.LittleEndian, got)
	wantBits, _ := binary.Append(nil, binary.LittleEndian, values)
	for i, unit := 0, len(gotBits)/count; i < count; i++ {
		if x, y := gotBits[i*unit:][:unit], wantBits[i*unit:][:unit]; !bytes.Equal(x, y) {
			return true, fmt.Errorf("%v on %T: element %d has the bytes % x, and on the host % x", op, got[i], i, x, y)
		}
	}
	return true, nil
}

// generateEdgeCases returns random elements. As floats, many are zeros, subnormals, NaNs, or close enough
// in magnitude that their sums round.
func generateEdgeCases(random *rand.Rand, count, unit int) (elements []byte) {
	const sign = 1 << 63
	for range count {
		x := random.Uint64()
		zero, subnormal, nan, moderate := x&sign, x&sign|x>>12, x|math.MaxInt64>>51<<51, x&sign|1<<62|x>>8
		x = [...]uint64{x, zero, subnormal, nan, moderate, moderate}[random.IntN(6)]
		elements = binary.LittleEndian.AppendUint64(elements, x>>(64-8*unit))[:len(elements)+unit]
	}
	return elements
}
