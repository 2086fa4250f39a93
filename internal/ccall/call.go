//go:build amd64 || arm64

package ccall

// callC calls a C function on the stack that ends at top.
// The goroutine cannot be preempted meanwhile, because this is not a safe point.
func callC(top, function, a, b, c, d, e, f uintptr) int32
