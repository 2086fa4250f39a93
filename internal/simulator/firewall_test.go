//go:build !race

package simulator

import (
	"context"
	"time"

	"github.com/weft/weft/internal/transport"
)

// firewall reports whether the dials of one rank to another are dropped. It never blocks both directions.
// It is nil for a job on one host.
type firewall func(from, to int) bool

func (w *world) pickFirewall() firewall {
	salt := w.rng.Uint64()
	isBlockedAtRandom := func(from, to int) bool {
		choice := salt >> (2 * (min(from, to)*5 + max(from, to)) % 64) & 3
		return from < to && choice == 0 || from > to && choice == 1
	}
	return pick[firewall](w, nil, nil, nil, nil, isBlockedAtRandom, isBlockedAtRandom,
		func(from, to int) bool { return from < to },
		func(from, to int) bool { return from > to })
}

// waitWhileFirewalled requests a reverse dial, as a dial with no response does, until ctx or either process ends.
func (r *rank) waitWhileFirewalled(ctx context.Context, peer *rank, pending transport.PendingDial) {
	if r.w.firewall == nil || !r.w.firewall(r.index, peer.index) {
		return
	}
	hasEnded := func() bool { return ctx.Err() != nil || r.killed || peer.killed || peer.closed }
	for !hasEnded() {
		pending.RequestReverseDial()
		r.w.park(&yieldPoint{rank: r, id: -1 - peer.index, ready: hasEnded, deadline: time.Now().Add(10 * time.Millisecond)})
	}
}
