package exchange

import (
	"errors"
	"fmt"

	"github.com/weft/weft/internal/engine"
	"github.com/weft/weft/internal/ordered"
)

// A rank whose exchange ends writes the status of its inbox at each neighbor. A neighbor that needs more from it fails,
// and passes the cause on:
//
//	63          32 31    16 15   0
//	| origin rank | reason | step |
//
// step has the low bits of the first step that the rank has not completed. The status may overtake the data of the one before.
const (
	originShift, reasonShift = 32, 16

	reasonClosed  = 1
	reasonAborted = 2
	reasonFailed  = 3
)

// announceEnd tells n why the exchange has ended.
func (x *Exchange) announceEnd(n *neighbor) engine.Request {
	origin, reason := x.team.Rank(), reasonAborted
	peerErr, isFromPeer := errors.AsType[*engine.PeerError](x.err)
	if isFromPeer {
		origin = peerErr.Rank
	}
	if errors.Is(x.err, engine.ErrClosed) {
		reason = reasonClosed
	} else if isFromPeer && !errors.Is(x.err, engine.ErrAborted) {
		reason = reasonFailed
	}
	status := uint64(origin)<<originShift | uint64(reason)<<reasonShift | uint64(uint16(x.step))
	if n.mapping == nil {
		return n.put(n.remote.offset, nil, n.remote.offset, status)
	}
	n.store(n.remote.offset, status)
	return engine.Succeeded()
}

// checkStatus returns an error if n has announced that it will not complete this step.
func (x *Exchange) checkStatus(n *neighbor) error {
	status := ordered.LoadAcquire(getWord(x.segment.Bytes, n.local.offset))
	if status == 0 || uint16(status) == uint16(x.step+1) {
		return nil
	}
	origin := int(status >> originShift)
	if origin >= x.team.Size() {
		origin = n.rank
	}
	var cause error
	switch uint16(status >> reasonShift) {
	case reasonClosed:
		cause = fmt.Errorf("the peer has %w the exchange", engine.ErrClosed)
	case reasonAborted:
		cause = fmt.Errorf("the exchange was %w", engine.ErrAborted)
	default:
		cause = fmt.Errorf("rank %d reported its failure", n.rank)
	}
	return &engine.PeerError{Rank: origin, Err: cause}
}
