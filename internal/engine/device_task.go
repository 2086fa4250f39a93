package engine

import (
	"context"
	"sync"

	"github.com/weft/weft/internal/goroutine"
)

// deviceWork is an operation that calls a driver. run is called without the lock. revocation ends only at Revoke, and ctx
// at Cancel too.
type deviceWork interface {
	run(ctx, revocation context.Context) (Result, error)
	// cancelOps cancels the ops of the work. It is called by a handler that runs inside a wait of run.
	cancelOps()
}

// deviceTask is the Task that runs a deviceWork on a goroutine. It is reused, with its contexts unless they have ended.
type deviceTask struct {
	e    *Engine
	work deviceWork
	// start is run, bound once so that starting it does not allocate.
	start           func()
	ctx, revocation context.Context
	cancel, revoke  context.CancelCauseFunc
	// ended is sent to once for each of waiterCount.
	ended chan struct{}

	mu sync.Mutex
	// request is zero once it has ended.
	request     Request
	waiterCount int
	// runner is the goroutine, once it has started.
	runner goroutine.ID
	// streamHold is the work of ReleaseAfter.
	streamHold streamHold
}

// startDeviceTask must be called without the lock.
func (e *Engine) startDeviceTask(work deviceWork) Request { return e.newDeviceTask().begin(work) }

func (e *Engine) newDeviceTask() *deviceTask {
	t, _ := e.devices.tasks.Get().(*deviceTask)
	if t == nil {
		t = &deviceTask{e: e, ended: make(chan struct{})}
		t.start = t.run
		t.revocation, t.revoke = context.WithCancelCause(context.Background())
		t.ctx, t.cancel = context.WithCancelCause(t.revocation)
	}
	return t
}

func (t *deviceTask) begin(work deviceWork) Request {
	r := t.e.StartTask(t)
	t.mu.Lock()
	t.work, t.request = work, r
	t.mu.Unlock()
	t.e.devices.goroutines.Go(t.start)
	return r
}

func (t *deviceTask) run() {
	t.mu.Lock()
	t.runner = goroutine.Current()
	t.mu.Unlock()
	result, err := t.work.run(t.ctx, t.revocation)
	t.e.EndTask(t.request, result, getCancelCause(t.ctx, err))
	t.mu.Lock()
	waiterCount := t.waiterCount
	t.work, t.request, t.waiterCount, t.runner = nil, Request{}, 0, 0
	t.mu.Unlock()
	for range waiterCount {
		t.ended <- struct{}{}
	}
	if t.ctx.Err() == nil {
		t.e.devices.tasks.Put(t)
	}
}

// getCancelCause replaces the error of a task that says only that its context was canceled.
func getCancelCause(ctx context.Context, err error) error {
	if err != nil && err == ctx.Err() { //nolint:errorlint // one that says more is kept
		return context.Cause(ctx)
	}
	return err
}

// runIfCurrent calls f with t.mu held, and reports true, unless r has ended.
func (t *deviceTask) runIfCurrent(r Request, f func()) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.request != r {
		return false
	}
	f()
	return true
}

func (t *deviceTask) Cancel(r Request, cause error) {
	t.runIfCurrent(r, func() {
		t.cancel(cause)
		t.streamHold.hold.Release()
	})
}

func (t *deviceTask) Revoke(r Request, cause error) {
	isOwnGoroutine, isHold, inner := false, false, Request{}
	revoke := func() {
		t.revoke(cause)
		isOwnGoroutine = t.runner == goroutine.Current()
		t.streamHold.hold.Release()
		isHold, inner = t.work == &t.streamHold, t.streamHold.inner
	}
	switch isCurrent := t.runIfCurrent(r, revoke); {
	case isHold:
		inner.Revoke()
	case isOwnGoroutine:
		t.work.cancelOps()
	case isCurrent:
		t.Wait(context.Background(), r)
	}
}

func (t *deviceTask) Wait(ctx context.Context, r Request) {
	if !t.runIfCurrent(r, func() { t.waiterCount++ }) {
		return
	}
	select {
	case <-t.ended:
	case <-ctx.Done():
		t.Cancel(r, ctx.Err())
		<-t.ended
	}
}
