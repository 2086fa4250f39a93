package collective

import (
	"cmp"
	"context"
	"errors"

	"github.com/weft/weft/internal/collective/algorithm"
	"github.com/weft/weft/internal/engine"
	"github.com/weft/weft/internal/wire"
)

// sender is the sending half of an algorithm.Network on the engine.
type sender struct {
	team  *engine.Team
	state *algorithm.State
	sends []engine.Request
}

func (s *sender) StartSend(to int, src []byte) {
	m := s.team.Member(to)
	r := m.TrySendShort(wire.CollectiveChannel, s.state.Tag, src, 0)
	if !r.Started() {
		r = m.StartSend(wire.CollectiveChannel, s.state.Tag, src, 0, false)
	}
	if r != engine.Succeeded() {
		s.sends = append(s.sends, r)
	}
}

// teamNetwork is the algorithm.Network of a team's collectives. Members send in
// call order, so a receive matches the sender's next message with any tag, and then checks the tag.
type teamNetwork struct {
	sender
	group    *Group
	receives []postedReceive
}

type postedReceive struct {
	request    engine.Request
	from, size int
}

func (n *teamNetwork) getSource(from int) engine.Source {
	return engine.Source{Team: n.team, Member: n.team.Member(from), Mask: engine.OutOfBand, Channel: wire.CollectiveChannel}
}

func (n *teamNetwork) StartReceive(from int, dst []byte) {
	source := n.getSource(from)
	n.receives = append(n.receives, postedReceive{source.StartRecv(0, dst, len(dst), 1), from, len(dst)})
}

func (n *teamNetwork) Receive(ctx context.Context, from int, dst []byte) error {
	if n.group.bufferLock.inUse {
		n.StartReceive(from, dst)
		return n.waitForReceives(ctx, nil)
	}
	n.group.armWatchdog()
	source := n.getSource(from)
	result, err := source.Recv(ctx, 0, dst, len(dst), 1)
	return n.checkReceived(from, len(dst), result, err)
}

func (n *teamNetwork) WaitAll(ctx context.Context, err error) error {
	err = n.waitForReceives(ctx, err)
	for _, r := range n.sends {
		_, sendErr := n.waitForRequest(ctx, r, err)
		err = cmp.Or(err, sendErr)
	}
	n.sends = n.sends[:0]
	return err
}

func (n *teamNetwork) waitForReceives(ctx context.Context, err error) error {
	for _, r := range n.receives {
		result, receiveErr := n.waitForRequest(ctx, r.request, err)
		if err == nil {
			err = n.checkReceived(r.from, r.size, result, receiveErr)
		}
	}
	n.receives = n.receives[:0]
	return err
}

// waitForRequest first revokes the team and cancels r, if the call has failed with callErr.
func (n *teamNetwork) waitForRequest(ctx context.Context, r engine.Request, callErr error) (engine.Result, error) {
	if callErr != nil {
		n.group.sequencer.revoke(callErr)
		r.Cancel()
	}
	n.group.armWatchdog()
	n.group.bufferLock.unlock()
	result, err := r.Wait(ctx)
	n.group.bufferLock.relock()
	return result, err
}

func (n *teamNetwork) checkReceived(from, size int, result engine.Result, err error) error {
	if err != nil {
		truncation, ok := errors.AsType[*engine.TruncationError](err)
		if !ok {
			return err
		}
		result.Tag, result.Len = truncation.Tag, truncation.Size
	}
	if v := n.group.views; v != nil && v.isSumming {
		result.Tag = uint64(v.takeChecksum(tag(n.group.Tag), tag(result.Tag)))
	}
	switch {
	case result.Tag != n.state.Tag:
		return n.group.ExplainTagMismatch(n.group.Tag, from, result.Tag)
	case result.Len != size:
		return n.group.ExplainLengthMismatch(from, size, result.Len)
	}
	return nil
}
