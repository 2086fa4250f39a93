package rdma

import (
	"errors"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// newEpollSet returns a descriptor that is readable while either of two is.
func newEpollSet(first, second int) (int, error) {
	set, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return -1, os.NewSyscallError("epoll_create1", err)
	}
	if err := errors.Join(watchDescriptor(set, first), watchDescriptor(set, second)); err != nil {
		return -1, errors.Join(err, unix.Close(set))
	}
	return set, nil
}

func watchDescriptor(set, fd int) error {
	return os.NewSyscallError("epoll_ctl", unix.EpollCtl(set, unix.EPOLL_CTL_ADD, fd, &unix.EpollEvent{Events: unix.EPOLLIN}))
}

// newTimer adds a descriptor to set that becomes readable at each interval, until it is read.
func newTimer(set int, interval time.Duration) (int, error) {
	timer, err := unix.TimerfdCreate(unix.CLOCK_MONOTONIC, unix.TFD_CLOEXEC|unix.TFD_NONBLOCK)
	if err != nil {
		return -1, os.NewSyscallError("timerfd_create", err)
	}
	period := unix.NsecToTimespec(int64(interval))
	err = os.NewSyscallError("timerfd_settime", unix.TimerfdSettime(timer, 0, &unix.ItimerSpec{Interval: period, Value: period}, nil))
	if err := errors.Join(err, watchDescriptor(set, timer)); err != nil {
		return -1, errors.Join(err, unix.Close(timer))
	}
	return timer, nil
}
