package memory

import (
	"errors"
	"fmt"
	"math"
	"os"

	"golang.org/x/sys/unix"
)

// CanShare returns why this platform cannot share memory between processes, or nil.
func CanShare() error {
	return fmt.Errorf("shared memory needs Linux's sealed memory files: %w", errors.ErrUnsupported)
}

// NewSparseFile fails as CanShare does.
func NewSparseFile(int) (*os.File, error) { return nil, CanShare() }

// AllocatePages fails as CanShare does.
func AllocatePages(*os.File, int, int) error { return CanShare() }

// Populate fails as CanShare does.
func Populate([]byte) error { return CanShare() }

// Discard fails as CanShare does.
func Discard([]byte) error { return CanShare() }

// Map fails as CanShare does.
func Map(*os.File, int) ([]byte, error) { return nil, CanShare() }

func checkFile(*os.File, int) error                 { return CanShare() }
func overlay([]byte, *os.File) error                { return CanShare() }
func overlayUnreserved([]byte) error                { return CanShare() }
func privatize([]byte, *os.File) error              { return CanShare() }
func discard(*os.File, int, int) error              { return CanShare() }
func checkDescriptorLimit(*os.File) error           { return CanShare() }
func mapAligned(*os.File, int, int) ([]byte, error) { return nil, CanShare() }
func duplicateMapping([]byte) ([]byte, error)       { return nil, CanShare() }
func reserveAddresses(int) ([]byte, error)          { return nil, CanShare() }
func readMaxMapCount() int64                        { return 0 }
func readMemlockLimit() uint64                      { return 0 }
func readViewSpaceLimit() int                       { return 0 }

func readAvailable() uint64 {
	if installed, err := unix.SysctlUint64("hw.memsize"); err == nil {
		return installed
	}
	return math.MaxInt64
}
