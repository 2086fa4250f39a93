package engine

import (
	"fmt"

	"github.com/weft/weft/internal/arith"
	"github.com/weft/weft/internal/match"
	"github.com/weft/weft/internal/wire"
)

// AnyTag in a receive matches every tag.
const AnyTag = ^uint64(0)

// matchQueues is a team's posted receives and unexpected messages for one channel.
type matchQueues struct {
	receives match.Receives[op]
	messages match.Messages[inboundTransfer]
	// probes holds the goroutines that are parked in Probe.
	probes match.Receives[waiter]
}

// Source selects the messages that a receive or probe takes.
type Source struct {
	Team *Team
	// Member is nil for any member.
	Member *Member
	// Mask has the tag bits that are compared.
	Mask    uint64
	Channel wire.Channel
}

func (s *Source) getPattern(tag uint64) match.Pattern {
	p := match.Pattern{From: match.AnySource}
	if tag != AnyTag {
		p.Tag, p.Mask = tag&s.Mask, s.Mask
	}
	if s.Member != nil {
		p.From = s.Member.rank
	}
	return p
}

// StartRecv is the non-blocking form of Recv. Its usual path makes no call.
func (s *Source) StartRecv(tag uint64, dst []byte, count int, element Element) Request {
	t, m := s.Team, s.Member
	e, q := t.e, &t.queues[s.Channel&1]
	e.mu.lock()
	if m == nil || !m.conn.open || m.closed || t.err != nil || !q.messages.Empty() || s.Channel != wire.TaggedChannel ||
		len(e.requests.free) == 0 {
		r := s.newReceive(tag, dst, count, element, false)
		e.unlockAndHandOff()
		return r
	}
	o := e.requests.take()
	o.channel, o.team, o.member, o.buf, o.element, o.result.Len = wire.TaggedChannel, t, m, dst, element, count
	o.entry.Pattern, o.stage = s.getPattern(tag), posted
	q.receives.Add(&o.entry)
	e.requests.postedCount++
	r := Request{o, o.state - active}
	e.mu.unlock()
	return r
}

func (s *Source) newReceive(tag uint64, dst []byte, count int, element Element, awaited bool) Request {
	e := s.Team.e
	o := e.requests.allocate()
	o.buf, o.element, o.result.Len = dst, element, count
	r := e.requests.newRequest(o)
	s.postReceive(o, tag, awaited)
	return r
}

// postReceive gives a receive its message, or has it wait for one.
func (s *Source) postReceive(o *op, tag uint64, awaited bool) {
	t := s.Team
	e, q := t.e, &t.queues[s.Channel&1]
	o.channel, o.team, o.member, o.entry.Pattern = s.Channel, t, s.Member, s.getPattern(tag)
	if transfer := q.messages.Find(o.entry.Pattern); transfer != nil && t.err == nil {
		if e.checkReceive(o, transfer.getInfo()) {
			transfer.dequeueUnexpected()
			e.giveToReceive(transfer, o)
		}
	} else if err := s.checkSenders(awaited); err != nil {
		e.failOp(o, err)
	} else {
		o.stage = posted
		q.receives.Add(&o.entry)
		e.requests.postedCount++
	}
}

// checkSenders returns why no more messages can come. It connects to whoever may send one, so that their failure or closing is
// seen.
func (s *Source) checkSenders(awaited bool) error {
	t, m := s.Team, s.Member
	switch {
	case t.err != nil:
		return t.err
	case s.Channel == wire.CollectiveChannel && s.Mask != AnyTag && t.collectives.Err() != nil:
		return t.collectives.Err()
	case m == nil:
		return t.checkAnySource(awaited)
	case m.conn.err != nil:
		return m.wrapPeerError(m.conn.err)
	case m.conn.closing:
		return m.wrapPeerError(errPeerClosed)
	case m.closed && s.Channel == wire.TaggedChannel:
		return m.wrapPeerError(errPeerClosedTeam)
	case m.conn.link == nil:
		t.e.connect(m.conn)
	}
	return nil
}

// checkReceive records the message in the result of o, or fails o if its buffer is too short or has another element type.
func (e *Engine) checkReceive(o *op, message messageInfo) bool {
	if err := o.element.checkMessage(message, o.capacity()); err != nil {
		e.failOp(o, err)
		return false
	}
	o.result = message.getResult(o.element)
	return true
}

// takeMatchingReceive removes the earliest posted receive that matches a message and can take it.
func (e *Engine) takeMatchingReceive(channel wire.Channel, message messageInfo) *op {
	for {
		o := message.from.team.queues[channel&1].receives.Take(message.from.rank, message.tag)
		if o == nil {
			return nil
		}
		e.requests.postedCount--
		if e.checkReceive(o, message) {
			return o
		}
	}
}

// matchInbound gives a transfer to a posted receive or claim, or queues it as unexpected. It reports whether it has a destination.
func (e *Engine) matchInbound(transfer *inboundTransfer) bool {
	return !transfer.isClaimed && e.giveToReceive(transfer, e.takeMatchingReceive(transfer.channel, transfer.getInfo()))
}

// giveToReceive is matchInbound for the op that has matched, or nil.
func (e *Engine) giveToReceive(transfer *inboundTransfer, o *op) bool {
	if o == nil {
		e.queueUnexpected(transfer)
		return false
	}
	e.assignOrder(transfer)
	if o.flags&isClaim != 0 {
		e.completeClaim(o, transfer)
		return false
	}
	e.bindToReceive(transfer, o)
	return true
}

// assignOrder numbers a transfer in order of arrival, and reports whether it had no number before.
func (e *Engine) assignOrder(transfer *inboundTransfer) bool {
	if transfer.entry.Order != 0 {
		return false
	}
	e.inbound.lastOrder++
	transfer.entry.From, transfer.entry.Tag, transfer.entry.Order = transfer.member.rank, transfer.first.Word, e.inbound.lastOrder
	return true
}

func (e *Engine) queueUnexpected(transfer *inboundTransfer) {
	q := &transfer.member.team.queues[transfer.channel]
	if e.assignOrder(transfer) {
		q.messages.Add(&transfer.entry)
	} else {
		q.messages.Restore(&transfer.entry)
	}
	transfer.isUnexpected = true
	e.waiters.wakeProbes(&q.probes, transfer.member.rank, transfer.first.Word)
}

func (transfer *inboundTransfer) dequeueUnexpected() {
	transfer.member.team.queues[transfer.channel].messages.Remove(&transfer.entry)
	transfer.isUnexpected = false
}

// bindToReceive has a message arrive in the buffer of a receive.
func (e *Engine) bindToReceive(transfer *inboundTransfer, o *op) {
	transfer.op, o.transfer, o.member, o.stage = o, transfer, transfer.member, receiving
	if o.pipeline != nil && e.claimForDevice(transfer, o) {
		return
	}
	if o.packer != nil {
		e.setPackedDestination(transfer, o.packer)
	} else {
		e.setDestination(transfer, o.buf)
	}
	e.startReceiving(transfer)
}

// checkAnySource returns why a wildcard receive should not wait. It keeps a
// connection to one member that has not closed, so as to learn when all have.
// Even then this rank may send the message, until its caller awaits it.
func (t *Team) checkAnySource(awaited bool) error {
	if t.failedMember != nil {
		return t.failedMember.wrapPeerError(t.failedMember.conn.err)
	}
	for ; t.firstOpenPeerOffset < len(t.members); t.firstOpenPeerOffset++ {
		if m := &t.members[(t.rank+t.firstOpenPeerOffset)%len(t.members)]; !m.hasClosed() {
			t.e.connect(m.conn)
			return nil
		}
	}
	self := t.members[t.rank].conn
	traffic := self.getTraffic()
	hasSelfMessageInFlight := !self.channels[wire.TaggedChannel].queue.Empty() ||
		traffic.SentMessages() != traffic.ReceivedMessages
	switch {
	case len(t.members) == 1:
	case awaited && !hasSelfMessageInFlight:
		return errAllClosed
	case !t.e.stalls.onlySelfCanSend:
		t.e.stalls.onlySelfCanSend = true
		t.e.stalls.scheduleCheck()
	}
	return nil
}

// recheckWildcards fails the wildcard receives that can no longer match a message.
func (e *Engine) recheckWildcards() {
	e.abortAll(e.listPostedReceives(), func(o *op) error { return o.checkWildcard(o.isAwaited()) })
}

func (o *op) checkWildcard(awaited bool) error {
	if o.stage == posted && o.member == nil {
		return o.team.checkAnySource(awaited)
	}
	return nil
}

// Element describes the elements of a receive: their size in bytes, and in the top 8 bits their type.
// The type of bytes, and of elements that are not numbers, is zero and matches any other.
type Element uint64

// NewElement returns the Element with a size in bytes and a type.
func NewElement(size int, elementType arith.Type) Element {
	return Element(size) | Element(elementType)<<56
}

func (el Element) size() int { return int(el << 8 >> 8) }

// accepts reports whether a receive of el may take elements of type sent.
func (el Element) accepts(sent arith.Type) bool {
	expected := arith.Type(el >> 56)
	return sent == expected || sent == 0 || expected == 0
}

// checkMessage returns why a receive of el with capacity bytes cannot take a message, or nil.
func (el Element) checkMessage(m messageInfo, capacity int) error {
	switch {
	case m.size > 0 && !el.accepts(m.elementType):
		return fmt.Errorf("%w about the element type: the message from rank %d with tag %d has %v elements, but the receive has %v elements",
			ErrMismatch, m.from.rank, m.tag, m.elementType, arith.Type(el>>56))
	case m.size > capacity || m.size%el.size() != 0:
		return &TruncationError{m.from.rank, m.tag, m.size, capacity, el.size()}
	}
	return nil
}

// messageInfo describes a tagged message. size is in bytes.
type messageInfo struct {
	from        *Member
	tag         uint64
	size        int
	elementType arith.Type
}

func (transfer *inboundTransfer) getInfo() messageInfo {
	return messageInfo{transfer.member, transfer.first.Word, transfer.size, arith.Type(transfer.first.Aux())}
}

func (m messageInfo) getResult(el Element) Result {
	return Result{m.from.rank, m.tag, m.size / el.size()}
}
