package weft_test

import (
	"bytes"
	"encoding/binary"
	"errors"
	"testing"
	"time"

	"github.com/weft/weft"
)

// A key that has been corrupted in any way gives no access that the original key does not.
func FuzzKey(f *testing.F) {
	const size, margin = 100, 64
	f.Add(make([]byte, weft.KeySize), 0, 0, uint8(8), uint8(0))
	f.Add(binary.LittleEndian.AppendUint64(make([]byte, 8), 1<<40), 96, 1, uint8(1), uint8(1))
	f.Add(append(make([]byte, 16), 0x0a), 0, 3, uint8(2), uint8(2))
	f.Fuzz(func(t *testing.T, corruption []byte, offset, index int, count, kind uint8) {
		runRanks(t, 1, func(r rank) {
			outer := requireValue(weft.NewSegment(size + 2*margin))
			defer func() { requireNoError(outer.Close()) }()
			segment, writable, rights := requireValue(weft.SegmentOf(outer.Bytes()[margin:][:size])), outer.Bytes()[margin:][:size],
				weft.ReadWrite
			switch kind % 3 {
			case 1:
				segment, writable = outer, outer.Bytes()
			case 2:
				segment, writable, rights = outer, nil, weft.Readable
			}
			encoded := requireValue(requireValue(r.Endpoint().Bind(segment, rights)).MarshalBinary())
			for i, b := range corruption {
				if i >= len(encoded) {
					encoded = append(encoded, 0)
				}
				encoded[i] ^= b
			}
			var key weft.Key
			if err := key.UnmarshalBinary(encoded); len(encoded) != weft.KeySize {
				requireError(err, weft.ErrInvalid)
				return
			}
			require(bytes.Equal(requireValue(key.MarshalBinary()), encoded), "the key changed in a marshaling round trip")

			remote, words := weft.RemoteAt[uint64](r.next, key, offset), make([]uint64, count)
			for i := range words {
				words[i] = ^uint64(0)
			}
			for i, err := range []error{
				remote.Put(r.ctx, index, words),
				remote.PutLayout(r.ctx, weft.Strided(index, weft.Dim{Count: len(words), Stride: int(int8(kind))}), words,
					weft.Layout{}),
				dropValue(weft.Fetch(r.ctx, remote, index, weft.Sum, 1)),
				weft.UpdateAll(r.ctx, remote, index, weft.Or, words),
				remote.Get(r.ctx, words, index),
				dropValue(remote.Slice(r.ctx)),
				r.Flush(r.ctx),
			} {
				require(err == nil || errors.Is(err, weft.ErrInvalid) || errors.Is(err, errors.ErrUnsupported),
					"call %d: %v", i, err)
			}
			clear(writable)
			require(bytes.Count(outer.Bytes(), []byte{0}) == len(outer.Bytes()), "a byte changed that the key does not cover")
		}, weft.WithTransport(listTransports()[0]))
	})
}

func TestKeyMarshaling(t *testing.T) {
	runOnTransports(t, []int{1}, func(r rank) {
		key := requireValue(r.Endpoint().Bind(requireValue(weft.SegmentOf(make([]byte, 100)[3:])), weft.Readable|weft.Revocable))
		var copied weft.Key
		requireNoError(copied.UnmarshalBinary(requireValue(key.MarshalBinary())))
		require(copied == key && key.SegmentSize() == 97 && key.Rights() == weft.Readable|weft.Revocable,
			"got %v from %v", copied, key)
		requireError(copied.UnmarshalBinary(nil), weft.ErrInvalid, "24 bytes")
	})
}

func TestAccessFlagsAndForgedKeysAreCheckedAtBothEnds(t *testing.T) {
	runOnTransports(t, []int{1, 2}, func(r rank) {
		memory := randomBytes(1, 64)
		readable := r.exchangeKey(requireValue(r.Endpoint().Bind(requireValue(weft.SegmentOf(memory[8:24])), weft.Readable)))
		writable := r.exchangeKey(requireValue(r.Endpoint().Bind(requireValue(weft.SegmentOf(memory[33:49])), weft.Writable)))
		at := func(key weft.Key) weft.Remote[uint32] { return weft.RemoteAt[uint32](r.next, key, 0) }
		// forged changes one byte of a key, as a faulty or hostile rank might.
		forged := func(key weft.Key, index int, b byte) weft.Remote[uint32] {
			encoded := requireValue(key.MarshalBinary())
			encoded[index] ^= b
			requireNoError(key.UnmarshalBinary(encoded))
			return at(key)
		}
		requireValue(weft.Fetch(r.ctx, at(readable), 3, weft.Read, 0))
		requireError(at(readable).PutValue(r.ctx, 0, 1), weft.ErrInvalid, "writing")
		requireError(dropValue(at(writable).GetValue(r.ctx, 0)), weft.ErrInvalid, "reading")
		requireError(weft.Update(r.ctx, at(writable), 0, weft.Sum, 1), weft.ErrInvalid, "aligned")
		requireError(dropValue(weft.RemoteAt[byte](r.next, readable, 17).GetValue(r.ctx, 0)), weft.ErrInvalid, "offset 17")
		requireError(dropValue(at(weft.Key{}).GetValue(r.ctx, 0)), weft.ErrInvalid, "key")
		requireError(dropValue(at(readable).Slice(r.ctx)), errors.ErrUnsupported)

		requireError(forged(readable, 16, 2).PutValue(r.ctx, 0, 1), weft.ErrInvalid, "does not allow")
		requireError(forged(writable, 8, 64).PutValue(r.ctx, 4, 1), weft.ErrInvalid, "outside")
		requireError(forged(writable, 0, 1).PutValue(r.ctx, 0, 1), weft.ErrInvalid, "revoked")
		requireNoError(weft.Update(r.ctx, forged(writable, 18, 1), 0, weft.Sum, 1))
		requirePeerError(r.Flush(r.ctx), r.next.Rank())
		requireNoError(r.Flush(r.ctx))
		r.barrier()
		require(bytes.Equal(memory, randomBytes(1, 64)), "the memory changed")
	})
}

func TestRevokingAbortsAccessesInProgress(t *testing.T) {
	const size = 16 << 20
	for _, put := range []bool{true, false} {
		runOnPair(t, func(r rank) {
			remote, buf := weft.RemoteAt[byte](r.next, r.exchangeKey(weft.Key{}), 0), bytes.Repeat([]byte{1}, size)
			var err error
			for err == nil {
				if put {
					err = remote.Put(r.ctx, 0, buf)
				} else if err = remote.Get(r.ctx, buf, 0); err == nil {
					require(!bytes.Contains(buf, []byte{2}), "a get saw what was written after Revoke")
				}
			}
			requireError(err, weft.ErrInvalid, "revoked")
			r.sendSignal(r.next)
		}, func(r rank) {
			memory := make([]byte, size)
			key := requireValue(r.Endpoint().Bind(requireValue(weft.SegmentOf(memory)), weft.ReadWrite|weft.Revocable))
			r.exchangeKey(key)
			time.Sleep(5 * time.Millisecond)
			requireNoError(r.Endpoint().Revoke(key))
			copy(memory, bytes.Repeat([]byte{2}, size))
			r.waitForSignal(r.next)
			require(bytes.Count(memory, []byte{2}) == size, "a put continued after Revoke")
			requireError(r.Endpoint().Revoke(key), weft.ErrInvalid)
		})
	}
}

func TestPublishingManyKeys(t *testing.T) {
	runOnTransports(t, []int{3}, func(r rank) {
		var keys []weft.Key
		for size := range r.Rank() * 300 {
			keys = append(keys, requireValue(r.Endpoint().Bind(requireValue(weft.SegmentOf(make([]byte, size))), weft.Readable)))
		}
		reversed := requireValue(r.Split(r.ctx, 0, -r.Rank()))
		requireNoError(reversed.Publish(r.ctx, keys[:len(keys)/2]...))
		requireNoError(reversed.Publish(r.ctx, keys...))
		requireError(reversed.Publish(r.ctx, weft.Key{}), weft.ErrInvalid)
		requireNoError(reversed.Close(r.ctx))
		for other := range r.Size() {
			found := r.Peer(other).Keys()
			require(len(found) == other*300 && (other == 0 || found[299].SegmentSize() == 299),
				"found %d keys of rank %d", len(found), other)
		}
	})
}
