// Package raw views slices as plain memory. Elements must hold no pointers.
package raw

import (
	"runtime"
	"runtime/debug"
	"unsafe"
)

// Bytes returns the memory of s.
func Bytes[T any](s []T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(s))), len(s)*int(unsafe.Sizeof(s[0])))
}

// Elements is the inverse of Bytes. b may have any alignment, since amd64 and
// arm64 allow unaligned loads and stores.
func Elements[T any](b []byte) []T {
	return unsafe.Slice((*T)(unsafe.Pointer(unsafe.SliceData(b))), uintptr(len(b))/unsafe.Sizeof(*new(T)))
}

// Address returns the address of b's first byte.
func Address(b []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(b))) }

// MayFault reports whether b lies outside the memory that Go manages. Such memory can be a
// read-only mapping or a truncated file, and an access to it can then raise SIGSEGV or SIGBUS.
func MayFault(b []byte) (foreign bool) {
	if len(b) == 0 {
		return false
	}
	// AddCleanup panics on a pointer that Go did not allocate. A test checks that.
	defer func() { foreign = recover() != nil }()
	runtime.AddCleanup(&b[0], func(struct{}) {}, struct{}{}).Stop()
	return false
}

// CatchFault calls access, and reports whether a memory fault ended it.
func CatchFault(access func()) (faulted bool) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		p := recover()
		_, faulted = p.(interface{ Addr() uintptr })
		if p != nil && !faulted {
			panic(p)
		}
	}()
	access()
	return false
}
