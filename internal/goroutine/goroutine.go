// Package goroutine identifies the calling goroutine, and pools goroutines. The engine uses an ID to report the failure
// of an operation that has no request to the goroutine that issued the operation.
package goroutine

import (
	"bytes"
	"runtime"
	"slices"
	"strconv"
)

// ID is the low 32 bits of the number that stack traces show. The runtime does not reuse that number.
type ID uint32

// idOffset is the offset of the number in the runtime's goroutine descriptor, or 0 if it was not found.
var idOffset = findIDOffset()

// Current returns the ID of the calling goroutine.
func Current() ID {
	if idOffset == 0 {
		return ID(parseStackTrace())
	}
	return ID(loadDescriptorWord(idOffset))
}

// findIDOffset searches for the offset, which changes between Go releases.
func findIDOffset() uintptr {
	const searchedBytes, probeCount = 256, 3
	var candidates []uintptr
	for offset := uintptr(8); offset < searchedBytes; offset += 8 {
		candidates = append(candidates, offset)
	}
	done := make(chan struct{})
	for range probeCount {
		go func() {
			id := parseStackTrace()
			candidates = slices.DeleteFunc(candidates, func(offset uintptr) bool { return loadDescriptorWord(offset) != id })
			done <- struct{}{}
		}()
		<-done
	}
	if len(candidates) != 1 {
		return 0
	}
	return candidates[0]
}

// parseStackTrace returns the goroutine's number from the line "goroutine 7 [running]:". It takes microseconds.
func parseStackTrace() uint64 {
	var buffer [32]byte
	fields := bytes.Fields(buffer[:runtime.Stack(buffer[:], false)])
	id, _ := strconv.ParseUint(string(fields[1]), 10, 64) // The test holds the format.
	return id
}
