package cuda

import (
	"crypto/rand"
	"errors"
	"fmt"
	"reflect"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"unsafe"

	"github.com/ebitengine/purego"
	"golang.org/x/sys/unix"

	"github.com/weft/weft"
	"github.com/weft/weft/internal/device"
)

// systemLibrary is loaded once and never unloaded, since the driver's state is that of the process.
var systemLibrary = sync.OnceValues(func() (*library, error) {
	entry, err := loadDriver("libcuda.so.1")
	if err != nil {
		return nil, err
	}
	return newLibrary(entry)
})

// dispatcher calls a driver function. It is this package's only interface to the driver.
type dispatcher func(f function, args []uintptr) result

func loadDriver(name string) (dispatcher, error) {
	handle, err := purego.Dlopen(name, purego.RTLD_NOW|purego.RTLD_LOCAL)
	if err != nil {
		return nil, unsupportedError{fmt.Errorf("cannot load the CUDA driver, which comes with NVIDIA's GPU driver: %w", err)}
	}
	addresses := make([]uintptr, len(symbols))
	for f, symbol := range symbols {
		addresses[f], err = purego.Dlsym(handle, symbol)
		if err != nil && !slices.Contains(optionalFunctions, function(f)) {
			return nil, unsupportedError{fmt.Errorf("the CUDA driver is too old: %w", err)}
		}
	}
	// A 64-byte struct is passed on the stack on amd64, and by pointer on arm64.
	var openHandle func(address uintptr, handle ipcHandle, flags uint32) uint32
	purego.RegisterFunc(&openHandle, addresses[cuIpcOpenMemHandle])
	return func(f function, args []uintptr) result {
		if addresses[f] == 0 {
			return errorNotSupported
		}
		if f == cuIpcOpenMemHandle {
			return result(openHandle(args[0], *pointerAt[ipcHandle](args[1]), uint32(args[2])))
		}
		r, _, _ := purego.SyscallN(addresses[f], args...)
		return result(r)
	}, nil
}

// library is the loaded and initialized driver.
type library struct {
	dispatch dispatcher
	// deviceCount is the number of GPUs.
	deviceCount int
	// secret is the MAC key that distinguishes this process's handles from others.
	secret string
	// contexts has the primary context of each GPU, which is valid while the GPU is open.
	contexts    []atomic.Uintptr
	poolImports poolImports
	gate        *device.Gate
}

func newLibrary(dispatch dispatcher) (*library, error) {
	l := &library{dispatch: dispatch, secret: rand.Text(), gate: device.NewGate()}
	l.poolImports.byHandle = map[uintptr]*importedPool{}
	var count int32
	err := l.call(cuInit, 0)
	if err == nil {
		err = l.call(cuDeviceGetCount, &count)
	}
	l.deviceCount, l.contexts = int(count), make([]atomic.Uintptr, count)
	if err == nil && l.deviceCount == 0 {
		err = errors.New("the device count is 0")
	}
	if err != nil {
		return nil, unsupportedError{fmt.Errorf("the CUDA driver has no GPU to use: %w", err)}
	}
	return l, nil
}

// call calls a function with integers and pointers.
func (l *library) call(f function, args ...any) error { return l.toError(f, l.callRaw(f, args...)) }

func (l *library) callRaw(f function, args ...any) result {
	var pinner runtime.Pinner
	defer pinner.Unpin()
	words := make([]uintptr, len(args))
	for i, arg := range args {
		switch v := reflect.ValueOf(arg); {
		case v.CanInt():
			words[i] = uintptr(v.Int())
		case v.CanUint():
			words[i] = uintptr(v.Uint())
		default:
			pinner.Pin(arg)
			words[i] = v.Pointer()
		}
	}
	return l.dispatch(f, words)
}

// callNoAlloc is call with no allocation. The caller keeps args, and all that they point to, on the heap.
func (l *library) callNoAlloc(f function, args []uintptr) error {
	return l.toError(f, l.dispatch(f, args))
}

func (l *library) toError(f function, r result) error {
	if r == success {
		return nil
	}
	var name, text *byte
	if l.callRaw(cuGetErrorName, r, &name) != success || l.callRaw(cuGetErrorString, r, &text) != success {
		return &driverError{symbols[f], r, fmt.Sprint("error ", r)}
	}
	return &driverError{symbols[f], r, fmt.Sprintf("%s (%s)", unix.BytePtrToString(text), unix.BytePtrToString(name))}
}

func (l *library) getDeviceHandle(index int) (handle int32, err error) {
	if index < 0 || index >= l.deviceCount {
		return 0, fmt.Errorf("%w: there is no GPU %d, as this process has %d", weft.ErrInvalid, index, l.deviceCount)
	}
	err = l.call(cuDeviceGet, &handle, index)
	return handle, err
}

// driverError is a failure of one function.
type driverError struct {
	symbol string
	result result
	text   string
}

func (e *driverError) Error() string { return e.symbol + ": " + e.text }

func (e *driverError) Is(target error) bool {
	return e.result == errorOutOfMemory && target == syscall.ENOMEM || e.result == errorNotSupported && target == errors.ErrUnsupported
}

func isDriverError(err error, r result) bool {
	e, ok := errors.AsType[*driverError](err)
	return ok && e.result == r
}

// unsupportedError says why this host has no usable GPU.
type unsupportedError struct{ error }

func (u unsupportedError) Unwrap() []error { return []error{u.error, errors.ErrUnsupported} }

// pointerAt returns the object at an address that does not move.
func pointerAt[T any](address uintptr) *T { return *(**T)(unsafe.Pointer(&address)) }

// addressOf returns the address of an object that the caller keeps on the heap.
func addressOf[T any](object *T) uintptr { return uintptr(unsafe.Pointer(object)) }

func bytesAt(address uintptr, size int) []byte { return unsafe.Slice(pointerAt[byte](address), size) }
