package launch

import (
	"context"
	"fmt"
	"os"
	"runtime"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/weft/weft/internal/hostlist"
)

// localBackend runs ranks as children of this process.
type localBackend struct {
	spec    Spec
	paths   []string  // the executables, by program index
	batch   rankBatch // the ranks that startRanks starts
	stdinFD uintptr   // rank 0's standard input

	exitEvents  chan rankExit
	isSubreaper bool

	mu       sync.Mutex
	rankOf   map[int]int // by process id, for ranks that are running
	hasEnded bool        // no process is left, and none may start
}

func newLocalBackend(spec Spec, paths []string, batch rankBatch) *localBackend {
	return &localBackend{
		spec: spec, paths: paths, batch: batch,
		exitEvents: make(chan rankExit, len(batch.Slots)), rankOf: make(map[int]int, len(batch.Slots)),
	}
}

func (b *localBackend) startRanks(attach attachFunc) *failure {
	// Not before the build: the go command may deliberately leave a background process running.
	b.isSubreaper = becomeSubreaper()
	defer func() { go b.reapAll() }()
	return b.startBatch(b.batch, attach)
}

func (b *localBackend) prepareBatch(_ context.Context, _ hostlist.Host, batch rankBatch) (batchStarter, *failure) {
	return batchStarter{func(attach attachFunc) *failure { return b.startBatch(batch, attach) }, func() {}}, nil
}

func (b *localBackend) startBatch(batch rankBatch, attach attachFunc) *failure {
	// A child inherits the CPU mask of the thread that starts it, so the Go
	// runtime in a rank sees its own CPUs from the first instruction.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()

	sp, err := newSpawner(b.spec, b.paths, batch, b.stdinFD)
	if err != nil {
		return newFailure(statusFailed, "cannot start the job: %v", err)
	}
	defer sp.close()
	for _, slot := range batch.Slots {
		child, failed := b.spawnRank(sp, slot)
		if failed != nil {
			return failed
		}
		if !attach(slot.Rank, rankStreams{child.stdout, child.stderr, child.pmi, child.monitor}) {
			break
		}
	}
	return nil
}

// spawnRank holds b.mu, so that reapAll knows every process that it reaps.
func (b *localBackend) spawnRank(sp *spawner, slot rankSlot) (rankProcess, *failure) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.hasEnded {
		return rankProcess{}, newJobEndedFailure()
	}
	child, err := sp.spawnRank(slot)
	if err != nil {
		name := fmt.Sprintf("%s as rank %d", b.spec.Programs[slot.ProgramIndex].Command[0], slot.Index)
		return child, newExecFailure(name, explainExecError(b.paths[slot.ProgramIndex], err))
	}
	b.rankOf[child.pid] = slot.Rank
	return child, nil
}

func (b *localBackend) reapAll() {
	defer close(b.exitEvents)
	for hasEnded := false; !hasEnded; {
		pid, status, err := reapChild(-1)
		b.mu.Lock()
		rank, isRank := b.rankOf[pid]
		delete(b.rankOf, pid)
		hasEnded = err != nil && len(b.rankOf) == 0
		b.hasEnded = hasEnded
		b.mu.Unlock()
		if isRank {
			b.exitEvents <- rankExit{rank: rank, failure: newExitFailure(status), killed: status.Signaled()}
		}
	}
}

func (b *localBackend) getExits() <-chan rankExit { return b.exitEvents }

func (b *localBackend) signalAll(sig syscall.Signal) {
	groups := listSessionGroups(os.Getpid())
	b.mu.Lock()
	for pid := range b.rankOf { // in case the processes cannot be listed
		groups[pid] = true
	}
	b.mu.Unlock()
	signalGroups(groups, sig)
	if sig == unix.SIGKILL {
		killSession(os.Getpid())
	}
}

func (b *localBackend) stopWaiting() {
	if !b.isSubreaper {
		killSession(os.Getpid())
	}
}

func (b *localBackend) wait()  {}
func (b *localBackend) close() {}
