//go:build softroce

package rdma

import (
	"bytes"
	"context"
	"errors"
	"runtime"
	"syscall"
	"testing"
	"time"

	"github.com/weft/weft"
)

// repeatUntilRMA repeats an access until it uses RMA. It may use a message briefly after a remote access error.
func (s testRank) repeatUntilRMA(access func() error) {
	for {
		before := s.peer.Stats().SentMessages
		requireNoError(access())
		if s.peer.Stats().SentMessages == before {
			return
		}
	}
}

func corruptKey(key weft.Key, index int, flip byte) weft.Key {
	encoded := requireValue(key.MarshalBinary())
	encoded[index] ^= flip
	requireNoError(key.UnmarshalBinary(encoded))
	return key
}

func TestInvalidAccessFailsOnlyItself(t *testing.T) {
	const size, guard, sizeByte, rightsByte = 1 << 18, 64, 8, 16
	runInProcess(t, func(s testRank) {
		good, readOnly, revoked, closed := s.receiveKey(), s.receiveKey(), s.receiveKey(), s.receiveKey()
		at := func(key weft.Key) weft.Remote[byte] { return weft.RemoteAt[byte](s.peer, key, 0) }
		data, back := fillPattern(make([]byte, size+1), 7), make([]byte, size)
		s.repeatUntilRMA(func() error { return at(revoked).Get(s.ctx, back[:1], 0) })
		s.sendWord(0)
		s.receiveWord()
		for description, bad := range map[string]func() error{
			"one byte past the end":   func() error { return at(corruptKey(readOnly, sizeByte, 1)).Get(s.ctx, back[:1], size) },
			"a put that runs past it": func() error { return at(corruptKey(good, sizeByte, 1)).Put(s.ctx, 0, data) },
			"an offset far beyond":    func() error { return at(corruptKey(good, sizeByte+7, 0x7f)).Put(s.ctx, 0x7f<<56, data[:8]) },
			"a put to read-only memory": func() error {
				return at(corruptKey(readOnly, rightsByte, byte(weft.Writable))).Put(s.ctx, 0, data[:size])
			},
			"a get with a revoked key":  func() error { return at(revoked).Get(s.ctx, back[:1], 0) },
			"a put to a closed segment": func() error { return at(closed).Put(s.ctx, 0, data[:8]) },
			"an implicit put":           func() error { return errors.Join(at(revoked).PutImplicit(s.ctx, 0, data[:8]), s.Flush(s.ctx)) },
		} {
			s.repeatUntilRMA(func() error { return at(good).Get(s.ctx, back[:1], 0) })
			earlier := at(readOnly).StartGet(back, 0)
			require(errors.Is(bad(), weft.ErrInvalid), "%s was not rejected", description)
			requireValue(earlier.Wait(s.ctx))
			require(hasPattern(back, 2), "a get before %s returned wrong data", description)
		}
		s.repeatUntilRMA(func() error { return at(good).Get(s.ctx, back, 0) })
		require(hasPattern(back, 1), "a rejected put has changed memory")

		// Operations behind a rejected access are flushed with its queue pair, and must be reissued.
		rejected := at(revoked).StartPut(0, data[:8])
		for i := range 100 {
			requireNoError(at(good).PutImplicit(s.ctx, i*100, data[i*100:][:100]))
		}
		requireNoError(at(readOnly).GetImplicit(s.ctx, back, 0), s.Flush(s.ctx))
		_, err := rejected.Wait(s.ctx)
		require(errors.Is(err, weft.ErrInvalid) && hasPattern(back, 2), "got %v", err)
		s.sendWord(0)
	}, func(s testRank) {
		memory, e := make([]byte, 3*(size+guard)+guard), s.Endpoint()
		part := func(i int) []byte { return memory[guard+i*(size+guard):][:size] }
		var last weft.Key
		for i, rights := range []weft.Rights{weft.ReadWrite, weft.Readable, weft.ReadWrite | weft.Revocable} {
			last = requireValue(e.Bind(requireValue(weft.SegmentOf(fillPattern(part(i), byte(i+1)))), rights))
			s.sendKey(last)
		}
		expected, segment := bytes.Clone(memory), requireValue(weft.NewSegment(size))
		s.sendKey(requireValue(e.Bind(segment, weft.ReadWrite)))
		s.receiveWord()
		requireNoError(e.Revoke(last), segment.Close())
		s.sendWord(0)
		s.receiveWord()
		fillPattern(expected[guard:][:100*100], 7)
		require(bytes.Equal(memory, expected), "the memory or its guards differ from the expected contents")
	})
}

// A NIC has few memory keys, so a revoked one is soon reused for other memory.
func TestStaleKeyNeverReachesLaterMemory(t *testing.T) {
	const handleBytes = 20
	runInProcess(t, func(s testRank) {
		stale, current := requireValue(s.receiveKey().MarshalBinary()), s.receiveKey()
		copy(stale[handleBytes:], requireValue(current.MarshalBinary())[handleBytes:])
		requireNoError(current.UnmarshalBinary(stale))
		err := weft.RemoteAt[byte](s.peer, current, 0).PutValue(s.ctx, 0, 1)
		require(errors.Is(err, weft.ErrInvalid), "got %v", err)
		s.sendWord(0)
	}, func(s testRank) {
		segment := requireValue(weft.NewSegment(64))
		first := requireValue(s.Endpoint().Bind(segment, weft.ReadWrite|weft.Revocable))
		requireNoError(s.Endpoint().Revoke(first))
		s.sendKey(first)
		s.sendKey(requireValue(s.Endpoint().Bind(segment, weft.ReadWrite)))
		s.receiveWord()
		require(segment.Bytes()[0] == 0, "the stale key wrote to the segment")
	})
}

func TestRDMAWriteWakesWatch(t *testing.T) {
	const rounds = 5
	for _, endpoints := range []int{1, 2} {
		body := func(s testRank) {
			segment, watched := requireValue(weft.NewSegment(8)), s.Team
			key := requireValue(s.Endpoint().Bind(segment, weft.ReadWrite))
			own := key
			if endpoints == 2 {
				watched = requireValue(s.NewEndpoint(s.ctx))
				defer func() { requireNoError(watched.Endpoint().Close(s.ctx)) }()
				own = requireValue(watched.Endpoint().Bind(segment, weft.ReadWrite))
			}
			s.sendKey(key)
			theirs := weft.RemoteAt[uint64](s.peer, s.receiveKey(), 0)
			mine := weft.RemoteAt[uint64](watched.Peer(s.Rank()), own, 0)
			before := s.peer.Stats().SentMessages
			for round := uint64(1); round <= 2*rounds; round++ {
				if int(round%2) == s.Rank() {
					time.Sleep(20 * time.Millisecond) // the watcher is asleep by then
					requireNoError(theirs.PutValue(s.ctx, 0, round))
				} else {
					requireValue(weft.Watch(s.ctx, mine, 0, func(word uint64) bool { return word == round }))
				}
			}
			require(s.peer.Stats().SentMessages == before, "the puts were messages")
			requireNoError(s.Barrier(s.ctx))
		}
		runInProcess(t, body, body)
	}
}

// newBuffers returns size bytes of ordinary memory, and as many of registered memory.
func (s testRank) newBuffers(size int) [][]byte {
	return [][]byte{make([]byte, size), requireValue(weft.Make[byte](s.Endpoint(), size))}
}

// cancelMidway cancels a request once the first bytes of dst have come.
func (s testRank) cancelMidway(request weft.Request, dst []byte) {
	for dst[0] == 0 {
		_, ended, err := request.Test()
		require(!ended, "the request completed too early, with %v", err)
	}
	s.cancel(request, dst)
}

// cancel checks that the buffer is not written afterward.
func (s testRank) cancel(request weft.Request, buffer []byte) {
	request.Cancel()
	_, err := request.Wait(s.ctx)
	require(errors.Is(err, context.Canceled), "got %v", err)
	clear(buffer)
	requireNoError(s.Flush(s.ctx))
	time.Sleep(50 * time.Millisecond)
	require(bytes.Count(buffer, []byte{0}) == len(buffer), "the buffer was written after the cancel")
}

func TestCancelReleasesBuffers(t *testing.T) {
	const size = 64 << 20
	runInProcess(t, func(s testRank) {
		remote := weft.RemoteAt[byte](s.peer, s.receiveKey(), 0)
		for _, buffer := range s.newBuffers(size) {
			s.cancelMidway(remote.StartGet(buffer, 0), buffer)
			s.cancel(remote.StartPut(0, fillPattern(buffer, 1)), buffer)

			s.sendWord(0)
			s.cancelMidway(weft.StartRecv(s.peer, 1, buffer), buffer)
			requireValue(weft.Recv(s.ctx, s.peer, 1, buffer))
			require(hasPattern(buffer, 1), "the put read its buffer after the cancel, or the message was damaged")

			send := weft.StartSend(s.peer, 2, buffer)
			s.receiveWord()
			s.cancel(send, buffer)
		}
	}, func(s testRank) {
		segment := requireValue(weft.NewSegment(size))
		memory := fillPattern(segment.Bytes(), 1)
		s.sendKey(requireValue(s.Endpoint().Bind(segment, weft.ReadWrite)))
		for _, buffer := range s.newBuffers(size) {
			s.receiveWord()
			requireNoError(weft.Send(s.ctx, s.peer, 1, memory))

			receive := weft.StartRecv(s.peer, 2, buffer)
			for ended := false; buffer[0] == 0 && !ended; {
				_, ended, _ = receive.Test()
			}
			s.sendWord(0)
			_, err := receive.Wait(s.ctx)
			require(err != nil, "a message that was canceled in mid-transfer has arrived")
		}
	})
}

func TestCancelDoesNotLeak(t *testing.T) {
	const size = 1 << 20
	runInProcess(t, func(s testRank) {
		remote := weft.RemoteAt[byte](s.peer, s.receiveKey(), 0)
		buffer := requireValue(weft.Make[byte](s.Endpoint(), size))
		heapAfter := func(cancels int) uint64 {
			for i := range cancels / 2 {
				for _, request := range [...]weft.Request{weft.StartSend(s.peer, 1, buffer), weft.StartRecv(s.peer, 1, buffer[:8])} {
					request.Cancel()
					_, _ = request.Wait(s.ctx)
				}
				if i%20 == 0 {
					request := remote.StartGet(buffer[:8<<10], 0)
					request.Cancel()
					_, _ = request.Wait(s.ctx)
				}
			}
			requireNoError(remote.Get(s.ctx, buffer, 0), s.Barrier(s.ctx))
			var stats runtime.MemStats
			runtime.GC()
			runtime.ReadMemStats(&stats)
			return stats.HeapAlloc
		}
		before := heapAfter(2000)
		after := heapAfter(100_000)
		require(after < before+2<<20, "the heap grew from %d to %d bytes", before, after)
		s.sendWord(0)
	}, func(s testRank) {
		s.sendKey(requireValue(s.Endpoint().Bind(requireValue(weft.NewSegment(size)), weft.ReadWrite)))
		requireNoError(s.Barrier(s.ctx), s.Barrier(s.ctx))
		s.receiveWord()
	})
}

func TestRegistrationErrorFailsBind(t *testing.T) {
	runInProcess(t, func(s testRank) {
		// Read-only pages cannot be pinned for remote writes.
		pages := requireValue(syscall.Mmap(-1, 0, 1<<16, syscall.PROT_READ, syscall.MAP_PRIVATE|syscall.MAP_ANON))
		_, err := s.Endpoint().Bind(requireValue(weft.SegmentOf(pages)), weft.ReadWrite)
		require(errors.Is(err, syscall.EFAULT), "Bind returned %v, expected EFAULT from ibv_reg_mr_iova2", err)
		requireNoError(syscall.Munmap(pages))
	}, func(testRank) {})
}
