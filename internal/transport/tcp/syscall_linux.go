package tcp

import (
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/weft/weft/internal/ordered"
)

// The socket never blocks and each call moves at most a chunk, so raw system calls are safe.

func readVector(fd int, first, second []byte) (int, unix.Errno) {
	return transferVector(unix.SYS_RECVFROM, unix.SYS_RECVMSG, fd, first, second, 0)
}

func writeVector(fd int, first, second []byte) (int, unix.Errno) {
	ordered.AnnotateRelease() // Frames may have been copied or encrypted since the engine's annotation.
	return transferVector(unix.SYS_SENDTO, unix.SYS_SENDMSG, fd, first, second, unix.MSG_NOSIGNAL)
}

func transferVector(single, vector uintptr, fd int, first, second []byte, flags uintptr) (int, unix.Errno) {
	var n uintptr
	var errno unix.Errno
	if len(second) == 0 {
		n, _, errno = unix.RawSyscall6(single, uintptr(fd), uintptr(unsafe.Pointer(&first[0])), uintptr(len(first)), flags, 0, 0)
	} else {
		parts := [2]unix.Iovec{{Base: &first[0], Len: uint64(len(first))}, {Base: &second[0], Len: uint64(len(second))}}
		message := unix.Msghdr{Iov: &parts[0], Iovlen: 2}
		n, _, errno = unix.RawSyscall(vector, uintptr(fd), uintptr(unsafe.Pointer(&message)), flags)
	}
	if errno != 0 {
		return 0, errno
	}
	return int(n), 0
}

// setSocketOptions bounds the backoff of retransmissions, so that a connection resumes soon after an outage. Linux has the
// option since 6.15.
func setSocketOptions(fd int, keepAlive time.Duration, isLoopback bool) {
	if !isLoopback {
		_ = unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_RTO_MAX_MS, int(getMaxBackoff(keepAlive).Milliseconds()))
	}
}

// isAcknowledging reports whether the peer's kernel has acknowledged data lately, or all that its window allows.
func isAcknowledging(fd int) bool {
	const recentMilliseconds = 50
	info, err := unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO)
	if err != nil {
		return false
	}
	isWindowClosed := info.Snd_wnd < info.Snd_mss && info.Probes == 0
	return info.Last_ack_recv < recentMilliseconds || info.Unacked == 0 && (info.Notsent_bytes == 0 || isWindowClosed)
}

// disablePacing selects Reno, if the system allows it, for a socket on loopback. BBR would pace it, and goes on doing so if it
// is replaced after the handshake. With BBR, `weft bench --cells pingpong --sizes 16777216` takes 12% longer.
func disablePacing(fd int) {
	_ = unix.SetsockoptString(fd, unix.IPPROTO_TCP, unix.TCP_CONGESTION, "reno")
}

// readSocketActivity returns the count of received packets, including probes and acknowledgments, and the
// current interval of retransmissions. The count is 0 if the kernel gives none.
func readSocketActivity(fd int) (packets uint32, backoff time.Duration) {
	info, err := unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO)
	if err != nil {
		return 0, 0
	}
	return info.Segs_in, time.Duration(info.Rto) * time.Microsecond
}

// getRoundTripTime returns the shortest that the kernel has measured, or 0.
func getRoundTripTime(fd int) time.Duration {
	info, err := unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO)
	if err != nil {
		return 0
	}
	return time.Duration(min(info.Min_rtt, info.Rtt)) * time.Microsecond
}
