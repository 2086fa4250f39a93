package engine

import (
	"cmp"
	"context"
	"fmt"

	"github.com/weft/weft/internal/wire"
)

// A claim (matched probe) is a receive with no buffer. It is posted and matched like any other, so a message wakes one claiming
// goroutine. The message then waits in its team's claimed list as it would have in the unexpected-message queue: it holds its
// credit, and deadlock avoidance may buffer it.

var errNotClaimed = fmt.Errorf("%w: the claimed message is zero, or has been given to a receive or discarded", ErrInvalid)

// Claim is a message that no receive or probe matches any more. The zero value is no message.
type Claim struct {
	team     *Team
	transfer *inboundTransfer
	// order is that of the message. The transfer gets another when it is reused.
	order uint64
}

// Claim waits until a receive with this tag would match, and claims the message.
func (s *Source) Claim(ctx context.Context, tag uint64, element Element) (Claim, Result, error) {
	e := s.Team.e
	e.mu.lock()
	defer e.unlockAndHandOff()
	o := e.requests.allocate()
	o.flags, o.element = isClaim, element
	s.postReceive(o, tag, true)
	result, err := e.waitForOp(ctx, o)
	claim := o.claim
	o.flags, o.claim = 0, Claim{}
	return claim, result, err
}

// TryClaim is Claim without the wait.
func (s *Source) TryClaim(tag uint64, element Element) (claim Claim, result Result, found bool, err error) {
	e, messages := s.Team.e, &s.Team.queues[wire.TaggedChannel].messages
	e.mu.lock()
	e.poll(s.getConn())
	result, found, err = s.findMessage(tag, element)
	if found {
		transfer := messages.Find(s.getPattern(tag))
		transfer.dequeueUnexpected()
		claim = transfer.claim()
	}
	e.unlockAfterPoll()
	return claim, result, found, err
}

// completeClaim gives a message that is in no queue to the op of Source.Claim.
func (e *Engine) completeClaim(o *op, transfer *inboundTransfer) {
	o.claim = transfer.claim()
	e.completeOp(o)
}

func (transfer *inboundTransfer) claim() Claim {
	t := transfer.member.team
	transfer.isClaimed = true
	t.claimed.PushBack(&transfer.queueNode)
	return Claim{t, transfer, transfer.entry.Order}
}

// recordLostClaim keeps the error for the next use of a claimed message that will never be complete.
func (transfer *inboundTransfer) recordLostClaim(cause error) {
	t := transfer.member.team
	if t.lostClaims == nil {
		t.lostClaims = map[uint64]error{}
	}
	t.lostClaims[transfer.entry.Order] = transfer.member.wrapPeerError(cause)
}

// check returns why the message can be neither received nor discarded, or nil.
func (c Claim) check() error {
	if c.transfer.entry.Order == c.order && c.transfer.op == nil {
		return c.team.err
	}
	lossCause := c.team.lostClaims[c.order]
	delete(c.team.lostClaims, c.order)
	return cmp.Or(lossCause, c.team.err, errNotClaimed)
}

// StartRecv starts to receive the message. If the receive is too short or is canceled, the message remains claimed.
func (c Claim) StartRecv(dst []byte, element Element) Request {
	if c.team == nil {
		return Failed(errNotClaimed)
	}
	e := c.team.e
	e.mu.lock()
	defer e.unlockAndHandOff()
	if err := c.check(); err != nil {
		return Failed(err)
	}
	o := e.requests.allocate()
	o.channel, o.team, o.buf, o.element = wire.TaggedChannel, c.team, dst, element
	r := e.requests.newRequest(o)
	if e.checkReceive(o, c.transfer.getInfo()) {
		e.bindToReceive(c.transfer, o)
	}
	return r
}

// Discard drops the message. Its send succeeds, and sends no more data.
func (c Claim) Discard() error {
	if c.team == nil {
		return errNotClaimed
	}
	e := c.team.e
	e.mu.lock()
	defer e.unlockAndHandOff()
	err := c.check()
	if err == nil {
		e.rejectInbound(c.transfer, wire.MessageDropped)
	}
	return err
}
