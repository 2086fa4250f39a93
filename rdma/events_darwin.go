package rdma

import (
	"errors"
	"time"
)

// These are not reached, since there is no libibverbs to load.

func newEpollSet(int, int) (int, error)        { return -1, errors.ErrUnsupported }
func newTimer(int, time.Duration) (int, error) { return -1, errors.ErrUnsupported }
