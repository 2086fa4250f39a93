package multipath

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/internal/wire"
)

var seedCount = flag.Uint64("seeds", 8, "the number of seeds of each random simulation")

func runSeeds(t *testing.T, run func(t *testing.T, seed uint64)) {
	for seed := range *seedCount {
		t.Run(fmt.Sprint(seed), func(t *testing.T) { run(t, seed) })
	}
}

// toggleRandomPath takes a path down or up, about every 200 steps.
func (n *network) toggleRandomPath() {
	if n.random.IntN(200) == 0 {
		p := n.paths[n.random.IntN(len(n.paths))]
		p.isDown = !p.isDown
	}
}

func (n *network) setAllPathsDown(isDown bool) {
	for _, p := range n.paths {
		p.isDown = isDown
	}
}

func TestRandomFailuresLoseAndRepeatNothing(t *testing.T) {
	runSeeds(t, func(t *testing.T, seed uint64) {
		n := newNetwork(seed, []int{24, 8, 16, 2}[:1+seed%4]...)
		n.hasBuffers, n.chunkSize = seed%3 > 0, []int{256 << 10, 12 << 10}[n.random.IntN(2)]
		n.paths[0].flowCap, n.hasMonitor = 8<<10*n.random.IntN(2), n.random.IntN(2) == 0
		n.open(t, func(o *Options) { o.MaxConnections = 4 })
		n.ends[0].link.bulkTotal = minBulkTotal * n.random.IntN(2)
		// Other peers leave nothing, little or all of the endpoint's reorder buffer.
		usedBytes := []int64{maxEndpointReorderBytes, maxEndpointReorderBytes - 2*maxBlockSize, 0}[n.random.IntN(3)]
		n.shared.reorderBytes.Add(usedBytes)
		defer n.shared.reorderBytes.Add(-usedBytes)
		for range 2500 {
			e := n.ends[n.random.IntN(2)]
			if len(e.getPeer().expected) < 20 && n.random.IntN(4) == 0 {
				e.post(n.random.IntN([]int{1, 100, wire.MaxInline, 100 << 10, 1 << 20}[n.random.IntN(5)]))
			}
			e.isStopped = n.random.IntN(1000) == 0 || e.isStopped && n.random.IntN(100) > 0
			n.toggleRandomPath()
			n.runStep()
		}
		n.ends[0].isStopped, n.ends[1].isStopped = false, false
		n.setAllPathsDown(false)
		n.runUntil(10*time.Second, n.isDelivered)
		n.runUntil(2*time.Second, n.isIdle)
		if err, retained := errors.Join(n.ends[0].err, n.ends[1].err), n.shared.pool.retainedBytes.Load(); err != nil || retained > 0 {
			t.Errorf("the idle links have the error %v, and retain %d bytes", err, retained)
		}
		for _, e := range n.ends {
			if l := e.link; l.reorderBytes.Load() != 0 || len(l.reordered) > 0 {
				t.Errorf("an idle link has %d blocks of %d bytes in its reorder buffer", len(l.reordered), l.reorderBytes.Load())
			}
		}
	})
}

func TestThroughputIsTheSumOfThePaths(t *testing.T) {
	for _, rates := range [][]int{{32, 32}, {16, 16, 16, 16}, {8, 64}, {64, 16, 1}} {
		n := newNetwork(1, rates...)
		// The listener sends, so the dialer must open the paths for it.
		_, listener := n.open(t, nil)
		listener.openAllPaths()
		listener.stream(300 * time.Millisecond)
		sum := 0
		for _, rate := range rates {
			sum += rate
		}
		if got := listener.stream(500 * time.Millisecond); got < 0.93*float64(sum) {
			t.Errorf("paths of %v KiB for each step carried %.1f", rates, got)
		}
	}
}

func TestSlowPathDoesNotDelayAMessage(t *testing.T) {
	sendMessages := func(rates ...int) (total time.Duration) {
		n := newNetwork(1, rates...)
		dialer, _ := n.open(t, nil)
		dialer.openAllPaths()
		n.runUntil(time.Second, n.isDelivered)
		for range 20 {
			dialer.post(1 << 20)
			total += n.runUntil(time.Second, n.isDelivered)
		}
		return total
	}
	if alone, withSlowPath := sendMessages(64), sendMessages(64, 1); withSlowPath > alone*21/20 {
		t.Errorf("20 messages took %v, and %v without the slow path", withSlowPath, alone)
	}
}

func TestOnePathAddsNoFramesAndRetainsNothing(t *testing.T) {
	n := newNetwork(1, 64)
	dialer, listener := n.open(t, nil)
	dialer.post(8)
	listener.post(8)
	n.runUntil(time.Second, n.isDelivered)
	if !n.isIdle() {
		t.Error("short messages have started a timer")
	}
	dialer.stream(200 * time.Millisecond)
	for _, l := range n.paths[0].links {
		if retained := n.shared.pool.retainedBytes.Load(); l.sentKinds[wire.StreamOffset]+l.sentKinds[wire.StreamAck] > 0 || retained > 0 {
			t.Errorf("a member sent the kinds %v, and %d bytes are retained", l.sentKinds, retained)
		}
	}
}

func TestShortMessagesOpenNoPathAndAddFewFrames(t *testing.T) {
	n := newNetwork(1, 64, 64, 64)
	dialer, listener := n.open(t, nil)
	for range 1000 {
		dialer.post(100)
		listener.post(100)
		n.runUntil(time.Second, n.isDelivered)
	}
	kinds := n.paths[0].links[0].sentKinds
	if n.dialCount > 0 || kinds[wire.StreamOffset]+kinds[wire.StreamAck] > 2 {
		t.Errorf("1000 short messages caused %d dials, and frames of the kinds %v", n.dialCount, kinds)
	}
}

func TestOnlyTheCurrentMemberIsPolledEachTime(t *testing.T) {
	n := newNetwork(1, 64, 64, 64)
	dialer, listener := n.open(t, nil)
	dialer.openAllPaths()
	n.runUntil(time.Second, n.isDelivered)
	dialer.post(8)
	n.runUntil(time.Second, func() bool { return n.isDelivered() && n.isIdle() })
	for _, m := range listener.link.members {
		getMock(m).pollCount = 0
	}
	for range 100 {
		listener.link.Next()
	}
	for _, m := range listener.link.members {
		if count := getMock(m).pollCount; (count == 100) != (m.path == 0) || count > 1 && m.path > 0 {
			t.Errorf("100 polls at one instant polled path %d %d times", m.path, count)
		}
	}
}

func TestStripeAfterShortMessagesIsFoundAtOnce(t *testing.T) {
	n := newNetwork(1, 16, 1024)
	dialer, listener := n.open(t, nil)
	dialer.openAllPaths()
	dialer.stream(tickPeriod)
	n.runUntil(time.Second, n.isDelivered)
	dialer.post(8)
	n.runUntil(time.Second, n.isDelivered)
	dialer.post(minBulkSize)
	dialer.send()
	// The clock stands still, so no full poll becomes due.
	for _, p := range n.paths {
		p.advance()
	}
	listener.receive()
	listener.receive()
	if !n.isDelivered() {
		t.Error("a stripe on the fast path was not delivered")
	}
}

func TestFailoverFromTheOnlyOpenPath(t *testing.T) {
	for side := range 2 {
		n := newNetwork(1, 64, 64, 64)
		n.open(t, nil)
		n.paths[0].isDown, n.paths[1].isDown = true, true
		sender := n.ends[side]
		sender.post(8)
		n.runUntil(600*time.Millisecond, n.isDelivered)
		n.runUntil(time.Second, n.isIdle)
		if len(sender.link.members) != 1 || len(sender.link.closing) > 0 || !slices.Equal(sender.downPaths, []int{0}) {
			t.Errorf("%d members are open, %d are closing, and the paths %v were reported",
				len(sender.link.members), len(sender.link.closing), sender.downPaths)
		}
	}
}

func TestIdleLinkOutlivesItsOnlyOpenPath(t *testing.T) {
	n := newNetwork(1, 64, 64)
	dialer, _ := n.open(t, nil)
	n.paths[0].isDown = true
	n.runFor(3 * testKeepAlive)
	dialer.post(8)
	n.runUntil(5*step, n.isDelivered)
}

func TestStandbyServesAnEndThatCannotDial(t *testing.T) {
	n := newNetwork(1, 64, 64)
	_, server := n.open(t, func(o *Options) {
		o.NeedsStandby = o.IsDialer
		if !o.IsDialer {
			o.Dial = nil
		}
	})
	n.runFor(time.Second)
	n.paths[0].isDown = true
	server.post(8)
	n.runUntil(300*time.Millisecond, n.isDelivered)
}

func TestReturnedPathIsUsedAgain(t *testing.T) {
	n := newNetwork(1, 8, 8)
	dialer, _ := n.open(t, nil)
	dialer.openAllPaths()
	n.paths[0].isDown = true
	dialer.stream(1500 * time.Millisecond)
	n.paths[0].isDown = false
	dialer.stream(1500 * time.Millisecond)
	if rate := dialer.stream(time.Second); rate < 14 || dialer.link.primary.path != 0 || dialer.link.primary.id == 0 {
		t.Errorf("the rate is %.1f of 16, and the primary member is %d on path %d", rate, dialer.link.primary.id, dialer.link.primary.path)
	}
}

func TestReturnedNICOfTheListenerIsUsedAgain(t *testing.T) {
	n := newNetwork(1, 16, 16)
	// A mockPath is a NIC of the listener. While the second is down, each NIC of the dialer is paired with the first.
	dialer, listener := n.open(t, func(o *Options) {
		o.NICCount = 2
		if o.IsDialer {
			o.Dial = func(_ context.Context, _ int, id uint64, onConnected func()) (transport.Link, error) {
				return n.dial(0, 0, id, onConnected)
			}
		}
	})
	n.paths[1].isDown = true
	dialer.openAllPaths()
	n.paths[1].isDown = false
	dialer.stream(1500 * time.Millisecond)
	if rate := dialer.stream(300 * time.Millisecond); rate < 28 || len(listener.link.members) != 3 {
		t.Errorf("%d members carry %.1f KiB in each step, expected 3 and 32", len(listener.link.members), rate)
	}
}

func TestListenerDuplicatesNoMemberOfTheDialer(t *testing.T) {
	n := newNetwork(1, 16, 16)
	dialer, _ := n.open(t, func(o *Options) { o.NICCount = 2 })
	if dialer.stream(1700 * time.Millisecond); n.dialCount != 1 {
		t.Errorf("%d members were dialed, expected 1", n.dialCount)
	}
}

func TestEndWithFewerNICsCountsMembersByItsOwn(t *testing.T) {
	n := newNetwork(1, 64, 64, 64)
	dialer, _ := n.open(t, func(o *Options) { o.NICCount = map[bool]int{true: 2, false: 3}[o.IsDialer] })
	// The listener's path 1 ends on the dialer's NIC 0.
	remote, local := n.connect(0, 1)
	dialer.link.postResult(dialResult{member: newMember(local, 2, 1)})
	n.ends[1].link.postResult(dialResult{member: newMember(remote, 2, 1)})
	dialer.stream(400 * time.Millisecond)
	if n.paths[1].carriedBytes == 0 {
		t.Error("the dialer's NIC 1 is unused")
	}
}

func TestTotalOutage(t *testing.T) {
	for _, pathCount := range []int{1, 2} {
		n := newNetwork(1, []int{64, 64}[:pathCount]...)
		dialer, listener := n.open(t, nil)
		dialer.openAllPaths()
		n.setAllPathsDown(true)
		n.runFor(testKeepAlive - tickPeriod)
		n.setAllPathsDown(false)
		n.runUntil(time.Second, n.isDelivered)

		n.setAllPathsDown(true)
		dialer.post(8)
		n.runUntil(testKeepAlive*5/4, func() bool { return dialer.err != nil && listener.err != nil })
		if !errors.Is(dialer.err, transport.ErrDisconnected) {
			t.Errorf("got the error %v, expected ErrDisconnected", dialer.err)
		}
	}
}

func TestStoppedPeerIsAlive(t *testing.T) {
	n := newNetwork(1, 64, 64, 64)
	dialer, listener := n.open(t, nil)
	dialer.openAllPaths()
	listener.isStopped = true
	n.runFor(3 * testKeepAlive)
	if retained, count := n.shared.pool.retainedBytes.Load(), len(dialer.link.members); retained > 2*minWindow || count > 2*len(n.paths) {
		t.Errorf("for a stopped peer, %d bytes are retained and %d members are open", retained, count)
	}
	listener.isStopped = false
	n.runUntil(time.Second, n.isDelivered)
	if len(dialer.downPaths) > 0 {
		t.Errorf("the paths %v were reported as down", dialer.downPaths)
	}
}

func TestFramesPrecedeThePeersEnd(t *testing.T) {
	for _, hasSilentPath := range []bool{false, true} {
		n := newNetwork(1, 64, 4, 64)
		dialer, listener := n.open(t, nil)
		dialer.openAllPaths()
		n.runUntil(time.Second, func() bool { return len(dialer.unsent) == 0 && !dialer.link.hasBacklog.Load() })
		if hasSilentPath {
			n.runUntil(time.Second, n.isDelivered)
			n.paths[2].isDown = true
		}
		dialer.close()
		n.runUntil(map[bool]time.Duration{false: 100 * step, true: 1500 * step}[hasSilentPath], func() bool { return listener.err != nil })
		if !n.isDelivered() || !errors.Is(listener.err, transport.ErrDisconnected) {
			t.Errorf("got the error %v with %d messages missing", listener.err, len(listener.expected))
		}
	}
}

func TestEarlierAcknowledgmentDoesNotHideThePeersEnd(t *testing.T) {
	n := newNetwork(1, 64, 64)
	dialer, listener := n.open(t, nil)
	dialer.openAllPaths()
	n.runUntil(time.Second, func() bool { return dialer.link.members[1].hasAcked && dialer.tickAt > n.now+10*step })
	n.paths[1].isDown = true
	listener.close()
	n.runUntil(1500*step, func() bool { return dialer.err != nil })
}

func TestResetOfOneConnectionIsSurvived(t *testing.T) {
	n := newNetwork(1, 16, 16)
	dialer, listener := n.open(t, nil)
	dialer.openAllPaths()
	for _, l := range n.paths[0].links {
		l.err, l.frames, l.arrivedCount = transport.ErrDisconnected, nil, 0
	}
	n.runUntil(2*time.Second, n.isDelivered)
	n.runFor(testKeepAlive)
	if err := errors.Join(dialer.err, listener.err); err != nil {
		t.Error(err)
	}
}

func TestConnectionCountFollowsTheCapOnAFlow(t *testing.T) {
	n := newNetwork(1, 16)
	dialer, _ := n.open(t, func(o *Options) { o.MaxConnections = 8 })
	n.paths[0].flowCap, n.hasMonitor = 4<<10, true
	dialer.stream(2500 * time.Millisecond)
	if rate := dialer.stream(time.Second); rate < 14 || len(dialer.link.members) != 4 {
		t.Errorf("%d connections carry %.1f KiB in each step, expected 4 and 16", len(dialer.link.members), rate)
	}
	n.paths[0].flowCap = 0
	dialer.stream(4 * time.Second)
	if retained := n.shared.pool.retainedBytes.Load(); len(dialer.link.members) != 1 || retained > 0 {
		t.Errorf("without a cap, %d connections are open and %d bytes are retained", len(dialer.link.members), retained)
	}
}

// The last member's frames are not retained, so none of them may be discarded.
func TestReturnToOneConnectionWithAFullReorderBuffer(t *testing.T) {
	n := newNetwork(1, 64)
	dialer, _ := n.open(t, nil)
	n.shared.reorderBytes.Add(maxEndpointReorderBytes)
	defer n.shared.reorderBytes.Add(-maxEndpointReorderBytes)
	dialer.link.startDial(0)
	n.runUntil(time.Second, func() bool { return countMembers(dialer.link.members, (*member).isHealthy) == 2 })
	// The second member delivers nothing, so the first has a stripe that is out of order.
	second := dialer.link.members[1]
	getMock(second).peer.bufferedBytes = socketBuffer
	dialer.post(1 << 20)
	n.runUntil(time.Second, dialer.link.hasPeerDiscarded.Load)
	dialer.link.removeMember(second, transport.ErrDisconnected, 0)
	dialer.post(8)
	n.runUntil(time.Second, n.isDelivered)
}

func TestEndpointLimitsItsExtraMembers(t *testing.T) {
	n := newNetwork(1, 64, 64, 64)
	dialer, _ := n.open(t, nil)
	n.shared.extraMembers.Add(maxExtraMembers)
	defer n.shared.extraMembers.Add(-maxExtraMembers)
	dialer.stream(300 * time.Millisecond)
	if n.dialCount > 0 {
		t.Errorf("%d members were dialed beyond the limit", n.dialCount)
	}
	n.paths[0].isDown = true
	n.runUntil(time.Second, n.isDelivered)
}

func TestReorderBuffersAreBoundedAndFreed(t *testing.T) {
	n := newNetwork(1, 1<<20)
	var links []*Link
	for range 3 {
		_, listener := n.open(t, nil)
		peer := getMock(listener.link.primary).peer
		for count := uint64(1); count < 2*maxLinkReorderBytes/maxBlockSize; count++ {
			// A request for a long stripe makes each frame take the largest block.
			peer.Send(wire.Header{Meta: uint64(wire.StreamOffset), Route: count << 20, Word: count << 20}, nil)
			peer.Send(wire.Header{Meta: uint64(wire.Short)}, nil)
			n.runStep()
		}
		links = append(links, n.ends[0].link, listener.link)
	}
	total := 0
	for _, l := range links {
		size := 0
		for _, b := range l.reordered {
			size += cap(b.frames)
		}
		if total += size; size > maxLinkReorderBytes || total > maxEndpointReorderBytes || l.err != nil {
			t.Errorf("a link buffers %d bytes of %d in all, and has the error %v", size, total, l.err)
		}
	}
	for _, l := range links[:len(links)-2] {
		_ = l.Close() // a mock cannot fail
	}
}

func TestFullReorderBufferLeavesOnePathsRate(t *testing.T) {
	n := newNetwork(1, 32, 32)
	dialer, _ := n.open(t, nil)
	dialer.openAllPaths()
	n.shared.reorderBytes.Add(maxEndpointReorderBytes)
	if rate := dialer.stream(2500 * time.Millisecond); rate < 28 {
		t.Errorf("with no reorder buffer the rate is %.1f, expected about 32", rate)
	}
	n.shared.reorderBytes.Add(-maxEndpointReorderBytes)
	dialer.stream(unstripedTicks * tickPeriod)
	if rate := dialer.stream(500 * time.Millisecond); rate < 60 {
		t.Errorf("with the reorder buffer back the rate is %.1f, expected about 64", rate)
	}
}

// Whatever frames a peer sends, a link neither panics nor spins.
func FuzzMemberFrames(f *testing.F) {
	f.Add([]byte{0, 9, 200, 0, 3, 0, 0, 50, 1, 255, 255, 1, 2, 3, 0, 0, 2, 0, 0, 1, 4, 1, 1, 9})
	f.Fuzz(func(t *testing.T, input []byte) {
		n := newNetwork(1, 64, 64)
		dialer, listener := n.open(t, func(o *Options) { o.NeedsStandby = o.IsDialer })
		n.runUntil(time.Second, func() bool { return countMembers(listener.link.members, (*member).isHealthy) == 2 })
		dialer.isStopped = true
		listener.post(100 << 10)
		for fields := range slices.Chunk(input[:len(input)/4*4], 4) {
			kind := []wire.Kind{wire.StreamOffset, wire.StreamAck, wire.PathClose, wire.Data, wire.Short, wire.Fragment}[fields[0]%6]
			h := wire.Header{Meta: wire.Meta(kind, 0, uint16(fields[0]>>7)), Route: uint64(int8(fields[1])), Word: uint64(int8(fields[2]))}
			getMock(dialer.link.members[fields[3]%2]).Send(h, make([]byte, 1+fields[3]))
			listener.link.onTimer()
			n.paths[0].advance()
			n.paths[1].advance()
			for count := 0; listener.link.Err() == nil; count++ {
				listener.link.Next()
				if listener.link.Arm() != transport.NotArmed {
					break
				} else if count > 1000 {
					t.Fatal("the link cannot be armed")
				}
			}
		}
	})
}
