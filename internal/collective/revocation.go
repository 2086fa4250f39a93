package collective

import (
	"errors"
	"fmt"
	"log/slog"
	"math"
	"slices"
	"sync/atomic"

	"github.com/weft/weft/internal/engine"
	"github.com/weft/weft/internal/ordered"
	"github.com/weft/weft/internal/wire"
)

// sequencer numbers the collectives of a team and revokes them, as ULFM's MPI_Comm_revoke does.
// It is the team's engine.CollectiveHook, and so exists before the team has members or a Group.
type sequencer struct {
	team *engine.Team
	// sequence is the number of the current or latest collective.
	sequence uint64
	// revocations is replaced under the engine lock, and never changed in place.
	revocations atomic.Pointer[[]revocation]
	group       atomic.Pointer[Group]
	// earlyCause is from a Revoke frame that arrived before the team had members.
	earlyCause *wire.Cause
}

// revocation fails the collectives numbered first to last. Earlier ones still finish on ranks that lag behind.
type revocation struct {
	first, last uint64
	err         error
	// status and cause are the contents of the Revoke frame.
	status wire.Status
	cause  wire.Cause
}

// maxRevocations bounds the invalid calls that a member may make ahead of the others without revoking the team permanently.
const maxRevocations = 256

// NewHook is the value for engine.Config.NewCollectiveHook.
func NewHook(team *engine.Team) engine.CollectiveHook { return &sequencer{team: team} }

func getSequencer(team *engine.Team) *sequencer { return team.CollectiveHook().(*sequencer) }

// advance numbers the next collective, and returns why it must fail, if it must. The caller holds the team lock.
func (s *sequencer) advance() (uint64, error) {
	sequence := s.sequence + 1
	ordered.StoreRelease(&s.sequence, sequence)
	return sequence, s.Err()
}

func (s *sequencer) Sequence() uint64 { return atomic.LoadUint64(&s.sequence) }

func (s *sequencer) Err() error {
	for _, r := range s.listRevocations() {
		if current := s.Sequence(); r.first <= current && current <= r.last {
			return r.err
		}
	}
	return s.team.Err()
}

// isRevoked reports whether any of the team's collectives is known to fail.
func (s *sequencer) isRevoked() bool { return s.revocations.Load() != nil }

func (s *sequencer) listRevocations() []revocation {
	if revocations := s.revocations.Load(); revocations != nil {
		return *revocations
	}
	return nil
}

// revoke makes the current collective, and all later ones, fail on every member.
func (s *sequencer) revoke(err error) {
	status, cause := wire.Canceled, wire.Cause{Rank: s.team.Rank(), Text: err.Error()}
	if revoked, ok := errors.AsType[*revokedError](err); ok {
		status, cause = revoked.status, revoked.cause
	} else if peer, ok := errors.AsType[*engine.PeerError](err); ok {
		status, cause = wire.PeerLost, wire.Cause{Rank: peer.Rank, Text: peer.Err.Error()}
		if errors.Is(err, engine.ErrClosed) {
			status = wire.TeamClosed
		} else if errors.Is(err, engine.ErrAborted) {
			status = wire.Canceled
		}
	} else if errors.Is(err, engine.ErrMismatch) {
		status = wire.Mismatch
	}
	if status == wire.Skipped {
		status = wire.Mismatch
	}
	first := s.Sequence()
	if mismatch, ok := errors.AsType[*mismatchError](err); ok {
		first = min(first, mismatch.sequence)
	}
	s.revokeFrom(first, status, cause)
}

// revokeCurrent follows an invalid call. That collective fails on any member that makes it, but later ones are unaffected.
func (s *sequencer) revokeCurrent(err error) {
	text := fmt.Sprintf("%v about a collective: rank %d made an invalid call: %v", engine.ErrMismatch, s.team.Rank(), err)
	s.revokeFrom(s.Sequence(), wire.Skipped, wire.Cause{Rank: s.team.Rank(), Text: text})
}

// AbortTeamCreation frees a team that this rank has failed to create, and revokes it on the
// members that have succeeded. The ranks in err are those of the parent team.
func AbortTeamCreation(team *engine.Team, err error) {
	status, cause := wire.Canceled, wire.Cause{Rank: team.Rank(), Text: "it failed to create the team: " + err.Error()}
	if failure, found := team.FindFailure(err); found {
		status, cause = wire.PeerLost, failure
	}
	if team.Size() > 0 {
		getSequencer(team).revokeFrom(0, status, cause)
	}
	team.Free(true)
}

func (s *sequencer) revokeFrom(first uint64, status wire.Status, cause wire.Cause) {
	s.team.Engine().RunLocked(func() {
		if s.team.Err() == nil {
			s.OnRevoke(first, status, cause)
		}
	})
}

// OnRevoke records a revocation, unless it is known, and forwards it.
func (s *sequencer) OnRevoke(first uint64, status wire.Status, cause wire.Cause) {
	if s.team.Size() == 0 {
		s.earlyCause = &cause
		return
	}
	last, current := uint64(math.MaxUint64), s.Sequence()
	if status == wire.Skipped {
		last = first
	}
	if last < current {
		return
	}
	var revocations []revocation
	for _, r := range s.listRevocations() {
		if r.first <= first && last <= r.last {
			return
		}
		if r.last >= current {
			revocations = append(revocations, r)
		}
	}
	if len(revocations) >= maxRevocations {
		last, status = math.MaxUint64, wire.Mismatch
		revocations = slices.DeleteFunc(revocations, func(r revocation) bool { return r.first >= first })
	}
	added := revocation{first, last, s.newRevokedError(status, cause), status, cause}
	revocations = append(revocations, added)
	s.revocations.Store(&revocations)

	s.team.Engine().LogLocked(slog.LevelWarn, "collectives revoked",
		"team_size", s.team.Size(), "from_call", first, "cause", added.err)
	// Forwarding to the members at distances 1, 2, 4 and so on reaches all despite failures.
	// Connected members get it too: they must know the cause before this rank aborts a transfer or closes.
	for distance := 1; distance < s.team.Size(); distance++ {
		m := s.team.Member((s.team.Rank() + distance) % s.team.Size())
		if distance&(distance-1) == 0 || m.IsConnectedLocked() {
			added.sendTo(m)
		}
	}
	s.team.AbortCollectiveLocked()
}

func (r revocation) sendTo(m *engine.Member) {
	m.SendControlLocked(wire.Revoke, uint16(r.status), r.first, r.cause.Append(nil))
}

func (s *sequencer) OnMembersSet() {
	if s.earlyCause != nil && s.earlyCause.Rank < s.team.Size() {
		s.OnRevoke(0, wire.Canceled, *s.earlyCause)
	}
}

func (s *sequencer) OnMemberConnected(m *engine.Member) {
	for _, r := range s.listRevocations() {
		r.sendTo(m)
	}
}

func (s *sequencer) OnMemberFailed(rank int, cause error) {
	s.OnRevoke(0, wire.PeerLost, wire.Cause{Rank: rank, Text: cause.Error()})
}

// revokedError is why some rank revoked a team's collectives.
type revokedError struct {
	status   wire.Status
	cause    wire.Cause
	sentinel error
}

func (e *revokedError) Error() string {
	if e.status == wire.Canceled {
		return "it aborted a collective of this team: " + e.cause.Text
	}
	return e.cause.Text
}

func (e *revokedError) Unwrap() error { return e.sentinel }

func (s *sequencer) newRevokedError(status wire.Status, cause wire.Cause) error {
	switch status {
	case wire.PeerLost:
		return s.team.Member(cause.Rank).NewFailureErrorLocked(&revokedError{status, cause, nil})
	case wire.TeamClosed:
		return &engine.PeerError{Rank: cause.Rank, Err: &revokedError{status, cause, engine.ErrClosed}}
	case wire.Mismatch, wire.Skipped:
		return &revokedError{status, cause, engine.ErrMismatch}
	}
	return &engine.PeerError{Rank: cause.Rank, Err: &revokedError{wire.Canceled, cause, engine.ErrAborted}}
}
