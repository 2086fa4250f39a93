// Package verbs binds the part of libibverbs that weft uses, at run time and without cgo.
//
// Control-path calls may block, and go through purego. Data-path calls
// never block, and bypass it; see CQ.
package verbs

import (
	"fmt"
	"os"
	"runtime"
	"syscall"
	"unsafe"

	"github.com/ebitengine/purego"
	"golang.org/x/sys/unix"

	"github.com/weft/weft/internal/ccall"
)

// SystemLibrary is the name under which the dynamic linker finds libibverbs.
const SystemLibrary = "libibverbs.so.1"

var functionNames = []string{
	"__errno_location",
	"ibv_get_device_list", "ibv_free_device_list", "ibv_open_device", "ibv_close_device",
	"ibv_query_device", "ibv_query_port", "ibv_query_pkey", "_ibv_query_gid_ex", "ibv_wc_status_str",
	"ibv_alloc_pd", "ibv_dealloc_pd", "ibv_reg_mr_iova2", "ibv_dereg_mr",
	"ibv_create_comp_channel", "ibv_destroy_comp_channel", "ibv_get_cq_event", "ibv_ack_cq_events",
	"ibv_create_cq", "ibv_destroy_cq", "ibv_create_srq", "ibv_destroy_srq",
	"ibv_create_qp", "ibv_modify_qp", "ibv_destroy_qp",
}

// registerDMABuf is optional.
const registerDMABuf = "ibv_reg_dmabuf_mr"

// library finds functions by name. It is never unloaded, since its providers cannot be.
type library map[string]uintptr

func loadLibrary(name string) (library, error) {
	handle, err := purego.Dlopen(name, purego.RTLD_NOW|purego.RTLD_LOCAL)
	if err != nil {
		return nil, fmt.Errorf("cannot load libibverbs, which comes with rdma-core: %w", err)
	}
	l := library{}
	for _, function := range functionNames {
		if l[function], err = purego.Dlsym(handle, function); err != nil {
			return nil, fmt.Errorf("libibverbs is older than rdma-core 32: %w", err)
		}
	}
	l[registerDMABuf], _ = purego.Dlsym(handle, registerDMABuf)
	return l, nil
}

// callForObject calls a function that returns an object, or else null with errno set.
//
//go:uintptrescapes
func (l library) callForObject(function string, args ...uintptr) (uintptr, error) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	errno := ccall.PointerTo[int32](l.call("__errno_location"))
	if object := l.call(function, args...); object != 0 {
		return object, nil
	}
	return 0, os.NewSyscallError(function, syscall.Errno(*errno))
}

// callForStatus calls a function that returns zero or an error number.
//
//go:uintptrescapes
func (l library) callForStatus(function string, args ...uintptr) error {
	return statusToError(function, int32(l.call(function, args...)))
}

func (l library) call(function string, args ...uintptr) uintptr {
	result, _, _ := purego.SyscallN(l[function], args...)
	return result
}

func statusToError(function string, result int32) error {
	if result == 0 {
		return nil
	}
	return os.NewSyscallError(function, syscall.Errno(max(result, -result)))
}

// AddressOf returns the address of memory that does not move, such as a Buffer's.
func AddressOf(bytes []byte) uint64 { return uint64(uintptr(unsafe.Pointer(unsafe.SliceData(bytes)))) }

// Describe returns the library's text for s.
func (d *Device) Describe(s Status) string {
	return unix.BytePtrToString(ccall.PointerTo[byte](d.library.call("ibv_wc_status_str", uintptr(s))))
}
