package backoff

import (
	"runtime"
	"time"
)

// YieldThread lets another thread have the CPU.
func YieldThread() { runtime.Gosched() }

// sleepThread only yields, since macOS has no raw system calls.
func sleepThread(time.Duration) { YieldThread() }
