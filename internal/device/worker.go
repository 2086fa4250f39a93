package device

import (
	"cmp"
	"context"
)

// workerCount bounds the threads that wait for one device's copies and kernels.
const workerCount = 8

// worker is a queue of a device, which one goroutine uses at a time.
type worker struct {
	// Queue is nil until first use.
	Queue
	index int
	// chunks has the staging memory of the current run. A transfer that waits for a worker thus has none.
	chunks [2]Chunk
	// hasWaited is set by a submit function that has waited for all its work.
	hasWaited bool
}

// run calls submit with a worker of the region's device, and waits for the work that it has submitted.
func (r *Region) run(ctx context.Context, submit func(*worker) error) error {
	if err := cmp.Or(ctx.Err(), r.CachedErr()); err != nil {
		return err
	}
	d := r.Device
	select {
	case d.workerSlots <- struct{}{}:
	case <-ctx.Done():
		return ctx.Err()
	}
	defer func() { <-d.workerSlots }()
	w, _ := d.workers.get() // There is one for each slot.
	defer d.workers.put(w)
	err := r.Acquire()
	if err != nil {
		return err
	}
	defer r.Release()
	if w.Queue == nil {
		if w.Queue, err = d.driver.NewQueue(); err != nil {
			return err
		}
	}
	defer w.chunks[0].Release()
	defer w.chunks[1].Release()
	w.hasWaited = false
	err = submit(w)
	if w.hasWaited {
		return err
	}
	return cmp.Or(err, w.Wait())
}
