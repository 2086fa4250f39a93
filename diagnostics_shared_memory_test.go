package weft_test

import (
	"testing"

	"pgregory.net/rapid"

	"github.com/weft/weft"
)

// Each access is counted once, as a mapped one or as a message, and the bytes are the same either way.
func TestStatsCountEachAccessOnce(t *testing.T) {
	const length = 3000
	runOnTransports(t, oneToNineRanks, func(r rank) {
		array, data := requireValue(weft.NewArray[uint64](r.ctx, r.Team, length+1)), make([]uint64, length)
		remote := array.At(r.next.Rank())
		// Each returns the words that it has written and read.
		accesses := []func(n int) (written, read int, err error){
			func(n int) (int, int, error) { return n, 0, remote.Put(r.ctx, 0, data[:n]) },
			func(n int) (int, int, error) { return 0, n, remote.Get(r.ctx, data[:n], 0) },
			func(n int) (int, int, error) { return n, 0, weft.WaitAll(r.ctx, remote.StartPut(0, data[:n])) },
			func(n int) (int, int, error) { return 0, n, remote.GetImplicit(r.ctx, data[:n], 0) },
			func(int) (int, int, error) { return 1, 0, remote.PutValue(r.ctx, 0, 1) },
			func(int) (int, int, error) { return 0, 1, dropValue(remote.GetValue(r.ctx, 0)) },
			func(int) (int, int, error) { return 1, 0, dropValue(weft.Fetch(r.ctx, remote, 0, weft.Sum, 1)) },
			func(int) (int, int, error) { return 1, 0, weft.Update(r.ctx, remote, 0, weft.Max, 1) },
			func(int) (int, int, error) { return 5, 0, weft.UpdateAll(r.ctx, remote, 0, weft.Sum, data[:5]) },
		}
		requireNoError(remote.Put(r.ctx, 0, data[:1]))
		_, sliceErr := remote.Slice(r.ctx)
		expected := r.next.Stats().Mapped
		for _, choice := range rapid.SliceOfN(rapid.IntRange(0, 1<<20), 40, 40).Example(r.Rank()) {
			written, read, err := accesses[choice%len(accesses)](1 + choice%length)
			requireNoError(err)
			requireNoError(r.Flush(r.ctx))
			if sliceErr == nil {
				expected.Operations++
				expected.WrittenBytes += 8 * uint64(written)
				expected.ReadBytes += 8 * uint64(read)
			}
		}
		require(r.next.Stats().Mapped == expected, "got %+v, expected %+v", r.next.Stats().Mapped, expected)
		require(r.Endpoint().Stats().Transports["shm"].Mapped == expected, "the totals are %+v", r.Endpoint().Stats().Transports)
		requireNoError(array.Close(r.ctx))
	})
}

func TestStatsCountCollectivesInSharedMemory(t *testing.T) {
	runOnTransports(t, []int{2, 3, 9}, func(r rank) {
		r.Team = requireValue(r.Duplicate(r.ctx))
		r.warmUp()
		before, data := r.Endpoint().Stats().SharedCollectives, make([]int64, 1000*r.Size())
		for _, n := range []int{1, 2, 1000} {
			requireNoError(weft.Allreduce(r.ctx, r.Team, data[:n], data[:n], weft.Sum))
			requireNoError(weft.Broadcast(r.ctx, r.Team, data[:n], 0))
			requireNoError(weft.Allgather(r.ctx, r.Team, data[:n*r.Size()], make([]int64, n)))
			requireNoError(weft.Alltoall(r.ctx, r.Team, data[:n*r.Size()], make([]int64, n*r.Size())))
			requireNoError(weft.BroadcastLayout(r.ctx, r.Team, data, weft.Strided(0, weft.Dim{Count: n, Stride: 2}), 0))
		}
		r.barrier()
		requireNoError(weft.WaitAll(r.ctx, r.StartBarrier()))
		barrierCount := r.Endpoint().Stats().SharedCollectives["Barrier"].Calls - before["Barrier"].Calls
		requireNoError(r.Close(r.ctx))
		got := r.Endpoint().Stats().SharedCollectives
		if r.next.Stats().Transport != "shm" {
			require(len(got) == 0, "got %+v without shared memory", got)
			return
		}
		vectors, blocks := weft.CollectiveStats{Calls: 3, Bytes: 8024}, weft.CollectiveStats{Calls: 3, Bytes: 8024 * uint64(r.Size())}
		require(barrierCount == 2 && got["Allreduce"] == vectors && got["Broadcast"] == vectors && got["Allgather"] == blocks &&
			got["Alltoall"] == blocks && got["BroadcastLayout"] == vectors, "got %+v, and %d new barriers", got, barrierCount)
	})
}
