package bench

import (
	"github.com/weft/weft"
	"github.com/weft/weft/internal/raw"
)

// These benchmarks time the delivery alone: no header, one send buffer, a handler that only counts, and a payload
// that is neither rewritten nor read. A small payload goes to the handler in place, and a larger one into a receive
// buffer. bench/c/ucp_grid.c does the same.
const (
	countHandler weft.HandlerID = 1
	inPlaceBytes                = 4 << 10
	floodWindow                 = 32 // outstanding sends
)

// A messageCounter counts the active messages that reach a rank.
type messageCounter struct {
	*runner
	received, expected int
	isComplete         func() bool
}

func newMessageCounter(r *runner, size int) *messageCounter {
	c := &messageCounter{runner: r}
	c.isComplete = func() bool { return c.received >= c.expected }
	count := func(*weft.Message) { c.received++ }
	if size <= inPlaceBytes {
		r.world.Handle(countHandler, count)
	} else {
		destination := raw.Bytes(r.in)[:size]
		r.world.HandleInto(countHandler, func(int, []byte, int) []byte { return destination }, count)
	}
	return c
}

// waitFor waits for n more messages.
func (c *messageCounter) waitFor(n int) error {
	c.expected += n
	return c.world.Await(c.ctx, c.isComplete)
}

func (c *messageCounter) removeHandler() error {
	c.world.Handle(countHandler, nil)
	return nil
}

// prepareAMPingpong times one active message of a round trip. The response is sent by
// the waiting goroutine, not by the handler.
func prepareAMPingpong(r *runner, c Case) (workload, error) {
	ctx, me, partner := r.ctx, r.world.Rank(), r.partner()
	if partner == nil {
		return newIdleLoop(2), nil
	}
	received, out := newMessageCounter(r, c.Bytes), raw.Bytes(r.out)[:c.Bytes]
	work := newLoop(2, func() (err error) {
		for sender := 0; sender < 2 && err == nil; sender++ {
			if sender == me {
				err = partner.Post(ctx, countHandler, nil, out)
			} else {
				err = received.waitFor(1)
			}
		}
		return err
	})
	work.cleanup = received.removeHandler
	return work, nil
}

// prepareAMFlood times one active message of a one-way stream from rank 0 to rank 1.
// A round ends when rank 1 has handled them all.
func prepareAMFlood(r *runner, c Case) (workload, error) {
	switch r.world.Rank() {
	case 0:
		return newFloodLoop(r, raw.Bytes(r.out)[:c.Bytes]), nil
	case 1:
		received := newMessageCounter(r, c.Bytes)
		return workload{loop: received.waitFor, opsPerCall: 1, cleanup: received.removeHandler}, nil
	}
	return newIdleLoop(1), nil
}

func newFloodLoop(r *runner, out []byte) workload {
	ctx, partner := r.ctx, r.partner()
	if len(out) <= inPlaceBytes {
		return newLoop(1, func() error { return partner.Post(ctx, countHandler, nil, out) })
	}
	requests := make([]weft.Request, floodWindow)
	return workload{opsPerCall: 1, loop: func(calls int) error {
		clear(requests)
		for i := range calls {
			oldest := &requests[i%floodWindow]
			if _, err := oldest.Wait(ctx); err != nil {
				return err
			}
			*oldest = partner.StartPost(countHandler, nil, out)
		}
		return weft.WaitAll(ctx, requests...)
	}}
}
