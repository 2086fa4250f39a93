//go:build !linux

package main

import (
	"errors"
	"os/exec"
	"syscall"
)

var errNeedsLinux = errors.New("the comparison runs only on Linux")

func namespaceAttributes() (*syscall.SysProcAttr, error) { return nil, errNeedsLinux }

func startOnTwoCPUs(*exec.Cmd) error { return errNeedsLinux }

func enableLoopback() error { return errNeedsLinux }
