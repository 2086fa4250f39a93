package ccall

import (
	"bytes"
	"io"
	"runtime"
	"runtime/pprof"
	"testing"

	"github.com/ebitengine/purego"

	"github.com/weft/weft/internal/raw"
)

// The collector's and the profiler's signals arrive while C code runs on a stack that the runtime does not know.
func TestCallSurvivesSignals(t *testing.T) {
	compare, err := purego.Dlsym(purego.RTLD_DEFAULT, "memcmp")
	if err == nil {
		err = pprof.StartCPUProfile(io.Discard)
	}
	if err != nil {
		t.Fatal(err)
	}
	defer pprof.StopCPUProfile()
	collected := make(chan struct{})
	go func() {
		defer close(collected)
		for range 20 {
			runtime.GC()
		}
	}()
	const size = 1 << 20
	stack, low := newTestStack(t), make([]byte, size)
	high := append(bytes.Clone(low[1:]), 1)
	first, second := raw.Address(low), raw.Address(high)
	for calls, done := 0, false; !done || calls < 200; calls++ {
		if stack.Call(compare, first, second, size) >= 0 || stack.Call(compare, first, second, size-1) != 0 {
			t.Fatal("memcmp returned the wrong result")
		}
		select {
		case <-collected:
			done = true
		default:
		}
	}
	runtime.KeepAlive([][]byte{low, high})
}

func newTestStack(t *testing.T) *Stack {
	stack, err := NewStack()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = stack.Close() })
	return &stack
}

// On amd64 snprintf saves the vector registers unless AL is zero, which is harmless.
func TestCall6PassesEveryArgument(t *testing.T) {
	format, err := purego.Dlsym(purego.RTLD_DEFAULT, "snprintf")
	if err != nil {
		t.Fatal(err)
	}
	text, pattern := make([]byte, 1<<20), append(make([]byte, 0, 1<<20), "%d %d %d\x00"...) // too long for the stack
	length := newTestStack(t).Call6(format, raw.Address(text), 16, raw.Address(pattern), 4, 5, 6)
	if got := string(text[:length]); got != "4 5 6" {
		t.Errorf("got %q, expected the last three arguments", got)
	}
	runtime.KeepAlive(pattern)
}
