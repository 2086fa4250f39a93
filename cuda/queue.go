package cuda

import (
	"github.com/weft/weft/internal/arith"
	"github.com/weft/weft/internal/device"
)

// threadsPerBlock is within the limit of every GPU.
const threadsPerBlock = 256

// queue is a CUDA stream. It implements device.Queue.
type queue struct {
	callFrame
	stream uintptr
	// host keeps the memory of the latest copy on the heap.
	host []byte
	// parameters has the address of each of a kernel's values.
	values     [4]uint64
	parameters [4]uintptr
}

func (d *gpuContext) NewQueue() (device.Queue, error) {
	q, err := d.newQueue(highestPriority)
	if err != nil {
		return nil, err
	}
	return q, nil
}

func (d *gpuContext) newQueue(priority int) (*queue, error) {
	stream, err := d.newStream(priority)
	if err != nil {
		return nil, err
	}
	q := &queue{callFrame: callFrame{gpuContext: d}, stream: stream}
	for i := range q.values {
		q.parameters[i] = addressOf(&q.values[i])
	}
	return q, nil
}

// Copies are asynchronous even where a wait follows at once: the synchronous calls use the default stream, and some
// return before the data has arrived.

func (q *queue) Upload(to uint64, src []byte) error {
	q.host = src
	return q.submit(cuMemcpyHtoDAsync, uintptr(to), addressOf(&src[0]), uintptr(len(src)), q.stream)
}

func (q *queue) Download(dst []byte, from uint64) error {
	q.host = dst
	return q.submit(cuMemcpyDtoHAsync, addressOf(&dst[0]), uintptr(from), uintptr(len(dst)), q.stream)
}

func (q *queue) Copy(to, from uint64, size int) error {
	return q.submit(cuMemcpyDtoDAsync, uintptr(to), uintptr(from), uintptr(size), q.stream)
}

// CopyPeer names both contexts. Without them, the driver cannot copy mapped or pooled memory that the stream's GPU has no access to.
func (q *queue) CopyPeer(to, from uint64, size, toIndex, fromIndex int) error {
	return q.submit(cuMemcpyPeerAsync, uintptr(to), q.contexts[toIndex].Load(), uintptr(from), q.contexts[fromIndex].Load(),
		uintptr(size), q.stream)
}

func (q *queue) CopyBlocks(table uint64, count int) error { return q.launch(copyKernel, count, table) }

func (q *queue) Reduce(f arith.Function, dst, left, right uint64, size int) error {
	count := size / f.Type().Size()
	return q.launch(f, (count+threadsPerBlock-1)/threadsPerBlock, dst, left, right, uint64(count))
}

func (q *queue) launch(f arith.Function, blockCount int, values ...uint64) error {
	copy(q.values[:], values)
	const sharedBytes, extra = 0, 0
	return q.submit(cuLaunchKernel, q.findKernel(f), uintptr(blockCount), 1, 1, threadsPerBlock, 1, 1, sharedBytes, q.stream,
		addressOf(&q.parameters), extra)
}

func (q *queue) Wait() error {
	err := q.submit(cuStreamSynchronize, q.stream)
	q.host = nil
	return err
}
