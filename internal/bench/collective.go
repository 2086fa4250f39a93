package bench

import (
	"errors"

	"github.com/weft/weft"
)

func prepareBarrier(r *runner, _ Case) (workload, error) {
	return newLoop(1, func() error { return r.world.Barrier(r.ctx) }), nil
}

func prepareAllreduce(r *runner, c Case) (workload, error) {
	return r.newAllreduceLoop(r.buffers(c.Bytes)), nil
}

// prepareRegisteredAllreduce is prepareAllreduce with buffers from [weft.Make].
func prepareRegisteredAllreduce(r *runner, c Case) (workload, error) {
	return r.withRegisteredBuffers(c, r.newAllreduceLoop)
}

func (r *runner) newAllreduceLoop(out, in []int64) workload {
	return newLoop(1, func() error {
		produce(out)
		err := weft.Allreduce(r.ctx, r.world, in, out, weft.Sum)
		r.sink = consume(in)
		return err
	})
}

// prepareBroadcast rotates the root on each call, so that no rank can run ahead.
func prepareBroadcast(r *runner, c Case) (workload, error) {
	out, in := r.buffers(c.Bytes)
	me, ranks, root := r.world.Rank(), r.world.Size(), 0
	return newLoop(1, func() error {
		root = (root + 1) % ranks
		if root == me {
			produce(out)
			return weft.Broadcast(r.ctx, r.world, out, root)
		}
		err := weft.Broadcast(r.ctx, r.world, in, root)
		r.sink = consume(in)
		return err
	}), nil
}

func prepareAllgather(r *runner, c Case) (workload, error) {
	out, _ := r.buffers(c.Bytes)
	_, in := r.buffers(c.Bytes * r.world.Size())
	return newLoop(1, func() error {
		produce(out)
		err := weft.Allgather(r.ctx, r.world, in, out)
		r.sink = consume(in)
		return err
	}), nil
}

func prepareAlltoall(r *runner, c Case) (workload, error) {
	out, in := r.buffers(c.Bytes * r.world.Size())
	return newLoop(1, func() error {
		produce(out)
		err := weft.Alltoall(r.ctx, r.world, in, out)
		r.sink = consume(in)
		return err
	}), nil
}

// withPreparedAlltoall returns prepareAlltoall as a [weft.Exchange], whose source may be from [weft.Make].
func withPreparedAlltoall(isRegistered bool) prepareFunc {
	return func(r *runner, c Case) (work workload, err error) {
		blockLen := c.Bytes / wordBytes
		out, in := newBuffer(blockLen*r.world.Size()), newBuffer(blockLen*r.world.Size())
		if isRegistered {
			out, err = weft.Make[int64](r.world.Endpoint(), len(out))
		}
		if err != nil {
			return work, err
		}
		var parts []weft.Part
		for rank := range r.world.Size() {
			peer, block := r.world.Peer(rank), weft.Strided(rank*blockLen, weft.Dim{Count: blockLen, Stride: 1})
			parts = append(parts, weft.RecvPart(peer, in, block), weft.SendPart(peer, out, block))
		}
		exchange, err := weft.NewExchange(r.ctx, r.world, parts...)
		work = newLoop(1, func() error {
			produce(out)
			exchange.Start()
			err := exchange.Wait(r.ctx)
			r.sink = consume(in)
			return err
		})
		return work.withCleanup(func() error { return errors.Join(exchange.Close(), weft.Free(r.world.Endpoint(), out)) }), err
	}
}
