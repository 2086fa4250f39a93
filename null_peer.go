package weft

import (
	"errors"
	"math"

	"github.com/weft/weft/internal/engine"
)

// NullRank is the rank of the null peer, which stands for a neighbor that does not exist, as at the boundary of a grid.
// [Team.Peer] and [Array.At] accept it. Every operation on the null peer succeeds at once and does nothing.
// A receive or probe reports Status{From: NullRank, Tag: AnyTag}. Receives and gets leave their buffers unchanged,
// and a call that returns a remote value returns zero. [Peer.Done] is never closed.
//
// It is far from 0, so that a wrongly computed rank is still an error.
const NullRank = math.MinInt32

var nullResult = engine.Result{From: NullRank, Tag: engine.AnyTag}

func (p *Peer) isNull() bool { return p.rank == NullRank }

func (p *region) isNull() bool { return p.owner != nil && p.owner.isNull() }

// skipReceive returns the outcome of a receive or probe that does not start because of err, which may be ErrNullPeer.
func skipReceive(call string, err error) (Status, error) {
	if errors.Is(err, engine.ErrNullPeer) {
		return newStatus(nullResult), nil
	}
	return Status{}, wrapError(call, err)
}

// newSkippedReceive is skipReceive for a started receive from p.
func (p *Peer) newSkippedReceive(err error) Request {
	if errors.Is(err, engine.ErrNullPeer) {
		return Request{p.team.endpoint.engine.NewCompleted(nullResult)}
	}
	return newFailedRequest(err)
}
