package bench

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/weft/weft"
	"github.com/weft/weft/internal/device"
)

const (
	maxDeviceBytes = 256 << 20
	// defaultBlockCount blocks, with a gap after each, fill maxDeviceBytes at maxBlockBytes.
	defaultBlockCount = 1024
	maxBlockBytes     = maxDeviceBytes / defaultBlockCount / 2
)

// Device identifies the GPU that a rank uses in the device benchmarks.
type Device struct {
	// Kind is that of the rank's endpoint. The baselines use it directly.
	Kind  device.Opener
	Index int
	// BlockCount replaces defaultBlockCount unless it is 0.
	BlockCount int
}

// The first five are baselines, with which the others are to be compared.
func deviceBenchmarks() []benchmark {
	return []benchmark{
		{name: "driver-copy", maxSize: maxDeviceBytes, prepare: onDriver(func(q device.Queue, at uint64, host []byte) error {
			return q.Copy(at+uint64(len(host)), at, len(host))
		})},
		{name: "bus-upload", maxSize: maxDeviceBytes, prepare: onDriver(device.Queue.Upload)},
		{name: "bus-download", maxSize: maxDeviceBytes, prepare: onDriver(func(q device.Queue, at uint64, host []byte) error {
			return q.Download(host, at)
		})},
		{name: "blocks-floor", maxSize: maxBlockBytes, prepare: prepareGatherKernel},
		{name: "link", maxSize: maxDeviceBytes, prepare: prepareHostPut},
		{name: "put", maxSize: maxDeviceBytes, prepare: onDevice(func(r *runner, d deviceBuffers) workload {
			return r.newPairLoop(1, func() error { return d.target.PutBuffer(r.ctx, 0, d.out) }, nil)
		})},
		{name: "get", maxSize: maxDeviceBytes, prepare: onDevice(func(r *runner, d deviceBuffers) workload {
			return r.newPairLoop(1, func() error { return d.target.GetBuffer(r.ctx, d.in, 0) }, nil)
		})},
		{name: "fetch-add", fixedCases: []Case{{Bytes: wordBytes}}, prepare: onDevice(func(r *runner, d deviceBuffers) workload {
			return r.newPairLoop(1, func() error { return dropValue(weft.Fetch(r.ctx, d.target, 0, weft.Sum, 1)) }, nil)
		})},
		{name: "pingpong", maxSize: maxDeviceBytes, prepare: onDevice(func(r *runner, d deviceBuffers) workload {
			return r.newPingpongLoop(func() error { return weft.SendBuffer(r.ctx, r.partner(), dataTag, d.out) },
				func() error { return dropValue(weft.RecvBuffer(r.ctx, r.partner(), dataTag, d.in)) })
		})},
		{name: "stream", maxSize: maxDeviceBytes / window, prepare: prepareDeviceStream},
		{name: "blocks", maxSize: maxBlockBytes, prepare: prepareDeviceBlocks},
		{name: "allreduce", maxSize: maxDeviceBytes, prepare: onDevice(func(r *runner, d deviceBuffers) workload {
			floats := weft.OnDevice[float32](d.segment)
			out, in := floats.Slice(0, floats.Len()/2), floats.Slice(floats.Len()/2, floats.Len())
			return newLoop(1, func() error { return weft.AllreduceBuffer(r.ctx, r.world, in, out, weft.Sum) })
		})},
		{name: "broadcast", maxSize: maxDeviceBytes, prepare: onDevice(func(r *runner, d deviceBuffers) workload {
			broadcast := func(root int) error { return weft.BroadcastBuffer(r.ctx, r.world, d.in, root) }
			return newLoop(r.world.Size(), forEach(r.world.Size(), broadcast))
		})},
		{name: "allgather", maxSize: maxBytes, prepare: prepareDeviceAllgather},
	}
}

// DeviceNames returns the names of the device benchmarks, in their order.
func DeviceNames() []string { return listNames(deviceBenchmarks()) }

// PlanOnDevices is [Plan] for the device benchmarks, which go up to 256 MiB.
func PlanOnDevices(names []string, sizes []int) ([]Case, error) {
	if len(sizes) == 0 {
		sizes = append(DefaultSizes(), maxDeviceBytes)
	}
	if len(names) == 0 {
		return selectCases(deviceBenchmarks(), nil, DeviceNames(), sizes, maxDeviceBytes)
	}
	return selectCases(deviceBenchmarks(), names, nil, sizes, maxDeviceBytes)
}

// Run is [Run] for cases from [PlanOnDevices].
func (d Device) Run(ctx context.Context, world *weft.Team, cases []Case, roundTime time.Duration, report func(Result) error) error {
	d.BlockCount = cmp.Or(d.BlockCount, defaultBlockCount)
	return (&runner{ctx: ctx, world: world, benchmarks: deviceBenchmarks(), device: d}).run(cases, roundTime, report)
}

// onDriver has rank 0 start a copy and wait for it, directly in the driver. The device allocation
// at address at is twice as long as the pinned host buffer.
func onDriver(start func(q device.Queue, at uint64, host []byte) error) prepareFunc {
	return func(r *runner, c Case) (workload, error) {
		return r.prepareDriverLoop(c.Bytes, 2*c.Bytes, func(_ device.Driver, q device.Queue, at uint64, host []byte) (func() error, error) {
			return func() error { return start(q, at, host) }, nil
		})
	}
}

// A driverSetup returns a function that submits work to q. at is device memory, and host is pinned.
type driverSetup func(driver device.Driver, q device.Queue, at uint64, host []byte) (submit func() error, err error)

// prepareDriverLoop has rank 0 submit work and wait for it.
func (r *runner) prepareDriverLoop(hostSize, deviceSize int, setUp driverSetup) (workload, error) {
	if r.world.Rank() != 0 {
		return newIdleLoop(1), nil
	}
	driver, err := r.device.Kind(r.device.Index)
	if err != nil {
		return workload{}, err
	}
	host, pinErr := driver.AllocatePinned(hostSize)
	q, queueErr := driver.NewQueue()
	allocation, err := driver.Allocate(deviceSize)
	if err = cmp.Or(pinErr, queueErr, err); err != nil {
		return workload{}, errors.Join(err, driver.Close())
	}
	submit, err := setUp(driver, q, allocation.Address, host)
	work := newLoop(1, func() error { return cmp.Or(submit(), q.Wait()) })
	return work.withCleanup(allocation.Free).withCleanup(driver.Close), err
}

// prepareGatherKernel times the copy of the case blocks by one kernel, within one process, and with its table already on the device.
func prepareGatherKernel(r *runner, c Case) (workload, error) {
	count := r.device.BlockCount
	extent, tableSize := 2*count*c.Bytes, count*device.BlockEntrySize
	setUp := func(driver device.Driver, q device.Queue, at uint64, host []byte) (func() error, error) {
		table := host[:0]
		for offset := 0; offset < extent; offset += 2 * c.Bytes {
			table = device.AppendBlock(table, at+uint64(extent+offset), at+uint64(offset), c.Bytes)
		}
		at += uint64(2 * extent)
		return func() error { return q.CopyBlocks(at, count) }, cmp.Or(driver.LoadCopyKernel(), q.Upload(at, table), q.Wait())
	}
	return r.prepareDriverLoop(tableSize, 2*extent+tableSize, setUp)
}

// broadcastTargetKey returns rank 1's segment on every rank.
func (r *runner) broadcastTargetKey(own weft.Key, err error) (weft.Remote[int64], error) {
	keys := []weft.Key{own}
	if err == nil {
		err = weft.Broadcast(r.ctx, r.world, keys, 1)
	}
	return weft.RemoteAt[int64](r.world.Peer(1), keys[0], 0), err
}

// prepareHostPut times a put between host slices, which uses the transport as a staged put does.
func prepareHostPut(r *runner, c Case) (workload, error) {
	own := newBuffer(c.Bytes / wordBytes)
	segment, err := weft.SegmentOf(own)
	if err != nil {
		return workload{}, err
	}
	target, err := r.broadcastTargetKey(r.world.Endpoint().Bind(segment, weft.ReadWrite))
	return r.newPairLoop(1, func() error { return target.Put(r.ctx, 0, own) }, nil).withCleanup(segment.Close), err
}

// deviceBuffers are the two halves of a rank's segment, and the segment of rank 1.
type deviceBuffers struct {
	out, in weft.Buffer[int64]
	target  weft.Remote[int64]
	segment *weft.DeviceSegment
}

func onDevice(prepare func(*runner, deviceBuffers) workload) prepareFunc {
	return func(r *runner, c Case) (workload, error) {
		segment, err := r.world.Endpoint().NewDeviceSegment(r.device.Index, 2*c.Bytes)
		if err != nil {
			return workload{}, err
		}
		whole, n := weft.OnDevice[int64](segment), c.Bytes/wordBytes
		target, err := r.broadcastTargetKey(segment.Bind(weft.ReadWrite))
		work := prepare(r, deviceBuffers{whole.Slice(0, n), whole.Slice(n, 2*n), target, segment})
		return work.withCleanup(func() error { return segment.Close(r.ctx) }), err
	}
}

func prepareDeviceAllgather(r *runner, c Case) (workload, error) {
	n := c.Bytes / wordBytes
	c.Bytes *= r.world.Size()
	return onDevice(func(r *runner, d deviceBuffers) workload {
		return newLoop(1, func() error { return weft.AllgatherBuffer(r.ctx, r.world, d.in, d.out.Slice(0, n)) })
	})(r, c)
}

// newAcknowledgedLoop is newPairLoop in which rank 1 then sends an empty message, and rank 0 waits for it.
func (r *runner) newAcknowledgedLoop(opsPerCall int, send, receive func() error) workload {
	return r.newPairLoop(opsPerCall,
		sequence(send, func() error { return dropValue(weft.Recv[int64](r.ctx, r.partner(), ackTag, nil)) }),
		sequence(receive, func() error { return weft.Send[int64](r.ctx, r.partner(), ackTag, nil) }))
}

func prepareDeviceStream(r *runner, c Case) (workload, error) {
	n, requests := c.Bytes/wordBytes, make([]weft.Request, window)
	c.Bytes *= window
	runWindow := func(start func(*weft.Peer, weft.Tag, weft.Buffer[int64]) weft.Request, b weft.Buffer[int64]) func() error {
		return func() error {
			for i := range requests {
				requests[i] = start(r.partner(), dataTag, b.Slice(i*n, (i+1)*n))
			}
			return weft.WaitAll(r.ctx, requests...)
		}
	}
	return onDevice(func(r *runner, d deviceBuffers) workload {
		return r.newAcknowledgedLoop(window, runWindow(weft.StartSendBuffer, d.out), runWindow(weft.StartRecvBuffer, d.in))
	})(r, c)
}

// prepareDeviceBlocks moves scattered blocks, as of a paged cache, and tells rank 1 that they have arrived.
func prepareDeviceBlocks(r *runner, c Case) (workload, error) {
	n, starts := c.Bytes/wordBytes, make([]int, r.device.BlockCount)
	for i := range starts {
		starts[i] = 2 * i * n
	}
	blocks := weft.Indexed(n, starts...)
	c.Bytes *= 2 * len(starts)
	return onDevice(func(r *runner, d deviceBuffers) workload {
		put := func() error { return d.target.PutBufferLayout(r.ctx, blocks, d.out, blocks) }
		return r.newAcknowledgedLoop(1, sequence(put, func() error { return weft.Send[int64](r.ctx, r.partner(), dataTag, nil) }),
			func() error { return dropValue(weft.Recv[int64](r.ctx, r.partner(), dataTag, nil)) })
	})(r, c)
}
