package transporttest

import (
	"errors"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/weft/weft/internal/transport"
)

// SendLock is a transport.Owner.
type SendLock struct{ sync.Mutex }

// TryLockSend implements transport.Owner.
func (l *SendLock) TryLockSend() bool { return l.TryLock() }

// UnlockSend implements transport.Owner.
func (l *SendLock) UnlockSend() { l.Unlock() }

// RunHalves runs both halves of both ends of a new link at once, each on its own goroutine.
func RunHalves(t *testing.T, a, b transport.Link) {
	const frameCount = 2000
	results := make(chan error)
	locks := [2]SendLock{}
	requireNoError(t, errors.Join(a.SetOwner(&locks[0]), b.SetOwner(&locks[1])))
	// An end that has received all its frames must still read acknowledgments.
	var hasReceived [2]atomic.Bool
	for seed, direction := range [][2]transport.Link{{a, b}, {b, a}} {
		from, to := direction[0], direction[1]
		chunk := from.Capabilities().MaxChunkSize
		poll := func() bool { return hasReceived[seed].Load() && from.Receive() }
		go func() {
			results <- sendFrames(from, &locks[seed], newFrameGenerator(uint64(seed), chunk), frameCount, poll)
		}()
		go func() {
			err := receiveFrames(to, newFrameGenerator(uint64(seed), chunk), frameCount)
			hasReceived[1-seed].Store(true)
			results <- err
		}()
	}
	requireNoError(t, errors.Join(<-results, <-results, <-results, <-results))
}

// sendFrames calls poll, which may use the receive half, while the link would block.
func sendFrames(l transport.Link, lock *SendLock, frames *frameGenerator, count int, poll func() bool) (err error) {
	retry := func(attempt func() bool) error {
		return waitUntil(func() bool {
			lock.Lock()
			succeeded := attempt()
			lock.Unlock()
			if !succeeded {
				poll()
			}
			return succeeded
		})
	}
	for i := 0; i < count && err == nil; i++ {
		h, body := frames.nextFrame()
		err = retry(func() bool { return l.Send(h, body) != transport.WouldBlock })
	}
	return errors.Join(err, retry(l.Flush))
}

// receiveFrames waits for every second frame with Receive, and calls Fill for two frames in three.
func receiveFrames(l transport.Link, frames *frameGenerator, count int) (err error) {
	for i := 0; i < count && err == nil; i++ {
		if i%2 == 0 {
			err = waitUntil(l.Receive)
		}
		h, body := frames.nextFrame()
		err = errors.Join(err, expectFrame(l, h, body, i%3 > 0))
	}
	return err
}
