package engine

import (
	"cmp"
	"context"
	"fmt"

	"github.com/weft/weft/internal/match"
)

// Probe waits until a receive with this tag would match, and describes the message.
func (s *Source) Probe(ctx context.Context, tag uint64, element Element) (result Result, err error) {
	e := s.Team.e
	e.mu.lock()
	wait := waitCondition{expectedConn: s.getConn(), reason: forMessage, team: s.Team, channel: s.Channel, pattern: s.getPattern(tag)}
	waitErr := e.wait(ctx, &wait, func() (found bool) {
		result, found, err = s.findMessage(tag, element)
		if !found && err == nil && s.Team.hasClosingMember && wait.since != 0 && e.now()-wait.since >= e.config.StallTimeout {
			err = s.checkSendersClosing()
		}
		return found || err != nil
	})
	e.unlockAndHandOff()
	return result, cmp.Or(waitErr, err)
}

// TryProbe is Probe without the wait.
func (s *Source) TryProbe(tag uint64, element Element) (Result, bool, error) {
	e := s.Team.e
	e.mu.lock()
	e.poll(s.getConn())
	result, found, err := s.findMessage(tag, element)
	e.unlockAfterPoll()
	return result, found, err
}

func (s *Source) getConn() *conn {
	if s.Member == nil {
		return nil
	}
	return s.Member.conn
}

func (s *Source) findMessage(tag uint64, element Element) (Result, bool, error) {
	if transfer := s.Team.queues[s.Channel].messages.Find(s.getPattern(tag)); transfer != nil && s.Team.err == nil {
		if err := element.checkMessage(transfer.getInfo(), transfer.size); err != nil {
			return Result{}, false, err
		}
		return transfer.getInfo().getResult(element), true, nil
	}
	if err := s.checkSenders(true); err != nil {
		return Result{}, false, err
	}
	return Result{}, false, cmp.Or(s.Team.interruptErr, s.checkStalled())
}

// checkStalled returns an error if every rank that could send the next message has been blocked, for the stall timeout, by
// messages that nobody receives.
func (s *Source) checkStalled() error {
	blockedSender := s.Member
	for i := 0; s.Member == nil && i < len(s.Team.members); i++ {
		if m := &s.Team.members[i]; m.conn.channels[s.Channel].window.IsStalled() {
			blockedSender = m
		} else if i != s.Team.rank && !m.hasClosed() {
			return nil
		}
	}
	if blockedSender == nil || !blockedSender.conn.channels[s.Channel].window.IsStalled() {
		return nil
	}
	detail := "on another team"
	if transfer := s.Team.queues[s.Channel].messages.Find(match.Pattern{From: blockedSender.rank}); transfer != nil {
		detail = fmt.Sprintf("the first with tag %d", transfer.first.Word)
	}
	return blockedSender.wrapPeerError(fmt.Errorf("%w: the receive-buffer limit is filled by its unreceived messages, %s",
		ErrStalled, detail))
}
