//go:build cluster && linux

package network

import (
	"context"
	"fmt"
	"slices"
	"testing"

	"github.com/weft/weft"
	"github.com/weft/weft/internal/cluster"
)

// sendFromRankZero makes only rank 0 dial: the others receive from any rank. They then all exchange messages.
func sendFromRankZero(ctx context.Context, world *weft.Team) error {
	var err error
	if world.Rank() != 0 {
		_, err = weft.Recv[byte](ctx, world.Any(), 1, nil)
	}
	for rank := 1; world.Rank() == 0 && rank < world.Size() && err == nil; rank++ {
		err = weft.SendSync[byte](ctx, world.Peer(rank), 1, nil)
	}
	if err != nil {
		return err
	}
	return exchange(ctx, world)
}

// blockInbound applies verdict to the connections that other hosts open to the ranks of h. The coordinator stays reachable.
func blockInbound(h *cluster.Host, verdict string) {
	h.Run("nft", fmt.Sprintf(`table inet firewall {
		chain in { type filter hook input priority 0; iifname "eth0" tcp flags == syn tcp dport != 7000 %s; }
	}`, verdict))
}

func TestConnectionsNeedOnlyOneDirection(t *testing.T) {
	t.Parallel()
	for _, verdict := range []string{"drop", "reject", "reject with tcp reset"} {
		for blockedHost := range 2 {
			t.Run(fmt.Sprint(verdict, " on node", blockedHost), func(t *testing.T) {
				t.Parallel()
				c := cluster.New(t, 2)
				blockInbound(c.Hosts[blockedHost], verdict)
				// Every link of the failure ring crosses the firewall, and rank 3 is no neighbor of rank 0.
				a, b := c.Hosts[0], c.Hosts[1]
				ranks := startJob(t, a.IPv4, placeOn(a, b, a, b, a, b), "fan-out")
				expectTransports(t, ranks, slices.Repeat([]string{"tls shm tls"}, len(ranks))...)
			})
		}
	}
}

func TestRejectionInBothDirectionsIsAnError(t *testing.T) {
	t.Parallel()
	c := cluster.New(t, 2)
	for _, h := range c.Hosts {
		blockInbound(h, "reject with tcp reset")
	}
	for _, p := range startJob(t, c.Hosts[0].IPv4, placeOn(c.Hosts...), "exchange", shortKeepAlive) {
		p.expectLine("connection refused")
	}
}
