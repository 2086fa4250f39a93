package collective

import (
	"cmp"
	"context"
	"runtime"
	"sync"
	"sync/atomic"

	"github.com/weft/weft/internal/engine"
	"github.com/weft/weft/internal/list"
)

// maxFreeTasks bounds the free list after many calls were started at once.
const maxFreeTasks = 1024

// queue holds the nonblocking calls of a team in order. A worker goroutine runs them,
// except that a goroutine which waits for the first call runs that one itself.
type queue struct {
	// length counts the tasks, for readers without the lock.
	length atomic.Int64
	// workerParked is set when the worker has parked until a blocking call ends.
	workerParked atomic.Bool

	mu    sync.Mutex
	tasks list.List[task]
	free  list.FreeList[task]
	// running is set while the first task holds the team lock, and hasWorker while there is a worker.
	running, hasWorker bool
	// workerFunc is the method value of runWorker, which would otherwise be allocated for each start.
	workerFunc func()
}

// RequestWakeup implements engine.Sleeper.
func (q *queue) RequestWakeup() (unfenced bool) { return !q.workerParked.Swap(true) }

// task is a nonblocking call. It implements engine.Task.
type task struct {
	node  list.Node[task]
	group *Group
	done  chan struct{}
	call  Call
	// request is zero once it has ended.
	request engine.Request
	// cause is why the call was canceled or rejected.
	cause error
	// hasWaiter is set if a goroutine waits on done, and will recycle the task.
	hasWaiter, queued bool
}

// Start starts a call, behind those that were started before. It does not wait.
func (g *Group) Start(c *Call) engine.Request {
	g.queue.mu.Lock()
	defer g.queue.mu.Unlock()
	t := g.enqueueTask()
	t.call = *c
	t.request = g.team.Engine().StartTask(t)
	g.startWorkerIfNeeded()
	return t.request
}

// Skip replaces a call whose arguments are invalid, so that the other members do not wait for it.
func (g *Group) Skip(cause error) {
	q := &g.queue
	q.mu.Lock()
	defer q.mu.Unlock()
	g.enqueueTask().cause = cause
	if q.length.Load() == 1 && g.tryLock() {
		g.runFirstTask(context.Background())
	}
	g.startWorkerIfNeeded()
}

func (g *Group) enqueueTask() *task {
	q := &g.queue
	t := q.free.Get()
	if t == nil {
		t = &task{group: g, done: make(chan struct{}, 1)}
		t.node.Item = t
	}
	q.tasks.PushBack(&t.node)
	t.queued = true
	q.length.Add(1)
	return t
}

func (q *queue) recycleTask(t *task) {
	t.call, t.cause = Call{}, nil
	q.free.Put(t, maxFreeTasks)
}

func (g *Group) startWorkerIfNeeded() {
	if q := &g.queue; !q.hasWorker && !q.running && !q.tasks.Empty() {
		q.hasWorker = true
		go q.workerFunc()
	}
}

func (g *Group) runWorker() {
	q := &g.queue
	q.mu.Lock()
	for !q.tasks.Empty() && !q.running {
		if g.tryLock() {
			g.runFirstTask(context.Background())
			continue
		}
		q.mu.Unlock()
		if err := g.team.Engine().WaitUntil(context.Background(), q, g.isUnlocked); err != nil {
			runtime.Gosched() // The engine has stopped, so the call that holds the team lock is ending.
		}
		q.mu.Lock()
	}
	q.hasWorker = false
	q.mu.Unlock()
}

// runFirstTask runs the first call of the queue, releasing q.mu meanwhile. It releases the team lock, which the caller holds.
func (g *Group) runFirstTask(ctx context.Context) {
	q := &g.queue
	t := q.tasks.Front().Item
	sequence, err := g.sequencer.advance()
	switch {
	case t.call.Kind == invalidCall:
		g.history.record(sequence, newTag(invalidCall, sequence), 0)
		g.lastFailed = sequence
		g.sequencer.revokeCurrent(t.cause)
		err = nil
	case err == nil && t.cause == nil:
		q.running = true
		q.mu.Unlock()
		err = g.runRevocableCall(ctx, &t.call, sequence)
		q.mu.Lock()
		q.running = false
		fallthrough
	default:
		err = cmp.Or(t.cause, err)
	}
	q.tasks.Remove(&t.node)
	t.queued = false
	q.length.Add(-1)
	t.complete(g.unlock(err))
	if !t.hasWaiter {
		q.recycleTask(t)
	}
}

// complete ends the request, unless it has ended.
func (t *task) complete(err error) {
	if !t.request.Started() {
		return
	}
	t.group.team.Engine().EndTask(t.request, engine.Result{}, err)
	t.request = engine.Request{}
	if t.hasWaiter {
		t.done <- struct{}{}
	}
}

func (t *task) isFirst() bool { return t.group.queue.tasks.Front() == &t.node }

// Wait implements engine.Task.
func (t *task) Wait(ctx context.Context, r engine.Request) {
	g, q := t.group, &t.group.queue
	q.mu.Lock()
	defer q.mu.Unlock()
	switch {
	case t.request != r || t.hasWaiter:
		return
	case t.isFirst() && !q.running && g.tryLock():
		g.runFirstTask(ctx)
		g.startWorkerIfNeeded()
		return
	}
	t.hasWaiter = true
	q.mu.Unlock()
	select {
	case <-t.done:
	case <-ctx.Done():
		t.Cancel(r, ctx.Err())
		<-t.done
	}
	// A call that was canceled before it ran stays in the queue, to fail on the other members.
	q.mu.Lock()
	t.hasWaiter = false
	if !t.queued {
		q.recycleTask(t)
	}
}

// Cancel implements engine.Task.
func (t *task) Cancel(r engine.Request, cause error) {
	q := &t.group.queue
	q.mu.Lock()
	defer q.mu.Unlock()
	if t.request != r || t.cause != nil {
		return
	}
	t.cause = cause
	if q.running && t.isFirst() {
		t.group.sequencer.revoke(cause)
	} else {
		t.complete(cause)
	}
}

// bufferLock guards the buffers of a nonblocking call, each of whose goroutines holds mu for reading except while it waits.
//
// A Wait in a handler must return at once, with the buffers released. But the call cannot end before the handler does,
// which may even be running on its stack. So the buffers are revoked while the call waits, and it is unwound afterwards.
type bufferLock struct {
	mu sync.RWMutex
	// inUse is set from the call's first access to the buffers to its end. revoked is permanent.
	inUse, revoked bool
}

// revokedPanic unwinds a revoked call, whose remaining steps would still make local copies.
type revokedPanic struct{}

func (l *bufferLock) unlock() {
	if l.inUse {
		l.mu.RUnlock()
	}
}

func (l *bufferLock) relock() {
	if l.inUse {
		l.mu.RLock()
		if l.revoked {
			panic(revokedPanic{})
		}
	}
}

// recoverIfRevoked is deferred by a goroutine that calls relock.
func (l *bufferLock) recoverIfRevoked() {
	if l.inUse && l.revoked {
		if p := recover(); p != nil && p != (revokedPanic{}) {
			panic(p)
		}
	}
}

// waitUntil waits in the engine, without the buffer lock.
func (g *Group) waitUntil(ctx context.Context, sleeper engine.Sleeper, condition func() bool) error {
	g.bufferLock.unlock()
	defer g.bufferLock.relock()
	return g.team.WaitUntil(ctx, sleeper, condition)
}

// runRevocableCall is runCall for a nonblocking call.
func (g *Group) runRevocableCall(ctx context.Context, c *Call, sequence uint64) (err error) {
	g.prepareCall(ctx, c, sequence)
	l := &g.bufferLock
	l.mu.RLock()
	l.inUse = true
	defer func() {
		revoked := l.revoked
		l.inUse = false
		l.mu.RUnlock()
		if revoked {
			for n := range g.allNetworks {
				err = n.WaitAll(ctx, engine.ErrAborted)
			}
		}
	}()
	defer l.recoverIfRevoked()
	if !l.revoked {
		g.runCounted(c)
	}
	return g.getResult()
}

// Revoke implements engine.Task.
func (t *task) Revoke(r engine.Request, cause error) {
	g := t.group
	t.Cancel(r, cause)
	g.queue.mu.Lock()
	running := t.request == r
	g.queue.mu.Unlock()
	if !running {
		return
	}
	g.bufferLock.mu.Lock()
	defer g.bufferLock.mu.Unlock()
	g.bufferLock.revoked = true
	if !g.bufferLock.inUse {
		return
	}
	for n := range g.allNetworks {
		for _, receive := range n.receives {
			receive.request.Revoke()
		}
		for _, send := range n.sends {
			send.Revoke()
		}
	}
}
