package poller

import (
	"errors"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Set is an epoll instance.
type Set struct {
	fd     int
	events [maxEvents]unix.EpollEvent
	fds    [maxEvents]int
}

// NewSet returns an empty set.
func NewSet() (*Set, error) {
	fd, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	return &Set{fd: fd}, os.NewSyscallError("epoll_create1", err)
}

// Watch adds fd, or changes its mode.
func (s *Set) Watch(fd int, mode Mode) error {
	event := unix.EpollEvent{Events: unix.EPOLLIN, Fd: int32(fd)}
	if mode != WhileReadable {
		event.Events |= unix.EPOLLONESHOT
	}
	if mode == OnceReadableOrWritable {
		event.Events |= unix.EPOLLOUT
	}
	err := unix.EpollCtl(s.fd, unix.EPOLL_CTL_MOD, fd, &event)
	if errors.Is(err, unix.ENOENT) {
		err = unix.EpollCtl(s.fd, unix.EPOLL_CTL_ADD, fd, &event)
	}
	return os.NewSyscallError("epoll_ctl", err)
}

// Unwatch removes fd. Closing it is not enough while a child being started holds a copy.
func (s *Set) Unwatch(fd int) {
	_ = unix.EpollCtl(s.fd, unix.EPOLL_CTL_DEL, fd, nil) // it may never have been watched
}

// Ready returns some of the descriptors that have events, in a slice valid until the next call.
func (s *Set) Ready() []int {
	// With a zero timeout the call cannot block, so a raw system call is safe.
	n, _, errno := unix.RawSyscall6(unix.SYS_EPOLL_PWAIT, uintptr(s.fd), uintptr(unsafe.Pointer(&s.events)), maxEvents, 0, 0, 0)
	if errno != 0 {
		return nil
	}
	for i := range n {
		s.fds[i] = int(s.events[i].Fd)
	}
	return s.fds[:n]
}
