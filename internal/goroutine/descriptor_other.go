//go:build !amd64 && !arm64

package goroutine

func loadDescriptorWord(uintptr) uint64 { return 0 }
