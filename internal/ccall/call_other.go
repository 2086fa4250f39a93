//go:build !amd64 && !arm64

package ccall

import "github.com/ebitengine/purego"

func callC(_, function, a, b, c, d, e, f uintptr) int32 {
	result, _, _ := purego.SyscallN(function, a, b, c, d, e, f)
	return int32(result)
}
