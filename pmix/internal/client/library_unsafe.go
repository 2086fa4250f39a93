package client

import (
	"bytes"
	"fmt"
	"runtime"
	"unsafe"

	"github.com/ebitengine/purego"
	"golang.org/x/sys/unix"

	"github.com/weft/weft/internal/ccall"
	"github.com/weft/weft/internal/raw"
)

// Constants of pmix_common.h.
const (
	maxNamespaceLength, maxKeyLength = 255, 511

	typeBool, typeUint16, typeUint32, typeByteObject = 1, 13, 14, 27

	scopeGlobal  = 3
	wildcardRank = 1<<32 - 2

	keyJobSize, keyLocalSize, keyLocalRank = "pmix.job.size", "pmix.local.size", "pmix.lrank"
	keyCollectData                         = "pmix.collect"
)

// library is a loaded libpmix, which is never unloaded. Any of its calls may block on the server.
type library struct {
	initialize, finalize, put, commit, fence, get, errorString, free uintptr
	// self is set by connect.
	self cProcess
}

// loadLibrary loads the library with a name or a path.
func loadLibrary(name string) (*library, error) {
	defer ccall.PreserveSignalHandlers()()
	l := new(library)
	// Where its plugins are separate files, they may rely on its symbols being global.
	err := ccall.Load("libpmix", name, purego.RTLD_GLOBAL, map[string]*uintptr{
		"PMIx_Init": &l.initialize, "PMIx_Finalize": &l.finalize, "PMIx_Put": &l.put, "PMIx_Commit": &l.commit,
		"PMIx_Fence": &l.fence, "PMIx_Get": &l.get, "PMIx_Error_string": &l.errorString,
	})
	if err != nil {
		return nil, fmt.Errorf("%w (LD_LIBRARY_PATH can name the directory of libpmix)", err)
	}
	// Not every version has a function that frees a value.
	l.free, err = purego.Dlsym(purego.RTLD_DEFAULT, "free")
	return l, err
}

// call calls a function that returns a pmix_status_t. name is that of the function, for the error.
//
//go:uintptrescapes
func (l *library) call(name string, function uintptr, args ...uintptr) error {
	status, _, _ := purego.SyscallN(function, args...)
	if int32(status) == 0 {
		return nil
	}
	text, _, _ := purego.SyscallN(l.errorString, status)
	return fmt.Errorf("%s: %s (%d)", name, unix.BytePtrToString(ccall.PointerTo[byte](text)), int32(status))
}

// toCKey returns key in an array of the size that the prototypes declare.
func toCKey(key string) *[maxKeyLength + 1]byte {
	cKey := new([maxKeyLength + 1]byte)
	copy(cKey[:maxKeyLength], key)
	return cKey
}

func (l *library) connect() error {
	defer ccall.PreserveSignalHandlers()()
	return l.call("PMIx_Init", l.initialize, uintptr(unsafe.Pointer(&l.self)), 0, 0)
}

func (l *library) disconnect() error {
	defer ccall.PreserveSignalHandlers()()
	return l.call("PMIx_Finalize", l.finalize, 0, 0)
}

func (l *library) putBytes(key string, data []byte) error {
	var pinner runtime.Pinner
	defer pinner.Unpin()
	pinner.Pin(unsafe.SliceData(data))
	value := &cValue{dataType: typeByteObject, data: raw.Address(data), size: uintptr(len(data))}
	return l.call("PMIx_Put", l.put, scopeGlobal, uintptr(unsafe.Pointer(toCKey(key))), uintptr(unsafe.Pointer(value)))
}

// commitAndFence waits for all ranks. It collects their values on every host, so that no get waits for another host.
func (l *library) commitAndFence() error {
	if err := l.call("PMIx_Commit", l.commit); err != nil {
		return err
	}
	collect := &cInfo{key: *toCKey(keyCollectData), value: cValue{dataType: typeBool}}
	*(*bool)(unsafe.Pointer(&collect.value.data)) = true
	return l.call("PMIx_Fence", l.fence, 0, 0, uintptr(unsafe.Pointer(collect)), 1)
}

// readValue passes the value that rank has under key to read, and then frees it.
func (l *library) readValue(rank uint32, key string, dataType uint16, read func(*cValue)) error {
	process, address := &cProcess{namespace: l.self.namespace, rank: rank}, new(uintptr)
	err := l.call("PMIx_Get", l.get,
		uintptr(unsafe.Pointer(process)), uintptr(unsafe.Pointer(toCKey(key))), 0, 0, uintptr(unsafe.Pointer(address)))
	if err != nil {
		return err
	}
	defer purego.SyscallN(l.free, *address)
	value := ccall.PointerTo[cValue](*address)
	if value.dataType != dataType {
		return fmt.Errorf("PMIx_Get: %s has type %d, expected %d", key, value.dataType, dataType)
	}
	read(value)
	return nil
}

func (l *library) getBytes(rank uint32, key string) (data []byte, err error) {
	err = l.readValue(rank, key, typeByteObject, func(value *cValue) {
		data = bytes.Clone(unsafe.Slice(ccall.PointerTo[byte](value.data), value.size))
		purego.SyscallN(l.free, value.data)
	})
	return data, err
}

// getNumber returns a value of dataType, which T must match.
func getNumber[T uint16 | uint32](l *library, rank uint32, key string, dataType uint16) (number int, err error) {
	err = l.readValue(rank, key, dataType, func(value *cValue) { number = int(*(*T)(unsafe.Pointer(&value.data))) })
	return number, err
}
