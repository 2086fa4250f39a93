//go:build libfabric

package ofi

import (
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/ebitengine/purego"
	"golang.org/x/sys/unix"

	"github.com/weft/weft/internal/memory"
	"github.com/weft/weft/internal/nic"
	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/internal/transport/tcp"
	"github.com/weft/weft/internal/transport/transporttest"
	"github.com/weft/weft/internal/wire"
	"github.com/weft/weft/ofi/internal/fabric"
)

// openLinks returns the ends of a link, each with a provider of its own.
func openLinks(tb testing.TB, library string) (a, b *fabricLink) {
	return openLinksWith(tb, library, nic.Policy{IsSingleHost: true})
}

func openLinksWith(tb testing.TB, library string, policy nic.Policy) (a, b *fabricLink) {
	dialed, accepted := transporttest.OpenLinks(tb, func() transport.Transport {
		return transporttest.WithProvider(new(tcp.Transport), startProvider(tb, library, policy))
	})
	return dialed.(*fabricLink), accepted.(*fabricLink)
}

// evaluateLocked calls f with the lock of l.
func evaluateLocked[T any](l *fabricLink, f func() T) T {
	l.provider.mu.Lock()
	defer l.provider.mu.Unlock()
	return f()
}

// pollUntil makes progress at both ends, and discards their frames, until done returns true.
func pollUntil(t *testing.T, description string, a, b *fabricLink, done func() bool) {
	t.Helper()
	waitUntil(t, description, func() bool {
		for _, l := range []*fabricLink{a, b} {
			l.provider.events.Poll(nil, true)
			for range 2 * windowSize {
				l.Next()
			}
		}
		return done()
	})
}

var shortHeader = wire.Header{Meta: uint64(wire.Short)}

// newPingPong returns a function that sends a message each way, through a mock that does little more than copy it.
func newPingPong(tb testing.TB, injectSize int64) (pingPong func(), m mock) {
	m = newMock(tb, settings{"inject_size": injectSize, "has_descriptor": 1})
	a, b := openLinks(tb, m.path)
	// Without its lock, the mock must not be called by the progress loops.
	for _, p := range []*provider{a.provider, b.provider} {
		requireNoError(tb, p.progress.stop(p))
		tb.Cleanup(func() {
			p.progress.isStopping = false
			requireNoError(tb, p.progress.start(p))
		})
	}
	m.set("is_unchecked", 1)
	tb.Cleanup(func() { m.set("is_unchecked", 0) })
	body := make([]byte, 8)
	return func() {
		a.Send(shortHeader, body)
		_, ping := b.Next()
		b.Send(shortHeader, ping)
		if _, pong := a.Next(); len(pong) != len(body) {
			tb.Fatal("a message has not arrived")
		}
	}, m
}

var injectSizes = map[string]int64{"inject": 64, "send": 0}

// BenchmarkOwnCost times the sending and the receiving of a message. It then times the same calls of the mock from C, and subtracts them.
func BenchmarkOwnCost(b *testing.B) {
	for name, injectSize := range injectSizes {
		b.Run(name, func(b *testing.B) {
			b.ReportAllocs()
			pingPong, m := newPingPong(b, injectSize)
			for b.Loop() {
				pingPong()
			}
			messageCount, start := 2*b.N, time.Now()
			purego.SyscallN(m.findSymbol("exchange"), uintptr(messageCount), packetHeaderSize+wire.HeaderSize+8)
			mockTime := time.Since(start)
			b.ReportMetric(float64(mockTime)/float64(messageCount), "mock-ns/message")
			b.ReportMetric(float64(b.Elapsed()-mockTime)/float64(messageCount), "own-ns/message")
		})
	}
}

func TestMockMessagesDoNotAllocate(t *testing.T) {
	for name, injectSize := range injectSizes {
		t.Run(name, func(t *testing.T) {
			pingPong, _ := newPingPong(t, injectSize)
			if count := testing.AllocsPerRun(1000, pingPong); count > 0 {
				t.Errorf("%v allocations for each round trip", count)
			}
		})
	}
}

func TestMockPacketWithoutTheTokenIsDropped(t *testing.T) {
	a, b := openLinks(t, newMock(t, strictest).path)
	for word, token := range []uint64{a.peerToken ^ 1, a.peerToken} {
		a.provider.mu.Lock()
		packet := requireValue(a.domain.small.get(forPacket))
		packet.bytes = wire.Header{Meta: shortHeader.Meta, Word: uint64(word)}.Append(packet.bytes[:packetHeaderSize])
		packetHeader{token: token, sequence: a.sender.sent}.put(packet.bytes)
		a.post(packet)
		a.provider.mu.Unlock()
		b.Receive()
	}
	waitUntil(t, "a frame arrives", b.Receive)
	if h, _ := b.Next(); h.Word != 1 {
		t.Errorf("got frame %+v, expected the one with the right token", h)
	}
}

func TestMockRangeIsCheckedAtTheOrigin(t *testing.T) {
	a, b := openLinks(t, newMock(t, strictest).path)
	registration := requireValue(b.provider.Register(make([]byte, 1<<20), 0, memory.Mappable))
	for context, offset := range []uint64{1<<20 - 1, 1 << 21, 1<<64 - 1} {
		remote := transport.RMAAddress{Regions: registration.Regions, Offset: offset}
		requireNoError(t, a.StartRMA(transport.RMAOp{Context: uint64(context + 1), Local: make([]byte, 2), Remote: remote, Put: true}))
		waitUntil(t, "the put ends", func() bool { return !b.Receive() && a.Receive() })
		if _, err := a.PollRMA(); !errors.Is(err, errOutOfBounds) {
			t.Errorf("a put at offset %d returned %v, expected %v", offset, err, errOutOfBounds)
		}
	}
	requireNoError(t, registration.Close())
}

func TestMockBuffersAreFreedAfterABurst(t *testing.T) {
	t.Run("idle", func(t *testing.T) { testBuffersAreFreed(t, func(*fabricLink) {}) })
	t.Run("light load", func(t *testing.T) {
		testBuffersAreFreed(t, func(l *fabricLink) {
			l.Send(shortHeader, nil)
			l.Flush()
		})
	})
}

// testBuffersAreFreed calls addLoad each millisecond after the burst.
func testBuffersAreFreed(t *testing.T, addLoad func(*fabricLink)) {
	a, b := openLinks(t, newMock(t, profiles["opx"]).path)
	countSlabs := func() int {
		a.provider.mu.Lock()
		defer a.provider.mu.Unlock()
		return len(a.domain.large.slabs)
	}
	chunk := make([]byte, maxChunkSize)
	for result := transport.Sent; result != transport.WouldBlock; {
		result = a.Send(wire.Header{Meta: uint64(wire.Data)}, chunk)
	}
	if countSlabs() <= 1 {
		t.Fatal("the burst took no memory")
	}
	waitUntil(t, "the buffers are freed", func() bool {
		addLoad(a)
		b.Next()
		return countSlabs() == 1
	})
}

func TestMockLostAcknowledgmentsDoNotBlockTheSender(t *testing.T) {
	m := newMock(t, profiles["opx"])
	a, b := openLinks(t, m.path)
	for a.Send(shortHeader, nil) != transport.WouldBlock {
		a.Flush()
	}
	waitUntil(t, "every packet has arrived, and the ends are idle", func() bool {
		a.provider.events.Poll(nil, true)
		b.provider.events.Poll(nil, true)
		return evaluateLocked(a, func() bool { return !a.control.isPeerPolling && a.control.reportedArrivals == a.sender.sent })
	})
	m.set("down_nics", 1)
	pollUntil(t, "the window has space", a, b, func() bool { return evaluateLocked(a, a.hasSpace) })
}

func TestMockAPeerThatAcceptsNothingCausesOneQueuedAck(t *testing.T) {
	a, b := openLinks(t, newMock(t, strictest).path)
	b.provider.mu.Lock()
	defer b.provider.mu.Unlock()
	a.provider.mu.Lock()
	defer a.provider.mu.Unlock()
	for range 100 {
		a.sendAck()
	}
	if count := len(slices.Collect(a.backlog.All)); count != 1 {
		t.Errorf("the backlog has %d packets, expected 1", count)
	}
}

func TestMockAFloodOfControlFramesEndsTheLink(t *testing.T) {
	a, b := openLinks(t, newMock(t, strictest).path)
	a.provider.mu.Lock()
	b.provider.mu.Lock()
	for range 2 * maxControlFrames {
		b.sendControl(wakeFrame, 0)
	}
	b.provider.mu.Unlock()
	a.provider.mu.Unlock()
	pollUntil(t, "the link fails", a, b, func() bool { return a.Err() != nil })
	if err := a.Err(); !strings.Contains(err.Error(), "control frames") {
		t.Errorf("the link failed with %v, expected an error about control frames", err)
	}
}

// While the descriptor is readable, the progress loop cannot sleep.
func TestADomainWithNoLinkHandlesTheEndOfAConnection(t *testing.T) {
	a, b := openLinks(t, fabric.SystemLibrary)
	newReadPair(t, b, a, maxDirectSize)
	requireNoError(t, errors.Join(a.Close(), b.Close()))
	waitUntil(t, "the link is freed", func() bool { return evaluateLocked(a, func() bool { return a.domain.linkCount == 0 }) })
	waitUntil(t, "the interface is armed", func() bool {
		a.provider.events.Poll(nil, true)
		return a.provider.events.Arm()
	})
	requireNoError(t, evaluateLocked(b, b.domain.closeReader))
	waitUntil(t, "the descriptor is not readable", func() bool {
		count, err := unix.Poll([]unix.PollFd{{Fd: int32(a.domain.endpoint.Descriptor), Events: unix.POLLIN}}, 0)
		return !a.domain.hasDescriptor || count == 0 && err == nil
	})
}
