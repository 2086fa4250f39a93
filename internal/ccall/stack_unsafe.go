// Package ccall calls the data-path functions of C libraries directly, on a private stack and without cgo.
//
// The scheduler is not notified, which saves most of the cost of a foreign call. That is sound
// only for a function that never waits and never calls back into Go. Others go through purego.
package ccall

import (
	"errors"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/weft/weft/internal/raw"
)

// stackSize is the address space for a library's calls. Only the pages that they touch cost memory.
const stackSize = 256 << 10

// Stack is the stack of one C call at a time. Its lowest page is a guard.
type Stack struct {
	memory []byte
	top    uintptr
}

// NewStack returns a stack that Close must free.
func NewStack() (Stack, error) {
	memory, err := unix.Mmap(-1, 0, stackSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	if err != nil {
		return Stack{}, os.NewSyscallError("mmap", err)
	}
	if err := unix.Mprotect(memory[:os.Getpagesize()], unix.PROT_NONE); err != nil {
		return Stack{}, errors.Join(os.NewSyscallError("mprotect", err), unix.Munmap(memory))
	}
	return Stack{memory, raw.Address(memory) + stackSize}, nil
}

// Close frees the stack. It does nothing to the zero Stack.
func (s *Stack) Close() error {
	if s.memory == nil {
		return nil
	}
	return unix.Munmap(s.memory)
}

// Call calls a function with up to three integer arguments. A pointer among them must not be to a goroutine's stack.
func (s *Stack) Call(function, a, b, c uintptr) int32 {
	return callC(s.top, function, a, b, c, 0, 0, 0)
}

// Call6 is Call with up to six arguments.
func (s *Stack) Call6(function, a, b, c, d, e, f uintptr) int32 {
	return callC(s.top, function, a, b, c, d, e, f)
}

// PointerTo returns the C object at an address.
func PointerTo[T any](address uintptr) *T { return *(**T)(unsafe.Pointer(&address)) }
