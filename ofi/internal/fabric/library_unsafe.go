// Package fabric binds the part of libfabric that weft uses, at run time and without cgo.
//
// Control-path calls may block, and go through purego. Data-path calls never block, and go through package ccall.
package fabric

import (
	"errors"
	"fmt"
	"unsafe"

	"github.com/ebitengine/purego"
	"golang.org/x/sys/unix"

	"github.com/weft/weft/internal/ccall"
)

// SystemLibrary is the name under which the dynamic linker finds libfabric.
const SystemLibrary = "libfabric.so.1"

// environmentDefaults are set for C code alone, unless the user has set them. Go's copy of the environment, which child
// processes inherit, does not change.
var environmentDefaults = map[string]string{
	// The registration cache watches libc's munmap, which Go does not call, so its entries would become stale.
	"FI_MR_CACHE_MAX_COUNT": "0",
	// Otherwise verbs;ofi_rxm of libfabric 2.6 crashes if a connection closes while a message from it is in the queue.
	"FI_OFI_RXM_USE_SRX": "1",
	// Within a host efa would use the provider shm, which has no wait object, and whose peers can write after an endpoint closes.
	"FI_EFA_ENABLE_SHM_TRANSFER": "0",
	// The libraries of the providers psm and psm2 would install signal handlers as they are loaded.
	"IPATH_NO_BACKTRACE": "1",
	"HFI_NO_BACKTRACE":   "1",
}

// Library is a loaded libfabric. It is never unloaded, since its providers cannot be.
type Library struct{ version, dupInfo, getInfo, freeInfo, fabric, strError uintptr }

func (l *Library) getVersion() uint32 { return uint32(call(l.version)) }

// Load loads the library with a name or a path.
func Load(name string) (*Library, error) {
	defer ccall.PreserveSignalHandlers()()
	if err := setEnvironmentDefaults(); err != nil {
		return nil, err
	}
	l := new(Library)
	err := ccall.Load("libfabric", name, purego.RTLD_LOCAL, map[string]*uintptr{
		"fi_version": &l.version, "fi_dupinfo": &l.dupInfo, "fi_getinfo": &l.getInfo,
		"fi_freeinfo": &l.freeInfo, "fi_fabric": &l.fabric, "fi_strerror": &l.strError,
	})
	if err != nil {
		return nil, err
	}
	if version := l.getVersion(); version < apiVersion {
		return nil, fmt.Errorf("%s is libfabric %d.%d, and weft needs 1.17 or later", name, version>>16, uint16(version))
	}
	return l, nil
}

func setEnvironmentDefaults() error {
	setenv, err := purego.Dlsym(purego.RTLD_DEFAULT, "setenv")
	if err != nil {
		return err
	}
	for name, value := range environmentDefaults {
		const keepExisting = 0
		call(setenv, uintptr(toCString(name)), uintptr(toCString(value)), keepExisting)
	}
	return nil
}

func toCString(text string) unsafe.Pointer { return unsafe.Pointer(&append([]byte(text), 0)[0]) }

//go:uintptrescapes
func call(function uintptr, args ...uintptr) uintptr {
	result, _, _ := purego.SyscallN(function, args...)
	return result
}

// callForStatus calls a function that returns a Status. name is that of the API call, for the error.
//
//go:uintptrescapes
func (l *Library) callForStatus(name string, function uintptr, args ...uintptr) error {
	return l.NewError(name, Status(call(function, args...)))
}

// Error is a call or an operation that has failed.
type Error struct {
	operation, text string
	status          Status
}

func (e Error) Error() string { return e.operation + ": " + e.text }

// NewError returns the Error of an operation, or nil if status is not negative.
func (l *Library) NewError(operation string, status Status) error {
	if status >= OK {
		return nil
	}
	return Error{operation, unix.BytePtrToString(ccall.PointerTo[byte](call(l.strError, uintptr(-status)))), status}
}

func hasStatus(err error, status Status) bool {
	failure, ok := errors.AsType[Error](err)
	return ok && failure.status == status
}

func getObjectOps(object uintptr) *cObjectOps { return ccall.PointerTo[cObject](object).ops }

// closeObject closes *object, unless it is null, and sets it to null if that succeeds.
func (l *Library) closeObject(object *uintptr) error {
	if *object == 0 {
		return nil
	}
	err := l.callForStatus("fi_close", getObjectOps(*object).close, *object)
	if err == nil {
		*object = 0
	}
	return err
}
