package bench

import (
	"fmt"
	"slices"

	"github.com/weft/weft"
)

// layoutBenchmarks compares calls that take layouts with packing by hand. They run only when named.
// The number in a name is the words in a run. A gap of one word follows each run.
func layoutBenchmarks() (all []benchmark) {
	for _, run := range []int{1, 8, 512} {
		for _, c := range []struct {
			name    string
			prepare func(*runner, stridedBuffers) (workload, error)
		}{
			{"layout-pingpong", prepareLayoutPingpong}, {"packed-pingpong", preparePackedPingpong},
			{"layout-alltoall", prepareLayoutAlltoall}, {"packed-alltoall", preparePackedAlltoall},
			{"layout-allreduce", prepareLayoutAllreduce}, {"packed-allreduce", preparePackedAllreduce},
		} {
			all = append(all, benchmark{
				name: fmt.Sprintf("%s-%d", c.name, run), maxSize: maxBytes / 4, defaultSizes: []int{128, 8 << 10, 64 << 10, mediumBytes},
				prepare: func(r *runner, size Case) (workload, error) { return c.prepare(r, newStridedBuffers(r, size, run)) },
			})
		}
	}
	return all
}

// LayoutNames returns the names of the benchmarks of layouts.
func LayoutNames() []string { return listNames(layoutBenchmarks()) }

// stridedBuffers has a block for each rank, of runCount runs of run words. They are contiguous in packedOut and packedIn.
type stridedBuffers struct {
	out, in, packedOut, packedIn []int64
	run, runCount                int
	blocks                       []weft.Layout
}

func newStridedBuffers(r *runner, c Case, run int) stridedBuffers {
	words, ranks := c.Bytes/wordBytes, r.world.Size()
	b := stridedBuffers{run: max(min(run, words/2), 1)}
	b.runCount = words / b.run
	b.out, b.in = newBuffer(ranks*b.runCount*(b.run+1)), newBuffer(ranks*b.runCount*(b.run+1))
	b.packedOut, b.packedIn = newBuffer(ranks*b.runCount*b.run), newBuffer(ranks*b.runCount*b.run)
	for rank := range ranks {
		shape := []int{ranks * b.runCount, b.run + 1}
		b.blocks = append(b.blocks, weft.Subarray(shape, []int{rank * b.runCount, 0}, []int{b.runCount, b.run}))
	}
	return b
}

// packRuns and unpackRuns are the loops that a user would write.
//
//go:noinline
func packRuns(packed, strided []int64, run int) {
	if run == 1 {
		for i := range packed {
			packed[i] = strided[2*i]
		}
		return
	}
	for i, j := 0, 0; i < len(packed); i, j = i+run, j+run+1 {
		copy(packed[i:i+run], strided[j:])
	}
}

//go:noinline
func unpackRuns(strided, packed []int64, run int) {
	if run == 1 {
		for i, word := range packed {
			strided[2*i] = word
		}
		return
	}
	for i, j := 0, 0; i < len(packed); i, j = i+run, j+run+1 {
		copy(strided[j:], packed[i:i+run])
	}
}

// newPingpong times one message of a round trip between ranks 0 and 1.
func newPingpong(r *runner, send, receive func() error) workload {
	first, second := send, receive
	if r.partner() == nil {
		return newIdleLoop(2)
	} else if r.world.Rank() == 1 {
		first, second = receive, send
	}
	return newLoop(2, func() error {
		if err := first(); err != nil {
			return err
		}
		return second()
	})
}

func prepareLayoutPingpong(r *runner, b stridedBuffers) (workload, error) {
	partner := r.partner()
	return newPingpong(r, func() error { return weft.SendLayout(r.ctx, partner, dataTag, b.out, b.blocks[0]) }, func() error {
		_, err := weft.RecvLayout(r.ctx, partner, dataTag, b.in, b.blocks[0])
		return err
	}), nil
}

func preparePackedPingpong(r *runner, b stridedBuffers) (workload, error) {
	partner, out, in := r.partner(), b.packedOut[:b.run*b.runCount], b.packedIn[:b.run*b.runCount]
	return newPingpong(r, func() error {
		packRuns(out, b.out, b.run)
		return weft.Send(r.ctx, partner, dataTag, out)
	}, func() error {
		_, err := weft.Recv(r.ctx, partner, dataTag, in)
		unpackRuns(b.in, in, b.run)
		return err
	}), nil
}

func prepareLayoutAlltoall(r *runner, b stridedBuffers) (workload, error) {
	return newLoop(1, func() error { return weft.AlltoallLayout(r.ctx, r.world, b.in, b.blocks, b.out, b.blocks) }), nil
}

func preparePackedAlltoall(r *runner, b stridedBuffers) (workload, error) {
	counts := slices.Repeat([]int{b.run * b.runCount}, r.world.Size())
	return newLoop(1, func() error {
		packRuns(b.packedOut, b.out, b.run)
		err := weft.AlltoallV(r.ctx, r.world, b.packedIn, b.packedOut, counts, counts)
		unpackRuns(b.in, b.packedIn, b.run)
		return err
	}), nil
}

func prepareLayoutAllreduce(r *runner, b stridedBuffers) (workload, error) {
	return newLoop(1, func() error {
		return weft.AllreduceLayout(r.ctx, r.world, b.in, b.blocks[0], b.out, b.blocks[0], weft.Sum)
	}), nil
}

func preparePackedAllreduce(r *runner, b stridedBuffers) (workload, error) {
	packed := b.packedOut[:b.run*b.runCount]
	return newLoop(1, func() error {
		packRuns(packed, b.out, b.run)
		err := weft.Allreduce(r.ctx, r.world, packed, packed, weft.Sum)
		unpackRuns(b.in, packed, b.run)
		return err
	}), nil
}
