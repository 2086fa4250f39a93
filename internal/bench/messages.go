package bench

import (
	"errors"

	"github.com/weft/weft"
)

// window is the number of messages that a stream starts before it waits.
const window = 64

const (
	dataTag weft.Tag = iota
	ackTag
)

// preparePingpong times one message of a round trip between ranks 0 and 1.
func preparePingpong(r *runner, c Case) (workload, error) {
	if r.partner() == nil {
		return newIdleLoop(2), nil
	}
	out, in := r.buffers(c.Bytes)
	return newLoop(2, r.roundTrip(dataTag, out, in, &r.sink)), nil
}

// prepareRegisteredPingpong is preparePingpong with buffers from [weft.Make].
func prepareRegisteredPingpong(r *runner, c Case) (workload, error) {
	if r.partner() == nil {
		return newIdleLoop(2), nil
	}
	return r.withRegisteredBuffers(c, func(out, in []int64) workload { return newLoop(2, r.roundTrip(dataTag, out, in, &r.sink)) })
}

func (r *runner) withRegisteredBuffers(c Case, prepare func(out, in []int64) workload) (workload, error) {
	n, endpoint := c.Bytes/wordBytes, r.world.Endpoint()
	out, outErr := weft.Make[int64](endpoint, n)
	in, inErr := weft.Make[int64](endpoint, n)
	work := prepare(out, in)
	work.cleanup = func() error { return errors.Join(weft.Free(endpoint, out), weft.Free(endpoint, in)) }
	return work, errors.Join(outErr, inErr)
}

// roundTrip unrolls the send and the receive: inside a loop over them, the compiler keeps
// the index of produce on the stack.
func (r *runner) roundTrip(tag weft.Tag, out, in []int64, sink *int64) func() error {
	ctx, sendsFirst, partner := r.ctx, r.world.Rank() == 0, r.partner()
	return func() error {
		if sendsFirst {
			produce(out)
			if err := weft.Send(ctx, partner, tag, out); err != nil {
				return err
			}
		}
		_, err := weft.Recv(ctx, partner, tag, in)
		*sink = consume(in)
		if sendsFirst || err != nil {
			return err
		}
		produce(out)
		return weft.Send(ctx, partner, tag, out)
	}
}

// prepareStream times one message of a window that rank 0 sends and rank 1 acknowledges.
func prepareStream(r *runner, c Case) (workload, error) {
	ctx, partner, n := r.ctx, r.partner(), c.Bytes/wordBytes
	requests := make([]weft.Request, window)
	send := func() error {
		for i := range requests {
			out := r.out[i*n:][:n]
			produce(out)
			requests[i] = weft.StartSend(partner, dataTag, out)
		}
		if err := weft.WaitAll(ctx, requests...); err != nil {
			return err
		}
		_, err := weft.Recv[int64](ctx, partner, ackTag, nil)
		return err
	}
	receive := func() error {
		for i := range requests {
			requests[i] = weft.StartRecv(partner, dataTag, r.in[i*n:][:n])
		}
		for i := range requests {
			if _, err := requests[i].Wait(ctx); err != nil {
				return err
			}
			r.sink = consume(r.in[i*n:][:n])
		}
		return weft.Send[int64](ctx, partner, ackTag, nil)
	}
	switch r.world.Rank() {
	case 0:
		return newLoop(window, send), nil
	case 1:
		return newLoop(window, receive), nil
	}
	return newIdleLoop(window), nil
}

// prepareGoroutines runs many ping-pongs at once, each on its own goroutine and tag.
func prepareGoroutines(r *runner, c Case) (workload, error) {
	if r.partner() == nil {
		return newIdleLoop(2 * c.Goroutines), nil
	}
	return runOnGoroutines(c.Goroutines, func(i int) workload {
		out, in := make([]int64, lineWords), make([]int64, lineWords)
		return newLoop(2, r.roundTrip(weft.Tag(i), out[:1], in[:1], &in[1]))
	}), nil
}
