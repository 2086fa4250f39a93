package poller

import (
	"os"

	"golang.org/x/sys/unix"
)

// Set is a kqueue. Children do not inherit one.
type Set struct {
	fd     int
	events [maxEvents]unix.Kevent_t
	fds    [maxEvents]int
}

// NewSet returns an empty set.
func NewSet() (*Set, error) {
	fd, err := unix.Kqueue()
	return &Set{fd: fd}, os.NewSyscallError("kqueue", err)
}

func (s *Set) change(fd, filter, flags int) error {
	var change [1]unix.Kevent_t
	unix.SetKevent(&change[0], fd, filter, flags)
	_, err := unix.Kevent(s.fd, change[:], nil, nil)
	return os.NewSyscallError("kevent", err)
}

// Watch adds fd, or changes its mode.
func (s *Set) Watch(fd int, mode Mode) error {
	flags := unix.EV_ADD
	if mode != WhileReadable {
		flags |= unix.EV_ONESHOT
	}
	if err := s.change(fd, unix.EVFILT_READ, flags); err != nil || mode != OnceReadableOrWritable {
		return err
	}
	return s.change(fd, unix.EVFILT_WRITE, flags)
}

// Unwatch removes fd. Closing it is not enough while a child being started holds a copy.
func (s *Set) Unwatch(fd int) {
	// Either filter may be absent.
	_ = s.change(fd, unix.EVFILT_READ, unix.EV_DELETE)
	_ = s.change(fd, unix.EVFILT_WRITE, unix.EV_DELETE)
}

// Ready returns some of the descriptors that have events, in a slice valid until the next call.
func (s *Set) Ready() []int {
	n, err := unix.Kevent(s.fd, nil, s.events[:], &unix.Timespec{})
	if err != nil {
		return nil
	}
	for i := range n {
		s.fds[i] = int(s.events[i].Ident)
	}
	return s.fds[:n]
}
