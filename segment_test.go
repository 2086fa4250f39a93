package weft_test

import (
	"bytes"
	"context"
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/weft/weft"
)

// exchangeKey sends a key to the previous rank in a message, and returns the next rank's.
func (r rank) exchangeKey(local weft.Key) weft.Key {
	remote := make([]weft.Key, 1)
	requireValue(weft.SendRecv(r.ctx, r.previous, 9, []weft.Key{local}, r.next, 9, remote))
	return remote[0]
}

// runOnSegmentKinds runs body with a segment of each kind on every rank: the rank's own memory, and the next rank's.
func runOnSegmentKinds[T any](t *testing.T, ranks []int, n int, body func(r rank, local []T, own, next weft.Remote[T])) {
	for name, rights := range map[string]weft.Rights{"allocated": weft.ReadWrite, "revocable": weft.ReadWrite | weft.Revocable,
		"own": weft.ReadWrite} {
		t.Run(name, func(t *testing.T) {
			runOnTransports(t, ranks, func(r rank) {
				local := make([]T, n+1)[1:]
				segment := requireValue(weft.SegmentOf(local))
				if name != "own" {
					segment = requireValue(weft.NewSegment(len(segment.Bytes())))
					local = requireValue(weft.Elements[T](segment))
				}
				key := requireValue(r.Endpoint().Bind(segment, rights))
				body(r, local, weft.RemoteAt[T](r.Peer(r.Rank()), key, 0), weft.RemoteAt[T](r.next, r.exchangeKey(key), 0))
				requireNoError(r.Flush(r.ctx))
				r.barrier()
				requireNoError(segment.Close())
			})
		})
	}
}

func TestSegmentAsElements(t *testing.T) {
	runRanks(t, 1, func(rank) {
		segment := requireValue(weft.NewSegment(23))
		words := requireValue(weft.Elements[uint64](segment))
		words[1] = 7
		require(len(words) == 2 && segment.Bytes()[8] == 7, "got %v of %v", words, segment.Bytes())
		requireError(dropValue(weft.Elements[string](segment)), weft.ErrInvalid, "pointers")
		requireError(dropValue(weft.Elements[uint64](requireValue(weft.SegmentOf(segment.Bytes()[4:])))), weft.ErrInvalid,
			"aligned to 8")
		requireNoError(segment.Close())
	})
}

func TestClosedSegmentIsAnErrorAndItsSlicesAreSafe(t *testing.T) {
	runOnTransports(t, []int{1, 2}, func(r rank) {
		segment := requireValue(weft.NewSegment(64))
		key := requireValue(r.Endpoint().Bind(segment, weft.ReadWrite))
		requireError(r.Endpoint().Revoke(key), weft.ErrInvalid, "Revocable")
		remote := weft.RemoteAt[int64](r.next, r.exchangeKey(key), 8)
		requireNoError(remote.PutValue(r.ctx, 1, 5))
		slice, err := remote.Slice(r.ctx)
		if len(requireValue(r.Locality(r.ctx)).Neighbourhoods) == 1 {
			require(err == nil && len(slice) == 7 && slice[1] == 5, "got %v, %v", slice, err)
		} else {
			requireError(err, errors.ErrUnsupported)
		}
		r.barrier()
		requireNoError(segment.Close())
		r.barrier()
		requireError(remote.PutValue(r.ctx, 1, 6), weft.ErrInvalid, "closed")
		requireError(dropValue(weft.Fetch(r.ctx, remote, 0, weft.Sum, 1)), weft.ErrInvalid, "closed")
		require(r.Size() == 1 || !bytes.Contains(segment.Bytes(), []byte{6}), "another rank reached a closed segment")
		clear(slice)
	})
}

func TestSegmentOnTwoEndpoints(t *testing.T) {
	runOnTransports(t, []int{2}, func(r rank) {
		requireError(dropValue(r.NewEndpoint(r.ctx, weft.WithBudget(-1))), weft.ErrInvalid)
		second, segment := requireValue(r.NewEndpoint(r.ctx)), requireValue(weft.NewSegment(64))
		first := requireValue(r.Endpoint().Bind(segment, weft.ReadWrite))
		requireNoError(second.Publish(r.ctx, requireValue(second.Endpoint().Bind(segment, weft.ReadWrite))))
		other := second.Peer(r.next.Rank())
		if r.Rank() == 0 {
			time.Sleep(5 * time.Millisecond)
			requireNoError(weft.Update(r.ctx, weft.RemoteAt[int](other, other.Keys()[0], 0), 0, weft.Write, 7))
		} else {
			requireValue(weft.Watch(r.ctx, weft.RemoteAt[int](r.Peer(1), first, 0), 0, func(v int) bool { return v == 7 }))
		}
		requireNoError(second.Endpoint().Close(r.ctx))
		requireError(dropValue(second.Endpoint().Bind(segment, weft.ReadWrite)), weft.ErrInvalid, "endpoint is closed")
		requireNoError(segment.Close())
	})
}

func TestMessagesInRegisteredMemory(t *testing.T) {
	const buffer = 4 << 20
	runOnTransports(t, []int{1, 2}, func(r rank) {
		src, dst := requireValue(weft.Make[byte](r.Endpoint(), buffer)), requireValue(weft.Make[byte](r.Endpoint(), buffer))
		delivered := 0
		r.HandleInto(1, func(int, []byte, int) []byte { return dst[5:] }, func(*weft.Message) { delivered++ })
		// The first ones go through the ring while the mappings are created.
		for round := range 24 {
			size := []int{256<<10 + 1, 1 << 20, 3<<20 + 77}[round%3]
			copy(src[3:], randomBytes(r.Rank()+round, size))
			r.barrier()
			if round%2 == 0 {
				requireValue(weft.SendRecv(r.ctx, r.next, 1, src[3:][:size], r.previous, 1, dst[5:]))
			} else {
				requireNoError(r.next.Post(r.ctx, 1, nil, src[3:][:size]))
				r.waitUntil(func() bool { return delivered == (round+1)/2 })
			}
			require(bytes.Equal(dst[5:][:size], randomBytes(r.previous.Rank()+round, size)), "round %d differs", round)
		}
		requireNoError(errors.Join(weft.Free(r.Endpoint(), src), weft.Free(r.Endpoint(), src), weft.Free(r.Endpoint(), []byte{1})))
		requireError(dropValue(weft.Make[byte](r.Endpoint(), 1<<50)), nil, "memory")
		requireError(dropValue(weft.Recv(r.cancelAfter(0), r.next, 1, dst)), context.Canceled)
		r.barrier()
	}, forceSingleCopy)
}

func TestFreeIgnoresASubslice(t *testing.T) {
	runOnTransports(t, []int{1}, func(r rank) {
		registered := requireValue(weft.Make[int](r.Endpoint(), 3))
		copy(registered, []int{1, 2, 3})
		requireNoError(weft.Free(r.Endpoint(), registered[1:]))
		require(slices.Equal(registered, []int{1, 2, 3}), "the slice is now %v", registered)
	})
}
