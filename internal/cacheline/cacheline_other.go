//go:build !amd64 || race

package cacheline

// Pause tells the CPU that this is a spin, where that has been found to help.
func Pause() {}

// PrefetchForWrite starts to fetch the lines of b for writing, where that has been found to help.
func PrefetchForWrite([]byte) {}

// Prefetch starts to fetch the lines of b for reading, where that has been found to help.
func Prefetch([]byte) {}

// Copy is copy for a destination that another core has read.
func Copy(dst, src []byte) { copy(dst, src) }

// CopyNonTemporal is copy, with non-temporal stores where that has been found to help.
func CopyNonTemporal(dst, src []byte) { copy(dst, src) }
