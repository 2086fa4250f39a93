package engine

import (
	"cmp"
	"slices"
)

// Done returns a channel that is closed once EndErr is not nil. It connects to the member, which only then reports its close.
func (m *Member) Done() <-chan struct{} {
	e, t := m.e, m.team
	e.mu.lock()
	defer e.unlockAndHandOff()
	if m.done == nil {
		m.done = make(chan struct{})
		t.watchedMembers = append(t.watchedMembers, m)
		if m.getEndErr() == nil {
			e.connect(m.conn)
		}
		t.signalEndedMembers()
	}
	return m.done
}

// EndErr returns why no more active messages can be expected from the member, or nil.
func (m *Member) EndErr() error {
	m.e.mu.lock()
	defer m.e.mu.unlock()
	return m.getEndErr()
}

func (m *Member) getEndErr() error {
	switch {
	case m.team.err != nil || m.conn.err != nil:
		return cmp.Or(m.team.err, m.wrapPeerError(m.conn.err))
	case m.closed:
		return m.wrapPeerError(errPeerClosedTeam)
	case m.conn.closing:
		return m.wrapPeerError(errPeerClosed)
	}
	return nil
}

// signalEndedMembers follows each event that can end a member.
func (t *Team) signalEndedMembers() {
	t.watchedMembers = slices.DeleteFunc(t.watchedMembers, func(m *Member) bool {
		hasEnded := m.getEndErr() != nil
		if hasEnded {
			close(m.done)
		}
		return hasEnded
	})
}
