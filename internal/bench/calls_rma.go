package bench

import (
	"math/rand/v2"

	"github.com/weft/weft"
)

// An rmaTarget is rank 0's handle on rank 1's memory, which is four times as long as out and in.
type rmaTarget struct {
	*runner
	target  weft.Remote[int64]
	owner   *weft.Peer
	out, in []int64
}

// An rmaPattern returns a function to time, and the number of RMA operations that it performs.
type rmaPattern func(rmaTarget) (int, func() error)

func (w rmaPattern) newWorkload(r *runner, c Case, target weft.Remote[int64]) workload {
	out, in := r.buffers(c.Bytes)
	opsPerCall, op := w(rmaTarget{r, target, r.world.Peer(1), out, in})
	return r.newPairLoop(opsPerCall, op, nil)
}

func onArray(w rmaPattern) prepareFunc {
	return func(r *runner, c Case) (workload, error) {
		array, err := weft.NewArray[int64](r.ctx, r.world, 4*c.Bytes/wordBytes)
		if err != nil {
			return workload{}, err
		}
		return w.newWorkload(r, c, array.At(1)).withCleanup(func() error { return array.Close(r.ctx) }), nil
	}
}

// onHeapSegment is like onArray, for a segment created from an ordinary slice.
func onHeapSegment(w rmaPattern) prepareFunc {
	return func(r *runner, c Case) (workload, error) {
		segment, err := weft.SegmentOf(make([]int64, 4*c.Bytes/wordBytes))
		if err != nil {
			return workload{}, err
		}
		key, err := r.world.Endpoint().Bind(segment, weft.ReadWrite)
		if err != nil {
			return workload{}, err
		}
		keys := []weft.Key{key}
		err = weft.Broadcast(r.ctx, r.world, keys, 1)
		return w.newWorkload(r, c, weft.RemoteAt[int64](r.world.Peer(1), keys[0], 0)).withCleanup(segment.Close), err
	}
}

func (a rmaTarget) flush() error { return a.owner.Flush(a.ctx) }

func blockingPut(a rmaTarget) (int, func() error) {
	return 1, func() error { return a.target.Put(a.ctx, 0, a.out) }
}

func blockingGet(a rmaTarget) (int, func() error) {
	return 1, func() error { return a.target.Get(a.ctx, a.in, 0) }
}

func (a rmaTarget) startAndWait(start func(i int) weft.Request) (int, func() error) {
	requests := make([]weft.Request, window)
	return window, func() error {
		for i := range requests {
			requests[i] = start(i)
		}
		return weft.WaitAll(a.ctx, requests...)
	}
}

// receiveSlot returns the destination of get i of a window.
func (a rmaTarget) receiveSlot(i int) []int64 { return a.runner.in[i*len(a.in):][:len(a.in)] }

func nonblockingPuts(a rmaTarget) (int, func() error) {
	return a.startAndWait(func(int) weft.Request { return a.target.StartPut(0, a.out) })
}

func nonblockingGets(a rmaTarget) (int, func() error) {
	return a.startAndWait(func(i int) weft.Request { return a.target.StartGet(a.receiveSlot(i), 0) })
}

func implicitPuts(a rmaTarget) (int, func() error) {
	return window, sequence(forEach(window, func(int) error { return a.target.PutImplicit(a.ctx, 0, a.out) }), a.flush)
}

func implicitGets(a rmaTarget) (int, func() error) {
	return window, sequence(forEach(window, func(i int) error { return a.target.GetImplicit(a.ctx, a.receiveSlot(i), 0) }), a.flush)
}

func countedPuts(a rmaTarget) (int, func() error) {
	counter := a.world.Endpoint().NewCounter()
	return window, func() error {
		counter.Set(0)
		for range window {
			counter.Track(a.target.StartPut(0, a.out))
		}
		return counter.Wait(a.ctx, window)
	}
}

func putValue(a rmaTarget) (int, func() error) {
	return 1, func() error { return a.target.PutValue(a.ctx, 0, 1) }
}

func getValue(a rmaTarget) (int, func() error) {
	return 1, func() error { return dropValue(a.target.GetValue(a.ctx, 0)) }
}

func fencedPuts(a rmaTarget) (int, func() error) {
	put := sequence(func() error { return a.target.PutImplicit(a.ctx, 0, a.out) }, func() error { return a.world.Fence(a.ctx) })
	return window, sequence(forEach(window, func(int) error { return put() }), a.flush)
}

// randomIndexes selects a random quarter of the target's words.
func (a rmaTarget) randomIndexes() []int {
	return rand.New(rand.NewPCG(1, 1)).Perm(4 * len(a.out))[:len(a.out)]
}

func indexedPut(a rmaTarget) (int, func() error) {
	to := weft.Indexed(1, a.randomIndexes()...)
	return 1, func() error { return a.target.PutLayout(a.ctx, to, a.out, weft.Layout{}) }
}

// indexedGet creates its layout in each call.
func indexedGet(a rmaTarget) (int, func() error) {
	indexes := a.randomIndexes()
	return 1, func() error { return a.target.GetLayout(a.ctx, a.in, weft.Layout{}, weft.Indexed(1, indexes...)) }
}

// blockGet reads short rows of a matrix, and creates its layout in each call.
func blockGet(a rmaTarget) (int, func() error) {
	width := min(len(a.in), 16)
	rows := len(a.in) / width
	return 1, func() error {
		block := weft.Strided(0, weft.Dim{Count: rows, Stride: 4 * width}, weft.Dim{Count: width, Stride: 1})
		return a.target.GetLayout(a.ctx, a.in[:rows*width], weft.Layout{}, block)
	}
}

func updateAll(a rmaTarget) (int, func() error) {
	return 1, sequence(func() error { return weft.UpdateAll(a.ctx, a.target, 0, weft.Sum, a.out) }, a.flush)
}

func fetchAll(a rmaTarget) (int, func() error) {
	return 1, func() error { return weft.FetchAll(a.ctx, a.target, 0, weft.Sum, a.out, a.in) }
}

func compareSwap(a rmaTarget) (int, func() error) {
	return 1, func() error { return dropValue(weft.CompareSwap(a.ctx, a.target, 0, 0, 0)) }
}

func fetchMax(a rmaTarget) (int, func() error) {
	return 1, func() error { return dropValue(weft.Fetch(a.ctx, a.target, 0, weft.Max, 1)) }
}

// prepareTypedUpdates is prepareUpdates for another element type.
func prepareTypedUpdates[T weft.Number](operand T) prepareFunc {
	return func(r *runner, _ Case) (workload, error) {
		array, err := weft.NewArray[T](r.ctx, r.world, updateWindow*updateStride)
		if err != nil {
			return workload{}, err
		}
		all := forEach(updateWindow, func(i int) error { return weft.Update(r.ctx, array.At(1), i*updateStride, weft.Sum, operand) })
		work := r.newPairLoop(updateWindow, sequence(all, func() error { return r.world.Flush(r.ctx) }), nil)
		return work.withCleanup(func() error { return array.Close(r.ctx) }), nil
	}
}

// prepareSignals times a ping-pong of PutSignal and Watch.
func prepareSignals(r *runner, c Case) (workload, error) {
	out, _ := r.buffers(c.Bytes)
	data, err := weft.NewArray[int64](r.ctx, r.world, len(out))
	if err != nil {
		return workload{}, err
	}
	counts, err := weft.NewArray[uint64](r.ctx, r.world, 1)
	if err != nil {
		return workload{}, err
	}
	me, seen := r.world.Rank(), uint64(0)
	work := r.newPingpongLoop(func() error {
		produce(out)
		return data.At(1-me).PutSignal(r.ctx, 0, out, weft.Signal{Words: counts.At(1 - me), Op: weft.Sum, Operand: 1})
	}, func() (err error) {
		seen, err = weft.Watch(r.ctx, counts.At(me), 0, func(count uint64) bool { return count > seen })
		r.sink = consume(data.Local())
		return err
	})
	return work.withCleanup(func() error { return data.Close(r.ctx) }).withCleanup(func() error { return counts.Close(r.ctx) }), nil
}
