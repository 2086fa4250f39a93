package ccall

import (
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"
)

// signalAction is the kernel's struct sigaction: handler, flags, restorer and mask.
type signalAction [4]uint64

// signalsMu keeps one goroutine from saving the handlers that another has yet to remove. They belong to the process.
var signalsMu sync.Mutex

// PreserveSignalHandlers returns a function that undoes the changes to the handlers of the standard signals. C libraries install
// their own, some without SA_ONSTACK, with which a nil dereference kills the process and signal.Notify receives nothing.
func PreserveSignalHandlers() (restore func()) {
	signalsMu.Lock()
	var saved [32]signalAction
	for signal := 1; signal < len(saved); signal++ {
		saved[signal] = swapSignalAction(signal, nil)
	}
	return func() {
		defer signalsMu.Unlock()
		for signal := 1; signal < len(saved); signal++ {
			if swapSignalAction(signal, nil) != saved[signal] {
				swapSignalAction(signal, &saved[signal])
			}
		}
	}
}

// swapSignalAction returns the action of a signal, and replaces it unless action is nil. It fails only on bad arguments.
func swapSignalAction(signal int, action *signalAction) (previous signalAction) {
	const maskSize = 8
	_, _, _ = unix.RawSyscall6(unix.SYS_RT_SIGACTION,
		uintptr(signal), uintptr(unsafe.Pointer(action)), uintptr(unsafe.Pointer(&previous)), maskSize, 0, 0)
	return previous
}
