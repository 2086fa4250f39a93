package memory

import (
	"errors"
	"sync"
	"sync/atomic"
	"syscall"
)

// FallbackLog reports each switch to a slower path. It is safe for concurrent use.
type FallbackLog struct {
	// Warn writes a record, as slog.Logger.Warn does.
	Warn func(message string, args ...any)

	counts sync.Map // an *atomic.Int64 for each fallbackKind
}

// fallbackKind separates causes, so that a frequent one does not hide another.
type fallbackKind struct {
	message        string
	errno          syscall.Errno
	atMappingLimit bool
}

// Report logs the 1st, 10th, 100th, ... fallback of each kind. The caller must hold no lock.
func (l *FallbackLog) Report(message string, cause error, args ...any) {
	errno, _ := errors.AsType[syscall.Errno](cause)
	counter, _ := l.counts.LoadOrStore(fallbackKind{message, errno, errors.Is(cause, errMappingLimit)}, new(atomic.Int64))
	count := int(counter.(*atomic.Int64).Add(1))
	powerOfTen := 1
	for powerOfTen < count {
		powerOfTen *= 10
	}
	if count == powerOfTen {
		l.Warn(message, append(args, "cause", cause, "count", count)...)
	}
}
