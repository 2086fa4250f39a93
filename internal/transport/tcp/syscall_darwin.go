package tcp

import (
	"errors"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weft/weft/internal/ordered"
)

func readVector(fd int, first, second []byte) (int, unix.Errno) {
	return toErrno(unix.Readv(fd, [][]byte{first, second}))
}

func writeVector(fd int, first, second []byte) (int, unix.Errno) {
	ordered.AnnotateRelease()
	return toErrno(unix.Writev(fd, [][]byte{first, second}))
}

func toErrno(n int, err error) (int, unix.Errno) {
	if errno, failed := errors.AsType[unix.Errno](err); failed {
		return 0, errno
	}
	return n, 0
}

// setSocketOptions suppresses SIGPIPE, which the program may be handling, and sets the timeout for unacknowledged data.
func setSocketOptions(fd int, keepAlive time.Duration, _ bool) {
	_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_NOSIGPIPE, 1)
	_ = unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_RXT_CONNDROPTIME, int(getSilenceLimit(keepAlive).Seconds()))
}

func disablePacing(int) {}

// isAcknowledging reports false, since the kernel does not say.
func isAcknowledging(int) bool { return false }

// readSocketActivity returns no count, which leaves failure detection to the kernel's timeouts.
func readSocketActivity(int) (packets uint32, backoff time.Duration) { return 0, 0 }

// getRoundTripTime returns the kernel's estimate, or 0. That is rounded up to milliseconds.
func getRoundTripTime(fd int) time.Duration {
	info, err := unix.GetsockoptTCPConnectionInfo(fd, unix.IPPROTO_TCP, unix.TCP_CONNECTION_INFO)
	if err != nil || info.Srtt <= 1 {
		return 0
	}
	return time.Duration(info.Srtt) * time.Millisecond
}
