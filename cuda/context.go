package cuda

import (
	"cmp"
	"errors"
	"fmt"
	"runtime"
	"sync"

	"github.com/weft/weft/internal/arith"
	"github.com/weft/weft/internal/device"
)

// gpuContext is one endpoint's reference to the primary context of a GPU. It implements device.Driver.
type gpuContext struct {
	*library
	index  int
	handle int32
	// pushArgs and popArgs are the arguments that make the context current, and restore the previous one.
	pushArgs, popArgs [1]uintptr
	// popped is written by the driver, and never read.
	popped uintptr
	// memsetStream is the stream that zeroes new memory.
	memsetStream uintptr
	semaphores   semaphores
	frames       sync.Pool

	mu sync.Mutex
	// owned is what Close frees.
	owned   []driverObject
	kernels map[arith.Function]uintptr

	// kernelsMu is held while a kernel is compiled.
	kernelsMu sync.Mutex
}

// driverObject is a driver handle with the function that frees it.
type driverObject struct {
	handle uintptr
	free   function
}

func (l *library) open(index int) (device.Driver, error) {
	handle, err := l.getDeviceHandle(index)
	if err != nil {
		return nil, err
	}
	d := &gpuContext{library: l, index: index, handle: handle, kernels: map[arith.Function]uintptr{}}
	d.popArgs[0] = addressOf(&d.popped)
	if err := l.call(cuDevicePrimaryCtxRetain, &d.pushArgs[0], handle); err != nil {
		return nil, fmt.Errorf("opening GPU %d: %w", index, err)
	}
	l.contexts[index].Store(d.pushArgs[0])
	d.memsetStream, err = d.newStream(highestPriority)
	if err == nil {
		err = d.allocateSemaphores()
	}
	if err != nil {
		return nil, errors.Join(err, d.Close())
	}
	return d, nil
}

// inContext runs work with the GPU's context current. The current context is per thread, and goroutines share threads,
// so the previous one is restored.
func (d *gpuContext) inContext(work func() error) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err := d.callNoAlloc(cuCtxPushCurrent, d.pushArgs[:]); err != nil {
		return err
	}
	return cmp.Or(work(), d.callNoAlloc(cuCtxPopCurrent, d.popArgs[:]))
}

// RunInContext implements device.Driver.
func (d *gpuContext) RunInContext(work func() error) error { return d.inContext(work) }

// callInContext is call with the GPU's context current.
func (d *gpuContext) callInContext(f function, args ...any) error {
	return d.inContext(func() error { return d.call(f, args...) })
}

// callFrame holds the arguments and results of a call on the heap, to avoid allocation. One goroutine uses it at a time.
type callFrame struct {
	*gpuContext
	args          [11]uintptr
	event         uintptr
	captureStatus uint32
}

// getFrame returns a frame, which the caller puts in d.frames.
func (d *gpuContext) getFrame() *callFrame {
	if c, ok := d.frames.Get().(*callFrame); ok {
		return c
	}
	return &callFrame{gpuContext: d}
}

// submit is callNoAlloc with the GPU's context current.
func (c *callFrame) submit(f function, args ...uintptr) error {
	n := copy(c.args[:], args)
	return c.inContext(func() error { return c.callNoAlloc(f, c.args[:n]) })
}

// create calls a function whose first parameter receives a new object, which Close frees.
func (d *gpuContext) create(f, free function, args ...any) (handle uintptr, err error) {
	err = d.callInContext(f, append([]any{&handle}, args...)...)
	if err == nil {
		d.mu.Lock()
		defer d.mu.Unlock()
		d.owned = append(d.owned, driverObject{handle, free})
	}
	return handle, err
}

// The driver clamps a priority to its range. The highest keeps weft's work from queueing behind the user's.
const defaultPriority, highestPriority = 0, -1000

// newStream returns a stream that does not wait for the default one.
func (d *gpuContext) newStream(priority int) (uintptr, error) {
	return d.create(cuStreamCreate, cuStreamDestroy, streamNonBlocking, priority)
}

func (d *gpuContext) AllocatePinned(size int) ([]byte, error) {
	return d.allocatePinned(size, hostAllocPortable)
}

func (d *gpuContext) allocatePinned(size, flags int) ([]byte, error) {
	address, err := d.create(cuMemHostAlloc, cuMemFreeHost, size, flags)
	if err != nil {
		return nil, fmt.Errorf("pinning %d bytes for GPU %d: %w", size, d.index, err)
	}
	return bytesAt(address, size), nil
}

func (d *gpuContext) CanReduce(f arith.Function) bool { return hasKernel(f) }

// copyKernel stands for the kernel of Queue.CopyBlocks among the functions.
const copyKernel arith.Function = 0

func (d *gpuContext) LoadCopyKernel() error { return d.LoadKernel(copyKernel) }

func (d *gpuContext) IsKernelLoaded(f arith.Function) bool { return d.findKernel(f) != 0 }

// findKernel returns 0 unless the kernel for f is loaded.
func (d *gpuContext) findKernel(f arith.Function) uintptr {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.kernels[f]
}

// LoadKernel has the driver compile a kernel.
func (d *gpuContext) LoadKernel(f arith.Function) error {
	d.kernelsMu.Lock()
	defer d.kernelsMu.Unlock()
	if d.IsKernelLoaded(f) {
		return nil
	}
	var kernel uintptr
	source, name := generateCopyPTX(), "blocks"
	if f != copyKernel {
		source, name = generatePTX(f), f.String()
	}
	module, err := d.create(cuModuleLoadData, cuModuleUnload, cString(source))
	if err == nil {
		err = d.callInContext(cuModuleGetFunction, &kernel, module, cString(kernelName))
	}
	if err != nil {
		return fmt.Errorf("loading the kernel for %s: %w", name, err)
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.kernels[f] = kernel
	return nil
}

func cString(text string) *byte { return &append([]byte(text), 0)[0] }

func (d *gpuContext) Close() (err error) {
	if d.semaphores.usedCount > 0 {
		// A stream may have yet to read its semaphore.
		err = d.callInContext(cuCtxSynchronize)
	}
	for _, o := range d.owned {
		err = cmp.Or(err, d.callInContext(o.free, o.handle))
	}
	return cmp.Or(err, d.call(cuDevicePrimaryCtxRelease, d.handle))
}
