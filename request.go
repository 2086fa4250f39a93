package weft

import (
	"context"

	"github.com/weft/weft/internal/engine"
)

// A Request is a started operation. It is a small value, and starting one allocates nothing. It
// makes progress whether or not a goroutine waits for it.
//
// One goroutine must complete each request, with Wait, Test, [WaitAll] or [WaitAny]. That consumes
// it: waiting again is an error, which is reported as [ErrInvalid] unless the operation completed
// as it started. The zero Request is an operation that has succeeded.
type Request struct{ request engine.Request }

func newFailedRequest(err error) Request { return Request{engine.Failed(err)} }

// Wait waits for the operation. The Status is zero unless it is a receive. If
// ctx ends first, the operation is canceled; [WaitAny] waits without that.
func (r Request) Wait(ctx context.Context) (Status, error) {
	if result, ok := r.request.Take(); ok {
		return newStatus(result), nil
	}
	result, err := r.request.Wait(ctx)
	return newStatus(result), wrapError("Wait", err)
}

// Test reports whether the operation has completed, and if so returns what Wait would.
func (r Request) Test() (Status, bool, error) {
	result, completed, err := r.request.Test()
	return newStatus(result), completed, wrapError("Test", err)
}

// Notify sends r to c once the operation has completed, so that a select can wait for it. [Request.Wait] then returns
// the outcome at once, and must still be called. Many requests may share a channel. If c is full, a goroutine of weft's
// waits to send, so c should have capacity for them all. A later Notify replaces c, and nil removes it.
// Requests that completed as they started may be equal, so a Request is not a unique map key.
func (r Request) Notify(c chan<- Request) {
	if c == nil {
		r.request.Notify(nil)
		return
	}
	r.request.Notify(requestChannel(c))
}

// requestChannel implements engine.Notifier.
type requestChannel chan<- Request

func (c requestChannel) Notify(r engine.Request) {
	select {
	case c <- Request{r}:
	default:
		go func() { c <- Request{r} }()
	}
}

// Cancel ends the operation with [context.Canceled], unless it has completed. Any goroutine may
// call it, at any time. Wait then returns the outcome at once, or when a device has finished its current copy.
func (r Request) Cancel() { r.request.Cancel() }

// WaitAll waits for every request in turn. Once one has failed it cancels the rest, and returns
// that first error. All are consumed when it returns.
func WaitAll(ctx context.Context, requests ...Request) error {
	for i, r := range requests {
		if _, ok := r.request.Take(); ok {
			continue
		}
		if _, err := r.request.Wait(ctx); err != nil {
			for _, r := range requests[i+1:] {
				r.Cancel()
				_, _ = r.request.Wait(ctx) // the first error is the cause
			}
			return wrapError("WaitAll", err)
		}
	}
	return nil
}

// WaitAny waits until one of the requests has completed, sets it to the zero Request, and returns
// its index and outcome. It skips zero requests, and returns -1 if all are. If ctx ends first it
// returns -1 and the error, and cancels nothing. The requests must be of one endpoint.
//
// Repeated calls on one slice do not scan all of it, also if new requests are appended or take the
// indexes that WaitAny has returned. Of several completed requests, it may return any.
func WaitAny(ctx context.Context, requests []Request) (int, Status, error) {
	i, err := engine.WaitAny(ctx, len(requests), func(i int) engine.Request { return requests[i].request })
	if i < 0 {
		return -1, Status{}, wrapError("WaitAny", err)
	}
	result, err := requests[i].request.Wait(ctx)
	requests[i] = Request{}
	return i, newStatus(result), wrapError("WaitAny", err)
}

// A Counter counts started operations of any kind as they complete, so that the caller need not
// keep their requests. To count what arrives at a target, see [Signal].
type Counter struct{ counter *engine.Counter }

// NewCounter returns a counter at zero, for the requests of this endpoint.
func (e *Endpoint) NewCounter() *Counter { return &Counter{e.engine.NewCounter()} }

// Track consumes r, and counts it as a success or a failure when it completes. Its buffers may be
// reused only then. [Request.Cancel] still works on it.
func (c *Counter) Track(r Request) { c.counter.Track(r.request) }

// Read returns the two counts.
func (c *Counter) Read() (succeeded, failed uint64) { return c.counter.Read() }

// Add adds n to the count of successes.
func (c *Counter) Add(n uint64) { c.counter.Adjust(n, false) }

// Set sets the count of successes to n, and clears the failures.
func (c *Counter) Set(n uint64) { c.counter.Adjust(n, true) }

// Wait waits until the count of successes is at least n. If an operation has
// failed since the last Wait, it returns at once with the first such error. So do
// all other Waits in progress, and the next one of the goroutine that called Track. If
// ctx ends, no operation is canceled.
func (c *Counter) Wait(ctx context.Context, n uint64) error {
	return wrapError("Wait", c.counter.Wait(ctx, n))
}
