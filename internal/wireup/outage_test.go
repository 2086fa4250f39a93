package wireup

import (
	"context"
	"errors"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/weft/weft/internal/transport"
)

func TestDialOutlastsAnOutage(t *testing.T) {
	const keepAlive, never = 30 * time.Second, time.Hour
	timeoutErr := transport.PathError{Cause: transport.ErrDisconnected}
	for name, c := range map[string]struct {
		// Each attempt during the outage returns attemptErr after attemptTime.
		outage, attemptTime, deadline, maxElapsed time.Duration
		attemptErr, expected                      error
	}{
		"dropped packets": {keepAlive, redialPeriod, never, keepAlive, timeoutErr, nil},
		"failed ARP":      {keepAlive, time.Second, never, keepAlive, syscall.EHOSTUNREACH, nil},
		"dead host":       {never, redialPeriod, never, keepAlive + 2*time.Second, timeoutErr, transport.ErrDisconnected},
		"firewall":        {never, 0, never, 0, syscall.EHOSTUNREACH, syscall.EHOSTUNREACH},
		"exited peer":     {never, time.Second, never, time.Second, syscall.ECONNREFUSED, syscall.ECONNREFUSED},
		"deadline":        {never, 0, time.Second, time.Second, timeoutErr, context.DeadlineExceeded},
	} {
		synctest.Test(t, func(t *testing.T) {
			ctx, cancel := context.WithTimeout(t.Context(), c.deadline)
			defer cancel()
			start := time.Now()
			err := retryDuringOutage(ctx, keepAlive, func() (bool, error) {
				if time.Since(start) >= c.outage {
					return true, nil
				}
				time.Sleep(c.attemptTime)
				return false, c.attemptErr
			})
			if elapsed := time.Since(start); !errors.Is(err, c.expected) || elapsed > c.maxElapsed {
				t.Errorf("%s: got %v after %v, expected %v within %v", name, err, elapsed, c.expected, c.maxElapsed)
			}
		})
	}
}
