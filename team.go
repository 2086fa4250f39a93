package weft

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"net"
	"sync"
	"time"

	"github.com/weft/weft/internal/collective"
	"github.com/weft/weft/internal/engine"
	"github.com/weft/weft/internal/wire"
)

// A Team is an ordered group of ranks with its own tags, handlers and sequence
// of collectives, so libraries that use different teams cannot collide.
type Team struct {
	endpoint    *Endpoint
	core        *engine.Team
	collectives *collective.Group
	peers       []Peer
	anyPeer     Peer
	nullPeer    Peer
	arrays      registry[*array]
	exchanges   registry[*Exchange]
	// typeDigests holds the digest of each struct or array type that a collective has taken.
	typeDigests sync.Map
	// byJobRank finds a member for Translate.
	byJobRank     map[int]int
	byJobRankOnce sync.Once
	// addresses has the addresses of the members of a team from Dial or Accept.
	addresses []net.Addr
	// tlsState is set on such a team if the endpoint has WithTLS.
	tlsState *tls.ConnectionState
}

func (e *Endpoint) newTeam(core *engine.Team) *Team {
	resources := collective.Resources{
		Location: e.getLocation(), FetchFile: e.connector.FetchFile,
		Segments: &e.segments, Mappings: e.mappings, WorkspaceCount: &e.workspaceCount, DeviceChunkSize: e.config.DeviceChunkSize,
	}
	t := &Team{endpoint: e, core: core, collectives: collective.NewGroup(core, resources), peers: make([]Peer, core.Size())}
	t.anyPeer = Peer{engine.Source{Team: core, Mask: uint64(AnyTag), Channel: wire.TaggedChannel}, t, anyRank, nil}
	t.nullPeer = Peer{team: t, rank: NullRank, err: engine.ErrNullPeer}
	for rank := range t.peers {
		t.peers[rank] = t.anyPeer
		t.peers[rank].source.Member, t.peers[rank].rank = core.Member(rank), rank
	}
	e.teams.add(t)
	return t
}

// Rank returns the caller's index in the team, from 0 to Size()-1.
func (t *Team) Rank() int { return t.core.Rank() }

// Size returns the number of ranks in the team.
func (t *Team) Size() int { return len(t.peers) }

// Endpoint returns the endpoint that the team belongs to.
func (t *Team) Endpoint() *Endpoint { return t.endpoint }

// Peer returns the member with the given rank, which may be the caller, or the null peer for [NullRank].
// If there is no such rank, every operation on the result fails with [ErrInvalid].
func (t *Team) Peer(rank int) *Peer {
	if uint(rank) < uint(len(t.peers)) {
		return &t.peers[rank]
	}
	return t.getNonMember(rank)
}

func (t *Team) getNonMember(rank int) *Peer {
	if rank == NullRank {
		return &t.nullPeer
	}
	return &Peer{team: t, rank: rank, err: t.checkRank("rank", rank)}
}

func (t *Team) checkRank(role string, rank int) error {
	if rank < 0 || rank >= t.Size() {
		return newInvalidError("%s %d is out of range for a team of %d", role, rank, t.Size())
	}
	return nil
}

// Any returns the wildcard source, which matches a message from any member. A receive from it that would have to
// wait fails instead if a member has failed, or if all the others have closed their endpoints and the caller's
// own messages have all arrived. A started receive then stays pending until it is waited for or tested.
func (t *Team) Any() *Peer { return &t.anyPeer }

// Flush waits until this rank's active messages on the team, and its calls of [Remote.Reply], have been
// handled, and its one-sided operations have taken effect. It is not a collective. It returns the first
// failure of those operations that could not report one themselves. Such a failure goes to the first Flush,
// and also to the next Flush of the goroutine that issued the operation. However Flush ends, the buffers of
// all earlier calls of [Remote.GetImplicit] may be reused: incomplete gets fail with [ErrAborted].
func (t *Team) Flush(ctx context.Context) error {
	return wrapError("Flush", t.core.Flush(ctx, nil, engine.ScopeAll))
}

// Fence makes the puts, gets and atomics that this rank has started on the team take effect, at each
// target, before any that it starts later. It waits only where they could otherwise be reordered.
func (t *Team) Fence(ctx context.Context) error {
	return wrapError("Fence", t.core.Flush(ctx, nil, engine.ScopeFence))
}

// Done returns a channel that is closed once a member of the team has failed or closed its client-server
// connection, or the team is closed locally. Messages that arrived earlier can be received until the team is
// closed locally. Unlike a goroutine in [Team.Await], one that waits on it costs nothing while handlers run.
func (t *Team) Done() <-chan struct{} { return t.core.Done() }

// Close is a collective that flushes the team and frees it, its arrays and its exchanges, even if it returns an
// error. Pending operations fail with [ErrClosed]. Messages with no receive and active messages with
// no handler are dropped. The endpoint stays open. It reports an [ErrMismatch] that no earlier
// collective has. If it fails, the other members' receives from this rank fail with [ErrClosed].
//
// On a team from [Endpoint.Dial] or [Listener.Accept] it is not a collective. It flushes, closes the
// connection, and closes the teams made from this one too. The other end still gets what was sent, and
// then [ErrClosed]. Close waits for it for no longer than the stall timeout; see [WithStallLimit].
func (t *Team) Close(ctx context.Context) error {
	if t.addresses != nil {
		return wrapError("Close", t.disconnect(ctx))
	}
	defer time.AfterFunc(t.endpoint.config.StallTimeout/10, t.core.AnnounceClosing).Stop()
	exchangeErr := t.closeExchanges() // A neighbor that waits in one would never reach the collective.
	err := t.core.Drain(ctx)
	if err == nil {
		err = t.collectives.Run(ctx, &call{Kind: collective.Close})
	} else {
		t.collectives.Skip(err)
	}
	if err != nil {
		t.collectives.Abandon(err)
	}
	return wrapError("Close", cmp.Or(err, t.free(err != nil), exchangeErr))
}

// free frees the team. peersMayUse means that other members may still be using it.
func (t *Team) free(peersMayUse bool) error {
	t.endpoint.teams.remove(t)
	err := t.collectives.CheckPendingMismatch()
	t.core.Free(peersMayUse)
	err = errors.Join(err, t.collectives.Free(), t.closeExchanges())
	return errors.Join(err, closeArrays(t.arrays.list()...))
}

const anyRank = -1

// A Peer is a member of a team, as the destination or the source of messages.
type Peer struct {
	// source has no member if this is the wildcard, or if err is set.
	source engine.Source
	team   *Team
	rank   int
	err    error
}

// Rank returns the peer's rank in its team, or -1 for [Team.Any].
func (p *Peer) Rank() int { return p.rank }

// Done returns a channel that is closed once the peer has failed, or has closed its endpoint or freed the team, or
// the team is closed locally. Unlike [Team.Done] it ignores the other members. For [Team.Any] it is Team.Done.
func (p *Peer) Done() <-chan struct{} {
	if p.isNull() {
		return nil
	}
	if p.source.Member == nil {
		return p.team.Done()
	}
	return p.source.Member.Done()
}

// Err returns nil until [Peer.Done] is closed, and then the cause. For [Team.Any] or an invalid rank it is [ErrInvalid].
func (p *Peer) Err() error {
	if p.source.Member == nil {
		return wrapError("Err", p.newDestinationError())
	}
	return wrapError("peer", p.source.Member.EndErr())
}

// Masked returns the same peer as a source whose receives and probes compare
// only those bits of a tag that are set in mask.
func (p *Peer) Masked(mask Tag) *Peer {
	masked := *p
	masked.source.Mask = uint64(mask)
	return &masked
}

// Flush is [Team.Flush] for this peer alone.
func (p *Peer) Flush(ctx context.Context) error { return p.flush(ctx, "Flush", engine.ScopeAll) }

// Fence is [Team.Fence] for this peer alone.
func (p *Peer) Fence(ctx context.Context) error { return p.flush(ctx, "Fence", engine.ScopeFence) }

func (p *Peer) flush(ctx context.Context, call string, scope engine.Scope) error {
	if p.source.Member == nil {
		return wrapError(call, p.newDestinationError())
	}
	return wrapError(call, p.team.core.Flush(ctx, p.source.Member, scope))
}

// newDestinationError returns the error for sending to an invalid peer or to the wildcard.
func (p *Peer) newDestinationError() error {
	return cmp.Or(p.err, newInvalidError("Any is a source, not a destination"))
}
