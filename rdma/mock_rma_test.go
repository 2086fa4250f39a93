//go:build softroce

package rdma

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"runtime"
	"slices"
	"testing"

	"github.com/weft/weft"
	"github.com/weft/weft/internal/memory"
	"github.com/weft/weft/internal/raw"
)

// runOnTargets runs body on rank 0, with a segment of rank 1 for each of targets. body may read them directly, as
// a third rank on that host would.
func (f *mockFabric) runOnTargets(rights weft.Rights, targets [][]byte, body func(s testRank, keys []weft.Key)) {
	f.run(nil, func(s testRank) {
		keys := make([]weft.Key, len(targets))
		for i := range keys {
			keys[i] = s.receiveKey()
		}
		body(s, keys)
		s.sendWord(0)
	}, func(s testRank) {
		for _, target := range targets {
			s.sendKey(requireValue(s.Endpoint().Bind(requireValue(weft.SegmentOf(target)), rights)))
		}
		s.receiveWord()
	})
}

// countMessages returns how many messages action sends to the peer.
func (s testRank) countMessages(action func() error) int {
	before := s.peer.Stats().SentMessages
	requireNoError(action())
	return int(s.peer.Stats().SentMessages - before)
}

func TestMockReturnedPutIsInMemory(t *testing.T) {
	for _, deviceCount := range []int{1, 4} {
		f, long, short := newMockFabric(t, make([]int, deviceCount)...), make([]byte, 4<<20), make([]byte, 64)
		f.runOnTargets(weft.Writable, [][]byte{long, short}, func(s testRank, keys []weft.Key) {
			regions, relaxed := f.sum(userRegions), f.sum(relaxedUserRegions)
			require(regions == 2*deviceCount && relaxed == deviceCount, "%d of %d regions have relaxed ordering", relaxed, regions)
			remote := weft.RemoteAt[byte](s.peer, keys[0], 0)
			s.repeatUntilRMA(func() error { return remote.PutValue(s.ctx, 0, 0) })
			for seed, size := range []int{1, 100, 5000, len(long), 7, 100_000, len(long) - 1} {
				data := fillPattern(make([]byte, size), byte(seed+1))
				require(s.countMessages(func() error { return remote.Put(s.ctx, 0, data) }) == 0, "the put was a message")
				require(bytes.Equal(long[:size], data), "a put of %d bytes has returned before it was in memory", size)
			}
			for i := range 1000 {
				requireNoError(remote.PutImplicit(s.ctx, i, []byte{0xff}))
			}
			requireNoError(s.Flush(s.ctx))
			require(bytes.Count(long[:1000], []byte{0xff}) == 1000, "Flush has returned before the puts were in memory")
		})
	}
}

func TestMockPutSignalUsesTheNIC(t *testing.T) {
	f, large, small := newMockFabric(t, 0), make([]uint64, 1<<18), make([]uint64, 2)
	f.runOnTargets(weft.ReadWrite, [][]byte{raw.Bytes(large), raw.Bytes(small)}, func(s testRank, keys []weft.Key) {
		relaxed, strict := weft.RemoteAt[uint64](s.peer, keys[0], 0), weft.RemoteAt[uint64](s.peer, keys[1], 0)
		s.repeatUntilRMA(func() error {
			return relaxed.PutSignal(s.ctx, 1, []uint64{0}, weft.Signal{Words: strict, Op: weft.Write})
		})
		requireNoError(s.Flush(s.ctx))
		for i, c := range []struct {
			words                  weft.Remote[uint64]
			word                   *uint64
			op                     weft.Op
			length                 int
			messageCount, nicBytes int
		}{
			{strict, &small[0], weft.Write, 1, 0, 16},
			{strict, &small[0], weft.Write, 100_000, 0, 800_008},
			{strict, &small[0], weft.Sum, 100_000, 1, 800_000},
			{strict, &small[0], weft.Sum, 1, 1, 0},
			{relaxed, &large[0], weft.Write, 100_000, 0, 800_008},
			{relaxed, &large[0], weft.Write, 1, 0, 16},
		} {
			operand := uint64(i + 1)
			data, expected := slices.Repeat([]uint64{operand}, c.length), operand
			if c.op == weft.Sum {
				expected += *c.word
			}
			var messageCount int
			nicBytes := f.measure(userBytesRemote, func() {
				signal := weft.Signal{Words: c.words, Op: c.op, Operand: operand}
				messageCount = s.countMessages(func() error { return errors.Join(relaxed.PutSignal(s.ctx, 1, data, signal), s.Flush(s.ctx)) })
			})
			require(messageCount == c.messageCount && nicBytes == c.nicBytes,
				"case %d: %d messages and %d bytes by RDMA", i, messageCount, nicBytes)
			require(*c.word == expected && slices.Equal(large[1:][:c.length], data),
				"case %d: the signal is %d, expected %d", i, *c.word, expected)
		}

		unordered := f.measure(unorderedWrites, func() {
			for operand := range uint64(100) {
				requireNoError(strict.PutSignal(s.ctx, 1, []uint64{operand}, weft.Signal{Words: relaxed, Op: weft.Write, Operand: operand}))
			}
			requireNoError(s.Flush(s.ctx))
		})
		require(unordered == 0, "%d signals with relaxed ordering could have passed their data", unordered)

		const sizeByte = 8
		before, invalid := small[0], weft.RemoteAt[uint64](s.peer, corruptKey(keys[0], sizeByte, 8), 0)
		requireNoError(invalid.PutSignal(s.ctx, len(large), []uint64{1}, weft.Signal{Words: strict, Op: weft.Write, Operand: 99}))
		err := s.Flush(s.ctx)
		require(errors.Is(err, weft.ErrInvalid) && small[0] == before, "a rejected put gave %v, and its signal is %d", err, small[0])
	})
}

// newRandomBlocks returns a layout of count disjoint blocks in random order, and the index of each byte that it selects.
func newRandomBlocks(rng *rand.Rand, count, size int) (weft.Layout, []int) {
	var indexes []int
	starts := rng.Perm(count)
	for i := range starts {
		starts[i] *= size + 1
		for j := range size {
			indexes = append(indexes, starts[i]+j)
		}
	}
	return weft.Indexed(size, starts...), indexes
}

func TestMockLayoutsUseTheNIC(t *testing.T) {
	const total = 600 << 10
	f, target, rng := newMockFabric(t, 0), make([]byte, 2*total), rand.New(rand.NewPCG(1, 2))
	f.runOnTargets(weft.ReadWrite, [][]byte{target}, func(s testRank, keys []weft.Key) {
		remote := weft.RemoteAt[byte](s.peer, keys[0], 0)
		for _, c := range []struct {
			localSize, remoteSize int
			isOffloaded           bool
		}{{1024, 1024, true}, {1536, 1024, true}, {total, 512, true}, {8, 1024, true}, {3, total, true}, {1024, 8, false}} {
			localLayout, localIndexes := newRandomBlocks(rng, total/c.localSize, c.localSize)
			remoteLayout, remoteIndexes := newRandomBlocks(rng, total/c.remoteSize, c.remoteSize)
			for seed, local := range s.newBuffers(2 * total) {
				clear(target)
				fillPattern(local, byte(seed))
				expectedTarget, expectedLocal := make([]byte, len(target)), make([]byte, len(local))
				for i, index := range localIndexes {
					expectedTarget[remoteIndexes[i]], expectedLocal[index] = local[index], local[index]
				}
				nicBytes := f.measure(userBytesRemote, func() {
					put := remote.StartPutLayout(remoteLayout, local, localLayout)
					requireNoError(s.Fence(s.ctx))
					require(bytes.Equal(target, expectedTarget), "%v: the target is wrong after a fence", c)
					requireValue(put.Wait(s.ctx))
					clear(local)
					requireNoError(remote.GetLayout(s.ctx, local, localLayout, remoteLayout))
				})
				require(bytes.Equal(local, expectedLocal), "%v: GetLayout gave wrong data", c)
				require(nicBytes == 2*total*countTrue(c.isOffloaded), "%v: the NIC has transferred %d bytes", c, nicBytes)
			}
		}

		// A NIC does not order the blocks of a destination that overlaps itself.
		overlapping, disjoint := weft.Indexed(4096, 2048, 0), weft.Indexed(4096, 8192, 0)
		for _, local := range s.newBuffers(2 * total) {
			nicBytes := f.measure(userBytesRemote, func() {
				requireNoError(remote.PutLayout(s.ctx, overlapping, local, disjoint))
				requireNoError(remote.GetLayout(s.ctx, local, overlapping, disjoint))
			})
			require(nicBytes == 0, "the NIC has transferred %d bytes to overlapping blocks", nicBytes)
		}

		const sizeByte = 8
		beyond := weft.RemoteAt[byte](s.peer, corruptKey(keys[0], sizeByte, 1), 0)
		err := beyond.PutLayout(s.ctx, weft.Indexed(1, len(target)), []byte{1}, weft.Layout{})
		require(errors.Is(err, weft.ErrInvalid), "a block beyond the segment gave %v", err)
	})
}

// exchange sends buffer from rank 0 to rank 1, and checks what arrives. It returns the bytes that the NICs accessed in place.
func (f *mockFabric) exchange(s testRank, buffer []byte, seed byte) int {
	if s.Rank() == 1 {
		requireValue(weft.Recv(s.ctx, s.peer, 1, buffer))
		require(hasPattern(buffer, seed), "message %d is wrong", seed)
		s.sendWord(0)
		return 0
	}
	before := f.sum(userBytesLocal) + f.sum(userBytesRemote)
	requireNoError(weft.Send(s.ctx, s.peer, 1, fillPattern(buffer, seed)))
	s.receiveWord()
	return f.sum(userBytesLocal) + f.sum(userBytesRemote) - before
}

func TestMockSegmentOfIsSentInPlace(t *testing.T) {
	const size = 100_000
	cases := map[weft.Rights]int{weft.ReadWrite | weft.Revocable: 2 * size, weft.Readable: size, weft.Writable: 0}
	for rights, expected := range cases {
		f := newMockFabric(t, 0)
		body := func(s testRank) {
			own := make([]byte, 2*size)[3:]
			requireValue(s.Endpoint().Bind(requireValue(weft.SegmentOf(own)), rights))
			requireValue(s.Endpoint().Bind(requireValue(weft.SegmentOf(own[1:2])), weft.ReadWrite))
			requireNoError(s.Barrier(s.ctx))
			actual := f.exchange(s, own[5:][:size], 1)
			require(s.Rank() == 1 || actual == expected,
				"with rights %d, %d bytes were accessed in place, expected %d", rights, actual, expected)
		}
		f.run(nil, body, body)
	}
}

func TestMockClientGetsNoKeyForOrdinaryMemory(t *testing.T) {
	f := newMockFabric(t, 0)
	f.run([]weft.Option{weft.WithSecret([]byte("the secret of " + t.Name()))}, func(s testRank) {
		listener := requireValue(s.Endpoint().Listen("127.0.0.1:0"))
		requireNoError(weft.Send(s.ctx, s.peer, 0, []byte(listener.Addr().String())))
		client := requireValue(listener.Accept(s.ctx))
		buffers := append(s.newBuffers(memory.MinCachedSize), make([]byte, memory.MinCachedSize))
		requireValue(s.Endpoint().Bind(requireValue(weft.SegmentOf(buffers[2])), weft.Readable))
		for _, buffer := range slices.Repeat(buffers, 4) {
			requireNoError(weft.Send(s.ctx, client.Peer(1-client.Rank()), 0, buffer))
		}
	}, func(s testRank) {
		address, _, err := weft.RecvAppend[byte](s.ctx, s.peer, 0, nil)
		requireNoError(err)
		server := requireValue(s.Endpoint().Dial(s.ctx, string(address)))
		for range 3 * 4 {
			requireValue(weft.Recv(s.ctx, server.Peer(1-server.Rank()), 0, make([]byte, memory.MinCachedSize)))
		}
	})
	if actual := f.sum(userBytesRemote); actual != 4*memory.MinCachedSize {
		t.Errorf("the client has read %d bytes, expected only the %d from Make", actual, 4*memory.MinCachedSize)
	}
}

func TestMockReusedSliceIsSentInPlaceAndUnpinned(t *testing.T) {
	const size = memory.MinCachedSize + 1
	f := newMockFabric(t, 0, 0)
	body := func(s testRank) {
		requireNoError(s.Barrier(s.ctx))
		// Later slices often get the addresses of earlier ones.
		for range 3 {
			buffer := make([]byte, size)
			// The receiver first uses its slice for RDMA once the sender's is registered.
			for seed, expectedRegions := range []int{0, 2, 2, 4, 4} {
				actual := f.exchange(s, buffer, byte(seed))
				expected := []int{0, 0, size, size, 2 * size}[seed]
				require(s.Rank() == 1 || actual >= expected, "use %d accessed %d bytes in place, expected %d", seed, actual, expected)
				waitUntil("the slices are registered", func() bool { return f.sum(userRegions) >= expectedRegions })
				requireNoError(s.Barrier(s.ctx))
			}
			waitUntil("the dead slices are unpinned", func() bool {
				runtime.GC()
				return f.sum(userRegions) == 0
			})
			requireNoError(s.Barrier(s.ctx))
		}
	}
	f.run(nil, body, body)
}
