package main

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"syscall"

	"golang.org/x/sys/unix"
)

// namespaceAttributes gives a process a network namespace of its own. A non-root
// user needs a user namespace for that.
func namespaceAttributes() (*syscall.SysProcAttr, error) {
	attr := &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWNET, Pdeathsig: unix.SIGTERM}
	if os.Geteuid() != 0 {
		attr.Cloneflags |= unix.CLONE_NEWUSER
		attr.UidMappings = []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}}
		attr.GidMappings = []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}}
	}
	return attr, nil
}

// startOnTwoCPUs starts cmd on CPUs 0 and 1, the pair that the cache-line probe
// measures. The child inherits them from the calling thread, which stays locked
// because its exit would raise the child's parent-death signal.
func startOnTwoCPUs(cmd *exec.Cmd) error {
	runtime.LockOSThread()
	var pair, granted unix.CPUSet
	pair.Set(0)
	pair.Set(1)
	if err := errors.Join(unix.SchedSetaffinity(0, &pair), unix.SchedGetaffinity(0, &granted)); err != nil {
		return err
	}
	if granted != pair {
		return errors.New("only one of them is available")
	}
	return cmd.Start()
}

// enableLoopback brings up the loopback interface of a new namespace.
func enableLoopback() error {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return os.NewSyscallError("socket", err)
	}
	defer func() { _ = unix.Close(fd) }()
	request, err := unix.NewIfreq("lo")
	if err != nil {
		return err
	}
	if err := unix.IoctlIfreq(fd, unix.SIOCGIFFLAGS, request); err != nil {
		return fmt.Errorf("reading the state of loopback: %w", err)
	}
	if request.Uint16()&unix.IFF_UP != 0 {
		return fmt.Errorf("this is not a new network namespace: unset %s", binariesVariable)
	}
	request.SetUint16(request.Uint16() | unix.IFF_UP)
	if err := unix.IoctlIfreq(fd, unix.SIOCSIFFLAGS, request); err != nil {
		return fmt.Errorf("bringing up loopback: %w", err)
	}
	return nil
}
