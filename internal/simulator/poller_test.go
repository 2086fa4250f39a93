//go:build !race

package simulator

import (
	"context"
	"slices"
	"time"

	"github.com/weft/weft/internal/poller"
)

// scheduler is a rank's engine.Scheduler.
type scheduler struct {
	*rank
	watched              []watch
	wakeupEnabled, woken bool
}

type watch struct {
	*simulatedLink
	mode poller.Mode
}

func (w watch) hasEvent() bool {
	if w.capabilities.SameHost {
		return w.doorbellPending || w.in.eof
	}
	return w.in.arrived > 0 || w.in.eof || w.mode == poller.OnceReadableOrWritable && !w.isFull()
}

func (s *scheduler) Watch(fd int, mode poller.Mode) error {
	s.Unwatch(fd)
	s.watched = append(s.watched, watch{s.links[fd], mode})
	return nil
}

func (s *scheduler) Unwatch(fd int) {
	s.watched = slices.DeleteFunc(s.watched, func(w watch) bool { return w.capabilities.Descriptor == fd })
}

func (s *scheduler) Ready() (fds []int) {
	s.watched = slices.DeleteFunc(s.watched, func(w watch) bool {
		if !w.hasEvent() {
			return false
		}
		fds = append(fds, w.capabilities.Descriptor)
		return w.mode != poller.WhileReadable
	})
	return fds
}

func (s *scheduler) isSignaled() bool {
	return s.wakeupEnabled && slices.ContainsFunc(s.watched, watch.hasEvent)
}

func (s *scheduler) Sleep(timeout time.Duration) (early bool) {
	g := &yieldPoint{rank: s.rank, ready: func() bool { return s.woken || s.isSignaled() }}
	if timeout != poller.Forever {
		g.deadline = time.Now().Add(timeout)
	}
	s.w.park(g)
	if !s.woken && s.isSignaled() {
		s.wakeupEnabled = false
		return true
	}
	early, s.woken = s.woken, false
	return early
}

func (s *scheduler) Resume(ctx context.Context) {
	s.w.park(&yieldPoint{rank: s.rank, id: ctx.Value(taskID{}).(int)})
}

func (s *scheduler) AddWakeupSource(int) {}
func (s *scheduler) EnableWakeup()       { s.wakeupEnabled = true }
func (s *scheduler) Wake()               { s.woken = true }
func (s *scheduler) Close() error        { return nil }
