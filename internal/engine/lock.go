package engine

import (
	"sync"
	"sync/atomic"

	"github.com/weft/weft/internal/backoff"
	"github.com/weft/weft/internal/cacheline"
	"github.com/weft/weft/internal/ordered"
)

// lock is a mutex that costs one atomic instruction where sync.Mutex costs two.
// Unlocking wakes nobody, so one contender at a time polls and the rest queue.
type lock struct {
	held uint64
	// contended is set by the polling contender. Others then queue behind it.
	contended uint64
	// queue has an element while there is a polling contender. A sync.Mutex with old waiters yields to the next when it is unlocked,
	// which would happen with this lock held: 1,000 senders then take turns at 30 µs each.
	queue     chan struct{}
	queueOnce sync.Once
}

func (l *lock) tryLock() bool {
	return atomic.LoadUint64(&l.contended) == 0 && atomic.SwapUint64(&l.held, 1) == 0
}

func (l *lock) lock() {
	if atomic.LoadUint64(&l.contended) != 0 || atomic.SwapUint64(&l.held, 1) != 0 {
		l.contend()
	}
}

func (l *lock) unlock() { ordered.StoreRelease(&l.held, 0) }

func (l *lock) isContended() bool { return atomic.LoadUint64(&l.contended) != 0 }

func (l *lock) isHeld() bool { return atomic.LoadUint64(&l.held) != 0 }

// pause releases the lock for a moment. A holder that spins calls it between polls.
func (l *lock) pause() {
	l.unlock()
	cacheline.Pause()
	l.lock()
}

// yieldIfContended lets a contender take the lock. A holder that loops calls it often.
func (l *lock) yieldIfContended() {
	if l.isContended() {
		l.unlock()
		l.contend()
	}
}

func (l *lock) contend() {
	l.queueOnce.Do(func() { l.queue = make(chan struct{}, 1) })
	l.queue <- struct{}{}
	atomic.StoreUint64(&l.contended, 1)
	for attempt := 0; atomic.LoadUint64(&l.held) != 0 || atomic.SwapUint64(&l.held, 1) != 0; attempt++ {
		backoff.WaitForLock(attempt)
	}
	ordered.StoreRelease(&l.contended, 0)
	<-l.queue
}
