package bench

import "github.com/weft/weft"

const (
	updateWindow = 1024
	// updateStride, in words, puts each update on a cache line of its own.
	updateStride = 67
)

// newOneSidedLoop returns a workload in which rank 0 repeats an operation on rank 1's
// segment. Where MPI flushes after each, weft's calls are complete on return.
func newOneSidedLoop(r *runner, bytes int, operation func(target weft.Remote[int64]) func() error) (workload, error) {
	array, err := weft.NewArray[int64](r.ctx, r.world, bytes/wordBytes)
	if err != nil {
		return workload{}, err
	}
	work := newIdleLoop(1)
	if r.world.Rank() == 0 {
		work = newLoop(1, operation(array.At(1)))
	}
	work.cleanup = func() error { return array.Close(r.ctx) }
	return work, nil
}

func preparePut(r *runner, c Case) (workload, error) {
	out, _ := r.buffers(c.Bytes)
	return newOneSidedLoop(r, mediumBytes, func(target weft.Remote[int64]) func() error {
		return func() error {
			produce(out)
			return target.Put(r.ctx, 0, out)
		}
	})
}

func prepareGet(r *runner, c Case) (workload, error) {
	_, in := r.buffers(c.Bytes)
	return newOneSidedLoop(r, mediumBytes, func(target weft.Remote[int64]) func() error {
		return func() error {
			err := target.Get(r.ctx, in, 0)
			r.sink = consume(in)
			return err
		}
	})
}

func prepareFetchAdd(r *runner, c Case) (workload, error) {
	out, in := r.buffers(c.Bytes)
	return newOneSidedLoop(r, mediumBytes, func(target weft.Remote[int64]) func() error {
		return func() (err error) {
			in[0], err = weft.Fetch(r.ctx, target, 0, weft.Sum, out[0])
			return err
		}
	})
}

// prepareUpdates times one of a window of atomic additions to scattered words, followed by a flush.
func prepareUpdates(r *runner, _ Case) (workload, error) {
	work, err := newOneSidedLoop(r, mediumBytes, func(target weft.Remote[int64]) func() error {
		owner := r.world.Peer(1)
		return func() error {
			for i := range updateWindow {
				if err := weft.Update(r.ctx, target, i*updateStride, weft.Sum, r.out[0]); err != nil {
					return err
				}
			}
			return owner.Flush(r.ctx)
		}
	})
	work.opsPerCall = updateWindow
	return work, err
}

// prepareStridedPut puts every second word of a buffer to consecutive words of the
// segment, and prepareSpreadPut to every second word of it.
func prepareStridedPut(r *runner, c Case) (workload, error) { return putWithStride(r, c, 1) }
func prepareSpreadPut(r *runner, c Case) (workload, error)  { return putWithStride(r, c, 2) }

func putWithStride(r *runner, c Case, stride int) (workload, error) {
	out, _ := r.buffers(2 * c.Bytes)
	from := weft.Strided(0, weft.Dim{Count: len(out) / 2, Stride: 2})
	to := weft.Strided(0, weft.Dim{Count: len(out) / 2, Stride: stride})
	return newOneSidedLoop(r, stride*mediumBytes, func(target weft.Remote[int64]) func() error {
		return func() error {
			produce(out)
			return target.PutLayout(r.ctx, to, out, from)
		}
	})
}

// preparePackedPut is prepareStridedPut with manual packing: it packs the words and puts them once.
func preparePackedPut(r *runner, c Case) (workload, error) {
	out, in := r.buffers(2 * c.Bytes)
	packed := in[:len(out)/2]
	return newOneSidedLoop(r, mediumBytes, func(target weft.Remote[int64]) func() error {
		return func() error {
			produce(out)
			for i := range packed {
				packed[i] = out[2*i]
			}
			return target.Put(r.ctx, 0, packed)
		}
	})
}
