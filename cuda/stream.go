package cuda

import (
	"cmp"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/weft/weft"
	"github.com/weft/weft/internal/device"
)

// checkNotCapturing rejects a stream whose work would be replayed from a graph, when weft is no longer waiting for it.
func (c *callFrame) checkNotCapturing(stream uintptr) error {
	err := c.submit(cuStreamIsCapturing, stream, addressOf(&c.captureStatus))
	if err == nil && c.captureStatus != captureStatusNone {
		return fmt.Errorf("%w: the stream %#x is being captured to a graph", weft.ErrInvalid, stream)
	}
	return err
}

func (d *gpuContext) RecordEvent(stream uintptr) (event uintptr, err error) {
	c := d.getFrame()
	defer d.frames.Put(c)
	if err := c.checkNotCapturing(stream); err != nil {
		return 0, err
	}
	if err := c.submit(cuEventCreate, addressOf(&c.event), eventBlockingSync|eventDisableTiming); err != nil {
		return 0, err
	}
	if err := c.submit(cuEventRecord, c.event, stream); err != nil {
		return 0, errors.Join(err, c.submit(cuEventDestroy, c.event))
	}
	return c.event, nil
}

func (d *gpuContext) WaitForEvent(event uintptr) error {
	c := d.getFrame()
	defer d.frames.Put(c)
	return cmp.Or(c.submit(cuEventSynchronize, event), c.submit(cuEventDestroy, event))
}

// semaphoreCount is the most streams that can be blocked at a time.
const semaphoreCount = 16 << 10

// semaphores are 32-bit words of pinned host memory. A blocked stream waits until its word has been incremented. Words only
// grow, so one can be reused before the stream has reached its wait.
type semaphores struct {
	host   uintptr
	device uint64

	mu sync.Mutex
	// free has the indexes below usedCount that no stream is blocked on.
	free      []int
	usedCount int
}

// allocateSemaphores is called when the GPU is opened, since pinning may synchronize with a stream that another endpoint has blocked.
func (d *gpuContext) allocateSemaphores() error {
	words, err := d.allocatePinned(4*semaphoreCount, hostAllocPortable|hostAllocDeviceMap)
	if err != nil {
		return err
	}
	clear(words)
	d.semaphores.host = addressOf(&words[0])
	return d.callInContext(cuMemHostGetDevicePointer, &d.semaphores.device, d.semaphores.host, 0)
}

func (s *semaphores) take() (index int, ok bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if last := len(s.free) - 1; last >= 0 {
		index, s.free = s.free[last], s.free[:last]
		return index, true
	}
	if s.usedCount == semaphoreCount {
		return 0, false
	}
	s.usedCount++
	return s.usedCount - 1, true
}

func (s *semaphores) getWord(index int) *uint32 { return pointerAt[uint32](s.host + 4*uintptr(index)) }

func (d *gpuContext) BlockStream(stream uintptr) (semaphore int, err error) {
	c, s := d.getFrame(), &d.semaphores
	defer d.frames.Put(c)
	if err := c.checkNotCapturing(stream); err != nil {
		return 0, err
	}
	index, ok := s.take()
	if !ok {
		return 0, fmt.Errorf("%w: streams of GPU %d already wait for %d requests", weft.ErrInvalid, d.index, semaphoreCount)
	}
	address, next := uintptr(s.device)+4*uintptr(index), atomic.LoadUint32(s.getWord(index))+1
	if err := c.submit(cuStreamWaitValue32, stream, address, uintptr(next), waitValueAtLeast); err != nil {
		d.UnblockStream(index)
		return 0, err
	}
	return index, nil
}

func (d *gpuContext) UnblockStream(semaphore int) {
	s := &d.semaphores
	atomic.AddUint32(s.getWord(semaphore), 1)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.free = append(s.free, semaphore)
}

func (l *library) GetGate() *device.Gate { return l.gate }
