package wireup

import (
	"context"
	"errors"
	"syscall"
	"time"

	"github.com/weft/weft/internal/transport"
)

const (
	// redialPeriod is the timeout of each connection attempt to a rank. The kernel sends a SYN at its start and after a second.
	redialPeriod = 1500 * time.Millisecond
	// An EHOSTUNREACH within maxRejectionDelay is from a firewall. A later one is from an ARP request that had no response.
	maxRejectionDelay = 100 * time.Millisecond
)

// retryDuringOutage calls dial until the peer's host has responded, or has been silent for keepAlive. One attempt would
// end too soon: the kernel gives up on ARP after 3 seconds, and sends no SYN in the last third of the default keepAlive.
func retryDuringOutage(ctx context.Context, keepAlive time.Duration, dial func() (hasResponded bool, err error)) error {
	for start := time.Now(); ; {
		period := time.After(redialPeriod)
		hasResponded, err := dial()
		elapsed := time.Since(start)
		_, isTimeout := errors.AsType[transport.PathError](err)
		isOutage := isTimeout || errors.Is(err, syscall.EHOSTUNREACH) && elapsed > maxRejectionDelay
		if hasResponded || !isOutage || elapsed >= keepAlive+redialPeriod-time.Second {
			return err
		}
		select {
		case <-period:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}
