package weft

import (
	"reflect"
	"unsafe"
)

// typeHeader and pointerType mirror the runtime's type descriptors. Reading them makes a check of
// T two loads, where reflect takes a call, and needs no cache. A test checks the assumed layout.
type typeHeader struct {
	_, pointerBytes uintptr
	_               [7]byte
	kind            uint8
	_               [3]uintptr
}

type pointerType struct {
	_       typeHeader
	element *typeHeader
}

func getElementType(pointer any) *typeHeader {
	return (*(**pointerType)(unsafe.Pointer(&pointer))).element
}

// isValidElement reports whether T can be an element: it has a size and holds no pointer.
func isValidElement[T any]() bool {
	return getElementType((*T)(nil)).pointerBytes == 0 && unsafe.Sizeof(*new(T)) != 0
}

func kindOf[T any]() reflect.Kind { return reflect.Kind(getElementType((*T)(nil)).kind & 31) }

func checkElement[T any]() error {
	switch {
	case isValidElement[T]():
		return nil
	case sizeOf[T]() == 0:
		return newInvalidError("the element type %v has no size", reflect.TypeFor[T]())
	}
	return newInvalidError("the element type %v contains pointers", reflect.TypeFor[T]())
}

func sizeOf[T any]() int { return int(unsafe.Sizeof(*new(T))) }

func alignOf[T any]() int { return int(unsafe.Alignof(*new(T))) }

func pointerTo(b []byte) unsafe.Pointer { return unsafe.Pointer(&b[0]) }

// markIfOnStack sets the first byte of the payload of m if m is in the caller's stack frame.
//
//go:noinline
func markIfOnStack(m *Message) {
	const maxDistance = 1024
	var local byte
	if uintptr(unsafe.Pointer(m))-uintptr(unsafe.Pointer(&local)) < maxDistance {
		m.Payload[0] = 1
	}
}
