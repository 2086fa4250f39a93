package engine

import "time"

// Peers share handler time by deficit round robin. In each round a peer gets a batch of handlers that is sized to take
// about handlerQuantum, and a peer whose handlers take longer skips rounds. Timing a batch costs more than a
// short handler, so only the batch after a full one is timed, and a sample of the others.

const (
	handlerQuantum    = 50 * time.Microsecond
	maxHandlerDeficit = 100 * time.Millisecond
	// A single message does not fill a batch of initialBatchSize, and so is never timed.
	initialBatchSize = 2
	// batchesPerSample counts only batches of several handlers.
	batchesPerSample = 8
)

// handlerShare is a peer's share of handler time.
type handlerShare struct {
	batchSize int
	// untimedBatches is the number of batches before the next that is timed.
	untimedBatches int
	deficit        time.Duration
}

func newHandlerShare() handlerShare {
	return handlerShare{batchSize: initialBatchSize, untimedBatches: batchesPerSample}
}

// runHandlerBatch runs the batch of c for one round. run calls at most batchSize handlers, and reports whether anything moved, as does the result.
func (e *Engine) runHandlerBatch(c *conn, run func(batchSize int) bool) bool {
	if len(e.links.byDescriptor) == 1 {
		return run(maxFramesPerPoll)
	}
	share, callsBefore := &c.handlerShare, e.handlers.callCount
	if share.deficit > 0 {
		share.deficit -= handlerQuantum
		return true
	}
	var start time.Duration
	if share.untimedBatches == 0 {
		start, share.untimedBatches = e.now(), batchesPerSample
	}
	madeProgress := run(share.batchSize)
	callCount := int(e.handlers.callCount - callsBefore)
	switch {
	case callCount >= share.batchSize:
		share.untimedBatches = 0
	case callCount > 1:
		share.untimedBatches = max(share.untimedBatches-1, 0)
	}
	if start != 0 && callCount > 0 {
		elapsed := max(e.now()-start, 1)
		share.batchSize = min(max(int(handlerQuantum*time.Duration(callCount)/elapsed), 1), maxFramesPerPoll)
		share.deficit = min(elapsed-handlerQuantum, maxHandlerDeficit)
		if elapsed > handlerQuantum/2 {
			// A peer with an armed link would otherwise wait for thousands of such batches.
			e.links.scanArmed()
		}
	}
	return madeProgress
}
