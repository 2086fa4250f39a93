package raw

import (
	"syscall"
	"testing"
)

var staticBytes [64]byte

func TestOnlyMemoryOutsideGoMayFault(t *testing.T) {
	mapping, err := syscall.Mmap(-1, 0, 4096, syscall.PROT_READ, syscall.MAP_PRIVATE|syscall.MAP_ANON)
	if err != nil {
		t.Fatal(err)
	}
	defer syscall.Munmap(mapping) //nolint:errcheck // The test has ended.
	if !MayFault(mapping[1:]) || MayFault(make([]byte, 1<<20)[5:]) || MayFault(make([]byte, 1)) || MayFault(staticBytes[:]) || MayFault(nil) {
		t.Error("MayFault does not distinguish a mapping from Go's memory")
	}
	if !CatchFault(func() { mapping[0] = 1 }) || CatchFault(func() { staticBytes[0] = mapping[0] }) {
		t.Error("CatchFault does not distinguish a write to a read-only mapping from a read")
	}
}
