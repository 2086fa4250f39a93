package cuda

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"
)

// The fake driver does as little work, as late, as NVIDIA's documentation allows, and fails the test on undefined
// behavior. Work runs only when its stream is synchronized. Device addresses are non-canonical, so a CPU access faults.

// These results matter only to the fake driver.
const (
	errorNotInitialized result = 3
	errorNoDevice       result = 100
	errorDevice         result = 101
	errorContext        result = 201
	errorPeerAccess     result = 217
	errorHandle         result = 400
	errorNotFound       result = 500
	errorIllegalAddress result = 700

	memoryTypeHost = 1
)

var resultNames = map[result]string{
	errorValue: "CUDA_ERROR_INVALID_VALUE", errorOutOfMemory: "CUDA_ERROR_OUT_OF_MEMORY",
	errorNotInitialized: "CUDA_ERROR_NOT_INITIALIZED",
	errorNoDevice:       "CUDA_ERROR_NO_DEVICE", errorDevice: "CUDA_ERROR_INVALID_DEVICE", errorContext: "CUDA_ERROR_INVALID_CONTEXT",
	errorPeerAccess: "CUDA_ERROR_PEER_ACCESS_UNSUPPORTED", errorHandle: "CUDA_ERROR_INVALID_HANDLE",
	errorNotFound:       "CUDA_ERROR_NOT_FOUND",
	errorNotSupported:   "CUDA_ERROR_NOT_SUPPORTED",
	errorIllegalAddress: "CUDA_ERROR_ILLEGAL_ADDRESS",
}

// machine is a host and its GPUs.
type machine struct {
	tb testing.TB
	// These are set before it is used.
	gpus, capacity int
	noPeerAccess   bool
	// noDescriptors makes mapped and pooled memory as if no handle type had been requested.
	noDescriptors bool
	// rewrite makes a GPU that miscomputes.
	rewrite *strings.Replacer
	// directory, if set, holds GPU memory as files, so that several real processes share one machine.
	directory string

	mu              sync.Mutex
	processes       []*process
	blocks          map[uint64]*block
	physicalByInode map[uint64]*physical
	lastID          uintptr
	used            int
	usage           usage
}

// usage counts what the GPUs of a machine have done.
type usage struct{ uploaded, downloaded, pageable, copied, opened, launched, callCount int }

// process is the state of the driver in one process.
type process struct {
	*machine
	// hook, if set, is called before each function, and fails it by returning other than success.
	hook atomic.Pointer[func(function) result]
	// noOp has every function succeed at once.
	noOp atomic.Bool

	initialized bool
	// stickyError, once a kernel has faulted, is the result of every call in a context, until the last one is released.
	stickyError result
	baseAddress uintptr
	mappings    []*mapping
	retained    map[int]int
	// current has each thread's stack of contexts.
	current map[int][]int
	objects map[uintptr]*resource
	texts   [][]byte
}

// resource is a stream, event, module, kernel or pinned allocation.
type resource struct {
	// createdBy is the function that made it.
	createdBy function
	gpu       int
	work      []task
	// An event follows the first taskCount tasks of stream. In a stream, taskCount counts those that have run.
	stream      *resource
	taskCount   int
	isCapturing bool
	memory      *physical
	// released, if not nil, blocks a user stream until it is closed.
	released       chan struct{}
	program        *program
	pinned         []byte
	isDeviceMapped bool
}

// task is work in a stream.
type task struct {
	mappings []*mapping
	// hostAddress is the host end of a copy.
	hostAddress uintptr
	run         func() error
	// A task with a semaphore blocks its stream until that has reached value.
	semaphore *uint32
	value     uint32
}

const contextBase = 0xc000

// synchronizingFunctions may wait for all streams.
var synchronizingFunctions = []function{
	cuMemAlloc, cuMemFree, cuMemHostAlloc, cuMemFreeHost, cuIpcOpenMemHandle, cuIpcCloseMemHandle, cuMemMap, cuMemUnmap,
	cuMemSetAccess, cuModuleLoadData, cuModuleUnload, cuCtxSynchronize,
}

// bind lets a test put something between the package and the fake driver.
var bind = bindDirectly

func bindDirectly(_ testing.TB, fake dispatcher) dispatcher { return fake }

func newMachine(tb testing.TB) *machine {
	m := &machine{tb: tb, gpus: 1, capacity: 1 << 30, rewrite: strings.NewReplacer(), blocks: map[uint64]*block{}}
	m.physicalByInode = map[uint64]*physical{}
	tb.Cleanup(m.checkNoLeaks)
	return m
}

func (m *machine) newProcess() *process {
	m.mu.Lock()
	defer m.mu.Unlock()
	p := &process{machine: m, retained: map[int]int{}, current: map[int][]int{}, objects: map[uintptr]*resource{}}
	m.processes = append(m.processes, p)
	// The default stream never has work.
	p.objects[0] = &resource{createdBy: cuStreamCreate, released: make(chan struct{})}
	close(p.objects[0].released)
	p.baseAddress = 0x4000_0000_0000_0000 + uintptr(len(m.processes))<<40
	return p
}

func (m *machine) getUsage() usage {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.usage
}

// findLeaks describes every resource that has not been freed.
func (m *machine) findLeaks() (left []string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for i, p := range m.processes {
		for _, mapped := range p.mappings {
			if !mapped.userOwned {
				left = append(left, fmt.Sprintf("process %d has %d bytes mapped", i, len(mapped.bytes)))
			}
		}
		for _, t := range p.objects {
			if t.released == nil && t.createdBy != cuModuleGetFunction {
				left = append(left, fmt.Sprintf("process %d has a resource from %s", i, symbols[t.createdBy]))
			}
		}
		if len(p.retained)+len(p.current) > 0 {
			left = append(left, fmt.Sprintf("process %d has the contexts %v retained and %v current", i, p.retained, p.current))
		}
	}
	return left
}

func (m *machine) checkNoLeaks() {
	// An endpoint whose Close was canceled frees its devices afterwards.
	if !m.tb.Failed() && !waitUntil(func() bool { return m.findLeaks() == nil }) {
		m.tb.Errorf("leaked: %q", m.findLeaks())
	}
}

func (p *process) reportMisuse(format string, args ...any) result {
	p.tb.Errorf("misuse of the driver: "+format, args...)
	return errorValue
}

func store(address uintptr, size int, value uint64) {
	switch size {
	case 4:
		atomic.StoreUint32(pointerAt[uint32](address), uint32(value))
	case 8:
		atomic.StoreUint64(pointerAt[uint64](address), value)
	default:
		panic("a result has no size")
	}
}

func (p *process) call(f function, words []uintptr) result {
	if p.noOp.Load() {
		return success
	}
	if hook := p.hook.Load(); hook != nil {
		if r := (*hook)(f); r != success {
			return r
		}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	a := arguments{f, words}
	p.usage.callCount++
	switch {
	case len(words) != len(parameters[f]):
		return p.reportMisuse("%s is given %d arguments", symbols[f], len(words))
	case f == cuGetErrorName || f == cuGetErrorString:
		return p.describeError(a)
	case f == cuInit && p.gpus == 0:
		return errorNoDevice
	case f == cuInit && a.get("Flags") == 0:
		p.initialized = true
		return success
	case !p.initialized:
		return errorNotInitialized
	case f <= cuCtxPopCurrent:
		return p.callContextAPI(a)
	}
	contexts := p.current[unix.Gettid()]
	if len(contexts) == 0 {
		return p.reportMisuse("%s is called on a thread with no context", symbols[f])
	}
	gpu := contexts[len(contexts)-1]
	switch {
	case p.stickyError != success:
		return p.stickyError
	case slices.Contains(synchronizingFunctions, f) && p.hasBlockedStream():
		return p.reportMisuse("%s may synchronize the device, while a stream waits for the host", symbols[f])
	case f <= cuIpcCloseMemHandle:
		return p.callMemoryAPI(a, gpu)
	case f < cuStreamCreate:
		return p.callVirtualAPI(a, gpu)
	}
	return p.callStreamAPI(a, gpu)
}

// faultKernel simulates an illegal access by a kernel of the user.
func (p *process) faultKernel() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.stickyError = errorIllegalAddress
	// Its imports cannot be closed, and no work accesses them any more.
	for _, mapped := range p.mappings {
		if mapped.owner != p {
			mapped.importers--
		}
	}
}

// resetContexts frees what the contexts have.
func (p *process) resetContexts() {
	for _, t := range p.objects {
		if t.pinned != nil {
			requireNoError(unix.Munmap(t.pinned))
		}
	}
	maps.DeleteFunc(p.objects, func(handle uintptr, _ *resource) bool { return handle != 0 })
	p.mappings, p.stickyError = nil, success
}

func (p *process) describeError(a arguments) result {
	text, known := resultNames[result(a.get("error"))]
	if !known {
		a.set("pStr", 0)
		return errorValue
	}
	if a.f == cuGetErrorString {
		text = "it failed"
	}
	p.texts = append(p.texts, append([]byte(text), 0))
	a.set("pStr", addressOf(&p.texts[len(p.texts)-1][0]))
	return success
}

// callContextAPI implements the device and context functions. A device's handle differs from its ordinal.
func (p *process) callContextAPI(a arguments) result {
	const handleBase = 40
	gpu, thread := 0, unix.Gettid()
	if a.index("dev") >= 0 {
		gpu = int(a.get("dev")) - handleBase
		if gpu < 0 || gpu >= p.gpus {
			return errorDevice
		}
	}
	switch a.f {
	case cuDeviceGetCount:
		a.set("count", uintptr(p.gpus))
	case cuDeviceGet:
		a.set("device", a.get("ordinal")+handleBase)
	case cuDeviceGetName:
		copy(bytesAt(a.get("name"), int(a.get("len"))), fmt.Sprintf("Fake GPU %d\x00", gpu))
	case cuDeviceGetPCIBusID:
		copy(bytesAt(a.get("pciBusId"), int(a.get("len"))), fmt.Sprintf("0000:%02X:00.0\x00", 0x3a+gpu))
	case cuDeviceTotalMem:
		a.set("bytes", uintptr(p.capacity))
	case cuDevicePrimaryCtxRetain:
		p.retained[gpu]++
		a.set("pctx", uintptr(contextBase+gpu))
	case cuDevicePrimaryCtxRelease:
		p.retained[gpu]--
		if p.retained[gpu] == 0 {
			delete(p.retained, gpu)
		}
		if len(p.retained) == 0 && p.stickyError != success {
			p.resetContexts()
		}
	case cuCtxPushCurrent:
		gpu = int(a.get("ctx")) - contextBase
		if p.retained[gpu] <= 0 {
			return p.reportMisuse("a context that is not retained is made current")
		}
		p.current[thread] = append(p.current[thread], gpu)
	case cuCtxPopCurrent:
		last := len(p.current[thread]) - 1
		if last < 0 {
			return p.reportMisuse("a thread pops a context that it does not have")
		}
		a.set("pctx", uintptr(contextBase+p.current[thread][last]))
		p.current[thread] = p.current[thread][:last]
		if last == 0 {
			delete(p.current, thread)
		}
	}
	return success
}
