//go:build softroce

package rdma

import (
	"bytes"
	"errors"
	"flag"
	"math/rand/v2"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/fstest"
	"time"

	"github.com/weft/weft"
	"github.com/weft/weft/internal/memory"
	"github.com/weft/weft/internal/nic"
	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/internal/wire"
)

var outageCount = flag.Int("outages", 6, "how many times TestMockTransfersFailOverAndReturn takes a port down")

// mockRetryTimeout is more than the mock takes to fail a request whose Path has retryTimeout.
const mockRetryTimeout = retryTimeout / 25

// exchangeUntil checks messages, puts, gets, layouts and signals in both directions until rank 0 sees isFinished.
func exchangeUntil(isFinished *atomic.Bool, signalOp weft.Op) func(testRank) {
	return func(s testRank) {
		const maxSize = 600_000
		data, words := requireValue(weft.NewArray[byte](s.ctx, s.Team, maxSize)), requireValue(weft.NewArray[uint64](s.ctx, s.Team, 1))
		sent, received, other := make([]byte, maxSize), make([]byte, maxSize), 1-s.Rank()
		rng := rand.New(rand.NewPCG(3, 4))
		for round, isLast := uint64(1), []bool{false}; !isLast[0]; round++ {
			size, seed := 1+rng.IntN([]int{100, 20_000, maxSize}[rng.IntN(3)]), byte(round)
			signal := weft.Signal{Words: words.At(other), Op: signalOp, Operand: 1}
			if signalOp == weft.Write {
				signal.Operand = round
			}
			requireValue(weft.SendRecv(s.ctx, s.peer, 1, fillPattern(sent[:size], seed), s.peer, 1, received))
			require(hasPattern(received[:size], seed), "round %d: the message is wrong", round)
			requireNoError(data.At(other).PutSignal(s.ctx, 0, sent[:size], signal))
			count := requireValue(weft.Watch(s.ctx, words.At(s.Rank()), 0, func(count uint64) bool { return count >= round }))
			require(count == round && hasPattern(data.Local()[:size], seed),
				"round %d: the signal is %d, or its data is wrong", round, count)
			requireNoError(s.Barrier(s.ctx), data.At(other).Put(s.ctx, 0, fillPattern(sent[:size], ^seed)))
			requireNoError(data.At(other).Get(s.ctx, received[:size], 0))
			require(bytes.Equal(sent[:size], received[:size]), "round %d: a get does not return what was put", round)
			const rowSize = 512
			rowCount := size / rowSize
			reversed := weft.Strided(max(rowCount-1, 0)*rowSize,
				weft.Dim{Count: rowCount, Stride: -rowSize}, weft.Dim{Count: rowSize, Stride: 1})
			rows := fillPattern(sent[:rowCount*rowSize], seed+1)
			requireNoError(data.At(other).PutLayout(s.ctx, reversed, rows, weft.Layout{}))
			requireNoError(data.At(other).GetLayout(s.ctx, received[:len(rows)], weft.Layout{}, reversed))
			require(bytes.Equal(rows, received[:len(rows)]), "round %d: GetLayout does not return what PutLayout put", round)
			isLast[0] = isFinished.Load()
			requireNoError(weft.Broadcast(s.ctx, s.Team, isLast, 0), s.Barrier(s.ctx))
		}
	}
}

// waitForTraffic returns once device has sent packetCount packets or served as much RMA, or the job has ended.
func (f *mockFabric) waitForTraffic(device, packetCount int, hasEnded *atomic.Bool) {
	countPackets := func() int { return f.count(device, sentPackets) + f.count(device, userBytesRemote)/packetSize }
	for expected := countPackets() + packetCount; countPackets() < expected && !hasEnded.Load(); {
		time.Sleep(100 * time.Microsecond)
	}
}

// runWithOutages runs exchangeUntil beside interrupt.
func (f *mockFabric) runWithOutages(signalOp weft.Op, interrupt func(hasEnded *atomic.Bool)) {
	var isFinished, hasEnded atomic.Bool
	var interrupter sync.WaitGroup
	defer interrupter.Wait()
	defer hasEnded.Store(true)
	interrupter.Go(func() {
		defer isFinished.Store(true)
		interrupt(&hasEnded)
	})
	body := exchangeUntil(&isFinished, signalOp)
	f.run([]weft.Option{weft.WithKeepAlive(10 * time.Minute)}, body, body)
}

func TestMockTransfersFailOverAndReturn(t *testing.T) {
	const deviceCount = 3
	f := newMockFabric(t, 0, noSRQ, 0)
	f.runWithOutages(weft.Write, func(hasEnded *atomic.Bool) {
		for i := range *outageCount {
			for device := range deviceCount {
				f.waitForTraffic(device, 20+rand.IntN(100), hasEnded)
			}
			f.setPort(i%deviceCount, []int{portSilent, portRefusing}[i%2])
			f.waitForTraffic((i+1)%deviceCount, 500, hasEnded)
			f.setPort(i%deviceCount, portUp)
		}
	})
}

func TestMockOutageOfTheOnlyPathLosesNothing(t *testing.T) {
	for name, c := range map[string]struct {
		flags, state int
		signalOp     weft.Op
	}{
		"silent":         {0, portSilent, weft.Write},
		"silent, no SRQ": {noSRQ, portSilent, weft.Sum},
		"refusing":       {roce, portRefusing, weft.Sum},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newMockFabric(t, c.flags)
			f.runWithOutages(c.signalOp, func(hasEnded *atomic.Bool) {
				for range 8 {
					f.waitForTraffic(0, 50+rand.IntN(50), hasEnded)
					f.setPort(0, c.state)
					time.Sleep(mockRetryTimeout + rand.N(2*mockRetryTimeout))
					f.setPort(0, portUp)
				}
			})
			if lostCount := f.sum(lostReceives); lostCount > 2 {
				t.Errorf("the SRQs have lost %d slots, expected at most one for each end", lostCount)
			}
		})
	}
}

// With one device the link replaces its queue pairs, and with two the failed path is closed.
func TestMockTransfersContinueWhileDestructionBlocks(t *testing.T) {
	for _, deviceCount := range []int{1, 2} {
		f := newMockFabric(t, make([]int, deviceCount)...)
		f.runWithOutages(weft.Sum, func(hasEnded *atomic.Bool) {
			f.waitForTraffic(0, 100, hasEnded)
			f.waitForTraffic(deviceCount-1, 100, hasEnded)
			f.blockDestruction(true)
			defer f.blockDestruction(false)
			f.setPort(0, portSilent)
			waitUntil("a queue pair is being destroyed", func() bool { return f.sum(blockedDestructions) > 0 })
			f.setPort(0, portUp)
			expected := f.sum(userBytesRemote) + 8<<20
			waitUntil("RMA continues", func() bool { return f.sum(userBytesRemote) >= expected })
		})
	}
}

// pollLinks does the engine's work for both ends, and returns the next frame of the first.
func pollLinks(ends [2]*verbsLink) wire.Kind {
	ends[1].Disarm(true)
	ends[0].Disarm(true)
	h, _ := ends[0].Next()
	return h.Kind()
}

func TestMockLongOutageFailsThePathWhichOpensAgain(t *testing.T) {
	const keepAlive = retryTimeout + 300*time.Millisecond
	f := newMockFabric(t, 0, 0)
	dialer, listener := f.startProvider(nic.Policy{}), f.startProvider(nic.Policy{})
	options := transport.OpenOptions{NICs: []int{1}, KeepAlive: keepAlive}
	ends := requireValue(openLinks(dialer, listener, options))
	f.setPort(1, portSilent)
	ends[0].postPacket(true)
	waitUntil("the link fails", func() bool { return pollLinks(ends) == wire.LinkFailed })
	failure, isPathError := errors.AsType[transport.PathError](ends[0].Err())
	if !isPathError || failure.Silence < keepAlive || !strings.Contains(failure.Error(), "mock1:1: no packet was acknowledged") {
		t.Errorf("the link failed with %#v", ends[0].Err())
	}
	requireNoError(ends[0].Close(), ends[1].Close())

	if _, err := openLinks(dialer, listener, options); !errors.Is(err, transport.ErrUnusable) {
		t.Errorf("while the port is down, Open returned %v", err)
	}
	f.setPort(1, portUp)
	ends = requireValue(openLinks(dialer, listener, options))
	if actual := [...]int{ends[0].Capabilities().NIC, ends[1].Capabilities().NIC}; actual != [...]int{1, 0} {
		t.Errorf("the new link uses the NICs %v, expected the dialer's choice and the listener's best", actual)
	}
	requireNoError(ends[0].Close(), ends[1].Close())
}

func TestMockPathIsUpWhileOnlyThePeerIsSilent(t *testing.T) {
	f := newMockFabric(t, 0)
	p := f.startProvider(nic.Policy{})
	ends := requireValue(openLinks(p, p, transport.OpenOptions{}))
	defer func() { requireNoError(ends[0].Close(), ends[1].Close()) }()
	for _, state := range []int{portUp, portSilent} {
		f.setPort(0, state)
		ends[0].Send(wire.Header{Meta: uint64(wire.Short)}, nil)
		ends[0].IsPathUp()
		if isUp := ends[0].IsPathUp(); isUp != (state == portUp) {
			t.Errorf("in port state %d, IsPathUp returned %t", state, isUp)
		}
	}
	f.setPort(0, portUp)
}

func TestMockInterruptedSignalIsNotRepeatable(t *testing.T) {
	f := newMockFabric(t, 0)
	p := f.startProvider(nic.Policy{})
	ends := requireValue(openLinks(p, p, transport.OpenOptions{KeepAlive: 2 * retryTimeout}))
	defer func() { requireNoError(ends[0].Close(), ends[1].Close()) }()
	word := transport.RMAAddress{Regions: []memory.Region{ends[0].peerProbeBuffer}}
	put := transport.RMAOp{Context: 1, Local: []byte{1}, Remote: word, Put: true, Signal: word}
	require(errors.Is(ends[0].StartRMA(put), transport.ErrNotReady), "the queue for signals exists before its first use")
	waitUntil("the queue exists", func() bool { return pollLinks(ends) == wire.None && ends[0].rma[signalQueue].err == nil })
	f.setPort(0, portSilent)
	requireNoError(ends[0].StartRMA(put))
	waitUntil("the put fails", func() bool { return pollLinks(ends) == wire.RMACompletion })
	if _, err := ends[0].PollRMA(); !errors.Is(err, transport.ErrIndeterminate) {
		t.Errorf("got %v, expected ErrIndeterminate", err)
	}
}

// The caller repeats a put that has failed, so a packet of the first attempt must no longer be able to arrive.
func TestMockPutFailsOnlyOnceThePeerHasClosedItsQP(t *testing.T) {
	for _, hasPathFailed := range []bool{false, true} {
		f := newMockFabric(t, 0)
		p := f.startProvider(nic.Policy{})
		ends := requireValue(openLinks(p, p, transport.OpenOptions{}))
		origin, q := ends[0], &ends[0].rma[dataQueue]
		f.rejectQPCreation(0, true)
		if hasPathFailed {
			origin.failPath(errors.New("the port is down"))
		}
		unregistered := transport.RMAAddress{Regions: []memory.Region{{NIC: origin.peerNIC}}}
		requireNoError(q.startOp(transport.RMAOp{Context: 1, Local: []byte{1}, Remote: unregistered, Put: true}))
		origin.Next()
		if context, err := origin.PollRMA(); context != 0 || q.err == nil {
			t.Errorf("before the peer's reply, PollRMA returned %d, %v, and the queue has the error %v", context, err, q.err)
		}
		if !hasPathFailed {
			waitUntil("the put fails", func() bool { return pollLinks(ends) == wire.RMACompletion })
			require(ends[1].qps[targetQP] == nil, "the peer's queue pair is open")
			require(strings.Contains(q.err.Error(), "ibv_create_qp"), "the queue has the error %v", q.err)
			origin.PollRMA() //nolint:errcheck // it is the rejection
			f.rejectQPCreation(0, false)
			q.nextSetup = time.Now()
			q.requestQP()
			waitUntil("the queue pair is replaced", func() bool { return pollLinks(ends) == wire.None && q.err == nil })
		}
		requireNoError(ends[0].Close(), ends[1].Close())
	}
}

// openSoftRoCELinks returns the ends of a link on mock0, which looks like soft-RoCE in sysfs. They are closed with the test.
func (f *mockFabric) openSoftRoCELinks() [2]*verbsLink {
	p := f.startProvider(nic.Policy{Root: fstest.MapFS{nic.RDMALink("mock0") + "/parent": {}}})
	ends := requireValue(openLinks(p, p, transport.OpenOptions{}))
	f.t.Cleanup(func() { requireNoError(ends[0].Close(), ends[1].Close()) })
	return ends
}

func TestMockUnansweredGetFailsOnSoftRoCE(t *testing.T) {
	t.Parallel()
	for flags, expected := range map[int]string{stalls: "neither completed nor failed", misreportsReads: "request has failed"} {
		f := newMockFabric(t, flags)
		ends := f.openSoftRoCELinks()
		f.setPort(0, portSilent)
		word := transport.RMAAddress{Regions: []memory.Region{ends[0].peerProbeBuffer}}
		requireNoError(ends[0].StartRMA(transport.RMAOp{Context: 1, Local: []byte{1}, Remote: word}))
		waitUntil("the get ends", func() bool { return pollLinks(ends) == wire.RMACompletion })
		if _, err := ends[0].PollRMA(); err == nil || !strings.Contains(err.Error(), expected) {
			t.Errorf("got %v, expected an error with %q", err, expected)
		}
		f.setPort(0, portUp)
	}
}

func TestMockStalledPacketArrivesOnSoftRoCE(t *testing.T) {
	f := newMockFabric(t, stalls)
	ends := f.openSoftRoCELinks()
	f.setPort(0, portSilent)
	for range 2 { // the mock delivers the first
		ends[1].Send(wire.Header{Meta: uint64(wire.Short)}, nil)
	}
	f.setPort(0, portUp)
	require(pollLinks(ends) == wire.Short && pollLinks(ends) == wire.None, "the second packet has not stalled")
	for range 1 + packetTimeout/watchdogPeriod {
		ends[1].runWatchdog()
	}
	waitUntil("the packet arrives", func() bool { return pollLinks(ends) == wire.Short })
}
