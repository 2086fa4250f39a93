package backoff

import (
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// YieldThread lets another thread have the CPU.
func YieldThread() { unix.RawSyscallNoError(unix.SYS_SCHED_YIELD, 0, 0, 0) }

// sleepThread blocks the thread without telling the Go scheduler, so the caller keeps its P. A signal ends it early.
func sleepThread(duration time.Duration) {
	timeout := unix.NsecToTimespec(int64(duration))
	_, _, _ = unix.RawSyscall(unix.SYS_NANOSLEEP, uintptr(unsafe.Pointer(&timeout)), 0, 0)
}
