// Package collective runs a team's collectives: it orders the calls, checks that the ranks agree on them, selects an
// algorithm from package algorithm or shmem, and revokes the team on failure. See docs/collectives.md.
package collective

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weft/weft/internal/collective/shmem"
	"github.com/weft/weft/internal/device"
	"github.com/weft/weft/internal/engine"
	"github.com/weft/weft/internal/memory"
	"github.com/weft/weft/internal/ordered"
)

// Resources is what a group needs from its endpoint.
type Resources struct {
	Location Location
	// FetchFile returns the memory file of a segment of a rank of the job.
	FetchFile func(ctx context.Context, jobRank int, key uint64) (*os.File, error)
	Segments  *memory.Table
	Mappings  *memory.MappingCache
	// WorkspaceCount counts the workspaces that the endpoint's groups have mapped.
	WorkspaceCount *atomic.Int32
	// DeviceChunkSize, if not 0, replaces the size of the chunks of a collective on buffers.
	DeviceChunkSize int
}

// Group runs the collectives of one team, one at a time.
type Group struct {
	// lockState is the team lock. It is held for a whole call, and guards the fields up to the blank line.
	lockState uint64
	dispatcher
	network    teamNetwork
	deviceCall deviceCall
	setup      setupState
	// isTraced is set while the engine may be tracing, which the fast paths do not. counts is set with the workspace.
	isTraced bool
	counts   *workspaceCounts
	// lastFailed is the sequence number of the latest call that has returned an error.
	lastFailed uint64
	// rmaErr is the failure of a one-sided operation that the current barrier has completed.
	rmaErr error
	// views is set during a call with layouts.
	views *Views
	// shortVector is the scratch memory of TryAllreduceLayout.
	shortVector [alwaysFlatSize]byte

	queuedBlockingCalls   atomic.Int32
	team                  *engine.Team
	sequencer             *sequencer
	resources             Resources
	history               history
	queue                 queue
	bufferLock            bufferLock
	watchdog              watchdog
	freed                 atomic.Bool
	freeViews, freeSparse sync.Pool
	// mapping holds the region of workspace, and is set before it.
	workspace atomic.Pointer[shmem.Workspace]
	mapping   *memory.Mapping
	// creationCounts counts the calls of CreateTeam for each list of ranks. queue.mu guards it.
	creationCounts map[Digest]uint64
	// These watch, for CreateTeam, a member that may close the team and a list of ranks of which one may fail.
	closeMonitors   monitorSet[int]
	failureMonitors monitorSet[Digest]
}

// The values of Group.lockState.
const unlocked, lockedByOther, lockedByBlockingCall = 0, 1, 2

// NewGroup returns the group of a team that has its members.
func NewGroup(team *engine.Team, resources Resources) *Group {
	g := &Group{team: team, sequencer: getSequencer(team), resources: resources, setup: setupState{nextSequence: setupCall}}
	if team.Size() == 2 {
		g.setup.nextSequence = pairSetupCall
	}
	g.network = teamNetwork{group: g, team: team, state: &g.State}
	g.queue.workerFunc = g.runWorker
	g.creationCounts = map[Digest]uint64{}
	g.watchdog.timer = time.AfterFunc(maxWatchdogInterval, g.checkForStall)
	g.watchdog.timer.Stop()
	g.init(&g.network, &team.Engine().Buffers, team.Rank(), team.Size())
	g.sequencer.group.Store(g)
	return g
}

// Run makes a call on the caller's goroutine, once the team's earlier calls have ended.
func (g *Group) Run(ctx context.Context, c *Call) error {
	if !g.tryLockForBlockingCall() {
		return g.runQueued(ctx, c)
	}
	sequence, err := g.sequencer.advance()
	if err == nil {
		err = g.runCall(ctx, c, sequence)
	}
	return g.unlock(err)
}

func (g *Group) tryLock() bool {
	return atomic.CompareAndSwapUint64(&g.lockState, unlocked, lockedByOther)
}
func (g *Group) isUnlocked() bool { return atomic.LoadUint64(&g.lockState) == unlocked }

func (g *Group) tryLockForBlockingCall() bool {
	return g.queue.length.Load() == 0 && atomic.CompareAndSwapUint64(&g.lockState, unlocked, lockedByBlockingCall)
}

// unlock releases the team lock. If err is not nil, it revokes the team and returns the root cause.
func (g *Group) unlock(err error) error {
	if err != nil {
		// A member that aborted or closed because of a revocation is not the cause.
		isClosed := errors.Is(err, engine.ErrClosed) && !errors.Is(err, device.ErrRegionClosed)
		if g.sequencer.isRevoked() && (errors.Is(err, engine.ErrAborted) || isClosed) {
			err = cmp.Or(g.sequencer.Err(), err)
		}
		g.lastFailed = g.sequencer.Sequence()
		g.sequencer.revoke(err)
	}
	if g.rmaErr != nil {
		err = cmp.Or(err, g.rmaErr)
		g.rmaErr = nil
	}
	ordered.StoreRelease(&g.lockState, unlocked)
	if g.queue.workerParked.Load() {
		g.queue.workerParked.Store(false)
		g.team.Engine().Notify()
	}
	return err
}

// runQueued makes a blocking call behind the nonblocking ones. Concurrent blocking
// calls have no order, so members could match them differently: that revokes the team.
func (g *Group) runQueued(ctx context.Context, c *Call) error {
	count := g.queuedBlockingCalls.Add(1)
	defer g.queuedBlockingCalls.Add(-1)
	if count == 1 && atomic.LoadUint64(&g.lockState) != lockedByBlockingCall {
		_, err := g.Start(c).Wait(ctx)
		return err
	}
	if err := g.team.Err(); err != nil {
		return err
	}
	sequence, other := g.sequencer.Sequence(), "another collective"
	if current, argumentHash, found := g.findCall(sequence); found {
		other = current.describe(g.team.Size(), argumentHash)
	}
	err := newMismatchError(sequence, "rank %d made concurrent blocking calls on one team, which have no order: "+
		"%v while it was in %s; give each goroutine a team from Duplicate", g.team.Rank(), c.Kind, other)
	g.sequencer.revoke(err)
	return fmt.Errorf("%w: %w", engine.ErrInvalid, err)
}

func (g *Group) runCall(ctx context.Context, c *Call, sequence uint64) error {
	g.prepareCall(ctx, c, sequence)
	g.runCounted(c)
	return g.getResult()
}

// prepareCall does not access the call's buffers.
func (g *Group) prepareCall(ctx context.Context, c *Call, sequence uint64) {
	tag, argumentHash := c.computeTag(sequence, g.all.Size)
	g.beginCall(ctx, sequence, tag, argumentHash)
	if c.Kind == Barrier && g.team.HasPendingRMA() {
		g.rmaErr, g.Err = g.team.CompleteRMA(ctx)
	}
	if sequence >= g.setup.nextSequence || !g.setup.isDone || c.Kind == Close {
		g.runSetupAndCheckpoint(c, sequence)
	}
}

func (g *Group) beginCall(ctx context.Context, sequence uint64, t tag, argumentHash Digest) {
	g.Ctx, g.Err, g.Tag = ctx, nil, uint64(t)
	g.history.record(sequence, t, argumentHash)
	g.setup.tagDigest = g.setup.tagDigest.With(uint64(t))
}

func (g *Group) runAlgorithm(c *Call) {
	if w := g.all.workspace; w != nil && g.tryDispatchShort(w, c) {
		return
	}
	switch {
	case c.Views != nil:
		g.runWithLayouts(c)
		return
	case c.Sparse != nil:
		g.runSparse(c.Sparse)
		return
	}
	if w := g.workspace.Load(); w != nil {
		w.BeginCall(len(c.Dst), c.Kind.Rooted() && c.Kind != Broadcast)
	}
	if c.Spans != nil {
		g.runOnBuffers(c)
	} else {
		g.dispatch(c)
	}
}

func (g *Group) getResult() error {
	if g.freed.Load() {
		return g.team.Err() // Free has cleared the workspace, perhaps while it was being read.
	}
	return g.Err
}

// Abandon fails, on every member, the calls that this rank has not finished. It must precede freeing the team.
func (g *Group) Abandon(cause error) {
	if !g.tryLock() {
		g.sequencer.revoke(cause)
		return
	}
	_, _ = g.sequencer.advance() // That call fails in any case.
	_ = g.unlock(cause)          // The caller has its own error.
}

// CheckPendingMismatch returns a mismatch that no call of this rank has reported. It is for a team that is closing.
func (g *Group) CheckPendingMismatch() error {
	if !g.tryLock() {
		return nil
	}
	defer g.unlock(nil) //nolint:errcheck // It returns its argument.
	if g.lastFailed == g.sequencer.Sequence() {
		return nil
	}
	g.lastFailed = g.sequencer.Sequence()
	if w := g.workspace.Load(); w != nil {
		if expected, rank, actual, found := w.FindMismatch(); found {
			return cmp.Or(g.checkTag(rank, tag(actual)), g.newSequenceMismatch(tag(expected), rank, tag(actual)))
		}
	}
	return g.findMismatch()
}

// Close tells the members that wait in the workspace that this rank has closed. The team must already reject new calls.
func (g *Group) Close() {
	if w := g.workspace.Load(); w != nil {
		w.MarkClosed(g.sequencer.isRevoked())
	}
}

// Free is Close, and frees the workspace.
func (g *Group) Free() error {
	g.freed.Store(true)
	g.watchdog.mu.Lock()
	g.watchdog.timer.Stop()
	g.watchdog.mu.Unlock()
	w := g.workspace.Swap(nil)
	if w == nil {
		return nil
	}
	w.MarkClosed(g.sequencer.isRevoked())
	g.resources.WorkspaceCount.Add(-1)
	return g.mapping.Close()
}
