package engine

import (
	"context"

	"github.com/weft/weft/internal/device"
)

// streamHold is the deviceWork that releases a stream once a request has ended. It is part of its deviceTask, whose mu
// guards hold. Canceling releases the stream at once, since the driver may have queued the request's own copies behind it.
type streamHold struct {
	task  *deviceTask
	inner Request
	hold  device.Hold
}

// ReleaseAfter consumes inner, and returns a request with the same outcome, which ends after the release of hold.
func (e *Engine) ReleaseAfter(inner Request, hold device.Hold) Request {
	t := e.newDeviceTask()
	t.mu.Lock()
	t.streamHold = streamHold{t, inner, hold}
	t.mu.Unlock()
	return t.begin(&t.streamHold)
}

func (h *streamHold) run(ctx, _ context.Context) (Result, error) {
	result, err := h.inner.Wait(ctx)
	h.task.mu.Lock()
	defer h.task.mu.Unlock()
	h.hold.Release()
	h.inner = Request{}
	return result, err
}

// cancelOps is not called, since deviceTask.Revoke revokes the inner request.
func (*streamHold) cancelOps() {}
