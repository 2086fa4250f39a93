package bench

import (
	"encoding/binary"
	"sync"

	"github.com/weft/weft"
)

// runOnGoroutines runs a workload on each of n goroutines concurrently, and counts the operations of
// all. The goroutines persist across rounds, so that their creation is neither timed nor counted.
func runOnGoroutines(n int, workloadOf func(i int) workload) workload {
	var workers sync.WaitGroup
	callCounts, results, opsPerCall := make([]chan int, n), make(chan error, n), 0
	for i := range callCounts {
		callCounts[i] = make(chan int, 1)
		work := workloadOf(i)
		opsPerCall += work.opsPerCall
		workers.Go(func() {
			for calls := range callCounts[i] {
				results <- work.loop(calls)
			}
		})
	}
	stopWorkers := func() {
		for _, callCount := range callCounts {
			close(callCount)
		}
	}
	loop := func(calls int) error {
		for _, callCount := range callCounts {
			callCount <- calls
		}
		for range callCounts {
			if err := <-results; err != nil {
				stopWorkers()
				return err
			}
		}
		return nil
	}
	finish := func() error {
		stopWorkers()
		workers.Wait()
		return nil
	}
	return workload{loop: loop, opsPerCall: opsPerCall, cleanup: finish}
}

// prepareHandoff times a ping-pong in which one goroutine receives and signals another, through a channel, to send.
func prepareHandoff(r *runner, c Case) (workload, error) {
	out, in := r.buffers(c.Bytes)
	partner, arrived := r.partner(), make(chan error, 1)
	if partner == nil {
		return newIdleLoop(2), nil
	}
	return runOnGoroutines(2, func(i int) workload {
		if i == 0 {
			return newLoop(1, func() error {
				err := receiveExact(r, partner, in)
				arrived <- err
				return err
			})
		}
		replying := r.newPingpongLoop(func() error { return weft.Send(r.ctx, partner, dataTag, out) }, func() error { return <-arrived })
		replying.opsPerCall = 1
		return replying
	}), nil
}

// prepareConcurrentSends has many goroutines of rank 0 send to one of rank 1.
func prepareConcurrentSends(r *runner, c Case) (workload, error) {
	out, in := r.buffers(c.Bytes)
	partner := r.partner()
	if r.world.Rank() != 0 {
		return r.newPairLoop(c.Goroutines, nil, forEach(c.Goroutines, func(int) error { return receiveExact(r, partner, in) })), nil
	}
	return runOnGoroutines(c.Goroutines, func(int) workload {
		return newLoop(1, func() error { return weft.Send(r.ctx, partner, dataTag, out) })
	}), nil
}

// prepareConcurrentAwaits has each goroutine of rank 0 send an active message and await its reply.
// An operation is one request or one reply.
func prepareConcurrentAwaits(r *runner, c Case) (workload, error) {
	if r.world.Rank() != 0 {
		return newIdleLoop(2 * c.Goroutines).withCleanup(registerEchoHandler(r)), nil
	}
	replyCounts := make([]int, c.Goroutines)
	r.world.Handle(countHandler, func(m *weft.Message) { replyCounts[binary.LittleEndian.Uint64(m.Payload)]++ })
	return runOnGoroutines(c.Goroutines, func(i int) workload {
		payload, requestCount := binary.LittleEndian.AppendUint64(nil, uint64(i)), 0
		return newLoop(2, func() error {
			requestCount++
			if err := r.partner().Post(r.ctx, echoHandler, nil, payload); err != nil {
				return err
			}
			return r.world.Await(r.ctx, func() bool { return replyCounts[i] == requestCount })
		})
	}).withCleanup((&messageCounter{runner: r}).removeHandler), nil
}

// prepareConcurrentFetches has each goroutine of rank 0 add to a word of its own on rank 1.
func prepareConcurrentFetches(r *runner, c Case) (workload, error) {
	array, err := weft.NewArray[int64](r.ctx, r.world, c.Goroutines*lineWords)
	if err != nil {
		return workload{}, err
	}
	work := newIdleLoop(c.Goroutines)
	if r.world.Rank() == 0 {
		work = runOnGoroutines(c.Goroutines, func(i int) workload {
			return newLoop(1, func() error { return dropValue(weft.Fetch(r.ctx, array.At(1), i*lineWords, weft.Sum, 1)) })
		})
	}
	return work.withCleanup(func() error { return array.Close(r.ctx) }), nil
}
