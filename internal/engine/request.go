package engine

import (
	"context"
	"errors"
	"runtime"

	"github.com/weft/weft/internal/backoff"
	"github.com/weft/weft/internal/ordered"
)

// Request is a started operation. The zero value is no operation.
type Request struct {
	// op is nil if the operation finished in the call that started it.
	op     *op
	ticket uint64
}

// noTicket matches no generation.
const noTicket = generation - 1

// Failed returns a request that has ended with err, or has succeeded if that is ErrNullPeer.
func Failed(err error) Request {
	if errors.Is(err, ErrNullPeer) {
		return Succeeded()
	}
	return Request{&op{state: done, err: err}, 0}
}

// NewCompleted returns a request that has succeeded with result.
func (e *Engine) NewCompleted(result Result) Request {
	r := e.StartTask(nil)
	e.EndTask(r, result, nil)
	return r
}

// Succeeded returns a request that has succeeded.
func Succeeded() Request { return Request{nil, noTicket} }

// Started reports whether r is an operation.
func (r Request) Started() bool { return r.ticket != 0 || r.op != nil }

// Take consumes r if its operation has succeeded. It is the part of Wait that can be inlined.
func (r Request) Take() (result Result, ok bool) {
	if o := r.op; o != nil {
		if ordered.LoadAcquire(&o.state) != r.ticket+done || o.err != nil {
			return result, false
		}
		result = o.result
		ordered.StoreRelease(&o.state, r.ticket+generation)
	}
	return result, true
}

// newRequest wraps o, which may be nil or bufferedSend.
func (p *requestPool) newRequest(o *op) Request {
	if o == nil || o == &p.bufferedSend {
		return Request{o, p.bufferedTicket()}
	}
	return Request{o, o.state &^ (generation - 1)}
}

// bufferedTicket is that of the sends that links have buffered since the last flush.
func (p *requestPool) bufferedTicket() uint64 {
	return ordered.LoadAcquire(&p.flushCount)*generation + noTicket
}

func (r Request) isInState(state uint64) bool {
	return ordered.LoadAcquire(&r.op.state) == r.ticket+state
}

// Wait waits for the operation, and cancels it if ctx ends first.
func (r Request) Wait(ctx context.Context) (Result, error) {
	if r.op == nil {
		return Result{}, nil
	}
	if r.isInState(done) {
		return r.op.consume()
	}
	e := r.op.e
	if e == nil {
		return Result{}, errAlreadyWaited
	}
	var result Result
	var task Task
	e.mu.lock()
	isOwned, err := r.checkOwnership()
	if isOwned && r.op.stage != finished {
		e.waitOrAbort(ctx, r.op)
	}
	inHandler := isOwned && r.op.task != nil && e.isCalledByHandler()
	if isOwned && r.op.task != nil {
		task = r.op.task
	} else if isOwned {
		result, err = e.requests.recycle(r.op)
	}
	e.unlockAndHandOff()
	if task != nil {
		return r.waitForTask(ctx, task, inHandler)
	}
	return result, err
}

// checkOwnership reports whether r has an op that its caller may wait for. It completes a send that a link has buffered.
func (r Request) checkOwnership() (bool, error) {
	if e := r.op.e; r.op == &e.requests.bufferedSend {
		// If it has been flushed already, later sends can go on coalescing.
		if r.ticket == e.requests.bufferedTicket() {
			e.flushAll(releaseLock)
		}
		return false, nil
	}
	if !r.isInState(active) && !r.isInState(done) || r.op.hasWaiter() {
		return false, errAlreadyWaited
	}
	return true, nil
}

// waitForOp waits for o as Request.Wait does, and recycles it. o must not be a send from a device, which may become a task.
func (e *Engine) waitForOp(ctx context.Context, o *op) (Result, error) {
	if o.stage != finished {
		e.waitOrAbort(ctx, o)
	}
	return e.requests.recycle(o)
}

func (e *Engine) waitOrAbort(ctx context.Context, o *op) {
	wait := waitCondition{op: o, expectedConn: o.getConn()}
	if err := e.wait(ctx, &wait, nil); err != nil {
		e.abortOp(o, err)
	}
}

// Test makes some progress, and reports whether the operation has ended.
func (r Request) Test() (Result, bool, error) {
	if r.op == nil {
		return Result{}, true, nil
	}
	if !r.isInState(done) {
		e := r.op.e
		if e == nil {
			return Result{}, true, errAlreadyWaited
		}
		e.mu.lock()
		if isOwned, err := r.checkOwnership(); !isOwned {
			e.unlockAndHandOff()
			return Result{}, true, err
		}
		isTask := r.op.task != nil
		e.poll(r.op.getConn())
		if err := r.op.checkWildcard(true); err != nil {
			e.abortOp(r.op, err)
		}
		e.noteAwaited(r.op)
		e.unlockAfterPoll()
		if !r.isInState(done) {
			if isTask {
				// Its goroutine may be waiting for this P, or its thread for this CPU.
				runtime.Gosched()
				backoff.YieldThread()
			}
			return Result{}, false, nil
		}
	}
	result, err := r.op.consume()
	return result, true, err
}

// Cancel ends the operation with context.Canceled, unless it has ended.
func (r Request) Cancel() {
	if task := r.cancelUnlessTask(); task != nil {
		task.Cancel(r, context.Canceled)
	}
}

// Revoke is Cancel that returns once nothing will touch the operation's buffers.
func (r Request) Revoke() {
	if task := r.cancelUnlessTask(); task != nil {
		task.Revoke(r, context.Canceled)
	}
}

func (r Request) cancelUnlessTask() (task Task) {
	if r.op == nil || !r.isInState(active) {
		return nil
	}
	e := r.op.e
	e.mu.lock()
	if r.isInState(active) {
		e.abortOp(r.op, context.Canceled)
		task = r.op.task
	}
	e.unlockAndHandOff()
	return task
}

// Task is work that a layer above does behind a Request. Its methods are called
// without the lock, perhaps when the task has ended and stands for another request.
type Task interface {
	// Wait returns once r has ended. If ctx ends first, it cancels r.
	Wait(ctx context.Context, r Request)
	// Cancel has r end soon, with cause.
	Cancel(r Request, cause error)
	// Revoke is Cancel that returns once nothing will touch the buffers of r. A task cannot end while a handler runs.
	Revoke(r Request, cause error)
}

// StartTask returns a request that only EndTask ends.
func (e *Engine) StartTask(task Task) Request {
	e.mu.lock()
	o := e.requests.allocate()
	o.task, o.member, o.result = task, nil, Result{}
	r := e.requests.newRequest(o)
	e.unlockAndHandOff()
	return r
}

// EndTask ends a request from StartTask.
func (e *Engine) EndTask(r Request, result Result, err error) {
	e.mu.lock()
	r.op.task, r.op.result, r.op.err = nil, result, err
	e.completeOp(r.op)
	e.wakeSignaledWaiters()
	e.unlockAndHandOff()
}

// waitForTask is Wait for a task. It needs no lock, and leaves progress to whoever does the work.
func (r Request) waitForTask(ctx context.Context, task Task, inHandler bool) (Result, error) {
	if inHandler {
		task.Revoke(r, errInHandler)
		return Result{}, errInHandler
	}
	task.Wait(ctx, r)
	if !r.isInState(done) {
		return Result{}, errAlreadyWaited
	}
	return r.op.consume()
}
