package weft_test

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"
	"testing"

	"github.com/weft/weft"
)

func selectAlternate(start, count int) weft.Layout {
	return weft.Strided(start, weft.Dim{Count: count, Stride: 2})
}

func requireZero(dst []byte) {
	require(!slices.ContainsFunc(dst, func(b byte) bool { return b != 0 }), "the destination was written")
}

func TestInvalidLayoutWritesNothing(t *testing.T) {
	runOnTransports(t, []int{2}, func(r rank) {
		src, dst := randomBytes(1, 16), make([]byte, 16)
		data, flags := requireValue(weft.NewArray[byte](r.ctx, r.Team, 16)), requireValue(weft.NewArray[uint64](r.ctx, r.Team, 1))
		signal := weft.Signal{Words: flags.At(r.next.Rank()), Op: weft.Sum, Operand: 1}
		valid := weft.Strided(0, weft.Dim{Count: 4, Stride: 1})
		requireNoError(weft.SendLayout(r.ctx, r.next, 1, src, valid))
		for words, invalid := range map[string]weft.Layout{
			"index 16 of the layout is out of range": selectAlternate(10, 4),
			"index 5":                                weft.Indexed(2, 4, 5),
			"index 9":                                weft.Vector(weft.Span{Index: 9, Len: 1}, weft.Span{Index: 7, Len: 3}),
			"index 6":                                weft.Strided(4, weft.Dim{Count: 2, Stride: 2}, weft.Dim{Count: 2, Stride: 2}),
		} {
			requireError(dropValue(weft.RecvLayout(r.ctx, r.next, 1, dst, invalid)), weft.ErrInvalid, words)
			requireError(dropValue(weft.StartRecvLayout(r.Peer(weft.NullRank), 1, dst, invalid).Wait(r.ctx)), weft.ErrInvalid, words)
			requireError(data.At(r.next.Rank()).PutLayoutSignal(r.ctx, invalid, src, valid, signal), weft.ErrInvalid, words)
			blocks := []weft.Layout{invalid, invalid}
			requireError(weft.AllgatherLayout(r.ctx, r.Team, dst, blocks, src, valid), weft.ErrInvalid, words)
			requireError(weft.AllreduceLayout(r.ctx, r.Team, dst, invalid, src, valid, weft.Sum), weft.ErrInvalid, words)
		}
		requireError(weft.AllreduceLayout(r.ctx, r.Team, dst, valid, src, weft.Layout{}, weft.Sum), weft.ErrInvalid, "to selects 4")
		requireError(weft.AllreduceLayout(r.ctx, r.Team, dst, valid, src, valid, weft.Write), nil, "AllreduceLayout")
		requireError(weft.ReduceLayout(r.ctx, r.Team, dst, valid, src, valid, weft.Sum, 2), weft.ErrInvalid, "root 2")
		requireError(weft.ReduceLayout(r.ctx, r.Team, dst, valid, src, weft.Indexed(4, 13), weft.Sum, 0), weft.ErrInvalid, "from", "index 16")
		both := []weft.Layout{valid, valid}
		requireError(weft.AlltoallLayout(r.ctx, r.Team, dst, []weft.Layout{valid, selectAlternate(3, 4)}, src, both), weft.ErrInvalid,
			"overlap", "rank 1 selects index 3")
		requireError(weft.AlltoallLayout(r.ctx, r.Team, dst, both[:1], src, both), weft.ErrInvalid, "to has 1 layouts")
		requireError(weft.GatherLayout(r.ctx, r.Team, dst, both, src, weft.Layout{}, 0), weft.ErrInvalid, "from selects 16")
		requireError(weft.BroadcastLayout(r.ctx, r.Team, dst, valid, 2), weft.ErrInvalid, "root 2")
		requireError(weft.AlltoallSparse(r.ctx, r.Team, new(weft.Blocks[byte]), map[int][]byte{2: src}), weft.ErrInvalid, "key of src 2")
		requireError(weft.AlltoallSparse[byte](r.ctx, r.Team, nil, nil), weft.ErrInvalid, "dst is nil")
		requireError(weft.SendLayout(r.ctx, r.next, 1, src, selectAlternate(-1, 2)), weft.ErrInvalid, "src", "index -1")

		_, err := weft.RecvLayout(r.ctx, r.next, 1, dst, selectAlternate(0, 3))
		truncated, ok := errors.AsType[*weft.TruncatedError](err)
		require(ok && truncated.Len == 4 && truncated.Room == 3, "got error %v", err)
		r.barrier()
		requireZero(slices.Concat(dst, data.Local(), []byte{byte(flags.Local()[0])}))
		requireNullStatus(weft.RecvLayout(r.ctx, r.Peer(weft.NullRank), 1, dst, valid))
		requireNoError(weft.SendLayout(r.ctx, r.Peer(weft.NullRank), 1, src, valid))
		require(requireValue(weft.Recv(r.ctx, r.next, 1, dst)).Len == 4 && slices.Equal(dst[:4], src[:4]), "received %v", dst)
	})
}

func TestRanksThatDisagreeOnLayoutsWriteNothing(t *testing.T) {
	const long = 128 << 10
	runOnTransports(t, []int{3}, func(r rank) {
		src := randomBytes(1, 7*long)
		// Every block has the first count, except that rank 1 gives the second to that for rank 2.
		for _, counts := range [][2]int{{4, 5}, {4, 3}, {4, 0}, {4, long}, {long, 4}, {long, long + 1}} {
			agreed := []weft.Layout{selectAlternate(0, counts[0]), selectAlternate(1, counts[0]), selectAlternate(3*long, counts[0])}
			own, dst := slices.Clone(agreed), make([]byte, len(src))
			if r.Rank() == 1 {
				own[2] = selectAlternate(3*long, counts[1])
			}
			team := requireValue(r.Duplicate(r.ctx))
			err := weft.AlltoallLayout(r.ctx, team, dst, agreed, src, own)
			requireError(err, weft.ErrMismatch, "AlltoallLayout")
			require(r.Rank() != 2 || strings.Contains(err.Error(), "from rank 1"), "the error %q does not name the sender", err)

			team = requireValue(r.Duplicate(r.ctx))
			requireError(weft.AllgatherLayout(r.ctx, team, dst, own, src, agreed[0]), weft.ErrMismatch, "AllgatherLayout")
			team = requireValue(r.Duplicate(r.ctx))
			// A rank that only sends may get the error later.
			err = weft.GatherLayout(r.ctx, team, dst, own, src, agreed[0], 0)
			requireError(cmp.Or(err, team.Close(r.ctx)), weft.ErrMismatch, "GatherLayout")
			requireZero(dst)
		}
		team, dst := requireValue(r.Duplicate(r.ctx)), weft.Blocks[byte]{Data: make([]byte, 1)}
		if r.Rank() == 0 {
			requireError(team.Barrier(r.ctx), weft.ErrMismatch)
		} else {
			requireError(weft.AlltoallSparse(r.ctx, team, &dst, map[int][]byte{1: src[:1], 2: src[:1]}), weft.ErrMismatch, "AlltoallSparse")
		}
		require(len(dst.Data) == 1 && dst.Data[0] == 0, "dst has become %v", dst)
	})
}

// Each call is made on a new team, and on one that has a workspace if the transport allows.
func TestRanksThatDisagreeOnReductionOrBlockWriteNothing(t *testing.T) {
	const long = 300 << 10
	runOnTransports(t, []int{2, 3}, func(r rank) {
		src, dst := randomBytes(1, 2*long+2), make([]byte, 2*long+2)
		isOdd, empty := r.Rank() == 1, slices.Repeat([]weft.Layout{weft.Vector()}, r.Size())
		// Rank 1 sends rank 0 a block, and no other rank does.
		sendBlock := func(team *weft.Team, sent, expected int) error {
			to, from := slices.Clone(empty), slices.Clone(empty)
			if isOdd {
				from[0] = selectAlternate(0, sent)
			} else if r.Rank() == 0 {
				to[1] = selectAlternate(0, expected)
			}
			return weft.AlltoallLayout(r.ctx, team, dst, to, src, from)
		}
		own := selectAlternate(0, long+r.Rank()%2)
		calls := []func(*weft.Team){
			func(team *weft.Team) {
				requireError(sendBlock(team, 5, 4), weft.ErrMismatch, "expects 4 bytes from rank 1")
			},
			func(team *weft.Team) {
				requireError(sendBlock(team, long, 0), weft.ErrMismatch, "from rank 1, which sends 307200")
			},
			func(team *weft.Team) {
				requireError(sendBlock(team, 0, long), weft.ErrMismatch, "expects 307200 bytes from rank 1")
			},
			func(team *weft.Team) {
				// The two errors are opposite, so they would cancel in a checksum that ignored a block's direction.
				to, from := slices.Clone(empty), slices.Clone(empty)
				if own := r.Rank(); own < 2 {
					to[1-own] = selectAlternate(0, long+own)
					from[1-own] = to[1-own]
				}
				to[r.Rank()], from[r.Rank()] = selectAlternate(1, 4), selectAlternate(1, 4)
				requireError(weft.AlltoallLayout(r.ctx, team, dst, to, src, from), weft.ErrMismatch, "AlltoallLayout")
			},
			func(team *weft.Team) {
				var err error
				if isOdd {
					err = weft.AlltoallLayout[[2]int32](r.ctx, team, nil, empty, nil, empty)
				} else {
					err = weft.AlltoallLayout[[2]float32](r.ctx, team, nil, empty, nil, empty)
				}
				requireError(err, weft.ErrMismatch, "element layout")
			},
			func(team *weft.Team) {
				requireError(weft.AllreduceLayout(r.ctx, team, dst, own, src, own, weft.Max), weft.ErrMismatch, "AllreduceLayout of 307201")
			},
			func(team *weft.Team) {
				short := selectAlternate(0, 4+r.Rank()%2)
				requireError(weft.AllreduceLayout(r.ctx, team, dst, short, src, short, weft.Max), weft.ErrMismatch, "AllreduceLayout of 5")
			},
			func(team *weft.Team) {
				err := weft.ReduceLayout(r.ctx, team, dst, own, src, own, weft.Max, 0)
				requireError(cmp.Or(err, team.Close(r.ctx)), weft.ErrMismatch, "ReduceLayout")
			},
		}
		for _, call := range calls {
			call(requireValue(r.Duplicate(r.ctx)))
			warm := r.on(requireValue(r.Duplicate(r.ctx)))
			warm.warmUp()
			call(warm.Team)
			requireZero(dst)
		}
	})
}

// Rank 0 overwrites its slices of layouts before rank 1 has started a call, and so before its own calls can run.
func TestStartedCollectivesCopyTheirLayouts(t *testing.T) {
	runRanks(t, 2, func(r rank) {
		if r.Rank() == 1 {
			r.waitForSignal(r.next)
		}
		src, blocks := []byte{1, 2, 3, 4}, []weft.Layout{selectAlternate(0, 2), selectAlternate(1, 2)}
		var dst [4][4]byte
		requests := []weft.Request{
			r.StartBarrier(),
			weft.StartAlltoallLayout(r.Team, dst[0][:], blocks, src, blocks),
			weft.StartAllgatherLayout(r.Team, dst[1][:], blocks, src, blocks[0]),
			weft.StartGatherLayout(r.Team, dst[2][:], blocks, src, blocks[0], 0),
			weft.StartScatterLayout(r.Team, dst[3][:], blocks[0], src, blocks, 0),
		}
		if r.Rank() == 0 {
			slices.Reverse(blocks)
			r.sendSignal(r.next)
		}
		requireNoError(weft.WaitAll(r.ctx, requests...))
		expected := [4][4]byte{{1, 1, 3, 3}, {1, 1, 3, 3}, {1, 1, 3, 3}, {1, 0, 3, 0}}
		if r.Rank() == 1 {
			expected = [4][4]byte{{2, 2, 4, 4}, {1, 1, 3, 3}, {}, {2, 0, 4, 0}}
		}
		require(dst == expected, "received %v, expected %v", dst, expected)
	})
}

// In each case some ranks agree about all their blocks, and so learn of the mismatch only from the sum of the checksums.
func TestOppositeMismatchesInAlltoallLayoutDoNotCancel(t *testing.T) {
	runOnTransports(t, []int{5}, func(r rank) {
		src, dst := randomBytes(1, 64), make([]byte, 64)
		// The first block is one element longer at its sender, and the second at its receiver.
		for _, pairs := range [][2][2]int{{{0, 1}, {1, 0}}, {{0, 1}, {2, 3}}, {{1, 2}, {1, 3}}} {
			to, from := make([]weft.Layout, r.Size()), make([]weft.Layout, r.Size())
			for other := range to {
				to[other], from[other] = selectAlternate(10*other, 4), selectAlternate(10*other, 4)
				if pairs[0] == [2]int{r.Rank(), other} {
					from[other] = selectAlternate(10*other, 5)
				}
				if pairs[1] == [2]int{other, r.Rank()} {
					to[other] = selectAlternate(10*other, 5)
				}
			}
			warm := r.on(requireValue(r.Duplicate(r.ctx)))
			warm.warmUp()
			for _, team := range []*weft.Team{warm.Team, requireValue(r.Duplicate(r.ctx))} {
				requireError(weft.AlltoallLayout(r.ctx, team, dst, to, src, from), weft.ErrMismatch, "AlltoallLayout")
				requireZero(dst)
			}
		}
	})
}

// A source that repeats an element can select more than there is memory to pack it in.
func TestCollectiveWithHugeRepeatedSourceIsAnError(t *testing.T) {
	runRanks(t, 3, func(r rank) {
		buf, own := make([]byte, 8), selectAlternate(0, 2)
		to := []weft.Layout{weft.Indexed(2, 0), weft.Indexed(2, 2), weft.Indexed(2, 4)}
		from := slices.Clone(to)
		if r.Rank() == 0 {
			own = weft.Strided(0, weft.Dim{Count: 1 << 55})
			from[1] = own
		}
		for _, err := range []error{
			weft.BroadcastLayout(r.ctx, requireValue(r.Duplicate(r.ctx)), buf, own, 0),
			weft.AlltoallLayout(r.ctx, requireValue(r.Duplicate(r.ctx)), buf, to, buf, from),
		} {
			requireError(err, nil, "Layout")
		}
	})
}

// A receive is canceled at some point of its transfer. The next one, with another layout, must get the whole message.
func TestCanceledLayoutReceiveKeepsTheMessage(t *testing.T) {
	const size, rounds = 2 << 20, 12
	message := randomBytes(1, size)
	runOnPair(t, func(r rank) {
		// A message from Make offers a single copy, which a receive with a layout must decline.
		src := requireValue(weft.Make[byte](r.Endpoint(), size))
		copy(src, message)
		for range rounds {
			requireNoError(weft.Send(r.ctx, r.next, 1, src))
		}
	}, func(r rank) {
		for round := range rounds {
			dst := make([]byte, 2*size)
			requireValue(weft.Probe[byte](r.ctx, r.next, 1))
			receive := weft.StartRecvLayout(r.next, 1, dst, selectAlternate(0, size))
			isDone, start := false, 0
			for polls := 0; !isDone && polls < 1<<round/4; polls++ {
				_, isDone, _ = receive.Test()
			}
			if !isDone {
				receive.Cancel()
				if _, err := receive.Wait(r.ctx); errors.Is(err, context.Canceled) {
					start = 1
					requireValue(weft.RecvLayout(r.ctx, r.next, 1, dst, selectAlternate(1, size)))
				}
			}
			received := make([]byte, size)
			for i := range received {
				received[i] = dst[start+2*i]
			}
			require(slices.Equal(received, message), "the message differs in round %d", round)
		}
	}, forceSingleCopy)
}
