package wireup

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/weft/weft/internal/transport"
)

const (
	// The delay before each request for a reverse dial doubles from the first of these to the second.
	firstRequestDelay, maxRequestDelay = 50 * time.Millisecond, time.Second
	// reverseDialTimeout is how long a rejected dial waits for the peer's, if the keep-alive timeout is no shorter.
	reverseDialTimeout = 3 * time.Second
)

// dialEitherDirection connects to a rank of another host. Until that host accepts a connection, it asks the peer to dial
// this rank too. If the peer does, the engine cancels ctx.
func (c *Connector) dialEitherDirection(
	ctx context.Context, rank int, peer addressRecord, pending transport.PendingDial,
) (transport.Link, error) {
	var isAccepted atomic.Bool
	requestContext, stopRequests := context.WithCancel(ctx)
	var requester sync.WaitGroup
	requester.Go(func() { requestReverseDial(requestContext, pending) })
	defer requester.Wait()
	defer stopRequests()

	timeout := time.After(min(reverseDialTimeout, c.config.KeepAlive))
	link, err := c.dialTCP(ctx, rank, peer, route{commit: pending.Commit, onConnected: func() {
		isAccepted.Store(true)
		stopRequests()
	}})
	host := peer.networkStack + " " + peer.host
	if isAccepted.Load() {
		c.reachableHosts.Store(host, nil)
		return link, err
	}
	// A firewall's rejection looks like that of a host whose rank has exited, but such a host has accepted no other dial.
	if _, isReachable := c.reachableHosts.Load(host); isReachable || errors.Is(err, syscall.EMFILE) {
		return link, err
	}
	select {
	case <-timeout:
	case <-ctx.Done():
	}
	return nil, err
}

// requestReverseDial repeats its request until ctx ends, since the ranks that must forward it may not be connected yet.
func requestReverseDial(ctx context.Context, pending transport.PendingDial) {
	for delay := firstRequestDelay; ; delay = min(2*delay, maxRequestDelay) {
		select {
		case <-time.After(delay):
			pending.RequestReverseDial()
		case <-ctx.Done():
			return
		}
	}
}
