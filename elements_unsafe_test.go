package weft

import (
	"reflect"
	"testing"
	"time"
	"unsafe"
)

func checkElementType[T any](t *testing.T, expected bool) {
	if isValidElement[T]() != expected {
		t.Errorf("isValidElement[%T] is %t", *new(T), !expected)
	}
	if kindOf[T]() != reflect.TypeFor[T]().Kind() {
		t.Errorf("kindOf[%T] is %v", *new(T), kindOf[T]())
	}
}

// This checks the assumed layout of the runtime's type descriptors.
func TestElementTypes(t *testing.T) {
	checkElementType[byte](t, true)
	checkElementType[complex128](t, true)
	checkElementType[uintptr](t, true)
	checkElementType[[1 << 16]struct{ A, B float32 }](t, true)
	checkElementType[struct {
		A int
		B [0]*int
	}](t, true)

	checkElementType[struct{}](t, false)
	checkElementType[*int](t, false)
	checkElementType[unsafe.Pointer](t, false)
	checkElementType[string](t, false)
	checkElementType[[]byte](t, false)
	checkElementType[map[int]int](t, false)
	checkElementType[chan int](t, false)
	checkElementType[func()](t, false)
	checkElementType[error](t, false)
	checkElementType[time.Time](t, false)
	checkElementType[struct {
		A [1 << 16]int
		B [2]string
	}](t, false)
}
