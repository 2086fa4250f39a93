// Package socketpair creates connected Unix sockets on every platform; macOS lacks SOCK_CLOEXEC and SOCK_NONBLOCK.
package socketpair

import (
	"errors"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

// New returns two non-blocking, close-on-exec descriptors of socketType, such as unix.SOCK_STREAM.
func New(socketType int) ([2]int, error) {
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	fds, err := unix.Socketpair(unix.AF_UNIX, socketType, 0)
	if err != nil {
		return fds, os.NewSyscallError("socketpair", err)
	}
	for _, fd := range fds {
		unix.CloseOnExec(fd)
		err = errors.Join(err, unix.SetNonblock(fd, true))
	}
	if err != nil {
		return fds, errors.Join(err, unix.Close(fds[0]), unix.Close(fds[1]))
	}
	return fds, nil
}
