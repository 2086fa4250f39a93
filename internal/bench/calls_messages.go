package bench

import (
	"context"
	"time"

	"github.com/weft/weft"
	"github.com/weft/weft/internal/raw"
)

// newRawPingpongLoop returns a ping-pong that neither writes nor reads its buffers.
func newRawPingpongLoop[T any](r *runner, out, in []T) workload {
	partner := r.partner()
	return r.newPingpongLoop(
		func() error { return weft.Send(r.ctx, partner, dataTag, out) },
		func() error { return dropValue(weft.Recv(r.ctx, partner, dataTag, in)) })
}

func prepareUnaligned(r *runner, c Case) (workload, error) {
	return newRawPingpongLoop(r, raw.Bytes(r.out)[3:][:c.Bytes], raw.Bytes(r.in)[29:][:c.Bytes]), nil
}

func prepareStructs(r *runner, _ Case) (workload, error) {
	type particle struct {
		Position [4]float32
		ID       int32
		Alive    bool
	}
	return newRawPingpongLoop(r, make([]particle, 1), make([]particle, 1)), nil
}

// withReceive is preparePingpong with another receive function.
func withReceive(receive func(r *runner, from *weft.Peer, in []int64) error) prepareFunc {
	return func(r *runner, c Case) (workload, error) {
		out, in := r.buffers(c.Bytes)
		partner := r.partner()
		return r.newPingpongLoop(func() error {
			produce(out)
			return weft.Send(r.ctx, partner, dataTag, out)
		}, func() error {
			err := receive(r, partner, in)
			r.sink = consume(in)
			return err
		}), nil
	}
}

func receiveExact(r *runner, from *weft.Peer, in []int64) error {
	return dropValue(weft.Recv(r.ctx, from, dataTag, in))
}

func receiveWildcard(r *runner, _ *weft.Peer, in []int64) error {
	return dropValue(weft.Recv(r.ctx, r.world.Any(), weft.AnyTag, in))
}

func receiveMasked(r *runner, from *weft.Peer, in []int64) error {
	return receiveExact(r, from.Masked(0xff), in)
}

func receiveAfterProbe(r *runner, from *weft.Peer, in []int64) error {
	if _, err := weft.Probe[int64](r.ctx, from, dataTag); err != nil {
		return err
	}
	return receiveExact(r, from, in)
}

func receiveAfterTryProbe(r *runner, from *weft.Peer, in []int64) error {
	for {
		if _, found, err := weft.TryProbe[int64](from, dataTag); err != nil {
			return err
		} else if found {
			return receiveExact(r, from, in)
		}
	}
}

// receiveAppend starts with a nil slice, and so allocates the message.
func receiveAppend(r *runner, from *weft.Peer, _ []int64) error {
	_, _, err := weft.RecvAppend[int64](r.ctx, from, dataTag, nil)
	return err
}

// receiveWithNewDeadline includes the cost of creating the context.
func receiveWithNewDeadline(r *runner, from *weft.Peer, in []int64) error {
	ctx, cancel := context.WithTimeout(r.ctx, time.Hour)
	defer cancel()
	return dropValue(weft.Recv(ctx, from, dataTag, in))
}

func receiveByTest(_ *runner, from *weft.Peer, in []int64) error {
	for request := weft.StartRecv(from, dataTag, in); ; {
		if _, done, err := request.Test(); done {
			return err
		}
	}
}

func receiveByWaitAny(r *runner, from *weft.Peer, in []int64) error {
	requests := [4]weft.Request{3: weft.StartRecv(from, dataTag, in)}
	_, _, err := weft.WaitAny(r.ctx, requests[:])
	return err
}

func prepareSendSync(r *runner, c Case) (workload, error) {
	out, in := r.buffers(c.Bytes)
	partner := r.partner()
	return r.newPingpongLoop(
		func() error { return weft.SendSync(r.ctx, partner, dataTag, out) },
		func() error { return receiveExact(r, partner, in) }), nil
}

// prepareSlidingWindow is prepareStream with a sliding window: each send starts when the oldest completes.
func prepareSlidingWindow(r *runner, c Case) (workload, error) {
	out, in := r.buffers(c.Bytes)
	partner, requests := r.partner(), make([]weft.Request, window)
	send := forEach(window, func(i int) error {
		_, err := requests[i].Wait(r.ctx)
		requests[i] = weft.StartSend(partner, dataTag, out)
		return err
	})
	work := r.newPairLoop(window, send, forEach(window, func(int) error { return receiveExact(r, partner, in) }))
	return work.withCleanup(func() error { return weft.WaitAll(r.ctx, requests...) }), nil
}

// prepareRing times one step in which every rank sends to the next.
func prepareRing(r *runner, c Case) (workload, error) {
	out, in := r.buffers(c.Bytes)
	me, n := r.world.Rank(), r.world.Size()
	next, previous := r.world.Peer((me+1)%n), r.world.Peer((me+n-1)%n)
	return newLoop(1, func() error {
		produce(out)
		_, err := weft.SendRecv(r.ctx, next, dataTag, out, previous, dataTag, in)
		r.sink = consume(in)
		return err
	}), nil
}

// prepareIncast times one of the messages that all the others send to a wildcard receive on rank 0.
func prepareIncast(r *runner, c Case) (workload, error) {
	out, in := r.buffers(c.Bytes)
	senders := r.world.Size() - 1
	if r.world.Rank() == 0 {
		return newLoop(senders, forEach(senders, func(int) error { return receiveWildcard(r, nil, in) })), nil
	}
	return newLoop(senders, func() error { return weft.Send(r.ctx, r.world.Peer(0), dataTag, out) }), nil
}

// prepareAllPairs times one of the messages that a rank sends, when each sends to all, itself too.
func prepareAllPairs(r *runner, c Case) (workload, error) {
	n, words := r.world.Size(), c.Bytes/wordBytes
	requests := make([]weft.Request, 2*n)
	return newLoop(n, func() error {
		for i := range n {
			requests[i] = weft.StartRecv(r.world.Peer(i), dataTag, r.in[i*words:][:words])
		}
		for i := range n {
			requests[n+i] = weft.StartSend(r.world.Peer((r.world.Rank()+i)%n), dataTag, r.out[:words])
		}
		return weft.WaitAll(r.ctx, requests...)
	}), nil
}

// withBacklog times one of many messages, each with its own tag, which rank 1 receives in reverse order.
func withBacklog(r *runner, c Case, receive func(requests []weft.Request, in []int64) error) (workload, error) {
	const depth = 1000
	out, _ := r.buffers(c.Bytes)
	partner, requests, in := r.partner(), make([]weft.Request, depth), make([]int64, depth)
	send := forEach(depth, func(i int) error { return weft.Send(r.ctx, partner, backlogTag(depth-1-i), out) })
	return r.newPairLoop(depth,
		sequence(send, func() error { return dropValue(weft.Recv[int64](r.ctx, partner, ackTag, nil)) }),
		sequence(func() error { return receive(requests, in) },
			func() error { return weft.Send[int64](r.ctx, partner, ackTag, nil) })), nil
}

func backlogTag(i int) weft.Tag { return ackTag + 1 + weft.Tag(i) }

// prepareUnexpectedBacklog lets the messages accumulate in the unexpected queue.
func prepareUnexpectedBacklog(r *runner, c Case) (workload, error) {
	return withBacklog(r, c, func(requests []weft.Request, in []int64) (err error) {
		for i := 0; i < len(requests) && err == nil; i++ {
			_, err = weft.Recv(r.ctx, r.partner(), backlogTag(i), in[i:][:1])
		}
		return err
	})
}

func (r *runner) postBacklog(requests []weft.Request, in []int64) {
	for i := range requests {
		requests[i] = weft.StartRecv(r.partner(), backlogTag(i), in[i:][:1])
	}
}

// preparePostedBacklog starts all the receives, and then waits for them all.
func preparePostedBacklog(r *runner, c Case) (workload, error) {
	return withBacklog(r, c, func(requests []weft.Request, in []int64) error {
		r.postBacklog(requests, in)
		return weft.WaitAll(r.ctx, requests...)
	})
}

// prepareWaitAnyBacklog completes the receives one at a time with WaitAny.
func prepareWaitAnyBacklog(r *runner, c Case) (workload, error) {
	return withBacklog(r, c, func(requests []weft.Request, in []int64) (err error) {
		r.postBacklog(requests, in)
		for i := 0; i < len(requests) && err == nil; i++ {
			_, _, err = weft.WaitAny(r.ctx, requests)
		}
		return err
	})
}
