//go:build amd64 || arm64

package goroutine

// loadDescriptorWord returns the word at offset in the runtime's descriptor of the calling goroutine.
func loadDescriptorWord(offset uintptr) uint64
