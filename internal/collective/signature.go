package collective

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weft/weft/internal/engine"
	"github.com/weft/weft/internal/ordered"
	"github.com/weft/weft/internal/wire"
)

// Mismatched calls are detected in four ways: a message or flag has the wrong tag; a stalled call sends its signature
// around the team; an unexpected message belongs to a finished call; or a checkpoint finds different histories.

const (
	minWatchdogInterval, maxWatchdogInterval = 50 * time.Millisecond, 2 * time.Second
	// revocationTimeout is how long a rank that has detected a mismatch waits for one that can name both calls.
	revocationTimeout = 200 * time.Millisecond
)

// mismatchError is an ErrMismatch about the collective with a sequence number.
type mismatchError struct {
	error
	sequence uint64
}

func (e *mismatchError) Unwrap() error { return e.error }

func newMismatchError(sequence uint64, format string, args ...any) error {
	return &mismatchError{fmt.Errorf("%w about a collective: %s", engine.ErrMismatch, fmt.Sprintf(format, args...)), sequence}
}

// history holds the tags of the latest calls. Any goroutine may read it.
type history [32]struct{ tag, argumentHash uint64 }

func (h *history) record(sequence uint64, t tag, argumentHash Digest) {
	entry := &h[sequence%uint64(len(h))]
	ordered.StoreRelease(&entry.argumentHash, uint64(argumentHash))
	ordered.StoreRelease(&entry.tag, uint64(t))
}

// findCall returns this rank's call with a sequence number, if it has begun and is still in the history.
func (g *Group) findCall(sequence uint64) (t tag, argumentHash Digest, found bool) {
	entry, current := &g.history[sequence%uint64(len(g.history))], g.sequencer.Sequence()
	t = tag(ordered.LoadAcquire(&entry.tag))
	return t, Digest(ordered.LoadAcquire(&entry.argumentHash)), t != 0 && t.getSequence(current) == sequence
}

// checkTag returns an error if this rank is known to have made a different call with the sequence number of remote.
func (g *Group) checkTag(rank int, remote tag) error {
	sequence, size := remote.getSequence(g.sequencer.Sequence()), g.team.Size()
	local, argumentHash, found := g.findCall(sequence)
	if !found || local == remote.withoutLane() {
		return nil
	}
	return newMismatchError(sequence, "as collective %d of the team, rank %d called %s, but rank %d called %s",
		sequence, g.team.Rank(), local.describe(size, argumentHash), rank, remote.describe(size, argumentHash))
}

// newSequenceMismatch describes a member whose call has a different sequence number than local.
func (g *Group) newSequenceMismatch(local tag, rank int, remote tag) error {
	current, size := g.sequencer.Sequence(), g.team.Size()
	localSequence, remoteSequence := local.getSequence(current), remote.getSequence(current)
	_, argumentHash, _ := g.findCall(localSequence)
	return newMismatchError(min(localSequence, remoteSequence),
		"rank %d called %s as collective %d of the team, but received rank %d's %s, its collective %d",
		g.team.Rank(), local.describe(size, argumentHash), localSequence, rank, remote.describe(size, argumentHash), remoteSequence)
}

// ExplainTagMismatch describes a member whose message or flag has an unexpected tag.
func (g *Group) ExplainTagMismatch(expectedTag uint64, rank int, actualTag uint64) error {
	expected, actual := tag(expectedTag), tag(actualTag)
	if err := g.checkTag(rank, actual); err != nil {
		return err
	}
	if sequence := expected.getSequence(g.sequencer.Sequence()); actual.getSequence(sequence) > sequence {
		// Only that member knows which call it made with this sequence number.
		g.sendSignature(rank, sequence, expected)
		g.WaitForRevocation()
		if err := g.findMismatch(); err != nil {
			return err
		}
	}
	return g.newSequenceMismatch(expected, rank, actual)
}

// ExplainLengthMismatch describes a member that is in the current call, but sends an unexpected number of bytes.
func (g *Group) ExplainLengthMismatch(rank, expected, actual int) error {
	if g.views != nil && g.views.isSumming {
		return g.explainStagedLength(rank, actual)
	}
	return g.newLengthMismatch(rank, expected, actual)
}

func (g *Group) newLengthMismatch(rank, expected int, actual any) error {
	sequence := g.sequencer.Sequence()
	current, argumentHash, _ := g.findCall(sequence)
	return newMismatchError(sequence, "in %s, collective %d of the team, rank %d expects %d bytes from rank %d, which sends %v",
		current.describe(g.team.Size(), argumentHash), sequence, g.team.Rank(), expected, rank, actual)
}

// WaitForRevocation implements shmem.Team.
func (g *Group) WaitForRevocation() {
	ctx, cancel := context.WithTimeout(g.Ctx, revocationTimeout)
	defer cancel()
	_ = g.waitUntil(ctx, nil, func() bool { return g.sequencer.Err() != nil }) // The caller handles a timeout.
}

// sendSignature has a member, and those after it, compare their call of that sequence number with local.
func (g *Group) sendSignature(to int, sequence uint64, local tag) {
	signature := wire.CallSignature{Rank: g.team.Rank(), Tag: uint64(local)}
	g.team.Engine().RunLocked(func() { g.sendSignatureLocked(to, sequence, signature) })
}

func (g *Group) sendSignatureLocked(to int, sequence uint64, signature wire.CallSignature) {
	if to != signature.Rank {
		g.team.Member(to).SendControlLocked(wire.CheckSignature, 0, sequence, signature.Append(nil))
	}
}

// OnCheckSignature revokes the team if this rank made a different call. Otherwise it forwards
// the signature, until that reaches a member that is in the call or has yet to make it.
func (s *sequencer) OnCheckSignature(sequence uint64, signature wire.CallSignature) {
	g, current := s.group.Load(), s.Sequence()
	if g == nil || sequence > current {
		return
	}
	err := g.checkTag(signature.Rank, tag(signature.Tag))
	if err != nil && tag(signature.Tag).getSequence(current) == sequence {
		s.OnRevoke(sequence, wire.Mismatch, wire.Cause{Rank: s.team.Rank(), Text: err.Error()})
	} else if sequence < current || g.isUnlocked() {
		g.sendSignatureLocked((s.team.Rank()+1)%s.team.Size(), sequence, signature)
	}
}

// findMismatch returns a mismatch that a member has reported, or that an unexpected message shows, even on a closed team.
func (g *Group) findMismatch() (err error) {
	if err := g.sequencer.Err(); errors.Is(err, engine.ErrMismatch) {
		if revoked, ok := errors.AsType[*revokedError](err); !ok || revoked.status != wire.Skipped {
			return err
		}
	}
	g.team.Engine().RunLocked(func() {
		for rank := 0; rank < g.team.Size() && err == nil; rank++ {
			if remote, found := g.team.Member(rank).ProbeCollectiveLocked(); found {
				err = g.checkUnexpectedMessage(rank, tag(remote))
			}
		}
	})
	return err
}

// checkUnexpectedMessage returns an error if no call of this rank will receive a message that has arrived.
func (g *Group) checkUnexpectedMessage(from int, remote tag) error {
	current := g.sequencer.Sequence()
	if local, _, found := g.findCall(remote.getSequence(current)); found && local.matchesWithChecksum(remote) {
		remote = local
	}
	if err := g.checkTag(from, remote); err != nil || remote.getSequence(current) >= current {
		return err
	}
	local, _, _ := g.findCall(current)
	return g.newSequenceMismatch(local, from, remote)
}

// watchdog checks periodically, while calls are waiting, whether one has stalled.
type watchdog struct {
	armed        atomic.Bool
	mu           sync.Mutex
	timer        *time.Timer
	interval     time.Duration
	lastSequence uint64
}

// armWatchdog precedes a wait that a mismatch could make endless.
func (g *Group) armWatchdog() {
	w := &g.watchdog
	if w.armed.Load() {
		return
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if !w.armed.CompareAndSwap(false, true) || g.freed.Load() {
		return
	}
	w.lastSequence, w.interval = g.sequencer.Sequence(), minWatchdogInterval
	w.timer.Reset(w.interval)
}

func (g *Group) checkForStall() {
	w := &g.watchdog
	w.mu.Lock()
	defer w.mu.Unlock()
	w.armed.Store(false) // A call that takes the team lock from now on arms it again.
	if g.freed.Load() || g.isUnlocked() {
		return
	}
	w.interval = min(2*w.interval, maxWatchdogInterval)
	if sequence := g.sequencer.Sequence(); sequence != w.lastSequence {
		w.lastSequence, w.interval = sequence, minWatchdogInterval
	} else if err := g.findMismatch(); err != nil {
		g.sequencer.revoke(err)
	} else if local, _, found := g.findCall(sequence); found {
		g.sendSignature((g.team.Rank()+1)%g.team.Size(), sequence, local)
	}
	w.armed.Store(true)
	w.timer.Reset(w.interval)
}
