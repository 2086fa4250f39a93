package collective

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/weft/weft/internal/collective/algorithm"
	"github.com/weft/weft/internal/engine"
	"github.com/weft/weft/internal/raw"
	"github.com/weft/weft/internal/wire"
)

// failedBit, with a rank, replaces each word that could not be received from that rank.
const failedBit = 1 << 63

// creationNetwork is the algorithm.Network of CreateTeam, out of band from the parent's collectives. A failed
// receive yields words with failedBit and the algorithm continues, so that the failure reaches all the other ranks.
type creationNetwork struct {
	sender
	closeMonitors *monitorSet[int]
	err           error
}

func (n *creationNetwork) WaitAll(ctx context.Context, _ error) error {
	var err error
	for _, r := range n.sends {
		if err != nil {
			r.Cancel()
		}
		_, sendErr := r.Wait(ctx)
		err = cmp.Or(err, sendErr)
	}
	n.sends = n.sends[:0]
	n.err = cmp.Or(n.err, err)
	return nil
}

// StartReceive may block, since CreateTeam uses only the binomial tree, where no send depends on a later step.
func (n *creationNetwork) StartReceive(from int, dst []byte) {
	_ = n.Receive(context.Background(), from, dst) // The error is kept in n.err.
}

func (n *creationNetwork) Receive(_ context.Context, from int, dst []byte) error {
	source := engine.Source{Team: n.team, Member: n.team.Member(from), Mask: engine.AnyTag, Channel: wire.CollectiveChannel}
	monitor := n.closeMonitors.acquire(from, source.Member.CheckOpen)
	defer n.closeMonitors.release(from, monitor)
	if _, err := source.Recv(monitor.ctx, n.state.Tag, dst, len(dst), 1); err != nil {
		n.err = cmp.Or(n.err, context.Cause(monitor.ctx), err)
		if n.team.Err() != nil {
			from = n.team.Rank()
		}
		for len(dst) > 0 {
			dst = dst[copy(dst, raw.Bytes([]uint64{failedBit | uint64(from)})):]
		}
	}
	return nil
}

// CreateTeam is MPI_Comm_create_group: it creates a team of the given ranks, of which this
// one is at ownIndex. The other members take no part, and it works on a revoked team too.
func (g *Group) CreateTeam(ctx context.Context, ranks []int, ownIndex int) (*engine.Team, error) {
	if err := engine.CheckMayWait(); err != nil {
		return nil, err
	}
	var team *engine.Team
	var creationErr, err error
	digest := Digest(0).withAll(ranks)
	done, tag := make(chan struct{}), g.newCreationTag(digest)
	callerCtx, abandon := context.WithCancelCause(context.Background())
	// Stopping halfway would leave the other ranks waiting, so an abandoned creation completes and is then aborted.
	go func() {
		team, creationErr = g.runCreation(ranks, ownIndex, tag)
		select {
		case done <- struct{}{}:
		case <-callerCtx.Done():
			if creationErr == nil {
				AbortTeamCreation(team, context.Cause(callerCtx))
			}
		}
	}()
	// Ranks that know of a member's failure may never make the call, so they are not waited for.
	failure := g.failureMonitors.acquire(digest, func(context.Context) error { return g.findFailure(ranks) })
	defer g.failureMonitors.release(digest, failure)
	select {
	case <-done:
		abandon(nil)
		return team, creationErr
	case <-ctx.Done():
		err = ctx.Err()
	case <-failure.ctx.Done():
		err = context.Cause(failure.ctx)
	}
	abandon(err)
	return nil, err
}

func (g *Group) findFailure(ranks []int) (err error) {
	for _, rank := range ranks {
		err = cmp.Or(err, g.team.Member(rank).Err())
	}
	return err
}

// newCreationTag distinguishes calls of CreateTeam by the digest of their ranks, and then by their order.
func (g *Group) newCreationTag(digest Digest) uint64 {
	g.queue.mu.Lock()
	defer g.queue.mu.Unlock()
	g.creationCounts[digest]++
	return uint64(digest.With(g.creationCounts[digest]))&^1 | engine.OutOfBand // It is never AnyTag.
}

func (g *Group) runCreation(ranks []int, ownIndex int, tag uint64) (*engine.Team, error) {
	state := algorithm.State{Ctx: context.Background(), Tag: tag, Operator: maxUint64Operator, Buffers: g.Buffers}
	network, team := &creationNetwork{team: g.team, state: &state, closeMonitors: &g.closeMonitors}, g.team.Engine().NewTeam()
	state.Network = network
	comm := algorithm.Comm{State: &state, Rank: ownIndex, Size: len(ranks), TeamRanks: ranks}

	ids := make([]uint64, len(ranks))
	ids[ownIndex] = uint64(team.Address().Team)
	comm.BinomialAllgather(raw.Bytes(ids), algorithm.EqualBlocks(8, len(ranks)))
	maxID := []uint64{slices.Max(ids)}
	if maxID[0] < failedBit {
		SetMembers(team, g.team, ranks, ownIndex, func(index int) uint32 { return uint32(ids[index]) })
	}
	// No member may use the team until all have set its members.
	comm.BinomialAllreduce(raw.Bytes(maxID), raw.Bytes(maxID))

	err := cmp.Or(g.team.Err(), network.err)
	if rank := int(maxID[0] &^ failedBit); err == nil && maxID[0] >= failedBit {
		err = &engine.PeerError{Rank: rank, Err: errors.New("another member reported that it has failed or closed")}
		if rank >= g.team.Size() {
			err = fmt.Errorf("a member reported the failure of rank %d, but the team has size %d", rank, g.team.Size())
		}
	}
	if err != nil {
		AbortTeamCreation(team, err)
		return nil, err
	}
	return team, nil
}

// SetMembers gives a new team the given ranks of its parent. Each of them has its own ID for the team.
func SetMembers(team, parent *engine.Team, ranks []int, ownIndex int, getTeamID func(index int) uint32) {
	addresses := make([]engine.Address, len(ranks))
	for i, rank := range ranks {
		addresses[i] = engine.Address{JobRank: parent.Member(rank).JobRank(), Team: getTeamID(i)}
	}
	team.SetGeneration(parent.Generation())
	team.SetMembers(ownIndex, addresses)
}
