//go:build libfabric

package ofi

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"github.com/weft/weft"
	"github.com/weft/weft/internal/check"
)

func newRandomBytes(size int, seed byte) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(data)
	return data
}

// sendAndVerify sends a message from rank 0 to rank 1, which checks it.
func sendAndVerify(ctx context.Context, world *weft.Team, size int, seed byte) error {
	expected, received := newRandomBytes(size, seed), make([]byte, size)
	if world.Rank() == 0 {
		return weft.SendSync(ctx, world.Peer(1), 0, expected)
	}
	_, err := weft.Recv(ctx, world.Peer(0), 0, received)
	if err == nil && !bytes.Equal(received, expected) {
		err = fmt.Errorf("message %d of %d bytes differs", seed, size)
	}
	return err
}

// putAndGet writes data to remote, and reads it back.
func putAndGet(ctx context.Context, remote weft.Remote[byte], data []byte) error {
	readBack := make([]byte, len(data))
	err := errors.Join(remote.Put(ctx, 0, data), remote.Get(ctx, readBack, 0))
	if err == nil && !bytes.Equal(readBack, data) {
		err = fmt.Errorf("a get of %d bytes differs from the put", len(data))
	}
	return err
}

func TestMockMessagesAndRMAOfEverySize(t *testing.T) {
	const maxSize = 8 << 20
	for name, profile := range profiles {
		t.Run(name, func(t *testing.T) {
			m := newMock(t, profile)
			m.run(t, func(ctx context.Context, world *weft.Team) error {
				_, remote := publishSegment(ctx, world, maxSize)
				err := check.Run(ctx, world, check.Config{Program: "am-alltoall", Alltoall: check.DefaultAlltoall()}, io.Discard)
				for size := 1; size <= maxSize && err == nil; size = 3*size + 1 {
					if world.Rank() == 0 {
						err = putAndGet(ctx, remote, newRandomBytes(size, byte(size)))
					}
					err = errors.Join(err, sendAndVerify(ctx, world, size, byte(size)))
				}
				return err
			})
			if m.get("reads") < 15 || m.get("writes") < 15 {
				t.Errorf("there were %d reads and %d writes, expected some for each size", m.get("reads"), m.get("writes"))
			}
		})
	}
}

func TestMockLongMessageFromRegisteredMemoryIsRead(t *testing.T) {
	const size = 1 << 20
	m := newMock(t, strictest)
	m.run(t, func(ctx context.Context, world *weft.Team) error {
		data := requireValue(weft.Make[byte](world.Endpoint(), size))
		// A send that starts before the ranks are connected is not offered for reading.
		if err := sendAndVerify(ctx, world, 1, 0); err != nil {
			return err
		}
		if world.Rank() == 0 {
			copy(data, newRandomBytes(size, 1))
			return weft.Send(ctx, world.Peer(1), 0, data)
		}
		requireValue(weft.Recv(ctx, world.Peer(0), 0, data))
		if reads := m.get("reads"); reads != size/longFragmentSize || !bytes.Equal(data, newRandomBytes(size, 1)) {
			return fmt.Errorf("the message differs, or took %d reads, expected %d", reads, size/longFragmentSize)
		}
		return nil
	})
}

// publishSegment has rank 1 create a segment. Rank 0 gets a view of it, with which RMA has been done.
func publishSegment(ctx context.Context, world *weft.Team, size int) (s *weft.Segment, remote weft.Remote[byte]) {
	key := make([]weft.Key, 1)
	if world.Rank() == 1 {
		s = requireValue(weft.NewSegment(size))
		key[0] = requireValue(world.Endpoint().Bind(s, weft.ReadWrite))
	}
	err := weft.Broadcast(ctx, world, key, 1)
	remote = weft.RemoteAt[byte](world.Peer(1), key[0], 0)
	if err == nil && world.Rank() == 0 {
		// The first put is a message, while the engine requests the remote key.
		err = errors.Join(remote.PutValue(ctx, 0, 0), putAndGet(ctx, remote, make([]byte, size)))
	}
	return requireValue(s, errors.Join(err, world.Barrier(ctx))), remote
}

// The mock gives the second segment the provider's key of the first, and rejects an access with a stale one.
func TestMockStaleKeyNeverReachesTheProvider(t *testing.T) {
	m := newMock(t, profiles["efa-direct"])
	m.run(t, func(ctx context.Context, world *weft.Team) (err error) {
		first, stale := publishSegment(ctx, world, 64)
		if world.Rank() == 1 {
			err = first.Close()
			if count := m.get("remote_regions"); count != 0 {
				t.Errorf("%d regions are open after Close", count)
			}
		}
		second, _ := publishSegment(ctx, world, 64)
		if writes := m.get("writes"); world.Rank() == 0 && (stale.PutValue(ctx, 0, 1) == nil || writes != 2 || m.get("writes") != 2) {
			t.Errorf("a put to a closed segment succeeded, or the %d writes are not those of the set-up", m.get("writes"))
		}
		err = errors.Join(err, world.Barrier(ctx))
		if world.Rank() == 1 {
			err = errors.Join(err, second.Close())
		}
		return err
	})
}

// The get takes effect only after it has been canceled and its segment closed.
func TestMockLateGetTouchesNeitherEnd(t *testing.T) {
	const size = 1 << 20
	m := newMock(t, strictest)
	m.run(t, func(ctx context.Context, world *weft.Team) error {
		s, remote := publishSegment(ctx, world, size)
		if world.Rank() == 1 {
			return errors.Join(sendAndVerify(ctx, world, 1, 0), s.Close(), sendAndVerify(ctx, world, 1, 0))
		}
		m.set("holds_rma", 1)
		short, cancel := context.WithTimeout(ctx, 10*time.Millisecond)
		defer cancel()
		dst := make([]byte, size)
		if err := remote.Get(short, dst, 0); !errors.Is(err, context.DeadlineExceeded) {
			return fmt.Errorf("the get returned %w, expected a timeout", err)
		}
		copy(dst, newRandomBytes(size, 1))
		err := errors.Join(sendAndVerify(ctx, world, 1, 0), sendAndVerify(ctx, world, 1, 0))
		if m.get("remote_regions") != 1 {
			t.Error("the region was closed under a read in flight")
		}
		m.set("holds_rma", 0)
		waitUntil(t, "the region is closed", func() bool { return m.get("remote_regions") == 0 })
		if !bytes.Equal(dst, newRandomBytes(size, 1)) {
			t.Error("the canceled get wrote to its buffer")
		}
		return err
	})
}

func TestMockRevocableMemoryIsNotRegistered(t *testing.T) {
	m := newMock(t, strictest)
	m.run(t, func(_ context.Context, world *weft.Team) error {
		allocated, own := requireValue(weft.NewSegment(64)), requireValue(weft.SegmentOf(make([]byte, 64)))
		requireValue(world.Endpoint().Bind(allocated, weft.ReadWrite|weft.Revocable))
		requireValue(world.Endpoint().Bind(own, weft.ReadWrite))
		if count := m.get("remote_regions"); count != 0 {
			t.Errorf("peers can access %d regions", count)
		}
		return errors.Join(allocated.Close(), own.Close())
	})
}

func TestMockLostPacketsAreSentAgain(t *testing.T) {
	m := newMock(t, profiles["cxi"], settings{"loss_interval": 10})
	m.run(t, func(ctx context.Context, world *weft.Team) (err error) {
		for i := 0; i < 6 && err == nil; i++ {
			err = sendAndVerify(ctx, world, 1<<(4*i), byte(i))
		}
		return err
	})
	if m.get("lost") == 0 {
		t.Error("the mock has lost nothing")
	}
}

func TestMockShortOutageIsNoFailure(t *testing.T) {
	m := newMock(t, strictest)
	m.run(t, func(ctx context.Context, world *weft.Team) error {
		_, remote := publishSegment(ctx, world, 1<<20)
		if world.Rank() == 1 {
			return world.Barrier(ctx)
		}
		m.set("down_nics", 1)
		time.AfterFunc(3*idleTimeout, func() { m.set("down_nics", 0) })
		return errors.Join(putAndGet(ctx, remote, newRandomBytes(1<<20, 1)), world.Barrier(ctx))
	})
}

func TestMockLongOutageNamesTheDomain(t *testing.T) {
	m := newMock(t, strictest)
	m.run(t, func(ctx context.Context, world *weft.Team) error {
		err := sendAndVerify(ctx, world, 8, 0)
		if world.Rank() == 1 {
			_, _ = weft.Recv(ctx, world.Peer(0), 0, []byte{0}) // it ends with the connection
			return err
		}
		m.set("down_nics", 1)
		sendErr := sendAndVerify(ctx, world, 8, 0)
		if _, ok := errors.AsType[*weft.PeerError](sendErr); !ok || !strings.Contains(sendErr.Error(), "domain mock0") {
			t.Errorf("got %v, expected a PeerError that names the domain", sendErr)
		}
		return err
	}, weft.WithKeepAlive(2*time.Second))
}

func TestMockIdleRanksDoNotPoll(t *testing.T) {
	m := newMock(t, profiles["opx"])
	m.run(t, func(ctx context.Context, world *weft.Team) error {
		err := sendAndVerify(ctx, world, 8, 0)
		if world.Rank() == 0 {
			waitUntil(t, "neither rank polls", func() bool {
				polls := m.get("polls")
				time.Sleep(3 * idleTimeout)
				return m.get("polls") == polls
			})
		}
		return errors.Join(err, sendAndVerify(ctx, world, 1<<20, 1))
	})
}
