package weft_test

import (
	"slices"
	"testing"

	"github.com/weft/weft"
)

func requireNullStatus(status weft.Status, err error) {
	require(err == nil && status == weft.Status{From: weft.NullRank, Tag: weft.AnyTag}, "got %+v and error %v", status, err)
}

func TestNullPeerMessages(t *testing.T) {
	runRanks(t, 1, func(r rank) {
		null, data := r.Peer(weft.NullRank), []int{7}
		requireNoError(weft.Send(r.ctx, null, 1, data))
		requireNoError(weft.SendSync(r.ctx, null, 1, data))
		requireNoError(weft.SendBuffer(r.ctx, null, 1, weft.OnHost(data)))
		requireNoError(null.Post(r.ctx, 1, nil))
		require(requireValue(null.TryPost(1, nil)), "TryPost asks for a retry")
		requireNoError(null.Flush(r.ctx))
		requireNoError(null.Err())
		require(null.Done() == nil, "Done may be closed")

		requireNullStatus(weft.Recv(r.ctx, null.Masked(1), 1, data))
		requireNullStatus(weft.RecvBuffer(r.ctx, null, 1, weft.OnHost(data)))
		requireNullStatus(weft.StartRecv(null, 1, data).Wait(r.ctx))
		requireNullStatus(weft.Probe[int](r.ctx, null, 1))
		status, found, err := weft.TryProbe[int](null, 1)
		requireNullStatus(status, err)
		require(found && data[0] == 7, "found is %v, and the buffer has %v", found, data)

		// Neither half of SendRecv depends on the other's peer.
		requireNullStatus(weft.SendRecv(r.ctx, r.next, 1, []int{8}, null, 1, data))
		requireValue(weft.SendRecv(r.ctx, null, 1, []int{9}, r.next, 1, data))
		require(data[0] == 8, "received %v", data)

		counter := r.Endpoint().NewCounter()
		counter.Track(weft.StartSend(null, 1, data))
		counter.Track(weft.StartRecv(null, 1, data))
		requireNoError(counter.Wait(r.ctx, 2))
		requests := []weft.Request{null.StartPost(1, nil), weft.StartRecv(null, 1, data)}
		for range requests {
			i, _, err := weft.WaitAny(r.ctx, requests)
			require(i >= 0 && err == nil, "WaitAny returned %d and error %v", i, err)
		}

		requireError(weft.Send(r.ctx, null, weft.AnyTag, data), weft.ErrInvalid, "AnyTag")
		requireError(dropValue(weft.Recv(r.ctx, null, 1, []string{})), weft.ErrInvalid, "pointers")
		requireError(weft.Send(r.ctx, r.Peer(-2), 1, data), weft.ErrInvalid, "out of range")
	})
}

func TestNullPeerOneSided(t *testing.T) {
	runRanks(t, 1, func(r rank) {
		array := requireValue(weft.NewArray[uint64](r.ctx, r.Team, 2))
		null, own, data := array.At(weft.NullRank), array.At(0), []uint64{7}
		requireNoError(null.Put(r.ctx, 0, data))
		requireNoError(null.PutLayout(r.ctx, weft.Strided(1), data, weft.Layout{}))
		requireNoError(null.Post(r.ctx, 1, nil, 0, data))
		requireNoError(null.PutSignal(r.ctx, 0, data, weft.Signal{Words: null, Op: weft.Sum, Operand: 1}))
		requireNoError(weft.WaitAll(r.ctx, null.StartGet(data, 0), null.StartPut(0, data)))
		require(requireValue(weft.Fetch(r.ctx, null, 0, weft.Sum, 1)) == 0, "Fetch returned a value")

		requireError(own.PutSignal(r.ctx, 0, data, weft.Signal{Words: null, Op: weft.Sum}), weft.ErrInvalid, "another rank")
		requireError(null.PutSignal(r.ctx, 0, data, weft.Signal{Words: own, Op: weft.Sum, Operand: 1}), weft.ErrInvalid, "another rank")
		requireError(dropValue(weft.Watch(r.ctx, null, 0, func(uint64) bool { return true })), weft.ErrInvalid, "own")
		require(data[0] == 7 && slices.Equal(array.Local(), []uint64{0, 0}), "the buffer has %v and the array %v", data, array.Local())
	})
}
