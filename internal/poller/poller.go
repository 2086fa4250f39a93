// Package poller watches descriptors for an engine: without blocking while it
// is busy, and through Go's network poller while it sleeps.
//
// The descriptors are in inner epoll sets (kqueues on macOS). Go's poller sees only an outer
// set, in which each inner one is registered as one-shot by EnableWakeup. Without the
// outer set, every event would wake a runtime thread that has nothing to do.
package poller

import (
	"errors"
	"os"
	"slices"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// Mode says which events of a descriptor are reported.
type Mode uint8

// The modes. All report errors and hang-ups.
const (
	WhileReadable Mode = iota
	OnceReadable
	OnceReadableOrWritable
)

// Forever makes Sleep wait with no timer.
const Forever time.Duration = -1

const maxEvents = 64

// Descriptor returns a descriptor that is readable while the set has events.
func (s *Set) Descriptor() int { return s.fd }

// Close frees the set.
func (s *Set) Close() error { return unix.Close(s.fd) }

// Poller is a Set that one goroutine can sleep on. Only EnableWakeup, Sleep and Wake may run concurrently with other methods.
type Poller struct {
	*Set
	outer     *Set
	outerFile *os.File
	outerConn syscall.RawConn
	// pollOuter is stored so that Sleep does not allocate a closure.
	pollOuter func(uintptr) bool
	// sources is copied on write.
	sources atomic.Pointer[[]*wakeupSource]
	woken   atomic.Bool
}

// wakeupSource is a descriptor of the outer set.
type wakeupSource struct {
	fd      int
	enabled atomic.Bool
}

// New returns an empty poller whose wakeup is disabled.
func New() (*Poller, error) {
	inner, err := NewSet()
	if err != nil {
		return nil, err
	}
	outer, err := NewSet()
	if err != nil {
		return nil, errors.Join(err, inner.Close())
	}
	// Go's poller accepts only non-blocking descriptors. A kqueue applies the flag
	// and then reports an error, so SetReadDeadline checks the outcome instead.
	_ = unix.SetNonblock(outer.fd, true)
	p := &Poller{Set: inner, outer: outer, outerFile: os.NewFile(uintptr(outer.fd), "poller")}
	p.sources.Store(&[]*wakeupSource{{fd: inner.fd}})
	p.pollOuter = p.consumeEvents
	p.outerConn, err = p.outerFile.SyscallConn()
	if err == nil {
		err = p.outerFile.SetReadDeadline(time.Time{})
	}
	if err != nil {
		return nil, errors.Join(err, p.Close())
	}
	return p, nil
}

// AddWakeupSource lets fd, such as that of another Set, end a Sleep after the next EnableWakeup. It must outlive the poller.
func (p *Poller) AddWakeupSource(fd int) {
	sources := append(slices.Clone(*p.sources.Load()), &wakeupSource{fd: fd})
	p.sources.Store(&sources)
}

// EnableWakeup lets the next event end a Sleep. That event disables the wakeup of its source again.
func (p *Poller) EnableWakeup() {
	for _, source := range *p.sources.Load() {
		if !source.enabled.Load() && !source.enabled.Swap(true) && p.outer.Watch(source.fd, OnceReadable) != nil {
			// The kernel is out of memory. The sleeping goroutine will retry.
			source.enabled.Store(false)
			p.Wake()
		}
	}
}

// consumeEvents reports whether any source has had an event.
func (p *Poller) consumeEvents(uintptr) bool {
	ready := p.outer.Ready()
	for _, source := range *p.sources.Load() {
		if slices.Contains(ready, source.fd) {
			source.enabled.Store(false)
		}
	}
	return len(ready) > 0
}

// Sleep waits for an event, Wake or the timeout, and reports whether it ended early.
func (p *Poller) Sleep(timeout time.Duration) bool {
	var deadline time.Time
	if timeout != Forever {
		deadline = time.Now().Add(timeout)
	}
	_ = p.outerFile.SetReadDeadline(deadline) // fails only after Close
	if !p.woken.Load() && p.outerConn.Read(p.pollOuter) == nil {
		return true
	}
	return p.woken.Swap(false)
}

// Wake ends the current or the next Sleep.
func (p *Poller) Wake() {
	p.woken.Store(true)
	_ = p.outerFile.SetReadDeadline(time.Unix(1, 0)) // fails only after Close
}

// Close frees the poller. Nothing may be using it.
func (p *Poller) Close() error { return errors.Join(p.outerFile.Close(), p.Set.Close()) }
